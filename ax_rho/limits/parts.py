"""Limits on one part of a batch, such that they hold for all of its parts together.

A limit on a mean is one on a total, so what earlier parts left unused passes on to the next. A
guardrail's bound for the whole is at most the sum of its bounds for the parts, so the same serves.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ax_rho.data.observations import learned_part, unit_rows
from ax_rho.data.people import People
from ax_rho.data.population import target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.inference.exposure import Rule
from ax_rho.limits.budgets import Budget, HardLimits, harden
from ax_rho.limits.guardrails import (
    Guardrail,
    evidence_key,
    guardrails_for,
    logged_bounds,
    until_confirmed,
)
from ax_rho.limits.logged_bound import LoggedBound
from ax_rho.limits.projection import InfeasibleLimits, MeanLimit
from ax_rho.limits.protection import (
    arms_in_doubt,
    exposed_share,
    exposure_steps,
    pilot_control_share,
    unconfirmed_share,
)
from ax_rho.limits.shares import (
    Causes,
    Floor,
    feasible_set,
    only_where_possible,
    priced_rule,
    share_limits,
)

# A part with this many rows may be unlike the rest, and is checked against the log by itself.
CHECKED_ALONE = 256
# Where a share has to yield, scores are first cut to this range, so that its price can rule them.
SCORE_RANGE = 15.0


class PricedPolicy(Protocol):
    """What is needed of a batch's stored policy."""

    @property
    def reserve(self) -> Floor: ...

    def scores(self, people: People, unpriced: Collection[str] = ()) -> Tensor: ...

    def applied(self, people: People) -> Tensor: ...


@dataclass(frozen=True)
class Checked:
    """A batch's guardrails as the outcomes now stand. It holds no rows, so workers can take it."""

    guardrails: list[Guardrail]
    logged: list[LoggedBound] | None  # for the batch's policy; None if parts are pilots
    in_doubt: Tensor  # (n_arms,): those that a pilot may give


@dataclass(frozen=True)
class FittedPart:
    """A part's probabilities, (n_rows, n_arms).

    Attributes:
        probabilities: They keep every limit.
        balanced: For `draw`.
        spare: By limit, the total that the parts so far leave unused; negative if they took more.
        unprotected_share: Of this part.
    """

    probabilities: Tensor
    balanced: list[Tensor]
    spare: dict[str, float]
    unprotected_share: float = 0.0


def check_policy(snapshot: Snapshot, policy: PricedPolicy, trial_index: int) -> Checked | None:
    """The guardrails for the parts of a batch; None if there are none to keep."""
    settings = snapshot.settings
    targets = [learned_part(snapshot, c.target) for c in snapshot.goals.constraints if not c.known]
    if not targets or not settings.protect:
        return None
    if not any(r.label == trial_index for target in targets for r in unit_rows(snapshot, target)):
        # Without outcomes, the batch's own units would only make every call a new problem.
        others = [batch for batch in snapshot.batches if batch.index != trial_index]
        snapshot = replace(snapshot, batches=others)
    people, mean_row = target_population(snapshot, None, costs=False)
    guardrails, complete = guardrails_for(snapshot, people, mean_row)

    def compute() -> Checked:
        alike = logged_bounds(snapshot, guardrails) if complete else None
        live = snapshot.arms.live.to(settings.device)
        in_doubt = arms_in_doubt(live, snapshot.arms.status_quo, guardrails, alike or ())
        staying = policy.reserve.control_share or 0
        is_pilot = staying > (settings.control_share or 0) and staying >= 1 - settings.pilot_share
        if alike is None or is_pilot:
            return Checked(guardrails, None, in_doubt)
        if people.alike:
            return Checked(guardrails, alike, in_doubt)
        plan = policy.applied, people.mean(policy.applied(people))
        return Checked(guardrails, logged_bounds(snapshot, guardrails, plan), in_doubt)

    key = evidence_key(snapshot, guardrails), codec.dumps(policy)
    return snapshot.cache.get("checked policy", key, compute)


def fit_part(
    snapshot: Snapshot,
    people: People,
    policy: PricedPolicy,
    budgets: Sequence[Budget],
    allowances: Sequence[float],
    spare: Mapping[str, float],
    checked: Checked | None,
    *,
    may_read: bool = True,
) -> FittedPart:
    """Apply a batch's policy to more units, within the limits as they now stand.

    A share that these units cannot meet is come near to, and later parts make up for it. If they
    cannot be protected, they are a pilot.

    Args:
        snapshot: The experiment.
        people: The part, limited to the arms that it may get.
        policy: The batch's.
        budgets: Hard limits.
        allowances: The most of each budget that this part may use.
        spare: That of the part before. A limit that it lacks starts from 0.
        checked: From `check_policy`.
        may_read: Whether the logged rows may be read here, as they may not by a Dask worker.

    Raises:
        InfeasibleLimits: If the budgets cannot be met.
    """
    settings, control = snapshot.settings, snapshot.arms.status_quo
    reserve = policy.reserve
    if settings.control_share is not None and control is not None:
        # A guardrail may have given the status quo more than was stated.
        share = max(settings.control_share, (reserve.control_share or 0) * (checked is not None))
        reserve = replace(reserve, control=control, control_share=share)
    fitted = _fit(
        _Part(snapshot, people, policy, reserve, budgets, allowances, spare), checked, may_read
    )
    added = {name: spare.get(name, 0.0) + left for name, left in fitted.spare.items()}
    return replace(fitted, spare={**spare, **added})


