"""Floors and shares for one batch, and the feasible set that they make with the other limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.experiment.people import Group, People
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits.projection import FeasibleSet, Guardrail, MeanLimit
from ax_rho.tables import codec
from ax_rho.tables.frames import as_text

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
    """`now` (n_rows,) marks this batch's rows where `people` also holds later batches'."""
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
