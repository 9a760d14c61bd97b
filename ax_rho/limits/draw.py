"""Draws of arms that keep every unit's probabilities exactly."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ax_rho.core.linalg import by_row_blocks

# More hard limits than this, all on arms alone, are kept by rounding each arm's count.
FEW_LIMITS = 2
PROBABILITY_BITS = 32
SETTLED = 1e-13


def pick(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """The arm (..., n_units) that each unit's `uniform` selects.

    What all units have in common, such as the floor, comes first on everyone's scale, so that
    stratified uniforms give each arm at least that share of the batch.
    """
    common = probabilities.amin(-2, keepdim=True)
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
    """One uniform per unit, exactly one in each of n equal strata, so that counts vary little.

    `rank` (..., n_units) is a permutation of 0 .. n-1 that should look random. The common
    shift makes each value exactly uniform whatever the ranks are.
    """
    shift = torch.rand(*rank.shape[:-1], 1, generator=generator, dtype=torch.float64)
    return (rank.double() / rank.shape[-1] + shift.to(rank.device)).frac()


def draw(
    probabilities: Tensor, order: Tensor, generator: torch.Generator, hard: Sequence[Tensor] = ()
) -> Tensor:
    """Arms (n_units,) with the given probabilities (n_units, n_arms).

    `order` lists the units in an order that does not depend on the table's. The total of each
    of `hard`, values (n_arms,) or (n_units, n_arms), stays within `rounding_slack` of its mean.
    """
    arms = torch.empty_like(order)
    if not hard:
        arms[order] = torch.arange(len(order), device=order.device)
        return pick(probabilities, stratified_uniform(arms, generator))
    if len(hard) == hard[0].dim() == 1 and probabilities.stride(0) == 0:
        # Units that are all alike take the arms in turn, from cheapest to dearest. The counts up
        # to each arm are then within one of their mean, and so the total within the range.
        by_value = hard[0].argsort(stable=True)
        return by_value[draw(probabilities[0, by_value].expand_as(probabilities), order, generator)]
    ordered = probabilities[order].cpu()
    if _by_counts(hard):
        drawn = _round_counts(ordered, generator)
    else:
        values = [(v if v.dim() == 1 else v[order]).cpu() for v in hard]
        drawn = _round_by_tree(ordered, values, generator)
    arms[order] = drawn.to(order.device)
    return arms


def rounding_slack(hard: Sequence[Tensor]) -> list[float]:
    """The most by which `draw` can take each of `hard` past its expected total."""
    if not hard:
        return []
    if _by_counts(hard):
        return [float((values - values.median()).abs().sum()) for values in hard]
    leaves = _leaves(hard[0])
    slack = []
    for values in hard:
        nodes, total = values[..., leaves].unsqueeze(-2), 0.0
        while nodes.shape[-1] > 1:
            total += float((nodes.amax(-1) - nodes.amin(-1)).max())
            nodes = nodes.unflatten(-1, (2, -1)).flatten(-3, -2)
        slack.append(len(hard) * total)
    return slack


def _by_counts(hard: Sequence[Tensor]) -> bool:
    return len(hard) > FEW_LIMITS and all(values.dim() == 1 for values in hard)


def _leaves(values: Tensor) -> Tensor:
    """Arms from cheapest to dearest, with the last repeated up to a power of two."""
    n_arms = values.shape[-1]
    arms = values.reshape(-1, n_arms).mean(0).float().argsort(stable=True)
    return arms[torch.arange(1 << (n_arms - 1).bit_length()).clamp_max(n_arms - 1)]


def _round_by_tree(
    probabilities: Tensor, hard: Sequence[Tensor], generator: torch.Generator
) -> Tensor:
    """Halve each unit's candidate arms again and again, balancing each round of choices."""
    n_units, n_arms = probabilities.shape
    leaves = _leaves(hard[0])
    mass = probabilities[:, leaves]
    mass[:, n_arms:] = 0
    values = [v[..., leaves].expand_as(mass) for v in hard]
    rows = torch.arange(n_units)
    leaf = torch.zeros_like(rows)
    while mass.shape[-1] > 1:
        mass, values = mass.unflatten(-1, (2, -1)), [v.unflatten(-1, (2, -1)) for v in values]
        halves = mass.sum(-1)
        means = torch.stack([(mass * v).sum(-1) / halves.clamp_min(1e-300) for v in values])
        chance = halves[:, 1] / halves.sum(-1)
        side = _balanced_coins(chance, means[..., 1] - means[..., 0], generator).long()
        mass, values, leaf = mass[rows, side], [v[rows, side] for v in values], 2 * leaf + side
    return leaves[leaf]


def _balanced_coins(chance: Tensor, effect: Tensor, generator: torch.Generator) -> Tensor:
    """Coins (n,) with the given chances that leave `effect @ coins` (n_limits,) nearly fixed.

    The flight phase of Deville and Tille's cube method, on disjoint blocks at once: a fair
    random move in a block's null space settles one of its coins. At most n_limits stay open.
    """
    chance, size = chance.clone(), len(effect) + 1
    undecided = ((chance > 0) & (chance < 1)).nonzero()[:, 0]
    while len(undecided) >= size:
        whole = len(undecided) // size * size
        block = undecided[:whole].view(size, -1)
        basis: list[Tensor] = []
        start = torch.rand(block.shape, generator=generator, dtype=chance.dtype) - 0.5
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
        coin = torch.rand(forward.shape, generator=generator, dtype=chance.dtype)
        now += direction * torch.where(coin * (forward + backward) < backward, forward, -backward)
        settled = (now < SETTLED) | (now > 1 - SETTLED)
        chance[block] = torch.where(settled, now.round(), now)
        undecided = torch.cat([undecided[whole:], block[~settled]])
    return torch.rand(chance.shape, generator=generator, dtype=chance.dtype) < chance


def _round_counts(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Arms whose counts are each within one of their mean, however many arms there are.

    Probabilities are rounded one binary digit at a time. The entries whose last digit is set
    are paired within rows and within columns, which chains them; along each chain they go up
    and down in turn, as a fair coin decides.
    """
    cumulative = probabilities.cumsum(-1)
    edges = (cumulative / cumulative[:, -1:] * 2.0**PROBABILITY_BITS).round().long().numpy()
    digits = np.diff(edges, prepend=0)
    for _ in range(PROBABILITY_BITS):
        unit, arm = np.nonzero(digits & 1)  # Rows sum to even, so entries 2k and 2k+1 share one.
        by_arm = np.argsort(arm.astype(np.int16), kind="stable")
        sorted_arm = arm[by_arm]
        place = (
            np.arange(len(arm))
            - np.searchsorted(sorted_arm, np.arange(digits.shape[1]))[sorted_arm]
        )
        second = np.flatnonzero(place & 1)
        one, other = by_arm[second - 1], by_arm[second]
        alike = np.concatenate([one, other]), np.concatenate([other ^ 1, one ^ 1])
        graph = coo_array((np.ones(len(alike[0]), bool), alike), shape=(len(arm), len(arm)))
        n_chains, chain = connected_components(graph, directed=False)
        opposite = chain[np.arange(len(arm)) ^ 1]
        coins = torch.rand(n_chains, generator=generator).numpy() < 0.5
        digits[unit, arm] += np.where(
            coins[np.minimum(chain, opposite)] ^ (chain < opposite), 1, -1
        )
        digits >>= 1
    return torch.from_numpy(digits.argmax(-1))
