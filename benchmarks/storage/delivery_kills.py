"""Kill `run_trials` at random moments, and check what people were sent against the database.

    python -m benchmarks storage.delivery_kills [--kills 200] [--url DATABASE_URL]

The job resumes from the database and runs to the horizon. Each time it asks for a batch, a few
people are missing, as in a live table. So a batch drawn twice would not come
out the same by the seed alone.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from ax.core.base_trial import BaseTrial

from ax_rho import UnitMetric, UnitRunner
from benchmarks.storage.kills import Home, run_until_killed
from benchmarks.support import workload

N_BATCHES, N_UNITS, N_ARMS, N_FEATURES = 4, 400, 3, 2
SENT = ["unit_id", "trial_index", "offer"]


class Outbox(UnitRunner):
    """Delivers a batch in four lots, each a file that appears whole or not at all."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def get_units(self, batch_number: int) -> pd.DataFrame:
        people = workload.units(batch_number, N_UNITS, N_FEATURES)
        return people.sample(frac=0.95, random_state=np.random.default_rng())

    def deliver(self, trial: BaseTrial, assignment: pd.DataFrame) -> None:
        for lot in np.array_split(assignment[SENT].to_numpy("int64"), 4):
            time.sleep(0.01)
            draft = Path(self.folder, "draft")
            lot.tofile(draft)
            draft.rename(Path(self.folder, f"{time.time_ns()}.sent"))


class Spend(UnitMetric):
    def get_outcomes(self, trial: BaseTrial, assignment: pd.DataFrame) -> pd.DataFrame:
        return workload.outcomes(assignment.assign(x0=1.0), assignment)


def job(home: Home, report: object = None) -> None:
    client = workload.configure(
        home.open(), name=home.name, batches=N_BATCHES, n_arms=N_ARMS, n_features=N_FEATURES
    )
    if client.experiment.runner is None:
        client.configure_metrics([Spend("spend")])
        client.configure_runner(Outbox(str(home.folder)))
    client.run_trials(N_BATCHES + 1, initial_seconds_between_polls=0)


def sent(home: Home) -> pd.DataFrame:
    lots = [np.fromfile(path, "int64") for path in home.folder.glob("*.sent")]
    return pd.DataFrame(np.concatenate([[], *lots]).reshape(-1, 3).astype("int64"), columns=SENT)


def check(home: Home, tally: Counter, *, finished: bool) -> None:
    if (delivered := sent(home).drop_duplicates()).empty:
        return
    client = home.open()
    stored = client.get_assignments()[SENT].astype("int64")
    tally["delivered but not in the database"] += len(delivered) - len(delivered.merge(stored))
    trials = client.experiment.trials.values()
    tally["killed between commit and end of delivery"] += any(t.status.is_candidate for t in trials)
    if finished:
        arms = delivered.groupby("unit_id")["offer"].nunique()
        tally["people"] += len(arms)
        tally["people delivered two arms"] += int((arms > 1).sum())
        tally["stored but never delivered"] += len(stored) - len(delivered.merge(stored))
        tally["batches not completed"] += N_BATCHES - sum(t.status.is_completed for t in trials)


def study(n_kills: int, folder: Path, url: str, seed: int = 0) -> Counter:
    rng, tally = random.Random(seed), Counter()

    def new_home() -> Home:
        name = f"deliveries {time.time_ns()}"
        (folder / name).mkdir()
        return Home(name, folder / name, url, False)

    for _ in ("warm-up", "timed"):
        start = time.perf_counter()
        job(new_home())
        seconds_a_batch = (time.perf_counter() - start) / N_BATCHES
    while tally["kills"] < n_kills:
        home, ending, patience = new_home(), None, 2.0
        tally["experiments"] += 1
        while ending != "finished":
            seconds = rng.uniform(0, patience * seconds_a_batch)
            _, ending = run_until_killed(
                home, partial(job, home), seconds if tally["kills"] < n_kills else 600
            )
            patience *= 1.1  # On a machine that has become busy, the job must still finish.
            tally["kills"] += ending != "finished"
            tally[ending] += 1
            check(home, tally, finished=ending == "finished")
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--url", help="a scratch database; by default, a temporary SQLite file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    workload.quiet()
    with tempfile.TemporaryDirectory() as folder:
        url = arguments.url or f"sqlite:///{folder}/kills.db"
        tally = study(arguments.kills, Path(folder), url)
    for name, count in sorted(tally.items()):
        print(f"{name}: {count}")


if __name__ == "__main__":
    main()
