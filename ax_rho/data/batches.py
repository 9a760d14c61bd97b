"""A batch's unit rows, as stored in its trial's `run_metadata`. docs/storage.md has the format."""

import json
import operator
import secrets
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, compress, count, repeat
from typing import Any, Final, NotRequired, TypedDict

import numpy as np
import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from ax.core.experiment import Experiment
from ax.core.trial_status import TrialStatus
from torch import Tensor

from ax_rho.cache import Cache, Value, cache_of
from ax_rho.data.tables import codec, parquet
from ax_rho.data.tables.derived import Derived, values_of
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of
from ax_rho.data.tables.rounding import Rounded, of_arms
from ax_rho.errors import DamagedStateError, NewerFormatError

KEY = "ax_rho"
FORMAT = 3  # Of experiments, batches and exported policies alike.
# Keys in a generator run's metadata.
ASSIGNED, SEED, BATCH_LABEL = "ax_rho_draft", "ax_rho_seed", "ax_rho_batch"


class StoredPart(TypedDict):
    """The units of one call. docs/storage.md describes each key."""

    token: str
    key: str | None
    n_units: int
    usage: str
    units: codec.Blob
    arms: codec.Blob
    probabilities: codec.Blob
    outcomes: codec.Blob | None
    outcomes_token: str | None
    base: NotRequired[codec.Blob]  # if `probabilities` holds the weights of a `Rounded`
    counted: NotRequired[list[str]]
    shares: NotRequired[list[float]]
    partial: NotRequired[codec.Blob]
    partition: NotRequired[dict[str, Any]]


class StoredBatch(TypedDict):
    """A trial's `run_metadata["ax_rho"]`. docs/storage.md describes each key."""

    format: int
    arms: str
    encoding: str
    policy: str
    memory: str | None
    crc32: int
    unprotected_share: float
    accepting_units: bool
    closed: list[str]
    expected_units: NotRequired[int]
    totals: NotRequired[dict[str, list[float]]]
    log: NotRequired[dict[str, Any]]
    pieces: list[StoredPart]


_TABLES: Final = ("units", "arms", "probabilities", "outcomes")
_DISCARDED = (TrialStatus.FAILED, TrialStatus.ABANDONED, TrialStatus.STALE)


# The cache's slots for what `holding` keeps.
HELD_ROWS, HELD_FITS = "held rows", "held fits"


def new_token() -> str:
    """Tells versions of stored rows apart in the cache; it never enters a result."""
    return secrets.token_hex(8)


def _packed(value: pd.DataFrame | Tensor, folder: str | None, name: str) -> codec.Blob:
    """Rows as text to keep inside the experiment, or as a Parquet file in `folder`."""
    if folder is None:
        return codec.pack_tensor(value) if isinstance(value, Tensor) else codec.pack_table(value)
    if isinstance(value, Tensor):  # As one column, which spares transposing it.
        flat = pd.DataFrame({"0": value.cpu().numpy().reshape(-1)}, copy=False)
        return parquet.write(flat, folder, name) | {"shape": list(value.shape)}
    return parquet.write(value, folder, name)


def _table(blob: codec.Blob) -> pd.DataFrame:
    return parquet.read(blob) if "parquet" in blob else codec.unpack_table(blob)


def _tensor(blob: codec.Blob) -> Tensor:
    if "parquet" in blob:
        values = np.array(parquet.read(blob), order="C")
        return torch.from_numpy(values.reshape(blob.get("shape", values.shape)))
    return codec.unpack_tensor(blob)


def _rows_of(logged: Tensor | Rounded, rows: Tensor | slice = slice(None)) -> Tensor:
    return logged[rows].table() if isinstance(logged, Rounded) else logged[rows]


