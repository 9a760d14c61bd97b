"""Problems without features: each arm has a mean, which may move from batch to batch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.special import gammaincinv

from ax_rho.comparison.problems.base import (
    Problem,
    Units,
    World,
    place_in_queue,
    require_count,
    require_positive,
)
from ax_rho.comparison.problems.noise import NoiseLaw, queued_noise, require_law
from ax_rho.comparison.problems.studies import numbered_arms
from ax_rho.core.model import Prior
from ax_rho.errors import InputError

LARGE_BATCH = 1000  # units; past this, drawing each arm's total beats drawing each unit


class ArmWorld(World):
    """Means and standard deviations of shape (batches, n_arms), with a size for each batch."""

    def __init__(
        self,
        rng: np.random.Generator,
        means: np.ndarray,
        sds: np.ndarray,
        sizes: Sequence[int],
        noise: NoiseLaw | Literal["bernoulli"],
    ) -> None:
        self._rng, self._sizes, self._noise, self._batch = rng, sizes, noise, -1
        shape = (len(sizes), means.shape[-1])
        self.means, self.sds = np.broadcast_to(means, shape), np.broadcast_to(sds, shape)
        self.population = Units({}, np.average(self.means, axis=0, weights=sizes)[None])

    def next_batch(self) -> Units:
        self._batch += 1
        means = self.means[self._batch]
        return Units({}, np.broadcast_to(means, (self._sizes[self._batch], len(means))))

    def observe(self, arms: np.ndarray) -> np.ndarray:
        means, sds = self.means[self._batch], self.sds[self._batch]
        if self._noise == "bernoulli":
            queues = self._rng.random((len(means), len(arms)))
            return (queues[arms, place_in_queue(arms)] < means[arms]).astype(float)
        return means[arms] + sds[arms] * queued_noise(self._rng, self._noise, arms, len(means))

    def observe_totals(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each arm's sample mean and variance, with the exact law of `counts` separate units."""
        means, sds = self.means[self._batch], self.sds[self._batch]
        units, freedom = counts.clip(1), (counts - 1).clip(1)
        uniforms = self._rng.uniform(1e-12, 1, len(means))
        if self._noise == "bernoulli":
            rates = stats.binom.ppf(uniforms, units, means) / units
            return rates, rates * (1 - rates) * units / freedom
        errors = self._rng.standard_normal(len(means)) / np.sqrt(units)
        return means + sds * errors, sds**2 * 2 * gammaincinv(freedom / 2, uniforms) / freedom


class ArmProblem(Problem):
    """A problem whose worlds are `ArmWorld`s."""

    noise: NoiseLaw | Literal["bernoulli"]

    @property
    def by_totals(self) -> bool:
        exact = self.noise in ("gaussian", "bernoulli")
        return exact and not self.limits and max(self.batch_sizes) > LARGE_BATCH

    @abstractmethod
    def world(self, rng: np.random.Generator) -> ArmWorld: ...


class RandomArms(ArmProblem):
    """Arm means drawn anew in each replication from N(0, effect_sd^2)."""

    def __init__(
        self,
        *,
        n_arms: int,
        effect_sd: float,
        noise_sd: float,
        batches: int,
        batch_size: int | Sequence[int],
        noise: NoiseLaw = "gaussian",
    ) -> None:
        self.effect_sd = require_positive("effect_sd", effect_sd)
        self.noise_sd = require_positive("noise_sd", noise_sd)
        self.noise = require_law(noise)
        super().__init__(
            name="random_arms",
            arms=numbered_arms(n_arms),
            batches=batches,
            batch_size=batch_size,
            prior=Prior(arm_effects=effect_sd**2, noise_variance=noise_sd**2),
        )

    def world(self, rng: np.random.Generator) -> ArmWorld:
        means = rng.normal(0, self.effect_sd, len(self.arms))
        return ArmWorld(rng, means, np.array(self.noise_sd), self.batch_sizes, self.noise)


class TimeSeries(ArmProblem):
    """Each arm's mean outcome in each batch, with its real drift.

    Args:
        means: (batches, n_arms), or (n_cases, batches, n_arms) to draw one past experiment in
            each replication. These are per-batch means, not running totals. A data frame's
            columns name the arms.
        noise_sd: The standard deviation of one unit's outcome, broadcast to `means`. Leave it
            out for 0/1 outcomes, whose means are rates.

    The best arm has the best mean over the whole run, weighted by batch size.
    """

    def __init__(
        self,
        means: ArrayLike,
        *,
        batch_size: int | Sequence[int],
        noise_sd: ArrayLike | None = None,
        noise: NoiseLaw = "gaussian",
        arms: Sequence[object] | None = None,
        minimize: bool = False,
        name: str = "time_series",
    ) -> None:
        values = np.array(means, dtype=float)
        if values.ndim not in (2, 3) or values.size == 0:
            raise InputError(
                "means must have shape (batches, arms) or (cases, batches, arms), "
                f"not {values.shape}."
            )
        _require_all("means must be finite", values, np.isfinite(values))
        self.noise = require_law(noise)
        if noise_sd is None:
            rule = "Without noise_sd, means are rates from 0 to 1"
            _require_all(rule, values, (values >= 0) & (values <= 1))
            self.noise, sds = "bernoulli", np.sqrt(values * (1 - values))
        else:
            sds = np.broadcast_to(np.array(noise_sd, dtype=float), values.shape)
            _require_all("noise_sd must be positive and finite", sds, np.isfinite(sds) & (sds > 0))
        self.means = values.reshape(-1, *values.shape[-2:])
        self.sds = sds.reshape(self.means.shape)
        _, batches, n_arms = self.means.shape
        names = getattr(means, "columns", numbered_arms(n_arms)) if arms is None else arms
        if len(names) != n_arms:
            raise InputError(f"arms has {len(names)} names, but means has {n_arms} arms.")
        super().__init__(
            name=name, arms=list(names), batches=batches, batch_size=batch_size, minimize=minimize
        )

    def world(self, rng: np.random.Generator) -> ArmWorld:
        case = rng.integers(len(self.means))
        return ArmWorld(rng, self.means[case], self.sds[case], self.batch_sizes, self.noise)


class FixedArms(TimeSeries):
    """Arms with steady means: (n_arms,), or (n_cases, n_arms) to draw a case each replication.

    Without `noise_sd`, outcomes are 0/1 and the means are rates.
    """

    def __init__(
        self,
        means: ArrayLike,
        *,
        batches: int,
        batch_size: int | Sequence[int],
        noise_sd: ArrayLike | None = None,
        noise: NoiseLaw = "gaussian",
        arms: Sequence[object] | None = None,
        minimize: bool = False,
        name: str = "fixed_arms",
    ) -> None:
        steady = np.atleast_2d(np.array(means, dtype=float))[:, None]
        sds = None if noise_sd is None else np.atleast_2d(np.array(noise_sd, dtype=float))[:, None]
        super().__init__(
            steady.repeat(require_count("batches", batches), axis=1),
            batch_size=batch_size,
            noise_sd=sds,
            noise=noise,
            arms=arms,
            minimize=minimize,
            name=name,
        )


def _require_all(rule: str, values: np.ndarray, valid: np.ndarray) -> None:
    if not valid.all():
        where = tuple(np.argwhere(~valid)[0].tolist())
        raise InputError(f"{rule}; found {values[where]} at position {where}.")
