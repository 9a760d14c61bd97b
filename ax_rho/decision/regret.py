"""How settled the choice of arm is, under a model's belief."""

import torch
from torch import Tensor

from ax_rho.linalg import identity_like, normal_draws

DRAWS = 8192
# Keeps a Cholesky factor defined when arms move together exactly.
JITTER = 1e-9


def chance_best(mean: Tensor, covariance: Tensor) -> Tensor:
    """Each arm's probability of being best, (..., n_arms).

    Args:
        mean: (..., n_arms); minus infinity bars an arm.
        covariance: (..., n_arms, n_arms).
    """
    winner = _gaps(mean, covariance, DRAWS).max(-2).indices
    wins = torch.zeros_like(mean).scatter_add_(-1, winner, mean.new_ones(winner.shape))
    return wins / wins.sum(-1, keepdim=True)


def expected_regret(mean: Tensor, covariance: Tensor, n_draws: int = DRAWS) -> Tensor:
    """What taking the arm with the best mean is expected to lose, (...,). See `chance_best`."""
    return _gaps(mean, covariance, n_draws).amax(-2).mean(-1).clamp(min=0)


def _gaps(mean: Tensor, covariance: Tensor, n_draws: int) -> Tensor:
    """Draws (..., n_arms, n_draws) of the arms' values, less the best mean.

    They are antithetic and always the same, so a repeated question gets one answer.
    """
    # What all arms share cannot change the winner, and would swamp the jitter.
    centring = identity_like(covariance) - 1 / mean.shape[-1]
    contrasts = centring @ covariance @ centring
    jitter = JITTER * contrasts.amax((-2, -1), True) + 1e-14 * covariance.amax((-2, -1), True)
    root = torch.linalg.cholesky(contrasts + (jitter + 1e-300) * identity_like(covariance))
    normal = normal_draws(n_draws // 2, mean.shape[-1], torch.Generator().manual_seed(0))
    moves = root @ normal.to(root)
    return torch.cat([moves, -moves], -1).add_((mean - mean.amax(-1, keepdim=True)).unsqueeze(-1))
