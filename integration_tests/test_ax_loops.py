"""Ax's own loops, running the strategies unchanged."""

import numpy as np
import pandas as pd
import pytest
from ax.adapter.registry import Generators
from ax.api.client import Client
from ax.benchmark.benchmark import benchmark_replication
from ax.benchmark.benchmark_method import BenchmarkMethod
from ax.benchmark.problems.synthetic.bandit import get_bandit_problem
from ax.core.analysis_card import ErrorAnalysisCard
from ax.core.data import Data
from ax.core.observation import ObservationFeatures
from ax.exceptions.core import DataRequiredError, OptimizationComplete, UnsupportedError
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generation_strategy.transition_criterion import MinTrials
from ax.orchestration.orchestrator import Orchestrator
from ax.orchestration.orchestrator_options import OrchestratorOptions, TrialType
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json

from ax_rho import BatchClient, UnitMetric, UnitRunner, rho_node, top_two_node, top_two_strategy
from integration_tests.helpers import by_arm, choice, leaves, new_client, people, run

MEANS = {"A": 0.0, "B": 0.6, "C": 0.1}


class SlowRunner(UnitRunner):
    """Each batch takes two polls."""

    def __init__(self, size=300):
        self.size, self.polls, self.most_running = size, {}, 0

    def get_units(self, batch_number):
        return people(batch_number, self.size)

    def deliver(self, trial, assignment):
        assert len(assignment) == self.size
        self.most_running = max(self.most_running, 1 + len(trial.experiment.running_trial_indices))

    def is_finished(self, trial):
        self.polls[trial.index] = self.polls.get(trial.index, 0) + 1
        return self.polls[trial.index] > 1


class Noisy(UnitMetric):
    def get_outcomes(self, trial, assignment):
        values = by_arm(**MEANS)(assignment, np.random.default_rng(trial.index))
        return assignment.assign(**{self.name: values})


def orchestrated(strategy, max_trials=20, **options):
    client = new_client(strategy, status_quo="A")
    client.configure_metrics([Noisy("y")])
    client.configure_runner(SlowRunner())
    options = OrchestratorOptions(
        trial_type=TrialType.BATCH_TRIAL,
        init_seconds_between_polls=0,
        min_seconds_before_poll=0,
        **options,
    )
    orchestrator = Orchestrator(client.experiment, strategy, options)
    orchestrator.run_n_trials(max_trials)
    return client


@pytest.mark.parametrize("options", [{}, {"run_trials_in_batches": True, "status_quo_weight": 1}])
def test_the_orchestrator_waits_for_outcomes_and_stops_at_the_horizon(strategy, options):
    client = orchestrated(strategy(features=["age"], batches=3), **options)
    trials = client.experiment.trials.values()
    assert [trial.status.is_completed for trial in trials] == [True] * 3
    weights = list(client.experiment.trials[2].normalized_arm_weights().values())
    np.testing.assert_allclose(weights, client.get_probabilities(2).mean())
    assert client.experiment.runner.most_running == 1
    assert client.experiment.lookup_data().df["n"].sum() == 900
    assert client.get_best_parameterization()[0] == {"arm": "B"}


def test_the_orchestrator_overlaps_batches_when_asked(strategy):
    client = orchestrated(strategy(batches=3, overlap=True))
    assert client.experiment.runner.most_running == 3
    assert len(client.experiment.trials) == 3


def test_ax_json_storage_needs_nothing_but_the_import(strategy):
    generation_strategy = strategy(features=["age"])
    client = orchestrated(generation_strategy, max_trials=2)
    loaded = object_from_json(object_to_json(generation_strategy))
    assert isinstance(loaded.experiment.runner, SlowRunner)
    assert loaded.gen(loaded.experiment)[0][0].weights == pytest.approx(
        generation_strategy.clone_reset().gen(client.experiment)[0][0].weights
    )


def test_run_trials_uses_a_unit_runner_and_known_metrics(strategy):
    arms = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1, 2]})
    client = new_client(strategy(batches=2, arms=arms), constraints=["cost <= 0.5"])
    client.configure_metrics([Noisy("y")])
    client.configure_runner(SlowRunner())
    client.run_trials(5, initial_seconds_between_polls=0)
    data = client.experiment.lookup_data().df.query("metric_name == 'cost'")
    assert (data["mean"] * data["n"]).groupby(data["trial_index"]).sum().between(140, 150).all()
    assert len(client.experiment.completed_trials) == 2


