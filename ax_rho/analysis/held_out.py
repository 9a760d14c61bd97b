"""What was believed before each step of the hold-out, so that the step can score it."""

from dataclasses import dataclass

from torch import Tensor

from ax_rho.data.evidence import evidence_of
from ax_rho.data.holdout import known_before, steps_of
from ax_rho.data.log import once
from ax_rho.data.population import average_unit, enrolled, enrolled_context
from ax_rho.data.snapshot import Snapshot
from ax_rho.inference.working_model import REFIT_GROWTH
from ax_rho.models.belief import Belief
from ax_rho.models.fitting import belief, linear_belief


@dataclass(frozen=True, eq=False)
class Fit:
    """What was known of the objective before a step."""

    view: Snapshot
    fitted: Belief
    arm_means: Tensor  # (n_arms,), over all units enrolled


@once
def fits_before(snapshot: Snapshot) -> list[Fit | None]:
    """For each of `steps_of`, the latest fit; None while there was nothing to learn from."""
    objective = snapshot.goals.objective
    fits: list[Fit | None] = []
    latest, seen, fitted_on = None, 0.0, 0.0
    for step in steps_of(snapshot):
        if seen >= REFIT_GROWTH * fitted_on:
            view = known_before(snapshot, step)
            if evidence_of(view, objective).exists:
                fitted, linear = (
                    belief(evidence_of(view, objective)),
                    linear_belief(evidence_of(view, objective)),
                )
                people = enrolled(snapshot) or average_unit(snapshot, 1.0)
                context = linear.context(enrolled_context(snapshot), people.design, people.size)
                latest, fitted_on = Fit(view, fitted, linear.arm_means(context)[0]), seen
        fits.append(latest)
        seen += step.n_rows
    return fits
