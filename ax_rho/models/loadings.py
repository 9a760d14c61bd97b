"""How shared factors reach the arms' coefficients: a matrix L_a, (n_columns, n_factors), by arm.

Most factors touch one column, by an amount that depends on the arm alone. Sums over the arms are
then products of small matrices, and cost `n_columns` times less than they would with every L_a.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations_with_replacement

import torch
from torch import Tensor, einsum

# Up to this many arms times columns times factors, one product is quicker than many small ones.
FEW_NUMBERS = 20_000


@dataclass(frozen=True)
class Block:
    """A factor for each column c and loading j, in that order, which adds `loading[a, j] x[c]`."""

    loading: Tensor  # (n_arms, n_loadings)
    columns: Tensor  # (n_chosen,)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.columns), self.loading.shape[1]


def _pooled(first: Block, second: Block, matrices: Tensor) -> Tensor:
    """`matrices` (..., n_arms, c, d) are on the blocks' columns. The smaller product goes first."""
    if second.shape[1] <= matrices.shape[-2:].numel():
        pairs = first.loading[:, :, None] * second.loading[:, None]
        return einsum("ajk,...acd->...cjdk", pairs, matrices)
    weighted = matrices[..., None] * first.loading[:, None, None]
    return einsum("...acdj,ak->...cjdk", weighted, second.loading)


def _spread(first: Block, second: Block, covariance: Tensor) -> Tensor:
    """The transpose of `_pooled`: (..., c, j, d, k) -> (..., n_arms, c, d)."""
    if second.shape[1] <= first.shape[0] * second.shape[0]:
        pairs = first.loading[:, :, None] * second.loading[:, None]
        return einsum("ajk,...cjdk->...acd", pairs, covariance)
    halfway = einsum("ak,...cjdk->...acdj", second.loading, covariance)
    return (halfway * first.loading[:, None, None]).sum(-1)


class Loadings:
    """The factors of some `blocks`, and then those of a `dense` (n_arms, n_columns, any)."""

    def __init__(self, blocks: Sequence[Block], dense: Tensor) -> None:
        ends = [0, *accumulate(block.shape[0] * block.shape[1] for block in blocks)]
        self.blocks = list(zip(blocks, map(slice, ends, ends[1:]), strict=True))
        self.dense, self.last = dense, slice(ends[-1], None)
        self.n_factors = ends[-1] + dense.shape[-1]
        if blocks and dense.shape[:2].numel() * self.n_factors <= FEW_NUMBERS:
            self.dense = self.times(torch.eye(self.n_factors).to(dense))
            self.blocks, self.last = [], slice(None)

    def with_dense(self, more: Tensor) -> "Loadings":
        return Loadings([block for block, _ in self.blocks], torch.cat([self.dense, more], -1))

    def _pairs(self) -> Iterator[tuple[Block, slice, Block, slice, Tensor]]:
        """Each pair of blocks with their factors, and their cells in a flattened square."""
        for (first, rows), (second, columns) in combinations_with_replacement(self.blocks, 2):
            cells = first.columns[:, None] * self.dense.shape[1] + second.columns
            yield first, rows, second, columns, cells

    def times(self, factors: Tensor) -> Tensor:
        """L_a Z: (..., n_factors, any) -> (..., n_arms, n_columns, any)."""
        result = self.dense @ factors[..., None, self.last, :]
        for block, rows in self.blocks:
            values = factors[..., rows, :].unflatten(-2, block.shape)
            result.index_add_(-2, block.columns, einsum("aj,...cjr->...acr", block.loading, values))
        return result

    def gathered(self, values: Tensor) -> Tensor:
        """The sum of L_a' V_a: (..., n_arms, n_columns, any) -> (..., n_factors, any)."""
        parts = (
            einsum("aj,...acr->...cjr", block.loading, values.index_select(-2, block.columns))
            for block, _ in self.blocks
        )
        last = self.dense.flatten(0, 1).T @ values.flatten(-3, -2)
        return torch.cat([*(p.flatten(-3, -2) for p in parts), last], -2) if self.blocks else last

    def pooled(self, matrices: Tensor) -> Tensor:
        """The sum of L_a' M_a L_a, for symmetric M (..., n_arms, n_columns, n_columns)."""
        if not self.blocks:
            return self.gathered(matrices @ self.dense)
        result = matrices.new_empty(*matrices.shape[:-3], self.n_factors, self.n_factors)
        for first, rows, second, columns, cells in self._pairs():
            part = _pooled(first, second, matrices.flatten(-2)[..., cells])
            part = part.flatten(-2).flatten(-3, -2)
            result[..., rows, columns], result[..., columns, rows] = part, part.mT
        if self.dense.numel():
            part = self.gathered(matrices @ self.dense)
            result[..., self.last], result[..., self.last, :] = part, part.mT
        return result

    def spread(self, covariance: Tensor) -> Tensor:
        """L_a S L_a' for a symmetric S (..., n_factors, n_factors), by arm."""
        if not self.blocks:
            return self.times(covariance) @ self.dense.mT
        # One triangle of the blocks is summed, with half of its diagonal, and then mirrored.
        with_dense = covariance[..., self.last].clone()
        with_dense[..., self.last, :] /= 2
        half = self.times(with_dense) @ self.dense.mT
        for first, rows, second, columns, cells in self._pairs():
            part = covariance[..., rows, columns].unflatten(-1, second.shape)
            part = _spread(first, second, part.unflatten(-3, first.shape)).flatten(-2)
            half.flatten(-2).index_add_(
                -1, cells.flatten(), part, alpha=0.5 if first is second else 1
            )
        return half + half.mT
