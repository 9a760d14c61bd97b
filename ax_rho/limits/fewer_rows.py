"""A few rows that stand for many people, whatever the order of their table."""

import pandas as pd
import torch
from torch import Tensor

from ax_rho.data.people import People


def kinds_of(people: People) -> Tensor:
    """(n_rows,) from 0, and equal for rows that differ in nothing but features and size."""
    return torch.from_numpy(pd.factorize(_key(people).cpu().numpy())[0]).to(people.size.device)


def evenly_spaced(people: People, scores: Tensor, stride: int) -> Tensor:
    """The positions of one row in each `stride`, in an order that puts like beside like."""
    key = _key(people, scores, people.size[:, None])
    # Positive numbers sort as their bits do, and whole numbers sort several times faster.
    return (key - key.min()).view(torch.int64).argsort()[stride // 2 :: stride]


def _key(people: People, *more: Tensor) -> Tensor:
    """Equal rows have equal projections on an arbitrary direction, and others almost never."""
    by_row = (table for table in (*more, people.allowed, *people.known.values()) if table.dim() > 1)
    tables = [*by_row, *(members[:, None] for members in people.groups.values())]
    widths = [table.shape[1] for table in tables]
    directions = torch.arange(sum(widths)).to(people.size).cos().split(widths)
    parts = ((table * each).sum(1) for table, each in zip(tables, directions, strict=True))
    return sum(parts, torch.zeros_like(people.size))
