"""How much a row counts in the model when it shares a cluster or a person with others."""

import numpy as np

LEAST_WEIGHT = 1e-3


def residuals(arm: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Outcomes less their arm's mean, scaled to unit variance."""
    residual = outcome - _group_means(outcome, arm)
    return residual / (residual.std() or 1.0)


def cluster_weights(cluster: np.ndarray, arm: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """One over the rows' mean design effect, `1 + (size - 1) * correlation within clusters`.

    All rows get the same weight. Counting those of large clusters for less would fit the average
    cluster, where the goal is the average person.
    """
    _, first, member, size = np.unique(cluster, True, True, True)
    residual = residuals(arm, outcome)
    pairs = (size * (size - 1)).sum()
    if pairs == 0:
        return np.ones(len(arm))
    products = np.square(np.bincount(member, residual)).sum() - np.square(residual).sum()
    # Arm means absorb one cluster each; with none to spare, a cluster counts as one unit.
    spare = 1 - len(np.unique(arm[first])) / len(size)
    correlation = np.clip(products / pairs / spare, 0, 1) if spare > 0 else 1.0
    return np.full(len(arm), 1 / (1 + pairs / len(arm) * correlation))


def repeat_weights(
    pair: np.ndarray, residual: np.ndarray, earlier_pair: np.ndarray, earlier_residual: np.ndarray
) -> np.ndarray:
    """What a row adds when the same person, or cluster, has had the same arm before.

    A `pair` identifies the two. k rows with correlation r are worth `w(k) = k / (1 + (k - 1) r)`,
    so m more add `w(k + m) - w(k)`. That is given as a share of `w(m)`, their worth alone.
    """
    seen, member, looks = np.unique(earlier_pair, return_inverse=True, return_counts=True)
    position = np.searchsorted(seen, pair).clip(max=len(seen) - 1)
    repeated = seen[position] == pair
    if not repeated.any():
        return np.ones(len(pair))
    before = (np.bincount(member, earlier_residual) / looks)[position[repeated]]
    r = np.clip(np.mean(before * residual[repeated]), 0, 1 - LEAST_WEIGHT)
    k = np.where(repeated, looks[position], 0)
    m = np.where(repeated, np.bincount(position[repeated], minlength=len(seen))[position], 1)

    def worth(n_rows: np.ndarray) -> np.ndarray:
        return n_rows / (1 + (n_rows - 1) * r)

    return np.maximum((worth(k + m) - worth(k)) / worth(m), LEAST_WEIGHT)


def evened(
    weight: np.ndarray, arm: np.ndarray, person: np.ndarray, earlier_people: np.ndarray
) -> np.ndarray:
    """`weight`, moved so that within an arm its mean does not depend on how often a person came.

    The fit would otherwise lean towards the people who return least. Among those who came equally
    often, one who is new to the arm still counts for more.
    """
    earlier = np.sort(earlier_people)
    visits = np.searchsorted(earlier, person, "right") - np.searchsorted(earlier, person)
    alike = np.unique(visits * (arm.max() + 1) + arm, return_inverse=True)[1]
    wanted, mean = _group_means(weight, arm), _group_means(weight, alike)
    # Weights that must rise close a share of their gap to 1, so that none passes it.
    raised = 1 - (1 - weight) * (1 - wanted) / (1 - mean).clip(min=1e-300)
    return np.where(mean < wanted, raised, weight * wanted / mean)


def _group_means(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each row, the mean of its group."""
    return (np.bincount(group, values) / np.bincount(group).clip(min=1))[group]
