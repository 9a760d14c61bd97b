"""The power that `size_experiment` states, beside that found by running the design in a client."""

import pandas as pd

from ax_rho import rho_strategy, size_experiment, uniform_strategy
from ax_rho.comparison import guessed_effect, replicate
from benchmarks.support.reporting import Bench, show

BATCHES, STATED, RUN = 3, 1600, 600


def stated_and_found(bench, title, scenario, size):
    sizing = size_experiment(
        scenario,
        batches=[BATCHES],
        batch_sizes=[size],
        replications=bench.count(STATED),
        **bench.options,
    )
    stated, problem = sizing.table.set_index("strategy"), scenario(batches=BATCHES, batch_size=size)
    rows = {}
    for name, strategy in {"rho": rho_strategy, "uniform": uniform_strategy}.items():
        runs = (
            replicate(problem, strategy(batches=BATCHES), index, seed=1)
            for index in range(bench.count(RUN))
        )
        shown = pd.Series([run.client.estimate_winner()["difference_low"] > 0 for run in runs])
        figures = {
            "stated": stated.loc[name, ["power", "power_sem"]],
            "found": (shown.mean(), shown.sem()),
        }
        rows[name] = pd.Series(
            {k: f"{100 * x:.1f} ± {100 * e:.1f}" for k, (x, e) in figures.items()}
        )
    show(f"Power in percent: {title}, {BATCHES} batches of {size:,}", rows)


def rate(bench):
    scenario = guessed_effect(n_arms=4, rate=0.02, effect=0.013)
    stated_and_found(bench, "4 arms, a rate of 2% and a lift of 1.3 points", scenario, 4000)


def amount(bench):
    scenario = guessed_effect(n_arms=8, noise_sd=1, effect=0.2)
    stated_and_found(bench, "8 arms, a lift of 0.2 standard deviations", scenario, 1200)


if __name__ == "__main__":
    Bench(__doc__).run(rate, amount)
