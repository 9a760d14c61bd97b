"""A run on a real local cluster, whose workers are killed while they hold its tasks."""

import os
import signal

import dask
import dask.dataframe as dd
import distributed
from pandas.testing import assert_frame_equal

from ax_rho import rho_strategy
from ax_rho.batch.partitioned import table
from ax_rho.data import id_index
from integration_tests.helpers import by_arm, new_client, outcomes_for, people


class DieAfterWriting(distributed.WorkerPlugin):
    """Kills its own worker once a task has written a file of some kind, once for each kind."""

    def __init__(self, folder):
        self.folder = folder

    def transition(self, key, start, finish, **_):
        for kind in ("units", "outcomes") if start == "executing" else ():
            if any((self.folder / "rows").glob(f"{kind}-*")):
                try:
                    (self.folder / f"killed at {kind}").touch(exist_ok=False)
                except FileExistsError:
                    continue
                os.kill(os.getpid(), signal.SIGKILL)


def two_batches(folder):
    client = new_client(rho_strategy(batches=2, features=["x", "age"]))
    client.store_rows_in(folder / "rows")
    for number in range(2):
        units = people(number, 4000)
        batch = client.get_next_batch(dd.from_pandas(units, npartitions=5)).compute()
        results = outcomes_for(units, batch, y=by_arm(B=0.1))
        client.attach_outcomes(dd.from_pandas(results, npartitions=3))
    chosen = client.recommend(dd.from_pandas(units, npartitions=2)).compute()
    return client.get_assignments(), client.get_probabilities(), client.estimate_effects(), chosen


def test_killed_workers_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "ROWS_IN_A_PART", 1000)
    monkeypatch.setattr(id_index, "KEYS_IN_A_BUCKET", 3000)
    with dask.config.set(scheduler="synchronous"):
        expected = two_batches(tmp_path / "undisturbed")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.Client(n_workers=2, **options) as cluster:
        cluster.register_plugin(DieAfterWriting(tmp_path))
        found = two_batches(tmp_path)
    assert len(list(tmp_path.glob("killed at *"))) == 2
    for left, right in zip(found, expected, strict=True):
        assert_frame_equal(left, right, check_exact=True)
