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
from ax_rho.limits.solver import Limits, Solution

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
        is_blind: Whether `probabilities` are a mix that takes no notice of features. `charges` are
            then those of the best choice that does.
    """

    limits: Limits
    values: Tensor
    probabilities: Tensor
    guardrails: Sequence[Guardrail]
    balanced: list[Tensor] | None = None
    charges: Callable[[People], Tensor] | None = None
    is_blind: bool = False

    @property
    def offered(self) -> Tensor:
        """(n_arms,) the arms that anyone may get."""
        people = self.limits.people if self.balanced is None else self.limits.rows
        return torch.atleast_2d(people.allowed).any(0)

    def standing(self, chosen: Tensor | None = None) -> Standing:
        """Of this choice, or of other probabilities (n_rows, n_arms) much like it."""
        people, is_blind = self.limits.people, self.is_blind and chosen is None
        chosen = self.probabilities if chosen is None else chosen
        weight, found = people.size / people.size.sum(), {}
        for budget in self.limits.budgets:
            excess = float(weight @ (chosen * budget.values(people)).sum(-1)) - budget.rate
            found[budget.name] = excess, excess
        for guardrail, by_person in zip(self.guardrails, self.limits.by_person, strict=True):
            guardrail = replace(guardrail, surcharge=0.0) if is_blind else guardrail
            found[guardrail.name] = guardrail.interval(by_person, weight, chosen)
        return found

    def keeps_limits(self, chosen: Tensor | None = None) -> bool:
        return all(most <= 0 for _, most in self.standing(chosen).values())


def best_within(
    snapshot: Snapshot,
    people: People,
    value_of: Callable[[Tensor], Tensor] | None,
    values: Tensor | None = None,
    guardrails: Sequence[Guardrail] | None = None,
) -> Within | None:
    """The choice of highest value; None if none is shown to keep the constraints.

    Args:
        snapshot: The experiment.
        people: Those to choose for.
        value_of: From any design to values (n_rows, n_arms); None if they are alike for all.
        values: The people's own, if they are at hand.
        guardrails: Those of a choice for people like these, where the log is not to be read again.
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
        checked = [bound.checked(best, people, free.probabilities) for bound in guardrails]
        if (free := replace(free, guardrails=_without_rows(checked))).keeps_limits():
            return free
    found = None
    if not any(torch.as_tensor(bound.surcharge).isinf().any() for bound in guardrails):
        found = limits.solved(score, scores=values[: len(limits.rows)], sharpness=SHARPNESS)
    if found is None and not guardrails:
        return None
    within = None if found is None else _priced(found, values)
    by_features_alone = not people.alike and replace(people, design=people.design[:, :1]).alike
    if not by_features_alone or (found is not None and not _is_surcharged(found)):
        return within
    # Telling people apart widens the bound, and may cost more than it gains.
    mean = people.mean(values)
    blind = replace(limits, blind=True).solved(
        lambda rows, _: mean.expand(len(rows), -1), sharpness=SHARPNESS
    )
    if blind is None:
        return within
    mix = blind.probabilities.expand_as(values)
    if within is None:  # No surcharge is enough.
        refused = [replace(bound, surcharge=math.inf) for bound in _without_rows(guardrails)]
        within = Within(limits, values, mix, refused, blind.limits.hard.balanced)
    elif people.size @ (values * (mix - within.probabilities)).sum(-1) <= 0:
        return within
    return replace(within, probabilities=mix, is_blind=True)


def _is_surcharged(found: Solution) -> bool:
    """Whether a guardrail binds, and does so the more for telling people apart."""
    pairs = zip(found.feasible.limits, found.feasible.prices, strict=True)
    priced = {limit.name for limit, price in pairs if price > 0}
    return any(b.name in priced and torch.as_tensor(b.surcharge).any() for b in found.guardrails)


def _priced(found: Solution, values: Tensor) -> Within:
    limits, prices, zeros = found.limits, found.prices, values.new_zeros(values.shape[-1])

    def charges(rows: People) -> Tensor:
        charged = prices.charged(0 * rows.design[:, :1] + zeros, rows, limits.budgets, ())
        return charged / -(found.scale * (prices.temper or 1))

    probabilities, checked = found.probabilities.expand_as(values), _without_rows(found.guardrails)
    return Within(limits, values, probabilities, checked, limits.hard.balanced, charges)


def _without_rows(guardrails: Sequence[Guardrail]) -> list[Guardrail]:
    return [replace(guardrail, log=None, slack=0.0) for guardrail in guardrails]
