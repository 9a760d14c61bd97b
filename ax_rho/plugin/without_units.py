"""Plans for loops that show no units: arm weights, or one arm drawn from them."""

from typing import Any

import torch
from ax.core.trial import Trial
from ax.exceptions.core import UnsupportedError
from torch import Tensor

from ax_rho.core.limits import InfeasibleLimits
from ax_rho.plugin.caps import bound_caps
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.observations import PAST, sources
from ax_rho.plugin.planning import Planned, batches_run, plan_batch
from ax_rho.plugin.population import average_unit
from ax_rho.plugin.records import counts


def _batch_size(ledger: Ledger) -> float:
    """The stated size, or else the mean of the batches so far in the units that the model sees."""
    if ledger.settings.batch_size is not None:
        return ledger.settings.batch_size
    total = 0.0
    for source in sources(ledger, ledger.goals.objective):
        if source.label > PAST:
            weight = source.parts[0]().weight if source.label not in _with_rows(ledger) else None
            total += source.n_rows if weight is None else float(weight.sum())
    return max(1.0, total / max(1, batches_run(ledger)))


def _with_rows(ledger: Ledger) -> set[int]:
    return {record.index for record in ledger.records}


def plan_weights(ledger: Ledger, batches_left: int | None, most_arms: int | None = None) -> Planned:
    settings = ledger.settings
    by_unit = {
        "eligible": settings.eligible,
        "unit_costs": settings.unit_costs,
        "capacity": settings.capacity,
        "total_budget": settings.total_budget,
        "cluster": settings.cluster,
        "Share(within=...)": settings.group_columns,
    }
    if given := [name for name, value in by_unit.items() if value]:
        raise UnsupportedError(f"{given[0]} needs the units: use BatchClient or a UnitRunner.")
    cohort = average_unit(ledger, _batch_size(ledger))
    return plan_batch(
        ledger, cohort, torch.arange(1), batches_left, most_arms=most_arms, rounded=False
    )


def draw_one_arm(
    ledger: Ledger, batches_left: int | None, drawn_in_call: list[int]
) -> tuple[Tensor, dict[str, Any]]:
    """Weight 1 on an arm drawn from the plan, and a report with the probability that it had."""
    if not drawn_in_call:
        ledger.memo.put("weights", None, plan_weights(ledger, batches_left))
    planned: Planned = ledger.memo.peek("weights", None)
    shares, cohort = planned.shares.cpu(), average_unit(ledger, 1.0)
    caps = bound_caps(ledger, cohort)
    if caps:  # The mean over one-arm trials so far must never pass a known bound.
        trials = (t for t in ledger.trials if isinstance(t, Trial) and counts(t))
        earlier = [ledger.arms.index(arm.parameters) for trial in trials for arm in trial.arms]
        earlier += drawn_in_call
        for cap in caps:
            values = cap.values(cohort).cpu()
            shares = shares * (values[earlier].sum() + values <= cap.allowance(len(earlier) + 1))
        if not shares.any():
            raise InfeasibleLimits(f"No arm keeps to {'; '.join(cap.name for cap in caps)}.")
    shares = shares / shares.sum()
    generator = ledger.generator("one arm", ledger.next_index + len(drawn_in_call))
    arm = torch.multinomial(shares, 1, generator=generator)
    report = planned.report | {"propensity": float(shares[arm])}
    return torch.zeros_like(shares).index_fill_(0, arm, 1.0), report
