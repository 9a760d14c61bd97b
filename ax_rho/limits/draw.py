"""Draws of arms that keep every unit's probabilities exactly."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ax_rho.data.tables.rounding import Rounded, column_minima
from ax_rho.errors import InputError
from ax_rho.linalg import by_row_blocks

# More hard limits than this, all on arms alone, are kept by rounding each arm's count.
FEW_LIMITS = 2
PROBABILITY_BITS = 32
MOST_ROUNDED = 50_000_000  # units times arms: rounding counts holds several such tables
SETTLED = 1e-13


def pick(probabilities: Tensor, uniform: Tensor, common: Tensor | None = None) -> Tensor:
    """The arm (..., n_units) that each unit's `uniform` selects.

    What all units have in common, such as the floor, comes first on everyone's scale, so that
    stratified uniforms give each arm at least that share of the batch. It is given as `common`
    (n_arms,) where these are only some of the units.
    """
    common = (column_minima(probabilities) if common is None else common).unsqueeze(-2)
    edges = common.cumsum(-1)

    def compute(rows: Tensor, point: Tensor) -> Tensor:
        rest = (rows - common).contiguous().cumsum_(-1).add_(edges[..., -1:])
        # Scaled by the row's own total, so that rounding cannot select an arm of probability 0.
        point = (point * rest[..., -1:]).contiguous()
        shared = torch.searchsorted(edges.squeeze(-2), point.squeeze(-1), right=True)[..., None]
        return torch.where(
            shared < rows.shape[-1], shared, torch.searchsorted(rest, point, right=True)
        )

    width = probabilities.shape[-1]
    return by_row_blocks(compute, width, probabilities, uniform[..., None]).squeeze(-1)


def stratified_uniform(rank: Tensor, generator: torch.Generator) -> Tensor:
    """One uniform per unit, exactly one in each of n equal intervals, so that counts vary little.

    `rank` (..., n_units) is a permutation of 0 .. n-1 that should look random. The common
    shift makes each value exactly uniform whatever the ranks are.
    """
    shift = torch.rand(*rank.shape[:-1], 1, generator=generator, dtype=torch.float64)
    return (rank.double() / rank.shape[-1] + shift.to(rank.device)).frac()


def draw(
    probabilities: Tensor,
    order: Tensor,
    generator: torch.Generator,
    hard: Sequence[Tensor] = (),
    stratum: Tensor | None = None,
) -> Tensor:
    """Arms (n_units,) with the given probabilities (n_units, n_arms).

    Args:
        probabilities: Each unit's.
        order: Lists the units in an order that looks random, and does not depend on the table's.
        generator: On the CPU.
        hard: Values, (n_arms,) or (n_units, n_arms), whose totals stay within `rounding_slack` of
            their means.
        stratum: (n_units,) from 0. Each stratum gets each arm's expected count to within one.
    """
    order = order.to(probabilities.device)
    line = _in_a_line(probabilities[0], hard, stratum) if probabilities.stride(0) == 0 else None
    if line is not None:
        return _systematic(probabilities[0], line, order, generator, stratum)
    if not hard and stratum is None:
        return pick(probabilities, stratified_uniform(_ranks(order), generator))
    arms = torch.empty_like(order)
    if stratum is None and not _by_counts(hard):
        arms[order] = _round_by_tree(probabilities, order, hard, generator)
        return arms
    if probabilities.numel() > MOST_ROUNDED:
        raise InputError(
            f"{len(order):,} units by {probabilities.shape[1]:,} arms are too many to draw with "
            f"strata, or with over {FEW_LIMITS} budgets and capacities: the limit on their product "
            f"is {MOST_ROUNDED:,}. Use smaller batches, or a Dask table."
        )
    if stratum is None:
        values, kind = torch.stack(list(hard)).cpu().unique(dim=1, return_inverse=True)
        if values.shape[1] < len(kind):
            return _by_kind(probabilities, order, generator, values.shape[1], kind.to(order.device))
    stratum = torch.zeros_like(order) if stratum is None else stratum
    order = _like_beside_like(order, hard, stratum)
    by_unit = any(values.dim() == 2 for values in hard)
    values = [_above_least(v).expand_as(probabilities)[order].cpu() for v in hard if by_unit]
    drawn = _round_counts(probabilities[order].cpu(), stratum[order].cpu(), values, generator)
    arms[order] = drawn.to(order.device)
    return arms


def _by_kind(
    probabilities: Tensor, order: Tensor, generator: torch.Generator, n_kinds: int, kind: Tensor
) -> Tensor:
    """Rounding counts is dear, so arms that no limit tells apart are first drawn as one `kind`."""
    totals = probabilities.new_zeros(len(order), n_kinds).index_add_(1, kind, probabilities)
    rank = _ranks(order)
    drawn = _round_counts(totals[order].cpu(), 0 * order.cpu(), [], generator).to(order)[rank]
    return pick(probabilities * (kind == drawn[:, None]), stratified_uniform(rank, generator))


def draw_in_blocks(probabilities: Rounded, order: Tensor, generator: torch.Generator) -> Tensor:
    """`draw` without limits or strata, which needs only a few rows at a time."""
    uniform = stratified_uniform(_ranks(order), generator)
    common = reduce(torch.minimum, (column_minima(rows) for (rows,) in probabilities.blocks()))
    return torch.cat([pick(rows, point, common) for rows, point in probabilities.blocks(uniform)])


def _ranks(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def rounding_slack(hard: Sequence[Tensor], stratum: Tensor | None = None) -> list[float]:
    """The most by which `draw` can take each of `hard` past its expected total."""
    if not hard:
        return []
    if stratum is not None and any(values.dim() == 2 for values in hard):
        return _stratified_slack(hard, stratum)
    if stratum is not None or _by_counts(hard):
        return [float((values - values.median()).abs().sum()) for values in hard]
    leaves = _leaves(hard[0])

    def ranges(rows: Tensor) -> Tensor:
        """Each row's widest range of values within a node, at each depth of the tree."""
        low = high = rows[:, leaves]
        widest = [rows[:, :1] * 0]
        while low.shape[1] > 1:
            low, high = low[:, ::2].minimum(low[:, 1::2]), high[:, ::2].maximum(high[:, 1::2])
            widest.append((high - low).amax(1, keepdim=True))
        return torch.cat(widest, 1)

    by_depth = (by_row_blocks(ranges, len(leaves), torch.atleast_2d(values)) for values in hard)
    return [len(hard) * float(found.amax(0).sum()) for found in by_depth]


