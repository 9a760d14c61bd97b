"""The policy behind `recommend` as a function of one person, with its limits as fixed prices."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.data.people import People
from ax_rho.decision.best_within import Within, greedy
from ax_rho.limits.projection import InfeasibleLimits

# Prices are raised by the first of these factors that keeps the limits with no draw at random.
_MARKUPS = (1.0, *(1 + 1e-5 * 2**power for power in range(16)))
_NOTABLE_SHARE = 0.001
_LAST_RESORT = 1e30  # The ONNX exporter holds a plain number as float32.


@dataclass(frozen=True)
class FinalPolicy:
    """A person gets the allowed arm of highest value, net of what the limits charge for it."""

    value_of: Callable[[Tensor], Tensor]  # from a design to (n_people, n_arms)
    offered: Tensor | None = None  # (n_arms,): others only for people who may get none of these
    charges: Callable[[People], Tensor] | None = None
    markup: float = 1.0

    def scores(self, people: People) -> Tensor:
        """(n_people, n_arms), and -inf where the person may not get the arm."""
        scores = self.value_of(people.design)
        if self.charges is not None:
            scores = scores - self.markup * self.charges(people)
        if self.offered is not None:
            scores = torch.where(self.offered, scores, scores - _LAST_RESORT)
        return torch.where(people.allowed, scores, -math.inf)

    def choose(self, people: People) -> Tensor:
        """(n_people,) each person's arm."""
        if self.charges is None and self.offered is None:
            return greedy(self.value_of(people.design), people)
        return self.scores(people).argmax(-1)


def for_everyone(values: Tensor) -> Callable[[Tensor], Tensor]:
    """The function of a design that gives each person the same `values` (n_arms,)."""
    return lambda design: values.to(design).expand(design.shape[0], -1)


def without_draws(
    value_of: Callable[[Tensor], Tensor], best: Within, people: People
) -> FinalPolicy:
    """`recommend` splits people of equal gain at random. A file cannot, and takes the safe side."""
    policy = FinalPolicy(value_of, best.offered, best.charges)
    if best.balanced is None:
        return policy
    weight, values = people.size / people.size.sum(), best.values
    charges = torch.zeros_like(values) if best.charges is None else best.charges(people)
    at_hand = replace(policy, value_of=lambda _: values, charges=lambda _: charges)

    def tried(markup: float) -> tuple[bool, float]:
        arm = replace(at_hand, markup=markup).scores(people).argmax(-1, keepdim=True)
        moved = 1 - float(weight @ best.probabilities.gather(1, arm)[:, 0])
        return best.keeps_limits(torch.zeros_like(values).scatter_(1, arm, 1.0)), moved

    names = "; ".join(best.standing())
    markup = next((markup for markup in _MARKUPS if tried(markup)[0]), 1.0)
    kept, moved = tried(markup)
    if not kept and moved > _NOTABLE_SHARE:
        raise InfeasibleLimits(
            f"Only splitting people who are alike at random meets {names}, and an exported policy "
            "cannot do that. Use recommend, or add a feature that tells people apart."
        )
    if moved > 10 * _NOTABLE_SHARE:
        warnings.warn(
            f"To meet {names}, recommend splits people who are alike at random. The exported "
            f"policy keeps within the limits without that, so {moved:.1%} get another arm.",
            stacklevel=6,
        )
    return replace(policy, markup=markup)
