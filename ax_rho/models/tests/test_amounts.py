import numpy as np
import pytest
import torch

from ax_rho.models.amounts import learn_amounts
from ax_rho.models.observed_rows import Rows

UNITS = 3000


def orders(seed, sigma=1.8, buying=(0.05, 0.05, 0.05, 0.07), large=(0, 0, 0, 0)):
    """The arms and sizes of the orders of 3,000 people on each arm; large ones are 40 times."""
    rng = np.random.default_rng(seed)
    counts = rng.binomial(UNITS, [*buying, *large])
    size = np.repeat([1] * 4 + [40] * 4, counts) * rng.lognormal(0, sigma, counts.sum())
    return torch.tensor(np.repeat([0, 1, 2, 3] * 2, counts)), torch.tensor(size)


def learned(arm, size, feature=None):
    design = torch.stack([size**0] if feature is None else [size**0, feature], 1)
    ends = size.sort().values[[0, 1, -2, -1]].tolist()
    units = torch.full((4,), UNITS, dtype=torch.float64)
    return learn_amounts(Rows.shuffled(design, arm, size), ends, len(size), units)


def wins(runs):
    """How often the last arm has the largest total: steadied, and as it came."""
    steadied = [torch.bincount(arm, learned(arm, size)(size)).argmax() for arm, size in runs]
    return steadied.count(3), [torch.bincount(*run).argmax() for run in runs].count(3)


def test_more_buyers_win_through_the_noise_of_their_amounts():
    steadied, plain = wins([orders(seed) for seed in range(100)])
    assert steadied >= 88 and plain <= 72


def test_a_gain_in_rare_large_orders_is_still_found():
    runs = [orders(seed, 0.7, [0.05] * 4, [0, 0, 0, 0.002]) for seed in range(100)]
    steadied, plain = wins(runs)
    assert steadied >= plain - 2 >= 95


def test_one_order_of_any_size_swings_little():
    runs = [orders(seed) for seed in range(100)]
    for _, size in runs:
        size[0] = 1e9
    steadied, plain = wins(runs)
    assert steadied >= 82 and plain == 0


def test_zero_stays_zero_and_the_mean_is_kept():
    arm, size = orders(0, sigma=1.2)
    amounts = learned(arm, size)
    assert amounts(torch.zeros(1)) == 0
    assert amounts(size).mean() == pytest.approx(float(size.mean()), rel=0.03)
    assert amounts(size).std() < 0.8 * size.std()


def test_amounts_that_follow_a_feature_keep_their_slope():
    arm, size = orders(0, sigma=1.0, buying=[0.5] * 4)
    flag = (torch.arange(len(size)) % 2).double()
    size = size * (1 + 2 * flag)
    steadied = learned(arm, size, flag)(size)
    assert steadied[1::2].mean() / steadied[::2].mean() == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("factor", [100, -0.01])
def test_the_unit_and_sign_do_not_matter(factor):
    arm, size = orders(0)
    amounts = learned(arm, size)
    for other in (learned(arm, factor * size), amounts.scaled(factor)):
        torch.testing.assert_close(other(factor * size), factor * amounts(size))
        assert other.arm_doubt == pytest.approx(factor**2 * amounts.arm_doubt)


def with_plans(seed, arms):
    """The first arm has a quarter more small orders, and `arms` each sell one plan of 100 times."""
    arm, size = orders(seed, 0.4, [0.1, 0.08, 0.08, 0.08])
    plans = torch.tensor(np.random.default_rng(seed).normal(100, 5, len(arms)))
    return torch.cat([arm, torch.tensor(arms)]), torch.cat([size, plans])


def test_a_few_large_orders_on_one_arm_count_in_full():
    runs = [with_plans(seed, [3] * 4) for seed in range(20)]
    assert wins(runs) == (20, 20)
    assert min(learned(*run).by_size for run in runs) > 0.95


def test_large_orders_that_fall_as_luck_would_have_it_do_not():
    runs = [with_plans(seed, [0, 0, 1, 1, 2, 2, 3, 3, 3]) for seed in range(20)]
    steadied, plain = wins(runs)
    assert steadied < 5 and plain > 15
