"""Connections, transactions and tables."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa
from ax.api.configs import StorageConfig
from ax.storage.sqa_store.db import Base, get_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.schema import CreateColumn

_SQLITE_LOCK_WAIT_SECONDS = 120
_POSTGRESQL_SETUP_LOCK = int.from_bytes(b"ax_rho")

REVISIONS = sa.Table(
    "ax_rho_revision",
    sa.MetaData(),
    # No foreign key: it would make Ax's `delete_experiment` fail.
    sa.Column("experiment_id", sa.Integer, primary_key=True, autoincrement=False),
    # Random, not a counter, which would repeat after a backup is restored.
    sa.Column("revision", sa.String(32), nullable=False),
    sa.Column("n_trials", sa.Integer, nullable=False),
    sa.Column("has_strategy", sa.Boolean, nullable=False),
)


@compiles(CreateColumn, "postgresql")
def _unbounded_text(element: CreateColumn, compiler: Any, **options: Any) -> str:
    """Ax's text lengths are MySQL's: PostgreSQL rejects the large ones, and the small overflow."""
    definition = compiler.visit_create_column(element, **options)
    if element.element.table.metadata is not Base.metadata:
        return definition
    return re.sub(r"\b(?:VARCHAR|TEXT)\(\d+\)", "TEXT", definition)


@contextmanager
def transaction(config: StorageConfig, *, write: bool) -> Iterator[Session]:
    """A session that sees one state of the database, and commits only if `write`."""
    given = config.url is not None or config.creator is not None
    engine = _engine(config.url, config.creator) if given else get_engine()
    with Session(engine, autoflush=False, expire_on_commit=False) as session:
        if engine.dialect.name == "sqlite":
            # Some builds zero each freed page, which doubles the cost of rewriting a large batch.
            session.execute(sa.text("PRAGMA secure_delete = FAST"))
            # The driver would begin only at the first write, and leave reads and DDL outside.
            session.execute(sa.text("BEGIN IMMEDIATE" if write else "BEGIN"))
        else:
            level = "READ COMMITTED" if write else "REPEATABLE READ"
            session.connection(execution_options={"isolation_level": level})
        yield session
        if write:
            session.commit()


def create_tables(session: Session) -> None:
    """Create what is missing. Others who call this wait until the transaction ends."""
    connection = session.connection()
    if connection.dialect.name == "postgresql":
        session.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRESQL_SETUP_LOCK)))
    Base.metadata.create_all(connection)
    REVISIONS.create(connection, checkfirst=True)


def has_table(session: Session, table: sa.Table) -> bool:
    return sa.inspect(session.connection()).has_table(table.name)


@cache
def _engine(url: str | None, creator: Callable[..., Any] | None) -> sa.Engine:
    address = sa.make_url(url or "mysql://")  # Ax takes a bare creator to mean MySQL.
    # No pool: a job may idle for days between calls, or fork. Errors must not quote unit rows.
    options: dict[str, Any] = {"poolclass": sa.NullPool, "hide_parameters": True}
    if creator is not None:
        options["creator"] = creator
    if address.get_backend_name() == "sqlite":
        options["connect_args"] = {"timeout": _SQLITE_LOCK_WAIT_SECONDS}
        if address.database in (None, "", ":memory:"):
            options["poolclass"] = sa.StaticPool  # The database lives in its one connection.
    return sa.create_engine(address, **options)
