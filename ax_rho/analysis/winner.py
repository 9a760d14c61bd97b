"""The one winner that every result names, and how sure we are of it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis import effects
from ax_rho.analysis.effects import DIFFERENCE, LIFT, MEAN, NoOutcomes, Reading
from ax_rho.analysis.wording import arm_labels, format_chance, notes
from ax_rho.data.observations import learned_part, unit_rows
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import decide
from ax_rho.errors import InputError
from ax_rho.inference.estimator import Estimates
from ax_rho.inference.intervals import holm
from ax_rho.inference.layouts import by_arm
from ax_rho.inference.pools import Effects, estimate_pools
from ax_rho.inference.selection import correct_for_selection, pick_winner

# Standard errors by which another arm must lead over the run for that alone to show a change.
CLEAR_LEAD = 2.0
UNWATCHED = " Some arms were hardly given in part of the run, so a change in them could be unseen."


@dataclass(frozen=True)
class Winner:
    """The arm that is expected to be best from now on. Arms are positions in the snapshot's.

    Attributes:
        chances: (n_arms,) each arm's probability of being best.
        stands_out: whether the winner's reaches the level asked for.
        run_leader: the arm that led over the run; the winner, unless effects have changed.
        caveat: a sentence on what the chance rests on, with a space before it; often empty.
        verdict: all this in words.
    """

    arm: int
    chances: np.ndarray
    stands_out: bool
    run_leader: int
    caveat: str
    verdict: str


def winner_of(snapshot: Snapshot, level: float = 0.95, run: Estimates | None = None) -> Winner:
    """The winner. `run` saves work where the objective's estimates for all arms are at hand."""
    decision, objective = decide(snapshot), snapshot.goals.objective
    candidates, arm, chances = decision.contenders, decision.leader, decision.chances
    if run is None and len(unit_rows(snapshot, learned_part(snapshot, objective))) > 1:
        run = objective_estimates(snapshot)
    changed, run_leader = (
        (False, arm) if run is None else _over_the_run(snapshot, run, candidates, arm)
    )

    labels, stands_out = arm_labels(snapshot), bool(chances[arm] >= level)
    among = " of those that keep the constraints" if snapshot.goals.constraints else ""
    chance = format_chance(chances[arm])
    unwatched = run is not None and not run.whole_run[: len(candidates)][candidates].all()
    caveat = UNWATCHED if stands_out and unwatched else ""
    if stands_out:
        verdict = f"{labels[arm]} is the best arm{among}, with a chance of {chance}.{caveat}"
    else:
        verdict = f"No arm stands out. {labels[arm]} leads, and its chance"
        verdict += f" of being the best{among} is {chance}."
    if changed and run_leader == arm:
        verdict += f" Effects have changed, but {labels[arm]} also led over the run."
    elif changed:
        verdict += f" Effects have changed: {labels[run_leader]} led over the run,"
        verdict += f" and {labels[arm]} leads now."
    return Winner(arm, chances, stands_out, run_leader, caveat, verdict)


def objective_estimates(snapshot: Snapshot) -> Estimates:
    """Every arm's mean of the objective over the run, and its difference from the reference."""
    name, target, _ = effects.objective_as_stated(snapshot)
    measures = {name: effects.measure_of(snapshot, target)}
    if not (found := estimate_pools(snapshot, measures, by_arm(snapshot, None).pools)):
        raise NoOutcomes.in_(snapshot)
    return found[name, ()][0].estimates


def _over_the_run(
    snapshot: Snapshot, run: Estimates, candidates: Tensor, arm: int
) -> tuple[bool, int]:
    """Whether effects have changed, and the arm that led over the run."""
    sign, known = effects.objective_as_stated(snapshot)[2], run.trusted[: len(candidates)]
    if not (known & candidates).any() or (run.cells.sums.units > 0).sum() < 2:
        return False, arm
    leader = int(pick_winner(run, known & candidates, sign))
    variance = run.variance[leader] + run.variance[arm] - 2 * run.covariance[leader, arm]
    lead = sign * (run.value[leader] - run.value[arm])
    changed = bool(run.cells.changing or (known[arm] and lead > CLEAR_LEAD * variance.sqrt()))
    return changed, leader if changed else arm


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
    if table["ci_low"][candidates.numpy()].isna().all():
        raise InputError("No arm has enough data for an interval yet, so there is no winner.")
    winner = winner_of(snapshot, level, parts[0].estimates)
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
