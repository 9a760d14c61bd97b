"""What every problem offers to a comparison: arms, batches, and a fresh world per replication."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from ax_rho.data.prior import Prior
from ax_rho.errors import InputError

PARAMETER, OUTCOME = "arm", "outcome"  # their names in the Ax experiment
RESERVED = {PARAMETER, OUTCOME, "unit_id", "trial_index"}

Goal = Literal["policy", "best_arm"]
Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Units:
    """People, with what is true of them.

    Args:
        features: Columns of shape (n_units,) that strategies may read.
        means: The true mean outcome of each unit on each arm, (n_units, n_arms).
        weights: Each row's share of a population, if the rows do not count equally.
        limit_means: The same as `means` for each limit's metric that differs between units.

    Example:
        >>> Units({"age": np.array([30, 60])}, np.array([[0.1, 0.2], [0.3, 0.1]])).shares.tolist()
        [0.5, 0.5]
    """

    features: Columns
    means: np.ndarray
    weights: np.ndarray | None = None
    limit_means: Columns = field(default_factory=dict)

    @cached_property
    def shares(self) -> np.ndarray:
        """Each row's share of all the units, (n_units,)."""
        weights = np.ones(len(self.means)) if self.weights is None else self.weights
        return weights / weights.sum()

    def take(self, rows: np.ndarray) -> Units:
        """The units at these positions, counting equally."""
        return Units(
            {name: column[rows] for name, column in self.features.items()},
            self.means[rows],
            limit_means={name: means[rows] for name, means in self.limit_means.items()},
        )

    def means_of(self, limit: Limit) -> np.ndarray:
        """The true means (n_units, n_arms) of a limit's metric."""
        return np.broadcast_to(self.limit_means.get(limit.metric, limit.means), self.means.shape)


