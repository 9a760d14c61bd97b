"""The decision at the end: the best arm for everyone, or for each person, within the bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from ax.api.types import TOutcome, TParameterization
from ax.exceptions.core import DataRequiredError
from torch import Tensor

from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import target_of
from ax_rho.data.people import People, PeopleReader, in_clusters
from ax_rho.data.population import target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.frames import UNIT_ID, select
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.data.waiting import waiting_note
from ax_rho.decision.arm_means import arm_means
from ax_rho.decision.best_within import BestWithin, greedy
from ax_rho.limits.budgets import constraint_budgets
from ax_rho.limits.draw import draw
from ax_rho.limits.guardrails import (
    shown_safe,
)
from ax_rho.limits.logged_bound import LoggedBound
from ax_rho.limits.projection import InfeasibleLimits
from ax_rho.linalg import block_rows
from ax_rho.models.belief import Belief, LinearBelief, under_arm
from ax_rho.models.fitting import belief
from ax_rho.models.statistics import BLOCK_ROWS

Predictions = dict[str, tuple[Tensor, Tensor]]  # by metric: means and variances, (n_arms,)


def require_evidence(snapshot: Snapshot) -> None:
    if not evidence_of(snapshot, snapshot.goals.objective).exists:
        why = waiting_note(snapshot, [name for name, _ in snapshot.goals.objective])
        raise DataRequiredError(
            f"There is no evidence yet. {why or 'No outcome of the objective is attached.'}"
        )


def affordable_arms(snapshot: Snapshot, people: People) -> Tensor:
    """The arms (n_arms,) that keep the constraints on known metrics if everyone gets them."""
    affordable = torch.atleast_2d(people.allowed).any(0)
    for budget in constraint_budgets(snapshot, people):
        affordable = affordable & (
            people.mean(budget.values(people)) <= budget.rate + 1e-12 * abs(budget.rate)
        )
    return affordable


def ranked_arms(snapshot: Snapshot) -> Tensor:
    """The arms that meet every constraint for the target population, best first."""
    require_evidence(snapshot)
    people, _ = target_population(snapshot, None)
    safe = shown_safe(snapshot, affordable_arms(snapshot, people))
    order = arm_means(snapshot, snapshot.goals.objective)[0].argsort(descending=True, stable=True)
    if len(ranking := order[safe[order]]):
        return ranking
    names = "; ".join(constraint.name for constraint in snapshot.goals.constraints)
    raise InfeasibleLimits(f"No single arm is known to meet {names}.")


def best_arms_table(snapshot: Snapshot, k: int | None) -> pd.DataFrame:
    """See `BatchClient.get_best_arms`."""
    best = ranked_arms(snapshot)[: k or snapshot.settings.best_k].cpu().numpy()
    mean, variance = (
        values.cpu().numpy()[best] for values in arm_means(snapshot, snapshot.goals.objective)
    )
    table, sign = snapshot.arms.table.take(best), snapshot.goals.reporting_sign
    return table.reset_index(drop=True).assign(mean=sign * mean, sem=abs(sign) * variance**0.5)


def predictions(
    snapshot: Snapshot, metrics: Sequence[str] | None = None, *, checked: bool = True
) -> Predictions:
    """Each arm's mean over the target population, for the metrics that are known or have data."""
    found = {}
    for metric in snapshot.experiment.metrics if metrics is None else metrics:
        if metric in snapshot.known_metrics:
            people, _ = target_population(snapshot, None)
            mean = people.mean(people.known[metric]).cpu()
            found[metric] = mean, torch.zeros_like(mean)
        elif evidence_of(snapshot, target_of(metric)).exists:
            mean, variance = arm_means(snapshot, target_of(metric), checked=checked)
            found[metric] = mean.cpu(), variance.cpu()
    return found


def best_parameterization(snapshot: Snapshot) -> tuple[TParameterization, TOutcome, int, str]:
    """See `BatchClient.get_best_parameterization`."""
    best = int(ranked_arms(snapshot)[0])
    name, found = snapshot.arms.names[best], predictions(snapshot)
    outcome = {m: (float(mean[best]), float(var[best]) ** 0.5) for m, (mean, var) in found.items()}
    trial = max((t.index for t in snapshot.trials if name in t.arms_by_name), default=-1)
    return dict(snapshot.arms.parameters[best]), outcome, trial, name


