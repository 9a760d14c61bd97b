"""The default exploration: tempered posterior sampling, on a few arms until they teach the rest."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.allocators.interface import Policy, with_floor
from ax_rho.allocators.top_two import BARRED, grid_width, log_chance_best
from ax_rho.data.tables import codec
from ax_rho.linalg import by_columns, by_row_blocks, quadratic_form
from ax_rho.models.observed_rows import Rows
from ax_rho.models.posterior import Posterior

LEAST_OPEN_ARMS = 4
# Arms open slowly for this many rows a column, then ever faster: the subspace is found by
# then if there is one, and an arm opened early has longer to repay its cost.
SLOW_ROWS_PER_COLUMN = 4
# An arm's promise is its edge over the average arm for the units that it suits best.
PROMISE_QUANTILE = 0.9
# No more arms open than this share of the run can learn: one more would not repay its cost.
LEARNING_SHARE = 0.3
# Each arm costs the same to learn and adds less than the last, so a long run opens a number that
# grows only as the square root of what it could learn. The two bounds meet at 200 arms' worth.
ROOT_FACTOR = 4.3
LEAST_SPREAD, SPREAD_GROWTH = 0.25, 0.13
# An arm this many standard deviations behind the leader is scored against the leader alone.
CONTENDER_GAP = 3.5
# Keeps the odds of a hopeless arm in range, and in order.
LEAST_LOG_CHANCE = -300.0


@codec.registered("FactorSamplingPolicy")
@dataclass(frozen=True)
class FactorSamplingPolicy:
    """The chance that each arm is best under a Gaussian summary of the posterior's draws.

    An arm's uncertainty is a full covariance along `directions`, and one variance for every
    direction outside them.
    """

    mean: Tensor  # (n_arms, n_columns)
    directions: Tensor  # (n_columns, n_directions), orthonormal
    covariance: Tensor  # (n_arms, n_directions, n_directions)
    outside_variance: Tensor  # (n_arms,)
    open_arms: Tensor  # (n_arms,), bool: the others win only for units with no open arm allowed
    spread: float = 1.0  # 1 is plain Thompson sampling
    rough: bool = False  # see `log_chance_best`
    noise_variance: Tensor | None = None  # (); None leaves the variances as they are
    typical_variance: Tensor | None = None  # (n_arms,): `variance`, averaged over people

    def variance(self, design: Tensor) -> Tensor:
        """The uncertainty of each unit's mean under each arm, (n_units, n_arms)."""
        inside = design @ self.directions
        outside = (design.square().sum(-1) - inside.square().sum(-1)).clamp_min(0)
        return quadratic_form(inside, self.covariance).addr_(outside, self.outside_variance)

    def _sampled_variance(self, design: Tensor) -> Tensor:
        """`spread^2 c log(1 + v / noise)` for a variance v, where c leaves a typical v as it is.

        The log is the information that a unit would give, so an unusual one is not spent on doubt
        that it could not remove.
        """
        variance = by_columns(self.variance(design))
        if self.typical_variance is not None and self.noise_variance is not None:
            typical = self.typical_variance.clamp_min(1e-200)
            scale = typical / (typical / self.noise_variance).log1p()
            variance = variance.clamp_min_(0).div_(self.noise_variance).log1p_().mul_(scale)
        return variance.mul_(self.spread**2).clamp_min_(1e-200)

    def _log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        variance = self._sampled_variance(design)
        competing = self.open_arms
        if allowed is not None:
            competing = competing & allowed
            competing = competing | (allowed & ~competing.any(-1, keepdim=True))
        # Masks are applied as 0s and 1s: selecting by a mask costs ten times a product.
        left_out = (~competing).to(design)
        mean = by_columns(design @ self.mean.T)
        top, leader = mean.add(left_out, alpha=BARRED).max(-1, keepdim=True)
        # z = (leader's mean - arm's mean) / sd of that gap; an arm that is left out is far behind.
        gap = (top - mean).mul_((variance + variance.gather(-1, leader)).rsqrt_())
        gap = gap.clamp_min_(2 * CONTENDER_GAP * left_out).clamp_max_(1e30)
        gap = gap.float() if self.rough else gap
        # A far arm's log chance, -z^2 / 2 - log(1 + z) - 2, is a little under the normal tail's.
        far = gap.square().div_(-2).sub_(2).clamp_min_(LEAST_LOG_CHANCE).sub_(gap.log1p())

        is_far = gap.clone().ge_(CONTENDER_GAP)
        mean, n_arms = mean.add_(is_far.to(mean), alpha=BARRED), len(self.mean)
        most = n_arms - int(is_far.sum(-1).min()) if len(design) else 1
        if self.rough and most > n_arms // 4:
            log_best = log_chance_best(mean, variance.sqrt_(), rough=True)
        else:  # Late in a run few of the arms contend for any one unit: integrate only those.
            near = gap.topk(most, largest=False, sorted=False).indices
            sd = variance.gather(-1, near).sqrt_()
            log_near = log_chance_best(mean.gather(-1, near), sd, rough=self.rough)
            log_best = torch.zeros_like(far).scatter_(-1, near, log_near)
        # With a weight of 0 or 1, lerp picks the integral or the tail.
        return log_best.clamp_min_(-(CONTENDER_GAP**2)).lerp_(far, is_far).to(design)

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        width = grid_width(len(self.mean), rough=True)
        return by_row_blocks(self._log_weights, width, design, allowed)


