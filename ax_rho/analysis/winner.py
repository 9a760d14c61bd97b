"""The one winner that every result names, and how sure we are of it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis import effects
from ax_rho.analysis.effects import DIFFERENCE, LIFT, MEAN, NoOutcomes, Reading
from ax_rho.analysis.wording import arm_labels, format_chance, notes
from ax_rho.data.evidence import evidence_of
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import decide
from ax_rho.errors import InputError
from ax_rho.inference.estimator import MIN_EFFECTIVE_UNITS, Estimates
from ax_rho.inference.intervals import holm
from ax_rho.inference.layouts import by_arm
from ax_rho.inference.pools import Effects, estimate_pools
from ax_rho.inference.selection import correct_for_selection


@dataclass(frozen=True)
class Winner:
    """The arm that is expected to be best from now on. Arms are positions in the snapshot's.

    Attributes:
        chances: (n_arms,) each arm's probability of being best.
        stands_out: whether the winner's reaches the level asked for.
        run_leader: the arm that led over the run; the winner, unless effects have changed.
        verdict: all this in words.
    """

    arm: int
    chances: np.ndarray
    stands_out: bool
    run_leader: int
    verdict: str


def winner_of(snapshot: Snapshot, level: float = 0.95) -> Winner:
    """The decision's leader in words. It stands out if its chance of being best reaches `level`."""
    decision = decide(snapshot)
    arm, chances, run_leader = decision.leader, decision.chances, decision.run_leader
    labels, stands_out = arm_labels(snapshot), bool(chances[arm] >= level)
    among = " of those that keep the constraints" if snapshot.goals.constraints else ""
    chance = format_chance(chances[arm])
    if decision.unshown(arm) or not len(decision.ranking):
        stands_out = False
        verdict = "No arm is shown to keep the constraints. "
        verdict += f"{labels[arm]} {'is the status quo' if len(decision.ranking) else 'leads'}."
    elif stands_out:
        verdict = f"{labels[arm]} is the best arm{among}, with a chance of {chance}."
    else:
        verdict = f"No arm stands out. {labels[arm]} leads, and its chance"
        verdict += f" of being the best{among} is {chance}."
    if decision.has_changed and run_leader == arm:
        verdict += f" Effects have changed, but {labels[arm]} also led over the run."
    elif decision.has_changed:
        verdict += f" Effects have changed: {labels[run_leader]} led over the run,"
        verdict += f" and {labels[arm]} leads now."
    return Winner(arm, chances, stands_out, run_leader, verdict)


def objective_estimates(snapshot: Snapshot) -> Estimates:
    """Every arm's mean of the objective over the run, and its difference from the reference."""
    name, target, _ = effects.objective_as_stated(snapshot)
    measures = {name: effects.measure_of(snapshot, target)}
    if not (found := estimate_pools(snapshot, measures, by_arm(snapshot, None).pools)):
        raise NoOutcomes.in_(snapshot)
    return found[name, ()][0].estimates


def is_too_early(snapshot: Snapshot) -> bool:
    """Whether no arm has the outcomes that an interval needs."""
    if not evidence_of(snapshot, snapshot.goals.objective).units:
        return True
    sums = objective_estimates(snapshot).cells.sums
    return bool(sums.matched.sum(0).max() < MIN_EFFECTIVE_UNITS or not sums.nonzero.any())


def winner_row(
    snapshot: Snapshot, *, reference: ArmSelector | None = None, level: float = 0.95
) -> pd.Series:
    """See `BatchClient.estimate_winner`."""
    reading, layout = Reading(level), by_arm(snapshot, reference)
    name, target, sign = effects.objective_as_stated(snapshot)
    measures = {name: effects.measure_of(snapshot, target)}
    if (cost := effects.cost_metric(snapshot, None)) is not None:
        measures[cost] = effects.cost_measure(snapshot, cost, target)
    if (name, ()) not in (found := estimate_pools(snapshot, measures, layout.pools)):
        raise NoOutcomes.in_(snapshot)
    parts, candidates = found[name, ()], decide(snapshot).contenders
    table = effects.results_of(parts, reading)
    if is_too_early(snapshot):
        raise InputError("No arm has enough data for an interval yet, so there is no winner.")
    winner = winner_of(snapshot, level)
    table["p_adjusted"] = holm(torch.tensor(table["p_value"].to_numpy())).numpy()
    part = next(part for part in parts if winner.arm in part.positions[part.wanted])
    for column, values in _less_luck(part, table, winner.arm, candidates, level, sign).items():
        table.loc[winner.arm, column] = values[0]
    if cost is not None:
        costs = effects.results_of(found[cost, ()], reading)
        table = effects.with_costs(snapshot, table, name, costs, cost)
    table = table.assign(
        probability_best=winner.chances[winner.arm],
        stands_out=winner.stands_out,
        run_leader_arm_name=snapshot.arms.names[winner.run_leader],
        verdict=winner.verdict,
    )
    note = notes(snapshot, parts[0].estimates, target)
    return effects.labelled(table, layout, name, note, {}).loc[winner.arm]


def _less_luck(
    part: Effects, table: pd.DataFrame, arm: int, candidates: Tensor, level: float, sign: float
) -> dict[str, np.ndarray]:
    """The winner's mean, difference and lift, each with its interval, given that it won."""
    estimates, n_rules = part.estimates, len(part.positions)
    rule = (part.positions == arm).nonzero()[0, 0]
    rivals = candidates[part.positions] & estimates.trusted[:n_rules]
    plain = torch.tensor(table.loc[arm, [*MEAN, *DIFFERENCE, *LIFT]].to_numpy(float)).view(3, 3, 1)
    mean, difference = (
        torch.stack(correct_for_selection(estimates, rivals, at, level, sign, rule))[:, None]
        if estimates.trusted[at]
        else values
        for at, values in zip((rule, rule + n_rules), plain[:2], strict=True)
    )
    base = estimates.value[part.pools.reference].abs()
    lift = plain[2] + ((difference - plain[1]) / base).nan_to_num(0.0)
    return effects.within_range(part, mean, difference, lift)
