"""What must hold for assigned and recommended arms, worked out from the tables alone."""

import numpy as np
import pandas as pd

from integration_tests.stateful.choices import keywords
from integration_tests.stateful.world import PRICES

CLOSE = 1e-4  # Limits on probabilities are met to within the solver's tolerance.


def spent(rows, in_force):
    prices = PRICES.set_index("t").loc[rows["t"]].set_axis(rows.index)
    return prices.assign(cost=prices["cost"] * (rows["basket"] if "unit_costs" in in_force else 1))


def check_each_person(rows, in_force, retired):
    assert not rows["t"].isin(retired).any(), "a retired arm was given"
    if "eligible" in in_force:
        assert rows.loc[rows["t"] == "B", "ok"].all(), "someone got an arm barred to them"
    if "cluster" in in_force:
        assert rows.groupby("home")["t"].nunique().max() == 1, "a cluster was split"


def check_budgets(rows, in_force):
    costs = rows if "cost" in rows else spent(rows, in_force)
    if "budget" in in_force:
        assert costs["cost"].mean() <= 0.3 + 1e-9, "the budget was passed"
    if "summed_budget" in in_force:
        assert (costs["postage"] + 2 * costs["cost"]).mean() <= 0.7 + 1e-9, "the budget was passed"


def check_piece(run, rows):
    """`rows` were just assigned. A limit binds all of the batch since it came into force."""
    in_force, index = run.in_force, rows["trial_index"].iloc[0]
    check_each_person(rows, in_force, run.retired)
    chances = rows.filter(like="p_")
    assert np.allclose(chances.sum(axis=1), 1), "probabilities do not sum to 1"
    given = chances.to_numpy()[range(len(rows)), chances.columns.get_indexer("p_" + rows["t"])]
    assert np.allclose(given, rows["propensity"]) and (given > 0).all(), "wrong propensity"

    pieces = [piece for piece in run.pieces if piece.trial_index == index]
    for name in in_force:
        bound = pd.concat([piece.rows for piece in pieces if name in piece.in_force])
        check_budgets(bound, {name})
        if name == "capacity" and (rows["t"] == "B").any():
            assert sum((piece.rows["t"] == "B").sum() for piece in pieces) <= 12, "over capacity"
        for share in keywords([name] if name in run.options else []).get("shares", []):
            _check_share(share, bound, run)
    if "total_budget" in in_force and rows["cost"].any():
        total = sum(piece.rows["cost"].sum() for piece in run.pieces)
        assert total <= 60 + 1e-9, "the total budget was passed"
    if "strata" in in_force and not in_force & {"cluster", "sticky"}:
        for arm in chances:
            excess = ((rows["t"] == arm[2:]) - rows[arm]).groupby(rows["site"]).sum()
            assert excess.abs().max() < 1 + CLOSE, "a stratum is out of balance"
    if "sticky" in in_force:
        _check_first_arms_are_kept(run, rows)
    elif "control_share" in in_force:
        assert (rows["p_A"] >= 0.3 - CLOSE).all(), "the status quo got less than its share"


def _check_first_arms_are_kept(run, rows):
    """But for arms that are retired or barred; a guardrail may bar any."""
    who = "home" if "cluster" in run.in_force else "number"
    earlier = [
        p.rows for p in run.pieces[:-1] if "abandoned" not in run.failed.get(p.trial_index, "")
    ]
    if earlier and not run.in_force & {"guardrail", "absolute_guardrail", "own_floor"}:
        given = pd.concat(earlier)
        given = given[given["trial_index"] == given.groupby(who)["trial_index"].transform("min")]
        first = given.groupby(who)["t"].agg(
            lambda arms: arms.iloc[0] if arms.nunique() == 1 else None
        )
        wanted = rows[who].map(first)
        barred = wanted.isin(run.retired) | (
            (wanted == "B") & ~rows["ok"] & ("eligible" in run.in_force)
        )
        assert (wanted.isna() | barred | (wanted == rows["t"])).all(), "someone lost their arm"


def _check_share(share, rows, run):
    if share.arm in run.retired or "sticky" in run.in_force:
        return
    chance = rows.reindex(columns=[f"p_{share.arm}"]).fillna(0).iloc[:, 0].to_numpy()
    means = pd.Series(chance).groupby(rows[share.within or "trial_index"].to_numpy()).mean()
    # A few units may be unable to meet a least share, which later ones must then make up.
    least = share.least * (len(rows) >= 60)
    assert means.between(least - CLOSE, share.most + CLOSE).all(), f"{share} was broken"


def check_recommendation(run, rows):
    check_each_person(rows, run.in_force, run.retired)
    check_budgets(rows, run.in_force)
