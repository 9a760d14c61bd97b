"""Connections, transactions and tables."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import sqlalchemy as sa
from ax.api.configs import StorageConfig
from ax.storage.sqa_store.db import Base, get_engine
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.schema import CreateColumn

from ax_rho.errors import ConflictError, InputError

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


class Database:
    """Where a `StorageConfig` points. A relative SQLite path is fixed when this is made."""

    def __init__(self, config: StorageConfig) -> None:
        self.config = config
        self.url: sa.URL | None = None  # With none, the engine is the one that Ax last opened.
        self.file: Path | None = None
        if config.url is None and config.creator is None:
            return
        try:
            self.url = sa.make_url(config.url or "mysql://")  # To Ax, a bare creator is MySQL.
        except sa.exc.ArgumentError:
            raise InputError(
                "The storage URL is not a database URL, such as 'sqlite:///experiments.db'."
            ) from None
        _require_supported(self.url)
        if config.creator is None and self.url.get_backend_name() == "sqlite":
            self.url, self.file = _located(self.url)

    @property
    def folder(self) -> Path | None:
        return None if self.file is None else self.file.parent

    @property
    def is_absent(self) -> bool:
        """Whether it is a file that does not exist, which connecting would create."""
        return self.file is not None and not self.file.exists()

    @contextmanager
    def transaction(self, *, write: bool, create: bool = False) -> Iterator[Session]:
        """A session that sees one state of the database, and commits only if `write`."""
        if self.is_absent and not create:
            raise ConflictError(f"The database {self.file} is no longer there. Nothing was saved.")
        if self.folder is not None and not self.folder.is_dir():
            raise InputError(f"There is no folder {self.folder} for the database.")
        engine = get_engine() if self.url is None else _engine(self.url, self.config.creator)
        _require_supported(engine.url)
        with Session(engine, autoflush=False, expire_on_commit=False) as session:
            if engine.dialect.name == "sqlite":
                connection = session.connection()
                # Some builds zero each freed page, which doubles the cost of rewriting a batch.
                connection.exec_driver_sql("PRAGMA secure_delete = FAST")
                # The driver would begin only at the first write, and leave reads and DDL outside.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            else:
                level = "READ COMMITTED" if write else "REPEATABLE READ"
                session.connection(execution_options={"isolation_level": level})
            yield session
            if write:
                session.commit()


def _require_supported(url: sa.URL) -> None:
    if (name := url.get_backend_name()) not in ("sqlite", "postgresql"):
        raise InputError(
            f"ax-rho cannot keep experiments in a {name} database. Use SQLite ('sqlite:///...') "
            "or PostgreSQL ('postgresql+psycopg://...')."
        )


def _located(url: sa.URL) -> tuple[sa.URL, Path | None]:
    """A SQLite URL with an absolute path, and that path unless the database is in memory."""
    name = url.database or ":memory:"
    is_uri = name.startswith("file:") and sa.util.asbool(url.query.get("uri", False))
    if is_uri:
        name = url2pathname(urlsplit(name).path)
    if name == ":memory:" or url.query.get("mode") == "memory":
        return url, None
    file = Path(name).absolute()
    return url.set(database=file.as_uri() if is_uri else str(file)), file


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
def _engine(address: sa.URL, creator: Callable[..., Any] | None) -> sa.Engine:
    # No pool: a job may idle for days between calls, or fork. Errors must not quote unit rows.
    options: dict[str, Any] = {"poolclass": sa.NullPool, "hide_parameters": True}
    if creator is not None:
        options["creator"] = creator
    if address.get_backend_name() == "sqlite":
        options["connect_args"] = {"timeout": _SQLITE_LOCK_WAIT_SECONDS}
        if address.database in (None, "", ":memory:"):
            options["poolclass"] = sa.StaticPool  # The database lives in its one connection.
    return sa.create_engine(address, **options)
