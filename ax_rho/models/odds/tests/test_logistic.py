"""The logistic fit, against other libraries and known truths."""

from dataclasses import replace

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import one_hot

from ax_rho.models.observed_rows import Rows
from ax_rho.models.odds.logistic import _Likelihood, fit_logistic
from ax_rho.models.odds.rates import CLEAR

NO_DESCRIPTORS = torch.zeros(3, 0, dtype=torch.float64)
DOSES = torch.linspace(-2, 2, 9, dtype=torch.float64)[:, None]


def sampled(rate, n_rows, n_arms=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    design = torch.randn(n_rows, 4, generator=generator, dtype=torch.float64)
    design[:, 0] = 1
    arm = torch.randint(n_arms, (n_rows,), generator=generator)
    outcome = torch.rand(n_rows, generator=generator) < rate(design, arm)
    return Rows.shuffled(design, arm, outcome.double())


def shared(design, arm):
    return (1.2 * design[:, 1] - 0.8 * design[:, 2] + 0.6 * design[:, 3] + 0.7 * arm - 2).sigmoid()


def dosed(design, arm):
    return (0.5 - (DOSES[arm, 0] - 0.8 * design[:, 1]).square()).sigmoid()


def test_weighted_rows_give_scikit_learns_fit_and_the_textbook_errors():
    sample = sampled(shared, 20_000)
    sample = replace(sample, weight=1 + sample.outcome * (sample.design[:, 1] > 0))
    fit, _ = fit_logistic(sample, NO_DESCRIPTORS)
    columns = torch.cat([sample.design[:, 1:], one_hot(sample.arm)], 1)
    other = LogisticRegression(C=1e9, fit_intercept=False, solver="newton-cholesky")
    other.fit(columns, sample.outcome, sample.weight)
    rate = torch.from_numpy(other.predict_proba(columns)[:, 1])
    ours = fit.means(sample.design, NO_DESCRIPTORS, fit.mean).gather(1, sample.arm[:, None])[:, 0]
    torch.testing.assert_close(ours, rate, atol=0.003, rtol=0)
    covariance = (columns.T * sample.weight * rate * (1 - rate) @ columns).inverse()
    errors = fit.root[1:4].norm(dim=1) / fit.unit[1:]
    torch.testing.assert_close(errors, covariance.diagonal()[:3].sqrt(), atol=0, rtol=0.02)


def test_arms_own_slopes_are_those_of_a_fit_to_each():
    sample = sampled(lambda x, arm: (x[:, 1] + (arm - 1) * x[:, 2] - 1).sigmoid(), 30_000)
    fit, _ = fit_logistic(sample, NO_DESCRIPTORS, most_slopes=16)
    ours = fit.means(sample.design[:500], NO_DESCRIPTORS, fit.mean)
    for arm in range(3):
        rows = sample.arm == arm
        other = LogisticRegression(C=1e9).fit(sample.design[rows, 1:], sample.outcome[rows])
        theirs = other.predict_proba(sample.design[:500, 1:])[:, 1]
        assert ours[:, arm].numpy() == pytest.approx(theirs, abs=0.01)


def test_the_derivatives_are_autograds():
    sample = sampled(dosed, 300, 9)
    fit, _ = fit_logistic(sample, DOSES, most_slopes=256)
    rows = _Likelihood(sample, DOSES, fit)
    expected = torch.autograd.functional.jacobian(lambda at: rows.linearised(at)[0], fit.mean)
    assert fit.n_sloped == 9
    torch.testing.assert_close(rows.linearised(fit.mean)[1], expected)


def test_a_best_dose_that_moves_is_recovered_at_doses_not_given():
    sample = sampled(dosed, 8000, 9)
    fit, gain = fit_logistic(sample, DOSES)
    fine, people = torch.linspace(-2, 2, 81).double()[:, None], sample.design[:300]
    best = fine[replace(fit, own=fit.own + 81).means(people, fine, fit.mean).argmax(1), 0]
    assert (best - 0.8 * people[:, 1]).abs().mean() < 0.06
    assert gain > 100 and fit.crossing() > 10


def test_a_descriptor_that_suits_nobody_in_particular_shows_no_crossing():
    fit, gain = fit_logistic(sampled(lambda x, arm: shared(x, arm / 4), 4000, 9), DOSES)
    assert gain > CLEAR**2 and fit.crossing() < CLEAR


@pytest.mark.parametrize("slope", [0.0, 0.02, 0.12])
def test_straight_lines_are_seldom_beaten_where_they_are_right(slope):
    def rate(design, arm):
        return 0.4 + slope * design[:, 1].clamp(-3, 3) + 0.02 * arm

    gains = [fit_logistic(sampled(rate, 1000, 9, seed), DOSES)[1] for seed in range(30)]
    assert sum(gain > CLEAR**2 for gain in gains) <= 1


def test_amounts_follow_the_price_and_separation_stays_finite():
    sample = sampled(lambda x, arm: 1.0 * (x[:, 1] > DOSES[arm, 0]), 1000, 9)
    sample = replace(sample, outcome=sample.outcome * (10 + 3 * DOSES[sample.arm, 0]))
    fit, gain = fit_logistic(sample, DOSES)
    torch.testing.assert_close(fit.amounts(DOSES), 10 + 3 * DOSES[:, 0])
    means = fit.means(sample.design, DOSES, fit.mean).gather(1, sample.arm[:, None])[:, 0]
    assert gain > 100 and (means - sample.outcome).abs().mean() < 0.5
