import math
from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from torch.testing import assert_close

from ax_rho.data.blocks import Logged
from ax_rho.inference.adjustment import shared_slopes, sum_regression
from ax_rho.inference.estimator import differences_from, estimate
from ax_rho.inference.intervals import interval
from ax_rho.inference.scores import score_arms, score_choices
from ax_rho.inference.tests.logs import coverage, drawn_batch, estimate_arms, normal, tensor
from ax_rho.inference.two_way import fit_two_way


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


def test_six_rows_match_a_calculation_by_hand():
    first = Logged(
        arm=torch.tensor([0, 1]),
        probabilities=tensor([[0.5, 0.5]] * 2),
        outcome=tensor([1, 3]),
        prediction=torch.zeros(2, 2).double(),
    )
    second = Logged(
        arm=torch.tensor([0, 1, 1, 1]),
        probabilities=tensor([[0.25, 0.75]] * 4),
        outcome=tensor([4, 4, 5, 6]),
        prediction=tensor([[1, 3]] * 4),
    )
    # The arms differ by 2 in the first batch and by 1 in the second. A cell weighs its batch's
    # size times sqrt(p), or, as it is tiny and p is below an even share, p / sqrt(1 / 2).
    a1 = b1 = 2 * math.sqrt(0.5)
    a2, b2 = 4 * 0.25 / math.sqrt(0.5), 4 * math.sqrt(0.75)
    pair1, pair2 = a1 * b1 / (a1 + b1), a2 * b2 / (a2 + b2)
    difference = (2 * pair1 + 1 * pair2) / (pair1 + pair2)
    level1 = (a1 * 1 + b1 * (3 - difference)) / (a1 + b1)
    level2 = (a2 * 4 + b2 * (5 - difference)) / (a2 + b2)
    mean = (2 * level1 + 4 * level2) / 6

    result = estimate_arms([first, second])
    assert_close(result.value, tensor([mean, mean + difference, 0, difference]))
    assert interval(result)[0].isnan()[[0, 1, 3]].all()


def test_one_batch_without_features_gives_plain_means_and_welch_errors(rng):
    batch = drawn_batch(rng, [0.3, 0.7], normal(rng, 200, 2) * tensor([1, 3]) + 1e6)
    groups = [batch.outcome[batch.arm == arm].numpy() for arm in range(2)]
    welch = stats.ttest_ind(groups[1], groups[0], equal_var=False)
    result = estimate_arms([batch])
    assert_close(result.value[:2], tensor([group.mean() for group in groups]), rtol=0, atol=1e-8)
    assert_close(result.variance[:2].sqrt(), tensor([stats.sem(group) for group in groups]))
    assert result.value[3] / result.variance[3].sqrt() == pytest.approx(welch.statistic)
    assert_close(result.effective_units[:2], tensor([60, 140]))


def test_a_uniform_batch_matches_analysis_of_covariance(rng):
    design = torch.cat([torch.ones(900, 1), normal(rng, 900, 3)], -1)
    design = torch.cat([design, design[:, 1:2], torch.zeros(900, 1)], -1)
    outcomes = 2 * design[:, 1:2] + tensor([0, 0.3, 0.5]) + normal(rng, 900, 3)
    batch = drawn_batch(rng, [1 / 3] * 3, outcomes)
    slopes, overfit = shared_slopes(sum_regression(design, batch.arm, batch.outcome, 3))
    prediction = (design @ slopes).expand(-1, 3)
    result = estimate_arms([replace(batch, prediction=prediction, overfit=overfit)])

    columns = np.column_stack([batch.arm == 1, batch.arm == 2, design[:, :4]])
    regression = sm.OLS(batch.outcome.numpy(), columns).fit(cov_type="HC2")
    assert_close(result.value[4:], tensor(regression.params[:2]))
    assert_close(result.variance[4:].sqrt(), tensor(regression.bse[:2]), rtol=0.01, atol=0)


def test_slopes_are_left_out_when_units_are_too_few(rng):
    design = torch.cat([torch.ones(40, 1), normal(rng, 40, 25)], -1)
    slopes, overfit = shared_slopes(sum_regression(design, torch.arange(40) % 2, design[:, 1], 2))
    assert not slopes[1:].any()
    assert overfit == 1


