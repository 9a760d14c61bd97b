"""RHO and Top-Two keep the status quo measured, and split evenly when there is nothing to gain."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import brentq

from ax_rho import Share, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.allocators.interface import MeasuringPolicy, NextBatch, SoftmaxPolicy, steady_sample
from ax_rho.allocators.rho import Rho
from ax_rho.allocators.top_two import TopTwo
from ax_rho.models.belief import LinearBelief
from ax_rho.models.posterior import Posterior
from ax_rho.models.tests.reference import F64, normal, random_design, seeded
from integration_tests.helpers import new_client

PLANNERS = pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy])
CLOSE = {"A": 0, "B": 0.55, "C": 0.0, "D": 0.5}


def run(strategy, means, *, seed=0, size=500, status_quo="A", constraints=None, **options):
    """The client, and each arm's share of the batches after the first."""
    client = new_client(
        strategy(batches=4, **options),
        means,
        seed=seed,
        status_quo=status_quo,
        constraints=constraints,
    )
    rng, arms = np.random.default_rng(seed), []
    for number in range(4):
        batch = client.get_next_batch(pd.DataFrame({"unit_id": np.arange(size) + number * size}))
        client.attach_outcomes(batch[["unit_id"]].assign(y=rng.normal(batch["arm"].map(means))))
        arms.append(batch["arm"])
    return client, pd.concat(arms[1:]).value_counts(normalize=True)


def test_kept_arms_are_raised_to_an_even_share_and_the_rest_keep_their_ratios():
    inner = SoftmaxPolicy(normal(seeded(0), 5, 3, 3))
    design, allowed = random_design(seeded(1), 60, 2), normal(seeded(2), 60, 5) > -0.3
    allowed[:, 4] |= ~allowed.any(1)
    scores = MeasuringPolicy(inner, torch.tensor([1, 3])).log_weights(design, allowed)
    before = inner.log_weights(design, None).where(allowed, -torch.inf).softmax(1).numpy()
    least = (allowed * torch.tensor([0, 1, 0, 1, 0]) / allowed.sum(1, True).double()).numpy()
    for found, q, low in zip(
        scores.where(allowed, -torch.inf).softmax(1), before, least, strict=True
    ):
        scale = brentq(lambda c: np.maximum(c * q, low).sum() - 1 - 1e-12, 0, 2)  # noqa: B023
        assert found.tolist() == pytest.approx(np.maximum(scale * q, low), abs=1e-6)


@PLANNERS
def test_the_winners_lift_is_as_tight_as_by_an_even_split(strategy):
    def width(strategy):
        tables = (run(strategy, CLOSE, seed=seed)[0].estimate_effects() for seed in range(3))
        rows = pd.concat(tables).query("arm == 'B'")
        return (rows["difference_high"] - rows["difference_low"]).mean()

    assert width(strategy) <= 1.02 * width(uniform_strategy)
    shares = run(strategy, CLOSE)[1]
    assert shares["A"] == pytest.approx(0.25, abs=0.01) and shares["C"] < 0.2


@PLANNERS
def test_control_share_and_hard_limits_come_first(strategy):
    assert run(strategy, CLOSE, control_share=0.05)[1]["A"] == pytest.approx(0.05, abs=0.005)
    assert run(strategy, CLOSE, shares=[Share("A", most=0.1)])[1]["A"] < 0.105
    assert run(strategy, CLOSE, capacity={"A": 20})[1]["A"] <= 20 / 500


def test_a_budget_is_still_spent_on_the_arms_in_doubt():
    costs = pd.DataFrame({"arm": list(CLOSE), "cost": [0.0, 1.0, 5.0, 1.0]})
    shares = run(rho_strategy, CLOSE, arms=costs, constraints=["cost <= 0.7"])[1]
    assert shares["A"] >= 0.245 and min(shares["B"], shares["D"]) > 2 * shares["C"]


@PLANNERS
def test_a_certain_winner_brings_an_even_split(strategy):
    client, shares = run(strategy, {"A": 0, "B": 2, "C": 0.3, "D": 0.4}, status_quo=None)
    assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.005)
    assert client.get_plans()["stop_reason"].iloc[-1] == "next to nothing to gain"


@pytest.mark.parametrize(
    ("strategy", "option"), [(rho_strategy, {"earn": 1}), (top_two_strategy, {"coin": 1})]
)
def test_earning_gives_up_measurement(strategy, option):
    assert run(strategy, {"A": 0, "B": 2, "C": 0.3}, **option)[1]["B"] > 0.9


@pytest.mark.parametrize("allocator", [Rho(), TopTwo()])
def test_simulations_side_by_side_each_get_their_own_plan(allocator):
    mean = torch.tensor([[-3, 0.1, 0, -3, -3], [-3, 0, 9, -3, -3]], dtype=F64)[..., None]
    own = torch.full((2, 5, 1, 1), 0.3, dtype=F64)
    posterior = Posterior(mean, own, own[..., :0], own[..., 0, 0], mean.new_zeros(2))
    design = torch.ones(2, 1, 1, dtype=F64)
    batch = NextBatch.of(LinearBelief(posterior), steady_sample(design, 2, batch_size=20))
    plan = allocator.plan(replace(batch, control=0), seeded(0))
    in_doubt, decided = plan.policy.log_weights(design, None).softmax(-1)[:, 0]
    assert in_doubt[0] == pytest.approx(0.2) and in_doubt[1:3].sum() > 0.7
    assert decided.tolist() == pytest.approx([0.2] * 5)