@dataclass(frozen=True, eq=False)
class BatchPart:
    """Units assigned in one call, and their outcomes so far. Rows are decoded on demand."""

    stored: StoredPart
    cache: Cache
    slot: tuple[int, int]  # the trial's index, and the part's position in it
    derived: Derived = field(default_factory=dict, kw_only=True)  # ratios and capped metrics

    @classmethod
    def pack(
        cls,
        units: pd.DataFrame,
        arm: Tensor,
        probabilities: Tensor | Rounded,
        usage: dict[str, float],
        folder: str | None = None,
    ) -> StoredPart:
        """`probabilities` is (n_units, n_arms), or one row if all units share it."""
        table = probabilities.weights if isinstance(probabilities, Rounded) else probabilities
        stored: StoredPart = {
            "token": new_token(),
            "key": None,
            "n_units": len(units),
            "usage": json.dumps(usage),
            "units": _packed(units, folder, "units"),
            "arms": _packed(arm.to(torch.int16), folder, "arms"),
            "probabilities": _packed(table, folder, "probabilities"),
            "outcomes": None,
            "outcomes_token": None,
        }
        if isinstance(probabilities, Rounded):
            stored["base"] = codec.pack_tensor(probabilities.base)
        return stored

    def with_outcomes(self, outcomes: pd.DataFrame) -> StoredPart:
        token = new_token()
        self.cache.put(self._kept("outcomes"), token, outcomes)
        blob = _packed(outcomes, self.folder, "outcomes")
        return self.stored | {"outcomes": blob, "outcomes_token": token}

    def copied_to(self, folder: str) -> StoredPart:
        """The same rows, as Parquet files in `folder`."""
        if folder == self.folder:
            return self.stored
        copy = self.stored.copy()
        for name in _TABLES:
            if (blob := self.stored[name]) is not None:
                read = _table if name in ("units", "outcomes") else _tensor
                copy[name] = _packed(read(blob), folder, name)
        return copy

    @property
    def folder(self) -> str | None:
        """Where the rows are, unless they are inside the experiment."""
        url = self.stored["units"].get("parquet")
        return None if url is None else url.rpartition("/")[0]

    @cached_property
    def partitioned(self) -> bool:
        """Whether this is a part of a Dask table, whose rows may not fit in memory together."""
        return "partition" in self.stored

    def _kept(self, name: str) -> tuple:
        """A cache slot. Partitions share theirs, so only the last one used stays in memory."""
        return name, None if self.partitioned else self.slot

    def __len__(self) -> int:
        return self.stored["n_units"]

    @cached_property
    def token(self) -> str:
        return self.stored["token"]

    @cached_property
    def version(self) -> tuple[str, str | None]:
        return self.token, f"{self.stored['outcomes_token']} {self.metrics} {self.derived}"

    @cached_property
    def usage(self) -> dict[str, float]:
        """The drawn total of each known metric and of each hard limit, by name."""
        return json.loads(self.stored["usage"])

    @property
    def units(self) -> pd.DataFrame:
        """`unit_id` and the stored columns. Only the part last used stays decoded."""
        return self._decoded("units", self.token, lambda: _table(self.stored["units"]))

    @property
    def unit_columns(self) -> list[str]:
        """The columns of `units`, which need not be read from Parquet for this."""
        blob = self.stored["units"]
        return list(blob["columns"] if "parquet" in blob else self.units)

    def design(self, encoding: Encoding) -> Tensor:
        return self._decoded("design", (self.token, encoding), lambda: encoding.design(self.units))

    def _decoded(self, name: str, key: object, decode: Callable[[], Value]) -> Value:
        if (held := self.cache.peek(HELD_ROWS, None)) is None:
            return self.cache.get(name, key, decode)
        return held.get((name, self.slot), key, decode)

    @property
    def keys(self) -> np.ndarray:
        return self.cache.get(self._kept("keys"), self.token, lambda: self.keys_in(UNIT_ID))

    def keys_in(self, column: str) -> np.ndarray:
        """Keys of the ids in a stored column; the units' own if the part lacks that column."""
        units = self.cache.peek("units", self.token)
        if units is None and self.folder is not None:
            units = parquet.read(self.stored["units"], [UNIT_ID, column])
        units = self.units if units is None else units
        return keys_of(units[column if column in units else UNIT_ID])

    @property
    def arm(self) -> Tensor:
        """Each unit's arm as a position in the snapshot's arms, (n_units,)."""
        blob = self.stored["arms"]
        return self.cache.get(self._kept("arm"), self.token, lambda: _tensor(blob).flatten()).long()

    def probabilities(self) -> Tensor:
        """(n_units, n_arms at the time); later arms had probability 0."""
        return self.probability_reader()(slice(None))

    def probability_reader(self) -> Callable[[Tensor | slice], Tensor]:
        """A function that gives some rows of `probabilities`, which may be too large to hold."""
        if (held := self.cache.peek(HELD_ROWS, None)) is None:
            return partial(_rows_of, self._logged())
        whole = held.get(("logged", self.slot), self.token, lambda: _rows_of(self._logged()))
        return whole.__getitem__

    def _logged(self) -> Tensor | Rounded:
        if self.propensity_only:
            return torch.tensor(self.stored["shares"], dtype=torch.float64).expand(len(self), -1)
        table = _tensor(self.stored["probabilities"])
        if "base" in self.stored:
            return Rounded(codec.unpack_tensor(self.stored["base"]), table)
        return table.expand(len(self), -1)

    @property
    def propensity_only(self) -> bool:
        """Whether a log gave only `propensity`. `probabilities` is then the batch's shares."""
        return "shares" in self.stored

    def propensity(self) -> Tensor:
        """Each unit's probability of the arm that it got, (n_units,)."""
        if self.propensity_only:
            return _tensor(self.stored["probabilities"]).flatten()
        known = self.cache.peek("propensity", self.token)
        return of_arms(self._logged(), self.arm) if known is None else known

    @property
    def attached(self) -> pd.DataFrame:
        """A column for each metric that has any outcome, with NaN where there is none."""
        if (blob := self.stored["outcomes"]) is None:
            return pd.DataFrame(index=range(len(self)))
        token = self.stored["outcomes_token"]
        return self.cache.get(self._kept("outcomes"), token, lambda: _table(blob))

    @cached_property
    def attached_metrics(self) -> list[str]:
        """The columns of `attached`, which need not be read for this."""
        if (blob := self.stored["outcomes"]) is None:
            return []
        return list(blob["columns"] if "parquet" in blob else self.attached)

    @cached_property
    def metrics(self) -> list[str]:
        """The metrics whose outcomes count: the batch is not waiting for the rest of them."""
        return self.stored.get("counted", [])

    @property
    def outcomes(self) -> pd.DataFrame:
        """The columns of `attached` that count. Models and estimates read only these."""
        attached = self.attached
        return attached if attached.shape[1] == len(self.metrics) else attached[self.metrics]

    def outcome(self, metric: str) -> np.ndarray:
        return values_of(self.derived, metric, self.attached_outcome)

    def attached_outcome(self, metric: str) -> np.ndarray:
        """A column of `outcomes`; NaN if it has none that count."""
        outcomes = self.outcomes
        return outcomes[metric].to_numpy() if metric in outcomes else np.full(len(self), np.nan)


