"""A logistic regression on people and arms, by Laplace's method, with learned scales.

    log odds = level(arm) + batch effect + a'x + sum_j (d_j u_j + k_j u_j^2),  with u_j = b_j'x

d_j is an ordered descriptor of the arm, such as its dose, and the level is a parabola in each,
plus the arm's own effect. The square lets a person's best dose move without their best rate
moving too. Without it, a design that gives people their best doses would mislead the fit.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from ax_rho.linalg import inverse_root
from ax_rho.models.sample import Sample
from ax_rho.models.statistics import MOST_PERIODS

# Typical standard deviations on the log odds: of the level and the parabolas, which is taken as
# given; and of each other group's whole effect, which counts as one coefficient's worth of data.
VAGUE_SD, TYPICAL_SD = 3.0, 0.5
# Slopes follow Student's law with this freedom, since a few features often do most of the work.
SLOPE_FREEDOM = 2.0
MOST_OWN_LEVELS = 64  # Arms with fewer rows than these have only the parabolas.
MOST_STEPS, SETTLED_GAIN = 20, 0.1  # The gain of a step is in log likelihood.


@dataclass(frozen=True)
class Logistic:
    """The fit. Coefficients are in the order a, each b_j, the k_j, the arms', the batches'."""

    centre: Tensor  # (n_inputs,): for the leading columns of the design
    unit: Tensor  # (n_inputs,)
    origin: Tensor  # (n_descriptors,)
    spread: Tensor  # (n_descriptors,)
    own: Tensor  # the arms that have a level of their own
    mean: Tensor  # (n_coefficients,)
    root: Tensor  # of the coefficients' covariance
    gain: float = 0.0  # over straight lines in the same terms, as a chi-square

    def features(self, design: Tensor) -> Tensor:
        return (design[:, : len(self.centre)] - self.centre) / self.unit

    def arm_columns(self, descriptors: Tensor) -> Tensor:
        """(n_arms, any): the standardised descriptors, their squares, 1, and the own levels."""
        placed = (descriptors - self.origin) / self.spread
        own = torch.arange(len(placed))[:, None] == self.own
        return torch.cat([placed, placed.square(), placed.new_ones(len(placed), 1), own], 1)

    def parts(self, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """a beside the b_j, (n_inputs, 1 + n_descriptors); the k_j; and the rest."""
        count, width = len(self.origin), len(self.centre)
        slopes, bends, rest = coefficients.tensor_split(
            [(1 + count) * width, (1 + count) * width + count]
        )
        return slopes.view(-1, width).T, bends, rest

    def by_arm(self, descriptors: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Each arm's log odds are `[index, index^2] @ loading + level`, in the average batch."""
        (_, bends, rest), arms = self.parts(coefficients), self.arm_columns(descriptors)
        loading = torch.cat([arms.new_ones(1, len(arms)), arms.T[: len(bends)]])
        squares = torch.cat([bends.new_zeros(1), bends])[:, None].expand_as(loading)
        return torch.cat([loading, squares]), arms @ rest[: arms.shape[1]]

    def rates(self, design: Tensor, descriptors: Tensor, coefficients: Tensor) -> Tensor:
        """(n_people, n_arms)."""
        index = self.features(design) @ self.parts(coefficients)[0]
        return rates_at(index, *self.by_arm(descriptors, coefficients))


def rates_at(index: Tensor, loading: Tensor, level: Tensor) -> Tensor:
    return (torch.cat([index, index * index], -1) @ loading + level).sigmoid()


def _blank(sample: Sample, descriptors: Tensor) -> Logistic:
    """The units of the features and descriptors, from the sample's rows alone."""
    # Later columns may belong to categories that these rows lack, and that other designs omit.
    design = sample.design[:, : int(sample.design.any(0).nonzero().max()) + 1]
    placed, sizes = descriptors[sample.arm], torch.bincount(sample.arm)
    origin, empty = placed.mean(0), design.new_zeros(0)
    spread = (placed - origin).square().mean(0).sqrt()
    own = sizes.argsort(descending=True, stable=True)[: min(MOST_OWN_LEVELS, (sizes > 0).sum())]
    return Logistic(design.mean(0), design.std(0).clamp_min(1), origin, spread, own, empty, empty)


