"""How far a quantity that was measured in each batch may have moved by the next one."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, softmax

# The sd of a series' change from one batch to the next is log-normal around its typical size.
LOG_STEPS = np.arange(-3.0, 4.01, 0.5)
# The chance that a series began to wander by wild steps in each of this many recent batches.
WILD_LATER, LATE_STARTS = 0.005, 4
BISECTIONS = 25


@dataclass(frozen=True)
class DriftPrior:
    """What is feared of each series before it is seen. Each attribute is (n_series,).

    Attributes:
        typical_step: How far it moves in a batch if it is steady.
        wild_step: How far if it is not.
        wanders: The chance that it wanders by wild steps from the start, as novelty wears off.
        wobbles: The chance that it wobbles by wild steps around a fixed mean, as good and bad
            weeks do.
    """

    typical_step: np.ndarray
    wild_step: np.ndarray
    wanders: np.ndarray
    wobbles: np.ndarray


def forecast(
    values: np.ndarray, variances: np.ndarray, prior: DriftPrior, risk: float | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each series' next true value, and the value that it passes with chance `risk`.

    A truth that wanders moves by `step * (trend + shock[t])` in each batch, and one that wobbles
    lies `step * shock[t]` from its mean, where trend and shocks are standard normal. `values[t]`
    measures it with `variances[t]`. The step is unknown, so Kalman filters for many steps are
    averaged by how well each foretold the series. Like Student's t, the mixture has heavy tails
    while batches are few. A trend downwards, which is the safe way, is not counted on to last.

    Args:
        values: (n_batches, n_series), oldest first.
        variances: The same shape, positive. A batch that says nothing has a vast one.
        prior: For each series.
        risk: Between 0 and 1; one for all, or (n_series,).
    """
    n_batches, n_steps = len(values), len(LOG_STEPS)
    late = range(max(2, n_batches - LATE_STARTS), n_batches)
    start = np.repeat([1, np.inf, 1, *late], n_steps)[:, None]  # of the wandering
    sizes = [prior.typical_step, *[prior.wild_step] * (2 + len(late))]
    step_variance = np.concatenate([(np.exp(LOG_STEPS)[:, None] * size) ** 2 for size in sizes])
    wobble = step_variance * np.isinf(start)
    later = np.full((len(late), values.shape[1]), WILD_LATER)
    chances = np.vstack([prior.wobbles, prior.wanders, later])
    log_prior = np.log(np.vstack([1 - chances.sum(0), chances]))
    log_weight = (log_prior[:, None] - LOG_STEPS[:, None] ** 2 / 2).reshape(wobble.shape)

    # The state is the truth and its trend, with their variances and covariance.
    zero = 0 * step_variance
    mean, trend = values[0] + zero, zero
    variance, cross, trend_variance = variances[0] + wobble, zero, zero
    for t in range(1, n_batches + 1):
        trend_variance = trend_variance + step_variance * (t == start)
        variance = variance + 2 * cross + trend_variance + step_variance * (t >= start)
        mean, cross = mean + trend, cross + trend_variance
        if t < n_batches:
            noise = variances[t] + wobble
            error, total = values[t] - mean, variance + noise
            log_weight -= (np.log(total) + error**2 / total) / 2
            mean, trend = mean + variance / total * error, trend + cross / total * error
            trend_variance, kept = trend_variance - cross**2 / total, noise / total
            variance, cross = variance * kept, cross * kept
    weight, sd = softmax(log_weight, 0), np.sqrt(variance + wobble)
    centre, mean = (weight * mean).sum(0), mean - trend.clip(max=0)

    # The margin may be of any size, so it is sought by its logarithm.
    low, high = np.log(sd.min(0) / 100), np.log((abs(mean - centre) + 10 * sd).max(0))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        short = (weight * ndtr((mean - centre - np.exp(middle)) / sd)).sum(0) > risk
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return centre, centre + np.exp(high)
