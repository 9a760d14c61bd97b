"""The best arm for each person, such that all of them together keep the constraints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.data.people import People
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.bounds import budgets_of, guardrails_of, limits_on
from ax_rho.limits.guardrails import Guardrail
from ax_rho.limits.shares import only_where_possible
from ax_rho.limits.solver import Limits

# Only people whose best arms differ by about 1 / SHARPNESS of the usual gap are split at random.
SHARPNESS = 1e5

Standing = dict[str, tuple[float, float]]  # by constraint, the least and most of its excess


def greedy(values: Tensor, people: People) -> Tensor:
    if people.mask is not None:
        values = values.where(people.allowed, -math.inf)
    distinct = values if values.stride(0) else values[:1]
    return distinct.max(-1).indices.expand(len(values)).contiguous()


@dataclass(frozen=True)
class Within:
    """A choice for some people that keeps the constraints.

    Attributes:
        limits: The people, and their budgets.
        values: (n_rows, n_arms) what was maximised.
        probabilities: (n_rows, n_arms).
        guardrails: As checked for this choice. They hold no rows, so workers can take them.
        balanced: For the draw; None if everyone has the arm of highest value.
        charges: What the limits take off anyone's values; None if nothing.
    """

    limits: Limits
    values: Tensor
    probabilities: Tensor
    guardrails: Sequence[Guardrail]
    balanced: list[Tensor] | None = None
    charges: Callable[[People], Tensor] | None = None

    @property
    def offered(self) -> Tensor:
        """(n_arms,) the arms that anyone may get."""
        people = self.limits.people if self.balanced is None else self.limits.rows
        return torch.atleast_2d(people.allowed).any(0)

    def standing(self, chosen: Tensor | None = None) -> Standing:
        """Of this choice, or of other probabilities (n_rows, n_arms) much like it."""
        chosen, people = self.probabilities if chosen is None else chosen, self.limits.people
        weight, found = people.size / people.size.sum(), {}
        for budget in self.limits.budgets:
            excess = float(weight @ (chosen * budget.values(people)).sum(-1)) - budget.rate
            found[budget.name] = excess, excess
        for guardrail, by_person in zip(self.guardrails, self.limits.by_person, strict=True):
            found[guardrail.name] = guardrail.interval(by_person, weight, chosen)
        return found

    def keeps_limits(self, chosen: Tensor | None = None) -> bool:
        return all(most <= 0 for _, most in self.standing(chosen).values())


def standing(snapshot: Snapshot, people: People, probabilities: Tensor) -> Standing:
    """Of a choice that treats people alike. A constraint is kept if its most is 0 or less."""
    guardrails = guardrails_of(snapshot)
    limits = replace(
        limits_on(snapshot, people, budgets_of(snapshot, people)), guardrails=guardrails
    )
    return Within(limits, probabilities, probabilities, guardrails).standing()


def best_within(
    snapshot: Snapshot,
    people: People,
    value_of: Callable[[Tensor], Tensor] | None,
    values: Tensor | None = None,
    guardrails: Sequence[Guardrail] | None = None,
) -> Within | None:
    """The choice of highest value; None if none is shown to keep the guardrails.

    Args:
        snapshot: The experiment.
        people: Those to choose for.
        value_of: From any design to values (n_rows, n_arms); None if they are alike for all.
        values: The people's own, if they are at hand.
        guardrails: Those of a choice for people like these, where the log is not to be read again.

    Raises:
        InfeasibleLimits: If there is no guardrail, and nothing meets the budgets.
    """
    guardrails = guardrails_of(snapshot) if guardrails is None else guardrails
    if not all(guardrail.vouches for guardrail in guardrails):
        return None
    if values is None:
        assert value_of is not None
        values = value_of(people.design)
    own, budgets = values, budgets_of(snapshot, people)

    def score(rows: People, _: object = ()) -> Tensor:
        return people.mean(own).expand(len(rows), -1) if value_of is None else value_of(rows.design)

    for guardrail in guardrails:
        people = only_where_possible(people, ~guardrail.unknown)
    limits = replace(limits_on(snapshot, people, budgets), guardrails=guardrails)
    offered = torch.atleast_2d(people.allowed).any(0)

    def best(rows: People, scores: Tensor | None = None) -> Tensor:
        scores = score(rows) if scores is None else scores
        arm = greedy(scores, only_where_possible(rows, offered))
        return torch.zeros_like(scores).scatter_(1, arm[:, None], 1.0)

    free = Within(limits, values, best(people, values), guardrails)
    if free.keeps_limits():
        checked = [guardrail.checked(best, people, free.probabilities) for guardrail in guardrails]
        if (free := replace(free, guardrails=_without_rows(checked))).keeps_limits():
            return free
    found = limits.solved(score, scores=values[: len(limits.rows)], sharpness=SHARPNESS)
    if found is None:
        if guardrails:
            return None
        raise limits.conflict()
    prices, scale, zeros = (
        found.prices,
        found.scale * (found.prices.temper or 1),
        values.new_zeros(values.shape[-1]),
    )

    def charges(rows: People) -> Tensor:
        return prices.charged(0 * rows.design[:, :1] + zeros, rows, budgets, ()) / -scale

    probabilities, checked = found.probabilities.expand_as(values), _without_rows(found.guardrails)
    return Within(limits, values, probabilities, checked, limits.hard.balanced, charges)


def _without_rows(guardrails: Sequence[Guardrail]) -> list[Guardrail]:
    return [replace(guardrail, log=None, slack=0.0) for guardrail in guardrails]
