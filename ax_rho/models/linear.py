"""The linear model. It is fitted to sums by batch, so a round reads only the rows that are new."""

from dataclasses import dataclass, fields
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ax_rho.cache import Cache
from ax_rho.data.observations import UnitRows
from ax_rho.models.amounts import Amounts
from ax_rho.models.belief import LinearBelief, Observations, require_small
from ax_rho.models.checkpoints import checkpoints
from ax_rho.models.curves.basis import CurvedBasis
from ax_rho.models.hierarchical import fit, no_data
from ax_rho.models.stated import stated_terms
from ax_rho.models.statistics import Statistics, combine, summarise

# A batch's own sums are kept, against a change in an earlier one, if they are about this small
# or no larger than its rows. Otherwise a long run of small batches would fill the memory.
SMALL_SUMS = 10_000


@dataclass(frozen=True)
class LinearModel:
    """Shared and shrunken slopes on the encoded features, with an effect for each batch."""

    gaussian: ClassVar[bool] = True

    def fit(self, observations: Observations, generator: torch.Generator) -> LinearBelief:
        require_small(observations.n_arms, observations.encoding.width)
        prior, stated = observations.prior, None
        if prior is not None and prior.coefficients:
            stated = stated_terms(prior, observations.arms, observations.encoding)
        posterior = fit(
            statistics_of(observations),
            prior=prior,
            stated=stated,
            structure=observations.structure,
            past_batches=observations.n_past_batches,
        )
        return LinearBelief(posterior)


def _summarised(
    rows: UnitRows, n_arms: int, basis: CurvedBasis | None, amounts: Amounts | None
) -> Statistics:
    """Curves come right after the constant, so that the design's columns can still be added to."""
    are_means = rows.within_variance is not None

    def columns(design: Tensor) -> Tensor:
        assert basis is not None
        # The curves are centred, so they average to nothing over the units behind a mean.
        found = (curves(design).mul_(not are_means) for curves in basis.curves)
        return torch.cat([design[:, :1], *found, design[:, 1:]], 1)

    outcome = rows.outcome if amounts is None or are_means else amounts(rows.outcome)
    weights = rows.weight, rows.within_variance
    return summarise(rows.design, rows.arm, rows.net(outcome), n_arms, *weights, basis and columns)


def statistics_of(
    observations: Observations, basis: CurvedBasis | None = None, amounts: Amounts | None = None
) -> Statistics:
    """The sums over all batches, of the columns of `basis` and of outcomes mapped by `amounts`."""
    cache, n_arms, width = observations.cache, observations.n_arms, observations.encoding.width
    n_curves = 0 if basis is None else basis.n_extra
    shape = observations.layout, basis, amounts
    # An earlier basis keeps its sums, since analyses ask for the earlier fits again.
    learned_at = basis and checkpoints(observations).curves.n_batches

    def add(total: Statistics, position: int) -> Statistics:
        batch = observations.batches[position]
        slot, key = ("statistics", batch.label, learned_at), (batch.version, shape)
        if (sums := cache.peek(slot, key)) is None:
            parts = batch.map(partial(_summarised, n_arms=n_arms, basis=basis, amounts=amounts))
            sums = parts[0] if len(parts) == 1 else combine(parts, same_batch=True)
            is_small = sums.gram.numel() <= max(SMALL_SUMS, batch.n_rows * width)
            cache.put(slot, key, sums if is_small else None)
        return combine([total, sums]) if position else sums

    start = no_data(1, 1, torch.zeros((), dtype=torch.float64))
    pooled = cache.get("pooled", shape, Cache)
    total = pooled.fold("sums", observations.versions, add, start).padded(n_arms, width + n_curves)
    if n_curves:
        order = [0, *range(1 + n_curves, width + n_curves), *range(1, 1 + n_curves)]
        total = total.reordered(torch.tensor(order))
    device = observations.device
    return Statistics(**{f.name: getattr(total, f.name).to(device) for f in fields(total)})
