"""A 99% guardrail in worlds where the model is wrong: how often it breaks, and what it costs.

python -m benchmarks limits.guardrails [breaches] [drifting_level] [uptake]
    [--scale 0.1] [--only KIND ...]

Replications take the three strategies in turn, and RHO and Top-Two both goals.
"""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from ax_rho import real_strategy, rho_strategy, top_two_strategy
from ax_rho.comparison import replicate
from ax_rho.comparison.problems import WrongModel
from benchmarks.support.reporting import Bench, show
from integration_tests.helpers import by_arm, new_client, run

STRATEGIES = [rho_strategy, top_two_strategy, real_strategy]
LEVEL_BATCHES = 6


def one_run(kind: str, guardrail: str, index: int) -> dict[str, float]:
    strategy = STRATEGIES[index % 3]
    goal = "best_arm" if index % 2 and strategy is not real_strategy else "policy"
    problem = WrongModel(kind, guardrail=guardrail, goal=goal)
    played = replicate(problem, strategy(batches=4, **problem.options), index)
    protected = (played.client.get_plans()["unprotected_share"] == 0).to_numpy().copy()
    if problem.unforeseeable_batch is not None:
        protected[problem.unforeseeable_batch] = False
    return {
        "protected": protected.sum(),
        "broken": (protected & played.batches["broken"].to_numpy(bool)).sum(),
        "advice broken": played.recommendation["broken"],
        "share": played.shares["B"].iloc[3],
        "advised": played.picked_arm == played.best_arm,
    }


def worlds(bench: Bench, guardrail: str, count: int):
    for kind in bench.args.only or WrongModel.kinds:
        jobs = (delayed(one_run)(kind, guardrail, index) for index in range(bench.count(count)))
        yield kind, pd.DataFrame(Parallel(bench.args.workers)(jobs)).astype(float)


def percent(values: pd.Series, of: pd.Series | None = None) -> str:
    """A ratio of totals over runs, with its standard error."""
    of = values * 0 + 1 if of is None else of
    if not of.sum():
        return ""
    rate = values.sum() / of.sum()
    error = (values - rate * of).std() * np.sqrt(len(values)) / of.sum()
    return f"{100 * rate:.1f} ± {100 * error:.1f}"


def breaches(bench: Bench) -> None:
    found = dict(worlds(bench, "harmful", 500))
    rows = {
        kind: pd.Series(
            {
                "runs": str(len(runs)),
                "protected batches": f"{runs['protected'].sum():.0f}",
                "broken, %": percent(runs["broken"], runs["protected"]),
                "recommendations broken, %": percent(runs["advice broken"]),
            }
        )
        for kind, runs in (found | {"all": pd.concat(found.values())}).items()
    }
    show("The best arm breaks the bound. The first batch after a change is left out", rows)


def level_run(seed: int, drift: float, wanders: bool) -> tuple[int, int, int]:
    """The bound is 9 and the noise 2. A averages 10 and B 8, and each batch has its own level."""
    shocks = np.random.default_rng([seed, 1]).normal(0, drift, LEVEL_BATCHES)
    level = 10 + (shocks.cumsum() if wanders else shocks)
    strategy = STRATEGIES[seed % 3](batches=LEVEL_BATCHES)
    client = new_client(strategy, "AB", constraints=["z >= 9"], status_quo="A", seed=seed)

    def mean(rows: pd.DataFrame) -> pd.Series:
        return level[rows["trial_index"]] - 2 * (rows["arm"] == "B")

    rows = run(
        client,
        LEVEL_BATCHES,
        2000,
        seed,
        y=by_arm(B=0.1),
        z=lambda rows, rng: rng.normal(mean(rows), 2),
    )
    protected = (client.get_plans()["unprotected_share"] == 0).to_numpy()
    broken = protected & (mean(rows).groupby(rows["trial_index"]).mean() < 9)
    return protected.sum(), broken.sum(), (broken & (level < 9)).sum()


def drifting_level(bench: Bench) -> None:
    rows = {}
    for drift, wanders in (0, False), (0.2, False), (0.4, False), (0.15, True), (0.3, True):
        jobs = (delayed(level_run)(seed, drift, wanders) for seed in range(bench.count(500)))
        columns = ["protected", "broken", "unavoidable"]
        runs = pd.DataFrame(Parallel(bench.args.workers)(jobs), columns=columns)
        cells = {
            "runs": str(len(runs)),
            "protected batches": str(runs["protected"].sum()),
            "broken, %": percent(runs["broken"], runs["protected"]),
            "of those, broken by the status quo too": str(runs["unavoidable"].sum()),
        }
        rows[f"the level {'wanders' if wanders else 'wobbles'} by {drift}"] = pd.Series(cells)
    show("An absolute bound", rows)


def uptake(bench: Bench) -> None:
    rows = {
        kind: pd.Series(
            {
                "runs": str(len(runs)),
                "B's share of batch 4, %": percent(runs["share"]),
                "best arm recommended, %": percent(runs["advised"]),
            }
        )
        for kind, runs in worlds(bench, "safe", 120)
    }
    show("Every arm is as safe as the status quo", rows)


if __name__ == "__main__":
    Bench(__doc__).run(breaches, drifting_level, uptake)
