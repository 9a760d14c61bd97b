"""Probabilities in a short form that gives back, bit for bit, those that arms were drawn from.

A unit's probability of arm j is  base[j] + rest * w[j] / sum(w),  where w is float16 or int32 and
rest = 1 - sum(base). An arm that the unit may not get has w = -1, and no part in either sum.
Both sums are exact in float64, so the result is the same on any device and in any release.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# A table of fewer numbers than this is kept in float64.
MANY_NUMBERS = 1 << 18
# By bits: the weights' type, their total in a row, and the least that is not 0.
_FORMS = {16: (torch.float16, 2.0**15, 2.0**-24), 32: (torch.int32, 2.0**30, 1.0)}
_GRID = 2.0**52
_BLOCK_NUMBERS = {True: 1 << 17, False: 1 << 26}  # in a processor's cache, or on an accelerator


def bits_for(n_numbers: float, *, limited: bool) -> int:
    """16 bits move a probability by under 0.1% of itself; 32 by about 1e-9, as limits need."""
    return 64 if n_numbers < MANY_NUMBERS else 32 if limited else 16


@dataclass(frozen=True)
class Rounded:
    base: Tensor  # (n_arms,)
    weights: Tensor  # (n_units, n_arms)

    @classmethod
    def overwriting(cls, probabilities: Tensor, floor: Tensor, bits: int) -> "Rounded":
        """Round (n_units, n_arms) in place, as a second table may not fit in memory.

        A positive probability stays positive, and at or above `floor` (n_arms,) if all were.
        """
        dtype, total, least = _FORMS[bits]
        base = (floor.to(probabilities) * _GRID).floor() / _GRID

        def lowest(rows: Tensor) -> Tensor:
            found = rows.amin(0)
            return found if found.all() else rows.where(rows > 0, 1.0).amin(0)

        blocks = probabilities.split(_block_rows(probabilities))
        base = base * (torch.stack([*map(lowest, blocks)]).amin(0) >= base - 1e-12)
        least_by_arm = least * (base == 0).to(base)
        weights = torch.empty_like(
            probabilities, dtype=dtype, memory_format=torch.contiguous_format
        )
        with torch.inference_mode():
            for rows, short in zip(blocks, weights.split(len(blocks[0])), strict=True):
                excess = (rows - base).clamp_min_(0)
                excess *= total / excess.sum(-1, keepdim=True).clamp_min_(1e-300)
                excess.clamp_min_(least_by_arm)
                short.copy_(excess if dtype.is_floating_point else excess.round_())
                if not rows.amin() > 0:
                    short.masked_fill_(rows == 0, -1)
                _decode(base, short, rows)
        return cls(base.cpu(), weights.cpu())

    def __getitem__(self, rows: Tensor) -> "Rounded":
        return Rounded(self.base, self.weights[rows.cpu()])

    def table(self) -> Tensor:
        table = torch.empty(self.weights.shape, dtype=torch.float64)
        size = _block_rows(table)
        for weights, rows in zip(self.weights.split(size), table.split(size), strict=True):
            _decode(self.base, weights, rows)
        return table


def _block_rows(table: Tensor) -> int:
    return max(1, _BLOCK_NUMBERS[table.device.type == "cpu"] // table.shape[-1])


def _decode(base: Tensor, weights: Tensor, out: Tensor) -> None:
    """The stored format is this arithmetic, step for step."""
    out.copy_(weights)
    if out.amin() < 0:
        base = base * (out >= 0)
        out.clamp_min_(0)
    rest = (1 - base.sum(-1, keepdim=True)).clamp_min(0)
    out *= rest / out.sum(-1, keepdim=True).clamp_min_(2.0**-24)
    out += base
