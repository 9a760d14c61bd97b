"""Scores a rule whose values lie between a batch's arms, in a searched space.

A value stands for a weighted sum of the arms around it. The weights interpolate the learned
surface, and the sum is then estimated from the logged probabilities like any other rule.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.batch.proposals import surface_of
from ax_rho.data.blocks import Logged, LoggedUnits
from ax_rho.data.cube import Cube
from ax_rho.data.evidence import evidence_of
from ax_rho.data.search_space import parameters_in
from ax_rho.data.snapshot import Snapshot
from ax_rho.inference.scores import Scores, score_choices
from ax_rho.models.structure import points_of

# The weights allow for this share of the arms' error variance, which keeps them small. A batch
# is used while what they may miss is within that share too, since no interval would show it.
TOLERANCE = 0.25

TOO_FAR = (
    "In every batch, the rule picks values too far from the arms for the log to say what it is "
    "worth. predict gives the model's answer at any point."
)


def _points(
    snapshot: Snapshot, answer: Any, rows: pd.Index, as_arms: Callable[[], Tensor]
) -> Tensor:
    """Where a rule's `answer` lies, (n_units, n_axes). `as_arms` reads one that names arms."""
    arms, table = snapshot.arms, answer
    if len(arms.varying) == 1 and np.ndim(answer) < 2 and np.asarray(answer).dtype.kind in "fiu":
        values = answer if np.ndim(answer) else [answer] * len(rows)
        table = pd.DataFrame({arms.varying[0]: values})
    if not isinstance(table, pd.DataFrame) or "arm_name" in table or len(table) != len(rows):
        return points_of(arms).points[as_arms()]
    if hasattr(answer, "loc") and table.index.sort_values().equals(rows):
        table = table.sort_index()
    kinds = table.groupby(list(table), sort=False, dropna=False)
    distinct = parameters_in(arms.space, kinds.head(1), "The rule's table")
    return torch.from_numpy(Cube(arms.space).positions(distinct)[kinds.ngroup()])


def mix_for(
    snapshot: Snapshot, answer: Any, block: LoggedUnits, as_arms: Callable[[], Tensor]
) -> Tensor | None:
    """Weights (n_units, n_arms) that stand for a rule's values; None if the arms are too far."""
    surface = surface_of(evidence_of(snapshot, snapshot.goals.objective))[0]
    chances, tried = block.probabilities, points_of(snapshot.arms).points
    wanted, row = _points(snapshot, answer, block.units.index, as_arms).unique(
        dim=0, return_inverse=True
    )
    is_arm = (wanted[:, None] == tried).all(-1)[row] & (chances > 0)
    if is_arm.any(1).all():
        return is_arm.double()
    if not (is_open := (chances > 0).all(0)).any():
        return None
    errors = surface.noise / (snapshot.batch(block.trial_index).n_units * chances.mean(0)[is_open])
    weights, missed = surface.interpolation(tried[is_open], wanted, TOLERANCE * errors)
    if missed[row].mean() > TOLERANCE * errors.median():
        return None
    return torch.zeros_like(chances).masked_scatter(is_open.expand_as(chances), weights[row])


def score_mix(logged: Logged, choices: Tensor, mix: Tensor) -> Scores:
    """`score_choices`, with the weights `mix` in place of the first rule."""
    scores = score_choices(logged, torch.cat([logged.arm[:, None], choices[:, 1:]], 1))
    firsts = {
        "weight": scores.weight[:, 0] * mix.gather(1, logged.arm[:, None])[:, 0],
        "expected_square": (mix.square() / logged.probabilities).where(mix != 0, 0).sum(1),
        "prediction": (mix * logged.prediction).sum(1),
    }
    columns: dict[str, Any] = {
        name: torch.column_stack([first, getattr(scores, name)[:, 1:]])
        for name, first in firsts.items()
    }
    return replace(scores, **columns)
