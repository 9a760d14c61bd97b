"""Intervals and winners where the model is wrong, beside an even split with plain means.

    python -m benchmarks intervals.coverage_worlds [--runs 500] [--strategies rho] [--worlds NAME]

Every run goes through `BatchClient` with default settings, in the worlds of `WrongModel`. Figures
are percentages, with standard errors:

    covered       means and differences in rows marked "ok" whose interval holds
    ok            rows marked "ok", and the same for the two arms with the highest estimates
    right         runs that pick the arm that is best from now on; "even split" is the same for
                  plain means on the same people, and "gain" the paired difference
    sure, wrong   runs that give an arm over 95% of being best, and the share of those that err
"""

import argparse
import sys

import numpy as np
import pandas as pd

from ax_rho.comparison import EvenSplit, replicate
from ax_rho.comparison.problems import WrongModel
from benchmarks.support.workload import STRATEGIES

SURE = 0.95
Counts = dict[str, tuple[float, float]]  # each figure as a count, and what it is out of


def one_run(problem: WrongModel, strategy: str, index: int, seed: int) -> Counts:
    # REAL always personalises. Its winner is still the best single arm.
    options = {k: v for k, v in problem.options.items() if (strategy, k) != ("real", "goal")}
    method = STRATEGIES[strategy](batches=problem.batches, **options)
    run = replicate(problem, method, index, seed=seed)
    table = run.client.estimate_effects(metrics=["outcome"], reference="A").set_index("arm")
    truth, ok = run.true_means()[table.index], table["status"] == "ok"
    means = truth.between(table["ci_low"], table["ci_high"])[ok]
    differences = (truth - truth["A"]).between(table["difference_low"], table["difference_high"])
    covered = pd.concat([means, differences[ok].drop("A", errors="ignore")])
    leader = run.client.get_stopping_summary().arms.iloc[0]
    right, sure = leader["arm"] == run.best_arm, leader["probability_best"] > SURE
    even = replicate(problem, EvenSplit(), index, seed=seed).picked_arm == run.best_arm
    return {
        "covered": (covered.sum(), len(covered)),
        "ok": (ok.sum(), len(ok)),
        "leaders ok": (ok[table["mean"].nlargest(2).index].sum(), 2),
        "right": (right, 1),
        "even split": (even, 1),
        "gain": (int(right) - int(even), 1),
        "sure": (sure, 1),
        "wrong": (sure and not right, sure),
    }


def percentages(runs: list[Counts]) -> dict[str, str]:
    """Each count over its total, with a standard error that takes runs as the independent draws."""
    row = {}
    for name in runs[0]:
        count, total = np.array([run[name] for run in runs], float).T
        share = count.sum() / total.sum() if total.any() else np.nan
        error = (count - share * total).std() / len(runs) ** 0.5 / max(total.mean(), 1e-300)
        row[name] = f"{100 * share:.1f} ({100 * error:.1f})"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategies", nargs="+", default=list(STRATEGIES), choices=STRATEGIES)
    parser.add_argument("--worlds", nargs="+", default=WrongModel.kinds, choices=WrongModel.kinds)
    parser.add_argument("--status-quo", action="store_true", help="make arm A the status quo")
    options = parser.parse_args()
    rows = []
    for strategy in options.strategies:
        runs = {}
        for kind in options.worlds:
            problem = WrongModel(kind, status_quo=options.status_quo)
            runs[kind] = [one_run(problem, strategy, i, options.seed) for i in range(options.runs)]
            print(strategy, kind, *percentages(runs[kind]).values(), file=sys.stderr)
        runs["all"] = [run for found in runs.values() for run in found]
        rows += [{"strategy": strategy, "world": kind} | percentages(runs[kind]) for kind in runs]
    print(pd.DataFrame(rows).to_markdown(index=False))


if __name__ == "__main__":
    main()
