"""Continuous spaces beside Ax's BoTorch strategy: noisy batches, a guardrail, and no noise."""

import warnings

import pandas as pd

from ax_rho import real_strategy, rho_strategy, top_two_strategy
from ax_rho.comparison import ax_rivals, compare
from ax_rho.comparison.problems import Landscape
from benchmarks.support.reporting import Bench, show

SHAPES = [("branin", 2), ("smooth", 4), ("hartmann6", 6), ("smooth", 8)]
NOISES = 0.05, 0.175
SEED = 1  # The defaults were chosen on seed 0.


def quick_botorch(problem):
    """Ax's strategy with 3 restarts of its optimiser in place of 20."""
    strategy = ax_rivals(problem)["botorch"]
    optimiser = {"num_restarts": 3, "raw_samples": 128, "options": {"maxiter": 30}}
    options = {"model_gen_options": {"optimizer_kwargs": optimiser}}
    strategy.nodes_by_name["MBM"].generator_specs[0].generator_gen_kwargs = options
    return strategy


def rows(bench, strategies):
    """A row for each (problems, a function from one to a strategy, replications), by name."""
    table = {}
    for name, (problems, make, count) in strategies.items():
        if bench.args.only and name not in bench.args.only:
            continue
        runs = pd.concat(
            compare(p, {name: make(p)}, bench.count(count), seed=SEED, **bench.options).runs
            for p in problems
        )
        columns = runs.columns.intersection(["regret", "own_violation", "violations", "seconds"])
        means = runs.groupby("replication")[columns].mean()
        cells = means.apply(lambda x: f"{x.mean():.3g} ± {x.sem():.2g}")
        table[f"{name}, {len(runs)} runs"] = cells
    return table


def rho(**options):
    return lambda problem: rho_strategy(batches=problem.batches, **options)


def batches(bench):
    def cells(**options):
        return [Landscape(s, dimensions=d, noise=n, **options) for s, d in SHAPES for n in NOISES]

    strategies = {
        "rho": (cells(), rho(), 16),
        "rho, any number": (cells(arms=None), rho(), 8),
        "top_two": (cells(), lambda _: top_two_strategy(), 8),
        "real": (cells(), lambda _: real_strategy(batches=4), 8),
        "sobol": (cells(), lambda problem: ax_rivals(problem)["sobol"], 8),
        "botorch": (cells(), quick_botorch, 5),
        "ax_default": (cells(), lambda problem: ax_rivals(problem)["botorch"], 2),
    }
    show("Four batches of 16 arms, with a level that drifts", rows(bench, strategies))


def guardrail(bench):
    def cells(**options):
        options |= {"drift": 0, "guardrail": True}
        return [Landscape(dimensions=d, noise=n, **options) for d in (4, 8) for n in NOISES]

    strategies = {
        "rho": (cells(), rho(), 16),
        "on_evidence": (cells(), rho(protect="on_evidence"), 16),
        "botorch": (cells(), quick_botorch, 6),
    }
    show("The same with a relative guardrail, and no drift", rows(bench, strategies))


def no_noise(bench):
    for shape, trials in (("booth", 20), ("branin", 25), ("hartmann6", 40)):
        problems = [Landscape(shape, batches=trials, arms=1, noise=0, drift=0)]
        strategies = {
            "rho": (problems, rho(), 12),
            "botorch": (problems, lambda problem: ax_rivals(problem)["botorch"], 3),
        }
        show(f"{trials} one-arm trials of {shape}", rows(bench, strategies))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # BoTorch warns whenever its optimiser starts again.
    Bench(__doc__).run(batches, guardrail, no_noise)
