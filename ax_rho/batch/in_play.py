"""A batch planned on the arms that are still in play, so that retired ones cost it nothing.

An allocator asks for this with the attribute `plans_on`: "live" arms, or if it reads rows, all the
"fitted" ones. It sees those as if there were no others, and its policy is put back among the rest.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ax_rho.allocators.interface import LEAST_SCORE, NextBatch, PlanningSample, Policy
from ax_rho.data.evidence import Evidence
from ax_rho.data.forgetting import forgotten_arms
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.limits.projection import FeasibleSet
from ax_rho.linalg import scattered
from ax_rho.models.fitting import linear_belief, observations_of


@codec.registered("AmongArms")
@dataclass(frozen=True)
class AmongArms:
    """A policy for the arms of a mask (n_arms,). Nobody may get the others."""

    policy: Policy
    arms: Tensor

    def log_weights(self, design: Tensor, allowed: Tensor | None) -> Tensor:
        if allowed is not None and (allowed := allowed[..., self.arms]).all():
            allowed = None
        return scattered(self.policy.log_weights(design, allowed), self.arms, LEAST_SCORE)


class _LimitsAmong:
    """What a planner asks of a `FeasibleSet`, for scores of the arms of a mask."""

    def __init__(self, whole: FeasibleSet, arms: Tensor) -> None:
        self.whole, self.arms, self.reserved = whole, arms, whole.reserved[..., arms]

    def __copy__(self) -> "_LimitsAmong":
        return _LimitsAmong(copy.copy(self.whole), self.arms)

    @property
    def limits(self) -> tuple:
        return self.whole.limits

    @property
    def temper(self) -> float:
        return self.whole.temper

    def project(self, scores: Tensor, tolerance: float) -> Tensor:
        scores = scattered(scores, self.arms, LEAST_SCORE)
        return self.whole.project(scores, tolerance)[..., self.arms]

    def binding_values(self) -> Tensor:
        return self.whole.binding_values()[..., self.arms]

    def charges(self) -> Tensor:
        return self.whole.charges()[..., self.arms]


@dataclass(frozen=True)
class InPlay:
    """The arms that the model is fitted without, and a mask of those that the allocator sees."""

    forgotten: tuple[int, ...]
    arms: Tensor

    @classmethod
    def of(cls, snapshot: Snapshot) -> "InPlay | None":
        """None if the allocator sees every arm."""
        arms, plans_on = snapshot.arms, getattr(snapshot.allocator, "plans_on", None)
        if plans_on is None or not arms.retired.any():
            return None
        forgotten = forgotten_arms(snapshot)
        shown = ~arms.retired if plans_on == "live" else torch.ones_like(arms.live)
        shown[list(forgotten)] = False
        if arms.status_quo is not None:  # Bounds may be relative to it.
            shown[arms.status_quo] = True
        return None if shown.all() else cls(forgotten, shown.to(snapshot.settings.device))

    def batch(self, whole: NextBatch, objective: Evidence, learned: Evidence) -> NextBatch:
        """`learned` is the evidence on the objective less its known part."""
        objective, learned = (replace(e, forgotten=self.forgotten) for e in (objective, learned))
        return replace(
            whole,
            live=whole.live[self.arms.cpu()],
            known=whole.known[self.arms],
            fit=lambda: linear_belief(objective).among(self.arms[objective.kept_arms]),
            read=lambda: observations_of(learned),
            control=whole.control and int(self.arms[: whole.control].sum()),
        )

    def sample(self, whole: PlanningSample) -> PlanningSample:
        feasible: Any = whole.feasible and _LimitsAmong(whole.feasible, self.arms)
        pending = None if whole.pending is None else whole.pending[self.arms]
        decision = whole.decision.among(self.arms)
        return replace(whole, decision=decision, feasible=feasible, pending=pending)
