"""Spaces with too many arms to list, in which arms are proposed between batches."""

import json

import numpy as np
import pandas as pd
import pytest
from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig, StorageConfig
from ax.core import Data, ParameterConstraint, ParameterType, RangeParameter
from ax.exceptions.core import UnsupportedError
from ax.service.utils.best_point_mixin import BestPointMixin

from ax_rho import BatchClient, InputError, Share, rho_strategy, top_two_strategy, uniform_strategy
from integration_tests.helpers import choice, new_client, people, run


def number(name, low=0.0, high=1.0, kind="float", **options):
    return RangeParameterConfig(name=name, bounds=(low, high), parameter_type=kind, **options)


PLANE = [number("a"), number("b", 0.0, 10.0)]


def hill(t):
    """Its top is 0, at a = 0.8 and b = 3."""
    return -8 * (t["a"] - 0.8) ** 2 - (t["b"] - 3) ** 2 / 10


def noisy(mean, sd=1.0):
    return lambda rows, rng: mean(rows) + sd * rng.normal(size=len(rows))


def stock(parameters, strategy=None, **setup):
    client = Client(random_seed=0)
    client.configure_experiment(parameters=parameters, **setup)
    client.configure_optimization(objective="y")
    client.set_generation_strategy(strategy or top_two_strategy())
    return client


def ask_and_tell(client, truth, calls, size, sem=0.0, **options):
    tried = []
    for _ in range(calls):
        for index, arm in client.get_next_trials(size, **options).items():
            assert client._experiment.search_space.check_membership(arm)
            client.complete_trial(index, {"y": (float(truth(arm)), sem)})
            tried.append(arm)
    return pd.DataFrame(tried)


def run_means(client, truth, n, rng, level=0.0):
    """One batch of per-arm means, whose errors follow from the arms' shares."""
    experiment = client._experiment
    runs = client._generation_strategy.gen(experiment, n=n)[0]
    trial = experiment.new_batch_trial(generator_runs=runs).mark_running(no_runner_required=True)
    shares = trial.normalized_arm_weights()
    sem = 0.03 / np.sqrt([*shares.values()])
    means = [level + truth(arm.parameters) for arm in shares] + rng.normal(0, sem)
    rows = pd.DataFrame({"arm_name": [arm.name for arm in shares], "mean": means, "sem": sem})
    rows = rows.assign(trial_index=trial.index, metric_name="y", metric_signature="y")
    experiment.attach_data(Data(df=rows))
    trial.mark_completed()
    return shares


def test_people_lead_to_the_top_and_the_results_follow(strategy, tmp_path):
    client = new_client(strategy(features=["age"], goal="policy"), parameters=PLANE)
    client.set_status_quo({"a": 0.5, "b": 5.0})
    rows = run(client, 3, 3000, y=noisy(lambda t: hill(t) + t["trial_index"] + t["age"] / 20))
    by_batch = rows.groupby("trial_index")
    assert by_batch["arm_name"].nunique().between(4, 32).all()
    assert hill(by_batch.get_group(2)).mean() > hill(by_batch.get_group(0)).mean() + 1
    assert (rows["propensity"] > 1e-3).all()
    assert (rows["a"] * 100).round(9).mod(1).eq(0).all()
    best = client.get_best_parameterization()[0]
    assert hill(best) > -0.15  # The best of 32 points at random is near -0.1 with no noise at all.
    point, control = (
        p["y"] for p in client.predict([{"a": 0.777, "b": 3.33}, {"a": 0.5, "b": 5.0}])
    )
    assert point[0] - control[0] == pytest.approx(1.105, abs=3 * np.hypot(point[1], control[1]))
    winner = client.estimate_winner()
    assert winner["difference_low"] < hill(winner) + 1.12 < winner["difference_high"]
    # Only arms that were given to somebody's trial are kept anywhere.
    stored = json.loads(client.experiment.trials[2].run_metadata["ax_rho"]["arms"])
    assert len(stored) == len(client.experiment.arms_by_name) == rows["arm_name"].nunique()


def test_the_report_is_written_when_batches_have_partly_new_arms(tmp_path):
    client = new_client(rho_strategy(batches=2, continuous_arms=8), parameters=PLANE)
    run(client, 2, 800, y=noisy(hill))
    cards = [leaf for card in client.compute_analyses(display=False) for leaf in card.flatten()]
    assert [card.subtitle for card in cards if "Error" in type(card).__name__] == []
    assert client.estimate_effects()["mean"].notna().all()


