"""How settled the choice of arm is, under a model's belief."""

import torch
from torch import Tensor

from ax_rho.core.linalg import identity_like, normal_draws

DRAWS = 8192
# Keeps a Cholesky factor defined when arms move together exactly.
JITTER = 1e-9


def chance_and_regret(
    mean: Tensor, covariance: Tensor, n_draws: int = DRAWS
) -> tuple[Tensor, Tensor]:
    """Each arm's probability of being best, and the expected regret of taking the best mean.

    Args:
        mean: (..., n_arms); minus infinity bars an arm.
        covariance: (..., n_arms, n_arms).
        n_draws: they are antithetic and always the same, so a repeated question gets one answer.

    Returns:
        Probabilities (..., n_arms) and regret (...,).
    """
    # What all arms share cannot change the winner, and would swamp the jitter.
    centring = identity_like(covariance) - 1 / mean.shape[-1]
    contrasts = centring @ covariance @ centring
    jitter = JITTER * contrasts.amax((-2, -1), True) + 1e-14 * covariance.amax((-2, -1), True)
    root = torch.linalg.cholesky(contrasts + (jitter + 1e-300) * identity_like(covariance))
    normal = normal_draws(n_draws // 2, mean.shape[-1], torch.Generator().manual_seed(0))
    moves = root @ normal.to(root)
    gaps = mean - mean.amax(-1, keepdim=True)
    best, winner = (gaps.unsqueeze(-1) + torch.cat([moves, -moves], -1)).max(-2)
    wins = torch.zeros_like(mean).scatter_add_(-1, winner, torch.ones_like(best))
    return wins / wins.sum(-1, keepdim=True), best.mean(-1).clamp(min=0)
