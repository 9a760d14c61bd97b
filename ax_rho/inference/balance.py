"""Whether the arms' people are alike, once the logged probabilities are allowed for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ax_rho.data.bands import Bands
from ax_rho.data.blocks import LoggedUnits, map_blocks
from ax_rho.data.headcount import sample_people
from ax_rho.data.independence import Draws, p_values
from ax_rho.data.log import Log
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.visits import Visits
from ax_rho.inference.two_way import ratio

# A stored column that is no feature is compared in this many bands, or its commonest labels.
N_GROUPS = 8


@dataclass(frozen=True)
class Balance:
    """How each arm's people differ from the rest. The tensors are (n_arms, n_labels).

    Attributes:
        labels: The features' columns, and then groups by the other stored columns.
        is_before: Whether each label is known to date from before the draw. An attached log's
            other columns may be the arm's own doing, such as a dose or a second outcome.
        difference: In standard deviations.
        p_value: Adjusted for them all.
    """

    labels: list[str]
    is_before: list[bool]
    difference: Tensor
    p_value: Tensor


def balance(log: Log) -> Balance:
    """Over all batches that count, of which there must be one."""
    sample, visits = sample_people(log), Visits.of(log, log.batches)
    others = [name for name in sample if name not in (UNIT_ID, log.cluster, *log.features)]
    bands = [Bands.of(sample[name], N_GROUPS) for name in others]
    named = [each.described(label, log.shown(each.name)) for each in bands for label in each.labels]
    labels = [*log.encoding.labels[1:], *named]
    is_ours = not any("log" in batch.stored for batch in log.batches)
    design_columns = *log.rule_columns, *log.strata
    is_before = [True] * (len(labels) - len(named))
    is_before += [is_ours or each.name in design_columns for each in bands for _ in each.labels]

    def groups(block: LoggedUnits, each: Bands) -> Tensor:
        if each.name not in block.units:
            return block.design.new_zeros(len(block.arm), len(each.labels))
        codes, found = each.split(block.units[each.name])
        return torch.from_numpy(codes[:, None] == np.array([found.index(x) for x in each.labels]))

    def add_up(blocks: Iterator[LoggedUnits]) -> Tensor:
        total = torch.zeros(3, len(log.arms), 1 + len(labels), dtype=torch.float64)
        for block in blocks:
            values = torch.cat([block.design, *(groups(block, each) for each in bands)], 1)
            values = values - values[0]  # So that a constant column is exactly 0.
            values -= values.mean(0)
            values[:, 0] = 1
            # Rows that may share one draw count as their mean, whose square is at most their
            # mean square.
            share = torch.from_numpy(1 / visits.at(visits.n_rows, block.keys, 1))[:, None]
            draws = Draws.of(block.arm, block.probabilities, block.propensity)
            sums = draws.sums(values * share.sqrt())
            sums[0] = draws.centred.T @ (values * share)
            total += sums
        return total

    sums = torch.stack(map_blocks(log, [], add_up)).sum(0)
    size, sums = sums[2, :, :1], sums[..., 1:]
    return Balance(labels, is_before, ratio(sums[0], (sums[2] * size).sqrt()), p_values(sums))
