"""Defines a ratio or a capped metric on an experiment."""

import math
from numbers import Real

from ax.core.experiment import Experiment

from ax_rho.ax_bridge.private import own_properties, snapshot_of
from ax_rho.ax_bridge.runner import KnownMetric
from ax_rho.batch import outcomes
from ax_rho.data.snapshot import OUTPUT_COLUMNS
from ax_rho.data.tables import codec
from ax_rho.data.tables.derived import Capped, Ratio
from ax_rho.errors import InputError

DEFAULT_QUANTILE = 0.99


def capped(metric: str, at: float | None, quantile: float | None) -> Capped:
    """See `BatchClient.configure_cap`."""
    if at is not None and quantile is not None:
        raise InputError("Give the cap as at= or as quantile=, not both.")
    if at is not None:
        if not (isinstance(at, Real) and math.isfinite(at)):
            raise InputError(f"at is {at!r}; it must be a finite number.")
        return Capped(metric, at=float(at))
    quantile = DEFAULT_QUANTILE if quantile is None else quantile
    if not (isinstance(quantile, Real) and 0 < quantile < 1):
        raise InputError(f"quantile is {quantile!r}; give one between 0 and 1, such as 0.99.")
    return Capped(metric, quantile=float(quantile))


def define(experiment: Experiment, name: str, metric: Ratio | Capped) -> KnownMetric:
    """Store the definition, and return the Ax metric that stands for it."""
    snapshot = snapshot_of(experiment)
    taken = {*OUTPUT_COLUMNS, *experiment.search_space.parameters, *snapshot.features}
    for given in (name, *metric.inputs):
        if not isinstance(given, str) or not given or given in taken:
            raise InputError(f"{given!r} cannot name a metric: give text that no column has yet.")
    if len({name, *metric.inputs}) <= len(metric.inputs):
        raise InputError(f"{name!r} and the metrics {list(metric.inputs)} must all differ.")
    properties = own_properties(experiment)
    defined = codec.loads(properties["derived"]) if "derived" in properties else {}
    parts = (part for batch in snapshot.all_batches for part in batch.parts)
    attached = snapshot.data.metric_names.union(*(part.attached_metrics for part in parts))
    if name not in defined and name in attached:
        raise InputError(f"{name!r} has outcomes of its own; choose another name.")
    defined = defined | {name: metric}
    for user, definition in defined.items():
        for used in (used for used in definition.inputs if used in defined):
            if not (isinstance(definition, Ratio) and isinstance(defined[used], Capped)):
                raise InputError(
                    f"{user!r} would be worked out from {used!r}, which is itself worked out. Only "
                    "a ratio of capped metrics may be."
                )
    properties["derived"] = codec.dumps(defined)
    existing = experiment.metrics.get(name)
    return KnownMetric(name, None if existing is None else existing.lower_is_better)


def summarise_so_far(experiment: Experiment) -> None:
    """Give Ax the derived metrics' means in the batches that have already run."""
    snapshot = snapshot_of(experiment)
    for batch in snapshot.batches:
        if not (data := outcomes.arm_data(snapshot, batch, snapshot.derived)).empty:
            experiment.attach_data(data)