@codec.registered("ProbingPolicy")
@dataclass(frozen=True)
class ProbingPolicy:
    """A policy with a `share` of each unit's probability split evenly; stored batches have it."""

    policy: Policy
    share: float

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        scores = self.policy.log_weights(design, allowed)
        return with_floor(
            scores if allowed is None else scores.where(allowed, BARRED), self.share
        ).log_()


def tempered_spread(batches_left: int | None) -> float:
    """The multiple of the posterior's spread to sample with; `batches_left` counts this one.

    Exploring pays only through later batches, and the optimism that it warrants grows slowly
    with their number.
    """
    if batches_left is None:
        return 1.0
    return min(1.0, max(LEAST_SPREAD, SPREAD_GROWTH * math.log(batches_left)))


def arms_to_open(
    rows: Rows, rows_per_arm: float, batch_size: float, batches_left: int | None
) -> int:
    """How many arms the run can afford to learn, as of the end of this batch.

    Rows spread over many unrelated arms teach little about any of them. The same rows on a
    few arms reveal the directions that all share, after which an arm needs only a few rows.
    """
    reached, n_columns = rows.n_units + batch_size, rows.design.shape[1]
    count = reached * max(1, reached / (SLOW_ROWS_PER_COLUMN * n_columns)) / rows_per_arm
    if batches_left is not None:
        learnable = (rows.n_units + batch_size * batches_left) / rows_per_arm
        count = min(count, LEARNING_SHARE * learnable, ROOT_FACTOR * math.sqrt(learnable))
    return max(LEAST_OPEN_ARMS, math.ceil(count))


def open_arms(mean: Tensor, sample: Tensor, count: int, live: Tensor) -> Tensor:
    """The `count` most promising of the `live` arms for a `sample` of units: (n_arms,), bool."""
    edge = sample @ (mean - mean.mean(0)).T
    promise = edge.quantile(PROMISE_QUANTILE, dim=0).where(live, -math.inf)
    return promise.argsort(descending=True, stable=True).argsort() < count


def sampling_policy(
    posterior: Posterior, directions: Tensor, rows: Rows, count: int, live: Tensor
) -> FactorSamplingPolicy:
    """Thompson sampling among `count` of the `live` arms, from a posterior of shared factors."""
    directions, sample = torch.linalg.qr(directions).Q, rows.sample_design()
    (n_columns, n_directions), noise = directions.shape, posterior.noise_variance.mean()
    # What all arms share cannot change the winner. It is taken from the arms that are best known:
    # those with many units, unless time has put their level in doubt.
    level_variance = (sample.mean(0) @ posterior.shared).square().sum(-1)
    known_by = 1 / (noise / rows.arm_weight + level_variance)
    loadings = posterior.shared.mT
    loadings = loadings - torch.tensordot(known_by / known_by.sum(), loadings, 1)
    inside = loadings @ directions
    whole, within = (torch.linalg.matrix_norm(part).square() for part in (loadings, inside))
    policy = FactorSamplingPolicy(
        mean=posterior.mean,
        directions=directions,
        covariance=inside.mT @ inside,
        outside_variance=(whole - within).clamp_min(0) / max(1, n_columns - n_directions),
        open_arms=open_arms(posterior.mean, sample, count, live),
    )
    return replace(policy, noise_variance=noise, typical_variance=policy.variance(sample).mean(0))
