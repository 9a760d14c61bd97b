"""RHO's objective over several metrics: the expected worth of the final choice among contenders.

More data move every metric's mean, and shrink the margin that a guardrail's bound needs. With one
objective the worth is that of the best contender that clears its bounds; with several, it is the
hypervolume of those that do. The metrics' errors are taken to be independent.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.allocators.contenders import Contenders
from ax_rho.allocators.roots import batch_effect, learned
from ax_rho.allocators.stake import Stake, above_worst, reach, weightings
from ax_rho.linalg import normal_draws, pad_to

# Pairs of opposite draws of the future.
FUTURES = 256
# A bound is cleared gradually, over this many standard errors, so that the worth has a slope.
RAMP = 0.2
# Directions with less than this share of the largest variance are left out, as rounding.
LEAST_VARIANCE = 1e-10


class _Forecast:
    """One metric's final means for the contenders: `mean + loadings @ change`.

    The change is in a few standard normal factors, and has covariance `I - what is left of them`.
    """

    def __init__(self, stake: Stake, contenders: Contenders) -> None:
        posterior, chosen = stake.posterior, contenders.probabilities * contenders.weight[:, None]
        exposure = chosen.mT @ contenders.decision.targets[:, : stake.width]
        exposure[:, stake.baseline] -= stake.ratio * exposure.sum(1)
        if stake.threshold is None:  # A move that all contenders share changes nothing.
            exposure -= exposure.mean(0)
        own = (exposure.transpose(0, 1) @ posterior.own).transpose(0, 1).flatten(1)
        root = torch.cat([own, exposure.flatten(1) @ posterior.shared.flatten(0, 1)], 1)
        values, vectors = torch.linalg.eigh(root @ root.T)
        kept = values > LEAST_VARIANCE * values[-1].clamp_min(0)
        sd, vectors = values[kept].flip(0).sqrt(), vectors[:, kept].flip(1)
        self.loadings = vectors * sd
        self.exposure = torch.einsum("nr,nap->apr", vectors / sd, exposure)

        mean, variance = (exposure * posterior.mean).sum((1, 2)), self.loadings.square().sum(1)
        if stake.by_person is not None:
            mean = mean + (chosen * stake.by_person).sum((1, 2))
        mean = above_worst(mean, variance) if stake.threshold is None else mean - stake.threshold
        self.unit = (mean.clamp_min(0) + variance.sqrt()).max().clamp_min(1e-300)
        self.mean, self.loadings = mean / self.unit, self.loadings / self.unit

        self.posterior, self.width = posterior, stake.width
        self.shared = torch.cat([posterior.shared, batch_effect(posterior)], -1)
        self.precision = posterior.noise_variance.reciprocal()[:, None, None]

    def update(self, gram: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Draws of the final means (n_futures, n_contenders), and their final variance."""
        posterior, exposure = self.posterior, self.exposure
        information = gram[:, : self.width, : self.width] * self.precision
        after = learned(posterior.own, self.shared, information)
        # The coming batches' effect blurs their outcomes, but is no part of a contender's mean.
        effect = posterior.batch_variance.sqrt() * after.factor_root[-1]
        shared = (after.shared.mT @ exposure).sum(0) - effect[:, None] * exposure[:, 0].sum(0)
        own = after.own @ exposure
        self.pull = own + after.shared @ shared  # the factors' covariance with the coefficients
        left = exposure.flatten(0, 1).T @ own.flatten(0, 1) + shared.T @ shared
        values, self.axes = torch.linalg.eigh(left)
        self.roots = (1 - values).clamp(LEAST_VARIANCE, 1).sqrt()
        # The symmetric root moves smoothly with the plan, so that fixed draws compare plans well.
        self.draws, turned = draws, self.loadings @ self.axes
        moves = draws @ (self.axes * self.roots @ turned.T).to(draws)
        variance = turned.square() @ values.clamp_min(0)
        return self.mean.to(draws) + torch.cat([moves, -moves]), variance.to(draws)

    def slope(self, in_means: Tensor, in_variance: Tensor) -> Tensor:
        """M (n_arms, width, width), from the worth's slopes in what `update` returned.

        Information dH takes `pull' dH pull` from what is left. On the axes of that, a change dC
        in a covariance changes its symmetric root by `dC_ij / (root_i + root_j)`.
        """
        along, against = in_means.chunk(2)
        turned = self.loadings @ self.axes
        in_root = self.axes.T @ (self.draws.T @ (along - against)).to(turned) @ turned
        slope = (in_root + in_root.T) / (2 * (self.roots + self.roots[:, None]))
        slope -= turned.T * in_variance.to(turned) @ turned
        pull = self.pull @ self.axes
        return pull @ slope @ pull.mT * self.precision


