"""Limits on an allocation, and the projection onto them that every allocator shares."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import numpy as np
import torch
from scipy.optimize import fmin_l_bfgs_b
from threadpoolctl import ThreadpoolController
from torch import Tensor

from ax_rho.limits.prices import newton_prices
from ax_rho.linalg import block_elements, by_columns, by_row_blocks, exp_in_place, row_softmax
from ax_rho.models.belief import Basis

# A limit counts as met within this share of the range of its values.
FEASIBLE_WITHIN = 1e-6
MAX_CUTS = 40
MAX_BINDING = 24
SHOWN_ALIKE = 4
# Newton's method holds every limit's value for every unit and arm.
NEWTON_LIMITS, NEWTON_NUMBERS = 16, 32_000_000
# Where prices depend on the arm alone, the other method's steps are very cheap.
NEWTON_NUMBERS_BY_ARM = 1_000_000
# Each cut of a chance constraint is this much stricter than exact, so that a few suffice.
CUT_MARGIN = 0.02
# Very sharp scores can stall the dual solver; they are then flattened until it succeeds.
TEMPERS = (1.0, 0.2, 0.02, 0.0)
# The most that a limit's price may be, over the range of its values. Limits that cannot be met
# drive their prices to the first instead of to infinity; one that may yield stops at the second.
DEAREST, DEAREST_YIELDING = 1e6, 30.0

# Exponentials of scores serve until prices have moved this far; then some might have underflowed.
WIDEST_EXPONENT = 200.0

# From prices to the mean over units of log(sum(exp(priced scores))), and what that allocation uses.
Dual = Callable[[np.ndarray], tuple[float, np.ndarray]]

_thread_pools = cache(ThreadpoolController)


class InfeasibleLimits(ValueError):
    """No allocation meets all the limits. The message names each limit in the conflict."""


@dataclass(frozen=True)
class MeanLimit:
    """The mean over a group's units of their assigned `values` is at most `bound`."""

    name: str
    values: Tensor  # (n_arms,) or (n_units, n_arms)
    bound: float
    group: int = 0
    slack: float = 0.0  # held back from the bound for rounding
    to_stated: float = 1.0  # turns a mean of `values` into the terms in which users stated it
    coefficients: Tensor | None = None  # (n_arms, n_columns), where values are linear in a row
    basis: Basis | None = None  # of those columns
    source: str = ""  # the option that this limit shares with others, such as one `Share`
    yields: bool = False  # if it cannot be met, it is come near to


class ChanceLimit(Protocol):
    """A confidence bound on a batch's mean, which is convex in the probabilities.

    Its methods take what `by_person` makes of a design, each row's share of the units, and the
    rows' probabilities.
    """

    def by_person(self, design: Tensor) -> Tensor | None:
        """The part of the bound, (n_rows, n_arms), that varies by row."""

    def cut(
        self, by_person: Tensor | None, weight: Tensor, probabilities: Tensor
    ) -> MeanLimit | None:
        """The tangent limit at an allocation that breaks this one; None if it holds."""

    def tangent(self, by_person: Tensor | None, shares: Tensor) -> MeanLimit:
        """The tangent limit where the arms have these `shares`."""


