"""What a change in mid-run means for the batches so far, and which changes are refused."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import pandas as pd
from ax.core.experiment import Experiment

from ax_rho.batch.outcomes import publish
from ax_rho.data.batches import KEY, BatchPart
from ax_rho.data.goals import Goals
from ax_rho.data.log import each_part
from ax_rho.data.people import PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.features import outline
from ax_rho.data.tables.samples import SAMPLE_ROWS
from ax_rho.data.waiting import recounted
from ax_rho.errors import InputError
from ax_rho.models.fitting import check_size, known_coefficients


def discard(experiment: Experiment, trial_index: int, reason: str | None, *, failed: bool) -> None:
    """Mark a trial failed or abandoned, even once it is complete: bad data is noticed late."""
    if (trial := experiment.trials.get(trial_index)) is None:
        raise InputError(f"There is no trial {trial_index!r}.")
    (trial.mark_failed if failed else trial.mark_abandoned)(reason, unsafe=True)


def for_trials_without_units(verb: Callable[..., Any]) -> Callable[..., Any]:
    """One of Ax's verbs, which would end a batch of units with its outcomes unaccounted for."""

    @wraps(verb)
    def checked(client: Any, trial_index: int, *args: Any, **kwargs: Any) -> Any:
        trial = client.experiment.trials.get(trial_index)
        if trial is not None and trial.run_metadata.get(KEY):
            raise InputError(
                f"Trial {trial_index} is a batch of units, so {verb.__name__} does not apply. Give "
                "each unit's outcomes to attach_outcomes, and end it with close_batch."
            )
        return verb(client, trial_index, *args, **kwargs)

    return checked


def require_status_quo(snapshot: Snapshot) -> None:
    """Refuse a retired status quo while a limit refers to it."""
    control, config = snapshot.arms.status_quo, snapshot.experiment.optimization_config
    if control is None or snapshot.arms.live[control]:
        return
    stated = [c.expression for c in config.outcome_constraints] if config else []
    needs = Goals.relative_in([*stated, *snapshot.settings.constraints])
    needs += ["control_share"] * (snapshot.settings.control_share is not None)
    if needs:
        raise InputError(
            f"The status quo, {snapshot.arms.labels[control]}, cannot be out of use while "
            f"{needs[0]!r} refers to it. Drop that limit, or name another status quo first."
        )


def require_answerable(snapshot: Snapshot) -> None:
    """Refuse a state in which the batches so far could no longer be read."""
    require_status_quo(snapshot)
    if not snapshot.all_batches:
        return  # While an experiment is being set up, its parts may come in any order.
    settings, goals = snapshot.settings, snapshot.goals
    for batch in snapshot.batches:
        if (logged := batch.stored.get("log", {}).get("cluster")) not in (None, snapshot.cluster):
            raise InputError(
                f"Trial {batch.index} was randomised by {logged!r}, so the experiment's cluster "
                f"cannot be {snapshot.cluster!r}."
            )
    for selector in (*settings.capacity, *(s.arm for s in settings.shares if s.arm is not None)):
        snapshot.arms.select(selector)
    PeopleReader.of(snapshot)
    check_size(snapshot)
    for target in (goals.objective, *(c.target for c in goals.constraints if not c.known)):
        known_coefficients(snapshot, target)


def apply_strategy(snapshot: Snapshot) -> None:
    """Bring the stored batches into line with a new strategy."""
    _require_cost_columns(snapshot)
    for batch in snapshot.batches:
        begun = any(part.attached_metrics for part in batch.parts)
        if begun and (changed := recounted(snapshot, batch)) is not batch:
            publish(snapshot, changed)


def encode_new_features(snapshot: Snapshot) -> None:
    """A column that earlier batches stored is put to use as soon as it becomes a feature."""
    known, parts = snapshot.known_features, [part for b in snapshot.batches for part in b.parts]
    if not (new := {name for name, feature in known.items() if feature is None}) or not parts:
        return
    n_units = sum(map(len, parts))

    def of_part(part: BatchPart) -> pd.DataFrame | None:
        if new.isdisjoint(part.units):
            return None
        return outline(part.units, known, 64 + 2 * SAMPLE_ROWS * len(part) // n_units)

    found = each_part(of_part, parts)
    if tables := [table for table in found if table is not None]:
        rows = pd.concat(tables)
        rows = rows.assign(**{name: math.nan for name in known if name not in rows})
        snapshot.batch().revised(encoding=codec.dumps(snapshot.covering(rows).encoding))


def _require_cost_columns(snapshot: Snapshot) -> None:
    columns = snapshot.settings.cost_columns
    for batch in snapshot.batches if columns else ():
        for part in batch.parts[:: len(batch.parts) - 1 or 1] if batch.partitioned else batch.parts:
            if lacking := [name for name in columns if name not in part.units]:
                raise InputError(
                    f"unit_costs needs the column {lacking[0]!r}, which trial {batch.index} did "
                    "not store, so its costs cannot be told. Give the cost by arm, or start a new "
                    "experiment with this one as its history."
                )
