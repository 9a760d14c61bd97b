from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep
from torch.testing import assert_close

from ax_rho.data.blocks import Logged
from ax_rho.inference.estimator import estimate
from ax_rho.inference.intervals import holm, interval, lift, p_value
from ax_rho.inference.scores import score_arms
from ax_rho.inference.tests.logs import coverage, drawn_batch, estimate_arms, normal, tensor


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


def counted(successes, units):
    """One batch of 0/1 outcomes, from its totals (..., n_arms)."""
    n_arms = len(units)
    count = torch.cat([successes, units - successes], -1)
    shares = (units / units.sum()).expand(*count.shape, n_arms)
    arm = torch.arange(n_arms).repeat(2).expand_as(count)
    outcome = tensor([1] * n_arms + [0] * n_arms).expand_as(count)
    return Logged(arm, shares, outcome, torch.zeros_like(shares), count=count)


def test_a_row_with_a_count_is_that_many_rows():
    totals = counted(tensor([7, 19]), tensor([100, 150]))
    rows = torch.arange(4).repeat_interleave(totals.count.long())
    parts = totals.arm, totals.probabilities, totals.outcome, totals.prediction
    listed = Logged(*(part[rows] for part in parts))
    assert_close(interval(estimate_arms([totals])), interval(estimate_arms([listed])))


@pytest.mark.parametrize("rate", [0.0005, 0.005, 0.02, 0.06])
def test_a_difference_from_a_small_arm_with_few_successes_covers(rng, rate):
    units, rates = tensor([3800, 200]), tensor([0.02, rate])
    successes = torch.binomial(units.expand(4000, 2), rates.expand(4000, 2), generator=rng)
    ends = interval(estimate_arms([counted(successes, units)]))
    assert coverage(ends, rate - 0.02)[3] > 0.93


def test_a_huge_order_on_another_arm_does_not_shorten_an_interval(rng):
    batch = drawn_batch(rng, [0.5, 0.5], normal(rng, 2000, 2).exp())
    outcome = batch.outcome.clone()
    outcome[batch.arm.argmax()] = 1e4
    before, after = (interval(estimate_arms([b])) for b in (batch, replace(batch, outcome=outcome)))
    assert abs(after[0][0] - before[0][0]) < 0.01
    assert after[1][0] > before[1][0]


def test_a_difference_of_rates_is_close_to_newcombes():
    low, high = interval(estimate_arms([counted(tensor([76, 12]), tensor([3800, 400]))]))
    expected = confint_proportions_2indep(12, 400, 76, 3800, method="newcomb")
    np.testing.assert_allclose([low[3], high[3]], expected, atol=0.0012)


@pytest.mark.parametrize("change", [0.0, 0.3])
def test_a_change_too_small_to_be_seen_in_a_starved_arm_is_still_covered(rng, change):
    plan = [(0.5, 0.0), (0.02, change), (0.02, change), (0.02, change)]
    log = [
        drawn_batch(rng, [1 - p, p], normal(rng, 300, 500, 2) + tensor([0, effect]))
        for p, effect in plan
    ]
    result = estimate_arms(log)
    assert result.whole_run.all()
    assert coverage(interval(result), 0.75 * change)[[1, 3]].min() > 0.89
    if change:
        assert coverage(interval(replace(result, even_sides=None)), 0.75 * change)[1] < 0.87


def test_an_arm_all_but_absent_from_part_of_the_run_does_not_speak_for_all_of_it(rng):
    shares = [[0.4, 0.3, 0.3], [0.6, 0.399, 0.001]]
    result = estimate_arms([drawn_batch(rng, s, normal(rng, 600, 3)) for s in shares])
    assert result.trusted.all()
    assert result.whole_run.tolist() == [True, True, False] * 2


@pytest.mark.parametrize("sign", [1, -1])
def test_lift_and_p_value_match_fieller_and_welch(rng, sign):
    noise = normal(rng, 400, 2)
    batch = drawn_batch(rng, [0.5, 0.5], noise + sign * tensor([2, 2.2]))
    result = estimate_arms([batch])
    zero = 0 * result.sides.rare_step
    result = replace(result, sides=replace(result.sides, rare_step=zero, lower_step=zero))
    control, treated = (batch.outcome[batch.arm == arm].numpy() for arm in range(2))
    assert p_value(result)[3] == pytest.approx(stats.ttest_ind(treated, control).pvalue)

    t2, a, b = stats.t.isf(0.025, 398) ** 2, treated.mean(), control.mean()
    quadratic = [
        b**2 - t2 * stats.sem(control) ** 2,
        -2 * a * b,
        a**2 - t2 * stats.sem(treated) ** 2,
    ]
    expected = [(a - b) / abs(b), *sorted(sign * (np.roots(quadratic) - 1))]
    np.testing.assert_allclose([part[3] for part in lift(result)], expected, rtol=1e-6)


def test_there_is_no_interval_for_a_lift_over_a_mean_that_may_be_zero(rng):
    result = estimate_arms([drawn_batch(rng, [0.5, 0.5], normal(rng, 400, 2) + tensor([0, 1]))])
    _, low, high = lift(result)
    assert low[3].isnan() and high[3].isnan()


@pytest.mark.parametrize("always_valid", [False, True])
def test_difference_lift_and_p_value_agree_on_what_is_significant(rng, always_valid):
    def amounts():
        return normal(rng, 100, 600, 2).exp() * tensor([1, 1.3])

    result = estimate_arms([drawn_batch(rng, s, amounts()) for s in ([0.5, 0.5], [0.1, 0.9])])
    significant = interval(result, always_valid=always_valid)[0][:, 3] > 0
    assert 0 < significant.sum() < 100
    assert (significant == (lift(result, always_valid=always_valid)[1][:, 3] > 0)).all()
    assert (significant == (p_value(result, always_valid=always_valid)[:, 3] < 0.05)).all()


def test_holm_matches_statsmodels_and_passes_over_gaps():
    p = tensor([0.04, torch.nan, 0.001, 0.5, 0.03, 0.9])
    known = ~p.isnan()
    assert_close(holm(p)[known], tensor(multipletests(p[known], method="holm")[1]))
    assert holm(p)[1].isnan()


def test_arms_too_small_alone_have_an_interval_together(rng):
    batch = drawn_batch(rng, [0.8] + [0.02] * 10, normal(rng, 200, 11))
    pieces = [(None, 0, score_arms(batch))]
    result = estimate(lambda: pieces, tensor([[0] + [0.1] * 10]))[None]
    assert result.trusted.tolist() == [True] + [False] * 10 + [True]
    assert_close(result.value[-1], batch.outcome[batch.arm > 0].mean())
    assert result.effective_units[-1] == pytest.approx(40)


def test_a_log_with_only_the_given_arms_probability_covers(rng):
    log = []
    for favoured in (0.5, 0.85):
        side = torch.nn.functional.one_hot((normal(rng, 400, 400) > 0).long()).double()
        shares = side * favoured + (1 - side) * (1 - favoured)
        full = drawn_batch(rng, shares, side + normal(rng, 400, 400, 2))
        propensity = shares.gather(-1, full.arm[..., None])[..., 0]
        log.append(replace(full, probabilities=0 * shares + 0.5, propensity=propensity))
    held = coverage(interval(estimate_arms(log)), tensor([0.5, 0.5, 0, 0]))
    assert_close(held[[0, 1, 3]], tensor([0.95] * 3), atol=0.03, rtol=0)
