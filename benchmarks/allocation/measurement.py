"""What it costs in regret to keep the status quo measured, and to split evenly for tiny gains.

python -m benchmarks allocation.measurement [status_quo] [negligible_gains] [--scale 0.25]
"""

from unittest.mock import patch

import numpy as np
import pandas as pd

from ax_rho import rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.comparison.problems import FixedArms, Personalization
from benchmarks.support.reporting import Bench, percent, show

PLANNERS = {"RHO": rho_strategy, "Top-Two": top_two_strategy}


def ladder(n_arms: int, batch_size: int) -> FixedArms:
    """Evenly spaced arms, of which the first is the worst."""
    means = np.linspace(0, 0.3, n_arms).tolist()
    return FixedArms(means, noise_sd=1, batches=4, batch_size=batch_size)


def regret(bench: Bench, problem, replications: int, **options) -> pd.Series:
    given = {"batches": problem.batches, **options}
    strategies = {name: f(**given) for name, f in (PLANNERS | {"Even": uniform_strategy}).items()}
    metric = "expected_regret" if "prior" in options else "regret"
    return percent(bench.compare(problem, strategies, replications), "Even", metric)


def status_quo(bench: Bench) -> None:
    rows = {}
    for n_arms, batch_size in ((4, 200), (10, 500), (30, 1500)):
        problem = ladder(n_arms, batch_size)
        rows[f"{n_arms} arms, no status quo"] = regret(bench, problem, 2000)
        rows[f"{n_arms} arms, one"] = regret(bench, problem.with_status_quo("arm_0"), 2000)
    show("Regret of the final choice, as a percentage of an even split's", rows)


def negligible_gains(bench: Bench) -> None:
    """It needs one worker: others would not see the changed constant."""
    people = Personalization(noise_variance=0.2, context_variance=0.1)
    problems = {"10 arms": (ladder(10, 2000), 2000, {})}
    problems["personalization"] = people, 400, {"features": people.features, "prior": people.prior}
    rows = {}
    for name, (problem, replications, options) in problems.items():
        rows[name] = regret(bench, problem, replications, **options)
        with (
            patch("ax_rho.allocators.rho.NEGLIGIBLE_GAIN", 0.0),
            patch("ax_rho.allocators.top_two.NEGLIGIBLE_GAIN", 0.0),
        ):
            rows[f"{name}, never even"] = regret(bench, problem, replications, **options)
    show("Regret of the final choice, as a percentage of an even split's", rows)


if __name__ == "__main__":
    Bench(__doc__).run(status_quo, negligible_gains)
