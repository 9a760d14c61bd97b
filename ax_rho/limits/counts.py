"""A draw that gives each stratum each arm's expected count to within one."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ax_rho.limits.coins import PROBABILITY_BITS, balanced_coins, nearly_settled, positions

# Strata are knocked out first if they have this many rows for each arm, on average.
ROWS_PER_ARM = 4


def round_counts(
    probabilities: Tensor, stratum: Tensor, hard: Sequence[Tensor], generator: torch.Generator
) -> Tensor:
    """Arms whose counts in each stratum are within one of their mean, for rows sorted by stratum.

    Probabilities are rounded one binary digit at a time. The entries whose last digit is set are
    paired within rows, and within an arm and stratum, which chains them; along each chain they go
    up and down in turn, as a fair coin decides. The coins are balanced on `hard`, each
    (n_units, n_arms). Without any, odd entries are paired across strata, so that the counts over
    all strata are within one as well. That is dear, so large strata are `_knocked_out` first.
    """
    arms, left = torch.empty_like(stratum), torch.arange(len(stratum))
    if len(stratum) > (int(stratum[-1]) + 1) * ROWS_PER_ARM * probabilities.shape[1]:
        arms, left, probabilities = _knocked_out(probabilities, stratum, hard, generator)
        if not len(left):
            return arms
        stratum, hard = stratum[left], [values[left] for values in hard]
    cumulative = probabilities.cumsum(-1)
    edges = (cumulative / cumulative[:, -1:] * 2.0**PROBABILITY_BITS).round().long().numpy()
    digits, strata, n_low = np.diff(edges, prepend=0), stratum.numpy(), 0
    if not hard:
        n_low, fine = _coarsen(digits, strata, generator)
        rounded = _halved(digits[fine], strata[fine], (), n_low, generator)
        digits >>= n_low
        digits[fine] = rounded
    digits = _halved(digits, strata, hard, PROBABILITY_BITS - n_low, generator)
    return arms.index_copy_(0, left, torch.from_numpy(digits.argmax(-1)))


def _knocked_out(
    probabilities: Tensor, stratum: Tensor, hard: Sequence[Tensor], generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Settle most rows, with no change to any mean, or to any total in any stratum.

    Each arm in turn meets the one that holds a row's probability so far, and a coin gives both
    parts to one of them. Rows with the same stratum and holder toss together. Where a coin stays
    open, the holder keeps its part and the other arm goes on.

    Returns:
        The arms of the settled rows, the other rows, and those rows' probabilities.
    """
    n_arms, rows = probabilities.shape[1], torch.arange(len(stratum))
    holder, mass, kept = torch.zeros_like(rows), probabilities[:, 0], []
    for arm in range(1, n_arms):
        first = rows * n_arms
        mass = mass + (part := probabilities.take(first + arm))
        effect = [mass, *(mass * (v.take(first + arm) - v.take(first + holder)) for v in hard)]
        group = (strata := stratum.index_select(0, rows)) * n_arms + holder
        chance = nearly_settled(
            part / mass.clamp_min(1e-300), torch.stack(effect), generator, group
        )
        split = positions(chance.frac())
        kept.append((rows[split], holder[split], mass[split] * (1 - chance[split])))
        mass[split] *= chance[split]
        # The new arm's rows go last, which keeps each group together.
        stay, move = positions(chance == 0), positions(chance)
        order = torch.cat([stay, move.take(strata.take(move).argsort(stable=True))])
        holder = torch.cat([holder.index_select(0, stay), torch.full_like(move, arm)])
        rows, mass = rows.index_select(0, order), mass.index_select(0, order)
    arms, mass = (torch.empty_like(each).scatter_(0, rows, each) for each in (holder, mass))
    row, arm_kept, part = map(torch.cat, zip(*kept, strict=True)) if kept else (rows[:0],) * 3
    left, place = row.unique(return_inverse=True)
    table = mass.new_zeros(len(left), n_arms).scatter_(1, arms[left, None], mass[left, None])
    return arms, left, table.index_put_((place, arm_kept), part.to(table))


