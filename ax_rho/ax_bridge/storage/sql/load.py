"""Read an experiment and its strategy from one state of the database, whole or not at all."""

from collections import defaultdict
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sa
from ax.core.experiment import Experiment
from ax.exceptions.core import ExperimentNotFoundError
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.storage.sqa_store.decoder import Decoder
from ax.storage.sqa_store.json import JSONEncodedObject
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session, lazyload
from sqlalchemy.orm.attributes import set_committed_value

from ax_rho.ax_bridge.carried import check_format
from ax_rho.ax_bridge.private import order_metrics
from ax_rho.ax_bridge.storage.sql import open_parts as parts
from ax_rho.ax_bridge.storage.sql.database import REVISIONS, Database, has_table, session_on
from ax_rho.ax_bridge.storage.sql.rows import decoder_for, owned_rows
from ax_rho.ax_bridge.storage.sql.save import NOTES, Stored
from ax_rho.errors import DamagedStateError, UnknownClassError, decoding

_ORDER = {"parameters": "id", "metrics": "id", "generator_runs": "id", "trials": "index"}


class Loaded(NamedTuple):
    experiment: Experiment
    strategy: GenerationStrategy | None
    keys: Stored
    saved_in: str | None  # the folder of a SQLite file when it was written


def load(database: Database, name: str) -> Loaded:
    """The named experiment and its strategy. Writes nothing."""
    if database.is_absent:
        raise ExperimentNotFoundError(f"There is no database {database.file} to hold {name!r}.")
    try:
        with database.transaction(write=False) as connection, session_on(connection) as session:
            return _read(session, decoder_for(database.config), name)
    except DatabaseError as error:
        # SQLite reports a corrupt file by the base class; subclasses mean locks, rights and so on.
        if type(error) is not DatabaseError:
            raise
        raise DamagedStateError(f"Cannot read experiment {name!r}: {error.orig}.") from error


def _read(session: Session, decoder: Decoder, name: str) -> Loaded:
    row, strategy_row, revision = _whole_rows(session, decoder.config.class_to_sqa_class, name)
    strategy = None
    with decoding(f"experiment {name!r} from the database"):
        check_format(row.properties)
        properties = dict(row.properties)
        notes = properties.pop(NOTES, {})
        set_committed_value(row, "properties", properties)
        _require_classes(row, notes, decoder)
        apart = parts.rejoin(session.connection(), row.trials)
        experiment = decoder.experiment_from_sqa(row)
        order_metrics(experiment, notes.get("metrics", ()))
        if strategy_row is not None:
            strategy = decoder.generation_strategy_from_sqa(strategy_row, experiment)
    # Without this key, Ax's own save functions refuse to write past the revision check.
    experiment.db_id = None  # type: ignore[assignment]
    keys = Stored(
        revision=None if revision is None else revision.revision,
        experiment_id=row.id,
        strategy_id=None if strategy_row is None else strategy_row.id,
        trial_ids={trial.index: trial.id for trial in row.trials},
        apart=apart,
    )
    return Loaded(experiment, strategy, keys, notes.get("folder"))


def _whole_rows(session: Session, tables: dict[type, Any], name: str) -> tuple[Any, Any, Any]:
    """The rows of the experiment, of its strategy and of its revision, checked and in order."""
    experiments, strategies = tables[Experiment], tables[GenerationStrategy]
    query = sa.select(experiments).filter_by(name=name)
    row = None
    if has_table(session.connection(), experiments.__table__):
        row = session.scalars(query.options(lazyload(experiments.analysis_cards))).unique().first()
    if row is None:
        raise ExperimentNotFoundError(f"The database holds no experiment named {name!r}.")
    query = sa.select(strategies).filter_by(experiment_id=row.id).order_by(strategies.id.desc())
    strategy_row = session.scalars(query.limit(1)).first()
    revision = None
    if has_table(session.connection(), REVISIONS):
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
    return row, strategy_row, revision


def _require_classes(row: Any, notes: dict[str, Any], decoder: Decoder) -> None:
    config = decoder.config
    if any(runner.runner_type not in config.reverse_runner_registry for runner in row.runners):
        raise UnknownClassError.named(notes.get("runner"), "its runner")
    for part in (part for metric in row.metrics for part in owned_rows(metric)):
        if part.metric_type not in config.reverse_metric_registry:
            name = notes.get("metrics", {}).get(part.name)
            raise UnknownClassError.named(name, f"the metric {part.name!r}")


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
