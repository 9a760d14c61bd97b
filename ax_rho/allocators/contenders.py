"""The arms and policies that may win a final choice which rests on several metrics.

Each is the answer to that choice in some plausible world, so the spread of worlds brings a spread
of prices for the guardrails, and of weightings for the objectives.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import torch
from botorch.utils.multi_objective import is_non_dominated
from torch import Tensor

from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.allocators.stake import Stake, Stakes, reach, weightings
from ax_rho.linalg import normal_draws, pad_to, row_softmax

# A look-ahead costs the cube of the number of contenders.
POLICIES, MOST_ARMS = 64, 96
# Worlds in which arms' wins are counted, and those in which every pair of arms is compared.
WORLDS, FRONTIER_WORLDS = 2048, 512
# Worlds this many times as far out count this little: they find a certain leader's challenger.
FAR_WORLDS = ((1, 1.0), (2, 1e-4), (4, 1e-8))
# Prices are found at these temperatures in turn, in standard deviations of the arms' values.
TEMPERATURES = (*torch.logspace(0, math.log10(0.02), 14).tolist(), 0.02, 0.02)
# A step moves a price by at most this many temperatures, as a share of one plus the price.
PRICE_STEP = 3.0
# A policy that overspends by more than this share of the range of costs is no contender.
OVERSPENT = 0.002


def priced(values: Tensor, limits: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """For each world, the policy of nearly the highest value whose mean `limits` are at most 0.

    Newton's method on the dual, `sum_x weight t log sum_a exp((value - prices . limits) / t)`,
    follows its minimum as the temperature t falls.

    Args:
        values: (n_worlds, n_targets, n_arms), with a spread of about 1; -inf bars an arm.
        limits: (n_worlds, n_limits, n_targets, n_arms), each with a range of about 1.
        weight: The targets', (n_targets,).

    Returns:
        The probabilities, and what the prices take from each value; both shaped like `values`.
    """
    flat, prices = limits.flatten(-2), limits.new_zeros(limits.shape[:2])
    for temperature in TEMPERATURES:
        charges = (prices[:, None] @ flat).view_as(values)
        chosen = row_softmax((values - charges) / temperature)
        by_target = (limits * chosen[:, None]).sum(-1, keepdim=True)
        excess = by_target[..., 0] @ weight
        moves = ((limits - by_target) * (chosen * weight[:, None]).sqrt()[:, None]).flatten(-2)
        free = (prices > 0) | (excess > 0)
        curvature = moves @ moves.mT * (free[..., None] & free[:, None]) / temperature
        # Levenberg's damping: it bounds a step far from the answer, and vanishes near it.
        far = (excess * free).norm(dim=-1, keepdim=True).clamp_min(1e-6)
        curvature += torch.diag_embed(far / (PRICE_STEP * temperature * (1 + prices)))
        prices = (prices + torch.linalg.solve(curvature, excess * free)).clamp_min(0)
    return chosen, charges


@dataclass(frozen=True)
class Contenders:
    """Those of `decision`, which has `stakes`. Each part is worked out when it is first read."""

    decision: FinalChoice
    generator: torch.Generator

    @classmethod
    def of(cls, decision: FinalChoice, generator: torch.Generator) -> Self | None:
        """None if the decision has no `stakes`, or its budgets leave nothing to contend."""
        contenders = cls(decision, generator)
        return contenders if decision.stakes and len(contenders.probabilities) else None

    @property
    def stakes(self) -> Stakes:
        assert self.decision.stakes is not None
        return self.decision.stakes

    def in_columns(self, columns: Tensor, design: Tensor) -> Self:
        """The same in some mixtures (n_columns, width) of the columns, for people like `design`."""
        objectives = [each.regressed(design, design @ columns) for each in self.stakes.objectives]
        stakes, targets = replace(self.stakes, objectives=objectives), self.decision.targets
        return replace(
            self, decision=replace(self.decision, targets=targets @ columns, stakes=stakes)
        )

    @cached_property
    def weight(self) -> Tensor:
        targets, weight = self.decision.targets, self.decision.weight
        return torch.full_like(targets[:, 0], 1 / len(targets)) if weight is None else weight

    @cached_property
    def context(self) -> Tensor:
        return self.weight @ self.decision.targets

    def _weightings(self, count: int) -> Tensor:
        normal = normal_draws(count, len(self.stakes.objectives), self.generator)
        return weightings(normal.T).to(self.context)

    @cached_property
    def _drawn(self) -> list[tuple[Tensor, Tensor]]:
        return [stake.by_arm(self.context, WORLDS, self.generator) for stake in self.stakes.all]

    def _worlds(self, spread: float = 1) -> list[Tensor]:
        """Each objective's room (n_worlds, n_arms), which is 0 where an arm breaks a bound."""
        rooms, count = (
            [mean + spread * moves for mean, moves in self._drawn],
            len(self.stakes.objectives),
        )
        safe = reduce(torch.logical_and, (room >= 0 for room in rooms[count:]), self.stakes.single)
        return [room * safe for room in rooms[:count]]

    @cached_property
    def wins(self) -> Tensor:
        """Each arm's chance to be the best that keeps the bounds, under a random weighting."""
        directions, single = self._weightings(WORLDS), self.stakes.single
        wins = single.to(directions) * 1e-300
        for spread, counts in FAR_WORLDS:
            best, winner = reach(self._worlds(spread), directions).max(-1)
            wins.index_add_(0, winner, counts * (best > 0).to(wins))
        return wins / wins.sum()

    @cached_property
    def on_frontier(self) -> Tensor:
        """Each arm's chance to reach the thresholds, and to be beaten in everything by no other."""
        arms = self.wins.topk(min(MOST_ARMS, len(self.wins))).indices
        rooms = torch.stack(self._worlds(), -1)[:FRONTIER_WORLDS, arms]
        inside = is_non_dominated(rooms, deduplicate=False) & (rooms > 0).all(-1)
        return torch.zeros_like(self.wins).index_copy_(0, arms, inside.to(rooms).mean(0))

    @cached_property
    def policies(self) -> tuple[Tensor, Tensor]:
        """The best policy in each world: its probabilities (n_worlds, n_targets, n_arms), and
        the coefficients (n_worlds, n_arms, n_columns) of the scores by which it picks."""
        stakes, targets, generator = self.stakes, self.decision.targets, self.generator
        directions = self._weightings(POLICIES)
        rules = torch.stack(
            [
                pad_to(stake.coefficients(POLICIES, generator), targets.shape[-1])
                for stake in stakes.objectives
            ]
        )
        rules = (rules * directions.T[..., None, None]).sum(0)
        rules -= rules.mean(-2, keepdim=True)
        values = targets @ rules.mT
        unit = values.square().mean().sqrt().clamp_min(1e-300)
        values = values / unit + (0 if self.decision.offset is None else self.decision.offset)
        limits = [budget.expand_as(values) for budget in stakes.budgets]
        limits += [self._shortfall(stake).expand_as(values) for stake in stakes.guardrails]
        if not limits:
            return row_softmax(values / TEMPERATURES[-1]), rules / unit
        scaled = torch.stack([limit / limit.abs().amax().clamp_min(1e-300) for limit in limits], 1)
        chosen, charges = priced(values, scaled, self.weight)
        spent = (scaled[:, : len(stakes.budgets)] * chosen[:, None]).sum(-1) @ self.weight
        rules = rules / unit - (torch.linalg.pinv(targets) @ charges).mT
        affordable = (spent <= OVERSPENT).all(-1)
        return chosen[affordable], rules

    def _shortfall(self, guardrail: Stake) -> Tensor:
        """In each world, with a margin anywhere between none and today's."""
        mean, moves = guardrail.by_arm(self.context, POLICIES, self.generator)
        share = torch.rand(POLICIES, 1, generator=self.generator).to(mean)
        room = mean + moves - share * guardrail.sigmas * moves.square().mean(0).sqrt()
        return -room[:, None] - (0 if guardrail.by_person is None else guardrail.by_person)

    @cached_property
    def probabilities(self) -> Tensor:
        """Every contender's, (n_contenders, n_targets, n_arms): single arms, and then policies."""
        stakes, n_arms = self.stakes, len(self.stakes.single)
        promise = self.wins.where(stakes.single, -1)
        if stakes.status_quo is not None and stakes.single[stakes.status_quo]:
            promise[stakes.status_quo] = math.inf
        arms = promise.topk(min(MOST_ARMS, int(stakes.single.sum()))).indices
        single = torch.nn.functional.one_hot(arms, n_arms).to(promise)
        single = single[:, None].expand(-1, len(self.weight), -1)
        return torch.cat([single, self.policies[0]]) if stakes.mixes else single

    def leader(self, besides: int) -> Tensor:
        """The arm with the largest expected share of the final choice."""
        share = self.weight @ self.policies[0].sum(0) if self.stakes.mixes else self.wins.clone()
        share[besides] = -math.inf
        return share.argmax()
