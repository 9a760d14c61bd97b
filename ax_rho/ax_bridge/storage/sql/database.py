"""Connections, transactions and tables."""

import atexit
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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

from ax_rho.ax_bridge.storage.sql.open_parts import PARTS
from ax_rho.errors import ConflictError, InputError

_SQLITE_LOCK_WAIT_SECONDS = 120
_POSTGRESQL_SETUP_LOCK = int.from_bytes(b"ax_rho")
# The SQLite connection that last wrote, and its file's state. A list, so that threads can pop it.
_IDLE: list[tuple[sa.Connection, tuple]] = []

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
    def transaction(self, *, write: bool, create: bool = False) -> Iterator[sa.Connection]:
        """A connection that sees one state of the database, and commits only if `write`."""
        with ExitStack() as stack:
            connection = stack.enter_context(self._connect(create))
            if connection.dialect.name == "sqlite":
                # The driver would begin only at the first write, and leave reads and DDL outside.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            else:
                level = "READ COMMITTED" if write else "REPEATABLE READ"
                connection.execution_options(isolation_level=level).begin()
            yield connection
            if write:
                connection.commit()
                if (version := self._version()) is not None and os.name == "posix":
                    _IDLE.append((connection, version))  # Windows could not move an open file.
                    stack.pop_all()

    def _connect(self, create: bool) -> sa.Connection:
        """A new connection, unless the last one's file is just as this process left it.

        SQLite parses the whole schema for each connection, which costs as much as a small write.
        """
        if (idle := _take_idle(version := self._version())) is not None:
            return idle
        if self.file is not None and version is None:
            if not create:
                raise ConflictError(
                    f"The database {self.file} is no longer there. Nothing was saved."
                )
            if not self.file.parent.is_dir():
                raise InputError(f"There is no folder {self.folder} for the database.")
        engine = get_engine() if self.url is None else _engine(self.url, self.config.creator)
        _require_supported(engine.url)
        connection = engine.connect()
        if engine.dialect.name == "sqlite":
            # Some builds zero each freed page, which doubles the cost of rewriting a large batch.
            connection.exec_driver_sql("PRAGMA secure_delete = FAST")
        return connection

    def _version(self) -> tuple | None:
        if self.file is None or not self.file.exists():
            return None
        found = self.file.stat()
        return os.getpid(), self.url, found.st_ino, found.st_size, found.st_ctime_ns


def _take_idle(version: tuple | None) -> sa.Connection | None:
    """The idle connection, if it left the file at `version`. Any other is closed."""
    with suppress(IndexError):
        connection, left_at = _IDLE.pop()
        if left_at == version:
            return connection
        connection.close()
    return None


atexit.register(_take_idle, None)


def session_on(connection: sa.Connection) -> Session:
    """For Ax's mapped classes, within the connection's transaction."""
    return Session(connection, autoflush=False, expire_on_commit=False)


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


def create_tables(connection: sa.Connection) -> None:
    """Create what is missing. Others who call this wait until the transaction ends."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRESQL_SETUP_LOCK)))
    Base.metadata.create_all(connection)
    for table in (REVISIONS, PARTS):
        table.create(connection, checkfirst=True)


def has_table(connection: sa.Connection, table: sa.Table) -> bool:
    return sa.inspect(connection).has_table(table.name)


@cache
def _engine(address: sa.URL, creator: Callable[..., Any] | None) -> sa.Engine:
    # No pool: a job may idle for days between calls, or fork. Errors must not quote unit rows.
    options: dict[str, Any] = {"poolclass": sa.NullPool, "hide_parameters": True}
    if creator is not None:
        options["creator"] = creator
    if address.get_backend_name() == "sqlite":
        options["connect_args"] = {"timeout": _SQLITE_LOCK_WAIT_SECONDS, "check_same_thread": False}
        if address.database in (None, "", ":memory:"):
            options["poolclass"] = sa.StaticPool  # The database lives in its one connection.
    return sa.create_engine(address, **options)
