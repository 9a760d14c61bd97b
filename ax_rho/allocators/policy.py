"""Policies: small rules that score every arm for any unit."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from ax_rho.core.linalg import quadratic_form, row_softmax


class Policy(Protocol):
    """A frozen dataclass of tensors, numbers and other such dataclasses."""

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        """Unnormalised log probabilities (..., n_units, n_arms), each from its unit's row alone.

        `allowed` is a mask of that shape or None. Scores of barred arms are ignored.
        """


@dataclass(frozen=True)
class SoftmaxPolicy:
    """Scores `x' W_a x` on the leading columns of x; with one column, fixed arm shares."""

    weights: Tensor  # (..., n_arms, n_columns, n_columns)

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        return quadratic_form(design[..., : self.weights.shape[-1]], self.weights)


def fixed_policy(log_weights: Tensor) -> SoftmaxPolicy:
    """The same weights (..., n_arms) for every unit."""
    return SoftmaxPolicy(log_weights.clamp_min(-700)[..., None, None])


def uniform_policy(n_arms: int, like: Tensor) -> SoftmaxPolicy:
    return fixed_policy(like.new_zeros(n_arms))


@dataclass(frozen=True)
class Plan:
    """An allocator's answer: the policy, what to report, and what to keep for the next batch."""

    policy: Policy
    diagnostics: dict[str, float | int | str] = field(default_factory=dict)
    memory: dict[str, Tensor] = field(default_factory=dict)


def default_floor(batch_number: int, earn: float = 0.0) -> float:
    """The share of batch 1, 2, ... that is assigned evenly, so that no probability is zero.

    It fades as the run goes on, and is far lower where outcomes earned in the run count.
    """
    return (1 - earn) * 0.1 / batch_number**0.5 + earn * 0.01 / batch_number


def with_floor(log_weights: Tensor, floor: float) -> Tensor:
    """Probabilities (..., n_units, n_arms) where no other limit applies."""
    return row_softmax(log_weights).mul_(1 - floor).add_(floor / log_weights.shape[-1])
