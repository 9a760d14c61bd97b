"""How time and memory grow with a batch's size, and with the number of earlier batches.

    python -m benchmarks storage.storage_scale size      # 1,000,000 units against 100,000
    python -m benchmarks storage.storage_scale history   # the 50th batch against the 5th

Times are wall-clock, with CPU time beside them for use on a busy machine.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
from ax.api.configs import StorageConfig

from ax_rho import BatchClient
from benchmarks.support import workload

N_ARMS, N_FEATURES = 10, 20
STORES = ("json", "sqlite", "parquet")


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def new_client(storage: StorageConfig | None, batches: int) -> BatchClient:
    client = BatchClient(storage_config=storage, random_seed=0)
    return workload.configure(client, batches=batches, n_arms=N_ARMS, n_features=N_FEATURES)


def one_round(
    client: BatchClient, number: int, n_units: int, n_features: int = N_FEATURES
) -> np.ndarray:
    """Wall and CPU seconds of assigning and attaching, without making the input."""
    people = workload.units(number, n_units, n_features)
    start = clocks()
    batch = client.get_next_batch(people)
    spent = clocks() - start
    results = workload.outcomes(people, batch)
    start = clocks()
    client.attach_outcomes(results)
    return spent + clocks() - start


def through_storage(store: str, n_units: int) -> list[float]:
    """Wall and CPU seconds, and peak bytes above the input, to assign, attach, save and load."""
    workload.quiet()
    with tempfile.TemporaryDirectory() as folder:
        storage = None if store == "json" else StorageConfig(url=f"sqlite:///{folder}/ax.db")
        client = new_client(storage, batches=3)
        if store == "parquet":
            client.store_rows_in(Path(folder, "rows"))
        # A first batch gives evidence, so that each unit of the second has its own probabilities.
        one_round(client, 0, 10_000)
        floor = workload.memory("VmRSS") + workload.units(1, n_units, N_FEATURES).size * 8
        spent = one_round(client, 1, n_units)
        start = clocks()
        if storage is None:
            client.save_to_json_file(Path(folder, "run.json"))
            loaded = BatchClient.load_from_json_file(Path(folder, "run.json"))
        else:
            loaded = BatchClient.load_from_database(workload.NAME, storage)
        spent += clocks() - start
        assert loaded.get_plans()["n_units"].iloc[-1] == n_units
        return [*spent, workload.memory("VmHWM") - floor]


def in_new_process(store: str, n_units: int) -> list[float]:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(through_storage, (store, n_units))


def mean_and_error(values: np.ndarray) -> str:
    return f"{values.mean():.2f} +- {values.std(ddof=1) / len(values) ** 0.5:.2f}"


def size(repeats: int) -> None:
    print("store | seconds for 100,000 | for 1,000,000 | ratio | CPU ratio | GB above the input")
    for store in STORES:
        runs = [[in_new_process(store, n) for n in (10**5, 10**6)] for _ in range(repeats)]
        small, large = np.array(runs).transpose(1, 2, 0)
        cells = [small[0], large[0], large[0] / small[0], large[1] / small[1]]
        print(store, *map(mean_and_error, cells), f"{large[2].max() / 1e9:.2f}", sep=" | ")


def history(repeats: int, n_units: int) -> None:
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            client = new_client(StorageConfig(url=f"sqlite:///{folder}/ax.db"), batches=60)
            runs.append([one_round(client, number, n_units) for number in range(52)])
    # Each is the median of five batches around it, as one alone is noisy.
    early, late = (np.median(np.array(runs)[:, at - 3 : at + 2], axis=1).T for at in (5, 50))
    print("clock | ms for batch 5 | for batch 50 | ratio")
    for clock, first, last in zip(("wall", "CPU"), early, late, strict=True):
        print(clock, *map(mean_and_error, [1e3 * first, 1e3 * last, last / first]), sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["size", "history"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--units", type=int, default=10_000, help="in each batch of `history`")
    arguments = parser.parse_args()
    workload.quiet()
    if arguments.study == "size":
        size(arguments.repeats)
    else:
        history(arguments.repeats, arguments.units)


if __name__ == "__main__":
    main()
