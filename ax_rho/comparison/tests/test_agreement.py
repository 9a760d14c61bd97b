"""Given the Ax path's own assignments, the fast path must compute the same probabilities."""

import numpy as np
import pandas as pd
import pytest
import torch

from ax_rho import Prior, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.comparison import compare, fast_path
from ax_rho.comparison.arena import Arena
from ax_rho.comparison.ax_path import client_for
from ax_rho.comparison.problems import DayOfWeek, FixedArms, Personalization

PEOPLE = Personalization(
    context_variance=5, prior_variance=0.003, batches=3, n_arms=4, n_features=2
)
DAYS = DayOfWeek(prior_variance=0.003, batches=3, n_arms=4, batch_size=[60, 40, 200])
COSTS = FixedArms([3, 3.1, 3.2, 3.6], noise_sd=1, batches=3, batch_size=80, minimize=True)
TOLD = {"features": PEOPLE.features, "prior": PEOPLE.prior}
SEGMENTS = pd.DataFrame({"x0": [3.0, -2.0], "x1": [1.0, 2.0], "n_units": [3, 1]})
WEEK = {"features": DAYS.features, "prior": DAYS.prior, "target": DAYS.week, "goal": "best_arm"}
SHIFTED = Prior(noise_variance=1, mean=3, arm_effects=0.05)
EXACT, SAMPLED = 1e-9, 0.06  # The paths give their Monte Carlo planners different random numbers.

CASES = {
    "top_two": (PEOPLE, top_two_strategy(**TOLD), EXACT),
    "top_two_floor": (PEOPLE, top_two_strategy(coin=1, floor=0.3, **TOLD), EXACT),
    "top_two_learned": (PEOPLE, top_two_strategy(features=PEOPLE.features), 0.02),
    "top_two_minimised": (COSTS, top_two_strategy(prior=SHIFTED), EXACT),
    "deconfounded": (DAYS, top_two_strategy(**WEEK), SAMPLED),
    "rho": (PEOPLE, rho_strategy(batches=3, target=SEGMENTS, **TOLD), SAMPLED),
    "rho_learned": (COSTS, rho_strategy(batches=3), SAMPLED),
    "rho_earning": (COSTS, rho_strategy(batches=3, earn=1), SAMPLED),
    "rho_forecast": (DAYS, rho_strategy(batches=3, forecast=DAYS.forecast, **WEEK), SAMPLED),
}


@pytest.mark.parametrize(("problem", "strategy", "tolerance"), CASES.values(), ids=CASES)
def test_both_paths_give_the_same_probabilities(problem, strategy, tolerance):
    assert fast_path.supports(problem, strategy)
    arena, client = Arena(problem, 0, range(1)), client_for(problem, strategy.clone_reset(), 0)
    planner = fast_path.Planner(problem, strategy, 1, torch.Generator().manual_seed(0))
    for batch in range(problem.batches):
        units = arena.arrive()
        table = pd.DataFrame(units[0].features, index=range(len(units[0].means)))
        table["unit_id"] = table.index + 1000 * batch
        assigned = client.get_next_batch(table)
        names = {
            name: arm.parameters["arm"] for name, arm in client.experiment.arms_by_name.items()
        }
        logged = client.get_probabilities(batch).rename(columns=names)[problem.arms]
        logged = logged.droplevel(0).loc[table["unit_id"]].to_numpy()
        fast = planner.probabilities(units, batch + 1)[0].numpy()
        assert np.abs(fast - logged).mean() < tolerance

        arms = pd.Index(problem.arms).get_indexer(assigned["arm"])[None]
        outcomes = arena.play(arms)
        planner.learner.add(units, arms, outcomes)
        client.attach_outcomes(table.assign(outcome=outcomes[0]))
    assert np.abs(logged - 1 / 4).mean() > tolerance


def test_both_paths_score_the_same_data_alike():
    strategies = {"even": uniform_strategy()}
    fast, slow = (
        compare(COSTS, strategies, 12, fast=flag, workers=1, progress=False).runs
        for flag in (True, False)
    )
    # Even shares of 80 units are exact, so both paths take the same noise from each arm's queue.
    pd.testing.assert_frame_equal(fast.drop(columns="seconds"), slow.drop(columns="seconds"))
    assert fast["regret"].nunique() > 1


def test_options_that_the_fast_path_lacks_go_through_ax():
    assert not fast_path.supports(COSTS, rho_strategy(batches=3, capacity={"arm_0": 5}))
    assert not fast_path.supports(DAYS, rho_strategy(batches=3, features=DAYS.features))
