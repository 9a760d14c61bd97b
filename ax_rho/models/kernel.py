"""Shared terms through which arms with like parameters or attributes lend each other strength."""

from collections.abc import Sequence

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from ax_rho.models.crossed import principal
from ax_rho.models.hierarchical import SharedTerms
from ax_rho.models.surface import matern

# On parameters scaled to [0, 1]. A trend and a wiggle have a learned scale each, which stands
# in for learning one lengthscale.
TREND_LENGTHSCALE, WIGGLE_LENGTHSCALE = 1.0, 0.25
# Beyond this rank a kernel's remainder is left to the arms' own effects.
MAX_RANK = 48
RANK_TOLERANCE = 1e-4  # of an arm's variance
MOST_PIVOTS = 512  # the arms from which a kernel's loadings are chosen


def _root(points: Tensor, lengthscale: float) -> Tensor:
    """Loadings (n_arms, rank) whose products give a Matérn kernel, less what all arms share."""
    distinct = (points := points / lengthscale).unique(dim=0)
    pivots = distinct[torch.linspace(0, len(distinct) - 1, min(len(distinct), MOST_PIVOTS)).long()]
    factor, order, rank, _ = dpstrf(
        matern(torch.cdist(pivots, pivots))[0].numpy(), RANK_TOLERANCE, 1
    )
    rank = min(rank, MAX_RANK)
    kernel = matern(torch.cdist(pivots[order[:rank] - 1], points))[0]
    root = torch.linalg.solve_triangular(
        torch.from_numpy(factor[:rank, :rank]), kernel, upper=False
    ).T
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
        n_values = len(points.unique())
        roots.append(_root(points, TREND_LENGTHSCALE) if n_values > 2 else principal(points, 1))
        if n_values > 3:
            roots.append(_root(points, WIGGLE_LENGTHSCALE))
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
        joint = _root(torch.cat(coordinates, -1), len(coordinates) ** 0.5 / 2)
        terms.append(SharedTerms(joint, is_interaction=True))
    return tuple(terms)


def traits_of(terms: Sequence[SharedTerms]) -> tuple[Tensor, ...]:
    """The main effects among `arm_terms`, in the few loadings that are crossed with people."""
    traits = (principal(term.loading, MAX_RANK) for term in terms if not term.is_interaction)
    return tuple(trait for trait in traits if trait.numel())
