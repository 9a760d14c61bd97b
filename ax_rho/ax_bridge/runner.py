"""Base classes through which Ax's `Orchestrator` gets units and their outcomes."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from ax.core.experiment import Experiment
from ax.core.metric import Metric, MetricFetchE, MetricFetchResult
from ax.core.runner import Runner
from ax.core.trial_status import TrialStatus
from ax.exceptions.core import UnsupportedError
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY
from ax.storage.metric_registry import CORE_METRIC_REGISTRY, register_metrics
from ax.storage.runner_registry import CORE_RUNNER_REGISTRY, register_runner
from ax.utils.common.result import Err, Ok

from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.batch import outcomes
from ax_rho.batch.assign import Assignment, UnitTable, adopt, assign_from_weights
from ax_rho.batch.plan import Planned
from ax_rho.batch.read_back import assignments
from ax_rho.cache import PerExperiment
from ax_rho.errors import InputError
from ax_rho.experiment.batches import ASSIGNED, KEY, counts
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.tables.frames import select
from ax_rho.tables.ids import UNIT_ID


def _register(cls: type, core: dict, registries: tuple[dict, dict, dict]) -> None:
    numbers, encoders, _ = registries
    core[cls], CORE_ENCODER_REGISTRY[cls] = numbers[cls], encoders[cls]
    CORE_DECODER_REGISTRY[cls.__name__] = cls


@dataclass
class HandOver:
    """What Ax's loops cannot pass as an argument from one of their calls on us to the next.

    Attributes:
        assignment: Drawn when the node generated, and due on the trial that the runner gets.
        arms_drawn: By the earlier trials of one `gen` call, which are not on the experiment yet.
        plan: What that call's one-arm trials are drawn from.
    """

    assignment: Assignment | None = None
    arms_drawn: list[int] = field(default_factory=list)
    plan: Planned | None = None


hand_over = PerExperiment(HandOver)


def assignment_of(trial: BaseTrial) -> pd.DataFrame:
    """A trial's units with their arms, as `BatchClient.get_next_batch` returns them."""
    return assignments(snapshot_of(trial.experiment), trial.index)


class UnitRunner(Runner):
    """Supplies each batch's units and delivers their arms.

    A subclass is registered with Ax's storage when it is defined. As for any Ax runner, keep
    each argument of `__init__` as an attribute of the same name.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls, CORE_RUNNER_REGISTRY, register_runner(cls))

    @abstractmethod
    def get_units(self, batch_number: int) -> pd.DataFrame:
        """The units of batch 1, 2, ...: `unit_id` and the features. It may be asked again."""

    @abstractmethod
    def deliver(self, trial: BaseTrial, assignment: pd.DataFrame) -> None:
        """Give each unit its arm. If this raises, Ax calls it again with the same assignment."""

    def is_finished(self, trial: BaseTrial) -> bool:
        """Whether the batch's outcomes are ready to be fetched."""
        return True

    def next_units(self, snapshot: Snapshot) -> UnitTable:
        number = 1 + sum(counts(batch.trial) for batch in snapshot.all_batches)
        return UnitTable.of(snapshot, self.get_units(number))

    def run(self, trial: BaseTrial) -> dict[str, Any]:
        if not isinstance(trial, BatchTrial):
            raise UnsupportedError("Use OrchestratorOptions(trial_type=TrialType.BATCH_TRIAL).")
        if KEY not in trial.run_metadata:
            self._attach_units(trial)
        self.deliver(trial, assignment_of(trial))
        return {KEY: trial.run_metadata[KEY]}

    def _attach_units(self, trial: BatchTrial) -> None:
        """Give a new trial the rows that our node drew, or else a draw from its weights."""
        waiting, snapshot = hand_over(trial.experiment), snapshot_of(trial.experiment)
        assignment, waiting.assignment = waiting.assignment, None
        tokens = [(run.gen_metadata or {}).get(ASSIGNED) for run in trial.generator_runs]
        if assignment is None or tokens != [assignment.token]:
            assignment = assign_from_weights(snapshot, trial, self.next_units(snapshot))
        adopt(snapshot, trial, assignment)

    def poll_trial_status(self, trials: Iterable[BaseTrial]) -> dict[TrialStatus, set[int]]:
        statuses = defaultdict(set)
        for trial in trials:
            status = trial.status
            if status.is_running and self.is_finished(trial):
                status = TrialStatus.COMPLETED
            statuses[status].add(trial.index)
        return dict(statuses)


class KnownMetric(Metric):
    """A metric whose values are in the arms table, such as a cost. Nothing is fetched for it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls, CORE_METRIC_REGISTRY, register_metrics({cls: None}))

    def _record_outcomes(self, trial: BaseTrial) -> None:
        if self.name not in snapshot_of(trial.experiment).known_metrics:
            raise InputError(f"The arms table has no column {self.name!r}.")

    def fetch_trial_data(self, trial: BaseTrial, **kwargs: Any) -> MetricFetchResult:
        try:
            self._record_outcomes(trial)
            snapshot = snapshot_of(trial.experiment)
            return Ok(outcomes.arm_data(snapshot, snapshot.batch(trial.index), [self.name]))
        except Exception as error:
            return Err(MetricFetchE(f"Could not fetch {self.name!r}: {error}", error))


_register(KnownMetric, CORE_METRIC_REGISTRY, register_metrics({KnownMetric: None}))


class UnitMetric(KnownMetric):
    """Supplies one metric's outcome for each unit of a batch that a `UnitRunner` ran."""

    def get_outcomes(self, trial: BaseTrial, assignment: pd.DataFrame) -> pd.DataFrame:
        """`unit_id` and a column named after this metric. Units left out count as unknown."""
        raise NotImplementedError(f"{type(self).__name__} must define get_outcomes.")

    def _record_outcomes(self, trial: BaseTrial) -> None:
        snapshot = snapshot_of(trial.experiment)
        if self.name not in snapshot.known_metrics:
            table = self.get_outcomes(trial, assignment_of(trial))
            table = select(table, [UNIT_ID, self.name], "The outcomes table")
            outcomes.merge_outcomes(snapshot, table.assign(trial_index=trial.index), correct=True)


def known_metrics_for(experiment: Experiment) -> Sequence[KnownMetric]:
    """Replacements for known metrics that are still Ax's placeholders."""
    known = set(snapshot_of(experiment).known_metrics)
    return [
        KnownMetric(name, metric.lower_is_better)
        for name, metric in experiment.metrics.items()
        if name in known and not isinstance(metric, KnownMetric)
    ]