def recommend(snapshot: Snapshot, people: pd.DataFrame) -> pd.DataFrame:
    """See `BatchClient.recommend`."""
    require_evidence(snapshot)
    columns = [*snapshot.features, *snapshot.rule_columns]
    frame = select(people, columns, "The people table", id_columns(snapshot))
    fitted = belief(evidence_of(snapshot, snapshot.goals.objective))
    return recommendations(snapshot, fitted, frame, wider=with_new_labels(snapshot, frame))


def with_new_labels(snapshot: Snapshot, frame: pd.DataFrame) -> tuple[Encoding, Belief] | None:
    """The fit with columns for labels that only `frame` has, which add doubt but move no choice."""
    view = snapshot.covering(frame)
    if view.encoding.width == snapshot.encoding.width:
        return None
    return view.encoding, belief(evidence_of(view, view.goals.objective))


def id_columns(snapshot: Snapshot) -> list[str]:
    """The columns that say who shares an arm, of which the first that a table has is used."""
    return [*filter(None, [snapshot.settings.cluster]), UNIT_ID]


def recommendations(
    snapshot: Snapshot,
    fitted: Belief,
    frame: pd.DataFrame,
    logged: Sequence[LoggedBound] | None = None,
    wider: tuple[Encoding, Belief] | None = None,
) -> pd.DataFrame:
    """`choose` for a checked table of people. `wider` is from `with_new_labels`."""
    people = PeopleReader.of(snapshot).read(frame)
    design, sign = people.design, snapshot.goals.reporting_sign
    arm, means, variances = _choices(snapshot, fitted, people, frame, logged)
    mean, variance = means.cpu().numpy(), variances.cpu().numpy()
    columns = design if wider is None else wider[0].design(frame).to(design)
    if wider is not None and (new := columns[:, design.shape[1] :].any(1)).any():
        variance[new.cpu().numpy()] = under_arm(wider[1], columns[new], arm[new])[1].cpu().numpy()
    table = snapshot.arms.table.take(arm.cpu().numpy()).set_axis(frame.index)
    if UNIT_ID in frame:
        table.insert(0, UNIT_ID, frame[UNIT_ID].array)
    return table.assign(mean=sign * mean, sem=abs(sign) * variance**0.5)


def _choices(
    snapshot: Snapshot,
    fitted: Belief,
    people: People,
    frame: pd.DataFrame,
    logged: Sequence[LoggedBound] | None,
) -> tuple[Tensor, ...]:
    """Each person's arm, and their mean and its variance under it."""

    def choices(fitted: Belief, people: People) -> tuple[Tensor, ...]:
        arm = people.size.long()
        if len(people):
            arm = _choose_for_table(snapshot, fitted, people, frame, logged)
        return arm, *under_arm(fitted, people.design, arm)

    one_by_one = _is_one_by_one(snapshot) and snapshot.settings.cluster not in frame
    if not (one_by_one and len(people) and isinstance(fitted, LinearBelief) and fitted.basis):
        return choices(fitted, people)
    # A basis is dear, so it is worked out once for both the choice and its error.
    in_basis, blocks = replace(fitted, basis=None), people.blocks(BLOCK_ROWS)
    found = (choices(in_basis, replace(p, design=fitted.columns(p.design))) for p in blocks)
    return tuple(map(torch.cat, zip(*found, strict=True)))


def _is_one_by_one(snapshot: Snapshot) -> bool:
    """Whether a person's recommendation depends on nobody else."""
    return snapshot.settings.goal == "policy" and not snapshot.goals.constraints


