"""A wide posterior in a few columns, so that the cost of planning stops growing with the basis."""

from dataclasses import replace

import torch
from torch import Tensor

from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.allocators.roots import gram_root
from ax_rho.allocators.top_two import independent_ties
from ax_rho.models.posterior import Posterior

# Shared factors that are kept as such: those that tie the arms' overall means most.
MOST_FACTORS = 8
# Keeps the whitening defined when columns are collinear, or outnumber the rows.
RIDGE = 1e-8


def _principal(covariance: Tensor, count: int) -> Tensor:
    return torch.linalg.eigh(covariance).eigenvectors[..., -count:].flip(-1)


def _whitening(rows: Tensor) -> Tensor:
    """Lower triangular H with `H H'` the rows' second moments. Its first row is the constant."""
    moments = rows.mT @ rows / rows.shape[-2]
    size = moments.diagonal(dim1=-2, dim2=-1)
    ridge = RIDGE * (size + size.median(-1, keepdim=True).values + RIDGE)
    ridge[..., 0] = 0
    return torch.linalg.cholesky(moments + torch.diag_embed(ridge))


def _sum_of_squares(roots: Tensor) -> Tensor:
    """The sum over arms of R R': (..., n_arms, p, any) -> (..., p, p)."""
    stacked = roots.transpose(-3, -2).flatten(-2)
    return stacked @ stacked.mT


def in_few_columns(
    posterior: Posterior, design: Tensor, decision: FinalChoice, width: int
) -> tuple[Tensor, Posterior, FinalChoice]:
    """The planning problem in `width` mixtures of the columns, orthonormal over the units.

    The first is the constant. Up to half follow the differences between the arms' means, so that
    a plan can tell where an arm is in contention. The rest are the directions in which the arms
    are least certain. Uncertainty in other directions is ignored, but the means stay exact: what
    the new columns miss of them goes into the decision's offset.

    Returns:
        The map from the old columns to the new, (..., n_columns, width); then the posterior and
        the decision in the new columns.
    """
    targets, n_arms = decision.targets, posterior.mean.shape[-2]
    leading = torch.broadcast_shapes(design.shape[:-2], targets.shape[:-2])
    root = _whitening(torch.cat([rows.expand(*leading, -1, -1) for rows in (design, targets)], -2))
    slopes = root[..., 1:]  # Takes coefficients to those of the whitened, centred columns.
    differences = (posterior.mean - posterior.mean.mean(-2, keepdim=True)) @ slopes
    by_mean = torch.linalg.svd(differences, full_matrices=False).Vh.mT
    tied = independent_ties(posterior)
    doubt = slopes.mT @ (_sum_of_squares(posterior.own) + _sum_of_squares(tied)) @ slopes
    wanted = torch.cat([by_mean[..., : min(n_arms - 1, width // 2)], _principal(doubt, width)], -1)
    axes = torch.nn.functional.pad(torch.linalg.qr(wanted[..., : width - 1]).Q, (1, 0, 1, 0))
    axes[..., 0, 0] = 1
    columns = torch.linalg.solve_triangular(root.mT, axes, upper=True)

    onto = (root @ axes).mT.unsqueeze(-3)
    own, shared, tied = onto @ posterior.own, onto @ posterior.shared, onto @ tied
    levels = shared[..., 0, :] - shared[..., 0, :].mean(-2, keepdim=True)
    factors = torch.linalg.svd(levels, full_matrices=False).Vh[..., :MOST_FACTORS, :].unsqueeze(-3)
    # The other factors count as each arm's own, which keeps the variance of every contrast.
    own = torch.cat([own, tied - tied @ factors.mT @ factors], -1)
    narrow = replace(
        posterior,
        mean=posterior.mean @ root @ axes,
        own=gram_root(own @ own.mT),
        shared=shared @ factors.mT,
    )
    missed = posterior.predict(targets) - narrow.predict(targets @ columns)
    offset = missed if decision.offset is None else missed + decision.offset
    return columns, narrow, replace(decision, targets=targets @ columns, offset=offset)
