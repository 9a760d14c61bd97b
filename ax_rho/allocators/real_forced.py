"""The published exploration: forced samples, two estimates and a gap filter.

The slides give no schedule and no gap, so both are set here from the data. Whole batches are
forced, which keeps every unit's probabilities exact and the forced rows known.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.data.tables import codec
from ax_rho.models.low_rank.enhancement import Estimate
from ax_rho.models.observed_rows import Rows

# Forced rows for each free parameter of the fit, and their growth for each e-fold of the run.
FORCED_PER_PARAMETER, FORCED_GROWTH = 3.0, 0.1
GAP_IN_ERRORS = 4.0


@codec.registered("GapFilterPolicy")
@dataclass(frozen=True)
class GapFilterPolicy:
    """Of the arms within `gap` of the best under `forced`, play the best under `mean`."""

    forced: Tensor  # (n_arms, n_columns), from forced samples alone
    mean: Tensor  # (n_arms, n_columns), from all samples
    gap: float

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        screen, score = design @ self.forced.T, design @ self.mean.T
        if allowed is not None:
            screen = screen.where(allowed, -math.inf)
        passed = screen >= screen.amax(-1, keepdim=True) - self.gap
        behind = score.where(passed, -math.inf).amax(-1, keepdim=True) - score
        # Exact ties share the unit. The rest keep their order, for limits to fall back on.
        order = behind.abs() / behind.abs().amax(-1, keepdim=True).clamp_min(1e-300)
        return torch.where(passed & (behind == 0), 0.0, -30 - 100 * order)


def forced_rows_due(n_rows: float, rank: int, n_arms: int, n_columns: int) -> float:
    """How many of the first `n_rows` rows are forced: all at first, then logarithmically many."""
    dense = FORCED_PER_PARAMETER * max(rank, 1) * (n_arms + n_columns)
    return n_rows if n_rows <= dense else dense * (1 + FORCED_GROWTH * math.log(n_rows / dense))


def gap_from_errors(forced: Estimate, overall: Estimate, rows: Rows) -> float:
    """A gap that the truly best arm seldom falls outside of under the forced estimate."""
    sample = rows.sample_design()
    # What the forced fit's subspace misses shows up as extra noise.
    missed = max(0.0, forced.noise_variance - overall.noise_variance)
    return GAP_IN_ERRORS * math.sqrt(float(forced.belief.variance(sample).mean()) + missed)