def test_two_way_fit_matches_a_regression_on_dummies(rng):
    cells, weight = normal(rng, 4, 3), normal(rng, 4, 3).exp()
    weight[0, 2] = 0
    batch_share = tensor([[0.1], [0.2], [0.3], [0.4]])
    fit = fit_two_way(cells, weight, batch_share)
    dummies = torch.cat([torch.eye(4).repeat_interleave(3, 0), torch.eye(3).repeat(4, 1)], -1)
    root = weight.flatten().sqrt()
    hat = dummies.double() @ torch.linalg.pinv(root[:, None] * dummies) * root
    assert_close(fit.fitted.flatten(), hat @ cells.flatten())
    assert_close(fit.leverage.flatten(), hat.diagonal())
    assert_close(fit.mean, (batch_share * fit.fitted).sum(0))
    assert_close(fit.mean, sum(cells[t] @ fit.coefficients(t) for t in range(4)))


def test_a_shift_in_an_uneven_batch_moves_no_difference(rng):
    log = [drawn_batch(rng, s, normal(rng, 300, 2)) for s in ([0.5, 0.5], [0.1, 0.9])]
    before = estimate_arms(log)
    after = estimate_arms([log[0], replace(log[1], outcome=log[1].outcome + 5)])
    assert_close(after.value, before.value + tensor([2.5, 2.5, 0, 0]))
    assert_close(after.covariance, before.covariance)


def test_effects_that_change_are_averaged_over_all_units(rng):
    plan = [([0.5, 0.5], 0.0), ([0.05, 0.95], 2.0)]
    log = [drawn_batch(rng, s, normal(rng, 300, 1000, 2) + tensor([d, 0])) for s, d in plan]
    result = estimate_arms(log)
    assert result.cells.changing.all()
    assert coverage(interval(result), tensor([1, 0, 0, -1])).min() > 0.92


def test_pieces_in_any_order_and_replications_give_the_same_answer(rng):
    cluster = torch.arange(120) // 3 - 10
    shares = [[0.4, 0.3, 0.3], [0.2, 0.2, 0.6]]
    log = [drawn_batch(rng, s, normal(rng, 2, 120, 3), cluster=cluster.clamp(-1)) for s in shares]
    log = [replace(batch, prediction=normal(rng, 2, 120, 3)) for batch in log]

    def piece(batch, rows):
        tensors = (batch.arm, batch.probabilities, batch.outcome, batch.prediction)
        return score_arms(Logged(*(t[1, rows] for t in tensors), batch.cluster[rows]))

    cuts = [slice(50, None), slice(7), slice(7, 50)]
    pieces = [("key", 10 * t, piece(log[t], rows)) for rows in cuts for t in (1, 0)]
    streamed, whole = estimate(lambda: pieces, differences_from(0, 3))["key"], estimate_arms(log)
    assert_close(streamed.value, whole.value[1])
    assert_close(streamed.covariance, whole.covariance[1])
    assert_close(interval(streamed)[1], interval(whole)[1][1])


def test_a_missing_outcome_is_a_row_left_out(rng):
    batch = drawn_batch(rng, [0.5, 0.5], normal(rng, 100, 2) + 3)
    batch = replace(batch, prediction=normal(rng, 100, 2))
    known = torch.arange(100) % 3 > 0
    pending = replace(batch, outcome=torch.full((100,), torch.nan).double())
    holed = estimate_arms([replace(batch, outcome=batch.outcome.where(known, torch.nan)), pending])
    kept = (batch.arm, batch.probabilities, batch.outcome, batch.prediction)
    dropped = estimate_arms([Logged(*(t[known] for t in kept))])
    assert_close(holed.value, dropped.value)
    assert_close(interval(holed, always_valid=True), interval(dropped, always_valid=True))


def test_arms_that_are_late_rare_or_never_given(rng):
    shares = [[0.5, 0.495, 0, 0.005, 0], [0.5, 0, 0.495, 0.005, 0]]
    effects = tensor([0, 1, 2, 0, 0])
    log = [
        drawn_batch(rng, s, normal(rng, 400, 5) / 100 + effects + 7 * t)
        for t, s in enumerate(shares)
    ]
    result = estimate_arms(log)
    assert result.trusted[:5].tolist() == [True, True, True, False, False]
    assert_close(result.value[:4], effects[:4] + 3.5, atol=0.02, rtol=0)
    assert result.value[4].isnan()


def test_arms_that_never_met_cannot_be_compared(rng):
    log = [drawn_batch(rng, s, normal(rng, 100, 2)) for s in ([1, 0], [0, 1])]
    assert estimate_arms(log).value[[0, 1, 3]].isnan().all()


