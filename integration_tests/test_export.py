"""The exported final policy, served by onnxruntime, against `recommend`."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from ax.exceptions.core import DataRequiredError

import ax_rho
from ax_rho import InputError, rho_strategy, top_two_strategy, uniform_strategy
from integration_tests.helpers import new_client

FEATURES = ["age", "spend", "town", "joined"]
COSTS = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 2.0]})
TOWNS = ["Zürich", "O'Fallon (N.)", "Straße|+", None]


def customers(number, size=1500):
    rng = np.random.default_rng(number)
    age = np.where(rng.random(size) < 0.05, np.nan, rng.uniform(18, 72, size))
    return pd.DataFrame(
        {
            "unit_id": np.arange(size) + number * 10**6,
            "age": age,
            "spend": np.where(rng.random(size) < 0.05, -999, rng.lognormal(3, 2, size)),
            "town": rng.choice(np.array(TOWNS), size),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 90, size), "D"),
            "adult": rng.random(size) < 0.8,
            "basket": rng.uniform(0.5, 1.5, size),
        }
    )


def trained(strategy, arms="ABC", batches=2, harm=0.5, **setup):
    client, rng = new_client(strategy, arms, **setup), np.random.default_rng(0)
    for number in range(batches):
        batch = client.get_next_batch(units := customers(number))
        curved = 1 - ((units["age"].fillna(30) - 45) / 15) ** 2
        plain = 0.3 * np.log(units["spend"].clip(1)) - 1 + (units["town"] == TOWNS[2])
        gain = (batch["arm"] == "B") * curved + (batch["arm"] == "C") * plain
        outcomes = batch.assign(y=rng.normal(gain, 0.5))
        if "z" in client.experiment.metrics:
            outcomes["z"] = rng.normal(harm * (batch["arm"] != "A") * (1 + curved / 4), 0.2)
        client.attach_outcomes(outcomes)
    return client


def served(path, table):
    session, feed = onnxruntime.InferenceSession(path), {}
    for wanted in session.get_inputs():
        column = table[wanted.name]
        if wanted.type == "tensor(string)":
            feed[wanted.name] = column.fillna("").to_numpy(object)
        elif column.dtype.kind == "M":
            feed[wanted.name] = ((column - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
        elif column.dtype.kind == "m":
            feed[wanted.name] = (column / pd.Timedelta(days=1)).to_numpy()
        else:
            feed[wanted.name] = column.to_numpy(float, na_value=np.nan)
    return session.run(["arm_name"], feed)[0]


def newcomers(size=3000):
    """With spellings, labels and values that the experiment never saw."""
    table = customers(9, size)
    table.loc[:99, "town"] = [" ZU\u0308RICH ", "STRASSE|+", "Oslo", ""] * 25
    table.loc[100:139, "age"] = [999999, -5, 110, 1e300] * 10
    table.loc[140:149, "joined"] = pd.NaT
    return table


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    "make",
    [
        partial(rho_strategy, batches=2),
        partial(top_two_strategy, model="linear", formula="arm * (age + town:spend) + joined"),
        partial(ax_rho.real_strategy, batches=2),
        partial(uniform_strategy, model="low_rank"),
        partial(uniform_strategy, goal="best_arm"),
        partial(uniform_strategy, prior=ax_rho.Prior(noise_variance=1.0)),
    ],
)
def test_the_served_arm_is_the_recommended_one(make, path):
    client, table = trained(make(features=FEATURES, eligible={"C": "adult"})), newcomers()
    client.export_recommendation(path)
    expected = client.recommend(table)
    assert (served(path, table) == expected["arm_name"]).all()
    assert served(path, table[7:8]).tolist() == [expected["arm_name"][7]]
    arms = json.loads(
        onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["arms"]
    )
    assert [arms[name]["arm"] for name in expected["arm_name"]] == expected["arm"].tolist()


def test_the_low_rank_model_is_served_among_many_arms(path):
    arms = [*"ABC", *map(str, range(12))]
    client = trained(ax_rho.real_strategy(features=FEATURES, rank=2), arms, batches=1)
    client.retire_arms("B")
    client.export_recommendation(path)
    assert (served(path, table := newcomers()) == client.recommend(table)["arm_name"]).all()


@pytest.mark.parametrize("limits", [["cost <= 0.5"], ["z <= 0.25"], ["cost <= 0.6", "z <= 0.3"]])
def test_limits_are_priced_in(limits, path):
    options = {"arms": COSTS, "unit_costs": {"cost": "basket"}, "eligible": {"C": "adult"}}
    strategy = uniform_strategy(features=FEATURES, protect=False, **options)
    client, table = trained(strategy, constraints=limits, status_quo="A"), newcomers(8000)
    client.export_recommendation(path, people=table)
    expected, names = client.recommend(table), served(path, table)
    assert (names == expected["arm_name"]).mean() >= 0.999
    assert 0.15 < (expected["arm"] != "A").mean() < 0.6  # Without limits it is 0.8.
    if limits[0] == "cost <= 0.5":
        cost = expected.merge(COSTS).groupby("arm_name")["cost"].first()
        assert 0.49 < (cost[names].to_numpy() * table["basket"]).mean() <= 0.5
        client.export_recommendation(path)  # Priced on the units enrolled.
        assert (served(path, table) == names).mean() > 0.95


def test_people_who_are_alike_all_get_the_cheaper_arm(path):
    strategy = uniform_strategy(features=["town"], arms=COSTS)
    client, table = trained(strategy, constraints=["cost <= 0.3"], batches=1), customers(0)
    with pytest.warns(UserWarning, match="splits people who are alike"):
        client.export_recommendation(path)
    cost = client.get_assignments().merge(COSTS).groupby("arm_name")["cost"].first()
    assert cost[served(path, table)].mean() <= 0.3


def test_the_status_quo_is_served_until_another_arm_is_shown_safe(path):
    strategy = uniform_strategy(features=["age"], protect=False)
    client = trained(strategy, constraints=["z <= -1"], status_quo="A", batches=1)
    with pytest.warns(UserWarning, match="everyone the status quo"):
        client.export_recommendation(path)
    assert set(served(path, customers(5))) == {"status_quo"}


def test_a_person_with_no_arm_gets_an_empty_name_and_no_features_need_no_input(path):
    client = new_client(uniform_strategy(eligible={"A": "a", "B": "b"}), "AB")
    batch = client.get_next_batch(pd.DataFrame({"unit_id": range(99), "a": True, "b": True}))
    client.attach_outcomes(batch.assign(y=batch["arm"] == "B"))
    client.export_recommendation(path)
    name = batch.groupby("arm")["arm_name"].first()
    table = pd.DataFrame({"a": [1, 1, 1, 0], "b": [1, 0, np.nan, 0]})
    assert served(path, table).tolist() == [name["B"], name["A"], name["A"], ""]
    client.set_generation_strategy(uniform_strategy())
    client.export_recommendation(path)
    assert served(path, table).tolist() == [name["B"]]


def test_it_is_served_without_torch(path):
    client = trained(uniform_strategy(features=["age", "town"]), batches=1)
    client.export_recommendation(path)
    code = (
        "import sys, onnxruntime as o; feed = {'age': [45.0], 'town': ['']};"
        f"print(*o.InferenceSession({path!r}).run(None, feed)[0], 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    expected = client.recommend(pd.DataFrame({"age": [45.0], "town": [None]}))
    assert output.split() == [expected["arm_name"][0], "False"]


def test_refusals_write_nothing(tmp_path):
    with pytest.raises(DataRequiredError):
        new_client(uniform_strategy()).export_recommendation(tmp_path / "policy.onnx")
    client = trained(uniform_strategy(arms=COSTS), constraints=["cost <= 1"], batches=1)
    for name, options, cause in [
        ("policy.json", {}, "must end in"),
        ("policy.onnx", {"tree_depth": 2}, "is for a .sql"),
        ("policy.sql", {}, "cannot be held to"),
    ]:
        with pytest.raises(InputError, match=cause):
            client.export_recommendation(tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == []
