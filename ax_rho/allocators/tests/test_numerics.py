"""The allocators on beliefs at the edge of what floating point holds."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ax_rho.allocators.interface import NextBatch, steady_sample
from ax_rho.allocators.rho import Rho
from ax_rho.allocators.roots import learned, own_root_after
from ax_rho.allocators.top_two import TopTwo
from ax_rho.linalg import weighted_gram
from ax_rho.models.belief import LinearBelief
from ax_rho.models.posterior import Posterior
from ax_rho.models.tests.reference import (
    F64,
    dense_covariance,
    normal,
    random_design,
    random_posterior,
    seeded,
)

ALLOCATORS = [Rho(), Rho(earn=0.5), TopTwo()]


def planned(allocator, posterior, design, goal="policy", pending=None):
    sample = replace(steady_sample(design, 3, batch_size=200, goal=goal), pending=pending)
    plan = allocator.plan(NextBatch.of(LinearBelief(posterior), sample), seeded(0))
    return plan.policy.log_weights(design, None).softmax(-1)


def hard_case(seed):
    """Collinear columns of any size, and doubt only where the data so far could not reach."""
    rng, generator = np.random.default_rng(seed), seeded(seed)
    n_arms, n_columns = rng.choice([2, 3, 9]), rng.choice([2, 6, 20, 60])
    rank = max(1, int(n_columns * rng.random()))
    sizes = 10 ** (rng.choice([0, 3]) * normal(generator, n_columns))
    design = normal(generator, 60, rank) @ normal(generator, rank, n_columns) * sizes
    design[:, 0] = sizes[0] = 1
    noise, unit = 10.0 ** -rng.uniform(0, 16), 10.0 ** rng.uniform(-60, 60)
    gram = weighted_gram(design, torch.ones(60, n_arms, dtype=F64))
    values, vectors = torch.linalg.eigh(gram / sizes / sizes[:, None])
    own = vectors * (1 + values.clamp_min(0)[:, None] / noise).rsqrt() / sizes[:, None]
    shared = own @ normal(generator, n_arms, n_columns, rng.choice([0, 1, 30]))
    mean = normal(generator, n_arms, n_columns) / sizes * rng.choice([0, noise**0.5, 1])
    mean[:, 0] += rng.choice([0, 1e9])
    variance = mean.new_full((n_arms,), noise * unit**2)
    posterior = Posterior(unit * mean, unit * own, unit * shared, variance, variance[0] * seed)
    return posterior, design, rng.choice(["policy", "best_arm"]), gram if seed % 3 == 0 else None


@pytest.mark.parametrize("allocator", ALLOCATORS, ids=repr)
def test_clean_outcomes_and_collinear_columns_in_any_unit_give_a_plan(allocator):
    for seed in range(64, 94):
        assert planned(allocator, *hard_case(seed)).isfinite().all(), seed


@pytest.mark.parametrize("allocator", ALLOCATORS, ids=repr)
@pytest.mark.parametrize("goal", ["policy", "best_arm"])
def test_a_plan_owes_nothing_to_the_unit_or_the_offset(allocator, goal):
    belief = LinearBelief(random_posterior(3, 5, effect=0.1))
    design = random_design(seeded(1), 60, 2)
    plain = planned(allocator, belief.posterior, design, goal)
    assert plain.std() > 0.02
    for unit, offset in [(1e-60, 0), (1e60, 0), (3e-7, 30), (1, -1e8)]:
        moved = belief.adjusted(unit, torch.full((5, 1), offset, dtype=F64)).posterior
        assert planned(allocator, moved, design, goal) == pytest.approx(plain, abs=1e-3)


def test_the_doubt_that_is_left_matches_the_dense_update():
    posterior, design = random_posterior(0), random_design(seeded(1), 2, 2)  # of rank 2, not 3
    information = weighted_gram(design, 50 * normal(seeded(2), 2, 4).square())
    now = dense_covariance(posterior)
    expected = torch.linalg.inv(torch.linalg.inv(now) + torch.block_diag(*information))
    after = learned(posterior.own, posterior.shared, information)
    left = replace(posterior, own=own_root_after(posterior.own, information), shared=after.shared)
    assert dense_covariance(left) == pytest.approx(expected, abs=1e-10)
    assert left.own @ left.own.mT == pytest.approx(after.own, abs=1e-10)
