"""The one account of time: a state-space model of what a steady fit leaves unexplained.

    mean residual of arm a in batch t = own[a, t] + shared[t] + noise

Each path may *walk*, by a small step in every batch; *wobble*, by an amount that is gone in the
next batch; and now and then *jump*, by about as much as the arms differ. The sizes of walks and
wobbles are learned, and are most likely zero. A jump is always possible, and only watching an arm
rules one out, so doubt about a dropped arm grows. docs/methods.md has the mathematics.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.linalg import pad_to
from ax_rho.models.hierarchical import outcome_kurtosis, outcome_variance
from ax_rho.models.paths import Law, Likelihood, Paths
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import Statistics

# Prior chances that the arms walk, and that they wobble. Wobbles are common in real experiments.
WALK_CHANCE, WOBBLE_CHANCE = 0.1, 0.2
N_SIZES = 5  # from the least that the data could show to a jump's, evenly spaced in logs
# A path's chance of a jump in a batch, and the most jumps that all arms are expected to make in it.
JUMP_CHANCE, MOST_JUMPS = 0.02, 0.1
JUMP_SIZE = 1.5  # in ranges of the arms' levels
# The Bayes factor at which a change is reported. Under the model, a steady run reaches it with a
# chance of at most its inverse, however often it is asked.
SHOWN = 20.0
MOST_ARMS = 16  # The sizes are learned from those that are best measured in several periods.
MOST_PRECISION = 1e7  # of all cells, in jumps. Noise-free outcomes would leave no digits.


@dataclass(frozen=True)
class Drift:
    """How a metric has moved between batches. Steps and wobbles are variances for one batch.

    They are what the data have shown, and next to nothing in a steady run.

    Attributes:
        effect_step, effect_wobble: Of each arm's own path, (..., n_arms).
        level_step, level_wobble: Of the level that all arms share, (...,).
        level_shift: That level now, less its average over the run.
        level_doubt: The variance of that shift.
        effect_evidence: The log Bayes factor for the arms' own moving.
        any_evidence: That for a move of any path. One arm alone cannot show which.
    """

    effect_step: Tensor
    effect_wobble: Tensor
    level_step: Tensor
    level_wobble: Tensor
    level_shift: Tensor
    level_doubt: Tensor
    effect_evidence: Tensor
    any_evidence: Tensor

    @property
    def effects_changed(self) -> Tensor:
        return self.effect_evidence > math.log(SHOWN)

    @property
    def anything_moved(self) -> Tensor:
        return self.any_evidence > math.log(SHOWN)

    def scaled(self, factor: float | Tensor) -> "Drift":
        """The drift of `factor` (...,) times the metric."""
        square = torch.as_tensor(factor).to(self.level_shift) ** 2
        return replace(
            self,
            effect_step=square[..., None] * self.effect_step,
            effect_wobble=square[..., None] * self.effect_wobble,
            level_step=square * self.level_step,
            level_wobble=square * self.level_wobble,
            level_shift=factor * self.level_shift,
            level_doubt=square * self.level_doubt,
        )

    def ahead(self, now: Posterior, batches: int) -> Posterior:
        """The arms' true means so many `batches` after the last, with the level that they share."""
        own = batches * self.effect_step + (batches > 0) * self.effect_wobble
        common = self.level_doubt + batches * self.level_step + (batches > 0) * self.level_wobble
        moved = now.shifted(self.level_shift[..., None]).widened(own, common)
        return replace(moved, batch_variance=0 * common)


@dataclass(frozen=True)
class Correction:
    """What time adds to each arm's level in a steady fit, (..., n_arms)."""

    shift: Tensor
    variance: Tensor

    def __call__(self, steady: Posterior) -> Posterior:
        return steady.shifted(self.shift).widened(self.variance)


@dataclass(frozen=True)
class Timeline:
    now: Correction  # as of the latest batch
    over_run: Correction  # averaged over the units of the run
    drift: Drift


