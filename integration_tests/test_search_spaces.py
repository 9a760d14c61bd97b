"""Search spaces, formulas, goals, forecasts and head starts."""

import numpy as np
import pandas as pd
import pytest
import torch
from ax.api.configs import DerivedParameterConfig, RangeParameterConfig
from ax.exceptions.core import UnsupportedError
from botorch.acquisition import UpperConfidenceBound

from ax_rho import BatchClient, InputError, Prior, rho_strategy, top_two_strategy
from integration_tests.helpers import by_arm, choice, new_client, people, probabilities, run


def noisy(mean):
    return lambda rows, rng: mean(rows) + rng.normal(size=len(rows))


def number(name, low, high, kind="float"):
    return RangeParameterConfig(name=name, bounds=(low, high), parameter_type=kind)


def test_integer_ranges_fixed_and_derived_parameters_and_constraints(strategy):
    parameters = [
        number("a", 0, 3, "int"),
        number("b", 0, 3, "int"),
        choice("c", ["only"]),
        DerivedParameterConfig(name="d", expression_str="a + b", parameter_type="int"),
    ]
    client = new_client(strategy(), parameters=parameters, parameter_constraints=["a + b <= 3"])
    rows = run(client, 2, 600, y=noisy(lambda t: 2 * t["a"] + t["b"]))
    assert rows["arm_name"].nunique() == 10
    assert client.get_best_parameterization()[0] == {"a": 3, "b": 0, "c": "only", "d": 3}


def test_a_catalogues_attributes_carry_over_to_untried_arms():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"sku": [f"s{i}" for i in range(1500)], "price": rng.random(1500)})
    table["brand"] = rng.choice(list("pqr"), 1500)
    truth = (2 * table["price"] + (table["brand"] == "q")).set_axis(table["sku"])
    client = BatchClient(random_seed=0)
    client.configure_experiment_from_arms(table)
    client.configure_optimization(objective="y")
    client.set_generation_strategy(top_two_strategy())
    rows = run(client, 2, 400, y=noisy(lambda t: t["sku"].map(truth)))
    untried = truth.drop(rows["sku"]).head(50)
    predicted = [p["y"][0] for p in client.predict([{"sku": sku} for sku in untried.index])]
    assert np.abs(predicted - untried).mean() < 0.2
    assert truth[client.get_best_parameterization()[0]["sku"]] > 2.6
    client.add_arms(pd.DataFrame({"sku": ["new"], "price": [0.9], "brand": ["q"]}))
    assert client.predict([{"sku": "new"}])[0]["y"][0] == pytest.approx(2.8, abs=0.3)


def test_a_formula_with_a_vague_prior_is_least_squares():
    vague = dict.fromkeys(["level", "shared_slopes", "shared_terms"], 1e4)
    strategy = top_two_strategy(
        formula="age * dose + x:age", prior=Prior(noise_variance=1, **vague)
    )
    client = new_client(strategy, parameters=[choice("dose", [0, 1, 2, 5], ordered=True)])
    units = people(0)
    rows = client.get_next_batch(units).join(units[["age", "x"]])
    rows["y"] = np.random.default_rng(0).normal(rows["age"] * rows["dose"] / 100)
    client.attach_outcomes(rows)

    def design(t):
        return np.c_[t["age"] ** 0, t["age"], t["dose"], t["age"] * t["dose"], t["x"] * t["age"]]

    advice = client.recommend(units).join(units[["age", "x"]])
    expected = design(advice) @ np.linalg.lstsq(design(rows), rows["y"])[0]
    np.testing.assert_allclose(advice["mean"], expected, atol=1e-3)


@pytest.mark.parametrize("formula", ["__import__('os').getcwd()", "np.log(age)", "age +", "(x"])
def test_a_formula_is_never_code(formula):
    with pytest.raises(InputError, match="Cannot read the formula"):
        rho_strategy(batches=2, formula=formula)


@pytest.mark.parametrize("make", [rho_strategy, top_two_strategy])
def test_the_best_arm_is_for_the_target_population(make):
    def best(**options):
        client = new_client(make(batches=2, features=["x"], goal="best_arm", **options), "AB")
        run(client, 2, 800, y=noisy(lambda t: (t["arm"] == "B") * (2 - 3 * t["x"])))
        assert client.recommend(people(9))["arm"].nunique() == 1
        return client.get_best_parameterization()[0]["arm"]

    assert best() == "B"
    assert best(target=pd.DataFrame({"x": [0, 1], "weight": [1, 9]})) == "A"


@pytest.mark.parametrize("make", [rho_strategy, top_two_strategy])
def test_the_best_two_arms(make):
    client = new_client(make(batches=3, goal="best_arm", best_k=2), "ABCD")
    run(client, 3, 400, y=by_arm(A=3, B=1.2, C=1))
    assert client.get_best_arms()["arm"].tolist() == ["A", "B"]
    assert probabilities(client, 1)[["B", "C"]].mean().sum() > 0.55


def test_earn_shifts_traffic_to_the_leader():
    def share_of_leader(earn):
        client = new_client(rho_strategy(batches=4, earn=earn))
        return run(client, 4, y=by_arm(B=0.5))["arm"][200:].eq("B").mean()

    assert share_of_leader(0) < 0.6 < 0.9 < share_of_leader(1)


