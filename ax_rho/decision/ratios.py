"""From the linear outcome that a model is given for a ratio, back to the ratio.

The model's outcome is `z = P + (N - P * D) / S`, with `N` and `D` the two metrics, `P` the ratio's
`point` and `S` its `scale`. So any arm, group or policy has the ratio `P + (z - P) * S / D`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target, target_of
from ax_rho.data.people import People
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import Ratio

ValueOf = Callable[[Tensor], Tensor]  # from a design to each person's value under each arm

# Keeps the ratio of an arm with next to no denominator finite, as a share of the scale.
LEAST_SCALE = 0.01
# Dinkelbach's method converges faster than linearly, and starts from the best single arm.
STEPS = 2


@dataclass(frozen=True)
class Term:
    """A ratio in a weighted sum of metrics."""

    name: str
    weight: float
    metric: Ratio

    @property
    def linear(self) -> Target:
        return target_of(self.name)

    @property
    def denominator(self) -> Target:
        return target_of(self.metric.denominator)

    def stretch(self, denominator: Tensor) -> Tensor:
        """`S / D`."""
        return 1 / (denominator / self.metric.scale).clamp(min=LEAST_SCALE)

    def ratio(self, linear: Tensor, denominator: Tensor) -> Tensor:
        return self.metric.point + (linear - self.metric.point) * self.stretch(denominator)

    def around(self, linear: Tensor, denominator: Tensor, ratio: Tensor, stretch: Tensor) -> Tensor:
        """`R + (N - R * D) * stretch / S`: the outcome made linear at another `ratio` R."""
        point, size = self.metric.point, denominator / self.metric.scale
        return ratio + (linear - point - (ratio - point) * size) * stretch


def terms_of(snapshot: Snapshot, target: Target, before: int | None = None) -> list[Term]:
    """The target's ratios, but for any of which only the ratio's own means were attached."""
    metrics = ((name, weight, snapshot.derived.get(name)) for name, weight in target)
    terms = (Term(name, weight, m) for name, weight, m in metrics if isinstance(m, Ratio))
    return [term for term in terms if evidence_of(snapshot, term.denominator).before(before).exists]


def overall_stretch(variance: Tensor, terms: Sequence[tuple[Term, Tensor, Tensor]]) -> Tensor:
    """How the sd of a sum of this `variance` grows, given each term's variance and stretch."""
    own = sum(term.weight**2 * part for term, part, _ in terms)
    stretched = sum((term.weight * stretch) ** 2 * part for term, part, stretch in terms)
    return (((variance - own).clamp(min=0) + stretched) / variance).nan_to_num(1.0).sqrt()


def steepest_values(
    terms: Sequence[Term],
    objective: ValueOf,
    predictor: Callable[[Target], ValueOf],
    people: People,
    best_for: Callable[[ValueOf], Tensor],
) -> ValueOf:
    """Values whose best choice gives all of `people` together the highest ratio.

    A choice beats one of ratio `R` just when it has more of `N - R * D`, so each step makes the
    ratio linear at the last step's choice (Dinkelbach 1967).

    Args:
        terms: The objective's ratios.
        objective: The model's values, in which each ratio is linear at its point.
        predictor: The same for any metric.
        people: The target population.
        best_for: From values to the people's probabilities under the best choice by them.
    """
    parts = [(term, predictor(term.linear), predictor(term.denominator)) for term in terms]

    def at(chosen: Tensor) -> ValueOf:
        points = []
        for term, *functions in parts:
            z, d = (people.mean(chosen * f(people.design)).sum() for f in functions)
            points.append((term.ratio(z, d), term.stretch(d)))

        def value_of(design: Tensor) -> Tensor:
            values = objective(design)
            for (term, linear, denominator), point in zip(parts, points, strict=True):
                z = linear(design)
                values = values + term.weight * (term.around(z, denominator(design), *point) - z)
            return values

        return value_of

    value_of = objective
    for _ in range(STEPS):
        value_of = at(best_for(value_of))
    return value_of
