"""A model's belief of the arms' means, held to what the design says of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.linalg import identity_like

# However sure a model is, its bias is weighed on a scale of at least this share of the design's
# variance. A model that rules a difference out could otherwise never be contradicted about it.
LEAST_DOUBT = 0.002
# Two fits to the same data differ a little even where neither knows more: this is that variance,
# as a share of the model's.
FITTING_NOISE = 0.25
# The median bias, in the model's standard errors. A model that is surer than the design on the same
# rows owes that to its assumptions, and gets little say. One that has seen more rows gets more.
BIAS_ON_SAME_ROWS, BIAS_WITH_MORE_ROWS = 5.0, 1.5
BIAS_GRID = torch.logspace(-1.5, 3, 46, dtype=torch.float64)


@dataclass(frozen=True)
class Correction:
    """What to add to a model's belief of the arms' means.

    Attributes:
        shift: (n_arms,) for the means.
        covariance: (n_arms, n_arms) for their covariance.
        p_value: the chance of so large a disagreement if the model were right.
    """

    shift: Tensor
    covariance: Tensor
    p_value: float


def correct_by_design(
    gap: Tensor, model: Tensor, design: Tensor, *, more_rows: bool = False
) -> Correction:
    """Start from the design's estimates, and lean on the model as far as the two agree.

    Take the contrasts between arms in which the model's covariance is the identity and the design's
    is diagonal, `1 + s`. If the model's bias has standard deviation `b` in each, then
    `gap ~ N(0, s + b^2)`, and the model's mean should move by `gap * b^2 / (b^2 + s)`. That is all
    the way where the design is as precise as the model, or contradicts it. `b` is averaged over its
    posterior from a half-Cauchy prior, so the model's word is never taken for certain.

    Args:
        gap: (n_arms,) the design's estimates less the model's.
        model: (n_arms, n_arms) covariance of the model's.
        design: (n_arms, n_arms) covariance of the design's.
        more_rows: whether the model has also seen outcomes without probabilities, such as history.
    """
    n_arms = len(gap)
    # Orthonormal columns that each sum to zero: what all arms share cannot change their order.
    contrasts = torch.linalg.qr((identity_like(model) - 1 / n_arms)[:, 1:]).Q
    own, other = (contrasts.T @ covariance @ contrasts for covariance in (model, design))
    scale = own + LEAST_DOUBT * other
    jitter = 1e-10 * scale.diagonal().amax() + 1e-300
    root = torch.linalg.cholesky(scale + jitter * identity_like(scale))
    whiten = torch.linalg.solve_triangular(root, identity_like(root), upper=False)
    excess, rotation = torch.linalg.eigh(whiten @ (other - own) @ whiten.T)
    excess, back = excess.clamp(min=0), contrasts @ root @ rotation
    seen = rotation.T @ whiten @ contrasts.T @ gap

    typical = BIAS_WITH_MORE_ROWS if more_rows else BIAS_ON_SAME_ROWS
    bias = (typical * BIAS_GRID).square().unsqueeze(-1)
    spread = excess + FITTING_NOISE + bias
    log_prior = (BIAS_GRID / (1 + BIAS_GRID.square())).log()
    weight = (log_prior - (spread.log() + seen.square() / spread).sum(-1) / 2).softmax(0)
    trust = bias / (bias + excess)
    moves = trust * seen
    move = weight @ moves
    doubt = torch.diag(weight @ trust * excess) + (moves - move).T * weight @ (moves - move)

    shift = back @ move
    # The level is the design's, read from the arms whose differences it knows best.
    precision = 1 / ((contrasts @ other @ contrasts.T).diagonal() + jitter)
    shift = shift + precision @ (gap - shift) / precision.sum()
    misfit = (seen.square() / (excess + 1)).sum()
    p_value = torch.special.gammaincc(misfit.new_tensor((n_arms - 1) / 2), misfit / 2)
    return Correction(shift, back @ doubt @ back.T, float(p_value))
