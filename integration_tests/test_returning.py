"""People who are in several batches: the hold-out, what carries over, and who comes back."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ax_rho import BatchClient, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.evidence import evidence_of
from ax_rho.data.holdout import known_before, steps_of
from integration_tests.helpers import new_client

# Seeded errors are held within this many standard errors, which chance passes once in 2,000 times.
Z = 3.5


def panel(client, size, n_batches, outcome, seed=0, ids="unit_id"):
    """The same people, or clusters, each time. `outcome` takes this time's arms and last time's."""
    rng, last = np.random.default_rng(seed), np.full(size, "")
    for number in range(n_batches):
        units = pd.DataFrame({"unit_id": np.arange(size) + size * number * (ids != "unit_id")})
        units = units.assign(home=units.index // 2, x=units.index // 2 % 2)
        batch = client.get_next_batch(units)
        arm = batch["arm"].to_numpy(str)
        client.attach_outcomes(batch.assign(y=outcome(arm, last) + rng.normal(size=size)))
        last = arm
    return client


def borrowed(arm, last):
    return 0.3 * (arm == "B") - 0.9 * (last == "B")


def wears_off(arm, last):
    return 0.3 * (arm == "B") - 0.9 * (arm == "B") * (last == "B")


def errors_off(row, truth):
    return abs(row["difference"] - truth) / (row["difference_high"] - row["difference_low"]) * 3.92


@pytest.mark.parametrize("options", [{}, {"sticky": True}, {"cluster": "home"}])
def test_no_step_is_scored_by_a_fit_that_saw_its_people(options):
    client, rng = new_client(uniform_strategy(**options), "AB"), np.random.default_rng(0)
    for _ in range(4):
        ids = rng.choice(600, 400, replace=False)
        batch = client.get_next_batch(pd.DataFrame({"unit_id": ids, "home": ids // 3}))
        client.attach_outcomes(batch.assign(y=rng.normal(size=400)))
    snapshot, together = snapshot_of(client.experiment), 3 if "cluster" in options else 1
    log, taught = client.get_log(), set()
    for step in steps_of(snapshot)[1:]:
        rows = evidence_of(known_before(snapshot, step), snapshot.goals.objective).units
        keys = np.concatenate([read().keys for batch in rows for read in batch.parts]) // together
        assert taught < (taught := set(keys.tolist()))
        scored = pd.concat(
            part.units[step.is_reached_by(snapshot, part.keys // together, part.slot[0])]
            for part in snapshot.parts
        )
        assert taught.isdisjoint(scored["unit_id"] // together)
        # Everyone else teaches, with all the rows that they have by then.
        assert (
            len(keys)
            == (log["unit_id"] // together)[log["trial_index"] <= step.until].isin(taught).sum()
        )


def test_lasting_luck_is_not_taken_for_an_effect():
    claims = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        people = pd.DataFrame(
            {"unit_id": range(300), "shop": rng.choice(list("abcdefghijklmno"), 300)}
        )
        own = rng.normal(size=300)
        client = new_client(uniform_strategy(features=["shop"], sticky=True), "AB", seed=seed)
        for _ in range(4):
            client.attach_outcomes(client.get_next_batch(people).assign(y=rng.normal(own, 0.2)))
        claims += client.estimate_policy_value().helps or client.estimate_gain_curve().helps
    assert claims <= stats.binom.ppf(0.99, 8, 0.05)


@pytest.mark.parametrize(
    ("strategy", "outcome", "ids"),
    [
        (rho_strategy(batches=4), borrowed, "unit_id"),
        (top_two_strategy(features=["x"]), wears_off, "unit_id"),
        (uniform_strategy(cluster="home"), borrowed, "home"),
    ],
)
def test_every_verb_goes_by_the_effect_of_keeping_to_an_arm(strategy, outcome, ids, tmp_path):
    client = panel(new_client(strategy, "AB", status_quo="A"), 2000, 4, outcome, ids=ids)
    row = client.estimate_effects().iloc[1]
    assert errors_off(row, 0.3 - 0.9 * 3 / 4) < Z and row["difference_high"] < 0
    assert "keeping to an arm" in row["note"]
    assert client.estimate_winner()["arm"] == "A"
    assert set(client.recommend(pd.DataFrame({"x": [0, 1]}))["arm"]) == {"A"}
    always_b = client.estimate_policy_value(lambda units: "B").table.iloc[0]
    assert always_b["over_status_quo_high"] < 0
    client.save_to_json_file(path := str(tmp_path / "saved.json"))
    again = BatchClient.load_from_json_file(path).estimate_effects()
    pd.testing.assert_frame_equal(again, client.estimate_effects())


def test_a_new_arm_is_still_learned_and_a_batch_may_hold_nobody_who_kept_theirs():
    client = panel(new_client(uniform_strategy(), "AB", status_quo="A"), 1000, 3, borrowed)
    for person in range(6):  # About half of these batches hold one person who switches.
        client.attach_outcomes(
            client.get_next_batch(pd.DataFrame({"unit_id": [person]})).assign(y=0)
        )
    client.add_arms(pd.DataFrame({"arm": ["C"]}))
    batch = client.get_next_batch(pd.DataFrame({"unit_id": range(1000)}))
    client.attach_outcomes(
        batch.assign(y=np.random.default_rng(1).normal(2.0 * (batch["arm"] == "C")))
    )
    assert client.estimate_effects()["n_units"].iloc[2] == (batch["arm"] == "C").sum()
    assert client.get_best_parameterization()[0] == {"arm": "C"}


def test_carry_over_is_found_on_dask(tmp_path):
    client, rng = new_client(uniform_strategy(), "AB"), np.random.default_rng(0)
    client.store_rows_in(tmp_path)
    last = np.full(1500, "")
    for _ in range(3):
        batch = client.get_next_batch(dd.from_pandas(pd.DataFrame({"unit_id": range(1500)}), 2))
        batch = batch.compute().sort_values("unit_id")
        outcome, last = borrowed(arm := batch["arm"].to_numpy(str), last), arm
        client.attach_outcomes(batch[["unit_id", "trial_index"]].assign(y=rng.normal(outcome)))
    assert errors_off(client.estimate_effects().iloc[1], 0.3 - 0.9 * 2 / 3) < Z
    assert client.estimate_winner()["arm"] == "A"


def test_where_nothing_carries_over_every_row_counts():
    client = panel(
        new_client(top_two_strategy(), "ABC"), 1000, 4, lambda arm, _: 0.1 * (arm == "B")
    )
    table = client.estimate_effects()
    assert table["n_units"].sum() == 4000 and set(table["note"]) == {""}


def test_a_log_whose_people_kept_their_arms_is_not_taken_for_fresh_draws():
    rng, keen = np.random.default_rng(0), np.arange(2000) % 2
    chance = 0.2 + 0.6 * keen
    treated = rng.random(2000) < chance
    people = pd.DataFrame({"unit_id": range(2000), "arm": np.where(treated, "B", "A")})
    people["propensity"] = np.where(treated, chance, 1 - chance)
    client = new_client(uniform_strategy(), "AB")
    client.attach_log(pd.concat(people.assign(batch=t, y=rng.normal(2 * keen)) for t in range(3)))
    row = client.estimate_effects().iloc[1]
    assert row["note"] == "" and errors_off(row, 0) < Z


@pytest.mark.parametrize("options", [{}, {"sticky": True}, {"sticky": True, "cluster": "home"}])
def test_an_arm_that_drives_people_away_is_not_ok(options):
    client = new_client(uniform_strategy(**options), "ABC", status_quo="A")
    rng, people = np.random.default_rng(0), pd.DataFrame({"unit_id": range(1800)})
    for _ in range(3):
        batch = client.get_next_batch(people.assign(home=people["unit_id"] // 6))
        client.attach_outcomes(batch.assign(y=rng.normal(size=len(batch))))
        people = people[rng.random(len(batch)) < np.where(batch["arm"] == "B", 0.7, 0.85)]
    assert client.estimate_effects()["status"].tolist() == ["ok", "changes who comes back", "ok"]
    assert client.estimate_policy_value().table["status"][0] == "an arm changes who comes back"
