from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

from ax_rho.data.goals import Constraint
from ax_rho.limits.conflicts import explain
from ax_rho.limits.guardrails import Guardrail
from ax_rho.limits.projection import FeasibleSet, InfeasibleLimits, MeanLimit
from ax_rho.limits.stacked import StackedLimits
from ax_rho.models.tests.reference import (
    F64,
    dense_covariance,
    normal,
    random_design,
    random_posterior,
    seeded,
)

ARMS = torch.eye(3, dtype=F64)


def feasible_set(design, limits=(), guardrails=()):
    members = torch.stack([design[:, 0], (design[:, 1] > 0).double()], 1)
    return FeasibleSet(
        design,
        design[:, 0] / len(design),
        members,
        0 * ARMS[:1],
        None,
        limits,
        guardrails,
        lambda failed: explain(failed, ()),
    )


def test_projection_matches_a_general_solver():
    design, scores = random_design(seeded(0), 6, 1), normal(seeded(1), 6, 3)
    cost = normal(seeded(2), 6, 3).abs()
    limits = [MeanLimit("cost", cost, 0.6), MeanLimit("share", -ARMS[2], -0.5, group=1)]
    found = feasible_set(design, limits).project(scores)
    group, start = (design[:, 1] > 0).numpy(), scores.softmax(1).numpy().ravel()
    peer = minimize(
        lambda p: p @ np.log(p / start),
        start,
        bounds=[(1e-9, 1)] * 18,
        constraints=[
            {"type": "eq", "fun": lambda p: p.reshape(6, 3).sum(1) - 1},
            {"type": "ineq", "fun": lambda p: 0.6 - p @ cost.numpy().ravel() / 6},
            {"type": "ineq", "fun": lambda p: p.reshape(6, 3)[group, 2].mean() - 0.5},
        ],
        tol=1e-12,
    )
    np.testing.assert_allclose(found.numpy().ravel(), peer.x, atol=1e-4)


def test_newton_and_descent_find_the_same_projections_along_a_path(monkeypatch):
    design, cost = random_design(seeded(0), 60, 1), normal(seeded(2), 60, 3).abs()
    limits = [MeanLimit("cost", cost, 0.6), MeanLimit("share", -ARMS[2], -0.5, group=1)]
    newton = feasible_set(design, limits)
    monkeypatch.setattr("ax_rho.limits.projection.NEWTON_LIMITS", 0)
    descent = feasible_set(design, limits)
    scores = 0 * cost
    for seed in range(8):
        scores = scores + 0.5 * normal(seeded(seed), 60, 3) + (2 if seed < 4 else -3) * cost
        found = newton.project(scores)
        assert newton.last is not None
        torch.testing.assert_close(found, descent.project(scores), atol=1e-5, rtol=0)


@pytest.mark.parametrize("sharpness", [1, 2000])
def test_limits_on_arms_alone_take_a_shorter_way_to_the_same_place(monkeypatch, sharpness):
    monkeypatch.setattr("ax_rho.limits.projection.NEWTON_LIMITS", 0)
    design, scores = random_design(seeded(0), 60, 1), sharpness * normal(seeded(1), 60, 3)
    rows = [(ARMS[1] + 3 * ARMS[2], 0.7), (-ARMS[1], -0.45)]
    by_arm = [MeanLimit("", values, bound) for values, bound in rows]
    by_unit = [MeanLimit("", values.repeat(60, 1), bound) for values, bound in rows]
    found = [feasible_set(design, limits).project(scores) for limits in (by_arm, by_unit)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_maximise_matches_a_linear_program():
    design, values = random_design(seeded(3), 50, 1), normal(seeded(4), 50, 3)
    cost = torch.tensor([0.0, 1.0, 3.0], dtype=F64)
    found, _ = feasible_set(design, [MeanLimit("cost", cost, 0.4)]).maximise(values)
    peer = linprog(
        -values.flatten().numpy(),
        A_ub=[cost.repeat(50).numpy()],
        b_ub=[20],
        A_eq=np.kron(np.eye(50), np.ones(3)),
        b_eq=np.ones(50),
    )
    assert (found * values).sum() == pytest.approx(-peer.fun, rel=1e-3)


@pytest.mark.parametrize("runs", [(), (2,)])
def test_conflicting_limits_are_named_with_the_nearest_bound(runs):
    limits = [
        MeanLimit("cost <= 0.2", torch.tensor([0.0, 1.0, 3.0], dtype=F64), 0.2),
        MeanLimit("share >= 0.5", -ARMS[2], -0.5, to_stated=-1),
    ]
    single = feasible_set(random_design(seeded(5), 9, 1), limits)
    feasible = StackedLimits(single, *runs) if runs else single
    with pytest.raises(InfeasibleLimits) as error:
        feasible.project(torch.zeros(*runs, 9, 3, dtype=F64))
    assert "cost <= 0.2 is 1.5" in str(error.value)
    assert "share >= 0.5 is 0.0666" in str(error.value)


def test_a_binding_guard_holds_with_its_stated_probability():
    design = random_design(seeded(7), 200, 2)
    means = random_posterior(6, 3).at(design.mean(0))
    means = replace(means, mean=torch.tensor([[-1.0], [1.0], [0.5]], dtype=F64))
    floor = Constraint("floor", (), -1.0, -0.05, 0.0, known=False)
    guardrail = Guardrail.unproven(floor, 2.326, 1, means.mean[:, 0])
    guardrail = guardrail.given(means, torch.ones(3), torch.zeros(3, dtype=torch.bool))
    found = feasible_set(design, guardrails=[guardrail]).project(torch.zeros(200, 3, dtype=F64))
    root = torch.linalg.cholesky(dense_covariance(means))
    truths = means.mean[:, 0] + normal(seeded(8), 100_000, 3) @ root.T
    assert 0.007 < (truths @ found.mean(0) - truths[:, 1] < -0.05).double().mean() < 0.011
