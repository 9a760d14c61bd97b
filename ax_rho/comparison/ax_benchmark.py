"""Offers problems and strategies to `ax.benchmark`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from ax.benchmark.benchmark_method import BenchmarkMethod
from ax.benchmark.benchmark_problem import BenchmarkProblem, get_soo_opt_config
from ax.benchmark.benchmark_test_function import BenchmarkTestFunction
from ax.benchmark.noise import Noise
from ax.core.base_trial import BaseTrial
from ax.core.parameter import ChoiceParameter, ParameterType
from ax.core.search_space import SearchSpace
from ax.core.types import TParamValue
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.comparison.problems.featureless import ArmWorld
from ax_rho.comparison.problems.problem import (
    OUTCOME,
    PARAMETER,
    Problem,
    World,
    require_count,
    require_problem,
)
from ax_rho.errors import InputError


@dataclass(kw_only=True)
class _ArmMeans(BenchmarkTestFunction):
    means: dict[TParamValue, float]

    def evaluate_true(self, params: Mapping[str, TParamValue]) -> torch.Tensor:
        return torch.tensor([self.means[params[PARAMETER]]], dtype=torch.float64)


@dataclass(kw_only=True)
class _BatchNoise(Noise):
    """Each trial's drift, and the error of a mean over the arm's share of that trial's units."""

    arms: list[str]
    drift: np.ndarray  # (batches, n_arms)
    sems: np.ndarray  # the same shape, for an arm that has the whole batch

    def add_noise(
        self,
        df: pd.DataFrame,
        trial: BaseTrial | None,
        outcome_names: Sequence[str],
        arm_weights: Mapping[str, float] | None,
    ) -> pd.DataFrame:
        assert trial is not None
        arms = [
            self.arms.index(str(trial.arms_by_name[a].parameters[PARAMETER]))
            for a in df["arm_name"]
        ]
        df = df.assign(drift=self.drift[trial.index, arms], sem=self.sems[trial.index, arms])
        return super().add_noise(df, trial, outcome_names, arm_weights).drop(columns="drift")

    def _get_noise_and_sem(
        self,
        df: pd.DataFrame,
        outcome_names: Sequence[str],
        arm_weights: Mapping[str, float] | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        sems = df["sem"].to_numpy()
        if arm_weights is not None:
            sems = sems / np.sqrt(df["arm_name"].map(arm_weights) / sum(arm_weights.values()))
        # ax.benchmark seeds NumPy's global generator for each replication.
        return np.random.normal(df["drift"], sems), np.asarray(sems)


def benchmark_problem(problem: Problem, *, seed: int = 0) -> BenchmarkProblem:
    """One instance of a problem for `ax.benchmark`, scored by the true mean of Ax's best arm.

    Outcomes are Gaussian per-arm means. A score of 0 is a random arm, and 100 the best one.

    Args:
        problem: A problem without features or limits.
        seed: Chooses the instance, where the problem has many.

    Returns:
        A problem with a trial for each batch.

    Raises:
        InputError: If the problem has features or limits.

    Example:
        >>> from ax_rho.comparison.problems import FixedArms
        >>> benchmark_problem(FixedArms([0.1, 0.3], batches=3, batch_size=100)).num_trials
        3
    """
    if require_problem(problem).features or problem.limits:
        raise InputError(f"Problem {problem.name!r} has features or limits; use compare instead.")
    rng = np.random.default_rng(require_count("seed", seed, least=0))
    world = problem.world(rng)
    means = np.average(world.population.means, axis=0, weights=world.population.weights)
    if isinstance(world, ArmWorld):
        drift = world.means - means
        # An arm with a rate of zero would otherwise be known exactly from any share.
        sds = np.where(world.sds > 0, world.sds, world.sds.max())
    else:
        drift = np.zeros((problem.batches, len(means)))
        sds = np.full_like(drift, _pooled_sd(problem, world, rng))
    config, metrics = get_soo_opt_config(
        outcome_names=[OUTCOME], lower_is_better=problem.minimize, observe_noise_sd=True
    )
    arm = ChoiceParameter(
        PARAMETER, ParameterType.STRING, list(problem.arms), is_ordered=False, sort_values=False
    )
    return BenchmarkProblem(
        name=problem.name,
        search_space=SearchSpace([arm]),
        optimization_config=config,
        opt_config_metrics=metrics,
        num_trials=problem.batches,
        test_function=_ArmMeans(
            outcome_names=[OUTCOME], means=dict(zip(problem.arms, means, strict=True))
        ),
        noise=_BatchNoise(
            arms=problem.arms, drift=drift, sems=sds / np.sqrt(problem.batch_sizes)[:, None]
        ),
        optimal_value=float(means[np.argmax(problem.sign * means)]),
        baseline_value=float(means.mean()),
        report_inference_value_as_trace=True,
    )


def benchmark_method(strategy: GenerationStrategy, *, n_arms: int) -> BenchmarkMethod:
    """A strategy for `ax.benchmark`, run as weighted batch trials, one at a time.

    Args:
        strategy: Any generation strategy.
        n_arms: The most arms in a trial.

    Returns:
        The method.

    Raises:
        InputError: If either is not valid.

    Example:
        >>> from ax_rho import rho_strategy
        >>> benchmark_method(rho_strategy(batches=3), n_arms=4).batch_size
        4
    """
    if not isinstance(strategy, GenerationStrategy):
        raise InputError(f"strategy must be an Ax GenerationStrategy, not {strategy!r}.")
    return BenchmarkMethod(generation_strategy=strategy, batch_size=require_count("n_arms", n_arms))


def _pooled_sd(problem: Problem, world: World, rng: np.random.Generator) -> float:
    """The spread of outcomes about their arm's mean, in one run with even assignment."""
    means = np.average(world.population.means, axis=0, weights=world.population.weights)
    residuals = []
    for size in problem.batch_sizes:
        world.next_batch()
        arms = rng.integers(len(means), size=size)
        residuals.append(world.observe(arms) - means[arms])
    return float(np.concatenate(residuals).std())
