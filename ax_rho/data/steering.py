"""Rows that the design cannot confound, whatever steered their draw.

A fit is valid only if, given the features, a unit's arm says nothing more about that unit. So each
arm's rows are weighted to resemble everyone who could have got it, and where arms were closed to
some people, what sets those people apart is taken off the outcomes. Both steps do nothing if the
probabilities follow from the features. docs/methods.md has the mathematics.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.linalg import identity_like, inverse_root

# The ways in which arms were closed are told apart up to this many, the commonest first.
MOST_CLOSURES = 64
# People to whom an arm was closed may differ from the rest by this many standard deviations.
VAGUE_GAP = 10.0
# Inverse propensities are a sum with a long tail, which falls this many errors short by chance.
CHANCE_SHORTFALL = 3.0


@dataclass(frozen=True)
class Levels:
    """The part of any outcome that goes with which arms were open: `columns @ estimator @ y`."""

    columns: Tensor  # (n_rows, n_closures): centred, and uncorrelated with the features
    estimator: Tensor  # (n_closures, n_rows)

    def of(self, outcome: Tensor) -> Tensor:
        return self.columns @ (self.estimator @ outcome)


def unconfounded(
    design: Tensor,
    arm: Tensor,
    outcome: Tensor,
    propensity: Tensor,
    is_open: Tensor,
    *,
    fully_logged: bool = True,
) -> tuple[Tensor, Levels | None]:
    """Each row's weight in units, and the levels to take off its outcome, for one batch.

    Args:
        design: (n_rows, n_columns).
        arm: (n_rows,) the arm given.
        outcome: (n_rows,).
        propensity: (n_rows,) the probability of that arm.
        is_open: (n_rows, n_arms) whether the unit could have got each arm.
        fully_logged: False if an arm may also have been closed where `is_open` does not say so.
    """
    order = arm.argsort(stable=True)
    given, counts = arm[order].unique_consecutive(return_counts=True)
    members, is_open = order.split(counts.tolist()), is_open[:, given]
    weight = torch.empty_like(outcome)
    for rows in members:
        weight[rows] = _balancing_weights(design.index_select(0, rows), propensity[rows])
    levels, doubt = _closure_levels(design, members, weight, is_open)
    net = outcome if levels is None else outcome - levels.of(outcome)
    for position, rows in enumerate(members):
        weight[rows] *= _sandwich_share(weight[rows], net[rows])
        if not fully_logged:
            doubt[position] += _unseen_share(propensity[rows], int(is_open[:, position].sum())) ** 2
        # A mean of n units has the variance 1 / n, to which `doubt` is added.
        weight[rows] /= 1 + weight[rows].sum() * doubt[position]
    return weight, levels


def _residuals(columns: Tensor, values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`values` (n, k) less their weighted ridge fit on a constant and `columns`; the leverages."""
    share, root = weight / weight.sum(), weight.sqrt()[:, None]
    columns, values = (columns - share @ columns).mul_(root), values - share @ values
    gram = columns.T @ columns
    spread = (gram.diagonal() / weight.sum()).sqrt()
    varies = spread > 1e-9  # Less is the rounding of a constant.
    scale = spread.reciprocal().where(varies, 0.0)
    # With few rows for its columns the fit would follow each row, and nothing would be left.
    ridge = max(int(varies.sum()), 1) ** 2 / weight.sum() + 1e-9 * len(weight)
    whitening = inverse_root(gram * scale.outer(scale) + ridge * identity_like(gram))
    white = columns @ (scale[:, None] * whitening)
    fitted = white @ (white.T @ (values * root)) / root
    return values - fitted, share + white.square_().sum(1)


