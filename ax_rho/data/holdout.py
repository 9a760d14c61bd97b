"""The experiment's people cut into successive steps, so that each is scored by those before it.

A person, or a cluster, belongs to one step with all of its rows: that of the batch in which it
first came. Its luck, which lasts from batch to batch, then never teaches the rule that it scores.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.blocks import LoggedUnits
from ax_rho.data.evidence import evidence_of
from ax_rho.data.log import Log, once
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.ids import mix
from ax_rho.data.visits import Visits, cluster_keys

# The first step can only teach. Large batches are cut, so that it holds about 1 in this many units.
LEAST_STEPS = 4
# A model is fitted again when its rows have grown by this factor, so long runs cost few fits.
REFIT_GROWTH = 1.3


@dataclass(frozen=True)
class Step:
    """Those who first came in a batch, or a random one of `n_parts` of them.

    Attributes:
        n_rows: About how many rows with outcomes they have, in all batches.
        until: The last trial from which the people of earlier steps teach this one.
    """

    trial_index: int
    part: int
    n_parts: int
    n_rows: float
    until: int
    visits: Visits = field(repr=False, compare=False)

    def is_reached_by(self, log: Log, keys: np.ndarray, trial_index: int) -> np.ndarray:
        """Whether each of a trial's rows is in this step or a later one."""
        first = self.visits.at(self.visits.first, keys, trial_index)
        in_part = _lots(log, keys) % np.uint64(self.n_parts) >= self.part
        return (first > self.trial_index) | ((first == self.trial_index) & in_part)


def _lots(log: Log, keys: np.ndarray) -> np.ndarray:
    return mix(keys, log.salt("holdout"))


@once
def steps_of(snapshot: Snapshot) -> list[Step]:
    """The steps that hold outcomes of the objective, in order."""
    observed = {r.label: r.n_rows for r in evidence_of(snapshot, snapshot.goals.objective).units}
    if not (batches := [batch for batch in snapshot.batches if batch.index in observed]):
        return []
    visits, total = Visits.of(snapshot, batches), sum(observed.values())
    related = np.bincount(visits.first, visits.n_rows, batches[-1].index + 1)
    known = total / sum(batch.n_units for batch in batches)
    steps: list[Step] = []
    rows_before = people_before = 0.0
    for batch in batches:
        index = batch.index
        size = observed[index] * visits.n_alone[index] / batch.n_units + known * related[index]
        n_parts = math.ceil(round(LEAST_STEPS * size / total, 6))
        for part in range(n_parts):
            # Their later rows are read only if there are enough to be worth a fit of their own.
            so_far = rows_before + observed[index] * part / n_parts
            is_worth_it = people_before > REFIT_GROWTH * so_far
            until = batches[-1].index if is_worth_it else index - (part == 0)
            steps.append(Step(index, part, n_parts, size / n_parts, until, visits))
            people_before += size / n_parts
        rows_before += observed[index]
    return steps


def split(block: LoggedUnits, steps: list[Step]) -> Iterator[tuple[int, LoggedUnits]]:
    """The rows of a block with outcomes that are in each step, with that step's position."""
    visits = steps[0].visits
    if block.trial_index not in visits.n_alone:
        return
    first = visits.at(visits.first, block.keys, block.trial_index)
    start = np.searchsorted([step.trial_index for step in steps], first)
    n_parts = np.array([step.n_parts for step in steps], np.uint64)[start]
    position = start + (_lots(block.log, block.keys) % n_parts).astype(int)
    found = np.flatnonzero(np.bincount(position)).tolist()
    for at in found:
        yield at, block if len(found) == 1 else block.take(np.flatnonzero(position == at))


def known_before(snapshot: Snapshot, step: Step) -> Snapshot:
    """A view with no outcome of anyone in `step` or later."""
    batches = [batch for batch in snapshot.batches if batch.index < step.trial_index]
    batches += [
        _EarlierPeople(batch.trial, batch.stored, batch.cache, snapshot, step)
        for batch in snapshot.batches
        if step.trial_index <= batch.index <= step.until and batch.index in step.visits.n_alone
    ]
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
class _EarlierPeople(Batch):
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
                step.is_reached_by(snapshot, cluster_keys(snapshot, p), self.index),
                step,
                derived=p.derived,
            )
            for p in snapshot.batch(self.index).parts
        ]
