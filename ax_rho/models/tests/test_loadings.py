import pytest
import torch

from ax_rho.models import loadings
from ax_rho.models.hierarchical import PairTerms, SharedTerms, Structure, fit
from ax_rho.models.loadings import Block, Loadings
from ax_rho.models.posterior import Scales, Update
from ax_rho.models.tests.reference import (
    F64,
    dense_covariance,
    normal,
    random_batches,
    seeded,
    statistics_of,
)


@pytest.fixture(params=[0, 10**9], ids=["in blocks", "dense"])
def prior(request, monkeypatch):
    """Loadings for 5 arms and 4 columns, and the same written out as (5, 4, n_factors)."""
    monkeypatch.setattr(loadings, "FEW_NUMBERS", request.param)
    rng, shapes = seeded(0), [([0, 1, 2, 3], 1), ([0], 6), ([3, 1], 2)]
    blocks = [Block(normal(rng, 5, rank), torch.tensor(columns)) for columns, rank in shapes]
    dense, unit = normal(rng, 5, 4, 2), torch.eye(4, dtype=F64)
    factors = [each.outer(unit[c]) for b in blocks for c in b.columns for each in b.loading.T]
    return Loadings(blocks, dense), torch.cat([torch.stack(factors, -1), dense], -1)


def test_products_match_the_loadings_written_out(prior):
    (blocks, full), rng = prior, seeded(1)
    by_arm, root = normal(rng, 3, 5, 4, 4), normal(rng, 3, 16, 16)
    square, covariance = by_arm @ by_arm.mT, root @ root.mT
    torch.testing.assert_close(blocks.times(root), full @ root[:, None])
    torch.testing.assert_close(blocks.gathered(by_arm), (full.mT @ by_arm).sum(1))
    torch.testing.assert_close(blocks.pooled(square), (full.mT @ square @ full).sum(1))
    torch.testing.assert_close(blocks.spread(covariance), full @ covariance[:, None] @ full.mT)


def test_what_the_scales_are_learned_from_matches_a_ridge_regression(prior):
    (blocks, full), rng, batches = prior, seeded(2), random_batches(0, 5, 3, 40)
    own, sd, noise = (normal(rng, *shape).exp() / 3 for shape in [(5, 4), (16,), (5,)])
    level, batch_variance = torch.tensor([0.4, 0.25], dtype=F64)
    scales = Scales(level, own, blocks, sd, noise, batch_variance)
    found = Update(scales, statistics_of(batches, 5)).learning()

    design, arm, outcome = (torch.cat(part) for part in zip(*batches, strict=True))
    members = torch.eye(5, dtype=F64)[arm]
    of_own = (members[:, :, None] * design[:, None] * own).flatten(1)
    of_batches = 0.5 * torch.eye(3).repeat_interleave(40, 0)
    rows = torch.cat([of_own, (design[:, None] @ full[arm])[:, 0] * sd, of_batches], 1)
    covariance = torch.linalg.inv(rows.T / noise[arm] @ rows + torch.eye(39))
    gain = covariance @ rows.T / noise[arm]
    mean = gain @ (outcome - level)
    pairs = [
        (torch.cat([found.own_mean.flatten(), found.factor_mean]), mean),
        (torch.cat([found.own_variance.flatten(), found.factor_variance]), covariance.diag()),
        (found.residual_square, (outcome - level - rows @ mean).square() @ members),
        (found.fitted_freedom, (rows @ gain).diag() @ members),
    ]
    for ours, expected in pairs:
        torch.testing.assert_close(ours, expected)


def test_a_learned_fit_is_the_same_in_blocks(monkeypatch):
    rng, data = seeded(3), statistics_of(random_batches(1, 12, 4, 300), 12)
    structure = Structure(
        terms=(SharedTerms(normal(rng, 12, 5)),),
        traits=(normal(rng, 12, 2), normal(rng, 12, 1)),
        pairs=(PairTerms(normal(rng, 12, 5), torch.eye(5, dtype=F64)[[4] * 12]),),
    )
    dense = fit(data, structure=structure)
    monkeypatch.setattr(loadings, "FEW_NUMBERS", 0)
    in_blocks = fit(data, structure=structure)
    torch.testing.assert_close(in_blocks.mean, dense.mean)
    torch.testing.assert_close(dense_covariance(in_blocks), dense_covariance(dense))