def _by_counts(hard: Sequence[Tensor]) -> bool:
    return len(hard) > FEW_LIMITS and all(values.dim() == 1 for values in hard)


def _in_a_line(shares: Tensor, hard: Sequence[Tensor], stratum: Tensor | None) -> Tensor | None:
    """An order of the arms in which `_systematic` keeps `hard` within its slack, if there is one.

    The count up to each arm is off by under one, so a total is by less than the sum of the changes
    in its values from arm to arm. And each arm's own count is off by under one.
    """
    if not hard:
        return torch.arange(len(shares), device=shares.device)
    if stratum is not None or any(values.dim() == 2 for values in hard):
        return None
    line = hard[0].argsort(stable=True)
    if len(hard) == 1:  # The changes then sum to its range.
        return line
    fits = (
        float(values[line].diff().abs().sum()) <= slack * (1 + 1e-9)
        for values, slack in zip(hard, rounding_slack(hard), strict=True)
    )
    return line if _by_counts(hard) or all(fits) else None


def _systematic(
    shares: Tensor, line: Tensor, order: Tensor, generator: torch.Generator, stratum: Tensor | None
) -> Tensor:
    """Arms for units that share their probabilities: evenly spaced points on the arms' shares."""
    stratum = torch.zeros_like(order) if stratum is None else stratum
    size = torch.bincount(stratum)
    if len(size) > 1:
        order = order[stratum[order].argsort(stable=True)]
    rank = _ranks(order)
    shift = torch.rand(len(size), generator=generator, dtype=torch.float64).to(order.device)
    edges = shares[line].cumsum(0)
    point = (rank.double() / size[stratum] + shift[stratum]).frac() * edges[-1]
    return line[torch.searchsorted(edges, point, right=True)]


def _above_least(values: Tensor) -> Tensor:
    return values - values.amin(-1, keepdim=True)


