"""Replications of one problem, run side by side and scored alike whoever assigns the arms."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
import pandas as pd
import torch

from ax_rho.comparison.learner import Learner
from ax_rho.comparison.problems.arm_means import ArmWorld
from ax_rho.comparison.problems.base import Problem, Units
from ax_rho.core.posterior import Posterior

POSTERIOR_DRAWS = 64  # antithetic pairs behind an expected regret


def stream(seed: int, replication: int, purpose: str) -> np.random.Generator:
    """Random numbers that depend on nothing else, least of all on the strategy."""
    return np.random.default_rng([seed, replication, *purpose.encode()])


def seed_for(seed: int, replication: int, purpose: str) -> int:
    return int(stream(seed, replication, purpose).integers(2**62))


class Arena:
    """Call `arrive`, then `play` or `play_totals`, for each batch; then `score`.

    Arrays have a leading dimension of replications. Outcomes are in the problem's own sign.
    """

    def __init__(self, problem: Problem, seed: int, replications: range) -> None:
        self.problem, self.seed, self.replications = problem, seed, replications
        self.worlds = [problem.world(stream(seed, index, "world")) for index in replications]
        self.populations = [world.population for world in self.worlds]
        self.judge = Learner(problem, problem.features, problem.prior, len(replications))
        self._feasible = problem.feasible_arms
        self._regrets: list[np.ndarray] = []
        self._violations: list[np.ndarray] = []
        self._seconds = 0.0

    def arrive(self) -> list[Units]:
        self.units = [world.next_batch() for world in self.worlds]
        return self.units

    def play(self, arms: np.ndarray) -> np.ndarray:
        """Outcomes of the units, given their arms (n_replications, n_units)."""
        outcomes = np.stack([w.observe(a) for w, a in zip(self.worlds, arms, strict=True)])
        self.judge.add(self.units, arms, outcomes)
        rows, n_arms = np.arange(arms.shape[1]), len(self.problem.arms)
        regrets = [
            self._gaps(units.means)[rows, chosen].sum()
            for units, chosen in zip(self.units, arms, strict=True)
        ]
        self._record(regrets, np.stack([np.bincount(a, minlength=n_arms) for a in arms]))
        return outcomes

    def apportion(self, shares: np.ndarray) -> np.ndarray:
        """Whole counts (n_replications, n_arms), rounded without bias as a stratified draw does."""
        size = len(self.units[0].means)
        shifts = [
            stream(self.seed, i, f"round {len(self._regrets)}").random() for i in self.replications
        ]
        edges = shares.cumsum(-1)
        edges = np.floor(size * (edges / edges[:, -1:]) + np.array(shifts)[:, None]).clip(0, size)
        return np.diff(edges, prepend=0).astype(np.int64)

    def play_totals(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each arm's sample mean and variance, given its units (n_replications, n_arms)."""
        worlds = cast(list[ArmWorld], self.worlds)
        totals = [w.observe_totals(c) for w, c in zip(worlds, counts, strict=True)]
        means, variances = np.stack(totals, 1)
        self.judge.add_totals(counts, means, variances)
        gaps = self._gaps(np.stack([units.means[0] for units in self.units]))
        self._record((gaps * counts).sum(-1), counts)
        return means, variances

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Counts the strategy's own work. Other threads and processes do not inflate it."""
        start = time.thread_time()
        yield
        self._seconds += time.thread_time() - start

    def score(self, own: np.ndarray) -> pd.DataFrame:
        """A row for each replication, given the strategy's arm for each unit of the population."""
        problem, posterior = self.problem, self.judge.posterior()
        common = self.judge.choose(posterior, self.populations, problem.goal, self._feasible)
        runs = pd.DataFrame({"replication": self.replications})
        for prefix, choices in (("", common), ("own_", own)):
            gaps = self._chosen_gaps([units.means for units in self.populations], choices)
            runs[f"{prefix}regret"] = self._average(gaps)
            runs[f"{prefix}right_pick"] = self._average(gaps == 0)
        if problem.gaussian_prior is not None:
            runs["expected_regret"], runs["own_expected_regret"] = self._expected_regrets(
                posterior, common, own
            )
        curves = np.cumsum(self._regrets, 0).T
        shares = self._average(np.eye(len(problem.arms))[own]) if problem.limits else None
        return runs.assign(
            cumulative_regret=curves[:, -1],
            violations=np.mean(self._violations, 0),
            **({} if shares is None else {"own_violation": self._broken(shares)}),
            seconds=self._seconds / len(runs),
            units=[np.cumsum(problem.batch_sizes).tolist()] * len(runs),
            curve=curves.tolist(),
        )

    def _gaps(self, means: np.ndarray) -> np.ndarray:
        """How far each arm falls short of the best one that meets the limits, (..., n_arms)."""
        values = self.problem.sign * means
        return values[..., self._feasible].max(-1, keepdims=True) - values

    def _chosen_gaps(self, means: list[np.ndarray], choices: np.ndarray) -> np.ndarray:
        gaps = []
        for by_unit, units, chosen in zip(means, self.populations, choices, strict=True):
            if self.problem.goal == "best_arm":
                gaps.append(self._gaps(np.average(by_unit, 0, units.weights))[chosen])
            else:
                gaps.append(self._gaps(by_unit)[np.arange(len(chosen)), chosen])
        return np.stack(gaps)

    def _average(self, values: np.ndarray) -> np.ndarray:
        """Over each population: (n_replications, n_units, ...) -> (n_replications, ...)."""
        pairs = zip(values, self.populations, strict=True)
        return np.stack([np.average(by_unit, 0, units.weights) for by_unit, units in pairs])

    def _expected_regrets(self, posterior: Posterior, *choices: np.ndarray) -> list[np.ndarray]:
        """Regret averaged over the exact posterior: the same mean, with far less noise."""
        targets = self.judge.targets(self.populations, self.problem.goal)
        n_arms, n_columns, n_factors = posterior.shared.shape[-3:]
        shape = (n_factors + n_arms * n_columns, POSTERIOR_DRAWS)
        draws = [stream(self.seed, i, "score").standard_normal(shape) for i in self.replications]
        normal = torch.from_numpy(np.stack(draws))
        deviations = posterior.deviations(
            normal[:, n_factors:].unflatten(1, (n_arms, n_columns)), normal[:, None, :n_factors]
        )
        means = targets @ posterior.mean.mT
        moves = (targets[:, None] @ deviations)[:, self._feasible]
        centre = means.mT[:, self._feasible, :, None]
        best = ((centre + moves).amax(1) + (centre - moves).amax(1)).mean(-1, keepdim=True) / 2
        gaps = (best - means).numpy()
        return [self._average(np.take_along_axis(gaps, c[..., None], -1)[..., 0]) for c in choices]

    def _record(self, regrets: np.ndarray | list[float], counts: np.ndarray) -> None:
        self._regrets.append(np.asarray(regrets))
        self._violations.append(self._broken(counts / counts.sum(-1, keepdims=True)))

    def _broken(self, shares: np.ndarray) -> np.ndarray:
        broken = np.zeros(len(shares), dtype=bool)
        for limit in self.problem.limits:
            broken |= limit.passed_by(shares @ limit.means, self.problem.baseline(limit.means))
        return broken.astype(float)
