"""`real_strategy` at sizes where its low-rank model is in use."""

import numpy as np
import pandas as pd
import pytest
from ax.core.data import Data

from ax_rho import (
    BatchClient,
    BatchPolicy,
    InputError,
    Prior,
    low_rank_tables,
    real_strategy,
    top_two_strategy,
)
from integration_tests.helpers import new_client, probabilities

ARMS = [f"a{index:02}" for index in range(20)]
FEATURES = [f"x{index}" for index in range(12)]
_rng = np.random.default_rng(0)
MATRIX = _rng.normal(size=(20, 2)) @ _rng.normal(size=(2, 12)) / 12**0.5
EXPLORATIONS = pytest.mark.parametrize("exploration", ["posterior", "forced"])


def units(number, size=200):
    values = np.random.default_rng([1, number]).normal(size=(size, len(FEATURES)))
    return pd.DataFrame(values, columns=FEATURES).assign(unit_id=np.arange(size) + number * 10**6)


def true_means(people):
    return people[FEATURES].to_numpy() @ MATRIX.T


def earned(people, table):
    return true_means(people)[np.arange(len(people)), pd.Index(ARMS).get_indexer(table["arm"])]


def share_of_best(people, table):
    return earned(people, table).sum() / true_means(people).max(1).sum()


def client_with(objective="y", constraints=None, **options):
    strategy = real_strategy(features=FEATURES, **options)
    return new_client(strategy, ARMS, objective=objective, constraints=constraints)


def run(client, numbers, factor=1.0, **columns):
    for number in numbers:
        people = units(number).assign(**columns)
        batch = client.get_next_batch(people)
        outcome = earned(people, batch) + np.random.default_rng(number).normal(0, 0.5, len(batch))
        client.attach_outcomes(batch[["unit_id"]].assign(y=factor * outcome))
    return people, batch


@EXPLORATIONS
def test_it_earns_recommends_and_names_its_factors(exploration):
    client = client_with(batches=8, exploration=exploration)
    assert share_of_best(*run(client, range(8))) > 0.85
    people = units(99)
    advice = client.recommend(people)
    assert share_of_best(people, advice) > 0.93
    assert (abs(advice["mean"] - earned(people, advice)) < 3 * advice["sem"]).mean() > 0.9

    tables = low_rank_tables(client.experiment)
    assert tables.rank == 2 == tables.singular_values["kept"].sum()
    assert tables.feature_loadings["feature"].tolist() == ["constant", *FEATURES]
    arms = tables.arm_loadings.set_index("arm").loc[ARMS].filter(like="component")
    slopes = tables.feature_loadings.filter(like="component")[1:]
    rebuilt = arms.to_numpy() * tables.singular_values["singular_value"][:2].to_numpy() @ slopes.T
    assert np.corrcoef(np.ravel(rebuilt), (MATRIX - MATRIX.mean(0)).ravel())[0, 1] > 0.95


def test_the_expected_gain_is_near_what_the_remaining_batches_bring():
    client, people = client_with(batches=12, floor=1), units(99, 5000)
    run(client, range(3))
    summary, before = client.get_stopping_summary(), earned(people, client.recommend(people))
    run(client, range(3, 12))
    gain = (earned(people, client.recommend(people)) - before).mean()
    assert gain / 2 < summary.expected_gain < min(2 * gain, summary.expected_regret)
    assert client.get_stopping_summary().expected_gain == 0


def test_a_minimised_objective_mirrors_a_maximised_one():
    up, down = client_with(batches=3), client_with("-y", batches=3)
    run(up, range(3))
    run(down, range(3), factor=-1)
    mirrored = down.recommend(units(9))
    pd.testing.assert_frame_equal(up.recommend(units(9)), mirrored.assign(mean=-mirrored["mean"]))
    high, low = (client.get_best_parameterization()[1]["y"] for client in (up, down))
    assert low == pytest.approx((-high[0], high[1]))
    high, low = (low_rank_tables(client.experiment).arm_loadings for client in (up, down))
    np.testing.assert_allclose(high["component_1"], -low["component_1"])


@EXPLORATIONS
def test_a_reloaded_run_goes_on_as_before(exploration, tmp_path):
    client = client_with(batches=6, exploration=exploration)
    run(client, range(3))
    client.save_to_json_file(str(tmp_path / "run.json"))
    loaded = BatchClient.load_from_json_file(str(tmp_path / "run.json"))
    client.recommend(units(9))  # Asking must not change what follows.
    pd.testing.assert_frame_equal(run(client, [3, 4])[1], run(loaded, [3, 4])[1])
    pd.testing.assert_frame_equal(client.recommend(units(9)), loaded.recommend(units(9)))


