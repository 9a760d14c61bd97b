"""What a client knows to be in the database, so that a save writes only the difference."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa
from ax.core.data import Data, DataRow
from ax.core.experiment import Experiment
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.storage.sqa_store.encoder import Encoder

from ax_rho.persistence.checkpoint import attributes


@dataclass(frozen=True)
class Contents:
    """An experiment and its strategy at one moment, in a form that is cheap to compare.

    Trials and data share their values with the live objects, so comparing unchanged ones is a
    check of identity, whatever their size.
    """

    experiment: Experiment | None = field(default=None, compare=False)
    settings: str = ""
    trials: dict[int, dict[str, Any]] = field(default_factory=dict)
    data: dict[int, list[DataRow]] = field(default_factory=dict)
    strategy: GenerationStrategy | None = field(default=None, compare=False)
    nodes: str = ""
    n_generator_runs: int = 0

    @classmethod
    def of(
        cls, experiment: Experiment, strategy: GenerationStrategy | None, encoder: Encoder
    ) -> "Contents":
        data = defaultdict(list)
        for row in experiment.data._data_rows:
            data[row.trial_index].append(row)
        contents = cls(
            experiment=experiment,
            settings=_as_text(settings_row(experiment, encoder)),
            trials={index: attributes(trial) for index, trial in experiment.trials.items()},
            data=dict(data),
        )
        if strategy is None:
            return contents
        n_runs = len(strategy._generator_runs)
        nodes = _as_text(strategy_row(strategy, encoder, first_run=n_runs))
        return replace(contents, strategy=strategy, nodes=nodes, n_generator_runs=n_runs)


@dataclass(frozen=True)
class Stored:
    """The last state read or written, and its rows' keys.

    The `db_id` on Ax objects is never trusted: it may come from another database, or from a
    transaction that was rolled back.
    """

    contents: Contents = field(default_factory=Contents)
    revision: str | None = None
    experiment_id: int | None = None
    strategy_id: int | None = None
    trial_ids: dict[int, int] = field(default_factory=dict)


def settings_row(experiment: Experiment, encoder: Encoder) -> Any:
    """The experiment's row with its search space, metrics and runner, but no trials or data."""
    shell = copy.copy(experiment)
    shell._trials, shell.data = {}, Data()
    shell._trials_have_ttl = False
    return without(unkeyed(encoder.experiment_to_sqa(shell)), "trials", "data")


def strategy_row(strategy: GenerationStrategy, encoder: Encoder, *, first_run: int) -> Any:
    """The strategy's row, with its generator runs from `first_run` on."""
    shell = copy.copy(strategy)
    shell._generator_runs = strategy._generator_runs[first_run:]
    return unkeyed(encoder.generation_strategy_to_sqa(shell, experiment_id=None))


def owned_rows(row: Any) -> Iterator[Any]:
    """A row and all loaded rows that are deleted with it."""
    yield row
    state = sa.inspect(row)
    for relation in state.mapper.relationships:
        if relation.cascade.delete_orphan and (owned := state.dict.get(relation.key)):
            for child in owned if relation.uselist else [owned]:
                yield from owned_rows(child)


def unkeyed(row: Any) -> Any:
    for part in owned_rows(row):
        part.id = None
    return row


def without(row: Any, *names: str) -> Any:
    """Drop attributes from a new row, so that merging it leaves their stored values alone."""
    for name in names:
        del sa.inspect(row).dict[name]
    return row


def _as_text(row: Any) -> str:
    columns = [
        [getattr(part, column.key) for column in sa.inspect(part).mapper.column_attrs]
        for part in owned_rows(row)
    ]
    return json.dumps(columns, default=str)
