"""From the keyword arguments of a strategy function to its settings, and their documentation."""

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any, TypeVar, get_origin

import pandas as pd
from ax.core.experiment import Experiment

from ax_rho.ax_bridge.history import history_table
from ax_rho.data.population import BATCH
from ax_rho.data.settings import OPTIONS, Settings
from ax_rho.data.tables.frames import as_pandas, first_row, is_table, numbers, select, storable
from ax_rho.data.tables.samples import N_UNITS
from ax_rho.errors import InputError
from ax_rho.extension import storable_model

Function = TypeVar("Function", bound=Callable[..., Any])


class UnknownOption(InputError, TypeError):
    """A keyword that no strategy takes."""


def with_options(function: Function) -> Function:
    """Spell out a function's `**options` in its signature and its docstring, for `help`."""
    signature, defaults = inspect.signature(function), Settings()
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(defaults, name))
        for name in OPTIONS
    ]
    function.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    lines = (
        textwrap.fill(
            f"{name}: {option.meaning}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name, option in OPTIONS.items()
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


def _given_as(kind: type, given: Mapping[str, Any]) -> list[str]:
    """The options at hand that `Settings` holds as a tuple, a dictionary or a table."""
    declared = {field.name: field.type for field in fields(Settings)}
    return [n for n in given if get_origin(declared[n]) is kind or declared[n] == kind | None]


def settings_from(batches: int | None, options: Mapping[str, Any]) -> Settings:
    if unknown := options.keys() - OPTIONS.keys():
        raise UnknownOption(f"Unknown option {min(unknown)!r}; see docs/reference.md.")
    given = {name: value for name, value in options.items() if value is not None}
    for name in _given_as(tuple, given):
        value = given[name]
        given[name] = (
            (value,) if isinstance(value, str) or not hasattr(value, "__len__") else tuple(value)
        )
    for name in _given_as(dict, given):
        if not isinstance(given[name], Mapping):
            raise InputError(f"{name} must be a dictionary, not {given[name]!r}.")
        given[name] = dict(given[name])
    if "forecast" in given:
        Settings(batches=batches)  # Checks the horizon that the forecast is held against.
        given["forecast"] = _forecast_table(given["forecast"], batches)
    if isinstance(given.get("history"), Experiment):
        given["history"] = history_table(given["history"])
    for name in _given_as(pd.DataFrame, given):
        if len(table := as_pandas(given[name], name).dropna(how="all")) == 0:
            raise InputError(f"{name} must be a table with at least one row.")
        given[name] = storable(table.rename(columns=lambda label: str(label).strip()))
    if "model" in given:
        given["model"] = storable_model(given["model"])
    return Settings(batches=batches, **given)
