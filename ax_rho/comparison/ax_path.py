"""Runs any generation strategy through a real Ax experiment."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd
from ax.adapter.torch import TorchAdapter
from ax.api.configs import ChoiceParameterConfig
from ax.core.data import Data
from ax.core.generator_run import GeneratorRun
from ax.core.observation import ObservationFeatures
from ax.exceptions.core import OptimizationComplete
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.utils.common.random import with_rng_seed
from linear_operator.utils.warnings import NumericalWarning

from ax_rho.allocators.interface import Uniform
from ax_rho.allocators.rho import Rho
from ax_rho.allocators.top_two import TopTwo
from ax_rho.ax_bridge.node import BatchNode, generate_weights
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.client import BatchClient
from ax_rho.comparison.hypervolume import frontier_of
from ax_rho.comparison.problems.problem import OUTCOME, PARAMETER, Problem
from ax_rho.comparison.rivals import Rival, best_plain_mean
from ax_rho.comparison.truth import Truth, stream
from ax_rho.data.moments import noisy_variances
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.strategies import uniform_strategy

SIDE_BY_SIDE = 64  # the most replications that are run at once
# Ax's generators draw from global random state, which an executor's threads would share.
_GLOBAL_STATE = threading.RLock()


def sole_node(strategy: GenerationStrategy) -> BatchNode | None:
    """The strategy's only node, if its allocator can plan several replications at once."""
    node, *others = strategy.nodes_by_name.values()
    if others or type(node) is not BatchNode:
        return None
    return node if type(node.allocator) in (Rho, TopTwo, Uniform) else None


def client_seed(strategy: GenerationStrategy, seed: int, index: int) -> int:
    """Replications that are planned at once share a seed, through Ax too, so the paths agree.

    Those allocators use random numbers only to work out integrals. Any other gets its own.
    """
    first = index - index % SIDE_BY_SIDE if sole_node(strategy) else index
    return int(stream(seed, first, "ax").integers(2**32))


def client_for(problem: Problem, strategy: GenerationStrategy, seed: int) -> BatchClient:
    """A client whose experiment has the problem's arms, status quo, objective and limits."""
    client = BatchClient(random_seed=seed)
    arms = ChoiceParameterConfig(PARAMETER, list(problem.arms), "str", is_ordered=False)
    client.configure_experiment(parameters=[arms])
    if problem.status_quo is not None:
        client.set_status_quo({PARAMETER: problem.status_quo})
    client.configure_optimization(problem.objective, problem.outcome_constraints)
    if not isinstance(strategy.current_node, BatchNode):
        # Left to its defaults, the client would keep the limits on behalf of Ax's own strategies.
        client.set_generation_strategy(uniform_strategy(protect=False))
    client.set_generation_strategy(strategy)
    return client


def blank_snapshot(problem: Problem, strategy: GenerationStrategy, seed: int) -> Snapshot:
    """The experiment of `client_for` before its first batch."""
    with quiet():
        return snapshot_of(client_for(problem, strategy.clone_reset(), seed).experiment)


def judge_snapshot(problem: Problem, seed: int, device: str | None) -> Snapshot:
    """An experiment with the common model: the problem's true prior, or else the default model."""
    told: dict[str, Any] = {"features": problem.features, "prior": problem.prior, "device": device}
    return blank_snapshot(problem, uniform_strategy(**told), seed)


