"""Which batches are waiting for outcomes, and which of their outcomes count meanwhile.

Whatever arrives first is not a random sample: those who convert tend to report first. So a
batch's outcomes of a metric count once all of them are in, or once that metric is closed.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from ax_rho.cache import Cache
from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.goals import Target
from ax_rho.data.log import Log
from ax_rho.data.observations import usable
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import attached_inputs

MOST_LISTED = 5
LEFT_UNKNOWN = "left_unknown"  # a column of the log: `left_unknown` for each row's batch, as JSON


@dataclass(frozen=True)
class Waiting:
    """A batch that lacks outcomes and has not been closed."""

    trial_index: int
    missing: dict[str, int]  # by metric, the units without an outcome
    n_units: int
    accepting_units: bool

    @property
    def state(self) -> str:
        counts = " and ".join(f"{name!r} for {count:,}" for name, count in self.missing.items())
        return f"Trial {self.trial_index} is waiting for {counts} of its {self.n_units:,} units."

    @property
    def message(self) -> str:
        return (
            f"{self.state} Call attach_outcomes with the rest, or close_batch({self.trial_index}, "
            "missing='zero') if they had none, or missing='unknown' if that cannot be told."
        )


def expected_metrics(snapshot: Snapshot, batch: Batch) -> list[str]:
    """Those of the objective and the constraints, and any other that has begun to arrive."""
    begun = (name for part in batch.parts for name in part.attached_metrics)
    return list(dict.fromkeys([*snapshot.goals.required, *begun]))


def _missing_by_part(snapshot: Snapshot, batch: Batch) -> list[dict[str, int]]:
    metrics = expected_metrics(snapshot, batch)

    def count(part: BatchPart) -> dict[str, int]:
        attached, used = part.attached, usable(snapshot, batch, part)

        def absent(name: str) -> np.ndarray:
            return np.isnan(attached[name].to_numpy()) if name in attached else used

        return {name: int(np.count_nonzero(used & absent(name))) for name in metrics}

    return snapshot.per_part("missing", count, batch.parts, given=(batch.abandoned_arms, metrics))


def missing_outcomes(snapshot: Snapshot, batch: Batch) -> dict[str, int]:
    """For each metric that the batch is waiting for, the number of units without an outcome."""
    by_part = _missing_by_part(snapshot, batch)
    totals = {name: sum(part[name] for part in by_part) for name in by_part[0]}
    return {name: n for name, n in totals.items() if n and name not in batch.stored["closed"]}


def left_unknown(snapshot: Snapshot, batch: Batch) -> list[str]:
    """The metrics that were closed without every unit's outcome."""
    by_part = _missing_by_part(snapshot, batch) if batch.stored["closed"] else []
    return [name for name in batch.stored["closed"] if any(part.get(name) for part in by_part)]


def recounted(snapshot: Snapshot, batch: Batch) -> Batch:
    """Note on each of a batch's parts which of its outcomes count.

    Units that were all in stay counted while later units of an open batch are awaited.
    """
    at_random = snapshot.settings.outcomes_arrive_at_random
    waited_for = {} if at_random else missing_outcomes(snapshot, batch)
    parts = []
    for part, missing in zip(batch.parts, _missing_by_part(snapshot, batch), strict=True):
        counted = [
            name
            for name in part.attached_metrics
            if name not in waited_for or (name in part.metrics and not missing[name])
        ]
        parts.append(part.stored if counted == part.metrics else part.stored | {"counted": counted})
    return batch if parts == batch.stored["pieces"] else batch.updated(pieces=parts)


def as_arrived(log: Log, target: Target) -> Log | None:
    """The batches since the last whose outcomes of `target` count, as if all that has come did.

    None if nothing has. What is worked out from them is kept apart from the evidence that counts.
    """
    names, waiting = set(attached_inputs(log.derived, dict(target))), []
    cache = log.cache.get("arrived", None, Cache)
    for batch in reversed(log.batches):
        come = [part for part in batch.parts if names <= set(part.attached_metrics)]
        if come and all(names <= set(part.metrics) for part in come):
            break
        if come:
            pieces = [part.stored | {"counted": part.attached_metrics} for part in batch.parts]
            waiting.append(replace(batch, stored=batch.stored | {"pieces": pieces}, cache=cache))
    batches = waiting[::-1]
    return replace(log, batches=batches, all_batches=batches, cache=cache) if waiting else None


def waiting_batches(snapshot: Snapshot, metrics: Collection[str] | None = None) -> list[Waiting]:
    """The batches that are waiting for any of `metrics`, by default for any metric at all."""
    found = []
    for batch in snapshot.batches:
        held_back = any(len(part.attached_metrics) > len(part.metrics) for part in batch.parts)
        if batch.trial.status.is_running or held_back:
            missing = missing_outcomes(snapshot, batch)
            missing = {name: n for name, n in missing.items() if metrics is None or name in metrics}
            if missing:
                accepting = batch.stored["accepting_units"]
                found.append(Waiting(batch.index, missing, batch.n_units, accepting))
    return found


def waiting_note(
    snapshot: Snapshot, metrics: Collection[str] | None = None, *, advice: bool = True
) -> str:
    """`waiting_batches` in words; empty if there are none. A report's reader needs no `advice`."""
    if not (waiting := waiting_batches(snapshot, metrics)):
        return ""
    first, *others = waiting
    listed = [
        f"trial {batch.trial_index} ({max(batch.missing.values()):,} units)"
        for batch in others[:MOST_LISTED]
    ]
    listed += [f"{len(others) - MOST_LISTED} more"] * (len(others) > MOST_LISTED)
    shown = replace(first, missing={snapshot.shown(m): n for m, n in first.missing.items()})
    words = first.message if advice else shown.state
    return words + (f" Also waiting: {', '.join(listed)}." if listed else "")
