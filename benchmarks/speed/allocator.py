"""The allocators beside MABWiser's LinTS, and at the largest sizes that they accept.

    python -m benchmarks speed.allocator [many_arms] [rho_rounds] [largest] [devices]

`devices` needs a GPU. `--scale` multiplies the units of `many_arms` and `devices`.
"""

import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import torch
from ax.api.configs import ChoiceParameterConfig
from mabwiser.mab import MAB, LearningPolicy

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy
from benchmarks.speed.round import mabwiser_round, our_round
from benchmarks.support import workload
from benchmarks.support.reporting import Bench, show
from benchmarks.support.timing import seconds

STRATEGIES = {"RHO": rho_strategy, "Top-Two": top_two_strategy, "REAL": real_strategy}
FIRST_BATCH = 20_000
CAP = 6 * 10**9  # bytes that a process of `largest` may allocate


def started(name: str, n_arms: int, n_features: int, n_units: int, **options) -> BatchClient:
    """A client with one batch behind it."""
    client = workload.configure(BatchClient(random_seed=0), batches=8, n_arms=n_arms, n_features=0)
    features = workload.feature_names(n_features)
    client.set_generation_strategy(STRATEGIES[name](batches=8, features=features, **options))
    our_round(client, workload.units(999, n_units, n_features))
    return client


def started_peer(n_arms: int, n_features: int, n_units: int) -> MAB:
    people, arms = workload.units(999, n_units, n_features), np.arange(n_units) % n_arms
    rewards = workload.outcomes(people, pd.DataFrame({"offer": arms}))["spend"].to_numpy()
    bandit = MAB(list(range(n_arms)), LearningPolicy.LinTS(alpha=1.0), seed=0)
    bandit.fit(arms, rewards, people.drop(columns="unit_id").to_numpy())
    return bandit


def many_arms(bench: Bench) -> None:
    rows, n_units = {}, bench.count(200_000)
    for n_features in (6, 15):
        people = workload.units(1000, n_units, n_features)
        bandit, contexts = (
            started_peer(150, n_features, FIRST_BATCH),
            people.iloc[:, :-1].to_numpy(),
        )
        peer = seconds(lambda: bandit.predict(contexts))  # noqa: B023
        row = {"MABWiser, s": f"{peer:.2f}"}
        for name in ("Top-Two", "REAL"):
            client = started(name, 150, n_features, FIRST_BATCH)
            ours = seconds(lambda: client.get_next_batch(people))  # noqa: B023
            row |= {f"{name}, s": f"{ours:.2f}", f"MABWiser / {name}": f"{peer / ours:.1f}"}
        rows[f"{n_features} features"] = pd.Series(row)
    show(f"Fit, assign and log {n_units:,} units over 150 arms, beside `predict` (target: 2)", rows)


def rho_rounds(bench: Bench) -> None:
    rows = {}
    for n_units, n_arms, n_features in ((120_000, 12, 17), (700, 8, 14)):
        ours, theirs = [], []
        for run in range(bench.count(5)):
            client = started("RHO", n_arms, n_features, n_units)
            bandit = started_peer(n_arms, n_features, n_units)
            for part in range(6):
                people = workload.units(6 * run + part, n_units, n_features)
                ours.append(sum(our_round(client, people)))
                theirs.append(mabwiser_round(bandit, people))
        rho, peer = statistics.median(ours), statistics.median(theirs)
        rows[f"{n_units:,} units, {n_arms} arms, {n_features} features"] = pd.Series(
            {
                "RHO, ms": f"{1e3 * rho:.1f}",
                "MABWiser, ms": f"{1e3 * peer:.1f}",
                "MABWiser / RHO": f"{peer / rho:.2f}",
            }
        )
    show("Assign, then attach: median of five runs of six rounds (targets: 2, 0.1)", rows)


def _second_batch(name: str, n_units: int, n_arms: int, n_features: int) -> pd.Series:
    workload.quiet()
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    sizes = {"offer": min(n_arms, 200), "text": n_arms // 200}  # Ax allows 1,000 values each.
    choices = [
        ChoiceParameterConfig(k, list(range(n)), "int", False) for k, n in sizes.items() if n > 1
    ]
    client = BatchClient(random_seed=0)
    client.configure_experiment(parameters=choices)
    client.configure_optimization(objective="spend")
    features = workload.feature_names(n_features)
    client.set_generation_strategy(STRATEGIES[name](batches=8, features=features))
    for part in range(2):
        elapsed = sum(our_round(client, workload.units(part, n_units, max(n_features, 1))))
    return pd.Series({"s": f"{elapsed:.1f}", "peak GB": f"{workload.memory('VmHWM') / 1e9:.2f}"})


def largest(bench: Bench) -> None:
    """Each case has a process of its own, whose peak memory includes Python, torch and Ax."""
    rows = {}
    for case in [("RHO", 4000, 200, 314), *((name, 20_000, 20_000, 5) for name in STRATEGIES)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            label = "{}: {:,} units, {:,} arms, {} features".format(*case)
            rows[label] = pool.submit(_second_batch, *case).result()
    show("The second round (target: 4 GB)", rows)


def devices(bench: Bench) -> None:
    if not torch.cuda.is_available():
        print("\nThere is no GPU to compare with the processor.")
        return
    rows, people = {}, workload.units(1000, bench.count(1_000_000), 20)
    for name in STRATEGIES:
        times = {}
        for device in ("cpu", "cuda"):
            client = started(name, 200, 20, FIRST_BATCH, device=device)
            our_round(client, workload.units(0, FIRST_BATCH, 20))  # Loads the device's kernels.
            times[device] = f"{seconds(lambda: client.get_next_batch(people)):.2f}"  # noqa: B023
        rows[name] = pd.Series(times)
    show(f"Seconds for {len(people):,} units over 200 arms (target on an H100: 2)", rows)


if __name__ == "__main__":
    workload.quiet()
    Bench(__doc__).run(many_arms, rho_rounds, largest, devices)
