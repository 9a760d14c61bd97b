"""Wall-clock speed of generating a batch beside BoTorch, and of compare's fast path beside Ax's."""

import logging
import warnings
from functools import partial

import numpy as np
import pandas as pd
from ax.api.utils.generation_strategy_dispatch import choose_generation_strategy
from ax.api.utils.structs import GenerationStrategyDispatchStruct

from ax_rho import rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.ax_bridge.node import BatchNode
from ax_rho.comparison import ax_rivals, compare
from ax_rho.comparison.ax_path import client_for
from ax_rho.comparison.problems import Personalization
from benchmarks.support.timing import seconds


def third_batch_seconds(problem, strategy, seed):
    """Every strategy takes over the same experiment, after two even batches."""
    world = problem.world(np.random.default_rng(seed))
    node = strategy.current_node
    features = node.settings.features if isinstance(node, BatchNode) else ()
    client = client_for(problem, uniform_strategy(features=features), seed)
    for batch in range(3):
        units = pd.DataFrame(world.next_batch().features)
        units["unit_id"] = units.index + batch * len(units)
        if batch < 2:
            arms = pd.Index(problem.arms).get_indexer(client.get_next_batch(units)["arm"])
            client.attach_outcomes(units.assign(outcome=world.observe(arms)))
    client.set_generation_strategy(strategy.clone_reset())
    return seconds(lambda: client.get_next_batch(units))


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    problem = Personalization()
    default = GenerationStrategyDispatchStruct(
        initialization_budget=0, initialize_with_center=False
    )
    botorch = choose_generation_strategy(default)
    # With every arm tried, its check for repeats would retry five times, then fall back on Sobol.
    botorch.current_node.should_deduplicate = False
    tuned = ax_rivals(10)["botorch"]
    strategies = {
        "RHO, 5 features": rho_strategy(batches=8, features=problem.features),
        "RHO, no features": rho_strategy(batches=8),
        "BoTorch, Ax's default": botorch,
        "BoTorch, as in ax_rivals": type(tuned)(nodes=[tuned.nodes_by_name["botorch"]]),
    }
    times = {
        name: np.median([third_batch_seconds(problem, strategy, seed) for seed in range(3)])
        for name, strategy in strategies.items()
    }
    for name, value in times.items():
        ratio = times["BoTorch, Ax's default"] / value
        print(f"One batch, {name}: {value * 1000:.0f} ms, {ratio:.1f} times as fast as the default")

    told = {"features": problem.features, "prior": problem.prior}
    pair = {"RHO": rho_strategy(batches=10, **told), "Top-Two": top_two_strategy(**told)}
    for name, strategy in pair.items():
        run = partial(compare, problem, {name: strategy}, progress=False)
        one = seconds(partial(run, 8, fast=False, workers=1)) / 8
        thousand = seconds(partial(run, 1000))
        print(
            f"{name}: one replication through Ax {one:.2f} s; 1,000 on the fast path, "
            f"on all cores, {thousand:.0f} s: {thousand / one:.0f} times as long"
        )


if __name__ == "__main__":
    main()
