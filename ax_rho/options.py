"""From the keyword arguments of a strategy function to its settings, and their documentation."""

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any, TypeVar

import pandas as pd
from ax.core.experiment import Experiment

from ax_rho.ax_bridge.history import history_table
from ax_rho.errors import InputError
from ax_rho.experiment.population import BATCH, N_UNITS
from ax_rho.experiment.settings import Options, Settings
from ax_rho.extension import storable_model
from ax_rho.tables.frames import as_pandas, first_row, is_table, numbers, select, storable

Function = TypeVar("Function", bound=Callable[..., Any])

MEANINGS = {
    "features": "The unit columns that the model may use.",
    "model": 'The outcome model: a built-in one by name, such as "linear" or "low_rank"; an exact '
    "GP class from `botorch.models`; or your own `OutcomeModel`.",
    "formula": 'Your own terms in place of the default ones, such as "age * price + arm".',
    "prior": "A `Prior` with stated variances, in place of learned ones.",
    "goal": '"policy" to find the best arm for each person, or "best_arm" for one arm for all.',
    "best_k": 'With goal "best_arm", how many arms to find.',
    "target": "The people for whom the decision is made, if they are not those enrolled.",
    "forecast": "Who comes in later batches, if they are not like this one.",
    "history": "A past experiment or a table of old rows, as a head start for the model.",
    "discount": "What an old row counts for, against a new one.",
    "arms": "A table of the arms to try, with any known metrics, such as a cost, and attributes.",
    "continuous_arms": "How many arms to spread over a continuous search space.",
    "unit_costs": "For a known metric, the unit column that it varies with.",
    "total_budget": "For a known metric, the most that the whole run may use.",
    "capacity": "For an arm, the most units that it can take in a batch.",
    "shares": "`Share` bounds on the part of each batch that an arm gets.",
    "control_share": "Every unit's probability of the status quo.",
    "eligible": "For an arm, the true-or-false unit column that says who may get it.",
    "constraints": "Outcome constraints that Ax refuses, such as one on the objective's metric.",
    "confidence": "The probability with which a guardrail must hold.",
    "pilot_share": "The share of a batch that may explore before a guardrail has evidence.",
    "protect": "Whether guardrails bind the batches, and not only the recommendation.",
    "floor": "The share of each batch that is assigned evenly. By default it fades over the run.",
    "cluster": "A unit column whose groups, such as households, are assigned whole.",
    "sticky": "Whether a person or cluster that returns keeps its first arm.",
    "strata": "Unit columns within whose groups each arm gets its expected count, to within one.",
    "outcomes_arrive_at_random": "Count each outcome as soon as it is attached. Say so only if "
    "which units report first has nothing to do with their outcomes.",
    "batch_size": "The size of later batches, if it is not that of this one.",
    "overlap": "Whether Ax's loops may plan a batch before the last one's outcomes are in.",
    "seed": "Fixes every draw. By default it is the client's.",
    "device": "The torch device for fitting, planning and applying.",
}


class UnknownOption(InputError, TypeError):
    """A keyword that no strategy takes."""


def with_options(function: Function) -> Function:
    """Spell out a function's `**options` in its signature and its docstring, for `help`."""
    signature, defaults = inspect.signature(function), Settings()
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    names = [field.name for field in fields(Settings) if field.name in Options.__annotations__]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(defaults, name))
        for name in names
    ]
    function.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    lines = (
        textwrap.fill(
            f"{name}: {MEANINGS[name]}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name in names
    )
    text = inspect.cleandoc(function.__doc__ or "")
    function.__doc__ = text.replace("    options: As for every strategy.", "\n".join(lines))
    return function


def _forecast_table(forecast: Any, batches: int | None) -> pd.DataFrame:
    """One table with a `batch` column. A list gives the last batches of the run, in order."""
    if batches is None:
        raise InputError("A forecast needs `batches`.")
    if is_table(forecast):
        forecast = as_pandas(forecast, "The forecast")
    else:
        if not isinstance(forecast, Collection) or isinstance(forecast, str) or len(forecast) == 0:
            raise InputError(
                f"forecast is {forecast!r}; give a table, or a list of them or of sizes."
            )
        if len(forecast) > batches:
            raise InputError(
                f"The forecast lists {len(forecast)} batches, and `batches` is {batches}."
            )
        tables = [
            as_pandas(x, "The forecast") if is_table(x) else pd.DataFrame({N_UNITS: [x]})
            for x in forecast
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
        raise UnknownOption(f"Unknown option {min(unknown)!r}; see docs/reference.md.")
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & {"features", "shares", "constraints", "strata"}:
        value = given[name]
        given[name] = (
            (value,) if isinstance(value, str) or not hasattr(value, "__len__") else tuple(value)
        )
    for name in given.keys() & {"unit_costs", "total_budget", "capacity", "eligible"}:
        if not isinstance(given[name], Mapping):
            raise InputError(f"{name} must be a dictionary, not {given[name]!r}.")
        given[name] = dict(given[name])
    if "forecast" in given:
        Settings(batches=batches)  # Checks the horizon that the forecast is held against.
        given["forecast"] = _forecast_table(given["forecast"], batches)
    if isinstance(given.get("history"), Experiment):
        given["history"] = history_table(given["history"])
    for name in given.keys() & {"arms", "forecast", "history", "target"}:
        if len(table := as_pandas(given[name], name).dropna(how="all")) == 0:
            raise InputError(f"{name} must be a table with at least one row.")
        given[name] = storable(table.rename(columns=lambda label: str(label).strip()))
    if "model" in given:
        given["model"] = storable_model(given["model"])
    return Settings(batches=batches, **given)
