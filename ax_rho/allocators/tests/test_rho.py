import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import norm

from ax_rho.allocators import rho
from ax_rho.allocators.lookahead import FinalChoice, Lookahead
from ax_rho.limits.projection import FeasibleSet, MeanLimit
from ax_rho.linalg import normal_draws, quadratic_form, weighted_gram
from ax_rho.models.posterior import Posterior
from ax_rho.models.tests.reference import (
    F64,
    normal,
    plan_value,
    random_design,
    random_posterior,
    seeded,
)

ONE = torch.ones(1, 1, dtype=F64)


def independent(means, sds, noise=None):
    means, sds = torch.tensor(means, dtype=F64), torch.tensor(sds, dtype=F64)
    noise = torch.ones_like(means) if noise is None else torch.tensor(noise, dtype=F64)
    shared = torch.zeros(len(means), 1, 0, dtype=F64)
    return Posterior(means[:, None], sds[:, None, None], shared, noise, means.new_zeros(()))


def shares(posterior, n_units, decision=None, **options):
    decision = decision or FinalChoice(ONE)
    solution = rho.solve(posterior, ONE, ONE[0] * n_units, decision, seeded(0), **options)
    return solution.policy.log_weights(ONE, None)[0].softmax(0), solution


def test_two_arm_value_matches_the_closed_form():
    _, solution = shares(independent([0.0, 0.3], [1.0, 1.0]), 8)
    spread = (2 * (1 - 1 / (1 + 4))) ** 0.5
    expected = 0.3 * norm.cdf(0.3 / spread) + spread * norm.pdf(0.3 / spread)
    assert solution.value == pytest.approx(expected, abs=2e-3)


def test_two_arms_with_much_data_get_neymans_shares():
    found, _ = shares(independent([0.0, 0.0], [1.0, 1.0], noise=[1.0, 9.0]), 400)
    assert found[1] == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("n_arms", [4, 40])
def test_gradient_matches_autograd_through_dense_matrices(n_arms):
    posterior = random_posterior(0, n_arms, n_features=1, n_units=10 * n_arms, n_batches=2)
    design = random_design(seeded(1), 30, 1)
    units = torch.full((30,), float(n_arms), dtype=F64)
    probabilities = (0.5 * normal(seeded(2), 30, n_arms)).softmax(1).requires_grad_()
    draws = normal(seeded(3), 2, n_arms, 20_000)
    expected = plan_value(posterior, design, units, probabilities, design[:2], draws)
    expected.backward()

    lookahead = Lookahead(posterior, FinalChoice(design[:2]), seeded(4))
    precision = 1 / posterior.noise_variance[:, None, None]
    outlook = lookahead(weighted_gram(design, probabilities.detach() * n_arms) * precision)
    gradient = quadratic_form(design, lookahead.gradient(outlook) * precision) * n_arms
    assert lookahead.value(outlook) == pytest.approx(expected.item(), abs=0.006)
    assert (gradient - probabilities.grad).norm() < 0.15 * probabilities.grad.norm()


@pytest.mark.parametrize("n_units", [10, 1_000, 1_000_000])
def test_plans_beat_uniform_on_fresh_draws_at_any_size(n_units):
    posterior, design = random_posterior(5, 6), random_design(seeded(6), 100, 2)
    units = torch.full((100,), n_units / 100, dtype=F64)
    solution = rho.solve(posterior, design, units, FinalChoice(design), seeded(7), negligible=0)
    draws = normal(seeded(8), 100, 6, 500)
    planned, uniform = (
        plan_value(posterior, design, units, scores.softmax(1), design, draws)
        for scores in (solution.policy.log_weights(design, None), torch.zeros(100, 6, dtype=F64))
    )
    assert planned > uniform
    assert rho.STOP_REASONS[solution.stop] == "converged"


def test_problems_solved_together_get_the_plans_that_they_get_alone():
    posteriors = [random_posterior(seed, 5, effect=0.1 * seed) for seed in range(1, 7)]
    design, units = random_design(seeded(0), 40, 2), torch.full((40,), 10.0, dtype=F64)
    stacked = Posterior(
        *map(torch.stack, zip(*(vars(p).values() for p in posteriors), strict=True))
    )
    together = rho.solve(stacked, design, units, FinalChoice(design), seeded(1))
    alone = [rho.solve(p, design, units, FinalChoice(design), seeded(1)) for p in posteriors]
    assert len(together.steps.unique()) > 1
    assert together.value.tolist() == pytest.approx([float(s.value) for s in alone], abs=1e-5)


def test_a_clear_leader_is_compared_with_its_challenger():
    found, _ = shares(independent([0.0, 30.0, 50.0], [1.0, 1.0, 1.0]), 100)
    assert found.isfinite().all()
    assert found[0] <= found[1:].min()


def test_pending_units_are_not_sampled_twice():
    pending = torch.tensor([100.0, 0.0], dtype=F64)[:, None, None]
    found, _ = shares(independent([0.0, 0.0], [0.2, 0.2]), 100, pending=pending)
    assert found[1] > 0.9


def test_the_best_two_are_found_at_the_edge_between_second_and_third():
    posterior = independent([3.0, 1.0, 0.9, -3.0], [0.3] * 4)
    found, _ = shares(posterior, 100, FinalChoice(ONE, best_k=2))
    assert found[1:3].sum() > 0.9


def test_earning_explores_until_the_last_batch():
    posterior = independent([0.0, -0.1], [0.01, 0.5])
    early, last = (
        shares(posterior, 100, earnings_weight=rho.earnings_weight(100, later, earn=1))[0]
        for later in (1000, 0)
    )
    assert early[1] > 0.1 > 0.01 > last[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_budgeted_plan_is_within_one_percent_of_slsqp(seed):
    posterior = random_posterior(seed, 4, n_features=0, n_units=60, effect=0.1)
    cost, units = torch.tensor([0.0, 1.0, 2.0, 3.0], dtype=F64), ONE[0] * 600
    draws = normal_draws(1 << 15, 4, seeded(9))[None]

    def loss(point):
        point = torch.tensor(point, requires_grad=True)
        value = -1e3 * plan_value(posterior, ONE, units, point[None], ONE, draws)
        value.backward()
        return value.item(), point.grad.numpy()

    feasible = FeasibleSet(ONE, ONE[0], ONE, 0 * cost[None], None, [MeanLimit("cost", cost, 1.2)])
    even = feasible.project(0 * cost[None])[0].numpy()
    constraints = [
        {"type": "eq", "fun": lambda p: p.sum() - 1},
        {"type": "ineq", "fun": lambda p: 1.2 - p @ cost.numpy()},
    ]
    peer = minimize(loss, even, jac=True, bounds=[(1e-6, 1)] * 4, constraints=constraints, tol=1e-9)
    policy = shares(posterior, 600, feasible=feasible)[1].policy
    ours = feasible.project(policy.log_weights(ONE, None))[0].numpy()
    assert np.dot(ours, cost.numpy()) <= 1.2 + 1e-6
    # The planner's own draws cannot tell apart plans whose values differ by less than this.
    resolution = 0.02
    assert loss(ours)[0] - peer.fun <= max(0.01 * (loss(even)[0] - peer.fun), resolution)
