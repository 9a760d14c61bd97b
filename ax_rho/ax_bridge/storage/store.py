"""Makes each change to a client whole or not at all, in memory and in storage."""

import inspect
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from ax.api.client import Client
from ax.api.configs import StorageConfig

from ax_rho.ax_bridge.carried import check_format, settle
from ax_rho.ax_bridge.node import note_strategy
from ax_rho.ax_bridge.private import TrialReader, experiment_of, give, strategy_of
from ax_rho.ax_bridge.storage import json_file
from ax_rho.ax_bridge.storage.moved import follow_rows
from ax_rho.ax_bridge.storage.undo import Checkpoint
from ax_rho.data.batches import batches_of
from ax_rho.errors import InputError, decoding, encoding
from ax_rho.files import digest, write_json

if _HAS_SQL := find_spec("sqlalchemy") is not None:
    from ax_rho.ax_bridge.storage import sql

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)
Verb = Callable[Concatenate[Any, Arguments], Result]

_SAVED_IN = "ax_rho_folder"  # In a JSON file: the folder that it was written to.


class Store:
    """A client's database, the JSON files that it has seen, and its lock."""

    def __init__(self, client: Client, config: StorageConfig | None) -> None:
        if config is not None and not _HAS_SQL:
            raise ImportError("`storage_config` needs SQLAlchemy: pip install 'ax-rho[sql]'.")
        self.lock = threading.RLock()
        self._client, self._config = client, config
        self._database = None if config is None else sql.Database(config)
        self._stored: Any = None if config is None else sql.Stored()
        self._latest = Checkpoint.empty()
        self._digests: dict[Path, str] = {}  # of each file when this client last read or wrote it
        self._depth = 0
        self._reader: TrialReader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None, "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    @contextmanager
    def transaction(self, *, claim: bool = False) -> Iterator[None]:
        """Store the block's changes on leaving it; on any exception, undo them in memory too.

        A block inside another is stored with the outer one.

        Args:
            claim: Check that nobody else has written, even if the block changes nothing.
        """
        with self.lock:
            before, stored, depth = self._checkpoint(), self._stored, self._depth
            try:
                self._depth += 1
                yield
                if (experiment := experiment_of(self._client)) is not None:
                    self._reader = TrialReader.of(experiment)  # Later snapshots then share it.
                    settle(self._client)
                    if depth == 0 and self._database is not None:
                        state = self._checkpoint()
                        self._stored = sql.save(self._database, state, self._stored, claim=claim)
            except BaseException:
                before.restore()
                self._stored = stored  # If the commit did go through, the next one conflicts.
                raise
            finally:
                self._depth = depth

    def as_json(self) -> dict[str, Any]:
        if (experiment := experiment_of(self._client)) is None:
            raise InputError("There is no experiment to save yet; call configure_experiment.")
        return json_file.snapshot(experiment, strategy_of(self._client), self._config)

    def save_file(self, filepath: str | os.PathLike[str]) -> None:
        path = Path(filepath).resolve()
        state = self.as_json() | {_SAVED_IN: str(path.parent)}
        with encoding():
            self._digests[path] = write_json(state, path, expected=self._digests.get(path))

    def load_file(self, filepath: str | os.PathLike[str]) -> None:
        path, source = Path(filepath).resolve(), f"the experiment in {os.fspath(filepath)!r}"
        with open(path, encoding="utf-8-sig") as file, decoding(source):
            self._digests[path] = digest(file.buffer)
            file.seek(0)
            state = json.load(file)
        with self.transaction(), decoding(source):
            check_format(state["experiment"]["properties"])
            give(self._client, *json_file.restore(state, self._config))
            self._resume(state.get(_SAVED_IN), path.parent)

    def load_database(self, name: str) -> None:
        if self._database is None:
            raise InputError("Pass `storage_config=StorageConfig(url=...)` to say where.")
        loaded = sql.load(self._database, name)
        give(self._client, loaded.experiment, loaded.strategy)
        self._stored = replace(loaded.keys, state=self._checkpoint())
        with decoding(f"experiment {name!r} from the database"):
            self._resume(loaded.saved_in, self._database.folder)

    def _resume(self, saved_in: str | None, found_in: Path | None) -> None:
        """Mend and check what was just loaded. Any change is stored with the next call."""
        experiment = experiment_of(self._client)
        assert experiment is not None
        note_strategy(experiment, strategy_of(self._client))
        follow_rows(experiment, saved_in, found_in)
        settle(self._client)
        for batch in batches_of(experiment):
            batch.verify()

    def _checkpoint(self) -> Checkpoint:
        self._latest = Checkpoint.of(self._client, self._latest)
        return self._latest


def atomic(verb: Verb[Arguments, Result]) -> Verb[Arguments, Result]:
    """Run a client's method as one transaction of its store."""

    @wraps(verb)
    def in_transaction(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self._store.transaction():
            return verb(self, *args, **kwargs)

    return in_transaction


def one_call_at_a_time(*, except_for: str) -> Callable[[Class], Class]:
    """Make threads take turns in a client's public methods, the inherited ones included."""

    def locked(verb: Verb[Arguments, Result]) -> Verb[Arguments, Result]:
        @wraps(verb)
        def in_turn(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with self._store.lock:
                return verb(self, *args, **kwargs)

        return in_turn

    def decorate(cls: Class) -> Class:
        for name, verb in inspect.getmembers_static(cls, inspect.isfunction):
            if not name.startswith("_") and name != except_for:
                setattr(cls, name, locked(verb))
        return cls

    return decorate
