"""Several objectives on factorials: the share of the true frontier's hypervolume that is missed.

Every strategy sees the factors as Ax parameters. Ax's own starts with an even batch, and then
uses its default for several objectives: a Gaussian process with qLogNEHVI.
"""

import pandas as pd
from ax.api.configs import ChoiceParameterConfig
from ax.core.observation import ObservationFeatures
from ax.utils.common.random import with_rng_seed

from ax_rho import BatchClient, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.ax_bridge.node import BatchNode
from ax_rho.comparison import EvenSplit, Rival, ax_rivals, compare
from ax_rho.comparison.hypervolume import frontier_of
from benchmarks.allocation.factorial import Factorial
from benchmarks.support.reporting import Bench, cells, show

BATCHES, UNITS_AN_ARM, SEED = 4, 250, 2027
LEVELS = {12: [3, 4], 32: [2, 4, 4], 64: [4, 4, 4]}


class OnFactors(Rival):
    def __init__(self, strategy):
        self.strategy = strategy

    def start(self, problem, rng):
        super().start(problem, rng)
        self.arms, self.seed = pd.MultiIndex.from_frame(problem.factors), int(rng.integers(2**31))
        self.client = BatchClient(random_seed=self.seed)
        self.client.configure_experiment(
            [
                ChoiceParameterConfig(name, levels.unique().tolist(), "int", is_ordered=False)
                for name, levels in problem.factors.items()
            ]
        )
        self.client.configure_optimization(problem.objective, problem.outcome_constraints)
        self.client.set_generation_strategy(self.strategy)

    def positions(self, table):
        return self.arms.get_indexer(pd.MultiIndex.from_frame(table[self.arms.names].astype(int)))

    def assign(self, people):
        return self.positions(self.client.get_next_batch(people.reset_index(names="unit_id")))

    def learn(self, people, arms, outcomes):
        self.client.attach_outcomes(outcomes.reset_index(names="unit_id"))

    def recommend(self, people):
        raise NotImplementedError("There are several objectives.")

    def frontier(self):
        if isinstance(self.strategy.current_node, BatchNode):
            arms = [arm for arm, *_ in self.client.get_pareto_frontier()]
            return self.positions(pd.DataFrame(arms, columns=self.arms.names)).tolist()
        with with_rng_seed(self.seed):
            self.strategy.fit(self.client.experiment)
        points = map(ObservationFeatures, self.problem.factors.to_dict("records"))
        return frontier_of(self.problem, pd.DataFrame(self.strategy.adapter.predict([*points])[0]))


def problems(bench):
    for n_objectives in (2, 3):
        for n_arms, levels in LEVELS.items():
            if (name := f"{n_objectives}x{n_arms}") in (bench.args.only or [name]):
                sizes = {"batches": BATCHES, "batch_size": UNITS_AN_ARM * n_arms}
                yield (
                    name,
                    Factorial(
                        levels, n_objectives=n_objectives, effect_sd=0.1, noise_sd=1, **sizes
                    ),
                )


def table(bench, title, strategies_for, replications, baselines):
    rows = {}
    for name, problem in problems(bench):
        result = compare(
            problem, strategies_for(problem), bench.count(replications), seed=SEED, **bench.options
        )
        losses = result.table.query("metric == 'hypervolume_loss'")
        rows[name] = cells(
            losses.assign(mean=100 * losses["mean"], sem=100 * losses["sem"]),
            "mean",
            "sem",
            "{:.1f}",
        )
        for baseline in baselines:
            relative = result.relative_to(baseline, "hypervolume_loss")
            rows[name][f"rho, % of {baseline}"] = cells(
                relative, "percent", "percent_sem", "{:.0f}"
            )["rho"]
    show(f"{title}: hypervolume lost, in percent, by objectives x arms", rows)


def even(bench):
    ours = {"even": uniform_strategy, "rho": rho_strategy, "top_two": top_two_strategy}
    strategies = {name: OnFactors(make(batches=BATCHES)) for name, make in ours.items()}
    table(
        bench,
        "Beside an even split",
        lambda _: {"plain": EvenSplit()} | strategies,
        80,
        ["plain", "even"],
    )


def ax(bench):
    def strategies(problem):
        botorch = ax_rivals(len(problem.arms))["botorch"]
        return {"ax": OnFactors(botorch), "rho": OnFactors(rho_strategy(batches=BATCHES))}

    table(bench, "Beside Ax", strategies, 6, ["ax"])


if __name__ == "__main__":
    Bench(__doc__).run(even, ax)
