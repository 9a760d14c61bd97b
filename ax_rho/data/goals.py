"""An Ax optimization config, read as weights on metrics and bounds on their means."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from ax.core.experiment import Experiment
from ax.core.outcome_constraint import OutcomeConstraint
from ax.core.types import ComparisonOp
from ax.exceptions.core import UnsupportedError

from ax_rho.data.settings import Settings
from ax_rho.data.tables.derived import Derived, attached_inputs
from ax_rho.errors import InputError

# A weighted sum of metrics, as (name, weight) pairs.
Target = tuple[tuple[str, float], ...]

_MULTIPLE_OF_BASELINE = re.compile(r"[^<>]+[<>]=\s*(?:[\d.]+(?:[eE][-+]?\d+)?\s*\*\s*)?baseline\s*")


def target_of(metric: str) -> Target:
    return ((metric, 1.0),)


@dataclass(frozen=True)
class Constraint:
    """`sign * (mean of target - ratio * the status quo's)` is at most `sign * value`."""

    name: str
    target: Target
    sign: float
    value: float
    change: float | None  # for a relative bound: the share of the baseline's size, such as -0.02
    known: bool

    def ratio(self, baseline: float) -> float:
        """As in Ax, a relative change is measured against the baseline's absolute value."""
        return 0.0 if self.change is None else 1 + (self.change if baseline >= 0 else -self.change)


@lru_cache(maxsize=256)
def _parsed(expression: str) -> tuple[Target, float, float, bool]:
    if re.search(r"\bbaseline\b", expression) and not _MULTIPLE_OF_BASELINE.fullmatch(expression):
        raise InputError(
            f"Ax would misread the constraint {expression!r}. A relative bound must be a plain "
            "multiple, as in 'revenue >= 0.98 * baseline'."
        )
    names = OutcomeConstraint(expression, metric_name_to_signature={}).metric_names
    constraint = OutcomeConstraint(expression, metric_name_to_signature={n: n for n in names})
    weights = tuple((name, float(weight)) for name, weight in constraint.metric_weights)
    if constraint.relative and (len(names) > 1 or not re.search(r"\bbaseline\b", expression)):
        raise UnsupportedError(
            f"Ax would misread the constraint {expression!r}: a relative bound takes one metric, "
            "and no metric's name may contain 'baseline'."
        )
    sign = 1.0 if constraint.op == ComparisonOp.LEQ else -1.0
    return weights, sign, float(constraint.bound), constraint.relative


@dataclass(frozen=True)
class Goals:
    objective: Target  # larger is better
    constraints: tuple[Constraint, ...]
    required: tuple[str, ...]  # metrics whose outcomes a batch waits for

    @property
    def reporting_sign(self) -> float:
        """Turns the objective back into its metric, where one metric is minimised."""
        return 1 / self.objective[0][1] if len(self.objective) == 1 else 1.0

    @staticmethod
    def metrics_in(expressions: Iterable[str]) -> set[str]:
        return {name for expression in expressions for name, _ in _parsed(expression)[0]}

    @staticmethod
    def relative_in(expressions: Iterable[str]) -> list[str]:
        return [expression for expression in expressions if _parsed(expression)[3]]

    @classmethod
    def of(
        cls, experiment: Experiment, settings: Settings, known: Collection[str], derived: Derived
    ) -> "Goals":
        config = experiment.optimization_config
        if config is None:
            raise InputError("There is no objective yet; call configure_optimization first.")
        if config.is_moo_problem:
            raise UnsupportedError(
                f"The multi-objective {config.objective.expression!r} is not handled. Scalarise "
                "it, as in 'a + 2*b', or keep one objective and constrain the others."
            )
        if config.pruning_target_parameterization is not None:
            raise UnsupportedError("ax-rho does not handle pruning_target_parameterization.")
        weights = (float(weight) for _, weight in config.objective.metric_weights)
        objective = tuple(zip(config.objective.metric_names, weights, strict=True))
        if all(name in known for name, _ in objective):
            raise InputError("The objective holds known metrics only, so nothing is to be learned.")
        bounds = []
        for expression in (
            *(c.expression for c in config.outcome_constraints),
            *settings.constraints,
        ):
            target, sign, value, relative = _parsed(expression)
            if relative and experiment.status_quo is None:
                raise InputError(f"{expression!r} needs a status quo; call set_status_quo first.")
            change = value / 100 if relative else None
            is_known = all(name in known for name, _ in target)
            bounds.append(
                Constraint(expression, target, sign, value * (not relative), change, is_known)
            )
        metrics = dict.fromkeys(n for t in (objective, *(b.target for b in bounds)) for n, _ in t)
        required = tuple(name for name in attached_inputs(derived, metrics) if name not in known)
        if unknown := [name for name in required if name not in experiment.metrics]:
            raise InputError(f"{unknown[0]!r} is not a metric; use configure_tracking_metrics.")
        if unpriced := [name for name in settings.total_budget if name not in known]:
            raise InputError(f"total_budget needs a column {unpriced[0]!r} in the arms table.")
        if settings.control_share is not None and experiment.status_quo is None:
            raise InputError("control_share needs a status quo; call set_status_quo first.")
        return cls(objective, tuple(bounds), required)
