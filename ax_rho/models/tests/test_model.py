import pytest
import torch

from ax_rho.data.prior import Prior
from ax_rho.models.hierarchical import SharedTerms, Structure, fit
from ax_rho.models.kernel import arm_terms
from ax_rho.models.statistics import combine, summarise
from ax_rho.models.tests.reference import (
    F64,
    dense_covariance,
    normal,
    random_batches,
    seeded,
    statistics_of,
)


def test_one_arm_matches_the_conjugate_formula():
    outcome = torch.tensor([1.0, 2.0, 6.0], dtype=F64)
    data = summarise(torch.ones(3, 1, dtype=F64), torch.zeros(3).long(), outcome, 1)
    posterior = fit(data, prior=Prior(noise_variance=2.0, mean=1.0, arm_effects=2.0))
    assert posterior.mean.item() == pytest.approx((1 + 9) / 4)
    assert posterior.arm_covariance().item() == pytest.approx(0.5)


def test_every_term_matches_a_dense_gaussian_process():
    batches = random_batches(0)
    loading = normal(seeded(1), 4, 2)
    prior = Prior(
        noise_variance=0.7,
        mean=0.4,
        level=2.0,
        batch_effects=0.5,
        shared_slopes=0.3,
        arm_effects=0.2,
        arm_slopes=0.1,
        shared_terms=0.6,
    )
    structure = Structure(terms=(SharedTerms(loading, (0, 2)),))
    posterior = fit(statistics_of(batches, 4), prior=prior, structure=structure)

    def diagonal(*values):
        return torch.diag(torch.tensor(values, dtype=F64))

    coefficients = (
        torch.kron(torch.ones(4, 4, dtype=F64), diagonal(2.0, 0.3, 0.3))
        + torch.kron(torch.eye(4, dtype=F64), diagonal(0.2, 0.1, 0.1))
        + torch.kron(loading @ loading.T, diagonal(0.6, 0, 0.6))
    )
    covariance = torch.block_diag(coefficients, 0.5 * torch.eye(3, dtype=F64))
    design, arm, outcome = (torch.cat(part) for part in zip(*batches, strict=True))
    by_arm = (torch.eye(4)[arm][:, :, None] * design[:, None]).flatten(1)
    rows = torch.cat([by_arm, torch.eye(3).repeat_interleave(80, 0)], 1)
    gain = covariance @ rows.T @ torch.linalg.inv(rows @ covariance @ rows.T + 0.7 * torch.eye(240))
    report = torch.eye(12, 15, dtype=F64)
    report[::3, 12:] = 1 / 3
    mean = (report @ gain @ (outcome - 0.4)).view(4, 3) + torch.tensor([0.4, 0, 0])
    remaining = report @ (covariance - gain @ rows @ covariance) @ report.T
    torch.testing.assert_close(posterior.mean, mean, atol=1e-6, rtol=0)
    torch.testing.assert_close(dense_covariance(posterior), remaining, atol=1e-6, rtol=0)


def test_pieces_of_a_batch_pool_to_the_whole():
    design, arm, outcome = random_batches(2)[0]
    pieces = [summarise(design[s], arm[s], outcome[s], 4) for s in (slice(30), slice(30, None))]
    whole, pooled = summarise(design, arm, outcome, 4), combine(pieces, same_batch=True)
    for name in ("centre", "gram", "moment", "square", "batch_outcome", "spread"):
        torch.testing.assert_close(getattr(pooled, name), getattr(whole, name))


def test_arm_summaries_give_the_statistics_of_their_rows():
    design, arm, outcome = random_batches(3, n_features=0)[0]
    groups = [outcome[arm == a] for a in range(4)]
    count, mean, variance = (
        torch.tensor([float(f(g)) for g in groups], dtype=F64) for f in (len, torch.mean, torch.var)
    )
    summary = summarise(design[:4], torch.arange(4), mean, 4, count, variance)
    torch.testing.assert_close(summary.square, summarise(design, arm, outcome, 4).square)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0.0), (1e9, 0.0), (1.0, 1e9)])
def test_the_outcomes_unit_does_not_matter(scale, shift):
    batches = random_batches(4)
    plain = fit(statistics_of(batches, 4))
    moved = fit(statistics_of([(x, a, y * scale + shift) for x, a, y in batches], 4))
    moved.mean[:, 0] -= shift
    torch.testing.assert_close(moved.mean / scale, plain.mean, atol=1e-5, rtol=0)


def test_noise_and_scales_are_learned():
    generator = seeded(5)
    truth, noise = 0.5 * normal(generator, 200), torch.linspace(0.5, 2, 200, dtype=F64)
    arm = torch.arange(200).repeat(300)
    outcome = truth[arm] + noise[arm] * normal(generator, len(arm))
    posterior = fit(summarise(torch.ones(len(arm), 1, dtype=F64), arm, outcome, 201))
    assert (posterior.noise_variance[:200].sqrt() / noise).median() == pytest.approx(1, abs=0.05)
    sd = posterior.arm_covariance().flatten().sqrt()
    assert sd[200] == pytest.approx(truth.std().item(), rel=0.1)
    assert ((posterior.mean[:200, 0] - truth) / sd[:200]).std() == pytest.approx(1, abs=0.15)


def test_replications_are_fitted_as_if_alone():
    runs = [random_batches(seed) for seed in range(3)]
    stacked = [
        [torch.stack(parts) for parts in zip(*same, strict=True)]
        for same in zip(*runs, strict=True)
    ]
    together = fit(statistics_of(stacked, 4))
    for index, run in enumerate(runs):
        torch.testing.assert_close(together.mean[index], fit(statistics_of(run, 4)).mean)


def test_a_kernel_predicts_an_untried_corner_of_a_factorial():
    levels = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    truth = levels.sum(1).double()
    arm = torch.arange(15).repeat(20)
    outcome = truth[arm] + 0.3 * normal(seeded(6), 300)
    data = summarise(torch.ones(300, 1, dtype=F64), arm, outcome, 16)
    terms = arm_terms([levels[:, 0].double()], [levels[:, 1]])
    assert fit(data, structure=Structure(terms)).mean[15, 0] == pytest.approx(6, abs=0.3)


def test_a_bad_prior_is_named():
    with pytest.raises(ValueError, match="arm_slopes"):
        Prior(noise_variance=1, arm_slopes=-1)