def _learned(variance: Tensor, fit: Logistic, group: Tensor, typical: Tensor) -> Tensor:
    """The next prior variances: MacKay's update for each group, then Student's for each slope."""
    used, squares = 1 - fit.root.square().sum(1) / variance, fit.mean.square()
    scale = ((typical + torch.bincount(group, squares)) / (1 + torch.bincount(group, used)))[group]
    own = (SLOPE_FREEDOM * scale + squares) / (SLOPE_FREEDOM + used)
    learned = torch.where(group <= 1 + len(fit.origin), own, scale)
    return torch.where(group == 0, variance, learned)


def fit_logistic(sample: Sample, descriptors: Tensor) -> Logistic:
    """Gauss-Newton steps on the log posterior, alternating with the scales.

    Args:
        sample: Rows whose outcomes are 0 or 1, with some of each.
        descriptors: (n_arms, n_descriptors), each of which varies among the sample's arms.
    """
    fit, outcome, weight = _blank(sample, descriptors), sample.outcome, sample.weight
    x, arms, count = fit.features(sample.design), fit.arm_columns(descriptors), len(fit.origin)
    period = sample.batch * MOST_PERIODS // (sample.batch.max() + 1)
    periods = one_hot(period.unique(return_inverse=True)[1]).to(x)
    levels = torch.cat([arms[sample.arm], periods - periods.mean(0)], 1)
    placed = levels[:, :count]

    def linearised(coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log odds, and their derivatives in the coefficients."""
        slopes, bends, rest = fit.parts(coefficients)
        shared, index = (x @ slopes).tensor_split([1], 1)
        odds = shared[:, 0] + (index * (placed + bends * index)).sum(1) + levels @ rest
        crossed = ((placed + 2 * bends * index)[:, :, None] * x[:, None]).flatten(1)
        return odds, torch.cat([x, crossed, index.square(), levels], 1)

    def loss(odds: Tensor, coefficients: Tensor) -> Tensor:
        return weight @ (softplus(odds) - outcome * odds) + (coefficients**2 / variance).sum() / 2

    def newton(columns: Tensor, rate: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        weighted = columns * (weight * rate * (1 - rate)).sqrt()[:, None]
        root = inverse_root(weighted.T @ weighted + variance.reciprocal().diag())
        return root @ (root.T @ (weight * (outcome - rate) @ columns - start / variance)), root

    # Group 0 keeps its scale. Then come a, each b_j, the arms' own levels and the batches'.
    sizes = [x.shape[1]] * (1 + count) + [3 * count + 1, len(fit.own), periods.shape[1]]
    group = torch.tensor([*range(1, count + 2), 0, count + 2, count + 3])
    group = group.repeat_interleave(torch.tensor(sizes))
    typical = x.new_full((count + 4,), TYPICAL_SD**2)
    typical[1 : count + 2] /= x.var(0).sum().clamp_min(1)
    variance, first = typical[group], (1 + count) * x.shape[1] + count
    variance[first : first + 2 * count + 1] = VAGUE_SD**2
    overall, mean = weight @ outcome / weight.sum(), torch.zeros_like(variance)
    mean[first + 2 * count] = overall.logit()
    odds, columns = linearised(mean)
    for _ in range(MOST_STEPS):
        (step, root), before = newton(columns, odds.sigmoid(), mean), loss(odds, mean)
        for stride in 0.5 ** torch.arange(MOST_STEPS):
            odds, columns = linearised(moved := mean + stride * step)
            if (after := loss(odds, moved)) <= before:
                break
        fit = replace(fit, mean=(mean := moved), root=root)
        if before - after < SETTLED_GAIN:
            break
        variance = _learned(variance, fit, group, typical)
    # One step from a constant rate is the linear regression under the same prior.
    noise = overall * (1 - overall)
    straight = overall + noise * columns @ newton(columns, overall, 0 * mean)[0]
    errors = ((outcome - rates).square() for rates in (straight.clamp(0, 1), odds.sigmoid()))
    return replace(fit, gain=float(weight @ torch.sub(*errors) / noise))
