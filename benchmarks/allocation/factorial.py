"""A factorial experiment with several objectives that pull against each other."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.featureless import ArmWorld
from ax_rho.comparison.problems.problem import (
    Limit,
    Problem,
    Units,
    require_count,
    require_positive,
)

# The share of the arms' variance that the factors' main effects leave unexplained.
INTERACTIONS = 0.3
# The objectives' effects are independent draws, less this share of their mean.
CONFLICT = 0.4


class _World(ArmWorld):
    def __init__(self, problem: Factorial, rng: np.random.Generator, means: np.ndarray) -> None:
        super().__init__(rng, means[0], np.array(problem.noise_sd), problem.batch_sizes, "gaussian")
        self._others = {x.metric: m for x, m in zip(problem.objectives, means[1:], strict=True)}
        self.population = replace(self.population, limit_means=self._others)

    def next_batch(self) -> Units:
        return replace(super().next_batch(), limit_means=self._others)


class Factorial(Problem):
    """Every combination of some factors' levels, with effects drawn anew in each replication.

    The objectives are "outcome", "outcome_2" and so on. In each, the arms' means average 0, and
    the threshold lies one `effect_sd` below that. Main effects make 70% of the arms' variance.

    Args:
        levels: The number of levels of each factor.
        n_objectives: How many metrics are to be made large; two or more.
        effect_sd: The spread of the arms' means.
        noise_sd: The spread of one unit's outcome about its arm's mean.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
    """

    def __init__(
        self,
        levels: Sequence[int],
        *,
        n_objectives: int = 2,
        effect_sd: float,
        noise_sd: float,
        batches: int,
        batch_size: int | Sequence[int],
    ) -> None:
        cells = list(itertools.product(*(range(require_count("levels", n, 2)) for n in levels)))
        arms = ["".join(f"{chr(97 + i)}{level}" for i, level in enumerate(c)) for c in cells]
        super().__init__(name="factorial", arms=arms, batches=batches, batch_size=batch_size)
        self.factors = pd.DataFrame(cells).add_prefix("factor_")
        self.effect_sd = require_positive("effect_sd", effect_sd)
        self.noise_sd = require_positive("noise_sd", noise_sd)
        self.threshold = -self.effect_sd
        self.objectives = tuple(
            Limit(f"outcome_{number}", [0] * len(arms), ">=", self.threshold, self.noise_sd)
            for number in range(2, require_count("n_objectives", n_objectives, 2) + 1)
        )

    def world(self, rng: np.random.Generator) -> ArmWorld:
        def standard(effects: np.ndarray) -> np.ndarray:
            return (effects - effects.mean(1, keepdims=True)) / effects.std(1, keepdims=True)

        count, factors = 1 + len(self.objectives), self.factors.to_numpy().T
        main = np.sum([rng.normal(size=(count, f.max() + 1))[:, f] for f in factors], 0)
        own = rng.normal(size=main.shape)
        effects = (1 - INTERACTIONS) ** 0.5 * standard(main) + INTERACTIONS**0.5 * own
        return _World(self, rng, self.effect_sd * standard(effects - CONFLICT * effects.mean(0)))
