"""An experiment's unit rows, a block at a time, so that they need never all be in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.cache import Cache, Value
from ax_rho.data import workers
from ax_rho.data.batches import HELD_FITS, HELD_ROWS, Batch, BatchPart
from ax_rho.data.goals import Target
from ax_rho.data.id_index import id_index, repeats
from ax_rho.data.observations import learned_part, outcome_of, usable
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import attached_inputs
from ax_rho.data.tables.ids import UNIT_ID
from ax_rho.inference.scores import Logged
from ax_rho.linalg import BLOCK_ELEMENTS, pad_to

SMALL_PART, PARTS_AT_ONCE = 64, 128
# Up to about this many numbers (400 MB) are kept from one reading of the rows to the next.
MOST_HELD = 50_000_000


@dataclass(frozen=True)
class LoggedUnits:
    """Some units of one batch. Tensors have a row for each, and are on the CPU."""

    snapshot: Snapshot
    trial_index: int
    units: pd.DataFrame  # unit_id and the stored columns
    keys: np.ndarray  # from `cluster_keys`
    design: Tensor
    arm: Tensor
    probabilities: Tensor  # (n_units, n_arms); 0 for arms abandoned in this batch
    cluster: Tensor  # as in `Logged`
    outcomes: dict[Target, Tensor]  # of the learned metrics; NaN where unknown
    propensity: Tensor | None = None  # as in `Logged`

    def take(self, rows: slice | np.ndarray) -> "LoggedUnits":
        return replace(
            self,
            units=self.units.iloc[rows],
            keys=self.keys[rows],
            design=self.design[rows],
            arm=self.arm[rows],
            probabilities=self.probabilities[rows],
            cluster=self.cluster[rows],
            outcomes={target: outcome[rows] for target, outcome in self.outcomes.items()},
            propensity=None if self.propensity is None else self.propensity[rows],
        )

    @cached_property
    def people(self) -> People:
        return PeopleReader.of(self.snapshot).read(self.units, self.design)

    def known_values(self, target: Target) -> Tensor:
        """The known metrics' part of a target, (n_units, n_arms)."""
        has_any = learned_part(self.snapshot, target) != target
        values = self.people.values(target).cpu() if has_any else self.design.new_zeros(())
        return values.expand_as(self.probabilities)

    def logged(self, target: Target, prediction: Tensor, overfit: Tensor | float = 1.0) -> Logged:
        known = self.known_values(target).gather(1, self.arm[:, None])[:, 0]
        outcome = self.outcomes[target] + known
        cluster = self.cluster if (self.cluster >= 0).any() else None
        return Logged(
            self.arm, self.probabilities, outcome, prediction, cluster, overfit, self.propensity
        )


def read_blocks(
    snapshot: Snapshot,
    targets: Sequence[Target],
    batches: Sequence[Batch] | None = None,
    *,
    width: int = 1,
) -> Iterator[LoggedUnits]:
    """The rows of `batches`, by default all that count, for work on `width` numbers a row."""
    related = related_keys(snapshot)
    for batch in snapshot.batches if batches is None else batches:
        for is_small, parts in groupby(batch.parts, lambda part: len(part) < SMALL_PART):
            read = partial(_part_blocks, snapshot, targets, batch, related=related, width=width)
            blocks = chain.from_iterable(map(read, parts))
            yield from _joined(blocks) if is_small else blocks


def _is_small(snapshot: Snapshot) -> bool:
    width = 2 * snapshot.encoding.width + 4 * len(snapshot.arms)
    numbers = width * sum(batch.n_units for batch in snapshot.batches)
    return numbers <= MOST_HELD and not any(batch.partitioned for batch in snapshot.all_batches)


@contextmanager
def holding(snapshot: Snapshot) -> Iterator[None]:
    """For work that goes over the run many times: keep every fit, and the rows if they are few."""
    snapshot.cache.put(HELD_FITS, None, [])
    snapshot.cache.put(HELD_ROWS, None, Cache() if _is_small(snapshot) else None)
    try:
        yield
    finally:
        snapshot.cache.put(HELD_ROWS, None, None)
        snapshot.cache.put(HELD_FITS, None, None)


def replayed(
    snapshot: Snapshot, read: Callable[[], Iterable[Value]]
) -> Callable[[], Iterable[Value]]:
    """`read`, whose pieces are worked out only once if the rows are few enough to keep."""
    return cache(lambda: list(read())) if _is_small(snapshot) else read


