"""The words that result tables and cards share."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ax_rho.core.inference.estimator import Estimates
from ax_rho.experiment.goals import Target
from ax_rho.experiment.observations import batch_rows
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.tables.frames import as_text

OK = "ok"


def arm_labels(snapshot: Snapshot) -> list[str]:
    """Short names that a reader knows arms by: their parameters' values."""
    names = snapshot.arms.varying

    def words(name: str, value: object) -> str:
        speaks_for_itself = len(names) == 1 or isinstance(value, str)
        return as_text(value) if speaks_for_itself else f"{name}={as_text(value)}"

    labels = [", ".join(words(n, arm.get(n)) for n in names) for arm in snapshot.arms.parameters]
    return labels if len(set(labels)) == len(labels) else list(snapshot.arms.names)


def labelled(snapshot: Snapshot, positions: ArrayLike) -> pd.Categorical:
    """Labels that remember the arms' order, so that an arm keeps its colour in every plot."""
    return pd.Categorical.from_codes(np.asarray(positions), arm_labels(snapshot))


def arm_columns(snapshot: Snapshot, taken: Collection[str]) -> pd.DataFrame:
    """`arm_name` and the parameters; one that is named like a `taken` column gets a suffix."""
    table = snapshot.arms.table
    return table.rename(columns={name: f"{name}_parameter" for name in table if name in taken})


def statuses(estimates: Estimates) -> list[str]:
    """For each rule, "ok" or why it has no interval."""
    sums, fit = estimates.cells.sums, estimates.cells.fit
    present = sums.matched.sum(0) > 0
    reasons = [
        (estimates.trusted[: len(present)], OK),
        (~present, "never given"),
        (~(sums.expected_square.isfinite() & (sums.units > 0)).any(0), "not open to every unit"),
        ((sums.nonzero.sum(0) == 0).expand_as(present), "seen with no outcome other than 0"),
        (~fit.identified & (fit.weight.sum(0) > 0), "not in a batch with the others"),
    ]
    return [
        next((words for holds, words in reasons if holds[rule]), "too rarely given")
        for rule in range(len(present))
    ]


def notes(snapshot: Snapshot, estimates: Estimates, target: Target) -> str:
    """What an estimate leaves out, and how it was weighted if not as usual."""
    logged, cells = {batch.index for batch in snapshot.batches}, estimates.cells
    unlogged = sum(s.n_rows for s in batch_rows(snapshot, target) if s.label not in logged)
    unused = int((cells.sums.units * (cells.fit.batch_share == 0)).sum())
    sentences = [
        (unlogged, f"{unlogged:,} rows without propensities are left out."),
        (unused, f"{unused:,} units are left out: their batches explored too little."),
        (cells.changing, "Effects differ between batches; these are averages over all units."),
    ]
    return " ".join(sentence for holds, sentence in sentences if holds)


def format_number(value: float) -> str:
    """Four significant digits, or all those before the point."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def with_interval(value: float, low: float, high: float) -> str:
    return f"{format_number(value)} ({format_number(low)} to {format_number(high)})"
