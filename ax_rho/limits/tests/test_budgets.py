import pytest
import torch

from ax_rho import InfeasibleLimits, InputError
from ax_rho.data.people import People
from ax_rho.limits.budgets import Budget, harden, usage
from ax_rho.models.tests.reference import F64, seeded

COST = torch.tensor([0.0, 1.0, 3.0], dtype=F64)
SPEND = Budget("cost <= 0.5", 0.5, target=(("cost", 1.0),))


def crowd(n_rows, cost=COST, size=None, stratum=None):
    ones = torch.ones(n_rows, dtype=F64)
    size = ones if size is None else size
    return People(ones[:, None], size, torch.ones(3, dtype=bool), {"cost": cost}, {}, stratum)


def test_an_allowance_is_the_rate_times_the_units_up_to_the_total():
    assert [Budget("b", 0.5, total=8).allowance(n) for n in (4, 100)] == [2, 8]


def test_a_relative_budget_is_net_of_the_baseline():
    budget = Budget("b", 0, target=(("cost", 1.0),), baseline=1, ratio=1.5)
    assert budget.values(crowd(2)).tolist() == [-1.5, -0.5, 1.5]


def test_a_budget_that_cannot_bind_is_dropped():
    hard = harden([SPEND], [300.0], crowd(100))
    assert hard.limits == hard.balanced == [] and hard.allowed.all()


def test_a_few_units_worth_is_held_back_for_rounding():
    (limit,) = harden([SPEND], [500.0], crowd(1000)).limits
    assert limit.bound == 0.5 and limit.slack * 1000 == pytest.approx(3 + 1, abs=0.01)
    (limit,) = harden([SPEND], [500.0], crowd(1000), rounded=False).limits
    assert limit.slack < 1e-4


def test_a_batch_too_small_to_round_loses_its_dear_arms():
    hard = harden([SPEND], [2.0], crowd(2))
    assert hard.allowed.tolist() == [True, True, False] and not hard.limits
    assert hard.barred[SPEND.name].tolist() == [False, False, True]


def test_clusters_are_balanced_on_their_totals():
    (balanced,) = harden([SPEND], [500.0], crowd(500, size=torch.full((500,), 2.0))).balanced
    assert balanced[0].tolist() == [0, 2, 6]


def test_usage_counts_every_unit_of_a_cluster():
    seats = Budget("seats", 1, arms=torch.tensor([False, False, True]))
    people = crowd(3, size=torch.tensor([1.0, 2.0, 5.0], dtype=F64))
    assert usage([seats], people, torch.tensor([0, 1, 2])) == {"cost": 17, "seats": 5}


def test_too_many_budgets_on_unit_costs_are_refused():
    with pytest.raises(InputError, match="13 budgets"):
        harden([SPEND] * 13, [500.0] * 13, crowd(1000, COST.expand(1000, -1)))


def test_costs_that_strata_cannot_balance_are_named():
    cost = torch.rand(4000, 3, generator=seeded(0), dtype=F64) * COST
    with pytest.raises(InfeasibleLimits, match=r"cost <= 0.5; strata"):
        harden([SPEND], [1000.0], crowd(4000, cost, stratum=torch.arange(4000) % 2))