def test_a_forecast_changes_the_plan_and_can_be_revised():
    prior = Prior(noise_variance=1, arm_effects=0.05)
    client = new_client(rho_strategy(batches=2, prior=prior))
    batch = client.get_next_batch(people(0, 90))
    client.attach_outcomes(batch.assign(y=batch["arm"].map({"A": 0, "B": 0.45, "C": 0.45})))
    saved = client._to_json_snapshot

    def share_of_a(**options):
        copy = BatchClient._from_json_snapshot(saved())
        copy.set_generation_strategy(rho_strategy(prior=prior, **options))
        copy.get_next_batch(people(1, 20))
        return probabilities(copy, 1)["A"].mean()

    assert share_of_a(batches=2) < 0.05 < 0.1 < share_of_a(batches=3, forecast=[5000])


@pytest.mark.parametrize("goal", ["policy", "best_arm"])
@pytest.mark.parametrize("make", [rho_strategy, top_two_strategy])
def test_a_weekly_cycle(make, goal):
    days = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
    forecast = pd.DataFrame({"batch": range(1, 8), "day": days, "n_units": 300})
    client = new_client(make(batches=7, features=["day"], forecast=forecast, goal=goal), "AB")
    rng = np.random.default_rng(0)
    for number, day in enumerate(days):
        batch = client.get_next_batch(people(number, 300).assign(day=day))
        lift = (batch["arm"] == "B") * (-0.8 if day[0] == "S" else 0.8)
        client.attach_outcomes(batch.assign(y=rng.normal(number + lift)))
    advice = "".join(client.recommend(pd.DataFrame({"day": days}))["arm"])
    assert advice == ("BBBBBAA" if goal == "policy" else "BBBBBBB")


def test_old_rows_give_a_head_start_that_a_discount_weakens(earning):
    old = people(9, 500).assign(arm=list("ABCDE") * 100)
    old["y"] = by_arm(B=1)(old, np.random.default_rng(0))
    sems = []
    for discount in (1, 0.25):
        client = new_client(earning(features=["age"], history=old, discount=discount))
        assert client.get_best_parameterization()[0] == {"arm": "B"}
        assert set(client.get_next_batch(people(0))["arm"]) <= set("ABC")
        assert probabilities(client)["B"].mean() > 0.8
        sems.append(client.predict([{"arm": "B"}])[0]["y"][1])
    assert sems[1] / sems[0] == pytest.approx(2, rel=0.25)


@pytest.mark.parametrize("with_units", [True, False])
def test_a_past_experiment_gives_a_head_start(strategy, with_units):
    past = new_client(strategy(features=["age"]))
    if with_units:
        run(past, 2, y=by_arm(C=1))
    else:
        for arm, mean in zip("ABC", (0.0, 0.1, 1.0), strict=True):
            past.complete_trial(past.attach_trial({"arm": arm}), {"y": (mean, 0.1)})
        assert past.get_best_parameterization()[0] == {"arm": "C"}
    client = new_client(strategy(features=["age"], history=past.experiment, discount=0.5))
    client.get_next_batch(people(5))
    assert (client.recommend(people(6))["arm"] == "C").all()


def test_the_botorch_model_agrees_with_recommend():
    client = new_client(rho_strategy(batches=2, features=["age", "region"]))
    run(client, 1, y=by_arm(B=1))
    model, advice = client.get_model(), client.recommend(people(9, 4))
    points = model.inputs(people(9, 4))
    posterior = model.posterior(points)
    np.testing.assert_allclose(posterior.mean[:, 1, 0], advice["mean"])
    assert posterior.rsample(torch.Size([2])).shape == (2, 4, 3, 1)
    bound = UpperConfidenceBound(model, beta=4)(points[:, 1:2])
    np.testing.assert_allclose(bound, advice["mean"] + 2 * advice["sem"])


def test_what_is_not_handled_is_refused_by_name(strategy):
    with pytest.raises(UnsupportedError, match="must be a single metric"):
        new_client(strategy(), objective="y + w, z").get_next_batch(people(0))
    with pytest.raises(InputError, match="featurs"):
        strategy(featurs=["x"])


def test_inputs_past_the_limits_are_refused(strategy):
    for size in (1000, 100_000):  # Up to 500 rare labels are pooled, and do no harm.
        units = people(0, size).assign(email=lambda t: t["unit_id"].astype(str) + "@example.com")
        with pytest.raises(InputError, match=r"'email' .* Is it an id"):
            new_client(strategy(features=["email"])).get_next_batch(units)


def test_arms_are_added_and_retired_in_lists_and_join_a_strategys_table():
    costs = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1.5, 1.0]})
    client = new_client(top_two_strategy(arms=costs, constraints=["cost <= 2"]))
    client.add_arms([{"arm": "D", "cost": 3.5}])
    client.retire_arms(["B", "C"])
    assert set(client.get_next_batch(people(0))["arm"]) == {"A", "D"}
    plain = new_client(top_two_strategy())
    plain.add_arms(["D", "E"])
    assert set(plain.get_next_batch(people(0))["arm"]) == set("ABCDE")
    two = new_client(top_two_strategy(), parameters=[choice("a", [1, 2]), choice("b", [1, 2])])
    with pytest.raises(InputError, match="as a dict"):
        two.add_arms([3])