@dataclass(frozen=True)
class Cells:
    """A steady fit's mean residual for each arm in each period, oldest first."""

    residual: Tensor  # (..., n_arms, n_periods)
    precision: Tensor  # the same shape; 0 where the arm had no unit
    span: Tensor  # (n_periods,): batches in each period
    level: Tensor  # (..., n_arms): the fit's mean of each arm, for the average unit

    @classmethod
    def of(cls, data: Statistics, span: Tensor, mean: Tensor, noise_variance: Tensor) -> "Cells":
        """From `in_periods`' sums and spans, and the steady fit's coefficients and noise."""
        design, past = data.batch_design, data.batch_outcome.shape[-1] - len(span)
        units, mean = design[..., 0, :], mean.clone()
        mean[..., 0] -= data.centre[..., None]
        total = data.batch_outcome - (mean[..., None, :] @ design)[..., 0, :]
        if past:
            # Another experiment's batches count as part of the first, once moved to its level.
            level = total.sum(-2, keepdim=True) / units.sum(-2, keepdim=True).clamp_min(1e-300)
            total = total + units * (level[..., past, None] - level) * _first(level, past)
            total, units = (
                sums[..., past:] + pad_to(sums[..., :past].sum(-1, keepdim=True), len(span))
                for sums in (total, units)
            )
        # One rare event or large order in a small cell is no sign of change.
        excess = (outcome_kurtosis(data, outcome_variance(data)) - 3).clamp_min(0)[..., None, None]
        noise = noise_variance[..., None] * (1 + excess / units.clamp_min(1))
        average = design.sum((-3, -1))[..., None]
        level = (mean @ average / average[..., :1, :])[..., 0]
        return cls(total / units.clamp_min(1e-300), units / noise, span, level)

    @property
    def gaps(self) -> Tensor:
        """Batches from the middle of the period before to that of each period; 0 for the first."""
        return torch.cat([0 * self.span[:1], (self.span[:-1] + self.span[1:]) / 2])

    @property
    def own_gaps(self) -> Tensor:
        """The same for each arm, whose path starts when it is first seen."""
        seen = (self.precision > 0).to(self.span)
        return self.gaps * (seen.cumsum(-1) > seen)

    def in_jumps(self) -> tuple["Cells", Tensor]:
        """The cells in units of a jump's size, and that size (...,).

        It follows the range of the arms' levels, and that of the residuals: twice their spread.
        """
        total, unseen = self.precision.sum((-2, -1)), self.precision.sum(-1) == 0
        high, low = (self.level.masked_fill(unseen, end) for end in (-math.inf, math.inf))
        spread = ((self.precision * self.residual.square()).sum((-2, -1)) + 1) / total
        size = JUMP_SIZE * ((high.amax(-1) - low.amin(-1)).square() + 4 * spread).sqrt()
        weight = size.square().minimum(MOST_PRECISION / total)[..., None, None]
        residual, level = self.residual / size[..., None, None], self.level / size[..., None]
        return Cells(residual, self.precision * weight, self.span, level), size

    def law(self, gaps: Tensor, step: Tensor, wobble: Tensor, jumps: Tensor | float = 0.0) -> Law:
        """A path's law for these variances (...,). It starts within about a jump of the fit."""
        steps = step[..., None] * gaps + jumps + _first(gaps, 1)
        return Law(steps, wobble[..., None] / self.span)


def _first(like: Tensor, count: int) -> Tensor:
    """Whether each place on the last axis is among the first `count`."""
    return torch.arange(like.shape[-1], device=like.device) < count


def _log_odds(log_chance: Tensor, prior: Tensor) -> Tensor:
    """The log Bayes factor of all hypotheses on the last axis but the first, against the first."""
    return log_chance[..., 1:].logsumexp(-1) - log_chance[..., 0] - (1 / prior[0] - 1).log()


