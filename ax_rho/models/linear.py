"""The linear model fitted to an experiment. A round reads only the rows that are new."""

from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor

from ax_rho.core.linalg import pad_to
from ax_rho.core.model import fit, no_data
from ax_rho.core.posterior import Posterior
from ax_rho.core.statistics import Statistics, combine, gram_by_arm, summarise
from ax_rho.errors import InputError
from ax_rho.experiment import workers
from ax_rho.experiment.batches import BatchPart
from ax_rho.experiment.goals import Target
from ax_rho.experiment.observations import (
    PAST,
    BatchRows,
    batch_rows,
    learned_part,
    outcome_of,
    usable,
)
from ax_rho.experiment.people import PeopleReader
from ax_rho.experiment.snapshot import Snapshot

# Arms times columns squared: the size of each matrix that the linear model keeps.
MAX_MODEL_SIZE = 20_000_000


def has_evidence(snapshot: Snapshot, target: Target) -> bool:
    return bool(batch_rows(snapshot, target))


def check_size(snapshot: Snapshot) -> None:
    n_arms, width = len(snapshot.arms), snapshot.encoding.width
    if n_arms * width**2 > MAX_MODEL_SIZE:
        raise InputError(
            f"{n_arms:,} arms with {width:,} columns are too many for the linear model, whose "
            f"limit on arms times columns squared is {MAX_MODEL_SIZE:,}. Use real_strategy."
        )


def _summarised(source: BatchRows, n_arms: int) -> Statistics:
    sums = source.map(
        lambda p: summarise(p.design, p.arm, p.outcome, n_arms, p.weight, p.within_variance)
    )
    return sums[0] if len(sums) == 1 else combine(sums, same_batch=True)


def _statistics(snapshot: Snapshot, target: Target, found: list[BatchRows]) -> Statistics:
    n_arms, width = len(snapshot.arms), snapshot.encoding.width
    # Sums stay valid as arms and columns are appended, but not if a view's extras are dropped.
    layout = snapshot.encoding.features, snapshot.encoding.columns, snapshot.arms.parameters
    before = snapshot.cache.peek("layout", None)
    epoch = before[0] if before and _extends(layout, before[1]) else object()
    snapshot.cache.put("layout", None, (epoch, layout))

    def add(total: Statistics, position: int) -> Statistics:
        source = found[position]
        slot = "statistics", target, source.label
        part = snapshot.cache.get(
            slot, (source.version, epoch), lambda: _summarised(source, n_arms)
        )
        return combine([total, part])

    keys = [(source.label, source.version, epoch) for source in found]
    start = no_data(1, 1, torch.zeros((), dtype=torch.float64))
    total = snapshot.cache.fold(("pooled", target), keys, add, start).padded(n_arms, width)
    device = snapshot.settings.device
    return Statistics(**{f.name: getattr(total, f.name).to(device) for f in fields(total)})


def _extends(layout: tuple, earlier: tuple) -> bool:
    scales = {f.name: (f.origin, f.scale) for f in layout[0]}
    same_units = all(scales.get(f.name) == (f.origin, f.scale) for f in earlier[0] if f.scale)
    return same_units and all(
        a[: len(b)] == b for a, b in zip(layout[1:], earlier[1:], strict=True)
    )


def known_coefficients(snapshot: Snapshot, target: Target) -> Tensor:
    """The known metrics' part of a target, as coefficients (n_arms, n_columns) on the design."""
    reader, encoding = PeopleReader.of(snapshot), snapshot.encoding
    numbers = {feature.name: feature for feature in encoding.features if feature.is_number}
    coefficients = torch.zeros(len(snapshot.arms), encoding.width, dtype=torch.float64)
    for metric, weight in target:
        if metric not in snapshot.known_metrics:
            continue
        coefficients[:, 0] += weight * reader.arm_values[metric]
        for column, factor in reader.unit_values[metric]:
            if (column,) not in snapshot.unit_terms:
                raise InputError(
                    f"{metric!r} is summed with learned metrics and varies with the column "
                    f"{column!r}; add that column to `features`."
                )
            if (feature := numbers.get(column)) is not None:
                position = 1 + encoding.columns.index(((column, None),))
                coefficients[:, 0] += weight * feature.origin * factor
                coefficients[:, position] += weight * feature.scale * factor
    return coefficients


def posterior(
    snapshot: Snapshot, target: Target, *, before: int | None = None, cautious: bool = False
) -> Posterior:
    """The posterior of a weighted sum of metrics, from all trials or those `before` an index.

    An explicit prior describes the objective's metric; other metrics' scales are learned.
    """
    check_size(snapshot)
    learned, prior = learned_part(snapshot, target), None
    objective = learned_part(snapshot, snapshot.goals.objective)
    if snapshot.settings.prior is not None and learned == objective:
        prior = snapshot.settings.prior
    scale = 1.0
    if len(learned) == 1:  # A metric and its multiples share one fit.
        ((metric, scale),) = learned
        learned = ((metric, 1.0),)
        prior = snapshot.settings.prior if [metric] == [name for name, _ in objective] else None
    found = batch_rows(snapshot, learned, before)

    def compute() -> Posterior:
        return fit(
            _statistics(snapshot, learned, found),
            prior=prior,
            structure=snapshot.structure,
            past_batches=sum(source.label <= PAST for source in found),
            cautious=cautious,
        )

    versions = [(source.label, source.version) for source in found]
    key = (
        versions,
        snapshot.strategy,
        snapshot.encoding,
        snapshot.arms.parameters,
        id(snapshot.structure),
    )
    fitted = snapshot.cache.get(("posterior", learned, cautious), key, compute)
    return replace(
        fitted,
        mean=scale * fitted.mean + known_coefficients(snapshot, target).to(fitted.mean),
        own=scale * fitted.own,
        shared=scale * fitted.shared,
        noise_variance=scale**2 * fitted.noise_variance,
        batch_variance=scale**2 * fitted.batch_variance,
    )


def pending_gram(snapshot: Snapshot) -> Tensor | None:
    """Gram matrices (n_arms, p, p) of the units in running batches that have no outcome yet."""
    target = learned_part(snapshot, snapshot.goals.objective)
    n_arms, width = len(snapshot.arms), snapshot.encoding.width

    def waiting(part: BatchPart) -> Tensor:
        used = usable(snapshot, running[part.slot[0]], part)
        rows = torch.from_numpy(np.isnan(outcome_of(part, target)) & used)
        return gram_by_arm(part.design(snapshot.encoding)[rows], part.arm[rows], n_arms)

    running = {r.index: r for r in snapshot.batches if not r.trial.status.is_terminal}
    keys = {index: (batch.version, target) for index, batch in running.items()}
    parts = [part for batch in running.values() for part in batch.parts]
    found = workers.by_part("pending", parts, lambda part: keys[part.slot[0]], waiting)
    grams = [pad_to(gram, n_arms, width, width) for gram in found]
    return sum(grams[1:], grams[0]).to(snapshot.settings.device) if grams else None
