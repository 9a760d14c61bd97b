"""How an allocator meets an experiment. The linear model's allocators share one way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ax_rho.core.allocators import Situation, Uniform
from ax_rho.core.policy import Plan, uniform_policy
from ax_rho.core.posterior import Belief
from ax_rho.plugin import evidence
from ax_rho.plugin.goals import Target
from ax_rho.plugin.ledger import Ledger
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

    def belief(self, ledger: Ledger, target: Target, before: int | None = None) -> Belief:
        """The fit to a weighted sum of metrics, from all trials or those `before` an index."""
        return evidence.posterior(ledger, target, before=before)

    def plan(self, ledger: Ledger, request: Request) -> Plan:
        objective = ledger.goals.objective
        evidence.check_size(ledger)
        informed = ledger.settings.prior is not None or evidence.has_evidence(ledger, objective)
        if informed and not isinstance(ledger.allocator, Uniform):
            situation = request.situation()
            offset, best_k = situation.decision.offset, situation.decision.best_k
            choices = len(ledger.arms) if offset is None else offset.isfinite().sum(-1).max()
            # With nothing seen and nothing assumed of single arms, any tilt would be noise.
            blank = not evidence.has_evidence(ledger, objective) and situation.pending is None
            if choices > best_k and not (blank and not ledger.structure.terms):
                posterior = evidence.posterior(ledger, objective)
                return ledger.allocator.plan(posterior, situation, request.generator)
        like = torch.zeros((), dtype=torch.float64, device=ledger.settings.device)
        reason = "no evidence yet" if not evidence.has_evidence(ledger, objective) else "no choice"
        report: dict[str, Any] = (
            {} if isinstance(ledger.allocator, Uniform) else {"stop_reason": reason}
        )
        return Plan(uniform_policy(len(ledger.arms), like), report)


_METHODS: dict[type, Method] = {}


def register_method(allocator: type, method: Method) -> None:
    _METHODS[codec.registered(allocator)] = method


def method_of(ledger: Ledger) -> Method:
    return _METHODS.get(type(ledger.allocator), Method())


def belief(ledger: Ledger, target: Target, before: int | None = None) -> Belief:
    """The fit to a target under the experiment's own model."""
    return method_of(ledger).belief(ledger, target, before)