@dataclass(frozen=True)
class Limit:
    """A bound on the mean per unit of a second metric, such as a cost or a guardrail.

    Args:
        metric: The metric's name.
        means: Its true mean on each arm, in the population that is scored.
        op: "<=" or ">=".
        bound: The bound, or with `relative` its multiple of the status quo's mean.
        noise_sd: The spread of one unit's value about its mean.
        relative: Whether the bound is a multiple. The problem then needs a status quo.
        is_rate: Whether a unit's value is 0 or 1, in place of `noise_sd`.

    Raises:
        InputError: If `op` is neither, or a number is not finite.

    Example:
        >>> Limit("revenue", [10, 9, 11], ">=", 0.95, noise_sd=2, relative=True).expression
        'revenue >= 0.95 * baseline'
    """

    metric: str
    means: Sequence[float]
    op: Literal["<=", ">="]
    bound: float
    noise_sd: float = 0.0
    relative: bool = False
    is_rate: bool = False

    def __post_init__(self) -> None:
        if self.op not in ("<=", ">="):
            raise InputError(f"The op of limit {self.metric!r} must be '<=' or '>='.")
        what = f"The means, bound and noise_sd of limit {self.metric!r}"
        if np.ndim(self.means) != 1:
            raise InputError(f"Limit {self.metric!r} needs a list of means, one for each arm.")
        if require_numbers(what, [*self.means, self.bound, self.noise_sd])[-1] < 0:
            raise InputError(f"Limit {self.metric!r} needs noise_sd >= 0.")
        if self.is_rate and (self.noise_sd or not 0 <= min(self.means) <= max(self.means) <= 1):
            raise InputError(
                f"Limit {self.metric!r} is a rate: give means from 0 to 1, no noise_sd."
            )

    @property
    def expression(self) -> str:
        """The limit as an Ax outcome constraint."""
        return f"{self.metric} {self.op} {self.bound}" + " * baseline" * self.relative

    def passed_by(self, values: ArrayLike, baseline: ArrayLike = np.nan) -> np.ndarray:
        """Whether means lie past the bound by more than rounding, given the status quo's mean."""
        bound = self.bound * np.asarray(baseline) if self.relative else self.bound
        excess = (np.asarray(values) - bound) * (1 if self.op == "<=" else -1)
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

    def observe_limit(
        self, limit: Limit, means: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """The latest batch's values (n_units,) of a limit's metric, given their true means."""
        if limit.is_rate:
            return (rng.random(len(means)) < means).astype(float)
        return means + limit.noise_sd * rng.standard_normal(len(means))

    def late(self, outcomes: np.ndarray) -> np.ndarray:
        """Which of the latest batch's units report only after the next batch is assigned."""
        return np.zeros(len(outcomes), dtype=bool)


class Problem(ABC):
    """An experiment that can be run many times. Subclass it and `World` to add your own.

    Args:
        name: A name for the problem.
        arms: The arms' names.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        features: The columns of `Units.features` that a model may use.
        goal: "policy" scores an arm for each unit, and "best_arm" one arm for all. By default
            "policy" where there are features.
        minimize: Whether a lower outcome is better.
        prior: The law that the truth is drawn from, if it is a `Prior`.
        cluster: A column of `Units.features` whose groups must be assigned whole.

    Raises:
        InputError: If an option is not valid, or there are fewer than two distinct arms.

    Example:
        >>> from ax_rho.comparison.problems import FixedArms
        >>> problem = FixedArms([0.1, 0.2], batches=2, batch_size=50)
        >>> problem.arms, problem.batch_sizes
        (['arm_0', 'arm_1'], [50, 50])
    """

    has_late_outcomes = False
    """Whether to ask `World.late` who reports late."""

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
        cluster: str | None = None,
    ) -> None:
        self.name = name
        self.arms = [str(arm) for arm in arms]
        self.batch_sizes = _batch_sizes(batches, batch_size)
        self.features = require_names("features", features)
        self.goal: Goal = goal or ("policy" if self.features else "best_arm")
        self.minimize = require_flag("minimize", minimize)
        self.prior = prior
        self.cluster = cluster
        self.status_quo: str | None = None
        self.limits: tuple[Limit, ...] = ()
        self.objectives: tuple[Limit, ...] = ()
        self.threshold = 0.0
        if len(set(self.arms)) != len(self.arms) or len(self.arms) < 2:
            raise InputError(f"A problem needs two or more distinct arms; found {self.arms}.")
        if self.goal not in ("policy", "best_arm"):
            raise InputError(f"goal must be 'policy' or 'best_arm', not {goal!r}.")
        if clash := sorted(RESERVED.intersection(self.features)):
            raise InputError(f"A simulated run has its own column {clash[0]!r}; rename yours.")

    @abstractmethod
    def world(self, rng: np.random.Generator) -> World:
        """A new replication that takes all its randomness from `rng`."""

    def with_status_quo(self, arm: object) -> Self:
        """A copy in which one arm is what people get today.

        Args:
            arm: One of `arms`.

        Returns:
            The copy.

        Raises:
            InputError: If there is no such arm.

        Example:
            >>> from ax_rho.comparison.problems import FixedArms
            >>> problem = FixedArms([0.1, 0.2], batches=2, batch_size=50)
            >>> problem.with_status_quo("arm_0").status_quo
            'arm_0'
        """
        if str(arm) not in self.arms:
            raise InputError(f"The status quo must be one of {self.arms}, not {arm!r}.")
        named = copy.copy(self)
        named.status_quo = str(arm)
        return named.with_limits(*self.limits)

    def with_limits(self, *limits: Limit) -> Self:
        """A copy whose Ax experiment has these outcome constraints, and no others.

        Args:
            limits: A `Limit` for each second metric.

        Returns:
            The copy.

        Raises:
            InputError: If a limit does not fit the problem, or no single arm meets them all.

        Example:
            >>> from ax_rho.comparison.problems import FixedArms
            >>> problem = FixedArms([0.1, 0.2], batches=2, batch_size=50)
            >>> problem.with_limits(Limit("cost", [1, 3], "<=", 2)).feasible_arms.tolist()
            [True, False]
        """
        taken = {*RESERVED, *self.features, *(each.metric for each in self.objectives)}
        for limit in limits:
            if not isinstance(limit, Limit):
                raise InputError(f"with_limits takes Limit objects, not {limit!r}.")
            if len(limit.means) != len(self.arms) or limit.metric in taken:
                raise InputError(
                    f"Limit {limit.metric!r} needs a name of its own and {len(self.arms)} means."
                )
            if limit.relative and self.status_quo is None:
                raise InputError(f"Limit {limit.metric!r} is relative; call with_status_quo first.")
            taken.add(limit.metric)
        limited = copy.copy(self)
        limited.limits = limits
        if not limited.feasible_arms.any():
            raise InputError("No single arm meets every limit, so regret has no reference.")
        return limited

    def with_objectives(self, *objectives: Limit, threshold: float) -> Self:
        """A copy that has further objectives, and is scored by its loss of hypervolume.

        Args:
            objectives: A `Limit` for each, whose bound is its threshold. With ">=" more is
                better, and with "<=" less.
            threshold: The outcome's own.

        Returns:
            The copy.

        Raises:
            InputError: If an objective does not fit the problem, or no arm reaches them all.

        Example:
            >>> from ax_rho.comparison.problems import FixedArms
            >>> problem = FixedArms([0.1, 0.2], batches=2, batch_size=50)
            >>> problem.with_objectives(Limit("churn", [1, 3], "<=", 4), threshold=0).objective
            'outcome, -churn'
        """
        several = copy.copy(self)
        several.objectives = ()
        several.with_limits(*self.limits, *objectives)  # They are checked as limits are.
        several.objectives = objectives
        several.threshold = float(require_numbers("threshold", threshold))
        return several

    @property
    def objective(self) -> str:
        """As Ax's expression."""
        others = ("-" * (each.op == "<=") + each.metric for each in self.objectives)
        return ", ".join(["-" * self.minimize + OUTCOME, *others])

    @property
    def outcome_constraints(self) -> list[str]:
        """As Ax's expressions: the limits, and the thresholds of several objectives."""
        own = [f"{OUTCOME} {'<=' if self.minimize else '>='} {self.threshold}"]
        others = [each.expression for each in self.limits + self.objectives]
        return others + own if self.objectives else others

    @property
    def options(self) -> dict[str, Any]:
        """What a strategy should be told, as in `rho_strategy(batches=4, **problem.options)`."""
        return {"features": self.features, "goal": self.goal, "cluster": self.cluster}

    def baseline(self, by_arm: ArrayLike) -> np.ndarray:
        """The status quo's entry of values (..., n_arms), or NaN if there is no status quo."""
        if self.status_quo is None:
            return np.array(np.nan)
        return np.asarray(by_arm)[..., self.arms.index(self.status_quo)]

    @property
    def feasible_arms(self) -> np.ndarray:
        """Which arms meet every limit when all units get them, (n_arms,)."""
        feasible = np.ones(len(self.arms), dtype=bool)
        for limit in self.limits:
            feasible &= ~limit.passed_by(limit.means, self.baseline(limit.means))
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


