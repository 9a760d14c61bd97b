"""Hard limits: totals of known values that the drawn assignment must never pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.data.goals import Constraint, Target
from ax_rho.data.people import People
from ax_rho.data.tables import codec
from ax_rho.errors import InputError
from ax_rho.limits.draw import rounding_slack
from ax_rho.limits.projection import InfeasibleLimits, MeanLimit, listed
from ax_rho.linalg import pad_to

# Balancing a draw on values that vary by unit costs the cube of their number.
MAX_UNIT_LEVEL_BUDGETS = 12


@codec.registered("Cap")
@dataclass(frozen=True)
class Budget:
    """The first n units of a batch may use at most `min(rate * n, total)`."""

    name: str
    rate: float
    total: float = math.inf
    target: Target = ()  # known metrics, signed
    arms: Tensor | None = None  # (n_arms,): or a count of the units on these arms
    baseline: int = 0
    ratio: float = 0.0  # values are net of this multiple of the baseline arm's
    sign: float = 1.0  # -1 where users stated a lower bound
    paced: bool = False  # `total` is for the rest of the run

    def values(self, people: People) -> Tensor:
        if self.arms is not None:
            return pad_to(self.arms.to(people.size), people.allowed.shape[-1])
        values = people.values(self.target)
        return values - self.ratio * values[..., self.baseline, None] if self.ratio else values

    def allowance(self, n_units: float) -> float:
        return min(self.rate * n_units, self.total)


@dataclass(frozen=True)
class Room:
    """What a part may use of a budget."""

    paced: float  # if the batch is to use it evenly
    most: float  # whatever the pace

    @classmethod
    def of(cls, budget: Budget, n_units: float, used: float = 0.0, share: float = 1.0) -> "Room":
        """For a `share` of the units that bring the batch to `n_units`, when some is `used`."""
        paced = (budget.allowance(n_units) - used) * share
        if budget.total == math.inf:
            return cls(paced, paced)
        return cls(max(paced, 0.0), max(budget.total - used, 0.0) * share)

    def allowance(self, budget: Budget, people: People) -> float:
        """People with no cheaper arm to go to, such as those who return, may set a faster pace."""
        if self.most == self.paced:
            return self.paced
        least = budget.values(people).where(people.allowed, math.inf).amin(-1, keepdim=True)
        needed = float(people.mean(least)) * float(people.size.sum())
        return min(max(self.paced, needed * (1 + 1e-12)), self.most)


def constraint_budgets(
    constraints: Sequence[Constraint], status_quo: int | None, people: People
) -> list[Budget]:
    """Outcome constraints on known metrics."""
    budgets, control = [], status_quo or 0
    for constraint in constraints:
        if constraint.known:
            baseline = float(people.mean(people.values(constraint.target))[control])
            budgets.append(
                Budget(
                    constraint.name,
                    rate=constraint.sign * constraint.value,
                    target=tuple(
                        (name, constraint.sign * weight) for name, weight in constraint.target
                    ),
                    baseline=control,
                    ratio=constraint.ratio(baseline),
                    sign=constraint.sign,
                )
            )
    return budgets


@dataclass(frozen=True)
class HardLimits:
    """Budgets made ready for one draw."""

    budgets: list[Budget]  # those that can bind
    limits: list[MeanLimit]  # one for each of them
    allowed: Tensor  # the people's, less arms that leave no room to round
    balanced: list[Tensor]  # each row's total by arm, for `draw`
    extra_slack: list[float]  # per unit, for the values that were given to balance as well
    barred: dict[str, Tensor]  # by budget: what it took from the people's `allowed`


def harden(
    budgets: Sequence[Budget],
    allowances: Sequence[float],
    people: People,
    extra: Sequence[Tensor] = (),
    *,
    rounded: bool = True,
) -> HardLimits:
    """Limits on expected use that leave room for rounding, so that no draw passes an allowance."""
    n_units, allowed = float(people.size.sum()), people.allowed
    sized = rounded and bool((people.size != 1).any())

    def totals(values: Tensor) -> Tensor:
        return values * people.size[:, None] if sized else values

    def extreme(values: Tensor, sign: float) -> Tensor:
        """Each row's least allowed value for sign 1, and minus its greatest for -1."""
        return (sign * values).where(allowed, math.inf).amin(-1, keepdim=True)

    def total(by_row: Tensor) -> float:
        return float(people.mean(by_row)) * n_units

    if people.stratum is not None:  # Such a draw can balance only what units have in common.
        extra = [people.mean(values) for values in extra]
    given = [
        (budget, budget.values(people), most)
        for budget, most in zip(budgets, allowances, strict=True)
    ]
    live = [entry for entry in given if -total(extreme(entry[1], -1)) > entry[2]]
    barred = {}
    while True:
        balanced = [*(totals(values) for _, values, _ in live), *map(totals, extra)]
        if len(balanced) > MAX_UNIT_LEVEL_BUDGETS and any(v.dim() == 2 for v in balanced):
            raise InputError(
                f"There are {len(balanced)} budgets, capacities and guardrails that can bind. "
                f"With clusters, guardrails or unit costs the limit is {MAX_UNIT_LEVEL_BUDGETS}."
            )
        slack = rounding_slack(balanced, people.stratum) if rounded else [0.0] * len(balanced)
        # Probabilities meet a limit, and are stored, only to within rounding: that is held back.
        slack = [
            s + len(people) * float(2e-6 * (v.max() - v.min()) + 3e-7 * v.abs().max())
            for s, v in zip(slack, balanced, strict=True)
        ]
        for position, (budget, values, most) in enumerate(live):
            least = extreme(values, 1)
            room = most - total(least)
            if -1e-12 * abs(most) <= room <= slack[position]:
                if people.stratum is not None and room > 2 * rounding_slack(balanced)[position]:
                    names = [*(entry[0].name for entry in live), "strata"]
                    raise InfeasibleLimits(
                        f"{listed((), names)} A draw that is balanced in each stratum could pass "
                        f"{budget.name}, as units or clusters differ so much in cost. Leave out "
                        "strata, or use a larger batch."
                    )
                # Too tight to round: each unit gets an even part of the room, and keeps to it.
                barred[budget.name] = allowed & (values > least + max(room, 0) / n_units)
                allowed = allowed & ~barred[budget.name]
                del live[position]
                break
        else:
            break
    limits = []
    for (budget, values, most), held in zip(live, slack, strict=False):
        to_stated = budget.sign * (
            1.0 if budget.total == math.inf else budget.total / (budget.rate or 1)
        )
        limits.append(MeanLimit(budget.name, values, most / n_units, 0, held / n_units, to_stated))
    extra_slack = [held / n_units for held in slack[len(live) :]]
    binding = [budget for budget, _, _ in live]
    return HardLimits(binding, limits, allowed, balanced, extra_slack, barred)


def on_rows(hard: HardLimits, people: People) -> list[MeanLimit]:
    """The same limits, stated on other rows such as a sample."""
    pairs = zip(hard.budgets, hard.limits, strict=True)
    return [replace(limit, values=budget.values(people)) for budget, limit in pairs]


def usage(budgets: Sequence[Budget], people: People, arm: Tensor) -> dict[str, float]:
    """The drawn total of each known metric and each budget."""
    tables = people.known | {budget.name: budget.values(people) for budget in budgets}
    rows = torch.arange(len(arm), device=arm.device)
    drawn = {name: v[arm] if v.dim() == 1 else v[rows, arm] for name, v in tables.items()}
    return {name: float(values @ people.size) for name, values in drawn.items()}
