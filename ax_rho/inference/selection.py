"""Estimates for the arm that looks best, allowing for its having been picked for that."""

from dataclasses import replace

import torch
from scipy import stats
from torch import Tensor

from ax_rho.inference.estimator import Estimates
from ax_rho.inference.intervals import interval
from ax_rho.inference.two_way import ratio

# Share of the allowed misses spent on the simultaneous interval that bounds the answer.
SIMULTANEOUS_SHARE = 0.1
BISECTIONS = 50


def pick_winner(estimates: Estimates, candidates: Tensor, sign: float = 1.0) -> Tensor:
    """(...,) index of the best estimate among `candidates` (..., n_rules); `sign` -1 minimises."""
    means = sign * estimates.value[..., : candidates.shape[-1]]
    return torch.where(candidates, means, -torch.inf).argmax(-1)


def correct_for_selection(
    estimates: Estimates,
    candidates: Tensor,
    target: Tensor,
    level: float = 0.95,
    sign: float = 1.0,
    winner: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A nearly median-unbiased estimate of `target` (...,), and its interval's two ends.

    The hybrid method of Andrews, Kitagawa and McCloskey, "Inference on Winners" (2024). Given who
    won, the target's estimate is a normal truncated to the values at which that arm still wins.
    Inverting this gives the usual interval after a clear win, but an endless one after a near tie,
    so it is also truncated to an interval that holds for all arms at once. After a near tie
    its estimate falls to the end of that one, so the estimate is kept from making the winner worse
    than the average of the candidates that might have won.

    `winner` is for an arm picked by a kindred estimate; by default it is `pick_winner`'s. One that
    is behind here may have had no luck at all, so its interval takes in the ordinary one.
    """
    n_rules = candidates.shape[-1]
    winner = (pick_winner(estimates, candidates, sign) if winner is None else winner).unsqueeze(-1)
    target = target.unsqueeze(-1)
    value = estimates.value.gather(-1, target)
    error = estimates.variance.gather(-1, target).sqrt()
    covariance = estimates.covariance.take_along_dim(target.unsqueeze(-1), -2).squeeze(-2)

    # In standard errors of the target: how far it can move before each rival draws level.
    means, pull = sign * estimates.value[..., :n_rules], sign * covariance[..., :n_rules] / error
    lead, closing = means.gather(-1, winner) - means, pull.gather(-1, winner) - pull
    room = -lead.abs() / closing
    lowest = torch.where(candidates & (closing > 0), room, -torch.inf).amax(-1, keepdim=True)
    highest = torch.where(candidates & (closing < 0), room, torch.inf).amin(-1, keepdim=True)

    miss = 1 - level
    spent = SIMULTANEOUS_SHARE * miss
    n_candidates = candidates.sum(-1, keepdim=True).to(value)
    reach = -torch.special.ndtri(spent / (2 * n_candidates))
    tail = (miss - spent) / (1 - spent) / 2
    wanted = value.new_tensor([0.5, 1 - tail, tail])

    # The chance of an estimate this low falls as the truth rises; find where it is `wanted`.
    low, high = -reach * torch.ones_like(wanted), reach * torch.ones_like(wanted)
    for _ in range(BISECTIONS):
        truth = (low + high) / 2
        start = torch.special.ndtr(torch.maximum(lowest - truth, -reach))
        end = torch.special.ndtr(torch.minimum(highest - truth, reach))
        too_low = torch.special.ndtr(-truth) - start > wanted * (end - start)
        low, high = torch.where(too_low, truth, low), torch.where(too_low, high, truth)

    # Widen as a t interval does, since the standard error is itself estimated.
    degrees = estimates.degrees_of_freedom.gather(-1, target).cpu().numpy()
    widening = torch.as_tensor(stats.t.isf(miss / 2, degrees) / stats.norm.isf(miss / 2)).to(value)
    shift = torch.where(error > 0, low * error * widening, 0.0)
    estimate, lower, upper = (value + shift).unbind(-1)
    value = value.squeeze(-1)
    errors = estimates.variance[..., :n_rules]
    near = candidates & (lead <= reach * (errors + errors.gather(-1, winner)).sqrt())
    over_average = ratio(lead.where(near, 0.0).sum(-1), near.sum(-1).to(lead)).clamp(min=0)
    estimate = value + sign * (sign * (estimate - value)).clamp(min=-over_average)
    # After a near tie the hybrid interval shrinks to a sliver, far from what was seen.
    is_behind = (candidates & (lead < 0)).any(-1)
    margin = is_behind * stats.norm.isf(miss / 2) * (error * widening).nan_to_num().squeeze(-1)
    lower, upper = lower.minimum(estimate).minimum(value - margin), upper.maximum(value + margin)
    below, above = _beyond_normal(estimates, target, level)
    return estimate, lower + below, upper + above


def _beyond_normal(estimates: Estimates, target: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """How far skewness and changing effects push each end of the target's ordinary interval."""
    zero = torch.zeros_like(estimates.sides.value)
    sides = replace(estimates.sides, rare_step=zero, lower_step=zero, level_gap=zero)
    normal = interval(replace(estimates, sides=sides, even_sides=None), level)
    below, above = (
        (full - plain).gather(-1, target).squeeze(-1)
        for full, plain in zip(interval(estimates, level), normal, strict=True)
    )
    return below.clamp(max=0), above.clamp(min=0)
