"""What ratios and capped metrics take from the data: the cap, and the point of the delta method.

These are part of every batch's version, so a change refits everything. They are kept to a few
digits, so that once a run has settled they seldom change.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from ax.exceptions.core import UnsupportedError

from ax_rho.data.batches import Batch, BatchPart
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

# In finding the leader, each arm's ratio counts as many events at the overall ratio as well.
PRIOR_EVENTS = 30.0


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
    derived = _settled(snapshot, snapshot.batches)
    batches = {b.index: replace(b, derived=derived) for b in snapshot.all_batches}
    counted = [batches[batch.index] for batch in snapshot.batches]
    return replace(snapshot, derived=derived, all_batches=list(batches.values()), batches=counted)


def summary_reader(
    snapshot: Snapshot, batch: Batch, name: str
) -> Callable[[BatchPart], np.ndarray]:
    """Values for a batch's units whose mean and error, arm by arm, are the derived metric's."""
    others = [other for other in snapshot.batches if other.index != batch.index]
    derived = _settled(snapshot, [*others, batch])
    if not isinstance(metric := derived[name], Ratio):
        return lambda part: values_of(derived, name, part.attached_outcome)
    units, top, bottom, _ = _ratio_totals(snapshot, derived, name, batch.parts)
    bottom = np.where(bottom == 0, np.nan, bottom)

    def read(part: BatchPart) -> np.ndarray:
        arm = part.arm.numpy()
        above, below = (values_of(derived, n, part.attached_outcome) for n in metric.inputs)
        return linearised(above, below, (top / bottom)[arm], (bottom / units)[arm])

    return read


def _settled(snapshot: Snapshot, batches: Sequence[Batch]) -> Derived:
    derived, parts = dict(snapshot.derived), [part for batch in batches for part in batch.parts]
    # A ratio may be of capped metrics.
    for name, metric in sorted(derived.items(), key=lambda item: isinstance(item[1], Ratio)):
        if isinstance(metric, Ratio):
            totals = _ratio_totals(snapshot, derived, name, parts)
            derived[name] = _around(snapshot, name, metric, totals, derived)
        elif metric.quantile is not None:
            derived[name] = replace(metric, at=_cap(snapshot, metric, parts))
    return derived


def _as_stored(parts: Sequence[BatchPart]) -> list[BatchPart]:
    """The parts without derived metrics, on which their versions then do not depend."""
    return [replace(part, derived={}) for part in parts]


def _history(snapshot: Snapshot, derived: Derived, names: Sequence[str]) -> Iterator[Read]:
    """A reader of the strategy's history, if it has these metrics."""
    history = snapshot.settings.history
    if history is not None and set(attached_inputs(derived, names)) <= set(history):
        yield partial(values_of, derived, read=lambda name: numbers(history[name]))


def _cap(snapshot: Snapshot, metric: Capped, parts: Sequence[BatchPart]) -> float | None:
    """The quantile of the positive outcomes, rounded up to two digits; None if there are none."""

    def counts(read: Read) -> pd.Series:
        values = read(metric.metric)
        power = 10 ** (np.floor(np.log10(values[values > 0])) - 1)
        return pd.Series(np.ceil((values[values > 0] / power).round(9)) * power).value_counts()

    slot = "cap", metric.metric
    found = snapshot.per_part(slot, lambda p: counts(p.attached_outcome), _as_stored(parts))
    found = [some for some in found if len(some)]
    if not (found := found or [counts(read) for read in _history(snapshot, {}, metric.inputs)]):
        return None
    below = pd.concat(found).groupby(level=0).sum().cumsum()
    enough = below.index[below >= metric.quantile * below.max()]
    return _rounded(enough[0], 2) if len(enough) else None


def _totals(metric: Ratio, read: Read, arm: np.ndarray | int, n_arms: int) -> np.ndarray:
    """(4, n_arms) the units with both metrics, their two totals, and their events."""
    top, bottom = read(metric.numerator), read(metric.denominator)
    known = ~np.isnan(top + bottom)
    arm = np.broadcast_to(arm, known.shape)[known]
    columns = known, top, bottom, bottom != 0
    return np.stack([np.bincount(arm, column[known], n_arms) for column in columns]).astype(float)


def _ratio_totals(
    snapshot: Snapshot, derived: Derived, name: str, parts: Sequence[BatchPart]
) -> np.ndarray:
    metric, n_arms = derived[name], len(snapshot.arms)
    assert isinstance(metric, Ratio)

    def total(part: BatchPart) -> np.ndarray:
        read = partial(values_of, derived, read=part.attached_outcome)
        return _totals(metric, read, part.arm.numpy(), n_arms)

    given = metric.inputs, [derived.get(n) for n in metric.inputs], n_arms
    found = snapshot.per_part(("ratio", name), total, _as_stored(parts), given=given)
    return sum(found, np.zeros((4, n_arms)))


def _around(
    snapshot: Snapshot, name: str, metric: Ratio, totals: np.ndarray, derived: Derived
) -> Ratio:
    """The ratio with the point at which the experiment's question about it is answered exactly.

    For the objective that is the leader's ratio, which only a better arm or policy can beat
    (Dinkelbach 1967). For a constraint it is the bound.
    """
    if not totals[2].sum():
        past = (_totals(metric, read, 0, 1) for read in _history(snapshot, derived, metric.inputs))
        totals = totals + next(past, 0)  # Every arm starts from the history's overall ratio.
    if not (overall := totals.sum(1))[2]:
        return replace(metric, point=0.0, scale=1.0)
    units, top, bottom, _ = totals + PRIOR_EVENTS / overall[3] * overall[:, None]
    ratios, scales = top / bottom, bottom / units
    point, scale = _rounded(overall[1] / overall[2], 2), overall[2] / overall[0]
    if snapshot.experiment.optimization_config is not None:
        with suppress(
            InputError, UnsupportedError
        ):  # An experiment that is half set up has no goals yet.
            point, scale = _for_goals(snapshot, name, ratios, scales) or (point, scale)
    return replace(metric, point=point, scale=_rounded(scale, 2))


def _for_goals(
    snapshot: Snapshot, name: str, ratios: np.ndarray, scales: np.ndarray
) -> tuple[float, float] | None:
    goals, control = snapshot.goals, snapshot.arms.status_quo
    for constraint in goals.constraints:
        if list(weights := dict(constraint.target)) != [name]:
            continue
        if constraint.change is None or control is None:
            return constraint.value / weights[name], float(np.median(scales))
        return _rounded(constraint.ratio(ratios[control]) * ratios[control], 3), scales[control]
    if weight := dict(goals.objective).get(name):
        leader = np.where(snapshot.arms.live.numpy(), weight * ratios, -np.inf).argmax()
        return _rounded(ratios[leader], 3), scales[leader]
    return None


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
