"""Ax's `Orchestrator`, made to record each trial before it runs and to lose no delivered batch."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from ax.api.client import Client
from ax.core.base_trial import BaseTrial
from ax.orchestration.orchestrator import Orchestrator
from ax.orchestration.orchestrator_options import OrchestratorOptions, TrialType

from ax_rho.ax_bridge.runner import UnitRunner, known_metrics_for, require_outcome_sources
from ax_rho.data.batches import KEY
from ax_rho.errors import FetchError

Transaction = Callable[..., AbstractContextManager[None]]


class RecordingOrchestrator(Orchestrator):
    """Takes each step in a transaction of a client. Only delivery and waiting are outside one.

    A trial is committed as a candidate, then run, then committed as running. So after a crash
    the next run finds the candidate, and delivers the same assignment.
    """

    def __init__(
        self,
        client: Client,
        transaction: Transaction,
        parallelism: int,
        tolerated_trial_failure_rate: float,
        seconds_between_polls: int,
    ) -> None:
        self._transaction, experiment = transaction, client._experiment
        has_units = isinstance(experiment.runner, UnitRunner)
        options = OrchestratorOptions(
            trial_type=TrialType.BATCH_TRIAL if has_units else TrialType.TRIAL,
            max_pending_trials=parallelism,
            tolerated_trial_failure_rate=tolerated_trial_failure_rate,
            init_seconds_between_polls=seconds_between_polls,
            min_seconds_before_poll=min(1, seconds_between_polls),
            enforce_immutable_search_space_and_opt_config=False,
        )
        with transaction():
            if has_units:
                client.configure_metrics(known_metrics_for(experiment))  # type: ignore[arg-type]
            require_outcome_sources(experiment)
            super().__init__(experiment, client._generation_strategy_or_choose(), options)

    def _prepare_trials(self, max_new_trials: int) -> tuple[list[BaseTrial], list[BaseTrial]]:
        # A candidate from an earlier run may since have been delivered by another process.
        with self._transaction(claim=bool(self.candidate_trials)):
            existing, new = super()._prepare_trials(max_new_trials)
            if isinstance(runner := self.runner, UnitRunner):
                for trial in (*existing, *new):
                    runner.attach_units(trial)
        return existing, new

    def run_trials(self, *args: Any, **kwargs: Any) -> dict[int, dict[str, Any]]:
        metadata = super().run_trials(*args, **kwargs)
        # Not inside Ax's retries, nor undone on failure: the trials have run, whatever comes.
        with self._transaction():
            return metadata

    def poll_and_process_results(self, poll_all_trial_statuses: bool = False) -> bool:
        self._sleep_if_too_early_to_poll()
        with self._transaction():
            return super().poll_and_process_results(poll_all_trial_statuses)

    def _fetch_and_process_trials_data_results(self, trial_indices: Iterable[int]) -> Any:
        """Raise where Ax would abandon a batch, or complete it without data. That undoes both."""
        trials = self.experiment.get_trials_by_indices(trial_indices)
        finished = [t.index for t in trials if KEY in t.run_metadata and t.status.is_completed]
        results = super()._fetch_and_process_trials_data_results(trial_indices)
        for index in finished:
            if index not in results:
                raise FetchError(f"No outcomes could be fetched for trial {index}; see Ax's log.")
            for name, result in results[index].items():
                if (error := result.err) is not None:
                    message = f"Could not fetch {name!r} for trial {index}: {error.message}"
                    raise FetchError(message) from error.exception
        return results
