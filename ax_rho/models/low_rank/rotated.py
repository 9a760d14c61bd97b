"""Rows rotated so that each arm's full-rank remainder becomes independent noise.

Let arm a's slopes be low rank plus a remainder `e_a ~ N(0, ratio * noise * I)`. Its outcomes
then have covariance `noise * (I + ratio * X_a X_a')`, which the left singular vectors of `X_a`
make diagonal for every ratio at once. At most `n_columns` rotated rows are left for each arm.
"""

import torch
from torch import Tensor

from ax_rho.models.low_rank.arm_rows import ArmGroups
from ax_rho.models.observed_rows import Rows

# Directions with a smaller share of the arm's largest eigenvalue are rounding error.
NULL_SHARE = 1e-10


def _left_vectors(design: Tensor) -> Tensor:
    """Left singular vectors that span the columns, through the smaller Gram matrix."""
    wide = len(design) <= design.shape[1]
    values, vectors = torch.linalg.eigh(design @ design.T if wide else design.T @ design)
    kept = values > NULL_SHARE * values[-1]
    return vectors[:, kept] if wide else design @ (vectors[:, kept] / values[kept].sqrt())


class RotatedRows:
    """`table` holds the rotated design, batch indicators and standardised outcome, by arm.

    `traits` (n_arms, n_traits) describe the arms, whose factors may follow them.
    """

    def __init__(self, rows: Rows, traits: Tensor | None = None) -> None:
        self.traits = (torch.zeros(rows.n_arms, 0) if traits is None else traits).to(rows.design)
        self.centre, self.scale = rows.outcome_scale()
        self.n_units, self.n_columns = rows.n_units, rows.design.shape[1]
        self.n_arms = rows.n_arms
        n_batches, reference = len(rows.batch_weight), rows.batch_weight.clone()
        if rows.past_batches < n_batches:
            reference[: rows.past_batches] = 0
        self.batch_share = reference / reference.sum()
        root = rows.weight.sqrt()
        outcome = (rows.outcome - self.centre) / self.scale

        groups = ArmGroups(rows.arm, rows.n_arms)
        capacity = int(groups.sizes.clamp_max(self.n_columns).sum())
        table = rows.design.new_zeros(capacity, self.n_columns + n_batches + 1)
        sizes = [0] * rows.n_arms
        filled = 0
        for arm, members in enumerate(groups.members()):
            if len(members) == 0:
                continue
            design, member_root = rows.design[members], root[members, None]
            rotation = (_left_vectors(design * member_root) * member_root).T
            sizes[arm] = len(rotation)
            block = table[filled : filled + len(rotation)]
            block[:, : self.n_columns] = rotation @ design
            block[:, self.n_columns : -1].index_add_(1, rows.batch_position[members], rotation)
            block[:, -1] = rotation @ outcome[members]
            filled += len(rotation)
        self.table = table[:filled]
        self.sizes = sizes
        self.arm = torch.repeat_interleave(torch.tensor(sizes, device=table.device))
        self.groups = ArmGroups(self.arm, rows.n_arms)
        self.design = self.table[:, : self.n_columns]
        self.energy = self.design.norm(dim=1).square()

        # What the rotation drops says nothing of slopes, but informs batch effects and noise.
        batch_totals = torch.bincount(rows.batch_position, rows.weight * outcome)
        whole = torch.diag(torch.cat([rows.batch_weight, (rows.weight @ outcome**2)[None]]))
        whole[-1, :-1] = whole[:-1, -1] = batch_totals
        kept = self.table[:, self.n_columns :]
        self.dropped_gram = whole - kept.T @ kept
        self._grams: dict[float, Tensor] = {}

    def weights(self, ratio: float) -> Tensor:
        """Each rotated row's precision, in units of the noise's."""
        return (1 + ratio * self.energy).reciprocal()

    def gram(self, ratio: float) -> Tensor:
        """Weighted Gram matrix of `table` over all rows, dropped ones included."""
        if ratio not in self._grams:
            gram = self.table.new_zeros(self.table.shape[1], self.table.shape[1])
            gram[self.n_columns :, self.n_columns :] = self.dropped_gram
            blocks = zip(self.table.split(4096), self.weights(ratio).split(4096), strict=True)
            for block, weight in blocks:
                gram.addmm_(block.T, block * weight[:, None])
            self._grams[ratio] = gram
        return self._grams[ratio]
