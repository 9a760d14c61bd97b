"""From a batch's people to their probabilities, through an allocator and the shared limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from ax.core.batch_trial import BatchTrial
from torch import Tensor

from ax_rho.allocators.ascent import PROJECTION_TOLERANCE
from ax_rho.allocators.interface import NextBatch, Plan, PlanningSample, default_floor
from ax_rho.batch.in_blocks import goes_in_blocks, in_blocks
from ax_rho.batch.in_play import AmongArms, InPlay
from ax_rho.batch.policy import BatchPolicy, fixed_shares
from ax_rho.batch.terms import batch_budgets, batch_ways, protection_of
from ax_rho.data.evidence import evidence_of
from ax_rho.data.observations import ONE_ARM_TRIALS, learned_part
from ax_rho.data.people import People, PeopleReader, stack
from ax_rho.data.population import (
    PLANNING_TARGETS,
    Enrolled,
    enrolled,
    later_units,
    sample_sizes,
)
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.memory import require_memory
from ax_rho.data.tables.rounding import Rounded, bits_for
from ax_rho.decision.frontier import weighted_for_batch
from ax_rho.decision.stakes import decision_to_improve
from ax_rho.limits.budgets import Budget, on_rows
from ax_rho.limits.projection import FeasibleSet
from ax_rho.limits.protection import Protection
from ax_rho.limits.shares import (
    ALL_BATCHES,
    LATER_BATCHES,
    THIS_BATCH,
    Prices,
    feasible_set,
    only_where_possible,
    share_limits,
)
from ax_rho.limits.solver import Limits, solve
from ax_rho.models.belief import LinearBelief
from ax_rho.models.fitting import (
    check_size,
    known_coefficients,
    linear_belief,
    model_of,
    observations_of,
    pending_gram,
    structure_of,
)
from ax_rho.models.statistics import gram_by_arm


@dataclass(frozen=True)
class Planned:
    policy: BatchPolicy
    probabilities: Tensor | Rounded  # (n_rows, n_arms), or one row if the units are all alike
    balanced: list[Tensor]  # values on which the draw must be balanced
    shares: Tensor  # (n_arms,)
    report: dict[str, Any]  # JSON values for the generator run
    memory: dict[str, Tensor]


@dataclass(frozen=True)
class _Horizon:
    """A sample of this batch, then the forecast people, with the units that each row stands for."""

    rows: People  # sized for now and later together
    now: Tensor
    is_current: Tensor


def _sample_limits(terms: Limits, horizon: _Horizon) -> FeasibleSet:
    rows, limits = horizon.rows, []
    has_later = not horizon.is_current.all()
    for budget, limit in zip(terms.hard.budgets, on_rows(terms.hard, rows), strict=True):
        if has_later and budget.paced:
            limit = replace(limit, group=ALL_BATCHES)
        elif has_later and budget.arms is None:
            limits.append(replace(limit, group=LATER_BATCHES))
        limits.append(limit)
    shares = share_limits(terms.arms, terms.shares, rows)
    overall = [limit for limit in shares if has_later and limit.group == THIS_BATCH]
    limits += [*shares, *(replace(limit, group=LATER_BATCHES) for limit in overall)]
    feasible = feasible_set(
        rows, terms.set_aside, [*limits, *terms.widened_steps], terms.bounds, horizon.is_current
    )
    zeros = rows.size.new_zeros(len(rows), len(terms.arms))
    if feasible.try_project(zeros, PROJECTION_TOLERANCE) is None:
        # The batch meets its limits though this sample cannot; they are applied after planning.
        return feasible_set(rows, terms.set_aside)
    return feasible


def _paced(
    budgets: list[Budget], plan: Plan, horizon: _Horizon, feasible: FeasibleSet
) -> list[Budget]:
    """Total budgets with this batch's rate set to what the plan for all batches gives it."""
    rows = horizon.rows
    scores = plan.policy.log_weights(rows.design, rows.mask)
    probabilities = feasible.project(scores, PROJECTION_TOLERANCE)
    paced = []
    for budget in budgets:
        if budget.paced:
            by_row = (probabilities * budget.values(rows)).sum(-1)
            now, overall = (float(by_row @ w / w.sum()) for w in (horizon.now, rows.size))
            budget = replace(budget, rate=budget.rate + now - overall)
        paced.append(budget)
    return paced


