"""`run_trials` and Ax's own `Orchestrator`: recorded first, delivered after, never drawn twice."""

import pandas as pd
import pytest
import torch
from ax.api.configs import StorageConfig
from ax.api.utils.storage import db_settings_from_storage_config
from ax.core.metric import Metric, MetricFetchE
from ax.orchestration.orchestrator import Orchestrator
from ax.orchestration.orchestrator_options import OrchestratorOptions, TrialType
from ax.storage.sqa_store.db import create_all_tables, get_engine, session_context
from ax.utils.common.result import Err
from pandas.testing import assert_frame_equal

from ax_rho import (
    BatchClient,
    ConflictError,
    FetchError,
    InputError,
    UnitMetric,
    UnitRunner,
    top_two_strategy,
)
from integration_tests.helpers import by_arm, new_client, outcomes_for, people

OPTIONS = OrchestratorOptions(
    trial_type=TrialType.BATCH_TRIAL, init_seconds_between_polls=0, min_seconds_before_poll=0
)


class World:
    """What happens outside the process: the deliveries so far, and the mishaps to come."""

    def __init__(self):
        self.sent, self.mishaps, self.before_delivery = [], {}, lambda trial, assignment: None

    def suffer(self, step):
        if self.mishaps.get(step):
            raise self.mishaps[step].pop()


class Killed(BaseException):
    """Like a kill, no handler of Ax's sees it."""


class Courier(UnitRunner):
    world = World()

    def get_units(self, batch_number):
        return people(batch_number, 60)

    def deliver(self, trial, assignment):
        self.world.before_delivery(trial, assignment)
        self.world.sent.append(assignment)
        self.world.suffer("deliver")

    def is_finished(self, trial):
        self.world.suffer("poll")
        return True


class Warehouse(UnitMetric):
    def get_outcomes(self, trial, assignment):
        Courier.world.suffer("fetch")
        return outcomes_for(assignment[["unit_id"]], assignment, **{self.name: by_arm(B=1)})


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(Courier, "world", World())
    return Courier.world


@pytest.fixture
def sqlite(tmp_path):
    return StorageConfig(url=f"sqlite:///{tmp_path}/ax.db")


def start(storage=None, metric=None, batches=2):
    ready = new_client(top_two_strategy(batches=batches), name="e")
    client = BatchClient(storage)
    client.set_experiment(ready.experiment)
    client.set_generation_strategy(top_two_strategy(batches=batches))
    client.configure_runner(Courier())
    client.configure_metrics([metric or Warehouse("y")])
    return client


def run(client, max_trials=10):
    client.run_trials(max_trials, initial_seconds_between_polls=0)


def run_with_ax(client):
    Orchestrator(client.experiment, client._generation_strategy, OPTIONS).run_n_trials(10)


def statuses(client):
    return [trial.status.name for trial in client.experiment.trials.values()]


def must_be_stored(storage):
    def check(trial, assignment):
        stored = BatchClient.load_from_database("e", storage).get_assignments(trial.index)
        assert_frame_equal(stored, assignment)

    return check


def test_an_assignment_is_in_the_database_before_it_is_delivered(world, storage):
    world.before_delivery = must_be_stored(storage)
    run(start(storage))
    assert len(world.sent) == 2
    assert statuses(BatchClient.load_from_database("e", storage)) == ["COMPLETED"] * 2


@pytest.mark.parametrize("mishaps", [[Killed()], [OSError()] * 3])
def test_a_restart_delivers_the_recorded_assignment_again(world, sqlite, mishaps):
    world.mishaps["deliver"] = list(mishaps)
    with pytest.raises(type(mishaps[0])):
        run(start(sqlite))
    first, second = (BatchClient.load_from_database("e", sqlite) for _ in range(2))
    first.set_generation_strategy(top_two_strategy(batches=2, seed=5))  # Would draw otherwise.
    run(first)
    with pytest.raises(ConflictError):
        run(second)
    *repeats, _ = world.sent
    assert len(repeats) == len(mishaps) + 1
    assert all(repeat.equals(repeats[0]) for repeat in repeats)
    assert statuses(first) == ["COMPLETED"] * 2


