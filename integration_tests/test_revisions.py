"""Mistakes can be undone, and changes that contradict each other are refused."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from ax_rho import BatchClient, InputError, Share, top_two_strategy, uniform_strategy
from integration_tests.helpers import by_arm, new_client, people, run


@pytest.mark.parametrize("verb", ["mark_trial_failed", "mark_trial_abandoned"])
def test_a_complete_batch_of_bad_data_can_be_taken_back(strategy, verb, tmp_path):
    client = new_client(strategy())
    run(client, 1, y=by_arm(B=1))
    before = client.get_best_arms(3), client.estimate_effects()
    run(client, [1], y=by_arm(B=1e6))
    assert client.get_best_arms(3)["mean"].max() > 1000
    getattr(client, verb)(1)
    client.save_to_json_file(tmp_path / "e.json")
    for each in (client, BatchClient.load_from_json_file(tmp_path / "e.json")):
        pd.testing.assert_frame_equal(each.get_best_arms(3), before[0])
        pd.testing.assert_frame_equal(each.estimate_effects(), before[1])


@pytest.mark.parametrize("spread", [False, True])
def test_the_key_of_a_failed_batch_is_refused(spread, tmp_path):
    client = new_client(uniform_strategy())
    client.store_rows_in(tmp_path)
    units = dd.from_pandas(people(0), npartitions=2) if spread else people(0)
    client.get_next_batch(units, key="week 1")
    client.mark_trial_failed(0)
    with pytest.raises(InputError, match="trial 0, which was marked failed"):
        client.get_next_batch(units, key="week 1")
    assert len(client.experiment.trials) == 1


@pytest.mark.parametrize(
    ("options", "constraints", "named"),
    [
        ({"control_share": 0.2}, [], "control_share"),
        ({}, ["z >= 0.9 * baseline"], "z >= 0.9"),
        ({"constraints": ["y >= 0.9 * baseline"]}, [], "y >= 0.9"),
    ],
)
def test_the_status_quo_stays_in_use_while_a_limit_needs_it(options, constraints, named):
    client = new_client(uniform_strategy(**options), constraints=constraints, status_quo="A")
    with pytest.raises(InputError, match=named):
        client.retire_arms("A")
    assert "A" in set(client.get_next_batch(people(0))["arm"])

    client = new_client(uniform_strategy(), status_quo="A")
    client.retire_arms("A")
    with pytest.raises(InputError, match=named):
        client.configure_optimization("y", constraints)
        client.set_generation_strategy(uniform_strategy(**options))


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.set_generation_strategy(uniform_strategy(eligible={"Z": "x"})),
        lambda c: c.set_generation_strategy(uniform_strategy(shares=[Share("Z", most=0.5)])),
        lambda c: c.set_generation_strategy(uniform_strategy(control_share=0.5)),
        lambda c: c.set_generation_strategy(uniform_strategy(total_budget={"cost": 9})),
        lambda c: c.set_generation_strategy(uniform_strategy(unit_costs={"cost": {"B": "age"}})),
        lambda c: c.configure_optimization("y", ["z >= 0.9 * baseline"]),
    ],
)
def test_a_change_that_would_stop_all_answers_is_refused(change):
    client = new_client(uniform_strategy())
    run(client, 1, y=by_arm(B=1))
    with pytest.raises(InputError):
        change(client)
    assert client.get_best_parameterization()[0] == {"arm": "B"}


def test_units_that_would_make_the_model_too_large_are_refused():
    client = new_client(top_two_strategy(features=["z"]), [f"a{i}" for i in range(100)])
    client.get_next_batch(people(0).assign(z="z0"), expected_units=5000)
    with pytest.raises(InputError, match="columns"):
        client.add_units(people(1, 4700).assign(z=[f"z{i % 470}" for i in range(4700)]))
    assert len(client.get_assignments()) == 200


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("budget", [None, ["cost <= 0.2"]])
def test_a_household_is_recommended_the_arm_that_suits_it_best(strategy, spread, budget):
    prices = pd.DataFrame({"arm": ["A", "B"], "cost": [0.0, 1.0]})
    options = {"features": ["z"], "cluster": "home", "arms": prices}
    client = new_client(strategy(**options), "AB", constraints=budget)
    z = np.random.default_rng(0).normal(size=2000)
    units = people(0, 2000).assign(home=np.arange(2000) % 1000, z=z)
    batch = client.get_next_batch(units)
    client.attach_outcomes(batch.assign(y=(batch["arm"] == "B") * z + 0.1 * np.sin(batch.index)))
    table = dd.from_pandas(units, npartitions=3) if spread else units
    chosen = client.recommend(table)
    treated = (chosen.compute() if spread else chosen)["arm"] == "B"
    assert treated.groupby(units["home"]).nunique().max() == 1
    gain = units.groupby("home")["z"].transform("mean")
    assert (treated == (gain > (gain.quantile(0.8) if budget else 0))).mean() > 0.95
    assert not budget or treated.mean() <= 0.2


def test_a_kept_column_is_used_as_soon_as_it_is_made_a_feature():
    client, units = new_client(uniform_strategy(), "AB"), people(0, 400)
    batch = client.get_next_batch(units, keep=["x"])
    client.attach_outcomes(
        batch.assign(y=((batch["arm"] == "B") == units["x"]) + units["age"] / 99)
    )
    client.set_generation_strategy(uniform_strategy(features=["x", "age"]))
    assert ((client.recommend(units)["arm"] == "B") == units["x"]).all()
    assert (client.estimate_effects(by="x").query("arm == 'B'")["difference"].abs() > 0.9).all()
