import numpy as np
import pytest
import statsmodels.api as sm
import torch

from ax_rho.data.steering import unconfounded

N = 20_000


def batch(chances, rng, x=None):
    """The arguments of `unconfounded` but the outcome, for arms drawn from `chances`."""
    arm = (rng.random(len(chances))[:, None] > chances.cumsum(1)[:, :-1]).sum(1)
    design = np.column_stack([np.ones(len(arm)), *([] if x is None else [x])])
    given = chances[range(len(arm)), arm]
    return [torch.from_numpy(part) for part in (design, arm, given, chances > 0)]


def contrast(design, arm, outcome, propensity, is_open, **options):
    """Arm 1's weighted mean less arm 0's, and the variance that the weights claim for it."""
    outcome = torch.from_numpy(outcome)
    weight, levels = unconfounded(design, arm, outcome, propensity, is_open, **options)
    net = outcome if levels is None else outcome - levels.of(outcome)
    units = torch.bincount(arm, weight)
    means = torch.bincount(arm, weight * net) / units
    return float(means[1] - means[0]), float(1 / units[0] + 1 / units[1])


def test_weights_give_the_inverse_propensity_weighted_means():
    rng = np.random.default_rng(0)
    z = rng.random(N) < 0.4
    p = np.where(z, 0.8, 0.1)
    design, arm, given, is_open = batch(np.column_stack([1 - p, p]), rng)
    y = 3 * z + arm.numpy() * z + rng.normal(size=N)
    means = [np.average(y[arm == a], weights=1 / given[arm == a]) for a in (0, 1)]
    found, _ = contrast(design, arm, y, given, is_open)
    assert found == pytest.approx(means[1] - means[0], abs=1e-3)


def test_closed_arms_are_compared_as_by_analysis_of_covariance():
    rng = np.random.default_rng(1)
    member = rng.random(N) < 0.1
    design, arm, given, is_open = batch(np.column_stack([1 - member / 2, member / 2]), rng)
    y = 2 * member - 0.3 * arm.numpy() + rng.normal(size=N)
    fit = sm.OLS(y, np.column_stack([np.ones(N), arm, member])).fit()
    found, variance = contrast(design, arm, y, given, is_open)
    assert found == pytest.approx(fit.params[1], abs=0.01 * fit.bse[1])
    # The sandwich's share is the noise's in a variance, which 1,000 heavy rows put within 10%.
    assert variance == pytest.approx(fit.normalized_cov_params[1, 1], rel=0.1)


def test_probabilities_that_follow_from_the_features_cost_nothing():
    rng = np.random.default_rng(2)
    member = rng.random(N) < 0.3
    chances = np.where(member[:, None], [0.2, 0.3, 0.5], [0.6, 0.4, 0.0])
    design, arm, given, is_open = batch(chances, rng, member)
    y = torch.from_numpy(2 * member + rng.normal(size=N))
    weight, levels = unconfounded(design, arm, y, given, is_open)
    assert weight == pytest.approx(np.ones(N), abs=1e-3)
    assert levels.of(y).abs().max() < 0.01


def test_arms_that_nobody_could_get_both_of_are_not_compared():
    rng = np.random.default_rng(3)
    member = rng.random(N) < 0.5
    design, arm, given, is_open = batch(np.column_stack([~member, member]) * 1.0, rng)
    assert contrast(design, arm, 2 * member + rng.normal(size=N), given, is_open)[1] > 10


def test_an_arm_that_was_closed_to_unknown_people_is_in_doubt():
    rng = np.random.default_rng(4)
    member = rng.random(N) < 0.5
    design, arm, given, is_open = batch(np.where(member[:, None], 1 / 3, [0.5, 0, 0.5]), rng)
    y, seems_open = member + rng.normal(size=N), torch.ones_like(is_open)
    found, variance = contrast(design, arm, y, given, seems_open, fully_logged=False)
    assert abs(found) < 2 * variance**0.5
