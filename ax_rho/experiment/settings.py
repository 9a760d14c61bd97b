"""The options that every strategy takes. docs/reference.md describes each."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

import pandas as pd
import torch
from ax.core.experiment import Experiment

from ax_rho.core.model import Prior
from ax_rho.errors import InputError
from ax_rho.tables import codec, formula

codec.registered("Prior")(Prior)

Goal = Literal["policy", "best_arm"]
# An arm's name, the value of its only parameter, or "parameter=value, parameter=value".
ArmSelector = str | int | float | bool


@codec.registered("Share")
@dataclass(frozen=True)
class Share:
    """Bounds on an arm's share of each batch, for a strategy's `shares`.

    Args:
        arm: Its name, the value of its only parameter, or "size=2"; None stands for each arm.
        least: The smallest share.
        most: The largest share.
        within: A unit column, in every group of which the bounds hold.

    Raises:
        InputError: Unless 0 <= least <= most <= 1.

    Example:
        >>> strategy = top_two_strategy(shares=[Share("long", most=0.4, within="region")])
    """

    arm: ArmSelector | None = None
    least: float = 0.0
    most: float = 1.0
    within: str | None = None

    def __post_init__(self) -> None:
        numeric = isinstance(self.least, Real) and isinstance(self.most, Real)
        if not (numeric and 0 <= self.least <= self.most <= 1):
            raise InputError(f"{self} needs 0 <= least <= most <= 1.")


class Options(TypedDict, total=False):
    """Keyword arguments of the strategy functions; `Settings` has the defaults."""

    features: Sequence[str]
    model: Any
    formula: str
    prior: Prior
    goal: Goal
    best_k: int
    target: pd.DataFrame
    forecast: pd.DataFrame | Sequence[pd.DataFrame | int]
    history: pd.DataFrame | Experiment
    discount: float
    arms: pd.DataFrame
    continuous_arms: int
    unit_costs: Mapping[str, str | Mapping[ArmSelector, str]]
    total_budget: Mapping[str, float]
    capacity: Mapping[ArmSelector, int]
    shares: Sequence[Share]
    control_share: float
    eligible: Mapping[ArmSelector, str]
    constraints: Sequence[str]
    confidence: float
    pilot_share: float
    protect: bool
    floor: float
    cluster: str
    sticky: bool
    strata: Sequence[str]
    outcomes_arrive_at_random: bool
    batch_size: int
    overlap: bool
    seed: int
    device: str


def _texts(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


def _cost_columns(given: Mapping[str, Any]) -> bool:
    return all(_texts(c.values() if isinstance(c, Mapping) else [c]) for c in given.values())


_COUNT = (lambda x: x >= 1 and x % 1 == 0, "a whole number >= 1")
_SHARE = (lambda x: 0 < x <= 1, "above 0 and at most 1")
_AMOUNTS = (lambda given: all(0 <= x < math.inf for x in given.values()), "amounts of 0 or more")
_SWITCH = (lambda x: x in (True, False), "True or False")
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "batches": _COUNT,
    "features": (lambda x: _texts(x) and len(set(x)) == len(x), "distinct column names"),
    "formula": (lambda x: _texts([x]), "text"),
    "prior": (lambda x: isinstance(x, Prior), "an ax_rho.Prior"),
    "goal": (lambda x: x in ("policy", "best_arm"), "'policy' or 'best_arm'"),
    "best_k": _COUNT,
    "discount": _SHARE,
    "continuous_arms": _COUNT,
    "unit_costs": (_cost_columns, "a column for each metric, or one for each of its arms"),
    "total_budget": _AMOUNTS,
    "capacity": _AMOUNTS,
    "shares": (lambda x: all(isinstance(s, Share) for s in x), "ax_rho.Share objects"),
    "control_share": (lambda x: 0 < x < 1, "between 0 and 1"),
    "eligible": (lambda x: _texts(x.values()), "a column name for each arm"),
    "constraints": (_texts, "text such as 'visit >= 0.9 * baseline'"),
    "confidence": (lambda x: 0.5 <= x < 1, "at least 0.5 and below 1"),
    "pilot_share": _SHARE,
    "protect": _SWITCH,
    "floor": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "cluster": (lambda x: _texts([x]), "a column name"),
    "sticky": _SWITCH,
    "strata": (lambda x: _texts(x) and len(set(x)) == len(x), "distinct column names"),
    "outcomes_arrive_at_random": _SWITCH,
    "batch_size": _COUNT,
    "overlap": _SWITCH,
    "seed": (lambda x: isinstance(x, Integral), "a whole number"),
    "device": (lambda x: _texts([x]) and bool(torch.device(x)), "a torch device, such as 'cuda'"),
}


@codec.registered("Settings")
@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    batches: int | None = None
    features: tuple[str, ...] = ()
    model: Any = None  # a built-in model's name, or a registered `OutcomeModel`
    formula: str | None = None
    prior: Prior | None = None
    goal: Goal = "policy"
    best_k: int = 1
    target: pd.DataFrame | None = None
    forecast: pd.DataFrame | None = None
    history: pd.DataFrame | None = None
    discount: float = 1.0
    arms: pd.DataFrame | None = None
    continuous_arms: int = 64
    unit_costs: dict[str, Any] = field(default_factory=dict)
    total_budget: dict[str, float] = field(default_factory=dict)
    capacity: dict[ArmSelector, int] = field(default_factory=dict)
    shares: tuple[Share, ...] = ()
    control_share: float | None = None
    eligible: dict[ArmSelector, str] = field(default_factory=dict)
    constraints: tuple[str, ...] = ()
    confidence: float = 0.99
    pilot_share: float = 0.2
    protect: bool = True
    floor: float | None = None
    cluster: str | None = None
    sticky: bool = False
    strata: tuple[str, ...] = ()
    outcomes_arrive_at_random: bool = False
    batch_size: int | None = None
    overlap: bool = False
    seed: int | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name, (holds, wanted) in _CHECKS.items():
            try:
                valid = getattr(self, name) is None or holds(getattr(self, name))
            except (TypeError, ValueError, RuntimeError):
                valid = False
            self._need(name, valid, wanted)
        self._need("best_k", self.best_k == 1 or self.goal == "best_arm", "1, or goal='best_arm'")
        if self.formula is not None:
            named = {name for term in formula.parse(self.formula) for name in term}
            self._need("features", set(self.features) <= named, "only names that the formula uses")

    def _need(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"{name} is {getattr(self, name)!r}; it must be {wanted}.")

    @property
    def cost_columns(self) -> list[str]:
        by_metric = ([c] if isinstance(c, str) else c.values() for c in self.unit_costs.values())
        return [column for columns in by_metric for column in columns]

    @property
    def rule_columns(self) -> list[str]:
        """Columns that say which arms a unit may get, and at what cost."""
        return [*self.eligible.values(), *self.cost_columns]

    @property
    def group_columns(self) -> list[str]:
        return list(dict.fromkeys(share.within for share in self.shares if share.within))
