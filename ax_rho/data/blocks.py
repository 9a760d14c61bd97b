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
from ax_rho.data.carry_over import carries_over, chance_kept
from ax_rho.data.goals import Target
from ax_rho.data.log import Log
from ax_rho.data.observations import learned_part, outcome_of, probability_reader, usable
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.visits import cluster_keys, related_keys
from ax_rho.linalg import block_rows

SMALL_PART, PARTS_AT_ONCE = 64, 128
# Up to about this many numbers (400 MB) are kept from one reading of the rows to the next.
MOST_HELD = 50_000_000


@dataclass(frozen=True)
class Logged:
    """Some units of one batch.

    Attributes:
        arm: (..., n_units) index of the arm given.
        probabilities: (..., n_units, n_arms) the probabilities it was drawn from.
        outcome: (..., n_units), NaN where unknown.
        prediction: (..., n_units, n_arms) from a working model. A poor model costs width, not
            coverage, as long as it has not seen these outcomes or later ones.
        cluster: (n_units,) a code from 0, the same in every batch, for units whose outcomes may
            be related; -1 for a unit that stands alone. None if all do.
        overfit: factor that undoes the shrinking of residuals by a model that did see them.
        propensity: (..., n_units) the probability of the arm given, for a log that has no others.
            `probabilities` then says only which arms were in use.
        count: (..., n_units) how many independent units each row stands for; by default one.
            Not with `cluster`.
    """

    arm: Tensor
    probabilities: Tensor
    outcome: Tensor
    prediction: Tensor
    cluster: Tensor | None = None
    overfit: Tensor | float = 1.0
    propensity: Tensor | None = None
    count: Tensor | None = None


@dataclass(frozen=True)
class LoggedUnits:
    """Some units of one batch. Tensors have a row for each, and are on the CPU."""

    log: Log
    trial_index: int
    units: pd.DataFrame  # unit_id and the stored columns
    keys: np.ndarray  # from `cluster_keys`
    design: Tensor
    arm: Tensor
    probabilities: Tensor  # (n_units, n_arms); 0 for arms abandoned in this batch
    cluster: Tensor  # as in `Logged`
    outcomes: dict[Target, Tensor]  # of the learned metrics; NaN where unknown
    propensity: Tensor | None = None  # as in `Logged`
    carried: tuple[Target, ...] = ()  # those on which last time's arm bears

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
        return PeopleReader.of(self.log).read(self.units, self.design)

    @cached_property
    def _of_both_draws(self) -> Tensor:
        """The probability of the arm given, this time and last; infinite if the two differ."""
        now = self.probabilities.gather(1, self.arm[:, None])[:, 0]
        last = chance_kept(self.log, self.trial_index, self.keys, self.arm)
        return (now if self.propensity is None else self.propensity) * last.where(~last.isnan(), 1)

    def known_values(self, target: Target) -> Tensor:
        """The known metrics' part of a target, (n_units, n_arms)."""
        has_any = learned_part(self.log, target) != target
        values = self.people.values(target).cpu() if has_any else self.design.new_zeros(())
        return values.expand_as(self.probabilities)

    def logged(self, target: Target, prediction: Tensor, overfit: Tensor | float = 1.0) -> Logged:
        known = self.known_values(target).gather(1, self.arm[:, None])[:, 0]
        outcome = self.outcomes[target] + known
        cluster = self.cluster if (self.cluster >= 0).any() else None
        propensity = self._of_both_draws if target in self.carried else self.propensity
        return Logged(
            self.arm, self.probabilities, outcome, prediction, cluster, overfit, propensity
        )


def read_blocks(
    log: Log,
    targets: Sequence[Target],
    batches: Sequence[Batch] | None = None,
    *,
    width: int = 1,
) -> Iterator[LoggedUnits]:
    """The rows of `batches`, by default all that count, for work on `width` numbers a row."""
    related, carried = related_keys(log), _carried(log, targets)
    for batch in log.batches if batches is None else batches:
        for is_small, parts in groupby(batch.parts, lambda part: len(part) < SMALL_PART):
            read = partial(_part_blocks, log, targets, carried, related, batch, width=width)
            blocks = chain.from_iterable(map(read, parts))
            yield from _joined(blocks) if is_small else blocks


def _carried(log: Log, targets: Sequence[Target]) -> tuple[Target, ...]:
    return tuple(target for target in targets if carries_over(log, learned_part(log, target)))


def _is_small(log: Log) -> bool:
    width = 2 * log.encoding.width + 4 * len(log.arms)
    numbers = width * sum(batch.n_units for batch in log.batches)
    return numbers <= MOST_HELD and not any(batch.partitioned for batch in log.all_batches)


@contextmanager
def holding(log: Log) -> Iterator[None]:
    """For work that goes over the run many times: keep every fit, and the rows if they are few."""
    log.cache.put(HELD_FITS, None, [])
    log.cache.put(HELD_ROWS, None, Cache() if _is_small(log) else None)
    try:
        yield
    finally:
        log.cache.put(HELD_ROWS, None, None)
        log.cache.put(HELD_FITS, None, None)


def replayed(log: Log, read: Callable[[], Iterable[Value]]) -> Callable[[], Iterable[Value]]:
    """`read`, whose pieces are worked out only once if the rows are few enough to keep."""
    return cache(lambda: list(read())) if _is_small(log) else read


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
    log: Log,
    targets: Sequence[Target],
    total: Callable[[Iterator[LoggedUnits]], Any],
    batches: Sequence[Batch] | None = None,
) -> list[Any]:
    """`total` of `read_blocks`, in parts that share no cluster: Dask's parts, or all at once."""
    batches = log.batches if batches is None else batches
    parts = [(batch, part) for batch in batches for part in batch.parts]
    related = related_keys(log)
    if len(related) or not any(batch.partitioned for batch in batches):
        return [total(read_blocks(log, targets, batches))]
    read = partial(_part_blocks, log, targets, _carried(log, targets), related)
    return workers.each(lambda at: total(read(*at)), parts, True)


def _part_blocks(
    log: Log,
    targets: Sequence[Target],
    carried: tuple[Target, ...],
    related: pd.Index,
    batch: Batch,
    part: BatchPart,
    width: int = 1,
) -> Iterator[LoggedUnits]:
    n_arms = len(log.arms)
    size = block_rows(torch.device("cpu"), max(n_arms, width))
    in_use = torch.tensor([name not in batch.abandoned_arms for name in log.arms.names])
    units, counted = part.units, usable(log, batch, part)
    keys = cluster_keys(log, part)
    read_probabilities = probability_reader(log, part)
    outcomes = (outcome_of(part, learned_part(log, target)) for target in targets)
    whole = LoggedUnits(
        log=log,
        trial_index=batch.index,
        units=units,
        keys=keys,
        design=part.design(log.encoding),
        arm=part.arm,
        probabilities=torch.empty(len(part), 0),
        cluster=torch.from_numpy(related.get_indexer(keys)),
        outcomes={
            target: torch.from_numpy(np.where(counted, outcome, np.nan))
            for target, outcome in zip(targets, outcomes, strict=True)
        },
        propensity=part.propensity() if part.propensity_only else None,
        carried=carried,
    )
    for start in range(0, len(part), size):
        rows = slice(start, start + size)
        table = read_probabilities(rows)
        table = table * in_use if batch.abandoned_arms else table
        yield replace(whole.take(rows), probabilities=table)
