"""Coins with given chances, tossed together so that some weighted totals hardly vary."""

import torch
from torch import Tensor

PROBABILITY_BITS = 32
SETTLED = 1e-13
_TINY = 1e-150


def balanced_coins(chance: Tensor, effect: Tensor, generator: torch.Generator) -> Tensor:
    """Coins (n,) with the given chances that leave `effect @ coins` (n_limits,) nearly fixed."""
    if len(effect) == 1:
        return _coins_in_a_line(chance, effect[0], generator)
    return _uniform_like(chance, generator) < nearly_settled(chance, effect, generator)


def nearly_settled(
    chance: Tensor, effect: Tensor, generator: torch.Generator, group: Tensor | None = None
) -> Tensor:
    """Chances (n,) with the same means and the same `effect @ chance`, nearly all 0 or 1.

    The flight phase of Deville and Tille's cube method, on disjoint blocks at once: a fair
    random move in a block's null space settles one of its coins. At most n_limits stay open.

    Args:
        chance: Of each coin.
        effect: (n_limits, n).
        generator: On the CPU.
        group: (n,) with equal values together. Each then keeps its own totals, and some open coins.
    """
    chance, size, idle = chance.clone(), len(effect) + 1, 0
    undecided, start = positions(chance.frac()), 0
    while len(undecided) >= size and idle < size:
        whole = (len(undecided) - start) // size * size
        block = torch.stack(undecided[start : start + whole].view(-1, size).unbind(1))
        direction = _null_direction([_at(row, block) for row in effect], generator)
        if group is not None:
            direction *= _at(group, block[0]) == _at(group, block[-1])
            start = (start + 1) % size  # Blocks that straddle two groups are cut elsewhere next.
        moved = _to_an_edge(_at(chance, block), direction, generator)
        chance.scatter_(0, block.flatten(), moved.flatten())
        left = positions(chance.index_select(0, undecided).frac_())
        idle = idle + 1 if len(left) == len(undecided) else 0
        undecided = undecided.index_select(0, left)
    return chance


def positions(values: Tensor) -> Tensor:
    """Of the `values` (n,) that are not 0. NumPy finds them several times faster."""
    if values.device.type != "cpu":
        return values.nonzero()[:, 0]
    return torch.from_numpy((values.numpy() != 0).nonzero()[0])


def _at(values: Tensor, index: Tensor) -> Tensor:
    return values.index_select(0, index.flatten()).view(index.shape)


def _uniform_like(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=like.dtype).to(like.device)


def _null_direction(effects: list[Tensor], generator: torch.Generator) -> Tensor:
    """A direction (size, n_blocks) at right angles to each block's `effects`."""
    if len(effects) == 1:
        return torch.stack([effects[0][1], -effects[0][0]])
    basis: list[Tensor] = []
    for vector in (*effects, _uniform_like(effects[0], generator) - 0.5):
        length = vector.square().sum(0)
        for earlier in basis * 2:  # A second pass restores orthogonality lost to rounding.
            vector = vector.addcmul(earlier, (earlier * vector).sum(0), value=-1)
        left = vector.square().sum(0)
        basis.append(vector * (left.clamp_min(1e-300).rsqrt() * (left > 1e-22 * length)))
    return basis[-1]


def _to_an_edge(chance: Tensor, direction: Tensor, generator: torch.Generator) -> Tensor:
    """Chances (size, n_blocks) after a fair move, forward or back, as far as each block can go."""
    ahead, speed = (chance - (direction > 0).to(chance)).abs_(), direction.abs().clamp_min_(_TINY)
    forward, backward = (ahead / speed).amin(0), ((1 - ahead) / speed).amin(0)
    goes_forward = _uniform_like(forward, generator) * (forward + backward) < backward
    chance = chance.addcmul(direction, backward.neg_().lerp_(forward, goes_forward.to(chance)))
    whole = chance.round()
    return chance.lerp_(whole, (chance - whole).abs_().lt_(SETTLED))


def _coins_in_a_line(chance: Tensor, effect: Tensor, generator: torch.Generator) -> Tensor:
    """`balanced_coins` for one limit: evenly spaced points on the chances, largest effect first.

    The count up to each coin is off by under one, so the total is by under the largest effect.
    """
    # Positive numbers sort as their bits do, and whole numbers sort several times faster.
    line, turned = effect.abs().view(torch.int64).neg_().argsort(stable=True), effect < 0
    whole = 1 << PROBABILITY_BITS  # In whole numbers, a chance of 0 or 1 is kept exactly.
    ticks = ((chance - turned.to(chance)).abs_() * whole).round().long().take(line)
    ends = ticks.cumsum(0) + int(torch.randint(whole, (), generator=generator))
    return torch.empty_like(turned).scatter_(0, line, ends & (whole - 1) < ticks) ^ turned
