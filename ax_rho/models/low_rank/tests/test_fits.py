"""What the REAL estimator and the posterior must both cope with."""

from dataclasses import replace

import pytest
import torch

from ax_rho.models.low_rank.draws import linear_posterior
from ax_rho.models.low_rank.enhancement import real_estimate
from ax_rho.models.low_rank.sampler import fit_low_rank
from ax_rho.models.low_rank.spectrum import spectrum
from ax_rho.models.low_rank.tests.problems import (
    contexts,
    contrast_error,
    low_rank_matrix,
    observe,
    randn,
    seeded,
)


@pytest.fixture(params=["estimator", "posterior"])
def fit(request):
    if request.param == "estimator":
        return real_estimate
    return lambda rows, **options: fit_low_rank(rows, seeded(), **options)


@pytest.mark.parametrize("rank", [1, 3])
def test_rank_and_noise_are_found(rank):
    generator = seeded(rank)
    rows = observe(generator, low_rank_matrix(generator, rank=rank), 4000)
    estimate, posterior = real_estimate(rows), fit_low_rank(rows, generator)
    assert estimate.basis.shape[1] == rank
    assert spectrum(posterior.summary(), rows.arm_weight, generator).rank == rank
    assert estimate.noise_variance == pytest.approx(0.25, rel=0.2)
    assert posterior.noise_variance == pytest.approx(0.25, rel=0.1)


def test_pure_noise_has_rank_zero():
    generator = seeded()
    rows = observe(generator, 0 * low_rank_matrix(generator), 2000)
    assert real_estimate(rows).basis.shape[1] == 0
    assert spectrum(fit_low_rank(rows, generator).summary(), rows.arm_weight, generator).rank == 0


def test_given_rank_and_noise_are_used():
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator), 2000)
    estimate = real_estimate(rows, rank=1, noise_variance=2.0, penalty=5.0)
    posterior = fit_low_rank(rows, generator, rank=1, noise_variance=2.0)
    assert estimate.basis.shape[1] == posterior.chain.basis.shape[1] == 1
    assert estimate.noise_variance == pytest.approx(2) == posterior.noise_variance
    assert estimate.penalty == 5


def test_beats_separate_regressions_when_rows_are_few(fit):
    generator = seeded()
    matrix = low_rank_matrix(generator, 60, 40)
    rows = observe(generator, matrix, 1800)
    separate = contrast_error(linear_posterior(rows).mean, matrix)
    assert contrast_error(fit(rows).belief.mean, matrix) < 0.5 * separate


def test_intercepts_shared_slopes_and_drift_under_uneven_shares(fit):
    generator = seeded()
    matrix = low_rank_matrix(generator) + randn(generator, 20)
    matrix[:, 0] = 100 + randn(generator, 30)
    arm = torch.randint(30, (4000,), generator=generator)
    arm[3000:] %= 5
    rows = observe(generator, matrix, 4000, arm=arm)
    rows = replace(rows, outcome=rows.outcome + 50.0 * (rows.batch == 3))
    mean = fit(rows).belief.mean
    assert contrast_error(mean, matrix) < 0.15
    # The level is that of the average batch.
    assert float((mean - matrix)[:, 0].mean()) == pytest.approx(12.5, abs=0.3)


@pytest.mark.parametrize("kind", ["correlated", "sparse", "repeated"])
def test_awkward_features(fit, kind):
    generator = seeded()
    design = contexts(generator, 4000, 20)
    if kind == "correlated":
        design[:, 1:] = 0.45 * design[:, 1:] + 0.9 * randn(generator, 4000, 1)
    elif kind == "sparse":
        design[:, 1:] = (design[:, 1:] > 1.3).double()
    else:
        design[:, 1], design[:, 2], design[:, 3] = design[:, 4], 1, 0
    matrix = low_rank_matrix(generator)
    rows = observe(generator, matrix, 4000, design=design, noise_sd=0.2)
    assert contrast_error(fit(rows).belief.mean, matrix, design[:200]) < 0.2


def test_an_arm_without_rows_is_average_and_least_certain(fit):
    generator = seeded()
    matrix = low_rank_matrix(generator)
    rows = replace(observe(generator, matrix, 3000), n_arms=31)
    belief = fit(rows).belief
    assert belief.variance(rows.design[:50]).mean(0).argmax() == 30
    assert (belief.mean[30] - matrix.mean(0)).norm() < 0.4 * matrix.norm(dim=1).mean()


def test_a_matrix_that_is_only_roughly_low_rank(fit):
    generator = seeded()
    core = low_rank_matrix(generator)
    matrix = core + 0.05 * randn(generator, 30, 20)
    left_out = contrast_error(core, matrix)
    assert (
        contrast_error(fit(observe(generator, matrix, 6000)).belief.mean, matrix) < 1.3 * left_out
    )


def test_the_posterior_at_full_rank_matches_separate_regressions():
    generator = seeded()
    matrix = randn(generator, 30, 20) / 20**0.5
    rows = observe(generator, matrix, 1500)
    separate = contrast_error(linear_posterior(rows).mean, matrix)
    assert contrast_error(fit_low_rank(rows, generator).belief.mean, matrix) < 1.1 * separate


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_the_outcomes_unit_does_not_matter(fit, factor):
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator), 2000)
    scaled = fit(replace(rows, outcome=rows.outcome * factor)).belief.mean / factor
    assert contrast_error(scaled, fit(rows).belief.mean) < 0.05


@pytest.mark.parametrize("outcome", ["zero", "constant", "one success", "noise-free", "by batch"])
@pytest.mark.parametrize("n_rows", [2, 40, 900])
def test_degenerate_data_stays_finite(fit, outcome, n_rows):
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator, 10, 8), n_rows, noise_sd=0)
    values = {
        "zero": 0 * rows.outcome,
        "constant": 0 * rows.outcome + 0.1,
        "one success": (torch.arange(n_rows) == 0).double(),
        "noise-free": rows.outcome,
        "by batch": rows.batch.double(),
    }
    belief = fit(replace(rows, outcome=values[outcome])).belief
    variance = belief.variance(rows.design)
    assert belief.mean.isfinite().all() and variance.isfinite().all() and (variance > 0).all()


def test_a_warm_start_survives_new_arms_and_columns(fit):
    generator = seeded()
    matrix = low_rank_matrix(generator)
    earlier = fit(observe(generator, matrix[:25, :17], 1000))
    later = fit(observe(generator, matrix, 3000), memory=earlier.memory)
    assert contrast_error(later.belief.mean, matrix) < 0.2


def test_inputs_are_left_intact(fit):
    generator = seeded()
    rows = observe(generator, low_rank_matrix(generator), 600)
    memory = fit(rows).memory
    inputs = [rows.design, rows.outcome, rows.weight, *memory.values()]
    copies = [tensor.clone() for tensor in inputs]
    first, second = (fit(rows, memory=memory).belief.mean for _ in range(2))
    assert torch.equal(first, second)
    assert all(map(torch.equal, inputs, copies))


def test_posterior_intervals_cover_the_truth():
    scores = []
    for seed in range(5):
        generator = seeded(seed)
        matrix = low_rank_matrix(generator)
        belief = fit_low_rank(observe(generator, matrix, 1200), generator).belief
        design = contexts(generator, 100, 20)
        scores.append(design @ (belief.mean - matrix).T / belief.variance(design).sqrt())
    assert float(torch.cat(scores).std()) == pytest.approx(1, abs=0.15)