def _balancing_weights(design: Tensor, propensity: Tensor) -> Tensor:
    """`q(x) / p` for one arm's rows, with q a fit of p on the features and their squares.

    Any q of the features alone is valid. The nearer it is to p, the less precision is lost. A row
    has no part in its own q, which could otherwise learn what steered that row.
    """
    if propensity.min() == propensity.max():
        return torch.ones_like(propensity)
    features = design[:, 1:] - design[:, 1:].mean(0)
    left, leverage = _residuals(
        torch.cat([features, features.square()], 1),
        -propensity.log()[:, None],
        torch.ones_like(propensity),
    )
    # No row stands for more, against another, than its probability could account for.
    reach = float((propensity.max() / propensity.min()).log())
    weight = (left[:, 0] / (1 - leverage)).clamp(-reach, reach).exp()
    return weight * weight.sum() / weight.square().sum()  # They sum to Kish's effective number.


def _sandwich_share(weight: Tensor, outcome: Tensor) -> float:
    """What is left of the weights' worth if the heavy rows also have the outcomes far out."""
    squares = weight * (outcome - weight @ outcome / weight.sum()).square()
    total, weighted = float(squares.sum()), float(weight @ squares)
    return total / weighted if weighted > total else 1.0


def _closures(is_open: Tensor) -> Tensor:
    """A 0/1 column (n_rows, n_closures) for each distinct set of people shut out of some arm."""
    closed = ~is_open[:, ~is_open.all(0)]
    marks = torch.arange(len(closed), dtype=torch.float64).sin()  # Equal sums: equal sets.
    kind = torch.stack([marks[column].sum() for column in closed.T]).unique(return_inverse=True)[1]
    first = kind.new_zeros(int(kind.max()) + 1).scatter_(0, kind, torch.arange(len(kind)))
    commonest = torch.bincount(kind).argsort(descending=True, stable=True)[:MOST_CLOSURES]
    return closed[:, first[commonest]].double()


def _closure_levels(
    design: Tensor, members: tuple[Tensor, ...], weight: Tensor, is_open: Tensor
) -> tuple[Levels | None, Tensor]:
    """The levels by analysis of covariance, and the variance that they add to each arm's mean.

    With `M_a` taking arm a's own line out of its rows, the closures' columns C have the
    coefficients `E y = (sum_a C' W M_a C)^-1 sum_a C' W M_a y`, of variance V. If d and g are two
    arms' differences in their mean rows of C and of E', their contrast's variance gains
    `d' V d - 2 d' g`. Variances are in units of one outcome's.
    """
    if is_open.all():
        return None, weight.new_zeros(len(members))
    columns, _ = _residuals(design[:, 1:], _closures(is_open), torch.ones_like(weight))
    within = torch.empty_like(columns)
    for rows in members:
        features = design.index_select(0, rows)[:, 1:]
        within[rows] = _residuals(features, columns[rows], weight[rows])[0]
    information = (within.T * weight) @ columns
    inverse = torch.linalg.inv(information + identity_like(information) / VAGUE_GAP**2)
    estimator = inverse @ (within.T * weight)
    variance = estimator @ estimator.T + inverse @ inverse / VAGUE_GAP**2
    units = torch.stack([weight[rows].sum() for rows in members])
    share = units / units.sum()

    def apart(table: Tensor) -> Tensor:
        """Each arm's mean row, less that of all arms."""
        means = torch.stack([weight[rows] @ table[rows] for rows in members]) / units[:, None]
        return means - share @ means

    # Dividing by 1 - share parts a contrast's added variance between two arms exactly.
    moved, tied = apart(columns), apart(estimator.T)
    doubt = ((moved @ variance - 2 * tied) * moved).sum(1) / (1 - share).clamp_min(1e-12)
    return Levels(columns, estimator), doubt.clamp_min(0)


def _unseen_share(propensity: Tensor, n_open: int) -> float:
    """The share of the people for whom an arm's rows do not stand, beyond what chance allows."""
    inverse = propensity.reciprocal()
    return max(0.0, 1 - float(inverse.sum() + CHANCE_SHORTFALL * inverse.norm()) / n_open)
