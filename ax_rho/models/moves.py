"""How the arms, and the level that they share, may move between batches; and what the data show.

A path may *walk*, by a small step in every batch; *wobble*, by an amount that is gone in the next
batch; and now and then *jump*, by about as much as the arms differ. The sizes of walks and wobbles
are learned, and are most likely zero. A jump is always possible, and only watching an arm rules one
out, so doubt about a dropped arm grows.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ax_rho.linalg import pad_to
from ax_rho.models.hierarchical import outcome_kurtosis, outcome_variance
from ax_rho.models.paths import Law, Likelihood, Paths
from ax_rho.models.statistics import Statistics

# Prior chances that the arms walk, and that they wobble. Wobbles are common in real experiments.
WALK_CHANCE, WOBBLE_CHANCE = 0.1, 0.2
N_SIZES = 5  # from the least that the data could show to a jump's, evenly spaced in logs
# An arm that is t batches old jumps with a chance of `JUMP_CHANCE + NOVELTY / t`. More than
# `FEW_ARMS` arms share the chance of that many.
JUMP_CHANCE, NOVELTY, FEW_ARMS = 0.01, 0.08, 5
JUMP_SIZE = 1.5  # in ranges of the arms' levels
MOST_ARMS = 16  # The sizes are learned from those that are best measured in several periods.
MOST_PRECISION = 1e7  # of all cells, in jumps: noise-free outcomes would leave no digits


@dataclass(frozen=True)
class Cells:
    """A steady fit's mean residual for each arm in each period, oldest first.

    One more period stands for *now*: it has no units, no step into it, and no wobble.
    """

    residual: Tensor  # (..., n_arms, n_periods)
    precision: Tensor  # the same shape; 0 where the arm had no unit
    span: Tensor  # (n_periods,): batches in each period; infinite for now
    gaps: Tensor  # (n_periods,): batches from the middle of the period before; 0 for the first
    level: Tensor  # (..., n_arms): the fit's mean of each arm, for the average unit
    own_jump: Tensor  # (...,): the standard deviation of an arm's jump
    shared_jump: Tensor  # (...,)

    @classmethod
    def of(cls, data: Statistics, span: Tensor, mean: Tensor, noise_variance: Tensor) -> "Cells":
        """From `in_periods`' sums and spans, and the steady fit's coefficients and noise."""
        design, past = data.batch_design, data.batch_outcome.shape[-1] - len(span)
        units, mean = design[..., 0, :], mean - pad_to(data.centre[..., None, None], mean.shape[-1])
        total = data.batch_outcome - (mean[..., None, :] @ design)[..., 0, :]
        if past:  # Another experiment's batches are moved to the first one's level, and join it.
            level = total.sum(-2, keepdim=True) / units.sum(-2, keepdim=True)
            total[..., :past] += (units * (level[..., past, None] - level))[..., :past]
            total, units = (
                sums[..., past:] + pad_to(sums[..., :past].sum(-1, keepdim=True), len(span))
                for sums in (total, units)
            )
        # One outlier, rare event or large order in a small cell is no sign of change.
        tails = (outcome_kurtosis(data, outcome_variance(data)) - 1).clamp_min(0)[..., None, None]
        precision = units / (noise_variance[..., None] * (1 + tails / units.clamp_min(1)))
        residual, average = total / units.clamp_min(1e-300), design.sum((-3, -1))[..., None]
        level = (mean @ (average / average[..., :1, :]))[..., 0]
        own_jump, shared_jump = _jump_sizes(residual, precision, level)
        kept = (MOST_PRECISION / (precision.sum((-2, -1)) * shared_jump**2)).clamp_max(1)
        residual, precision = pad(residual, (0, 1)), pad(precision * kept[..., None, None], (0, 1))
        span, gaps = pad(span, (0, 1), value=math.inf), pad((span[:-1] + span[1:]) / 2, (1, 1))
        return cls(residual, precision, span, gaps, level, own_jump, shared_jump)

    @cached_property
    def own_gaps(self) -> Tensor:
        """`gaps` for each arm, whose path starts when it is first seen."""
        seen = (self.precision > 0).to(self.span)
        return self.gaps * (seen.cumsum(-1) > seen)

    @cached_property
    def in_use(self) -> Tensor:
        """Each arm's share of the latest batch, (..., 1, n_arms)."""
        return _shares(self.precision[..., None, :, -2], -1)

    def law(self, gaps: Tensor, sizes: Tensor, jumps: Tensor) -> Law:
        """A path's law, from the variances of a step and a wobble (..., 2), and of `jumps`."""
        return Law(sizes[..., :1] * gaps + jumps, sizes[..., 1:] / self.span)

    @cached_property
    def repeated(self) -> Tensor:
        """Each arm's precision outside the period in which it has most, (..., n_arms)."""
        return self.precision.sum(-1) - self.precision.amax(-1)

    @cached_property
    def starts(self) -> tuple[Tensor, Tensor]:
        """`jumps` for the arms' paths and the shared one, if they make none after they start.

        A path starts about a jump from the fit. An arm that was seen once is where the fit has it.
        """
        own = (
            self.own_jump[..., None] ** 2 * self.repeated / self.precision.sum(-1).clamp_min(1e-300)
        )
        return pad_to(own[..., None], len(self.span)), pad_to(
            self.shared_jump[..., None] ** 2, len(self.span)
        )


