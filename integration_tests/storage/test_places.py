"""Threads, rival writers of a file, and experiments that change their place."""

import copy
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from ax.api.configs import StorageConfig
from ax.exceptions.core import ObjectNotFoundError
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, ConflictError, InputError, top_two_strategy, uniform_strategy
from integration_tests.helpers import by_arm, choice, new_client, people, run


def stored_in(url):
    client = BatchClient(StorageConfig(url=url), random_seed=0)
    client.configure_experiment([choice("arm", list("ABC"))], name="e")
    client.configure_optimization(objective="y")
    client.set_generation_strategy(top_two_strategy())
    return client


def load(url):
    return BatchClient.load_from_database("e", StorageConfig(url=url))


@pytest.fixture
def eager_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_threads")
def test_threads_on_one_client_lose_nothing(tmp_path):
    client = stored_in(url := f"sqlite:///{tmp_path}/ax.db")
    first = client.get_next_batch(people(0, 5), expected_units=1000)

    def serve(number):
        batch = client.add_units(people(number, 5))
        with pytest.raises(InputError):  # Undoing this must not undo another thread's call.
            client.attach_outcomes(people(99, 5).assign(y=0.0))
        client.attach_outcomes(batch.assign(y=float(number)))
        assert batch["unit_id"].isin(client.get_assignments()["unit_id"]).all()
        return batch

    with ThreadPoolExecutor(4) as pool:
        handed = [first, *pool.map(serve, range(1, 17))]
    log = load(url).get_log().set_index("unit_id")
    assert len(log) == 85
    for number, batch in enumerate(handed):
        assert log.loc[batch["unit_id"], "arm"].tolist() == batch["arm"].tolist()
        assert log.loc[batch["unit_id"], "y"].sum() == 5 * number


def test_a_copy_of_a_client_is_its_own():
    client = new_client(top_two_strategy())
    twin = copy.deepcopy(client)
    assert_frame_equal(twin.get_next_batch(people(0)), client.get_next_batch(people(0)))
    assert len(twin.experiment.trials) == len(client.experiment.trials) == 1


def test_a_file_that_another_client_wrote_is_not_overwritten(tmp_path):
    creator, path = new_client(top_two_strategy()), tmp_path / "e.json"
    creator.save_to_json_file(path)
    first, second = (BatchClient.load_from_json_file(path) for _ in range(2))
    path.touch()  # Only the contents count.
    for number in range(2):
        first.get_next_batch(people(number))
        first.save_to_json_file(path)
    (tmp_path / "link.json").symlink_to(path)
    for stale, name in [(creator, "e.json"), (second, "link.json")]:
        with pytest.raises(ConflictError, match="load_from_json_file"):
            stale.save_to_json_file(tmp_path / name)
    assert len(BatchClient.load_from_json_file(path).experiment.trials) == 2
    second.save_to_json_file(tmp_path / "other.json")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["e.json", "link.json", "other.json"]


def test_of_simultaneous_writers_of_a_file_one_wins(tmp_path):
    new_client(top_two_strategy()).save_to_json_file(path := tmp_path / "e.json")
    rivals = [BatchClient.load_from_json_file(path) for _ in range(4)]
    for number, rival in enumerate(rivals):
        rival.get_next_batch(people(number, 10))
    with ThreadPoolExecutor(4) as pool:
        saves = [pool.submit(rival.save_to_json_file, path) for rival in rivals]
    errors = sorted(type(save.exception()).__name__ for save in saves)
    assert errors == ["ConflictError"] * 3 + ["NoneType"]


