"""Change in the arms' levels, on top of a fit that assumed none."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.core.change import fit_changing
from ax_rho.core.low_rank.belief import statistics_of
from ax_rho.core.low_rank.rows import Rows
from ax_rho.core.model import fit
from ax_rho.core.statistics import in_periods

# An arm's recent outcomes are this many standard errors from the fit before it is in question.
SURPRISING = 4.0


@dataclass(frozen=True)
class LevelChange:
    shift: Tensor  # (n_arms,): each arm's level now, less the one that the fit gives it
    variance: Tensor  # (n_arms,): the doubt about that level that the fit lacks
    step_variance: float  # of an arm's step from one batch to the next


def level_change(rows: Rows, mean: Tensor) -> LevelChange | None:
    """How the arms have moved from the coefficients `mean`; None if no change shows.

    The slopes' part is taken out of the outcomes, which leaves a problem without features.
    """
    if len(rows.batch_weight) - rows.past_batches < 2:
        return None
    level = mean @ (rows.weight @ rows.design / rows.weight.sum())
    outcome = rows.residuals(mean) + level[rows.arm]
    data = statistics_of(replace(rows, design=rows.design[:, :1], outcome=outcome))
    found = fit_changing(data, past_batches=rows.past_batches)
    if found.now is found.overall:
        return None
    still = fit(in_periods(data, rows.past_batches)[0], past_batches=rows.past_batches)
    now, before = (p.arm_covariance()[:, 0, 0] for p in (found.now, still))
    shift = (found.now.mean - still.mean)[:, 0]
    return LevelChange(shift, (now - before).clamp_min(0), float(found.change_variance.max()))


def is_surprising(rows: Rows, mean: Tensor) -> bool:
    """Whether rows that `mean` was not fitted to show some arm's level to be elsewhere.

    Each arm is judged by its own residuals' size, so that noisy arms raise no false alarm. What
    all arms share is left in: the arm that has nearly every unit has no other to differ from.
    """
    residual = rows.residuals(mean)
    total, square = (torch.bincount(rows.arm, rows.weight * r) for r in (residual, residual**2))
    return bool((total.square() > SURPRISING**2 * square).any())
