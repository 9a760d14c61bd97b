"""The experiment cut into successive steps, so that each is scored by what came before it."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ax_rho.analysis.blocks import Block, cluster_keys
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.observations import learned_part, unit_sources
from ax_rho.plugin.records import Piece, Record
from ax_rho.tables.ids import mix

# The first step can only teach. Large batches are cut, so that it holds about 1 in this many units.
LEAST_STEPS = 4


@dataclass(frozen=True)
class Step:
    """A batch, or a random one of its `n_parts`. Clusters are never cut."""

    trial_index: int
    part: int
    n_parts: int
    n_rows: float

    def parts_of(self, ledger: Ledger, keys: np.ndarray) -> np.ndarray:
        return mix(keys, ledger.salt("holdout", self.trial_index)) % np.uint64(self.n_parts)


def steps_of(ledger: Ledger) -> list[Step]:
    """The steps that hold outcomes of the objective, in order."""
    sources = unit_sources(ledger, learned_part(ledger, ledger.goals.objective))
    total, steps = sum(source.n_rows for source in sources), []
    for source in sources:
        n_parts = math.ceil(LEAST_STEPS * source.n_rows / total)
        steps += [Step(source.label, i, n_parts, source.n_rows / n_parts) for i in range(n_parts)]
    return steps


def split(block: Block, steps: list[Step]) -> Iterator[tuple[int, Block]]:
    """The block's rows in each step, with that step's position."""
    for position, step in enumerate(steps):
        if step.trial_index == block.trial_index:
            rows = np.flatnonzero(step.parts_of(block.ledger, block.keys) == step.part)
            if len(rows):
                yield position, block if step.n_parts == 1 else block.take(rows)


def known_before(ledger: Ledger, step: Step) -> Ledger:
    """A view with no outcome from `step` or later, whose goal is an arm for each unit."""
    _ = ledger.arms, ledger.encoding, ledger.structure, ledger.goals, ledger.seed
    view = copy.copy(ledger)
    view.settings = replace(ledger.settings, goal="policy", best_k=1)
    view.trials = [trial for trial in ledger.trials if trial.index < step.trial_index]
    view.records = [record for record in ledger.records if record.index < step.trial_index]
    if step.part:
        record = ledger.record(step.trial_index)
        view.records.append(_EarlierParts(record.trial, record.stored, record.memo, ledger, step))
    return view


@dataclass(frozen=True, eq=False)
class _MaskedPiece(Piece):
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
class _EarlierParts(Record):
    ledger: Ledger
    step: Step

    @cached_property
    def pieces(self) -> list[Piece]:
        ledger, step = self.ledger, self.step
        return [
            _MaskedPiece(
                p.stored,
                p.memo,
                p.slot,
                step.parts_of(ledger, cluster_keys(ledger, p)) >= step.part,
                step,
            )
            for p in ledger.record(self.index).pieces
        ]
