"""Small tensor routines shared by the model and the allocators."""

import copy
import math
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

# Rows are processed in blocks of about this many numbers, which keeps temporaries in cache.
BLOCK_ELEMENTS = 1 << 18
# An accelerator needs large blocks to be kept busy; these take about 1 GB a temporary.
ACCELERATOR_BLOCK_ELEMENTS = 1 << 27
SHORT_ROW = 16

Holder = TypeVar("Holder")


def block_elements(device: torch.device) -> int:
    """How many numbers to work on at a time."""
    return BLOCK_ELEMENTS if device.type == "cpu" else ACCELERATOR_BLOCK_ELEMENTS


def block_rows(device: torch.device, width: int = 32) -> int:
    """How many rows to take at a time, if each needs `width` numbers on its way."""
    return max(128, 2 * block_elements(device) // width)


def by_row_blocks(
    compute: Callable[..., Tensor], width: int, *tables: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """Apply `compute` to blocks of rows (axis -2) of `tables`; a row needs `width` numbers.

    The result is laid out `by_columns` if the blocks are.
    `out` may be overwritten with the result, to spare the memory of a new table.
    """
    first = tables[0]
    assert first is not None
    n_rows = first.shape[-2]
    size = max(16, block_elements(first.device) // (width * max(1, first.shape[:-2].numel())))
    if n_rows <= size:
        return compute(*tables)
    result = out
    for start in range(0, n_rows, size):
        rows = slice(start, start + size)
        block = compute(*(None if table is None else table[..., rows, :] for table in tables))
        if result is None:
            shape = *block.shape[:-2], n_rows, block.shape[-1]
            is_by_columns = block.shape[-1] <= SHORT_ROW and not block.is_contiguous()
            result = block.new_empty(shape)
            result = result.view(result.mT.shape).mT if is_by_columns else result
        result[..., rows, :] = block
    assert result is not None
    return result


def on_device(value: Holder, device: torch.device) -> Holder:
    """`value` with its tensors on `device`, through any tuples and dataclasses that hold them."""
    moved: Any = value
    if isinstance(value, Tensor):
        moved = value.to(device)
    elif isinstance(value, tuple):
        moved = tuple(on_device(item, device) for item in value)
    elif is_dataclass(value) and not isinstance(value, type):
        parts = {part.name: getattr(value, part.name) for part in fields(value)}
        moved = replace(value, **{name: on_device(part, device) for name, part in parts.items()})
    return moved


def narrowed(holder: Holder, rows: Tensor, axes: dict[str, int]) -> Holder:
    """A copy with `rows` of each named tensor, if it has an axis before its own `axes`."""
    part = copy.copy(holder)
    for name, own in axes.items():
        if (tensor := getattr(holder, name)) is not None and tensor.dim() > own:
            setattr(part, name, tensor[rows])
    return part


def outer_rows(design: Tensor) -> Tensor:
    """Each row's outer product, flattened: (..., n, p) -> (..., n, p * p)."""
    return (design.unsqueeze(-1) * design.unsqueeze(-2)).flatten(-2)


def _pairs(width: int, device: torch.device) -> Tensor:
    """Every two columns once, (2, n_pairs): each with itself, then with the next, and so on."""
    number = torch.arange(width * (width + 1) // 2, device=device)
    return torch.stack([number % width, (number + number // width) % width]).sort(0).values


def _pair_products(design: Tensor) -> Tensor:
    """Products (..., n_pairs, n) of the `_pairs` of columns, whose order lets one step make all."""
    columns, width = design.mT.contiguous(), design.shape[-1]
    shifted = torch.cat([columns, columns[..., : width // 2, :]], -2).unfold(-2, width, 1).mT
    return (shifted * columns.unsqueeze(-3)).flatten(-3, -2)[..., : width * (width + 1) // 2, :]


def _folded(matrices: Tensor, pairs: Tensor) -> Tensor:
    """Each pair's coefficient in x' M x, (..., n_arms, n_pairs)."""
    folded = (matrices + matrices.mT.triu(1)).flatten(-2)
    return folded.index_select(-1, pairs[0] * matrices.shape[-1] + pairs[1])


def quadratic_form(design: Tensor, matrices: Tensor) -> Tensor:
    """x' M_a x for rows (..., n, p) and matrices (..., n_arms, p, p) -> (..., n, n_arms)."""
    n_arms, width = matrices.shape[-3], matrices.shape[-1]
    if 2 * width <= 3 * n_arms and design.shape[-2] > 8 * width:
        # Each product of two columns is needed only once, which halves the work.
        folded = _folded(matrices, _pairs(width, design.device))
        size = max(folded.shape[-2:])
        return by_row_blocks(lambda x: (folded @ _pair_products(x)).mT, size, design)
    if width <= n_arms:
        flat = matrices.flatten(-2).mT
        return by_row_blocks(lambda x: outer_rows(x) @ flat, max(width**2, n_arms), design)
    # In the upper triangle, a band of rows needs only the columns from its own first one on.
    upper, band = matrices.triu() + matrices.mT.triu(1), max(SHORT_ROW, width // 4)
    bands = {at: upper[..., at : at + band, at:].flatten(-3, -2) for at in range(0, width, band)}

    def compute(x: Tensor) -> Tensor:
        columns = x.mT.contiguous()  # With units along the last axis, every step is vectorised.
        total: Any = None
        for at, stacked in bands.items():
            products = (stacked @ columns[..., at:, :]).unflatten(-2, (n_arms, -1))
            part = products.mul_(columns[..., None, at : at + band, :]).sum(-2)
            total = part if total is None else total.add_(part)
        return total.mT

    return by_row_blocks(compute, n_arms * min(band, width), design)


def weighted_gram(design: Tensor, weights: Tensor) -> Tensor:
    """Sum of w_ia x_i x_i' for weights (..., n, n_arms) -> (..., n_arms, p, p)."""
    n_arms, width = weights.shape[-1], design.shape[-1]
    if width <= n_arms:
        return (weights.mT @ outer_rows(design)).unflatten(-1, (width, width))
    weighted = weights.mT.contiguous().unsqueeze(-2) * design.mT.contiguous().unsqueeze(-3)
    return (weighted.flatten(-3, -2) @ design).unflatten(-2, (n_arms, width))


class RepeatedRows:
    """`quadratic_form` and `weighted_gram` for rows (..., n, p) that are used again and again.

    The products of their columns are made once, unless those would outgrow a call's temporaries.
    """

    def __init__(self, design: Tensor, n_arms: int) -> None:
        self.design, width = design, design.shape[-1]
        self.pairs = first, second = _pairs(width, design.device)
        self.products = _pair_products(design) if width <= 2 * n_arms else None
        self.pair_at = first.new_empty(width, width)
        numbers = torch.arange(len(first), device=design.device)
        self.pair_at[first, second] = self.pair_at[second, first] = numbers

    def narrowed(self, rows: Tensor) -> Self:
        return narrowed(self, rows, dict(design=2, products=2))

    def quadratic_form(self, matrices: Tensor) -> Tensor:
        if self.products is None:
            return quadratic_form(self.design, matrices)
        return (_folded(matrices, self.pairs) @ self.products).mT

    def weighted_gram(self, weights: Tensor) -> Tensor:
        if self.products is None:
            return weighted_gram(self.design, weights)
        return (weights.mT.contiguous() @ self.products.mT)[..., self.pair_at]


def by_columns(table: Tensor) -> Tensor:
    """The same table, laid out so that work along its rows is vectorised even if they are short."""
    return table.mT.contiguous().mT if table.shape[-1] <= SHORT_ROW else table.contiguous()


def exp_in_place(values: Tensor) -> Tensor:
    """Torch's `exp` takes three times as long as its `exp2`."""
    return values.mul_(1 / math.log(2)).exp2_()


def row_softmax(scores: Tensor) -> Tensor:
    """Softmax over the last axis; torch's own is several times slower on short rows."""
    if scores.shape[-1] > SHORT_ROW:
        return scores.softmax(-1)
    scores = by_columns(scores)
    weights = exp_in_place(scores - scores.amax(-1, keepdim=True))
    return weights.div_(weights.sum(-1, keepdim=True))


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def inverse_root(precision: Tensor) -> Tensor:
    """R with R R' = precision^-1, for positive definite (..., d, d)."""
    if precision.shape[-1] <= 1:
        return precision.rsqrt()
    factor = torch.linalg.cholesky(precision)
    return torch.linalg.solve_triangular(factor, identity_like(factor), upper=False).mT


def pad_to(tensor: Tensor, *shape: int, value: float = 0.0) -> Tensor:
    """Grow the trailing axes to `shape`: arms and columns are only ever appended."""
    padding = []
    for have, want in zip(reversed(tensor.shape), reversed(shape), strict=False):
        padding += [0, want - have]
    return torch.nn.functional.pad(tensor, padding, value=value) if any(padding) else tensor


def normal_draws(n_draws: int, n_dimensions: int, generator: torch.Generator) -> Tensor:
    """Standard normal draws (n_dimensions, n_draws) on the CPU, spread by a shifted Sobol net."""
    if n_dimensions > torch.quasirandom.SobolEngine.MAXDIM:
        return torch.randn(n_dimensions, n_draws, generator=generator, dtype=torch.float64)
    net = torch.quasirandom.SobolEngine(n_dimensions).draw(n_draws, dtype=torch.float64).T
    shift = torch.rand(n_dimensions, 1, generator=generator, dtype=torch.float64)
    return torch.special.ndtri((net + shift).frac().clamp(1e-9, 1 - 1e-9))
