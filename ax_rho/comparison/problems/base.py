"""What every problem offers to a comparison: arms, batches, and a fresh world per replication."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ax_rho.core.model import Prior

PARAMETER, OUTCOME = "arm", "outcome"  # their names in the Ax experiment

Goal = Literal["policy", "best_arm"]
Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Units:
    """Feature columns of shape (n_units,), and true mean outcomes (n_units, n_arms)."""

    features: Columns
    means: np.ndarray
    weights: np.ndarray | None = None
    """Each row's share of a population, if the rows do not count equally."""

    def take(self, rows: np.ndarray) -> Units:
        return Units({name: c[rows] for name, c in self.features.items()}, self.means[rows])


@dataclass(frozen=True)
class Limit:
    """A bound on the mean per unit of a second metric, such as a cost or a guardrail.

    `means` has the metric's true mean for each arm; `noise_sd` blurs what strategies see of it.
    """

    metric: str
    means: Sequence[float]
    op: Literal["<=", ">="]
    bound: float
    noise_sd: float = 0.0

    def __post_init__(self) -> None:
        if self.op not in ("<=", ">="):
            raise ValueError(f"The op of limit {self.metric!r} must be '<=' or '>='.")
        if not np.isfinite([*self.means, self.bound, self.noise_sd]).all() or self.noise_sd < 0:
            raise ValueError(f"Limit {self.metric!r} needs finite numbers, and noise_sd >= 0.")

    def broken_by(self, shares: np.ndarray) -> np.ndarray:
        """Whether arm shares (..., n_arms) put the true mean past the bound."""
        return self.passed_by(shares @ np.asarray(self.means))

    def passed_by(self, values: np.ndarray) -> np.ndarray:
        """Whether values lie past the bound, by more than rounding."""
        excess = (values - self.bound) * (1 if self.op == "<=" else -1)
        return excess > 1e-9 * np.abs(self.means).max()


class World(ABC):
    """One replication: its truth, its arrivals and its noise.

    Calls alternate between `next_batch` and `observe`. The random numbers that a world uses
    never depend on the arms chosen, so all strategies meet the same units and the same luck.
    """

    population: Units
    """The units on which a recommendation is scored."""

    @abstractmethod
    def next_batch(self) -> Units:
        """The units who arrive next."""

    @abstractmethod
    def observe(self, arms: np.ndarray) -> np.ndarray:
        """Outcomes (n_units,) of the latest batch, given each unit's arm index."""


class Problem(ABC):
    """An experiment that can be run many times. Subclass it and `World` to add your own."""

    steady = False
    """Whether every batch is a random sample of the scored population."""

    def __init__(
        self,
        *,
        name: str,
        arms: Sequence[object],
        batches: int,
        batch_size: int | Sequence[int],
        features: Sequence[str] = (),
        goal: Goal | None = None,
        minimize: bool = False,
        prior: Prior | None = None,
    ) -> None:
        self.name = name
        self.arms = [str(arm) for arm in arms]
        self.batch_sizes = _batch_sizes(batches, batch_size)
        self.features = list(features)
        self.goal: Goal = goal or ("policy" if self.features else "best_arm")
        self.minimize = minimize
        self.prior = prior
        self.limits: tuple[Limit, ...] = ()
        if len(set(self.arms)) != len(self.arms) or len(self.arms) < 2:
            raise ValueError(f"A problem needs two or more distinct arms; found {self.arms}.")
        if self.goal not in ("policy", "best_arm"):
            raise ValueError(f"goal must be 'policy' or 'best_arm', not {goal!r}.")

    @abstractmethod
    def world(self, rng: np.random.Generator) -> World:
        """A new replication that takes all its randomness from `rng`."""

    def with_limits(self, *limits: Limit) -> Self:
        """A copy whose Ax experiment has these outcome constraints."""
        taken = {PARAMETER, OUTCOME, "unit_id", "trial_index", *self.features}
        for limit in limits:
            if len(limit.means) != len(self.arms) or limit.metric in taken:
                raise ValueError(
                    f"Limit {limit.metric!r} needs a name of its own and {len(self.arms)} means."
                )
            taken.add(limit.metric)
        limited = copy.copy(self)
        limited.limits = limits
        if not limited.feasible_arms.any():
            raise ValueError("No single arm meets every limit, so regret has no reference.")
        return limited

    @property
    def feasible_arms(self) -> np.ndarray:
        """Which arms meet every limit when all units get them, (n_arms,)."""
        feasible = np.ones(len(self.arms), dtype=bool)
        for limit in self.limits:
            feasible &= ~limit.broken_by(np.eye(len(self.arms)))
        return feasible

    @property
    def gaussian_prior(self) -> Prior | None:
        """The prior, if the posterior under it is exact: the noise must be Gaussian too."""
        return self.prior if getattr(self, "noise", None) == "gaussian" else None

    @property
    def by_totals(self) -> bool:
        """Whether each arm's total is drawn at once, so that a batch's size costs nothing."""
        return False

    @property
    def batches(self) -> int:
        return len(self.batch_sizes)

    @property
    def sign(self) -> float:
        """The factor that makes a larger outcome the better one."""
        return -1.0 if self.minimize else 1.0


def require_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    return int(value)


def require_positive(name: str, value: float) -> float:
    if not 0 < value < np.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}.")
    return float(value)


def _batch_sizes(batches: int, batch_size: int | Sequence[int]) -> list[int]:
    require_count("batches", batches)
    sizes = [batch_size] * batches if np.ndim(batch_size) == 0 else list(np.asarray(batch_size))
    if len(sizes) != batches:
        raise ValueError(f"batch_size lists {len(sizes)} sizes for {batches} batches.")
    return [require_count("batch_size", size) for size in sizes]


def place_in_queue(groups: np.ndarray) -> np.ndarray:
    """For each entry, the number of earlier entries in the same group.

    Giving the k-th unit on an arm that arm's k-th random number makes two strategies share
    their noise wherever their counts overlap, even if they chose different units.
    """
    order = np.argsort(groups, kind="stable")
    ordered = groups[order]
    places = np.empty(len(groups), dtype=np.int64)
    places[order] = np.arange(len(groups)) - np.searchsorted(ordered, ordered)
    return places
