"""A client's Ax objects at one moment: to undo a failed call, and to save only what changed."""

import copy
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any

from ax.api.client import Client
from ax.core.base_trial import BaseTrial
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.generation_strategy.generation_strategy import GenerationStrategy

Attributes = dict[str, Any]
Objects = list[tuple[object, Attributes]]

_CONTAINERS = (dict, list, set)
# Attributes of an experiment that follow from its trials and data.
_RESULTS = frozenset(
    {"_trials", "_trial_indices_by_status", "_arms_by_name", "_arms_by_signature", "data"}
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Ax changes objects in place, so their attributes are copied. Unit rows are only shared."""

    experiment: Experiment | None
    strategy: GenerationStrategy | None
    data: Data | None
    n_runs: int  # the strategy's generator runs
    client: Objects
    setup: Objects  # the experiment, its search space and its goals
    sources: Objects  # the runner and metrics, which are the user's and are never put back
    nodes: Objects
    trials: dict[int, Attributes]

    @classmethod
    def empty(cls) -> "Checkpoint":
        return cls(None, None, None, 0, [], [], [], [], {})

    @classmethod
    def of(cls, client: Client, earlier: "Checkpoint") -> "Checkpoint":
        """Trials that are as they were at `earlier` are not copied again."""
        experiment, strategy = client._maybe_experiment, client._maybe_generation_strategy
        setup, sources, nodes, trials = [], [], [], {}
        if experiment is not None:
            space, goals = experiment.search_space, experiment.optimization_config
            setup = _copies([experiment, space, *space.parameters.values(), goals])
            sources = _copies([experiment.runner, *experiment.metrics.values()])
            if earlier.experiment is experiment:
                trials = earlier.trials
            trials = _refreshed(trials, experiment)
        if strategy is not None:
            specs = [spec for node in strategy._nodes for spec in node.generator_specs]
            nodes = _copies([strategy, *strategy._nodes, *specs])
        data = None if experiment is None else experiment.data
        n_runs = 0 if strategy is None else len(strategy._generator_runs)
        own = _copies([client])
        return cls(experiment, strategy, data, n_runs, own, setup, sources, nodes, trials)

    def restore(self) -> None:
        """Put everything back as it was."""
        for owner, attributes in [*self.client, *self.setup, *self.nodes]:
            _put_back(owner, attributes)
        if self.experiment is not None:
            for index in _differing(self.trials, self.experiment):
                _put_back(self.experiment._trials[index], self.trials[index])

    def same_setup(self, other: "Checkpoint") -> bool:
        """Whether the experiments are alike but for their trials and data."""
        ours, theirs = (
            [(owner, {n: a[n] for n in a if n not in _RESULTS}) for owner, a in c.setup + c.sources]
            for c in (self, other)
        )
        return _same(ours, theirs)

    def same_strategy(self, other: "Checkpoint") -> bool:
        return _same(self.nodes, other.nodes)

    def changed_trials(self, earlier: "Checkpoint") -> dict[int, set[str]]:
        """For each trial that is new or changed: which of "runs", "metadata" and "rest" did."""
        before = map(earlier.trials.get, self.trials)
        changes = {}
        for index in compress(self.trials, map(operator.is_not, self.trials.values(), before)):
            new, old = self.trials[index], earlier.trials.get(index, {})
            names = (name for name in new if name not in old or not _same(new[name], old[name]))
            if kinds := {_KINDS.get(name, "rest") for name in names}:
                changes[index] = kinds
        return changes

    def run_metadata(self, trial_index: int) -> dict[str, Any]:
        return self.trials[trial_index]["_run_metadata"]

    def changed_data(self, earlier: "Checkpoint") -> dict[int, Data]:
        """All of the data of each trial whose data changed."""
        if self.data is earlier.data:
            return {}
        new, old = ([] if c.data is None else c.data._data_rows for c in (self, earlier))
        rows: dict[int, list] = {row.trial_index: [] for row in set(new).symmetric_difference(old)}
        for row in new:
            if row.trial_index in rows:
                rows[row.trial_index].append(row)
        return {index: Data(data_rows=rows[index]) for index in sorted(rows)}


_KINDS = {"_generator_run": "runs", "_generator_runs": "runs", "_run_metadata": "metadata"}


def _fixed(trial: BaseTrial) -> Collection[str]:
    """Containers that Ax no longer changes. Shared, they take no time to compare."""
    return () if trial.status.is_candidate else ("_arms_by_name", "_generator_runs")


def _copied(attributes: Attributes, shared: Collection[str] = ()) -> Attributes:
    """Containers are copied one level deep, and their contents shared."""
    copied: Attributes = {
        n: v.copy() if isinstance(v, _CONTAINERS) and n not in shared else v
        for n, v in attributes.items()
    }
    if (by_status := copied.get("_trial_indices_by_status")) is not None:  # An experiment's.
        by_status.update({status: indices.copy() for status, indices in by_status.items()})
        copied["_properties"] = copy.deepcopy(copied["_properties"])
    return copied


def _copies(owners: Iterable[object]) -> Objects:
    return [(owner, _copied(vars(owner))) for owner in owners if owner is not None]


def _put_back(owner: object, attributes: Attributes) -> None:
    for name in vars(owner).keys() - attributes.keys():
        del vars(owner)[name]
    vars(owner).update(_copied(attributes))


def _differing(copies: dict[int, Attributes], experiment: Experiment) -> list[int]:
    """The trials that differ from their copies. Unchanged values compare by identity, in C."""
    trials = experiment._trials
    try:
        differs = map(operator.ne, map(vars, trials.values()), map(copies.get, trials))
        return list(compress(trials, differs))
    except (ValueError, RuntimeError):  # A user's metadata holds arrays.
        return [i for i, trial in trials.items() if not _same(vars(trial), copies.get(i))]


def _refreshed(copies: dict[int, Attributes], experiment: Experiment) -> dict[int, Attributes]:
    trials = experiment._trials
    fresh = copies | {
        i: _copied(vars(trials[i]), _fixed(trials[i])) for i in _differing(copies, experiment)
    }
    return fresh if len(fresh) == len(trials) else {index: fresh[index] for index in trials}


def _same(first: Any, second: Any) -> bool:
    """Like `==`, but objects must be identical: Ax's comparisons are slow, and pandas' raise."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return list(first) == list(second) and _same([*first.values()], [*second.values()])
    if isinstance(first, list | tuple):
        if len(first) != len(second):
            return False
        return all(map(operator.is_, first, second)) or all(map(_same, first, second))
    return isinstance(first, str | int | float | set) and first == second
