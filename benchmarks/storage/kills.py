"""Kill a scheduled job at random moments, and count assignments lost, changed or made twice.

    python -m benchmarks storage.kills [--kills 200] [--url DATABASE_URL | --json] [--parquet]

The job resumes from storage, repeats its last batch key, and reports each assignment as soon as
it has it, as if it had sent the emails. After each SIGKILL the stored experiment is compared
with those reports, and with a run of the same seed that was never interrupted.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import sqlalchemy as sa
import torch
from ax.api.configs import StorageConfig
from ax.exceptions.core import ObjectNotFoundError

from ax_rho import BatchClient
from benchmarks.support import workload

N_BATCHES, N_UNITS, N_ARMS, N_FEATURES = 4, 2000, 3, 3
_FORK = multiprocessing.get_context("fork")  # Starting Python afresh would take 5 s a kill.


@dataclass(frozen=True)
class Home:
    """Where one experiment is kept: a database, or else a JSON file."""

    name: str
    folder: Path
    url: str | None
    parquet: bool

    def open(self) -> BatchClient:
        storage = StorageConfig(url=self.url) if self.url else None
        try:
            if storage:
                return BatchClient.load_from_database(self.name, storage)
            return BatchClient.load_from_json_file(self.folder / f"{self.name}.json")
        except (ObjectNotFoundError, FileNotFoundError):
            return BatchClient(storage_config=storage, random_seed=0)

    def save(self, client: BatchClient) -> None:
        if not self.url:
            client.save_to_json_file(self.folder / f"{self.name}.json")


def digest(batch: pd.DataFrame) -> int:
    columns = ["unit_id", "trial_index", "arm_name", "propensity"]
    return int(pd.util.hash_pandas_object(batch[columns], index=False).sum())


def job(home: Home, first_day: int, report: Callable[[tuple[int, int]], None]) -> None:
    client = workload.configure(
        home.open(), name=home.name, batches=N_BATCHES, n_arms=N_ARMS, n_features=N_FEATURES
    )
    if home.parquet:
        client.store_rows_in(home.folder / "rows")
    for day in range(first_day, N_BATCHES):
        people = workload.units(day, N_UNITS, N_FEATURES)
        batch = client.get_next_batch(people, key=f"day {day}")
        home.save(client)
        report((day, digest(batch)))
        results = workload.outcomes(people, batch)
        for piece in (results[::2], results[1::2]):
            client.attach_outcomes(piece)
            home.save(client)


def run_until_killed(home: Home, task: Callable, seconds: float) -> tuple[list, str]:
    """What `task` reported to the function that it is given, and how it ended."""
    reports, writing = _FORK.SimpleQueue(), _FORK.RawValue("b", 0)

    def watched_job() -> None:
        def note(_connection: object, _cursor: object, statement: str, *_: object) -> None:
            writing.value |= statement.startswith(("INSERT", "UPDATE", "DELETE", "\nCREATE"))

        sa.event.listen(sa.Engine, "before_cursor_execute", note)
        sa.event.listen(sa.Pool, "checkin", lambda *_: setattr(writing, "value", 0))
        task(reports.put)

    process = _FORK.Process(target=watched_job)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode > 0:
        raise RuntimeError("The job failed by itself.")
    received = []
    while not reports.empty():
        received.append(reports.get())
    if process.exitcode == 0:
        return received, "finished"
    in_write = writing.value or any(home.folder.glob(f".{home.name}.*.tmp"))
    for draft in home.folder.glob(".*.tmp"):
        draft.unlink()
    return received, "killed in a write" if in_write else "killed elsewhere"


def stored_state(home: Home) -> tuple[list[int], list[int]]:
    """Each stored batch's digest, and its number of outcomes."""
    client = home.open()
    if client._maybe_experiment is None:
        return [], []
    batches = [client.get_assignments(trial_index=index) for index in client._experiment.trials]
    pieces = (piece for record in client._snapshot().all_batches for piece in record.parts)
    counts = [int(np.isfinite(piece.outcome("spend")).sum()) for piece in pieces]
    return [digest(batch) for batch in batches], counts


def uninterrupted(name: str) -> dict[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        reports: list[tuple[int, int]] = []
        job(Home(name, Path(folder), None, False), 0, reports.append)
    return dict(reports)


def study(n_kills: int, folder: Path, url: str | None, parquet: bool, seed: int = 0) -> Counter:
    rng, tally, prefix = random.Random(seed), Counter(), f"kills {time.time_ns()}"
    for attempt in ("warm-up", "timed"):
        start = time.perf_counter()
        job(Home(f"{prefix} {attempt}", folder, url, parquet), 0, lambda _: None)
        seconds_a_batch = (time.perf_counter() - start) / N_BATCHES

    while tally["kills"] < n_kills:
        home = Home(f"{prefix} {tally['experiments']}", folder, url, parquet)
        tally["experiments"] += 1
        reference = uninterrupted(home.name)
        sent, ending, patience = {}, None, 3.0
        while ending != "finished":
            seconds = rng.uniform(0, patience * seconds_a_batch)
            reports, ending = run_until_killed(
                home,
                partial(job, home, max(sent, default=0)),
                seconds if tally["kills"] < n_kills else 600,
            )
            # On a machine that has become busy, the job must still get somewhere.
            patience = 3.0 if len(dict(reports).keys() - sent.keys()) else 1.1 * patience
            sent.update(reports)
            stored, counts = stored_state(home)
            tally["kills"] += ending != "finished"
            tally[ending] += 1
            tally["lost"] += max(0, len(sent) - len(stored))
            tally["made twice"] += max(0, len(stored) - min(len(sent) + 1, N_BATCHES))
            seen = [*reports, *enumerate(stored[:N_BATCHES])]
            tally["changed"] += sum(value != reference[day] for day, value in seen)
            tally["partial uploads"] += sum(n not in (0, N_UNITS // 2, N_UNITS) for n in counts)
        tally["lost"] += N_BATCHES - counts.count(N_UNITS)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--url", help="a scratch database; by default, a temporary SQLite file")
    parser.add_argument("--json", action="store_true", help="save to a JSON file after each call")
    parser.add_argument("--parquet", action="store_true", help="keep the unit rows in Parquet")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    workload.quiet()
    with tempfile.TemporaryDirectory() as folder:
        url = None if arguments.json else arguments.url or f"sqlite:///{folder}/kills.db"
        tally = study(arguments.kills, Path(folder), url, arguments.parquet)
    for name, count in sorted(tally.items()):
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
