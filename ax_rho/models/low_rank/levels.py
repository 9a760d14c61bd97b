"""The model of time, on top of a low-rank fit that took effects to be steady."""

from dataclasses import replace

from torch import Tensor

from ax_rho.models.change import Timeline, timeline
from ax_rho.models.hierarchical import LEAST_NOISE_SHARE, outcome_variance
from ax_rho.models.low_rank.draws import statistics_of
from ax_rho.models.moves import Cells
from ax_rho.models.observed_rows import Rows
from ax_rho.models.statistics import in_periods


def timeline_of(rows: Rows, mean: Tensor) -> Timeline | None:
    """How the arms have moved from the coefficients `mean`; None for a single batch.

    The slopes' part is taken out of the outcomes, which leaves a problem without features.
    """
    if len(rows.batch_weight) - rows.past_batches < 2:
        return None
    level = mean @ (rows.weight @ rows.design / rows.n_units)
    residual = rows.residuals(mean)
    data = statistics_of(
        replace(rows, design=rows.design[:, :1], outcome=residual + level[rows.arm])
    )
    noise = rows.weight @ rows.within_batches(residual).square() / rows.n_units
    noise = noise.maximum(LEAST_NOISE_SHARE * outcome_variance(data)).expand(rows.n_arms)
    return timeline(Cells.of(*in_periods(data, rows.past_batches), level[:, None], noise))
