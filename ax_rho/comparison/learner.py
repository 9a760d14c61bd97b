"""The linear model's view of many replications at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.comparison.problems.base import Goal, Problem, Units
from ax_rho.core import model, statistics
from ax_rho.core.posterior import Posterior
from ax_rho.tables.encoding import Encoding


class Learner:
    """Keeps the statistics of each replication, with larger outcomes made the better ones."""

    def __init__(
        self, problem: Problem, features: Sequence[str], prior: model.Prior | None, count: int
    ) -> None:
        self._features = list(features)
        self._prior = prior and replace(prior, mean=problem.sign * prior.mean)
        self._sign, self._n_arms = problem.sign, len(problem.arms)
        # One encoding serves all replications, so that none depends on its neighbours.
        sample = pd.DataFrame(problem.world(np.random.default_rng(0)).population.features)
        terms = [(name,) for name in features]
        self.encoding = Encoding(raw=prior is not None).extended(sample, terms)
        like = torch.zeros((), dtype=torch.float64)
        self._data = model.no_data(self._n_arms, self.encoding.width, like, count)

    def design(self, units: Sequence[Units]) -> Tensor:
        """(n_replications, n_units, n_columns)"""
        distinct = units[:1] if all(other is units[0] for other in units) else units
        columns = {
            name: np.concatenate([part.features[name] for part in distinct])
            for name in self._features
        }
        n_units = len(units[0].means)
        design = self.encoding.design(
            pd.DataFrame(columns, index=pd.RangeIndex(len(distinct) * n_units))
        )
        return design.unflatten(0, (len(distinct), n_units)).expand(len(units), -1, -1)

    def targets(self, populations: Sequence[Units], goal: Goal) -> Tensor:
        """The context that decides each unit's arm: its own, or the population's mean."""
        design = self.design(populations)
        if goal == "policy":
            return design
        means = [np.average(d, 0, p.weights) for d, p in zip(design, populations, strict=True)]
        return torch.from_numpy(np.stack(means))[:, None].expand_as(design)

    def add(self, units: Sequence[Units], arms: np.ndarray, outcomes: np.ndarray) -> None:
        self._add(self.design(units), arms, outcomes)

    def add_totals(self, counts: np.ndarray, means: np.ndarray, variances: np.ndarray) -> None:
        self._add(
            torch.ones(*counts.shape, 1, dtype=torch.float64),
            np.indices(counts.shape)[1],
            means,
            weight=torch.tensor(counts, dtype=torch.float64),
            within_variance=torch.tensor(variances),
        )

    def _add(self, design: Tensor, arms: np.ndarray, outcomes: np.ndarray, **rows: Tensor) -> None:
        signed = torch.from_numpy(self._sign * outcomes)
        batch = statistics.summarise(design, torch.tensor(arms), signed, self._n_arms, **rows)
        self._data = statistics.combine([self._data, batch])

    def posterior(self) -> Posterior:
        return model.fit(self._data, prior=self._prior)

    def choose(
        self,
        posterior: Posterior,
        populations: Sequence[Units],
        goal: Goal,
        allowed: np.ndarray | bool = True,
    ) -> np.ndarray:
        """The allowed arm with the best posterior mean, (n_replications, n_units)."""
        means = self.targets(populations, goal) @ posterior.mean.mT
        return np.where(allowed, means.numpy(), -np.inf).argmax(-1)
