"""Guardrails: constraints on learned metrics, which hold with a stated probability."""

from collections.abc import Sequence

import torch
from scipy.stats import norm
from torch import Tensor

from ax_rho.experiment.goals import Constraint
from ax_rho.experiment.people import People
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits.projection import Guardrail, InfeasibleLimits
from ax_rho.models.fitting import has_evidence, linear_belief

MOST_RISK_SHARES = 10


def guardrail_for(
    snapshot: Snapshot, constraint: Constraint, people: People, mean_row: Tensor | None = None
) -> Guardrail | None:
    """The chance constraint on a population; None until there is evidence.

    `mean_row` is the population's mean design row, where `people` are only a sample of it.
    """
    if not has_evidence(snapshot, constraint.target):
        return None
    belief = linear_belief(snapshot, constraint.target, cautious=True)
    mean_row = people.mean(people.design) if mean_row is None else mean_row
    context = belief.context(mean_row, people.design, people.size)
    control = snapshot.arms.status_quo or 0
    # A plan leans on whichever arms had lucky data, so the risk is shared out among them.
    risk = (1 - snapshot.settings.confidence) / min(max(len(snapshot.arms), 2), MOST_RISK_SHARES)
    return Guardrail(
        name=constraint.name,
        belief=belief,
        context=context,
        sign=constraint.sign,
        bound=constraint.sign * constraint.value,
        sigmas=float(norm.isf(risk)),
        baseline=control,
        ratio=constraint.ratio(float(belief.arm_means(context)[0][control])),
    )


def guardrails_for(
    snapshot: Snapshot, people: People, mean_row: Tensor | None = None
) -> list[Guardrail | None]:
    learned = (constraint for constraint in snapshot.goals.constraints if not constraint.known)
    return [guardrail_for(snapshot, constraint, people, mean_row) for constraint in learned]


def shown_unsafe(guardrails: Sequence[Guardrail], offered: Tensor) -> Tensor:
    """Those `offered` (n_arms,) that break some guardrail, as surely as a batch must keep it."""
    unsafe = torch.zeros_like(offered)
    for guardrail in guardrails:
        excess, sd = guardrail.by_arm()
        unsafe |= excess > guardrail.sigmas * sd
    return unsafe & offered


def unreachable(guardrails: Sequence[Guardrail], live: Tensor) -> InfeasibleLimits:
    """The error for guardrails that no arm can be trusted to keep, with bounds that one can."""
    remedies = []
    for guardrail in guardrails:
        excess, sd = guardrail.by_arm()
        nearest = guardrail.sign * (
            guardrail.bound + float((excess + guardrail.sigmas * sd)[live].min())
        )
        net = " above that multiple of the baseline" if guardrail.ratio else ""
        remedies.append(f"{guardrail.name} is {nearest:.4g}{net}")
    return InfeasibleLimits(
        f"On the data so far, no arm meets {'; '.join(g.name for g in guardrails)}. "
        f"The nearest feasible bound for {', and for '.join(remedies)}."
    )
