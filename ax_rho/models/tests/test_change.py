import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal

from ax_rho.comparison.learner import stacked
from ax_rho.data.prior import Prior
from ax_rho.models import statistics
from ax_rho.models.default import fit_in_time
from ax_rho.models.hierarchical import fit
from ax_rho.models.paths import Law, Likelihood, Paths
from ax_rho.models.statistics import combine, in_periods, summarise
from ax_rho.models.tests.reference import F64, dense_covariance, normal, seeded


def sums_of(means, counts, seed=0):
    """Batches with unit noise, from each one's means and counts by arm."""
    generator, parts = seeded(seed), []
    for mean, count in zip(means, counts, strict=True):
        arm = torch.repeat_interleave(torch.tensor(count))
        outcome = torch.tensor(mean, dtype=F64)[arm] + normal(generator, len(arm))
        parts.append(summarise(torch.ones(len(arm), 1, dtype=F64), arm, outcome, len(mean)))
    return combine(parts)


def gap(posterior):
    """The second arm's lead over the first, and its standard deviation."""
    covariance = dense_covariance(posterior)
    variance = covariance[0, 0] + covariance[1, 1] - 2 * covariance[0, 1]
    return float(posterior.mean[1, 0] - posterior.mean[0, 0]), float(variance.sqrt())


def test_the_paths_are_those_of_a_dense_gaussian():
    generator = seeded(0)
    means, precision = normal(generator, 3, 4), normal(generator, 3, 4).exp()
    precision[2, 1] = 0
    own = Law(normal(generator, 3, 4).square(), normal(generator, 3, 4).square())
    shared = Law(normal(generator, 4).square(), torch.zeros(4, dtype=F64))
    paths = Paths(Likelihood.of(means, precision), own, shared)

    together = torch.eye(4, dtype=F64).repeat(3, 1)
    own_prior = torch.block_diag(*own.covariance)
    prior, seen = own_prior + together @ shared.covariance @ together.T, precision.flatten() > 0
    noise, values = torch.diag(1 / precision.flatten()[seen]), means.flatten()[seen]
    total = prior[seen][:, seen] + noise
    with_signal, without = (MultivariateNormal(0 * values, c) for c in (total, noise))
    evidence = paths.together.without(shared.covariance).constant[0, 0]
    torch.testing.assert_close(evidence, with_signal.log_prob(values) - without.log_prob(values))

    last = torch.eye(4, dtype=F64)[-1]
    found = paths.levels(last, last, torch.zeros(1, 3, dtype=F64))
    gain = torch.linalg.solve(total, prior[seen][:, 3::4]).T
    torch.testing.assert_close(found.mean, gain @ values)
    covariance = prior[3::4, 3::4] - gain @ prior[seen][:, 3::4]
    torch.testing.assert_close(found.variance, covariance.diagonal())

    score, information, cross = paths.step_terms()
    steps = torch.block_diag(*[torch.ones(4, 4, dtype=F64).tril()] * 3)[seen]
    dense = steps.T @ torch.linalg.solve(total, steps)
    torch.testing.assert_close(score.flatten(), steps.T @ torch.linalg.solve(total, values))
    torch.testing.assert_close(information.flatten(), dense.diagonal())
    torch.testing.assert_close(cross.flatten(0, 1), dense @ together)


def test_steady_effects_leave_the_fit_nearly_as_it_was():
    runs = [sums_of([[0, 0.2, 0.1]] * 10, [[200] * 3] * 10, seed) for seed in range(20)]
    fits = [fit_in_time(data) for data in runs]
    ratios = [gap(b.posterior)[1] / gap(fit(data))[1] for b, data in zip(fits, runs, strict=True)]
    assert not any(b.has_changed for b in fits) and sum(ratios) / 20 < 1.15


def test_now_follows_a_change_and_overall_describes_the_run():
    fitted = fit_in_time(sums_of([[0.3, 0]] * 8 + [[0, 0.3]] * 4, [[1000, 1000]] * 12))
    (now, sd), (overall, _) = gap(fitted.posterior), gap(fitted.overall)
    assert abs(now - 0.3) < 2 * sd < 0.4
    assert overall == pytest.approx(-0.1, abs=0.04)


def test_doubt_about_a_dropped_arm_grows():
    means = [[0.1 * t, 0, 0.15 * abs(t - 6)] for t in range(14)]
    counts = [[500, 500 * (t < 8), 500] for t in range(14)]
    early, late = (gap(fit_in_time(sums_of(means[:n], counts[:n])).posterior)[1] for n in (8, 14))
    assert late > 1.3 * early


def test_one_arm_may_change_while_the_leader_stays_still():
    data = sums_of([[0.3, 0]] * 8 + [[0.3, 0.8]] * 4, [[3000, 100]] * 12)
    fitted = fit_in_time(data)
    assert gap(fit(data))[0] < 0.1 and gap(fitted.posterior)[0] > 0.3
    assert fitted.has_changed


@pytest.mark.parametrize("path", [lambda t: (0.1 * t, 0.1 * t), lambda t: (0, 0.3 * (-1) ** t)])
def test_neither_a_shared_trend_nor_a_wobble_is_chased(path):
    means = [[path(t)[0], path(t)[1] + 0.1] for t in range(12)]
    assert gap(fit_in_time(sums_of(means, [[1000] * 2] * 12)).posterior)[0] == pytest.approx(
        0.1, abs=0.05
    )


def test_doubt_grows_for_as_long_as_an_arm_is_unwatched_and_no_longer():
    def sd(counts):
        return gap(fit_in_time(sums_of([[0.5, 0]] * len(counts), counts)).posterior)[1]

    watched, unwatched = [[500, 500]], [[1000, 0]]
    doubts = [sd(2 * watched + n * unwatched) for n in (0, 2, 12)]
    assert doubts == sorted(doubts) and doubts[0] < 0.06 and doubts[-1] > 0.5 / 2.5
    assert sd(2 * watched + 12 * unwatched + watched) < 0.08


