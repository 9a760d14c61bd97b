"""Sums over each arm's rows, and the noise, that the low-rank fits share."""

import torch
from torch import Tensor


class ArmGroups:
    """Each arm's rows, for sums that never spread the design over arms times columns."""

    def __init__(self, arm: Tensor, n_arms: int) -> None:
        self.order = arm.argsort(stable=True)
        self.sizes = torch.bincount(arm, minlength=n_arms)
        self.starts = self.sizes.cumsum(0) - self.sizes

    def members(self) -> tuple[Tensor, ...]:
        return self.order.split(self.sizes.tolist())

    def total(self, weights: Tensor, values: Tensor) -> Tensor:
        """Each arm's sum of `w_i v_i'`: (n_rows, d) and (n_rows, c) -> (n_arms, d, c)."""
        n_rows, width = weights.shape
        offsets = self.starts + n_rows * torch.arange(width, device=weights.device)[:, None]
        sums = torch.nn.functional.embedding_bag(
            self.order.repeat(width),
            values,
            offsets.flatten(),
            mode="sum",
            per_sample_weights=weights[self.order].T.flatten(),
        )
        return sums.unflatten(0, (width, -1)).transpose(0, 1)


def normal(generator: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    """Standard normal draws; single precision is ample for noise, and several times faster."""
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(like)
