"""Numbers, names and tables as a reader who is not a statistician would have them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import pandas as pd

# Beyond these sizes a number is easier to read with an exponent.
SMALLEST_PLAIN, LARGEST_PLAIN = 1e-6, 1e15
_LOOK = "ax_rho look"


def plain(value: float, digits: int = 3, *, signed: bool = False) -> str:
    """A number to so many significant digits, or with all of those before the point."""
    sign = "+" if signed and value else ""
    if not SMALLEST_PLAIN <= abs(value) < LARGEST_PLAIN:
        return f"{value + 0.0:{sign}.{digits}g}"
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value))))
    text = f"{value:{sign},.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def percent(share: float, digits: int = 3, *, signed: bool = False) -> str:
    return f"{plain(100 * share, digits, signed=signed)}%"


def lift(share: float) -> str:
    return percent(share, 2, signed=True)


def total(value: float) -> str:
    """An estimated total, without digits that it cannot have."""
    return plain(float(f"{value:.3g}") if abs(value) >= 100 else float(f"{value:.2g}"))


def quoted(name: object) -> str:
    return f"“{name}”"


@dataclass(frozen=True)
class Scale:
    """How one metric's values are written. A rate's are percentages, and differences points."""

    is_rate: bool

    def mean(self, value: float) -> str:
        return percent(value) if self.is_rate else plain(value)

    def digits(self, difference: float, *, signed: bool = False) -> str:
        """A difference without its unit."""
        factor, digits = (100, 2) if self.is_rate else (1, 3)
        return plain(factor * difference, digits, signed=signed)

    def size(self, difference: float, *, signed: bool = False) -> str:
        return self.digits(difference, signed=signed) + " points" * self.is_rate

    def ends(self, low: float, high: float) -> str:
        return f"{self.digits(low, signed=True)} to {self.size(high, signed=True)}"

    def difference(self, value: float, low: float, high: float) -> str:
        ends = " to ".join(self.digits(end, signed=True) for end in (low, high))
        return f"{self.size(value, signed=True)} ({ends})"


@dataclass(frozen=True)
class Look:
    """How the page shows a card's table. The table itself keeps plain numbers and every column.

    Attributes:
        percentages: The columns that hold shares.
        hidden: The columns that are left out.
        folded: Whether a card without a plot is one line, with its table a click away.
        names: What the reader calls the metrics.
    """

    percentages: Collection[str] = ()
    hidden: Collection[str] = ("arm_name", "reference_arm_name")
    folded: bool = True
    names: Mapping[str, str] = field(default_factory=dict)

    def on(self, table: pd.DataFrame) -> pd.DataFrame:
        marked = table.copy(deep=False)
        marked.attrs[_LOOK] = self
        return marked

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Look":
        """Another package's table is shown whole."""
        return table.attrs.get(_LOOK, cls(hidden=(), folded=False))
