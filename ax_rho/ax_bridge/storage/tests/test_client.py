import inspect
import json
import tracemalloc

import pytest
from ax.api.client import Client
from ax.exceptions.core import UserInputError

from ax_rho import BatchClient
from ax_rho.ax_bridge.storage.tests.experiments import add_batch, describe, finish_batch, new_client
from ax_rho.errors import DamagedStateError, NewerFormatError


@pytest.fixture
def client():
    client = new_client()
    finish_batch(client, add_batch(client, rows="first rows"), mean=2.5e-12)
    add_batch(client)
    return client


@pytest.fixture
def path(client, tmp_path):
    client.save_to_json_file(tmp_path / "run.json")
    return tmp_path / "run.json"


def test_a_file_restores_everything_and_holds_the_rows_once(client, path):
    loaded = BatchClient.load_from_json_file(path)
    assert describe(loaded) == describe(client)
    assert path.read_text().count("first rows") == 1
    assert loaded.get_next_trials(1) == client.get_next_trials(1)


def test_stock_ax_reads_the_file(client, path):
    assert describe(Client.load_from_json_file(path)) == describe(client) | {"seed": None}


def test_a_file_saved_by_stock_ax_gets_a_seed(tmp_path):
    new_client(cls=Client).save_to_json_file(tmp_path / "stock.json")
    loaded = BatchClient.load_from_json_file(tmp_path / "stock.json")
    assert loaded._experiment._properties["ax_rho"]["seed"] == loaded._random_seed is not None


def test_seeds_are_fresh_unless_given():
    assert new_client()._random_seed != new_client()._random_seed
    assert new_client(random_seed=0)._experiment._properties["ax_rho"]["seed"] == 0


def test_a_second_seed_is_refused():
    other = BatchClient(random_seed=2)
    with pytest.raises(UserInputError, match="already has the seed 1"):
        other.set_experiment(new_client(random_seed=1)._experiment)
    assert other._maybe_experiment is None


def test_a_save_that_fails_midway_leaves_the_old_file_and_no_draft(client, path):
    before = path.read_bytes()
    client._experiment.trials[1].update_run_metadata({"bad": {(1, 2): "not a JSON key"}})
    with pytest.raises(TypeError):
        client.save_to_json_file(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_permissions_and_links(client, path):
    path.chmod(0o600)
    link = path.with_name("link.json")
    link.symlink_to(path)
    add_batch(client)
    client.save_to_json_file(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert len(BatchClient.load_from_json_file(path)._experiment.trials) == 3


def test_saving_copies_one_batch_at_most(tmp_path):
    client, size = new_client(), 10_000_000
    for letter in "abcd":
        add_batch(client, rows=letter * size)
    tracemalloc.start()
    client.save_to_json_file(tmp_path / "large.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * size


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "{}",
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"trials"', '"trails"'),
        lambda text: text.replace('"BatchTrial"', "null").replace('"run_metadata"', '"x"'),
    ],
)
def test_a_damaged_file_is_an_error_that_names_it(path, damage):
    path.write_text(damage(path.read_text()))
    with pytest.raises(DamagedStateError, match=r"run\.json"):
        BatchClient.load_from_json_file(path)


def test_a_newer_format_is_refused(path):
    snapshot = json.loads(path.read_text())
    snapshot["experiment"]["properties"]["ax_rho"]["format"] += 1
    path.write_text(json.dumps(snapshot))
    with pytest.raises(NewerFormatError, match="Upgrade"):
        BatchClient.load_from_json_file(path)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_undoes_the_whole_block(client, error):
    twin = new_client(random_seed=client._random_seed)
    finish_batch(twin, add_batch(twin, rows="first rows"), mean=2.5e-12)
    add_batch(twin)
    with pytest.raises(error), client._transaction():
        finish_batch(client, 1)
        add_batch(client)
        client._experiment.trials[0].mark_arm_abandoned("0_0")
        client.configure_optimization(objective="-spend")
        client._experiment._properties["ax_rho"]["note"] = 1
        raise error
    assert describe(client) == describe(twin)
    assert client.get_next_trials(2) == twin.get_next_trials(2)


def test_an_undone_first_batch_rewinds_the_current_node():
    client = new_client()
    client.configure_generation_strategy(initialization_budget=4)
    before = describe(client)
    with pytest.raises(ValueError), client._transaction():
        client.get_next_trials(2)
        assert client._generation_strategy.current_node_name != before["node"]
        raise ValueError
    assert describe(client) == before


def test_an_inherited_verb_that_fails_changes_nothing(client):
    before = describe(client)
    with pytest.raises(TypeError):  # Ax adds the metric first, and then rejects the batch trial.
        client.attach_data(1, {"clicks": 1.0})
    assert describe(client) == before


def test_every_ax_verb_that_saves_is_overridden():
    saving = {
        name
        for name, verb in inspect.getmembers(Client, inspect.isfunction)
        if name[0] != "_" and any(word in inspect.getsource(verb) for word in ("_db_", "._set_"))
    }
    assert len(saving) > 10
    assert saving <= set(vars(BatchClient))
