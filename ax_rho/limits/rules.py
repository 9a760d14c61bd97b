"""Floors, shares and guardrails for one batch: the layer that every strategy obeys."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy.stats import norm
from torch import Tensor

from ax_rho.experiment.goals import Constraint
from ax_rho.experiment.people import Group, People
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits.projection import FeasibleSet, Guardrail, InfeasibleLimits, MeanLimit
from ax_rho.models import linear
from ax_rho.tables import codec
from ax_rho.tables.frames import as_text

MOST_RISK_SHARES = 10
THIS_BATCH, ALL_BATCHES, LATER_BATCHES, FIRST_GROUP = range(4)


@codec.registered("Reserve")
@dataclass(frozen=True)
class Floor:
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
    people: People,
    reserve: Floor,
    limits: Sequence[MeanLimit] = (),
    guardrails: Sequence[Guardrail] = (),
    now: Tensor | None = None,
) -> FeasibleSet:
    """`now` (n_rows,) marks this batch's rows where the people also holds later batches'."""
    everyone = torch.ones_like(people.size)
    now = everyone if now is None else now
    members = [now]
    if any(limit.group != THIS_BATCH for limit in limits):
        members += [everyone, 1 - now, *people.groups.values()]
    weight = people.size / people.size.sum()
    reserved, open_arms = reserve.split(people.allowed)
    return FeasibleSet(
        people.design, weight, torch.stack(members, 1), reserved, open_arms, limits, guardrails
    )


def share_limits(snapshot: Snapshot, people: People) -> list[MeanLimit]:
    arms, limits = snapshot.arms, []
    groups: list[tuple[int, Group]] = list(enumerate(people.groups, start=FIRST_GROUP))
    for share in snapshot.settings.shares:
        if share.arm is None:
            live = arms.live.nonzero()[:, 0].tolist()
            chosen = [(arms.labels[a], torch.arange(len(arms)) == a) for a in live]
        else:
            chosen = [(as_text(share.arm), arms.select(share.arm))]
        places = [(THIS_BATCH, "")]
        if share.within is not None:
            present = ((i, g) for i, g in groups if g[0] == share.within and people.groups[g].any())
            places = [(i, f" where {column}={label}") for i, (column, label) in present]
        for label, mask in chosen:
            values = mask.to(people.size)
            for group, where in places if (mask & arms.live).any() else ():
                name = f"share of {label}{where}"
                if share.least > 0:
                    least = f"{name} >= {share.least:g}"
                    limits.append(MeanLimit(least, -values, -share.least, group, to_stated=-1.0))
                if share.most < 1:
                    limits.append(MeanLimit(f"{name} <= {share.most:g}", values, share.most, group))
    return limits


def guardrail_for(snapshot: Snapshot, bound: Constraint, context: Tensor) -> Guardrail | None:
    """The chance constraint for a bound on learned metrics; None until there is evidence."""
    if not linear.has_evidence(snapshot, bound.target):
        return None
    posterior = linear.posterior(snapshot, bound.target, cautious=True)
    control = snapshot.arms.status_quo or 0
    # A plan leans on whichever arms had lucky data, so the risk is shared out among them.
    risk = (1 - snapshot.settings.confidence) / min(max(len(snapshot.arms), 2), MOST_RISK_SHARES)
    return Guardrail(
        name=bound.name,
        posterior=posterior,
        sign=bound.sign,
        bound=bound.sign * bound.value,
        sigmas=float(norm.isf(risk)),
        baseline=control,
        ratio=bound.ratio(float(posterior.mean[control] @ context)),
    )


def guardrails_for(snapshot: Snapshot, context: Tensor) -> list[Guardrail | None]:
    return [
        guardrail_for(snapshot, bound, context)
        for bound in snapshot.goals.bounds
        if not bound.known
    ]


def shown_unsafe(guardrails: Sequence[Guardrail], context: Tensor, n_arms: int) -> Tensor:
    """Arms (n_arms,) that break some guardrail, as surely as a protected batch keeps it."""
    unsafe = torch.zeros(n_arms, dtype=torch.bool, device=context.device)
    for guardrail in guardrails:
        excess, sd = guardrail.by_arm(context)
        unsafe |= excess > guardrail.sigmas * sd
    return unsafe


def unreachable(guardrails: Sequence[Guardrail], context: Tensor, live: Tensor) -> InfeasibleLimits:
    """The error for guardrails that no arm can be trusted to keep, with bounds that one can."""
    remedies = []
    for guardrail in guardrails:
        excess, sd = guardrail.by_arm(context)
        nearest = guardrail.sign * (
            guardrail.bound + float((excess + guardrail.sigmas * sd)[live].min())
        )
        net = " above that multiple of the baseline" if guardrail.ratio else ""
        remedies.append(f"{guardrail.name} is {nearest:.4g}{net}")
    return InfeasibleLimits(
        f"On the data so far, no arm meets {'; '.join(g.name for g in guardrails)}. "
        f"The nearest feasible bound for {', and for '.join(remedies)}."
    )


def floored(
    people: People,
    reserve: Floor,
    limits: Sequence[MeanLimit],
    guardrails: Sequence[Guardrail],
    floor: float,
) -> tuple[Floor, Tensor]:
    """The reserve with a floor that the limits can afford, and the most even shares they allow."""
    zeros = people.size.new_zeros(len(people), len(reserve.floor))
    even = people.mean(feasible_set(people, reserve, limits, guardrails).project(zeros))
    shares = even.clone()
    if reserve.control_share is not None:
        shares[reserve.control] = 0
    shares /= shares.sum().clamp_min(1e-300)
    for part in (floor, floor / 100):
        candidate = replace(reserve, floor=(part * shares).cpu())
        # Limits within groups or on unit costs may not afford the same floor for everyone.
        uneven = bool(guardrails) or people.allowed.dim() == 2
        uneven |= any(limit.group != THIS_BATCH or limit.values.dim() == 2 for limit in limits)
        feasible = feasible_set(people, candidate, limits, guardrails)
        if not uneven or feasible.try_project(zeros) is not None:
            return candidate, even
    return reserve, even
