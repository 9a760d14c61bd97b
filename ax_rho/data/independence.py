"""Whether a random draw of arms goes with something that it should have nothing to do with.

With `c = 1[arm given] - probability`, the sum of `c * v` over units has mean 0 for any `v` that the
draw does not affect, however the probabilities were chosen.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# The chance that what arms do to those who return is taken to be shown when they do nothing.
RETURN_SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class Draws:
    """Each unit's `c` for each arm, and its variance over the draw. Both are (n_units, n_arms)."""

    centred: Tensor
    variance: Tensor

    @classmethod
    def of(cls, arm: Tensor, probabilities: Tensor, propensity: Tensor | None = None) -> "Draws":
        """Where a log gave only the `propensity`, `probabilities` are the arms' shares."""
        given = probabilities.gather(1, arm[:, None])
        stands_for = given.sign() if propensity is None else given / propensity[:, None]
        centred = (-probabilities).scatter_add_(1, arm[:, None], stands_for)
        return cls(centred, probabilities * (1 - probabilities))

    def where(self, counts: Tensor) -> "Draws":
        return Draws(self.centred * counts, self.variance * counts)

    def sums(self, values: Tensor) -> Tensor:
        """(3, n_arms, k) for `values` (n_units, k): each sum, and its variance in two ways."""
        squares = values.square()
        drawn, expected = self.centred.square().T @ squares, self.variance.T @ squares
        return torch.stack([self.centred.T @ values, drawn, expected])


def p_values(sums: Tensor) -> Tensor:
    """Two-sided, from added `Draws.sums`, each multiplied by the number that can be tested.

    The variance as drawn is too small where a rare arm or value was not drawn, and the expected
    one where it was. So the larger is taken.
    """
    total, variance = sums[0], sums[1:].amax(0)
    chance = 2 * torch.special.ndtr(-total.abs() / variance.sqrt())
    return (chance * (variance > 0).sum()).clamp(max=1).where(variance > 0, 1.0)