def test_a_batch_delivered_by_hand_is_not_delivered_again(world):
    client, world.mishaps["deliver"] = start(batches=1), [Killed()]
    with pytest.raises(Killed):
        run(client)
    client.attach_outcomes(client.get_assignments()[["unit_id"]].assign(y=1.0))
    run(client)
    assert (len(world.sent), statuses(client)) == (1, ["COMPLETED"])


def test_a_stale_client_delivers_nothing(world, sqlite):
    stale = start(sqlite)
    BatchClient.load_from_database("e", sqlite).retire_arms("C")
    with pytest.raises(ConflictError):
        run(stale)
    assert (world.sent, statuses(stale)) == ([], [])


@pytest.mark.parametrize("loop", [run, run_with_ax])
@pytest.mark.parametrize("step", ["fetch", "poll"])
def test_a_failed_fetch_is_retried_then_raised_and_the_batch_is_kept(world, loop, step):
    client = start()
    world.mishaps[step] = [TimeoutError("busy")] * 5
    with pytest.raises(FetchError, match="trial 0: TimeoutError: busy"):
        loop(client)
    assert statuses(client) == ["RUNNING"]
    loop(client)
    assert statuses(client) == ["COMPLETED"] * 2
    assert pd.concat(world.sent)["unit_id"].is_unique
    assert client.get_log()["y"].count() == 120


class Misnamed(UnitMetric):
    def get_outcomes(self, trial, assignment):
        return assignment.assign(why=1.0)


class Empty(UnitMetric):
    def get_outcomes(self, trial, assignment):
        return assignment.assign(y=1.0)[:0]


class FailingPerArm(Metric):
    def fetch_trial_data(self, trial, **kwargs):
        return Err(MetricFetchE("no table", None))


class RaisingPerArm(Metric):
    def fetch_trial_data(self, trial, **kwargs):
        raise OSError


@pytest.mark.parametrize("metric", [Misnamed, Empty, FailingPerArm, RaisingPerArm])
def test_a_fetch_that_brings_nothing_stops_the_run(world, metric):
    client = start(metric=metric("y"))
    with pytest.raises(FetchError, match="trial 0"):
        run(client)
    assert (len(world.sent), statuses(client)) == (1, ["RUNNING"])


@pytest.mark.parametrize("loop", [run, run_with_ax])
@pytest.mark.parametrize("metric", [Warehouse("other"), UnitMetric("y")])
def test_a_run_with_no_source_of_outcomes_is_refused(world, loop, metric):
    with pytest.raises(InputError, match="Nothing can fetch the metric 'y'"):
        loop(start(metric=metric))
    assert world.sent == []


def test_the_people_of_a_failed_batch_are_not_drawn_again(world):
    client, world.mishaps["poll"] = start(), [Killed()]
    with pytest.raises(Killed):
        run(client)
    client.mark_trial_failed(0)
    run(client)
    assert len(world.sent) == 3
    assert pd.concat(world.sent)["unit_id"].is_unique


def test_arms_and_goals_can_change_between_runs(world):
    client = start()
    run(client, 1)
    client.add_arms(pd.DataFrame({"arm": ["D"]}))
    client.configure_optimization(objective="-y")
    run(client, 1)
    assert client.get_probabilities(1).shape[1] == 4
    assert client.get_best_parameterization()[0] != {"arm": "B"}


def test_axs_own_orchestrator_records_first_and_resumes_with_its_seed(world, sqlite):
    def stock(name, **database):
        client = start(batches=3)
        experiment = client.experiment.clone_with(name=name)  # It has no seed of its own.
        strategy = top_two_strategy(batches=3)
        torch.manual_seed(7)
        return Orchestrator(experiment, strategy, OPTIONS, **database)

    stock("e").run_n_trials(3)
    unbroken, world.sent = world.sent, []
    with session_context(url=sqlite.url):
        create_all_tables(get_engine())
        settings = db_settings_from_storage_config(sqlite)
        world.before_delivery, world.mishaps["deliver"] = must_be_stored(sqlite), [Killed()]
        with pytest.raises(Killed):
            stock("e", db_settings=settings).run_n_trials(3)
        torch.manual_seed(8)
        Orchestrator.from_stored_experiment("e", OPTIONS, settings).run_n_trials(3)
    for delivered, expected in zip(world.sent, [unbroken[0], *unbroken], strict=True):
        assert_frame_equal(delivered, expected)
