"""`BatchClient` in a scheduled job: restarts, retries, rivals and kills."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from ax.storage.sqa_store.db import session_context
from ax.storage.sqa_store.load import load_experiment
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, ConflictError, DamagedStateError, InputError, NewerFormatError
from benchmarks.support import workload
from integration_tests.storage.test_sql import before_each_statement, execute, failing_after


def start(storage=None):
    client = BatchClient(storage_config=storage, random_seed=0)
    return workload.configure(client, batches=4, n_arms=3, n_features=2)


def load(storage):
    return BatchClient.load_from_database(workload.NAME, storage)


def people(day):
    return workload.units(day, 300, 2)


def run(client, day):
    batch = client.get_next_batch(people(day), key=f"day {day}")
    client.attach_outcomes(workload.outcomes(people(day), batch))
    return batch


@pytest.mark.parametrize("in_parquet", [False, True])
def test_a_restart_before_each_batch_changes_nothing(storage, tmp_path, in_parquet):
    unbroken, stored = start(), start(storage)
    if in_parquet:
        stored.store_rows_in(tmp_path / "rows")
    for day in range(3):
        assert_frame_equal(run(load(storage), day), run(unbroken, day), check_exact=True)
    assert_frame_equal(load(storage).recommend(people(9)), unbroken.recommend(people(9)))


def test_the_later_process_gets_a_conflict_and_then_the_same_batch(storage):
    first, later = start(storage), load(storage)
    batch = first.get_next_batch(people(0), key="day 0")
    with pytest.raises(ConflictError):
        later.get_next_batch(people(0), key="day 0")
    assert not later.experiment.trials
    later = load(storage)
    assert_frame_equal(later.get_next_batch(people(0), key="day 0"), batch)

    results = workload.outcomes(people(0), batch)
    first.attach_outcomes(results[:100])
    with pytest.raises(ConflictError):
        later.attach_outcomes(results[100:])
    load(storage).attach_outcomes(results[100:])
    (trial,) = load(storage).experiment.trials.values()
    assert trial.status.is_completed


def test_a_batch_that_cannot_be_stored_is_not_returned(storage):
    client, unbroken = start(storage), start()
    run(client, 0), run(unbroken, 0)
    with pytest.raises(ConnectionError), before_each_statement(failing_after(5)):
        client.get_next_batch(people(1))
    assert len(client.experiment.trials) == len(load(storage).experiment.trials) == 1
    assert_frame_equal(run(client, 1), run(unbroken, 1), check_exact=True)


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        ("'{}'", DamagedStateError),
        ("""replace(run_metadata, '"base64": "', '"base64": "AAAA')""", DamagedStateError),
        ("""replace(run_metadata, '"format": 3', '"format": 4')""", NewerFormatError),
    ],
)
def test_spoiled_rows_do_not_load(storage, edit, error):
    run(start(storage), 0)
    execute(storage, f"UPDATE trial_v2 SET run_metadata = {edit}")
    with pytest.raises(error):
        load(storage)


def kill_study(*options):
    command = [sys.executable, "-m", "benchmarks.storage.kills", "--kills=12", *options]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    tally = dict(line.split(": ") for line in output.splitlines())
    assert tally["kills"] == "12"
    return [tally[fault] for fault in ("lost", "changed", "made twice", "partial uploads")]


def test_kills_with_a_database(storage):
    assert kill_study(f"--url={storage.url}") == ["0"] * 4


def test_kills_during_run_trials():
    command = [sys.executable, "-m", "benchmarks.storage.delivery_kills", "--kills=10"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    tally = dict(line.split(": ") for line in output.splitlines())
    assert int(tally["kills"]) == 10 < int(tally["people"])
    assert tally["delivered but not in the database"] == tally["people delivered two arms"] == "0"
    assert tally["stored but never delivered"] == tally["batches not completed"] == "0"


def test_kills_with_a_json_file_and_parquet():
    assert kill_study("--json", "--parquet") == ["0"] * 4


@pytest.fixture
def saved(tmp_path):
    """A run that moved to Parquet after its first batch, and its snapshot."""
    client = start()
    run(client, 0)
    client.store_rows_in((tmp_path / "rows").as_uri())
    run(client, 1)
    client.save_to_json_file(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_rows_in_parquet_leave_the_experiment(saved):
    unbroken = start()
    run(unbroken, 0), run(unbroken, 1)
    loaded = BatchClient.load_from_json_file(saved)
    assert_frame_equal(loaded.get_probabilities(), unbroken.get_probabilities(), check_exact=True)
    assert_frame_equal(run(loaded, 2), run(unbroken, 2), check_exact=True)
    for trial in loaded.experiment.trials.values():
        assert "base64" not in json.dumps(trial.run_metadata["ax_rho"]["pieces"])


def test_a_missing_parquet_file_fails_the_load(saved):
    file = next(saved.parent.glob("rows/outcomes-*"))
    file.unlink()
    with pytest.raises(DamagedStateError, match=file.name):
        BatchClient.load_from_json_file(saved)


def test_a_changed_parquet_file_fails_when_it_is_read(saved):
    file = next(saved.parent.glob("rows/probabilities-*"))
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamagedStateError, match="checksum"):
        BatchClient.load_from_json_file(saved).get_probabilities()


def test_rows_go_through_any_fsspec_file_system(tmp_path):
    client, unbroken = start(), start()
    client.store_rows_in(f"simplecache::file://{tmp_path}/rows")
    for day in range(2):
        assert_frame_equal(run(client, day), run(unbroken, day), check_exact=True)
    assert len(list(tmp_path.glob("rows/*.parquet"))) == 8


def test_a_relative_folder_survives_a_change_of_directory(tmp_path, monkeypatch):
    client = start()
    monkeypatch.chdir(tmp_path)
    client.store_rows_in("rows")
    monkeypatch.chdir(tmp_path.parent)
    run(client, 0)
    assert len(list(tmp_path.glob("rows/*.parquet"))) == 4


def test_a_place_that_cannot_keep_rows_is_refused(tmp_path):
    client = start()
    with pytest.raises(InputError, match="would be lost"):
        client.store_rows_in("memory://rows")
    (tmp_path / "file").touch()
    client.store_rows_in(tmp_path / "file" / "rows")
    with pytest.raises(OSError):
        run(client, 0)
    assert not client.experiment.trials


def fed_one_by_one(client, count):
    units = people(0)
    client.get_next_batch(units[:1], expected_units=len(units))
    for row in range(1, count):
        client.add_units(units[row : row + 1], key=f"unit {row}")
    return client


def test_adding_a_unit_sends_no_more_after_many(storage):
    client, unbroken, costs = fed_one_by_one(start(storage), 12), fed_one_by_one(start(), 30), []
    for row in range(12, 30):
        sent, client = [], load(storage) if row == 20 else client
        with before_each_statement(lambda *call, sent=sent: sent.append(len(repr(call)))):
            client.add_units(people(0)[row : row + 1], key=f"unit {row}")
        costs.append(sum(sent))
    assert costs[-1] < 1.05 * costs[0]
    results = workload.outcomes(people(0)[:30], client.get_assignments())
    for each in (client, unbroken):
        each.attach_outcomes(results[3:6])
    assert_frame_equal(load(storage).get_log(), unbroken.get_log(), check_exact=True)


def test_ax_reads_a_batch_of_many_parts_once_it_has_ended(storage):
    def through_ax():
        with session_context(url=storage.url):
            reader = BatchClient()
            reader.set_experiment(load_experiment(workload.NAME))
        return reader.get_assignments()

    client = fed_one_by_one(start(storage), 12)
    with pytest.raises(InputError, match="load_from_database"):
        through_ax()
    client.close_batch(missing="unknown")
    assert_frame_equal(through_ax(), client.get_assignments())


def test_a_lost_part_is_damage(storage):
    fed_one_by_one(start(storage), 12)
    execute(storage, "DELETE FROM ax_rho_part WHERE position = 11")
    with pytest.raises(DamagedStateError, match="11 of its 12 parts"):
        load(storage)
