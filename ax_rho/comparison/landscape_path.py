"""Runs any generation strategy over a `Landscape`, through a real Ax experiment."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from ax.api.configs import RangeParameterConfig
from ax.core.data import Data
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.service.utils.best_point import (
    get_best_by_raw_objective_with_trial_index,
    get_best_parameters_from_model_predictions_with_trial_index,
)
from ax.utils.common.random import with_rng_seed

from ax_rho.ax_bridge.node import BatchNode, generate_weights
from ax_rho.client import BatchClient
from ax_rho.comparison.ax_path import quiet
from ax_rho.comparison.problems.landscape import GUARD_RATIO, Landscape
from ax_rho.comparison.problems.problem import OUTCOME
from ax_rho.comparison.truth import stream
from ax_rho.errors import InputError

GUARD = "guard"
AXS_ARMS = 16  # in a batch from one of Ax's strategies, which do not choose a number


class _Run:
    """One strategy's experiment on a landscape."""

    def __init__(self, problem: Landscape, strategy: GenerationStrategy, seed: int) -> None:
        self.problem, self.strategy, self.seed = problem, strategy.clone_reset(), seed
        self.client = client = BatchClient(random_seed=seed)
        ranges = [RangeParameterConfig(name, (0.0, 1.0), "float") for name in problem.parameters]
        client.configure_experiment(parameters=ranges)
        if problem.guardrail:
            client.set_status_quo(dict.fromkeys(problem.parameters, 0.5))
        bounds = [f"{GUARD} >= {GUARD_RATIO} * baseline"] * problem.guardrail
        client.configure_optimization(objective=OUTCOME, outcome_constraints=bounds)
        client.set_generation_strategy(self.strategy)

    def _points(self, arms: list[Any]) -> np.ndarray:
        return np.array([[arm[name] for name in self.problem.parameters] for arm in arms])

    def next_batch(self) -> tuple[np.ndarray, np.ndarray]:
        """The arms' points (n_arms, dimensions), and their shares."""
        experiment, count = self.client.experiment, self.problem.arms
        with with_rng_seed((self.seed + len(experiment.trials)) % 2**32):
            if isinstance(self.strategy.current_node, BatchNode):
                runs = self.strategy.gen(experiment, n=count)[0]
            else:
                runs = generate_weights(self.strategy, experiment, count or AXS_ARMS)
        self.trial: Any
        if count == 1:
            self.trial, shares = experiment.new_trial(runs[0]), [1.0]
        else:
            self.trial = experiment.new_batch_trial(
                generator_runs=runs, should_add_status_quo_arm=self.problem.guardrail
            )
            shares = [*self.trial.normalized_arm_weights().values()]
        self.trial.mark_running(no_runner_required=True)
        return self._points([arm.parameters for arm in self.trial.arms]), np.array(shares)

    def report(self, means: dict[str, np.ndarray], sem: np.ndarray) -> None:
        known = {"arm_name": [*self.trial.arms_by_name], "trial_index": self.trial.index}
        known["sem"] = sem if self.problem.noise else np.nan
        tables = [
            pd.DataFrame({"metric_name": name, "metric_signature": name, "mean": mean} | known)
            for name, mean in means.items()
        ]
        self.client.experiment.attach_data(Data(df=pd.concat(tables)))
        self.trial.mark_completed()

    def pick(self) -> np.ndarray:
        """The best point (1, dimensions); the centre if Ax finds none that keeps the bound."""
        if isinstance(self.strategy.current_node, BatchNode):
            return self._points([self.client.get_best_parameterization()[0]])
        experiment = self.client.experiment
        with with_rng_seed(self.seed):
            adapter = self.strategy.fit(experiment)
            best = get_best_parameters_from_model_predictions_with_trial_index(experiment, adapter)
        best = best or get_best_by_raw_objective_with_trial_index(experiment)
        return self._points([best[1] if best else dict.fromkeys(self.problem.parameters, 0.5)])


def _scores(problem: Landscape, strategy: GenerationStrategy, seed: int, index: int) -> dict:
    truth, luck = problem.terrain(stream(seed, index, "world")), stream(seed, index, "limits")
    levels = luck.normal(0, problem.drift, (problem.batches, 2))
    surfaces = {OUTCOME: truth.objective} | ({GUARD: truth.guard} if problem.guardrail else {})
    started, lost, broken = time.thread_time(), [], []
    experiment = _Run(problem, strategy, int(stream(seed, index, "ax").integers(2**32)))
    for level in levels:
        points, shares = experiment.next_batch()
        sem = problem.noise / np.sqrt(shares)
        pairs = zip(surfaces.items(), level, strict=False)
        experiment.report({name: luck.normal(f(points) + at, sem) for (name, f), at in pairs}, sem)
        lost.append(100 * (truth.best - shares @ truth.objective(points)) / truth.top)
        broken.append(shares @ truth.room(points) < 0)
    pick = experiment.pick()
    breaks = bool(truth.room(pick)[0] < 0)
    regret = 100 * (truth.best - truth.objective(0 * pick + 0.5 if breaks else pick)[0]) / truth.top
    limits = {"violations": np.mean(broken), "own_violation": float(breaks)}
    return (limits if problem.guardrail else {}) | {
        "replication": index,
        "regret": regret,
        "own_regret": regret,
        "cumulative_regret": sum(lost),
        "seconds": time.thread_time() - started,
        "units": list(range(1, problem.batches + 1)),
        "curve": np.cumsum(lost).tolist(),
    }


def require_fitting(strategies: Mapping[str, object], power: bool) -> None:
    """Refuse what needs units, of which a landscape has none."""
    if power or not all(isinstance(each, GenerationStrategy) for each in strategies.values()):
        raise InputError("A Landscape has no units, so it takes neither a Rival nor power=True.")


def run(
    problem: Landscape, strategy: GenerationStrategy, seed: int, replications: range, **unused: Any
) -> pd.DataFrame:
    """The scores of some replications. Each strategy is judged by its own pick."""
    with quiet():
        return pd.DataFrame([_scores(problem, strategy, seed, index) for index in replications])
