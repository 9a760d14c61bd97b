"""Hard limits: totals of known values that the drawn assignment must never pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.core.draw import rounding_slack
from ax_rho.core.limits import Limit
from ax_rho.errors import InputError
from ax_rho.plugin.cohort import Cohort
from ax_rho.plugin.goals import Target
from ax_rho.plugin.ledger import Ledger
from ax_rho.tables import codec
from ax_rho.tables.frames import as_text

# Balancing a draw on values that vary by unit costs the cube of their number.
MAX_UNIT_LEVEL_CAPS = 12


@codec.registered
@dataclass(frozen=True)
class Cap:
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

    def values(self, cohort: Cohort) -> Tensor:
        if self.arms is not None:
            return self.arms.to(cohort.size)
        values = cohort.values(self.target)
        return values - self.ratio * values[..., self.baseline, None] if self.ratio else values

    def allowance(self, n_units: float) -> float:
        return min(self.rate * n_units, self.total)


def bound_caps(ledger: Ledger, cohort: Cohort) -> list[Cap]:
    """Outcome constraints on known metrics."""
    caps, control = [], ledger.arms.status_quo or 0
    for bound in ledger.goals.bounds:
        if bound.known:
            baseline = float(cohort.mean(cohort.values(bound.target))[control])
            caps.append(
                Cap(
                    bound.name,
                    rate=bound.sign * bound.value,
                    target=tuple((name, bound.sign * weight) for name, weight in bound.target),
                    baseline=control,
                    ratio=bound.ratio(baseline),
                    sign=bound.sign,
                )
            )
    return caps


def batch_caps(ledger: Ledger, cohort: Cohort, n_units: float, n_later: float) -> list[Cap]:
    """Every hard limit on a batch of `n_units`. A total budget is spread over all units left."""
    settings = ledger.settings
    caps = bound_caps(ledger, cohort)
    for arm, most in settings.capacity.items():
        name = f"capacity of {as_text(arm)} <= {most}"
        caps.append(Cap(name, most / n_units, most, arms=ledger.arms.select(arm)))
    for metric, budget in settings.total_budget.items():
        # What a failed or abandoned batch cost was spent all the same.
        left = max(0.0, budget - sum(record.used(metric) for record in ledger.all_records))
        name = f"total {metric} <= {budget:g}"
        caps.append(Cap(name, left / (n_units + n_later), left, ((metric, 1.0),), paced=True))
    return caps


@dataclass(frozen=True)
class HardLimits:
    """Caps made ready for one draw."""

    caps: list[Cap]  # those that can bind
    limits: list[Limit]  # one for each of them
    allowed: Tensor  # the cohort's, less arms that leave no room to round
    balanced: list[Tensor]  # each row's total by arm, for `draw`
    extra_slack: list[float]  # per unit, for the values that were given to balance as well


def harden(
    caps: Sequence[Cap],
    allowances: Sequence[float],
    cohort: Cohort,
    extra: Sequence[Tensor] = (),
    *,
    rounded: bool = True,
) -> HardLimits:
    """Limits on expected use that leave room for rounding, so that no draw passes an allowance."""
    n_units, allowed = float(cohort.size.sum()), cohort.allowed
    sized = rounded and bool((cohort.size != 1).any())

    def totals(values: Tensor) -> Tensor:
        return values * cohort.size[:, None] if sized else values

    def extreme(values: Tensor, sign: float) -> Tensor:
        """Each row's least allowed value for sign 1, and minus its greatest for -1."""
        return (sign * values).where(allowed, math.inf).amin(-1, keepdim=True)

    def total(by_row: Tensor) -> float:
        return float(cohort.mean(by_row)) * n_units

    given = [(cap, cap.values(cohort), most) for cap, most in zip(caps, allowances, strict=True)]
    live = [entry for entry in given if -total(extreme(entry[1], -1)) > entry[2]]
    while True:
        balanced = [*(totals(values) for _, values, _ in live), *map(totals, extra)]
        if len(balanced) > MAX_UNIT_LEVEL_CAPS and any(v.dim() == 2 for v in balanced):
            raise InputError(
                f"There are {len(balanced)} budgets, capacities and guardrails that can bind. "
                f"With clusters, guardrails or unit costs the limit is {MAX_UNIT_LEVEL_CAPS}."
            )
        slack = rounding_slack(balanced) if rounded else [0.0] * len(balanced)
        # The projection meets a limit only to within rounding, so that is held back too.
        slack = [
            s + 2e-6 * len(cohort) * float(v.max() - v.min())
            for s, v in zip(slack, balanced, strict=True)
        ]
        for position, (_, values, most) in enumerate(live):
            least = extreme(values, 1)
            room = most - total(least)
            if -1e-12 * abs(most) <= room <= slack[position]:
                # Too tight to round: each unit gets an even part of the room, and keeps to it.
                allowed = allowed & (values <= least + max(room, 0) / n_units)
                del live[position]
                break
        else:
            break
    limits = []
    for (cap, values, most), held in zip(live, slack, strict=False):
        to_stated = cap.sign * (1.0 if cap.total == math.inf else cap.total / (cap.rate or 1))
        limits.append(Limit(cap.name, values, most / n_units, 0, held / n_units, to_stated))
    extra_slack = [held / n_units for held in slack[len(live) :]]
    return HardLimits([cap for cap, _, _ in live], limits, allowed, balanced, extra_slack)


def on_rows(hard: HardLimits, cohort: Cohort) -> list[Limit]:
    """The same limits, stated on other rows such as a sample."""
    pairs = zip(hard.caps, hard.limits, strict=True)
    return [replace(limit, values=cap.values(cohort)) for cap, limit in pairs]


def usage(caps: Sequence[Cap], cohort: Cohort, arm: Tensor) -> dict[str, float]:
    """The drawn total of each known metric and each cap."""
    tables = cohort.known | {cap.name: cap.values(cohort) for cap in caps}
    rows = torch.arange(len(arm), device=arm.device)
    drawn = {name: v[arm] if v.dim() == 1 else v[rows, arm] for name, v in tables.items()}
    return {name: float(values @ cohort.size) for name, values in drawn.items()}
