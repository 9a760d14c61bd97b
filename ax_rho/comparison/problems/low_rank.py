"""The study of Hamidi, Bayati and Gupta: a low-rank matrix of arms by features."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ax_rho.comparison.problems.noise import NoiseLaw, require_law
from ax_rho.comparison.problems.problem import Problem, require_count, require_positive
from ax_rho.comparison.problems.studies import SCORED_UNITS, LinearStudy, numbered_arms
from ax_rho.data.prior import Prior


class LowRank(LinearStudy):
    """The outcome is x' V u_a plus noise, for standard normal x.

    Hamidi, Bayati and Gupta do not say how the matrix is drawn. Rows of U and V uniform on the
    unit sphere give the regret of their straight line, 12.9 a unit under uniform assignment.

    Args:
        n_arms: The number of arms.
        n_features: The number of features.
        rank: The columns of U and V. None draws a full-rank matrix, whose entries vary as they
            do at rank 3.
        noise_variance: The variance of the noise.
        noise: "gaussian", "gumbel" or "student_t" (3 degrees of freedom), with the stated spread.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> len(LowRank(n_arms=20, n_features=30).features)
        30
    """

    def __init__(
        self,
        *,
        n_arms: int = 200,
        n_features: int = 201,
        rank: int | None = 3,
        noise_variance: float = 1.0,
        noise: NoiseLaw = "gaussian",
        batches: int = 200,
        batch_size: int | Sequence[int] = 200,
    ) -> None:
        self.rank = None if rank is None else require_count("rank", rank)
        Problem.__init__(
            self,
            name="low_rank",
            arms=numbered_arms(n_arms),
            batches=batches,
            batch_size=batch_size,
            features=[f"x{index}" for index in range(require_count("n_features", n_features))],
            prior=Prior(
                arm_slopes=1 / (rank or 3),
                noise_variance=require_positive("noise_variance", noise_variance),
            ),
        )
        self.noise = require_law(noise)

    @property
    def gaussian_prior(self) -> Prior | None:
        """Below full rank, `prior` has the entries' variance but is not their joint law."""
        return super().gaussian_prior if self.rank is None else None

    def coefficients(self, rng: np.random.Generator) -> np.ndarray:
        if self.rank is None:
            return super().coefficients(rng)
        arms, features = (
            rng.normal(size=(len(side), self.rank)) for side in (self.arms, self.features)
        )
        arms /= np.linalg.norm(arms, axis=1, keepdims=True)
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        return np.column_stack([np.zeros(len(arms)), arms @ features.T])

    def arrivals(self, rng: np.random.Generator, batch: int) -> np.ndarray:
        return rng.normal(size=(self.batch_sizes[batch], len(self.features)))

    def target(self, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=(SCORED_UNITS, len(self.features)))
