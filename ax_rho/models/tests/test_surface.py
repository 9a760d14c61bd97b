"""The kernel of a searched space, against GPyTorch and against the model that takes it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel

from ax_rho.models.default import fit_in_time
from ax_rho.models.hierarchical import Structure
from ax_rho.models.statistics import combine, summarise
from ax_rho.models.surface import ArmPoints, correlation, learn_surface

ORDERED = torch.zeros(3, dtype=torch.bool)


def truth(points):
    """Quick in the first parameter, slow in the second, and flat in the third."""
    return (6 * points[:, 0]).sin() + points[:, 1]


def experiment(sd, levels=(0.0, -3.0, 2.0), unit=1.0, seed=0):
    """Three batches of 20 new arms with 50 units each, and 20 arms that are never tried."""
    generator = torch.Generator().manual_seed(seed)
    arms = ArmPoints(torch.rand(80, 3, generator=generator, dtype=torch.float64), ORDERED)
    sums = []
    for number, level in enumerate(levels):
        arm = torch.arange(20).repeat(50) + 20 * number
        noise = sd * torch.randn(len(arm), generator=generator, dtype=torch.float64)
        outcome = unit * (level + truth(arms.points)[arm] + noise)
        sums.append(summarise(torch.ones(len(arm), 1).double(), arm, outcome, 80))
    return arms, combine(sums)


def test_the_correlation_is_gpytorchs():
    points, lengths = experiment(1)[0].points, torch.tensor([0.2, 1.0, 3.0]).double()
    kernel = MaternKernel(nu=2.5, ard_num_dims=3).double()
    kernel.lengthscale = lengths
    expected = kernel(points).to_dense().detach()
    np.testing.assert_allclose(correlation(points, points, lengths, ORDERED), expected, atol=1e-7)


def test_each_parameter_gets_its_own_length():
    arms, sums = experiment(0.3)
    quick, slow, flat = learn_surface(arms.cells(sums)[0]).lengths
    assert 3 * quick < slow < flat


@pytest.mark.parametrize(("sd", "unit"), [(1.0, 1.0), (1.0, 1e-9), (0.0, 1e9)])
def test_the_model_agrees_with_the_surface_and_covers_arms_that_were_never_tried(sd, unit):
    arms, sums = experiment(sd, unit=unit)
    posterior = fit_in_time(sums, structure=Structure(points=arms)).posterior
    centring = torch.eye(80).double() - 1 / 80
    means = centring @ posterior.mean[:, 0] / unit
    errors = (
        centring @ posterior.covariance(torch.ones(1).double()) @ centring
    ).diag().sqrt() / unit
    searched = centring @ learn_surface(arms.cells(sums)[0]).means(arms.points) / unit
    assert ((means - searched).abs() < errors / 2 + 1e-3).all()
    assert ((means - centring @ truth(arms.points)).abs() < 3.5 * errors).all()
    assert errors.mean() < (0.12 if sd else 0.02)  # An arm's own mean has an error of 0.14.


def test_leaving_cells_out_is_the_same_as_never_having_had_them():
    arms, sums = experiment(1, levels=(0.0,))
    surface, out = learn_surface(arms.cells(sums)[0]), torch.arange(20) % 7 == 0
    cells = surface.cells
    kept = {name: getattr(cells, name)[~out] for name in ("points", "mean", "units", "batch")}
    without = replace(surface, cells=replace(cells, **kept))
    means, _ = surface.held_out(cells.points[out], cells.batch[out], out)
    np.testing.assert_allclose(means, without.means(cells.points[out]), atol=1e-3)
