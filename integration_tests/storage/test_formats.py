"""Experiments saved in each stored format, which every later release must read.

After raising the format's number, add its files with
`python -m integration_tests.storage.test_formats`. Never regenerate those of a released format.
"""

import gzip
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from ax.api.configs import StorageConfig
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy
from ax_rho.data.batches import FORMAT
from integration_tests.helpers import by_arm, choice, outcomes_for, people, run
from integration_tests.storage.project import write_project

FOLDER = Path(__file__).with_name("formats")
OPTIONS = {"features": ["x", "age", "region"], "capacity": {"C": 30}}
STRATEGIES = {
    "rho": lambda: rho_strategy(batches=4, **OPTIONS),
    "top_two": lambda: top_two_strategy(**OPTIONS),
    "real": lambda: real_strategy(**OPTIONS),
}
SIZE, OUTCOME = 80, by_arm(B=0.5)


def test_the_current_format_has_its_samples():
    assert (FOLDER / str(FORMAT) / "project.tar.xz").exists()


def logged(client):
    probabilities = client.get_probabilities().reset_index(drop=True)
    return client.get_assignments().join(probabilities)


def write_current_format():
    """For each strategy, two finished batches and a third with half of its outcomes."""
    folder = FOLDER / str(FORMAT)
    folder.mkdir(exist_ok=True)
    write_project(folder / "project.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        for name, strategy in STRATEGIES.items():
            client = BatchClient(StorageConfig(url=f"sqlite:///{scratch}/ax.db"), random_seed=0)
            client.configure_experiment(name=name, parameters=[choice("arm", list("ABC"))])
            client.configure_optimization(objective="y")
            client.set_generation_strategy(strategy())
            run(client, 2, SIZE, y=OUTCOME)
            batch = client.get_next_batch(people(2, SIZE), key="third")
            client.attach_outcomes(outcomes_for(people(2, SIZE), batch, y=OUTCOME)[::2])
            client.save_to_json_file(f"{scratch}/run.json")
            pack(Path(scratch, "run.json").read_text(), folder / f"{name}.json.gz")
            pack(logged(client).to_csv(index=False), folder / f"{name}.csv.gz")
        with closing(sqlite3.connect(f"{scratch}/ax.db")) as database:
            pack("\n".join(database.iterdump()), folder / "sqlite.sql.gz")


def pack(text, path):
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def unpack(path):
    return gzip.decompress(path.read_bytes()).decode()


def from_json(folder, name, scratch):
    (scratch / "run.json").write_text(unpack(folder / f"{name}.json.gz"))
    return BatchClient.load_from_json_file(scratch / "run.json")


def from_sqlite(folder, name, scratch):
    with closing(sqlite3.connect(scratch / "ax.db")) as database:
        database.executescript(unpack(folder / "sqlite.sql.gz"))
    return BatchClient.load_from_database(name, StorageConfig(url=f"sqlite:///{scratch}/ax.db"))


@pytest.mark.parametrize("load", [from_json, from_sqlite])
@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("version", sorted(int(folder.name) for folder in FOLDER.iterdir()))
def test_a_saved_experiment_loads_and_goes_on(version, name, load, tmp_path):
    folder = FOLDER / str(version)
    client = load(folder, name, tmp_path)
    expected = pd.read_csv(folder / f"{name}.csv.gz", dtype={"arm_name": str})
    assert_frame_equal(logged(client), expected, check_dtype=False, check_categorical=False)

    units = people(2, SIZE)
    batch = client.get_next_batch(units, key="third")
    chances = client.get_policy().probabilities(units)
    assert chances.to_numpy() == pytest.approx(expected[chances.columns][-SIZE:], abs=1e-6)
    client.attach_outcomes(outcomes_for(units, batch, y=OUTCOME))
    run(client, [3], SIZE, y=OUTCOME)
    assert [trial.status.is_completed for trial in client.experiment.trials.values()] == [True] * 4


if __name__ == "__main__":
    write_current_format()
