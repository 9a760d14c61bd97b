"""What each unit says about each rule: the parts of its augmented inverse-propensity score."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.core.inference.sums import Sums


@dataclass(frozen=True)
class Logged:
    """Some units of one batch.

    Attributes:
        arm: (..., n_units) index of the arm given.
        probabilities: (..., n_units, n_arms) the probabilities it was drawn from.
        outcome: (..., n_units), NaN where unknown.
        prediction: (..., n_units, n_arms) from a working model. A poor model costs width, not
            coverage, as long as it has not seen these outcomes or later ones.
        cluster: (n_units,) a code from 0, the same in every batch, for units whose outcomes may
            be related; -1 for a unit that stands alone. None if all do.
        overfit: factor that undoes the shrinking of residuals by a model that did see them.
        propensity: (..., n_units) the probability of the arm given, for a log that has no others.
            `probabilities` then says only which arms were in use.
        count: (..., n_units) how many independent units each row stands for; by default one.
            Not with `cluster`.
    """

    arm: Tensor
    probabilities: Tensor
    outcome: Tensor
    prediction: Tensor
    cluster: Tensor | None = None
    overfit: Tensor | float = 1.0
    propensity: Tensor | None = None
    count: Tensor | None = None


@dataclass(frozen=True)
class Scores:
    """Units' scores `prediction + weight * residual`, in parts. Unknown outcomes have zero weight.

    Attributes:
        logged: the rows scored.
        weight: (..., n_units, n_rules) the rule's probability of the given arm over the logged one.
        expected_square: (..., n_units, n_rules) mean of `weight ** 2` over the draw; infinite
            where the rule picks an arm that had probability 0.
        prediction: (..., n_units, n_rules) the working model's outcome under the rule.
        disjoint: whether no unit has weight in more than one rule, which saves work.
    """

    logged: Logged
    weight: Tensor
    expected_square: Tensor
    prediction: Tensor
    disjoint: bool = False

    @property
    def known(self) -> Tensor:
        """(..., n_units) whether the outcome is in."""
        return ~self.logged.outcome.isnan()

    @property
    def residual(self) -> Tensor:
        """(..., n_units) outcome less its prediction; 0 where unknown."""
        predicted = self.logged.prediction.gather(-1, self.logged.arm.unsqueeze(-1)).squeeze(-1)
        return (self.logged.outcome - predicted).nan_to_num(0.0)


def score_arms(logged: Logged) -> Scores:
    """Score the rules "everyone gets arm a", one for each arm."""
    arm = logged.arm.unsqueeze(-1)
    weight = torch.zeros_like(logged.probabilities).scatter_(-1, arm, _inverse_propensity(logged))
    squares = _expected_square(logged, weight, logged.probabilities.reciprocal())
    return Scores(logged, weight, squares, logged.prediction, disjoint=True)


def score_rules(logged: Logged, rules: Tensor) -> Scores:
    """Score `rules`, (..., n_units, n_rules, n_arms): each one's probabilities for each unit."""
    arm = logged.arm[..., None, None].expand(*rules.shape[:-1], 1)
    squares = torch.where(rules > 0, rules.square() / logged.probabilities.unsqueeze(-2), 0.0)
    # A rule that picks no arm is not defined in this batch.
    squares = torch.where(rules.sum(-1) > 0, squares.sum(-1), torch.inf)
    weight = rules.gather(-1, arm).squeeze(-1) * _inverse_propensity(logged)
    prediction = (rules * logged.prediction.unsqueeze(-2)).sum(-1)
    return Scores(logged, weight, _expected_square(logged, weight, squares), prediction)


def _expected_square(logged: Logged, weight: Tensor, exact: Tensor) -> Tensor:
    """Without the other arms' probabilities, the square that was drawn stands for its mean."""
    return exact if logged.propensity is None else exact.where(exact.isinf(), weight.square())


def _inverse_propensity(logged: Logged) -> Tensor:
    if logged.propensity is None:
        propensity = logged.probabilities.gather(-1, logged.arm.unsqueeze(-1))
    else:
        propensity = logged.propensity.unsqueeze(-1)
    return torch.where(logged.outcome.isnan().unsqueeze(-1), 0.0, propensity.reciprocal())


@dataclass(frozen=True)
class ScoreSums(Sums):
    """Totals over a batch's units with known outcomes. Shapes are (..., n_rules) or (..., 1)."""

    units: Tensor
    nonzero: Tensor
    not_binary: Tensor
    negative: Tensor
    uniform_share: Tensor
    residual: Tensor
    open_units: Tensor
    matched: Tensor
    weight: Tensor
    weight_square: Tensor
    weighted_residual: Tensor
    weighted_square: Tensor
    expected_square: Tensor
    prediction: Tensor
    advantage_square: Tensor


def sum_scores(scores: Scores) -> ScoreSums:
    """Reduce a piece of a batch to its totals."""
    logged, residual = scores.logged, scores.residual
    count = scores.known.to(residual) * (1 if logged.count is None else logged.count)
    outcome = logged.outcome.nan_to_num(0.0).unsqueeze(-1)

    def total(values: Tensor) -> Tensor:
        return (count.unsqueeze(-2) @ values.to(count)).squeeze(-2)

    units = count.sum(-1, keepdim=True)
    powers = torch.stack([count, count * residual, count * residual.square()], -2)
    weight, first, second = (powers @ scores.weight).unbind(-2)
    advantage = scores.prediction - scores.prediction.mean(-1, keepdim=True)
    return ScoreSums(
        units=units,
        nonzero=total(outcome != 0),
        not_binary=total((outcome != 0) & (outcome != 1)),
        negative=total(outcome < 0),
        uniform_share=units / logged.probabilities.shape[-1],
        residual=total(residual.unsqueeze(-1)),
        open_units=total(scores.expected_square.isfinite()),
        matched=total(scores.weight.sign()),
        weight=weight,
        weight_square=total(scores.weight.square()),
        weighted_residual=first,
        weighted_square=second,
        expected_square=total(scores.expected_square.where(count.unsqueeze(-1) > 0, 0.0)),
        prediction=total(scores.prediction),
        advantage_square=total(advantage.square_()),
    )
