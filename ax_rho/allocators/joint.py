"""RHO's objective over several metrics: the expected worth of the final choice among contenders.

More data move every metric's mean, and shrink the margin that a guardrail's bound needs. With one
objective the worth is that of the best contender that clears its bounds; with several, it is the
hypervolume of those that do, less that of true frontier arms which would be left off the list.
The metrics' errors are taken to be independent.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.allocators.contenders import Contenders
from ax_rho.allocators.roots import batch_effect, learned
from ax_rho.allocators.stake import Stake, above_worst, reach, weightings
from ax_rho.linalg import identity_like, normal_draws, pad_to

# Pairs of opposite draws of the future.
FUTURES = 512
# A bound is cleared gradually, over this many standard errors, so that the worth has a slope.
RAMP = 0.2
# What a true frontier arm that is left off the list costs, against choosing from the list wrongly.
# After an even split the second loss is about this many times the first, so both then count alike.
OMISSION = 4.0
# Directions with less than this share of the largest variance are left out, as rounding.
LEAST_VARIANCE = 1e-10


class _Forecast:
    """One metric's final means for the contenders: `mean + loadings @ change`.

    The change is in a few standard normal factors, and has covariance `I - what is left of them`.
    """

    draws: Tensor  # (n_futures / 2, n_factors), standard normal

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
        if stake.by_person is not None and contenders.stakes.mixes:
            mean = mean + (chosen * stake.by_person).sum((1, 2))
        mean = above_worst(mean, variance) if stake.threshold is None else mean - stake.threshold
        self.unit = (mean.clamp_min(0) + variance.sqrt()).max().clamp_min(1e-300)
        self.mean, self.loadings = mean / self.unit, self.loadings / self.unit

        self.posterior, self.width = posterior, stake.width
        self.shared = torch.cat([posterior.shared, batch_effect(posterior)], -1)
        self.precision = posterior.noise_variance.reciprocal()[:, None, None]

    def left_after(self, gram: Tensor) -> Tensor:
        """The factors' covariance once units with these Gram matrices are in."""
        posterior, exposure = self.posterior, self.exposure
        information = gram[:, : self.width, : self.width] * self.precision
        after = learned(posterior.own, self.shared, information)
        # The coming batches' effect blurs their outcomes, but is no part of a contender's mean.
        effect = posterior.batch_variance.sqrt() * after.factor_root[-1]
        shared = (after.shared.mT @ exposure).sum(0) - effect[:, None] * exposure[:, 0].sum(0)
        own = after.own @ exposure
        self.pull = own + after.shared @ shared  # the coefficients' covariance with the factors
        left = exposure.flatten(0, 1).T @ own.flatten(0, 1) + shared.T @ shared
        values, axes = torch.linalg.eigh(left)
        return axes * values.clamp(LEAST_VARIANCE, 1 - LEAST_VARIANCE) @ axes.T

    def means(self, root: Tensor) -> Tensor:
        """Draws (n_futures, n_contenders), if the factors move by `root` times standard normals."""
        moves = self.draws @ (self.loadings @ root).T.float()
        return self.mean.float() + torch.cat([moves, -moves])

    def covariance(self, of_factors: Tensor) -> Tensor:
        return (self.loadings @ of_factors @ self.loadings.T).float()


class Prospect(NamedTuple):
    """The objective at one allocation, and what its gradient needs."""

    soft_gain: Tensor
    worth: Tensor  # the same, as a function of `left`
    left: list[Tensor]  # from each metric's `left_after`


