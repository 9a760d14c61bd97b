"""Probabilities in a short form that gives back, bit for bit, those that arms were drawn from.

A unit's probability of arm j is  base[j] + rest * w[j] / sum(w),  where w is float16 or int32 and
rest = 1 - sum(base). An arm that the unit may not get has w = -1, and no part in either sum.
Both sums are exact in float64, so the result is the same on any device and in any release.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.linalg import block_rows

# A table of fewer numbers than this is kept in float64.
MANY_NUMBERS = 1 << 18
# By bits: the weights' type, their total in a row, and the least that is not 0.
_FORMS = {16: (torch.float16, 2.0**15, 2.0**-24), 32: (torch.int32, 2.0**30, 1.0)}
_GRID = 2.0**52


def bits_for(n_numbers: float, *, limited: bool) -> int:
    """16 bits move a probability by under 0.1% of itself; 32 by about 1e-9, as limits need."""
    return 64 if n_numbers < MANY_NUMBERS else 32 if limited else 16


@dataclass(frozen=True)
class Rounded:
    base: Tensor  # (n_arms,)
    weights: Tensor  # (n_units, n_arms)

    @classmethod
    def of(
        cls, read: Callable[[], Iterable[Tensor]], n_units: int, floor: Tensor, bits: int
    ) -> "Rounded":
        """Round the blocks of rows that `read` yields, which need not fit in memory together.

        A positive probability stays positive, and at or above `floor` (n_arms,) if all were.
        """
        dtype, total, least = _FORMS[bits]
        base = (floor * _GRID).floor() / _GRID
        weights = floor.new_empty(n_units, len(floor), dtype=dtype)
        least_by_arm, lowest, start = least * (base == 0).to(base), torch.ones_like(base), 0
        for rows in (rows for block in read() for rows in block.split(_block_rows(block))):
            short, start = weights[start : start + len(rows)], start + len(rows)
            excess = (rows - base).clamp_min_(0)
            excess *= total / excess.sum(-1, keepdim=True).clamp_min_(1e-300)
            excess.clamp_min_(least_by_arm)
            short.copy_(excess if dtype.is_floating_point else excess.round_())
            if not rows.amin() > 0:
                short.masked_fill_(rows == 0, -1)
                rows = rows.where(rows > 0, 1.0)
            lowest = lowest.minimum(column_minima(rows))
        if (kept := lowest >= base - 1e-12).all():
            return cls(base, weights)
        del weights, short
        return cls.of(read, n_units, floor * kept, bits)

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: Tensor | slice) -> "Rounded":
        return Rounded(self.base, self.weights[rows])

    def table(self, out: Tensor | None = None) -> Tensor:
        """The probabilities, (n_units, n_arms); in `out` if that is given."""
        table = self.base.new_empty(self.weights.shape) if out is None else out
        size = _block_rows(table)
        for weights, rows in zip(self.weights.split(size), table.split(size), strict=True):
            _decode(self.base, weights, rows)
        return table

    def blocks(self, *beside: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """A few rows of `table` at a time, each with the same rows of the tensors `beside` it."""
        size = 2 * _block_rows(self.weights)
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            yield self[rows].table(), *(tensor[rows] for tensor in beside)


def of_arms(probabilities: Tensor | Rounded, arm: Tensor) -> Tensor:
    """Each unit's probability of its own `arm`, (n_units,). One row may stand for all units."""
    if isinstance(probabilities, Rounded):
        return torch.cat([of_arms(*block) for block in probabilities.blocks(arm)])
    return probabilities.expand(len(arm), -1).gather(1, arm[:, None].to(probabilities.device))[:, 0]


def column_minima(table: Tensor) -> Tensor:
    """`amin(-2)`. Torch's is slow on short rows, so they are first joined into longer ones."""
    n_rows, width = table.shape[-2:]
    if table.dim() > 2 or n_rows < 1024 or width >= 64 or not table.is_contiguous():
        return table.amin(-2)
    whole = n_rows // 64 * 64
    joined = table[:whole].view(-1, 64 * width).amin(0)
    return torch.cat([joined.view(64, width), table[whole:]]).amin(0)


def _block_rows(table: Tensor) -> int:
    return block_rows(table.device, 4 * table.shape[-1])  # A row passes through four tables.


def _decode(base: Tensor, weights: Tensor, out: Tensor) -> None:
    """The stored format is this arithmetic, step for step."""
    out.copy_(weights)
    if out.amin() < 0:
        base = base * (out >= 0)
        out.clamp_min_(0)
    rest = (1 - base.sum(-1, keepdim=True)).clamp_min(0)
    out *= rest / out.sum(-1, keepdim=True).clamp_min_(2.0**-24)
    out += base
