"""How an allocator meets an experiment. The linear model's allocators share one way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ax_rho.allocators.base import Situation, Uniform
from ax_rho.allocators.policy import Plan, uniform_policy
from ax_rho.core.posterior import Belief
from ax_rho.experiment.goals import Target
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.models import linear
from ax_rho.tables import codec


@dataclass(frozen=True)
class Request:
    """A batch to plan. `situation` is built only if it is called."""

    situation: Callable[[], Situation]
    n_units: float
    batches_left: int | None  # counting this one
    generator: torch.Generator


class Method:
    """The linear model. An allocator with a model of its own registers a subclass."""

    # Whether a fit is quick enough to note the best arm on every generator run.
    fits_quickly = True

    def earn(self, allocator: Any) -> float:
        """The weight on outcomes earned during the run, which lowers the default floor."""
        return getattr(allocator, "earn", 0.0)

    def belief(self, snapshot: Snapshot, target: Target, before: int | None = None) -> Belief:
        """The fit to a weighted sum of metrics, from all trials or those `before` an index."""
        return linear.posterior(snapshot, target, before=before)

    def plan(self, snapshot: Snapshot, request: Request) -> Plan:
        objective = snapshot.goals.objective
        linear.check_size(snapshot)
        informed = snapshot.settings.prior is not None or linear.has_evidence(snapshot, objective)
        if informed and not isinstance(snapshot.allocator, Uniform):
            situation = request.situation()
            offset, best_k = situation.decision.offset, situation.decision.best_k
            choices = len(snapshot.arms) if offset is None else offset.isfinite().sum(-1).max()
            # With nothing seen and nothing assumed of single arms, any tilt would be noise.
            blank = not linear.has_evidence(snapshot, objective) and situation.pending is None
            if choices > best_k and not (blank and not snapshot.structure.terms):
                posterior = linear.posterior(snapshot, objective)
                return snapshot.allocator.plan(posterior, situation, request.generator)
        like = torch.zeros((), dtype=torch.float64, device=snapshot.settings.device)
        reason = "no evidence yet" if not linear.has_evidence(snapshot, objective) else "no choice"
        report: dict[str, Any] = (
            {} if isinstance(snapshot.allocator, Uniform) else {"stop_reason": reason}
        )
        return Plan(uniform_policy(len(snapshot.arms), like), report)


_METHODS: dict[type, Method] = {}


def register_method(allocator: type, method: Method) -> None:
    _METHODS[codec.registered("Real")(allocator)] = method


def method_of(snapshot: Snapshot) -> Method:
    return _METHODS.get(type(snapshot.allocator), Method())


def belief(snapshot: Snapshot, target: Target, before: int | None = None) -> Belief:
    """The fit to a target under the experiment's own model."""
    return method_of(snapshot).belief(snapshot, target, before)
