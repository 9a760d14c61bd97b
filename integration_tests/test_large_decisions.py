"""A decision for many people starts from a sample, and one with no choice is only told of."""

import numpy as np
import pandas as pd
import pytest

from ax_rho import InfeasibleLimits, uniform_strategy
from ax_rho.analysis.cards.opening import DecisionCard
from ax_rho.analysis.cards.targeting import SegmentsCard
from integration_tests.helpers import by_arm, new_client, people, run

CROWD = people(9, 20_000)


def gain(rows, rng):
    return rng.normal((rows["arm"] == "B") * (rows["age"] - 30) / 10)


def test_a_budget_goes_to_those_who_gain_most_in_any_order_of_the_table():
    costs = pd.DataFrame({"arm": ["A", "B"], "cost": [0.0, 1.0]})
    strategy = uniform_strategy(features=["age"], arms=costs, eligible={"B": "x"})
    client = new_client(strategy, "AB", constraints=["cost <= 0.1"])
    run(client, 1, 4000, y=gain)
    given = client.recommend(CROWD)["arm"].eq("B")
    oldest = CROWD.query("x == 1")["age"].nlargest(2000).index
    assert 1995 <= given[oldest].sum() <= given.sum() <= 2000
    shuffled = CROWD.sample(frac=1, random_state=0)
    assert client.recommend(shuffled)["arm"].eq("B").sort_index().equals(given)


def test_a_guardrail_allows_as_much_as_without_the_sample(monkeypatch):
    constraints = ["z >= 0.98 * baseline"]
    client = new_client(
        uniform_strategy(features=["age"], protect=False),
        "AB",
        constraints=constraints,
        status_quo="A",
    )
    run(client, 1, 8000, y=gain, z=by_arm(A=10, B=9.5))
    given = client.recommend(CROWD)["arm"].eq("B")
    assert 0.3 < given.mean() < 0.2 / 0.5
    monkeypatch.setattr("ax_rho.limits.solver.SAMPLED_ROWS", len(CROWD))
    assert np.mean(client.recommend(CROWD)["arm"].eq("B") != given) < 0.005


def test_with_no_choice_cards_say_so_and_recommend_refuses():
    strategy = uniform_strategy(features=["age"], protect=False)
    client = new_client(strategy, "AB", constraints=["z >= 5"])
    run(client, 3, 500, y=gain, z=by_arm())
    cards = client.compute_analyses([DecisionCard(), SegmentsCard()], display=False)
    assert "no choice is known to keep the limits" in cards[0].subtitle
    assert cards[1].subtitle == "No choice of arms is known to keep the limits."
    with pytest.raises(InfeasibleLimits, match="No choice is known to meet z >= 5"):
        client.recommend(CROWD)