def _shares(weights: Tensor, axis: int | tuple[int, int]) -> Tensor:
    return weights / weights.sum(axis, keepdim=True).clamp_min(1e-300)


def _jump_sizes(residual: Tensor, precision: Tensor, level: Tensor) -> list[Tensor]:
    """From the range of the arms' levels, and that of the residuals, which is twice their spread.

    An arm's jump leaves out what the residuals of a period share, and what noise explains: one
    squared error for each degree of freedom. Neither is less than the error of all cells together.
    """
    total, seen = precision.sum((-2, -1)), precision > 0
    high, low = (level.where(seen.any(-1), end) for end in (-math.inf, math.inf))
    width = high.amax(-1) - low.amin(-1)
    apart = residual - (_shares(precision, -2) * residual).sum(-2, keepdim=True)
    own, shared = ((precision * r.square()).sum((-2, -1)) for r in (apart, residual))
    freedom = (seen.sum((-2, -1)) - seen.any(-1).sum(-1) - seen.shape[-1] + 1).clamp_min(0)
    squares = (own - freedom).clamp_min(0), shared
    return [JUMP_SIZE * (width.square() + 4 * (part + 1) / total).sqrt() for part in squares]


def _log_factor(log_chance: Tensor, prior: Tensor) -> Tensor:
    """The log Bayes factor of all hypotheses on the last axis but the first, against the first."""
    return (
        log_chance[..., 1:].logsumexp(-1) - log_chance[..., 0] - (prior.sum() / prior[0] - 1).log()
    )


def _grid(cells: Cells, largest: Tensor) -> Tensor:
    """0, and then the sizes that are weighed, (..., 1 + N_SIZES)."""
    least = cells.precision.sum((-2, -1)).rsqrt()
    ratio = (largest / least)[..., None] ** torch.linspace(0, 1, N_SIZES).to(least)
    return pad(least[..., None] * ratio, (1, 0))


class Sizes(NamedTuple):
    """The squares of the posterior mean sizes of a step and of a wobble, (..., 2)."""

    own: Tensor
    shared: Tensor
    shared_if_still: Tensor  # if the arms do not move
    effect_evidence: Tensor  # (...,): the log Bayes factor for a move of the arms
    any_evidence: Tensor  # (...,): and for any move


def weigh_sizes(cells: Cells, jumps: Tensor, known: Tensor | None = None) -> Sizes:
    """Weigh every pair of a law for the arms' paths and a law for the shared one.

    The arms stay still, walk or wobble. The shared path may do both, and each is as likely as not.
    The variances of the arms' `jumps` are given, and `Sizes.shared` may be `known` too.
    """
    like, grid = cells.span, _grid(cells, cells.own_jump)
    own = torch.stack([pad(grid, (0, N_SIZES)), pad(grid[..., 1:], (N_SIZES + 1, 0))], -1)
    moving = [WALK_CHANCE / N_SIZES] * N_SIZES + [WOBBLE_CHANCE / N_SIZES] * N_SIZES
    own_prior = like.new_tensor([1 - WALK_CHANCE - WOBBLE_CHANCE, *moving])
    if known is None:
        pairs = torch.cartesian_prod(*[torch.arange(N_SIZES + 1, device=like.device)] * 2)
        shared = _grid(cells, cells.shared_jump)[..., pairs]
        prior = own_prior.outer(like.new_tensor([N_SIZES] + [1] * N_SIZES)[pairs].prod(-1))
    else:
        shared, prior = known.sqrt()[..., None, :], own_prior[:, None]

    still = Likelihood.of(cells.residual, cells.precision).without(Law(jumps, 0 * jumps).covariance)
    judged = cells.repeated.argsort(dim=-1, descending=True, stable=True)[..., :MOST_ARMS, None]
    residual, precision, gaps, jumps = (
        part.take_along_dim(judged, -2).unsqueeze(-3)
        for part in (cells.residual, cells.precision, cells.own_gaps, jumps)
    )
    laws = cells.law(gaps, own.square().unsqueeze(-2), jumps)
    found = Likelihood.of(residual, precision).without(laws.covariance).pooled()
    # The arms that are not judged stay still under every law.
    both = zip(found.parts, still.pooled().parts, strict=True)
    by_law = Likelihood(
        *((part - part[..., :1, :, :] + rest.unsqueeze(-3)).unsqueeze(-3) for part, rest in both)
    )
    laws = cells.law(cells.gaps, shared.square(), cells.starts[1].unsqueeze(-2))
    evidence = by_law.without(laws.covariance.unsqueeze(-4), constant_only=True).constant
    joint = evidence[..., 0, 0] + prior.log()
    of_own = joint.logsumexp(-1)

    def expected(log_chance: Tensor, sizes: Tensor) -> Tensor:
        return (log_chance.softmax(-1)[..., None] * sizes).sum(-2).square()

    return Sizes(
        own=expected(of_own, own),
        shared=expected(joint.logsumexp(-2), shared),
        shared_if_still=expected(joint[..., 0, :], shared),
        effect_evidence=_log_factor(of_own, own_prior),
        any_evidence=_log_factor(joint.flatten(-2), prior.flatten()),
    )


