"""Confidence intervals, for one look at the data or for a look after every batch."""

import torch
from scipy import stats
from torch import Tensor

from ax_rho.core.inference.estimator import Estimates

# The sequence is narrowest after about four times the first batch's units, and within 10% of that
# from one to fifty times. It must be fixed before the first look.
MIXTURE_SCALE = 2.0


def interval(
    estimates: Estimates, level: float = 0.95, *, always_valid: bool = False
) -> tuple[Tensor, Tensor]:
    """Lower and upper ends, (..., n_targets) each; NaN where there is too little data.

    A t interval, shifted for skewness by the Cornish-Fisher term (Johnson 1978) and shaped like
    Wilson's interval for a rate. With symmetric outcomes that changes nothing. With rare ones it
    keeps an arm with few successes from looking precisely known: none in n gives 0 to about 3 / n.

    With `always_valid`, the critical value is that of the normal-mixture confidence sequence
    (Robbins 1970; Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas 2024), so that the intervals
    from all looks hold together. Stabilised weights make its clock the number of units.
    """
    tail = (1 - level) / 2
    if always_valid:
        tail = stats.norm.sf(_sequence_boundary(estimates, 1 - level).cpu().numpy())
    critical = torch.as_tensor(stats.t.isf(tail, estimates.degrees_of_freedom.cpu().numpy()))
    critical = critical.to(estimates.value)
    steps = (2 * critical.square() + 1).unsqueeze(-1) / 6 * estimates.rare_step
    shift = steps.sum(-1)
    half_width = (critical.square() * estimates.variance + shift.square()).sqrt()
    # With no rare outcome on either side the shifts cancel, yet each side could still have some.
    below = torch.minimum(shift - half_width, 2 * steps.amin(-1))
    above = torch.maximum(shift + half_width, 2 * steps.amax(-1))
    value = torch.where(estimates.trusted, estimates.value, torch.nan)
    gap = estimates.level_gap
    return value + below + gap.clamp(max=0), value + above + gap.clamp(min=0)


def _sequence_boundary(estimates: Estimates, miss: float) -> Tensor:
    """(..., 1) standard errors that a random walk ever exceeds with probability `miss`."""
    units = estimates.cells.sums.units
    first = units.gather(-2, (units > 0).int().argmax(-2, keepdim=True)).squeeze(-2)
    time = MIXTURE_SCALE * units.sum(-2) / first
    return ((1 + 1 / time) * ((1 + time) / miss**2).log()).sqrt()