def stock_client(strategy, seed=0, **optimization):
    client = Client(random_seed=seed)
    client.configure_experiment(parameters=[choice("arm", list("ABC"))])
    client.configure_optimization(objective="y", **optimization)
    client.set_generation_strategy(strategy)
    return client


def summaries(trial, rng, with_n):
    n = np.maximum(2, (600 * np.array(trial.weights)).round())
    table = pd.DataFrame({"arm_name": [arm.name for arm in trial.arms], "sem": n**-0.5, "n": n})
    table["mean"] = [MEANS[arm.parameters["arm"]] for arm in trial.arms] + rng.normal(0, n**-0.5)
    table = table.assign(trial_index=trial.index, metric_name="y", metric_signature="y")
    return Data(df=table if with_n else table.drop(columns="n"))


@pytest.mark.parametrize("with_n", [True, False])
def test_a_hand_written_loop_learns_from_per_arm_data(earning, with_n):
    generation_strategy, rng = earning(batches=3), np.random.default_rng(0)
    client = stock_client(generation_strategy)
    experiment = client._experiment
    for _ in range(3):
        trial = experiment.new_batch_trial(generator_runs=generation_strategy.gen(experiment)[0])
        trial.mark_running(no_runner_required=True)
        if trial.index == 0:
            with pytest.raises(DataRequiredError):
                generation_strategy.gen(experiment)
        experiment.attach_data(summaries(trial, rng, with_n))
    assert sum(trial.weights) == pytest.approx(1)
    assert trial.weights[1] > 0.9
    mean, sem = client.predict([{"arm": "B"}])[0]["y"]
    assert abs(mean - 0.6) < 3 * sem < 0.2
    with pytest.raises(OptimizationComplete):
        generation_strategy.gen(experiment)


@pytest.mark.parametrize("batch_size", [None, 10, 4])
def test_ax_benchmark_runs_it(strategy, batch_size):
    method = BenchmarkMethod(generation_strategy=strategy(batches=3), batch_size=batch_size)
    result = benchmark_replication(
        get_bandit_problem(10), method, seed=0, strip_runner_before_saving=False
    )
    trials = result.experiment.trials.values()
    assert [len(trial.arms) for trial in trials] == [batch_size or 10] * 3
    assert all(len(trial.generator_runs) == 1 for trial in trials)
    assert result.optimization_trace[-1] < 5


def one_arm_loop(client, calls, size):
    rng, arms = np.random.default_rng(0), []
    for _ in range(calls):
        for index, parameters in client.get_next_trials(size).items():
            client.complete_trial(index, {"y": MEANS[parameters["arm"]] + rng.normal(0, 0.3)})
            arms.append(parameters["arm"])
    return arms


def test_a_stock_client_draws_one_arm_trials(strategy, tmp_path):
    client = stock_client(strategy(batches=4))
    arms = one_arm_loop(client, 3, 6)
    assert set(arms) == set("ABC")
    assert arms == one_arm_loop(stock_client(strategy(batches=4)), 3, 6)
    assert arms != one_arm_loop(stock_client(strategy(batches=4), seed=1), 3, 6)
    assert client.get_best_parameterization()[0] == {"arm": "B"}
    cards = leaves(client.compute_analyses(display=False))
    assert [card.subtitle for card in cards if isinstance(card, ErrorAnalysisCard)] == []
    client.save_to_json_file(tmp_path / "stock.json")
    loaded = Client.load_from_json_file(tmp_path / "stock.json")
    assert loaded.get_next_trials(6) == client.get_next_trials(6)
    with pytest.raises(OptimizationComplete):
        client.get_next_trials(1)


def test_batch_size_groups_one_arm_trials_and_a_budget_holds(strategy):
    arms = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1, 2]})
    client = stock_client(
        strategy(batches=2, batch_size=5, arms=arms), outcome_constraints=["cost <= 0.5"]
    )
    drawn = pd.Series(one_arm_loop(client, 4, 3))
    assert len(drawn) == 10
    assert drawn.map(arms.set_index("arm")["cost"]).expanding().mean().max() <= 0.5
    with pytest.raises(OptimizationComplete):
        client.get_next_trials(1)


