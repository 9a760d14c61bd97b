"""The options that every strategy takes. docs/reference.md describes each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import pandas as pd
import torch
from ax.core.experiment import Experiment

from ax_rho.allocators.base import Goal
from ax_rho.core.model import Prior
from ax_rho.errors import InputError
from ax_rho.tables import codec, formula

codec.registered("Prior")(Prior)

# An arm's name, the value of its only parameter, or "parameter=value, parameter=value".
ArmSelector = str | int | float | bool


@codec.registered("Share")
@dataclass(frozen=True)
class Share:
    """Bounds on the share of each batch that goes to `arm`, or to each arm if that is None.

    With `within`, they hold in every group of that column.
    """

    arm: ArmSelector | None = None
    least: float = 0.0
    most: float = 1.0
    within: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.least <= self.most <= 1:
            raise InputError(f"{self} needs 0 <= least <= most <= 1.")


class Options(TypedDict, total=False):
    """Keyword arguments of the strategy functions; `Settings` has the defaults."""

    features: Sequence[str]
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
    batch_size: int
    overlap: bool
    seed: int
    device: str


@codec.registered("Settings")
@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    batches: int | None = None
    features: tuple[str, ...] = ()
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
    batch_size: int | None = None
    overlap: bool = False
    seed: int | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        for name in ("batches", "best_k", "continuous_arms", "batch_size"):
            value = getattr(self, name)
            self._need(
                name, value is None or (value >= 1 and value % 1 == 0), "a whole number >= 1"
            )
        self._need("goal", self.goal in ("policy", "best_arm"), "'policy' or 'best_arm'")
        self._need("best_k", self.best_k == 1 or self.goal == "best_arm", "1, or goal='best_arm'")
        self._need("discount", 0 < self.discount <= 1, "above 0 and at most 1")
        self._need("confidence", 0.5 <= self.confidence < 1, "at least 0.5 and below 1")
        self._need("pilot_share", 0 < self.pilot_share <= 1, "above 0 and at most 1")
        self._need("floor", self.floor is None or 0 <= self.floor <= 1, "from 0 to 1")
        control = self.control_share
        self._need("control_share", control is None or 0 < control < 1, "between 0 and 1")
        self._need("prior", isinstance(self.prior, Prior | None), "an ax_rho.Prior")
        self._need("shares", all(isinstance(s, Share) for s in self.shares), "ax_rho.Share objects")
        self._need("features", len(set(self.features)) == len(self.features), "distinct names")
        self._need("features", all(isinstance(f, str) for f in self.features), "column names")
        for name in ("total_budget", "capacity"):
            amounts = getattr(self, name).values()
            self._need(name, all(0 <= x < math.inf for x in amounts), "amounts of 0 or more")
        torch.device(self.device)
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
    def group_columns(self) -> list[str]:
        return list(dict.fromkeys(share.within for share in self.shares if share.within))
