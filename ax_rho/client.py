"""`BatchClient`: Ax's `Client` with verbs for batches of people."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, Literal, Self

import pandas as pd
from ax.analysis.analysis import Analysis, display_cards
from ax.api.client import Client
from ax.api.configs import StorageConfig
from ax.api.types import TOutcome, TParameterization
from ax.core.analysis_card import AnalysisCardBase
from ax.core.experiment import Experiment
from ax.exceptions.core import UnsupportedError
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.analysis.cards import compute_cards
from ax_rho.analysis.effects import effects_table
from ax_rho.analysis.export.write import export_recommendation
from ax_rho.analysis.flat_log import trial_summary, whole_log, write_log
from ax_rho.analysis.gain_curve import GainCurve, gain_curve
from ax_rho.analysis.person_effects import arm_model, person_effects
from ax_rho.analysis.policy_value import PolicyValue, Rule, policy_value
from ax_rho.analysis.report.page import render_report
from ax_rho.analysis.scope import limited
from ax_rho.analysis.stopping import StoppingSummary, stopping_summary
from ax_rho.analysis.tradeoff import tradeoff
from ax_rho.analysis.winner import winner_row
from ax_rho.ax_bridge import catalogue
from ax_rho.ax_bridge import definitions as derived
from ax_rho.ax_bridge.log_trials import attach_log
from ax_rho.ax_bridge.node import arms_after, note_strategy, start_batch
from ax_rho.ax_bridge.orchestrator import RecordingOrchestrator
from ax_rho.ax_bridge.private import (
    experiment_of,
    own_properties,
    snapshot_of,
    stored_properties,
    strategy_of,
)
from ax_rho.ax_bridge.runner import as_delivered
from ax_rho.ax_bridge.storage.store import (
    Arguments,
    Result,
    Store,
    Verb,
    atomic,
    one_call_at_a_time,
)
from ax_rho.batch import assign, read_back, revision
from ax_rho.batch import outcomes as outcome_steps
from ax_rho.batch.assign import UnitTable
from ax_rho.batch.attach import upload
from ax_rho.batch.open_batch import add_part
from ax_rho.batch.outcomes import Missing
from ax_rho.batch.partitioned import merge as partitioned_outcomes
from ax_rho.batch.partitioned.recommendations import recommend_lazily
from ax_rho.batch.partitioned.units import PartitionedUnits
from ax_rho.batch.policy import BatchPolicy, with_rare_labels
from ax_rho.batch.retries import retried
from ax_rho.batch.revision import for_trials_without_units
from ax_rho.data.batches import Batch, batches_of
from ax_rho.data.goals import Goals
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import parquet
from ax_rho.data.tables.derived import Capped, Ratio
from ax_rho.data.workers import is_dask
from ax_rho.decision.frontier import pareto_frontier
from ax_rho.decision.recommend import best_arms_table, best_parameterization, recommend
from ax_rho.errors import InputError
from ax_rho.files import replacing
from ax_rho.inference.layouts import PoolsOption
from ax_rho.models.as_botorch import ArmModel

RAW_MEANS = "Raw means mislead after adaptive assignment; use the model, or estimate_effects."


def _revising(verb: Verb[Arguments, Result]) -> Verb[Arguments, Result]:
    @wraps(verb)
    def checked(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self._revision():
            return verb(self, *args, **kwargs)

    return checked


@one_call_at_a_time(except_for="run_trials")
class BatchClient(Client):
    """Runs an experiment in batches of units. A call that fails changes nothing.

    It is Ax's `Client`, so Ax's verbs work too, and threads may share it. In the examples of its
    methods, `client` has run three batches of `people` over the e-mails "none" (the status quo),
    "short" and "long", where "long" does best on the metric "visit". `two_objectives` is the same
    run under the objective "visit, -complaint", and more visits come with more complaints.

    Args:
        storage_config: A SQLite or PostgreSQL database. A call then returns only once its change
            is committed, and raises `ConflictError` if another client wrote first.
        random_seed: Fixes every draw. By default a fresh one. It is kept with the experiment.

    Example:
        >>> fresh = BatchClient(random_seed=0)
        >>> fresh.configure_experiment(parameters=[email])
        >>> fresh.configure_optimization(objective="visit")
        >>> fresh.set_generation_strategy(rho_strategy(batches=4, features=["age"]))
        >>> len(fresh.get_next_batch(people))
        600
    """

    def __init__(
        self, storage_config: StorageConfig | None = None, random_seed: int | None = None
    ) -> None:
        # Ax is not told of the database, which turns its own piecemeal saves off.
        super().__init__(random_seed=None if random_seed is None else operator.index(random_seed))
        self._store = Store(self, storage_config)

    @property
    def experiment(self) -> Experiment:
        """The Ax experiment, which is the whole state."""
        if (experiment := experiment_of(self)) is None:
            raise InputError("There is no experiment yet; call configure_experiment first.")
        return experiment

    def _snapshot(self) -> Snapshot:
        return snapshot_of(self.experiment)

    def _transaction(self) -> AbstractContextManager[None]:
        return self._store.transaction()

    def _to_json_snapshot(self) -> dict[str, Any]:
        return self._store.as_json()

    @contextmanager
    def _revision(self) -> Iterator[None]:
        """A transaction that is undone if it would leave the experiment unable to answer."""
        with self._transaction():
            yield
            if batches_of(self.experiment) or stored_properties(self.experiment).get("retired"):
                revision.require_answerable(self._snapshot())

    # Ax's own verbs, made whole or not at all

    configure_experiment = atomic(Client.configure_experiment)
    configure_optimization = _revising(Client.configure_optimization)
    configure_generation_strategy = atomic(Client.configure_generation_strategy)
    configure_runner = atomic(Client.configure_runner)
    configure_metrics = atomic(Client.configure_metrics)
    configure_tracking_metrics = _revising(Client.configure_tracking_metrics)
    set_experiment = atomic(Client.set_experiment)
    set_optimization_config = _revising(Client.set_optimization_config)
    get_next_trials = atomic(Client.get_next_trials)
    complete_trial = atomic(for_trials_without_units(Client.complete_trial))
    attach_data = atomic(for_trials_without_units(Client.attach_data))
    attach_trial = atomic(Client.attach_trial)
    attach_baseline = atomic(Client.attach_baseline)
    mark_trial_early_stopped = atomic(for_trials_without_units(Client.mark_trial_early_stopped))

    # Setting up

    def configure_experiment_from_arms(
        self, table: pd.DataFrame, *, id_column: str | None = None, name: str | None = None
    ) -> None:
        """Make each row of a table an arm, in place of `configure_experiment`.

        Args:
            table: The arms. Columns besides the id are attributes or known metrics.
            id_column: By default a column named arm, arm_id, id or name; or else the first text
                column without repeats; or else the row number, as the parameter `arm`.
            name: The experiment's name.

        Raises:
            InputError: If an id is missing or repeated, or there are too few or too many rows.

        Example:
            >>> shop = BatchClient()
            >>> products = pd.DataFrame({"sku": ["a", "b"], "price": [5, 9]})
            >>> shop.configure_experiment_from_arms(products)
            >>> list(shop.experiment.parameters)
            ['sku']
        """
        if experiment_of(self) is not None:
            raise UnsupportedError("The experiment is already configured; use a new client.")
        self.set_experiment(catalogue.catalogue_experiment(table, id_column, name))

    def set_status_quo(self, parameters: TParameterization, arm_name: str = "status_quo") -> None:
        """Name the control: the arm that `baseline` and `control_share` refer to. Makes no trial.

        Args:
            parameters: The arm's value for each parameter.
            arm_name: Its name, unless it has one already.

        Example:
            >>> fresh = BatchClient()
            >>> fresh.configure_experiment(parameters=[email])
            >>> fresh.set_status_quo({"email": "none"})
        """
        with self._revision():
            catalogue.set_status_quo(self.experiment, parameters, arm_name)

    def configure_ratio(self, name: str, *, numerator: str, denominator: str) -> None:
        """Define a metric as one metric's mean over another's, such as revenue per order.

        It is reported by the delta method, and can be the objective or be constrained.

        Args:
            name: The new metric. You attach its two parts, and never the ratio itself.
            numerator: A metric; one that is not tracked yet is added.
            denominator: The same. For the mean among those who bought, a 0/1 metric.

        Raises:
            InputError: If `name` has outcomes of its own, or a part is a ratio or a known cost.

        Example:
            >>> client.configure_ratio("order_value", numerator="revenue", denominator="orders")
            >>> client.configure_optimization(objective="order_value")
        """
        self._define(name, Ratio(numerator, denominator))

    def configure_cap(
        self, name: str, *, metric: str, at: float | None = None, quantile: float | None = None
    ) -> None:
        """Define a metric as another whose largest values are lowered to one cap for all arms.

        Args:
            name: The new metric.
            metric: The one to cap; if it is not tracked yet, it is added.
            at: The cap.
            quantile: In place of `at`, and by default 0.99: that quantile of all the positive
                outcomes so far, rounded up to two significant digits.

        Raises:
            InputError: If `name` has outcomes of its own, or the cap is not valid.

        Example:
            >>> client.configure_cap("revenue_capped", metric="revenue", at=500)
        """
        self._define(name, derived.capped(metric, at, quantile))

    def _define(self, name: str, metric: Ratio | Capped) -> None:
        with self._transaction():
            stands_for_it = derived.define(self.experiment, name, metric)
            new = [n for n in (*metric.inputs, name) if n not in self.experiment.metrics]
            self.configure_tracking_metrics(new)
            self.configure_metrics([stands_for_it])  # type: ignore[list-item]
            derived.summarise_so_far(self.experiment)

    def set_generation_strategy(self, generation_strategy: GenerationStrategy) -> None:
        """Choose the strategy. In mid-run, this revises the horizon, the forecast or the limits.

        Args:
            generation_strategy: One of ours, one of Ax's, or a mix of their nodes.

        Raises:
            InputError: If the strategy does not fit the experiment, such as by dropping a feature.

        Example:
            >>> client.set_generation_strategy(rho_strategy(batches=8, features=["age"]))
        """
        with self._revision():
            super().set_generation_strategy(generation_strategy)
            if (ours := note_strategy(self.experiment, generation_strategy)) is not None:
                new = Goals.metrics_in(ours.settings.constraints) - set(self.experiment.metrics)
                if new and self.experiment.optimization_config:
                    self.configure_tracking_metrics(sorted(new))
                revision.encode_new_features(self._snapshot())
                revision.apply_strategy(self._snapshot())

    def store_rows_in(self, location: str | os.PathLike[str]) -> None:
        """Keep unit rows as Parquet files, not in the experiment. Rows so far are copied there.

        Args:
            location: A folder or an fsspec URL. It is saved with the experiment.

        Example:
            >>> client.store_rows_in("rows")
        """
        with self._transaction():
            folder = own_properties(self.experiment)["rows"] = parquet.folder_url(location)
            for batch in batches_of(self.experiment):
                batch.updated(pieces=[part.copied_to(folder) for part in batch.parts])

    def add_arms(self, table: catalogue.NewArms) -> None:
        """Offer new arms from the next batch on.

        Args:
            table: A column for each parameter that has new values; or a list of dicts, or of
                values of the only parameter.

        Raises:
            InputError: If an arm is outside the search space, or was retired.

        Example:
            >>> client.add_arms(["video"])
        """
        with self._revision():
            catalogue.add_arms(self.experiment, table)

    def retire_arms(self, *arms: ArmSelector | Sequence[ArmSelector]) -> None:
        """Stop assigning and recommending arms. Their outcomes stay in the results and the model.

        Args:
            arms: Each is an arm's name, the value of its only parameter, or "size=2, colour=red";
                or a list of such.

        Raises:
            InputError: If no arm matches, none would be left, or a limit needs the status quo.

        Example:
            >>> client.retire_arms("short")
        """
        with self._revision():
            catalogue.retire_arms(self.experiment, arms)

    # Running

    def get_next_batch(
        self,
        units: pd.DataFrame,
        *,
        key: str | None = None,
        keep: Sequence[str] = (),
        expected_units: int | None = None,
    ) -> pd.DataFrame:
        """Assign an arm to each unit, as one batch trial.

        Args:
            units: `unit_id` and the columns that the strategy names. Others are not stored.
                For a Dask DataFrame, the result is a lazy one; see `store_rows_in`.
            key: A name for this batch. A retry with it returns the same assignment.
            keep: Further columns to store, for results by group.
            expected_units: The size of the whole batch, if the rest will come by `add_units`.

        Returns:
            `unit_id`, `trial_index`, `arm_name`, each parameter and `propensity`, row for row.

        Raises:
            InputError: If the table is at fault; the message names the column and row.
            InfeasibleLimits: If the limits cannot be met together.
            OptimizationComplete: If all of the strategy's batches have been run.

        Example:
            >>> list(client.get_next_batch(new_people))
            ['unit_id', 'trial_index', 'arm_name', 'email', 'propensity']
        """
        if strategy_of(self) is None:
            raise InputError("There is no strategy yet; call set_generation_strategy first.")
        snapshot = self._snapshot()
        if is_dask(units):
            return self._next_partitioned(snapshot, units, key, keep, expected_units)
        table = UnitTable.of(snapshot, units, keep, expected_units)
        if key is not None and (earlier := retried(snapshot, key, table)) is not None:
            return earlier
        with self._transaction():
            batch = assign.keyed(self._start_batch(snapshot, table), key)
        return assign.as_handed_over(arms_after(snapshot, batch.trial), batch.parts[0], table)

    def _next_partitioned(
        self,
        snapshot: Snapshot,
        units: Any,
        key: str | None,
        keep: Sequence[str],
        expected: int | None,
    ) -> Any:
        table = PartitionedUnits.of(snapshot, units, keep)
        if not (parts := table.retried(snapshot, key)):
            with self._transaction():
                # The sample's own draw is dropped: only its policy is kept.
                batch = self._start_batch(snapshot, table.sample(snapshot, expected))
                drawn = table.drawn(self._snapshot(), batch, key)
                parts = batch.updated(
                    pieces=drawn,
                    accepting_units=expected is not None,
                    unprotected_share=assign.unprotected_units(drawn) / table.survey.n_rows,
                ).parts
        return table.assigned(self._snapshot(), parts)

    def _start_batch(self, snapshot: Snapshot, units: UnitTable) -> Batch:
        if outcome_steps.stop_accepting_units(snapshot):
            snapshot = self._snapshot()
        strategy = strategy_of(self)
        assert strategy is not None
        return start_batch(strategy, snapshot, units)

    def add_units(
        self, units: pd.DataFrame, *, key: str | None = None, keep: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Assign more units in the latest batch, under its policy and within its limits.

        Args:
            units: As for `get_next_batch`.
            key: A name for these units. A retry with it returns the same assignment.
            keep: Further columns to store.

        Returns:
            Their assignment, as `get_next_batch` gives it.

        Raises:
            InputError: If the batch is no longer open, or already holds one of the units.

        Example:
            >>> first = client.get_next_batch(new_people[:100], expected_units=600)
            >>> len(client.add_units(new_people[100:]))
            500
        """
        snapshot = self._snapshot()
        table, batch = UnitTable.of(snapshot, units, keep), snapshot.batch()
        if key is not None and (earlier := retried(snapshot, key, table)) is not None:
            return earlier
        with self._transaction():
            batch = assign.keyed(add_part(snapshot, batch, table), key)
        return assign.as_handed_over(snapshot.arms, batch.parts[-1], table)

    def attach_outcomes(
        self,
        outcomes: pd.DataFrame,
        *,
        correct: bool = False,
        combine: Literal["sum"] | None = None,
        unknown_ids: Literal["error", "skip"] = "error",
    ) -> pd.Series:
        """Record outcomes, in any order and any number of calls. An empty cell is not yet known.

        A batch's outcomes of a metric count once all of them are in, or after `close_batch`.

        Args:
            outcomes: `unit_id` and a column for each metric at hand; `trial_index` too
                where an id is in more than one batch.
            correct: Let a new value replace a different one that was attached before.
            combine: "sum" adds up a unit's rows in this table, as when each row is an order.
            unknown_ids: "skip" passes over the rows of people outside the experiment.

        Returns:
            The numbers of rows `attached` and `skipped`.

        Raises:
            InputError: If an id is unknown or repeated, no id is known, a row names another arm
                than the one assigned, or a value differs from an earlier one.

        Example:
            >>> batch = client.get_next_batch(new_people)
            >>> client.attach_outcomes(batch.assign(visit=batch["email"] == "long")).to_dict()
            {'attached': 600, 'skipped': 0}
        """
        with self._transaction():
            snapshot, how = self._snapshot(), upload.Upload(correct, combine, unknown_ids)
            spread = is_dask(outcomes) or any(batch.partitioned for batch in snapshot.all_batches)
            merge = (partitioned_outcomes if spread else upload).merge_outcomes
            batches, counts = merge(snapshot, outcomes, how)
            for batch in batches:
                outcome_steps.publish(snapshot, as_delivered(batch))
        return counts

    def close_batch(
        self,
        trial_index: int | None = None,
        *,
        missing: Missing | Mapping[str, Missing] | None = None,
    ) -> None:
        """Complete a batch without waiting for more units or outcomes.

        Args:
            trial_index: The batch; by default the latest.
            missing: What an absent outcome means: "zero", as in a log of converters only, or
                "unknown", which leaves the unit out. Give one for all metrics or one for each;
                a metric that is given "wait" stays open.

        Raises:
            InputError: If outcomes are absent and `missing` does not say what that means.

        Example:
            >>> batch = client.get_next_batch(new_people)
            >>> counts = client.attach_outcomes(batch[:40].assign(visit=1))
            >>> client.close_batch(missing="zero")
        """
        with self._transaction():
            snapshot = self._snapshot()
            outcome_steps.close(snapshot, as_delivered(snapshot.batch(trial_index)), missing)

    def run_trials(
        self,
        max_trials: int,
        parallelism: int = 1,
        tolerated_trial_failure_rate: float = 0.5,
        initial_seconds_between_polls: int = 1,
    ) -> None:
        """Run batches through the `UnitRunner`, and fetch their outcomes from each `UnitMetric`.

        Each assignment is stored before it is delivered. After an error or a crash, call this
        again: it goes on where it stopped, and gives nobody a second arm.

        Args:
            max_trials: The most batches to run. It stops earlier at the strategy's horizon.
            parallelism: The most that may be running at once.
            tolerated_trial_failure_rate: The share of trials that the runner may report as failed.
            initial_seconds_between_polls: The first wait for a batch to finish; later ones grow.

        Raises:
            InputError: If nothing can fetch one of the metrics.
            FetchError: If outcomes could not be fetched. Their batch stays running.

        Example:
            >>> class Mailer(UnitRunner):
            ...     def get_units(self, batch_number):
            ...         return new_people
            ...     def deliver(self, trial, assignment):
            ...         print(f"Sent {len(assignment)} e-mails.")
            >>> class Visits(UnitMetric):
            ...     def get_outcomes(self, trial, assignment):
            ...         return assignment.assign(visit=assignment["email"] == "long")
            >>> client.configure_runner(Mailer())
            >>> client.configure_metrics([Visits("visit")])
            >>> client.run_trials(1, initial_seconds_between_polls=0)
            Sent 600 e-mails.
        """
        options = parallelism, tolerated_trial_failure_rate, initial_seconds_between_polls
        RecordingOrchestrator(self, self._store.transaction, *options).run_n_trials(max_trials)

    # Saving and loading

    def save_to_json_file(
        self, filepath: str | os.PathLike[str] = "ax_client_snapshot.json"
    ) -> None:
        """Save everything to one file. If that fails, a file already there stays as it was.

        Args:
            filepath: Where to write.

        Raises:
            ConflictError: If the file has changed since this client loaded or saved it.

        Example:
            >>> client.save_to_json_file("spring.json")
        """
        self._store.save_file(filepath)

    @classmethod
    def load_from_json_file(
        cls,
        filepath: str | os.PathLike[str] = "ax_client_snapshot.json",
        storage_config: StorageConfig | None = None,
    ) -> Self:
        """Resume from a file.

        Args:
            filepath: What `save_to_json_file` wrote.
            storage_config: A database to copy the experiment to, and to write from then on.

        Returns:
            A client that goes on exactly as the saved one would have.

        Raises:
            DamagedStateError: If the file or its rows cannot be read in full.
            NewerFormatError: If a later release wrote it.

        Example:
            >>> client.save_to_json_file("spring.json")
            >>> len(BatchClient.load_from_json_file("spring.json").get_plans())
            3
        """
        client = cls(storage_config=storage_config)
        client._store.load_file(filepath)
        return client

    @classmethod
    def load_from_database(
        cls, experiment_name: str, storage_config: StorageConfig | None = None
    ) -> Self:
        """Resume from a database. Loading writes nothing, so it never disturbs a running job.

        Args:
            experiment_name: The `name` that the experiment was configured with.
            storage_config: The database.

        Returns:
            A client that goes on exactly as the last one to write would have.

        Raises:
            ExperimentNotFoundError: If there is no such database or experiment.
            DamagedStateError: If it cannot be read in full.
            NewerFormatError: If a later release wrote it.

        Example:
            >>> from ax.api.configs import StorageConfig
            >>> storage = StorageConfig(url="sqlite:///experiments.db")
            >>> BatchClient(storage).configure_experiment(parameters=[email], name="spring")
            >>> BatchClient.load_from_database("spring", storage).experiment.name
            'spring'
        """
        client = cls(storage_config=storage_config)
        client._store.load_database(experiment_name)
        return client

    def attach_log(
        self,
        table: pd.DataFrame,
        *,
        fixed_shares: bool = False,
        probabilities: Mapping[ArmSelector, str] | None = None,
        missing: Missing | Mapping[str, Missing] | None = None,
        keep: Sequence[str] | None = None,
        cluster: str | None = None,
        strata: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Take in an experiment that was run elsewhere. Each of its batches becomes a trial.

        Every result can then be read, and the run can go on under any strategy. A batch that
        was attached before is not attached again.

        Args:
            table: A row for each unit: the parameters, features and metrics, and `propensity`,
                the probability of the arm that it got. `unit_id`, and `batch` or `trial_index`,
                are optional. `get_log` gives such a table.
            fixed_shares: Declare, in place of `propensity`, that everyone in a batch, or in a
                stratum of it, was randomised with the same shares.
            probabilities: For each arm, the column with every unit's probability of it, if known.
            missing: What an empty outcome means, as in `close_batch`. By default a batch in
                which over 1% are empty waits for them.
            keep: The columns to store besides those that the strategy names; by default all.
            cluster: The column whose groups were randomised whole; by default the strategy's.
            strata: The columns within whose groups units were randomised; by default the
                strategy's. Neither this nor `cluster` binds later batches.

        Returns:
            For each `batch`, its `trial_index`, `n_units`, and a `warning` if its propensities
            contradict the numbers of units on its arms.

        Raises:
            InputError: If the table is at fault; the message names the column and row.

        Example:
            >>> fresh = BatchClient()
            >>> fresh.configure_experiment(parameters=[email])
            >>> fresh.configure_optimization(objective="visit")
            >>> fresh.attach_log(client.get_log())["n_units"].tolist()
            [600, 600, 600]
        """
        with self._revision():
            return attach_log(
                self.experiment,
                table,
                fixed_shares=fixed_shares,
                probabilities=probabilities or {},
                missing=missing,
                keep=keep,
                cluster=cluster,
                strata=strata,
            )

    def mark_trial_failed(self, trial_index: int, failed_reason: str | None = None) -> None:
        """Take a batch out of the model, the results and the horizon, even a complete one.

        Its people count as treated: its costs stay spent, and under `sticky` they keep their arms.

        Args:
            trial_index: The batch.
            failed_reason: Kept on the trial.

        Raises:
            InputError: If there is no such trial.

        Example:
            >>> client.mark_trial_failed(2, "the tracking pixel was down")
        """
        with self._transaction():
            revision.discard(self.experiment, trial_index, failed_reason, failed=True)

    def mark_trial_abandoned(self, trial_index: int) -> None:
        """As `mark_trial_failed`, but under `sticky` the batch's people are free to get any arm.

        Args:
            trial_index: The batch.

        Raises:
            InputError: If there is no such trial.

        Example:
            >>> client.mark_trial_abandoned(2)
        """
        with self._transaction():
            revision.discard(self.experiment, trial_index, None, failed=False)

    # Reading back

    def get_assignments(self, trial_index: int | None = None) -> pd.DataFrame:
        """Who got which arm.

        Args:
            trial_index: One batch; by default all.

        Returns:
            What `get_next_batch` and `add_units` returned, as one table.

        Example:
            >>> len(client.get_assignments(0))
            600
        """
        return read_back.assignments(self._snapshot(), trial_index)

    def get_probabilities(self, trial_index: int | None = None) -> pd.DataFrame:
        """Each unit's logged probability of every arm.

        Args:
            trial_index: One batch; by default all.

        Returns:
            A column for each arm name, indexed by `trial_index` and `unit_id`.

        Example:
            >>> client.get_probabilities(0).iloc[0].round(2).tolist()
            [0.33, 0.33, 0.33]
        """
        return read_back.probabilities(self._snapshot(), trial_index)

    def get_plans(self) -> pd.DataFrame:
        """How each batch was planned.

        Returns:
            A row for each batch: its size, the plan's value, why planning stopped, and its floor.

        Example:
            >>> client.get_plans()["stop_reason"][0]
            'no evidence yet'
        """
        return read_back.plans(self._snapshot())

    def get_policy(self, trial_index: int | None = None) -> BatchPolicy:
        """The exploring policy that a batch was drawn from, to apply to other people.

        Args:
            trial_index: The batch; by default the latest.

        Returns:
            The policy, which needs no experiment.

        Example:
            >>> client.get_policy().probabilities(new_people).shape
            (600, 3)
        """
        snapshot = self._snapshot()
        batch = snapshot.batch(trial_index)
        return with_rare_labels(assign.stored_policy(snapshot, batch), snapshot, batch)

    def export_policy(
        self, filepath: str | os.PathLike[str], trial_index: int | None = None
    ) -> None:
        """Write `get_policy` to a JSON file, which `BatchPolicy.load` reads.

        This policy explores. To deploy the result, use `export_recommendation`.

        Args:
            filepath: Where to write. A file already there is replaced in one step.
            trial_index: The batch; by default the latest.

        Example:
            >>> client.export_policy("policy.json")
        """
        self.get_policy(trial_index).save(filepath)

    # Deciding

    def recommend(
        self, people: pd.DataFrame, *, weights: Mapping[str, float] | None = None
    ) -> pd.DataFrame:
        """The best arm for each person, within eligibility and the outcome constraints.

        Args:
            people: The strategy's features, and any columns that its limits name. With its
                `cluster` column, the people of a cluster get one arm.
            weights: With several objectives, what a unit of each is worth, as in
                `{"margin": 1, "retention": 40}`. Their thresholds are then kept as constraints.

        Returns:
            Row for row: `unit_id` if it was given, `arm_name`, each parameter, and the `mean` and
            `sem` of the objective for that person on that arm. If nothing is shown to keep a
            guardrail, everyone gets the status quo, with a warning.

        Raises:
            DataRequiredError: If no outcome of the objective counts yet.
            InfeasibleLimits: If no choice is known to meet the constraints.

        Example:
            >>> client.recommend(new_people)["email"].mode()[0]
            'long'
        """
        snapshot = self._snapshot().weighted(weights)
        return (recommend_lazily if is_dask(people) else recommend)(snapshot, people)

    def export_recommendation(
        self,
        filepath: str | os.PathLike[str],
        *,
        people: pd.DataFrame | None = None,
        tree_depth: int | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """Write the policy behind `recommend`, to deploy without this package.

        Args:
            filepath: A name that ends in ".onnx" gives the whole policy, for onnxruntime: an input
                for each feature, eligibility and cost column, and the output `arm_name`. With
                ".sql" it is a shallow tree, as a `CASE` expression that gives `arm_name`.
            people: Those on whom outcome constraints are priced, or a tree is grown. By default
                they are the units enrolled; for constraints, the strategy's `target` comes first.
            tree_depth: For SQL, the most conditions on the way to an arm; by default 2.
            weights: With several objectives, as in `recommend`.

        Raises:
            DataRequiredError: If there is no outcome yet.
            InfeasibleLimits: If no rule without a random draw meets the outcome constraints.
            InputError: If the file would split a cluster; if a tree would have to keep outcome
                constraints or read a duration; or if a model of your own cannot be traced.

        Example:
            >>> client.export_recommendation("policy.onnx")
            >>> client.export_recommendation("policy.sql", tree_depth=1)
        """
        export_recommendation(self._snapshot().weighted(weights), filepath, people, tree_depth)

    def get_best_arms(self, k: int | None = None) -> pd.DataFrame:
        """The best arms for everyone, among those that meet the constraints.

        Args:
            k: How many; by default the strategy's `best_k`.

        Returns:
            Best first: `arm_name`, each parameter, and the objective's `mean` and `sem`.

        Raises:
            DataRequiredError: If no outcome of the objective counts yet.

        Example:
            >>> client.get_best_arms(2)["email"].tolist()
            ['long', 'short']
        """
        return best_arms_table(self._snapshot(), k)

    def get_best_parameterization(
        self, use_model_predictions: bool = True
    ) -> tuple[TParameterization, TOutcome, int, str]:
        """The arm that is expected to be best from now on, even if its lead is small.

        `get_stopping_summary().verdict` says whether it stands out.

        Args:
            use_model_predictions: Ax's argument. It must stay true.

        Returns:
            Its parameters; each metric's (mean, sem); the last trial that holds it, or -1 if
            none does; and its name.

        Raises:
            DataRequiredError: If no outcome of the objective counts yet.

        Example:
            >>> client.get_best_parameterization()[0]
            {'email': 'long'}
        """
        if not use_model_predictions:
            raise UnsupportedError(RAW_MEANS)
        return best_parameterization(self._snapshot())

    def get_pareto_frontier(
        self, use_model_predictions: bool = True
    ) -> list[tuple[TParameterization, TOutcome, int, str]]:
        """With several objectives, the arms that no other is expected to beat in all of them.

        Each keeps the constraints, and is expected to reach the objectives' thresholds.

        Args:
            use_model_predictions: Ax's argument. It must stay true.

        Returns:
            Each arm as `get_best_parameterization` gives one, from the best in the first objective.

        Raises:
            DataRequiredError: If no unit has outcomes of all the objectives yet.
            UnsupportedError: If there is only one objective.

        Example:
            >>> [arm["email"] for arm, *_ in two_objectives.get_pareto_frontier()]
            ['long', 'short', 'none']
        """
        if not use_model_predictions:
            raise UnsupportedError(RAW_MEANS)
        return pareto_frontier(self._snapshot())

    def get_model(self, metric: str | None = None) -> ArmModel:
        """The belief behind `recommend`, as a BoTorch `Model`.

        Args:
            metric: By default the objective.

        Returns:
            A model whose `inputs` turns a table of people into its points.

        Raises:
            InputError: If the metric is not one that is observed.

        Example:
            >>> model = client.get_model()
            >>> tuple(model.posterior(model.inputs(new_people)).mean.shape)
            (600, 3, 1)
        """
        return arm_model(self._snapshot(), metric)

    # Results

    def estimate_effects(
        self,
        *,
        metrics: Sequence[str] | None = None,
        reference: ArmSelector | None = None,
        by: str | Sequence[str] | None = None,
        factors: str | Sequence[str] | None = None,
        pools: PoolsOption | None = None,
        cost: str | None = None,
        level: float = 0.95,
        always_valid: bool = False,
        last_batches: int | None = None,
        live_only: bool = False,
    ) -> pd.DataFrame:
        """Each arm's mean had every unit enrolled got it, and its difference from a reference arm.

        The intervals hold under adaptive assignment, drift and a wrong outcome model.

        Args:
            metrics: By default the objective and every metric with unit outcomes.
            reference: By default the status quo, or else the first arm.
            by: Features, or columns stored with `keep=`; each group of units gets its own rows.
                A number with many values is cut into four bands.
            factors: Parameters or arms' attributes whose levels get a row each, in place of arms.
            pools: Sets of arms that get a row each, such as `{"any": ["short", "long"]}`.
            cost: The metric to price extra outcomes in; by default one that is known in advance.
            level: The share of intervals that hold.
            always_valid: Widen the intervals so that they hold when read after every batch.
            last_batches: Read only so many of the latest batches that have outcomes.
            live_only: Leave out retired arms, other than the reference.

        Returns:
            A row for each arm and metric, with its mean, difference, lift and p-values;
            docs/results.md has the columns. Where `status` is not "ok", it says what is amiss.

        Raises:
            InputError: If no outcome counts yet, or a name is unknown.

        Example:
            >>> effects = client.estimate_effects().set_index("email")
            >>> bool(effects.loc["long", "difference_low"] > 0)
            True
        """
        return effects_table(
            limited(self._snapshot(), last_batches, live_only),
            metrics=metrics,
            reference=reference,
            by=by,
            factors=factors,
            pools=pools,
            cost=cost,
            level=level,
            always_valid=always_valid,
        )

    def estimate_winner(
        self, *, reference: ArmSelector | None = None, level: float = 0.95
    ) -> pd.Series:
        """The effect of `get_best_parameterization`'s arm, less the luck that made it the best.

        Args:
            reference: By default the status quo, or else the first arm.
            level: The share of intervals that hold, and the chance at which an arm stands out.

        Returns:
            A row as in `estimate_effects`, with `probability_best`, `stands_out`,
            `run_leader_arm_name`, and a `verdict` in words.

        Raises:
            InputError: If no arm has enough data for an interval.

        Example:
            >>> client.estimate_winner()["email"]
            'long'
        """
        return winner_row(self._snapshot(), reference=reference, level=level)

    def estimate_policy_value(
        self,
        rule: Rule | None = None,
        *,
        tree_depth: int | None = None,
        trial_indices: Sequence[int] | None = None,
        level: float = 0.95,
        weights: Mapping[str, float] | None = None,
    ) -> PolicyValue:
        """Each metric under a policy, against the best single arm and the status quo.

        People score the policy and the arm that earlier people's data would have recommended.

        Args:
            rule: A function from a table of units to an arm for each, to score in place of the
                recommended policy. It must not have been fitted to the batches scored.
            tree_depth: Also score a decision tree of this depth that stands in for the policy.
            trial_indices: The batches to score; by default all.
            level: The share of intervals that hold.
            weights: With several objectives, as in `recommend`.

        Returns:
            The objective's table, that of all metrics, and whether personalising helps.

        Raises:
            InputError: If it is too early, or `rule` picks an arm that had probability 0.

        Example:
            >>> client.estimate_policy_value().helps
            False
        """
        snapshot = self._snapshot().weighted(weights)
        return policy_value(
            snapshot, rule, tree_depth=tree_depth, trial_indices=trial_indices, level=level
        )

    def estimate_tradeoff(
        self, weights: Sequence[Mapping[str, float]] | None = None, *, level: float = 0.95
    ) -> pd.DataFrame:
        """With several objectives, what `recommend` would achieve in each as their weights vary.

        Every policy is scored on people who had no part in choosing it.

        Args:
            weights: The weightings to score, each as `recommend` takes it. By default a spread.
            level: The share of intervals that hold.

        Returns:
            A row for each weighting, and one for the status quo: each objective's `_weight`, its
            mean with `_low` and `_high`, and whether the row is `on_frontier`.

        Raises:
            InputError: If it is too early, or there are no units to hold out.
            UnsupportedError: If there is only one objective.

        Example:
            >>> two_objectives.estimate_tradeoff([{"visit": 1}])["visit"].round(1).tolist()
            [0.6, 0.1]
        """
        return tradeoff(self._snapshot(), weights, level)

    def predict_effects(
        self,
        people: pd.DataFrame,
        *,
        metric: str | None = None,
        reference: ArmSelector | None = None,
    ) -> pd.DataFrame:
        """What the model expects each arm to change for each person, against a reference arm.

        Args:
            people: The strategy's features. A Dask table gives a lazy Dask table.
            metric: By default the objective.
            reference: By default the status quo, or else the first arm.

        Returns:
            A row for each person and each other arm in use, under the person's index: `unit_id`
            if it was given, `arm_name`, each parameter, the `effect` and its `sem`.

        Raises:
            DataRequiredError: If no outcome of the metric counts yet.
            InputError: If a feature is lacking, or a name is unknown.

        Example:
            >>> client.predict_effects(new_people).groupby("email")["effect"].mean().idxmax()
            'long'
        """
        return person_effects(self._snapshot(), people, metric, reference)

    def estimate_gain_curve(
        self,
        *,
        cost: str | None = None,
        at: Sequence[float] | None = None,
        reference: ArmSelector | None = None,
        level: float = 0.95,
    ) -> GainCurve:
        """What treating those who respond most would earn, at each share treated or budget.

        Each batch scores the choices that the data before it would have made.

        Args:
            cost: A metric that is known in advance, to spend budgets on. By default the curve
                runs over the share of people who are treated.
            at: The shares, or budgets a person. By default ten, up to treating everyone.
            reference: What the others get: by default the status quo, or else the first arm.
            level: The share of intervals that hold.

        Returns:
            The table, and whether targeting beats spending as much at random.

        Raises:
            InputError: If it is too early, or `cost` is not known in advance.

        Example:
            >>> client.estimate_gain_curve(at=[0.5, 1]).table["gain"].round(1).tolist()
            [0.3, 0.5]
        """
        return gain_curve(self._snapshot(), cost=cost, at=at, reference=reference, level=level)

    def get_stopping_summary(self) -> StoppingSummary:
        """Whether to go on.

        Returns:
            Each arm's chance of being best, the regret of stopping now, and the gain of going on.

        Raises:
            DataRequiredError: If no outcome of the objective counts yet.

        Example:
            >>> client.get_stopping_summary().batches_left
            2
        """
        return stopping_summary(self._snapshot())

    def summarize(
        self,
        trial_indices: Iterable[int] | None = None,
        trial_statuses: Sequence[Any] | None = None,
    ) -> pd.DataFrame:
        """Ax's table of raw means by trial and arm. For conclusions, use `estimate_effects`.

        Args:
            trial_indices: By default all trials.
            trial_statuses: Only those with one of these, such as "completed".

        Returns:
            As Ax's: percentage changes if there is a status quo. A metric whose mean on the
            status quo is ever 0, such as a cost, keeps its own units.

        Example:
            >>> len(client.summarize([0]))
            3
        """
        trial_indices = None if trial_indices is None else list(trial_indices)
        table = trial_summary(self.experiment, trial_indices, trial_statuses)
        return super().summarize(trial_indices, trial_statuses) if table is None else table

    def compute_analyses(
        self, analyses: Sequence[Analysis] | None = None, display: bool = True
    ) -> list[AnalysisCardBase]:
        """Ax's analysis cards.

        Args:
            analyses: By default ours, with Ax's overview where there are no units.
            display: Show them in a notebook.

        Returns:
            The cards. Each one's table is its `df`.

        Example:
            >>> cards = client.compute_analyses(display=False)
        """
        cards = compute_cards(self.experiment, strategy_of(self), analyses)
        if display:
            display_cards(cards)
        return cards

    def write_report(
        self,
        filepath: str | os.PathLike[str],
        analyses: Sequence[Analysis] | None = None,
        *,
        names: Mapping[ArmSelector, str] | None = None,
        last_batches: int | None = None,
        live_only: bool = False,
    ) -> None:
        """Write the decision and the evidence for it as one HTML file that opens offline.

        Args:
            filepath: Where to write. A file already there is replaced in one step.
            analyses: As for `compute_analyses`.
            names: What the reader calls any of the metrics, features and arms.
            last_batches: Report as if the run were only so many of its latest batches.
            live_only: Leave retired arms out of the effects.

        Example:
            >>> client.write_report("report.html", names={"visit": "visits", "none": "no mail"})
        """
        name = self.experiment.name if self.experiment.has_name else "Experiment"
        cards = compute_cards(
            self.experiment, strategy_of(self), analyses, names, last_batches, live_only
        )
        part = {None: "", 1: " of the last batch"}.get(
            last_batches, f" of the last {last_batches} batches"
        )
        page = render_report(f"{name}: results{part}", cards)
        with replacing(filepath) as file:
            file.buffer.write(page.encode())

    def get_log(self) -> pd.DataFrame:
        """The whole experiment as one flat table.

        Returns:
            A row for each unit in each batch: stored columns, arm, propensity and outcomes.

        Example:
            >>> list(client.get_log())
            ['unit_id', 'trial_index', 'age', 'arm_name', 'email', 'propensity', 'visit']
        """
        return whole_log(self._snapshot())

    def export_log(self, filepath: str | os.PathLike[str]) -> None:
        """Write `get_log` to a file, without holding all of it in memory.

        Args:
            filepath: A path that ends in .parquet or .csv.

        Raises:
            InputError: If it ends otherwise, or there is no batch yet.

        Example:
            >>> client.export_log("log.parquet")
        """
        write_log(self._snapshot(), filepath)