def test_fixed_features_are_honoured_or_refused(strategy):
    generation_strategy = strategy()
    client = stock_client(generation_strategy)
    assert list(client.get_next_trials(5, {"arm": "C"}).values()) == [{"arm": "C"}] * 5
    with pytest.raises(UnsupportedError, match="weekday"):
        generation_strategy.gen(
            client._experiment, fixed_features=ObservationFeatures({"weekday": 1})
        )


def test_our_nodes_follow_and_precede_axs(tmp_path):
    nodes = [
        GenerationNode("Factorial", [GeneratorSpec(Generators.FACTORIAL)], [MinTrials(1, "RHO")]),
        rho_node(batches=2, features=["age"], transition_to="TopTwo"),
        top_two_node(batches=1, features=["age"], transition_to="Sobol"),
        GenerationNode("Sobol", [GeneratorSpec(Generators.SOBOL, {"deduplicate": False})]),
    ]
    client = new_client(GenerationStrategy(nodes=nodes))
    run(client, 2, 600, y=by_arm(**MEANS))
    client.save_to_json_file(tmp_path / "state.json")
    client = BatchClient.load_from_json_file(tmp_path / "state.json")
    run(client, [2, 3, 4], 600, y=by_arm(**MEANS))
    plans = client.get_plans()
    assert plans["node"].tolist() == ["Factorial", "RHO", "RHO", "TopTwo", "Sobol"]
    assert plans["stop_reason"][1] == "next to nothing to gain"
    assert client.get_best_parameterization()[0] == {"arm": "B"}


def test_the_stock_best_arm_counts_the_last_results_and_pools_them():
    client = stock_client(top_two_strategy())
    for arm, result in [("A", (5.0, 4.0)), ("A", (0.0, 0.1)), ("B", (0.5, 0.1))]:
        client.complete_trial(client.attach_trial({"arm": arm}), {"y": result})
    assert client.get_best_parameterization()[0] == {"arm": "B"}
    ((index, _),) = client.get_next_trials(1, {"arm": "C"}).items()
    client.complete_trial(index, {"y": (2.0, 0.1)})
    best, said, trial, _ = client.get_best_parameterization()
    assert (best, trial) == ({"arm": "C"}, index)
    assert said["y"][0] == client.predict([best])[0]["y"][0]


@pytest.mark.parametrize("stopped", [False, True])
def test_a_reading_from_part_of_the_way_is_no_result(stopped):
    client = stock_client(top_two_strategy())
    for arm, value in zip("ABC", (0.7, 0.8, 0.9), strict=True):
        client.complete_trial(client.attach_trial({"arm": arm}), {"y": (value, 0.01)}, 50)
    before, index = client.predict([{"arm": "C"}]), client.attach_trial({"arm": "C"})
    client.attach_data(index, {"y": (0.1, 0.01)}, progression=2)
    if stopped:
        client.mark_trial_early_stopped(index)
    assert client.predict([{"arm": "C"}]) == before
    client.attach_data(index, {"y": (0.8, 0.01)}, progression=50)
    assert client.predict([{"arm": "C"}])[0]["y"][0] == pytest.approx(0.85, abs=0.01)


def test_an_arm_without_noise_is_not_repeated_while_another_is_left(strategy):
    client = Client(random_seed=0)
    client.configure_experiment(parameters=[choice("arm", list("ABCDEFG"))])
    client.configure_optimization(objective="y")
    client.set_generation_strategy(strategy())
    tried = []
    for size in (1, 3, 3, 1):
        for index, arm in client.get_next_trials(size).items():
            client.complete_trial(index, {"y": (ord(arm["arm"]), 0.0)})
            tried.append(arm["arm"])
    assert sorted(tried[:7]) == list("ABCDEFG")


def test_minus_one_asks_for_all_arms(strategy):
    client = stock_client(generation_strategy := strategy())
    assert len(generation_strategy.gen(client._experiment, n=-1)[0][0].arms) == 3
