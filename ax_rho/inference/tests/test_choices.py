import itertools

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from ax_rho.decision.regret import chance_best, expected_regret
from ax_rho.inference.intervals import interval
from ax_rho.inference.selection import correct_for_selection, pick_winner
from ax_rho.inference.tests.logs import coverage, drawn_batch, estimate_arms, normal, tensor
from ax_rho.inference.tree import fit_tree


@pytest.fixture
def rng():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("sign", [1.0, -1.0])
@pytest.mark.parametrize("offset", [0, 12], ids=["mean", "difference"])
def test_the_best_of_equal_arms_is_estimated_without_its_luck(rng, sign, offset):
    result = estimate_arms([drawn_batch(rng, [1 / 12] * 12, normal(rng, 600, 480, 12))])
    candidates = result.trusted[:, :12]
    target = pick_winner(result, candidates, sign) + offset
    estimate, *ends = correct_for_selection(result, candidates, target, sign=sign)
    plain = [end.gather(-1, target[:, None])[:, 0] for end in interval(result)]
    # Stretching the interval to the plain estimate makes it cautious in near ties.
    assert 0.94 < coverage(ends, 0) < 0.995
    assert coverage(plain, 0) < 0.9
    luck = sign * result.value.gather(-1, target[:, None])
    assert (sign * estimate).median().abs() < 0.4 * luck.median()
    average = result.value[:, offset : offset + 12].mean(-1)
    assert (sign * (estimate - average)).min() > -1e-12


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_a_winner_that_was_picked_on_other_evidence_is_covered(rng, sign):
    result = estimate_arms([drawn_batch(rng, [1 / 24] * 24, normal(rng, 600, 960, 24))])
    picked = torch.zeros(600, dtype=torch.long)
    _, *ends = correct_for_selection(result, result.trusted[:, :24], picked, 0.95, sign, picked)
    assert coverage(ends, 0) > 0.95 - 3 * (0.95 * 0.05 / 600) ** 0.5


def test_a_clear_winner_needs_no_correction(rng):
    result = estimate_arms([drawn_batch(rng, [1 / 3] * 3, normal(rng, 900, 3) + tensor([0, 2, 0]))])
    estimate, low, high = correct_for_selection(result, result.trusted[:3], torch.tensor(1))
    assert_close(estimate, result.value[1])
    assert_close([low, high], [end[1] for end in interval(result)], atol=0.01, rtol=0)


def test_chance_and_regret_match_the_closed_form_for_two_arms():
    covariance = tensor([[2, 0.5, 0], [0.5, 1, 0], [0, 0, 9]]) + 1e6
    mean = tensor([1, 0, -torch.inf])
    chance, regret = chance_best(mean, covariance), expected_regret(mean, covariance)
    sd = 2**0.5
    first = stats.norm.cdf(1 / sd)
    assert_close(chance, tensor([first, 1 - first, 0]), atol=0.005, rtol=0)
    assert regret == pytest.approx(sd * stats.norm.pdf(1 / sd) - (1 - first), rel=0.02)


def test_one_split_matches_brute_force(rng):
    features, rewards = normal(rng, 40, 3).round(decimals=1), normal(rng, 40, 4)

    def total(column, threshold):
        below = features[:, column] <= threshold
        return rewards[below].sum(0).max() + rewards[~below].sum(0).max()

    best = max(total(c, features[row, c]) for c, row in itertools.product(range(3), range(40)))
    choice = fit_tree(features, rewards, 1).scores(features, 4).argmax(-1)
    assert rewards[range(40), choice].sum() == pytest.approx(float(best))


def test_the_tree_splits_where_the_best_arm_changes_and_no_further(rng):
    features = normal(rng, 2000, 2)
    features[:100, 1] = torch.nan
    x = features[:, 1].nan_to_num(2.0)
    tree = fit_tree(features, torch.stack([5 * features[:, 0], 5 * features[:, 0] + x - 1], -1), 3)
    assert (tree.column, tree.below.column, tree.above.column) == (1, -1, -1)
    assert tree.threshold == pytest.approx(1, abs=0.02)
    assert (tree.scores(features, 2).argmax(-1) == (x > 1)).all()


def test_the_tree_is_a_leaf_when_one_arm_suits_everyone(rng):
    features = normal(rng, 500, 2)
    assert fit_tree(features, features[:, :1] + tensor([0, 0.1]), 2).below is None
