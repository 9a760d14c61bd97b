"""From a batch's people to their probabilities, through an allocator and the shared limits."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ax_rho.allocators.base import Situation
from ax_rho.allocators.policy import Plan, default_floor
from ax_rho.allocators.rho_solver import PROJECTION_TOLERANCE, sample_sizes
from ax_rho.batch.policy import BatchPolicy, Prices, fixed_shares
from ax_rho.batch.recommend import decision_to_improve
from ax_rho.experiment.batches import BATCH_LABEL, counts
from ax_rho.experiment.people import People, PeopleReader, stack
from ax_rho.experiment.population import later_units
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits import rules
from ax_rho.limits.budgets import Budget, batch_budgets, on_rows
from ax_rho.limits.projection import FeasibleSet
from ax_rho.limits.protection import BatchLimits, choose_regime
from ax_rho.models import linear
from ax_rho.models.fitting import Request, method_of


@dataclass(frozen=True)
class Planned:
    policy: BatchPolicy
    probabilities: Tensor  # (n_rows, n_arms), or one row if the units are all alike
    balanced: list[Tensor]  # values on which the draw must be balanced
    shares: Tensor  # (n_arms,)
    report: dict[str, Any]  # JSON values for the generator run
    memory: dict[str, Tensor]


def batches_run(snapshot: Snapshot, node_name: str | None = None) -> int:
    """Batches so far, of one node or of all. One-arm trials drawn together count once."""
    labels = set()
    for trial in filter(counts, snapshot.trials):
        for run in trial.generator_runs:
            if run._generation_node_name and node_name in (None, run._generation_node_name):
                drawn = (run.gen_metadata or {}).get(BATCH_LABEL)
                labels.add(trial.index if drawn is None else (run._generation_node_name, drawn))
    return len(labels)


@dataclass(frozen=True)
class _Horizon:
    """A sample of this batch, then the forecast people, with the units that each row stands for."""

    rows: People  # sized for now and later together
    now: Tensor
    is_current: Tensor


def _horizon(
    regime: BatchLimits, order: Tensor, n_units: float, alike: float, coming: People | None
) -> _Horizon:
    rows, (n_sampled, _) = regime.rows, sample_sizes(len(regime.even))
    sample = rows.take(order[:n_sampled] if len(rows) > 1 else torch.arange(1), n_units)
    everyone = replace(sample, size=sample.size * (1 + alike / n_units))
    if coming is not None:
        everyone = stack([everyone, coming])
    is_current = (torch.arange(len(everyone)) < len(sample)).to(sample.size)
    return _Horizon(
        everyone, torch.cat([sample.size, 0 * everyone.size[len(sample) :]]), is_current
    )


def _sample_limits(snapshot: Snapshot, regime: BatchLimits, horizon: _Horizon) -> FeasibleSet:
    rows, limits = horizon.rows, []
    has_later = not horizon.is_current.all()
    for budget, limit in zip(regime.hard.budgets, on_rows(regime.hard, rows), strict=True):
        if has_later and budget.paced:
            limit = replace(limit, group=rules.ALL_BATCHES)
        elif has_later and budget.arms is None:
            limits.append(replace(limit, group=rules.LATER_BATCHES))
        limits.append(limit)
    shares = rules.share_limits(snapshot, rows)
    overall = [limit for limit in shares if has_later and limit.group == rules.THIS_BATCH]
    limits += [*shares, *(replace(limit, group=rules.LATER_BATCHES) for limit in overall)]
    feasible = rules.feasible_set(
        rows, regime.reserve, limits, regime.guardrails, horizon.is_current
    )
    zeros = rows.size.new_zeros(len(rows), len(snapshot.arms))
    if feasible.try_project(zeros, PROJECTION_TOLERANCE) is None:
        # The batch meets its limits though this sample cannot; they are applied after planning.
        return rules.feasible_set(rows, regime.reserve)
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
) -> Planned:
    """Plan a batch and apply the plan to `people`.

    Args:
        order: The people's rows in an order that looks random; the first ones are planned on.
        n_units: The size of the whole batch, where `people` is only a part of it.
        weights: Arm weights (n_arms,) from another generator, to use in place of a plan.
        most_arms: Use no more arms than this, drawn by their planned shares.
        rounded: Whether arms will be drawn for the rows, so that hard limits need slack.
    """
    settings, method = snapshot.settings, method_of(snapshot)
    n_units = n_units or float(people.size.sum())
    floor = settings.floor
    if floor is None:
        floor = default_floor(batches_run(snapshot) + 1, method.earn(snapshot.allocator))
    if weights is not None:
        floor, allowed = 0.0, people.allowed & (weights > 0).to(people.allowed)
        people = people.limited_to(allowed.where(allowed.any(-1, keepdim=True), people.allowed))
    alike, coming = later_units(snapshot, n_units, batches_left)
    budgets = batch_budgets(
        snapshot, people, n_units, alike + (float(coming.size.sum()) if coming else 0)
    )
    regime = choose_regime(snapshot, people, budgets, floor, rounded=rounded)

    @cache
    def outlook() -> tuple[_Horizon, FeasibleSet]:
        horizon = _horizon(regime, order, n_units, alike, coming)
        return horizon, _sample_limits(snapshot, regime, horizon)

    def situation() -> Situation:
        horizon, feasible = outlook()
        return Situation(
            design=horizon.rows.design,
            units_now=horizon.now,
            units_later=horizon.rows.size - horizon.now,
            decision=decision_to_improve(snapshot, horizon.rows),
            goal=settings.goal,
            feasible=feasible,
            pending=linear.pending_gram(snapshot),
        )

    if weights is None:
        generator = snapshot.generator("plan", snapshot.next_index)
        plan = method.plan(snapshot, Request(situation, n_units, batches_left, generator))
    else:
        plan = Plan(fixed_shares(weights.to(people.design)))
    if coming is not None and any(budget.paced for budget in regime.hard.budgets):
        budgets = _paced(budgets, plan, *outlook())
        regime = choose_regime(snapshot, people, budgets, floor, rounded=rounded)
    planned = _applied(snapshot, plan, regime, budgets)

    if most_arms is not None and int((planned.shares > 0).sum()) > most_arms:
        priority = planned.shares.cpu().clone()
        if (control := snapshot.arms.status_quo) is not None and priority[control] > 0:
            priority[control] = 1e100
        generator = snapshot.generator("arms", snapshot.next_index)
        kept = torch.zeros_like(snapshot.arms.live)
        kept[torch.multinomial(priority, most_arms, generator=generator)] = True
        people = people.limited_to(people.allowed & kept.to(people.allowed))
        regime = choose_regime(snapshot, people, budgets, floor, rounded=rounded)
        planned = _applied(snapshot, plan, regime, budgets)
    return planned


def _applied(snapshot: Snapshot, plan: Plan, regime: BatchLimits, budgets: list[Budget]) -> Planned:
    rows, feasible = regime.rows, regime.feasible()
    probabilities = feasible.project(plan.policy.log_weights(rows.design, rows.mask))
    policy = BatchPolicy(
        arm_names=(),
        arm_parameters=(),
        columns=(*snapshot.features, *snapshot.rule_columns, *snapshot.settings.group_columns),
        reader=replace(PeopleReader.of(snapshot), device="cpu"),
        policy=plan.policy,
        reserve=regime.reserve,
        prices=Prices.of(feasible, list(rows.groups), [budget.name for budget in budgets]),
        budgets=tuple(budgets),
        offered=torch.atleast_2d(rows.allowed).any(0),
    )
    report = plan.diagnostics | {
        "floor": float(regime.reserve.floor.sum()),
        "unprotected_share": regime.unprotected_share,
    }
    shares = rows.mean(probabilities)
    return Planned(policy, probabilities, regime.hard.balanced, shares, report, plan.memory)
