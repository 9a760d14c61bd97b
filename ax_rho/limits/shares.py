"""Floors and shares, the feasible set that they make with the other limits, and its prices."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ax_rho.data.arms import Arms
from ax_rho.data.people import Group, People
from ax_rho.data.settings import Settings, Share
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import as_text
from ax_rho.errors import InputError
from ax_rho.limits.budgets import Budget
from ax_rho.limits.conflicts import Lifted, explain
from ax_rho.limits.projection import ChanceLimit, FeasibleSet, MeanLimit
from ax_rho.linalg import by_row_blocks, pad_to
from ax_rho.models.belief import Basis

THIS_BATCH, ALL_BATCHES, LATER_BATCHES, FIRST_GROUP = range(4)
# A limit on each arm takes a table of arms by arms.
MOST_ARMS_WITH_SHARES = 4000


@codec.registered("Reserve")
@dataclass(frozen=True)
class Floor:
    """Probability that is set aside before a policy divides the rest."""

    floor: Tensor  # (n_arms,), for units that may get the arm
    control: int = 0
    control_share: float | None = None  # exactly this much goes to the control, where allowed

    @classmethod
    def none(cls, n_arms: int) -> "Floor":
        return cls(torch.zeros(n_arms, dtype=torch.float64))

    def split(self, allowed: Tensor) -> tuple[Tensor, Tensor | None]:
        """The reserved probabilities, and the arms open to the rest, (n_units or 1, n_arms)."""
        allowed = torch.atleast_2d(allowed)
        floor = pad_to(self.floor.to(allowed.device), allowed.shape[-1])
        reserved, open_arms = floor * allowed, allowed
        if self.control_share is not None:
            open_arms = allowed.clone()
            open_arms[:, self.control] = ~(allowed.sum(-1) > 1) & allowed[:, self.control]
            reserved = reserved * (1 - self.control_share)
            reserved[:, self.control] = allowed[:, self.control].double() * self.control_share
        return reserved, None if open_arms.all() else open_arms


@dataclass(frozen=True)
class Causes:
    """Why arms are barred or probability is set aside, for the message of a conflict."""

    barred: Mapping[str, Tensor]  # by a limit's name, the arms that it takes from whom
    control_share: str = "control_share"

    @classmethod
    def of(cls, settings: Settings, arms: Arms, people: People) -> "Causes":
        barred, stated = {}, settings.control_share
        for arm, column in settings.eligible.items():
            governed = (arms.select(arm) & arms.live).to(people.allowed)
            barred[f"eligible: {as_text(arm)} only where {column}"] = governed & ~people.allowed
        return cls(barred, f"control_share = {stated:g}" if stated else "the status quo's share")

    def with_barred(self, barred: Mapping[str, Tensor]) -> "Causes":
        return replace(self, barred={**self.barred, **barred})

    def lifted(self, allowed: Tensor, reserve: Floor) -> Iterator[Lifted]:
        for name, barred in self.barred.items():
            yield name, reserve.split(allowed | barred)
        if reserve.control_share is not None:
            yield self.control_share, replace(reserve, control_share=None).split(allowed)
        if reserve.floor.any():
            name = f"floor = {float(reserve.floor.sum()):.3g}"
            yield name, replace(reserve, floor=0 * reserve.floor).split(allowed)


NO_CAUSES = Causes({})


def only_where_possible(people: People, arms: Tensor) -> People:
    """The people limited to `arms` (n_arms,), save any who may get none of those."""
    allowed = people.allowed & pad_to(arms.to(people.allowed), people.allowed.shape[-1])
    return people.limited_to(allowed.where(allowed.any(-1, keepdim=True), people.allowed))


def feasible_set(
    people: People,
    reserve: Floor,
    limits: Sequence[MeanLimit] = (),
    guardrails: Sequence[ChanceLimit] = (),
    now: Tensor | None = None,
    causes: Causes = NO_CAUSES,
    by_person: Sequence[Tensor | None] | None = None,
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
        *(people.design, weight, torch.stack(members, 1), reserved, open_arms, limits, guardrails),
        by_person=by_person,
        explain=lambda failed: explain(failed, causes.lifted(people.allowed, reserve)),
    )


def share_limits(arms: Arms, shares: Sequence[Share], people: People) -> list[MeanLimit]:
    limits = []
    groups: list[tuple[int, Group]] = list(enumerate(people.groups, start=FIRST_GROUP))
    for share in shares:
        if share.arm is None:
            live = arms.live.nonzero()[:, 0].tolist()
            if len(live) > MOST_ARMS_WITH_SHARES:
                raise InputError(
                    f"{share} bounds each of {len(live):,} arms, and can serve up to "
                    f"{MOST_ARMS_WITH_SHARES:,}. Name the arms, or use floor for a least share."
                )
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
                name, limit = f"share of {label}{where}", partial(MeanLimit, source=repr(share))
                if share.least > 0:
                    least = f"{name} >= {share.least:g}"
                    limits.append(limit(least, -values, -share.least, group, to_stated=-1.0))
                if share.most < 1:
                    limits.append(limit(f"{name} <= {share.most:g}", values, share.most, group))
    return limits


@codec.registered("Prices", by_budget="by_cap")
@dataclass(frozen=True)
class Prices:
    """What the limits subtract from each unit's scores."""

    linear: Tensor  # (n_arms, n_columns), on the design
    by_group: dict[Group, Tensor]  # (n_arms,)
    by_budget: dict[str, float]
    temper: float = 1.0
    curved: tuple[tuple[Basis, Tensor], ...] = ()  # as `linear`, each on a basis of its own

    @classmethod
    def of(cls, feasible: FeasibleSet, groups: list[Group], budgets: Collection[str]) -> "Prices":
        linear = feasible.design.new_zeros(feasible.reserved.shape[-1], feasible.design.shape[-1])
        by_group: dict[Group, Tensor] = {}
        by_budget: dict[str, float] = {}
        curved: dict[int, tuple[Basis, Tensor]] = {}  # a guardrail's cuts share its basis
        for limit, price in zip(feasible.limits, feasible.prices.tolist(), strict=True):
            if price == 0:
                continue
            if limit.coefficients is not None and limit.basis is not None:
                earlier = curved[id(limit.basis)][1] if id(limit.basis) in curved else 0
                curved[id(limit.basis)] = limit.basis, price * limit.coefficients + earlier
            elif limit.coefficients is not None:
                linear += price * limit.coefficients
            elif limit.name in budgets:
                by_budget[limit.name] = price
            elif limit.group == THIS_BATCH:
                linear[:, 0] += price * limit.values
            else:
                group = groups[limit.group - FIRST_GROUP]
                by_group[group] = price * limit.values + by_group.get(group, 0)
        return cls(linear, by_group, by_budget, feasible.temper, tuple(curved.values()))

    def charged(
        self, scores: Tensor, people: People, budgets: Sequence[Budget], unpriced: Collection[str]
    ) -> Tensor:
        """Scores (n_rows, n_arms) less their prices, save those of the budgets in `unpriced`.

        The people may have more arms and columns than there were when the prices were set.
        """
        n_arms, n_columns = self.linear.shape
        design = people.design[:, :n_columns]
        scores = torch.addmm(scores, design, self.linear.to(design).T, beta=self.temper, alpha=-1)
        for basis, coefficients in self.curved:
            scores -= linear_in(basis, coefficients.to(design), design)
        for group, price in self.by_group.items():
            if group in people.groups:
                scores -= people.groups[group][:, None] * price.to(design)
        for budget in budgets:
            if budget.name in self.by_budget and budget.name not in unpriced:
                scores -= self.by_budget[budget.name] * budget.values(people)[..., :n_arms]
        return pad_to(scores, people.allowed.shape[-1])


def linear_in(basis: Basis | None, coefficients: Tensor, design: Tensor) -> Tensor:
    """(n_rows, n_arms) from coefficients on a basis, whose columns are never all held at once."""
    if basis is None:
        return design @ coefficients.T
    return by_row_blocks(lambda rows: basis(rows) @ coefficients.T, coefficients.shape[-1], design)
