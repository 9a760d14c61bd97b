"""What every strategy promises through `BatchClient`."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from ax.core.analysis_card import ErrorAnalysisCard
from ax.core.batch_trial import BatchTrial
from ax.exceptions.core import DataRequiredError, OptimizationComplete

from ax_rho import BatchClient, InputError, real_strategy
from integration_tests.helpers import (
    by_arm,
    choice,
    leaves,
    new_client,
    outcomes_for,
    people,
    probabilities,
    run,
)

FEATURES = ["x", "age", "region"]


def test_a_batch_comes_back_row_for_row(strategy):
    client = new_client(strategy(features=FEATURES))
    run(client, 1, y=by_arm(B=0.2))
    units = people(1).sample(frac=1, random_state=0)
    untouched = units.copy()
    batch = client.get_next_batch(units)
    assert list(batch) == ["unit_id", "trial_index", "arm_name", "arm", "propensity"]
    pd.testing.assert_series_equal(batch["unit_id"], units["unit_id"])
    pd.testing.assert_frame_equal(units, untouched)
    logged = client.get_probabilities(1)
    np.testing.assert_allclose(logged.sum(axis=1), 1)
    assert (logged > 0).all(axis=None)
    own = logged.to_numpy()[np.arange(200), logged.columns.get_indexer(batch["arm_name"])]
    np.testing.assert_array_equal(own, batch["propensity"])
    np.testing.assert_allclose(client.experiment.trials[1].weights, logged.mean())


def test_each_group_is_recommended_its_own_arm(strategy):
    client = new_client(strategy(features=["x"]), "AB")
    run(client, 3, 500, y=lambda r, g: ((r["arm"] == "B") == r["x"]) + g.normal(size=len(r)))
    advice = client.recommend(pd.DataFrame({"x": [0, 1]}))
    assert list(advice) == ["arm_name", "arm", "mean", "sem"]
    assert advice["arm"].tolist() == ["A", "B"]
    assert ((advice["mean"] - 1).abs() < 4 * advice["sem"]).all()
    assert (advice["sem"] < 0.15).all()


def test_little_evidence_leaves_every_arm_in_play(strategy):
    client = new_client(strategy())
    batch = client.get_next_batch(people(0, 36))
    successes = batch["arm"].map({"A": 3, "B": 4, "C": 6})
    client.attach_outcomes(batch.assign(y=batch.groupby("arm").cumcount() < successes))
    client.get_next_batch(people(1))
    assert probabilities(client, 1).min(axis=None) > 1e-3


def test_equal_arms_get_about_half_each(strategy):
    client = new_client(strategy(), "AB")
    batch = client.get_next_batch(people(0))
    client.attach_outcomes(batch.assign(y=batch.groupby("arm").cumcount() % 2))
    client.get_next_batch(people(1))
    np.testing.assert_allclose(probabilities(client, 1), 0.5, atol=0.05)


def test_the_best_rate_is_found(strategy):
    def clicks(rows, rng):
        return rng.random(len(rows)) < rows["arm"].map({"A": 0.6, "B": 0.3, "C": 0.1})

    wins = 0
    for seed in range(20):
        client = new_client(strategy(batches=4), seed=seed)
        run(client, 4, 50, seed, y=clicks)
        wins += client.get_best_parameterization()[0] == {"arm": "A"}
    assert wins >= 19


def test_a_rise_in_one_uneven_batch_hardly_moves_the_differences(strategy, request):
    def differences(rise):
        client, effects = new_client(strategy()), by_arm(B=0.5, C=0.4)
        run(client, 1, 600, y=effects)
        batch = run(client, [1], 600, y=lambda rows, rng: effects(rows, rng) + rise)
        assert (batch["arm"] == "A").mean() < 0.2
        return np.diff([p["y"][0] for p in client.predict([{"arm": arm} for arm in "ABC"])])

    # Without a rise the two levels are partly pooled. A fifteenth of A's units are in the second
    # batch, so its mean moves by that share of the level's error, which is at most 3 * 0.1.
    # A model with no batch levels is held to a difference's standard error, 0.1.
    bound = 0.1 if "own_model" in request.node.name else 0.02
    np.testing.assert_allclose(differences(5), differences(0), atol=bound)


def test_five_batches_are_five_trials_and_then_the_run_ends(strategy):
    client = new_client(strategy(features=FEATURES), "ABCD")
    rows = run(client, 5, y=by_arm())
    trials = client.experiment.trials.values()
    assert all(isinstance(t, BatchTrial) and t.status.is_completed for t in trials)
    assert len({run._generator_key for t in trials for run in t.generator_runs}) == 1
    assert list(client.experiment.search_space.parameters) == ["arm"]
    data = client.experiment.lookup_data().df
    assert len(data) == rows.groupby(["trial_index", "arm"]).ngroups
    assert data["n"].sum() == 1000
    assert len(data) == 20 or strategy.func is real_strategy  # Its floor is below one unit an arm.
    with pytest.raises(OptimizationComplete, match="5 batches"):
        client.get_next_batch(people(5))
    assert len(client.experiment.trials) == 5


def test_ax_data_holds_each_arms_mean_and_sem(strategy):
    client, units = new_client(strategy()), people(0)
    batch = client.get_next_batch(units)
    outcomes = outcomes_for(units, batch, y=by_arm(A=1))
    client.attach_outcomes(outcomes)
    expected = outcomes["y"].groupby(batch["arm_name"]).agg(["mean", "sem", "count"])
    data = client.experiment.lookup_data().df.set_index("arm_name").loc[expected.index]
    np.testing.assert_allclose(data[["mean", "sem", "n"]].astype(float), expected)


def test_the_first_batch_is_even_and_names_no_winner(strategy):
    client = new_client(strategy(features=FEATURES))
    client.get_next_batch(people(0))
    np.testing.assert_allclose(probabilities(client), 1 / 3)
    for ask in (client.get_best_parameterization, lambda: client.recommend(people(1))):
        with pytest.raises(DataRequiredError, match="no evidence yet"):
            ask()


@pytest.mark.parametrize("scale", [0, 1])
def test_degenerate_data_stays_finite(strategy, scale):
    def awkward(number):
        return people(number, 603).assign(one=1.0, copy=lambda t: t["age"])

    client = new_client(strategy(features=["age", "one", "copy"]))
    batch = client.get_next_batch(awkward(0))
    seen = pd.concat([batch[batch["arm"] == "A"].head(200), batch[batch["arm"] == "B"].head(1)])
    client.attach_outcomes(seen.assign(y=scale * np.random.default_rng(0).normal(size=201)))
    client.close_batch(missing="unknown")
    assert np.isfinite(client.get_next_batch(awkward(1))["propensity"]).all()
    means, sems = np.array([p["y"] for p in client.predict([{"arm": a} for a in "ABC"])]).T
    assert np.isfinite(means).all()
    assert 0 < sems[0] < sems[1] < 1.2 * sems[2]  # Some models give theirs by drawing.


def test_missing_values_and_new_categories_are_ordinary(strategy):
    client = new_client(strategy(features=FEATURES))
    run(client, 1, y=by_arm(C=3))
    units = people(1)
    units.loc[:20, "age"], units.loc[10:40, "region"], units.loc[50:, "region"] = None, None, "east"
    client.attach_outcomes(outcomes_for(units, client.get_next_batch(units), y=by_arm(C=3)))
    advice = client.recommend(units.assign(region="abroad"))
    assert (advice["arm"] == "C").all()
    assert np.isfinite(advice[["mean", "sem"]]).all(axis=None)


def test_units_of_measure_do_not_matter(strategy):
    def advice(age_unit, money):
        client = new_client(strategy(features=FEATURES))
        units = people(0, 900).assign(age=lambda t: (t["age"] + 273) * age_unit)
        outcomes = outcomes_for(units, client.get_next_batch(units), y=by_arm(B=0.3))
        client.attach_outcomes(outcomes.assign(y=outcomes["y"] * money))
        client.get_next_batch(units)
        return client.recommend(units)["mean"] / money, probabilities(client, 1).mean()

    for plain, rescaled in zip(advice(1, 1), advice(1e9, 1e-7), strict=True):
        np.testing.assert_allclose(plain, rescaled, atol=0.02)


def test_the_draw_ignores_row_order_and_global_randomness(strategy):
    def second_batch(shuffle, seed=0, **setup):
        torch.manual_seed(shuffle)
        client = new_client(strategy(features=FEATURES), seed=seed, **setup)
        for number in range(2):
            units = people(number, 1500).sample(frac=1, random_state=shuffle)
            batch = client.get_next_batch(units)
            client.attach_outcomes(batch.assign(y=np.sin(batch["unit_id"])))
        return batch.sort_index()

    first = second_batch(1)
    pd.testing.assert_frame_equal(first, second_batch(2), atol=1e-4)
    for other in (second_batch(1, seed=1), second_batch(1, name="another")):
        assert (first["arm"] == other["arm"]).mean() < 0.9


def test_the_same_people_get_a_fresh_draw_in_each_batch(strategy):
    client = new_client(strategy())
    first, second = (client.get_next_batch(people(0, 3000))["arm"] for _ in range(2))
    assert (first == second).mean() == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.parametrize(("objective", "best"), [("-y", "A"), ("y - 3*z", "B"), ("y", "C")])
def test_minimised_and_scalarised_objectives(strategy, objective, best):
    client = new_client(strategy(), objective=objective)
    run(client, 2, 600, y=by_arm(B=2, C=3), z=by_arm(C=1))
    parameters, outcome, *_ = client.get_best_parameterization()
    assert parameters == {"arm": best}
    if objective != "y - 3*z":
        assert client.recommend(people(9, 1))["mean"].item() == pytest.approx(
            outcome["y"][0], abs=outcome["y"][1]
        )


def test_crossed_parameters_work_in_every_ax_analysis(strategy):
    parameters = [choice("arm", ["A", "B"]), choice("size", [1, 2, 3], ordered=True)]
    client = new_client(strategy(features=FEATURES), parameters=parameters)
    run(client, 2, 600, y=lambda r, g: r["size"] + (r["arm"] == "A") + g.normal(size=len(r)))
    assert client.get_best_parameterization()[0] == {"arm": "A", "size": 3}
    assert client.predict([{"arm": "B", "size": 2}])[0]["y"][0] == pytest.approx(2, abs=0.3)
    assert len(client.summarize()) == 12
    cards = leaves(client.compute_analyses(display=False))
    assert [card.subtitle for card in cards if isinstance(card, ErrorAnalysisCard)] == []


def test_a_dropped_client_frees_its_experiment(strategy):
    client = new_client(strategy(features=FEATURES))
    run(client, 2, y=by_arm(B=0.2))
    client.predict([{"arm": "B"}])
    client.estimate_effects()
    experiment = weakref.ref(client.experiment)
    del client
    gc.collect()
    assert experiment() is None


RESUME = """
import sys
import examples.gaussian_process, examples.new_allocator
from ax_rho import BatchClient
from integration_tests.helpers import by_arm, run
run(BatchClient.load_from_json_file(sys.argv[1]), [2, 3], y=by_arm(B=0.2)).to_parquet(sys.argv[2])
"""


def test_a_new_process_goes_on_as_if_nothing_happened(strategy, tmp_path, pytestconfig):
    arms = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1, 2]})
    client = new_client(
        strategy(features=FEATURES, arms=arms, total_budget={"cost": 600}), seed=None
    )
    run(client, 2, y=by_arm(B=0.2))
    client.save_to_json_file(tmp_path / "state.json")
    command = [sys.executable, "-c", RESUME, tmp_path / "state.json", tmp_path / "rest.parquet"]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
    rest = run(client, [2, 3], y=by_arm(B=0.2))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "rest.parquet"), rest)


def test_the_experiment_alone_is_the_state(strategy):
    client = new_client(strategy(features=FEATURES), seed=7)
    run(client, 2, y=by_arm(B=0.2))
    other = BatchClient()
    other.set_experiment(BatchClient._from_json_snapshot(client._to_json_snapshot()).experiment)
    other.set_generation_strategy(strategy(features=FEATURES))
    pd.testing.assert_frame_equal(other.get_next_batch(people(2)), client.get_next_batch(people(2)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.drop(columns="age"), "no column 'age'"),
        (lambda t: t.assign(unit_id=t["unit_id"] // 2), "5000000 in row 1 again"),
        (
            lambda t: t.assign(unit_id=t["unit_id"].where(t.index != 4)),
            "'unit_id' has nan in row 4",
        ),
        (lambda t: t.assign(age=t["age"].where(t.index != 3, np.inf)), "'age' has inf in row 3"),
        (lambda t: t.assign(age="old"), "'age' has 'old' in row 0"),
        (lambda t: t.head(0), "no rows"),
    ],
)
def test_bad_units_are_named_and_change_nothing(strategy, spoil, message):
    client = new_client(strategy(features=FEATURES))
    run(client, 1, y=by_arm())
    before = client._to_json_snapshot()
    with pytest.raises(InputError, match=message):
        client.get_next_batch(spoil(people(1)))
    assert client._to_json_snapshot() == before


def test_a_status_quo_set_in_mid_run_survives_saving(strategy, tmp_path):
    client = new_client(strategy())
    run(client, 1, y=by_arm())
    client.set_status_quo({"arm": "B"})
    run(client, [1], y=by_arm())
    client.save_to_json_file(tmp_path / "state.json")
    loaded = BatchClient.load_from_json_file(tmp_path / "state.json").experiment
    assert loaded.status_quo == client.experiment.status_quo
    assert [t.weights for t in loaded.trials.values()] == [
        t.weights for t in client.experiment.trials.values()
    ]


def test_a_feature_that_starts_out_missing_is_the_same_after_loading(strategy):
    client = new_client(strategy(features=["age"]))
    for number, known in enumerate((0, 150)):
        units = people(number).assign(age=lambda t, k=known: t["age"].where(t.index < k))
        client.attach_outcomes(outcomes_for(units, client.get_next_batch(units), y=by_arm(B=1)))
    loaded = BatchClient._from_json_snapshot(client._to_json_snapshot())
    strangers = pd.DataFrame({"age": [np.nan, 30]})
    assert len(client.recommend(strangers)) == 2
    pd.testing.assert_frame_equal(loaded.recommend(strangers), client.recommend(strangers))
