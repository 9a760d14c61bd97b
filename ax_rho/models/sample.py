"""A bounded sample of an experiment's rows, which does not depend on how they were split."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ax_rho.linalg import pad_to


@dataclass(frozen=True)
class Sample:
    """The rows of lowest `priority`, in that order. Priorities look random and never change."""

    design: Tensor  # (n_rows, n_columns)
    arm: Tensor  # (n_rows,)
    outcome: Tensor  # (n_rows,)
    weight: Tensor  # (n_rows,): units that a row counts for
    batch: Tensor  # (n_rows,): 0, 1, ...
    priority: Tensor  # (n_rows,)
    person: Tensor  # (n_rows,): equal for the rows of one who came again

    @classmethod
    def of(cls, design: Tensor, arm: Tensor, outcome: Tensor) -> "Sample":
        """All the rows of one batch, shuffled."""
        priority = torch.randperm(len(arm), generator=torch.Generator().manual_seed(0))
        weight, batch = torch.ones_like(outcome), torch.zeros_like(arm)
        return cls(design, arm, outcome, weight, batch, priority, priority).lowest(len(arm))

    def __len__(self) -> int:
        return len(self.arm)

    def take(self, rows: Tensor) -> "Sample":
        return Sample(*(getattr(self, field.name).index_select(0, rows) for field in fields(self)))

    def lowest(self, size: int) -> "Sample":
        return self.take(torch.from_numpy(self.priority.numpy().argsort()[:size]))


def merged(samples: Sequence[Sample], size: int) -> Sample:
    """The sample of at most `size` rows from the union of those that `samples` came from."""
    if len(samples) == 1:
        return samples[0]
    width = max(sample.design.shape[-1] for sample in samples)
    design = torch.cat([pad_to(sample.design, width) for sample in samples])
    others = (torch.cat([getattr(s, field.name) for s in samples]) for field in fields(Sample)[1:])
    return Sample(design, *others).lowest(size)