def _like_beside_like(order: Tensor, hard: Sequence[Tensor], stratum: Tensor) -> Tensor:
    """The units by stratum, and in it by their values, so that neighbours can offset each other."""
    if by_unit := [_above_least(values) for values in hard if values.dim() == 2]:
        # Unlike rows almost never have equal sums with these arbitrary weights.
        weights = torch.arange(by_unit[0].shape[1]).to(by_unit[0]).sin() + 2
        key = torch.stack([(v * weights).sum(1) / v.max().clamp_min(1e-300) for v in by_unit])
        order = order[key.sum(0)[order].argsort(stable=True)]
    return order[stratum[order].argsort(stable=True)]


def _stratified_slack(hard: Sequence[Tensor], stratum: Tensor) -> list[float]:
    """The slack of `_round_counts` for values that vary by unit.

    A chain lies within one stratum, and moves a total by at most the changes in the values from
    unit to unit, and one value for each arm. In each round, as many chains as there are limits are
    left to chance, each with twice that reach; and the rounds' steps sum to one.
    """
    order = _like_beside_like(torch.arange(len(stratum), device=stratum.device), hard, stratum)
    stratum, slack = stratum[order], []
    together = stratum[1:] == stratum[:-1]
    for given in hard:
        values = _above_least(given).expand(len(stratum), -1)[order]
        changes = values.diff(dim=0).abs_().sum(1) * together
        reach = torch.bincount(stratum[1:], changes, minlength=1).max() + values.amax(0).sum()
        slack.append(2 * len(hard) * float(reach))
    return slack


def _leaves(values: Tensor) -> Tensor:
    """Arms from cheapest to dearest, with the last repeated up to a power of two."""
    n_arms = values.shape[-1]
    arms = values.reshape(-1, n_arms).mean(0).float().argsort(stable=True)
    return arms[torch.arange(1 << (n_arms - 1).bit_length()).clamp_max(n_arms - 1)]


def _round_by_tree(
    probabilities: Tensor, order: Tensor, hard: Sequence[Tensor], generator: torch.Generator
) -> Tensor:
    """Halve each unit's candidate arms again and again, balancing each round of choices."""
    leaves, n_arms = _leaves(hard[0]), probabilities.shape[1]
    node, width = torch.zeros_like(order), len(leaves)

    def halves(rows: Tensor, node: Tensor) -> Tensor:
        """The chance of the upper half of each row's node, then what that adds to each value."""
        leaf = node * width + torch.arange(width, device=node.device)
        cell = rows * n_arms + (arm := leaves[leaf])
        mass = probabilities.take(cell).mul_(leaf < n_arms).view(len(rows), 2, -1)
        total, found = mass.sum(-1), []
        for values in hard:
            weighted = values.take(cell if values.dim() == 2 else arm).view_as(mass).mul_(mass)
            found.append((weighted.sum(-1) / total.clamp_min(1e-300)).diff())
        return torch.cat([total[:, 1:] / total.sum(-1, keepdim=True), *found], 1)

    while width > 1:
        found = by_row_blocks(halves, width, order[:, None], node[:, None]).T.contiguous()
        node, width = 2 * node + _balanced_coins(found[0], found[1:], generator), width // 2
    return leaves[node]


def _balanced_coins(chance: Tensor, effect: Tensor, generator: torch.Generator) -> Tensor:
    """Coins (n,) with the given chances that leave `effect @ coins` (n_limits,) nearly fixed.

    The flight phase of Deville and Tille's cube method, on disjoint blocks at once: a fair
    random move in a block's null space settles one of its coins. At most n_limits stay open.
    """

    def uniform(shape: torch.Size) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=chance.dtype).to(chance.device)

    if len(effect) == 1:
        return _coins_in_a_line(chance, effect[0], generator)
    chance, size = chance.clone(), len(effect) + 1
    undecided = ((chance > 0) & (chance < 1)).nonzero()[:, 0]
    while len(undecided) >= size:
        whole = len(undecided) // size * size
        block = undecided[:whole].view(size, -1)
        basis: list[Tensor] = []
        start = uniform(block.shape) - 0.5
        for vector in (*effect[:, block], start):
            length = vector.square().sum(0).sqrt()
            for earlier in basis * 2:  # A second pass restores orthogonality lost to rounding.
                vector = vector - earlier * (earlier * vector).sum(0)
            left = vector.square().sum(0).sqrt()
            basis.append(vector * torch.where(left > 1e-11 * length, 1 / left, 0.0))
        direction, now = basis[-1], chance[block]
        ahead = torch.where(direction > 0, 1 - now, now)
        speed = direction.abs().clamp_min(1e-150)
        forward, backward = (ahead / speed).amin(0), ((1 - ahead) / speed).amin(0)
        coin = uniform(forward.shape)
        now += direction * torch.where(coin * (forward + backward) < backward, forward, -backward)
        settled = (now < SETTLED) | (now > 1 - SETTLED)
        chance[block] = torch.where(settled, now.round(), now)
        undecided = torch.cat([undecided[whole:], block[~settled]])
    return uniform(chance.shape) < chance


