"""Tables that describe a run: shares, limits, and who is recommended which arm."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from ax_rho.analysis.health import by_batch_and_arm
from ax_rho.analysis.tree_rules import sample_units
from ax_rho.analysis.wording import format_number, labelled
from ax_rho.batch.assign import stored_policy
from ax_rho.data.blocks import read_blocks
from ax_rho.data.log import once
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.features import MAX_CATEGORIES, Feature
from ax_rho.data.tables.frames import levels, numbers
from ax_rho.decision.bounds import guardrails_of
from ax_rho.decision.decision import decide
from ax_rho.inference.tally import tally

SHOWN_FEATURES = 3
SHOWN_LEVELS = 5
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
    """Each budget, capacity and guardrail in each batch. `margin` is half a 95% interval."""
    return pd.DataFrame([*_hard_limits(snapshot), *_guardrails(snapshot)], columns=LIMIT_COLUMNS)


def _hard_limits(snapshot: Snapshot) -> Iterator[tuple]:
    for batch in snapshot.batches:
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
    learned = (constraint for constraint in snapshot.goals.constraints if not constraint.known)
    for constraint, guardrail in zip(learned, guardrails_of(snapshot), strict=True):
        if guardrail.belief is None:
            continue
        for batch in snapshot.batches:
            sums = torch.zeros(4, dtype=torch.float64)
            for block in read_blocks(snapshot, [constraint.target], [batch]):
                outcome = block.logged(constraint.target, block.probabilities).outcome
                known = ~outcome.isnan()
                baseline = guardrail.belief.predict(block.design[known])[
                    :, guardrail.baseline or 0
                ].cpu()
                columns = [torch.ones_like(baseline), outcome[known], outcome[known] ** 2, baseline]
                sums += torch.stack(columns).sum(1)
            if (count := float(sums[0])) > 1:
                _, mean, square, baseline_mean = (sums / count).tolist()
                margin = stats.norm.isf(0.025) * math.sqrt(max(square - mean**2, 0) / (count - 1))
                limit = constraint.value + guardrail.ratio * baseline_mean
                yield (
                    constraint.name,
                    batch.index,
                    mean,
                    margin,
                    limit,
                    constraint.sign * (mean - limit) <= margin,
                )


@once
def recommended_sample(snapshot: Snapshot) -> tuple[pd.DataFrame, People, Tensor]:
    """A sample of the units enrolled, the same as tensors, and the arm recommended to each."""
    units = sample_units(snapshot)
    people = PeopleReader.of(snapshot).read(units)
    return units, people, decide(snapshot).choose(people)


@once
def segments_table(snapshot: Snapshot) -> pd.DataFrame:
    """The `share` of each `segment` of a sample of units that is recommended each arm.

    Segments are levels of the few features that say most about the recommendation, if any do.
    """
    units, _, arms = recommended_sample(snapshot)
    chosen, n_arms = arms.cpu().numpy(), len(snapshot.arms)

    def joint_shares(segment: pd.Categorical) -> np.ndarray:
        cells = segment.codes.astype(int) * n_arms + chosen
        counts = np.bincount(cells, minlength=len(segment.categories) * n_arms)
        return counts.reshape(-1, n_arms) / len(cells)

    def sway(segment: pd.Categorical) -> float:
        shares = joint_shares(segment)
        return abs(shares - np.outer(shares.sum(1), shares.sum(0))).sum() / 2

    features = (f for f in snapshot.encoding.features if f.name in units)
    ranked = sorted((_segments(f, units[f.name]) for f in features), key=sway, reverse=True)
    telling = [segment for segment in ranked[:SHOWN_FEATURES] if sway(segment) >= LEAST_SWAY]
    shown = [pd.Categorical([EVERYONE] * len(units)), *telling]
    shares = np.concatenate([joint_shares(segment) for segment in shown])
    row, arm = shares.nonzero()
    return pd.DataFrame(
        {
            "segment": np.concatenate([segment.categories for segment in shown])[row],
            "arm_name": np.array(snapshot.arms.names)[arm],
            "arm": labelled(snapshot, arm),
            "share": shares[row, arm] / shares.sum(1)[row],
        }
    )


def _segments(feature: Feature, column: pd.Series) -> pd.Categorical:
    """Thirds of a number's range of units, or a category's commonest levels."""
    name = feature.name
    if feature.is_number and column.nunique() > SHOWN_LEVELS:
        values = numbers(column)
        cuts = np.unique(np.nanquantile(values, [1 / 3, 2 / 3], method="lower"))
        first, last = format_number(cuts[0]), format_number(cuts[-1])
        middle = [f"{first} < {name} ≤ {last}"] * (len(cuts) - 1)
        labels = [f"{name} ≤ {first}", *middle, f"{name} > {last}", f"{name} missing"]
        codes = np.where(np.isnan(values), len(labels) - 1, np.searchsorted(cuts, values))
    else:
        codes, found = levels(column, MAX_CATEGORIES)
        labels = [f"{name} = {label}" if label else f"{name} missing" for label in found]
        common = np.argsort(-np.bincount(codes), kind="stable")[:SHOWN_LEVELS]
        codes = np.where(np.isin(codes, common), codes, len(labels))
        labels.append(f"{name}: other")
    return pd.Categorical.from_codes(codes, labels).remove_unused_categories()
