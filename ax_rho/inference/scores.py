"""What each unit says about each rule: the parts of its augmented inverse-propensity score."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ax_rho.data.blocks import Logged
from ax_rho.inference.sums import Sums


@dataclass(frozen=True)
class Scores:
    """Units' scores `prediction + weight * residual`, in parts. Unknown outcomes have zero weight.

    Attributes:
        logged: the rows scored.
        weight: (..., n_units, n_rules) the rule's probability of the given arm over the logged one.
        expected_square: (..., n_units, n_rules) mean of `weight ** 2` over the draw; infinite
            where the rule picks an arm that had probability 0.
        prediction: (..., n_units, n_rules) the working model's outcome under the rule.
        rule: (..., n_units, 1) where each unit has weight in one rule at most, that rule.
            `weight` then has one column, which saves most of the work.
        own_residual: `residual`, arranged like `weight`, if it is not that of the `logged` outcome.
    """

    logged: Logged
    weight: Tensor
    expected_square: Tensor
    prediction: Tensor
    rule: Tensor | None = None
    own_residual: Tensor | None = None

    @cached_property
    def count(self) -> Tensor:
        """(..., n_units, 1) how many units with a known outcome each row stands for."""
        known, count = (~self.logged.outcome.isnan()).to(self.weight), self.logged.count
        return (known if count is None else known * count).unsqueeze(-1)

    @cached_property
    def residual(self) -> Tensor:
        """(..., n_units, 1) outcome less its prediction; 0 where unknown."""
        if self.own_residual is not None:
            return self.own_residual
        predicted = self.logged.prediction.gather(-1, self.logged.arm.unsqueeze(-1))
        return (self.logged.outcome.unsqueeze(-1) - predicted).nan_to_num_(0.0)

    def beside_weight(self, by_rule: Tensor) -> Tensor:
        """Values (..., 1, n_rules), arranged to line up with `weight`."""
        return by_rule if self.rule is None else by_rule.mT.gather(-2, self.rule)

    def spread(self, values: Tensor, onto: Tensor | None = None) -> Tensor:
        """Values arranged like `weight`, with a column for each rule; added to `onto` if given."""
        onto = values.new_zeros(self.prediction.shape) if onto is None else onto
        return onto.add_(values) if self.rule is None else onto.scatter_add_(-1, self.rule, values)

    def total(self, values: Tensor) -> Tensor:
        """(..., n_rules) the sums over units of values arranged like `weight`."""
        if self.logged.count is not None:
            values = values * self.logged.count.unsqueeze(-1)
        if self.rule is None:
            return values.sum(-2)
        totals = values.new_zeros(*values.shape[:-2], self.prediction.shape[-1])
        return totals.scatter_add_(-1, self.rule[..., 0], values[..., 0])


def score_arms(logged: Logged, arms: Tensor | None = None) -> Scores:
    """Score the rules "everyone gets arm a", one for each of `arms`; by default for every arm."""
    probabilities, prediction = logged.probabilities, logged.prediction
    rule, weight = logged.arm.unsqueeze(-1), _inverse_propensity(logged)
    if arms is not None and len(arms) < (n_arms := probabilities.shape[-1]):
        probabilities, prediction = probabilities[..., arms], prediction[..., arms]
        rule = arms.new_full((n_arms,), -1).index_put_((arms,), torch.arange(len(arms)))[rule]
        rule, weight = rule.clamp(min=0), weight * (rule >= 0)
    return _as_logged(Scores(logged, weight, probabilities.reciprocal(), prediction, rule))


def score_choices(logged: Logged, choices: Tensor) -> Scores:
    """Score rules by the arm that each picks, (..., n_units, n_rules); -1 where it is undefined."""
    arms, defined = choices.clamp(min=0), choices >= 0
    weight = (choices == logged.arm.unsqueeze(-1)) * _inverse_propensity(logged)
    squares = logged.probabilities.gather(-1, arms).mul_(defined).reciprocal_()
    prediction = logged.prediction.gather(-1, arms).mul_(defined)
    return _as_logged(Scores(logged, weight, squares, prediction))


def _as_logged(scores: Scores) -> Scores:
    """Without the other arms' probabilities, the square that was drawn stands for its mean."""
    if scores.logged.propensity is None:
        return scores
    exact, drawn = scores.expected_square, scores.spread(scores.weight.square())
    return replace(scores, expected_square=exact.where(exact.isinf(), drawn))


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
    matched_nonzero: Tensor
    weight: Tensor
    weight_square: Tensor
    weighted_residual: Tensor
    weighted_square: Tensor
    expected_square: Tensor
    prediction: Tensor
    advantage_square: Tensor


def sum_scores(scores: Scores) -> ScoreSums:
    """Reduce a piece of a batch to its totals."""
    count, weight, residual = scores.count, scores.weight, scores.residual
    outcome = scores.logged.outcome.nan_to_num(0.0).unsqueeze(-1)

    def total(values: Tensor) -> Tensor:
        if values.shape[-1] == 1:
            return (count * values).sum(-2)
        return (count.mT @ values.to(count)).squeeze(-2)

    units, expected_square = count.sum(-2), total(scores.expected_square)
    open_units = units.expand_as(expected_square)
    if not expected_square.isfinite().all():
        open_units = total(scores.expected_square < torch.inf)
        expected_square = total(scores.expected_square.where(count > 0, 0.0))
    advantage = scores.prediction - scores.prediction.mean(-1, keepdim=True)
    weighted = weight * residual
    return ScoreSums(
        units=units,
        nonzero=total(outcome != 0),
        not_binary=total((outcome != 0) & (outcome != 1)) if scores.own_residual is None else units,
        negative=total(outcome < 0),
        uniform_share=units / scores.logged.probabilities.shape[-1],
        residual=total(residual.mean(-1, keepdim=True)),
        open_units=open_units,
        matched=scores.total(weight.sign().abs()),
        matched_nonzero=scores.total(weight.sign().abs() * (outcome != 0)),
        weight=scores.total(weight),
        weight_square=scores.total(weight.square()),
        weighted_residual=scores.total(weighted),
        weighted_square=scores.total(weighted.mul_(residual)),
        expected_square=expected_square,
        prediction=total(scores.prediction),
        advantage_square=total(advantage.square_()),
    )
