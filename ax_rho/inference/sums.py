"""Totals that add up across pieces of a table."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self, TypeVar

import torch


@dataclass(frozen=True)
class Sums:
    """A dataclass of totals. Those of two pieces add to those of the pieces joined."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __radd__(self, zero: int) -> Self:
        """Let `sum` and `defaultdict(int)` start from 0."""
        return self


Kind = TypeVar("Kind", bound=Sums)


def stack_sums(totals: Sequence[Kind], dim: int = 0) -> Kind:
    """Several totals as one, with a new axis."""
    columns = ([getattr(one, field.name) for one in totals] for field in fields(totals[0]))
    return type(totals[0])(*(torch.stack(column, dim) for column in columns))