def _coins_in_a_line(chance: Tensor, effect: Tensor, generator: torch.Generator) -> Tensor:
    """`_balanced_coins` for one limit: evenly spaced points on the chances, largest effect first.

    The count up to each coin is off by under one, so the total is by under the largest effect.
    """
    line, turned = effect.abs().argsort(descending=True, stable=True), effect < 0
    whole = 1 << PROBABILITY_BITS  # In whole numbers, a chance of 0 or 1 is kept exactly.
    ticks = (torch.where(turned, 1 - chance, chance) * whole).round().long()[line]
    ends = ticks.cumsum(0) + int(torch.randint(whole, (), generator=generator))
    return torch.empty_like(turned).scatter_(0, line, ends % whole < ticks) ^ turned


def _round_counts(
    probabilities: Tensor, stratum: Tensor, hard: Sequence[Tensor], generator: torch.Generator
) -> Tensor:
    """Arms whose counts in each stratum are within one of their mean, for rows sorted by stratum.

    Probabilities are rounded one binary digit at a time. The entries whose last digit is set are
    paired within rows, and within an arm and stratum, which chains them; along each chain they go
    up and down in turn, as a fair coin decides. The coins are balanced on `hard`, each
    (n_units, n_arms). Without any, odd entries are paired across strata, so that the counts over
    all strata are within one as well.
    """
    cumulative = probabilities.cumsum(-1)
    edges = (cumulative / cumulative[:, -1:] * 2.0**PROBABILITY_BITS).round().long().numpy()
    digits, strata, n_low = np.diff(edges, prepend=0), stratum.numpy(), 0
    if not hard:
        n_low, fine = _coarsen(digits, strata, generator)
        rounded = _halved(digits[fine], strata[fine], (), n_low, generator)
        digits >>= n_low
        digits[fine] = rounded
    digits = _halved(digits, strata, hard, PROBABILITY_BITS - n_low, generator)
    return torch.from_numpy(digits.argmax(-1))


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
    for _ in range(times):
        unit, arm = np.nonzero(digits & 1)  # Rows sum to even, so entries 2k and 2k+1 share one.
        by_arm = np.argsort(arm.astype(np.int16), kind="stable")
        pairs, odd = _paired(by_arm, arm * (strata[-1] + 1) + strata[unit])
        if not hard:
            pairs = np.concatenate([pairs, _paired(odd, arm)[0]], 1)
        alike = pairs.ravel(), pairs[::-1].ravel() ^ 1
        graph = coo_array((np.ones(pairs.size, bool), alike), shape=(len(arm), len(arm)))
        n_halves, half = connected_components(graph, directed=False)
        opposite = half[np.arange(len(arm)) ^ 1]
        chain, sign = np.minimum(half, opposite), np.where(half < opposite, 1, -1)
        chance = torch.from_numpy(np.bincount(chain, minlength=n_halves).clip(max=1) / 2)
        if hard:
            moves = [np.bincount(chain, sign * v.numpy()[unit, arm], n_halves) for v in hard]
            coins = _balanced_coins(chance, torch.from_numpy(np.stack(moves)).double(), generator)
        else:
            coins = torch.rand(n_halves, generator=generator) < chance
        digits[unit, arm] += np.where(coins.numpy()[chain], sign, -sign)
        digits >>= 1
    return digits


def _paired(entries: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Neighbours (2, n_pairs) among `entries` that share a group, and the entries left over."""
    position = np.arange(len(entries))
    is_first = np.diff(group[entries], prepend=-1) != 0
    second = np.flatnonzero((position - np.maximum.accumulate(position * is_first)) & 1)
    return entries[np.stack([second - 1, second])], np.delete(entries, np.r_[second - 1, second])
