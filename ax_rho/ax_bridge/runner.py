"""Base classes through which Ax's `Orchestrator` gets units and their outcomes."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from ax.core.experiment import Experiment
from ax.core.map_metric import MapMetric
from ax.core.metric import Metric, MetricFetchE, MetricFetchResult
from ax.core.runner import Runner
from ax.core.trial_status import TrialStatus
from ax.exceptions.core import UnsupportedError
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY
from ax.storage.metric_registry import CORE_METRIC_REGISTRY, register_metrics
from ax.storage.runner_registry import CORE_RUNNER_REGISTRY, register_runner
from ax.utils.common.executils import retry_on_exception
from ax.utils.common.result import Err, Ok

from ax_rho.ax_bridge.carried import carry_settings
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.batch import outcomes
from ax_rho.batch.assign import Assignment, UnitTable, adopt, assign_from_weights
from ax_rho.batch.plan import Planned
from ax_rho.batch.read_back import assignments
from ax_rho.cache import PerExperiment
from ax_rho.data.batches import ASSIGNED, KEY, Batch
from ax_rho.data.search_space import Parameters
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID, select
from ax_rho.data.waiting import waiting_note
from ax_rho.errors import FetchError, InputError

_TRIES = 3  # As Ax gives a runner.


def _register(cls: type, core: dict, registries: tuple[dict, dict, dict]) -> None:
    numbers, encoders, _ = registries
    core[cls], CORE_ENCODER_REGISTRY[cls] = numbers[cls], encoders[cls]
    CORE_DECODER_REGISTRY[cls.__name__] = cls


@dataclass
class HandOver:
    """What Ax's loops cannot pass as an argument from one of their calls on us to the next.

    Attributes:
        assignment: Drawn when the node generated, and due on the trial that the runner gets.
        drawn: The arms of each earlier trial of one `gen` call, which is not on the experiment yet.
        plan: What that call's one-arm trials are drawn from.
    """

    assignment: Assignment | None = None
    drawn: list[list[Parameters]] = field(default_factory=list)
    plan: Planned | None = None


hand_over = PerExperiment(HandOver)


def assignment_of(trial: BaseTrial) -> pd.DataFrame:
    """A trial's units with their arms, as `BatchClient.get_next_batch` returns them."""
    return assignments(snapshot_of(trial.experiment), trial.index)


