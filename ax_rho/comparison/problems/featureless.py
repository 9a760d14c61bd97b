"""Problems without features: each arm has a mean, which may move from batch to batch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy import stats
from scipy.special import gammaincinv

from ax_rho.comparison.problems.columns import finite_numbers, labels, require_columns
from ax_rho.comparison.problems.noise import NoiseLaw, queued_noise, require_law
from ax_rho.comparison.problems.problem import (
    Limit,
    Problem,
    Units,
    World,
    place_in_queue,
    require_all,
    require_count,
    require_flag,
    require_numbers,
    require_positive,
)
from ax_rho.comparison.problems.studies import numbered_arms
from ax_rho.data.prior import Prior
from ax_rho.errors import InputError
from ax_rho.models import hierarchical as model
from ax_rho.models import statistics

LARGE_BATCH = 1000  # units; past this, drawing each arm's total beats drawing each unit
PILOT_DRAWS = 4000

Scenario = Callable[..., Problem]
"""Makes a problem from the keywords `batches` and `batch_size`."""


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
        return exact and len(self.limits) <= 1 and max(self.batch_sizes) > LARGE_BATCH

    @abstractmethod
    def world(self, rng: np.random.Generator) -> ArmWorld: ...


class RandomArms(ArmProblem):
    """Arms whose means are drawn anew in each replication from N(0, effect_sd^2).

    Args:
        n_arms: The number of arms.
        effect_sd: The spread of the arms' means.
        noise_sd: The spread of one unit's outcome about its arm's mean.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        noise: "gaussian", "gumbel" or "student_t" (3 degrees of freedom), with the stated spread.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> RandomArms(n_arms=3, effect_sd=0.1, noise_sd=1, batches=4, batch_size=500).arms
        ['arm_0', 'arm_1', 'arm_2']
    """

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

    The best arm has the best mean over the whole run, weighted by batch size.

    Args:
        means: (batches, n_arms), or (n_cases, batches, n_arms) to draw one past experiment in
            each replication. These are per-batch means, not running totals.
        batch_size: The units in each batch: one number, or one for each batch.
        noise_sd: The spread of one unit's outcome, broadcast to `means`. Leave it out for 0/1
            outcomes, whose means are rates.
        noise: "gaussian", "gumbel" or "student_t" (3 degrees of freedom), with the stated spread.
        arms: The arms' names; by default a data frame's columns, or "arm_0", "arm_1" and so on.
        minimize: Whether a lower outcome is better.
        name: A name for the problem.

    Raises:
        InputError: If the shapes do not agree, or a mean is not finite or not a rate.

    Example:
        >>> TimeSeries([[0.10, 0.12], [0.08, 0.11]], batch_size=1000).batches
        2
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
        values = require_numbers("means", means)
        if values.ndim not in (2, 3) or values.size == 0:
            raise InputError(
                "means must have shape (batches, arms) or (cases, batches, arms), "
                f"not {values.shape}."
            )
        self.noise = require_law(noise)
        if noise_sd is None:
            rule = "Without noise_sd, means are rates from 0 to 1"
            require_all(rule, values, (values >= 0) & (values <= 1))
            self.noise, sds = "bernoulli", np.sqrt(values * (1 - values))
        else:
            sds = require_numbers("noise_sd", noise_sd)
            require_all("noise_sd must be positive", sds, sds > 0)
            try:
                sds = np.broadcast_to(sds, values.shape)
            except ValueError:
                raise InputError("noise_sd must be one number, or one for each mean.") from None
        self.means = values.reshape(-1, *values.shape[-2:])
        self.sds = sds.reshape(self.means.shape)
        _, batches, n_arms = self.means.shape
        names: Any = getattr(means, "columns", numbered_arms(n_arms)) if arms is None else arms
        if np.shape(names) != (n_arms,):
            raise InputError(f"arms has {np.size(names)} names, but means has {n_arms} arms.")
        super().__init__(
            name=name, arms=list(names), batches=batches, batch_size=batch_size, minimize=minimize
        )

    def world(self, rng: np.random.Generator) -> ArmWorld:
        case = rng.integers(len(self.means))
        return ArmWorld(rng, self.means[case], self.sds[case], self.batch_sizes, self.noise)


class FixedArms(TimeSeries):
    """Arms with means that you give, and that do not change.

    Args:
        means: (n_arms,), or (n_cases, n_arms) to draw one case in each replication.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        noise_sd: The spread of one unit's outcome, broadcast to `means`. Leave it out for 0/1
            outcomes, whose means are rates.
        noise: "gaussian", "gumbel" or "student_t" (3 degrees of freedom), with the stated spread.
        arms: The arms' names; by default "arm_0", "arm_1" and so on.
        minimize: Whether a lower outcome is better.
        name: A name for the problem.

    Raises:
        InputError: If the shapes do not agree, or a mean is not finite or not a rate.

    Example:
        >>> FixedArms([0.10, 0.12], arms=["old", "new"], batches=3, batch_size=500).batch_sizes
        [500, 500, 500]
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
        steady = np.atleast_2d(require_numbers("means", means))[:, None]
        if noise_sd is not None:
            noise_sd = np.atleast_2d(require_numbers("noise_sd", noise_sd))[:, None]
        super().__init__(
            steady.repeat(require_count("batches", batches), axis=1),
            batch_size=batch_size,
            noise_sd=noise_sd,
            noise=noise,
            arms=arms,
            minimize=minimize,
            name=name,
        )