@dataclass(frozen=True)
class Planning:
    """All that a batch's plan rests on but the outcomes. `compare` plans many runs on one."""

    snapshot: Snapshot
    order: Tensor
    n_units: float
    batches_left: int | None
    floor: float
    alike: float  # later units who resemble this batch's
    coming: People | None  # the other later units, as forecast
    budgets: list[Budget]
    protection: Protection | None
    ways: Sequence[Limits]  # in order of preference
    kept: People | None = None  # see `plan_batch`

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        people: People,
        order: Tensor,
        batches_left: int | None,
        *,
        n_units: float | None = None,
        floor: float | None = None,
        rounded: bool = True,
        one_arm: bool = False,
    ) -> "Planning":
        """See `plan_batch`. `floor` overrides the strategy's."""
        n_units = n_units or float(people.size.sum())
        floor = snapshot.settings.floor if floor is None else floor
        if floor is None:
            earn = getattr(snapshot.allocator, "earn", 0.0)
            floor = default_floor(snapshot.batches_run() + 1, earn)
        alike, coming = later_units(snapshot, n_units, batches_left)
        budgets = batch_budgets(
            snapshot, people, n_units, alike + (float(coming.size.sum()) if coming else 0)
        )
        protection = protection_of(snapshot, snapshot.next_index)
        if one_arm and protection is not None:  # No part of such a trial can stay behind.
            protection = replace(protection, pilot_share=1.0)
        ways = batch_ways(snapshot, people, budgets, floor, protection, rounded=rounded)
        given = snapshot, order, n_units, batches_left, floor, alike, coming
        return cls(*given, budgets, protection, ways)

    @property
    def terms(self) -> Limits:
        """The limits that the plan is made under."""
        return self.ways[0]

    @cached_property
    def horizon(self) -> _Horizon:
        rows, (n_sampled, _) = self.terms.rows, sample_sizes(self.snapshot.arms)
        chosen = self.order[:n_sampled] if len(rows) > 1 else torch.arange(1)
        sample = rows.take(chosen, self.n_units)
        everyone = replace(sample, size=sample.size * (1 + self.alike / self.n_units))
        if self.coming is not None:
            everyone = stack([everyone, self.coming])
        is_current = (torch.arange(len(everyone)) < len(sample)).to(sample.size)
        return _Horizon(
            everyone, torch.cat([sample.size, 0 * everyone.size[len(sample) :]]), is_current
        )

    @cached_property
    def feasible(self) -> FeasibleSet:
        """The limits on the rows of `horizon`."""
        return _sample_limits(self.terms, self.horizon)

    @cached_property
    def in_play(self) -> InPlay | None:
        return InPlay.of(self.snapshot)

    def sample(
        self, belief: LinearBelief, feasible: FeasibleSet | None, past: Enrolled | None = None
    ) -> PlanningSample:
        """The units to plan on, in the belief's basis. `past` stands in for the snapshot's."""
        horizon = self.horizon
        now, pending = (
            horizon.now,
            pending_gram(evidence_of(self.snapshot, self.snapshot.goals.objective), belief),
        )
        if (kept := self.kept) is not None:
            # Their arms are not the plan's to choose: they are information on its way.
            now = now * max(1 - float(kept.size.sum()) / self.n_units, 1 / self.n_units)
            columns = belief.columns(kept.design) * kept.size.sqrt()[:, None]
            gram = gram_by_arm(columns, kept.allowed.int().argmax(-1), len(self.snapshot.arms))
            pending = gram if pending is None else pending + gram
        play = self.in_play
        decision = decision_to_improve(
            self.snapshot,
            belief,
            horizon.rows,
            past,
            n_units=self.n_units,
            among=None if play is None else play.arms,
        )
        sample = PlanningSample(
            design=belief.columns(horizon.rows.design),
            units_now=now,
            units_later=horizon.rows.size - horizon.now,
            decision=decision,
            goal=self.snapshot.settings.goal,
            feasible=feasible,
            pending=pending,
        )
        return sample if play is None else play.sample(sample)

    def next_batch(self) -> NextBatch:
        """What the allocator is given."""
        check_size(self.snapshot)
        snapshot = weighted_for_batch(self.snapshot)
        settings, objective = snapshot.settings, snapshot.goals.objective
        informed = evidence_of(snapshot, objective).exists
        if settings.prior is not None and not informed:
            # With nothing seen and nothing assumed of single arms, any tilt would be noise.
            pending = any(not batch.trial.status.is_terminal for batch in snapshot.batches)
            informed = pending or bool(structure_of(snapshot).terms or settings.prior.coefficients)
        learned = learned_part(snapshot, objective)
        batch = NextBatch(
            live=snapshot.arms.live,
            n_units=self.n_units,
            batches_left=self.batches_left,
            known=known_coefficients(snapshot, objective).to(settings.device),
            fit=lambda: linear_belief(evidence_of(snapshot, objective)),
            draw_sample=lambda belief: self.sample(belief, self.feasible),
            read=lambda: observations_of(evidence_of(snapshot, learned)),
            informed=informed,
            model=model_of(snapshot),
            memory=snapshot.memory(),
            reports=[
                (
                    past.trial.index if isinstance(past.trial, BatchTrial) else ONE_ARM_TRIALS,
                    past.report,
                )
                for past in snapshot.plans
            ],
            control=snapshot.arms.status_quo if settings.control_share is None else None,
        )
        if self.in_play is None:
            return batch
        return self.in_play.batch(batch, *(evidence_of(snapshot, t) for t in (objective, learned)))

    def allocate(self, batch: NextBatch) -> Plan:
        """The allocator's plan. Its memory is marked with the settings under which it holds."""
        snapshot = self.snapshot
        plan = snapshot.allocator.plan(batch, snapshot.generator("plan", snapshot.next_index))
        if self.in_play is not None:
            plan = replace(plan, policy=AmongArms(plan.policy, self.in_play.arms))
        if not plan.memory:
            return plan
        return replace(
            plan, memory=plan.memory | {"signature": torch.tensor(snapshot.memory_signature)}
        )


