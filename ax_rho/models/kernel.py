"""Shared terms through which arms with like parameters or attributes lend each other strength."""

from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel, MaternKernel
from torch import Tensor

from ax_rho.models.crossed import principal
from ax_rho.models.hierarchical import SharedTerms

# On parameters scaled to [0, 1]. A trend and a wiggle have a learned scale each, which stands
# in for learning one lengthscale.
TREND_LENGTHSCALE, WIGGLE_LENGTHSCALE = 1.0, 0.25
# Beyond this rank a kernel's remainder is left to the arms' own effects.
MAX_RANK = 48
RANK_TOLERANCE = 1e-4


def _matern(lengthscale: float) -> Kernel:
    kernel = MaternKernel(nu=2.5).double()
    kernel.lengthscale = torch.tensor(lengthscale)
    return kernel.requires_grad_(False)


def _root(kernel: Kernel, points: Tensor) -> Tensor:
    """Loadings (n_arms, rank) whose products give the kernel, less what all arms share."""
    distinct, index = points.unique(dim=0, return_inverse=True)
    rank = min(MAX_RANK, len(distinct))
    root = kernel(distinct).pivoted_cholesky(rank, error_tol=RANK_TOLERANCE).nan_to_num()[index]
    root = root - root.mean(0)
    return root / root.square().sum(-1).mean().sqrt().clamp_min(1e-12)


def arm_terms(
    ordered: Sequence[Tensor], unordered: Sequence[Tensor], vectors: Sequence[Tensor] = ()
) -> tuple[SharedTerms, ...]:
    """A main effect for each descriptor of the arms, and their interactions.

    Args:
        ordered: For each numeric or ordered descriptor, the arms' values (n_arms,).
        unordered: For each other descriptor, the arms' level numbers (n_arms,).
        vectors: For each descriptor of many numbers, such as an embedding, (n_arms, any).
    """
    scaled = [(v - v.min()) / (v.max() - v.min()) for v in ordered if v.max() > v.min()]
    roots, coordinates = [], [values[:, None] for values in scaled]
    for points in coordinates:
        roots.append(_root(_matern(TREND_LENGTHSCALE), points))
        if len(points.unique()) > 3:
            roots.append(_root(_matern(WIGGLE_LENGTHSCALE), points))
    for levels in unordered:
        sizes = torch.bincount(levels)
        # A level held by one arm adds nothing to that arm's own effect.
        common = sizes.argsort(descending=True, stable=True)[: min(MAX_RANK, (sizes > 1).sum())]
        if len(common) and len(sizes) > 1:
            roots.append((levels[:, None] == common).double())
            coordinates.append(roots[-1] / 2)
    for vector in vectors:
        if (root := principal(vector, MAX_RANK)).numel():
            roots.append(root)
            coordinates.append(root / 2)
    terms = [SharedTerms(root) for root in roots]
    # Among unordered descriptors alone, it would only repeat the main and the arms' own effects.
    if scaled and len(coordinates) > 1:
        joint = _root(_matern(len(coordinates) ** 0.5 / 2), torch.cat(coordinates, -1))
        terms.append(SharedTerms(joint, is_interaction=True))
    return tuple(terms)


def traits_of(terms: Sequence[SharedTerms]) -> tuple[Tensor, ...]:
    """The main effects among `arm_terms`, in the few loadings that are crossed with people."""
    traits = (principal(term.loading, MAX_RANK) for term in terms if not term.is_interaction)
    return tuple(trait for trait in traits if trait.numel())
