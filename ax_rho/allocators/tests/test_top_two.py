import pytest
import torch
from scipy.stats import norm

from ax_rho.allocators.top_two import log_chance_best, top_two, top_two_policy
from ax_rho.data.prior import Prior
from ax_rho.models.hierarchical import SharedTerms, Structure, fit
from ax_rho.models.tests.reference import (
    F64,
    normal,
    random_batches,
    random_design,
    random_posterior,
    seeded,
    statistics_of,
)


def counted(posterior, design, n_draws=100_000):
    n_arms = len(posterior.mean)
    roots = torch.stack([torch.linalg.cholesky(posterior.covariance(row)) for row in design])
    draws = (design @ posterior.mean.T)[..., None] + roots @ normal(seeded(0), n_arms, n_draws)
    return torch.stack([w.bincount(minlength=n_arms) for w in draws.max(1).indices]) / n_draws


@pytest.mark.parametrize("sds", [(1, 1), (0.01, 1), (1, 0.01), (1, 3)])
@pytest.mark.parametrize("gap", [0.0, 0.5, 2.0, 20.0])
def test_two_arms_match_the_closed_form_far_into_the_tail(sds, gap):
    found = log_chance_best(torch.tensor([[gap, 0]], dtype=F64), torch.tensor([sds], dtype=F64))
    expected = norm.logcdf(-gap / (sds[0] ** 2 + sds[1] ** 2) ** 0.5)
    assert found[0, 1] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("n_arms", [2, 3, 10])
def test_default_model_matches_counted_joint_draws(n_arms):
    posterior, design = random_posterior(1, n_arms), random_design(seeded(2), 8, 2)
    found = top_two_policy(posterior, seeded(3), coin=1).log_weights(design, None).exp()
    assert (found - counted(posterior, design)).abs().max() < 0.015


def test_closely_tied_arms_match_counted_joint_draws():
    trend = SharedTerms(torch.linspace(-1, 1, 6, dtype=F64)[:, None])
    posterior = fit(
        statistics_of(random_batches(4, 6, 0, n_units=5), 6),
        prior=Prior(noise_variance=9, arm_effects=0.001, shared_terms=1),
        structure=Structure((trend,)),
    )
    one = torch.ones(1, 1, dtype=F64)
    found = top_two_policy(posterior, seeded(5), coin=1).log_weights(one, None).exp()
    assert (found - counted(posterior, one)).abs().max() < 0.015


def test_top_two_matches_resampling():
    best = torch.tensor([0.6, 0.3, 0.08, 0.02], dtype=F64)
    pairs = torch.multinomial(best.expand(200_000, 4), 2, generator=seeded(6))
    shares = [column.bincount() / 200_000 for column in pairs.T]
    expected = 0.3 * shares[0] + 0.7 * shares[1]
    assert (top_two(best.log(), 0.3).exp() - expected).abs().max() < 0.004


def test_the_challenger_survives_a_certain_leader():
    mean = torch.tensor([[0.0, 100.0, 60.0]], dtype=F64)
    found = top_two(log_chance_best(mean, torch.ones_like(mean)), 0.5).exp()
    assert found[0].tolist() == pytest.approx([0, 0.5, 0.5])


def test_a_barred_arm_is_neither_leader_nor_challenger():
    posterior, design = random_posterior(7, 3), random_design(seeded(8), 20, 2)
    allowed = torch.tensor([True, False, True]).expand(20, 3)
    found = top_two_policy(posterior, seeded(9)).log_weights(design, allowed).exp()
    torch.testing.assert_close(found, allowed.double() / 2)