@dataclass(frozen=True, eq=False)
class Batch:
    """One batch. Stored values are replaced, never changed in place."""

    trial: BaseTrial
    stored: StoredBatch
    cache: Cache
    derived: Derived = field(default_factory=dict, kw_only=True)

    @classmethod
    def of(cls, trial: BaseTrial, cache: Cache) -> "Batch | None":
        stored = (trial.run_metadata or {}).get(KEY)
        if stored is None:
            drawn = any(ASSIGNED in (run.gen_metadata or {}) for run in trial.generator_runs)
            if drawn and trial.status.expecting_data:
                raise DamagedStateError(f"Trial {trial.index} has lost its unit rows.")
            return None
        if stored["format"] > FORMAT:
            raise NewerFormatError(
                f"Trial {trial.index} is stored in format {stored['format']}, and this release of "
                f"ax-rho reads up to format {FORMAT}. Upgrade ax-rho."
            )
        batch = cls(trial, stored, cache)
        return batch if "closed" in stored else batch._from_format_1()

    def _from_format_1(self) -> "Batch":
        """Format 1 does not say which outcomes count, but a batch that has ended was closed."""

        def counted() -> list[str]:
            names = list(dict.fromkeys(n for part in self.parts for n in part.attached_metrics))
            for part in self.parts if self.trial.status.is_running else ():
                names = [n for n in names if n in part.attached and not part.attached[n].hasnans]
            return names

        names = self.cache.get(("counted", self.index), (self.version, self.trial.status), counted)
        stored = self.stored.copy()
        stored["closed"] = [] if self.trial.status.is_running else names
        stored["pieces"] = [
            part.stored | {"counted": [name for name in part.attached_metrics if name in names]}
            for part in self.parts
        ]
        return Batch(self.trial, stored, self.cache)

    @staticmethod
    def checksum(stored: StoredBatch) -> int:
        texts = stored["arms"], stored["encoding"], stored["policy"], stored["memory"] or ""
        return zlib.crc32("".join(texts).encode())

    def verify(self) -> None:
        """Raise if any stored byte has changed. A Parquet file's are checked when it is read."""
        if self.checksum(self.stored) != self.stored["crc32"]:
            raise DamagedStateError(f"Trial {self.index}'s policy does not match its checksum.")
        for part in self.stored["pieces"]:
            for blob in filter(None, (part.get("base"), *(part[name] for name in _TABLES))):
                (parquet.require_present if "parquet" in blob else codec.checked_bytes)(blob)

    def updated(self, **changes: Any) -> "Batch":
        self.trial.update_run_metadata({KEY: {**self.stored, **changes}})
        return replace(self, stored=self.trial.run_metadata[KEY])

    def revised(self, **changes: Any) -> "Batch":
        """`updated`, for changes that the checksum covers."""
        return self.updated(**changes, crc32=self.checksum({**self.stored, **changes}))  # type: ignore[typeddict-item]

    @cached_property
    def index(self) -> int:
        return self.trial.index

    @cached_property
    def parts(self) -> list[BatchPart]:
        """Unchanged parts are the objects of earlier snapshots, with what those worked out."""
        index, stored = self.index, self.stored["pieces"]
        slot = "parts", index, bool(self.derived)
        earlier, parts = self.cache.peek(slot, self.derived) or ([], [])
        if earlier is not stored:
            parts = [*parts[: len(stored)], *[None] * (len(stored) - len(parts))]
            changed = map(operator.is_not, stored, chain(earlier, repeat(None)))
            for position in compress(count(), changed):
                parts[position] = BatchPart(
                    stored[position], self.cache, (index, position), derived=self.derived
                )
            self.cache.put(slot, self.derived, (stored, parts))
        return parts

    @cached_property
    def partitioned(self) -> bool:
        return self.parts[0].partitioned

    @cached_property
    def n_units(self) -> int:
        return sum(map(operator.itemgetter("n_units"), self.stored["pieces"]))

    @cached_property
    def version(self) -> tuple:
        return tuple([part.version for part in self.parts]), tuple(sorted(self.abandoned_arms))

    @cached_property
    def counted_parts(self) -> list[BatchPart]:
        """Those with any outcome that counts. Adding units leaves them, and so the fit, alone."""
        return [part for part in self.parts if part.metrics]

    @cached_property
    def counted_version(self) -> tuple:
        return tuple([part.version for part in self.counted_parts]), frozenset(self.abandoned_arms)

    def version_for(self, metrics: Iterable[str]) -> tuple:
        """`counted_version`. A ratio's point moves with each batch, which no other metric minds."""
        if not self.derived or not self.derived.keys().isdisjoint(metrics):
            return self.counted_version
        parts = (replace(part, derived={}) for part in self.counted_parts)
        return tuple(part.version for part in parts), frozenset(self.abandoned_arms)

    @property
    def abandoned_arms(self) -> set[str]:
        return self.trial.abandoned_arm_names if isinstance(self.trial, BatchTrial) else set()

    @property
    def warnings(self) -> tuple[str, ...]:
        """What was found amiss in the log that the batch came from."""
        return tuple(self.stored.get("log", {}).get("warnings", ()))

    def used(self, name: str) -> float:
        return sum(part.usage.get(name, 0.0) for part in self.parts)


def batches_of(experiment: Experiment) -> list[Batch]:
    """Every trial with unit rows, in order, whether it counts or not."""
    cache, trials = cache_of(experiment), experiment.trials
    found = (Batch.of(trials[index], cache) for index in sorted(trials))
    return [batch for batch in found if batch is not None]


def counts(trial: BaseTrial) -> bool:
    """Whether a trial's data is used, and whether it takes up one of the batches."""
    return trial.status not in _DISCARDED


def discarded_trials(experiment: Experiment) -> set[int]:
    """The indices of those for which `counts` is false, without a look at every trial."""
    return set().union(*(experiment.trial_indices_by_status[status] for status in _DISCARDED))
