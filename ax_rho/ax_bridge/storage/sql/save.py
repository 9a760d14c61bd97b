"""Write what changed, in one transaction, unless someone else wrote first."""

import secrets
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import sqlalchemy as sa
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.trial import Trial
from ax.generation_strategy.generation_strategy import GenerationStrategy
from sqlalchemy.orm import Session, defer, lazyload

from ax_rho.ax_bridge.private import runs_of, without_results, without_runs
from ax_rho.ax_bridge.storage.json_file import frame_to_json
from ax_rho.ax_bridge.storage.sql import open_parts as parts
from ax_rho.ax_bridge.storage.sql.database import (
    REVISIONS,
    Database,
    create_tables,
    session_on,
)
from ax_rho.ax_bridge.storage.sql.rows import as_text, encoder_for, unkeyed, without
from ax_rho.ax_bridge.storage.undo import Checkpoint
from ax_rho.data.batches import KEY
from ax_rho.errors import ConflictError, InputError, encoding

NOTES = "ax_rho_notes"  # In the properties of the experiment's row: what its loader has to know.
# The statements of every call are built once: that costs more than running them.
_CLAIM = REVISIONS.update().filter_by(
    experiment_id=sa.bindparam("key"), revision=sa.bindparam("known")
)


@cache
def _counting(column: sa.Column) -> sa.Select:
    return sa.select(sa.func.count()).where(column == sa.bindparam("value"))


@cache
def _updating(table: sa.Table) -> sa.Update:
    return table.update().filter_by(id=sa.bindparam("key"))


@dataclass(frozen=True)
class Stored:
    """The last state read or written, and its rows' keys."""

    state: Checkpoint = field(default_factory=Checkpoint.empty)
    revision: str | None = None
    experiment_id: int | None = None
    strategy_id: int | None = None
    trial_ids: dict[int, int] = field(default_factory=dict)
    apart: frozenset[int] = frozenset()  # trials whose parts have rows of their own
    setup_text: str = ""  # the experiment's row and the strategy's, as this client last wrote them
    nodes_text: str = ""


def save(database: Database, state: Checkpoint, stored: Stored, *, claim: bool = False) -> Stored:
    """Bring the database from `stored` to `state`, and return what it then holds.

    With `claim`, the revision is checked and taken even if nothing has changed.
    """
    assert state.experiment is not None
    if not state.experiment.has_name:
        raise InputError(
            "An experiment in a database needs a name: pass `name=` to `configure_experiment`."
        )
    if stored.state.experiment is not state.experiment:
        stored = Stored()
    with encoding():
        writer = _Writer(database, state.experiment, state, stored)
        if not claim and not writer.has_changes:
            return replace(stored, state=state)
        with database.transaction(write=True, create=stored.experiment_id is None) as connection:
            return writer.write(connection)


