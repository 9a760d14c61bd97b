"""A batch's outcomes count once they are all in, or it is closed."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from ax.exceptions.core import DataRequiredError

from ax_rho import BatchClient, top_two_strategy, uniform_strategy
from integration_tests.helpers import by_arm, new_client, people, run

RATES = {"A": 0.05, "B": 0.08}


def converters(batch, seed=0):
    chance = np.random.default_rng(seed).random(len(batch))
    return batch[chance < batch["arm"].map(RATES)].assign(y=1.0)


def counted(client, metric="y"):
    data = client.experiment.lookup_data().df.query("metric_name == @metric")
    return data.groupby("trial_index")["n"].sum().to_dict() if len(data) else {}


@pytest.mark.parametrize("spread", [False, True])
def test_early_converters_move_nothing_until_their_batch_is_closed(spread, tmp_path):
    client = new_client(uniform_strategy(), "AB", status_quo="A")
    client.store_rows_in(tmp_path)

    def week(number):
        units = people(number, 8000)
        batch = client.get_next_batch(dd.from_pandas(units, npartitions=2) if spread else units)
        client.attach_outcomes(found := converters(batch.compute() if spread else batch, number))
        return len(found)

    def answers():
        return [*client.estimate_effects()["mean"], client.predict([{"arm": "B"}])[0]["y"][0]]

    week(0)
    client.close_batch(missing="zero")
    before, n_converters = answers(), week(1)
    np.testing.assert_allclose(before, [0.05, 0.08, 0.08], atol=0.012)
    client.save_to_json_file(tmp_path / "e.json")
    client = BatchClient.load_from_json_file(tmp_path / "e.json")
    np.testing.assert_allclose(answers(), before)
    assert counted(client) == {0: 8000}
    plans = client.get_plans()
    assert plans["n_waiting"].tolist() == [0, 8000 - n_converters]
    assert "close_batch(1, missing='zero')" in plans["waiting"][1]
    assert client.get_log().query("trial_index == 1")["y"].sum() == n_converters

    client.close_batch(1, missing="zero")
    np.testing.assert_allclose(answers(), [0.05, 0.08, 0.08], atol=0.009)
    assert counted(client) == {0: 8000, 1: 8000} and not client.get_plans()["n_waiting"].any()


def test_converters_alone_are_no_evidence(strategy):
    client = new_client(strategy(), "AB")
    found = converters(client.get_next_batch(people(0, 1000)))
    client.attach_outcomes(found)
    message = f"Trial 0 is waiting for 'y' for {1000 - len(found)} of its 1,000 units"
    with pytest.raises(DataRequiredError, match=message):
        client.get_best_parameterization()


def test_a_guardrail_takes_no_comfort_from_those_who_report_first():
    client = new_client(top_two_strategy(), "AB", constraints=["z <= 0.5"], status_quo="A")
    batch = client.get_next_batch(people(0, 2000))
    client.attach_outcomes(batch.assign(y=1.0 * (batch["arm"] == "B")))
    harmed = (batch["arm"] == "B") & (batch.index % 10 > 0)
    client.attach_outcomes(batch[~harmed].assign(z=0.0))
    assert client.get_best_parameterization()[0] == {"arm": "A"}
    assert (client.get_next_batch(people(1, 2000))["arm"] == "B").mean() <= 0.201


def test_each_metric_waits_and_is_closed_by_itself():
    client = new_client(uniform_strategy(), constraints=["z >= -9"])
    client.configure_tracking_metrics(["late"])
    batch = client.get_next_batch(people(0))
    client.attach_outcomes(batch[:50].assign(y=1.0, z=1.0))
    client.close_batch(missing={"y": "unknown", "z": "wait"})
    assert (counted(client), counted(client, "z")) == ({0: 50}, {})
    assert client.experiment.trials[0].status.is_running
    client.attach_outcomes(batch.assign(z=1.0))
    assert counted(client, "z") == {0: 200} and client.experiment.trials[0].status.is_completed

    client.attach_outcomes(batch[:10].assign(late=1.0))
    assert counted(client, "late") == {} and "'late' for 190" in client.get_plans()["waiting"][0]
    client.close_batch(missing={"late": "zero"})
    assert counted(client, "late") == {0: 200}


def test_units_that_were_all_in_stay_counted_while_later_ones_are_awaited():
    client, units = new_client(uniform_strategy()), people(0)
    client.attach_outcomes(client.get_next_batch(units[:100], expected_units=200).assign(y=0.0))
    later = [client.add_units(units[100:101]), client.add_units(units[101:])]
    client.attach_outcomes(later[0].assign(y=1.0))
    assert counted(client) == {0: 100}
    client.attach_outcomes(later[1].assign(y=0.0))
    assert counted(client) == {0: 200}


def test_outcomes_that_arrive_at_random_count_at_once_while_the_option_is_set():
    client = new_client(uniform_strategy())
    run(client, 1, y=by_arm())
    before = client.get_best_arms(3)
    client.attach_outcomes(client.get_next_batch(people(1))[:60].assign(y=5.0))
    client.set_generation_strategy(uniform_strategy(outcomes_arrive_at_random=True))
    assert counted(client) == {0: 200, 1: 60} and client.get_best_arms(3)["mean"].min() > 0.5
    client.set_generation_strategy(uniform_strategy())
    assert counted(client) == {0: 200}
    pd.testing.assert_frame_equal(client.get_best_arms(3), before)
