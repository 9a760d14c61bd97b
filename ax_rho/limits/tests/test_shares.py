from dataclasses import replace

import pytest
import torch

from ax_rho import Share, uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.people import PeopleReader
from ax_rho.decision.bounds import limits_on
from ax_rho.limits.projection import MeanLimit
from ax_rho.limits.shares import Floor, feasible_set, share_limits
from ax_rho.models.tests.reference import F64, normal, seeded
from integration_tests.helpers import new_client, people


def batch(size=300, **options):
    snapshot = snapshot_of(new_client(uniform_strategy(**options)).experiment)
    snapshot = snapshot.covering(frame := people(0, size))
    return snapshot, PeopleReader.of(snapshot).read(frame)


def test_the_floor_goes_only_to_allowed_arms_and_the_control_share_is_exact():
    floor = Floor(torch.tensor([0.0, 0.1, 0.1], dtype=F64), control=0, control_share=0.5)
    reserved, open_arms = floor.split(torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 0]]).bool())
    assert reserved.tolist() == [[0.5, 0.05, 0], [0, 0.05, 0.05], [0.5, 0, 0]]
    assert open_arms.int().tolist() == [[0, 1, 0], [0, 1, 1], [1, 0, 0]]


def test_a_share_makes_a_limit_for_each_arm_group_and_end():
    snapshot, rows = batch(shares=[Share(most=0.5), Share("B", 0.1, 0.2, within="x")])
    limits = share_limits(snapshot.arms, snapshot.settings.shares, rows)
    assert [limit.name for limit in limits] == [
        *(f"share of arm={arm} <= 0.5" for arm in "ABC"),
        *(f"share of B where x={x} {end}" for x in (0, 1) for end in (">= 0.1", "<= 0.2")),
    ]


def test_the_floor_follows_the_most_even_shares_that_the_limits_afford():
    snapshot, rows = batch(shares=[Share("B", most=0.02)])
    limits = replace(limits_on(snapshot, rows, []), shares=snapshot.settings.shares, floor=0.5)
    assert limits.even.tolist() == pytest.approx([0.49, 0.02, 0.49], abs=1e-6)
    assert limits.set_aside.floor.tolist() == pytest.approx([0.245, 0.01, 0.245], abs=1e-6)


def test_a_limit_that_yields_is_come_near_to():
    _, rows = batch(eligible={"B": "x"})
    wanted = MeanLimit("B >= 0.9", -torch.eye(3, dtype=F64)[1], -0.9, yields=True)
    found = feasible_set(rows, Floor.none(3), [wanted]).project(torch.zeros(300, 3, dtype=F64))
    torch.testing.assert_close(found[:, 1], rows.allowed[:, 1].double(), atol=1e-6, rtol=0)


def test_prices_give_the_projection_back_one_person_at_a_time():
    shares = [Share("B", most=0.1, within="region"), Share("C", least=0.6)]
    snapshot, rows = batch(features=["age"], shares=shares)
    slopes, floor = normal(seeded(0), 2, 3), Floor(torch.full((3,), 0.01, dtype=F64))
    limits = replace(limits_on(snapshot, rows, []), shares=shares, reserve=floor)
    found = limits.solved(lambda others, _: others.design @ slopes)
    torch.testing.assert_close(found.rule(rows.take(slice(7, 8))), found.probabilities[7:8])
