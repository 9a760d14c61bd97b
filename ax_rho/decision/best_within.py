"""The best arm for each person, such that all of them together keep the constraints."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ax_rho.data.people import People
from ax_rho.data.snapshot import Snapshot
from ax_rho.inference.exposure import Rule
from ax_rho.limits.budgets import constraint_budgets, harden
from ax_rho.limits.guardrails import guardrails_for, logged_bounds, until_confirmed
from ax_rho.limits.logged_bound import LoggedBound
from ax_rho.limits.projection import ChanceLimit, InfeasibleLimits
from ax_rho.limits.shares import (
    Causes,
    Floor,
    Prices,
    feasible_set,
    only_where_possible,
    priced_rule,
)

# Only people whose best arms differ by about 1 / SHARPNESS of the usual gap are split at random.
SHARPNESS = 1e5


def confirmed_bounds(
    snapshot: Snapshot, value_of: Callable[[Tensor], Tensor], people: People
) -> list[LoggedBound]:
    """The log's bounds under which the choice for `people` is confirmed; none if no choice is."""
    with suppress(InfeasibleLimits):
        return BestWithin(snapshot, value_of(people.design), value_of, people).confirm()
    return []


def greedy(values: Tensor, people: People) -> Tensor:
    if people.mask is not None:
        values = values.where(people.allowed, -math.inf)
    distinct = values if values.stride(0) else values[:1]
    return distinct.max(-1).indices.expand(len(values)).contiguous()


class BestWithin:
    """The search for the best choice within the constraints. It holds the latest answer."""

    probabilities: Tensor
    balanced: list[Tensor] | None  # for the draw; None if everyone has the arm of highest value
    logged: Sequence[LoggedBound]
    offered: Tensor  # (n_arms,)
    charges: Callable[[People], Tensor] | None  # what the limits take off anyone's values

    def __init__(
        self,
        snapshot: Snapshot,
        values: Tensor,
        value_of: Callable[[Tensor], Tensor] | None,
        people: People,
    ) -> None:
        self.snapshot, self.people = snapshot, people
        self.value_of = value_of or (lambda design: people.mean(values).expand(len(design), -1))
        self.values, self.budgets = values, constraint_budgets(snapshot, people)
        self.guardrails, complete = guardrails_for(snapshot, people)
        if not complete:
            raise InfeasibleLimits("A constrained metric has no outcome yet.")

    def confirm(self) -> list[LoggedBound]:
        if not self.guardrails:
            self._solve(())
            return []
        self._bar_untested(logged_bounds(self.snapshot, self.guardrails) or ())
        found = until_confirmed(
            self.snapshot, self.guardrails, self.people, self._solve, advice=True
        )
        return [*self.logged, *found]

    def solve(self, logged: Sequence[LoggedBound]) -> None:
        if self.guardrails and not logged:
            raise InfeasibleLimits("The outcomes so far confirm no choice within the guardrails.")
        self._bar_untested(logged)
        self._solve(logged)

    def keeps_limits(self, chosen: Tensor) -> bool:
        """Whether probabilities (n_rows, n_arms) keep the budgets and the latest bounds."""
        people, weight = self.people, self.people.size / self.people.size.sum()
        over = [float(weight @ (chosen * b.values(people)).sum(-1)) - b.rate for b in self.budgets]
        bounds: list[ChanceLimit] = [*self.guardrails, *self.logged]
        return max(over + [bound.excess(people.design, weight, chosen) for bound in bounds]) <= 0

    def _bar_untested(self, logged: Sequence[LoggedBound]) -> None:
        for bound in logged:
            self.people = only_where_possible(self.people, ~bound.untested)

    def _solve(self, logged: Sequence[LoggedBound]) -> tuple[Tensor, Rule]:
        people, budgets, self.logged = self.people, self.budgets, logged
        offered, n_units = torch.atleast_2d(people.allowed).any(0), float(people.size.sum())

        def best_of(rows: People, values: Tensor) -> Tensor:
            arm = greedy(values, only_where_possible(rows, offered))
            return torch.zeros_like(values).scatter_(1, arm[:, None], 1.0)

        self.offered, self.charges = offered, None
        if self.keeps_limits(chosen := best_of(people, self.values)):
            self.probabilities, self.balanced = chosen, None
            return chosen, lambda rows: best_of(rows, self.value_of(rows.design))
        means = [guardrail.belief.predict(people.design) for guardrail in self.guardrails]
        hard = harden(budgets, [budget.allowance(n_units) for budget in budgets], people, means)
        held = zip(self.guardrails, hard.extra_slack, strict=True)
        bounds: list[ChanceLimit] = [
            *(replace(guardrail, slack=slack) for guardrail, slack in held),
            *logged,
        ]
        causes = Causes.of(self.snapshot, people).with_barred(hard.barred)
        people, reserve = people.limited_to(hard.allowed), Floor.none(len(self.snapshot.arms))
        feasible = feasible_set(people, reserve, hard.limits, bounds, causes=causes)
        self.probabilities, scale = feasible.maximise(self.values, SHARPNESS)
        self.balanced, scale = hard.balanced, scale / (feasible.temper or 1)
        prices = Prices.of(feasible, list(people.groups), [budget.name for budget in budgets])
        zeros = self.values.new_zeros(self.values.shape[-1])

        def charges(rows: People) -> Tensor:
            blank = 0 * rows.design[:, :1] + zeros
            return prices.charged(blank, rows, budgets, ()) / -(scale * (prices.temper or 1))

        self.offered, self.charges = torch.atleast_2d(people.allowed).any(0), charges
        rule = priced_rule(
            feasible, people, reserve, budgets, lambda rows: self.value_of(rows.design) * scale
        )
        return self.probabilities, rule
