"""Plans over several metrics, against the final choice played out by brute force."""

import itertools

import numpy as np
import pytest
import torch

from ax_rho.allocators.interface import NextBatch, PlanningSample
from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.allocators.rho import Rho
from ax_rho.allocators.stake import Stake, Stakes
from ax_rho.allocators.tests.test_rho import ONE, independent
from ax_rho.models.belief import LinearBelief
from ax_rho.models.tests.reference import F64, seeded

SIGMAS = 2.33


def choice(objectives, guardrails=(), targets=ONE, **options):
    single = torch.ones(len(objectives[0].posterior.mean), dtype=torch.bool)
    return FinalChoice(targets, stakes=Stakes(objectives, guardrails, single, **options))


def shares(allocator, decision, n_units, seed=0):
    sample = PlanningSample(ONE, ONE[0] * n_units, ONE[0] * 0, decision)
    batch = NextBatch.of(LinearBelief(decision.stakes.objectives[0].posterior), sample)
    return allocator.plan(batch, seeded(seed)).policy.log_weights(ONE, None)[0].softmax(0).numpy()


def grid(n_arms, steps):
    points = itertools.product(range(steps + 1), repeat=n_arms)
    return np.array([point for point in points if sum(point) == steps]) / steps


def futures(stake, units, seed, count=4000):
    """Final means (count, n_arms) of independent arms, and their standard errors."""
    mean, before = stake.posterior.mean[:, 0].numpy(), stake.posterior.own[:, 0, 0].numpy() ** 2
    after = 1 / (1 / before + units / stake.posterior.noise_variance.numpy())
    draws = np.random.default_rng(seed).standard_normal((count // 2, len(mean)))
    return mean + np.sqrt(np.maximum(before - after, 0)) * np.r_[draws, -draws], np.sqrt(after)


def constrained_value(stakes, units):
    """The best of all single arms, or of a fine grid of mixes, that keeps the limits."""
    mixes = grid(len(units), 30 if stakes.mixes else 1)
    for budget in stakes.budgets:
        mixes = mixes[mixes @ budget[0].numpy() <= 1e-12]
    (guardrail,), gain = stakes.guardrails, futures(stakes.objectives[0], units, 0)[0]
    room, error = futures(guardrail, units, 1)
    contrast = mixes - guardrail.ratio * np.eye(len(units))[0]
    margin = SIGMAS * np.linalg.norm(contrast * error, axis=1)
    clears = (room @ contrast.T - margin >= guardrail.threshold) | (mixes[:, 0] == 1)
    return np.where(clears, gain @ mixes.T, -np.inf).max(1).mean()


def hypervolume(stakes, units):
    x, y = (futures(s, units, i)[0] - s.threshold for i, s in enumerate(stakes.objectives))
    order = np.argsort(-x, 1)
    x, y = (np.take_along_axis(each, order, 1).clip(0) for each in (x, y))
    return (x * np.diff(np.maximum.accumulate(y, 1), prepend=0)).sum(1).mean()


def guarded(gain, room, threshold=0.0, ratio=0.0, sd=0.1, **options):
    objective = Stake(independent(gain, [sd] * len(gain)))
    guardrail = Stake(independent(room, [0.1] * len(gain)), threshold, 0, ratio, SIGMAS)
    return choice([objective], [guardrail], status_quo=0, **options)


def frontier(first, second):
    return choice([Stake(independent(m, [0.15] * len(m)), 0.0) for m in (first, second)])


COST = torch.tensor([[-0.5, 0.1, 0.5]], dtype=F64)
PROBLEMS = {
    "the best arm is not yet shown safe": guarded([0, 0.5, 1.0], [1, 0.5, 0.1]),
    "the best arm is unsafe": guarded([0, 0.5, 0.45, 2.0], [1, 0.5, 0.5, -1]),
    "a relative bound": guarded([0, 0.5, 1.0], [1, 1.3, 1.0], ratio=0.9),
    "a mix": guarded([0, 0.1, 1.0], [0.3, -0.1, -0.1], mixes=True),
    "a mix within a budget": guarded([0, 0.7, 1.5], [0.2, 0.1, -0.2], mixes=True, budgets=[COST]),
    "a frontier with a dent": frontier([2, 0.2, 0.9, 0.85], [0.2, 2, 0.85, 0.9]),
    "a frontier with a laggard": frontier([1, 0.9, 0.3, 0.2], [0.6, 0.7, 1.5, 0.2]),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_rho_gains_most_of_what_the_best_shares_on_a_grid_do(name):
    decision, n_units = PROBLEMS[name], 1000
    value = constrained_value if decision.stakes.guardrails else hypervolume
    n_arms = len(decision.stakes.single)
    best = max(value(decision.stakes, n_units * point) for point in grid(n_arms, 8))
    even = value(decision.stakes, np.full(n_arms, n_units / n_arms))
    ours = value(decision.stakes, n_units * shares(Rho(), decision, n_units))
    assert ours - even > 0.85 * (best - even) > 0
