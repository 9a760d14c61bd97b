"""Limits hold for the whole of a batch whose units arrive in parts."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from ax_rho import BatchClient, Share, rho_strategy, uniform_strategy
from integration_tests.helpers import by_arm, new_client, people, probabilities, run

PRICES = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 1.0]})


def in_parts(client, units, *ends):
    parts = [client.get_next_batch(units[: ends[0]], expected_units=len(units))]
    for start, end in zip(ends, [*ends[1:], len(units)], strict=True):
        parts.append(client.add_units(units[start:end]))
    return pd.concat(parts)["arm"]


@pytest.mark.parametrize("first", [1, 3])
def test_a_tiny_first_part_does_not_waste_the_budget(strategy, first):
    client = new_client(strategy(arms=PRICES, features=["age"]), constraints=["cost <= 0.3"])
    spent = (in_parts(client, people(0, 2000), first, 4, 5, 6) != "A").cumsum()
    assert all(spent[end - 1] <= 0.3 * end for end in (first, 4, 5, 6, 2000))
    assert spent.iloc[-1] >= 590


def test_the_first_unit_does_not_speak_for_the_batch():
    def plan(*ends):
        client = new_client(rho_strategy(batches=2, features=["x"], earn=1.0), "AB")
        run(client, 1, 400, y=lambda t, rng: rng.normal((t["arm"] == "B") * (t["x"] - 0.5)))
        units = people(1, 400)
        in_parts(client, units, *ends) if ends else client.get_next_batch(units)
        return probabilities(client, 1)["B"].groupby(units["x"].to_numpy()).mean()

    np.testing.assert_allclose(plan(1), plan(), atol=0.05)


def test_an_arm_barred_to_the_first_unit_is_open_to_the_rest(strategy):
    client = new_client(strategy(eligible={"B": "ok"}, shares=[Share("B", least=0.4)]))
    arms = in_parts(client, people(0, 1000).assign(ok=np.arange(1000) > 0), 1)
    assert arms[0] != "B" and probabilities(client)["B"].mean() >= 0.4 - 1e-6
    client.attach_outcomes(client.get_assignments().assign(y=1.0))
    assert client.experiment.lookup_data().df["arm_name"].nunique() == 3


def test_shares_bind_a_group_that_comes_late(strategy):
    client = new_client(strategy(shares=[Share("B", most=0.1, within="g")]))
    in_parts(client, people(0, 1000).assign(g=np.repeat(["north", "south"], 500)), 500, 501)
    assert probabilities(client)["B"][500:].mean() <= 0.1 + 1e-6


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize(
    ("options", "constraints", "later_treated"),
    [
        ({"eligible": {"B": "no"}}, [], (0, 0)),
        ({}, ["cost <= 0.1"], (80, 90)),
        ({"capacity": {"B": 80}}, [], (20, 30)),
        ({"capacity": {"B": 10}}, [], (0, 0)),
        ({"total_budget": {"cost": 150}}, [], (90, 100)),
        ({"shares": [Share("B", most=0.2)]}, [], (178, 182)),
        ({"control_share": 0.9}, [], (88, 92)),
        ({}, ["z >= 0.9 * baseline"], (178, 182)),
    ],
)
def test_a_limit_set_in_mid_batch_binds_the_rest(
    options, constraints, later_treated, spread, tmp_path
):
    client = new_client(uniform_strategy(arms=PRICES[:2]), "AB", status_quo="A")
    client.configure_tracking_metrics(["cost"])
    client.store_rows_in(tmp_path)
    units = people(0, 1000).assign(no=False)
    first = dd.from_pandas(units[:100], npartitions=2) if spread else units[:100]
    client.get_next_batch(first, expected_units=1000)
    client.configure_optimization("y", constraints)
    client.set_generation_strategy(uniform_strategy(arms=PRICES[:2], **options))
    later = [client.add_units(units[100:500])]
    client.save_to_json_file(tmp_path / "e.json")
    later.append(BatchClient.load_from_json_file(tmp_path / "e.json").add_units(units[500:]))
    assert later_treated[0] <= (pd.concat(later)["arm"] == "B").sum() <= later_treated[1]


def test_a_guardrail_binds_people_unlike_the_first(strategy):
    """B gains everywhere, and harms those with x, none of whom is in the first part."""
    client = new_client(
        strategy(features=["x"]), "AB", constraints=["z >= 0.95 * baseline"], status_quo="A"
    )

    def z(rows, rng):
        return rng.normal(10 - 3.0 * rows["x"] * (rows["arm"] == "B"))

    run(client, 3, 1000, y=by_arm(B=1), z=z)
    units = people(3, 1000).sort_values("x", ignore_index=True)
    treated = in_parts(client, units, 300, 600) == "B"
    assert treated.mean() > 0.1 and 3.0 * (units["x"] * treated).mean() <= 0.5


def test_a_forecast_of_sizes_needs_no_cost_column():
    strategy = uniform_strategy(
        batches=3, forecast=[50, 80], arms=PRICES, unit_costs={"cost": "age"}
    )
    assert len(new_client(strategy).get_next_batch(people(0))) == 200


def test_arms_added_or_retired_in_mid_batch(strategy):
    client, units = new_client(strategy(features=["age"])), people(0, 600)
    client.get_next_batch(units[:100], expected_units=600)
    client.add_arms(pd.DataFrame({"arm": ["D"]}))
    client.retire_arms("B")
    assert set(client.add_units(units[100:])["arm"]) == {"A", "C"}
    client.attach_outcomes(client.get_assignments().assign(y=np.sin(np.arange(600))))
    assert "D" in set(client.get_next_batch(people(1))["arm"])


def test_a_first_open_batch_takes_a_guardrail_beside_costs_that_vary_by_unit(strategy):
    arms = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1, 1]})
    options = {"arms": arms, "unit_costs": {"cost": "age"}}
    limits = ["cost <= 5", "r >= 0.9 * baseline"]
    client = new_client(strategy(**options), constraints=limits, status_quo="A")
    units = people(0, 600)
    client.get_next_batch(units[:100], expected_units=600)
    client.add_units(units[100:])
    assert 1 < (units["age"] * (client.get_assignments()["arm"] != "A")).mean() <= 5
