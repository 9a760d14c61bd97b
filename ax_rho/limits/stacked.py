"""One set of limits for many simulated runs, each with its own scores and so its own prices."""

import copy
import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ax_rho.limits.projection import FeasibleSet

# Newton's method holds this many numbers at most: each limit's value for each run, unit and arm.
MOST_NUMBERS = 8_000_000


class StackedLimits(FeasibleSet):
    """A `FeasibleSet` without guardrails, whose scores are (n_runs, n_units, n_arms).

    Each run is projected as `single` alone would project it.
    """

    def __init__(self, single: FeasibleSet, n_runs: int) -> None:
        assert not single.guardrails
        vars(self).update(vars(single))
        self._single, self.prices = single, np.tile(single.prices, (n_runs, 1))
        self._failed = single
        if single.last is not None:
            scores, shares = (each.expand(n_runs, -1, -1) for each in single.last)
            self.last = scores, shares

    def narrowed(self, rows: Tensor) -> Self:
        """The same for some of the runs."""
        part = copy.copy(self)
        part.prices = self.prices[rows.cpu().numpy()]
        part.last = self.last and (self.last[0][rows], self.last[1][rows])
        return part

    def try_project(self, scores: Tensor, tolerance: float = 1e-9) -> Tensor | None:
        if not self.limits:
            return super().try_project(scores, tolerance)
        if self.open_arms is not None:
            scores = scores.masked_fill(~self.open_arms, -math.inf)
        fits = len(self.limits) * scores.numel() <= MOST_NUMBERS
        if fits and (found := self._by_newton(scores, tolerance)) is not None:
            self.prices, probabilities = found
            return probabilities
        projected, self.prices, self.last = [], self.prices.copy(), None
        for run, own in enumerate(scores):
            single = copy.copy(self._single)
            single.prices, single.last = self.prices[run], None
            if (alone := single.try_project(own, tolerance)) is None:
                self._failed = single
                return None
            projected.append(alone)
            self.prices[run] = single.prices
        return torch.stack(projected)

    def why_it_failed(self) -> str:
        return self._failed.why_it_failed()

    def _all_values(self) -> Tensor:
        return torch.stack([self.values_of(limit) for limit in self.limits])

    def charges(self) -> Tensor:
        return torch.tensordot(self.weight.new_tensor(self.prices), self._all_values(), 1)

    def binding_values(self) -> Tensor:
        """(n_runs, n_binding, n_units, n_arms), with zeros where a run has fewer."""
        binding = self.prices > 0
        if not binding.any():
            return self.weight.new_zeros(len(binding), 0, len(self.weight), self.reserved.shape[-1])
        first = np.argsort(~binding, kind="stable")[:, : binding.sum(-1).max()]
        kept = self.weight.new_tensor(np.take_along_axis(binding, first, -1))
        return self.stacked.mT[torch.from_numpy(first)] * kept[..., None, None]