def _sizes(cells: Cells, steady: Likelihood) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh every pair of a law for the arms' paths and a law for the shared one.

    The arms stay still, walk or wobble. The shared path may do both, and each is as likely as not.
    `steady` is the likelihood of the shared path if the arms stay still.

    Returns:
        The squares of the posterior mean sizes (..., 4) of the arms' steps and wobbles and of the
        shared ones; and the log Bayes factors (...,) for the arms' moving, and for any move.
    """
    like, count = cells.span, N_SIZES
    powers = torch.linspace(-0.5, 0, count).to(like)
    grid = torch.nn.functional.pad(cells.precision.sum((-2, -1))[..., None] ** powers, (1, 0))
    sizes, none = list(range(1, count + 1)), [0] * count
    own = torch.stack([grid[..., [0, *sizes, *none]], grid[..., [0, *none, *sizes]]], -1)
    shared = grid[..., torch.cartesian_prod(*[torch.arange(count + 1, device=like.device)] * 2)]
    moving = [WALK_CHANCE / count] * count + [WOBBLE_CHANCE / count] * count
    own_prior = like.new_tensor([1 - WALK_CHANCE - WOBBLE_CHANCE, *moving])
    either = like.new_tensor([count] + [1] * count) / (2 * count)
    shared_prior = either.outer(either).flatten()

    repeated = cells.precision.sum(-1) - cells.precision.amax(-1)
    judged = repeated.argsort(dim=-1, descending=True, stable=True)[..., :MOST_ARMS, None]
    residual, precision, gaps = (
        part.take_along_dim(judged, -2).unsqueeze(-3)
        for part in (cells.residual, cells.precision, cells.own_gaps)
    )
    laws = cells.law(gaps, *own.square().unsqueeze(-2).unbind(-1))
    found = Likelihood.of(residual, precision).without(laws.covariance).pooled()
    # The arms that are not judged stay still under every law.
    pairs = zip(found.parts, steady.parts, strict=True)
    by_law = Likelihood(
        *((part - part[..., :1, :, :] + still.unsqueeze(-3)).unsqueeze(-3) for part, still in pairs)
    )
    covariance = cells.law(cells.gaps, *shared.square().unbind(-1)).covariance.unsqueeze(-4)
    evidence = by_law.without(covariance, constant_only=True).constant[..., 0, 0]
    prior = own_prior.outer(shared_prior)
    evidence = evidence + prior.log()
    of_own, of_shared = evidence.logsumexp(-1), evidence.logsumexp(-2)
    expected = [
        (log_chance.softmax(-1)[..., None] * size).sum(-2)
        for log_chance, size in ((of_own, own), (of_shared, shared))
    ]
    odds = _log_odds(of_own, own_prior), _log_odds(evidence.flatten(-2), prior.flatten())
    return torch.cat(expected, -1).square(), *odds


def _jump(score: Tensor, precision: Tensor, chance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a standard normal jump of which the data have this `score` g and `precision` I.

    Returns:
        Its log odds against none, `log(chance) + (k g^2 + log k) / 2`; its mean `k g`; and the
        variance `k = 1 / (1 + I)` that the data leave it.
    """
    left = 1 / (1 + precision.clamp_min(0))
    return chance.log() + (left * score.square() + left.log()) / 2, left * score, left