def test_means_alone_lead_to_the_top_whatever_the_level_does(strategy):
    client, rng = stock(PLANE, strategy()), np.random.default_rng(0)
    for level in (0, -3, 2):
        shares = run_means(client, hill, 12, rng, level)
        assert len(shares) == 12 and min(shares.values()) > 0.1 / 13
    # Where Ax's `Orchestrator` and benchmarks get the best arm of batch trials from.
    _, best, (said, _) = BestPointMixin._get_best_trial(
        client._experiment, client._generation_strategy
    )
    assert hill(best) > -0.1
    assert said["y"] == pytest.approx(client.predict([best])[0]["y"][0])
    assert len(run_means(client, hill, -1, rng)) <= 32


def test_each_kind_of_person_gets_arms_near_their_own_best():
    client = new_client(rho_strategy(batches=3, features=["x"]), parameters=[number("dose")])
    run(client, 3, 2000, y=noisy(lambda t: -8 * (t["dose"] - 0.2 - 0.6 * t["x"]) ** 2))
    doses = client.recommend(pd.DataFrame({"x": [0, 1]}))["dose"]
    np.testing.assert_allclose(doses, [0.2, 0.8], atol=0.2)


@pytest.mark.parametrize("store", ["json", "sql"])
def test_a_reloaded_run_proposes_the_same_arms(store, tmp_path):
    config = StorageConfig(url=f"sqlite:///{tmp_path}/runs.db")
    client = BatchClient(storage_config=config if store == "sql" else None, random_seed=3)
    client.configure_experiment(name="tuning", parameters=[*PLANE, choice("c", ["q", "p", "r"])])
    client.configure_optimization(objective="y")
    client.set_generation_strategy(rho_strategy(batches=3, continuous_arms=10))
    run(client, 2, 600, y=noisy(hill))
    if store == "sql":
        loaded = BatchClient.load_from_database("tuning", config)
        client = BatchClient._from_json_snapshot(client._to_json_snapshot())
    else:
        client.save_to_json_file(tmp_path / "run.json")
        loaded = BatchClient.load_from_json_file(tmp_path / "run.json")
    pd.testing.assert_frame_equal(*(c.get_next_batch(people(2, 600)) for c in (client, loaded)))


def test_returning_people_keep_their_arms_while_newcomers_get_new_ones():
    strategy = rho_strategy(batches=2, sticky=True, continuous_arms=8)
    client = new_client(strategy, parameters=PLANE)
    first = run(client, 1, 400, y=noisy(hill))
    second = client.get_next_batch(pd.concat([people(0, 400), people(1, 400)]))
    assert second["arm_name"][:400].tolist() == first["arm_name"].tolist()
    assert set(second["arm_name"][400:]) - set(first["arm_name"])


def test_limits_on_a_choice_hold_for_arms_that_are_proposed_later():
    limits = {"shares": [Share("way=call", least=0.2)], "eligible": {"way=text": "x"}}
    strategy = rho_strategy(batches=3, continuous_arms=8, **limits)
    client = new_client(strategy, parameters=[*PLANE, choice("way", ["mail", "call", "text"])])
    rows = run(client, 3, 600, y=noisy(lambda t: hill(t) - 3 * (t["way"] != "text")))
    assert rows["way"].eq("call").groupby(rows["trial_index"]).mean().min() >= 0.2
    assert rows.query("way == 'text'")["x"].all()


def test_an_open_batch_goes_on_with_its_own_arms():
    client = new_client(rho_strategy(batches=2, continuous_arms=6), parameters=PLANE)
    run(client, 1, 300, y=noisy(hill))
    client.get_next_batch(people(1, 50), expected_units=600)
    later = client.add_units(people(2, 550))
    assert set(later["arm_name"]) == set(client.experiment.trials[1].arms_by_name)


def test_an_even_split_keeps_to_its_first_arms():
    client = new_client(uniform_strategy(continuous_arms=8), parameters=PLANE)
    rows = run(client, 2, 400, y=noisy(hill))
    assert rows["arm_name"].nunique() == 8 and (rows["propensity"] == 1 / 8).all()


