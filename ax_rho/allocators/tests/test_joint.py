"""Plans over several metrics, against the final choice played out by brute force."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from ax_rho.allocators.contenders import Contenders, priced
from ax_rho.allocators.interface import NextBatch, PlanningSample, steady_sample
from ax_rho.allocators.joint import JointLookahead, _Forecast
from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.allocators.rho import Rho
from ax_rho.allocators.stake import Stake, Stakes
from ax_rho.allocators.tests.test_numerics import hard_case
from ax_rho.allocators.tests.test_rho import ONE, independent
from ax_rho.allocators.top_two import TopTwo
from ax_rho.linalg import weighted_gram
from ax_rho.models.belief import LinearBelief
from ax_rho.models.tests.reference import (
    F64,
    dense_covariance,
    normal,
    random_design,
    random_posterior,
    seeded,
)

SIGMAS = 2.33


def choice(objectives, guardrails=(), targets=ONE, **options):
    single = torch.ones(len(objectives[0].posterior.mean), dtype=torch.bool)
    for budget in options.get("budgets", ()):
        single &= budget[0] <= 0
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
    mixes = grid(len(units), 24 if stakes.mixes else 1)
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
    "a frontier with a laggard": frontier([1, 0.9, 0.3, 0.2], [0.6, 0.7, 1.5, 0.2]),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_rho_gains_most_of_what_the_best_shares_on_a_grid_do(name):
    decision, n_units = PROBLEMS[name], 1000
    value = constrained_value if decision.stakes.guardrails else hypervolume
    n_arms = len(decision.stakes.single)
    best = max(value(decision.stakes, n_units * point) for point in grid(n_arms, 6))
    even = value(decision.stakes, np.full(n_arms, n_units / n_arms))
    ours = value(decision.stakes, n_units * shares(Rho(), decision, n_units))
    assert ours - even > 0.85 * (best - even) > 0


@pytest.mark.parametrize("allocator", [Rho(), TopTwo()], ids=repr)
def test_a_close_call_in_a_dent_of_the_frontier_is_studied(allocator):
    """No weighted sum would ever choose the third or fourth arm. The fifth is clearly beaten."""
    found = shares(allocator, frontier([3, 0.2, 1, 1, 0.3], [0.2, 3, 1, 1, 0.3]), 1000)
    assert found[2:4].sum() > 0.5 and found[4] < 0.1


def test_top_two_matches_resampling_of_the_constrained_winner():
    decision = guarded([0, 0.2, 0.25, 0.6], [1, 0.5, 0.1, -0.05])
    gain, room = (futures(s, 1e12, i, 200_000)[0] for i, s in enumerate(decision.stakes.all))
    winners = np.where(room >= 0, gain, -np.inf).argmax(1)
    first, second = winners[:50_000], np.random.default_rng(0).choice(winners, (50_000, 30))
    challenger = second[np.arange(50_000), (second != first[:, None]).argmax(1)]
    expected = np.bincount(np.r_[first, challenger]) / 100_000
    # Ours counts 2,048 worlds, so a share's standard error is at most 0.011.
    assert shares(TopTwo(), decision, 1000) == pytest.approx(expected, abs=3 * 0.011)


def test_the_contending_policies_match_linear_programs():
    generator, weight = seeded(0), torch.full((6,), 1 / 6, dtype=F64)
    values, limits = normal(generator, 20, 6, 4), normal(generator, 20, 2, 6, 4) / 2 + 0.15
    limits[..., 0] = -0.1
    chosen, _ = priced(values, limits, weight)
    one_each = {"A_eq": np.kron(np.eye(6), np.ones(4)), "b_eq": np.ones(6)}
    for value, limit, ours in zip(values, limits, chosen, strict=True):
        best = (
            -linprog(-value.numpy().ravel(), limit.flatten(1).numpy(), [0, 0], **one_each).fun / 6
        )
        assert (limit * ours).sum((1, 2)).max() / 6 < 0.01
        # At the last temperature, softness costs at most 0.02 log 4.
        assert (value * ours).sum() / 6 == pytest.approx(best, abs=0.028)


def personal(n_objectives, n_guardrails, mixes=True):
    design = random_design(seeded(0), 30, 2)
    objectives = [Stake(random_posterior(seed)) for seed in range(n_objectives)]
    room = random_posterior(7, n_features=0)
    guardrails = [Stake(room, -0.05, 0, 1.0, SIGMAS)] * n_guardrails
    decision = choice(objectives, guardrails, design, mixes=mixes, status_quo=0)
    return Contenders(decision, seeded(1)), weighted_gram(design, design.new_full((30, 4), 3))


def test_the_forecast_matches_a_dense_update_with_an_unknown_batch_effect():
    contenders, gram = personal(1, 0)
    posterior = contenders.stakes.objectives[0].posterior
    forecast = _Forecast(Stake(posterior, threshold=0.0), contenders)
    level = torch.eye(3, dtype=F64)[0].repeat(4)
    now = dense_covariance(posterior)
    error = torch.block_diag(*(gram / posterior.noise_variance[:, None, None])).inverse()
    after = (
        now - now @ (now + posterior.batch_variance * level.outer(level) + error).inverse() @ now
    )
    exposure = (contenders.probabilities.mT @ contenders.decision.targets / 30).flatten(1)
    found = forecast.covariance(forecast.left_after(gram)) * forecast.unit**2
    assert found == pytest.approx(exposure @ after @ exposure.T, rel=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (2, 0), (3, 0, False), (2, 1, False)], ids=str)
def test_the_gradient_matches_finite_differences(shape):
    contenders, gram = personal(*shape)
    lookahead = JointLookahead(contenders, 1.0, None)
    change = gram * torch.tensor([1, -1, 2, 0])[:, None, None]
    slope = (lookahead.gradient(lookahead(gram)) * change).sum()
    up, down = (lookahead(gram + step * change).soft_gain for step in (0.001, -0.001))
    assert float(slope) == pytest.approx(float(up - down) / 0.002, rel=0.03)


@pytest.mark.parametrize("allocator", [Rho(), TopTwo()], ids=repr)
def test_clean_outcomes_and_collinear_columns_in_any_unit_give_a_plan(allocator):
    for seed in range(64, 84):
        posterior, design, goal, pending = hard_case(seed)
        sample, room = steady_sample(design, 3, goal=goal), posterior.at(design.mean(0))
        guardrails = [Stake(room, float(room.mean.mean()), sigmas=SIGMAS)] * (seed % 4 > 0)
        objectives = [Stake(posterior)] * (2 - seed % 2)
        decision = choice(objectives, guardrails, sample.decision.targets, mixes=goal == "policy")
        sample = replace(sample, decision=decision, pending=pending)
        plan = allocator.plan(NextBatch.of(LinearBelief(posterior), sample), seeded(0))
        assert plan.policy.log_weights(design, None).softmax(-1).isfinite().all(), seed


@pytest.mark.parametrize("allocator", [Rho(), TopTwo()], ids=repr)
@pytest.mark.parametrize("affordable", [0, 1])
def test_budgets_that_leave_one_arm_or_none_still_give_a_plan(allocator, affordable):
    objectives = frontier([1, 0.9, 0.3], [0.6, 0.7, 1.5]).stakes.objectives
    decision = choice(objectives, budgets=[torch.arange(3.0)[None] + 1 - affordable])
    assert shares(allocator, decision, 1000).sum() == pytest.approx(1)
