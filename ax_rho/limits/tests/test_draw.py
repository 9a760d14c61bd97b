import pytest
import torch
from torch.nn.functional import one_hot

from ax_rho import InputError
from ax_rho.limits.draw import draw, rounding_slack
from ax_rho.models.tests.reference import F64, normal, seeded

COST = torch.tensor([0.0, 1.0, 5.0, 2.0, 0.5], dtype=F64)
HARD = {
    "none": [],
    "budget": [COST],
    "unit costs": [normal(seeded(8), 12, 5)],
    "two budgets": [COST, COST.flip(0)],
    "cluster sizes": [(1 + torch.arange(12)[:, None] % 5) * COST],
    "unit costs and capacity": [normal(seeded(9), 12, 5).abs(), torch.eye(5, dtype=F64)[1]],
    "three capacities": list(torch.eye(5, dtype=F64)[1:4]),
    "many capacities": list(torch.eye(5, dtype=F64)),
}
hard_limits = pytest.mark.parametrize("hard", HARD.values(), ids=HARD)
alike_or_not = pytest.mark.parametrize("alike", [False, True])


def tiled(hard, copies):
    return [values if values.dim() == 1 else values.repeat(copies, 1) for values in hard]


def chances(seed, n_units, alike):
    """Arm 3 is barred."""
    scores = normal(seeded(seed), 1 if alike else n_units, 5)
    return scores.index_fill(1, torch.tensor(3), -torch.inf).softmax(1).expand(n_units, -1)


def within_chance(arms, probabilities):
    """`arms` is (n_draws, n_units)."""
    error = (probabilities * (1 - probabilities) / len(arms)).sqrt()
    return ((one_hot(arms, 5).double().mean(0) - probabilities).abs() <= 4 * error).all()


@pytest.mark.parametrize(
    "name", ["none", "budget", "unit costs", "unit costs and capacity", "three capacities"]
)
@alike_or_not
def test_draws_keep_each_units_probabilities(name, alike):
    probabilities, generator = chances(10, 12, alike), seeded(11)
    arms = [draw(probabilities, torch.arange(12), generator, HARD[name]) for _ in range(300)]
    assert within_chance(torch.stack(arms), probabilities)


@hard_limits
@alike_or_not
def test_so_do_draws_within_strata(hard, alike):
    """Each of 1,500 copies of twelve units has strata of its own, and so is a draw of its own."""
    copies, probabilities = 1500, chances(10, 12, alike)
    table = probabilities[:1].expand(12 * copies, -1) if alike else probabilities.repeat(copies, 1)
    stratum = (torch.arange(12) >= 5).repeat(copies) + 2 * torch.arange(12 * copies).div(12).long()
    arms = draw(table, torch.arange(12 * copies), seeded(11), tiled(hard, copies), stratum)
    assert within_chance(arms.view(copies, 12), probabilities)


@pytest.mark.parametrize("name", ["none", "unit costs", "unit costs and capacity"])
def test_so_do_draws_within_large_strata(name):
    """Each stratum has the same 60 units, most of which are settled before counts are rounded."""
    copies, probabilities = 1000, chances(10, 60, alike=False)
    table, units = probabilities.repeat(copies, 1), torch.arange(60 * copies)
    arms = draw(table, units, seeded(11), tiled(HARD[name], 5 * copies), units // 60)
    assert within_chance(arms.view(copies, 60), probabilities)


@pytest.mark.parametrize("name", ["budget", "unit costs and capacity"])
def test_units_whose_arm_is_certain_get_it(name):
    hard, probabilities = tiled(HARD[name], 100), chances(12, 1200, alike=False).clone()
    certain = torch.arange(1200) % 3 > 0
    probabilities[certain] = one_hot(probabilities[certain].argmin(1), 5).double()
    arms = draw(probabilities, torch.randperm(1200, generator=seeded(0)), seeded(1), hard)
    excess = one_hot(arms, 5) - probabilities
    assert not excess[certain].any()
    for values, slack in zip(hard, rounding_slack(hard), strict=True):
        assert (excess * values).sum().abs() <= slack


@hard_limits
@alike_or_not
@pytest.mark.parametrize("n_strata", [0, 3, 40, 200])
def test_counts_and_totals_stay_within_their_bounds(hard, alike, n_strata):
    hard, probabilities = tiled(hard, 100), chances(12, 1200, alike)
    stratum = torch.randint(n_strata, (1200,), generator=seeded(1)) if n_strata else None
    for seed in range(3):
        order = torch.randperm(1200, generator=seeded(seed))
        excess = one_hot(draw(probabilities, order, seeded(seed), hard, stratum), 5) - probabilities
        for values, slack in zip(hard, rounding_slack(hard, stratum), strict=True):
            assert (excess * values).sum().abs() <= slack < (600 if n_strata else 50)
        if stratum is not None:
            assert excess.new_zeros(n_strata, 5).index_add(0, stratum, excess).abs().max() < 1


def test_tiny_strata_leave_the_overall_counts_within_one():
    probabilities = chances(3, 900, alike=False)
    arms = draw(probabilities, torch.arange(900), seeded(0), (), torch.arange(900) // 2)
    assert (one_hot(arms, 5) - probabilities).sum(0).abs().max() < 1


def test_units_that_are_alike_need_no_table_of_units_by_arms():
    n = 60_000  # Such a table would take 29 GB.
    shares, cost = torch.full((n,), 1 / n, dtype=F64), torch.arange(n).double()
    arms = draw(shares.expand(n, -1), torch.arange(n), seeded(0), [cost])
    assert torch.equal(arms.sort().values, torch.arange(n))
    with pytest.raises(InputError, match="too many to draw with strata"):
        draw(shares.expand(n, -1), torch.arange(n), seeded(0), [cost], torch.arange(n) % 2)
