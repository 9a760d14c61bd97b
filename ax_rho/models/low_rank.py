"""The low-rank model: hundreds of arms and features that share a few factors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.core.low_rank.belief import linear_posterior
from ax_rho.core.low_rank.estimator import is_small
from ax_rho.core.low_rank.posterior import LowRankFit, fit_low_rank
from ax_rho.core.posterior import Posterior
from ax_rho.models.base import LinearBelief, Observations
from ax_rho.models.linear import LinearModel

CHAIN = "chain"  # The part of an allocator's memory that holds the sampler's state.


@dataclass(frozen=True)
class LowRankModel:
    """With too few arms or columns for low rank to help, this is the linear model."""

    rank: int | None = None
    noise_variance: float | None = None  # of the objective

    def fit(self, observations: Observations, generator: torch.Generator) -> LinearBelief:
        noise = None if observations.weight is None else self.noise_variance
        small = is_small(observations.n_arms, observations.encoding.width, self.rank)
        if (small and noise is None) or not observations.batches:
            return LinearModel().fit(observations, generator)
        # In the objective's own sign and unit, as the sampler that REAL plans with is.
        rows, weight = observations.rows().without_copies(), observations.weight or 1.0
        rows = replace(rows, outcome=weight * rows.outcome)
        if small:
            posterior = linear_posterior(rows, noise)
        else:
            memory = section(observations.memory, CHAIN)
            fit = fit_low_rank(rows, generator, rank=self.rank, noise_variance=noise, memory=memory)
            posterior = _gaussian_summary(fit, drifts=len(observations.batches) > 1)
        return LinearBelief(posterior).adjusted(1 / weight, torch.zeros_like(posterior.mean))


def section(memory: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """The entries of a memory whose keys start with "name."."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): t for key, t in memory.items() if key.startswith(prefix)}


def _gaussian_summary(fit: LowRankFit, drifts: bool) -> Posterior:
    """The draws as shared factors, which give their mean and covariance without a matrix an arm."""
    mean, deviations = fit.belief.mean, fit.belief.deviations
    return Posterior(
        mean=mean,
        own=mean.new_zeros(*mean.shape, 0),
        shared=deviations.mT / deviations.shape[1] ** 0.5,
        noise_variance=torch.full_like(mean[:, 0], fit.noise_variance),
        batch_variance=fit.chain.batch_variance
        / fit.chain.noise_variance
        * fit.noise_variance
        * drifts,
    )
