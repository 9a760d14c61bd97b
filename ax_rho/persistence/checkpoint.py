"""Undo in memory: Ax objects change in place, so a failed call has to put them back."""

import copy
from collections.abc import Iterator
from typing import Any

from ax.api.client import Client

_CONTAINERS = (dict, list, set)


def attributes(owner: object) -> dict[str, Any]:
    """An object's attributes, with containers copied one level deep and their contents shared."""
    return {
        name: copy.copy(value) if isinstance(value, _CONTAINERS) else value
        for name, value in vars(owner).items()
    }


class Checkpoint:
    """The state of a client, its experiment and its strategy. Unit rows are shared, not copied."""

    def __init__(self, client: Client) -> None:
        self._states = [(part, attributes(part)) for part in _parts(client)]
        if (experiment := client._maybe_experiment) is not None:
            nested = {
                name: copy.deepcopy(getattr(experiment, name))
                for name in ("_properties", "_trial_indices_by_status")
            }
            self._states.append((experiment, attributes(experiment) | nested))

    def restore(self) -> None:
        for part, state in self._states:
            vars(part).clear()
            vars(part).update(state)


def _parts(client: Client) -> Iterator[object]:
    """Everything below the experiment and the strategy that a client verb changes in place."""
    yield client
    if (experiment := client._maybe_experiment) is not None:
        yield experiment.search_space
        yield from experiment.search_space.parameters.values()
        yield from experiment.metrics.values()
        yield from experiment.trials.values()
    if (strategy := client._maybe_generation_strategy) is not None:
        yield strategy
        for node in strategy._nodes:
            yield node
            yield from node.generator_specs
