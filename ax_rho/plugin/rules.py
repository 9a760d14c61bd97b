"""Floors, shares and guardrails for one batch: the layer that every strategy obeys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy.stats import norm
from torch import Tensor

from ax_rho.core.limits import FeasibleSet, Guard, InfeasibleLimits, Limit
from ax_rho.plugin import evidence
from ax_rho.plugin.cohort import Cohort, Group
from ax_rho.plugin.goals import Bound
from ax_rho.plugin.ledger import Ledger
from ax_rho.tables import codec
from ax_rho.tables.frames import as_text

MOST_RISK_SHARES = 10
THIS_BATCH, ALL_BATCHES, LATER_BATCHES, FIRST_GROUP = range(4)


@codec.registered
@dataclass(frozen=True)
class Reserve:
    """Probability that is set aside before a policy divides the rest."""

    floor: Tensor  # (n_arms,), for units that may get the arm
    control: int = 0
    control_share: float | None = None  # exactly this much goes to the control, where allowed

    def split(self, allowed: Tensor) -> tuple[Tensor, Tensor | None]:
        """The reserved probabilities, and the arms open to the rest, (n_units or 1, n_arms)."""
        allowed = torch.atleast_2d(allowed)
        reserved, open_arms = self.floor.to(allowed.device) * allowed, allowed
        if self.control_share is not None:
            open_arms = allowed.clone()
            open_arms[:, self.control] = ~(allowed.sum(-1) > 1) & allowed[:, self.control]
            reserved = reserved * (1 - self.control_share)
            reserved[:, self.control] = allowed[:, self.control].double() * self.control_share
        return reserved, None if open_arms.all() else open_arms


def feasible_set(
    cohort: Cohort,
    reserve: Reserve,
    limits: Sequence[Limit] = (),
    guards: Sequence[Guard] = (),
    now: Tensor | None = None,
) -> FeasibleSet:
    """`now` (n_rows,) marks this batch's rows where the cohort also holds later batches'."""
    everyone = torch.ones_like(cohort.size)
    now = everyone if now is None else now
    members = [now]
    if any(limit.group != THIS_BATCH for limit in limits):
        members += [everyone, 1 - now, *cohort.groups.values()]
    weight = cohort.size / cohort.size.sum()
    reserved, open_arms = reserve.split(cohort.allowed)
    return FeasibleSet(
        cohort.design, weight, torch.stack(members, 1), reserved, open_arms, limits, guards
    )


def share_limits(ledger: Ledger, cohort: Cohort) -> list[Limit]:
    arms, limits = ledger.arms, []
    groups: list[tuple[int, Group]] = list(enumerate(cohort.groups, start=FIRST_GROUP))
    for share in ledger.settings.shares:
        if share.arm is None:
            live = arms.live.nonzero()[:, 0].tolist()
            chosen = [(arms.labels[a], torch.arange(len(arms)) == a) for a in live]
        else:
            chosen = [(as_text(share.arm), arms.select(share.arm))]
        places = [(THIS_BATCH, "")]
        if share.within is not None:
            present = ((i, g) for i, g in groups if g[0] == share.within and cohort.groups[g].any())
            places = [(i, f" where {column}={label}") for i, (column, label) in present]
        for label, mask in chosen:
            values = mask.to(cohort.size)
            for group, where in places if (mask & arms.live).any() else ():
                name = f"share of {label}{where}"
                if share.least > 0:
                    least = f"{name} >= {share.least:g}"
                    limits.append(Limit(least, -values, -share.least, group, to_stated=-1.0))
                if share.most < 1:
                    limits.append(Limit(f"{name} <= {share.most:g}", values, share.most, group))
    return limits


def guard_for(ledger: Ledger, bound: Bound, context: Tensor) -> Guard | None:
    """The chance constraint for a bound on learned metrics; None until there is evidence."""
    if not evidence.has_evidence(ledger, bound.target):
        return None
    posterior = evidence.posterior(ledger, bound.target, cautious=True)
    control = ledger.arms.status_quo or 0
    # A plan leans on whichever arms had lucky data, so the risk is shared out among them.
    risk = (1 - ledger.settings.confidence) / min(max(len(ledger.arms), 2), MOST_RISK_SHARES)
    return Guard(
        name=bound.name,
        posterior=posterior,
        sign=bound.sign,
        bound=bound.sign * bound.value,
        sigmas=float(norm.isf(risk)),
        baseline=control,
        ratio=bound.ratio(float(posterior.mean[control] @ context)),
    )


def guards_for(ledger: Ledger, context: Tensor) -> list[Guard | None]:
    return [guard_for(ledger, bound, context) for bound in ledger.goals.bounds if not bound.known]


def shown_unsafe(guards: Sequence[Guard], context: Tensor, n_arms: int) -> Tensor:
    """Arms (n_arms,) that break some guard, as surely as a protected batch keeps it."""
    unsafe = torch.zeros(n_arms, dtype=torch.bool, device=context.device)
    for guard in guards:
        excess, sd = guard.by_arm(context)
        unsafe |= excess > guard.sigmas * sd
    return unsafe


def unreachable(guards: Sequence[Guard], context: Tensor, live: Tensor) -> InfeasibleLimits:
    """The error for guards that no arm can be trusted to keep, with the bounds that one can."""
    remedies = []
    for guard in guards:
        excess, sd = guard.by_arm(context)
        nearest = guard.sign * (guard.bound + float((excess + guard.sigmas * sd)[live].min()))
        net = " above that multiple of the baseline" if guard.ratio else ""
        remedies.append(f"{guard.name} is {nearest:.4g}{net}")
    return InfeasibleLimits(
        f"On the data so far, no arm meets {'; '.join(guard.name for guard in guards)}. "
        f"The nearest feasible bound for {', and for '.join(remedies)}."
    )


def floored(
    cohort: Cohort,
    reserve: Reserve,
    limits: Sequence[Limit],
    guards: Sequence[Guard],
    floor: float,
) -> tuple[Reserve, Tensor]:
    """The reserve with a floor that the limits can afford, and the most even shares they allow."""
    zeros = cohort.size.new_zeros(len(cohort), len(reserve.floor))
    even = cohort.mean(feasible_set(cohort, reserve, limits, guards).project(zeros))
    shares = even.clone()
    if reserve.control_share is not None:
        shares[reserve.control] = 0
    shares /= shares.sum().clamp_min(1e-300)
    for part in (floor, floor / 100):
        candidate = replace(reserve, floor=(part * shares).cpu())
        # Limits within groups or on unit costs may not afford the same floor for everyone.
        uneven = bool(guards) or cohort.allowed.dim() == 2
        uneven |= any(limit.group != THIS_BATCH or limit.values.dim() == 2 for limit in limits)
        feasible = feasible_set(cohort, candidate, limits, guards)
        if not uneven or feasible.try_project(zeros) is not None:
            return candidate, even
    return reserve, even
