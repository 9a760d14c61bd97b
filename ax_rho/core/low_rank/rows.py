"""Observed rows, and the sums over arms and batches that every low-rank fit needs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ax_rho.core.linalg import by_row_blocks

SAMPLE_ROWS = 512
# Repeats of an outcome other than the commonest that rule out agreement by chance.
CONVINCING_COPIES = 20


@dataclass(frozen=True)
class Rows:
    """One row for each observed unit. A row's weight is the number of units that it counts for."""

    design: Tensor  # (n_rows, n_columns); column 0 is the constant 1
    arm: Tensor  # (n_rows,), long
    outcome: Tensor  # (n_rows,)
    weight: Tensor  # (n_rows,), positive
    batch: Tensor  # (n_rows,), long: rows with the same label share a batch effect
    n_arms: int
    past_batches: int = 0  # of the lowest labels, which set the level only if there is no other

    def __len__(self) -> int:
        return len(self.outcome)

    def subset(self, index: Tensor) -> "Rows":
        names = ("design", "arm", "outcome", "weight", "batch")
        return replace(self, **{name: getattr(self, name)[index] for name in names})

    def without_copies(self) -> "Rows":
        """The first of rows with the same design and arm, if such rows never differ in outcome.

        They are then one person met again, as in a replay. Taken for independent evidence,
        they would pass that person's noise off as an effect of their features.
        """
        fixed = torch.Generator().manual_seed(0)
        mixer = torch.rand(self.design.shape[1], generator=fixed, dtype=torch.float64)
        key = by_row_blocks(lambda x: (x * mixer).sum(1, keepdim=True), len(mixer), self.design)
        cell = key[:, 0].unique(return_inverse=True)[1] * self.n_arms + self.arm
        order = cell.argsort(stable=True)
        repeats = cell[order[1:]] == cell[order[:-1]]
        later, earlier = order[1:][repeats], order[:-1][repeats]
        copied = self.outcome[later]
        if len(copied) == 0 or not torch.equal(copied, self.outcome[earlier]):
            return self
        if (copied != copied.mode().values).sum() < CONVINCING_COPIES:
            return self
        return self.subset(torch.ones_like(self.arm, dtype=torch.bool).index_fill_(0, later, False))

    def sample_design(self) -> Tensor:
        """Up to `SAMPLE_ROWS` evenly spaced rows of the design."""
        return self.design[:: math.ceil(len(self) / SAMPLE_ROWS)]

    @cached_property
    def batch_position(self) -> Tensor:
        """Batch labels renumbered from 0 without gaps, (n_rows,)."""
        return self.batch.unique(return_inverse=True)[1]

    @cached_property
    def batch_weight(self) -> Tensor:
        return torch.bincount(self.batch_position, self.weight).to(self.weight)

    @cached_property
    def arm_weight(self) -> Tensor:
        return torch.bincount(self.arm, self.weight, minlength=self.n_arms).to(self.weight)

    def within_batches(self, values: Tensor) -> Tensor:
        """`values` (n_rows,) less the weighted mean of their batch."""
        totals = torch.bincount(self.batch_position, self.weight * values)
        return values - (totals / self.batch_weight)[self.batch_position]

    def outcome_scale(self) -> tuple[float, float]:
        """The outcomes' mean, and their spread within batches (never zero)."""
        total = self.weight.sum()
        centre = float(self.weight @ self.outcome / total)
        centred = self.outcome - centre
        overall = float(self.weight @ centred.square() / total) ** 0.5
        within = float(self.weight @ self.within_batches(centred).square() / total) ** 0.5
        if overall <= 1e-14 * abs(centre):
            return centre, abs(centre) or 1.0
        return centre, within if within > 1e-4 * overall else overall


class ArmGroups:
    """Each arm's rows, for sums that never spread the design over arms times columns."""

    def __init__(self, arm: Tensor, n_arms: int) -> None:
        self.order = arm.argsort(stable=True)
        self.sizes = torch.bincount(arm, minlength=n_arms)
        self.starts = self.sizes.cumsum(0) - self.sizes

    def members(self) -> tuple[Tensor, ...]:
        return self.order.split(self.sizes.tolist())

    def total(self, weights: Tensor, values: Tensor) -> Tensor:
        """Each arm's sum of `w_i v_i'`: (n_rows, d) and (n_rows, c) -> (n_arms, d, c)."""
        n_rows, width = weights.shape
        offsets = self.starts + n_rows * torch.arange(width, device=weights.device)[:, None]
        sums = torch.nn.functional.embedding_bag(
            self.order.repeat(width),
            values,
            offsets.flatten(),
            mode="sum",
            per_sample_weights=weights[self.order].T.flatten(),
        )
        return sums.unflatten(0, (width, -1)).transpose(0, 1)


def normal(generator: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    """Standard normal draws; single precision is ample for noise, and several times faster."""
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(like)