def _joined(blocks: Iterator[LoggedUnits]) -> Iterator[LoggedUnits]:
    """Fewer and larger blocks, for a batch that was assigned a few units at a time."""
    while some := list(islice(blocks, PARTS_AT_ONCE)):
        first = some[0]
        if len(some) == 1 or first.propensity is not None:
            yield from some
            continue
        tensors = ("design", "arm", "probabilities", "cluster")
        joined: dict[str, Any] = {n: torch.cat([getattr(b, n) for b in some]) for n in tensors}
        yield replace(
            first,
            units=pd.concat([block.units for block in some], ignore_index=True),
            keys=np.concatenate([block.keys for block in some]),
            outcomes={t: torch.cat([b.outcomes[t] for b in some]) for t in first.outcomes},
            **joined,
        )


def map_blocks(
    snapshot: Snapshot,
    targets: Sequence[Target],
    total: Callable[[Iterator[LoggedUnits]], Any],
    batches: Sequence[Batch] | None = None,
) -> list[Any]:
    """`total` of `read_blocks`, in parts that share no cluster: Dask's parts, or all at once."""
    batches = snapshot.batches if batches is None else batches
    parts = [(batch, part) for batch in batches for part in batch.parts]
    related = related_keys(snapshot)
    if len(related) or not any(batch.partitioned for batch in batches):
        return [total(read_blocks(snapshot, targets, batches))]
    return workers.each(
        lambda at: total(_part_blocks(snapshot, targets, *at, related)), parts, True
    )


def _part_blocks(
    snapshot: Snapshot,
    targets: Sequence[Target],
    batch: Batch,
    part: BatchPart,
    related: pd.Index,
    width: int = 1,
) -> Iterator[LoggedUnits]:
    n_arms = len(snapshot.arms)
    size = max(1024, BLOCK_ELEMENTS // max(n_arms, width))
    in_use = torch.tensor([name not in batch.abandoned_arms for name in snapshot.arms.names])
    units, counted = part.units, usable(snapshot, batch, part)
    keys = cluster_keys(snapshot, part)
    read_probabilities = part.probability_reader()
    outcomes = (outcome_of(part, learned_part(snapshot, target)) for target in targets)
    whole = LoggedUnits(
        snapshot=snapshot,
        trial_index=batch.index,
        units=units,
        keys=keys,
        design=part.design(snapshot.encoding),
        arm=part.arm,
        probabilities=torch.empty(len(part), 0),
        cluster=torch.from_numpy(related.get_indexer(keys)),
        outcomes={
            target: torch.from_numpy(np.where(counted, outcome, np.nan))
            for target, outcome in zip(targets, outcomes, strict=True)
        },
        propensity=part.propensity() if part.propensity_only else None,
    )
    for start in range(0, len(part), size):
        rows = slice(start, start + size)
        table = pad_to(read_probabilities(rows), n_arms)
        table = table * in_use if batch.abandoned_arms else table
        yield replace(whole.take(rows), probabilities=table)


def cluster_keys(snapshot: Snapshot, part: BatchPart) -> np.ndarray:
    """A key for each unit, equal for those that were assigned together."""
    column = snapshot.settings.cluster
    return part.keys if column is None else part.keys_in(column)


def related_keys(snapshot: Snapshot) -> pd.Index:
    """The clusters, or without any the people, that hold more than one row."""
    parts = [part for batch in snapshot.batches for part in batch.parts]

    def find() -> pd.Index:
        if any(batch.partitioned for batch in snapshot.all_batches):
            return pd.Index(repeats(snapshot, snapshot.settings.cluster or UNIT_ID).keys)
        if snapshot.settings.cluster is None or not parts:
            keys = id_index(snapshot).keys
        else:
            keys = np.sort(np.concatenate([cluster_keys(snapshot, p) for p in parts]))
        return pd.Index(np.unique(keys[1:][keys[1:] == keys[:-1]]))

    version = snapshot.settings.cluster, [part.token for part in parts]
    return snapshot.cache.get("related", version, find)


def observed_metrics(snapshot: Snapshot) -> list[str]:
    """Metrics with unit outcomes, those of the objective first."""
    parts = (part for batch in snapshot.batches for part in batch.parts)
    seen = dict.fromkeys(name for part in parts for name in part.metrics)
    return [name for name in dict.fromkeys([*snapshot.goals.required, *seen]) if name in seen]


def reported_metrics(snapshot: Snapshot) -> list[str]:
    """`observed_metrics`, and the ratios and capped metrics that are worked out from them."""
    seen, derived = observed_metrics(snapshot), snapshot.derived
    return seen + [name for name in derived if set(attached_inputs(derived, [name])) <= set(seen)]
