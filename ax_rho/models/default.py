"""The default model: the linear one, with whatever else the data call for."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from ax_rho.data.tables import codec
from ax_rho.models.amounts import Amounts
from ax_rho.models.belief import Bounds, LinearBelief, Observations, require_small
from ax_rho.models.change import ChangingFit, fit_changing
from ax_rho.models.checkpoints import (
    amounts_of,
    bounds,
    checkpoints,
    sample_ahead,
    sample_key,
    sample_of,
)
from ax_rho.models.curves.basis import CurvedBasis, Curves
from ax_rho.models.curves.learn import learn_curves
from ax_rho.models.hierarchical import CurveTerms, Structure
from ax_rho.models.linear import LinearModel, statistics_of
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import Statistics

codec.registered("Curves")(Curves)
codec.registered("CurvedBasis")(CurvedBasis)


@dataclass(frozen=True)
class Prepared:
    """All of a fit but its last step, `fit_changing`, which can take many data sets at once."""

    statistics: Statistics
    structure: Structure
    basis: CurvedBasis | None
    amounts: Amounts | None
    bounds: Bounds | None

    def belief(self, fitted: ChangingFit) -> LinearBelief:
        totals, now = self.statistics.gram[:, 0].sum(0), self._with_doubt(fitted.now)
        return LinearBelief(
            posterior=now,
            basis=self.basis,
            bounds=self.bounds,
            amounts=self.amounts,
            seen=None if self.basis is None else totals / totals[0],
            overall=None if fitted.overall is fitted.now else self._with_doubt(fitted.overall),
            change_variance=float(fitted.change_variance.max()),
        )

    def _with_doubt(self, posterior: Posterior) -> Posterior:
        if self.amounts is None:
            return posterior
        level = torch.zeros_like(posterior.mean)
        level[:, 0] = self.amounts.level_doubt**0.5
        posterior = replace(posterior, shared=torch.cat([posterior.shared, level[..., None]], -1))
        return posterior.widened(level.new_tensor(self.amounts.arm_doubt))


@dataclass(frozen=True)
class DefaultModel:
    """The linear model, with curves, steadied amounts, a range, and effects that may change.

    Each is learned, and costs next to nothing where the data do not show it. A stated prior
    gives the linear model, and a formula keeps its own terms. docs/models.md says more.
    """

    gaussian: ClassVar[bool] = True

    def fit(self, observations: Observations, generator: torch.Generator) -> LinearBelief:
        if observations.prior is not None or not observations.batches:
            return LinearModel().fit(observations, generator)
        prepared = self.prepare(observations)
        fitted = fit_changing(
            prepared.statistics,
            structure=prepared.structure,
            past_batches=observations.n_past_batches,
            cautious=observations.cautious,
        )
        return prepared.belief(fitted)

    def prepare(self, observations: Observations) -> Prepared:
        require_small(observations.n_arms, observations.encoding.width)
        basis, structure = basis_of(observations), observations.structure
        # A guardrail is a bound on the mean, large values and all.
        amounts = None if observations.cautious else amounts_of(observations)
        if basis is not None:
            terms = (CurveTerms(c.width, c.shared_size, c.arm_size) for c in basis.curves)
            structure = replace(structure, curves=tuple(terms))
        statistics = statistics_of(observations, basis, amounts)
        sample_ahead(observations)
        return Prepared(statistics, structure, basis, amounts, bounds(observations))


def basis_of(observations: Observations) -> CurvedBasis | None:
    """The curves that the rows up to the last checkpoint show, if any."""
    encoding, has_formula = observations.encoding, observations.structure.arm_columns is not None
    if encoding.width == 1 or encoding.raw or has_formula:
        return None
    at = checkpoints(observations).curves
    if at.summary.n_rows == 0:
        return None

    def learn() -> CurvedBasis | None:
        sample = sample_of(observations, at.n_batches)
        if (amounts := amounts_of(observations, at)) is not None:
            sample = replace(sample, outcome=amounts(sample.outcome))
        return learn_curves(sample, observations.n_arms, at.summary.n_rows)

    key = *sample_key(observations, at.n_batches), observations.n_arms
    return observations.cache.get(("curves", at.n_batches), key, learn)