def _coarsen(
    digits: np.ndarray, strata: np.ndarray, generator: torch.Generator
) -> tuple[int, np.ndarray]:
    """Clear most rows' low digits at one stroke, with no change to any mean or any total.

    The sums over all earlier rows of a stratum and all earlier arms are rounded, with a random
    shift. An entry is a double difference of those, so it moves by under two steps, and must be at
    least that large. A stratum's last row takes up what is left over.

    Returns:
        How many digits were cleared, and the rows that still have them.
    """
    least = digits[:, digits.any(0)].min(1)
    n_low = max(int(np.median(least) / 4).bit_length() - 1, 0)
    rows = np.flatnonzero(least >= 2 << n_low)
    fine = np.ones(len(digits), bool)
    if len(rows):
        is_first = np.diff(strata[rows], prepend=-1) != 0
        sums, place = digits[rows].cumsum(1).cumsum(0), is_first.cumsum() - 1
        before = np.concatenate([0 * sums[:1], sums])[is_first.nonzero()[0]]
        shift = torch.randint(1 << n_low, (len(before), 1), generator=generator).numpy()[place]
        left = (sums - before[place] + shift) % (1 << n_low)
        fine[rows] = is_last = np.roll(is_first, -1)
        moved = (shift - left) * ~is_last[:, None]
        digits[rows] += np.diff(np.diff(moved, axis=0, prepend=0), prepend=0)
    return n_low, fine


def _halved(
    digits: np.ndarray,
    strata: np.ndarray,
    hard: Sequence[Tensor],
    times: int,
    generator: torch.Generator,
) -> np.ndarray:
    """`digits` with so many of their last binary places rounded away, one at a time."""
    all_units, all_arms = digits.nonzero()
    entries, group = digits[all_units, all_arms], all_arms * (strata[-1] + 1) + strata[all_units]
    for _ in range(times):
        last = np.flatnonzero(entries & 1 == 1)  # Rows sum to even, so 2k and 2k+1 share a row.
        unit, arm = all_units[last], all_arms[last]
        pairs, odd = _paired(np.argsort(arm.astype(np.int16), kind="stable"), group[last])
        if not hard:
            pairs = np.concatenate([pairs, _paired(odd, arm)[0]], 1)
        alike = np.arange(len(arm))
        alike[pairs] = pairs[::-1] ^ 1
        graph = csr_array((np.ones(len(arm)), alike, np.arange(len(arm) + 1)), (len(arm),) * 2)
        n_halves, half = connected_components(graph, directed=False)
        opposite = half[np.arange(len(arm)) ^ 1]
        chain, sign = np.minimum(half, opposite), np.where(half < opposite, 1, -1)
        chance = torch.from_numpy(np.bincount(chain, minlength=n_halves).clip(max=1) / 2)
        if hard:
            moves = [np.bincount(chain, sign * v.numpy()[unit, arm], n_halves) for v in hard]
            coins = balanced_coins(chance, torch.from_numpy(np.stack(moves)).double(), generator)
        else:
            coins = torch.rand(n_halves, generator=generator) < chance
        entries[last] += sign * (2 * coins.numpy()[chain] - 1)
        entries >>= 1
    digits[all_units, all_arms] = entries
    return digits


def _paired(entries: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Neighbours (2, n_pairs) among `entries` that share a group, and the entries left over."""
    position, is_first = np.arange(len(entries)), np.ones(len(entries) + 1, bool)
    is_first[1:-1] = (group := group[entries])[1:] != group[:-1]
    leads = (position - np.maximum.accumulate(position * is_first[:-1])) & 1 == 0
    first = np.flatnonzero(leads & ~is_first[1:])
    return entries[np.stack([first, first + 1])], entries[leads & is_first[1:]]
