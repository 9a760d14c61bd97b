"""`BatchClient` on experiments made of stock Ax parts, on SQLite and PostgreSQL."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from ax.api.client import Client
from ax.api.configs import StorageConfig
from ax.api.protocols.metric import IMetric
from ax.api.protocols.runner import IRunner
from ax.core.trial_status import TrialStatus
from ax.exceptions.core import ObjectNotFoundError, UserInputError
from ax.storage.metric_registry import CORE_METRIC_REGISTRY
from ax.storage.registry_bundle import RegistryBundle
from ax.storage.sqa_store.db import create_all_tables, get_engine, session_context
from ax.storage.sqa_store.delete import delete_experiment

from ax_rho import BatchClient
from ax_rho.ax_bridge.storage.tests.experiments import add_batch, describe, finish_batch, new_client
from ax_rho.errors import ConflictError, DamagedStateError, NewerFormatError


def load(storage):
    return BatchClient.load_from_database("trial", storage)


def execute(storage, *statements):
    with sa.create_engine(storage.url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


@contextmanager
def before_each_statement(listener):
    def call(connection, cursor, statement, parameters, context, executemany):
        listener(statement, parameters)

    sa.event.listen(sa.Engine, "before_cursor_execute", call)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", call)


def failing_after(n_calls):
    calls = itertools.count()

    def listener(*_):
        if next(calls) >= n_calls:
            raise ConnectionError

    return listener


@pytest.fixture
def client(storage):
    client = new_client(storage)
    finish_batch(client, add_batch(client), mean=2.5e-12)
    add_batch(client)
    return client


def test_every_change_is_in_the_database_on_return(client, storage):
    def abandon_an_arm(client):
        with client._transaction():
            client._experiment.trials[0].mark_arm_abandoned("0_0", reason="long " * 100)

    for change in [
        lambda client: finish_batch(client, 1),
        abandon_an_arm,
        lambda client: client.get_next_trials(2),
        lambda client: client.complete_trial(2, {"visit": 1.0, "cost": 0.5, "clicks": 3.0}),
        lambda client: client.mark_trial_failed(3, failed_reason="long " * 100),
        lambda client: client.attach_baseline({"x": 0.25, "email": "a"}),
        lambda client: client.configure_optimization(objective="-cost"),
        lambda client: client.configure_generation_strategy(initialization_budget=20),
        add_batch,
    ]:
        change(client)
        expected, client = describe(client), load(storage)
        assert describe(client) == expected


def test_stock_ax_reads_and_deletes_what_was_saved(client, storage):
    with session_context(url=storage.url):
        stock = Client.load_from_database("trial", storage)
        assert sorted(describe(stock)["trials"]) == describe(client)["trials"]
        assert describe(stock)["runs"] == describe(client)["runs"]
        delete_experiment("trial")
    with pytest.raises(ObjectNotFoundError):
        load(storage)
    new_client(storage)
    with pytest.raises(ConflictError):
        add_batch(client)


def test_an_experiment_saved_by_stock_ax_is_taken_over_once(storage):
    with session_context(url=storage.url):
        create_all_tables(get_engine())
        new_client(storage, cls=Client).get_next_trials(1)
    first, second = load(storage), load(storage)
    first.complete_trial(0, {"visit": 1.0, "cost": 0.0})
    with pytest.raises(ConflictError):
        second.mark_trial_failed(0)
    assert describe(load(storage)) == describe(first)


def test_a_trial_added_by_stock_ax_is_a_conflict(client, storage):
    with session_context(url=storage.url):
        Client.load_from_database("trial", storage).get_next_trials(1)
    with pytest.raises(ConflictError):
        add_batch(client)


@pytest.mark.parametrize(
    "change",
    [
        add_batch,
        lambda client: client.mark_trial_failed(1),
        lambda client: client.configure_optimization(objective="cost"),
    ],
)
def test_the_later_writer_gets_a_conflict_and_overwrites_nothing(client, storage, change):
    later = load(storage)
    before = describe(later)
    finish_batch(client, 1)  # Also shows that loading did not take a revision.
    with pytest.raises(ConflictError, match="load_from_database"):
        change(later)
    assert describe(later) == before
    assert describe(load(storage)) == describe(client)


def test_of_simultaneous_creators_one_wins(storage):
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(new_client, storage) for _ in range(4)]
    errors = sorted(type(attempt.exception()).__name__ for attempt in attempts)
    assert errors == ["ConflictError"] * 3 + ["NoneType"]


def test_a_failure_at_any_statement_changes_nothing(client, storage):
    before = describe(client)
    for allowed in range(0, 1000, 3):
        try:
            with before_each_statement(failing_after(allowed)), client._transaction():
                finish_batch(client, 1)
                add_batch(client)
            break
        except ConnectionError:
            assert describe(client) == before == describe(load(storage))
    assert allowed > 10
    assert describe(load(storage)) == describe(client) != before


def test_a_save_sends_no_more_after_many_batches(storage):
    client, costs = new_client(storage), []
    for _ in range(12):
        sent = []
        with before_each_statement(lambda *call, sent=sent: sent.append(len(repr(call)))):
            finish_batch(client, add_batch(client, rows="r" * 10_000))
        costs.append((len(sent), sum(sent)))
    assert costs[-1][0] == costs[2][0]
    assert costs[-1][1] < 1.02 * costs[2][1]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE trial_v2 SET run_metadata = substr(run_metadata, 1, 9)", "metadata of trial 0"),
        ("UPDATE trial_v2 SET run_metadata = NULL", "run_metadata of trial 0"),
        ("UPDATE experiment_v2 SET properties = '{'", "properties"),
        ("UPDATE generator_run_v2 SET gen_metadata = '{'", "gen_metadata"),
        ("UPDATE generation_strategy SET experiment_id = NULL", "strategy is gone"),
        ("UPDATE data_v2 SET data_json = '{'", "Cannot read"),
        ("UPDATE ax_rho_revision SET n_trials = 3", "2 of its 3 trials"),
    ],
)
def test_damage_is_an_error_that_names_it(client, storage, statement, cause):
    execute(storage, statement)
    with pytest.raises(DamagedStateError, match=cause):
        load(storage)


def test_a_newer_format_is_refused(client, storage):
    execute(storage, """UPDATE experiment_v2 SET properties = '{"ax_rho": {"format": 99}}'""")
    with pytest.raises(NewerFormatError, match="99"):
        load(storage)


def test_a_cut_sqlite_file_is_damage(tmp_path):
    path = tmp_path / "ax.db"
    storage = StorageConfig(url=f"sqlite:///{path}")
    add_batch(new_client(storage))
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(DamagedStateError):
        load(storage)


def test_two_databases_in_one_process_stay_apart(storage, tmp_path):
    other = StorageConfig(url=f"sqlite:///{tmp_path}/other.db")
    clients = new_client(storage), new_client(other)
    add_batch(clients[1])
    assert [len(load(where)._experiment.trials) for where in (storage, other)] == [0, 1]


def test_a_file_moves_into_a_database_but_not_over_one(storage, tmp_path):
    client = new_client()
    finish_batch(client, add_batch(client))
    client.save_to_json_file(tmp_path / "run.json")
    BatchClient.load_from_json_file(tmp_path / "run.json", storage)
    assert describe(load(storage)) == describe(client)
    with pytest.raises(ConflictError, match="already holds"):
        BatchClient.load_from_json_file(tmp_path / "run.json", storage)


def test_missing_names_are_errors(storage):
    with pytest.raises(UserInputError, match="needs a name"):
        new_client(storage, name=None)
    with pytest.raises(ObjectNotFoundError, match="'trial'"):
        load(storage)


class InstantRunner(IRunner):
    def run_trial(self, trial_index, parameterization):
        return {"x": parameterization["x"]}

    def poll_trial(self, trial_index, trial_metadata):
        return TrialStatus.COMPLETED


class EchoMetric(IMetric):
    def fetch(self, trial_index, trial_metadata):
        return 0, round(trial_metadata["x"], 3)


def test_run_trials_saves_through_the_revision_check(storage):
    storage.registry_bundle = RegistryBundle(
        {**CORE_METRIC_REGISTRY, EchoMetric: None}, {InstantRunner: None}
    )
    client = new_client(storage)
    client.configure_runner(InstantRunner())
    client.configure_metrics([EchoMetric(name="visit"), EchoMetric(name="cost")])
    later = load(storage)
    client.run_trials(2, initial_seconds_between_polls=0)
    with pytest.raises(ConflictError):
        later.run_trials(1, initial_seconds_between_polls=0)
    loaded = describe(load(storage))
    assert loaded["by_status"][TrialStatus.COMPLETED] == {0, 1}
    assert loaded["trials"] == describe(client)["trials"]
    assert len(loaded["data"]) == 4
