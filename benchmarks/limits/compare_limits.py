"""How much longer `compare` takes under a limit than without one, in processor time."""

import time
import timeit
from functools import partial

import numpy as np
import pandas as pd

from ax_rho import Share, rho_strategy, top_two_strategy
from ax_rho.comparison import compare
from ax_rho.comparison.problems import FixedArms, Limit, Personalization
from benchmarks.support.reporting import show

RATES = [0.10, 0.10, 0.105, 0.11, 0.12, 0.13]
COSTS = [0, 1, 1, 2, 3, 5]
PROBLEMS = {
    "6 arms, 5 batches of 200": (FixedArms(RATES, batches=5, batch_size=200), 64),
    "6 arms, 5 batches of 4,000": (FixedArms(RATES, batches=5, batch_size=4000), 64),
    "personalization": (Personalization(), 32),
}


def processor_seconds(problem, strategy, replications):
    """The least of three runs, as any one of them may hold a garbage collection."""
    run = partial(compare, problem, {"timed": strategy}, replications, workers=1, progress=False)
    return min(timeit.repeat(run, timer=time.process_time, number=1, repeat=3))


def limited(problem):
    yield "a least share", problem, {"shares": [Share(least=0.05)]}
    yield "a control share", problem.with_status_quo("arm_0"), {"control_share": 0.2}
    yield "a capacity", problem, {"capacity": {"arm_5": problem.batch_sizes[0] // 8}}
    costs = np.resize(COSTS, len(problem.arms)).tolist()
    prices = pd.DataFrame({"arm": problem.arms, "cost": costs})
    yield "a budget", problem.with_limits(Limit("cost", costs, "<=", 2.5)), {"arms": prices}


def main():
    processor_seconds(FixedArms(RATES, batches=2, batch_size=50), rho_strategy(batches=2), 2)
    rows = {}
    for title, (problem, count) in PROBLEMS.items():
        told = {"batches": problem.batches, "features": problem.features, "prior": problem.prior}
        for name, strategy in {"RHO": rho_strategy, "Top-Two": top_two_strategy}.items():
            free = processor_seconds(problem, strategy(**told), count)
            ratios = {
                limit: processor_seconds(bounded, strategy(**told, **options), count) / free
                for limit, bounded, options in limited(problem)
            }
            rows[f"{title}, {name}"] = pd.Series(ratios).map("{:.1f}".format)
    show("Time under each limit, as a multiple of that with none", rows)


if __name__ == "__main__":
    main()
