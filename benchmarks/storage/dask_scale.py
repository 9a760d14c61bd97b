"""Run a large experiment through a local Dask cluster whose workers have capped memory.

    python -m benchmarks storage.dask_scale [--units 20000000] [--workers 2] [--strategy real]

The client process and each worker report their peak memory. A worker that passed its cap would
be restarted by Dask, which is counted.
"""

import argparse
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd

from ax_rho import BatchClient
from benchmarks.support import workload

N_BATCHES, N_ARMS, N_FEATURES, ROWS_IN_A_PARTITION = 2, 10, 20, 250_000


def units(batch: int, n_units: int) -> dd.DataFrame:
    n_parts = max(1, n_units // ROWS_IN_A_PARTITION)
    return dd.from_map(
        workload.units,
        range(batch * n_parts, (batch + 1) * n_parts),
        args=(n_units // n_parts, N_FEATURES),
        meta=workload.units(0, 0, N_FEATURES),
    )


def count_right(people: pd.DataFrame, chosen: pd.DataFrame) -> pd.Series:
    return pd.Series([np.sum((chosen["offer"] % 2 == 1) == (people["x0"] > 0))])


@contextmanager
def timed(step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{step}: {time.perf_counter() - start:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--units", type=int, default=20_000_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--strategy", choices=workload.STRATEGIES, default="rho")
    arguments = parser.parse_args()
    workload.quiet()
    size = arguments.units // N_BATCHES
    with (
        tempfile.TemporaryDirectory() as folder,
        distributed.Client(
            n_workers=arguments.workers,
            threads_per_worker=1,
            memory_limit="2GB",
            dashboard_address=None,
            host="127.0.0.1",
            silence_logs=logging.ERROR,
        ) as cluster,
    ):
        started = set(cluster.run(os.getpid).values())
        client = workload.configure(
            BatchClient(random_seed=0), batches=N_BATCHES, n_arms=N_ARMS, n_features=N_FEATURES
        )
        features = workload.feature_names(N_FEATURES)
        strategy = workload.STRATEGIES[arguments.strategy](batches=N_BATCHES, features=features)
        client.set_generation_strategy(strategy)
        client.store_rows_in(folder)
        before = workload.memory("VmRSS")
        for number in range(N_BATCHES):
            people = units(number, size)
            with timed(f"get_next_batch, {size:,} units"):
                batch = client.get_next_batch(people)
            with timed("read the assignment, simulate outcomes and save them"):
                results = dd.map_partitions(
                    workload.outcomes,
                    people,
                    batch,
                    align_dataframes=False,
                    meta={"unit_id": int, "spend": float},
                )
                results.to_parquet(f"{folder}/results{number}", write_index=False)
            with timed("attach_outcomes"):
                client.attach_outcomes(dd.read_parquet(f"{folder}/results{number}"))
        with timed("estimate_effects"):
            effects = client.estimate_effects()
        with timed(f"recommend, {size:,} people"):
            right = (
                dd.map_partitions(
                    count_right, people, client.recommend(people), align_dataframes=False
                )
                .sum()
                .compute()
            )
        peaks = cluster.run(workload.memory, "VmHWM").values()
        print(f"units analysed: {effects['n_units'].sum():,}")
        print(f"people recommended an arm that is best for them: {right / size:.2%}")
        print(f"workers' peak memory: {', '.join(f'{peak / 1e9:.2f} GB' for peak in peaks)}")
        print(f"workers restarted: {len(set(cluster.run(os.getpid).values()) - started)}")
        print(f"client's peak above its start: {(workload.memory('VmHWM') - before) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
