"""Whatever a client accepts can be saved, and loads as it was: through our stores and Ax's."""

import numpy as np
import pandas as pd
import pytest
from ax.api.client import Client
from ax.api.configs import StorageConfig
from ax.core.metric import Metric
from ax.core.objective import ScalarizedObjective
from ax.core.optimization_config import OptimizationConfig
from ax.core.outcome_constraint import OutcomeConstraint, ScalarizedOutcomeConstraint
from ax.core.types import ComparisonOp
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY
from ax.storage.metric_registry import CORE_METRIC_REGISTRY
from ax.storage.runner_registry import CORE_RUNNER_REGISTRY
from ax.storage.sqa_store.db import create_all_tables, get_engine, session_context
from ax.storage.sqa_store.load import load_experiment
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, InputError, UnitMetric, UnitRunner, top_two_strategy
from integration_tests.helpers import by_arm, choice, new_client, people, run

PRICES = pd.DataFrame({"arm": list("ABC"), "postage": [0, 0.1, 0.1], "coupon": [0, 5, 0]})
SUM = "postage + 2*coupon <= 1"


@pytest.fixture
def sqlite(tmp_path):
    return StorageConfig(url=f"sqlite:///{tmp_path}/stock.db")


@pytest.fixture
def reloads(storage, tmp_path):
    """Gives a client's copies from a JSON file and from a database."""

    def load(client):
        client.save_to_json_file(tmp_path / "e.json")
        from_file = BatchClient.load_from_json_file(tmp_path / "e.json")
        BatchClient.load_from_json_file(tmp_path / "e.json", storage)
        return from_file, BatchClient.load_from_database("e", storage)

    return load


def handed(experiment):
    client = BatchClient()
    client.set_experiment(experiment)
    return client


def constraints(client):
    return [each.expression for each in client.experiment.optimization_config.outcome_constraints]


@pytest.mark.parametrize("size", [3, 1000])
def test_a_catalogue_and_its_added_arms(reloads, size):
    client = BatchClient(random_seed=0)
    table = pd.DataFrame({"sku": [f"s{-i}" for i in range(size)], "price": np.arange(size) % 7})
    client.configure_experiment_from_arms(table, name="e")
    client.configure_optimization(objective="y", outcome_constraints=["price <= 2"])
    client.set_generation_strategy(top_two_strategy())
    client.add_arms(pd.DataFrame({"sku": ["new"], "price": [1]}))
    copies, batch = reloads(client), client.get_next_batch(people(0, 20))
    for loaded in copies:
        assert loaded.experiment.search_space.clone().parameters["sku"].values[-1] == "new"
        assert_frame_equal(loaded.get_next_batch(people(0, 20)), batch, check_exact=True)


def test_an_experiment_is_saved_before_it_has_an_objective(reloads):
    client = BatchClient()
    client.configure_experiment([choice("arm", list("ABC"))], name="e")
    client.set_generation_strategy(top_two_strategy(features=["x"]))
    for loaded in reloads(client):
        loaded.configure_optimization(objective="y")
        assert len(loaded.get_next_batch(people(0))) == 200


def test_axs_own_storage_takes_added_arms():
    client = new_client(top_two_strategy())
    client.add_arms(pd.DataFrame({"arm": ["D"]}))
    loaded = object_from_json(object_to_json(client.experiment))
    assert loaded.parameters["arm"].values == list("ABCD")


@pytest.mark.filterwarnings("ignore:ScalarizedOutcomeConstraint is deprecated")
@pytest.mark.parametrize("as_class", [False, True])
def test_goals_keep_their_terms_and_their_text(reloads, as_class):
    limits = [SUM, "postage<=0.09", "z >= 0.98*baseline"]
    strategy = top_two_strategy(arms=PRICES)
    client = new_client(strategy, objective="-0.5*y", constraints=limits, status_quo="A", name="e")
    if as_class:
        config, metrics = (
            client.experiment.optimization_config,
            [Metric("postage"), Metric("coupon")],
        )
        limit = ScalarizedOutcomeConstraint(metrics, ComparisonOp.LEQ, 1, False, [1, 2])
        rest = config.outcome_constraints[1:]
        client.set_optimization_config(config.clone_with_args(outcome_constraints=[limit, *rest]))
    for loaded in reloads(client):
        assert constraints(loaded) == limits
        assert loaded.experiment.optimization_config.objective.metric_weights == [("y", -0.5)]
        assert list(loaded.experiment.metrics) == list(client.experiment.metrics)
        sent = loaded.get_next_batch(people(0, 300)).merge(PRICES)
        assert (sent["postage"] + 2 * sent["coupon"]).mean() <= 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("names", [["y"], ["y", "z"], ["p (95%)", "a-b"]])
def test_goals_made_of_metric_objects_keep_their_meaning(reloads, names):
    client = new_client(top_two_strategy(), name="e")
    client.configure_tracking_metrics([*names, "2x"])
    objective = ScalarizedObjective(list(map(Metric, names)), [3] * len(names), minimize=True)
    limit = OutcomeConstraint(metric=Metric("2x"), op=ComparisonOp.GEQ, bound=1.5)
    client.set_optimization_config(OptimizationConfig(objective, [limit]))
    for loaded in reloads(client):
        config = loaded.experiment.optimization_config
        assert config.objective.metric_weights == [(name, -3) for name in names]
        (found,) = config.outcome_constraints
        assert (found.metric_weights, found.op.name, found.bound) == ([("2x", 1)], "GEQ", 1.5)


