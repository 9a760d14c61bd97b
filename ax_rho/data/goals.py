"""An Ax optimization config, read as weights on metrics and bounds on their means."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

from ax.core.experiment import Experiment
from ax.core.optimization_config import MultiObjectiveOptimizationConfig
from ax.core.outcome_constraint import OutcomeConstraint
from ax.core.types import ComparisonOp
from ax.exceptions.core import UnsupportedError
from ax.utils.common.sympy import parse_objective_expression

from ax_rho.data.settings import Settings
from ax_rho.data.tables.derived import Derived, attached_inputs
from ax_rho.errors import InputError

# A weighted sum of metrics, as (name, weight) pairs.
Target = tuple[tuple[str, float], ...]

_MULTIPLE_OF_BASELINE = re.compile(r"[^<>]+[<>]=\s*(?:[\d.]+(?:[eE][-+]?\d+)?\s*\*\s*)?baseline\s*")


def target_of(metric: str) -> Target:
    return ((metric, 1.0),)


def _written(target: Target) -> str:
    return " + ".join(f"{weight:g}*{name}" for name, weight in target).replace("+ -", "- ")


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


@lru_cache(maxsize=256)
def _count_objectives(expression: str) -> int:
    return len(parse_objective_expression(expression))


@dataclass(frozen=True)
class Goals:
    """What is to be made large, and within which bounds.

    Attributes:
        objective: Larger is better. With `several`, their sum, which serves only to find the
            units that have them all.
        required: Metrics whose outcomes a batch waits for.
        expression: The objective as it is written.
        several: The objectives, if there is more than one: each metric, with 1 or -1.
        thresholds: The least that is of interest in any of those.
    """

    objective: Target
    constraints: tuple[Constraint, ...]
    required: tuple[str, ...]
    expression: str = ""
    several: Target = ()
    thresholds: tuple[Constraint, ...] = ()

    def require_one(self) -> None:
        """Refuse a question that has no one answer until several objectives are weighed."""
        if self.several:
            example = {name: 1 for name, _ in self.several}
            raise InputError(
                f"There are several objectives, and this needs one. get_pareto_frontier and "
                "estimate_tradeoff show the choices. Then pass weights= to recommend, "
                f"export_recommendation or estimate_policy_value, as in weights={example}. "
                "predict_effects and get_model take metric=. For any other answer, give "
                f"configure_optimization one weighted sum, such as {_written(self.several)!r}."
            )

    def weighted(self, weights: Mapping[str, float], known: Collection[str]) -> "Goals":
        """One objective, the weighted sum of the several. Their thresholds become constraints."""
        signs = dict(self.several)
        if not signs:
            raise InputError("weights= is for several objectives, as in 'margin, retention'.")
        if not isinstance(weights, Mapping) or not weights.keys() <= signs.keys():
            raise InputError(f"weights is {weights!r}; give a dict with keys from {list(signs)}.")
        for name, weight in weights.items():
            if not (isinstance(weight, Real) and 0 <= weight < math.inf):
                raise InputError(
                    f"The weight of {name!r} is {weight!r}; give a finite number, 0 or more. "
                    "A metric that is minimised already counts against an arm."
                )
        objective = tuple(
            (n, sign * float(weights[n])) for n, sign in self.several if weights.get(n)
        )
        if all(name in known for name, _ in objective):
            raise InputError("Some metric that is learned must have a weight above 0.")
        return Goals(
            objective, self.constraints + self.thresholds, self.required, _written(objective)
        )

    @property
    def reporting_sign(self) -> float:
        """Turns the objective back into its metric, where one metric is minimised."""
        self.require_one()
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
        weights = (float(weight) for _, weight in config.objective.metric_weights)
        objective = tuple(zip(config.objective.metric_names, weights, strict=True))
        if all(name in known for name, _ in objective):
            raise InputError("The objective holds known metrics only, so nothing is to be learned.")

        def read(expression: str) -> Constraint:
            target, sign, value, relative = _parsed(expression)
            if relative and experiment.status_quo is None:
                raise InputError(f"{expression!r} needs a status quo; call set_status_quo first.")
            change = value / 100 if relative else None
            is_known = all(name in known for name, _ in target)
            return Constraint(expression, target, sign, value * (not relative), change, is_known)

        bounds = [read(each.expression) for each in config.outcome_constraints]
        bounds += map(read, settings.constraints)
        several: Target = ()
        thresholds: tuple[Constraint, ...] = ()
        if config.is_moo_problem:
            if _count_objectives(config.objective.expression) != len(objective):
                raise UnsupportedError(
                    f"Each objective in {config.objective.expression!r} must be a single metric."
                )
            if settings.prior is not None or settings.best_k > 1:
                raise InputError("`prior` and `best_k` are for one objective, not for several.")
            objective = several = tuple((name, math.copysign(1, w)) for name, w in objective)
        if isinstance(config, MultiObjectiveOptimizationConfig):
            thresholds = tuple(read(each.expression) for each in config.objective_thresholds)
        metrics = dict.fromkeys(n for t in (objective, *(b.target for b in bounds)) for n, _ in t)
        required = tuple(name for name in attached_inputs(derived, metrics) if name not in known)
        if unknown := [name for name in required if name not in experiment.metrics]:
            raise InputError(f"{unknown[0]!r} is not a metric; use configure_tracking_metrics.")
        if unpriced := [name for name in settings.total_budget if name not in known]:
            raise InputError(f"total_budget needs a column {unpriced[0]!r} in the arms table.")
        if settings.control_share is not None and experiment.status_quo is None:
            raise InputError("control_share needs a status quo; call set_status_quo first.")
        return cls(
            objective, tuple(bounds), required, config.objective.expression, several, thresholds
        )
