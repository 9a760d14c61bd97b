"""What to compare against: a plain A/B test, another library, or Ax's own strategies."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd
from ax.adapter.registry import Generators, Mixed_transforms, TS_trans, Y_trans
from ax.adapter.transforms.merge_repeated_measurements import MergeRepeatedMeasurements
from ax.api.utils.generation_strategy_dispatch import choose_generation_strategy
from ax.api.utils.structs import GenerationStrategyDispatchStruct
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generation_strategy.transition_criterion import MinTrials
from ax.generators.torch.botorch_modular.acquisition import Acquisition
from ax.storage.botorch_modular_registry import register_acquisition
from torch import Tensor

from ax_rho.comparison.hypervolume import frontier_of
from ax_rho.comparison.problems.landscape import Landscape
from ax_rho.comparison.problems.problem import OUTCOME, Problem, require_count
from ax_rho.errors import InputError

MOST_GP_ARMS = 8  # in one batch; each further arm costs another pass of the optimiser
SOBOL_POINTS_PER_ARM = 8  # with one, a third of the arms would be missing from each batch


class Rival(ABC):
    """A way to run an experiment without Ax, such as another library's bandit.

    Each replication calls `start` on a copy, then `assign` and `learn` for each batch, and
    `recommend` at the end. People are tables with the problem's feature columns, and arms are
    positions in `problem.arms`.

    Example:
        >>> from ax_rho.comparison import problems, replicate
        >>> class Second(Rival):
        ...     def assign(self, people):
        ...         return np.ones(len(people), int)
        ...     def learn(self, people, arms, outcomes):
        ...         pass
        ...     recommend = assign
        >>> replicate(problems.FixedArms([0.5, 0.1], batches=1, batch_size=9), Second()).picked_arm
        'arm_1'
    """

    def start(self, problem: Problem, rng: np.random.Generator) -> None:
        """Begin a replication of `problem`, taking all randomness from `rng`."""
        self.problem, self.rng = problem, rng

    @abstractmethod
    def assign(self, people: pd.DataFrame) -> np.ndarray:
        """An arm for each of a batch's people."""

    @abstractmethod
    def learn(self, people: pd.DataFrame, arms: np.ndarray, outcomes: pd.DataFrame) -> None:
        """Take in `outcomes`, row for row: the column "outcome", and one for each limit."""

    @abstractmethod
    def recommend(self, people: pd.DataFrame) -> np.ndarray:
        """An arm for each person. With `goal="best_arm"` it must be the same for all."""

    def frontier(self) -> list[int]:
        """With several objectives, in place of `recommend`: the arms thought to be unbeaten."""
        raise InputError(f"{type(self).__name__} needs a method `frontier` for several objectives.")


class EvenSplit(Rival):
    """A plain A/B test: equal shares throughout, and then the arm with the best plain mean.

    Clusters are assigned whole. An arm whose plain mean breaks a limit is not picked, unless
    every arm's does.

    Example:
        >>> from ax_rho.comparison import problems, replicate
        >>> problem = problems.FixedArms([0.1, 0.5], batches=2, batch_size=100)
        >>> replicate(problem, EvenSplit()).picked_arm
        'arm_1'
    """

    def start(self, problem: Problem, rng: np.random.Generator) -> None:
        super().start(problem, rng)
        self.seen: list[tuple[pd.DataFrame, np.ndarray, pd.DataFrame]] = []

    def assign(self, people: pd.DataFrame) -> np.ndarray:
        cluster, n_arms = self.problem.cluster, len(self.problem.arms)
        groups = pd.factorize(people[cluster])[0] if cluster else np.arange(len(people))
        places = self.rng.permutation(groups.max() + 1) + self.rng.integers(n_arms)
        return places[groups] % n_arms

    def learn(self, people: pd.DataFrame, arms: np.ndarray, outcomes: pd.DataFrame) -> None:
        self.seen.append((people, arms, outcomes))

    def recommend(self, people: pd.DataFrame) -> np.ndarray:
        return np.full(len(people), best_plain_mean(self.problem, self._means()))

    def frontier(self) -> list[int]:
        return frontier_of(self.problem, self._means())

    def _means(self) -> pd.DataFrame:
        _, arms, outcomes = zip(*self.seen, strict=True)
        return pd.concat(outcomes, ignore_index=True).groupby(np.concatenate(arms)).mean()


