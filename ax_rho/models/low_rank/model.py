"""The low-rank model: hundreds of arms and features that share a few factors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ax_rho.cache import Cache
from ax_rho.data.observations import PAST, BatchRows, UnitRows
from ax_rho.models.amounts import Amounts
from ax_rho.models.belief import LinearBelief, Observations, as_units
from ax_rho.models.checkpoints import amounts_of, bounds
from ax_rho.models.crossed import principal
from ax_rho.models.default import DefaultModel, fit_in_time
from ax_rho.models.low_rank.condense import condensed
from ax_rho.models.low_rank.draws import statistics_of
from ax_rho.models.low_rank.enhancement import is_small
from ax_rho.models.low_rank.levels import timeline_of
from ax_rho.models.low_rank.sampler import fit_low_rank
from ax_rho.models.observed_rows import Rows, joined
from ax_rho.models.odds.rates import follows_parameters

CHAIN = "chain"  # The part of an allocator's memory that holds the sampler's state.
# A batch with more rows times columns than this is condensed, by Dask's workers if it has any.
MOST_NUMBERS = 1 << 17
PARTS_AT_ONCE = 16
MOST_TRAITS = 24  # Each adds a coefficient for every factor.


@dataclass(frozen=True)
class LowRankModel:
    """Arms' slopes that share a few factors, with the default model's kinds of outcome and change.

    With too few arms or columns for low rank to help, this is the default model.
    """

    rank: int | None = None
    noise_variance: float | None = None  # of the objective

    def restricts(self, observations: Observations) -> bool:
        """Whether low rank is assumed.

        A pair feature's coefficients have full rank, and a dose needs no factors to describe it.
        """
        small = is_small(observations.n_arms, observations.encoding.width, self.rank)
        if small or observations.structure.pairs:
            return False
        is_told = self.rank is not None or self.noise_variance is not None
        return is_told or not follows_parameters(observations)

    def fit(self, observations: Observations, generator: torch.Generator) -> LinearBelief:
        noise = None if observations.weight is None else self.noise_variance
        small, structure = not self.restricts(observations), observations.structure
        if (small and noise is None) or not observations.batches:
            return DefaultModel().fit(observations, generator)
        # In the objective's own sign and unit, in which the noise is stated.
        rows, weight = all_rows(rows_by_batch(observations)), observations.weight or 1.0
        rows = replace(rows, outcome=weight * rows.outcome)
        if small:
            data, past = statistics_of(rows), rows.past_batches
            fitted = fit_in_time(data, structure=structure, past_batches=past, noise_variance=noise)
        else:
            memory = section(observations.memory, CHAIN)
            traits = (
                principal(torch.cat(structure.traits, -1), MOST_TRAITS)
                if structure.traits
                else None
            )
            fitted = low_rank_belief(
                rows, generator, rank=self.rank, noise_variance=noise, memory=memory, traits=traits
            )
        fitted = fitted.adjusted(1 / weight, torch.zeros_like(fitted.posterior.mean))
        return replace(fitted.of_amounts(amounts_of(observations)), bounds=bounds(observations))


def low_rank_belief(rows: Rows, generator: torch.Generator, **options: Any) -> LinearBelief:
    """One run of `fit_low_rank`, with its `options`, as corrected by the model of time."""
    fit = fit_low_rank(rows, generator, **options)
    steady = fit.summary(drifts=len(rows.batch_weight) > 1)
    return replace(LinearBelief.in_time(steady, timeline_of(rows, steady.mean)), sampler=fit.memory)


def section(memory: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    """The entries of a memory whose keys start with "name."."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): t for key, t in memory.items() if key.startswith(prefix)}


def _part_rows(part: UnitRows, label: int, amounts: Amounts | None, condense: bool) -> Rows:
    if amounts is not None and part.within_variance is None:
        part = replace(part, outcome=amounts(part.outcome))
    part = as_units(part)
    assert part.weight is not None
    key = (
        torch.arange(len(part.arm)) if part.keys is None else torch.tensor(part.keys.view("int64"))
    )
    batch = torch.full_like(part.arm, label)
    rows = Rows(part.design, part.arm, part.outcome, part.weight, batch, n_arms=0, key=key)
    return condensed(rows) if condense else rows


def _batch_rows(batch: BatchRows, width: int, amounts: Amounts | None) -> Rows:
    """A batch's rows, in an order that does not depend on how its table was sorted or split."""
    condense = batch.n_rows * width > MOST_NUMBERS
    read = partial(_part_rows, label=batch.label, amounts=amounts, condense=condense)
    parts: list[Rows] = []
    for start in range(0, len(batch.parts), PARTS_AT_ONCE):
        parts += replace(batch, parts=batch.parts[start : start + PARTS_AT_ONCE]).map(read)
        parts = [condensed(joined(parts))] if condense and len(parts) > 1 else parts
    rows = joined(parts)
    assert rows.key is not None
    by_key = rows.key.argsort(stable=True)
    return rows.subset(by_key[rows.arm[by_key].argsort(stable=True)])


def rows_by_batch(observations: Observations) -> dict[int, Rows]:
    """Each batch's rows by its label, with heavy tails steadied, on the experiment's device.

    A large batch is a few rows for each arm, however many units it had.
    """
    amounts, encoding, n_arms = amounts_of(observations), observations.encoding, observations.n_arms
    shape = encoding, amounts, n_arms, observations.device
    kept = observations.cache.get("low rank rows", shape, Cache)

    def read(batch: BatchRows) -> Rows:
        rows = _batch_rows(batch, encoding.width, amounts)
        return replace(rows, n_arms=n_arms, is_heavy_tailed=amounts is not None).to(
            observations.device
        )

    return {b.label: kept.get(b.label, b.version, partial(read, b)) for b in observations.batches}


def all_rows(by_batch: Mapping[int, Rows]) -> Rows:
    past = sum(label <= PAST for label in by_batch)
    rows = replace(joined(list(by_batch.values())), past_batches=past)
    return rows.with_even_noise() if rows.is_heavy_tailed else rows