class _Writer:
    connection: sa.Connection

    def __init__(
        self, database: Database, experiment: Experiment, state: Checkpoint, stored: Stored
    ) -> None:
        self.experiment, self.state, self.stored = experiment, state, stored
        self.encoder = encoder_for(database.config)
        self.tables: dict[type, Any] = self.encoder.config.class_to_sqa_class
        self.trials = state.changed_trials(stored.state)
        self.data = state.changed_data(stored.state)
        self.setup_text, self.nodes_text = stored.setup_text, stored.nodes_text
        self.trial_ids, self.apart = dict(stored.trial_ids), set(stored.apart)
        self.run_rows: dict[int, Any] = {}  # Of the new trials' generator runs, by their `id`.
        self.strategy_changed = not state.same_strategy(stored.state)
        if not state.same_setup(stored.state):
            self.setup_row = self._setup_row(database)
            self.setup_text = as_text(self.setup_row)

    @property
    def has_changes(self) -> bool:
        setup_changed = self.setup_text != self.stored.setup_text
        return bool(setup_changed or self.trials or self.data or self.strategy_changed)

    @cached_property
    def session(self) -> Session:
        return session_on(self.connection)

    def write(self, connection: sa.Connection) -> Stored:
        self.connection, revision = connection, secrets.token_hex(16)
        experiment_id = self._claim(revision)
        for index, changes in self.trials.items():
            self._write_trial(experiment_id, index, changes)
        for index, data in self.data.items():
            self._write_data(experiment_id, index, data)
        strategy_id = self.stored.strategy_id
        if self.strategy_changed:
            strategy_id = self._write_strategy(experiment_id)
        keys = experiment_id, strategy_id, self.trial_ids, frozenset(self.apart)
        return Stored(self.state, revision, *keys, self.setup_text, self.nodes_text)

    def _setup_row(self, database: Database) -> Any:
        """The experiment's row with its search space, metrics and runner, but no trials or data."""
        row = unkeyed(self.encoder.experiment_to_sqa(without_results(self.experiment)))
        runner, metrics = self.experiment.runner, self.experiment.metrics
        notes = {
            "folder": database.folder and str(database.folder),
            # Ax stores a number for a class, and loses the order of the metrics.
            "runner": runner and type(runner).__name__,
            "metrics": {name: type(metric).__name__ for name, metric in metrics.items()},
        }
        row.properties = {**row.properties, NOTES: notes}
        return without(row, "trials", "data")

    def _claim(self, revision: str) -> int:
        """Take the experiment's next revision, which locks out other writers; write its row."""
        experiment_id, connection = self.stored.experiment_id, self.connection
        values = {
            "revision": revision,
            "n_trials": len(self.state.trials),
            "has_strategy": self.state.strategy is not None,
        }
        if self.stored.revision is None:
            create_tables(connection)
        if experiment_id is None:
            return self._create(values)
        if self.stored.revision is not None:
            known = {"key": experiment_id, "known": self.stored.revision}
            claimed = connection.execute(_CLAIM, values | known).rowcount == 1
        elif claimed := self._count(REVISIONS.c.experiment_id, experiment_id) == 0:
            # So far only Ax itself has saved it.
            connection.execute(REVISIONS.insert().values(experiment_id=experiment_id, **values))
        # Ax's own save functions leave the revision alone, but their new trials show.
        n_trials = self._count(self.tables[Trial].__table__.c.experiment_id, experiment_id)
        if not claimed or n_trials != len(self.stored.trial_ids):
            raise ConflictError(
                f"Experiment {self.experiment.name!r} was changed in the database after this "
                "client last read or wrote it. Nothing was saved. Call `load_from_database` and "
                "repeat the call on the new client."
            )
        if self.setup_text != self.stored.setup_text:
            self._put(self.setup_row, experiment_id)
        return experiment_id

    def _create(self, revision_values: dict[str, Any]) -> int:
        experiments = self.tables[Experiment]
        if self._count(experiments.__table__.c.name, self.experiment.name):
            raise ConflictError(
                f"The database already holds an experiment named {self.experiment.name!r}. "
                "Nothing was saved. Resume it with `load_from_database`, or choose another name."
            )
        experiment_id = self._put(self.setup_row, None)
        # Ax's `delete_experiment` leaves our rows behind, and SQLite reuses their keys.
        self.connection.execute(
            REVISIONS.delete().where(REVISIONS.c.experiment_id == experiment_id)
        )
        orphaned = parts.PARTS.c.trial_id.not_in(sa.select(self.tables[Trial].id))
        self.connection.execute(parts.PARTS.delete().where(orphaned))
        self.connection.execute(
            REVISIONS.insert().values(experiment_id=experiment_id, **revision_values)
        )
        return experiment_id

    def _write_trial(self, experiment_id: int, index: int, changes: set[str]) -> None:
        trial, key = self.experiment.trials[index], self.trial_ids.get(index)
        apart, was_apart = parts.kept_apart(trial), index in self.apart
        metadata = parts.outline(trial.run_metadata) if apart else trial.run_metadata
        if changes == {"metadata"}:
            update = _updating(self.tables[Trial].__table__)
            self.connection.execute(update, {"key": key, "run_metadata": metadata})
        else:
            row = self.encoder.trial_to_sqa(trial, experiment_metrics=self.experiment.metrics)
            row.experiment_id, row.run_metadata = experiment_id, metadata
            unkeyed(row)
            if "runs" not in changes:
                without(row, "generator_runs")
            if "metadata" not in changes and apart == was_apart:
                without(row, "run_metadata")
            self.trial_ids[index] = self._put(row, key, defer(type(row).run_metadata))
            if key is None:
                self.run_rows |= zip(map(id, trial.generator_runs), row.generator_runs, strict=True)
        if apart or was_apart:
            new = trial.run_metadata[KEY]["pieces"] if apart else []
            old = self.stored.state.run_metadata(index)[KEY]["pieces"] if was_apart else []
            parts.write(self.connection, self.trial_ids[index], new, old)
            (self.apart.add if apart else self.apart.remove)(index)

    def _write_data(self, experiment_id: int, index: int, data: Data) -> None:
        self.connection.execute(
            sa.delete(self.tables[Data]).filter_by(experiment_id=experiment_id, trial_index=index)
        )
        if not data.empty:
            row = self.encoder.data_to_sqa(data, trial_index=index, timestamp=0)
            row.experiment_id, row.data_json = experiment_id, frame_to_json(data.full_df)
            self._put(row, None)

    def _write_strategy(self, experiment_id: int) -> int | None:
        strategy, strategy_id = self.state.strategy, self.stored.strategy_id
        n_stored_runs = self.stored.state.n_runs
        if strategy is not self.stored.state.strategy:
            # Keep the earlier strategy's rows, since a trial may share its generator runs.
            earlier = sa.update(self.tables[GenerationStrategy])
            self.connection.execute(
                earlier.filter_by(experiment_id=experiment_id).values(experiment_id=None)
            )
            strategy_id, n_stored_runs = None, 0
        if strategy is None:
            return None
        bare = without_runs(strategy)
        row = unkeyed(self.encoder.generation_strategy_to_sqa(bare, experiment_id=experiment_id))
        self.nodes_text = as_text(without(row, "generator_runs"))
        if strategy_id is None or self.nodes_text != self.stored.nodes_text:
            strategy_id = self._put(row, strategy_id)
        for run in runs_of(strategy)[n_stored_runs:]:
            # As in Ax, a run has one row for its trial and its strategy.
            row = self.run_rows.get(id(run)) or unkeyed(self.encoder.generator_run_to_sqa(run))
            row.generation_strategy_id = strategy_id
            self.session.add(row)
        self.session.flush()
        return strategy_id

    def _put(self, row: Any, key: int | None, *options: Any) -> int:
        """Insert `row`, or replace the one at `key` without reading what it owns."""
        row.id = key
        if key is None:
            self.session.add(row)
        else:
            row = self.session.merge(row, options=[lazyload("*"), *options])
        self.session.flush()
        return row.id

    def _count(self, column: sa.Column, value: object) -> int:
        return self.connection.scalar(_counting(column), {"value": value})
