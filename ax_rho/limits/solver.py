"""The one solver: some people's probabilities nearest to their scores, within all the limits.

It serves a part of a batch, a whole batch as the only part, and the final decision. A limit on a
mean is one on a total, so what earlier parts left unused passes on to the next. A guardrail's bound
for the whole is at most the sum of its bounds for the parts, so the same serves there.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ax_rho.data.arms import Arms
from ax_rho.data.people import People
from ax_rho.data.settings import Share
from ax_rho.limits.budgets import Budget, HardLimits, harden, on_rows
from ax_rho.limits.fewer_rows import evenly_spaced, kinds_of
from ax_rho.limits.guardrails import Guardrail
from ax_rho.limits.projection import CUT_MARGIN, FeasibleSet, InfeasibleLimits, MeanLimit, listed
from ax_rho.limits.shares import (
    THIS_BATCH,
    Causes,
    Floor,
    Prices,
    feasible_set,
    only_where_possible,
    share_limits,
)

# Any people's scores (n_rows, n_arms), without the prices of the budgets that are named.
Score = Callable[[People, Collection[str]], Tensor]

# Where a share has to yield, scores are first cut to this range, so that its price can rule them.
SCORE_RANGE = 15.0
# The search for the least surcharge under which a plan passes its own check tries this many, and
# is content to leave this part of what the check adds unused.
MOST_CHECKS, NEAR_ENOUGH = 6, 0.3
# A decision for many people is made for about this many first. That finds the surcharges, and the
# prices to start from.
SAMPLED_ROWS = 4000


@dataclass(frozen=True)
class Limits:
    """All that some people's allocation must keep. What follows from that is worked out on demand.

    Attributes:
        people: Each limited to the arms that it may get.
        arms: The experiment's.
        reserve: What is set aside for everyone.
        causes: Why arms are barred, for the message of a conflict.
        budgets: Totals that the drawn arms must never pass.
        allowances: The most of each budget that these people may use.
        shares: As the user stated them.
        floor: A share to add to the reserve, spread as evenly as the limits allow.
        guardrails: Bounds that must hold.
        watched: Bounds that must only not be shown to break.
        steps: The most that may go to some arms, of the people who have a choice.
        unprotected: (n_arms,) the arms for which no guardrail vouches, if there are guardrails.
        spare: For a part of a batch: by limit, the total that the earlier parts left unused.
        rounded: Whether arms will be drawn for these rows, so that limits need slack.
        blind: Whether people who differ in their features alone are all to be treated alike.
        gives_way: Whether steps, the floor and the status quo's exact share yield to the rest. So
            do a part's `shares`, for which later parts make up.
    """

    people: People
    arms: Arms
    reserve: Floor
    causes: Causes
    budgets: Sequence[Budget] = ()
    allowances: Sequence[float] = ()
    shares: Sequence[Share] = ()
    floor: float | None = None
    guardrails: Sequence[Guardrail] = ()
    watched: Sequence[Guardrail] = ()
    steps: Sequence[MeanLimit] = ()
    unprotected: Tensor | None = None
    spare: Mapping[str, float] | None = None
    rounded: bool = True
    blind: bool = False
    gives_way: bool = False

    @cached_property
    def n_units(self) -> float:
        return float(self.people.size.sum())

    @cached_property
    def departures(self) -> list[Tensor | None]:
        """Each guardrail's `by_person`."""
        return [guardrail.by_person(self.people.design) for guardrail in self.guardrails]

    @property
    def by_person(self) -> list[Tensor | None]:
        """The same for the `bounds`."""
        return [None] * len(self.guardrails) if self.blind else self.departures

    @cached_property
    def excesses(self) -> list[Tensor]:
        """A guardrail holds for the drawn arms too, so the draw is balanced on these."""
        pairs = zip(self.guardrails, self.departures, strict=True)
        return [guardrail.values(by_person, self.people.size) for guardrail, by_person in pairs]

    @cached_property
    def hard(self) -> HardLimits:
        given = self.budgets, self.allowances, self.people, self.excesses
        return harden(*given, rounded=self.rounded)

    @cached_property
    def rows(self) -> People:
        """The people less the arms that leave no room to round; one row if they are all alike."""
        rows = self.people.limited_to(self.hard.allowed)
        if not (self.blind or rows.alike):
            return rows
        return replace(
            rows.take(torch.arange(1), self.n_units), design=rows.mean(rows.design)[None]
        )

    @cached_property
    def _weight(self) -> Tensor:
        return self.rows.size / self.rows.size.sum()

    @cached_property
    def _zeros(self) -> Tensor:
        return self._weight.new_zeros(()).expand(len(self.rows), len(self.arms))

    @cached_property
    def bounds(self) -> list[Guardrail]:
        """The guardrails, with the slack that the draw needs and the earlier parts left."""
        bounds = []
        given = zip(self.guardrails, self.departures, self.hard.extra_slack, strict=True)
        for guardrail, departures, slack in given:
            if self.blind:
                guardrail = guardrail.for_all(departures, self.people.size / self.n_units)
            if self.spare is not None:
                # A few units cannot make up for a whole draw's luck; the rest is carried on.
                room = max(-float(guardrail.by_arm()[1].min()), 0.0)
                slack = min(slack - self.spare.get(guardrail.name, 0) / self.n_units, room / 2)
            bounds.append(replace(guardrail, slack=slack))
        return bounds

    @cached_property
    def widened_steps(self) -> list[MeanLimit]:
        """The steps, on top of those people who have no other arm to go to."""
        steps = []
        for step in () if self.gives_way and self.spare is None else self.steps:
            values = step.values.to(self._weight)
            forced = self.rows.mean(values.where(self.rows.allowed, 1).amin(-1, keepdim=True))
            bound = step.bound + (1 - step.bound) * float(forced)
            steps.append(replace(step, values=values, bound=bound))
        return steps

    @cached_property
    def _stated(self) -> list[MeanLimit]:
        return [*share_limits(self.arms, self.shares, self.rows), *self.widened_steps]

    @cached_property
    def _carried(self) -> FeasibleSet:
        return feasible_set(self.rows, self.reserve, self._stated)

    @cached_property
    def _soft(self) -> list[MeanLimit]:
        """The limits on shares, which hold for the probabilities and not for the draw."""
        if self.spare is None or not self._stated:
            return self._stated
        sizes = (self._carried.mass * self.n_units).tolist()
        return [
            replace(limit, slack=-self.spare.get(limit.name, 0) / size, yields=self.gives_way)
            for limit, size in zip(self._stated, sizes, strict=True)
        ]

    def _set(
        self, reserve: Floor, bounds: Sequence[Guardrail], *, few: bool = False
    ) -> FeasibleSet:
        """With `few`, one row stands for all those whom no limit tells apart."""
        rows, limits, by_person = self.rows, [*self.hard.limits, *self._soft], self.by_person
        if few and self._is_even:
            pairs = zip(bounds, by_person, strict=True)
            bounds = [bound.for_all(departures, self._weight) for bound, departures in pairs]
            rows, by_person = rows.take(torch.arange(1)), [None] * len(bounds)
        elif few:
            rows, by_person = self._by_kind
            limits = [*on_rows(self.hard, rows), *self._soft]
        if (share := self.reserve.control_share) is not None and reserve.control_share is None:
            is_control = torch.arange(len(self.arms)) == reserve.control
            limits.append(MeanLimit("control_share", is_control.to(rows.size), share, yields=True))
        causes = self.causes.with_barred(self.hard.barred)
        return feasible_set(rows, reserve, limits, bounds, causes=causes, by_person=by_person)

    @cached_property
    def _by_kind(self) -> tuple[People, list[Tensor | None]]:
        """A row for each kind of people, and the mean of its `by_person`."""
        rows, kind = replace(self.rows, design=self.rows.design[:, :1]), kinds_of(self.rows)
        tables = self.by_person
        means = [x if x is None else replace(rows, design=x).merged(kind).design for x in tables]
        return rows.merged(kind), means

    @cached_property
    def _is_even(self) -> bool:
        """Whether the same probabilities can serve every row."""
        limits = [*self.hard.limits, *self._soft]
        by_row = any(limit.group != THIS_BATCH or limit.values.dim() == 2 for limit in limits)
        return self.rows.allowed.dim() == 1 and not by_row

    @property
    def _is_free(self) -> bool:
        tied = self.hard.limits or self._soft or self.guardrails
        return not tied and self.reserve.control_share is None

    def _most_even(self, reserve: Floor) -> Tensor | None:
        feasible = self._set(reserve, self.bounds, few=True)
        found = feasible.try_project(self._zeros[: len(feasible.weight)].clone())
        return None if found is None else feasible.weight @ found

    @cached_property
    def _unfloored(self) -> Floor:
        """The reserve, or as much of it as the limits afford if it gives way."""
        reserve = self.reserve
        if not self.gives_way:
            return reserve
        bare = replace(reserve, floor=0 * reserve.floor)
        at_least = bare.floor.index_fill(0, torch.tensor(bare.control), bare.control_share or 0)
        affordable = (r for r in (reserve, bare) if self._most_even(r) is not None)
        return next(affordable, Floor(at_least, reserve.control))

    @cached_property
    def even(self) -> Tensor | None:
        """The most even shares (n_arms,) that keep the limits; None if nothing does."""
        if self._barring_control():
            return None
        if not self._is_free:
            return self._most_even(self._unfloored)
        offered = torch.atleast_2d(self.rows.allowed).any(0).double()
        return offered / offered.sum()

    def _barring_control(self) -> list[str]:
        """The budgets that leave a whole batch no room for the status quo's stated share."""
        if self.reserve.control_share is None or self.spare is not None:
            return []
        barred = self.hard.barred.items()
        return [name for name, arms in barred if arms[..., self.reserve.control].any()]

    @cached_property
    def set_aside(self) -> Floor:
        """The reserve with its floor, or with a hundredth of that if the limits afford no more."""
        reserve = self._unfloored
        if self.floor is None or self.even is None:
            return reserve
        shares = self.even.cpu().clone()
        if reserve.control_share is not None:
            shares[reserve.control] = 0
        shares *= (1 - reserve.floor.sum()) / shares.sum().clamp_min(1e-300)
        parts = self.floor, self.floor / 100
        floored = (replace(reserve, floor=reserve.floor + part * shares) for part in parts)
        # Limits within groups or on unit costs may not afford the same floor for everyone.
        sure = self._is_even or self._is_free
        return next((r for r in floored if sure or self._most_even(r) is not None), reserve)

    def feasible(self, bounds: Sequence[Guardrail] | None = None) -> FeasibleSet:
        """The allocations for `rows`, under the guardrails as they stand or other `bounds`."""
        return self._set(self.set_aside, self.bounds if bounds is None else bounds)

    def conflict(self) -> InfeasibleLimits:
        """The error for limits that cannot be met."""
        if names := self._barring_control():
            return InfeasibleLimits(listed((), [*names, self.causes.control_share]))
        feasible = self.feasible()
        feasible.try_project(self._zeros.clone())
        return InfeasibleLimits(feasible.why_it_failed())

    def solved(
        self, score: Score, *, scores: Tensor | None = None, sharpness: float | None = None
    ) -> "Solution | None":
        """The allocation nearest to `softmax(score)`; None if none keeps the limits.

        Args:
            score: For any people, since a guardrail tries the answer on the logged ones.
            scores: Those of `rows`, if they are at hand.
            sharpness: To seek the highest mean score instead; see `FeasibleSet.maximise`.
        """
        if self._barring_control():
            return None
        unpriced = [budget.name for budget in self.hard.budgets]
        scores = score(self.rows, unpriced) if scores is None else scores
        score = _remembering(score)
        if self.gives_way and self.spare is not None:
            top = scores.where(self.rows.allowed, -torch.inf).amax(-1, keepdim=True)
            scores = (scores - top).clamp_min(-SCORE_RANGE)

        def attempt(bounds: Sequence[Guardrail], like: Solution | None = None) -> Solution | None:
            feasible = self.feasible(bounds)
            if like is not None:
                feasible.resume(like.unscaled_prices, like.shares)
            if sharpness is None:
                probabilities, scale = feasible.try_project(scores), 1.0
            else:
                probabilities, scale = feasible.maximise(scores, sharpness)
            if probabilities is None:
                return None
            return Solution(self, bounds, feasible, probabilities, scale, score)

        first = None
        if sharpness and (rough := self._on_a_sample(score, scores)) is not None:
            pairs = zip(self.bounds, rough.bounds, strict=True)
            first = attempt([replace(ours, surcharge=its.surcharge) for ours, its in pairs], rough)
        if (first := first or attempt(self.bounds)) is None or first.is_shown_to_break():
            return None
        if first.miss <= 0:
            return first

        latest = first

        def surcharged(multiple: float) -> Solution | None:
            nonlocal latest
            pairs = zip(self.bounds, first.added, strict=True)
            raised = [bound.raised(multiple * added, first.shares) for bound, added in pairs]
            latest = (found := attempt(raised, latest)) or latest
            return found

        return _least_that_passes(surcharged)

    def _on_a_sample(self, score: Score, scores: Tensor) -> "Solution | None":
        """Roughly the highest mean score for some of the rows; None if they are few anyway."""
        if (stride := len(scores) // SAMPLED_ROWS) < 4:
            return None
        some = evenly_spaced(self.people, scores, stride)
        few = replace(self, people=self.people.take(some, self.n_units), rounded=False)
        return few.solved(score, scores=scores[some], sharpness=SAMPLED_ROWS / 4)


def _remembering(score: Score) -> Score:
    """Each attempt is checked on the same logged people, whose scores may be dear."""
    known: dict[Tensor, Tensor] = {}  # Tensors are keys by identity.

    def remembered(people: People, unpriced: Collection[str]) -> Tensor:
        if people.design not in known:
            known[people.design] = score(people, unpriced)
        return known[people.design]

    return remembered


def _least_that_passes(surcharged: Callable[[float], "Solution | None"]) -> "Solution | None":
    """A plan that fails its check is made again under a multiple of what the check added.

    That moves its people, and so calls for a new check. The multiple is found by bisection.
    """
    low, high, multiple, best = 0.0, math.inf, 1 + NEAR_ENOUGH / 2, None
    for _ in range(MOST_CHECKS):
        found = surcharged(multiple)
        if found is not None and found.miss > 0:
            low = multiple
        else:
            high, best = multiple, found or best
        if found is not None and -found.leeway <= found.miss <= 0:
            break
        multiple = min(2 * multiple, (low + high) / 2)
    return best


@dataclass(frozen=True)
class Solution:
    """Probabilities (n_rows, n_arms) for the `rows` of some limits, which they keep.

    Attributes:
        limits: Those that held in the end.
        bounds: Their guardrails, with the surcharges under which this was solved.
        feasible: With the prices that give the probabilities.
        probabilities: One row if the people are all alike.
        scale: What the scores were multiplied by.
        score: Gives any people's.
    """

    limits: Limits
    bounds: Sequence[Guardrail]
    feasible: FeasibleSet
    probabilities: Tensor
    scale: float
    score: Score

    @cached_property
    def prices(self) -> Prices:
        names = [budget.name for budget in self.limits.budgets]
        return Prices.of(self.feasible, list(self.limits.rows.groups), names)

    @property
    def unscaled_prices(self) -> dict[str, float]:
        """By name, on the scores as they were given. A guardrail's is the sum over its tangents."""
        found: dict[str, float] = {}
        for limit, price in zip(self.feasible.limits, self.feasible.prices.tolist(), strict=True):
            found[limit.name] = found.get(limit.name, 0.0) + price / self.scale
        return found

    @cached_property
    def shares(self) -> Tensor:
        return self.limits.rows.mean(self.probabilities)

    def rule(self, others: People) -> Tensor:
        """The same allocation for any other people."""
        limits = self.limits
        others = only_where_possible(others, torch.atleast_2d(limits.rows.allowed).any(0))
        scores = self.scale * self.score(others, [budget.name for budget in limits.hard.budgets])
        scores = self.prices.charged(scores, others, limits.budgets, ())
        return feasible_set(others, limits.set_aside).project(scores)

    def _interval(self, bound: Guardrail, by_person: Tensor | None) -> tuple[float, float]:
        return bound.interval(by_person, self.feasible.weight, self.probabilities)

    def _check(self, bound: Guardrail) -> tuple[float, float]:
        return bound.check(self.rule, self.limits.rows, self.probabilities)

    @cached_property
    def added(self) -> list[float]:
        """To each guardrail's bound by its check."""
        return [self._check(bound)[1] for bound in self.limits.bounds]

    @cached_property
    def guardrails(self) -> list[Guardrail]:
        """As checked for this allocation. Where there is no log, an earlier check stands."""
        pairs = zip(self.limits.bounds, self.added, strict=True)
        return [b if b.log is None else b.raised(added, self.shares) for b, added in pairs]

    @cached_property
    def miss(self) -> float:
        """The most by which a checked bound is past its limit."""
        pairs = zip(self.guardrails, self.limits.by_person, strict=True)
        return max((self._interval(*pair)[1] for pair in pairs), default=0.0)

    @property
    def leeway(self) -> float:
        """How far within its limit a bound may be and still count as tight, as tangents go."""
        pairs = zip(self.limits.bounds, self.added, strict=True)
        return max(NEAR_ENOUGH * added + CUT_MARGIN * b.margin(self.shares) for b, added in pairs)

    def is_shown_to_break(self) -> bool:
        """Any of the bounds that are watched."""
        design = self.limits.rows.design
        return any(
            self._interval(bound, bound.by_person(design))[0] + self._check(bound)[0] > 0
            for bound in self.limits.watched
        )

    @property
    def unprotected_share(self) -> float:
        """The share of the people for whom the evidence does not vouch."""
        if (arms := self.limits.unprotected) is None:
            return 0.0
        share = round(float(self.shares.cpu()[arms].sum()), 7)
        return share or float(
            not self.limits.guardrails
        )  # Then it is the status quo that is in doubt.

    def spare(self, arm: Tensor) -> dict[str, float]:
        """By limit, the total that the parts so far leave unused, once `arm` (n_rows,) is drawn."""
        limits, n_units = self.limits, self.limits.n_units
        left: dict[str, float] = {}
        if stated := limits._stated:
            used, sizes = limits._carried.usage(self.probabilities), limits._carried.mass * n_units
            for limit, use, size in zip(stated, used.tolist(), sizes.tolist(), strict=True):
                left[limit.name] = (limit.bound - use) * size
        for bound, by_person in zip(self.guardrails, limits.by_person, strict=True):
            drawn = torch.nn.functional.one_hot(arm, len(limits.arms)).to(self.probabilities)
            most = bound.interval(by_person, limits.people.size / n_units, drawn)[1]
            left[bound.name] = (bound.slack - most) * n_units
        before = limits.spare or {}
        return {**before, **{name: before.get(name, 0.0) + total for name, total in left.items()}}


def first_that_fits(ways: Sequence[Limits]) -> Sequence[Limits]:
    """The `ways` from the first that can be met on.

    Raises:
        InfeasibleLimits: For the last, if none can.
    """
    for position, limits in enumerate(ways):
        if limits.even is not None:
            return ways[position:]
    raise ways[-1].conflict()


def solve(ways: Iterable[Limits], score: Score, preface: str = "") -> Solution:
    """The answer under the first of the `ways` that has one.

    Raises:
        InfeasibleLimits: For the last, if none has. Its message begins with `preface`.
    """
    for limits in ways:
        if (found := limits.solved(score)) is not None:
            return found
    raise InfeasibleLimits(f"{preface} {limits.conflict()}".lstrip())