def test_no_success_gives_the_rule_of_three(rng):
    outcomes = torch.zeros(3000, 3).double()
    outcomes[:, 2] = 1
    low, high = interval(estimate_arms([drawn_batch(rng, [1 / 3] * 3, outcomes)]))
    expected = [[0, 0.003], [0, 0.003], [0.997, 1], [0, 0], [-0.003, 0.003]]
    assert_close(torch.stack([low, high], -1)[:5], tensor(expected), atol=2e-4, rtol=0)


def test_intervals_allow_for_households_assigned_as_a_whole(rng):
    homes = drawn_batch(rng, [0.5, 0.5], normal(rng, 1000, 60, 1).expand(-1, -1, 2))
    home = torch.arange(300) // 5
    outcome = homes.outcome[:, home] + normal(rng, 1000, 300)
    people = Logged(
        homes.arm[:, home], homes.probabilities[:, home], outcome, homes.prediction[:, home]
    )
    allowing = coverage(interval(estimate_arms([replace(people, cluster=home)])), 0)
    assert_close(allowing[[0, 1, 3]], tensor([0.95] * 3), atol=0.02, rtol=0)
    assert coverage(interval(estimate_arms([people])), 0)[3] < 0.85


def test_intervals_allow_for_the_same_people_in_every_batch(rng):
    person = 2 * normal(rng, 1000, 100, 2)
    log = [
        drawn_batch(rng, [0.5, 0.5], person + normal(rng, 1000, 100, 2), cluster=torch.arange(100))
        for _ in range(4)
    ]
    allowing = coverage(interval(estimate_arms(log)), 0)
    assert_close(allowing[[0, 1, 3]], tensor([0.95] * 3), atol=0.02, rtol=0)
    ignoring = estimate_arms([replace(batch, cluster=None) for batch in log])
    assert coverage(interval(ignoring), 0)[3] < 0.85


def test_the_always_valid_form_holds_at_every_look(rng):
    log = [drawn_batch(rng, [0.5, 0.5], normal(rng, 400, 50, 2)) for _ in range(12)]
    looks = [estimate_arms(log[:count]) for count in range(1, 13)]

    def always(**options):
        lows, highs = zip(*(interval(look, **options) for look in looks), strict=True)
        return coverage((torch.stack(lows).amax(0), torch.stack(highs).amin(0)), 0)[3]

    assert always(always_valid=True) >= 0.95
    assert always() < 0.85


def test_a_rule_that_picks_one_arm_is_that_arm(rng):
    log = [drawn_batch(rng, s, normal(rng, 200, 2)) for s in ([0.5, 0.5], [0.2, 0.8])]
    log = [replace(batch, prediction=normal(rng, 200, 2)) for batch in log]
    rules = torch.arange(2).expand(200, 2)
    pieces = [(None, t, score_choices(batch, rules)) for t, batch in enumerate(log)]
    as_rules = estimate(lambda: pieces, differences_from(0, 2))[None]
    assert_close(interval(as_rules), interval(estimate_arms(log)))


@pytest.mark.parametrize("paced_by", [None, 2])
def test_a_personalised_rule_is_valued_with_the_stated_coverage(rng, paced_by):
    pieces = []
    for batch, favoured in enumerate([0.5, 0.7, 0.9]):
        side = torch.nn.functional.one_hot((normal(rng, 1000, 200) > 0).long()).double()
        shares = side * favoured + (1 - side) * (1 - favoured)
        logged = drawn_batch(rng, shares, side + normal(rng, 1000, 200, 2))
        logged = replace(logged, prediction=0.8 * side)
        rules = torch.stack([side.argmax(-1), 0 * logged.arm], -1)
        pieces.append((None, batch, score_choices(logged, rules)))
    result = estimate(lambda: pieces, differences_from(1, 2)[:1], paced_by=paced_by)[None]
    held = coverage(interval(result), tensor([1, 0.5, 0.5]))
    assert_close(held, tensor([0.95] * 3), atol=0.02, rtol=0)


def test_a_batch_without_overlap_is_left_out_and_its_drift_widens_only_the_means(rng):
    first = drawn_batch(rng, [0.5, 0.5], normal(rng, 400, 2))
    side = torch.nn.functional.one_hot(torch.arange(400) % 2).double()
    targeted = drawn_batch(rng, side.clamp(1e-6, 1 - 1e-6), normal(rng, 400, 2) + 6)
    alone, both = estimate_arms([first]), estimate_arms([first, targeted])
    assert_close(both.value, alone.value)
    assert_close(interval(both)[0], interval(alone)[0])
    assert_close(interval(both)[1], interval(alone)[1] + tensor([3, 3, 0, 0]), atol=0.1, rtol=0)
