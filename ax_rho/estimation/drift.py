"""How far a quantity that was measured in each batch may have moved by the next one."""

import numpy as np
from scipy.special import ndtr, softmax

# The sd of a series' change from one batch to the next is log-normal around its typical size.
LOG_STEPS = np.arange(-3.0, 4.01, 0.5)
# A series may also move by a wild step, far larger than is typical. These are the chances that it
# does from the start, as when novelty wears off, and that it began to in each recent batch.
WILD_FROM_START, WILD_LATER, LATE_STARTS = 0.2, 0.005, 4
BISECTIONS = 25


def forecast(
    values: np.ndarray,
    variances: np.ndarray,
    typical_step: np.ndarray,
    wild_step: np.ndarray,
    risk: float,
    wariness: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of each series' next true value, and the value that it passes with chance `risk`.

    The truth moves by `step * (trend + shock[t])` in each batch, where both are standard normal,
    and `values[t]` measures it with `variances[t]`. The step is unknown, so Kalman filters for many
    steps are averaged by how well each foretold the series. A steady series is thus pooled over its
    batches, and one that has moved is read from its last batch, with room for a like move again.

    Args:
        values: (n_batches, n_series), oldest first.
        variances: The same shape, positive. A batch that says nothing has a vast one.
        typical_step: (n_series,) before the series is seen.
        wild_step: (n_series,) likewise.
        risk: Between 0 and 1.
        wariness: Scales what is feared unseen: the typical step, and a wild one's chance.
    """
    n_batches, n_steps = len(values), len(LOG_STEPS)
    late = range(max(2, n_batches - LATE_STARTS), n_batches)
    start = np.repeat([1, 1, *late], n_steps)[:, None]
    sizes = [wariness * typical_step, *[wild_step] * (1 + len(late))]
    step_variance = np.concatenate([(np.exp(LOG_STEPS)[:, None] * size) ** 2 for size in sizes])
    chances = [wariness * WILD_FROM_START, *[WILD_LATER] * len(late)]
    log_prior = np.log([1 - sum(chances), *chances])
    log_weight = (log_prior[:, None] - LOG_STEPS**2 / 2).reshape(-1, 1) + 0 * step_variance

    # The state is the truth and its trend, with their variances and covariance.
    zero = 0 * step_variance
    mean, trend = values[0] + zero, zero
    variance, cross, trend_variance = variances[0] + zero, zero, zero
    for t in range(1, n_batches + 1):
        trend_variance = trend_variance + step_variance * (t == start)
        variance = variance + 2 * cross + trend_variance + step_variance * (t >= start)
        mean, cross = mean + trend, cross + trend_variance
        if t < n_batches:
            error, total = values[t] - mean, variance + variances[t]
            log_weight -= (np.log(total) + error**2 / total) / 2
            mean, trend = mean + variance / total * error, trend + cross / total * error
            trend_variance, kept = trend_variance - cross**2 / total, variances[t] / total
            variance, cross = variance * kept, cross * kept
    weight, sd = softmax(log_weight, 0), np.sqrt(variance)
    centre = (weight * mean).sum(0)

    # The margin may be of any size, so it is sought by its logarithm.
    low, high = np.log(sd.min(0) / 100), np.log((abs(mean - centre) + 10 * sd).max(0))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        short = (weight * ndtr((mean - centre - np.exp(middle)) / sd)).sum(0) > risk
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return centre, centre + np.exp(high)
