"""What we need of Ax that it has no public name for. Check each of these when Ax is upgraded."""

import copy
import operator
from collections.abc import Iterable, Sequence
from itertools import chain, compress, count, repeat
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from ax.api.client import Client
from ax.core.arm import Arm
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun
from ax.core.objective import Objective
from ax.core.outcome_constraint import OutcomeConstraint
from ax.core.parameter import MAX_VALUES_CHOICE_PARAM, ChoiceParameter
from ax.core.types import ComparisonOp, TModelPredictArm
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.ax_bridge.carried import recover, report_of
from ax_rho.cache import cache_of
from ax_rho.data.batches import KEY, SEED, Batch
from ax_rho.data.log import Properties
from ax_rho.data.search_space import Parameters
from ax_rho.data.settling import with_derived
from ax_rho.data.snapshot import PastPlan, Snapshot
from ax_rho.errors import InputError


class TrialReader:
    """Reads each trial's plans and batch, and reads again only those that have changed.

    It refers to its experiment, so the cache cannot hold it. It lasts while a client does.
    """

    _in_use: ClassVar[WeakValueDictionary] = WeakValueDictionary()

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._last: tuple[list, list] = [], []  # each trial's state, and what was read from it

    @classmethod
    def of(cls, experiment: Experiment) -> "TrialReader":
        return cls._in_use.setdefault(id(experiment), cls(experiment))

    def read(self) -> tuple[list[PastPlan], list[Batch]]:
        trials = [trial for _, trial in sorted(self._experiment.trials.items())]
        states = [
            (
                id(t),
                t._status,
                t._run_metadata.get(KEY),
                *getattr(t, "_abandoned_arms_metadata", ()),
            )
            for t in trials
        ]
        earlier, found = self._last
        found = [*found[: len(trials)], *[None] * (len(trials) - len(found))]
        changed = compress(count(), map(operator.ne, states, chain(earlier, repeat(None))))
        for position in changed:
            trial = trials[position]
            runs = trial.generator_runs
            plans = [PastPlan(trial, run._generation_node_name, report_of(run)) for run in runs]
            found[position] = trial, plans, Batch.of(trial, cache_of(self._experiment))
            if trial.status.is_candidate:  # It may still be given more generator runs.
                states[position] = ()
        self._last = states, found
        return [p for _, plans, _ in found for p in plans], [
            b for _, _, b in found if b is not None
        ]


def snapshot_of(
    experiment: Experiment,
    strategy: str | None = None,
    *,
    data: Data | None = None,
    extra_arms: Sequence[Parameters] = (),
) -> Snapshot:
    """The experiment as it is now.

    Args:
        strategy: A node's stored text; by default that of the node last used.
        data: Per-arm data to use in place of the experiment's, for trials without unit rows.
        extra_arms: Points to model besides the experiment's arms.
    """
    plans, batches = TrialReader.of(experiment).read()
    properties = stored_properties(experiment)
    if not (strategy or "strategy" in properties) and any(SEED in plan.report for plan in plans):
        raise InputError(
            "Ax has dropped this experiment's ax-rho settings, such as its features and limits. "
            "Load it with BatchClient.load_from_database, or clone it with "
            "properties_to_keep=['ax_rho'], or call set_generation_strategy with its strategy."
        )
    snapshot = Snapshot.take(
        experiment, properties, plans, batches, strategy=strategy, data=data, extra_arms=extra_arms
    )
    return with_derived(snapshot) if "derived" in properties else snapshot


def stored_properties(experiment: Experiment) -> Properties:
    """What ax-rho keeps on the experiment, to read."""
    recover(experiment)
    return experiment._properties.get(KEY, {})


def own_properties(experiment: Experiment) -> Properties:
    """What ax-rho keeps on the experiment, to change."""
    recover(experiment)
    return experiment._properties.setdefault(KEY, {})


def experiment_of(holder: Client | GenerationStrategy) -> Experiment | None:
    return holder._maybe_experiment if isinstance(holder, Client) else holder._experiment


def strategy_of(client: Client) -> GenerationStrategy | None:
    return client._maybe_generation_strategy


def runs_of(strategy: GenerationStrategy) -> list[GeneratorRun]:
    """The strategy's own list of the runs that it has generated."""
    return strategy._generator_runs


def note_best_arm(run: GeneratorRun, best: tuple[Arm, TModelPredictArm] | None) -> None:
    run._best_arm_predictions = best


def give(client: Client, experiment: Experiment, strategy: GenerationStrategy | None) -> None:
    """Hand a client what was loaded, past the checks and saves of its verbs."""
    client._maybe_experiment, client._maybe_generation_strategy = experiment, strategy


def without_results(experiment: Experiment) -> Experiment:
    """A shallow copy with no trials or data, to encode."""
    shell = copy.copy(experiment)
    shell._trials, shell.data, shell._trials_have_ttl = {}, Data(), False
    return shell


def without_runs(strategy: GenerationStrategy) -> GenerationStrategy:
    """A shallow copy with no generator runs, to encode."""
    shell = copy.copy(strategy)
    shell._generator_runs = []
    return shell


def without_adapter(strategy: GenerationStrategy) -> GenerationStrategy:
    """A shallow copy: Ax's encoder would build our adapter just to see if there is one."""
    shell = copy.copy(strategy)
    shell._curr = copy.copy(strategy._curr)
    shell._curr._generation_strategy = None
    return shell


def order_metrics(experiment: Experiment, names: Iterable[str]) -> None:
    metrics = experiment._metrics
    experiment._metrics = {name: metrics[name] for name in names if name in metrics} | metrics


def passing_as_small(parameter: ChoiceParameter) -> ChoiceParameter:
    """A shallow copy without the mark of having over 1,000 values, which Ax's encoders refuse."""
    shell = copy.copy(parameter)
    shell._bypass_cardinality_check = False
    return shell


def with_values(parameter: ChoiceParameter, values: list[Any]) -> ChoiceParameter:
    """Give all its values to a parameter that was decoded with as many as Ax allows."""
    if len(values) > MAX_VALUES_CHOICE_PARAM:
        parameter.set_values(values)._bypass_cardinality_check = True
    return parameter


def goal_to_json(goal: Objective | OutcomeConstraint) -> dict[str, Any]:
    """Its text and its terms. Ax keeps one of the two, and neither always gives the other."""
    stored: dict[str, Any] = {
        "expression": goal.expression,
        "signatures": goal.metric_name_to_signature,
    }
    weights = zip(goal.metric_names, (weight for _, weight in goal.metric_weights), strict=True)
    stored["weights"] = [[name, float(weight)] for name, weight in weights]
    if isinstance(goal, OutcomeConstraint):
        stored["bound"] = [goal.op.name, float(goal.bound), goal.relative]
    return stored


def goal_from_json(
    expression: str, signatures: dict[str, str], weights: list, bound: list | None = None
) -> Objective | OutcomeConstraint:
    terms = [(name, weight) for name, weight in weights]
    if bound is None:
        parsed = [name for name, _ in terms], [terms]
        return Objective(expression, metric_name_to_signature=signatures, _parsed=parsed)
    constraint = OutcomeConstraint.__new__(OutcomeConstraint)
    constraint._expression_str, constraint._metric_name_to_signature = expression, signatures
    vars(constraint)["_parsed"] = terms, ComparisonOp[bound[0]], *bound[1:]
    return constraint
