"""The experiment cut into successive steps, so that each is scored by what came before it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.blocks import LoggedUnits, cluster_keys
from ax_rho.data.evidence import evidence_of
from ax_rho.data.log import Log, once
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.ids import mix

# The first step can only teach. Large batches are cut, so that it holds about 1 in this many units.
LEAST_STEPS = 4


@dataclass(frozen=True)
class Step:
    """A batch, or a random one of its `n_parts`. Clusters are never cut."""

    trial_index: int
    part: int
    n_parts: int
    n_rows: float

    def parts_of(self, log: Log, keys: np.ndarray) -> np.ndarray:
        return mix(keys, log.salt("holdout", self.trial_index)) % np.uint64(self.n_parts)


@once
def steps_of(snapshot: Snapshot) -> list[Step]:
    """The steps that hold outcomes of the objective, in order."""
    batch_rows = evidence_of(snapshot, snapshot.goals.objective).units
    total, steps = sum(rows.n_rows for rows in batch_rows), []
    for rows in batch_rows:
        n_parts = math.ceil(LEAST_STEPS * rows.n_rows / total)
        steps += [Step(rows.label, i, n_parts, rows.n_rows / n_parts) for i in range(n_parts)]
    return steps


def split(block: LoggedUnits, steps: list[Step]) -> Iterator[tuple[int, LoggedUnits]]:
    """The block's rows in each step, with that step's position."""
    for position, step in enumerate(steps):
        if step.trial_index != block.trial_index or len(block.keys) == 0:
            continue
        if step.n_parts == 1:
            yield position, block
        elif len(rows := np.flatnonzero(step.parts_of(block.log, block.keys) == step.part)):
            yield position, block.take(rows)


def known_before(snapshot: Snapshot, step: Step) -> Snapshot:
    """A view with no outcome from `step` or later."""
    batches = [batch for batch in snapshot.batches if batch.index < step.trial_index]
    if step.part:
        batch = snapshot.batch(step.trial_index)
        batches.append(_EarlierParts(batch.trial, batch.stored, batch.cache, snapshot, step))
    trials = [trial for trial in snapshot.trials if trial.index < step.trial_index]
    return replace(snapshot, trials=trials, batches=batches)


@dataclass(frozen=True, eq=False)
class _MaskedPart(BatchPart):
    hidden: np.ndarray
    step: Step

    @property
    def version(self) -> tuple[str, str | None]:
        token, outcomes_token = super().version
        return token, f"{outcomes_token} before {self.step}"

    @property
    def outcomes(self) -> pd.DataFrame:
        outcomes = super().outcomes
        return outcomes.mask(np.broadcast_to(self.hidden[:, None], outcomes.shape))


@dataclass(frozen=True, eq=False)
class _EarlierParts(Batch):
    snapshot: Snapshot
    step: Step

    @cached_property
    def parts(self) -> list[BatchPart]:
        snapshot, step = self.snapshot, self.step
        return [
            _MaskedPart(
                p.stored,
                p.cache,
                p.slot,
                step.parts_of(snapshot, cluster_keys(snapshot, p)) >= step.part,
                step,
                derived=p.derived,
            )
            for p in snapshot.batch(self.index).parts
        ]