class JointLookahead:
    """Scores the Gram matrices (n_arms, n_columns, n_columns) of the units that a plan adds."""

    on_sample, restarts = True, False

    def __init__(self, contenders: Contenders, unit: Tensor, pending: Tensor | None) -> None:
        """The worth is given in a `unit` of the objective. `pending` units come under any plan."""
        stakes, generator, like = contenders.stakes, contenders.generator, contenders.weight.float()
        targets, self.pending = contenders.decision.targets, pending
        self.moments = targets.T * contenders.weight @ targets
        self.count = count = len(stakes.objectives)
        self.metrics = [_Forecast(stake, contenders) for stake in stakes.all]
        self.sigmas = [guardrail.sigmas for guardrail in stakes.guardrails]
        self.scale = torch.stack([m.unit for m in self.metrics[:count]]).log().mean().exp() / unit

        sizes = [metric.loadings.shape[1] for metric in self.metrics]
        directions, *draws = normal_draws(FUTURES, count + sum(sizes), generator).T.split(
            [count, *sizes], 1
        )
        self.directions = weightings(directions).repeat(2, 1).to(like)
        for metric, normal in zip(self.metrics, draws, strict=True):
            metric.draws = normal.to(like)

        # The status quo stays if nothing is shown safe, so it needs no margin.
        self.stays = like.new_zeros(len(contenders.probabilities), dtype=torch.bool)
        if stakes.status_quo is not None:
            self.stays = (contenders.probabilities[..., stakes.status_quo] == 1).all(-1)
            for guardrail in self.metrics[count:]:
                self.stays &= guardrail.mean >= -LEAST_VARIANCE
        self.lists = count > 1 and not stakes.mixes and len(self.stays) > 1

    def __call__(self, gram: Tensor) -> Prospect:
        gram = gram if self.pending is None else gram + self.pending
        left = [metric.left_after(gram).requires_grad_() for metric in self.metrics]
        with torch.enable_grad():
            volume = self._chosen(left) - (OMISSION * self._omitted(left) if self.lists else 0)
            worth = self.scale * volume.double().mean() / self.count
        return Prospect(worth.detach(), worth, left)

    def _volume(self, means: list[Tensor]) -> Tensor:
        return reach(means[: self.count], self.directions).clamp_min(0) ** self.count

    def _chosen(self, left: list[Tensor]) -> Tensor:
        """In each future, the volume of the best contender that clears its bounds.

        The bounds are blurred by one logistic error. So, from the safest contender on, each adds
        its gain over all safer ones, times the chance that it clears.
        """
        pairs = list(zip(self.metrics, left, strict=True))
        means = [m.means(torch.linalg.cholesky(identity_like(each) - each)) for m, each in pairs]
        if not self.sigmas:
            return self._volume(means).max(1).values
        errors = [
            (m.covariance(each).diag() + LEAST_VARIANCE).sqrt() for m, each in pairs[self.count :]
        ]
        spare = zip(means[self.count :], errors, self.sigmas, strict=True)
        least = torch.stack([room / error - sigmas for room, error, sigmas in spare]).amin(0)
        least, order = least.masked_fill(self.stays, torch.inf).sort(descending=True)
        best = self._volume(means).gather(1, order).cummax(1).values
        gains = best.diff(dim=1, prepend=torch.zeros_like(best[:, :1]))
        return (gains * (least / RAMP).sigmoid()).sum(1)

    @cached_property
    def _truth(self) -> tuple[Tensor, Tensor, Tensor]:
        """With each future's draws as the truth: its best arm, that arm's lead, and its rivals."""
        means = [metric.means(identity_like(metric.loadings)) for metric in self.metrics]
        safe = torch.ones_like(means[0])
        for room in means[self.count :]:
            safe *= room >= 0
        top, arms = (self._volume(means) * safe).topk(2)
        return arms[:, 0], top[:, 0] - top[:, 1], safe.scatter(1, arms[:, :1], 0)

    def _omitted(self, left: list[Tensor]) -> Tensor:
        """The best arm's lead, times the chance that some rival will seem better in everything.

        Given true factors z, their final means are `(I - left) z`, with covariance `left - left^2`.
        """
        best, lead, beaten = self._truth
        for metric, each in zip(self.metrics[: self.count], left, strict=False):
            means = metric.means(identity_like(each) - each)
            covariance = metric.covariance(each - each @ each)
            apart = (covariance.diag() + covariance.diag()[:, None] - 2 * covariance).clamp_min(
                LEAST_VARIANCE
            )
            beaten = beaten * torch.special.ndtr(
                (means - means.gather(1, best[:, None])) * apart.rsqrt()[best]
            )
        return lead * (1 - (-beaten.sum(1)).exp())

    def value(self, outlook: Prospect) -> Tensor:
        return outlook.soft_gain

    def gradient(self, outlook: Prospect) -> Tensor:
        """M (n_arms, n_columns, n_columns): a unit x on arm a adds `x' M_a x` to the worth.

        Information dH takes `pull' dH pull` from what is left of a metric's factors.
        """
        slopes = zip(self.metrics, torch.autograd.grad(outlook.worth, outlook.left), strict=True)
        each = [m.pull @ (slope + slope.T) @ m.pull.mT * m.precision / -2 for m, slope in slopes]
        width = len(self.moments)
        form = torch.stack([pad_to(part, width, width) for part in each]).sum(0)
        if not self.sigmas:
            return form
        # A bound rests on means that are weighted by probabilities, and widens if those differ
        # between people. So all people get the mean slope, and with it the same shares.
        return pad_to((form * self.moments).sum((1, 2), keepdim=True), width, width)
