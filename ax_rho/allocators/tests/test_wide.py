"""Planning and sampling with many columns, many arms or many units."""

from dataclasses import replace

import pytest
import torch

from ax_rho import InputError, top_two_strategy
from ax_rho.allocators import rho
from ax_rho.allocators.few_columns import in_few_columns
from ax_rho.allocators.interface import with_floor
from ax_rho.allocators.lookahead import FinalChoice, Lookahead
from ax_rho.allocators.top_two import TopTwoPolicy, log_chance_best, top_two_policy
from ax_rho.data.tables import memory
from ax_rho.linalg import quadratic_form, weighted_gram
from ax_rho.models.posterior import Posterior
from ax_rho.models.tests.reference import F64, normal, random_design, random_posterior, seeded
from integration_tests.helpers import new_client, people

N_ARMS, N_FEATURES = 6, 69


def correlated_design(seed, n_rows):
    """Most of the columns' variance lies in a few directions, as in a kernel's basis."""
    return random_design(seeded(seed), n_rows, N_FEATURES) / torch.arange(1, N_FEATURES + 2) ** 0.7


def wide_posterior(seed=0, n_factors=3):
    generator, width = seeded(seed), N_FEATURES + 1
    return Posterior(
        mean=0.4 * normal(generator, N_ARMS, width),
        own=0.02 * normal(generator, N_ARMS, width, width),
        shared=0.05 * normal(generator, N_ARMS, width, n_factors),
        noise_variance=torch.ones(N_ARMS, dtype=F64),
        batch_variance=torch.tensor(0.01, dtype=F64),
    )


def solved(posterior, design, **options):
    units = torch.full((len(design),), 2.0, dtype=F64)
    return rho.solve(posterior, design, units, FinalChoice(design), seeded(1), **options)


def test_few_columns_keep_the_means_and_at_full_width_the_contrasts():
    posterior, design = wide_posterior(), correlated_design(1, 300)
    columns, narrow, decision = in_few_columns(posterior, design, FinalChoice(design[:9]), 4)
    torch.testing.assert_close(decision.means(narrow), posterior.predict(design[:9]))
    assert (design @ columns)[:, 0].tolist() == pytest.approx([1] * 300)

    columns, same, _ = in_few_columns(posterior, design, FinalChoice(design), N_FEATURES + 1)
    torch.testing.assert_close(
        same.covariance(design[0] @ columns), posterior.covariance(design[0])
    )


@pytest.mark.parametrize("n_factors", [0, 12])
def test_a_plan_in_few_columns_gains_most_of_what_the_exact_one_does(monkeypatch, n_factors):
    posterior, design = wide_posterior(n_factors=n_factors), correlated_design(1, 512)
    fresh = correlated_design(2, 1024)
    lookahead = Lookahead(posterior, FinalChoice(fresh), seeded(3))

    def value(scores):
        return lookahead.value(lookahead(weighted_gram(fresh, with_floor(scores, 0.0))))

    even = value(torch.zeros(1024, N_ARMS, dtype=F64))
    quick = solved(posterior, design).policy
    monkeypatch.setattr(rho, "EXACT_SIZE", 10**9)
    exact = solved(posterior, design).policy
    assert quick.weights.shape[-1] == 32 and exact.columns is None
    gains = [value(policy.log_weights(fresh, None)) - even for policy in (quick, exact)]
    assert gains[0] > 0.75 * gains[1] > 0


def test_earning_in_few_columns_uses_the_whole_mean(monkeypatch):
    monkeypatch.setattr(rho, "PLANNING_COLUMNS", 3)
    posterior, design = wide_posterior(), correlated_design(1, 200)
    solution = solved(posterior, design, earnings_weight=1.0)
    means = posterior.predict(design)
    assert torch.equal(solution.policy.log_weights(design, None).argmax(1), means.argmax(1))
    assert solution.uniform_value == pytest.approx(float(means.mean()))


