"""The options that every strategy takes. docs/reference.md describes each."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch

from ax_rho.data.prior import Prior
from ax_rho.data.tables import codec, formula
from ax_rho.errors import InputError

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


def _texts(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


def _cost_columns(given: Mapping[str, Any]) -> bool:
    return all(_texts(c.values() if isinstance(c, Mapping) else [c]) for c in given.values())


def _pair_columns(given: Mapping[str, Any]) -> bool:
    return all(isinstance(c, Mapping) and c and _texts(c.values()) for c in given.values())


_COUNT = (lambda x: x >= 1 and x % 1 == 0, "a whole number >= 1")
_SHARE = (lambda x: 0 < x <= 1, "above 0 and at most 1")
_AMOUNTS = (lambda given: all(0 <= x < math.inf for x in given.values()), "amounts of 0 or more")
_SWITCH = (lambda x: x in (True, False), "True or False")
_COLUMNS = (lambda x: _texts(x) and len(set(x)) == len(x), "distinct column names")
Check = tuple[Callable[[Any], bool], str]  # a test of a value, and what passes it in words


class Option(NamedTuple):
    meaning: str  # for `help`
    check: Check | None


def option(default: Any, meaning: str, check: Check | None = None) -> Any:
    """A field of `Settings`, and with that a keyword of every strategy function."""
    return field(default_factory=lambda: copy(default), metadata={Option: Option(meaning, check)})


@codec.registered("Settings")
@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """A strategy's options as they are stored. Each is declared here, and nowhere else."""

    batches: int | None = None
    features: tuple[str, ...] = option((), "The unit columns that the model may use.", _COLUMNS)
    pair_features: dict[str, Any] = option(
        {},
        "For a number that describes a person and an arm together, each arm's unit column.",
        (_pair_columns, "like {'score': {'A': 'score_a', 'B': 'score_b'}}"),
    )
    model: Any = option(
        None,
        'The outcome model: a built-in one by name, such as "linear" or "low_rank"; an exact GP'
        " class from `botorch.models`; or your own `OutcomeModel`.",
    )  # a built-in model's name, or a registered `OutcomeModel`
    formula: str | None = option(
        None,
        'Your own terms in place of the default ones, such as "age * price + arm".',
        (lambda x: _texts([x]), "text"),
    )
    prior: Prior | None = option(
        None,
        "A `Prior` with stated variances, in place of learned ones.",
        (lambda x: isinstance(x, Prior), "an ax_rho.Prior"),
    )
    goal: Goal = option(
        "policy",
        '"policy" to find the best arm for each person, or "best_arm" for one arm for all.',
        (lambda x: x in ("policy", "best_arm"), "'policy' or 'best_arm'"),
    )
    best_k: int = option(1, 'With goal "best_arm", how many arms to find.', _COUNT)
    target: pd.DataFrame | None = option(
        None, "The people for whom the decision is made, if they are not those enrolled."
    )
    forecast: pd.DataFrame | None = option(
        None, "Who comes in later batches, if they are not like this one."
    )
    history: pd.DataFrame | None = option(
        None, "A past experiment or a table of old rows, as a head start for the model."
    )
    discount: float = option(1.0, "What an old row counts for, against a new one.", _SHARE)
    arms: pd.DataFrame | None = option(
        None, "A table of the arms to try, with any known metrics, such as a cost, and attributes."
    )
    continuous_arms: int = option(
        64, "The most arms that a batch is given in a continuous search space.", _COUNT
    )
    unit_costs: dict[str, Any] = option(
        {},
        "For a known metric, the unit column that it varies with.",
        (_cost_columns, "a column for each metric, or one for each of its arms"),
    )
    total_budget: dict[str, float] = option(
        {}, "For a known metric, the most that the whole run may use.", _AMOUNTS
    )
    capacity: dict[ArmSelector, int] = option(
        {}, "For an arm, the most units that it can take in a batch.", _AMOUNTS
    )
    shares: tuple[Share, ...] = option(
        (),
        "`Share` bounds on the part of each batch that an arm gets.",
        (lambda x: all(isinstance(s, Share) for s in x), "ax_rho.Share objects"),
    )
    control_share: float | None = option(
        None,
        "Every unit's probability of the status quo.",
        (lambda x: 0 < x < 1, "between 0 and 1"),
    )
    eligible: dict[ArmSelector, str] = option(
        {},
        "For an arm, the true-or-false unit column that says who may get it.",
        (lambda x: _texts(x.values()), "a column name for each arm"),
    )
    constraints: tuple[str, ...] = option(
        (),
        "Outcome constraints that Ax refuses, such as one on the objective's metric.",
        (_texts, "text such as 'visit >= 0.9 * baseline'"),
    )
    confidence: float = option(
        0.99,
        "The probability with which a guardrail must hold.",
        (lambda x: 0.5 <= x < 1, "at least 0.5 and below 1"),
    )
    pilot_share: float = option(
        0.2, "The share of a batch that may explore before a guardrail has evidence.", _SHARE
    )
    protect: bool | Literal["on_evidence"] = option(
        True,
        'Whether guardrails bind the batches, and not only the recommendation. With "on_evidence" '
        "a batch is held back only once the data show that it would break one.",
        (lambda x: x in (True, False, "on_evidence"), "True, False or 'on_evidence'"),
    )
    floor: float | None = option(
        None,
        "The share of each batch that is assigned evenly. By default it fades over the run.",
        (lambda x: 0 <= x <= 1, "from 0 to 1"),
    )
    cluster: str | None = option(
        None,
        "A unit column whose groups, such as households, are assigned whole.",
        (lambda x: _texts([x]), "a column name"),
    )
    sticky: bool = option(
        False, "Whether a person or cluster that returns keeps its first arm.", _SWITCH
    )
    strata: tuple[str, ...] = option(
        (),
        "Unit columns within whose groups each arm gets its expected count, to within one.",
        _COLUMNS,
    )
    outcomes_arrive_at_random: bool = option(
        False,
        "Count each outcome as soon as it is attached. Say so only if which units report first "
        "has nothing to do with their outcomes.",
        _SWITCH,
    )
    batch_size: int | None = option(
        None, "The size of later batches, if it is not that of this one.", _COUNT
    )
    overlap: bool = option(
        False, "Whether Ax's loops may plan a batch before the last one's outcomes are in.", _SWITCH
    )
    seed: int | None = option(
        None,
        "Fixes every draw. By default it is the client's.",
        (lambda x: isinstance(x, Integral), "a whole number"),
    )
    device: str = option(
        "cpu",
        "The torch device for fitting, planning and applying.",
        (lambda x: _texts([x]) and bool(torch.device(x)), "a torch device, such as 'cuda'"),
    )

    def __post_init__(self) -> None:
        checks = {name: option.check for name, option in OPTIONS.items() if option.check}
        for name, (holds, wanted) in ({"batches": _COUNT} | checks).items():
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
    def pair_columns(self) -> list[str]:
        return [column for by_arm in self.pair_features.values() for column in by_arm.values()]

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


OPTIONS: dict[str, Option] = {f.name: f.metadata[Option] for f in fields(Settings) if f.metadata}
