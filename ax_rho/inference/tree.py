"""A shallow decision tree that stands in for a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.data.bands import cut_between

# A split that adds less than this share of all there is to gain is not worth explaining.
MIN_GAIN_SHARE = 0.01
MIN_LEAF_SHARE = 0.02
LOOKED_AHEAD = 3  # splits that are tried for what the next level makes of them


@dataclass(frozen=True)
class Tree:
    """A leaf, or a split that sends units with `features[column] <= threshold` to `below`.

    Attributes:
        ranking: A leaf's arms. A unit gets the first that it is allowed.
        share: The share of the training units that come here.
    """

    ranking: tuple[int, ...]
    share: float
    column: int = -1
    threshold: float = 0.0
    below: "Tree | None" = None
    above: "Tree | None" = None

    def columns(self) -> set[int]:
        """The features that it reads."""
        if self.below is None or self.above is None:
            return set()
        return {self.column} | self.below.columns() | self.above.columns()

    def scores(self, features: Tensor, n_arms: int) -> Tensor:
        """(n_units, n_arms): 0 for the first arm of a unit's leaf, -1 for the next, and so on."""
        leaves: list[Tensor] = []

        def leaf_of(node: Tree) -> Tensor:
            if node.below is None or node.above is None:
                leaves.append(features.new_full((n_arms,), -torch.inf))
                leaves[-1][list(node.ranking)] = -torch.arange(len(node.ranking)).to(features)
                return torch.tensor(len(leaves) - 1)
            below = features[:, node.column] <= node.threshold
            return torch.where(below, leaf_of(node.below), leaf_of(node.above))

        leaf = leaf_of(self).expand(len(features))
        return torch.stack(leaves).index_select(0, leaf)


def fit_tree(
    features: Tensor, rewards: Tensor, depth: int, allowed: Tensor | None = None, fewest: int = 1
) -> Tree:
    """Grow a tree whose splits maximise the total reward of their sides' best arms.

    A regression or classification tree would split where rewards or labels differ most, which is
    not where the choice of arm should change.

    Args:
        features: (n_units, n_features). NaN counts as above every threshold.
        rewards: (n_units, n_arms).
        depth: The most splits on the way to a leaf.
        allowed: (n_units, n_arms) the arms that each unit may get, at least one; by default all.
        fewest: The fewest units in a leaf.
    """
    allowed = torch.ones_like(rewards, dtype=torch.bool) if allowed is None else allowed
    grower = _Grower(features.where(~features.isnan(), torch.inf), rewards, allowed, fewest)
    return grower.grown(torch.arange(len(features)), depth)


class _Split(NamedTuple):
    value: float
    column: int
    low: float  # the last value below it
    high: float  # and the first above


