"""What is worked out from an experiment and worth keeping. None of it is state."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from ax.core.experiment import Experiment

Value = TypeVar("Value")


class Cache:
    """Named slots that each hold one value, for as long as its key stays the same.

    Caches are all equal and their copies are empty, so an object that Ax compares may hold one.
    """

    def __init__(self) -> None:
        self._slots: dict[Hashable, tuple[Any, Any]] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cache)

    def __reduce__(self) -> tuple:
        return Cache, ()

    def get(self, slot: Hashable, key: Any, compute: Callable[[], Value]) -> Value:
        held = self._slots.get(slot)
        if held is None or held[0] != key:
            held = self._slots[slot] = key, compute()
        return held[1]

    def put(self, slot: Hashable, key: Any, value: Any) -> None:
        self._slots[slot] = key, value

    def peek(self, slot: Hashable, key: Any) -> Any:
        held = self._slots.get(slot)
        return held[1] if held is not None and held[0] == key else None

    def fold(
        self, slot: Hashable, keys: Sequence[Any], step: Callable[[Value, int], Value], start: Value
    ) -> Value:
        """`step` over positions 0, 1, ... of `keys`, resumed where an earlier call stopped."""
        done, value = self._slots.get(slot, ([], start))
        if done != list(keys[: len(done)]):
            done, value = [], start
        for position in range(len(done), len(keys)):
            value = step(value, position)
        self._slots[slot] = list(keys), value
        return value


class PerExperiment(Generic[Value]):
    """A value for each experiment, which goes when it does: so no value may refer to it."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._values: dict[int, Value] = {}  # Experiments cannot be dictionary keys.

    def __call__(self, experiment: Experiment) -> Value:
        if id(experiment) not in self._values:
            self._values[id(experiment)] = self._make()
            weakref.finalize(experiment, self._values.pop, id(experiment), None)
        return self._values[id(experiment)]


_CACHES = PerExperiment(Cache)


def cache_of(experiment: Experiment) -> Cache:
    return _CACHES(experiment)
