"""Whether a call costs more after many earlier ones.

    python -m benchmarks speed.long_runs units                 # add_units, one at a time, on SQLite
    python -m benchmarks speed.long_runs batches [--sqlite]    # rounds of 100 units

Each figure is the median of 15 calls around the one named, in wall-clock and in CPU time.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
from ax.api.configs import StorageConfig

from ax_rho import BatchClient
from benchmarks.storage.storage_scale import clocks, one_round
from benchmarks.support import workload

N_ARMS, N_FEATURES = 5, 4
AROUND = 15


def new_client(strategy: str, folder: str | None) -> BatchClient:
    storage = None if folder is None else StorageConfig(url=f"sqlite:///{folder}/ax.db")
    client = BatchClient(storage_config=storage, random_seed=0)
    workload.configure(client, batches=1000, n_arms=N_ARMS, n_features=N_FEATURES)
    features = workload.feature_names(N_FEATURES)
    client.set_generation_strategy(workload.STRATEGIES[strategy](batches=1000, features=features))
    return client


def rounds(client: BatchClient) -> Iterator[np.ndarray]:
    return (one_round(client, number, 100, N_FEATURES) for number in itertools.count())


def single_units(client: BatchClient) -> Iterator[np.ndarray]:
    one_round(client, 0, 100, N_FEATURES)  # With evidence, each unit has its own probabilities.
    people = workload.units(1, 10_000, N_FEATURES)
    client.get_next_batch(people[-100:], expected_units=len(people))
    for row in itertools.count():
        unit, start = people[row : row + 1], clocks()
        client.add_units(unit, key=f"unit {row}")
        yield clocks() - start


def report(start: Callable[[], Iterator[np.ndarray]], early: int, late: int) -> None:
    """Time two runs in turns, so that a change in the machine's load falls on both."""
    runs = [itertools.islice(start(), max(at - AROUND // 2, 0), None) for at in (late, early)]
    last, first = np.median(list(itertools.islice(zip(*runs, strict=True), AROUND)), axis=0)
    print(f"clock | ms for call {early} | for call {late} | ratio")
    for clock, before, after in zip(("wall", "CPU"), first, last, strict=True):
        print(f"{clock} | {1e3 * before:.1f} | {1e3 * after:.1f} | {after / before:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["units", "batches"])
    parser.add_argument("--strategy", choices=workload.STRATEGIES, default="rho")
    parser.add_argument("--calls", type=int, help="by default 800 units, or 500 batches")
    parser.add_argument("--sqlite", action="store_true", help="keep the batches in a database")
    arguments = parser.parse_args()
    workload.quiet()
    one_by_one = arguments.study == "units"
    with tempfile.TemporaryDirectory() as scratch:

        def start() -> Iterator[np.ndarray]:
            folder = tempfile.mkdtemp(dir=scratch) if one_by_one or arguments.sqlite else None
            return (single_units if one_by_one else rounds)(new_client(arguments.strategy, folder))

        early, late = (1, 800) if one_by_one else (10, 500)
        report(start, early, arguments.calls or late)


if __name__ == "__main__":
    main()