def whole_batch(
    snapshot: Snapshot, first: People, order: Tensor, n_units: float
) -> tuple[People, Tensor]:
    """Rows that stand for a batch of which only the `first` have come, and an order for them.

    A few people say little of the rest, so earlier batches' make up their number. An arm that
    none of them may get is taken to be open to half of the batch.
    """
    rows, lacking = first, min(n_units, PLANNING_TARGETS) - float(first.size.sum())
    if lacking > 0 and (past := enrolled(snapshot)) is not None:
        sides = first, past.take(torch.arange(len(past)), lacking)
        groups = {
            group: torch.cat([side.groups.get(group, 0 * side.size) for side in sides])
            for group in dict.fromkeys([*first.groups, *past.groups])
        }
        rows = replace(stack(sides), groups=groups)
        order = torch.cat([order, len(first) + torch.arange(len(past)).to(order)])
    live = snapshot.arms.live.to(rows.allowed)
    if (live & ~torch.atleast_2d(rows.allowed).any(0)).any():
        twice = rows.take(torch.arange(len(rows)).repeat(2))
        allowed = torch.cat([rows.allowed.expand(len(rows), -1), live.expand(len(rows), -1)])
        return twice.limited_to(allowed), torch.stack([order, order + len(rows)], 1).flatten()
    return rows, order