class ThroughAx(Rival):
    """An Ax strategy, behind the calls that a replication makes of any rival."""

    def __init__(self, problem: Problem, strategy: GenerationStrategy, seed: int) -> None:
        self.problem, self._strategy, self.seed = problem, strategy.clone_reset(), seed
        self.client = client_for(problem, self._strategy, seed)
        self._arms = pd.Index(problem.arms)

    @property
    def reads_units(self) -> bool:
        """Ax's own generators read only each arm's mean, so no unit need be made for them."""
        return any(isinstance(node, BatchNode) for node in self._strategy.nodes_by_name.values())

    def assign(self, people: pd.DataFrame) -> np.ndarray:
        assigned = self.client.get_next_batch(people.reset_index(names=UNIT_ID))
        return self._arms.get_indexer(assigned[PARAMETER])

    def learn(self, people: pd.DataFrame, arms: np.ndarray, outcomes: pd.DataFrame) -> None:
        self.client.attach_outcomes(outcomes.reset_index(names=UNIT_ID))

    def run_totals(self, truth: Truth) -> None:
        """A batch without units, for a strategy that does not read them."""
        experiment = self.client.experiment
        trial = experiment.new_batch_trial(generator_runs=self._generate())
        trial.mark_running(no_runner_required=True)
        listed = self._arms.get_indexer([arm.parameters[PARAMETER] for arm in trial.arms])
        played = truth.play_totals(np.bincount(listed, trial.weights, len(self._arms)))
        assert played.count is not None and played.variance is not None
        n, means = played.count[listed], played.outcomes[listed]
        variances = noisy_variances(np.stack([n, means, played.variance[listed] * (n - 1).clip(0)]))
        rows = pd.DataFrame({"mean": means, "sem": np.sqrt(variances / n.clip(1)), "n": n}).assign(
            arm_name=[arm.name for arm in trial.arms],
            trial_index=trial.index,
            metric_name=OUTCOME,
            metric_signature=OUTCOME,
        )
        experiment.attach_data(Data(df=rows[n > 0]))
        trial.mark_completed()

    def _generate(self) -> list[GeneratorRun]:
        experiment = self.client.experiment
        with _GLOBAL_STATE, with_rng_seed((self.seed + len(experiment.trials)) % 2**32):
            return generate_weights(self._strategy, experiment, len(self._arms))

    def recommend(self, people: pd.DataFrame) -> np.ndarray:
        if not isinstance(self._strategy.current_node, BatchNode):
            return np.full(len(people), self._best_of_ax())
        if self.problem.goal == "policy":
            return self._arms.get_indexer(self.client.recommend(people)[PARAMETER])
        best = self.client.get_best_parameterization()[0]
        return np.full(len(people), self._arms.get_loc(best[PARAMETER]))

    def _best_of_ax(self) -> int:
        # Ax notes its best arm when it generates, so the last batch counts only after one more run.
        with suppress(OptimizationComplete):
            if (best := self._generate()[0].best_arm_predictions) is not None:
                return self._arms.get_loc(best[0].parameters[PARAMETER])
        return best_plain_mean(self.problem, self._plain_means())

    def frontier(self) -> list[int]:
        if isinstance(self._strategy.current_node, BatchNode):
            return [self._arms.get_loc(x[0][PARAMETER]) for x in self.client.get_pareto_frontier()]
        with suppress(OptimizationComplete):
            self._generate()  # Fits the last batch too.
        if not isinstance(adapter := self._strategy.adapter, TorchAdapter):
            return frontier_of(self.problem, self._plain_means())
        means, _ = adapter.predict([ObservationFeatures({PARAMETER: arm}) for arm in self._arms])
        return frontier_of(self.problem, pd.DataFrame(means))

    def _plain_means(self) -> pd.DataFrame:
        experiment = self.client.experiment
        data, arms = experiment.lookup_data().df, experiment.arms_by_name
        place = data["arm_name"].map(lambda a: self._arms.get_loc(arms[a].parameters[PARAMETER]))
        by_arm = data.assign(total=data["mean"] * data["n"]).groupby([place, "metric_name"])
        return (by_arm["total"].sum() / by_arm["n"].sum()).unstack()


@contextmanager
def quiet() -> Iterator[None]:
    """Ax logs several lines for each trial, and a comparison runs thousands."""
    with _GLOBAL_STATE, warnings.catch_warnings(action="ignore", category=NumericalWarning):
        before = logging.root.manager.disable
        logging.disable(max(before, logging.WARNING))
        try:
            yield
        finally:
            logging.disable(before)
