"""One replication's world, and a record of what was done in it, whoever assigns the arms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.featureless import ArmWorld
from ax_rho.comparison.problems.problem import OUTCOME, Columns, Problem, Units


def stream(seed: int, replication: int, purpose: str) -> np.random.Generator:
    """Random numbers that depend on nothing else, least of all on the strategy."""
    return np.random.default_rng([seed, replication, *purpose.encode()])


@dataclass(frozen=True)
class Played:
    """A batch that has been run. A row is a unit, or with `count` all the units on one arm."""

    features: Columns
    arms: np.ndarray
    outcomes: np.ndarray  # in the problem's own sign
    count: np.ndarray | None
    variance: np.ndarray | None  # of the units behind each row
    regret: float  # summed over the units
    by_arm: Columns  # each metric's true mean had all of these units got each arm
    assigned: dict[str, float]  # each metric's true mean as assigned, and `broken`


class Truth:
    """Call `arrive`, then `play` or `play_totals`, for each batch."""

    def __init__(self, problem: Problem, seed: int, index: int) -> None:
        self.problem, self.seed, self.index = problem, seed, index
        self.world = problem.world(stream(seed, index, "world"))
        self.population = self.world.population
        self.played: list[Played] = []
        self._feasible = problem.feasible_arms
        self._others = problem.limits + problem.objectives  # the metrics beside the outcome
        self._limit_noise = [stream(seed, index, f"limit {x.metric}") for x in self._others]

    def ids(self, batch: int) -> range:
        """Replications share no ids, so their arms are drawn apart even under one seed."""
        sizes = self.problem.batch_sizes
        first = self.index * sum(sizes) + sum(sizes[:batch])
        return range(first, first + sizes[batch])

    def keys(self, batch: int) -> np.ndarray:
        """The ids as an experiment keys them."""
        ids = self.ids(batch)
        return np.arange(ids.start, ids.stop, dtype="uint64")

    def arrive(self) -> Units:
        self.units = self.world.next_batch()
        return self.units

    def people(self) -> pd.DataFrame:
        """The units who have just arrived, indexed by their ids."""
        return pd.DataFrame(self.units.features, self.ids(len(self.played)))

    def play(self, arms: np.ndarray) -> Columns:
        """Each metric's values (n_units,), given the units' arms."""
        found = {OUTCOME: self.world.observe(arms)}
        for limit, rng in zip(self._others, self._limit_noise, strict=True):
            means = self.units.means_of(limit)[np.arange(len(arms)), arms]
            found[limit.metric] = self.world.observe_limit(limit, means, rng)
        self._record(self.units, arms, found[OUTCOME])
        return found

    def play_totals(self, shares: np.ndarray) -> Played:
        """Give the arms these shares, rounded without bias as a stratified draw does."""
        size, limits = len(self.units.means), self.problem.limits
        # In the order of their cost, rounding moves the total by less than the range of costs.
        order = np.argsort(limits[0].means) if limits else np.arange(len(shares))
        shift = stream(self.seed, self.index, f"round {len(self.played)}").random()
        edges, counts = shares[order].cumsum(), np.empty(len(shares), np.int64)
        edges = np.floor(size * (edges / edges[-1]) + shift).clip(0, size)
        counts[order] = np.diff(edges, prepend=0)
        means, variances = cast(ArmWorld, self.world).observe_totals(counts)
        rows = Units({}, self.units.means[:1].repeat(len(counts), 0), counts)
        self._record(rows, np.arange(len(counts)), means, variances)
        return self.played[-1]

    def _record(
        self,
        units: Units,
        arms: np.ndarray,
        outcomes: np.ndarray,
        variances: np.ndarray | None = None,
    ) -> None:
        lost = self.gaps(units.means)[np.arange(len(arms)), arms]
        regret = lost.sum() if units.weights is None else lost @ units.weights
        truth = self.true_means(units, arms)
        self.played.append(
            Played(units.features, arms, outcomes, units.weights, variances, regret, *truth)
        )

    def true_means(self, units: Units, arms: np.ndarray) -> tuple[Columns, dict[str, float]]:
        """`Played.by_arm` and `Played.assigned` for these units on these arms."""
        problem, shares, rows = self.problem, units.shares, np.arange(len(arms))
        means = {OUTCOME: units.means} | {x.metric: units.means_of(x) for x in self._others}
        by_arm = {metric: shares @ values for metric, values in means.items()}
        assigned = {metric: shares @ values[rows, arms] for metric, values in means.items()}
        broken = any(
            limit.passed_by(assigned[limit.metric], problem.baseline(by_arm[limit.metric]))
            for limit in problem.limits
        )
        return by_arm, assigned | {"broken": broken}

    @property
    def by_arm(self) -> pd.DataFrame:
        """Each metric's true mean in the population, with a row for each arm."""
        anyhow = np.zeros(len(self.population.means), int)
        return pd.DataFrame(self.true_means(self.population, anyhow)[0])

    def gaps(self, means: np.ndarray) -> np.ndarray:
        """How far each arm falls short of the best one that meets the limits, (..., n_arms)."""
        values = self.problem.sign * means
        return values[..., self._feasible].max(-1, keepdims=True) - values

    @property
    def best_arm(self) -> int:
        """The best single arm for the population, of those that meet the limits."""
        gaps = self.gaps(self.population.shares @ self.population.means)
        return int(np.where(self._feasible, gaps, np.inf).argmin())
