"""The default model: the linear one, with whatever else the data call for."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ax_rho.data.tables import codec
from ax_rho.data.tables.bulk import power_of_two
from ax_rho.models.belief import LinearBelief, Observations, require_small
from ax_rho.models.change import timeline
from ax_rho.models.checkpoints import (
    amounts_of,
    bounds,
    sample_ahead,
    sample_key,
    shape_checkpoint,
    steadied_sample,
)
from ax_rho.models.curves.basis import CurvedBasis, Curves
from ax_rho.models.curves.learn import learn_curves
from ax_rho.models.hierarchical import DEFAULT_STRUCTURE, CurveTerms, Structure, fit
from ax_rho.models.linear import LinearModel, statistics_of
from ax_rho.models.moves import Cells
from ax_rho.models.odds.linearised import RateCurves
from ax_rho.models.odds.rates import odds_of, slopes_of
from ax_rho.models.passing_arms import pooled_timeline
from ax_rho.models.statistics import Statistics, in_periods

codec.registered("Curves")(Curves)
codec.registered("RateCurves")(RateCurves)
codec.registered("CurvedBasis")(CurvedBasis)


def fit_in_time(
    data: Statistics,
    *,
    structure: Structure = DEFAULT_STRUCTURE,
    past_batches: int = 0,
    **options: Any,
) -> LinearBelief:
    """The model of `hierarchical.fit`, with its `options`, in which the arms' levels may move.

    Args:
        data: Sums by arm and batch, oldest batch first, with any leading dimensions.
        structure: The model's other terms.
        past_batches: How many of the first batches come from another experiment.

    Example:
        >>> from ax_rho.models.statistics import combine, summarise
        >>> arm, noise = torch.arange(400) % 2, torch.arange(400).double().sin()
        >>> batches = [
        ...     summarise(torch.ones(400, 1).double(), arm, noise + gain * arm, 2)
        ...     for gain in (-1, -1, -1, -1, 1, 1)
        ... ]
        >>> fitted = fit_in_time(combine(batches))
        >>> [round(float(b.posterior.mean.diff(dim=0)), 1) for b in (fitted.over_run(), fitted)]
        [-0.3, 1.0]
    """
    data, span = in_periods(data, past_batches)
    steady = fit(data, structure=structure, past_batches=past_batches, **options)
    if len(span) < 2:
        return LinearBelief(steady)
    cells = Cells.of(data, span, steady.mean, steady.noise_variance)
    account = timeline if structure.points is None else pooled_timeline
    return LinearBelief.in_time(steady, account(cells))


@dataclass(frozen=True)
class DefaultModel:
    """The linear model, with log odds, curves, steadied amounts, a range, and effects that move.

    Each is learned, and costs next to nothing where the data do not show it. A stated prior
    gives the linear model, and a formula keeps its own terms. docs/models.md says more.
    """

    gaussian: ClassVar[bool] = True

    def fit(self, observations: Observations, generator: torch.Generator) -> LinearBelief:
        if observations.prior is not None or not observations.batches:
            return LinearModel().fit(observations, generator)
        require_small(observations.n_arms, observations.encoding.width)
        basis, structure = basis_of(observations), observations.structure
        amounts = amounts_of(observations)
        if basis is not None:
            terms = (CurveTerms(c.width, c.shared_size, c.arm_size) for c in basis.curves)
            structure = replace(structure, curves=tuple(terms))
        statistics = statistics_of(observations, basis, amounts)
        if (slopes := slopes_of(observations, basis)) is not None:
            statistics = slopes.taken_from(statistics)
        sample_ahead(observations)
        fitted = fit_in_time(
            statistics, structure=structure, past_batches=observations.n_past_batches
        )
        fitted = fitted if slopes is None else slopes.added_to(fitted)
        totals = statistics.gram[:, 0].sum(0) if basis else None
        seen = None if totals is None else totals / totals[0]
        return replace(
            fitted.of_amounts(amounts), basis=basis, bounds=bounds(observations), seen=seen
        )


def basis_of(observations: Observations) -> CurvedBasis | None:
    """Columns for the log odds and the curves that the rows up to the last checkpoint show."""
    if (at := shape_checkpoint(observations)) is None:
        return None
    odds = odds_of(observations)

    def learn() -> CurvedBasis | None:
        sample = steadied_sample(observations, at)
        if odds is None:
            return learn_curves(sample, observations.n_arms, at.summary.n_rows)
        others = learn_curves(odds.leaves(sample), observations.n_arms, at.summary.n_rows)
        return CurvedBasis((odds.curves(), *(others.curves if others else ())))

    rows = sample_key(observations, at.n_batches) if odds is None else odds.key
    key = rows, power_of_two(observations.n_arms)
    return observations.cache.get(("curves", at.n_batches), key, learn)