def require_problem(problem: object) -> Problem:
    if not isinstance(problem, Problem):
        raise InputError(f"A Problem, such as Replay, is needed, not {type(problem).__name__}.")
    return problem


def require_count(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        wanted = "a positive whole number" if least == 1 else f"a whole number of at least {least}"
        raise InputError(f"{name} must be {wanted}, not {value!r}.")
    return int(value)


def require_positive(name: str, value: float) -> float:
    if not isinstance(value, Real) or not 0 < value < np.inf:
        raise InputError(f"{name} must be positive and finite, not {value!r}.")
    return float(value)


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def require_names(name: str, value: Sequence[str]) -> list[str]:
    if np.ndim(value) != 1 or not all(isinstance(each, str) for each in value):
        raise InputError(f"{name} must be a list of column names, not {value!r}.")
    return list(value)


def require_numbers(name: str, values: object) -> np.ndarray:
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from error
    require_all(f"{name} must be finite", array, np.isfinite(array))
    return array


def require_all(rule: str, values: np.ndarray, valid: np.ndarray) -> None:
    if not valid.all():
        where = tuple(np.argwhere(~valid)[0].tolist())
        raise InputError(f"{rule}; found {values[where]} at position {where}.")


def _batch_sizes(batches: int, batch_size: int | Sequence[int]) -> list[int]:
    require_count("batches", batches)
    sizes = [batch_size] * batches if np.ndim(batch_size) == 0 else list(np.asarray(batch_size))
    if len(sizes) != batches:
        raise InputError(f"batch_size lists {len(sizes)} sizes for {batches} batches.")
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
