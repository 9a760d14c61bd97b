"""The account of time in a searched space, where most arms are tried in one batch only.

Such an arm cannot show a move of its own, and its neighbours keep it known once it is dropped.
So those arms are pooled, and show how the level moves. Only arms that are kept on have a path.
"""

from dataclasses import replace

import torch

from ax_rho.models.change import Correction, Timeline, timeline
from ax_rho.models.moves import Cells

POOLS = 2  # With one, a move of the level could not be told from a move of the pool.


def pooled_timeline(cells: Cells) -> Timeline:
    """`timeline` for cells with no leading dimensions."""
    seen = cells.precision > 0
    is_kept = seen[:, -2] & seen[:, :-2].any(1)  # The last period stands for now, and is empty.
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
    found = timeline(pooled)
    now, over_run = (
        Correction(part.shift[row] * is_kept, part.variance[row] * is_kept)
        for part in (found.now, found.over_run)
    )
    step, wobble = found.drift.effect_step[row], found.drift.effect_wobble[row]
    drift = replace(found.drift, effect_step=step, effect_wobble=wobble, effect_doubt=now.variance)
    return Timeline(now, over_run, drift)
