"""One simulated experiment, with what the strategy did beside what was true."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.client import BatchClient
from ax_rho.comparison.arena import seed_for, stream
from ax_rho.comparison.problems.base import OUTCOME, PARAMETER, Problem, Units
from ax_rho.comparison.rivals import Rival
from ax_rho.errors import InputError
from ax_rho.strategies import uniform_strategy


class _ThroughAx(Rival):
    def __init__(self, problem: Problem, strategy: GenerationStrategy, seed: int) -> None:
        self.client = client = BatchClient(random_seed=seed)
        self._arms = pd.Index(problem.arms)
        arms = ChoiceParameterConfig(PARAMETER, list(problem.arms), "str", is_ordered=False)
        client.configure_experiment(parameters=[arms])
        if problem.status_quo is not None:
            client.set_status_quo({PARAMETER: problem.status_quo})
        client.configure_optimization(
            objective=f"-{OUTCOME}" if problem.minimize else OUTCOME,
            outcome_constraints=[limit.expression for limit in problem.limits],
        )
        client.set_generation_strategy(uniform_strategy(protect=False))
        client.set_generation_strategy(strategy.clone_reset())

    def assign(self, people: pd.DataFrame) -> np.ndarray:
        assigned = self.client.get_next_batch(people.rename_axis("unit_id").reset_index())
        return self._arms.get_indexer(assigned[PARAMETER])

    def learn(self, people: pd.DataFrame, arms: np.ndarray, outcomes: pd.DataFrame) -> None:
        self.client.attach_outcomes(outcomes.rename_axis("unit_id").reset_index())

    def recommend(self, people: pd.DataFrame) -> np.ndarray:
        if self.problem.goal == "policy":
            return self._arms.get_indexer(self.client.recommend(people)[PARAMETER])
        best = self.client.get_best_parameterization()[0][PARAMETER]
        return np.full(len(people), self._arms.get_loc(best))


class Replication:
    """One run of a problem under a strategy, a batch at a time. `replicate` runs it whole."""

    def __init__(
        self,
        problem: Problem,
        strategy: GenerationStrategy | Rival,
        index: int = 0,
        *,
        seed: int = 0,
    ) -> None:
        self.problem, self.world = problem, problem.world(stream(seed, index, "world"))
        if isinstance(strategy, Rival):
            self._player = copy.deepcopy(strategy)
        else:
            self._player = _ThroughAx(problem, strategy, seed_for(seed, index, "ax") % 2**32)
        self._player.start(problem, stream(seed, index, "rival"))
        self._limit_noise = stream(seed, index, "limits")
        self._played: list[tuple[Units, np.ndarray]] = []
        self._late: list[tuple[pd.DataFrame, np.ndarray, pd.DataFrame]] = []

    @property
    def client(self) -> BatchClient:
        """The client that ran the experiment."""
        if not isinstance(self._player, _ThroughAx):
            raise InputError("A Rival runs without Ax, so this replication has no client.")
        return self._player.client

    def run_batch(self) -> pd.DataFrame:
        """Assign the next batch and report its outcomes, save those that come late."""
        units = self.world.next_batch()
        people = _table(units, sum(len(arms) for _, arms in self._played))
        arms = self._player.assign(people)
        self._played.append((units, arms))
        outcomes = pd.DataFrame({OUTCOME: self.world.observe(arms)}, people.index)
        for limit in self.problem.limits:
            means = units.means_of(limit)[np.arange(len(arms)), arms]
            outcomes[limit.metric] = self.world.observe_limit(limit, means, self._limit_noise)
        self._report_late()
        late = self.world.late(outcomes[OUTCOME].to_numpy())
        if late.any():
            self._late.append((people[late], arms[late], outcomes[late]))
        if not late.all():
            self._player.learn(people[~late], arms[~late], outcomes[~late])
        given = {PARAMETER: np.array(self.problem.arms)[arms]}
        return people.assign(**given, **outcomes).rename_axis("unit_id").reset_index()

    def _report_late(self) -> None:
        while self._late:
            self._player.learn(*self._late.pop())

    def finish(self) -> Self:
        """Run the batches that are left, and report every outcome."""
        while len(self._played) < self.problem.batches:
            self.run_batch()
        self._report_late()
        return self

    @property
    def batches(self) -> pd.DataFrame:
        """A row for each batch so far: each metric's true mean as assigned, and `broken`."""
        return pd.DataFrame([self.truth_of(arms, units) for units, arms in self._played])

    @property
    def shares(self) -> pd.DataFrame:
        """Each arm's share of each batch so far."""
        names = self.problem.arms
        rows = [np.bincount(arms, minlength=len(names)) / len(arms) for _, arms in self._played]
        return pd.DataFrame(rows, columns=names)

    def true_means(self, metric: str = OUTCOME) -> pd.Series:
        """Each arm's mean had all units so far got it: what `estimate_effects` estimates."""
        limits = {limit.metric: limit for limit in self.problem.limits}
        means = [
            u.means if metric == OUTCOME else u.means_of(limits[metric]) for u, _ in self._played
        ]
        return pd.Series(np.concatenate(means).mean(0), self.problem.arms)

    @property
    def population(self) -> pd.DataFrame:
        """The people on whom recommendations are scored."""
        return _table(self.world.population, 0)

    @property
    def best_arm(self) -> str:
        """The arm that is truly best for that population, of those that meet the limits."""
        population, problem = self.world.population, self.problem
        values = problem.sign * np.average(population.means, 0, population.weights)
        return problem.arms[np.where(problem.feasible_arms, values, -np.inf).argmax()]

    @cached_property
    def _recommended(self) -> np.ndarray:
        return self.finish()._player.recommend(self.population)

    @property
    def picked_arm(self) -> str:
        """The arm that the strategy recommends at the end; for a policy, its commonest."""
        return self.problem.arms[np.bincount(self._recommended).argmax()]

    @property
    def recommendation(self) -> pd.Series:
        """As a row of `batches`, for the strategy's final recommendation."""
        return self.truth_of(self._recommended, self.world.population)

    def truth_of(self, arms: np.ndarray, units: Units) -> pd.Series:
        rows, problem = np.arange(len(arms)), self.problem
        found = {OUTCOME: np.average(units.means[rows, arms], weights=units.weights)}
        broken = False
        for limit in problem.limits:
            means = units.means_of(limit)
            found[limit.metric] = np.average(means[rows, arms], weights=units.weights)
            baseline = problem.baseline(np.average(means, 0, units.weights))
            broken |= bool(limit.passed_by(found[limit.metric], baseline))
        return pd.Series(found | {"broken": broken})


def replicate(
    problem: Problem, strategy: GenerationStrategy | Rival, index: int = 0, *, seed: int = 0
) -> Replication:
    """Run one whole replication, to look at its client beside the truth."""
    return Replication(problem, strategy, index, seed=seed).finish()


def _table(units: Units, first_id: int) -> pd.DataFrame:
    return pd.DataFrame(units.features, pd.RangeIndex(first_id, first_id + len(units.means)))
