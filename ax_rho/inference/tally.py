"""Counts by batch and arm, read once for all the cards that need them."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ax_rho.data.blocks import LoggedUnits, read_blocks
from ax_rho.data.goals import target_of
from ax_rho.data.log import Log
from ax_rho.inference.sums import Sums
from ax_rho.inference.two_way import ratio

# A probability below this share of an even split is tiny: one such unit weighs as 100 others.
TINY_SHARE = 0.01


@dataclass(frozen=True)
class Tally(Sums):
    """Totals over units. `tally` adds a leading axis of batches."""

    assigned: Tensor  # (n_arms,)
    planned: Tensor  # (n_arms,): probabilities
    reported: Tensor  # (n_arms,): units with any outcome
    planned_reported: Tensor  # (n_arms,): the probabilities of those units
    missing: Tensor  # (n_metrics, n_arms)
    open_to: Tensor  # (n_arms,): units with a probability above 0
    tiny: Tensor  # (n_arms,): those of them with a tiny one
    inverse: Tensor  # (n_arms,): 1 / probability over them
    design: Tensor  # (2, n_columns): the columns and their squares
    companions: Tensor  # (): for each unit, the units of its cluster in the batch


def tally(log: Log) -> Tally:
    """Totals for each of `log.batches`, which must not be empty."""
    key = [(batch.index, batch.version) for batch in log.batches], len(log.arms)
    return log.cache.get("tally", (key, log.encoding), lambda: _tally(log))


def _tally(log: Log) -> Tally:
    targets = [target_of(metric) for metric in log.metrics]
    batches = []
    for batch in log.batches:
        total: Any = 0
        clusters = []
        for block in read_blocks(log, targets, [batch]):
            total += _count(block)
            clusters.append(block.cluster[block.cluster >= 0])
        size = torch.cat(clusters).unique(return_counts=True)[1]
        total.companions.add_((size * (size - 1)).sum())
        batches.append(total)
    return Tally(*(torch.stack([getattr(b, f.name) for b in batches]) for f in fields(Tally)))


def _count(block: LoggedUnits) -> Tally:
    probabilities = block.probabilities
    n_units, n_arms = probabilities.shape
    drawn_from = probabilities.gather(1, block.arm[:, None])[:, 0]
    lacking = [outcome.isnan() for outcome in block.outcomes.values()]
    reported = torch.zeros_like(drawn_from)
    missing = probabilities.new_zeros(len(lacking), n_arms)

    def by_arm(values: Tensor) -> Tensor:
        return torch.bincount(block.arm, values.to(probabilities), n_arms)

    for row, unknown in zip(missing, lacking, strict=True):
        # Units on an arm abandoned in this batch have no outcome to miss.
        row += by_arm(unknown & (drawn_from > 0))
        reported.masked_fill_(~unknown, 1)
    open_to, least = probabilities.sign(), TINY_SHARE / n_arms
    if block.propensity is None:
        inverses = probabilities.reciprocal().nan_to_num_(posinf=0.0)
        inverse, tiny = inverses.sum(0), inverses.gt_(1 / least).sum(0)
    else:  # A unit then stands for those like it who got other arms.
        stands_for = ratio(drawn_from.sign(), block.propensity)
        inverse = by_arm(ratio(stands_for, block.propensity))
        tiny = by_arm(stands_for * (block.propensity < least))
    return Tally(
        assigned=by_arm(torch.ones_like(reported)),
        planned=probabilities.sum(0),
        reported=by_arm(reported),
        planned_reported=ratio(reported, probabilities.sum(1)) @ probabilities,
        missing=missing,
        open_to=open_to.sum(0),
        tiny=tiny,
        inverse=inverse,
        design=torch.stack([block.design.sum(0), block.design.square().sum(0)]),
        companions=probabilities.new_tensor(n_units),
    )