@pytest.mark.parametrize("shift", [shutil.move, shutil.copytree])
@pytest.mark.parametrize(("state", "n_batches"), [(".", 0), ("state", 1)])
def test_a_project_folder_moves_with_its_rows(tmp_path, shift, state, n_batches):
    old, new = tmp_path / "old", tmp_path / "new"
    (old / state).mkdir(parents=True)
    client = stored_in(f"sqlite:///{old / state}/ax.db")
    client.store_rows_in(old / "rows")
    for number in range(n_batches):
        run(client, [number], y=by_arm(B=1))
    client.save_to_json_file(old / state / "e.json")
    shift(old, new)
    left_behind, url = sorted(old.rglob("*")), f"sqlite:///{new / state}/ax.db"
    for moved in (BatchClient.load_from_json_file(new / state / "e.json"), load(url)):
        run(moved, [5], y=by_arm(B=1))
    assert sorted(old.rglob("*")) == left_behind
    shutil.rmtree(old, ignore_errors=True)
    assert load(url).get_log()["y"].count() == 200 * (n_batches + 1)


def test_a_file_that_moves_alone_finds_its_rows_where_they_were(tmp_path):
    client = new_client(top_two_strategy())
    client.store_rows_in(tmp_path / "rows")
    batch = client.get_next_batch(people(0))
    client.save_to_json_file(tmp_path / "e.json")
    (tmp_path / "backup").mkdir()
    moved = (tmp_path / "e.json").rename(tmp_path / "backup" / "e.json")
    assert_frame_equal(BatchClient.load_from_json_file(moved).get_assignments(), batch)


@pytest.mark.parametrize("url", ["sqlite:///ax.db", "sqlite:///file:ax.db?uri=true"])
def test_a_relative_database_is_in_the_directory_of_the_day(tmp_path, monkeypatch, url):
    clients = []
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        clients.append(stored_in(url))
    clients[0].get_next_batch(people(0))
    counts = [len(load(f"sqlite:///{tmp_path}/{name}/ax.db").experiment.trials) for name in "ab"]
    assert counts == [1, 0]


@pytest.mark.parametrize("put_back", [shutil.copyfile, shutil.move])
def test_a_restored_backup_is_noticed(tmp_path, put_back):
    client = stored_in(f"sqlite:///{tmp_path}/ax.db")
    shutil.copyfile(tmp_path / "ax.db", tmp_path / "backup.db")
    client.get_next_batch(people(0))
    put_back(tmp_path / "backup.db", tmp_path / "ax.db")
    with pytest.raises(ConflictError):
        client.add_units(people(1))


def test_no_database_file_appears_by_mistake(tmp_path):
    url = f"sqlite:///{tmp_path}/ax.db"
    with pytest.raises(ObjectNotFoundError, match=r"no database .*ax\.db"):
        load(url)
    with pytest.raises(InputError, match="no folder"):
        stored_in(f"sqlite:///{tmp_path}/typo/ax.db")
    assert list(tmp_path.iterdir()) == []
    client = stored_in(url)
    (tmp_path / "ax.db").unlink()
    with pytest.raises(ConflictError, match="no longer there"):
        client.get_next_batch(people(0))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (StorageConfig(url="mysql+pymysql://"), "mysql"),
        (StorageConfig(url="mssql+pyodbc://"), "mssql"),
        (StorageConfig(creator=object), "mysql"),
        (StorageConfig(url="experiments.db"), "sqlite:///"),
    ],
)
def test_other_databases_are_refused_by_name_before_any_connection(config, cause):
    with pytest.raises(InputError, match=cause):
        BatchClient(config)


@pytest.mark.skipif(os.name != "posix", reason="files have no group")
def test_a_saved_file_keeps_its_group(tmp_path):
    groups = {1} if os.geteuid() == 0 else set(os.getgroups()) - {os.getgid()}
    if not groups:
        pytest.skip("this user has no second group")
    client, path = new_client(uniform_strategy()), tmp_path / "e.json"
    client.save_to_json_file(path)
    os.chown(path, -1, min(groups))
    path.chmod(0o640)
    client.save_to_json_file(path)
    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (min(groups), 0o640)


def test_every_table_is_made_when_the_database_is_set_up(storage):
    BatchClient(storage).configure_experiment([choice("arm", ["A", "B"])], name="e")
    engine = sa.create_engine(storage.url, poolclass=sa.NullPool)
    assert {"ax_rho_revision", "ax_rho_part"} <= set(sa.inspect(engine).get_table_names())
