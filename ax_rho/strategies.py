"""The strategies that users ask for by name."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import pandas as pd
from ax.core.experiment import Experiment
from ax.core.trial_status import TrialStatus
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.transition_criterion import MinTrials

from ax_rho.allocators.base import Rho, TopTwo, Uniform
from ax_rho.ax_bridge.history import history_table
from ax_rho.ax_bridge.node import BatchNode
from ax_rho.errors import InputError
from ax_rho.experiment.population import BATCH, N_UNITS
from ax_rho.experiment.settings import Options, Settings
from ax_rho.tables.frames import first_row, numbers, select, storable


def _forecast_table(forecast: Any, batches: int | None) -> pd.DataFrame:
    """One table with a `batch` column. A list gives the last batches of the run, in order."""
    if batches is None:
        raise InputError("A forecast needs `batches`.")
    if not isinstance(forecast, pd.DataFrame):
        if len(forecast) > batches:
            raise InputError(
                f"The forecast lists {len(forecast)} batches, and `batches` is {batches}."
            )
        tables = [
            x if isinstance(x, pd.DataFrame) else pd.DataFrame({N_UNITS: [x]}) for x in forecast
        ]
        numbered = enumerate(tables, start=batches - len(tables) + 1)
        forecast = pd.concat([table.assign(batch=i) for i, table in numbered], ignore_index=True)
    column = select(forecast, [BATCH], "The forecast")[BATCH]
    number = numbers(column, complete=True)
    if (bad := (number < 1) | (number > batches) | (number % 1 != 0)).any():
        raise InputError(f"{first_row(column, bad)}; batches are numbered from 1 to {batches}.")
    return forecast.loc[column.index].assign(batch=number)


def settings_from(batches: int | None, options: Mapping[str, Any]) -> Settings:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}; see docs/reference.md.")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & {"features", "shares", "constraints"}:
        value = given[name]
        given[name] = (
            (value,) if isinstance(value, str) or not hasattr(value, "__len__") else tuple(value)
        )
    for name in given.keys() & {"unit_costs", "total_budget", "capacity", "eligible"}:
        if not isinstance(given[name], Mapping):
            raise InputError(f"{name} must be a dictionary, not {given[name]!r}.")
        given[name] = dict(given[name])
    if "forecast" in given:
        given["forecast"] = _forecast_table(given["forecast"], batches)
    if isinstance(given.get("history"), Experiment):
        given["history"] = history_table(given["history"])
    for name in given.keys() & {"arms", "forecast", "history", "target"}:
        table = given[name]
        if not isinstance(table, pd.DataFrame) or len(table := table.dropna(how="all")) == 0:
            raise InputError(f"{name} must be a pandas DataFrame with at least one row.")
        given[name] = storable(table.rename(columns=lambda label: str(label).strip()))
    return Settings(batches=batches, **given)


def node_for(
    name: str,
    allocator: object,
    batches: int | None,
    options: Mapping[str, Any],
    transition_to: str | None = None,
) -> BatchNode:
    """A node that, given `transition_to`, hands over to the node of that name after `batches`."""
    criteria: Sequence[MinTrials] = ()
    if transition_to is not None:
        if batches is None:
            raise InputError("transition_to needs `batches`.")
        done = [TrialStatus.COMPLETED]
        criteria = [MinTrials(batches, transition_to, only_in_statuses=done)]
    return BatchNode(
        name, BatchNode.stored_text(settings_from(batches, options), allocator), criteria
    )


def rho_node(
    *,
    batches: int,
    myopic: bool = False,
    earn: float = 0.0,
    name: str = "RHO",
    transition_to: str | None = None,
    **options: Unpack[Options],
) -> BatchNode:
    """The node of `rho_strategy`, to combine with Ax's own."""
    if batches is None:
        raise InputError("RHO plans for a horizon, so it needs `batches`.")
    return node_for(name, Rho(myopic=myopic, earn=earn), batches, options, transition_to)


def top_two_node(
    *,
    batches: int | None = None,
    coin: float = 0.5,
    name: str = "TopTwo",
    transition_to: str | None = None,
    **options: Unpack[Options],
) -> BatchNode:
    """The node of `top_two_strategy`, to combine with Ax's own."""
    return node_for(name, TopTwo(coin=coin), batches, options, transition_to)


def rho_strategy(
    *, batches: int, myopic: bool = False, earn: float = 0.0, **options: Unpack[Options]
) -> GenerationStrategy:
    """RHO: plans the remaining batches, runs the first of them, and plans again.

    Args:
        batches: The number of batches in the run.
        myopic: Plan each batch as if it were the last.
        earn: From 0 to 1, the weight on outcomes earned during the run.
        options: Features, goal, limits and the rest; see docs/reference.md.
    """
    return GenerationStrategy(
        nodes=[rho_node(batches=batches, myopic=myopic, earn=earn, **options)]
    )


def top_two_strategy(
    *, batches: int | None = None, coin: float = 0.5, **options: Unpack[Options]
) -> GenerationStrategy:
    """Linear Top-Two Thompson sampling, with computed probabilities.

    Args:
        batches: The number of batches in the run; by default there is no end.
        coin: The chance of the sampled best arm rather than its challenger. At 1 this is plain
            Linear Thompson sampling.
        options: Features, goal, limits and the rest; see docs/reference.md.
    """
    return GenerationStrategy(nodes=[top_two_node(batches=batches, coin=coin, **options)])


def uniform_strategy(
    *, batches: int | None = None, **options: Unpack[Options]
) -> GenerationStrategy:
    """Equal shares within the same limits, with the same model behind its recommendations."""
    return GenerationStrategy(nodes=[node_for("Uniform", Uniform(), batches, options)])
