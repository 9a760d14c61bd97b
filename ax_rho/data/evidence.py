"""All that is known of one metric, as the frozen value that models, inference and limits take."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from ax_rho.cache import Cache, Value
from ax_rho.data.arm_readings import per_arm_table, summary_rows
from ax_rho.data.batches import HELD_FITS
from ax_rho.data.carry_over import keeping_to_arms
from ax_rho.data.forgetting import rows_among
from ax_rho.data.goals import Target, target_of
from ax_rho.data.log import Log, once
from ax_rho.data.observations import BatchRows, learned_part, unit_rows
from ax_rho.data.old_rows import history_rows
from ax_rho.data.population import enrolled_context
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import attached_inputs


@dataclass(frozen=True, eq=False)
class Evidence:
    """The outcomes of a weighted sum of metrics: from units, Ax's per-arm data and history.

    Attributes:
        target: The sum. Its known metrics, such as a cost, have no outcomes.
        log: The units behind it, with their probabilities; `blocks.py` reads those.
        readings: Ax's data from the trials that have no unit outcomes, as `per_arm_table` gives it.
        history: Rows from another experiment.
        objective_weight: What the learned metrics are multiplied by in the objective; None if
            they are other ones.
        signature: Under which the allocator's memory holds.
        until: Only trials before this index count, if it is given.
        forgotten: Arms that are left out. `batches`, and any fit, number the others afresh.
    """

    target: Target
    log: Log
    readings: pd.DataFrame
    history: Sequence[BatchRows]
    objective_weight: float | None
    signature: int
    until: int | None = None
    forgotten: tuple[int, ...] = ()

    @cached_property
    def learned(self) -> Target:
        """The sum that the rows hold. A metric and its multiples share the metric's own rows."""
        return _unscaled(learned_part(self.log, self.target))

    @property
    def scale(self) -> float:
        """The multiple of `learned` that the target holds."""
        learned = learned_part(self.log, self.target)
        return learned[0][1] if len(learned) == 1 else 1.0

    def before(self, trial_index: int | None) -> "Evidence":
        """What was known from the trials before one; with None, all of it."""
        return self if trial_index == self.until else replace(self, until=trial_index)

    @cached_property
    def units(self) -> list[BatchRows]:
        """The batches of units that have any outcome."""
        found = keeping_to_arms(self.log, self.learned, unit_rows(self.log, self.learned))
        return [rows for rows in found if self.until is None or rows.label < self.until]

    @cached_property
    def kept_arms(self) -> Tensor:
        """A mask (n_arms,) of those that are not forgotten."""
        kept = torch.ones_like(self.log.arms.live)
        kept[list(self.forgotten)] = False
        return kept

    @cached_property
    def batches(self) -> list[BatchRows]:
        """Every batch of rows: the history's, those of per-arm means, and then `units`."""
        if self.forgotten:
            return rows_among(replace(self, forgotten=()).batches, self.kept_arms, self.cache)
        table, prior = self.readings, self.log.settings.prior
        table = table if self.until is None else table[table["trial_index"] < self.until]
        if len(table) == 0:
            return [*self.history, *self.units]
        variance = prior.noise_variance if prior else None
        if variance is None and self.units:
            variance = float(self.units[0].parts[0]().outcome.var().nan_to_num()) or None
        means = summary_rows(table, enrolled_context(self.log), variance)
        return [*self.history, *means, *self.units]

    @property
    def exists(self) -> bool:
        return bool(self.batches)

    @cached_property
    def memory(self) -> dict[str, Tensor]:
        """What the allocator had kept by the last of these batches, if they are the objective's.

        What it keeps later is made from this evidence, and must not cause a second fit of it.
        """
        is_objective = self.objective_weight is not None
        return self.log.remembered(self.signature, self._last_trial) if is_objective else {}

    @cached_property
    def _last_trial(self) -> int:
        return max((batch.label for batch in self.batches), default=-1)

    @cached_property
    def version(self) -> tuple:
        """Equal for evidence that gives the same fit."""
        log = self.log
        rows = [(batch.label, batch.version) for batch in self.batches]
        # The warm start is part of it, so that a reloaded experiment gives the same answer.
        kept = (b.index for b in log.batches if b.index <= self._last_trial and b.stored["memory"])
        warm = list(kept) if self.memory else None
        return rows, warm, self.objective_weight, log.encoding, log.setup, self.forgotten

    @property
    def cache(self) -> Cache:
        """For sums that later evidence of the same metrics can build on."""
        slot = "evidence", self.learned, bool(self.forgotten)
        return self.log.cache.get(slot, self.forgotten, Cache)

    def kept(self, name: Hashable, compute: Callable[[], Value], *, given: object = None) -> Value:
        """`compute()`, worked out again only once the evidence, or `given`, has changed."""
        key = self.version, given
        if (held := self.log.cache.peek(HELD_FITS, None)) is None:
            return self.cache.get(name, key, compute)
        # A report goes back and forth between earlier and later evidence.
        entry = self.learned, name, key
        if not (found := [value for other, value in held if other == entry]):
            found = [self.cache.get(name, key, compute)]
            held.append((entry, found[0]))
        return found[0]


@once
def evidence_of(snapshot: Snapshot, target: Target) -> Evidence:
    learned = _unscaled(learned_part(snapshot, target))
    return Evidence(
        target=target,
        log=snapshot.log,
        readings=_readings(snapshot, learned),
        history=history_rows(snapshot, learned),
        objective_weight=_objective_weight(snapshot, learned),
        signature=snapshot.memory_signature,
    )


def _unscaled(learned: Target) -> Target:
    return target_of(learned[0][0]) if len(learned) == 1 else learned


def _readings(snapshot: Snapshot, learned: Target) -> pd.DataFrame:
    """Where a trial has unit outcomes, Ax's data is only their summary."""
    names = set(attached_inputs(snapshot.derived, dict(learned)))
    skip = {part.slot[0] for part in snapshot.parts if not names.isdisjoint(part.attached_metrics)}
    return per_arm_table(snapshot, learned, skip)


def _objective_weight(snapshot: Snapshot, learned: Target) -> float | None:
    objective = learned_part(snapshot, snapshot.goals.objective)
    if len(learned) == len(objective) == 1 and learned[0][0] == objective[0][0]:
        return objective[0][1] / learned[0][1]
    return 1.0 if learned == objective else None


def observed_metrics(snapshot: Snapshot) -> list[str]:
    """Metrics with unit outcomes, those of the objective first."""
    seen = snapshot.metrics
    return [name for name in dict.fromkeys([*snapshot.goals.required, *seen]) if name in seen]


def reported_metrics(snapshot: Snapshot) -> list[str]:
    """`observed_metrics`, and the ratios and capped metrics that are worked out from them."""
    seen, derived = observed_metrics(snapshot), snapshot.derived
    return seen + [name for name in derived if set(attached_inputs(derived, [name])) <= set(seen)]
