"""A logistic fit on the rate's own scale: a few columns, and each arm's coefficients on them."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ax_rho.linalg import pad_to
from ax_rho.models.belief import LinearBelief
from ax_rho.models.curves.basis import CurvedBasis
from ax_rho.models.hierarchical import TYPICAL_INTERACTION
from ax_rho.models.odds.logistic import Logistic, rates_at
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import Statistics

# Columns are kept down to this share of the first one's variance.
MOST_COLUMNS, LEAST_VARIANCE = 12, 1e-4
N_DRAWS = 32  # of the logistic coefficients, which carry their doubt


@dataclass(frozen=True)
class RateCurves:
    """The principal components of the arms' means by the logistic fit, centred like `Curves`."""

    slopes: Tensor  # (n_inputs, n_indices): for the leading columns of the design
    loading: Tensor  # (2 * n_indices, n_rates)
    level: Tensor  # (n_rates,)
    mixing: Tensor  # (n_rates, width)
    offset: Tensor  # (width,)
    shared_size: ClassVar[float] = TYPICAL_INTERACTION
    arm_size: ClassVar[float] = TYPICAL_INTERACTION

    @classmethod
    def of(cls, fit: Logistic, design: Tensor, descriptors: Tensor) -> "RateCurves":
        """For the people of `design`, from the arms that have a level of their own."""
        slopes = fit.parts(fit.mean)[0] / fit.unit[:, None]
        slopes[0] -= fit.centre @ slopes
        loading, level = (part[..., fit.own] for part in fit.by_arm(descriptors, fit.mean))
        rates = rates_at(design[:, : len(slopes)] @ slopes, loading, level)
        amounts = fit.amounts(descriptors)[fit.own]
        _, sizes, directions = torch.linalg.svd((rates - rates.mean(0)) * amounts, False)
        width = min(MOST_COLUMNS, int((sizes**2 > LEAST_VARIANCE * sizes[0] ** 2).sum()))
        mixing = (amounts * directions[:width]).T * len(rates) ** 0.5 / sizes.norm()
        return cls(slopes, loading, level, mixing.contiguous(), rates.mean(0) @ mixing)

    @property
    def width(self) -> int:
        return self.mixing.shape[-1]

    def __call__(self, design: Tensor) -> Tensor:
        slopes, loading, level, mixing, offset = (
            part.to(design)
            for part in (self.slopes, self.loading, self.level, self.mixing, self.offset)
        )
        return rates_at(design[..., : len(slopes)] @ slopes, loading, level) @ mixing - offset


@dataclass(frozen=True)
class Slopes:
    """How each arm's mean varies among people, by the logistic fit, in the columns of a basis.

    It is the mean of the linear model's prior. It averages to nothing for each arm, so the arms'
    levels, with their doubt and their moves, are left to that model.
    """

    mean: Tensor  # (n_arms, n_columns)
    doubt: Tensor  # (n_arms, n_columns, N_DRAWS): loadings on standard normal factors

    @classmethod
    def of(
        cls, fit: Logistic, design: Tensor, descriptors: Tensor, basis: CurvedBasis, share: float
    ) -> "Slopes":
        """By least squares over the people of `design`. The fit saw a `share` of all the rows."""
        columns = basis(design)
        centre = columns.mean(0)
        columns = columns - centre
        # One person's worth of pull would flatten the faint columns, so it is far less.
        gram = columns.T @ columns + LEAST_VARIANCE * torch.eye(len(centre)).to(centre)
        onto = torch.linalg.solve(gram, columns.T)
        onto[0] = -centre @ onto
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(N_DRAWS, len(fit.mean), generator=generator, dtype=torch.float64)
        mean, *drawn = (
            onto @ fit.means(design, descriptors, coefficients)
            for coefficients in (fit.mean, *(fit.mean + draws @ fit.root.T))
        )
        doubt = (torch.stack(drawn, -1) - mean[..., None]) * (share / N_DRAWS) ** 0.5
        return cls(mean.T, doubt.transpose(0, 1))

    def taken_from(self, data: Statistics) -> Statistics:
        return data.less(pad_to(self.mean.to(data.moment), *data.moment.shape))

    def added_to(self, fitted: LinearBelief) -> LinearBelief:
        """For a fit to the outcomes less these slopes."""

        def add(rest: Posterior) -> Posterior:
            mean = pad_to(self.mean.to(rest.mean), *rest.mean.shape)
            doubt = pad_to(self.doubt.to(rest.mean), *rest.mean.shape, N_DRAWS)
            return replace(rest, mean=rest.mean + mean, shared=torch.cat([rest.shared, doubt], -1))

        overall = fitted.overall and add(fitted.overall)
        return replace(fitted, posterior=add(fitted.posterior), overall=overall)