def test_every_arm_on_the_experiment_is_a_candidate_while_it_is_in_bounds():
    def spike(t):
        return 10 * np.exp(-200 * (t["a"] - 0.123) ** 2) + t["a"]

    old = pd.DataFrame({"a": [0.123, 0.5], "y": [10.1, 0.5], "y_sem": 0.01})
    client = new_client(top_two_strategy(history=old), parameters=[number("a")])
    assert client.get_best_parameterization()[0] == {"a": 0.123}
    client.complete_trial(client.attach_trial({"a": 0.987}), {"y": (20.0, 0.01)})
    ask_and_tell(client, spike, 1, 3, sem=0.01)
    assert client.get_best_parameterization()[0] == {"a": 0.987}
    space = client.experiment.search_space.clone()
    space.update_parameter(RangeParameter("a", ParameterType.FLOAT, 0.1, 0.6))
    client.experiment.search_space = space
    assert client.get_best_parameterization()[0] == {"a": 0.123}
    assert ask_and_tell(client, spike, 1, 3, sem=0.01)["a"].between(0.1, 0.6).all()


WEIGHTS = [f"w{i}" for i in range(8)]
KIND = ChoiceParameterConfig(
    "kind", ["tree", "net"], "str", False, {"tree": ["depth"], "net": ["rate"]}
)
# Parameters, constraints, the truth, and a value that 24 points at random seldom reach.
SPACES = {
    "integers": (
        [number(name, 1, 100, "int") for name in "abc"],
        [],
        lambda t: -(abs(t["a"] - 70) ** 2) - abs(t["b"] - 20) ** 2,
        -10,
    ),
    "booleans": (
        [choice(f"on{i}", [False, True]) for i in range(16)],
        [],
        lambda t: sum(t[f"on{i}"] for i in range(8)),
        8,
    ),
    "simplex": (
        [number(name) for name in WEIGHTS],
        [" + ".join(WEIGHTS) + " <= 1"],
        lambda t: t["w0"] + t["w1"],
        0.9,
    ),
    "sliver": (
        [number("a"), number("b")],
        ["a + b <= 0.5018", "a + b >= 0.5012"],
        lambda t: -(abs(t["a"] - 0.3) ** 2),
        -1e-5,
    ),
    "dependent": (
        [KIND, number("depth", 1, 12, "int"), number("rate", 1e-5, 1.0, scaling="log")],
        [],
        lambda t: -((np.log10(t["rate"]) + 3) ** 2) if "rate" in t else -1 - 1 / t["depth"],
        -1e-3,
    ),
}


@pytest.mark.parametrize("name", SPACES)
def test_any_space_is_searched_without_repeating_an_exact_result(name):
    parameters, constraints, truth, good = SPACES[name]
    client = stock(parameters, parameter_constraints=constraints)
    assert not ask_and_tell(client, truth, 8, 3).duplicated().any()
    best, said, _, _ = client.get_best_parameterization()
    assert truth(best) >= good
    assert said["y"][0] == pytest.approx(client.predict([best])[0]["y"][0])


def test_an_equality_holds_after_rounding():
    client = stock([number(name) for name in "abc"])
    equality = ParameterConstraint(equality="a + 3*b + 0.7*c == 1")
    client._experiment.search_space.set_parameter_constraints([equality])
    tried = ask_and_tell(client, lambda t: t["c"], 3, 3)
    np.testing.assert_allclose(tried @ [1, 3, 0.7], 1)
    assert tried["c"].max() > 0.95


def test_a_small_space_with_dependent_parameters_is_listed(strategy):
    nested = ChoiceParameterConfig("arm", ["A", "B"], "str", False, {"A": ["size"]})
    client = new_client(strategy(), parameters=[nested, choice("size", [1, 2, 3])])
    rows = run(client, 2, 400, y=noisy(lambda t: 1.0 * (t["arm"] == "B")))
    assert rows["arm_name"].nunique() == 4
    assert client.get_best_parameterization()[0] == {"arm": "B"}
    assert client.predict([{"arm": "B"}])[0]["y"][0] == pytest.approx(1, abs=0.3)
    again = new_client(
        strategy(history=client.experiment), parameters=[nested, choice("size", [1, 2, 3])]
    )
    assert again.get_best_parameterization()[0] == {"arm": "B"}


