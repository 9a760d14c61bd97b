"""Random tables go through assignment, each store, the log and back, and arrive as they left."""

import dask
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, uniform_strategy
from ax_rho.data.tables.ids import keys_of
from integration_tests.helpers import new_client
from integration_tests.random_tables import ENGINES, FEATURES, IDS, cells, random_people

SIZE = 400


def two_batches(people, engine, folder):
    """B suits those who are high in the first feature. Returns the client and the arms given."""
    features = list(people.high)
    client = new_client(uniform_strategy(features=features), "AB", name="e")
    if folder is not None:
        client.store_rows_in(folder)
    arms = []
    for rows in (slice(SIZE // 2), slice(SIZE // 2, SIZE)):
        (batch,) = dask.compute(client.get_next_batch(people.table(engine, rows)))
        assert cells(batch["unit_id"]) == people.values["unit_id"][rows]
        gain = np.where(people.high[features[0]][rows], 1, -1) * (batch["arm"] == "B")
        client.attach_outcomes(batch[["unit_id"]].assign(y=gain + np.sin(np.arange(SIZE // 2)) / 4))
        arms += batch["arm"].tolist()
    return client, arms


def in_order(table, people):
    """Dask's rows are stored in another order."""
    ids = keys_of(pd.Series(people.values["unit_id"], dtype=object))
    return table.set_axis(keys_of(table["unit_id"])).loc[ids].reset_index(drop=True)


def assert_same_values(table, people, but=()):
    table = in_order(table, people)
    for name in people.values.keys() - set(but):
        assert cells(table[name]) == people.values[name], name


def check(seed, engine, features, id_kind, folder, storage=None):
    people = random_people(np.random.default_rng(seed), SIZE, features, id_kind)
    client, arms = two_batches(
        people, engine, folder / "rows" if seed % 2 or engine == "dask" else None
    )
    chosen = client.recommend(people.table("pandas"))
    client.save_to_json_file(folder / "e.json")
    client = BatchClient.load_from_json_file(folder / "e.json", storage)
    client = client if storage is None else BatchClient.load_from_database("e", storage)

    assigned = in_order(client.get_assignments(), people)
    assert (cells(assigned["unit_id"]), cells(assigned["arm"])) == (people.values["unit_id"], arms)
    assert_same_values(client.get_log(), people)
    assert_frame_equal(
        dask.compute(client.recommend(people.table(engine)))[0][["arm"]], chosen[["arm"]]
    )
    client.export_log(folder / "log.parquet")
    client.export_log(folder / "log.csv")
    written = pd.read_parquet(folder / "log.parquet")
    # Parquet has no type for some ids, which are then text with the same keys.
    assert_same_values(written, people, but=["unit_id"] * (people.kinds["unit_id"].arrow is None))

    as_text = {name: str for name, kind in people.kinds.items() if kind.is_category}
    from_text = pd.read_csv(folder / "log.csv", dtype=as_text | {"unit_id": str})
    for log in (written, from_text):
        again = new_client(uniform_strategy(features=list(people.high)), "AB")
        again.attach_log(log)
        assert cells(in_order(again.get_assignments(), people)["arm"]) == arms
        kinds = [[f.is_number for f in c._snapshot().encoding.features] for c in (again, client)]
        assert kinds == [[not people.kinds[name].is_category for name in people.high]] * 2


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("third", range(3))
def test_every_type_survives_in_every_engine(engine, third, tmp_path):
    seed = 3 * ENGINES.index(engine) + third
    features = np.random.default_rng(seed).permutation(list(FEATURES)[third::3]).tolist()
    ids = [name for name, kind in IDS.items() if kind.arrow is not None or engine == "pandas"]
    check(seed, engine, features, ids[-1 - seed % len(ids)], tmp_path)


def test_every_type_survives_a_database(storage, tmp_path):
    check(100, "pandas", list(FEATURES), "hash", tmp_path, storage)
