"""An experiment's units and arms at one moment, and the fold that reads their rows."""

import hashlib
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Concatenate, TypedDict, TypeVar

import pandas as pd
import torch

from ax_rho.cache import Cache, Value
from ax_rho.data import workers
from ax_rho.data.arms import Arms
from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.settings import Settings
from ax_rho.data.tables import codec, formula
from ax_rho.data.tables.derived import Derived
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.frames import select

Reader = TypeVar("Reader", bound="Log")


class Properties(TypedDict, total=False):
    """What ax-rho keeps on the experiment itself. docs/storage.md describes each key."""

    format: int
    seed: int
    strategy: str
    catalogue: str
    added: str
    retired: str
    derived: str
    rows: str
    sums: list[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Log:
    """The batches of units, with all that it takes to read them. It knows no goal and no plan.

    Rows may be too many to hold, and may lie with Dask's workers. So they are read through
    `per_part`, or through `blocks.py`, and never by a loop of the caller's own.
    """

    properties: Properties
    strategy: str | None  # the stored text of `settings` and `allocator`
    settings: Settings
    allocator: Any  # None until the experiment has had one of our strategies
    all_batches: Sequence[Batch]
    batches: Sequence[Batch]  # those that count: not failed or abandoned
    known_metrics: list[str]  # given in advance rather than observed
    arms: Arms
    unit_terms: list[formula.Term]  # the products of unit columns that the model uses
    encoding: Encoding
    is_limited: bool  # whether any budget, share or guardrail ties units together
    seed: int
    cache: Cache
    derived: Derived = field(default_factory=dict)  # ratios and capped metrics
    display_names: Mapping[str, str] = field(default_factory=dict)  # see `shown`
    live_only: bool = False  # whether results leave out the arms that are no longer in use
    first_arm: int = 0  # of the part of the run that results are for

    @cached_property
    def answers(self) -> Cache:
        """Results for this moment alone, which the parts of one verb share. A view has its own."""
        return Cache()

    @property
    def features(self) -> list[str]:
        return features_in(self.unit_terms)

    @property
    def reference(self) -> int:
        """The arm that results compare the others with, unless they are told another."""
        return self.first_arm if self.arms.status_quo is None else self.arms.status_quo

    @property
    def rule_columns(self) -> list[str]:
        return self.settings.rule_columns

    @cached_property
    def cluster(self) -> str | None:
        """The column that joins units in results: the strategy's, or else an attached log's."""
        logged = (batch.stored.get("log", {}).get("cluster") for batch in self.batches)
        return self.settings.cluster or next(filter(None, logged), None)

    @cached_property
    def strata(self) -> tuple[str, ...]:
        """The columns whose groups have levels of their own in results, from the same places."""
        logged = (batch.stored.get("log", {}).get("strata") for batch in self.batches)
        return tuple(self.settings.strata or next(filter(None, logged), ()))

    @cached_property
    def setup(self) -> tuple:
        """Equal for logs whose strategy and arms call for the same terms in a model."""
        columns = self.settings.formula and self.encoding.columns
        described = repr(self.arms.space), self.properties.get("catalogue"), self.known_metrics
        return self.strategy, self.arms.parameters, described, columns

    @property
    def parts(self) -> list[BatchPart]:
        return [part for batch in self.batches for part in batch.parts]

    @property
    def metrics(self) -> list[str]:
        """Those with any unit outcome that counts."""
        return list(dict.fromkeys(name for part in self.parts for name in part.metrics))

    def per_part(
        self,
        name: Hashable,
        summarise: Callable[[BatchPart], Value],
        parts: Sequence[BatchPart] | None = None,
        *,
        given: object = None,
        outcomes: bool = True,
    ) -> list[Value]:
        """A small summary of each part, made where its rows are, and again only if they change.

        Args:
            name: What the summary is.
            summarise: It may be run by a worker.
            parts: By default those of all the batches that count.
            given: Whatever else the summary depends on.
            outcomes: False if it reads none, and so need not be made again when they arrive.
        """
        parts = self.parts if parts is None else parts
        keys = [(part.version if outcomes else part.token, given) for part in parts]
        found = [self.cache.peek((name, p.slot), key) for p, key in zip(parts, keys, strict=True)]
        new = [position for position, summary in enumerate(found) if summary is None]
        for at, summary in zip(new, each_part(summarise, [parts[at] for at in new]), strict=True):
            self.cache.put((name, parts[at].slot), keys[at], summary)
            found[at] = summary
        return found

    def described(self, table: pd.DataFrame, what: str) -> pd.DataFrame | None:
        """The columns that describe a table's people; None if it has none of the features."""
        return described_by(table, what, self.features, self.rule_columns)

    def shown(self, name: str) -> str:
        """What a report's reader calls a metric or a feature."""
        return self.display_names.get(name, name)

    def salt(self, *purpose: object) -> int:
        """A 63-bit number fixed by the seed and `purpose`."""
        digest = hashlib.sha256(json.dumps([self.seed, *purpose]).encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1

    def generator(self, *purpose: object) -> torch.Generator:
        return torch.Generator().manual_seed(self.salt(*purpose))

    def remembered(self, signature: int, before: int | None = None) -> dict[str, torch.Tensor]:
        """What the allocator last kept under `signature`, having seen trials `before` an index."""
        batches = (b for b in reversed(self.batches) if before is None or b.index <= before)
        if (text := next(filter(None, (b.stored["memory"] for b in batches)), None)) is None:
            return {}
        memory = self.cache.get("memory", text, lambda: codec.loads(text))
        return dict(memory) if memory.get("signature") == signature else {}


def each_part(function: Callable[[BatchPart], Value], parts: Sequence[BatchPart]) -> list[Value]:
    """`function` of every part, on Dask's workers if any of them came from Dask."""
    return workers.each(function, parts, any(part.partitioned for part in parts))


def once(
    function: Callable[Concatenate[Reader, ...], Value],
) -> Callable[Concatenate[Reader, ...], Value]:
    """Work out `function(log, *arguments)` only once for each log or snapshot, and arguments."""

    @wraps(function)
    def shared(log: Reader, /, *arguments: Hashable) -> Value:
        slot = function.__name__, *arguments
        return log.answers.get(slot, None, lambda: function(log, *arguments))

    return shared


def features_in(terms: Sequence[formula.Term]) -> list[str]:
    return list(dict.fromkeys(name for term in terms for name in term))


def described_by(
    table: pd.DataFrame, what: str, features: list[str], rule_columns: list[str]
) -> pd.DataFrame | None:
    if len(select(table, [], what, features or rule_columns).columns) == 0:
        return None
    return select(table, features, f"The {what} table", rule_columns)
