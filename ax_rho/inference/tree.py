"""A shallow decision tree that stands in for a policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A split that adds less than this share of all there is to gain is not worth explaining.
MIN_GAIN_SHARE = 0.01
MIN_LEAF_SHARE = 0.02


@dataclass(frozen=True)
class Tree:
    """A leaf, or a split that sends units with `features[column] <= threshold` to `below`.

    Attributes:
        reward: (n_arms,) each arm's mean reward among the training units here.
        share: their share of all training units.
    """

    reward: Tensor
    share: float
    column: int = -1
    threshold: float = 0.0
    below: "Tree | None" = None
    above: "Tree | None" = None

    def rewards(self, features: Tensor) -> Tensor:
        """(n_units, n_arms) the rewards of each unit's leaf. The best arm allowed is its choice."""
        leaves: list[Tensor] = []

        def leaf_of(node: Tree) -> Tensor:
            if node.below is None or node.above is None:
                leaves.append(node.reward)
                return torch.tensor(len(leaves) - 1, device=features.device)
            below = features[:, node.column] <= node.threshold
            return torch.where(below, leaf_of(node.below), leaf_of(node.above))

        leaf = leaf_of(self).expand(len(features))
        return torch.stack(leaves).index_select(0, leaf)


def fit_tree(features: Tensor, rewards: Tensor, depth: int) -> Tree:
    """Grow a tree greedily, each split maximising the total reward of its two sides' best arms.

    A regression or classification tree would split where rewards or labels differ most, which is
    not where the choice of arm should change.

    Args:
        features: (n_units, n_features). NaN counts as above every threshold.
        rewards: (n_units, n_arms).
        depth: most splits on the way to a leaf.
    """
    available = float(rewards.amax(-1).sum() - rewards.sum(0).max())
    # Rounding error must not pass for a gain when one arm is best for everyone.
    rounding = 1e-9 * float(rewards.abs().amax(-1).sum())
    min_gain = max(MIN_GAIN_SHARE * available, rounding)
    min_leaf = max(1, int(MIN_LEAF_SHARE * len(features)))

    def grow(rows: Tensor, depth: int) -> Tree:
        reward, share = rewards[rows].mean(0), len(rows) / len(features)
        if depth == 0 or len(rows) < 2 * min_leaf or features.shape[-1] == 0:
            return Tree(reward, share)
        here = rewards[rows]
        splits = [_best_split(values, here, min_leaf) for values in features[rows].T]
        column = max(range(len(splits)), key=lambda index: splits[index][0])
        gain, threshold = splits[column]
        if gain <= min_gain:
            return Tree(reward, share)
        below = features[rows, column] <= threshold
        children = grow(rows[below], depth - 1), grow(rows[~below], depth - 1)
        return Tree(reward, share, column, threshold, *children)

    return grow(torch.arange(len(features), device=features.device), depth)


def _best_split(values: Tensor, rewards: Tensor, min_leaf: int) -> tuple[float, float]:
    """The gain of the best threshold on one feature, and that threshold."""
    values, order = values.nan_to_num(torch.inf).sort()
    running = rewards[order].cumsum(0)
    below, total = running[:-1], running[-1]
    gain = below.amax(-1) + (total - below).amax(-1) - total.max()
    size = torch.arange(1, len(values), device=values.device)
    possible = (values[:-1] < values[1:]) & (size >= min_leaf) & (size <= len(values) - min_leaf)
    best = torch.where(possible, gain, 0.0).max(0)
    return float(best.values), float(values[best.indices])
