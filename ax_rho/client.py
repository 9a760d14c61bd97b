"""`BatchClient`: Ax's `Client` with verbs for batches of people."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from ax.api.types import TOutcome, TParameterization
from ax.core.arm import Arm
from ax.core.experiment import Experiment
from ax.exceptions.core import UnsupportedError
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.orchestration.orchestrator_options import TrialType
from ax.utils.common.random import with_rng_seed

from ax_rho.analysis.client import ResultsClient
from ax_rho.ax_bridge import catalogue
from ax_rho.ax_bridge.adapter import predictions
from ax_rho.ax_bridge.node import ARRIVALS, BatchNode
from ax_rho.ax_bridge.runner import UnitRunner, attach_units, known_metrics_for
from ax_rho.batch import assign, recommend
from ax_rho.batch.assign import UnitTable
from ax_rho.batch.outcomes import Missing, close, merge_outcomes, observed_metrics, publish
from ax_rho.batch.policy import BatchPolicy
from ax_rho.errors import InputError
from ax_rho.experiment import workers
from ax_rho.experiment.batches import Batch, BatchPart
from ax_rho.experiment.goals import Goals, target_of
from ax_rho.experiment.population import mean_context
from ax_rho.experiment.settings import ArmSelector
from ax_rho.experiment.snapshot import Snapshot, own_properties
from ax_rho.models import linear
from ax_rho.models.as_botorch import ArmModel
from ax_rho.models.fitting import belief
from ax_rho.partitioned import outcomes as partitioned_outcomes
from ax_rho.partitioned import recommend as partitioned_recommend
from ax_rho.partitioned.batch import PartitionedUnits
from ax_rho.persistence.client import StoredClient
from ax_rho.tables import parquet
from ax_rho.tables.frames import select
from ax_rho.tables.ids import UNIT_ID


class BatchClient(ResultsClient, StoredClient):
    """Runs an experiment in batches of units. A call that fails changes nothing."""

    @property
    def experiment(self) -> Experiment:
        """The Ax experiment, which is the whole state."""
        return self._experiment

    @property
    def _snapshot(self) -> Snapshot:
        return Snapshot(self._experiment)

    def _check_loaded(self) -> None:
        for batch in self._snapshot.all_batches:
            batch.verify()

    def _prepare_run(self) -> TrialType:
        if not isinstance(self._experiment.runner, UnitRunner):
            return TrialType.TRIAL
        self.configure_metrics(known_metrics_for(self._experiment))  # type: ignore[arg-type]
        return TrialType.BATCH_TRIAL

    # Setting up

    def configure_experiment_from_arms(
        self, table: pd.DataFrame, *, id_column: str | None = None, name: str | None = None
    ) -> None:
        """Make a row of `table` an arm. Its other columns are attributes or known metrics.

        The id is `id_column`; or else a column named arm, arm_id, id or name; or else the first
        text column without repeats; or else the row number, as the parameter `arm`.
        """
        if self._maybe_experiment is not None:
            raise UnsupportedError("The experiment is already configured; use a new client.")
        space, text = catalogue.catalogue_space(table, id_column)
        experiment = Experiment(space, name=name)
        own_properties(experiment)["catalogue"] = text
        self.set_experiment(experiment)

    def set_status_quo(self, parameters: TParameterization, arm_name: str = "status_quo") -> None:
        """Name the arm that `baseline` and `control_share` refer to. No trial is made."""
        with self._transaction():
            space = self._experiment.search_space
            space.check_types(dict(parameters), allow_extra_params=False, raise_error=True)
            arm = space.cast_arm(Arm(dict(parameters)))
            known = self._experiment.arms_by_signature.get(arm.signature)
            self._experiment.status_quo = known or Arm(arm.parameters, arm_name)

    def set_generation_strategy(self, generation_strategy: GenerationStrategy) -> None:
        """As in Ax. In mid-run, this revises the horizon, the forecast or the limits."""
        with self._transaction():
            super().set_generation_strategy(generation_strategy)
            nodes = [generation_strategy.current_node, *generation_strategy.nodes_by_name.values()]
            if (ours := next((n for n in nodes if isinstance(n, BatchNode)), None)) is not None:
                own_properties(self._experiment)["strategy"] = ours.strategy
                named = sorted(Goals.metrics_in(ours.settings.constraints))
                config = self._experiment.optimization_config
                if config and (
                    new := [name for name in named if name not in self._experiment.metrics]
                ):
                    self.configure_tracking_metrics(new)
                _ = self._snapshot.arms, self._snapshot.encoding  # Both refuse what is not handled.

    def store_rows_in(self, location: str | os.PathLike[str]) -> None:
        """Keep unit rows as Parquet files in a folder or at an fsspec URL, not in the experiment.

        Rows stored so far are copied there. The location is saved with the experiment.
        """
        with self._transaction():
            folder = own_properties(self._experiment)["rows"] = parquet.folder_url(location)
            for batch in self._snapshot.all_batches:
                batch.updated(pieces=[part.copied_to(folder) for part in batch.parts])

    def add_arms(self, table: pd.DataFrame) -> None:
        """Offer new arms from the next batch on: a column for each parameter with new values."""
        with self._transaction():
            catalogue.add_arms(self._experiment, table)

    def retire_arms(self, *arms: ArmSelector) -> None:
        """Stop assigning and recommending arms. Their data stays in the model."""
        with self._transaction():
            catalogue.retire_arms(self._experiment, arms)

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
        """
        if self._maybe_generation_strategy is None:
            raise InputError("There is no strategy yet; call set_generation_strategy first.")
        snapshot = self._snapshot
        if workers.is_dask(units):
            return self._next_partitioned(
                PartitionedUnits.of(snapshot, units, keep), key, expected_units
            )
        units = UnitTable.of(snapshot, units, keep, expected_units)
        if key is not None and (earlier := assign.retried(snapshot, str(key), units)) is not None:
            return earlier
        with self._transaction():
            batch = assign.keyed(self._start_batch(units), key)
        return self._assigned(self._snapshot, batch.parts[0], units)

    def _next_partitioned(
        self, units: PartitionedUnits, key: str | None, expected_units: int | None
    ) -> Any:
        parts = units.retried(self._snapshot, key)
        if not parts:
            with self._transaction():
                # The sample's own draw is dropped: only its policy is kept.
                batch = self._start_batch(units.sample(self._snapshot, expected_units))
                drawn = units.drawn(self._snapshot, batch, key)
                batch = batch.updated(pieces=drawn, accepting_units=expected_units is not None)
            parts = batch.parts
        return units.assigned(self._snapshot, parts)

    def _start_batch(self, units: UnitTable) -> Batch:
        snapshot = self._snapshot
        for batch in snapshot.batches:
            if batch.stored["accepting_units"]:
                publish(snapshot, batch.updated(accepting_units=False))
        snapshot.cache.put(ARRIVALS, None, units)
        try:
            (runs,) = self._generate(snapshot)
        finally:
            snapshot.cache.put(ARRIVALS, None, None)
        trial = self._experiment.new_batch_trial(generator_runs=runs)
        attach_units(trial, lambda _: units)
        trial.mark_running(no_runner_required=True)
        return self._snapshot.batch(trial.index)

    def _generate(self, snapshot: Snapshot) -> list[list[Any]]:
        strategy = self._generation_strategy
        strategy.current_generator_run_limit()  # Makes any transition that is due.
        node, n_arms = strategy.current_node, None
        if all(isinstance(each, BatchNode) for each in strategy.nodes_by_name.values()):
            # `gen` first rebuilds a frame of all Data, for pending points that these nodes ignore.
            return [strategy._gen_with_multiple_nodes(self._experiment)]
        if isinstance(node, BatchNode):
            return strategy.gen(self._experiment)
        # Left to themselves, Ax's generators give one arm, and draw on the global seed.
        if not any("n" in spec.generator_gen_kwargs for spec in node.generator_specs):
            n_arms = int(snapshot.arms.live.sum())
        with with_rng_seed(snapshot.salt("Ax", snapshot.next_index) % 2**32):
            return strategy.gen(self._experiment, n=n_arms)

    @staticmethod
    def _assigned(snapshot: Snapshot, part: BatchPart, units: UnitTable) -> pd.DataFrame:
        table = assign.assignment_table(snapshot, part).set_axis(units.frame.index)
        return table.assign(unit_id=units.frame[UNIT_ID].array)

    def add_units(
        self, units: pd.DataFrame, *, key: str | None = None, keep: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Assign more units under the latest batch's policy, as `get_next_batch` does."""
        snapshot = self._snapshot
        units, batch = UnitTable.of(snapshot, units, keep), snapshot.batch()
        if key is not None and (earlier := assign.retried(snapshot, str(key), units)) is not None:
            return earlier
        if not batch.trial.status.is_running:
            raise InputError(
                f"Trial {batch.index} is {batch.trial.status.name.lower()}. To keep a batch open "
                "for more units, give get_next_batch `expected_units`."
            )
        with self._transaction() as changed:
            batch = assign.keyed(assign.add_part(snapshot, batch, units), key)
            changed.add(batch.index)
        return self._assigned(self._snapshot, batch.parts[-1], units)

    def attach_outcomes(self, outcomes: pd.DataFrame, *, correct: bool = False) -> None:
        """Record outcomes, in any order and any number of calls. An empty cell is not yet known.

        Args:
            outcomes: `unit_id` and a column for each metric at hand; `trial_index` too
                where an id is in more than one batch.
            correct: Let a new value replace a different one that was attached before.
        """
        with self._transaction() as changed:
            snapshot = self._snapshot
            spread = workers.is_dask(outcomes) or any(r.partitioned for r in snapshot.all_batches)
            merge = partitioned_outcomes.merge_outcomes if spread else merge_outcomes
            for batch in merge(snapshot, outcomes, correct=correct):
                publish(snapshot, batch)
                changed.add(batch.index)

    def close_batch(
        self,
        trial_index: int | None = None,
        *,
        missing: Missing | Mapping[str, Missing] | None = None,
    ) -> None:
        """Complete a batch, by default the latest, without waiting for more units or outcomes.

        Args:
            missing: What an absent outcome means: "zero", as in a log of converters only, or
                "unknown", which leaves the unit out. Give one for all metrics or one for each.
        """
        with self._transaction() as changed:
            snapshot = self._snapshot
            changed.add(close(snapshot, snapshot.batch(trial_index), missing).index)

    # Reading back

    def _records(self, snapshot: Snapshot, trial_index: int | None) -> list[Batch]:
        return (
            snapshot.all_batches or [snapshot.batch()]
            if trial_index is None
            else [snapshot.batch(trial_index)]
        )

    def get_assignments(self, trial_index: int | None = None) -> pd.DataFrame:
        """What `get_next_batch` returned, for one batch or for all."""
        snapshot = self._snapshot
        parts = (part for batch in self._records(snapshot, trial_index) for part in batch.parts)
        return pd.concat([assign.assignment_table(snapshot, p) for p in parts], ignore_index=True)

    def get_probabilities(self, trial_index: int | None = None) -> pd.DataFrame:
        """Each unit's logged probability of every arm, for one batch or for all.

        There is a column for each arm name, and the index is (`trial_index`, `unit_id`).
        """
        snapshot, tables = self._snapshot, []
        for batch in self._records(snapshot, trial_index):
            for part in batch.parts:
                values, ids = part.probabilities().contiguous().numpy(), part.units[UNIT_ID]
                index = pd.MultiIndex.from_arrays(
                    [np.full(len(ids), batch.index), ids], names=["trial_index", UNIT_ID]
                )
                names = list(snapshot.arms.names[: values.shape[1]])
                tables.append(pd.DataFrame(values, index, names, copy=False))
        return tables[0] if len(tables) == 1 else pd.concat(tables).fillna(0.0)

    def get_plans(self) -> pd.DataFrame:
        """A row for each batch: its size, the plan's value, why planning stopped, and its terms."""
        rows = []
        for batch in self._snapshot.all_batches:
            run = batch.trial.generator_runs[0]
            report = {
                k: v for k, v in (run.gen_metadata or {}).items() if not k.startswith("ax_rho")
            }
            rows.append(
                {"trial_index": batch.index, "node": run._generation_node_name}
                | {"n_units": batch.n_units, **report}
                | {"unprotected_share": batch.stored["unprotected_share"]}
            )
        return pd.DataFrame(rows)

    def get_policy(self, trial_index: int | None = None) -> BatchPolicy:
        """A batch's policy, by default the latest's, to apply to other people."""
        snapshot = self._snapshot
        return assign.stored_policy(snapshot, snapshot.batch(trial_index))

    def export_policy(
        self, filepath: str | os.PathLike[str], trial_index: int | None = None
    ) -> None:
        """Write `get_policy` to a JSON file, which `BatchPolicy.load` reads."""
        self.get_policy(trial_index).save(filepath)

    # Deciding

    def recommend(self, people: pd.DataFrame) -> pd.DataFrame:
        """The best arm for each person, within eligibility and the outcome constraints.

        Returns:
            Row for row: `unit_id` if it was given, `arm_name`, each parameter, and the `mean` and
            `sem` of the objective for that person on that arm.
        """
        snapshot = self._snapshot
        recommend.require_evidence(snapshot)
        if workers.is_dask(people):
            return partitioned_recommend.recommend_lazily(snapshot, people)
        columns = [*snapshot.features, *snapshot.rule_columns]
        frame = select(people, columns, "The people table", [UNIT_ID])
        snapshot = snapshot.covering(frame)
        return recommend.recommendations(
            snapshot, belief(snapshot, snapshot.goals.objective), frame
        )

    def get_best_arms(self, k: int | None = None) -> pd.DataFrame:
        """The best `k` arms that meet the constraints, by default the strategy's `best_k`.

        Returns:
            Best first: `arm_name`, each parameter, and the objective's `mean` and `sem`.
        """
        snapshot = self._snapshot
        best = recommend.ranked_arms(snapshot)[: k or snapshot.settings.best_k].cpu()
        fitted, sign = belief(snapshot, snapshot.goals.objective), snapshot.goals.reporting_sign
        context = mean_context(snapshot).to(fitted.mean)
        mean, sem = (fitted.mean @ context).cpu(), fitted.variance(context[None])[0].sqrt().cpu()
        table = snapshot.arms.table.take(best.numpy()).reset_index(drop=True)
        return table.assign(mean=sign * mean[best].numpy(), sem=abs(sign) * sem[best].numpy())

    def get_best_parameterization(
        self, use_model_predictions: bool = True
    ) -> tuple[TParameterization, TOutcome, int, str]:
        """The best single arm on all data so far.

        Returns:
            Its parameters; each metric's (mean, sem); the last trial that holds it, or -1 if
            none does; and its name.
        """
        if not use_model_predictions:
            raise UnsupportedError(
                "Raw means mislead after adaptive assignment; use the model, or estimate_effects."
            )
        snapshot = self._snapshot
        best = int(recommend.ranked_arms(snapshot)[0])
        name, found = snapshot.arms.names[best], predictions(snapshot)
        outcome = {
            m: (float(mean[best]), float(var[best]) ** 0.5) for m, (mean, var) in found.items()
        }
        trial = max((t.index for t in snapshot.trials if name in t.arms_by_name), default=-1)
        return dict(snapshot.arms.parameters[best]), outcome, trial, name

    def get_model(self, metric: str | None = None) -> ArmModel:
        """The linear posterior of a metric, by default the objective, as a BoTorch model."""
        snapshot = self._snapshot
        if metric is not None and metric not in observed_metrics(snapshot):
            raise InputError(f"{metric!r} is not one of {observed_metrics(snapshot)}.")
        target = snapshot.goals.objective if metric is None else target_of(metric)
        return ArmModel(linear.posterior(snapshot, target), snapshot.encoding, snapshot.arms.names)