def best_plain_mean(problem: Problem, means: pd.DataFrame) -> int:
    """The pick of `EvenSplit`, given each metric's mean by the position of each arm tried."""
    by_arm = means.reindex(range(len(problem.arms)))
    for limit in problem.limits:
        meets = ~limit.passed_by(means[limit.metric], problem.baseline(by_arm[limit.metric]))
        means = means[meets] if meets.any() else means
    return int((problem.sign * means[OUTCOME]).idxmax())


class RepeatingAcquisition(Acquisition):
    """Lets BoTorch choose an arm that already has data.

    In a discrete space Ax excludes observed arms, and stops once each has been tried. The
    acquisition function is built by then, so it keeps them as its baseline.
    """

    def optimize(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        observed, self.X_observed = self.X_observed, None  # type: ignore[has-type]
        try:
            return super().optimize(*args, **kwargs)
        finally:
            self.X_observed = observed


register_acquisition(RepeatingAcquisition)


def ax_rivals(n_arms: int | Landscape) -> dict[str, GenerationStrategy]:
    """Six of Ax's built-in strategies, set up for repeated batches of the same arms.

    The adaptive ones start with one even batch, and pool each arm's data over batches. The
    Thompson samplers keep every arm that has any weight: by default Ax drops those below
    2 / n_arms, which fails when no arm is ahead. The GP shares each batch evenly among a third
    of the arms, two at least.

    For a `Landscape` there are two: "sobol", and "botorch", which is Ax's default strategy. Where
    batches have many arms, that leaves its Sobol points after one batch instead of five.

    Args:
        n_arms: The number of arms in the problem, or a `Landscape`.

    Returns:
        The strategies, by name.

    Raises:
        InputError: If `n_arms` is not a whole number of at least 2.

    Example:
        >>> list(ax_rivals(4))
        ['factorial', 'thompson', 'thompson_top2', 'eb_thompson', 'sobol', 'botorch']
    """
    if isinstance(n_arms, Landscape):
        start: dict[str, Any] = {"initialization_budget": 1, "initialize_with_center": False}
        choices = {
            "sobol": start | {"method": "random_search"},
            "botorch": {} if n_arms.arms == 1 else start,
        }
        return {
            name: choose_generation_strategy(GenerationStrategyDispatchStruct(**options))
            for name, options in choices.items()
        }
    require_count("n_arms", n_arms, least=2)

    def sampler(name: str, generator: Generators, topk: int = 1) -> GenerationStrategy:
        options: dict[str, Any] = {
            "transforms": [MergeRepeatedMeasurements, *TS_trans],
            "min_weight": 0.0,
        }
        return _after_even_batch(_node(name, generator, n_arms, **options, topk=topk), n_arms)

    gp = _node(
        "botorch",
        Generators.BOTORCH_MODULAR,
        min(max(2, math.ceil(n_arms / 3)), MOST_GP_ARMS),
        transforms=[MergeRepeatedMeasurements, *Mixed_transforms, *Y_trans],
        acquisition_class=RepeatingAcquisition,
    )
    sobol = _node("sobol", Generators.SOBOL, SOBOL_POINTS_PER_ARM * n_arms, deduplicate=False)
    strategies = [
        GenerationStrategy(name="factorial", nodes=[_factorial(n_arms)]),
        sampler("thompson", Generators.THOMPSON),
        sampler("thompson_top2", Generators.THOMPSON, topk=2),
        sampler("eb_thompson", Generators.EMPIRICAL_BAYES_THOMPSON),
        GenerationStrategy(name="sobol", nodes=[sobol]),
        _after_even_batch(gp, n_arms),
    ]
    return {strategy.name: strategy for strategy in strategies}


def _node(
    name: str, generator: Generators, n: int, then: str | None = None, **options: Any
) -> GenerationNode:
    spec = GeneratorSpec(generator, generator_kwargs=options, generator_gen_kwargs={"n": n})
    criteria = [MinTrials(threshold=1, transition_to=then)] if then else []
    return GenerationNode(name=name, generator_specs=[spec], transition_criteria=criteria)


def _factorial(n_arms: int, then: str | None = None) -> GenerationNode:
    return _node("factorial", Generators.FACTORIAL, n_arms, then, max_cardinality=n_arms)


def _after_even_batch(node: GenerationNode, n_arms: int) -> GenerationStrategy:
    return GenerationStrategy(name=node.name, nodes=[_factorial(n_arms, node.name), node])