def test_a_sum_that_axs_own_storage_cut_is_restored():
    client = new_client(top_two_strategy(arms=PRICES), constraints=[SUM])
    cut = object_from_json(object_to_json(client.experiment))
    assert cut.optimization_config.outcome_constraints[0].expression == "postage <= 1"
    loaded = handed(cut)
    assert constraints(loaded) == [SUM]
    loaded.configure_optimization(objective="y", outcome_constraints=["postage <= 1"])
    assert constraints(handed(object_from_json(object_to_json(loaded.experiment)))) == [
        "postage <= 1"
    ]


def test_a_stock_clients_settings_survive_axs_sql_saves(sqlite):
    with session_context(url=sqlite.url):
        create_all_tables(get_engine())
        stock = Client(storage_config=sqlite, random_seed=3)
        stock.configure_experiment([choice("arm", list("ABC"))], name="e")
        stock.configure_optimization(objective="y", outcome_constraints=[SUM])
        stock.set_generation_strategy(top_two_strategy(arms=PRICES))
        for _ in range(4):
            for index, arm in stock.get_next_trials(3).items():
                stock.complete_trial(index, {"y": ({"A": 0, "B": 2, "C": 1}[arm["arm"]], 0.01)})
        bare, reduced = load_experiment("e"), load_experiment("e", reduced_state=True)
    with pytest.raises(InputError, match="dropped"):
        handed(reduced).get_best_parameterization()
    for client in (BatchClient.load_from_database("e", sqlite), handed(bare)):
        assert client.get_best_parameterization()[0] == {"arm": "C"}  # B is over the budget.
        assert constraints(client) == [SUM]
    resumed = BatchClient.load_from_database("e", sqlite)
    assert resumed.get_next_trials(9) == {
        index: arm.parameters
        for index, (run,) in enumerate(
            stock._generation_strategy.gen(stock._experiment, n=1, num_trials=9), 12
        )
        for arm in run.arms
    }


def catalogue_run(size):
    client = BatchClient(random_seed=0)
    notes = np.random.default_rng(0).bytes(size).hex()  # Its length decides how it is carried.
    client.configure_experiment_from_arms(PRICES.assign(note=[notes, "", ""]), name="e")
    client.configure_optimization(objective="y", outcome_constraints=["coupon <= 3"])
    client.set_generation_strategy(top_two_strategy(features=["x"]))
    run(client, 2, 150, y=by_arm(B=3, C=1.5))
    return client


@pytest.mark.parametrize("size", [1, 5000])
def test_a_clone_answers_as_its_original_does(size):
    client = catalogue_run(size)
    assert_frame_equal(
        handed(client.experiment.clone_with()).get_best_arms(3), client.get_best_arms(3)
    )
    client.retire_arms("C")
    clone = handed(client.experiment.clone_with())
    assert clone.get_best_parameterization()[0] == {"arm": "A"}
    assert_frame_equal(clone.recommend(people(5)), client.recommend(people(5)))


def test_a_clone_that_left_its_settings_behind_is_refused():
    experiment = catalogue_run(5000).experiment
    for trial_indices in ([1], []):
        with pytest.raises(InputError, match="properties_to_keep"):
            handed(experiment.clone_with(trial_indices=trial_indices))
    kept = experiment.clone_with(trial_indices=[1], properties_to_keep=["ax_rho"])
    assert handed(kept).get_best_parameterization()[0] == {"arm": "C"}


def test_trials_that_carry_no_settings_give_no_answer_from_defaults():
    client = new_client(top_two_strategy(arms=PRICES, constraints=["coupon <= 3"]), name="e")
    run(client, 1, y=by_arm(B=3, C=1.5))
    clone = client.experiment.clone_with()
    del clone.trials[0].run_metadata["ax_rho_settings"]  # As in format 1.
    clone = handed(clone)
    with pytest.raises(InputError, match="set_generation_strategy"):
        clone.get_best_parameterization()
    clone.set_generation_strategy(top_two_strategy(arms=PRICES, constraints=["coupon <= 3"]))
    assert clone.get_best_parameterization()[0] == {"arm": "C"}


class Postman(UnitRunner):
    def __init__(self, route="north"):
        self.route = route

    def get_units(self, batch_number):
        return people(batch_number)

    def deliver(self, trial, assignment):
        pass


class Receipts(UnitMetric):
    pass


@pytest.mark.parametrize(
    ("cls", "registry"), [(Postman, CORE_RUNNER_REGISTRY), (Receipts, CORE_METRIC_REGISTRY)]
)
def test_a_class_that_is_not_imported_is_named_and_is_not_damage(
    sqlite, tmp_path, monkeypatch, cls, registry
):
    client = new_client(top_two_strategy(), name="e")
    client.configure_runner(Postman())
    client.configure_metrics([Receipts("y")])
    client.save_to_json_file(tmp_path / "e.json")
    BatchClient.load_from_json_file(tmp_path / "e.json", sqlite)
    monkeypatch.delitem(registry, cls)
    monkeypatch.delitem(CORE_DECODER_REGISTRY, cls.__name__)
    with pytest.raises(InputError, match=f"'{cls.__name__}'.*Import"):
        BatchClient.load_from_json_file(tmp_path / "e.json")
    with pytest.raises(InputError, match=f"'{cls.__name__}'.*Import"):
        BatchClient.load_from_database("e", sqlite)


def test_a_runner_that_the_database_cannot_hold_is_refused(sqlite):
    client = BatchClient(sqlite)
    client.configure_experiment([choice("arm", list("ABC"))], name="e")
    with pytest.raises(InputError, match="cannot be stored"):
        client.configure_runner(Postman(route=print))
    assert client.experiment.runner is None
    client.configure_runner(Postman("south"))
    assert BatchClient.load_from_database("e", sqlite).experiment.runner.route == "south"
