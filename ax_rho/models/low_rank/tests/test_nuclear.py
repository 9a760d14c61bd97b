from dataclasses import replace

import pytest
import torch

from ax_rho.models.low_rank.arm_rows import ArmGroups
from ax_rho.models.low_rank.nuclear import NuclearRegression, shrink_spectrum
from ax_rho.models.low_rank.tests.problems import low_rank_matrix, observe, randn, seeded
from ax_rho.models.observed_rows import Rows
from benchmarks.real.solver import convex_solver


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_shrinking_agrees_with_the_svd(shape):
    matrix = randn(seeded(), *shape)
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    threshold = float(values[1:3].mean())
    fit = shrink_spectrum(matrix, threshold)
    assert len(fit.singular_values) == 2
    torch.testing.assert_close(fit.matrix, left * (values - threshold).clamp_min(0) @ right)


def test_sums_by_arm_agree_with_one_hot_products():
    generator = seeded()
    arm = torch.tensor([3, 0, 3, 1, 0, 3])
    weights, values = randn(generator, 6, 2), randn(generator, 6, 4)
    members = torch.nn.functional.one_hot(arm, 5).double()
    expected = torch.einsum("na,nd,nc->adc", members, weights, values)
    torch.testing.assert_close(ArmGroups(arm, 5).total(weights, values), expected)


@pytest.mark.parametrize(("n_arms", "n_columns", "share"), [(8, 6, 0.3), (5, 9, 0.05)])
def test_matches_a_general_convex_solver(n_arms, n_columns, share):
    generator = seeded(n_arms)
    rows = observe(generator, low_rank_matrix(generator, n_arms, n_columns), 120)
    rows = replace(rows, weight=randn(generator, 120).exp(), outcome=rows.outcome + 3 * rows.batch)
    problem = NuclearRegression(rows)
    penalty = share * problem.largest_penalty()
    fit = problem.solve(penalty)
    matrix, optimum = convex_solver(rows, penalty, "CLARABEL")
    assert problem.objective(fit, penalty) == pytest.approx(optimum, rel=1e-6)
    torch.testing.assert_close(fit.matrix, matrix, atol=2e-3, rtol=0)


def test_largest_penalty_is_where_the_fit_vanishes():
    generator = seeded()
    problem = NuclearRegression(observe(generator, low_rank_matrix(generator), 500))
    assert len(problem.solve(1.01 * problem.largest_penalty()).singular_values) == 0
    assert len(problem.solve(0.99 * problem.largest_penalty()).singular_values) == 1


def test_a_warm_start_saves_iterations():
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator), 1000)
    earlier = NuclearRegression(rows.subset(slice(0, 980))).solve(10.0)
    problem = NuclearRegression(rows)
    cold, warm = (problem.solve(10.0, start, tolerance=0.01) for start in (None, earlier))
    assert warm.iterations < 0.75 * cold.iterations
    assert problem.objective(warm, 10.0) == pytest.approx(problem.objective(cold, 10.0), rel=1e-4)


def test_outcomes_that_never_vary_give_the_zero_matrix():
    ones = torch.ones(6, dtype=torch.float64)
    rows = Rows(randn(seeded(), 6, 3), torch.arange(6) % 2, ones, ones, torch.zeros(6).long(), 2)
    assert not NuclearRegression(rows).solve(0.0).matrix.any()