class FeasibleSet:
    """The allocations `reserved + (1 - sum reserved) * softmax` that meet some limits.

    Projection in relative entropy only charges a price for each limit, so a policy stays in
    closed form. Prices are kept from one projection to start the next.

    Args:
        weight: Each unit's share of all units, (n_units,).
        members: 0/1 membership of the groups, (n_units, n_groups). Guardrails bind group 0.
        reserved: Probability set aside, (n_units or 1, n_arms).
        open_arms: Where the rest may go, (n_units or 1, n_arms); None is everywhere.
        limits: Linear ones.
        guardrails: Convex ones.
        by_person: Each guardrail's, if they are at hand.
        explain: The error's text, given this set after a projection has failed.
    """

    def __init__(
        self,
        design: Tensor,
        weight: Tensor,
        members: Tensor,
        reserved: Tensor,
        open_arms: Tensor | None,
        limits: Sequence[MeanLimit] = (),
        guardrails: Sequence[ChanceLimit] = (),
        explain: Callable[["FeasibleSet"], str] | None = None,
        by_person: Sequence[Tensor | None] | None = None,
    ) -> None:
        self.by_person = by_person or [guardrail.by_person(design) for guardrail in guardrails]
        self.design, self.weight, self.members = design, weight, members
        self.reserved, self.open_arms = reserved, open_arms
        self.free = (1 - reserved.sum(-1, keepdim=True)).clamp_min(0)
        self.free_weight = weight * self.free[:, 0]
        self.stated, self.guardrails = tuple(limits), tuple(guardrails)
        self.temper, self.explain = 1.0, explain
        self.unmet: list[tuple[MeanLimit, float]] = []  # and their prices, if a projection failed
        self.last: tuple[Tensor, Tensor] | None = None  # Newton's last scores and their softmax
        self._use(self.stated, np.zeros(len(limits)))

    def _use(self, limits: Sequence[MeanLimit], prices: np.ndarray) -> None:
        self.limits, self.prices = tuple(limits), prices
        if not limits:
            return
        self.dense = {j: by_columns(x.values) for j, x in enumerate(limits) if x.values.dim() == 2}
        blank = self.reserved.new_zeros(self.reserved.shape[-1])
        self.table = torch.stack([blank if x.values.dim() == 2 else x.values for x in limits])
        self.group = torch.tensor([limit.group for limit in limits], device=blank.device)
        self.weighted_members = (self.members * self.weight[:, None]).T.contiguous()
        self.mass = self.weighted_members.sum(-1)[self.group].cpu().numpy()
        self.bounds = np.array([limit.bound - limit.slack for limit in limits])
        self.yields = np.array([limit.yields for limit in limits])
        ranges = (self.table.amax(-1) - self.table.amin(-1)).cpu().numpy()
        for j, values in self.dense.items():
            ranges[j] = float((values.amax(-1) - values.amin(-1)).mean())
        # Where all arms are alike, only rounding in the bound itself is forgiven.
        self.ranges = np.maximum(ranges, 1e-6 * np.abs(self.bounds) + 1e-150)
        self.scale = 1 / (self.ranges * np.sqrt(self.mass))
        shape = len(self.weight), len(blank)
        self.room = (self.bounds - self.usage(self.reserved.expand(shape))) * self.mass
        self.is_by_arm = not self.dense and bool((self.members[:, self.group.unique()] == 1).all())
        most = NEWTON_NUMBERS_BY_ARM if self.is_by_arm else NEWTON_NUMBERS
        small = len(limits) <= NEWTON_LIMITS and len(limits) * math.prod(shape) <= most
        self.suits_newton = small and not self.yields.any()
        vars(self).pop("stacked", None)

    @cached_property
    def stacked(self) -> Tensor:
        """Every limit's scaled values, (n_limits, n_arms, n_units)."""
        stacked = self.table.new_empty(*self.table.shape, len(self.weight))
        for j, (limit, scale) in enumerate(zip(self.limits, self.scale.tolist(), strict=True)):
            values = torch.atleast_2d(self.dense.get(j, limit.values)).T
            torch.mul(values, self.members[:, limit.group] * scale, out=stacked[j])
        return stacked

    def values_of(self, limit: MeanLimit) -> Tensor:
        """(n_units, n_arms), and 0 outside the limit's group."""
        return limit.values * self.members[:, limit.group, None]

    def usage(self, probabilities: Tensor) -> np.ndarray:
        """Each limit's mean value under an allocation (n_units, n_arms)."""
        total = ((self.weighted_members @ probabilities)[self.group] * self.table).sum(-1)
        for j, values in self.dense.items():
            by_unit = by_row_blocks(_row_products, len(self.table.T), probabilities, values)
            total[j] = self.weighted_members[self.limits[j].group] @ by_unit[:, 0]
        return total.cpu().numpy() / self.mass

    def _priced(self, scores: Tensor, prices: np.ndarray, out: Tensor | None = None) -> Tensor:
        charges = self.table * scores.new_tensor(prices)[:, None]
        by_group = charges.new_zeros(self.members.shape[1], charges.shape[1])
        priced = torch.addmm(
            scores, self.members, by_group.index_add_(0, self.group, charges), alpha=-1, out=out
        )
        for j, values in self.dense.items():
            priced.addcmul_(self.members[:, self.limits[j].group, None], values, value=-prices[j])
        return priced

    def _fill(self, shares: Tensor) -> Tensor:
        return shares.mul_(self.free).add_(self.reserved)

    def _project_linear(self, scores: Tensor, tolerance: float) -> Tensor | None:
        if not self.limits:
            return self._fill(row_softmax(scores))
        if self.suits_newton and (found := self._by_newton(scores, tolerance)) is not None:
            self.prices, probabilities = found
            return probabilities
        self.prices, probabilities = self._by_descent(scores, tolerance)
        excess = (self.usage(probabilities) - self.bounds) / self.ranges * ~self.yields
        if excess.max() > max(FEASIBLE_WITHIN, 10 * tolerance / np.sqrt(self.mass.min())):
            cost = self.prices * self.ranges
            at_fault = ((excess > FEASIBLE_WITHIN) | (cost > 1e-4 * cost.max())) & ~self.yields
            self.unmet = [(self.limits[j], self.prices[j]) for j in np.flatnonzero(at_fault)]
            self.prices = np.zeros_like(self.prices)
            return None
        return probabilities

    def _by_newton(self, scores: Tensor, tolerance: float) -> tuple[np.ndarray, Tensor] | None:
        scores = scores.mT.contiguous()
        room, start = self.room * self.scale, self.prices / self.scale
        last, self.last = self.last, None
        found = newton_prices(scores, self.stacked, self.free_weight, room, start, last, tolerance)
        if found is None:
            return None
        self.last = scores, found[1]
        shares = found[1].mT.clone(memory_format=torch.contiguous_format)
        return found[0] * self.scale, self._fill(shares)

    def _by_descent(self, scores: Tensor, tolerance: float) -> tuple[np.ndarray, Tensor]:
        """L-BFGS on the dual: more steps than Newton's, but for any number of units and limits."""
        evaluate = self._dual_by_arm(scores) if self.is_by_arm else self._dual(scores)

        def dual(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, used = evaluate(point * self.scale)
            return value + point * self.scale @ self.room, (self.room - used) * self.scale

        cap = np.where(self.yields, DEAREST_YIELDING, DEAREST) * np.sqrt(self.mass)
        # SciPy's idle BLAS threads would spin on the cores that torch needs.
        with _thread_pools().limit(limits=1, user_api="blas"):
            point, _, _ = fmin_l_bfgs_b(
                dual,
                np.minimum(self.prices / self.scale, cap),
                bounds=[(0, most) for most in cap],
                pgtol=tolerance,
                factr=0,
                maxfun=500,
                maxls=50,
            )
        prices = point * self.scale
        return prices, self._fill(_softmax_in_place(self._priced(scores, prices)))

    def _dual(self, scores: Tensor) -> Dual:
        shares = torch.empty_like(scores := by_columns(scores))

        def evaluate(prices: np.ndarray) -> tuple[float, np.ndarray]:
            top = self._priced(scores, prices, shares).amax(-1, keepdim=True)
            total = exp_in_place(shares.sub_(top)).sum(-1, True)
            used = self.usage(shares.mul_(self.free / total)) * self.mass
            return float(self.free_weight @ total.log_().add_(top)[:, 0]), used

        return evaluate

    def _dual_by_arm(self, scores: Tensor) -> Dual:
        """Where a price depends on the arm alone, it multiplies a column of `exp(scores)`, and a
        step takes two products of that table with a vector."""
        held: list[Tensor] = []

        def evaluate(prices: np.ndarray) -> tuple[float, np.ndarray]:
            charges = scores.new_tensor(prices) @ self.table
            if not held or (charges - held[0]).abs().max() > WIDEST_EXPONENT:
                held.clear()
                top = (priced := scores - charges).amax(-1)
                held.extend([charges, top, priced.sub_(top[:, None]).exp_()])
            base, top, weights = held
            total = weights @ (factor := (base - charges).exp())
            shares = (self.free_weight / total) @ weights * factor
            return float(self.free_weight @ (total.log() + top)), (
                self.table @ shares
            ).cpu().numpy()

        return evaluate

    def _project_guarded(self, scores: Tensor, tolerance: float) -> Tensor | None:
        """Cutting planes: a chance constraint is convex, so tangents close in on it."""
        if self.open_arms is not None:
            scores = scores.masked_fill(~self.open_arms, -math.inf)
        for _ in range(MAX_CUTS):
            probabilities = self._project_linear(scores, tolerance)
            if probabilities is None or not self.guardrails:
                return probabilities
            weight = self.weight * self.members[:, 0]
            pairs = zip(self.guardrails, self.by_person, strict=True)
            found = (g.cut(columns, weight / weight.sum(), probabilities) for g, columns in pairs)
            cuts = [cut for cut in found if cut is not None]
            if not cuts:
                return probabilities
            kept = [j for j, price in enumerate(self.prices) if price > 0 or j < len(self.stated)]
            prices = np.concatenate([self.prices[kept], np.zeros(len(cuts))])
            self._use([*(self.limits[j] for j in kept), *cuts], prices)
            self.unmet = [(cut, 0.0) for cut in cuts]
        return None

    def try_project(self, scores: Tensor, tolerance: float = 1e-9) -> Tensor | None:
        """The allocation within the limits nearest to `softmax(scores)`; None if there is none."""
        for self.temper in TEMPERS:
            tempered = scores if self.temper == 1 else scores * self.temper
            probabilities = self._project_guarded(tempered, tolerance)
            if probabilities is not None or not scores.any():
                return probabilities
        return None

    def project(self, scores: Tensor, tolerance: float = 1e-9) -> Tensor:
        """As `try_project`, but names the limits at fault and their nearest feasible bounds."""
        probabilities = self.try_project(scores, tolerance)
        if probabilities is None:
            raise InfeasibleLimits(self.why_it_failed())
        return probabilities

    def why_it_failed(self) -> str:
        return self.explain(self) if self.explain else listed(self.unmet)

    def resume(self, prices: Mapping[str, float], shares: Tensor) -> None:
        """Start from the answer to a problem much like this: its prices by name, and its shares."""
        pairs = zip(self.guardrails, self.by_person, strict=True)
        cuts = (guardrail.tangent(by_person, shares) for guardrail, by_person in pairs)
        limits = [*self.stated, *(cut for cut in cuts if prices.get(cut.name))]
        self._use(limits, np.array([prices.get(limit.name, 0.0) for limit in limits]))

    def maximise(self, values: Tensor, sharpness: float = 1e3) -> tuple[Tensor | None, float]:
        """Nearly the allocation with the largest mean of `values`, and the scale put on them.

        The scale grows by steps, from 1; or, with prices to resume from, from as high as the number
        of units keeps the problem smooth.
        """
        top = values.amax(-1, keepdim=True)
        spread = float((top[:, 0] - values.amin(-1)).mean()) or 1.0
        centred, scale = by_columns((values - top) / spread), 1.0
        while self.prices.any() and scale < min(sharpness, len(values) / 100):
            scale *= 10
        self.prices = self.prices * scale / spread
        probabilities = self.try_project(centred * scale)
        while scale < sharpness and probabilities is not None:
            scale *= 10
            self.prices, self.last = self.prices * 10, None
            probabilities = self.try_project(centred * scale)
        return None if probabilities is None else probabilities.contiguous(), scale / spread

    def charges(self) -> Tensor:
        """What the last projection subtracted from each score, (n_units, n_arms)."""
        zero = self.weight.new_zeros(len(self.weight), self.reserved.shape[-1])
        return -self._priced(zero, self.prices) if self.limits else zero

    def binding_values(self) -> Tensor:
        """Values (n_binding, n_units, n_arms) of the dearest limits in the last projection."""
        cost = self.prices * self.ranges if self.limits else self.prices
        binding = [self.limits[j] for j in np.argsort(-cost)[:MAX_BINDING] if cost[j] > 0]
        none = self.weight.new_zeros(0, len(self.weight), self.reserved.shape[-1])
        return torch.stack([self.values_of(limit) for limit in binding]) if binding else none

    def with_limits(self, limits: Sequence[MeanLimit]) -> "FeasibleSet":
        """The same units and floors under other linear limits, and no guardrail."""
        arguments = self.design, self.weight, self.members, self.reserved, self.open_arms
        return FeasibleSet(*arguments, limits)


def _row_products(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _softmax_in_place(scores: Tensor) -> Tensor:
    for rows in scores.split(max(1, block_elements(scores.device) // scores.shape[-1])):
        rows.copy_(row_softmax(rows))
    return scores


def listed(unmet: Iterable[tuple[MeanLimit, float]], others: Iterable[str] = ()) -> str:
    """A sentence that names limits. Of the many that one option can make, it shows a few."""
    by_source: dict[str, dict[str, None]] = {}
    for limit, _ in unmet:
        by_source.setdefault(limit.source or limit.name, {})[limit.name] = None
    names = []
    for source, alike in by_source.items():
        names += list(alike)[:SHOWN_ALIKE]
        if len(alike) > SHOWN_ALIKE:
            names[-1] += f" and {len(alike) - SHOWN_ALIKE:,} more from {source}"
    return f"These limits cannot be met together: {'; '.join(dict.fromkeys([*names, *others]))}."
