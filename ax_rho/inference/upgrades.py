"""Spending a budget where it gains most, after Sverdrup, Wu, Athey and Wager (2025).

Each unit starts on its best free arm, and can be upgraded along the upper hull of its arms' values
against their prices. Buying all units' upgrades in order of gain per cost is best at every budget.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.data.blocks import Logged
from ax_rho.inference.scores import Scores, score_arms


@dataclass(frozen=True)
class Upgrades:
    """Each unit's upgrades, best first. A unit with fewer than others ends with empty ones.

    Attributes:
        arms: (n_units, 1 + n_upgrades) the arm at the start, and after each upgrade.
        worth: (n_units, n_upgrades) the gain per cost; -inf if empty.
        cost: (n_units, n_upgrades).
    """

    arms: Tensor
    worth: Tensor
    cost: Tensor

    @classmethod
    def of(cls, values: Tensor, prices: Tensor, *, only_gains: bool) -> "Upgrades":
        """From `values` and `prices` (n_units or 1, n_arms); a barred arm's value is -inf."""
        arms = [values.where(prices == 0, -math.inf).max(1, keepdim=True).indices]
        worths: list[Tensor] = []
        dearest = prices.amax(1, keepdim=True)
        values, prices = torch.broadcast_tensors(values, prices)
        while True:
            extra = prices - prices.gather(1, arms[-1])
            slopes = ((values - values.gather(1, arms[-1])) / extra).where(extra > 0, -math.inf)
            worth, arm = slopes.max(1, keepdim=True)
            wanted = worth > (0 if only_gains else -math.inf)
            arms.append(arm.where(wanted, arms[-1]))
            worths.append(worth.where(wanted, -math.inf))
            if not (wanted & (prices.gather(1, arm) < dearest)).any():
                break
        path = torch.cat(arms, 1)
        return cls(path, torch.cat(worths, 1).cummin(1).values, prices.gather(1, path).diff())

    def for_each(self, n_units: int) -> "Upgrades":
        """The same with a row for each unit, where one row stood for them all."""
        return Upgrades(*(part.expand(n_units, -1) for part in (self.arms, self.worth, self.cost)))

    def edges(self, n_bands: int) -> Tensor:
        """Fewer than `n_bands` cuts that part these upgrades about evenly by their worth."""
        # Single precision, and cuts between values, so that rounding parts no two that are equal.
        worth = self.worth[self.worth.isfinite()].float().sort().values
        picked = torch.linspace(0, len(worth) - 1, min(n_bands, len(worth))).long()
        distinct = worth[picked].unique().to(self.worth)
        return (distinct[1:] + distinct[:-1]) / 2

    def bands(self, edges: Tensor) -> Tensor:
        """(n_units, n_upgrades) each upgrade's band, from 0 for the best."""
        distinct = self.worth if self.worth.stride(0) else self.worth[:1]
        return (len(edges) - torch.bucketize(distinct, edges)).expand_as(self.worth)

    def totals(self, bands: Tensor, n_bands: int, reference: int) -> Tensor:
        """(n_bands, 2) what each band costs, and how many units it takes off the reference."""
        leaves = (self.arms[:, :-1] == reference) & (self.cost > 0)
        weights = self.cost.flatten(), leaves.flatten().to(self.cost)
        return torch.stack([torch.bincount(bands.flatten(), w, n_bands) for w in weights], -1)


def shares_within(costs: Tensor, budgets: Tensor) -> Tensor:
    """(..., n_bands, n_budgets) the share bought of each band, whose `costs` are (..., n_bands)."""
    costs = costs.unsqueeze(-1)
    return ((budgets - (costs.cumsum(-2) - costs)) / costs).nan_to_num(0.0).clamp(0, 1)


def score_spending(
    logged: Logged, reference: int, ways: Sequence[tuple[Upgrades, Tensor, Tensor]]
) -> Scores:
    """Score the rule "everyone gets the reference", and then each way's rule at each budget.

    A way is some upgrades, their bands, and the share (n_bands, n_budgets) bought of each band.
    Scores are linear in a rule's probabilities, so a rule's is the first arm's plus that share of
    each upgrade's change. For `expected_square` this is an upper bound, which a tie falls below.
    """
    by_arm, n_budgets = score_arms(logged), ways[0][2].shape[1]
    tables = by_arm.spread(by_arm.weight), by_arm.expected_square, by_arm.prediction
    # With units along the last axis, every step is vectorised.
    rules = logged.outcome.new_empty(3, 1 + len(ways) * n_budgets, len(logged.arm))
    rules[:, 0] = torch.stack([table[:, reference] for table in tables])
    for (upgrades, bands, shares), out in zip(ways, rules[:, 1:].split(n_budgets, 1), strict=True):
        path = torch.stack([table.T.gather(0, upgrades.arms.T) for table in tables])
        so_far, by_budget = path[:, :1], shares.T.contiguous()
        for band, change in zip(bands.T, path.diff(dim=1).split(1, 1), strict=True):
            bought = by_budget.gather(1, band.expand(n_budgets, -1))
            so_far = torch.addcmul(so_far, bought, change, out=out)
    weight, expected_square, prediction = rules.mT
    return Scores(logged, weight, expected_square, prediction)
