"""Newton's method for the prices of a few limits, which the planner needs at every step.

Tables here are (..., n_arms, n_units), so that all work across a unit's few arms is vectorised.
"""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ax_rho.linalg import exp_in_place

MAX_STEPS = 48  # Very sharp scores take a dozen to bracket the prices, and as many to find them.
# No price moves further than this at first: the curvature holds only nearby.
FIRST_REACH = 3.0
FLATTEST = 1e-9  # curvature
# Of more units than this, those with no second arm above that share are first taken as settled.
MANY_UNITS, REMOTE_SHARE = 10_000, 1e-30


def newton_prices(
    scores: Tensor,
    values: Tensor,
    weight: Tensor,
    room: np.ndarray,
    prices: np.ndarray,
    last: tuple[Tensor, Tensor] | None,
    tolerance: float,
) -> tuple[np.ndarray, Tensor] | None:
    """The least prices at which `softmax(scores - prices @ values)` fits, and that softmax.

    None if a few steps from `prices` do not find them, as when the limits cannot be met.

    Args:
        scores: (..., n_arms, n_units), contiguous. Leading axes are problems with the same limits.
        values: (n_limits, n_arms, n_units), each with a range of about 1.
        weight: Of each unit, (n_units,).
        room: The most that each limit's weighted total may be, (n_limits,).
        prices: To start from, (..., n_limits).
        last: Earlier scores, and their softmax at `prices`. Most of a change in the scores
            is often undone by prices, and the first step then predicts that.
    """
    flat, inverse = values.flatten(1), weight.clamp_min(1e-150).reciprocal()
    # New memory for each step would cost a large table more than the arithmetic does.
    shares, units = scores.new_empty(scores.shape), scores.new_empty(scores.shape)
    used = scores.new_empty(*scores.shape[:-2], *values.shape)

    def spare_at(shares: Tensor) -> np.ndarray:
        """What each limit has left. The next `step` is from these shares."""
        return room - (torch.mul(shares, weight, out=units).flatten(-2) @ flat.T).cpu().numpy()

    def step(spare: np.ndarray, change: Tensor | None = None) -> np.ndarray:
        by_unit = torch.mul(values, units.unsqueeze(-3), out=used).sum(-2)

        def covariance(others: Tensor, their_means: Tensor) -> np.ndarray:
            """How each limit's total moves with scores that change by each of `others`."""
            return (others @ used.flatten(-2).mT - their_means @ by_unit.mT).cpu().numpy()

        if change is not None:
            moved = (units * change).sum(-2, keepdim=True) * inverse
            spare = spare - covariance(change.flatten(-2).unsqueeze(-2), moved)[..., 0, :]
        return _least_prices(covariance(flat, by_unit * inverse), spare, prices) - prices

    if last is not None:
        prices = prices + step(spare_at(last[1]), (scores - last[0]).nan_to_num_(0, 0, 0))
    reach = np.full_like(prices[..., :1], FIRST_REACH)
    move, promised = np.zeros_like(prices), np.zeros_like(reach)
    for number in range(MAX_STEPS):
        charges = scores.new_tensor(prices).view(-1, len(flat))
        torch.addmm(
            scores.view(len(charges), -1),
            charges,
            flat,
            alpha=-1,
            out=shares.view(len(charges), -1),
        )
        exp_in_place(shares.sub_(shares.amax(-2, keepdim=True)))
        spare = spare_at(shares.div_(shares.sum(-2, keepdim=True)))
        unsettled = np.abs(np.minimum(prices, spare)).max(-1, keepdims=True) > tolerance
        if not unsettled.any():
            return prices, shares
        at_start = scores, values, weight, spare, prices, shares, tolerance
        if number == 0 and (closer := _among_undecided(*at_start)) is not None:
            prices = closer
            continue
        # `spare` is the slope of the convex function that the prices minimise. Where a move went
        # well past its lowest point, go back along it; where it hardly bent, trust a longer one.
        slope = (spare * move).sum(-1, keepdims=True)
        too_far = (slope > promised) & (promised > 0)
        kept = (promised / (np.abs(slope) + promised + 1e-300)).clip(min=0.1)
        taken = np.abs(move).max(-1, keepdims=True)
        reach = np.where(too_far, kept * taken, np.maximum(reach, 2 * taken))
        ahead = step(spare)
        ahead = ahead / (np.abs(ahead).max(-1, keepdims=True) / reach).clip(min=1)
        prices = prices + unsettled * np.where(too_far, (kept - 1) * move, ahead)
        promised = np.where(too_far, kept * promised, -(spare * ahead).sum(-1, keepdims=True))
        move = np.where(too_far, kept * move, ahead)
    return None


def _among_undecided(
    scores: Tensor,
    values: Tensor,
    weight: Tensor,
    spare: np.ndarray,
    prices: np.ndarray,
    shares: Tensor,
    tolerance: float,
) -> np.ndarray | None:
    """The prices that the few units who respond to them give; None unless scores are that sharp.

    `prices` led to `shares` and left `spare`.
    """
    if scores.dim() > 2 or len(weight) <= MANY_UNITS:
        return None
    near = (shares.clone().gt_(REMOTE_SHARE).sum(0) > 1).nonzero()[:, 0]
    if not 0 < len(near) < len(weight) / 2:
        return None
    scores, values, weight, shares = (each[..., near] for each in (scores, values, weight, shares))
    room = spare + (values * shares * weight).sum((1, 2)).cpu().numpy()
    given = scores.contiguous(), values.contiguous(), weight, room, prices, None, tolerance
    return None if (found := newton_prices(*given)) is None else found[0]


def _least_prices(curvature: np.ndarray, spare: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """The p >= 0 that minimises `spare'(p - prices) + (p - prices)' curvature (p - prices) / 2`.

    The limits that are priced or broken now are usually those that bind there, and one linear
    solve for all problems at once then finds it. The rest take non-negative least squares.
    """
    binding, ridge = (prices > 0) | (spare < 0), FLATTEST * np.eye(spare.shape[-1])
    curvature = curvature + ridge  # A guardrail's tangents are nearly one limit.
    wanted = (curvature @ prices[..., None])[..., 0] - spare
    among = np.where(binding[..., None] & binding[..., None, :], curvature, ridge)
    found = np.linalg.solve(among, (wanted * binding)[..., None])[..., 0]
    gain = wanted - (curvature @ found[..., None])[..., 0]
    for problem in map(tuple, np.argwhere(np.where(binding, found < 0, gain > 0).any(-1))):
        spectrum, axes = np.linalg.eigh(curvature[problem])
        root = np.sqrt(spectrum.clip(min=FLATTEST))
        found[problem] = nnls(root[:, None] * axes.T, wanted[problem] @ axes / root, maxiter=1000)[
            0
        ]
    return found
