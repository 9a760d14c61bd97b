"""The sampler's steps against dense Gaussian algebra."""

from dataclasses import replace

import pytest
import torch

from ax_rho.models.low_rank import gibbs
from ax_rho.models.low_rank.rotated import RotatedRows
from ax_rho.models.low_rank.sampler import draw_matrices
from ax_rho.models.low_rank.tests.problems import low_rank_matrix, observe, randn, seeded

N_ARMS, N_COLUMNS = 4, 6


@pytest.fixture
def case():
    """Weighted rows on arms with more rows than columns, fewer, and none."""
    generator = seeded()
    arm = torch.tensor([0] * 20 + [1] * 4 + [3] * 12)[torch.randperm(36, generator=generator)]
    matrix = low_rank_matrix(generator, N_ARMS, N_COLUMNS)
    rows = observe(generator, matrix, 36, arm=arm, n_batches=3)
    rows = replace(rows, weight=(0.5 * randn(generator, 36)).exp(), batch=7 * rows.batch)
    scalars = torch.tensor([0.4, 0.2, 0.3, 0.25], dtype=torch.float64)
    basis = torch.linalg.qr(randn(generator, N_COLUMNS, 2)).Q
    chain = gibbs.Chain(basis, basis.new_tensor([0.1, 0.8, 0.5]), *scalars)
    return rows, RotatedRows(rows), chain


def spread_over_arms(rows):
    members = torch.nn.functional.one_hot(rows.arm, N_ARMS)
    return (members[:, :, None] * rows.design[:, None]).flatten(1)


def test_draws_given_the_basis_follow_the_exact_posterior(case):
    rows, data, chain = case
    columns, arms, batches = (torch.eye(n).double() for n in (N_COLUMNS, N_ARMS, 3))
    own = chain.directions * chain.arm_variance @ chain.directions.T
    own = own + chain.remainder_ratio * chain.noise_variance * columns
    slopes = torch.kron(arms, own) + torch.kron(arms * 0 + 1, columns) * 0.4 / N_COLUMNS
    effects = chain.batch_variance * (batches - 1 / 3) + 1 / gibbs.LEVEL_PRECISION
    wide = torch.cat([spread_over_arms(rows), batches[rows.batch_position]], 1)
    weighted = wide.T * rows.weight / chain.noise_variance
    covariance = (torch.block_diag(slopes, effects).inverse() + weighted @ wide).inverse()
    mean = covariance @ weighted @ (rows.outcome - data.centre)
    constant = columns[0].repeat(N_ARMS)
    report = torch.cat([torch.kron(arms, columns), constant[:, None] * data.batch_share], 1)

    belief = draw_matrices(data, [(chain, gibbs.Conditional(data, chain))], 40_000, seeded())
    torch.testing.assert_close(belief.mean.flatten(), report @ mean + constant * data.centre)
    draws = belief.deviations.transpose(0, 1).flatten(1) / data.scale
    expected = report @ covariance @ report.T
    sd = expected.diagonal().sqrt()
    assert ((draws.T @ draws / len(draws) - expected) / sd / sd[:, None]).abs().max() < 0.04


def test_basis_draws_follow_the_exact_conditional(case):
    rows, data, chain = case
    generator = seeded(1)
    factors = randn(generator, N_ARMS, 2)
    wide = (rows.design[:, :, None] * factors[rows.arm][:, None]).flatten(1)
    by_arm = spread_over_arms(rows)
    noise = torch.diag(1 / rows.weight) + chain.remainder_ratio * by_arm @ by_arm.T
    weighted = wide.T @ (chain.noise_variance * noise).inverse()
    covariance = (weighted @ wide + N_COLUMNS * torch.eye(12)).inverse()
    mean = covariance @ weighted @ (rows.outcome - data.centre) / data.scale

    sampler = gibbs.BasisSampler(data, float(chain.remainder_ratio))
    residual = data.table[:, -1] - (data.design @ chain.basis * factors[data.arm]).sum(1)
    draws = [sampler.draw(chain, factors[data.arm], residual, generator) for _ in range(1500)]
    standard = (torch.stack(draws).flatten(1) - mean) @ torch.linalg.cholesky(covariance.inverse())
    assert standard.mean(0).abs().max() < 0.1
    assert (standard.T.cov() - torch.eye(12)).abs().max() < 0.12
