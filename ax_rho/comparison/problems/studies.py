"""Simulated studies whose coefficients come from a known Gaussian prior.

`Personalization` and `DayOfWeek` follow appendix B of Che, Wang and Namkoong, "Planning
Contextual Adaptive Experiments with Model Predictive Control".
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.noise import NoiseLaw, queued_noise, require_law
from ax_rho.comparison.problems.problem import (
    Goal,
    Problem,
    Units,
    World,
    require_count,
    require_positive,
)
from ax_rho.data.prior import Prior

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
SCORED_UNITS = 256


def numbered_arms(n_arms: int) -> list[str]:
    return [f"arm_{index}" for index in range(require_count("n_arms", n_arms))]


class LinearStudy(Problem):
    """Outcomes that are linear in the features, with new coefficients in each replication."""

    prior: Prior
    noise: NoiseLaw

    @abstractmethod
    def arrivals(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        """Features (n_units, n_features) of one batch."""

    @abstractmethod
    def target(self, rng: np.random.Generator) -> np.ndarray:
        """Features (n_units, n_features) of the population that is scored."""

    def coefficients(self, rng: np.random.Generator) -> np.ndarray:
        """One draw (n_arms, 1 + n_features) from the prior."""
        prior, widths = self.prior, (1, len(self.features))
        shared = rng.normal(0, np.sqrt([prior.level, prior.shared_slopes]).repeat(widths))
        own_sd = np.sqrt([prior.arm_effects, prior.arm_slopes]).repeat(widths)
        return shared + rng.normal(0, own_sd, (len(self.arms), len(shared)))

    def world(self, rng: np.random.Generator) -> World:
        return _LinearWorld(self, rng)


class _LinearWorld(World):
    def __init__(self, study: LinearStudy, rng: np.random.Generator) -> None:
        self._study, self._rng, self._batch = study, rng, -1
        self._coefficients = study.coefficients(rng)
        self.population = self._units(study.target(rng))

    def _units(self, features: np.ndarray) -> Units:
        means = self._coefficients[:, 0] + features @ self._coefficients[:, 1:].T
        return Units(dict(zip(self._study.features, features.T, strict=True)), means)

    def next_batch(self) -> Units:
        self._batch += 1
        self._latest = self._units(self._study.arrivals(self._rng, self._batch))
        return self._latest

    def observe(self, arms: np.ndarray) -> np.ndarray:
        study = self._study
        noise = queued_noise(self._rng, study.noise, arms, len(study.arms))
        means = self._latest.means[np.arange(len(arms)), arms]
        return means + np.sqrt(study.prior.noise_variance) * noise


class Personalization(LinearStudy):
    """The outcome is x'b plus noise, with other coefficients b for each arm.

    Args:
        noise_variance: The variance of the noise.
        context_variance: Each feature is drawn from N(1, context_variance).
        noise: "gaussian", "gumbel" or "student_t" (3 degrees of freedom), with the stated spread.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        n_arms: The number of arms.
        n_features: The number of features.
        prior_variance: Each coefficient is drawn from N(0, prior_variance), as `prior` says.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> Personalization(n_features=2).features
        ['x0', 'x1']
    """

    def __init__(
        self,
        *,
        noise_variance: float = 0.2,
        context_variance: float = 0.1,
        noise: NoiseLaw = "gaussian",
        batches: int = 10,
        batch_size: int | Sequence[int] = 100,
        n_arms: int = 10,
        n_features: int = 5,
        prior_variance: float = 0.001,
    ) -> None:
        super().__init__(
            name="personalization",
            arms=numbered_arms(n_arms),
            batches=batches,
            batch_size=batch_size,
            features=[f"x{index}" for index in range(require_count("n_features", n_features))],
            prior=Prior(
                arm_slopes=require_positive("prior_variance", prior_variance),
                noise_variance=require_positive("noise_variance", noise_variance),
            ),
        )
        self.noise = require_law(noise)
        self.context_variance = require_positive("context_variance", context_variance)

    def _contexts(self, rng: np.random.Generator, n_units: int) -> np.ndarray:
        return rng.normal(1, np.sqrt(self.context_variance), (n_units, len(self.features)))

    def arrivals(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        return self._contexts(rng, self.batch_sizes[batch])

    def target(self, rng: np.random.Generator) -> np.ndarray:
        return self._contexts(rng, SCORED_UNITS)


class DayOfWeek(LinearStudy):
    """One batch a day, with effects of the day, of the arm, and of the two together.

    The features are a 0/1 column for each day. All seven days count equally in the score.

    Args:
        goal: "best_arm" scores one arm for the week, and "policy" an arm for each day.
        noise_variance: The variance of the noise.
        noise: "gaussian", "gumbel" or "student_t" (3 degrees of freedom), with the stated spread.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        n_arms: The number of arms.
        prior_variance: Each effect is drawn from N(0, prior_variance), as `prior` says.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> DayOfWeek().week.shape
        (7, 7)
    """

    def __init__(
        self,
        *,
        goal: Goal = "best_arm",
        noise_variance: float = 0.2,
        noise: NoiseLaw = "gaussian",
        batches: int = 7,
        batch_size: int | Sequence[int] = 100,
        n_arms: int = 10,
        prior_variance: float = 0.001,
    ) -> None:
        variance = require_positive("prior_variance", prior_variance)
        super().__init__(
            name="day_of_week",
            arms=numbered_arms(n_arms),
            batches=batches,
            batch_size=batch_size,
            features=DAYS,
            goal=goal,
            prior=Prior(
                shared_slopes=variance,
                arm_effects=variance,
                arm_slopes=variance,
                noise_variance=require_positive("noise_variance", noise_variance),
            ),
        )
        self.noise = require_law(noise)

    @property
    def week(self) -> pd.DataFrame:
        """The scored population, as a strategy's `target`."""
        return pd.DataFrame(np.eye(len(DAYS)), columns=DAYS)

    @property
    def forecast(self) -> list[pd.DataFrame]:
        """Who arrives in each batch, as a strategy's `forecast`."""
        days = enumerate(self.batch_sizes)
        return [self.week.iloc[[day % len(DAYS)]].assign(n_units=size) for day, size in days]

    def arrivals(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        return np.eye(len(DAYS))[np.full(self.batch_sizes[batch], batch % len(DAYS))]

    def target(self, rng: np.random.Generator) -> np.ndarray:
        return np.eye(len(DAYS))
