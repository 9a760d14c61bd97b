"""Any belief as a `LinearBelief`, so that a policy made from it can be stored and priced."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.data.tables import codec
from ax_rho.models.belief import Belief, LinearBelief, Observations
from ax_rho.models.posterior import Posterior

# A joint draw costs the cube of its points, and the mean only their number.
MOST_DRAWN_POINTS, LEAST_DRAWN_PEOPLE, MOST_PEOPLE = 1536, 16, 2048
MOST_CENTRES, DRAWS = 48, 128
RIDGE = 1e-4  # Keeps the bumps small where the sample does not tell them apart.


@codec.registered("BumpBasis")
@dataclass(frozen=True)
class BumpBasis:
    """Appends `exp(-|x - centre|^2 / width^2)` for each of some centres (n_centres, n_columns)."""

    centres: Tensor
    width: float

    def __call__(self, design: Tensor) -> Tensor:
        centres = self.centres.to(design)
        squares = design.square().sum(-1, keepdim=True) + centres.square().sum(-1)
        bumps = ((2 * design @ centres.T - squares) / self.width**2).exp()
        return torch.cat([design, bumps], -1)


def summarised(
    fitted: Belief, observations: Observations, generator: torch.Generator
) -> LinearBelief:
    """The belief's mean and draws on a sample of the people seen, regressed on a basis."""
    rows = observations.rows()
    people = rows.design.unique(dim=0)
    people = people[torch.randperm(len(people), generator=generator)[:MOST_PEOPLE]]
    drawn_on = people[: max(LEAST_DRAWN_PEOPLE, MOST_DRAWN_POINTS // rows.n_arms)]
    basis = None
    if len(people) > people.shape[1]:  # Otherwise the plain columns fit every person exactly.
        # A policy may be exported and must hold nobody's row. So each centre is a random mix of
        # everyone: a draw from the normal law that has the people's mean and covariance.
        shape, mean = (min(MOST_CENTRES, len(drawn_on)), len(people)), people.mean(0)
        mix = torch.randn(shape, generator=generator, dtype=people.dtype)
        centres = mean + mix @ (people - mean) / math.sqrt(len(people))
        basis = BumpBasis(centres, float(torch.pdist(centres).median()))

    def coefficients(design: Tensor, values: Tensor) -> Tensor:
        columns = design if basis is None else basis(design)
        ridge = torch.full_like(columns[0], RIDGE)
        ridge[: design.shape[1]] = RIDGE**2
        return torch.linalg.solve(columns.T @ columns + ridge.diag(), columns.T) @ values

    draws = fitted.draw(drawn_on, DRAWS, generator)
    deviations = coefficients(drawn_on, draws - draws.mean(0)) / math.sqrt(DRAWS - 1)
    mean = coefficients(people, fitted.predict(people)).T
    fit = mean[rows.arm] * (rows.design if basis is None else basis(rows.design))
    noise = rows.weight @ (rows.outcome - fit.sum(-1)).square() / rows.weight.sum()
    posterior = Posterior(
        mean=mean,
        own=mean.new_zeros(*mean.shape, 0),
        shared=deviations.permute(2, 1, 0).contiguous(),
        noise_variance=noise.expand(rows.n_arms).clone(),
        batch_variance=mean.new_zeros(()),
    )
    return LinearBelief(posterior, basis)
