"""Write what changed, in one transaction, unless someone else wrote first."""

import secrets
from collections.abc import Set
from typing import Any

import sqlalchemy as sa
from ax.api.configs import StorageConfig
from ax.api.utils.storage import db_settings_from_storage_config
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.trial import Trial
from ax.exceptions.core import UserInputError
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.storage.sqa_store.encoder import Encoder
from sqlalchemy.orm import Session, defer, lazyload

from ax_rho.errors import ConflictError
from ax_rho.persistence.json_file import frame_to_json
from ax_rho.persistence.sql.database import REVISIONS, create_tables, transaction
from ax_rho.persistence.sql.stored import (
    Contents,
    Stored,
    settings_row,
    strategy_row,
    unkeyed,
    without,
)


def save(
    config: StorageConfig,
    experiment: Experiment,
    strategy: GenerationStrategy | None,
    stored: Stored | None,
    changed: Set[int],
) -> Stored:
    """Bring the database from `stored` to the given state, and return what it then holds.

    Changes are found by comparison. `changed` names trials to write regardless, which is needed
    only when a value inside their metadata was edited in place.
    """
    if not experiment.has_name:
        raise UserInputError(
            "An experiment in a database needs a name: pass `name=` to `configure_experiment`."
        )
    if stored is None or stored.contents.experiment is not experiment:
        stored = Stored()
    encoder = db_settings_from_storage_config(config).encoder
    contents = Contents.of(experiment, strategy, encoder)
    if not changed and contents == stored.contents and strategy is stored.contents.strategy:
        return stored
    with transaction(config, write=True) as session:
        return _Writer(session, encoder, experiment, stored, contents).write(changed)


class _Writer:
    def __init__(
        self,
        session: Session,
        encoder: Encoder,
        experiment: Experiment,
        stored: Stored,
        contents: Contents,
    ) -> None:
        self.session, self.encoder, self.experiment = session, encoder, experiment
        self.stored, self.old, self.new = stored, stored.contents, contents
        self.tables: dict[type, Any] = encoder.config.class_to_sqa_class

    def write(self, changed: Set[int]) -> Stored:
        revision = secrets.token_hex(16)
        experiment_id = self._claim(revision)
        trial_ids = dict(self.stored.trial_ids)
        for index, state in self.new.trials.items():
            if index in changed or state != self.old.trials.get(index):
                trial_ids[index] = self._write_trial(experiment_id, index, force=index in changed)
        for index in sorted(self.old.data.keys() | self.new.data.keys()):
            if self.old.data.get(index) != self.new.data.get(index):
                self._write_data(experiment_id, index)
        strategy_id = self._write_strategy(experiment_id)
        return Stored(self.new, revision, experiment_id, strategy_id, trial_ids)

    def _claim(self, revision: str) -> int:
        """Take the experiment's next revision, which locks out other writers; write its row."""
        experiment_id = self.stored.experiment_id
        values = {
            "revision": revision,
            "n_trials": len(self.new.trials),
            "has_strategy": self.new.strategy is not None,
        }
        if self.stored.revision is None:
            create_tables(self.session)
        if experiment_id is None:
            return self._create(values)
        ours = REVISIONS.c.experiment_id == experiment_id
        if self.stored.revision is not None:
            current = REVISIONS.c.revision == self.stored.revision
            update = REVISIONS.update().where(ours, current).values(values)
            claimed = self.session.connection().execute(update).rowcount == 1
        elif claimed := self._count(REVISIONS, ours) == 0:  # So far only Ax itself has saved it.
            self.session.execute(REVISIONS.insert().values(experiment_id=experiment_id, **values))
        # Ax's own save functions leave the revision alone, but their new trials show.
        trials = self.tables[Trial]
        if not claimed or self._count(trials, trials.experiment_id == experiment_id) != len(
            self.stored.trial_ids
        ):
            raise ConflictError(
                f"Experiment {self.experiment.name!r} was changed in the database after this "
                "client last read or wrote it. Nothing was saved. Call `load_from_database` and "
                "repeat the call on the new client."
            )
        if self.new.settings != self.old.settings:
            self._put(settings_row(self.experiment, self.encoder), experiment_id)
        return experiment_id

    def _create(self, revision_values: dict[str, Any]) -> int:
        experiments = self.tables[Experiment]
        if self._count(experiments, experiments.name == self.experiment.name):
            raise ConflictError(
                f"The database already holds an experiment named {self.experiment.name!r}. "
                "Nothing was saved. Resume it with `load_from_database`, or choose another name."
            )
        experiment_id = self._put(settings_row(self.experiment, self.encoder), None)
        # SQLite reuses the key of an experiment that was deleted.
        self.session.execute(REVISIONS.delete().where(REVISIONS.c.experiment_id == experiment_id))
        self.session.execute(
            REVISIONS.insert().values(experiment_id=experiment_id, **revision_values)
        )
        return experiment_id

    def _write_trial(self, experiment_id: int, index: int, *, force: bool) -> int:
        trial = self.experiment.trials[index]
        row = unkeyed(self.encoder.trial_to_sqa(trial, experiment_metrics=self.experiment.metrics))
        row.experiment_id = experiment_id
        if (old := self.old.trials.get(index)) is not None:
            new = self.new.trials[index]
            if all(old.get(key) == new.get(key) for key in ("_generator_run", "_generator_runs")):
                without(row, "generator_runs")
            if not force and old["_run_metadata"] == new["_run_metadata"]:
                without(row, "run_metadata")
        return self._put(row, self.stored.trial_ids.get(index), defer(type(row).run_metadata))

    def _write_data(self, experiment_id: int, index: int) -> None:
        self.session.execute(
            sa.delete(self.tables[Data]).filter_by(experiment_id=experiment_id, trial_index=index)
        )
        if index in self.new.data:
            data = Data(data_rows=self.new.data[index])
            row = self.encoder.data_to_sqa(data, trial_index=index, timestamp=0)
            row.experiment_id, row.data_json = experiment_id, frame_to_json(data.full_df)
            self._put(row, None)

    def _write_strategy(self, experiment_id: int) -> int | None:
        strategy, strategy_id = self.new.strategy, self.stored.strategy_id
        n_stored_runs = self.old.n_generator_runs
        if strategy is not self.old.strategy:
            # Keep the earlier strategy's rows, since a trial may share its generator runs.
            earlier = sa.update(self.tables[GenerationStrategy])
            self.session.execute(
                earlier.filter_by(experiment_id=experiment_id).values(experiment_id=None)
            )
            strategy_id, n_stored_runs = None, 0
        if strategy is None:
            return None
        row = strategy_row(strategy, self.encoder, first_run=n_stored_runs)
        row.experiment_id, new_runs = experiment_id, list(row.generator_runs)
        if strategy_id is None or self.new.nodes != self.old.nodes:
            strategy_id = self._put(without(row, "generator_runs"), strategy_id)
        for run in new_runs:
            run.generation_strategy_id = strategy_id
            self._put(run, None)
        return strategy_id

    def _put(self, row: Any, key: int | None, *options: Any) -> int:
        """Insert `row`, or replace the one at `key` without reading what it owns."""
        row.id = key
        row = self.session.merge(row, options=[lazyload("*"), *options])
        self.session.flush()
        return row.id

    def _count(self, table: Any, condition: Any) -> int:
        query = sa.select(sa.func.count()).select_from(table).where(condition)
        return self.session.scalars(query).one()
