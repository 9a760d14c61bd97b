"""The account of time in a searched space, where most arms are tried in one batch only.

Such an arm cannot show a move of its own, and its neighbours keep it known once it is dropped.
So those arms are pooled, and show how the level moves. Only arms that are kept on have a path.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ax_rho.models.change import Cells, Correction, Timeline, timeline

POOLS = 2  # With one, a move of the level could not be told from a move of the pool.


def pooled_timeline(cells: Cells, batch_variance: Tensor) -> Timeline:
    """`timeline` for cells with no leading dimensions."""
    seen = cells.precision > 0
    is_kept = seen[:, -1] & seen[:, :-1].any(1)
    place = torch.arange(len(seen), device=seen.device)
    row = (POOLS - 1 + is_kept.cumsum(0)).where(is_kept, place % POOLS)
    members = torch.nn.functional.one_hot(row, POOLS + int(is_kept.sum())).T.to(cells.precision)
    precision = members @ cells.precision
    pooled = replace(
        cells,
        residual=members @ (cells.precision * cells.residual) / precision.clamp_min(1e-300),
        precision=precision,
        level=members @ (cells.precision.sum(1) * cells.level) / precision.sum(1).clamp_min(1e-300),
    )
    found = timeline(pooled, batch_variance)
    now, over_run = (
        Correction(part.shift[row] * is_kept, part.variance[row] * is_kept)
        for part in (found.now, found.over_run)
    )
    step, wobble = found.drift.effect_step[row], found.drift.effect_wobble[row]
    return Timeline(now, over_run, replace(found.drift, effect_step=step, effect_wobble=wobble))