class _Grower:
    """Units of one `kind` are allowed the same arms, and in a leaf each kind gets its best."""

    def __init__(self, features: Tensor, rewards: Tensor, allowed: Tensor, fewest: int) -> None:
        self.features, self.rewards = features, rewards
        self.open_arms, self.kind = _distinct_rows(allowed)
        best, best_arm = rewards.where(allowed, -torch.inf).max(-1, keepdim=True)
        gains = (rewards - best).where(allowed, 0.0)
        self.gains = gains.where(allowed, 2 * gains.min())  # So a barred arm never leads.
        self.suits = (best_arm == best_arm.unique()).double()
        # Rounding error must not pass for a gain when one arm is best for everyone.
        available = -self.value(torch.arange(len(features)))
        self.min_gain = max(MIN_GAIN_SHARE * available, 1e-9 * float(best.abs().sum()))
        self.min_leaf = max(fewest, int(MIN_LEAF_SHARE * len(features)))

    def grown(self, rows: Tensor, depth: int) -> Tree:
        share, split = len(rows) / len(self.features), self.chosen(rows, depth)
        if split is None:
            return Tree(self.ranking(rows), share)
        values = self.features[:, split.column].numpy()
        cut = split.low if split.low == -torch.inf else cut_between(split.low, split.high, values)
        below, above = (self.grown(side, depth - 1) for side in self.sides(rows, split))
        return Tree((), share, split.column, cut, below, above)

    def chosen(self, rows: Tensor, depth: int) -> _Split | None:
        """The best split, if any is worth having.

        One that gains nothing itself may open the way, as the first edge of a band does. So those
        that best sort the units by their best arm are also tried, with one more split on each side.
        """
        if depth == 0 or (unsplit := self.value(rows)) >= -self.min_gain:
            return None
        tried = self.splits(rows, self.value_by_cut)[:1]
        if tried and depth > 1 and tried[0].value < -self.min_gain:
            tried += self.splits(rows, self.purity_by_cut)[:LOOKED_AHEAD]
            tried = list({split[1:]: split for split in tried}.values())
            values = (sum(map(self.value_ahead, self.sides(rows, split))) for split in tried)
            tried = [split._replace(value=v) for split, v in zip(tried, values, strict=True)]
        best = max(tried, key=lambda split: split.value, default=None)
        return best if best and best.value > unsplit + self.min_gain else None

    def value_ahead(self, rows: Tensor) -> float:
        split = self.chosen(rows, 1)
        return self.value(rows) if split is None else split.value - self.min_gain

    def sides(self, rows: Tensor, split: _Split) -> tuple[Tensor, Tensor]:
        below = self.features[rows, split.column] <= split.low
        return rows[below], rows[~below]

    def splits(self, rows: Tensor, by_cut: Callable[[Tensor], Tensor]) -> list[_Split]:
        """Each feature's best split, best first. `by_cut` scores every head of some sorted rows."""
        found, size = [], torch.arange(1, len(rows))
        large = (size >= self.min_leaf) & (size <= len(rows) - self.min_leaf)
        for column, values in enumerate(self.features[rows].T):
            values, order = values.sort()
            possible = large & (values[:-1] < values[1:]) & values[1:].isfinite()
            if possible.any():
                below, above = by_cut(rows[order]), by_cut(rows[order.flip(0)]).flip(0)
                value, at = (below[:-1] + above[1:]).where(possible, -torch.inf).max(0)
                found.append(_Split(float(value), column, *values[at : at + 2].tolist()))
        return sorted(found, key=lambda split: -split.value)

    def value(self, rows: Tensor) -> float:
        """What a leaf of these rows earns, less what their own best arms would: 0 at most."""
        return float(self.value_by_cut(rows)[-1])

    def value_by_cut(self, rows: Tensor) -> Tensor:
        """The `value` of the first row, of the first two, and so on."""
        if len(self.open_arms) == 1:
            return self.gains[rows].cumsum(0).amax(-1)
        kind, order = self.kind[rows].sort(stable=True)
        gains, first = self.gains[rows[order]], torch.searchsorted(kind, kind)
        before = gains.cumsum(0) - gains
        before = before - before[first]  # Each arm's total over the earlier rows of the same kind.
        added = (before + gains).amax(-1) - before.amax(-1)
        return added[order.argsort()].cumsum(0)

    def purity_by_cut(self, rows: Tensor) -> Tensor:
        """Gini's `sum_a count_a^2 / count` of the best arms, for the same heads of `rows`."""
        return self.suits[rows].cumsum(0).square().sum(-1) / torch.arange(1, len(rows) + 1)

    def ranking(self, rows: Tensor) -> tuple[int, ...]:
        """Next comes the arm that loses least among the kinds that it would serve."""
        mean, kinds = self.rewards[rows].mean(0), self.kind[rows].unique()
        total = self.gains.new_zeros(self.open_arms.shape)
        total = total.index_add_(0, self.kind[rows], self.gains[rows])[kinds]
        loss, unserved = total.amax(-1, keepdim=True) - total, self.open_arms[kinds]
        rest, first = mean.argsort(descending=True, stable=True)[: int(mean.isfinite().sum())], []
        while len(unserved):
            # An arm that is open to nobody here keeps the place that its mean gives it.
            is_idle = ~unserved[:, rest].any(0) & (rest != rest[0])
            arm = rest[(loss * unserved).sum(0)[rest].where(~is_idle, torch.inf).argmin()]
            first.append(int(arm))
            left = ~unserved[:, arm]
            rest, loss, unserved = rest[rest != arm], loss[left], unserved[left]
        return (*first, *rest.tolist())


def _distinct_rows(allowed: Tensor) -> tuple[Tensor, Tensor]:
    if (allowed == allowed[0]).all():  # Torch's `unique` is slow over rows.
        return allowed[:1], torch.zeros(len(allowed), dtype=torch.int64)
    return allowed.unique(dim=0, return_inverse=True)
