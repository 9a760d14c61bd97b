"""Arms that were retired long ago, whose rows a batch's plan does without.

They teach only what arms have in common, and those retired since teach the same. Leaving them out
bounds the cost of a fit, however long a catalogue turns over.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ax_rho.cache import Cache
from ax_rho.data.log import Log
from ax_rho.data.observations import BatchRows, UnitRows
from ax_rho.data.steering import Levels
from ax_rho.linalg import identity_like

# So many retired arms are always kept. Others go in steps, since each step means a fresh start.
KEPT_RETIRED, STEP = 128, 64


def forgotten_arms(log: Log) -> tuple[int, ...]:
    """Their positions. None are where the user's own model or terms may refer to them."""
    settings, arms = log.settings, log.arms
    is_named = settings.prior is not None or settings.pair_features
    if arms.retired.sum() <= KEPT_RETIRED or is_named or not isinstance(settings.model, str | None):
        return ()
    in_order = dict.fromkeys(map(arms.index, json.loads(log.properties.get("retired", "[]"))))
    in_order.pop(arms.status_quo, None)  # type: ignore[arg-type]
    return tuple(in_order)[: max(0, len(in_order) - KEPT_RETIRED) // STEP * STEP]


def rows_among(batches: Sequence[BatchRows], kept: Tensor, cache: Cache) -> list[BatchRows]:
    """The rows of the arms of a mask `kept`, which are numbered afresh from 0."""

    def count(batch: BatchRows) -> int:
        return sum(batch.map(lambda rows: int(kept[rows.arm].sum())))

    sizes = (cache.get(("kept rows", b.label), b.version, partial(count, b)) for b in batches)
    return [
        replace(batch, n_rows=size, parts=tuple(partial(_kept, read, kept) for read in batch.parts))
        for batch, size in zip(batches, sizes, strict=True)
        if size
    ]


def _kept(read: Callable[[], UnitRows], kept: Tensor) -> UnitRows:
    rows = read()
    chosen, levels = kept[rows.arm], rows.levels
    weight, within = (t if t is None else t[chosen] for t in (rows.weight, rows.within_variance))
    if levels is not None:  # The rows that are kept must make up for what the others told.
        told = levels.estimator[:, ~chosen] @ levels.columns[~chosen]
        estimator = torch.linalg.solve(identity_like(told) - told, levels.estimator[:, chosen])
        levels = Levels(levels.columns[chosen], estimator)
    keys = None if rows.keys is None else rows.keys[chosen.numpy()]
    arm = torch.cumsum(kept, 0)[rows.arm[chosen]] - 1
    return UnitRows(rows.design[chosen], arm, rows.outcome[chosen], weight, within, keys, levels)
