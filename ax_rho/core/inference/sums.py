"""Totals that add up across pieces of a table."""

from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class Sums:
    """A dataclass of totals. Those of two pieces add to those of the pieces joined."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __radd__(self, zero: int) -> Self:
        """Let `sum` and `defaultdict(int)` start from 0."""
        return self