def plan_batch(
    snapshot: Snapshot,
    people: People,
    order: Tensor,
    batches_left: int | None,
    *,
    n_units: float | None = None,
    weights: Tensor | None = None,
    most_arms: int | None = None,
    rounded: bool = True,
    kept: People | None = None,
    one_arm: bool = False,
) -> Planned:
    """Plan a batch and apply the plan to `people`.

    Args:
        order: The people's rows in an order that looks random; the first ones are planned on.
        n_units: The size of the whole batch, where `people` is only a part of it.
        weights: Arm weights (n_arms,) from another generator, to use in place of a plan.
        most_arms: Use no more arms than this, drawn by their planned shares.
        rounded: Whether arms will be drawn for the rows, so that hard limits need slack.
        kept: Those of the people who keep an earlier arm, each allowed that arm alone.
        one_arm: Whether trials of one arm each will be drawn from the shares.
    """
    floor = None
    if weights is not None:
        floor, people = 0.0, only_where_possible(people, weights > 0)
    how: dict[str, Any] = {"floor": floor, "rounded": rounded, "one_arm": one_arm}
    planning = Planning.of(snapshot, people, order, batches_left, n_units=n_units, **how)
    planning = planning if kept is None else replace(planning, kept=kept)
    budgets, ways, terms = planning.budgets, planning.ways, planning.terms
    require_memory(len(terms.rows), len(snapshot.arms), in_blocks=goes_in_blocks(terms))
    if weights is None:
        plan = planning.allocate(planning.next_batch())
    else:
        plan = Plan(fixed_shares(weights.to(people.design)))

    def ways_for(people: People, budgets: list[Budget]) -> Sequence[Limits]:
        protection = planning.protection
        if protection is not None:
            protection = replace(protection, live=torch.atleast_2d(people.allowed).any(0).cpu())
        return batch_ways(snapshot, people, budgets, planning.floor, protection, rounded=rounded)

    if planning.coming is not None and any(budget.paced for budget in terms.hard.budgets):
        budgets = _paced(budgets, plan, planning.horizon, planning.feasible)
        ways = ways_for(people, budgets)
    planned = _applied(snapshot, plan, ways, planning.n_units)

    if most_arms is not None and int((planned.shares > 0).sum()) > most_arms:
        priority = planned.shares.cpu().clone()
        if (control := snapshot.arms.status_quo) is not None and priority[control] > 0:
            priority[control] = 1e100
        generator = snapshot.generator("arms", snapshot.next_index)
        used = torch.zeros_like(snapshot.arms.live)
        used[torch.multinomial(priority, most_arms, generator=generator)] = True
        people = people.limited_to(people.allowed & used.to(people.allowed))
        planned = _applied(snapshot, plan, ways_for(people, budgets), planning.n_units)
    return planned


def _applied(snapshot: Snapshot, plan: Plan, ways: Sequence[Limits], n_units: float) -> Planned:
    terms, found = ways[0], None
    if goes_in_blocks(terms):  # Nothing has a price.
        prices = Prices.of(feasible_set(terms.rows.take(slice(1)), terms.set_aside), [], [])
        unprotected = float(terms.unprotected is not None)
    else:
        found = solve(ways, lambda rows, _: plan.policy.log_weights(rows.design, rows.mask))
        terms, prices, unprotected = found.limits, found.prices, found.unprotected_share
    rows = terms.rows
    limited = bool(terms.budgets or terms.shares or snapshot.goals.constraints)
    policy = BatchPolicy(
        arm_names=(),
        arm_parameters=(),
        columns=(*snapshot.features, *snapshot.rule_columns, *snapshot.settings.group_columns),
        reader=replace(PeopleReader.of(snapshot), device="cpu"),
        policy=plan.policy,
        reserve=terms.set_aside,
        prices=prices,
        budgets=tuple(terms.budgets),
        offered=torch.atleast_2d(rows.allowed).any(0),
        bits=bits_for(max(n_units, len(rows)) * len(snapshot.arms), limited=limited),
    )
    report = {"floor": float(terms.set_aside.floor.sum()), "unprotected_share": unprotected}
    drawn_from = in_blocks(policy, rows) if found is None else (found.probabilities, found.shares)
    probabilities, shares = drawn_from
    balanced = terms.hard.balanced
    return Planned(policy, probabilities, balanced, shares, plan.diagnostics | report, plan.memory)
