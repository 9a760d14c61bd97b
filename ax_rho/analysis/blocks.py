"""An experiment's unit rows, a block at a time, so that they are never all in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.core.inference.scores import Logged
from ax_rho.core.linalg import BLOCK_ELEMENTS, pad_to
from ax_rho.plugin import workers
from ax_rho.plugin.cohort import Cohort, Reader
from ax_rho.plugin.goals import Target
from ax_rho.plugin.id_index import id_index, repeats
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.observations import learned_part, outcome_of, usable
from ax_rho.plugin.records import Piece, Record
from ax_rho.tables.ids import UNIT_ID


@dataclass(frozen=True)
class Block:
    """Some units of one batch. Tensors have a row for each, and are on the CPU."""

    ledger: Ledger
    trial_index: int
    units: pd.DataFrame  # unit_id and the stored columns
    keys: np.ndarray  # from `cluster_keys`
    design: Tensor
    arm: Tensor
    probabilities: Tensor  # (n_units, n_arms); 0 for arms abandoned in this batch
    cluster: Tensor  # as in `Logged`
    outcomes: dict[Target, Tensor]  # of the learned metrics; NaN where unknown

    def take(self, rows: slice | np.ndarray) -> "Block":
        return replace(
            self,
            units=self.units.iloc[rows],
            keys=self.keys[rows],
            design=self.design[rows],
            arm=self.arm[rows],
            probabilities=self.probabilities[rows],
            cluster=self.cluster[rows],
            outcomes={target: outcome[rows] for target, outcome in self.outcomes.items()},
        )

    @cached_property
    def cohort(self) -> Cohort:
        return Reader.of(self.ledger).read(self.units, self.design)

    def known_values(self, target: Target) -> Tensor:
        """The known metrics' part of a target, (n_units, n_arms)."""
        has_any = learned_part(self.ledger, target) != target
        values = self.cohort.values(target).cpu() if has_any else self.design.new_zeros(())
        return values.expand_as(self.probabilities)

    def logged(self, target: Target, prediction: Tensor, overfit: Tensor | float = 1.0) -> Logged:
        known = self.known_values(target).gather(1, self.arm[:, None])[:, 0]
        outcome = self.outcomes[target] + known
        cluster = self.cluster if (self.cluster >= 0).any() else None
        return Logged(self.arm, self.probabilities, outcome, prediction, cluster, overfit)


def read_blocks(
    ledger: Ledger,
    targets: Sequence[Target],
    records: Sequence[Record] | None = None,
) -> Iterator[Block]:
    """The rows of `records`, by default all that count."""
    related = _related_keys(ledger)
    for record in ledger.records if records is None else records:
        for piece in record.pieces:
            yield from _piece_blocks(ledger, targets, record, piece, related)


def map_blocks(
    ledger: Ledger, targets: Sequence[Target], total: Callable[[Iterator[Block]], Any]
) -> list[Any]:
    """`total` of the rows that count, in parts that share no cluster: Dask's pieces, or all."""
    pieces = [(record, piece) for record in ledger.records for piece in record.pieces]
    related = _related_keys(ledger)
    if len(related) or not any(record.partitioned for record in ledger.records):
        return [total(read_blocks(ledger, targets))]
    return workers.each(
        lambda at: total(_piece_blocks(ledger, targets, *at, related)), pieces, True
    )


def _piece_blocks(
    ledger: Ledger, targets: Sequence[Target], record: Record, piece: Piece, related: pd.Index
) -> Iterator[Block]:
    n_arms = len(ledger.arms)
    size = max(1024, BLOCK_ELEMENTS // n_arms)
    in_use = torch.tensor([name not in record.abandoned_arms for name in ledger.arms.names])
    units, counted = piece.units, usable(ledger, record, piece)
    keys = cluster_keys(ledger, piece)
    probabilities = pad_to(piece.probabilities(), n_arms)
    outcomes = (outcome_of(piece, learned_part(ledger, target)) for target in targets)
    whole = Block(
        ledger=ledger,
        trial_index=record.index,
        units=units,
        keys=keys,
        design=piece.design(ledger.encoding),
        arm=piece.arm,
        probabilities=probabilities * in_use if record.abandoned_arms else probabilities,
        cluster=torch.from_numpy(related.get_indexer(keys)),
        outcomes={
            target: torch.from_numpy(np.where(counted, outcome, np.nan))
            for target, outcome in zip(targets, outcomes, strict=True)
        },
    )
    for start in range(0, len(piece), size):
        yield whole.take(slice(start, start + size))


def cluster_keys(ledger: Ledger, piece: Piece) -> np.ndarray:
    """A key for each unit, equal for those that were assigned together."""
    column = ledger.settings.cluster
    return piece.keys if column is None else piece.keys_in(column)


def _related_keys(ledger: Ledger) -> pd.Index:
    """The clusters, or without any the people, that hold more than one row."""
    pieces = [piece for record in ledger.records for piece in record.pieces]

    def find() -> pd.Index:
        if any(record.partitioned for record in ledger.all_records):
            return pd.Index(repeats(ledger, ledger.settings.cluster or UNIT_ID).keys)
        if ledger.settings.cluster is None or not pieces:
            keys = id_index(ledger).keys
        else:
            keys = np.sort(np.concatenate([cluster_keys(ledger, p) for p in pieces]))
        return pd.Index(np.unique(keys[1:][keys[1:] == keys[:-1]]))

    version = ledger.settings.cluster, [piece.token for piece in pieces]
    return ledger.memo.get("related", version, find)


def observed_metrics(ledger: Ledger) -> list[str]:
    """Metrics with unit outcomes, those of the objective first."""
    pieces = (piece for record in ledger.records for piece in record.pieces)
    seen = dict.fromkeys(name for piece in pieces for name in piece.metrics)
    return [name for name in dict.fromkeys([*ledger.goals.required, *seen]) if name in seen]
