"""Under `sticky`, which of a batch's people and clusters have an arm to keep."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from ax.core.trial_status import TrialStatus
from torch import Tensor

from ax_rho.data.batches import BatchPart
from ax_rho.data.people import People
from ax_rho.data.population import PLANNING_UNITS
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.linalg import pad_to

# In a part's usage: its units that were in an earlier batch, and those of them off their first arm.
RETURNING, MOVED = "ax_rho returning", "ax_rho moved"


@dataclass(frozen=True)
class Returning:
    """What earlier batches say of some rows, each of which is a unit or a cluster.

    Attributes:
        first: (n_rows,) the first arm that each got, or -1.
        kept: (n_rows,) the earliest of its arms that is open to it now, or -1.
        probabilities: (n_rows, n_arms) of the draw that gave the kept arm, given that it was one
            of the arms now open. Those who drew another are moved, so this is exactly the
            chance of each arm among those who stay.
    """

    first: Tensor
    kept: Tensor
    probabilities: Tensor

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        parts: Iterable[BatchPart],
        allowed: Tensor,
        row_keys: np.ndarray,
        unit_keys: np.ndarray,
        member: Tensor | None,
    ) -> "Returning":
        """Look the rows up in the batches so far.

        Args:
            snapshot: The experiment.
            parts: From `earlier_parts`.
            allowed: The arms open to the rows, (n_arms,) or (n_rows, n_arms).
            row_keys: Of the rows' ids.
            unit_keys: Of their units' ids, for batches from before `cluster` was set.
            member: Each unit's row, if the rows are clusters.
        """
        n_rows, n_arms, column = len(row_keys), len(snapshot.arms), snapshot.settings.cluster
        allowed, by_row = allowed.cpu().expand(n_rows, -1), pd.Index(row_keys)
        first, kept = torch.full((2, n_rows), -1)
        probabilities = torch.zeros(n_rows, n_arms, dtype=torch.float64)
        for part in parts:
            if member is None or column in part.units:
                found = by_row.get_indexer(part.keys if column is None else part.keys_in(column))
            else:
                found = pd.Index(unit_keys).get_indexer(part.keys)
                found = np.where(found < 0, -1, member.cpu().numpy()[found])
            there = np.flatnonzero(found >= 0)
            there = there[np.argsort(part.keys[there])] if member is not None else there
            matched, position = np.unique(found[there], return_index=True)
            if len(matched) == 0:
                continue
            rows, source = torch.from_numpy(matched), torch.from_numpy(there[position])
            arm = part.arm[source]
            first[rows] = first[rows].where(first[rows] >= 0, arm)
            if (stays := (kept[rows] < 0) & allowed[rows, arm]).any():
                kept[rows[stays]] = arm[stays]
                probabilities[rows[stays]] = pad_to(_drawn_from(part, source[stays]), n_arms)
        probabilities *= allowed
        return cls(
            first, kept, probabilities / probabilities.sum(-1, keepdim=True).clamp_min(1e-300)
        )

    @property
    def any_kept(self) -> bool:
        return bool((self.kept >= 0).any())

    def pinned(self, people: People) -> People:
        """The rows, with each that keeps an arm allowed no other."""
        kept = self.kept.to(people.allowed.device)[:, None]
        own = kept == torch.arange(people.allowed.shape[-1], device=kept.device)
        return people.limited_to(own.where(kept >= 0, people.allowed)) if self.any_kept else people

    def sample(self, people: People, order: Tensor) -> People | None:
        """Some of the rows that keep an arm, `pinned` and sized to stand for them all."""
        if not self.any_kept:
            return None
        staying = order[(self.kept >= 0).to(order.device)[order]]
        return self.pinned(people).take(staying[:PLANNING_UNITS], float(people.size[staying].sum()))

    def in_words(self, size: Tensor) -> str:
        return (
            f"{size.cpu()[self.kept >= 0].sum():,.0f} of these units keep an earlier arm under "
            "sticky=True. Raise the limit, leave some of them out, or free them with `eligible`."
        )

    def logged(self, drawn_from: Tensor) -> Tensor:
        """The probabilities to log: those who stay are not randomised a second time."""
        stays = (self.kept >= 0).to(drawn_from.device)[:, None]
        return self.probabilities.to(drawn_from).where(stays, drawn_from)

    def counts(self, size: Tensor) -> dict[str, float]:
        size, returning = size.cpu(), self.first >= 0
        moved = returning & (self.kept != self.first)
        return {RETURNING: float(size[returning].sum()), MOVED: float(size[moved].sum())}


def earlier_parts(snapshot: Snapshot, before: int, bucket: tuple[int, int]) -> Iterator[BatchPart]:
    """Those that may hold a table's people, oldest first. A failed batch's were treated too.

    Args:
        snapshot: The experiment.
        before: The index of the table's own trial.
        bucket: For a part of a Dask table: which, and of how many.
    """
    column, (number, of) = snapshot.settings.cluster or UNIT_ID, bucket
    for batch in snapshot.all_batches:
        sent = batch.index < before and batch.trial.status != TrialStatus.ABANDONED
        for part in batch.parts if sent else ():
            dealt = part.stored.get("partition", {})
            # Buckets are remainders of one hash, so two meet only if they agree modulo this.
            common = math.gcd(dealt["of"], of) if dealt.get("column") == column else 1
            if (dealt.get("bucket", 0) - number) % common == 0:
                yield part


def _drawn_from(part: BatchPart, rows: Tensor) -> Tensor:
    probabilities = part.probability_reader()(rows)
    if not part.propensity_only:
        return probabilities
    # The log gave one probability, and the other arms share the rest as they shared the batch.
    arm, propensity = part.arm[rows, None], part.propensity()[rows, None]
    others = probabilities.scatter(1, arm, 0.0)
    others *= (1 - propensity) / others.sum(-1, keepdim=True).clamp_min(1e-300)
    return others.scatter(1, arm, propensity)