class UnitRunner(Runner):
    """Supplies each batch's units and delivers their arms, for `BatchClient.run_trials`.

    It serves Ax's own `Orchestrator` too. A subclass is registered with Ax's storage when it is
    defined. As for any Ax runner, keep each argument of `__init__` as an attribute of that name.

    Example:
        >>> class Mailer(UnitRunner):
        ...     def get_units(self, batch_number):
        ...         return pd.DataFrame({"unit_id": range(100 * batch_number)[-100:]})
        ...
        ...     def deliver(self, trial, assignment):
        ...         print(f"Sent {len(assignment)} emails.")
        >>> len(Mailer().get_units(2))
        100
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls, CORE_RUNNER_REGISTRY, register_runner(cls))

    @abstractmethod
    def get_units(self, batch_number: int) -> pd.DataFrame:
        """The units of a batch.

        Args:
            batch_number: 1, 2, ... It is asked again only if nothing was recorded for it, so
                the people of a failed batch do not get a second arm.

        Returns:
            `unit_id` and the columns that the strategy names.
        """

    @abstractmethod
    def deliver(self, trial: BaseTrial, assignment: pd.DataFrame) -> None:
        """Give each unit its arm. With a database, the assignment is already committed.

        If this raises or the process dies, it is called again with the same assignment. So skip
        the units of this `trial.index` that were already served.

        Args:
            trial: The batch's trial.
            assignment: What `BatchClient.get_next_batch` would return.
        """

    def is_finished(self, trial: BaseTrial) -> bool:
        """Whether the outcomes of `trial` are ready to be fetched. By default, at once."""
        return True

    def next_units(self, snapshot: Snapshot) -> UnitTable:
        return UnitTable.of(snapshot, self.get_units(1 + len(snapshot.all_batches)))

    def attach_units(self, trial: BaseTrial) -> None:
        """Give a trial that has no rows those that our node drew, or a draw from its weights."""
        if not isinstance(trial, BatchTrial):
            raise UnsupportedError("Use OrchestratorOptions(trial_type=TrialType.BATCH_TRIAL).")
        if KEY in trial.run_metadata:
            return
        waiting, snapshot = hand_over(trial.experiment), snapshot_of(trial.experiment)
        assignment, waiting.assignment = waiting.assignment, None
        tokens = [(run.gen_metadata or {}).get(ASSIGNED) for run in trial.generator_runs]
        if assignment is None or tokens != [assignment.token]:
            assignment = assign_from_weights(snapshot, trial, self.next_units(snapshot))
        adopt(snapshot, trial, assignment)
        carry_settings(trial.experiment)

    def run(self, trial: BaseTrial) -> dict[str, Any]:
        self.attach_units(trial)
        self.deliver(trial, assignment_of(trial))
        return {}

    def run_multiple(self, trials: Iterable[BaseTrial]) -> dict[int, dict[str, Any]]:
        """What an `Orchestrator` calls, before it has saved anything, and again on an error."""
        metadata: dict[int, dict[str, Any]] = {}
        for trial in trials:
            require_outcome_sources(trial.experiment)
            self.attach_units(trial)
            if trial.status.is_running:  # Only what came after the delivery has failed.
                metadata[trial.index] = {}
                continue
            _save_with_ax(trial)
            metadata[trial.index] = self.run(trial)
            if not self.staging_required:
                _save_with_ax(trial.mark_running())
        return metadata

    def poll_trial_status(self, trials: Iterable[BaseTrial]) -> dict[TrialStatus, set[int]]:
        """Outcomes are fetched here: Ax abandons a completed batch if a later fetch fails."""
        statuses = defaultdict(set)
        for trial in trials:
            status = trial.status
            if status.is_running and _retried(
                trial, "its status", partial(self.is_finished, trial)
            ):
                if KEY in trial.run_metadata:
                    _collect_outcomes(trial)
                status = TrialStatus.COMPLETED
            statuses[status].add(trial.index)
        return dict(statuses)


class KnownMetric(Metric):
    """A metric whose values are in the arms table, such as a cost. Nothing is fetched for it.

    Example:
        >>> KnownMetric("cost").name
        'cost'
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls, CORE_METRIC_REGISTRY, register_metrics({cls: None}))

    @classmethod
    def is_recoverable_fetch_e(cls, metric_fetch_e: MetricFetchE) -> bool:
        """Always, or else Ax would abandon a batch that people have already been given."""
        return True

    def _record_outcomes(self, trial: BaseTrial) -> None:
        snapshot = snapshot_of(trial.experiment)
        if self.name not in {*snapshot.known_metrics, *snapshot.derived}:
            raise InputError(f"The arms table has no column {self.name!r}.")

    def fetch_trial_data(self, trial: BaseTrial, **kwargs: Any) -> MetricFetchResult:
        try:
            self._record_outcomes(trial)
            snapshot = snapshot_of(trial.experiment)
            data = outcomes.arm_data(snapshot, snapshot.batch(trial.index), [self.name])
            if data.empty and trial.status.is_running:  # Ax takes no empty data, and asks again.
                return Err(MetricFetchE(waiting_note(snapshot, [self.name]), None))
            return Ok(data)
        except Exception as error:
            return Err(MetricFetchE(f"Could not fetch {self.name!r}: {error}", error))


_register(KnownMetric, CORE_METRIC_REGISTRY, register_metrics({KnownMetric: None}))


