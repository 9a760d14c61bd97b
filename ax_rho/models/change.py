"""The one account of time: a state-space model of what a steady fit leaves unexplained.

    mean residual of arm a in batch t = own[a, t] + shared[t] + noise

moves.py says how the paths may move, and paths.py estimates them. Here are the answers: the arms'
levels now, over the run and ahead, and whether effects have changed.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.models.moves import WALK_CHANCE, WOBBLE_CHANCE, Cells, weigh_jumps, weigh_sizes
from ax_rho.models.paths import Law, Levels, Likelihood, Paths
from ax_rho.models.posterior import Posterior

# The Bayes factor at which a change is reported. Under the model, a steady run reaches it with a
# chance of at most its inverse, however often it is asked.
SHOWN = 20.0


@dataclass(frozen=True)
class Drift:
    """How a metric has moved between batches. Steps and wobbles are variances for one batch.

    They are what the data have shown, and next to nothing in a steady run.

    Attributes:
        effect_step, effect_wobble: Of each arm's own path, (..., n_arms).
        level_step, level_wobble: Of the level that all arms share, (...,).
        level_shift: That level now, less its average over the run.
        level_doubt: The variance of that shift.
        effect_doubt: The variance that time has added to each arm now, if only as it was unwatched.
        effect_evidence: The log Bayes factor for the arms' own moving.
        any_evidence: That for a move of any path. One arm alone cannot show which.
    """

    effect_step: Tensor
    effect_wobble: Tensor
    level_step: Tensor
    level_wobble: Tensor
    level_shift: Tensor
    level_doubt: Tensor
    effect_doubt: Tensor
    effect_evidence: Tensor
    any_evidence: Tensor

    @property
    def effects_changed(self) -> Tensor:
        return self.effect_evidence > math.log(SHOWN)

    @property
    def anything_moved(self) -> Tensor:
        return self.any_evidence > math.log(SHOWN)

    def scaled(self, factor: float) -> "Drift":
        """The drift of `factor` times the metric."""
        kinds = "step", "wobble", "doubt"
        names = [f"{part}_{kind}" for part in ("effect", "level") for kind in kinds]
        variances = {name: factor**2 * getattr(self, name) for name in names}
        return replace(self, **variances, level_shift=factor * self.level_shift)

    def among(self, arms: Tensor) -> "Drift":
        names = "effect_step", "effect_wobble", "effect_doubt"
        return replace(self, **{name: getattr(self, name)[arms] for name in names})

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


@torch.inference_mode()  # It trims the overhead of each of many small steps.
def timeline(cells: Cells) -> Timeline:
    """What the model makes of a steady fit's `cells`.

    The paths are estimated twice: as learned, and with the arms held still, as that fit holds them.
    The difference corrects the fit, so all that it knows of features and of like arms is kept.
    """
    seen, own_gaps = Likelihood.of(cells.residual, cells.precision), cells.own_gaps
    own_start, start = cells.starts
    first = weigh_sizes(cells, own_start)
    smooth = Paths(
        seen,
        cells.law(own_gaps, first.own[..., None, :], own_start),
        cells.law(cells.gaps, first.shared, start),
    )
    own_jumps, shared_jumps, jump_evidence = weigh_jumps(cells, smooth)
    own_jumps, shared_jumps = own_start + own_jumps, start + shared_jumps

    # One arm's move must not pass for all arms'. So what they have in common is weighed again
    # beside the jumps, and an arm that was seen to take larger steps keeps those.
    step, wobble = weigh_sizes(cells, own_jumps, first.shared).own[..., None, :].unbind(-1)
    seen_step = smooth.own_steps()[..., 1:].square().sum(-1) / own_gaps.sum(-1).clamp_min(1)
    step, wobble = seen_step.maximum(step), wobble.expand_as(seen_step)
    own = cells.law(own_gaps, torch.stack([step, wobble], -1), own_jumps)
    paths = Paths(seen, own, cells.law(cells.gaps, first.shared, shared_jumps))
    still = Law(own_start, 0 * own_start)
    steady = Paths(seen, still, cells.law(cells.gaps, first.shared_if_still, shared_jumps))

    run = cells.precision.sum(-2) / cells.precision.sum((-2, -1))[..., None]
    now, in_use = cells.span.isinf().to(run), cells.in_use
    before = steady.levels(run, run, in_use)
    at_now, over_run = (paths.levels(weights, run, in_use) for weights in (now, run))
    latest = paths.levels(now, now, in_use)
    evidence = first.effect_evidence.logaddexp(jump_evidence) - math.log(2)
    believed = (evidence - math.log(1 / (WALK_CHANCE + WOBBLE_CHANCE) - 1)).sigmoid()[..., None]

    def correction(found: Levels) -> Correction:
        # A mean leans on rare, large jumps, which would let a few units reorder close arms. So
        # arms move apart only by the chance that effects have changed, and the rest is doubt.
        shift, variance = found.mean - before.mean, (found.variance - before.variance).clamp_min(0)
        apart = shift - (in_use @ shift[..., None])[..., 0]
        return Correction(shift - (1 - believed) * apart, variance + (1 - believed) * apart**2)

    corrections = correction(at_now), correction(over_run)
    drift = Drift(
        effect_step=step,
        effect_wobble=wobble,
        effect_doubt=corrections[0].variance,
        level_step=first.shared[..., 0],
        level_wobble=first.shared[..., 1],
        level_shift=(latest.mean - at_now.mean)[..., 0],
        level_doubt=(latest.common_variance - before.common_variance).clamp_min(0),
        effect_evidence=evidence,
        any_evidence=first.any_evidence,
    )
    return Timeline(*corrections, drift)
