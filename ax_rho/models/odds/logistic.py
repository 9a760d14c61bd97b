"""A logistic regression on people and arms, by Laplace's method, with learned scales.

    log odds = level(arm) + batch effect + (a + c_arm)'x + sum_j (d_j u_j + k_j u_j^2)

d_j is an ordered descriptor of the arm, such as its dose, and u_j = b_j'x. The level is a parabola
in each d_j, plus the arm's own effect. The square lets a person's best dose move without their best
rate moving too. Without it, a design that gives people their best doses would mislead the fit.

The odds are those of an outcome other than zero. The mean is their rate times the arm's amount.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad, softplus

from ax_rho.linalg import inverse_root
from ax_rho.models.curves.residuals import MOST_ARMS, group_means
from ax_rho.models.observed_rows import Rows
from ax_rho.models.statistics import MOST_PERIODS

# Typical standard deviations on the log odds: of the level and the parabolas, which is taken as
# given; of an arm's own slopes together; and of each other group's whole effect. The last two count
# as one coefficient's worth of data.
VAGUE_SD, TYPICAL_OWN_SD, TYPICAL_SD = 3.0, 0.15, 0.5
# Slopes follow Student's law with this freedom, since a few features often do most of the work.
SLOPE_FREEDOM = 2.0
MOST_STEPS, SETTLED_GAIN = 20, 0.1  # The gain of a step is in log likelihood.


def rates_at(index: Tensor, loading: Tensor, level: Tensor) -> Tensor:
    return (torch.cat([index, index * index], -1) @ loading + level).sigmoid()


@dataclass(frozen=True)
class Logistic:
    """Coefficients are in the order a, each b_j, each c, the k_j, the arms', the batches'."""

    centre: Tensor  # (n_inputs,): for the leading columns of the design
    unit: Tensor  # (n_inputs,)
    origin: Tensor  # (n_descriptors,)
    spread: Tensor  # (n_descriptors,)
    own: Tensor  # the arms that have a level of their own: those with the most rows
    n_sloped: int  # how many of those have slopes of their own too
    amount: Tensor  # the coefficients of a parabola in each descriptor
    mean: Tensor  # (n_coefficients,)
    root: Tensor  # of the coefficients' covariance

    def features(self, design: Tensor) -> Tensor:
        return (design[:, : len(self.centre)] - self.centre) / self.unit

    def parabolas(self, descriptors: Tensor) -> Tensor:
        """For each arm: the standardised descriptors, their squares, and 1."""
        placed = (descriptors - self.origin) / self.spread
        return torch.cat([placed, placed.square(), placed.new_ones(len(placed), 1)], 1)

    def arm_columns(self, descriptors: Tensor) -> Tensor:
        own = torch.arange(len(descriptors))[:, None] == self.own
        return torch.cat([self.parabolas(descriptors), own], 1)

    def amounts(self, descriptors: Tensor) -> Tensor:
        """Each arm's mean outcome where that is not zero."""
        return self.parabolas(descriptors) @ self.amount

    def parts(self, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """a beside each b_j and c, (n_inputs, n_indices); the k_j; and the rest."""
        count, width = len(self.origin), len(self.centre)
        n_slopes = (1 + count + self.n_sloped) * width
        slopes, bends, rest = coefficients.tensor_split([n_slopes, n_slopes + count])
        return slopes.view(-1, width).T, bends, rest

    def loadings(self, arms: Tensor) -> Tensor:
        """What multiplies each index, from rows that start with `arm_columns`."""
        placed, _, flags = arms.tensor_split([len(self.origin), 2 * len(self.origin)], 1)
        return torch.cat([flags[:, :1], placed, flags[:, 1 : 1 + self.n_sloped]], 1)

    def by_arm(self, descriptors: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Each arm's log odds are `[index, index^2] @ loading + level`, in the average batch."""
        (_, bends, rest), arms = self.parts(coefficients), self.arm_columns(descriptors)
        loading = self.loadings(arms).T
        squares = pad(bends, (1, self.n_sloped))[:, None].expand_as(loading)
        return torch.cat([loading, squares]), arms @ rest[: arms.shape[1]]

    def means(self, design: Tensor, descriptors: Tensor, coefficients: Tensor) -> Tensor:
        """(n_people, n_arms)."""
        index = self.features(design) @ self.parts(coefficients)[0]
        return rates_at(index, *self.by_arm(descriptors, coefficients)) * self.amounts(descriptors)

    def crossing(self) -> float:
        """Wald's statistic for the b_j, in standard deviations beyond what chance would give."""
        chosen = slice(len(self.centre), (1 + len(self.origin)) * len(self.centre))
        mean, root = self.mean[chosen], self.root[chosen]
        statistic = float((mean @ inverse_root(root @ root.T)).square().sum())
        return (statistic - len(mean)) / max(2 * len(mean), 1) ** 0.5


def _blank(sample: Rows, descriptors: Tensor, most_slopes: int) -> Logistic:
    """The units of the features and descriptors, and the amounts, from the sample's rows alone."""
    # Later columns may belong to categories that these rows lack, and that other designs omit.
    design = sample.design[:, : int(sample.design.any(0).nonzero().max()) + 1]
    placed, sizes = descriptors[sample.arm], torch.bincount(sample.arm)
    origin, none = placed.mean(0), design.new_zeros(0)
    spread = (placed - origin).square().mean(0).sqrt()
    own = sizes.argsort(descending=True, stable=True)[: min(MOST_ARMS, (sizes > 0).sum())]
    n_sloped = len(own) * ((1 + len(origin) + len(own)) * design.shape[1] <= most_slopes)
    unit = design.std(0).clamp_min(1)
    fit = Logistic(design.mean(0), unit, origin, spread, own, n_sloped, none, none, none)
    bought = sample.outcome != 0
    columns, weight = fit.parabolas(placed[bought]), sample.weight[bought]
    gram, moment = columns.T * weight @ columns, columns.T * weight @ sample.outcome[bought]
    return replace(fit, amount=torch.linalg.pinv(gram, rtol=1e-10, hermitian=True) @ moment)


class _Likelihood:
    """The sample's rows, in the terms of the model."""

    def __init__(self, sample: Rows, descriptors: Tensor, fit: Logistic) -> None:
        self.sample, self.fit, self.x = sample, fit, fit.features(sample.design)
        self.event = (sample.outcome != 0).to(self.x)
        self.amount = fit.amounts(descriptors)[sample.arm]
        period = sample.batch * MOST_PERIODS // (sample.batch.max() + 1)
        periods = one_hot(period.unique(return_inverse=True)[1]).to(self.x)
        arms = fit.arm_columns(descriptors)[sample.arm]
        self.levels = torch.cat([arms, periods - periods.mean(0)], 1)
        self.loadings, self.n_periods = fit.loadings(arms), periods.shape[1]

    def linearised(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log odds, and their derivatives in the coefficients."""
        slopes, bends, rest = self.fit.parts(coefficients)
        index = self.x @ slopes
        bent = index * pad(bends, (1, self.fit.n_sloped))
        odds = (index * (self.loadings + bent)).sum(1) + self.levels @ rest
        crossed = ((self.loadings + 2 * bent)[:, :, None] * self.x[:, None]).flatten(1)
        return odds, torch.cat([crossed, index[:, 1 : 1 + len(bends)].square(), self.levels], 1)

    def loss(self, odds: Tensor, coefficients: Tensor, variance: Tensor) -> Tensor:
        misfit = self.sample.weight @ (softplus(odds) - self.event * odds)
        return misfit + (coefficients.square() / variance).sum() / 2

    def newton(
        self, columns: Tensor, rate: Tensor, start: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The step from `start`, and a root of the covariance there."""
        weight = self.sample.weight
        weighted = columns * (weight * rate * (1 - rate)).sqrt()[:, None]
        root = inverse_root(weighted.T @ weighted + variance.reciprocal().diag())
        return root @ (root.T @ (weight * (self.event - rate) @ columns - start / variance)), root

    def chi_square(self, values: Tensor) -> float:
        """The sum of squares about each arm's mean, over the outcome's variance."""
        weight, arm, outcome = self.sample.weight, self.sample.arm, self.sample.outcome
        apart = values - group_means(values, weight, arm)[arm]
        return float(weight @ apart.square() / outcome.cov(correction=0, aweights=weight))


class _Scales:
    """The prior's groups. Group 0 keeps its scale; then a, each b_j, c, arms and batches."""

    def __init__(self, rows: _Likelihood) -> None:
        count, width = len(rows.fit.origin), rows.x.shape[1]
        slopes = [width] * (1 + count) + [width * rows.fit.n_sloped]
        sizes = [*slopes, 3 * count + 1, len(rows.fit.own), rows.n_periods]
        group = torch.tensor([*range(1, count + 3), 0, count + 3, count + 4])
        self.group = group.repeat_interleave(torch.tensor(sizes))
        self.is_slope = (self.group > 0) & (self.group <= 1 + count)
        self.typical = rows.x.new_full((count + 5,), TYPICAL_SD**2)
        self.typical[count + 2] = TYPICAL_OWN_SD**2
        self.typical[1 : count + 3] /= rows.x.var(0).sum().clamp_min(1)
        self.constant = sum(slopes) + 3 * count
        self.first = self.typical[self.group]
        self.first[self.constant - 2 * count : self.constant + 1] = VAGUE_SD**2

    def learned(self, variance: Tensor, fit: Logistic) -> Tensor:
        """The next variances: MacKay's update for each group, then Student's for each slope."""
        used, squares = 1 - fit.root.square().sum(1) / variance, fit.mean.square()
        total, count = (torch.bincount(self.group, part) for part in (squares, used))
        scale = ((self.typical + total) / (1 + count))[self.group]
        own = (SLOPE_FREEDOM * scale + squares) / (SLOPE_FREEDOM + used)
        return torch.where(self.group == 0, variance, torch.where(self.is_slope, own, scale))


def fit_logistic(
    sample: Rows, descriptors: Tensor, *, most_slopes: int = 0, least_bend: float = 0.0
) -> tuple[Logistic, float]:
    """Gauss-Newton steps on the log posterior, alternating with the scales.

    Args:
        sample: Rows, some of whose outcomes are zero and some not.
        descriptors: (n_arms, n_descriptors), each of which varies among the sample's arms.
        most_slopes: The arms have slopes of their own if that makes no more than this in all.
        least_bend: The work ends after one step, with no gain, if the link would move that
            step's straight lines by less than this chi-square.

    Returns:
        The fit; and its gain over straight lines in the same terms, as a chi-square.
    """
    fit = _blank(sample, descriptors, most_slopes)
    rows = _Likelihood(sample, descriptors, fit)
    scales, overall = _Scales(rows), sample.weight @ rows.event / sample.weight.sum()
    variance, mean = scales.first, torch.zeros_like(scales.first)
    mean[scales.constant] = overall.logit()
    odds, columns = rows.linearised(mean)

    def straight(change: Tensor) -> Tensor:
        """One step from a constant rate is the linear regression under the same prior."""
        return (overall + overall * (1 - overall) * change).clamp(0, 1)

    for number in range(MOST_STEPS):
        step, root = rows.newton(columns, odds.sigmoid(), mean, variance)
        if number == 0:
            change = columns @ step
            bend = (odds + change).sigmoid() - straight(change)
            if rows.chi_square(rows.amount * bend) < least_bend:
                return replace(fit, mean=mean + step, root=root), 0.0
        before = rows.loss(odds, mean, variance)
        for stride in 0.5 ** torch.arange(MOST_STEPS):
            odds, columns = rows.linearised(moved := mean + stride * step)
            if (after := rows.loss(odds, moved, variance)) <= before:
                break
        fit = replace(fit, mean=(mean := moved), root=root)
        if before - after < SETTLED_GAIN:
            break
        variance = scales.learned(variance, fit)
    lines = straight(columns @ rows.newton(columns, overall, 0 * mean, variance)[0])
    without, left = (
        rows.chi_square(sample.outcome - rows.amount * rate) for rate in (lines, odds.sigmoid())
    )
    return fit, without - left
