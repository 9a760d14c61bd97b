"""Under one seed, the fast path must run the very experiment that the Ax path does."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ax_rho import Prior, Share, real_strategy, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.comparison import ax_path, compare, fast_path, replicate
from ax_rho.comparison.problems import (
    DayOfWeek,
    FixedArms,
    Limit,
    Personalization,
    Replay,
    WrongModel,
)
from ax_rho.comparison.truth import Truth

PEOPLE = Personalization(
    context_variance=5, prior_variance=0.003, batches=3, n_arms=4, n_features=2, batch_size=150
)
DAYS = DayOfWeek(prior_variance=0.003, batches=3, n_arms=4, batch_size=[60, 40, 200])
COSTS = FixedArms([3, 3.1, 3.2, 3.6], noise_sd=1, batches=3, batch_size=80, minimize=True)
RATES = FixedArms([0.1, 0.2, 0.25, 0.3], batches=3, batch_size=200).with_status_quo("arm_0")
PRICES = pd.DataFrame({"arm": RATES.arms, "cost": [0, 1, 2, 6]})
PRICED = RATES.with_limits(Limit("cost", PRICES["cost"].tolist(), "<=", 2.5))
TOLD = {"features": PEOPLE.features, "prior": PEOPLE.prior}
SEGMENTS = pd.DataFrame({"x0": [3.0, -2.0], "x1": [1.0, 2.0], "n_units": [3, 1]})
WEEK = {"features": DAYS.features, "prior": DAYS.prior, "target": DAYS.week, "goal": "best_arm"}
LEAST = {"shares": [Share(least=0.15)]}


def towns():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"arm": rng.integers(3, size=900), "age": rng.lognormal(3, 1, 900)})
    table["town"] = rng.choice(["north", "south", "isle"], 900, p=[0.6, 0.37, 0.03])
    table["y"] = rng.normal(table["arm"] * (table["town"] == "north") / 3)
    options = {"batches": 3, "batch_size": 40, "min_rows": 5, "reuse_rows": True}
    return Replay(table, arm="arm", outcome="y", features=["town", "age"], **options)


def world(kind, earn=0.0, **options):
    problem = WrongModel(kind, batches=3, goal="policy", **{"batch_size": 400} | options)
    return problem, rho_strategy(batches=3, earn=earn, **problem.options)


CASES = {
    "top_two": (PEOPLE, top_two_strategy(**TOLD)),
    "top_two_learned": (PEOPLE, top_two_strategy(features=PEOPLE.features, floor=0.3)),
    "top_two_minimised": (
        COSTS,
        top_two_strategy(prior=Prior(noise_variance=1, mean=3, arm_effects=0.05)),
    ),
    "top_two_control": (RATES, top_two_strategy()),
    "top_two_shares": (PEOPLE, top_two_strategy(**TOLD, **LEAST)),
    "deconfounded": (DAYS, top_two_strategy(**WEEK)),
    "uniform": (COSTS, uniform_strategy(shares=[Share("arm_1", most=0.1)])),
    "rho": (PEOPLE, rho_strategy(batches=3, **TOLD)),
    "rho_target": (PEOPLE, rho_strategy(batches=3, target=SEGMENTS, **TOLD)),
    "rho_linear": (PEOPLE, rho_strategy(batches=3, features=PEOPLE.features, model="linear")),
    "rho_earning": (COSTS, rho_strategy(batches=3, earn=1)),
    "rho_forecast": (DAYS, rho_strategy(batches=3, forecast=DAYS.forecast, **WEEK)),
    "rho_control": (RATES, rho_strategy(batches=3)),
    "rho_shares": (RATES, rho_strategy(batches=3, control_share=0.3, **LEAST)),
    "rho_shares_by_person": (PEOPLE, rho_strategy(batches=3, **TOLD, **LEAST)),
    "rho_capacity": (RATES, rho_strategy(batches=3, capacity={"arm_3": 40})),
    "rho_budget": (PRICED, rho_strategy(batches=3, arms=PRICES)),
    "rho_categories": (towns(), rho_strategy(batches=3, features=["town", "age"])),
    "rho_curves": world("u_shape", batch_size=800),
    "rho_wild_values": world("wild_values"),
    "rho_drift": world("shifting_population", batch_size=[30, 300, 300]),
    "rho_heavy_tails": world("heavy_tails", earn=0.5, batch_size=1500),
    "rho_change": world("growing_effect"),
}


@pytest.mark.parametrize(("problem", "strategy"), CASES.values(), ids=CASES)
def test_both_paths_give_the_same_probabilities_arms_and_recommendation(problem, strategy):
    assert fast_path.supports(problem, strategy)
    snapshot = ax_path.blank_snapshot(problem, strategy, ax_path.client_seed(strategy, 0, 0))
    fast = fast_path.SideBySide(snapshot, [Truth(problem, 0, index) for index in range(3)])
    planned = [fast.run_batch()[1].numpy() for _ in range(problem.batches)]
    fast.learner.meet_population()

    slow = replicate(problem, strategy, 1)
    names = {name: a.parameters["arm"] for name, a in slow.client.experiment.arms_by_name.items()}
    tilt = 0.0
    for batch, probabilities in enumerate(planned):
        logged = slow.client.get_probabilities(batch).rename(columns=names)[problem.arms]
        # RHO scores its plans in single precision.
        assert np.abs(probabilities - logged.to_numpy()).max() < 1e-5
        ours, theirs = fast.truths[1].played[batch].arms, slow.truth.played[batch].arms
        if snapshot.settings.capacity:  # The balanced draw magnifies that difference.
            assert np.abs(np.bincount(ours) - np.bincount(theirs)).max() <= 1
        else:
            assert (ours == theirs).all()
        tilt = max(tilt, np.abs(logged - 1 / len(problem.arms)).max(axis=None))
    assert tilt > 0.05
    assert (fast.recommended(fast.learner.beliefs())[1] == slow.recommended).all()


@pytest.mark.parametrize("case", ["top_two", "top_two_minimised", "rho_earning"])
def test_both_paths_give_the_same_scores(case):
    problem, strategy = CASES[case]
    fast, slow = (
        compare(problem, {"a": strategy}, 3, fast=flag, workers=1, progress=False).runs
        for flag in (True, False)
    )
    pd.testing.assert_frame_equal(
        fast.drop(columns="seconds"), slow.drop(columns="seconds"), check_like=True
    )
    assert fast["cumulative_regret"].nunique() > 1


@pytest.mark.parametrize("sign", [1, -1])
def test_both_paths_show_the_same_lifts(sign):
    means, options = sign * np.array([0, 0.1, 0.4]), {"batches": 2, "batch_size": 150}
    problem = FixedArms(means, noise_sd=1, minimize=sign < 0, **options).with_status_quo("arm_0")
    strategies = {"a": rho_strategy(batches=2)}
    fast, slow = (
        compare(problem, strategies, 6, power=True, fast=flag, workers=1, progress=False).runs
        for flag in (True, False)
    )
    columns = ["power", "pairwise_power", "true_lift"]
    pd.testing.assert_frame_equal(fast[columns], slow[columns])
    assert 0 < fast["power"].mean() < 1 and fast["true_lift"].eq(0.4).all()


def test_what_depends_on_a_replications_history_goes_through_ax():
    guarded = WrongModel("plain", guardrail="safe")
    assert not fast_path.supports(guarded, rho_strategy(batches=4))
    assert not fast_path.supports(WrongModel("early_converters"), rho_strategy(batches=4))
    assert not fast_path.supports(PEOPLE, real_strategy(features=PEOPLE.features))
    assert not fast_path.supports(PEOPLE, top_two_strategy(model="low_rank"))
    assert not fast_path.supports(
        RATES, rho_strategy(batches=3, arms=PRICES, total_budget={"cost": 9})
    )


def test_totals_are_planned_on_as_their_units_would_be():
    problem = FixedArms([0.1, 0.11, 0.13, 0.12], batches=2, batch_size=1500)
    strategy = rho_strategy(batches=2, capacity={"arm_2": 300})
    slow = replicate(problem, strategy)
    first = slow.client.get_log().query("trial_index == 0").groupby("arm")["outcome"]

    snapshot = ax_path.blank_snapshot(problem, strategy, ax_path.client_seed(strategy, 0, 0))
    fast = fast_path.SideBySide(snapshot, [truth := Truth(problem, 0, 0)])
    fast.run_batch()
    totals = {"count": first.count(), "outcomes": first.mean(), "variance": first.var()}
    truth.played[0] = replace(truth.played[0], **{k: v.to_numpy() for k, v in totals.items()})
    logged = slow.client.get_probabilities(1).iloc[0]
    np.testing.assert_allclose(fast.run_batch()[0][0], logged, atol=1e-5)
