"""Tables that describe a run: shares, limits, and who is recommended which arm."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.health import by_batch_and_arm
from ax_rho.analysis.wording import labelled
from ax_rho.batch.assign import stored_policy
from ax_rho.data.bands import Bands
from ax_rho.data.batches import Batch
from ax_rho.data.blocks import LoggedUnits, map_blocks
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target
from ax_rho.data.headcount import sample_people
from ax_rho.data.log import once
from ax_rho.data.people import PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.bounds import guardrails_of
from ax_rho.decision.decision import NoChoice, decide
from ax_rho.inference.exposure import exposure_of
from ax_rho.inference.tally import tally
from ax_rho.inference.two_way import ratio

SHOWN_FEATURES, SHOWN_GROUPS = 3, 4
# A feature is shown if knowing it changes the likely arm of at least this share of the units.
LEAST_SWAY = 0.05
EVERYONE = "everyone"
LIMIT_COLUMNS = ["limit", "trial_index", "value", "margin", "bound", "within"]


def shares_table(snapshot: Snapshot) -> pd.DataFrame:
    """`n_units`, `share` and `planned_share` by batch and arm."""
    totals = tally(snapshot)
    assigned, size = totals.assigned.numpy(), totals.assigned.sum(1, keepdim=True).numpy()
    columns = {"share": assigned / size, "planned_share": totals.planned.numpy() / size}
    return by_batch_and_arm(snapshot, n_units=assigned.astype(int), **columns)


@once
def limits_table(snapshot: Snapshot) -> pd.DataFrame:
    """Each budget, capacity and guardrail in each batch.

    A guardrail is not `within` its bound if it is past it by more than the `margin` of error, at
    the strategy's confidence.
    """
    return pd.DataFrame([*_hard_limits(snapshot), *_guardrails(snapshot)], columns=LIMIT_COLUMNS)


def _hard_limits(snapshot: Snapshot) -> Iterator[tuple]:
    for batch in (batch for batch in snapshot.batches if batch.stored["policy"]):  # Logs have none.
        for budget in stored_policy(snapshot, batch).budgets:
            used, most = batch.used(budget.name), budget.total
            if budget.paced:
                ((metric, _),) = budget.target
                spent = sum(r.used(metric) for r in snapshot.all_batches if r.index < batch.index)
                used, most = spent + used, spent + most
            elif budget.total == math.inf:
                used, most = used / batch.n_units, budget.rate
            within = used <= most + 1e-9 * abs(most)
            yield budget.name, batch.index, budget.sign * used, 0.0, budget.sign * most, within


def _guardrails(snapshot: Snapshot) -> Iterator[tuple]:
    """Each batch is judged by its own outcomes, and a relative bound by its own status quo's."""
    learned = (constraint for constraint in snapshot.goals.constraints if not constraint.known)
    for constraint, guardrail in zip(learned, guardrails_of(snapshot), strict=True):
        exposure = exposure_of(evidence_of(snapshot, constraint.target))
        if exposure is None or guardrail.noise is None:
            continue
        cells, control = exposure.cells, guardrail.baseline or 0
        is_control = torch.arange(len(snapshot.arms)) == control
        for batch in (batch for batch in snapshot.batches if batch.index in cells.labels):
            at = cells.labels.index(batch.index)
            mean, baseline = _delivered(snapshot, batch, constraint.target, control)
            limit = constraint.value + (guardrail.ratio * baseline if guardrail.ratio else 0)
            # mean - limit is `weight @` the arms' means, each of which has variance noise / units.
            weight = cells.count[at] / cells.count[at].sum() - guardrail.ratio * is_control
            error = float(weight.square() @ ratio(guardrail.noise, cells.units[at])) ** 0.5
            if math.isfinite(excess := constraint.sign * (mean - limit)):
                margin = guardrail.sigmas * error
                yield constraint.name, batch.index, mean, margin, limit, excess <= margin


def _delivered(snapshot: Snapshot, batch: Batch, target: Target, arm: int) -> tuple[float, float]:
    """A batch's mean outcome, and what it would have been on one arm: NaN if nobody had that."""

    def sums(blocks: Iterator[LoggedUnits]) -> Tensor:
        total = torch.zeros(2, 2, dtype=torch.float64)
        for block in blocks:
            outcome, chance = block.logged(target, block.probabilities).outcome, block.propensity
            chance = block.probabilities[:, arm] if chance is None else chance
            weights = torch.stack(
                [torch.ones_like(chance), ratio((block.arm == arm).double(), chance)]
            )
            total += weights @ torch.stack([outcome.nan_to_num(), outcome.isfinite().double()], 1)
        return total

    total = torch.stack(map_blocks(snapshot, [target], sums, [batch])).sum(0)
    mean, on_arm = (total[:, 0] / total[:, 1]).tolist()
    return mean, on_arm


@once
def feature_bands(snapshot: Snapshot) -> list[Bands]:
    """Each feature's groups, of ten people or more."""
    people = sample_people(snapshot)
    return [Bands.of(people[name], SHOWN_GROUPS) for name in snapshot.features if name in people]


def segments_table(snapshot: Snapshot) -> pd.DataFrame | NoChoice:
    """The `share` of each `segment` of a sample of people that is recommended each arm.

    Segments are groups by the few features that say most about the recommendation, if any do.
    """
    people, n_arms = sample_people(snapshot), len(snapshot.arms)
    arms = decide(snapshot).choose(PeopleReader.of(snapshot).read(people))
    if isinstance(arms, NoChoice):
        return arms
    chosen = arms.cpu().numpy()

    def counted(bands: Bands) -> pd.DataFrame:
        codes, labels = bands.split(people[bands.name])
        counts = np.bincount(codes * n_arms + chosen, minlength=len(labels) * n_arms)
        table = pd.DataFrame(counts.reshape(-1, n_arms), labels).loc[list(bands.labels)]
        return table.rename(lambda label: bands.described(label, snapshot.shown(bands.name)))

    def sway(counts: pd.DataFrame) -> float:
        shares = counts.to_numpy() / len(chosen)
        return abs(shares - np.outer(shares.sum(1), everyone / len(chosen))).sum() / 2

    everyone = np.bincount(chosen, minlength=n_arms)
    ranked = sorted(map(counted, feature_bands(snapshot)), key=sway, reverse=True)
    telling = [counts for counts in ranked[:SHOWN_FEATURES] if sway(counts) >= LEAST_SWAY]
    shown = pd.concat([pd.DataFrame([everyone], [EVERYONE]), *telling])
    counts = shown.to_numpy()
    row, arm = counts.nonzero()
    return pd.DataFrame(
        {
            "segment": shown.index[row],
            "arm_name": np.array(snapshot.arms.names)[arm],
            "arm": labelled(snapshot, arm),
            "share": counts[row, arm] / counts.sum(1)[row],
        }
    )