def _jump(score: Tensor, precision: Tensor, chance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a standard normal jump of which the data have this `score` g and `precision` I.

    Returns:
        Its log odds against none, `log(chance) + (k g^2 + log k) / 2`; its mean `k g`; and the
        variance `k = 1 / (1 + I)` that the data leave it.
    """
    left = 1 / (1 + precision.clamp_min(0))
    return chance.log() + (left * score.square() + left.log()) / 2, left * score, left


def weigh_jumps(cells: Cells, paths: Paths) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh a jump of each arm into each period, together with one of the shared path or none.

    Each becomes a Gaussian step of variance `E[k; jump] / E[k]`, which gives it the same posterior
    mean: its prior variance where nothing was watched, and next to none where nothing happened.

    Returns:
        The variances of those steps for the arms (..., n_arms, n_periods) and the shared path,
        and the log Bayes factor (...,) for a jump in some arm.
    """
    gaps, own_size = cells.own_gaps, cells.own_jump[..., None, None]
    n_arms = (cells.precision.sum(-1) > 0).sum(-1)[..., None, None].to(gaps)
    chance = gaps * (JUMP_CHANCE + NOVELTY / gaps.cumsum(-1).clamp_min(1))
    chance = chance * (FEW_ARMS / n_arms).clamp_max(1)
    # Nothing is known of a jump into now. It stands for no jump, so its odds are 1.
    none, size = cells.span.isinf(), cells.shared_jump[..., None]
    score, precision, cross = paths.step_terms()
    terms = size * score.sum(-2), size**2 * cross.sum(-3).diagonal(0, -2, -1)
    odds, mean, left = _jump(*terms, JUMP_CHANCE * cells.gaps + none)
    shared = _shares(odds.softmax(-1) * left, -1).minimum(odds.softmax(-1) * mean**2) * size**2

    # From here the last two axes are the period of the arm's jump, and that of the shared one.
    odds, mean, left = (part[..., None, None, :] for part in (odds, mean, left))
    cross = cross * (own_size * size[..., None])[..., None]
    joint, seen, own_left = _jump(
        (own_size * score)[..., None] - cross * mean,
        (own_size**2 * precision)[..., None] - cross.square() * left,
        (chance + none)[..., None],
    )
    joint = joint + odds
    weight = joint.flatten(-2).softmax(-1).view_as(joint)
    # A Gaussian has no rare values: a large and unlikely jump would pass for a likely one that is
    # large enough to matter. So beyond what is seen, a jump counts only for the arm's distance
    # from the arms in use.
    distance = JUMP_SIZE * (cells.level[..., None] - cells.in_use @ cells.level[..., None])
    most = (weight * (seen.square() + (distance / own_size)[..., None] ** 2)).sum(-1)
    own = _shares((weight * own_left * left).sum(-1), -1).minimum(most) * own_size**2

    by_arm = joint[..., :-1, :].logsumexp((-2, -1)) - odds.logsumexp((-2, -1))
    evidence = by_arm.logsumexp(-1) - chance.sum((-2, -1)).clamp_min(1e-300).log()
    return own * ~none, shared * ~none, evidence