def test_one_arms_fall_leaves_the_others_forecasts_tight():
    fitted = fit_in_time(sums_of([[5, 5 - (t > 0), 5] for t in range(4)], [[300] * 3] * 4))
    ahead, constant = fitted.ahead(), torch.ones(1, 1, dtype=F64)
    sd = ahead.variance(constant)[0].sqrt()
    assert ((ahead.predict(constant)[0] - torch.tensor([5, 4, 5])).abs() < 2 * sd).all()
    assert sd[1] > 2 * sd[[0, 2]].max()


def test_the_forecast_covers_a_level_that_walks():
    """Each of 200 runs is covered with a chance of 0.9, so the share has an error of 0.021."""
    level = (0.2 * normal(seeded(1), 200, 9)).cumsum(-1)
    runs = [
        sums_of([[x, x] for x in path[:8].tolist()], [[50, 50]] * 8, i)
        for i, path in enumerate(level)
    ]
    ahead = fit_in_time(stacked(runs)).ahead().posterior
    error = (ahead.mean[:, 0, 0] - level[:, 8]) / ahead.arm_covariance()[:, 0, 0, 0].sqrt()
    # The steps' size is estimated from 7 of them.
    assert (error.abs() < stats.t.ppf(0.95, 7)).double().mean() == pytest.approx(0.9, abs=3 * 0.021)


def test_arms_that_pass_through_are_known_as_well_as_before():
    effect, level = 0.2 * normal(seeded(2), 70), 0.2 * normal(seeded(3), 6)
    counts = [[300 * (0 <= arm - 10 * t < 20) for arm in range(70)] for t in range(6)]
    data = sums_of((effect + level[:, None]).tolist(), counts)
    steady, fitted = fit(data), fit_in_time(data)
    before, after = (p.arm_covariance()[:, 0, 0] for p in (steady, fitted.posterior))
    assert not fitted.has_changed and (after / before).median() < 1.5
    assert ((fitted.posterior.mean - steady.mean)[:, 0].square() < before).all()


def test_wobbles_leave_the_lasting_effect_in_doubt():
    data = sums_of([[0, 0.3 * (-1) ** t] for t in range(12)], [[1000] * 2] * 12)
    assert gap(fit_in_time(data).posterior)[1] > 3 * gap(fit(data))[1]


def test_runs_fitted_together_are_fitted_as_if_alone():
    runs = [sums_of([[0, 0]] * 3 + [[0, jump]] * 3, [[400] * 2] * 6, 1) for jump in (0, 1, 0.5)]
    together = fit_in_time(stacked(runs))
    assert together.drift.effects_changed.tolist() == [False, True, True]
    for index, run in enumerate(runs):
        alone = fit_in_time(run).posterior
        torch.testing.assert_close(together.posterior.mean[index], alone.mean)
        torch.testing.assert_close(
            together.posterior.arm_covariance()[index], alone.arm_covariance()
        )


def targeted_run(n_batches=60):
    """Batch effects that follow the shares, and an assignment that soon follows the feature."""
    generator, parts = seeded(0), []
    for t in range(n_batches):
        x, noise, choice = normal(generator, 3, 100)
        arm = (choice + min(t, 4) * x + 2 * (t % 2) > 1).long()
        outcome = t % 2 + t / 20 + arm * (0.2 + x) + noise / 2
        parts.append(summarise(torch.stack([x**0, x], 1), arm, outcome, 2))
    return combine(parts)


def test_periods_give_the_answer_of_an_effect_for_every_batch(monkeypatch):
    data = targeted_run()
    pooled, span = in_periods(data)
    assert span.sum() == 60 and len(span) == statistics.MOST_PERIODS and span[-4:].eq(1).all()
    found = fit(pooled)
    monkeypatch.setattr(statistics, "MOST_PERIODS", 60)
    exact = fit(data)
    assert ((found.mean - exact.mean).abs() < exact.arm_covariance().diagonal(0, 1, 2).sqrt()).all()


def test_a_prior_without_batch_effects_stays_exact_in_a_long_run():
    data, prior = targeted_run(), Prior(noise_variance=1, arm_effects=1, arm_slopes=1)
    found = fit(data, prior=prior)
    expected = torch.linalg.solve(
        data.gram + torch.eye(2), data.moment + data.centre * data.gram[..., 0]
    )
    torch.testing.assert_close(found.mean, expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_two_clicks_in_a_small_cell_are_no_change_even_when_only_means_are_given(sign):
    clicks = [[9, 11, 1, 2], [31, 30, 0, 0], [27, 38, 0, 0], [30, 29, 0, 0], [37, 26, 2, 0]]
    units = [[400] * 4, [1256, 1404, 31, 70], *[[1900, 1900, 20, 20]] * 3]
    by_unit, by_mean = [], []
    for hits, count in zip(torch.tensor(clicks), torch.tensor(units), strict=True):
        arm, rate, one = torch.repeat_interleave(count), hits / count.double(), torch.ones(1, 1)
        clicked = torch.cat([torch.arange(n) < k for n, k in zip(count, hits, strict=True)])
        by_unit.append(summarise(one.double().expand(len(arm), 1), arm, sign * clicked.double(), 4))
        within = rate * (1 - rate) * count / (count - 1)
        rows = one.double().expand(4, 1), torch.arange(4), sign * rate
        by_mean.append(summarise(*rows, 4, count.double(), within))
    exact, found = (fit_in_time(combine(parts)).posterior.mean for parts in (by_unit, by_mean))
    assert (sign * found).argmax() < 2
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-4)
