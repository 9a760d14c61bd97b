"""What more data would leave of a belief's doubt, by square roots that rounding cannot spoil.

On clean outcomes a plan may bring a billion times the information that is at hand, and collinear
columns bring none in some directions. An inverse then loses its symmetry and its sign. So every
matrix that is factored here is a sum of squares, which stays positive under any rounding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.linalg import identity_like
from ax_rho.models.posterior import Posterior

# The share by which a diagonal is raised: above the rounding of a sum of millions of squares.
JITTER = 1e-10


def gram_root(gram: Tensor, ridge: float = 1e-300) -> Tensor:
    """The Cholesky factor of `ridge` plus a sum of squares (..., d, d), of any rank and unit."""
    if gram.shape[-1] <= 1:
        return (gram + ridge).sqrt_()
    gram = gram.clone()
    gram.diagonal(dim1=-2, dim2=-1).mul_(1 + JITTER).add_(ridge)
    return torch.linalg.cholesky(gram)


def standardised(posterior: Posterior) -> tuple[Posterior, Tensor]:
    """The posterior in a unit (...,) of about its noise, and that unit.

    Single precision and small guards then serve any outcome. It is a power of two, so no digit
    changes.
    """
    exponent = torch.frexp(posterior.noise_variance.amax(-1)).exponent // 2
    unit = exponent.to(posterior.mean).exp2()
    return scaled(posterior, 1 / unit), unit


def scaled(posterior: Posterior, factor: Tensor | float) -> Posterior:
    """The posterior of a multiple (...,) of the outcome."""
    times = torch.as_tensor(factor, dtype=posterior.mean.dtype, device=posterior.mean.device)
    own, shared = (
        root * times[..., None, None, None] for root in (posterior.own, posterior.shared)
    )
    variances = (
        posterior.noise_variance * times[..., None] ** 2,
        posterior.batch_variance * times**2,
    )
    return Posterior(posterior.mean * times[..., None, None], own, shared, *variances)


def batch_effect(posterior: Posterior) -> Tensor:
    """Loadings (..., n_arms, n_columns, 1) on the unknown effect of the coming batches.

    With it among the factors, arms compare only within those batches.
    """
    effect = torch.zeros_like(posterior.mean)
    effect[..., 0] = posterior.batch_variance.sqrt()[..., None]
    return effect[..., None]


class Learned(NamedTuple):
    """The doubt that data with information H leave of coefficients `mean + own part + L z`.

    The own part has covariance C, and the standard normal factors z are common to all arms. The
    data's least-squares estimate misses `mean + L z` by `R^-T w`, for standard normal w and
    `R R' = (C + H^-1)^-1`.
    """

    own: Tensor  # the own covariance after: C - C R R' C
    shared: Tensor  # the loadings after: M = (L - C R R' L) F
    own_moves: Tensor  # C R
    whitened: Tensor  # R'L, stacked over the arms: (..., n_arms * n_columns, n_factors)
    factor_root: Tensor  # F F' = (I + sum over arms of L'R R'L)^-1


def learned(own: Tensor, shared: Tensor, information: Tensor) -> Learned:
    """See `Learned`. `own` is a root of C; it and H are (..., n_arms, n_columns, any)."""
    # With H = G G', R = G K^-T for any K K' = I + G'C G. An upper K makes R a Cholesky factor,
    # which moves smoothly with the plan, and reversing G's columns gives that K.
    reversed_root = gram_root(information).flip(-1)
    root = _over_root(reversed_root, own.mT @ reversed_root).flip(-1)
    seen = own.mT @ root
    own_moves, whitened = own @ seen, root.mT @ shared
    stacked = whitened.flatten(-3, -2)
    factor_root = _over_root(identity_like(stacked), stacked)
    shared = (shared - own_moves @ whitened) @ factor_root.unsqueeze(-3)
    return Learned(own @ own.mT - own_moves @ own_moves.mT, shared, own_moves, stacked, factor_root)


def own_root_after(own: Tensor, information: Tensor) -> Tensor:
    """A root of `Learned.own`, from which to learn further."""
    return _over_root(own, gram_root(information).mT @ own)


def _over_root(matrix: Tensor, rows: Tensor) -> Tensor:
    """`matrix K^-T`, for the lower triangular K with `K K' = I + rows' rows`."""
    root = gram_root(rows.mT @ rows, ridge=1.0)
    if root.shape[-1] == 1:
        return matrix / root
    return torch.linalg.solve_triangular(root.mT, matrix, upper=True, left=False)
