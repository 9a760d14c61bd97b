"""Runs any generation strategy through real Ax batch trials, one replication at a time."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig
from ax.core.data import Data
from ax.core.generator_run import GeneratorRun
from ax.exceptions.core import OptimizationComplete
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.utils.common.random import with_rng_seed
from linear_operator.utils.warnings import NumericalWarning

from ax_rho.ax_bridge.node import BatchNode, generate_weights
from ax_rho.client import BatchClient
from ax_rho.comparison.arena import Arena, seed_for, stream
from ax_rho.comparison.problems.base import OUTCOME, PARAMETER, Problem, Units
from ax_rho.strategies import uniform_strategy

CHUNK_SIZE = 4
# Ax's generators draw from global random state, which an executor's threads would share.
_GLOBAL_STATE = threading.Lock()


def run(
    problem: Problem, strategy: GenerationStrategy, seed: int, replications: range
) -> pd.DataFrame:
    with _GLOBAL_STATE, _quiet():
        runs = [_Replication(problem, strategy, seed, index).run() for index in replications]
    return pd.concat(runs, ignore_index=True)


def client_for(problem: Problem, strategy: GenerationStrategy, seed: int) -> BatchClient:
    """A client whose experiment has the problem's arms, objective and limits."""
    client = BatchClient(random_seed=seed)
    arms = ChoiceParameterConfig(PARAMETER, list(problem.arms), "str", is_ordered=False)
    client.configure_experiment(parameters=[arms])
    client.configure_optimization(
        objective=f"-{OUTCOME}" if problem.minimize else OUTCOME,
        outcome_constraints=[f"{x.metric} {x.op} {x.bound}" for x in problem.limits],
    )
    # Left to its defaults, the client would keep the limits on behalf of Ax's own strategies.
    client.set_generation_strategy(uniform_strategy(protect=False))
    client.set_generation_strategy(strategy)
    return client


class _Replication:
    def __init__(
        self, problem: Problem, strategy: GenerationStrategy, seed: int, index: int
    ) -> None:
        self.problem, self.strategy = problem, strategy.clone_reset()
        self.arena = Arena(problem, seed, range(index, index + 1))
        self.seed = seed_for(seed, index, "ax") % 2**32
        self.client = client_for(problem, self.strategy, self.seed)
        self.arms = pd.Index(problem.arms)
        self.limit_noise = stream(seed, index, "limits")

    def run(self) -> pd.DataFrame:
        reads_units = any(isinstance(node, BatchNode) for node in self.strategy._nodes)
        first_id = 0
        with with_rng_seed(self.seed):
            for size in self.problem.batch_sizes:
                (units,) = self.arena.arrive()
                if self.problem.by_totals and not reads_units:
                    self._run_totals()
                else:
                    self._run_units(_table(units, first_id))
                first_id += size
            (population,) = self.arena.populations
            own = self.arms.get_indexer(self._recommended(population))
        return self.arena.score(np.broadcast_to(own, (1, len(population.means))))

    def _run_units(self, units: pd.DataFrame) -> None:
        with self.arena.timed():
            arms = self.arms.get_indexer(self.client.get_next_batch(units)[PARAMETER])
        metrics = {OUTCOME: self.arena.play(arms[None])[0]}
        for limit in self.problem.limits:
            noise = limit.noise_sd * self.limit_noise.standard_normal(len(arms))
            metrics[limit.metric] = np.asarray(limit.means)[arms] + noise
        with self.arena.timed():
            self.client.attach_outcomes(units[["unit_id"]].assign(**metrics))

    def _run_totals(self) -> None:
        """Ax's generators read only per-arm summaries, so no unit need be made for them."""
        experiment = self.client.experiment
        with self.arena.timed():
            trial = experiment.new_batch_trial(generator_runs=self._generate())
            trial.mark_running(no_runner_required=True)
        listed = self.arms.get_indexer([arm.parameters[PARAMETER] for arm in trial.arms])
        weights = np.bincount(listed, trial.weights, len(self.arms))
        counts = self.arena.apportion(weights[None])
        means, variances = (values[0, listed] for values in self.arena.play_totals(counts))
        n = counts[0, listed]
        # An arm with one unit, or with no success yet, is not free of noise.
        pooled = np.average(variances, weights=n) or 1 / n.sum()
        variances = np.where((variances > 0) & (n > 1), variances, pooled)
        rows = pd.DataFrame({"mean": means, "sem": np.sqrt(variances / n.clip(1)), "n": n}).assign(
            arm_name=[arm.name for arm in trial.arms],
            trial_index=trial.index,
            metric_name=OUTCOME,
            metric_signature=OUTCOME,
        )
        with self.arena.timed():
            experiment.attach_data(Data(df=rows[n > 0]))
            trial.mark_completed()

    def _generate(self) -> list[GeneratorRun]:
        return generate_weights(self.strategy, self.client.experiment, len(self.arms))

    def _recommended(self, population: Units) -> list[object]:
        """An arm for each unit of the population, or one for all."""
        if isinstance(self.strategy.current_node, BatchNode):
            if self.problem.goal == "policy":
                return self.client.recommend(_table(population, 0))[PARAMETER].tolist()
            return [self.client.get_best_parameterization()[0][PARAMETER]]
        # Ax notes its best arm when it generates, so the last batch counts only after one more run.
        with suppress(OptimizationComplete):
            if (best := self._generate()[0].best_arm_predictions) is not None:
                return [best[0].parameters[PARAMETER]]
        return [self._best_pooled_mean()]

    def _best_pooled_mean(self) -> object:
        """Among the arms that appear to meet the limits, if there are any."""
        experiment = self.client.experiment
        data = experiment.lookup_data().df
        by_arm = data.assign(total=data["mean"] * data["n"]).groupby(["arm_name", "metric_name"])
        means = (by_arm["total"].sum() / by_arm["n"].sum()).unstack()
        for limit in self.problem.limits:
            meets = ~limit.passed_by(means[limit.metric].to_numpy(float))
            means = means[meets] if meets.any() else means
        best = (self.problem.sign * means[OUTCOME]).idxmax()
        return experiment.arms_by_name[best].parameters[PARAMETER]


def _table(units: Units, first_id: int) -> pd.DataFrame:
    return pd.DataFrame({"unit_id": first_id + np.arange(len(units.means)), **units.features})


@contextmanager
def _quiet() -> Iterator[None]:
    """Ax logs several lines for each trial, and a comparison runs thousands."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore", category=NumericalWarning):
            yield
    finally:
        logging.disable(before)
