"""Draws of arms that keep every unit's probabilities exactly."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ax_rho.data.tables.rounding import Rounded, column_minima
from ax_rho.errors import InputError
from ax_rho.limits.coins import balanced_coins
from ax_rho.limits.counts import round_counts
from ax_rho.linalg import by_columns, by_row_blocks

# More hard limits than this, all on arms alone, are kept by rounding each arm's count.
FEW_LIMITS = 2
MOST_ROUNDED = 50_000_000  # units times arms: rounding counts holds several such tables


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
    if stratum is None and not _by_counts(hard):
        return _round_by_tree(probabilities, order, hard, generator)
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
    table = probabilities.index_select(0, order).cpu()
    drawn = round_counts(table, stratum.take(order).cpu(), values, generator)
    return torch.empty_like(order).scatter_(0, order, drawn.to(order.device))


def _by_kind(
    probabilities: Tensor, order: Tensor, generator: torch.Generator, n_kinds: int, kind: Tensor
) -> Tensor:
    """Rounding counts is dear, so arms that no limit tells apart are first drawn as one `kind`."""
    totals = probabilities.new_zeros(len(order), n_kinds).index_add_(1, kind, probabilities)
    rank = _ranks(order)
    drawn = round_counts(totals[order].cpu(), 0 * order.cpu(), [], generator).to(order)[rank]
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
        low = high = by_columns(rows).T[leaves]
        widest = [low[0] * 0]
        while len(low) > 1:
            low, high = low[::2].minimum(low[1::2]), high[::2].maximum(high[1::2])
            widest.append((high - low).amax(0))
        return torch.stack(widest, 1)

    by_depth = (by_row_blocks(ranges, len(leaves), torch.atleast_2d(values)) for values in hard)
    return [len(hard) * float(-column_minima(-found).sum()) for found in by_depth]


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
    """The slack of `round_counts` for values that vary by unit.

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
    is_open = probabilities.amax(-1) < 1  # In a final choice, very few rows are.
    arms = torch.empty_like(order) if is_open.all() else probabilities.max(-1).indices
    if not len(rows := is_open.nonzero()):
        return arms
    order = (is_open.cumsum(0) - 1).take(order[is_open.take(order)])
    node, width, rank = torch.zeros_like(order), len(leaves), _ranks(order)

    def halves(rows: Tensor, node: Tensor) -> Tensor:
        """The chance of the upper half of each row's node, then what that adds to each value."""
        leaf = node.T * width + torch.arange(width, device=node.device)[:, None]
        cell = rows.T * n_arms + (arm := leaves.take(leaf))
        mass = probabilities.take(cell).mul_(leaf < n_arms).view(2, -1, len(rows))
        total, found = mass.sum(1), []
        for values in hard:
            weighted = values.take(cell if values.dim() == 2 else arm).view_as(mass).mul_(mass)
            found.append((weighted.sum(1) / total.clamp_min(1e-300)).diff(dim=0))
        return torch.cat([total[1:] / total.sum(0), *found]).T

    while width > 1:
        found = by_row_blocks(halves, 4 * width, rows, node[:, None]).T
        chance, *effects = (each.index_select(0, order) for each in found)
        upper = balanced_coins(chance, torch.stack(effects), generator).take(rank)
        node, width = 2 * node + upper, width // 2
    return arms.put_(rows, leaves.take(node))
