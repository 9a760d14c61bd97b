"""The project folder of each stored format opens whole, wherever it is unpacked, and goes on."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest
from ax.api.configs import StorageConfig
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, BatchPolicy
from integration_tests.storage.project import CATALOGUE, EXPERIMENTS, logged, outcomes, people

FORMATS = Path(__file__).with_name("formats")
SAMPLES = [
    (version, name)
    for version in sorted(folder.name for folder in FORMATS.iterdir())
    for name in EXPERIMENTS
    if (version, name) != ("1", "catalogue")
]
pytestmark = [
    pytest.mark.parametrize(("version", "name"), SAMPLES),
    pytest.mark.filterwarnings("ignore:These columns of the outcomes table are not metrics"),
]


@pytest.fixture
def folder(version, tmp_path):
    with tarfile.open(FORMATS / version / "project.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path


def from_database(folder, name):
    return BatchClient.load_from_database(name, StorageConfig(url=f"sqlite:///{folder}/ax.db"))


def assert_same_cells(found, path):
    expected = pd.read_csv(path, dtype={"arm_name": str})
    assert_frame_equal(
        found[expected.columns], expected, check_dtype=False, check_categorical=False, atol=1e-6
    )


def test_an_experiment_opens_whole_and_goes_on_within_its_limits(folder, name):
    from_file = BatchClient.load_from_json_file(folder / f"{name}.json")
    client = from_database(folder, name)
    for loaded in (from_file, client):
        assert_same_cells(logged(loaded), folder / f"{name}.log.csv")
    assert_same_cells(client.get_policy().probabilities(people(7)), folder / f"{name}.policy.csv")

    retried = client.add_units(people(3), key="more")
    added = client.add_units(people(4))
    assert_frame_equal(added, from_file.add_units(people(4)), check_exact=True)
    client.attach_outcomes(pd.concat([outcomes(people(3), retried), outcomes(people(4), added)]))
    client.close_batch()
    client = from_database(folder, name)
    following = client.get_next_batch(people(5))
    assert client.get_assignments().groupby("trial_index").size().tolist() == [120, 120, 360, 120]
    assert "G" not in {*added["arm"], *following["arm"]}

    rows = following.join(people(5).drop(columns="unit_id")).merge(CATALOGUE)
    if name == "guarded":
        assert rows["cost"].mean() <= 1.2
        assert rows.query("arm == 'C'")["adult"].all()
    if name == "clusters":
        assert (rows.groupby("home")["arm"].nunique() == 1).all()
        assert client.get_assignments().merge(CATALOGUE)["cost"].sum() <= 600
    if name == "catalogue":
        assert (rows["cost"] + 2 * rows["weight"]).mean() <= 3
    if name == "formula":
        assert rows.query("arm == 'B'")["postage"].sum() <= 0.05 * len(rows) + 1e-9


def test_an_exported_policy_gives_the_same_probabilities(folder, name):
    policy = BatchPolicy.load(folder / f"{name}.policy.json")
    assert_same_cells(policy.probabilities(people(7)), folder / f"{name}.policy.csv")
