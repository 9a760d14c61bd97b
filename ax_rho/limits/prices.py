"""Newton's method for the prices of a few limits, which the planner needs at every step."""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ax_rho.linalg import row_softmax

MAX_STEPS = 48  # Very sharp scores take a dozen to bracket the prices, and as many to find them.
# No price moves further than this at first: the curvature holds only nearby.
FIRST_REACH = 3.0
FLATTEST = 1e-9  # curvature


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
        scores: (..., n_units, n_arms). Leading axes are separate problems with the same limits.
        values: (n_limits, n_units, n_arms), each with a range of about 1.
        weight: Of each unit, (n_units,).
        room: The most that each limit's weighted total may be, (n_limits,).
        prices: To start from, (..., n_limits).
        last: Earlier scores, and their softmax at `prices`. Most of a change in the scores
            is often undone by prices, and the first step then predicts that.
    """
    flat, by_unit = values.flatten(1), values.permute(1, 2, 0).contiguous()
    weighted = (values * weight[:, None]).flatten(1)

    def spare_at(shares: Tensor) -> np.ndarray:
        return room - (shares.flatten(-2) @ weighted.T).cpu().numpy()

    def covariance(
        shares: Tensor, others: Tensor, their_means: Tensor, means: Tensor
    ) -> np.ndarray:
        """How each limit's total moves with scores that change by each of `others`."""
        products = (others * shares.flatten(-2).unsqueeze(-2)) @ weighted.T
        return (products - (their_means.mT * weight) @ means).cpu().numpy()

    def step(shares: Tensor, spare: np.ndarray, change: Tensor | None = None) -> np.ndarray:
        means = torch.einsum("...na,nal->...nl", shares, by_unit)
        if change is not None:
            moved = (shares * change).sum(-1, keepdim=True)
            spare = (
                spare
                - covariance(shares, change.flatten(-2).unsqueeze(-2), moved, means)[..., 0, :]
            )
        return _least_prices(covariance(shares, flat, means, means), spare, prices) - prices

    if last is not None:
        prices = prices + step(last[1], spare_at(last[1]), (scores - last[0]).nan_to_num_(0, 0, 0))
    reach = np.full_like(prices[..., :1], FIRST_REACH)
    move, promised = np.zeros_like(prices), np.zeros_like(reach)
    for _ in range(MAX_STEPS):
        shares = row_softmax(scores - (scores.new_tensor(prices) @ flat).view_as(scores))
        spare = spare_at(shares)
        unsettled = np.abs(np.minimum(prices, spare)).max(-1, keepdims=True) > tolerance
        if not unsettled.any():
            return prices, shares
        # `spare` is the slope of the convex function that the prices minimise. Where a move went
        # well past its lowest point, go back along it; where it hardly bent, trust a longer one.
        slope = (spare * move).sum(-1, keepdims=True)
        too_far = (slope > promised) & (promised > 0)
        kept = (promised / (np.abs(slope) + promised + 1e-300)).clip(min=0.1)
        taken = np.abs(move).max(-1, keepdims=True)
        reach = np.where(too_far, kept * taken, np.maximum(reach, 2 * taken))
        ahead = step(shares, spare)
        ahead = ahead / (np.abs(ahead).max(-1, keepdims=True) / reach).clip(min=1)
        prices = prices + unsettled * np.where(too_far, (kept - 1) * move, ahead)
        promised = np.where(too_far, kept * promised, -(spare * ahead).sum(-1, keepdims=True))
        move = np.where(too_far, kept * move, ahead)
    return None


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