def guessed_effect(
    *,
    n_arms: int,
    effect: float,
    noise_sd: float | None = None,
    rate: float | None = None,
    status_quo: bool = True,
    guardrail: Limit | None = None,
) -> Scenario:
    """A scenario in which one arm is better than all the others, which are alike.

    Args:
        n_arms: The number of arms, counting the status quo.
        effect: How much better it is, in the outcome's own units.
        noise_sd: The spread of one unit's outcome. Give this or `rate`.
        rate: For a 0/1 outcome, the other arms' rate.
        status_quo: Make the first arm the status quo, and never the better one. Without a
            status quo there is no lift, and so no power.
        guardrail: A bound on a second metric, with your guess of its mean on each arm. The better
            arm is then the last.

    Returns:
        A scenario for `size_experiment`.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> scenario = guessed_effect(n_arms=4, effect=0.01, rate=0.05)
        >>> scenario(batches=3, batch_size=1000).status_quo
        'arm_0'
    """
    means = require_positive("effect", effect) * np.eye(require_count("n_arms", n_arms, least=2))
    if rate is None and noise_sd is not None:
        require_positive("noise_sd", noise_sd)
    elif rate is None or noise_sd is not None:
        raise InputError("Give either noise_sd, or for a 0/1 outcome its rate.")
    elif require_positive("rate", rate) + effect > 1:
        raise InputError(f"rate plus effect is {rate + effect:g}; it must be at most 1.")
    if guardrail is not None:
        first = "arm_0" if require_flag("status_quo", status_quo) else None
        scenario = partial(
            _fixed_arms, means[-1] + (rate or 0), first, guardrail, noise_sd=noise_sd
        )
        scenario(batches=1, batch_size=1)  # Refuses a bad guardrail now.
        return scenario
    if require_flag("status_quo", status_quo):
        return partial(_fixed_arms, means[1:] + (rate or 0), "arm_0", noise_sd=noise_sd)
    return partial(FixedArms, means + (rate or 0), noise_sd=noise_sd)


def from_pilot(
    table: pd.DataFrame,
    *,
    arm: str,
    outcome: str,
    minimize: bool = False,
    status_quo: object = None,
) -> Scenario:
    """A scenario whose arms' means are drawn from what a randomized pilot leaves plausible.

    Taking the pilot's own means as true would overstate the gaps, and so ask for too few units.

    Args:
        table: The pilot, with a row for each unit.
        arm: The column of arms.
        outcome: The column of outcomes.
        minimize: Whether a lower outcome is better.
        status_quo: The arm that lift is measured against. Without it there is no power.

    Returns:
        A scenario for `size_experiment`.

    Raises:
        InputError: If a column is absent or has a bad value, or the outcome never varies.

    Example:
        >>> pilot = pd.DataFrame({"page": ["old", "new"] * 20, "spend": range(40)})
        >>> scenario = from_pilot(pilot, arm="page", outcome="spend", status_quo="old")
        >>> scenario(batches=3, batch_size=1000).arms
        ['new', 'old']
    """
    table = require_columns(table, [arm, outcome])
    arms, names = labels(table, arm)
    outcomes = torch.tensor(finite_numbers(table, outcome))
    if len(table) <= len(names) or outcomes.min() == outcomes.max():
        raise InputError(f"The pilot has too little variation in {outcome!r} to show its noise.")
    constant = torch.ones_like(outcomes)[:, None]
    posterior = model.fit(statistics.summarise(constant, torch.tensor(arms), outcomes, len(names)))
    means = np.random.default_rng(0).multivariate_normal(
        posterior.mean[:, 0].numpy(), posterior.covariance(constant[0]).numpy(), PILOT_DRAWS
    )
    noise_sd = posterior.noise_variance.sqrt().numpy()
    scenario = partial(
        _fixed_arms, means, status_quo, noise_sd=noise_sd, arms=names, minimize=minimize
    )
    scenario(batches=1, batch_size=1)  # Refuses a bad option now, not in the middle of sizing.
    return scenario


def _fixed_arms(means: np.ndarray, status_quo: object, *limits: Limit, **options: Any) -> Problem:
    problem = FixedArms(means, **options)
    problem = problem if status_quo is None else problem.with_status_quo(status_quo)
    return problem.with_limits(*limits)
