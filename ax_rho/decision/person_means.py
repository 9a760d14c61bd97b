"""Each person's mean under every arm. For a ratio, it is the ratio among people like them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.arm_means import arm_means, linear_means
from ax_rho.decision.ratios import Term, overall_stretch, terms_of
from ax_rho.models.belief import Belief, LinearBelief
from ax_rho.models.fitting import belief

# A person with under this share of their arm's mean denominator is drawn toward the arm's ratio.
LEAST_SHARE = 0.25


def modelled_means(snapshot: Snapshot, target: Target) -> Belief:
    """The belief of the outcome that the model is given.

    The shift in the arms' overall means mostly mends a model where an arm is seldom given, far from
    any close choice, so a person's means do without it. They take it where the arms' own levels are
    in doubt: a formula may deny an arm one, and a fit counts large clusters for too little.
    """
    fitted, settings = belief(evidence_of(snapshot, target)), snapshot.settings
    in_doubt = snapshot.encoding.width == 1 or settings.formula or snapshot.cluster
    if not (in_doubt and isinstance(fitted, LinearBelief)):
        return fitted
    shift = linear_means(snapshot, target).shift.to(fitted.posterior.mean)
    return replace(fitted, posterior=fitted.posterior.shifted(shift))


def person_means(snapshot: Snapshot, target: Target) -> Belief:
    """The belief of a weighted sum of metrics, as it is reported."""
    modelled = partial(modelled_means, snapshot)

    def part(term: Term) -> _Part:
        both = term.linear, term.denominator
        ratios, denominators = (arm_means(snapshot, of).reported for of in both)
        return _Part(term, modelled(term.linear), modelled(term.denominator), ratios, denominators)

    terms = terms_of(snapshot, target)
    return InRatios(modelled(target), [*map(part, terms)]) if terms else modelled(target)


@dataclass(frozen=True)
class _Part:
    term: Term
    linear: Belief
    denominator: Belief
    ratios: Tensor  # (n_arms,) over the target population
    denominators: Tensor

    def stretch(self, denominator: Tensor) -> Tensor:
        return self.term.stretch(
            denominator.maximum(LEAST_SHARE * self.denominators.to(denominator))
        )

    def change(self, design: Tensor) -> Tensor:
        """The ratio less the linear outcome, (n_people, n_arms)."""
        z, below = self.linear.predict(design), self.denominator.predict(design)
        return self.term.around(z, below, self.ratios.to(z), self.stretch(below)) - z


@dataclass(frozen=True)
class InRatios:
    """A `Belief` of a sum with ratios in it, from the model's belief of its `linear` outcome."""

    linear: Belief
    parts: Sequence[_Part]

    def predict(self, design: Tensor) -> Tensor:
        changes = (part.term.weight * part.change(design) for part in self.parts)
        return sum(changes, self.linear.predict(design))

    def stretch(self, design: Tensor) -> Tensor:
        """(n_people, n_arms) by how much the linear outcome's errors are multiplied."""
        terms = [
            (
                part.term,
                part.linear.variance(design),
                part.stretch(part.denominator.predict(design)),
            )
            for part in self.parts
        ]
        return overall_stretch(self.linear.variance(design), terms)

    def variance(self, design: Tensor) -> Tensor:
        return self.stretch(design) ** 2 * self.linear.variance(design)

    def draw(self, design: Tensor, n_draws: int, generator: torch.Generator) -> Tensor:
        errors = self.linear.draw(design, n_draws, generator) - self.linear.predict(design)
        return self.predict(design) + self.stretch(design) * errors
