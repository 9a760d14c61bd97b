"""The fitted matrix's singular value decomposition, and how much of it stands above the noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.models.low_rank.arm_rows import normal
from ax_rho.models.posterior import Posterior

DRAWS = 8
# A component counts when it exceeds the posterior's own error by this factor.
MARGIN = 1.5


@dataclass(frozen=True)
class Spectrum:
    """`arm_loadings * singular_values @ feature_loadings.T`: the arms less the average arm."""

    rank: int
    singular_values: Tensor  # (n_components,), falling
    arm_loadings: Tensor  # (n_arms, n_components), orthonormal columns
    feature_loadings: Tensor  # (n_columns, n_components), orthonormal columns


def _deviations(belief: Posterior, generator: torch.Generator) -> Tensor:
    """A few draws less the mean, (n_draws, n_arms, n_columns)."""
    (n_arms, _, n_own), n_factors = belief.own.shape, belief.shared.shape[-1]
    draws = normal(generator, belief.mean, n_arms * n_own + n_factors, DRAWS)
    own = draws[n_factors:].view(n_arms, n_own, DRAWS)
    return belief.deviations(own, draws[:n_factors]).movedim(-1, 0)


def spectrum(belief: Posterior, arm_weight: Tensor, generator: torch.Generator) -> Spectrum:
    """Decompose the posterior mean. What all arms share decides nothing, and is left out."""
    centred = belief.mean - belief.mean.mean(0)
    left, values, right = torch.linalg.svd(centred, full_matrices=False)
    # Signs are arbitrary: make each component's largest feature loading positive.
    sign = right.gather(1, right.abs().argmax(1, keepdim=True)).sign()

    # Arms with few rows are mostly error, so the rank is judged with arms weighted by their rows.
    share = arm_weight / arm_weight.sum()
    matrices = torch.cat([belief.mean[None], _deviations(belief, generator)])
    weighted = (matrices - (share @ matrices)[:, None]) * share.sqrt()[:, None]
    spectra = torch.linalg.svdvals(weighted)
    rank = int((spectra[0] > MARGIN * spectra[1:, 0].mean()).sum())
    return Spectrum(rank, values, left * sign.T, (right * sign).T)
