"""An experiment's outcomes as rows for REAL, which has no small sufficient statistics."""

from dataclasses import replace
from functools import partial

import torch

from ax_rho.cache import Cache
from ax_rho.core.low_rank.rows import Rows
from ax_rho.experiment.goals import Target
from ax_rho.experiment.observations import PAST, BatchRows, UnitRows, batch_rows
from ax_rho.experiment.snapshot import Snapshot


def _as_units(part: UnitRows) -> UnitRows:
    """Rows with weights and no inner variance. A mean becomes four rows with its moments."""
    weight = torch.ones_like(part.outcome) if part.weight is None else part.weight
    if part.within_variance is None:
        return replace(part, weight=weight)
    sd = (part.within_variance.nan_to_num() * (1 - 1 / weight).clamp_min(0)).sqrt()
    # Adjacent rows go to different halves of the estimator, so each half gets both signs.
    signs = sd.new_tensor([1, 1, -1, -1])
    outcome = (part.outcome[:, None] + sd[:, None] * signs).flatten()
    design, arm, weight = (t.repeat_interleave(4, dim=0) for t in (part.design, part.arm, weight))
    return UnitRows(design, arm, outcome, weight / 4)


def _read(source: BatchRows) -> tuple[list[UnitRows], float]:
    parts = [_as_units(read()) for read in source.parts]
    return parts, sum(float(part.weight.sum()) for part in parts if part.weight is not None)


class Observed:
    """All that is known of a target. Each batch is decoded once, and kept."""

    def __init__(self, snapshot: Snapshot, target: Target, before: int | None = None) -> None:
        self.n_arms = len(snapshot.arms)
        found = batch_rows(snapshot, target, before)
        self.versions = [(source.label, source.version) for source in found]
        kept = snapshot.cache.get(("real rows", target), snapshot.encoding, Cache)
        read = {s.label: kept.get(s.label, s.version, partial(_read, s)) for s in found}
        self.parts = [(label, part) for label, (parts, _) in read.items() for part in parts]
        self.units = {label: units for label, (_, units) in read.items()}

    def rows(self) -> Rows:
        columns = {
            name: torch.cat([getattr(part, name) for _, part in self.parts])
            for name in ("design", "arm", "outcome", "weight")
        }
        return Rows(
            **columns,
            batch=torch.cat([torch.full_like(part.arm, label) for label, part in self.parts]),
            n_arms=self.n_arms,
            past_batches=sum(label <= PAST for label in self.units),
        ).without_copies()
