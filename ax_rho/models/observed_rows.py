"""The observed rows of any number of batches, or a sample of them, as a model reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ax_rho.data.tables.ids import smallest
from ax_rho.linalg import by_row_blocks, pad_to

SAMPLE_ROWS = 512
BY_ROW = ("design", "arm", "outcome", "weight", "batch", "key", "person")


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
    key: Tensor | None = None  # (n_rows,), long: as good as random, and the same in any order
    is_condensed: bool = False  # whether some rows only carry the moments of others
    is_heavy_tailed: bool = False
    person: Tensor | None = None  # (n_rows,), long: equal for the rows of one who came again

    @classmethod
    def shuffled(cls, design: Tensor, arm: Tensor, outcome: Tensor) -> "Rows":
        """One batch of different people, as a sample of all its rows."""
        key = torch.randperm(len(arm), generator=torch.Generator().manual_seed(0))
        weight, batch, n_arms = torch.ones_like(outcome), torch.zeros_like(arm), int(arm.max()) + 1
        return cls(design, arm, outcome, weight, batch, n_arms, key=key).lowest(len(arm))

    @property
    def people(self) -> Tensor:
        """`person`, or a number for each row if that is not known."""
        return torch.arange(len(self)).to(self.arm) if self.person is None else self.person

    def __len__(self) -> int:
        return len(self.outcome)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        tensors = {name: getattr(self, name) for name in BY_ROW}
        changed: dict[str, Any] = {name: change(t) for name, t in tensors.items() if t is not None}
        return replace(self, **changed)

    def subset(self, index: Tensor | slice) -> "Rows":
        return self._changed(lambda tensor: tensor[index])

    def lowest(self, size: int) -> "Rows":
        """The rows of lowest `key`, in that order: a sample that ignores how they were split."""
        assert self.key is not None
        chosen = torch.from_numpy(smallest(self.key.cpu().numpy(), size)).to(self.key)
        return self._changed(lambda tensor: tensor.index_select(0, chosen))

    def to(self, device: torch.device | str) -> "Rows":
        return self._changed(lambda tensor: tensor.to(device))

    def halves(self) -> tuple["Rows", "Rows"]:
        """Two independent halves: each arm's rows in turn, or as they were condensed."""
        if self.is_condensed and self.key is not None:
            return self.subset(self.key & 1 == 0), self.subset(self.key & 1 == 1)
        order = self.arm.argsort(stable=True)
        return self.subset(order[0::2]), self.subset(order[1::2])

    def sample_design(self) -> Tensor:
        """Up to `SAMPLE_ROWS` rows of the design, evenly spaced by weight."""
        count, reached = min(len(self), SAMPLE_ROWS), self.weight.cumsum(0)
        # An irrational offset keeps the points off the edges, where rounding would decide.
        points = (torch.arange(count).to(reached) + 0.5**0.5) * reached[-1] / count
        return self.design[torch.searchsorted(reached, points)]

    def residuals(self, mean: Tensor) -> Tensor:
        """The outcomes less their predictions from coefficients (n_arms, n_columns)."""

        def predict(design: Tensor, arm: Tensor) -> Tensor:
            return mean[arm[:, 0]].mul_(design).sum(-1, keepdim=True)

        width = mean.shape[1]
        return self.outcome - by_row_blocks(predict, width, self.design, self.arm[:, None])[:, 0]

    @cached_property
    def n_units(self) -> float:
        return float(self.weight.sum())

    @cached_property
    def digest(self) -> Tensor:
        """Sums (6,) that change with any weight, outcome, arm or feature, but not with order.

        They are of 1, m, y, m m, m y and y y, for the outcome y and a mixture m of the rest.
        """
        mixed = self.design @ torch.arange(1, self.design.shape[1] + 1).to(self.design).sin()
        values = torch.stack([self.design[:, 0], mixed + self.arm.to(mixed).sin(), self.outcome])
        products = (values * self.weight) @ values.T
        return products[[0, 0, 0, 1, 1, 2], [0, 1, 2, 1, 2, 2]].cpu()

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

    def with_even_noise(self) -> "Rows":
        """With less weight on each arm that varies more than the rest, as after one huge order.

        The low-rank fits have one noise variance, and would take such an arm's luck for its mean.
        """
        units = self.arm_weight.clamp_min(1e-300)
        mean = torch.bincount(self.arm, self.weight * self.outcome, self.n_arms) / units
        squares = self.weight * (self.outcome - mean[self.arm]).square()
        pooled, own = (
            squares.sum() / self.n_units,
            torch.bincount(self.arm, squares, self.n_arms) / units,
        )
        return replace(self, weight=self.weight * (pooled / own).where(own > pooled, 1.0)[self.arm])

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


def joined(parts: Sequence[Rows]) -> Rows:
    """The rows of all `parts`, in their order. Columns that earlier ones lack are 0."""
    if len(parts) == 1:
        return parts[0]
    width = max(part.design.shape[1] for part in parts)
    parts = [replace(part, design=pad_to(part.design, width)) for part in parts]
    names = [name for name in BY_ROW if getattr(parts[0], name) is not None]
    columns: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts]) for name in names
    }
    return replace(parts[0], **columns, is_condensed=any(part.is_condensed for part in parts))
