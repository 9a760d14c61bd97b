"""A few rows in place of many: the low-rank fits read only first and second moments."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ax_rho.linalg import identity_like
from ax_rho.models.observed_rows import Rows, joined

# Keeps a Cholesky factor defined for collinear columns. The fits take so little for rounding.
JITTER = 1e-12


def _matching_points(values: Tensor, weight: Tensor) -> Tensor:
    """d + 1 points of equal weight with the weighted mean and covariance of `values` (n, d).

    They are `mean + Q L'`, where `L L'` is the covariance, and Q's columns are the cosines of a
    discrete cosine transform: centred, uncorrelated, and of unit variance.
    """
    share, size = weight / weight.sum(), values.shape[1]
    mean = share @ values
    centred = (values - mean).mul_(share.sqrt()[:, None])
    covariance = centred.T @ centred
    sd = covariance.diagonal().sqrt()
    unit = sd.where(sd > 0, 1.0)
    root = torch.linalg.cholesky(
        covariance / unit / unit[:, None] + JITTER * identity_like(covariance)
    )
    steps = torch.arange(size + 1).to(values)
    cosines = (math.pi / (size + 1) * (steps + 0.5).outer(steps[1:])).cos() * math.sqrt(2)
    return mean + cosines @ root.T * sd


def condensed(rows: Rows) -> Rows:
    """One batch's rows, with at most `n_columns + 1` for each arm in each half.

    The result has the same weight, means and products in each of those cells, and does not
    depend on the rows' order, or on whether parts of them were condensed first.
    """
    assert rows.key is not None
    cell, most = 2 * rows.arm + (rows.key & 1), rows.design.shape[1] + 1
    sizes = torch.bincount(cell, minlength=1)
    parts = [rows.subset(sizes[cell] <= most)]
    for members in cell.argsort(stable=True).split(sizes.tolist()):
        if len(members) > most:
            old = rows.subset(members)
            values = torch.cat([old.design[:, 1:], old.outcome[:, None]], 1)
            points, new = _matching_points(values, old.weight), old.subset(slice(most))
            parts.append(
                replace(
                    new,
                    design=torch.cat([new.design[:, :1], points[:, :-1]], 1),
                    outcome=points[:, -1],
                    weight=(old.weight.sum() / most).expand(most),
                    key=2 * torch.arange(most).to(cell) + (cell[members[0]] & 1),
                )
            )
    return replace(joined(parts), is_condensed=True)
