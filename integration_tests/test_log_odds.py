"""Rates on the log odds, through real experiments."""

import sqlite3
from contextlib import closing
from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.data.tables import codec
from ax_rho.models.odds.linearised import RateCurves
from ax_rho.models.tests.test_default import belief_of
from integration_tests.helpers import choice, new_client, outcomes_for, people, run
from integration_tests.scale.test_dask import assert_close, pandas_twin, spread
from integration_tests.test_export import served

DOSES = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
FEATURES = ["age", "x", "region"]


def rate(rows, dose):
    return expit(0.5 - (dose - 4 - (rows["age"] - 40) / 8) ** 2 / 2)


def works(rows, rng):
    return rng.random(len(rows)) < rate(rows, rows["dose"])


def dosing(strategy, **setup):
    return new_client(strategy, parameters=[choice("dose", DOSES, ordered=True)], **setup)


def is_on(client):
    basis = belief_of(client).basis
    return basis is not None and isinstance(basis.curves[0], RateCurves)


def share_of_best(client):
    table = people(9, 1000)
    best = np.max([rate(table, dose) for dose in DOSES], 0)
    return rate(table, client.recommend(table)["dose"]).mean() / best.mean()


@pytest.mark.parametrize(
    "strategy", [rho_strategy, top_two_strategy, partial(top_two_strategy, coin=1), real_strategy]
)
def test_every_strategy_finds_each_persons_dose(strategy):
    client = dosing(strategy(batches=3, features=FEATURES))
    run(client, 3, 500, y=works)
    assert is_on(client) and share_of_best(client) > 0.98


@pytest.fixture(scope="module")
def trial():
    client = dosing(rho_strategy(batches=6, features=FEATURES))
    run(client, 4, 600, y=works)
    return client


def test_effects_are_near_the_truth_and_within_their_errors(trial):
    table = people(9, 300)
    found = trial.predict_effects(table).merge(table, on="unit_id")
    truth = rate(found, found["dose"]) - rate(found, DOSES[0])
    error = found["effect"] - truth
    assert error.var() < 0.05 * truth.var()
    assert 0.2 < (error / found["sem"]).pow(2).mean() < 1.5


def test_a_reload_gives_the_same_belief_and_goes_on(trial, tmp_path):
    trial.save_to_json_file(str(tmp_path / "trial.json"))
    again = BatchClient.load_from_json_file(str(tmp_path / "trial.json"))
    assert is_on(again) and codec.dumps(belief_of(again)) == codec.dumps(belief_of(trial))
    run(again, [4], 600, y=works)
    again.save_to_json_file(str(tmp_path / "trial.json"))  # Now with a policy in that basis.
    assert share_of_best(BatchClient.load_from_json_file(str(tmp_path / "trial.json"))) > 0.98


def test_the_exports_choose_as_recommend_does(trial, tmp_path):
    table = people(9, 500)
    expected = trial.recommend(table)["arm_name"]
    trial.export_recommendation(tmp_path / "policy.onnx")
    assert (served(tmp_path / "policy.onnx", table) == expected).all()
    trial.export_recommendation(tmp_path / "policy.sql", tree_depth=3)  # Room for every dose.
    with closing(sqlite3.connect(":memory:")) as database:
        table.to_sql("people", database)
        query = f"SELECT {(tmp_path / 'policy.sql').read_text()} FROM people"
        assert (pd.read_sql(query, database).iloc[:, 0] == expected).mean() > 0.8


def buys(rows, price):
    return expit((10 + (rows["age"] - 40) / 2.5 - price) / 1.5)


def revenue(rows, rng):
    sale = rng.random(len(rows)) < buys(rows, rows["price"])
    return sale * rows["price"] * rng.lognormal(-0.5, 1, len(rows))


def test_revenue_on_dask_gives_each_their_price_and_reaches_a_new_one(monkeypatch, tmp_path):
    monkeypatch.setattr("ax_rho.batch.partitioned.table.ROWS_IN_A_PART", 1000)
    client, units, prices = BatchClient(random_seed=0), people(0, 3000), [3.0, 6.0, 12.0, 15.0]
    client.configure_experiment_from_arms(pd.DataFrame({"plan": list("abcd"), "price": prices}))
    client.configure_optimization(objective="y")
    client.set_generation_strategy(rho_strategy(batches=2, features=["age"]))
    client.store_rows_in(tmp_path / "rows")
    price_of = dict(zip("abcde", [*prices, 9.0], strict=True))
    with dask.config.set(scheduler="synchronous"):
        batch = client.get_next_batch(spread(units)).compute()
        batch["price"] = batch["plan"].map(price_of)
        client.attach_outcomes(spread(outcomes_for(units, batch, y=revenue)))
        assert is_on(client) and belief_of(client).amounts
        twin = pandas_twin(client, tmp_path)
        assert_close(client.recommend(spread(units)).compute(), twin.recommend(units))
    twin.add_arms(pd.DataFrame({"plan": ["e"], "price": [9.0]}))
    price = twin.recommend(units)["plan"].map(price_of)
    best = np.max([each * buys(units, each) for each in price_of.values()], 0)
    assert (price * buys(units, price)).mean() > 0.95 * best.mean()


def test_a_budget_goes_to_those_who_might_go_either_way():
    def chance(rows, coupon):
        return expit((rows["age"] - 40) / 4 + 1.2 * coupon - 0.6)

    arms = pd.DataFrame({"arm": list("AB"), "cost": [0.0, 1.0]})
    strategy = rho_strategy(batches=3, features=FEATURES, arms=arms)
    client = new_client(strategy, "AB", constraints=["cost <= 0.3"])
    given = run(
        client,
        3,
        1500,
        y=lambda rows, rng: rng.random(len(rows)) < chance(rows, rows["arm"] == "B"),
    )
    assert is_on(client) and (given["arm"] == "B").mean() <= 0.3
    table = people(9, 1000)
    lift = chance(table, 1) - chance(table, 0)
    assert lift[client.recommend(table)["arm"] == "B"].sum() > 0.9 * lift.nlargest(300).sum()


def test_a_rate_that_is_a_straight_line_stays_one():
    client = new_client(uniform_strategy(features=FEATURES))
    run(client, 2, 1000, y=lambda rows, rng: rng.random(len(rows)) < rows["age"] / 100)
    assert belief_of(client).basis is None
