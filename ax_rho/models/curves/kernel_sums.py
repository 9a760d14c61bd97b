"""Each arm's sums of products of Nyström columns and residuals, with a gradient made by hand.

Autograd would pass over tables of all the rows some twenty times. Here a block of rows stays in
the processor's cache from its distances to its sums, and its gradient takes one large product.
"""

from typing import Any

import torch
from torch import Tensor

from ax_rho.linalg import block_rows, pad_to
from ax_rho.models.curves.basis import matern_parts
from ax_rho.models.curves.residuals import Residuals, about_means


class _RawSums(torch.autograd.Function):
    """Of the columns [1, `matern(points, landmarks) @ root`, residual]."""

    @staticmethod
    def forward(
        context: Any, points: Tensor, landmarks: Tensor, root: Tensor, rows: Residuals
    ) -> Tensor:
        count, root_weight = len(landmarks), rows.weight.sqrt()[:, None]
        sums = points.new_zeros(len(rows.sizes), count + 2, count + 2)
        mixing = torch.cat([0 * root[:, :1], pad_to(root, count + 1)], 1)
        context.blocks, step = [], block_rows(points.device, 4 * count)
        for start in range(0, len(points), step):
            some = slice(start, start + step)
            kernel, decay = matern_parts(points[some], landmarks)
            table = kernel @ mixing
            table[:, 0], table[:, -1] = 1, rows.residual[some]
            arms, sizes = rows.arm[some].unique_consecutive(return_counts=True)
            parts = table.mul_(root_weight[some]).split(sizes.tolist())
            sums[arms] += torch.stack([part.T @ part for part in parts])
            if any(context.needs_input_grad):
                context.blocks.append((some, arms, parts, decay.mul_(root_weight[some])))
        context.save_for_backward(points, landmarks, root, sums)
        return sums

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        points, landmarks, root, sums = context.saved_tensors
        by_column = (outer + outer.mT)[..., 1:-1]
        by_kernel = by_column @ root.T
        by_point, by_landmark = torch.empty_like(points), torch.zeros_like(landmarks)
        for some, arms, parts, decay in context.blocks:
            # The kernel's slope in a point is `decay * (landmark - point)`.
            pull = torch.cat(list(map(torch.mm, parts, by_kernel[arms]))).mul_(decay)
            by_point[some] = pull @ landmarks - pull.sum(1, keepdim=True) * points[some]
            by_landmark += (points[some].T @ pull).T - pull.sum(0)[:, None] * landmarks
        by_root = (sums[:, 1:-1] @ by_column).sum(0)
        by_root = torch.linalg.solve_triangular(root.T, by_root, upper=False)
        return by_point, by_landmark, by_root, None


def kernel_sums(rows: Residuals, metric: Tensor, landmarks: Tensor, root: Tensor) -> Tensor:
    """`rows.gram(matern(rows.features @ metric, landmarks) @ root, rows.residual[:, None])`.

    `root` is upper triangular, as `whitening` gives it.
    """
    return about_means(_RawSums.apply(rows.features @ metric, landmarks, root, rows))