class UnitMetric(KnownMetric):
    """Supplies one metric's outcome for each unit of a batch that a `UnitRunner` ran.

    Example:
        >>> class Visits(UnitMetric):
        ...     def get_outcomes(self, trial, assignment):
        ...         return assignment[["unit_id"]].assign(visit=1.0)
        >>> Visits("visit").name
        'visit'
    """

    def get_outcomes(self, trial: BaseTrial, assignment: pd.DataFrame) -> pd.DataFrame:
        """The outcomes of a finished batch. It gets three tries before the run stops.

        Args:
            trial: The batch's trial.
            assignment: What was delivered.

        Returns:
            `unit_id` and a column named after this metric. Units left out count as unknown.
        """
        raise NotImplementedError(f"{type(self).__name__} must define get_outcomes.")

    def _record_outcomes(self, trial: BaseTrial) -> None:
        snapshot = snapshot_of(trial.experiment)
        if self.name not in snapshot.known_metrics:
            table = self.get_outcomes(trial, assignments(snapshot, trial.index))
            table = select(table, [UNIT_ID, self.name], "The outcomes table")
            outcomes.record_fetched(snapshot, trial, self.name, table)


def _retried(trial: BaseTrial, what: str, ask: Callable[[], Any]) -> Any:
    retrying: Any = retry_on_exception(retries=_TRIES)
    try:
        return retrying(ask)()
    except Exception as error:
        raise FetchError(
            f"Could not fetch {what} for trial {trial.index}: {type(error).__name__}: {error} "
            "The batch is still running; run again to ask again."
        ) from error


def _collect_outcomes(trial: BaseTrial) -> None:
    """Record a finished batch's outcomes, and attach their summaries so that Ax fetches no more."""
    experiment = trial.experiment
    ours = {n: m for n, m in experiment.metrics.items() if isinstance(m, KnownMetric)}
    for name, metric in ours.items():
        if isinstance(metric, UnitMetric):
            _retried(trial, repr(name), partial(metric._record_outcomes, trial))
    snapshot = snapshot_of(experiment)
    fetched = [name for name in ours if name not in snapshot.known_metrics]
    batch = outcomes.stop_waiting(snapshot, snapshot.batch(trial.index), fetched)
    data = outcomes.arm_data(snapshot, batch, ours)
    if empty := [n for n in snapshot.goals.required if n in ours and n not in data.metric_names]:
        raise FetchError(
            f"get_outcomes gave no value of {empty[0]!r} for trial {trial.index}. The batch is "
            "still running; run again to ask again, or end it with close_batch."
        )
    if batch.stored["accepting_units"]:
        batch.updated(accepting_units=False)
    if not data.empty:
        experiment.attach_data(data)


def _save_with_ax(trial: BaseTrial) -> None:
    """Commit a trial, if its experiment is one that Ax's own SQL storage keeps."""
    if trial.experiment.db_id is not None:
        from ax.storage.sqa_store import save  # It needs SQLAlchemy, which is optional.

        save.save_or_update_trial(trial.experiment, trial)
        save.update_properties_on_experiment(trial.experiment)


def require_outcome_sources(experiment: Experiment) -> None:
    """Refuse to run trials while a metric is only a name, as Ax's placeholders are."""
    config, metrics = experiment.optimization_config, experiment.metrics
    if config is None:
        raise InputError("There is no objective yet; call configure_optimization first.")
    has_units = isinstance(experiment.runner, UnitRunner)
    snapshot = snapshot_of(experiment)
    known = [*snapshot.known_metrics, *snapshot.derived] if has_units else []
    for name in metrics if has_units else config.objective.metric_names:
        kind = type(metrics[name])
        is_bare = kind in (Metric, MapMetric, KnownMetric)
        if (is_bare or getattr(kind, "get_outcomes", None) is UnitMetric.get_outcomes) and (
            name not in known
        ):
            raise InputError(
                f"Nothing can fetch the metric {name!r}. Give configure_metrics a "
                f"{'UnitMetric with get_outcomes,' if has_units else 'metric'} named {name!r}."
            )


def known_metrics_for(experiment: Experiment) -> Sequence[KnownMetric]:
    """Replacements for known metrics that are still Ax's placeholders."""
    known = set(snapshot_of(experiment).known_metrics)
    return [
        KnownMetric(name, metric.lower_is_better)
        for name, metric in experiment.metrics.items()
        if name in known and not isinstance(metric, KnownMetric)
    ]


def as_delivered(batch: Batch) -> Batch:
    """A batch whose delivery was cut short counts as delivered once the user reports on it."""
    if batch.trial.status.is_candidate:
        batch.trial.mark_running(no_runner_required=True)
    return batch