def _jumps(cells: Cells, paths: Paths) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh a jump of each arm into each period, together with one of the shared path or none.

    Each becomes a Gaussian step of variance `E[k; jump] / E[k]`, which gives it the same posterior
    mean: its prior variance where nothing was watched, and next to none where nothing happened.

    Returns:
        The variances of those steps for the arms (..., n_arms, n_periods) and the shared path,
        and the log Bayes factor (...,) for a jump in some arm.
    """
    score, precision, cross = paths.step_terms()
    n_arms = (cells.precision.sum(-1) > 0).sum(-1)[..., None, None].to(score)
    chance = cells.own_gaps * (MOST_JUMPS / n_arms).clamp_max(JUMP_CHANCE)
    # A jump into the first period stands for none: its odds are 1, and it explains nothing.
    is_none = _first(score, 1)
    terms = score.sum(-2), cross.sum(-3).diagonal(0, -2, -1)
    odds, mean, left = _jump(*(t * ~is_none for t in terms), JUMP_CHANCE * cells.gaps + is_none)
    # The last two axes are the period of the arm's jump, and that of the shared one.
    odds, mean, left = (part[..., None, None, :] for part in (odds, mean, left))
    cross = cross * ~is_none
    terms = score[..., None] - cross * mean, precision[..., None] - cross.square() * left
    joint, size, own_left = _jump(
        *(t * ~is_none[:, None] for t in terms), (chance + is_none)[..., None]
    )
    joint = (joint + odds).flatten(-2).log_softmax(-1).view_as(joint)
    weight = joint.exp()
    matched = (weight * own_left * left).sum(-1)
    # A Gaussian has no rare values: a large and unlikely jump would pass for a likely one that is
    # large enough to matter. So beyond what is seen, a jump counts only up to the arm's distance
    # from the arms in use.
    in_use = cells.precision[..., -1] / cells.precision[..., -1].sum(-1, True).clamp_min(1e-300)
    distance = cells.level - (in_use * cells.level).sum(-1, True)
    most = (weight * (size.square() + (JUMP_SIZE * distance)[..., None, None] ** 2)).sum(-1)
    own = (matched / matched.sum(-1, True)).minimum(most)

    weight = odds.softmax(-1)
    shared = (weight * left / (weight * left).sum(-1, True)).minimum(weight * mean.square())
    in_some_arm = joint[..., 1:, :].logsumexp((-2, -1)) - joint[..., 0, :].logsumexp(-1)
    evidence = in_some_arm.logsumexp(-1) - chance.sum((-2, -1)).clamp_min(1e-300).log()
    return own * ~is_none, shared[..., 0, 0, :] * ~is_none, evidence


def timeline(cells: Cells, batch_variance: Tensor) -> Timeline:
    """What the model makes of `cells`, from a fit whose batch effects have `batch_variance`.

    The paths are estimated twice: under the learned laws, and under those of the steady fit. The
    difference corrects that fit, so all that it knows of features and of like arms is kept.
    """
    cells, unit = cells.in_jumps()
    seen, gaps, own_gaps = (
        Likelihood.of(cells.residual, cells.precision),
        cells.gaps,
        cells.own_gaps,
    )
    zero = torch.zeros_like(unit)
    effects = cells.law(gaps, zero, zero)
    effects = replace(effects, wobbles=effects.wobbles + (batch_variance / unit**2)[..., None])
    steady = Paths(seen, cells.law(own_gaps, zero[..., None], zero[..., None]), effects)

    sizes, effect_evidence, any_evidence = _sizes(cells, steady.together)
    own, shared = sizes[..., None, :2].unbind(-1), sizes[..., 2:].unbind(-1)
    smooth = Paths(seen, cells.law(own_gaps, *own), cells.law(gaps, *shared))
    own_jumps, shared_jumps, jump_evidence = _jumps(cells, smooth)
    paths = Paths(
        seen, cells.law(own_gaps, *own, own_jumps), cells.law(gaps, *shared, shared_jumps)
    )

    run = cells.precision.sum(-2) / cells.precision.sum((-2, -1))[..., None]
    latest = (~_first(run, len(gaps) - 1)).to(run).expand_as(run)
    recent = cells.precision[..., -1:].mT / cells.precision[..., -1].sum(-1)[..., None, None]

    def levels(of: Paths, part: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each arm's mean, and its variance beside the arms in use, at the run's average level."""
        mean, variance, loadings = of.levels(part, run, weights)
        return mean, variance + of.shared_variance(loadings - recent @ loadings)

    before = levels(steady, steady.own.lasting, run)
    now, over_run = (
        Correction(
            (mean - before[0]) * unit[..., None],
            (variance - before[1]).clamp_min(0) * unit[..., None] ** 2,
        )
        for mean, variance in (
            levels(paths, paths.own.lasting, latest),
            levels(paths, paths.own.covariance, run),
        )
    )

    # A step's mean is its variance times the pull of all later cells.
    pull = paths.pull[..., 0].flip(-1).cumsum(-1).flip(-1)
    own_steps, shared_steps = (
        (law.steps * total)[..., 1:].square().sum(-1)
        for law, total in ((paths.own, pull), (paths.shared, pull.sum(-2)))
    )
    level_shift, level_doubt = _level_now(paths, steady, run, latest, recent)
    drift = Drift(
        effect_step=own[0].maximum(own_steps / own_gaps.sum(-1).clamp_min(1)),
        effect_wobble=own[1].expand_as(own_steps),
        level_step=shared[0].maximum(shared_steps / gaps.sum()),
        level_wobble=shared[1],
        level_shift=level_shift,
        level_doubt=level_doubt,
        effect_evidence=effect_evidence.logaddexp(jump_evidence) - math.log(2),
        any_evidence=any_evidence,
    )
    return Timeline(now, over_run, drift.scaled(unit))


def _level_now(
    paths: Paths, steady: Paths, run: Tensor, latest: Tensor, recent: Tensor
) -> tuple[Tensor, Tensor]:
    """The lasting part of the shared path now, less its average; and the doubt that this adds.

    That doubt is of the arms in use, whose level is known even where it is not known how much of
    it is their own.
    """
    lasting, whole = paths.shared.lasting, paths.shared.covariance
    with_cells = lasting @ latest[..., None]
    shift = ((with_cells - whole @ run[..., None]) * paths.pull.sum(-3)).sum((-2, -1))
    # The arms in use are `(latest' lasting part - gain' shared path)`, given their own paths.
    gain = -(recent @ paths.levels(paths.own.lasting, 0 * run, latest)[2]).mT
    cross = with_cells - whole @ gain
    prior = (latest[..., None] * with_cells - gain * (with_cells + cross)).sum((-2, -1))
    learned = (cross * (paths.together.without(whole).precision @ cross)).sum((-2, -1))
    before = steady.shared_variance(recent @ steady.levels(steady.own.lasting, run, run)[2])
    return shift, (prior - learned - before[..., 0]).clamp_min(0)
