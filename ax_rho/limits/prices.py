"""Newton's method for the prices of a few limits, which the planner needs at every step."""

import numpy as np
from scipy.optimize import nnls
from torch import Tensor

from ax_rho.core.linalg import row_softmax

MAX_STEPS = 12
# No correction changes a typical score by more than this: the curvature holds only nearby.
LONGEST_STEP = 6.0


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
        values: (n_limits, n_units, n_arms), each with a range of about 1.
        weight: Of each unit, (n_units,).
        room: The most that each limit's weighted total may be, (n_limits,).
        last: Earlier scores, and their softmax at `prices`. Most of a change in the scores
            is often undone by prices, and the first step then predicts that.
    """
    flat, ones = values.flatten(1), scores.new_ones(scores.shape[-1])

    def spare_at(shares: Tensor) -> np.ndarray:
        return room - (flat @ (shares * weight[:, None]).flatten()).cpu().numpy()

    def pull(shares: Tensor) -> Tensor:
        """How each limit's total moves with each score, (n_limits, n_units * n_arms)."""
        centred = values - ((values * shares) @ ones)[..., None]
        return centred.mul_(shares * weight[:, None]).flatten(1)

    def step(slopes: Tensor, spare: np.ndarray) -> np.ndarray:
        spectrum, axes = np.linalg.eigh((slopes @ flat.T).cpu().numpy())
        root = np.sqrt(spectrum.clip(min=1e-9))  # A guardrail's tangents are nearly one limit.
        wanted = root * (prices @ axes) - spare @ axes / root
        return nnls(root[:, None] * axes.T, wanted, maxiter=1000)[0] - prices

    if last is not None:
        slopes, change = pull(last[1]), (scores - last[0]).nan_to_num_(0, 0, 0).flatten()
        prices = prices + step(slopes, spare_at(last[1]) - (slopes @ change).cpu().numpy())
    for _ in range(MAX_STEPS):
        priced = scores.flatten().addmv(flat.T, scores.new_tensor(prices), alpha=-1)
        shares = row_softmax(priced.view_as(scores))
        spare = spare_at(shares)
        if np.abs(np.minimum(prices, spare)).max() <= tolerance:
            return prices, shares
        move = step(pull(shares), spare)
        prices = prices + move / max(1, abs(move.sum()) / LONGEST_STEP, np.abs(move).max() / 30)
    return None
