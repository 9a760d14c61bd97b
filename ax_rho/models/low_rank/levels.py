"""Change in the arms' levels, on top of a fit that assumed none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.models.change import fit_changing
from ax_rho.models.hierarchical import fit
from ax_rho.models.low_rank.arm_rows import Rows
from ax_rho.models.low_rank.draws import statistics_of
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import in_periods

# An arm's recent outcomes are this many standard errors from the fit before it is in question.
SURPRISING = 4.0


@dataclass(frozen=True)
class LevelChange:
    shift: Tensor  # (n_arms,): each arm's level now, less the one that the fit gives it
    variance: Tensor  # (n_arms,): the doubt about that level that the fit lacks
    common_variance: float  # more such doubt, which all arms share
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
    latest = data.batch_design[:, 0, -1]
    (own, common), (own_before, common_before) = (_doubts(p, latest) for p in (found.now, still))
    return LevelChange(
        shift=found.now.mean[:, 0] - level,
        variance=(own - own_before).clamp_min(0),
        common_variance=max(common - common_before, 0.0),
        step_variance=float(found.change_variance.max()),
    )


def _doubts(levels: Posterior, units: Tensor) -> tuple[Tensor, float]:
    """Each arm's variance about the average arm by `units`, and the variance common to all."""
    common = units @ levels.shared[:, 0] / units.sum()
    own = levels.own[:, 0].square().sum(-1) + (levels.shared[:, 0] - common).square().sum(-1)
    return own, float(common.square().sum())


def is_surprising(rows: Rows, mean: Tensor) -> bool:
    """Whether rows that `mean` was not fitted to show some arm's level to be elsewhere.

    Each arm is judged by its own residuals' size, so that noisy arms raise no false alarm. What
    all arms share is left in: the arm that has nearly every unit has no other to differ from.
    """
    residual = rows.residuals(mean)
    total, square = (torch.bincount(rows.arm, rows.weight * r) for r in (residual, residual**2))
    return bool((total.square() > SURPRISING**2 * square).any())


def has_fallen(batches: Sequence[Rows]) -> bool:
    """Whether the last batch's mean outcome is clearly below that of an earlier one."""
    if len(batches) < 2:
        return False
    units, total, square = torch.stack([rows.digest[[0, 2, 5]] for rows in batches]).T
    mean = total / units
    noise = (square - total * mean).sum().clamp_min(1e-12 * square.sum()) / units.sum()
    error = (noise / units[:-1] + noise / units[-1]).sqrt()
    return bool((mean[:-1] - mean[-1] > SURPRISING * error).any())
