"""Ax's own bandit problem (30 arms, 3 trials): the true regret of the arm that is picked."""

import logging

import pandas as pd
from ax.benchmark.benchmark import benchmark_replication
from ax.benchmark.problems.synthetic.bandit import get_bandit_problem

from ax_rho import BatchClient, rho_strategy
from ax_rho.comparison import ax_rivals, benchmark_method
from benchmarks.support.reporting import Bench, show

N_ARMS, N_TRIALS = 30, 3


def scores(bench):
    logging.disable(logging.WARNING)
    problem = get_bandit_problem(N_ARMS, N_TRIALS)
    strategies = {
        "rho": rho_strategy(batches=N_TRIALS),
        "eb_thompson": ax_rivals(N_ARMS)["eb_thompson"],
    }
    rows = {}
    for name, strategy in strategies.items():
        runs = []
        for seed in range(bench.count(150 if name == "rho" else 50)):
            method = benchmark_method(strategy, n_arms=N_ARMS)
            result = benchmark_replication(problem, method, seed=seed)
            client = BatchClient()
            client.set_experiment(result.experiment)
            # An arm's value is its regret. The parameter is unordered, so no strategy can see that.
            runs.append((result.inference_trace[-1], client.get_best_parameterization()[0]["x0"]))
        table = pd.DataFrame(runs, columns=["ax.benchmark's score", "all three trials' data"])
        rows[f"{name}, {len(runs)} runs"] = table.apply(lambda x: f"{x.mean():.2f} ± {x.sem():.2f}")
    show("Regret on Ax's bandit problem", rows)


if __name__ == "__main__":
    Bench(__doc__).run(scores)