def _fit(part: "_Part", checked: Checked | None, may_read: bool) -> FittedPart:
    snapshot, people, reserve = part.snapshot, part.people, part.reserve
    control = snapshot.arms.status_quo
    if checked is None:
        has_guardrails = not all(constraint.known for constraint in snapshot.goals.constraints)
        return replace(part.solve()[0], unprotected_share=float(has_guardrails))
    if checked.logged is not None:
        with suppress(InfeasibleLimits):
            return part.protected(checked.guardrails, checked.logged, may_read)
    if control is not None and checked.in_doubt[control]:
        staying = max(pilot_control_share(snapshot) or 0, reserve.control_share or 0)
        part = replace(part, reserve=Floor(reserve.floor, control, staying or None))
    else:
        control = None
    fitted, _ = replace(part, people=only_where_possible(people, checked.in_doubt)).solve()
    share = exposed_share(people.mean(fitted.probabilities), control)
    return replace(fitted, unprotected_share=share)


@dataclass(frozen=True)
class _Part:
    snapshot: Snapshot
    people: People
    policy: PricedPolicy
    reserve: Floor
    budgets: Sequence[Budget]
    allowances: Sequence[float]
    spare: Mapping[str, float]

    def protected(
        self, guardrails: list[Guardrail], logged: list[LoggedBound], may_read: bool
    ) -> FittedPart:
        people, latest = self.people, []
        steps = exposure_steps(self.snapshot, logged)

        def solve(bounds: Sequence[LoggedBound]) -> tuple[Tensor, Rule]:
            fitted, make_rule = self.solve([*guardrails, *bounds], steps)
            latest.append(fitted)
            return fitted.probabilities, make_rule()

        if may_read and len(people) >= CHECKED_ALONE:
            logged = until_confirmed(self.snapshot, guardrails, people, solve)
        else:
            solve(logged)
        fitted, n_units = latest[-1], float(people.size.sum())
        at = people.design, people.size / n_units, fitted.probabilities
        bounds: list[Guardrail | LoggedBound] = [*guardrails, *logged]
        spare = fitted.spare | {_key(bound): -n_units * bound.excess(*at) for bound in bounds}
        shares = people.mean(fitted.probabilities)
        share = unconfirmed_share(shares, self.snapshot.arms.status_quo, logged)
        return replace(fitted, spare=spare, unprotected_share=share)

    def solve(
        self, bounds: Sequence[Guardrail | LoggedBound] = (), steps: Sequence[MeanLimit] = ()
    ) -> tuple[FittedPart, Callable[[], Rule]]:
        hard = harden(self.budgets, self.allowances, self.people)
        causes = Causes.of(self.snapshot, self.people).with_barred(hard.barred)
        people, n_units = self.people.limited_to(hard.allowed), float(self.people.size.sum())
        stated = [*share_limits(self.snapshot, people), *steps]
        bounds = [replace(b, slack=b.slack - self.spare.get(_key(b), 0) / n_units) for b in bounds]

        def score(rows: People) -> Tensor:
            return self.policy.scores(rows, unpriced=[budget.name for budget in hard.budgets])

        alone = feasible_set(people, self.reserve, stated)
        sizes = (alone.mass * n_units).tolist() if stated else []
        shares = [
            replace(limit, slack=-self.spare.get(limit.name, 0) / size)
            for limit, size in zip(stated, sizes, strict=True)
        ]
        scores, reserve = score(people), self.reserve
        feasible = feasible_set(people, reserve, [*hard.limits, *shares], bounds)
        if (probabilities := feasible.try_project(scores)) is None:
            reserve = self._affordable(people, hard, bounds)
            limits = [*hard.limits, *(replace(limit, yields=True) for limit in shares)]
            feasible = feasible_set(people, reserve, limits, bounds, causes=causes)
            top = scores.where(people.allowed, -torch.inf).amax(-1, keepdim=True)
            probabilities = feasible.project((scores - top).clamp_min(-SCORE_RANGE))
        used = alone.usage(probabilities).tolist() if stated else []
        spare = {x.name: (x.bound - u) * n for x, u, n in zip(stated, used, sizes, strict=True)}
        fitted = FittedPart(probabilities, hard.balanced, spare)
        return fitted, lambda: priced_rule(feasible, people, reserve, hard.budgets, score)

    def _affordable(
        self, people: People, hard: HardLimits, bounds: Sequence[Guardrail | LoggedBound]
    ) -> Floor:
        """What is left of a budget may not afford the floor, nor a pilot's share of other arms."""
        reserve, zeros = self.reserve, people.size.new_zeros(len(people), len(self.snapshot.arms))
        unfloored = replace(reserve, floor=0 * reserve.floor)
        for candidate in (reserve, unfloored):
            if feasible_set(people, candidate, hard.limits, bounds).try_project(zeros) is not None:
                return candidate
        if bounds or reserve.control_share is None:
            return unfloored
        at_least = torch.zeros(len(self.snapshot.arms), dtype=torch.float64)
        at_least[reserve.control] = reserve.control_share
        return Floor(at_least)


def _key(bound: Guardrail | LoggedBound) -> str:
    return f"{bound.name}, by the {'model' if isinstance(bound, Guardrail) else 'log'}"