def _choose_for_table(
    snapshot: Snapshot,
    fitted: Belief,
    people: People,
    frame: pd.DataFrame,
    logged: Sequence[LoggedBound] | None,
) -> Tensor:
    """A cluster gets the one arm that is best for its people together."""

    def order(keys: np.ndarray) -> Tensor:
        return torch.from_numpy(np.argsort(mix(keys, snapshot.salt("people"))))

    if (column := snapshot.settings.cluster) is None or column not in frame:
        shuffled = snapshot.goals.constraints and UNIT_ID in frame
        return choose(
            snapshot, fitted, people, order(keys_of(frame[UNIT_ID])) if shuffled else None, logged
        )
    rows, member, keys = in_clusters(people, frame, column)
    if snapshot.settings.goal != "policy":
        return choose(snapshot, fitted, rows)[member]
    values = fitted.predict(people.design)
    totals = values.new_zeros(len(rows), values.shape[1]).index_add_(0, member, values)
    means = totals / rows.size[:, None]
    return choose_by_value(snapshot, means, rows, order(keys), fitted.predict, logged)[member]


def choose(
    snapshot: Snapshot,
    fitted: Belief,
    people: People,
    order: Tensor | None = None,
    logged: Sequence[LoggedBound] | None = None,
) -> Tensor:
    """The recommended arm (n_rows,) for each of `people`, under the strategy's goal."""
    if _is_one_by_one(snapshot):  # The values of all people need not be held at once.
        blocks = people.blocks(block_rows(people.size.device, len(snapshot.arms)))
        return torch.cat([greedy(fitted.predict(some.design), some) for some in blocks])
    if snapshot.settings.goal == "policy":
        return choose_by_value(
            snapshot, fitted.predict(people.design), people, order, fitted.predict, logged
        )
    best = rank_scores(snapshot).where(people.allowed, -math.inf).max(-1)
    if not best.values.isfinite().all():
        raise InfeasibleLimits("Some people may get none of the arms that meet the bounds.")
    return best.indices.expand(len(people))


def rank_scores(snapshot: Snapshot) -> Tensor:
    """(n_arms,): 0 for the best arm, -1 for the next, and -inf for any that breaks a constraint."""
    ranking = ranked_arms(snapshot)
    rank = torch.full((len(snapshot.arms),), -math.inf, device=ranking.device)
    rank[ranking] = -torch.arange(len(ranking)).to(rank)
    return rank


def choose_by_value(
    snapshot: Snapshot,
    values: Tensor,
    people: People,
    order: Tensor | None = None,
    value_of: Callable[[Tensor], Tensor] | None = None,
    logged: Sequence[LoggedBound] | None = None,
) -> Tensor:
    """The arms (n_rows,) of highest value that keep to the constraints.

    Args:
        snapshot: The experiment.
        values: Each row's under each arm, (n_rows, n_arms).
        people: Those to choose for.
        order: A binding budget is filled from units of about equal gain at random, in this order.
        value_of: `values` from any design, by which a guardrail is checked on the logged units.
        logged: `confirmed_bounds` for people like these, where the log is not to be read again.
    """
    if not snapshot.goals.constraints:
        return greedy(values, people)
    if (best := within_constraints(snapshot, values, people, value_of, logged)) is None:
        return torch.full((len(people),), snapshot.arms.status_quo or 0, device=people.size.device)
    if best.balanced is None:
        return best.probabilities.argmax(-1)
    order = torch.arange(len(people), device=people.size.device) if order is None else order
    return draw(best.probabilities, order, snapshot.generator("recommend"), best.balanced)


def within_constraints(
    snapshot: Snapshot,
    values: Tensor,
    people: People,
    value_of: Callable[[Tensor], Tensor] | None,
    logged: Sequence[LoggedBound] | None = None,
) -> BestWithin | None:
    """The search of `choose_by_value`; None if nothing is shown safe and the status quo stays."""
    try:
        best = BestWithin(snapshot, values, value_of, people)
        if logged is None:
            best.confirm()
        else:
            best.solve(logged)
    except InfeasibleLimits:
        control = snapshot.arms.status_quo
        guarded = not all(constraint.known for constraint in snapshot.goals.constraints)
        if not guarded or control is None or not people.allowed[..., control].all():
            raise
        if not affordable_arms(snapshot, people)[control]:
            raise
        return None
    return best
