"""Sufficient statistics of one metric, by arm and batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.core.linalg import pad_to, weighted_gram


@dataclass(frozen=True)
class Statistics:
    """Weighted sums over units. Outcomes are measured from `centre`, to keep their precision."""

    centre: Tensor  # (...,)
    gram: Tensor  # (..., n_arms, n_columns, n_columns): x x'
    moment: Tensor  # (..., n_arms, n_columns): x y
    square: Tensor  # (..., n_arms): y^2
    count: Tensor  # (..., n_arms): observations behind `square`
    batch_design: Tensor  # (..., n_arms, n_columns, n_batches): x
    batch_outcome: Tensor  # (..., n_arms, n_batches): y
    spread: Tensor  # (..., 2): second and fourth powers about each batch's own mean

    @property
    def weight(self) -> Tensor:
        """Units seen, (..., n_arms)."""
        return self.gram[..., 0, 0]

    def recentred(self, centre: Tensor) -> "Statistics":
        shift = (self.centre - centre)[..., None]
        return replace(
            self,
            centre=centre,
            moment=self.moment + shift[..., None] * self.gram[..., 0],
            square=self.square + 2 * shift * self.moment[..., 0] + shift**2 * self.weight,
            batch_outcome=self.batch_outcome + shift[..., None] * self.batch_design[..., 0, :],
        )

    def padded(self, n_arms: int, n_columns: int) -> "Statistics":
        n_batches = self.batch_outcome.shape[-1]
        return replace(
            self,
            gram=pad_to(self.gram, n_arms, n_columns, n_columns),
            moment=pad_to(self.moment, n_arms, n_columns),
            square=pad_to(self.square, n_arms),
            count=pad_to(self.count, n_arms),
            batch_design=pad_to(self.batch_design, n_arms, n_columns, n_batches),
            batch_outcome=pad_to(self.batch_outcome, n_arms, n_batches),
        )


def rows_by_arm(arm: Tensor, n_arms: int) -> tuple[Tensor, ...]:
    # A stable sort of 16-bit keys is a radix sort; the limit on arms keeps them in range.
    order = arm.to(torch.int16).argsort(stable=True)
    return order.split(torch.bincount(arm, minlength=n_arms).tolist())


def gram_by_arm(design: Tensor, arm: Tensor, n_arms: int, weight: Tensor | None = None) -> Tensor:
    """Sum of w x x' over each arm's rows: (..., n, p) -> (..., n_arms, p, p)."""
    if design.dim() > 2:
        members = torch.nn.functional.one_hot(arm, n_arms).to(design)
        return weighted_gram(design, members if weight is None else members * weight[..., None])
    rows = design if weight is None else design * weight.sqrt()[:, None]
    blocks = (rows.index_select(0, members) for members in rows_by_arm(arm, n_arms))
    return torch.stack([block.T @ block for block in blocks])


def summarise(
    design: Tensor,
    arm: Tensor,
    outcome: Tensor,
    n_arms: int,
    weight: Tensor | None = None,
    within_variance: Tensor | None = None,
) -> Statistics:
    """Statistics of one batch: design (..., n, p); arm, outcome and weight (..., n).

    A weight counts as that many units. Where a row is the mean of `weight` units,
    `within_variance` (..., n) is their sample variance, or NaN if that is not known.
    """
    units = torch.ones_like(outcome) if weight is None else weight
    centre = (units * outcome).sum(-1) / units.sum(-1).clamp_min(1e-300)
    residual = outcome - centre[..., None]
    # The outcome rides along as a last column, so one product gives every sum.
    joint = gram_by_arm(torch.cat([design, residual[..., None]], -1), arm, n_arms, weight)
    gram, moment, square = joint[..., :-1, :-1], joint[..., :-1, -1], joint[..., -1, -1]
    count = gram[..., 0, 0]
    fourth = (units * residual.square().square()).sum(-1)
    if within_variance is not None:
        freedom = (units - 1).clamp_min(0) * within_variance.isfinite()
        within_variance = within_variance.nan_to_num()
        square = square.scatter_add(-1, arm, freedom * within_variance)
        count = torch.zeros_like(count).scatter_add(-1, arm, freedom + 1)
        fourth = fourth + 3 * (freedom * within_variance**2).sum(-1)
    return Statistics(
        centre=centre,
        gram=gram,
        moment=moment,
        square=square,
        count=count,
        batch_design=gram[..., :1],
        batch_outcome=moment[..., :1],
        spread=torch.stack([square.sum(-1), fourth], -1),
    )


def combine(parts: Sequence[Statistics], *, same_batch: bool = False) -> Statistics:
    """Pool statistics: successive batches, or with `same_batch` the pieces of one."""
    n_arms = max(part.moment.shape[-2] for part in parts)
    n_columns = max(part.moment.shape[-1] for part in parts)
    sizes = torch.stack([part.weight.sum(-1) for part in parts])
    centres = torch.stack([part.centre for part in parts])
    centre = (sizes * centres).sum(0) / sizes.sum(0).clamp_min(1e-300)
    parts = [part.recentred(centre).padded(n_arms, n_columns) for part in parts]

    def total(field: str) -> Tensor:
        return sum((getattr(part, field) for part in parts[1:]), getattr(parts[0], field))

    def by_batch(field: str) -> Tensor:
        return total(field) if same_batch else torch.cat([getattr(p, field) for p in parts], -1)

    spread = total("spread")
    if same_batch:
        gap = (centres - centre).square()
        spread = spread + torch.stack([(sizes * gap).sum(0), (sizes * gap**2).sum(0)], -1)
    return Statistics(
        centre=centre,
        gram=total("gram"),
        moment=total("moment"),
        square=total("square"),
        count=total("count"),
        batch_design=by_batch("batch_design"),
        batch_outcome=by_batch("batch_outcome"),
        spread=spread,
    )
