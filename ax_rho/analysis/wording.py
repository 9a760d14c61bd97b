"""The words that result tables and cards share."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from numbers import Real

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ax_rho.analysis.report.formats import quoted
from ax_rho.data.carry_over import carries_over
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Constraint, Target
from ax_rho.data.observations import learned_part
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import Capped, attached_inputs
from ax_rho.data.tables.frames import as_text
from ax_rho.data.waiting import waiting_note
from ax_rho.inference.estimator import Estimates
from ax_rho.models.fitting import linear_belief

OK, UNEVEN = "ok", "hardly given in part of the run"
CARRIES_OVER = "Last time's arm carries over, so these are the effects of keeping to an arm."


def arm_labels(snapshot: Snapshot) -> list[str]:
    """Short names that a reader knows arms by: their parameters' values."""
    names = snapshot.arms.varying

    values = {name: {arm.get(name) for arm in snapshot.arms.parameters} for name in names}
    owners = Counter(value for name in names for value in values[name])

    def is_word(value: object) -> bool:
        return isinstance(value, str) and value[:1].isalpha() and owners[value] == 1

    telling = {name for name in names if all(map(is_word, values[name]))}

    def words(name: str, value: object) -> str:
        speaks_for_itself = len(names) == 1 or name in telling
        return as_text(value) if speaks_for_itself else f"{name}={as_text(value)}"

    labels = [", ".join(words(n, arm.get(n)) for n in names) for arm in snapshot.arms.parameters]
    labels = labels if len(set(labels) - {""}) == len(labels) else list(snapshot.arms.names)
    return list(map(snapshot.display_names.get, snapshot.arms.names, labels))


def arm_in_words(snapshot: Snapshot, arm: int) -> str:
    """An arm's label in a sentence. A bare number comes with its parameter's name."""
    label, varying = arm_labels(snapshot)[arm], snapshot.arms.varying
    value = snapshot.arms.parameters[arm].get(varying[0]) if len(varying) == 1 else None
    is_bare = isinstance(value, Real) and label == as_text(value)
    return quoted(f"{snapshot.shown(varying[0])} = {label}" if is_bare else label)


def bound_in_words(snapshot: Snapshot, constraint: Constraint) -> str:
    """A constraint as it was written, with the reader's names for its metrics."""
    names = "|".join(re.escape(name) for name, _ in constraint.target)
    words = re.sub(rf"\b(?:{names})\b", lambda found: snapshot.shown(found[0]), constraint.name)
    return words.replace("<=", "≤").replace(">=", "≥")


def labelled(snapshot: Snapshot, positions: ArrayLike) -> pd.Categorical:
    """Labels that remember the arms' order, so that an arm keeps its colour in every plot."""
    return pd.Categorical.from_codes(np.asarray(positions), arm_labels(snapshot))


def arm_columns(snapshot: Snapshot, taken: Collection[str]) -> pd.DataFrame:
    """`arm_name` and the parameters; one that is named like a `taken` column gets a suffix."""
    table = snapshot.arms.table
    return table.rename(columns={name: f"{name}_parameter" for name in table if name in taken})


def statuses(
    estimates: Estimates, members: Tensor | None = None, means: slice | None = None
) -> list[str]:
    """For each rule, "ok" or what is amiss. `members` pools the rules, with targets `means`."""
    sums, fit = estimates.cells.sums, estimates.cells.fit
    given = sums.matched.sum(0) > 0
    members = torch.eye(len(given), dtype=torch.bool) if members is None else members
    trusted, whole = (
        x[means or slice(len(given))] for x in (estimates.trusted, estimates.whole_run)
    )

    def any_member(holds: Tensor) -> Tensor:
        return (members & holds).any(1)

    never_open = ~(sums.expected_square.isfinite() & (sums.units > 0)).any(0)
    reasons = [
        (trusted & whole & any_member(estimates.unseen), "closed to people the log does not name"),
        (trusted & whole, OK),
        (trusted, UNEVEN),
        (~any_member(given), "never given"),
        (any_member(given & never_open), "not open to every unit"),
        (any_member(sums.nonzero.sum(0) == 0), "seen with no outcome other than 0"),
        (any_member(~fit.identified & (fit.weight.sum(0) > 0)), "not in a batch with the others"),
    ]
    return [
        next((words for holds, words in reasons if holds[row]), "too rarely given")
        for row in range(len(members))
    ]


def notes(snapshot: Snapshot, estimates: Estimates, target: Target) -> str:
    """What an estimate leaves out, and how it was weighted if not as usual."""
    evidence = evidence_of(snapshot, target)
    waiting = waiting_note(snapshot, attached_inputs(snapshot.derived, dict(target)), advice=False)
    logged, cells = {batch.index for batch in snapshot.batches}, estimates.cells
    unlogged = sum(s.n_rows for s in evidence.batches if s.label not in logged)
    unused = int((cells.sums.units * (cells.fit.batch_share == 0)).sum())
    changed = cells.changing and linear_belief(evidence).has_changed
    sentences = [
        (unlogged, f"{unlogged:,} rows given as history or as arms' means are left out."),
        (unused, f"{unused:,} units are left out: their batches explored too little."),
        (changed, "Effects differ between batches; these are averages over all units."),
        (carries_over(snapshot, learned_part(snapshot, target)), CARRIES_OVER),
        *((True, words) for words in _caps(snapshot, dict(target))),
        (waiting, waiting),
    ]
    return " ".join(sentence for holds, sentence in sentences if holds)


def _caps(snapshot: Snapshot, names: Iterable[str]) -> Iterator[str]:
    for metric in filter(None, map(snapshot.derived.get, names)):
        if isinstance(metric, Capped) and metric.at is not None:
            yield f"{snapshot.shown(metric.metric)} is capped at {format_number(metric.at)}."
        yield from _caps(snapshot, metric.inputs)


def format_number(value: float) -> str:
    """Four significant digits, or all those before the point."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def format_chance(chance: float) -> str:
    """A percentage that is never rounded to certainty."""
    return "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"{chance:.0%}"


def with_interval(value: float, low: float, high: float) -> str:
    return f"{format_number(value)} ({format_number(low)} to {format_number(high)})"
