"""What ratios and capped metrics take from the data: the cap, and the point of the delta method."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.log import each_part
from ax_rho.data.ratio_points import as_stored, settled_ratio, totals
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.derived import (
    Capped,
    Derived,
    Ratio,
    Read,
    attached_inputs,
    linearised,
    values_of,
)
from ax_rho.data.tables.frames import numbers
from ax_rho.errors import InputError


def with_derived(snapshot: Snapshot) -> Snapshot:
    """The snapshot with its derived metrics, which its batches can then give like any other."""
    text = snapshot.properties["derived"]
    defined = snapshot.cache.get("derived", text, lambda: codec.loads(text))
    for name, metric in defined.items():
        if known := [n for n in (name, *metric.inputs) if n in snapshot.known_metrics]:
            raise InputError(
                f"{name!r} is worked out from outcomes that you attach, so {known[0]!r} cannot "
                "also be known in advance, from the arms table or unit_costs."
            )
    snapshot = replace(snapshot, derived=defined)
    derived = _with_caps(snapshot, snapshot.batches)
    seasonal: dict[int, dict[str, Ratio]] = defaultdict(dict)
    for name, metric in list(derived.items()):
        if isinstance(metric, Ratio):  # It may be of capped metrics, so those come first.
            history = _history(snapshot, derived, metric.inputs)
            derived[name], by_batch = settled_ratio(snapshot, derived, name, history)
            for index, ratio in by_batch.items():
                seasonal[index][name] = ratio
    batches = {
        b.index: replace(b, derived=derived | seasonal[b.index]) for b in snapshot.all_batches
    }
    counted = [batches[batch.index] for batch in snapshot.batches]
    return replace(snapshot, derived=derived, all_batches=list(batches.values()), batches=counted)


def summary_reader(
    snapshot: Snapshot, batch: Batch, name: str
) -> Callable[[BatchPart], np.ndarray]:
    """Values for a batch's units whose mean and error, arm by arm, are the derived metric's."""
    others = [other for other in snapshot.batches if other.index != batch.index]
    derived = _with_caps(snapshot, [*others, batch])
    if not isinstance(metric := derived[name], Ratio):
        return lambda part: values_of(derived, name, part.attached_outcome)

    def total(part: BatchPart) -> np.ndarray:
        read = partial(values_of, derived, read=part.attached_outcome)
        return totals(metric, read, part.arm.numpy(), len(snapshot.arms), np.ones(len(part)))

    units, top, bottom, *_ = np.sum(each_part(total, batch.parts), 0)
    bottom = np.where(bottom == 0, np.nan, bottom)

    def read(part: BatchPart) -> np.ndarray:
        arm = part.arm.numpy()
        above, below = (values_of(derived, n, part.attached_outcome) for n in metric.inputs)
        return linearised(above, below, (top / bottom)[arm], (bottom / units)[arm])

    return read


def _with_caps(snapshot: Snapshot, batches: Sequence[Batch]) -> dict[str, Ratio | Capped]:
    derived, parts = dict(snapshot.derived), [part for batch in batches for part in batch.parts]
    for name, metric in derived.items():
        if isinstance(metric, Capped) and metric.quantile is not None:
            derived[name] = replace(metric, at=_cap(snapshot, metric, parts))
    return derived


def _history(snapshot: Snapshot, derived: Derived, names: Sequence[str]) -> Read | None:
    """A reader of the strategy's history, if it has these metrics."""
    history = snapshot.settings.history
    if history is None or not set(attached_inputs(derived, names)) <= set(history):
        return None
    return partial(values_of, derived, read=lambda name: numbers(history[name]))


def _cap(snapshot: Snapshot, metric: Capped, parts: Sequence[BatchPart]) -> float | None:
    """The quantile of the positive outcomes, rounded up to two digits; None if there are none."""

    def counts(read: Read) -> pd.Series:
        values = read(metric.metric)
        power = 10 ** (np.floor(np.log10(values[values > 0])) - 1)
        return pd.Series(np.ceil((values[values > 0] / power).round(9)) * power).value_counts()

    slot = "cap", metric.metric
    found = snapshot.per_part(slot, lambda p: counts(p.attached_outcome), as_stored(parts))
    found = [some for some in found if len(some)]
    if not found and (history := _history(snapshot, {}, metric.inputs)) is not None:
        found = [counts(history)]
    if not found:
        return None
    below = pd.concat(found).groupby(level=0).sum().cumsum()
    enough = below.index[below >= metric.quantile * below.max()]
    return float(f"{enough[0]:.2g}") if len(enough) else None
