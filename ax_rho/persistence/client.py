"""Ax's `Client`, with every change made whole or not at all, in memory and in storage."""

import json
import operator
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.util import find_spec
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ax.api.client import Client
from ax.api.configs import StorageConfig
from ax.core.experiment import Experiment
from ax.exceptions.core import UserInputError
from ax.orchestration.orchestrator import Orchestrator, OrchestratorOptions
from ax.orchestration.orchestrator_options import TrialType

from ax_rho.errors import NewerFormatError, decoding
from ax_rho.files import write_json
from ax_rho.persistence import json_file
from ax_rho.persistence.checkpoint import Checkpoint

if _HAS_SQL := find_spec("sqlalchemy") is not None:
    from ax_rho.persistence import sql

FORMAT_VERSION = 1
_KEY = "ax_rho"
_SEED_BITS = 32  # Ax hands the seed to NumPy's global generator, which takes no more.

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _atomic(
    verb: Callable[Concatenate[Any, Arguments], Result],
) -> Callable[Concatenate[Any, Arguments], Result]:
    @wraps(verb)
    def in_transaction(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self._transaction():
            return verb(self, *args, **kwargs)

    return in_transaction


class StoredClient(Client):
    """A `Client` whose verbs either take full effect or none.

    With `storage_config`, a verb returns only after its change is committed, and raises
    `ConflictError` if another client wrote the experiment first. The seed is kept on the
    experiment, so it survives saving and loading; without one, a fresh seed is drawn.
    """

    def __init__(
        self, storage_config: StorageConfig | None = None, random_seed: int | None = None
    ) -> None:
        if storage_config is not None and not _HAS_SQL:
            raise ImportError("`storage_config` needs SQLAlchemy: pip install 'ax-rho[sql]'.")
        # Ax is not told of the database, which turns its own piecemeal saves off.
        super().__init__(random_seed=None if random_seed is None else operator.index(random_seed))
        self._storage_config = storage_config
        self._stored: sql.Stored | None = None
        self._changed: set[int] | None = None

    configure_experiment = _atomic(Client.configure_experiment)
    configure_optimization = _atomic(Client.configure_optimization)
    configure_generation_strategy = _atomic(Client.configure_generation_strategy)
    configure_runner = _atomic(Client.configure_runner)
    configure_metrics = _atomic(Client.configure_metrics)
    configure_tracking_metrics = _atomic(Client.configure_tracking_metrics)
    set_experiment = _atomic(Client.set_experiment)
    set_optimization_config = _atomic(Client.set_optimization_config)
    set_generation_strategy = _atomic(Client.set_generation_strategy)
    get_next_trials = _atomic(Client.get_next_trials)
    complete_trial = _atomic(Client.complete_trial)
    attach_data = _atomic(Client.attach_data)
    attach_trial = _atomic(Client.attach_trial)
    attach_baseline = _atomic(Client.attach_baseline)
    mark_trial_failed = _atomic(Client.mark_trial_failed)
    mark_trial_abandoned = _atomic(Client.mark_trial_abandoned)
    mark_trial_early_stopped = _atomic(Client.mark_trial_early_stopped)

    def run_trials(
        self,
        max_trials: int,
        parallelism: int = 1,
        tolerated_trial_failure_rate: float = 0.5,
        initial_seconds_between_polls: int = 1,
    ) -> None:
        """As in Ax. Each of the orchestrator's saves is one transaction."""
        options = OrchestratorOptions(
            max_pending_trials=parallelism,
            tolerated_trial_failure_rate=tolerated_trial_failure_rate,
            init_seconds_between_polls=initial_seconds_between_polls,
            trial_type=self._prepare_run(),
        )
        _ClientOrchestrator(self, options).run_n_trials(max_trials=max_trials)
        self._save()

    def save_to_json_file(
        self, filepath: str | os.PathLike[str] = "ax_client_snapshot.json"
    ) -> None:
        """Save everything to one file. If that fails, a file already there stays as it was."""
        write_json(self._to_json_snapshot(), filepath)

    @classmethod
    def load_from_json_file(
        cls,
        filepath: str | os.PathLike[str] = "ax_client_snapshot.json",
        storage_config: StorageConfig | None = None,
    ) -> Self:
        """Resume from a file. With `storage_config`, also copy the experiment to that database."""
        source = f"the experiment in {os.fspath(filepath)!r}"
        with open(filepath, encoding="utf-8-sig") as file, decoding(source):
            snapshot = json.load(file)
        client = cls(storage_config=storage_config)
        with client._transaction(), decoding(source):
            _check_format(snapshot["experiment"]["properties"])
            client._maybe_experiment, client._maybe_generation_strategy = json_file.restore(
                snapshot, storage_config
            )
            client._check_loaded()
        return client

    @classmethod
    def load_from_database(
        cls, experiment_name: str, storage_config: StorageConfig | None = None
    ) -> Self:
        """Resume from a database. Loading writes nothing, so it never disturbs a running job."""
        if storage_config is None:
            raise UserInputError("Pass `storage_config=StorageConfig(url=...)` to say where.")
        client = cls(storage_config=storage_config)
        client._stored = sql.load(storage_config, experiment_name, _check_format)
        client._maybe_experiment = client._stored.contents.experiment
        client._maybe_generation_strategy = client._stored.contents.strategy
        with decoding(f"experiment {experiment_name!r} from the database"):
            client._keep_seed(client._experiment)
            client._check_loaded()
        return client

    @contextmanager
    def _transaction(self) -> Iterator[set[int]]:
        """Store the block's changes on leaving it; on any exception, undo them in memory too.

        Yields a set for the indices of trials that the block creates or alters. A block inside
        another is stored with the outer one.
        """
        checkpoint = Checkpoint(self)
        outermost = self._changed is None
        if self._changed is None:
            self._changed = set()
        try:
            yield self._changed
            if self._maybe_experiment is not None:
                self._keep_seed(self._maybe_experiment)
            if outermost:
                self._save()
                self._changed = None
        except BaseException:
            # This rewinds `_stored` too: if the commit did go through, the next one conflicts.
            checkpoint.restore()
            raise

    def _prepare_run(self) -> TrialType:
        """For subclasses: get ready for `run_trials`, and say which kind of trial it makes."""
        return TrialType.TRIAL

    def _check_loaded(self) -> None:
        """For subclasses: raise if the experiment just loaded is not whole."""

    def _save(self) -> None:
        if self._storage_config is not None and self._maybe_experiment is not None:
            self._stored = sql.save(
                self._storage_config,
                self._maybe_experiment,
                self._maybe_generation_strategy,
                self._stored,
                self._changed or set(),
            )

    def _keep_seed(self, experiment: Experiment) -> None:
        _check_format(experiment._properties)
        kept = experiment._properties.get(_KEY, {})
        seed = kept.get("seed", self._random_seed)
        if self._random_seed not in (None, seed):
            raise UserInputError(
                f"The experiment already has the seed {seed}, and this client has "
                f"{self._random_seed}. Use a new client, without `random_seed`."
            )
        self._random_seed = secrets.randbits(_SEED_BITS) if seed is None else seed
        wanted = {"seed": self._random_seed, "format": FORMAT_VERSION}
        experiment._properties.setdefault(_KEY, {}).update(wanted)

    def _to_json_snapshot(self) -> dict[str, Any]:
        return json_file.snapshot(self)


class _ClientOrchestrator(Orchestrator):
    """Sends the orchestrator's saves through the client's revision check."""

    def __init__(self, client: StoredClient, options: OrchestratorOptions) -> None:
        self._client = client
        super().__init__(client._experiment, client._generation_strategy_or_choose(), options)

    def _save_or_update_trials_in_db_if_possible(self, *args: Any, **kwargs: Any) -> bool:
        self._client._save()
        return self._client._storage_config is not None


def _check_format(properties: dict[str, Any]) -> None:
    version = properties.get(_KEY, {}).get("format", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"The experiment is stored in format {version}, and this release of ax-rho reads up "
            f"to format {FORMAT_VERSION}. Upgrade ax-rho."
        )
