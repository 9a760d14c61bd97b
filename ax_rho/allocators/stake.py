"""The metrics on which a final choice rests, where there are several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from ax_rho.models.posterior import Posterior


@dataclass(frozen=True)
class Stake:
    """An objective or a guardrail. Its room is `mean - ratio * the baseline's mean - threshold`.

    Attributes:
        posterior: Of a metric of which more is better, on the targets' leading columns.
        threshold: None for an objective without one: all gains over the worst arm then count.
        sigmas: The standard errors by which a guardrail's room must in the end exceed 0.
        by_person: What is added to each target's room under each arm, (n_targets, n_arms).
    """

    posterior: Posterior
    threshold: float | None = None
    baseline: int = 0
    ratio: float = 0.0
    sigmas: float = 0.0
    by_person: Tensor | None = None

    @property
    def width(self) -> int:
        return self.posterior.mean.shape[-1]

    def regressed(self, rows: Tensor, new_rows: Tensor) -> Self:
        """The same in other columns, by least squares over people given in both."""
        onto, old = torch.linalg.pinv(new_rows) @ rows[:, : self.width], self.posterior
        new = replace(old, mean=old.mean @ onto.T, own=onto @ old.own, shared=onto @ old.shared)
        return replace(self, posterior=new)

    def among(self, arms: Tensor) -> Self:
        """For the arms of a mask (n_arms,). A posterior may be of those alone already."""
        is_whole = len(self.posterior.mean) == len(arms)
        return replace(
            self,
            posterior=self.posterior.among(arms) if is_whole else self.posterior,
            baseline=int(arms[: self.baseline].sum()),
            by_person=None if self.by_person is None else self.by_person[:, arms],
        )

    def coefficients(self, n_worlds: int, generator: torch.Generator) -> Tensor:
        """Draws, (n_worlds, n_arms, width)."""
        return self.posterior.mean + _deviations(self.posterior, n_worlds, generator)

    def by_arm(
        self, context: Tensor, n_worlds: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The room if everyone got one arm: its mean (n_arms,), and errors (n_worlds, n_arms)."""
        at = self.posterior.at(context[: self.width])
        mean, moves = at.mean[:, 0], _deviations(at, n_worlds, generator)[..., 0]
        if self.threshold is None:
            moves = moves - moves.mean(-1, keepdim=True)
            return above_worst(mean, moves.square().mean(0)), moves
        mean = mean - self.ratio * mean[self.baseline] - self.threshold
        return mean, moves - self.ratio * moves[:, self.baseline, None]


def _deviations(posterior: Posterior, n_worlds: int, generator: torch.Generator) -> Tensor:
    n_arms, _, n_own = posterior.own.shape
    own, shared = (
        torch.randn(*shape, n_worlds // 2, generator=generator).to(posterior.mean)
        for shape in [(n_arms, n_own), posterior.shared.shape[-1:]]
    )
    half = posterior.deviations(own, shared).movedim(-1, 0)
    return torch.stack([half, -half], 1).flatten(0, 1)


def above_worst(mean: Tensor, variance: Tensor) -> Tensor:
    """Means measured from a standard error below the worst of them."""
    return mean - (mean - variance.sqrt()).min()


@dataclass(frozen=True)
class Stakes:
    """All that the final choice rests on, for the targets of a `FinalChoice`.

    Attributes:
        objectives: Where there are several, in units of how much the arms differ in each.
        single: The arms that may go to everyone, (n_arms,).
        mixes: Whether a policy may be chosen, which gives people different arms.
        budgets: For each, what a target costs over its allowance, (n_targets, n_arms).
    """

    objectives: Sequence[Stake]
    guardrails: Sequence[Stake]
    single: Tensor
    mixes: bool = False
    budgets: Sequence[Tensor] = ()
    status_quo: int | None = None

    @property
    def all(self) -> list[Stake]:
        return [*self.objectives, *self.guardrails]

    def among(self, arms: Tensor) -> Self:
        return replace(
            self,
            objectives=[stake.among(arms) for stake in self.objectives],
            guardrails=[stake.among(arms) for stake in self.guardrails],
            single=self.single[arms.to(self.single)],
            budgets=[costs[..., arms] for costs in self.budgets],
            status_quo=self.status_quo and int(arms[: self.status_quo].sum()),
        )


def weightings(normal: Tensor) -> Tensor:
    """Standard normals (n, n_objectives) as directions, even over the positive unit sphere."""
    return torch.nn.functional.normalize(normal.abs())


def reach(rooms: Sequence[Tensor], directions: Tensor) -> Tensor:
    """How far along its world's direction each contender dominates, (n_worlds, n_contenders).

    That is the least over the objectives of `room / weight`. The hypervolume of a set is
    proportional to the mean over directions of its best reach, to the power of their number
    (Zhang and Golovin 2020). Unlike a weighted sum, it also finds the dents in a frontier.
    """
    pairs = zip(rooms, directions.T, strict=True)
    return reduce(torch.minimum, (room / weight[:, None] for room, weight in pairs))
