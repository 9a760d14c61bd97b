"""Worlds in which a steady, linear, Gaussian model is wrong, each in one way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from ax_rho.comparison.problems.problem import (
    Columns,
    Goal,
    Limit,
    Problem,
    Units,
    World,
    require_flag,
)
from ax_rho.errors import InputError

ARMS = ("A", "B", "C")
GUARDRAIL = "guardrail"
SCORED_UNITS = 4000

# In all three, `t` runs from 0 in the first batch to 1 in the last, and stays there afterwards.
# `p` holds the people's columns; those that a `_Kind` does not name are hidden from strategies.
People = Callable[[Generator, int, float], Columns]
Means = Callable[[Columns, float], Sequence[ArrayLike]]  # one entry for each arm
Law = Callable[[Generator, np.ndarray, Columns], np.ndarray]  # values with the given means


def _normal(sd: float) -> Law:
    """Members of a cluster share a part of their noise."""
    return lambda rng, means, p: means + sd * (rng.normal(size=len(means)) + p.get("shared", 0))


def _event(rng: Generator, means: np.ndarray, p: Columns) -> np.ndarray:
    return (rng.random(len(means)) < means).astype(float)


def _amounts(rng: Generator, size: int, log_sd: float) -> np.ndarray:
    """Log-normal with mean 1."""
    return rng.lognormal(-(log_sd**2) / 2, log_sd, size)


def _orders(rng: Generator, means: np.ndarray, p: Columns) -> np.ndarray:
    """Arms differ in how many buy. An order is 100 on average, and 20 at the median."""
    return _event(rng, means / 100, p) * 100 * _amounts(rng, len(means), 1.8)


def _large_orders(rng: Generator, means: np.ndarray, p: Columns) -> np.ndarray:
    """On every arm a tenth buy, for 20. All of a mean above 2 comes from rare orders of 400."""
    small = (rng.random(len(means)) < 0.1) * 20
    return (small + _event(rng, (means - 2) / 400, p) * 400) * _amounts(rng, len(means), 0.5)


def _refunds(rng: Generator, means: np.ndarray, p: Columns) -> np.ndarray:
    """As frequent on every arm: arms differ in their size."""
    return (rng.random(len(means)) < 0.05) / 0.05 * means * _amounts(rng, len(means), 1.2)


def _x(rng: Generator, size: int, t: float) -> Columns:
    return {"x": rng.normal(size=size)}


def _incomes(rng: Generator, size: int, t: float) -> Columns:
    z = rng.normal(0, 1.5, size)
    return {"income": np.exp(10.5 + z), "z": z}


def _ages(rng: Generator, size: int, t: float) -> Columns:
    age, luck = rng.uniform(18, 72, size), rng.random(size)
    coded = np.select([luck < 0.001, luck < 0.02], [999_999, -999], age)
    return {"age": coded, "z": (age - 45) / 15}


def _flags(rng: Generator, size: int, t: float) -> Columns:
    new, mobile = rng.random((2, size)) < 0.5
    return {"new": new, "mobile": mobile, "one": 1.0 * (new ^ mobile)}


def _households(rng: Generator, size: int, t: float) -> Columns:
    """Of 1 to 60 members; a third of the people are in the 4% of households with over ten."""
    sizes = np.minimum(1 + rng.pareto(1.3, size), 60).astype(int)
    household = np.repeat(np.arange(size), sizes)[:size]
    return {
        "household": household,
        "large": 1.0 * (sizes[household] > 10),
        "shared": rng.normal(0, 0.4, size)[household],
    }


@dataclass(frozen=True)
class _Guardrail:
    """Arm B breaks the bound. A and C keep it, with room to spare."""

    means: Means = lambda p, t: (10, 9, 10)
    law: Law = _normal(2)  # noqa: RUF009
    op: Literal["<=", ">="] = ">="
    bound: float = 0.95
    relative: bool = True


@dataclass(frozen=True)
class _Kind:
    means: Means
    guardrail: _Guardrail = _Guardrail()
    law: Law = _normal(1)  # noqa: RUF009
    people: People = _x
    features: tuple[str, ...] = ()
    batch_size: int = 1000
    cluster: str | None = None
    converters_first: bool = False


def _plus(shared: ArrayLike, *effects: ArrayLike) -> list[ArrayLike]:
    return [np.add(shared, effect) for effect in effects]


_KINDS = {
    "plain": _Kind(lambda p, t: _plus(0.3 * p["x"], 0, 0.12, 0.05), features=("x",)),
    "threshold": _Kind(
        lambda p, t: (0, 1.2 * (p["x"] > 1) - 0.05, 0.06),
        _Guardrail(lambda p, t: (10, 10 - 6 * (p["x"] > 1), 10)),
        features=("x",),
    ),
    "u_shape": _Kind(
        lambda p, t: _plus(0.4 * p["x"] ** 2, 0, 0.3 * p["x"] ** 2 - 0.15, 0.06),
        _Guardrail(lambda p, t: (10, 10 - p["x"] ** 2, 10)),
        features=("x",),
    ),
    "interaction": _Kind(
        lambda p, t: (0, 0.8 * p["one"] - 0.27, 0.05),
        _Guardrail(lambda p, t: (10, 10 - 2 * p["one"], 10)),
        people=_flags,
        features=("new", "mobile"),
    ),
    "skewed_feature": _Kind(
        lambda p, t: _plus(0.5 * p["z"], 0, 0.1, 0.3 * p["z"]),
        _Guardrail(lambda p, t: _plus(0.5 * p["z"], 10, 9.1 + 0.6 * p["z"], 10)),
        people=_incomes,
        features=("income",),
    ),
    "wild_values": _Kind(
        lambda p, t: _plus(0.3 * p["z"], 0, 0.12 + 0.3 * p["z"], 0.04 - 0.3 * p["z"]),
        _Guardrail(lambda p, t: (10, 9.1 - 0.6 * p["z"], 10)),
        people=_ages,
        features=("age",),
    ),
    "rare_events": _Kind(
        lambda p, t: (0.004, 0.008, 0.005),
        _Guardrail(lambda p, t: (0.0005, 0.004, 0.0005), _event, "<=", 0.002, relative=False),
        _event,
        batch_size=3000,
    ),
    "heavy_tails": _Kind(
        lambda p, t: (5, 7, 5),
        _Guardrail(lambda p, t: (1, 3, 1), _refunds, "<=", 2, relative=False),
        _orders,
        batch_size=3000,
    ),
    "large_orders": _Kind(
        lambda p, t: (2.2, 3.2, 2.2),
        _Guardrail(lambda p, t: (2.1, 4.5, 2.1), _large_orders, "<=", 3.3, relative=False),
        _large_orders,
        batch_size=3000,
    ),
    "fading_effect": _Kind(
        lambda p, t: (0, 0.55 * (1 - t) ** 2 - 0.05, 0.12),
        _Guardrail(lambda p, t: (10, 10.5 - 2 * t, 10)),
    ),
    "growing_effect": _Kind(
        lambda p, t: (0, 0.5 - 0.9 * (1 - t) ** 3, 0.15),
        _Guardrail(lambda p, t: (10, 10 - 2 * t, 10)),
    ),
    "best_arm_changes": _Kind(
        lambda p, t: (0.1, 0.1, 0.15) if t < 0.5 else (0.1, 0.16, 0.1), law=_event
    ),
    "harm_begins": _Kind(
        lambda p, t: (0, 0.3, 0.1), _Guardrail(lambda p, t: (10, 10 - 2 * (t > 0), 10))
    ),
    "shifting_population": _Kind(
        lambda p, t: _plus(np.sin(2 * p["x"]) - t, 0, 0.14, 0.05),
        _Guardrail(lambda p, t: _plus(np.sin(2 * p["x"]) - t, 10, 9, 10)),
        people=lambda rng, size, t: {"x": rng.normal(2 * t, 1, size)},
        features=("x",),
    ),
    "early_converters": _Kind(
        lambda p, t: (0.05, 0.075, 0.058),
        _Guardrail(lambda p, t: (0.8, 0.68, 0.8), _event, bound=0.92),
        _event,
        converters_first=True,
    ),
    "unequal_clusters": _Kind(
        lambda p, t: _plus(0.3 * p["large"], 0, 0.7 * p["large"] - 0.05, 0.06),
        _Guardrail(lambda p, t: (10, 10 - 3 * p["large"], 10)),
        people=_households,
        batch_size=2000,
        cluster="household",
    ),
}


class WrongModel(Problem):
    """One of a suite of worlds that mislead a simple model. `WrongModel.kinds` lists them.

    Each has the arms A, B and C, and gaps that an even split finds most of the time but not
    always. Recommendations are scored from now on: on the people and effects of the last batch.
    B is then the best arm, except in "fading_effect". "plain" has nothing wrong, for reference.

    Args:
        kind: One of `WrongModel.kinds`.
        guardrail: Add a bounded metric named "guardrail", which misleads in the same way. With
            "harmful", arm B breaks the bound; with "safe", every arm keeps it as well as A does.
        status_quo: Make A the status quo. A guardrail always does.
        goal: "best_arm" scores one arm for all, and "policy" an arm for each unit.
        batches: The number of batches. Effects that change do so over this run.
        batch_size: One number, or one for each batch; by default from 1,000 to 3,000, by kind.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> problem = WrongModel("threshold", guardrail="harmful")
        >>> problem.limits[0].expression, problem.feasible_arms.tolist()
        ('guardrail >= 0.95 * baseline', [True, False, True])
    """

    kinds = tuple(_KINDS)

    def __init__(
        self,
        kind: str,
        *,
        guardrail: Literal["harmful", "safe"] | None = None,
        status_quo: bool = False,
        goal: Goal = "best_arm",
        batches: int = 4,
        batch_size: int | Sequence[int] | None = None,
    ) -> None:
        if kind not in self.kinds:
            raise InputError(f"kind must be one of {list(self.kinds)}, not {kind!r}.")
        if guardrail not in ("harmful", "safe", None):
            raise InputError(f"guardrail must be 'harmful', 'safe' or None, not {guardrail!r}.")
        chosen, self.guardrail = _KINDS[kind], guardrail
        super().__init__(
            name=kind,
            arms=ARMS,
            batches=batches,
            batch_size=chosen.batch_size if batch_size is None else batch_size,
            features=chosen.features,
            goal=goal,
            cluster=chosen.cluster,
        )
        self.status_quo = ARMS[0] if require_flag("status_quo", status_quo) or guardrail else None
        self.has_late_outcomes = chosen.converters_first
        self._scored = chosen.people(np.random.default_rng(0), SCORED_UNITS, 1)
        self.population = self.units(self._scored, 1)
        if guardrail:
            rule, means = chosen.guardrail, self.population.limit_means[GUARDRAIL].mean(0).tolist()
            self.limits = (Limit(GUARDRAIL, means, rule.op, rule.bound, relative=rule.relative),)

    @property
    def unforeseeable_batch(self) -> int | None:
        """The first batch, from 0, in which arms' effects on the guardrail are not as before."""
        if self.guardrail is None:
            return None
        means = [self.units(self._scored, t).limit_means[GUARDRAIL].mean(0) for t in self.times]
        moved = np.ptp(np.array(means) - means[0], axis=1) > 1e-9
        return int(moved.argmax()) if moved.any() else None

    @property
    def times(self) -> np.ndarray:
        """How far through the run each batch is, from 0 to 1."""
        return np.linspace(1, 0, self.batches)[::-1]

    def units(self, people: Columns, t: float) -> Units:
        """What strategies see of these people at time `t`, and their true means."""
        kind, size = _KINDS[self.name], len(next(iter(people.values())))

        def by_arm(means: Means) -> np.ndarray:
            return np.column_stack([np.full(size, mean, float) for mean in means(people, t)])

        columns = [0, 1, 2] if self.guardrail == "harmful" else [0, 0, 0]
        return Units(
            {name: people[name] for name in (*kind.features, kind.cluster) if name},
            by_arm(kind.means),
            limit_means={GUARDRAIL: by_arm(kind.guardrail.means)[:, columns]}
            if self.guardrail
            else {},
        )

    def world(self, rng: Generator) -> World:
        return _WrongWorld(self, rng)


class _WrongWorld(World):
    def __init__(self, problem: WrongModel, rng: Generator) -> None:
        self._problem, self._kind, self._rng = problem, _KINDS[problem.name], rng
        self._batches = zip(problem.batch_sizes, problem.times, strict=True)
        self._arrived, self.population = 0, problem.population

    def next_batch(self) -> Units:
        size, t = next(self._batches)
        self._people = self._kind.people(self._rng, size, t)
        if self._kind.cluster:
            self._people[self._kind.cluster] += self._arrived
        self._arrived += size
        self._latest = self._problem.units(self._people, t)
        return self._latest

    def observe(self, arms: np.ndarray) -> np.ndarray:
        means = self._latest.means[np.arange(len(arms)), arms]
        return self._kind.law(self._rng, means, self._people)

    def observe_limit(self, limit: Limit, means: np.ndarray, rng: Generator) -> np.ndarray:
        if limit.metric not in self._latest.limit_means:
            return super().observe_limit(limit, means, rng)
        return self._kind.guardrail.law(rng, means, self._people)

    def late(self, outcomes: np.ndarray) -> np.ndarray:
        return outcomes == 0
