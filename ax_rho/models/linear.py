"""The linear model. It is fitted to sums by batch, so a round reads only the rows that are new."""

from dataclasses import dataclass, fields
from typing import ClassVar

import torch

from ax_rho.core.model import fit, no_data
from ax_rho.core.statistics import Statistics, combine, summarise
from ax_rho.experiment.observations import BatchRows
from ax_rho.models.base import LinearBelief, Observations, require_small


@dataclass(frozen=True)
class LinearModel:
    """Shared and shrunken slopes on the encoded features, with an effect for each batch."""

    gaussian: ClassVar[bool] = True

    def fit(self, observations: Observations, generator: torch.Generator) -> LinearBelief:
        require_small(observations.n_arms, observations.encoding.width)
        posterior = fit(
            _statistics(observations),
            prior=observations.prior,
            structure=observations.structure,
            past_batches=observations.n_past_batches,
            cautious=observations.cautious,
        )
        return LinearBelief(posterior)


def _summarised(batch: BatchRows, n_arms: int) -> Statistics:
    sums = batch.map(
        lambda p: summarise(p.design, p.arm, p.outcome, n_arms, p.weight, p.within_variance)
    )
    return sums[0] if len(sums) == 1 else combine(sums, same_batch=True)


def _statistics(observations: Observations) -> Statistics:
    cache, encoding, batches = observations.cache, observations.encoding, observations.batches
    n_arms = observations.n_arms
    # Sums stay valid as arms and columns are appended, but not if a view's extras are dropped.
    layout = encoding.features, encoding.columns, observations.arms.parameters
    before = cache.peek("layout", None)
    epoch = before[0] if before and _extends(layout, before[1]) else object()
    cache.put("layout", None, (epoch, layout))

    def add(total: Statistics, position: int) -> Statistics:
        batch = batches[position]
        slot, key = ("statistics", batch.label), (batch.version, epoch)
        return combine([total, cache.get(slot, key, lambda: _summarised(batch, n_arms))])

    keys = [(batch.label, batch.version, epoch) for batch in batches]
    start = no_data(1, 1, torch.zeros((), dtype=torch.float64))
    total = cache.fold("pooled", keys, add, start).padded(n_arms, encoding.width)
    device = observations.device
    return Statistics(**{f.name: getattr(total, f.name).to(device) for f in fields(total)})


def _extends(layout: tuple, earlier: tuple) -> bool:
    scales = {f.name: (f.origin, f.scale) for f in layout[0]}
    same_units = all(scales.get(f.name) == (f.origin, f.scale) for f in earlier[0] if f.scale)
    return same_units and all(
        a[: len(b)] == b for a, b in zip(layout[1:], earlier[1:], strict=True)
    )