def test_wide_problems_solved_together_get_the_plans_that_they_get_alone():
    posteriors, design = [wide_posterior(seed) for seed in range(3)], correlated_design(1, 100)
    fields = zip(*(vars(posterior).values() for posterior in posteriors), strict=True)
    together = solved(Posterior(*map(torch.stack, fields)), design)
    alone = [float(solved(posterior, design).value) for posterior in posteriors]
    assert together.value.tolist() == pytest.approx(alone, abs=1e-4)


def test_sketched_variances_are_right_on_average_and_exact_for_the_mean_unit():
    posterior, design = wide_posterior(), correlated_design(1, 200)
    design[0] = design.mean(0)
    exact, sketched = (
        top_two_policy(posterior, seeded(2), context=context) for context in (None, design[0])
    )
    ratio = sketched.variance(design) / exact.variance(design)
    assert ratio[0].tolist() == pytest.approx([1] * N_ARMS)
    assert ratio.mean() == pytest.approx(1, abs=0.06) and ratio.std() < 0.22


@pytest.mark.parametrize("n_arms", [2, 10, 150])
@pytest.mark.parametrize("apart", [0.0, 2.0, 50.0])
def test_rough_chances_match_counted_draws(n_arms, apart):
    generator = seeded(n_arms)
    mean, sd = apart * normal(generator, 5, n_arms), (0.5 * normal(generator, 5, n_arms)).exp()
    winners = (mean + sd * torch.randn(10_000, 1, n_arms, generator=generator)).argmax(-1)
    counted = torch.stack([column.bincount(minlength=n_arms) for column in winners.T]) / 10_000
    for unit in (1e-30, 1e30):
        found = log_chance_best(unit * (mean + 1e6), unit * sd, rough=True).exp()
        assert (found - counted).abs().max() < 0.025


def test_a_large_batch_keeps_its_challengers_and_its_bars():
    posterior, design = random_posterior(1, 8, effect=5.0), random_design(seeded(2), 300, 2)
    allowed = normal(seeded(3), 300, 8) > -0.5
    allowed[:, 0] = True
    rough = top_two_policy(posterior, seeded(4), n_units=10**6)
    assert rough.rough
    found, expected = (
        policy.log_weights(design, allowed).where(allowed, -torch.inf).softmax(1)
        for policy in (rough, replace(rough, rough=False))
    )
    assert (found - expected).abs().max() < 0.02 and (found[allowed] > 0).all()


def test_quadratic_forms_by_pairs_of_columns_match_the_definition():
    design, matrices = normal(seeded(0), 2, 100, 3), normal(seeded(1), 2, 7, 3, 3)
    expected = torch.einsum("bni,baij,bnj->bna", design, matrices, design)
    torch.testing.assert_close(quadratic_form(design, matrices), expected)


def test_a_batch_that_cannot_fit_in_memory_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(memory, "_memory_limit", lambda: 6e7)
    client = new_client(top_two_strategy(features=["age"]), [f"a{index}" for index in range(600)])
    with pytest.raises(InputError, match="20,000 units with 600 arms need over"):
        client.get_next_batch(people(0, 20_000))
    assert not client.experiment.trials


@pytest.mark.parametrize("offset", [0.0, 1e7])
def test_joint_draws_in_single_precision_win_as_in_double(offset):
    design, draws = normal(seeded(0), 300, 4) + offset, normal(seeded(1), 32, 9, 4)
    draws[..., 0] -= offset * draws[..., 1:].sum(-1)  # Large terms, of which little is left.
    design[:, 0], allowed = 1, torch.rand(300, 9, generator=seeded(2)) < 0.7
    policy = TopTwoPolicy(draws.mean(0), None, draws, 0.5, rough=True)
    values = (draws @ design.T).where(allowed.T, -torch.inf)
    wins = torch.nn.functional.one_hot(values.argmax(1), 9).sum(0)
    assert (policy._wins(design, allowed) != wins).sum() <= 2


def test_memory_that_runs_out_all_the_same_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("ax_rho.batch.assign.draw", lambda *_: torch.empty(2**60, dtype=torch.int8))
    client = new_client(top_two_strategy(features=["age"]))
    with pytest.raises(InputError, match="Memory ran out"):
        client.get_next_batch(people(0, 100))
    assert not client.experiment.trials
