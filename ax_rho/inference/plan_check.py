"""A plan that tells people apart, tried on the logged units whom it would give each arm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ax_rho.data.people import People
from ax_rho.inference.two_way import ratio

# Any people's probabilities, (n_people, n_arms), under a plan.
Rule = Callable[[People], Tensor]

# Added to every probability, so that an arm that no logged unit would get is judged on them all.
TRACE = 1e-3
# Keeps a column that hardly varied in the log from giving a few units all the weight.
RIDGE = 0.02


@dataclass(frozen=True)
class LoggedSample:
    """Logged units that stand for all, on which a plan can be tried. Tensors are (n_units,).

    Attributes:
        people: The units.
        draw: From 0: equal for the units of a cluster that was drawn together.
        person: The same across batches.
        cell: Its batch's position times the number of arms, plus its arm.
        outcome: Net of any level that depends on which arms were open.
        weight: Its part in its arm's mean over all batches, had every unit been kept.
        chance: With which it was kept.
    """

    people: People
    draw: Tensor
    person: Tensor
    cell: Tensor
    outcome: Tensor
    weight: Tensor
    chance: Tensor

    def residuals(self, predicted: Tensor | None) -> Tensor:
        """Outcomes less any `predicted` (n_units, n_arms), about their cell's weighted mean."""
        left, weight = self.outcome, self.weight / self.chance
        if predicted is not None:
            left = left - predicted.cpu().gather(1, self.cell[:, None] % predicted.shape[1])[:, 0]
        means = ratio(self.cell.bincount(weight * left), self.cell.bincount(weight))
        return left - means[self.cell]

    def design_effect(self, residual: Tensor) -> float:
        """How many times people who return to the same arm multiply the variance of its mean."""
        part, n_arms = self.weight * residual, self.people.allowed.shape[-1]
        pair = (self.person * n_arms + self.cell % n_arms).unique(return_inverse=True)[1]
        together, apart = (group.bincount(part).square().sum() for group in (pair, self.draw))
        return max(float(ratio(together, apart)), 1.0)


@dataclass(frozen=True)
class Check:
    """Logged units with the model's residuals, on which a plan can be tried."""

    sample: LoggedSample
    residual: Tensor  # (n_units,)
    variance: Tensor  # (n_arms,): of each arm's mean over all its units

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the logged design."""
        design = self.sample.people.design
        weight = 1 / self.sample.chance.to(design)
        mean = (weight := weight / weight.sum()) @ design
        covariance = (design.T * weight) @ design - mean.outer(mean)
        covariance.diagonal().add_(RIDGE)
        return mean, covariance

    def _likeness(self, context: Tensor) -> Tensor:
        """Weights under which the logged units have the mean design row `context`.

        They are `1 + (x - mean)' inv(covariance) (context - mean)` (Deville and Sarndal 1992).
        """
        design, (mean, covariance) = self.sample.people.design, self._moments
        tilt = torch.linalg.solve(covariance, context - mean)
        return (1 + design @ tilt - mean @ tilt).clamp_min(TRACE).cpu()

    def against(
        self, rule: Rule, context: Tensor, shares: Tensor, baseline: Tensor
    ) -> tuple[float, float]:
        """What the residuals add to a plan's mean less the baseline's, and to its variance.

        In the bound a logged unit has the weight `share of its arm * its part in that arm's mean`.
        Under the plan it has that times its chance of its own arm, normalised within the arm.

        Args:
            rule: The plan.
            context: The mean design row of the people whom it is for.
            shares: (n_arms,) the arms' among those people.
            baseline: (n_arms,) the multiple of each arm's mean over everyone that is taken off.
        """
        sample, n_arms = self.sample, len(shares)
        arm, people, draw = sample.cell % n_arms, sample.people, sample.draw
        if int(draw.max()) + 1 < len(draw):  # A cluster gets one arm.
            chances = rule(people.merged(draw.to(people.size.device))).cpu()[draw, arm]
        else:
            chances = rule(people).cpu().gather(1, arm[:, None])[:, 0]

        def among(wanted: Tensor) -> Tensor:
            weight = sample.weight * wanted
            return ratio(weight, arm.bincount(weight / sample.chance, n_arms)[arm])

        like, evenly = self._likeness(context), among(torch.ones_like(chances))
        planned = shares[arm] * among(like * (chances + TRACE)) - baseline[arm] * among(like)
        plain = (shares - baseline)[arm] * evenly
        change = (planned - plain) * self.residual / sample.chance

        def squares(values: Tensor) -> Tensor:
            """By arm, their sum over the draws."""
            totals = draw.bincount(values)
            return arm.bincount(values * totals[draw], n_arms)

        # Each arm's variance under the plan, as a multiple of its mean's, less that in the bound.
        kept = sample.chance.rsqrt()
        grown = ratio(squares(planned * kept), squares(evenly * kept)) - (shares - baseline) ** 2
        variance = float(grown @ self.variance)
        # Those whom the plan picks may be noisier than the rest, and the sample adds its own error.
        seen = squares(planned * kept * self.residual) - squares(plain * kept * self.residual)
        variance = max(variance, float(seen.sum()), 0.0)
        variance += float(squares(change * (1 - sample.chance).sqrt()).sum())
        return float(change.sum()), variance
