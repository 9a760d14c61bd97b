"""Confidence intervals and p-values, for one look at the data or for a look after every batch."""

import math
from collections.abc import Callable

import torch
from scipy import stats
from torch import Tensor

from ax_rho.inference.estimator import Estimates, Sides

# The sequence is narrowest after about four times the first batch's units, and within 10% of that
# from one to fifty times. It must be fixed before the first look.
MIXTURE_SCALE = 2.0
# An unseen change moves the truth away on one side only, so the interval around the average of all
# units needs only a one-sided critical value, which is about this share of a two-sided one.
EVEN_CRITICAL = 0.84
BISECTIONS = 40
# A search for fewer numbers than this halves its range four times in a step, by trying 15 points.
FEW_NUMBERS = 256


def interval(
    estimates: Estimates, level: float = 0.95, *, always_valid: bool = False
) -> tuple[Tensor, Tensor]:
    """Lower and upper ends, (..., n_targets) each; NaN where there is too little data.

    Each side of a target has a t interval, shifted for skewness by the Cornish-Fisher term (Johnson
    1978) and shaped like Wilson's interval for a rate. With symmetric outcomes that changes
    nothing. With rare ones it keeps an arm with few successes from looking precisely known: none in
    n gives 0 to about 3 / n. The two sides' margins are squared and added (Newcombe 1998). The
    result is stretched to reach the interval around the estimate that counts all units alike, which
    is noisier, but is right however effects change.

    With `always_valid`, the critical value is that of the normal-mixture confidence sequence
    (Robbins 1970; Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas 2024), so that the intervals
    from all looks hold together. Stabilised weights make its clock the number of units.
    """
    low, high = _ends(estimates, _critical(estimates, level, always_valid))
    return low.where(estimates.trusted, torch.nan), high.where(estimates.trusted, torch.nan)


def lift(
    estimates: Estimates, level: float = 0.95, *, always_valid: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Each difference as a share of the size of what it subtracts, and its interval's two ends.

    The interval holds every lift `L` for which the `interval` of `added - (1 + L) * subtracted`
    holds 0 (Fieller 1954), so it leaves out 0 just when the difference's does. It is NaN if the
    subtracted mean may itself be 0.
    """
    critical, base = _critical(estimates, level, always_valid), estimates.sides.value[..., 1]

    def ends(lifts: Tensor) -> tuple[Tensor, Tensor]:
        return _ends(estimates, critical, 1 + lifts * base.sign())

    def is_above(lifts: Tensor) -> Tensor:
        low, high = ends(lifts)
        return torch.stack([low[:, 0], high[:, 1]], 1) > 0

    value = (estimates.value / base.abs()).where(base != 0, torch.nan)
    # Searching by angle reaches any lift; the estimate parts the two ends.
    middle, end = value.atan(), torch.full_like(value, math.pi / 2)
    found = _bisect(is_above, torch.stack([-end, middle]), torch.stack([middle, end]))
    far = ends(torch.stack([-end, end]).tan())
    bounded = estimates.trusted & (far[0][0] > 0) & (far[1][1] < 0)
    return value, found[0].where(bounded, torch.nan), found[1].where(bounded, torch.nan)


def p_value(estimates: Estimates, *, always_valid: bool = False) -> Tensor:
    """(..., n_targets) one less the highest level at which the `interval` leaves out 0."""

    def leaves_out_zero(critical: Tensor) -> Tensor:
        low, high = _ends(estimates, critical)
        return (low > 0) | (high < 0)

    zero = torch.zeros_like(estimates.value)
    critical = _bisect(leaves_out_zero, zero, zero + math.pi / 2)
    tail = stats.t.sf(critical.cpu().numpy(), estimates.degrees_of_freedom.cpu().numpy())
    if always_valid:
        time, boundary = _sequence_time(estimates), torch.as_tensor(stats.norm.isf(tail)).to(zero)
        chance = (1 + time).sqrt() * (-boundary.square() / (2 + 2 / time)).exp()
    else:
        chance = torch.as_tensor(2 * tail).to(zero)
    return chance.clamp(max=1).where(estimates.trusted, torch.nan)


def holm(p_values: Tensor) -> Tensor:
    """(n,) adjusted for the whole family, under any dependence (Holm 1979). NaNs are no part."""
    ordered, order = p_values.sort()
    left = (~p_values.isnan()).sum() - torch.arange(len(ordered))
    adjusted = (left * ordered).cummax(0).values.clamp(max=1)
    return torch.empty_like(p_values).scatter_(0, order, adjusted)


def _bisect(is_above: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """The number, with its arctangent between `low` and `high`, at which `is_above` turns false.

    `is_above` takes several tries along a first axis.
    """
    halvings, width = 4 if low.numel() < FEW_NUMBERS else 1, high - low
    steps = torch.arange(1, 2**halvings).to(low).view(-1, *[1] * low.dim())
    for _ in range(BISECTIONS // halvings):
        width = width / 2**halvings
        low = low + width * is_above((low + steps * width).tan()).cumprod(0).sum(0)
    return (low + width / 2).tan()


def _critical(estimates: Estimates, level: float, always_valid: bool) -> Tensor:
    tail = (1 - level) / 2
    if always_valid:
        time = _sequence_time(estimates)
        # The standard errors that a random walk ever exceeds with probability `1 - level`.
        boundary = ((1 + 1 / time) * ((1 + time) / (1 - level) ** 2).log()).sqrt()
        tail = stats.norm.sf(boundary.cpu().numpy())
    critical = stats.t.isf(tail, estimates.degrees_of_freedom.cpu().numpy())
    return torch.as_tensor(critical).to(estimates.value)


def _sequence_time(estimates: Estimates) -> Tensor:
    units = estimates.cells.sums.units
    first = units.gather(-2, (units > 0).int().argmax(-2, keepdim=True)).squeeze(-2)
    return MIXTURE_SCALE * units.sum(-2) / first


def _ends(
    estimates: Estimates, critical: Tensor, scale: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    low, high = _ends_of(estimates.sides, critical, scale)
    if estimates.even_sides is None:
        return low, high
    even_low, even_high = _ends_of(estimates.even_sides, EVEN_CRITICAL * critical, scale)
    return low.minimum(even_low), high.maximum(even_high)


def _ends_of(sides: Sides, critical: Tensor, scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """The ends for `added - scale * subtracted`."""
    square, shared = critical.square(), scale * sides.covariance
    variance = (sides.variance[..., 0] + scale**2 * sides.variance[..., 1] - 2 * shared).clamp(0)
    # What the sides share cancels. The rest of the variance is parted between them.
    added = (sides.variance[..., 0] - shared).clamp(0).minimum(variance)

    def margins(variance: Tensor, side: int, size: Tensor | float) -> tuple[Tensor, Tensor]:
        factor, spread = size * (2 * square + 1) / 6, square * variance
        up, down = factor * sides.rare_step[..., side], factor * sides.lower_step[..., side]
        return (spread + down.square()).sqrt() - down, (spread + up.square()).sqrt() + up

    first, second = margins(added, 0, 1.0), margins(variance - added, 1, scale)
    value = sides.value[..., 0] - scale * sides.value[..., 1]
    gap = sides.level_gap[..., 0] - scale * sides.level_gap[..., 1]
    return (
        value + gap.clamp(max=0) - torch.hypot(first[0], second[1]),
        value + gap.clamp(min=0) + torch.hypot(first[1], second[0]),
    )
