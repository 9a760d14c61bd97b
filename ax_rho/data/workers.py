"""Runs our own functions on Dask workers. Dask is imported only when it is needed."""

import pickle
import secrets
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import pandas as pd

Item = TypeVar("Item")
Result = TypeVar("Result")
Delayed = Any

_BUCKET, _INDEX = "ax_rho bucket", "ax_rho index"
_in_task = ContextVar("in_task", default=False)


def is_dask(table: object) -> bool:
    return hasattr(table, "__dask_graph__")


def shipped(function: Callable[..., Any]) -> Callable[..., Delayed]:
    """`function` as a maker of tasks. It is sent once, with all it refers to but the caches.

    Each task unpickles a copy of its own, so tasks share nothing and leave nothing behind.
    """
    import dask

    parcel = _parcel(function)
    return lambda *arguments: dask.delayed(_run)(parcel, *arguments)


def on_partitions(function: Callable[..., pd.DataFrame], table: Any, given: Any, meta: Any) -> Any:
    """`function(partition, given)` for a Dask table, as one that Dask knows to line up with it."""
    arguments = _parcel(function), given
    return table.map_partitions(_run_on, *arguments, meta=meta, enforce_metadata=False)


def _run_on(partition: pd.DataFrame, parcel: bytes, given: Any) -> pd.DataFrame:
    return _run(parcel, partition, given)


def _parcel(function: Callable[..., Any]) -> Delayed:
    import cloudpickle
    import dask

    return dask.delayed(cloudpickle.dumps(function), name=f"ax-rho-{secrets.token_hex(8)}")


def _run(parcel: bytes, *arguments: Any) -> Any:
    before = _in_task.set(True)
    try:
        return pickle.loads(parcel)(*arguments)
    finally:
        _in_task.reset(before)


def compute(tasks: Sequence[Delayed]) -> list[Any]:
    import dask

    return list(dask.compute(*tasks))


def each(function: Callable[[Item], Result], items: Sequence[Item], spread: bool) -> list[Result]:
    """`function` of every item: as Dask tasks if `spread`, and otherwise here."""
    if not spread or _in_task.get():
        return [function(item) for item in items]
    task = shipped(lambda position: function(items[position]))
    return compute([task(position) for position in range(len(items))])


def addressed(frame: pd.DataFrame, bucket: np.ndarray | int) -> pd.DataFrame:
    """A table marked for `regroup`, with a bucket for each row."""
    marked = frame.assign(**{_BUCKET: bucket, _INDEX: frame.index})
    return marked.astype({_BUCKET: "int64"}).reset_index(drop=True)


def regroup(parts: Sequence[Delayed], empty: pd.DataFrame, n_buckets: int) -> list[Delayed]:
    """The rows of `addressed` tables, bucket by bucket, in no fixed order.

    `empty` has the tables' columns and index, and no rows.
    """
    import dask
    import dask.dataframe as dd

    if n_buckets == 1:
        buckets = [dask.delayed(pd.concat)(list(parts))]
    else:
        with dask.config.set({"dataframe.convert-string": False}):
            table = dd.from_delayed(list(parts), addressed(empty, 0), verify_meta=False)
            divisions = [*range(n_buckets), n_buckets - 1]
            buckets = table.set_index(_BUCKET, divisions=divisions).to_delayed()
    return [dask.delayed(_unaddressed)(bucket, empty.index.name) for bucket in buckets]


def _unaddressed(frame: pd.DataFrame, index_name: Hashable) -> pd.DataFrame:
    frame = frame.set_index(_INDEX).rename_axis(index_name)
    return frame.drop(columns=_BUCKET, errors="ignore")
