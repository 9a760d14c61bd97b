"""Sufficient statistics of one metric, by arm and batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.data.moments import about
from ax_rho.linalg import block_rows, inverse_root, pad_to, weighted_gram

MOST_PERIODS, SHIFT_SWEEPS = 16, 10
SLOPE_RIDGE = 3.0  # Units' worth of pull towards no slope, for arms with fewer units than columns.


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
    spread: Tensor  # (..., 3): second, fourth and third powers about each batch's own mean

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

    def less(self, slopes: Tensor) -> "Statistics":
        """The sums of the outcomes less `x' slopes[arm]`. `spread` is left as it was."""
        taken = (self.gram @ slopes[..., None])[..., 0]
        return replace(
            self,
            moment=self.moment - taken,
            square=self.square + (slopes * (taken - 2 * self.moment)).sum(-1),
            batch_outcome=self.batch_outcome - (slopes[..., None] * self.batch_design).sum(-2),
        )

    def reordered(self, columns: Tensor) -> "Statistics":
        return replace(
            self,
            gram=self.gram[..., columns[:, None], columns],
            moment=self.moment[..., columns],
            batch_design=self.batch_design[..., columns, :],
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


def in_order_of_arm(arm: Tensor) -> Tensor:
    # NumPy's stable sort of 16-bit keys is a radix sort; the limit on arms keeps them in range.
    order = arm.to(torch.int16).cpu().numpy().argsort(kind="stable")
    return torch.from_numpy(order).to(arm.device)


def rows_by_arm(arm: Tensor, n_arms: int) -> tuple[Tensor, ...]:
    return in_order_of_arm(arm).split(torch.bincount(arm, minlength=n_arms).tolist())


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
    basis: Callable[[Tensor], Tensor] | None = None,
) -> Statistics:
    """Statistics of one batch: design (..., n, p); arm, outcome and weight (..., n).

    A weight counts as that many units. Where a row is the mean of `weight` units,
    `within_variance` (..., n) is their sample variance, or NaN if that is not known.
    The sums are of the columns `basis(design)`, which are never all held at once.
    """
    units = torch.ones_like(outcome) if weight is None else weight
    centre = (units * outcome).sum(-1) / units.sum(-1).clamp_min(1e-300)
    residual = outcome - centre[..., None]

    def sums(rows: slice) -> Tensor:
        columns = design[..., rows, :] if basis is None else basis(design[..., rows, :])
        # The outcome rides along as a last column, so one product gives every sum.
        columns = torch.cat([columns, residual[..., rows, None]], -1)
        part = None if weight is None else weight[..., rows]
        return gram_by_arm(columns, arm[..., rows], n_arms, part)

    step = max(block_rows(design.device), 256 * n_arms)
    joint = sums(slice(step))
    for start in range(step, arm.shape[-1], step):
        joint += sums(slice(start, start + step))
    gram, moment, square = joint[..., :-1, :-1], joint[..., :-1, -1], joint[..., -1, -1]
    count = gram[..., 0, 0]
    cubes = units * residual.square() * residual
    fourth = (cubes * residual).sum(-1)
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
        spread=torch.stack([square.sum(-1), fourth, cubes.sum(-1)], -1),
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
        second, fourth, third = torch.stack([part.spread for part in parts]).unbind(-1)
        *_, second, third, fourth = about([sizes, 0, second, third, fourth], centres - centre)
        spread = torch.stack([second, fourth, third], -1).sum(0)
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


def in_periods(
    data: Statistics, past_batches: int = 0, *, shifts: bool = True
) -> tuple[Statistics, Tensor]:
    """The sums with a long run's batches pooled into periods, which lengthen with their age.

    A fit then costs the same however long the run. With `shifts`, each batch's difference from
    its period is first taken out of its outcomes, so that it cannot pass for an arm's effect.

    Returns:
        The sums, and the number of batches in each period after the `past_batches` first ones.
    """
    n_batches = data.batch_outcome.shape[-1] - past_batches
    if n_batches <= MOST_PERIODS:
        return data, data.gram.new_ones(n_batches)
    ages = [max(j, round(n_batches ** (j / MOST_PERIODS))) for j in range(1, MOST_PERIODS + 1)]
    span = torch.tensor([0, *ages], device=data.gram.device).diff().flip(0)
    period = torch.repeat_interleave(torch.cat([span.new_ones(past_batches), span]))
    members = torch.nn.functional.one_hot(period).to(data.gram)
    pooled = replace(
        data, batch_design=data.batch_design @ members, batch_outcome=data.batch_outcome @ members
    )
    if shifts:
        shift = _batch_shifts(data, pooled, members)[..., None, :]
        taken = data.batch_design[..., 0, :] * shift
        pooled = replace(
            pooled,
            moment=data.moment - (data.batch_design @ shift[..., None])[..., 0],
            square=data.square + ((taken - 2 * data.batch_outcome) * shift).sum(-1),
            batch_outcome=pooled.batch_outcome - taken @ members,
        )
    return pooled, span.to(data.gram)


def _batch_shifts(data: Statistics, pooled: Statistics, members: Tensor) -> Tensor:
    """Shrunken d (..., n_batches) in `outcome = slopes_a' x + level_(a, period) + d_batch`."""
    design, units = data.batch_design, data.batch_design[..., 0, :]
    in_period, size = pooled.batch_design[..., 0, :].clamp_min(1e-300), units.sum(-2)
    # Without slopes, a batch that is better targeted would seem a better batch.
    means = pooled.batch_design / in_period.unsqueeze(-2)
    apart = design - (means @ members.T) * units.unsqueeze(-2)
    gram = data.gram - means @ pooled.batch_design.mT
    moment = data.moment[..., None] - means @ pooled.batch_outcome[..., None]
    square = data.gram.diagonal(0, -2, -1).sum(-2) / data.weight.sum(-1, keepdim=True)
    gram.diagonal(0, -2, -1).add_(SLOPE_RIDGE * square.where(square > 0, 1).unsqueeze(-2))
    root = inverse_root(gram).mT
    apart, moment = (root @ apart).flatten(-3, -2), (root @ moment).flatten(-3, -2)

    def taken(by_period: Tensor, by_slope: Tensor) -> Tensor:
        """What the levels and the slopes, now uncorrelated, take from each batch's total."""
        levels = units * (by_period / in_period @ members.T)
        return levels.sum(-2) + (apart.mT @ by_slope)[..., 0]

    left = data.batch_outcome.sum(-2) - taken(pooled.batch_outcome, moment)
    fitted = (pooled.batch_outcome.square() / in_period).sum((-2, -1)) + moment.square().sum(
        (-2, -1)
    )
    noise = ((data.square.sum(-1) - fitted) / data.count.sum(-1)).clamp_min(1e-300)[..., None]
    spread = (left.square() - noise * size).sum(-1, True) / size.square().sum(-1, True)
    weight = spread.clamp_min(0) / (spread.clamp_min(0) * size + noise)
    shift = left * weight
    for _ in range(SHIFT_SWEEPS):
        shift = (
            left + taken(units * shift.unsqueeze(-2) @ members, apart @ shift[..., None])
        ) * weight
    return shift