@EXPLORATIONS
def test_the_exported_policy_gives_the_logged_probabilities(exploration, tmp_path):
    client = client_with(exploration=exploration)
    people, _ = run(client, range(4))
    client.get_policy().save(tmp_path / "policy.json")
    again = BatchPolicy.load(tmp_path / "policy.json").probabilities(people[::-1])[::-1]
    logged = client.get_probabilities(3)[again.columns]
    np.testing.assert_allclose(again, logged, rtol=1e-6)
    assert (logged > 0).all(axis=None)


@EXPLORATIONS
def test_budgets_and_eligibility_hold(exploration):
    costs = pd.DataFrame({"arm": ARMS, "cost": np.arange(20) % 2})
    options = {"arms": costs, "eligible": {"a00": "adult"}, "exploration": exploration}
    client = client_with(constraints=["cost <= 0.2"], batches=5, **options)
    adult = np.arange(200) % 2 == 0
    people, batch = run(client, range(5), adult=adult)
    assert batch["arm"].map(costs.set_index("arm")["cost"]).mean() <= 0.2
    assert (probabilities(client, 4)["a00"].to_numpy()[~adult] == 0).all()
    assert share_of_best(people, batch) > 0.7


@EXPLORATIONS
def test_a_known_cost_in_the_objective_steers_assignment(exploration):
    costs = pd.DataFrame({"arm": ARMS, "cost": 50.0 * (np.arange(20) >= 10)})
    client = client_with("y - cost", arms=costs, batches=4, exploration=exploration)
    _, batch = run(client, range(4))
    assert (batch["arm"] < "a10").mean() > 0.98
    assert (client.recommend(units(9))["arm"] < "a10").all()


@EXPLORATIONS
def test_arms_categories_and_the_strategy_may_change_in_mid_run(exploration):
    features = [*FEATURES, "region"]
    client = new_client(real_strategy(features=features, exploration=exploration), ARMS[:18])
    run(client, range(3), region="north")
    client.add_arms(pd.DataFrame({"arm": ARMS[18:]}))
    client.retire_arms("a00")
    run(client, [3], region="south")
    logged = probabilities(client, 3)
    assert (logged["a00"] == 0).all() and (logged["a19"] > 0).all()
    other = "forced" if exploration == "posterior" else "posterior"
    client.set_generation_strategy(real_strategy(features=features, exploration=other, rank=2))
    assert share_of_best(*run(client, range(4, 8), region=None)) > 0.7


def test_old_rows_give_a_head_start_without_setting_the_level():
    past = units(50, 1500).assign(arm=np.resize(ARMS, 1500))
    client = client_with(batches=2, history=past.assign(y=earned(past, past) + 40), discount=0.5)
    assert share_of_best(*run(client, [0])) > 0.9
    advice = client.recommend(units(9))
    assert abs((advice["mean"] - earned(units(9), advice)).mean()) < 0.3


@EXPLORATIONS
def test_per_arm_data_alone_moves_the_weights(exploration):
    client = new_client(real_strategy(exploration=exploration, batches=4), "ABC")
    experiment, strategy = client.experiment, client._generation_strategy
    for _ in range(4):
        trial = experiment.new_batch_trial(generator_runs=strategy.gen(experiment)[0])
        trial.mark_running(no_runner_required=True)
        weights = {a.parameters["arm"]: w for a, w in trial.normalized_arm_weights().items()}
        rows = pd.DataFrame({"arm_name": [arm.name for arm in trial.arms], "sem": 0.1, "n": 100})
        rows["mean"] = [float(arm.parameters["arm"] == "B") for arm in trial.arms]
        labels = {"trial_index": trial.index, "metric_name": "y", "metric_signature": "y"}
        experiment.attach_data(Data(df=rows.assign(**labels)))
        trial.mark_completed()
    assert weights["B"] > 0.95


def test_a_given_noise_sets_the_width_of_intervals():
    sems = []
    for noise_variance in (0.25, 25.0):
        client = new_client(real_strategy(noise_variance=noise_variance), ARMS[:2])
        run(client, [0], factor=10)
        sems.append(client.recommend(units(9, 1))["sem"].item())
    assert sems[0] == pytest.approx(0.05, rel=0.1) and sems[1] > 5 * sems[0]


@pytest.mark.parametrize(
    "option", [{"prior": Prior(noise_variance=1)}, {"formula": "arm"}, {"goal": "best_arm"}]
)
def test_options_that_cannot_be_honoured_are_refused(option):
    with pytest.raises(InputError, match=f"cannot honour {next(iter(option))}"):
        real_strategy(**option)


def test_tables_need_real_and_evidence():
    with pytest.raises(InputError, match="real_strategy"):
        low_rank_tables(new_client(top_two_strategy()).experiment)
    with pytest.raises(Exception, match="no evidence"):
        low_rank_tables(client_with().experiment)
