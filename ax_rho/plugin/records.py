"""A batch's unit rows, as stored in its trial's `run_metadata`. docs/storage.md has the format."""

import json
import secrets
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from torch import Tensor

from ax_rho.persistence.errors import DamagedStateError, NewerFormatError
from ax_rho.plugin.memo import Memo
from ax_rho.tables import codec
from ax_rho.tables.encoding import Encoding
from ax_rho.tables.ids import UNIT_ID, keys_of

KEY = "ax_rho"
FORMAT = 1
# Keys in a generator run's metadata.
DRAFT, SEED, BATCH_LABEL = "ax_rho_draft", "ax_rho_seed", "ax_rho_batch"

Stored = dict[str, Any]


def new_token() -> str:
    """Tells versions of stored rows apart in the memo; it never enters a result."""
    return secrets.token_hex(8)


@dataclass(frozen=True, eq=False)
class Piece:
    """Units assigned in one call, and their outcomes so far. Rows are decoded on demand."""

    stored: Stored
    memo: Memo
    slot: tuple[int, int]  # the trial's index, and the piece's position in it

    @classmethod
    def pack(
        cls, units: pd.DataFrame, arm: Tensor, probabilities: Tensor, usage: dict[str, float]
    ) -> Stored:
        """`probabilities` is (n_units, n_arms), or one row if all units share it."""
        return {
            "token": new_token(),
            "key": None,
            "n_units": len(units),
            "usage": json.dumps(usage),
            "units": codec.pack_table(units),
            "arms": codec.pack_tensor(arm.to(torch.int16)),
            "probabilities": codec.pack_tensor(probabilities),
            "outcomes": None,
            "outcomes_token": None,
        }

    def with_outcomes(self, outcomes: pd.DataFrame) -> Stored:
        token = new_token()
        self.memo.put(("outcomes", self.slot), token, outcomes)
        return self.stored | {"outcomes": codec.pack_table(outcomes), "outcomes_token": token}

    def __len__(self) -> int:
        return self.stored["n_units"]

    @property
    def token(self) -> str:
        return self.stored["token"]

    @property
    def version(self) -> tuple[str, str | None]:
        return self.token, self.stored["outcomes_token"]

    @property
    def usage(self) -> dict[str, float]:
        """The drawn total of each known metric and of each hard limit, by name."""
        return json.loads(self.stored["usage"])

    @property
    def units(self) -> pd.DataFrame:
        """`unit_id` and the stored columns. Only the piece last used stays decoded."""
        return self.memo.get("units", self.token, lambda: codec.unpack_table(self.stored["units"]))

    def design(self, encoding: Encoding) -> Tensor:
        return self.memo.get("design", (self.token, encoding), lambda: encoding.design(self.units))

    @property
    def keys(self) -> np.ndarray:
        return self.memo.get(("keys", self.slot), self.token, lambda: keys_of(self.units[UNIT_ID]))

    @property
    def arm(self) -> Tensor:
        """Each unit's arm as a position in the ledger's arms, (n_units,)."""
        blob = self.stored["arms"]
        return self.memo.get(
            ("arm", self.slot), self.token, lambda: codec.unpack_tensor(blob)
        ).long()

    def probabilities(self) -> Tensor:
        """(n_units, n_arms at the time); later arms had probability 0."""
        return codec.unpack_tensor(self.stored["probabilities"]).expand(len(self), -1)

    @property
    def outcomes(self) -> pd.DataFrame:
        """A column for each metric that has any outcome, with NaN where there is none."""
        if (blob := self.stored["outcomes"]) is None:
            return pd.DataFrame(index=range(len(self)))
        token = self.stored["outcomes_token"]
        return self.memo.get(("outcomes", self.slot), token, lambda: codec.unpack_table(blob))

    def outcome(self, metric: str) -> np.ndarray:
        outcomes = self.outcomes
        return outcomes[metric].to_numpy() if metric in outcomes else np.full(len(self), np.nan)


@dataclass(frozen=True, eq=False)
class Record:
    """One batch. Stored values are replaced, never changed in place."""

    trial: BaseTrial
    stored: Stored
    memo: Memo

    @classmethod
    def of(cls, trial: BaseTrial, memo: Memo) -> "Record | None":
        stored = (trial.run_metadata or {}).get(KEY)
        if stored is None:
            drawn = any(DRAFT in (run.gen_metadata or {}) for run in trial.generator_runs)
            if drawn and trial.status.expecting_data:
                raise DamagedStateError(f"Trial {trial.index} has lost its unit rows.")
            return None
        if stored["format"] > FORMAT:
            raise NewerFormatError(
                f"Trial {trial.index} is stored in format {stored['format']}, and this release of "
                f"ax-rho reads up to format {FORMAT}. Upgrade ax-rho."
            )
        return cls(trial, stored, memo)

    @staticmethod
    def checksum(stored: Stored) -> int:
        texts = (stored[name] or "" for name in ("arms", "encoding", "policy", "memory"))
        return zlib.crc32("".join(texts).encode())

    def verify(self) -> None:
        """Raise if any stored byte has changed."""
        if self.checksum(self.stored) != self.stored["crc32"]:
            raise DamagedStateError(f"Trial {self.index}'s policy does not match its checksum.")
        for piece in self.stored["pieces"]:
            for name in ("units", "arms", "probabilities", "outcomes"):
                if piece[name] is not None:
                    codec.checked_bytes(piece[name])

    def updated(self, **changes: Any) -> "Record":
        self.trial.update_run_metadata({KEY: self.stored | changes})
        return Record(self.trial, self.trial.run_metadata[KEY], self.memo)

    @property
    def index(self) -> int:
        return self.trial.index

    @cached_property
    def pieces(self) -> list[Piece]:
        stored = enumerate(self.stored["pieces"])
        return [Piece(piece, self.memo, (self.index, position)) for position, piece in stored]

    @property
    def n_units(self) -> int:
        return sum(piece["n_units"] for piece in self.stored["pieces"])

    @property
    def version(self) -> tuple:
        return tuple(piece.version for piece in self.pieces), tuple(sorted(self.abandoned_arms))

    @property
    def abandoned_arms(self) -> set[str]:
        return self.trial.abandoned_arm_names if isinstance(self.trial, BatchTrial) else set()

    def used(self, name: str) -> float:
        return sum(piece.usage.get(name, 0.0) for piece in self.pieces)


def counts(trial: BaseTrial) -> bool:
    """Whether a trial's data is used, and whether it takes up one of the batches."""
    return not (trial.status.is_failed or trial.status.is_abandoned or trial.status.is_stale)