class Prospect(NamedTuple):
    """The objective at one allocation, and the tensors in which it has slopes."""

    soft_gain: Tensor
    worth: Tensor  # the same, with its graph
    forecasts: list[Tensor]  # each metric's means, then its variance


class JointLookahead:
    """Scores the Gram matrices (n_arms, n_columns, n_columns) of the units that a plan adds."""

    on_sample, restarts = True, False

    def __init__(self, contenders: Contenders, unit: Tensor, pending: Tensor | None) -> None:
        """The worth is given in a `unit` of the objective. `pending` units come under any plan."""
        stakes, generator = contenders.stakes, contenders.generator
        self.metrics = [_Forecast(stake, contenders) for stake in stakes.all]
        self.width = contenders.decision.targets.shape[-1]
        self.n_objectives, self.pending = len(stakes.objectives), pending
        sizes = [metric.loadings.shape[1] for metric in self.metrics]
        like = contenders.weight.float()
        draws = normal_draws(FUTURES, sum(sizes) + 1, generator).T.to(like)
        self.draws = draws[:, 1:].split(sizes, 1)
        order = torch.randperm(FUTURES, generator=generator)  # Two Sobol nets are not independent.
        self.directions = (
            weightings(FUTURES, self.n_objectives, generator)[order].repeat(2, 1).to(like)
        )
        units = torch.stack([metric.unit for metric in self.metrics[: self.n_objectives]])
        self.scale = units.log().mean().exp() / unit

        self.sigmas = [guardrail.sigmas for guardrail in stakes.guardrails]
        # The status quo stays if nothing is shown safe, so it needs no margin.
        control = stakes.status_quo
        self.stays = like.new_zeros(len(contenders.probabilities), dtype=torch.bool)
        if control is not None:
            self.stays = (contenders.probabilities[..., control] == 1).all(-1)
            for guardrail in self.metrics[self.n_objectives :]:
                self.stays &= guardrail.mean >= -LEAST_VARIANCE

    def __call__(self, gram: Tensor) -> Prospect:
        gram = gram if self.pending is None else gram + self.pending
        pairs = zip(self.metrics, self.draws, strict=True)
        found = [part.requires_grad_() for metric, z in pairs for part in metric.update(gram, z)]
        with torch.enable_grad():
            worth = self._worth(found[::2], found[1::2])
        return Prospect(worth.detach(), worth, found)

    def _worth(self, means: list[Tensor], variances: list[Tensor]) -> Tensor:
        """In each future, the best reach of the contenders that clear their bounds, on average.

        The bounds are blurred by one logistic error. So, from the safest contender on, each adds
        its gain over all safer ones, times the chance that it clears.
        """
        count = self.n_objectives
        volume = reach(means[:count], self.directions).clamp_min(0) ** count
        if self.sigmas:
            each = zip(means[count:], variances[count:], self.sigmas, strict=True)
            spare = [mean * (var + LEAST_VARIANCE).rsqrt() - sigmas for mean, var, sigmas in each]
            least = torch.stack(spare).amin(0).masked_fill(self.stays, torch.inf)
            least, order = least.sort(descending=True)
            best = volume.gather(1, order).cummax(1).values
            gains = best.diff(dim=1, prepend=torch.zeros_like(best[:, :1]))
            volume = (gains * (least / RAMP).sigmoid()).sum(1)
        else:
            volume = volume.max(1).values
        return self.scale * (volume.double().mean() + 1e-300) ** (1 / count)

    def value(self, outlook: Prospect) -> Tensor:
        return outlook.soft_gain

    def gradient(self, outlook: Prospect) -> Tensor:
        """M (n_arms, n_columns, n_columns): a unit x on arm a adds `x' M_a x` to the worth."""
        slopes = torch.autograd.grad(outlook.worth, outlook.forecasts, materialize_grads=True)
        each = zip(self.metrics, slopes[::2], slopes[1::2], strict=True)
        width = self.width
        return torch.stack([pad_to(m.slope(a, b), width, width) for m, a, b in each]).sum(0)
