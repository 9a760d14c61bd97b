"""Read an experiment and its strategy from one state of the database, whole or not at all."""

from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import sqlalchemy as sa
from ax.api.configs import StorageConfig
from ax.api.utils.storage import db_settings_from_storage_config
from ax.core.experiment import Experiment
from ax.exceptions.core import ExperimentNotFoundError
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.storage.sqa_store.json import JSONEncodedObject
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session, lazyload

from ax_rho.errors import DamagedStateError, decoding
from ax_rho.persistence.sql.database import REVISIONS, has_table, transaction
from ax_rho.persistence.sql.stored import Contents, Stored, owned_rows

PropertiesCheck = Callable[[dict[str, Any]], None]
_ORDER = {"parameters": "id", "metrics": "id", "generator_runs": "id", "trials": "index"}


def load(config: StorageConfig, name: str, check_properties: PropertiesCheck) -> Stored:
    """The named experiment and its strategy, in `contents`. Writes nothing."""
    try:
        with transaction(config, write=False) as session:
            return _read(session, db_settings_from_storage_config(config), name, check_properties)
    except DatabaseError as error:
        # SQLite reports a corrupt file by the base class; subclasses mean locks, rights and so on.
        if type(error) is not DatabaseError:
            raise
        raise DamagedStateError(f"Cannot read experiment {name!r}: {error.orig}.") from error


def _read(session: Session, settings: Any, name: str, check_properties: PropertiesCheck) -> Stored:
    tables = settings.decoder.config.class_to_sqa_class
    experiments, strategies = tables[Experiment], tables[GenerationStrategy]
    query = sa.select(experiments).filter_by(name=name)
    row = None
    if has_table(session, experiments.__table__):
        row = session.scalars(query.options(lazyload(experiments.analysis_cards))).unique().first()
    if row is None:
        raise ExperimentNotFoundError(f"The database holds no experiment named {name!r}.")
    query = sa.select(strategies).filter_by(experiment_id=row.id).order_by(strategies.id.desc())
    strategy_row = session.scalars(query.limit(1)).first()
    revision = None
    if has_table(session, REVISIONS):
        revision = session.execute(REVISIONS.select().filter_by(experiment_id=row.id)).first()

    rows = [part for top in (row, strategy_row) if top is not None for part in owned_rows(top)]
    losses = [*_missing(row, strategy_row, revision), *_unparsed(session, rows)]
    if losses:
        raise DamagedStateError(
            f"Experiment {name!r} is damaged in the database: {'; '.join(losses[:5])}. "
            "Restore the database from a backup."
        )
    for part in rows:
        _sort_children(part)
    strategy = None
    with decoding(f"experiment {name!r} from the database"):
        check_properties(row.properties)
        experiment = settings.decoder.experiment_from_sqa(row)
        if strategy_row is not None:
            strategy = settings.decoder.generation_strategy_from_sqa(strategy_row, experiment)
    # Without this key, Ax's own save functions refuse to write past the revision check.
    experiment._db_id = None
    return Stored(
        contents=Contents.of(experiment, strategy, settings.encoder),
        revision=None if revision is None else revision.revision,
        experiment_id=row.id,
        strategy_id=None if strategy_row is None else strategy_row.id,
        trial_ids={trial.index: trial.id for trial in row.trials},
    )


def _missing(row: Any, strategy_row: Any, revision: Any) -> list[str]:
    losses = [
        f"the run_metadata of trial {trial.index} is unreadable"
        for trial in row.trials
        if trial.run_metadata is None
    ]
    if row.properties is None:
        losses.append("its properties are unreadable")
    if len({trial.index for trial in row.trials}) < len(row.trials):
        losses.append("two trials have the same index")
    if revision is not None and len(row.trials) < revision.n_trials:
        losses.append(f"{len(row.trials)} of its {revision.n_trials} trials are left")
    if revision is not None and revision.has_strategy and strategy_row is None:
        losses.append("its generation strategy is gone")
    return losses


def _unparsed(session: Session, rows: list[Any]) -> list[str]:
    """Cells that hold text but were read as None, which is what Ax makes of broken JSON."""
    suspects = defaultdict(set)
    for row in rows:
        for column in row.__table__.columns:
            is_json = isinstance(column.type, JSONEncodedObject)
            if is_json and "id" in column.table.c and getattr(row, column.key) is None:
                suspects[column].add(row.id)
    losses = []
    for column, keys in suspects.items():
        ids = column.table.c.id
        # By bare name, because SQLAlchemy warns about Ax's column type in a condition.
        filled = sa.column(column.name).is_not(None)
        found = session.scalars(sa.select(ids).where(ids.between(min(keys), max(keys)), filled))
        losses += [f"{column} in row {key} is not JSON" for key in found if key in keys]
    return losses


def _sort_children(row: Any) -> None:
    """Ax sets no order, and PostgreSQL's shifts; that of the parameters decides the arms'."""
    for name, key in _ORDER.items():
        if isinstance(children := vars(row).get(name), list):
            children.sort(key=attrgetter(key))
