"""An empty database for each test: a SQLite file, or one on a PostgreSQL server started here."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa
from ax.api.configs import StorageConfig

_numbers = itertools.count()


def _server_programs():
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].resolve().parent if found else None


@pytest.fixture(scope="session")
def postgresql_socket():
    """The folder of a private server's Unix socket. The server opens no network port."""
    programs = _server_programs()
    if programs is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("no PostgreSQL server is installed (Debian: apt-get install postgresql)")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    # Not under tmp_path, which another user cannot enter, and which is too long for a socket.
    with tempfile.TemporaryDirectory(prefix="pg") as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, capture_output=True)

        run("initdb", "--username=ax", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "-l", f"{folder}/log", "-o", f"-k {folder} -c listen_addresses=''", "start")
        try:
            yield folder
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", "postgresql"])
def storage(request, tmp_path):
    if request.param == "sqlite":
        return StorageConfig(url=f"sqlite:///{tmp_path}/ax.db")
    host, name = request.getfixturevalue("postgresql_socket"), f"test_{next(_numbers)}"
    admin = sa.create_engine(
        f"postgresql+psycopg://ax@/postgres?host={host}",
        isolation_level="AUTOCOMMIT",
        poolclass=sa.NullPool,
    )
    with admin.connect() as connection:
        connection.execute(sa.text(f"CREATE DATABASE {name}"))
    return StorageConfig(url=f"postgresql+psycopg://ax@/{name}?host={host}")