def test_a_float_can_be_fixed_and_an_empty_polytope_is_refused():
    client = stock(PLANE, parameter_constraints=["10*a + b <= 8"])
    tried = ask_and_tell(client, hill, 3, 3, fixed_parameters={"a": 0.123456})
    assert (tried["a"] == 0.123456).all() and abs(tried["b"] - 3).min() < 0.1
    with pytest.raises(UnsupportedError, match="outside the search space"):
        client.get_next_trials(1, {"a": 2.0})
    with pytest.raises(InputError, match=r"No arm with .* meets the parameter constraints"):
        client.get_next_trials(1, {"a": 0.9})
    with pytest.raises(InputError, match="No arm meets the parameter constraints"):
        stock(PLANE, parameter_constraints=["a + b <= -1"]).get_next_trials(1)


def test_parameters_can_be_added_and_disabled_in_mid_run():
    client = stock(PLANE)
    ask_and_tell(client, hill, 2, 3)
    extra = RangeParameter("c", ParameterType.FLOAT, 0.0, 1.0, backfill_value=0.0)
    client._experiment.add_parameters_to_search_space([extra])
    client._experiment.disable_parameters_in_search_space({"a": 0.8})
    tried = ask_and_tell(client, lambda t: hill(t) + t["c"], 3, 3)
    assert (tried["a"] == 0.8).all()
    assert client.get_best_parameterization()[0]["c"] > 0.9


def test_an_arm_that_is_added_is_in_the_next_batch_and_one_that_is_retired_is_not():
    client = new_client(rho_strategy(batches=2, continuous_arms=6), parameters=PLANE)
    run(client, 1, 300, y=noisy(hill))
    client.retire_arms(retired := client.get_best_parameterization()[-1])
    client.add_arms([{"a": 0.123, "b": 4.567}])
    batch = client.get_next_batch(people(1, 600))
    assert 0.123 in set(batch["a"]) and retired not in set(batch["arm_name"])


def test_a_dask_table_gets_the_proposed_arms(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    client = new_client(rho_strategy(batches=2, continuous_arms=6), parameters=PLANE)
    client.store_rows_in(tmp_path)
    first = run(client, 1, 300, y=noisy(hill))
    batch = client.get_next_batch(dd.from_pandas(people(1, 600), 2)).compute()
    assert set(batch["arm_name"]) == set(client.experiment.trials[1].arms_by_name)
    assert set(batch["arm_name"]) - set(first["arm_name"])


@pytest.mark.parametrize("protect", [True, "on_evidence"])
def test_a_guardrail_leads_to_the_best_point_that_keeps_it(protect):
    client = new_client(rho_strategy(batches=4, protect=protect), parameters=PLANE)
    client.set_status_quo({"a": 0.2, "b": 3.0})
    client.configure_optimization(objective="y", outcome_constraints=["g >= 0.9 * baseline"])
    rows = run(client, 4, 4000, y=noisy(hill), g=noisy(lambda t: 10.5 - 2.5 * t["a"]))
    assert 0.5 <= client.get_best_parameterization()[0]["a"] <= 0.6  # where the bound is met
    assert protect is not True or rows.groupby("trial_index")["a"].mean().max() <= 0.6


def test_a_run_that_began_on_fixed_points_goes_on_and_leaves_them():
    points = pd.DataFrame(np.random.default_rng(0).random((64, 2)) * [1, 10], columns=["a", "b"])
    client = new_client(rho_strategy(batches=3, arms=points), parameters=PLANE)
    first = run(client, 1, 2000, y=noisy(hill))
    client.set_generation_strategy(rho_strategy(batches=3))
    later = run(client, [1, 2], 2000, y=noisy(hill))
    assert (~later["arm_name"].isin(first["arm_name"])).mean() > 0.5
    assert hill(client.get_best_parameterization()[0]) > -0.1


def test_a_rule_is_scored_at_values_that_were_never_arms():
    def truth(t):
        return -8 * (t["dose"] - 0.2 - 0.6 * t["x"]) ** 2

    client = new_client(rho_strategy(batches=2, features=["x"]), parameters=[number("dose")])
    rows = run(client, 2, 3000, y=noisy(truth))
    for rule in (
        lambda t: 0.2037 + 0.6 * t["x"],
        lambda t: pd.DataFrame({"dose": 0.4321 + 0 * t["x"]}),
    ):
        found = client.estimate_policy_value(rule).table.iloc[0]
        expected = truth(rows.assign(dose=np.ravel(rule(rows)))).mean()
        assert found["ci_low"] < expected < found["ci_high"] < found["ci_low"] + 0.4
    with pytest.raises(InputError, match="too far from the arms"):
        client.estimate_policy_value(lambda t: 3.0)
