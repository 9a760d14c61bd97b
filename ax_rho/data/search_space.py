"""The parameterizations of an Ax search space: all of a small one, or those in a table."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import pandas as pd
from ax.core.observation import ObservationFeatures
from ax.core.parameter import (
    ChoiceParameter,
    DerivedParameter,
    FixedParameter,
    Parameter,
    ParameterType,
    RangeParameter,
    get_dummy_value_for_parameter,
)
from ax.core.search_space import SearchSpace
from ax.exceptions.core import UnsupportedError

from ax_rho.data.tables.frames import as_text, flags, folded, lacking, numbers
from ax_rho.errors import InputError

MAX_ARMS = 20_000
# A space with a longer range, or with a range and more arms, is searched like a continuous one.
LONGEST_INTEGER_RANGE, MAX_RANGE_GRID = 256, 1000

Parameters = dict[str, Any]


def check_supported(space: SearchSpace, searched: bool) -> None:
    for name, parameter in space.parameters.items():
        kinds = {
            "is a fidelity parameter": parameter.is_fidelity,
            "is a task parameter": getattr(parameter, "is_task", False),
            "is disabled": parameter.is_disabled and not searched,
            "was added in mid-run": parameter.backfill_value is not None and not searched,
        }
        for kind, applies in kinds.items():
            if applies:
                raise UnsupportedError(f"Parameter {name!r} {kind}, which ax-rho does not handle.")


def membership(space: SearchSpace) -> Callable[[Parameters], bool]:
    """Ax's `check_membership`, which would search a catalogue's list once for each arm."""
    first, *others = space.parameters.values()
    if others or space.parameter_constraints or not isinstance(first, ChoiceParameter):
        names = space.parameters.keys()
        return lambda arm: arm.keys() <= names and space.check_membership(arm)
    values = set(first.values)
    return lambda arm: arm.keys() == {first.name} and arm[first.name] in values


def values_of(parameter: Parameter) -> list[Any] | None:
    """Every value of a parameter, or None if there are too many."""
    if isinstance(parameter, FixedParameter):
        return [parameter.value]
    if isinstance(parameter, ChoiceParameter):
        values: list[Any] = parameter.values
        return sorted(values) if parameter.is_numeric else values  # SQL storage may sort them.
    assert isinstance(parameter, RangeParameter)
    whole = parameter.parameter_type == ParameterType.INT
    if whole and parameter.upper - parameter.lower < LONGEST_INTEGER_RANGE:
        return list(range(int(parameter.lower), int(parameter.upper) + 1))
    return None


def completed(space: SearchSpace, given: Parameters) -> Parameters:
    """An arm with its fixed and derived parameters, and without those that do not apply to it."""
    point = {
        name: parameter.value if isinstance(parameter, FixedParameter) else given.get(name)
        for name, parameter in space.parameters.items()
    } | given
    for name, parameter in space.parameters.items():
        if isinstance(parameter, DerivedParameter):
            point[name] = parameter.compute(point)
    return applicable(space, point)


def applicable(space: SearchSpace, point: Parameters) -> Parameters:
    """Without the parameters that depend on a value which the point does not have."""
    if not space.is_hierarchical:
        return point
    return space.cast_observation_features(ObservationFeatures(point)).parameters


def _grids(space: SearchSpace) -> dict[str, list[Any] | None]:
    given = space.parameters.items()
    return {name: values_of(p) for name, p in given if not isinstance(p, DerivedParameter)}


def is_searched(space: SearchSpace) -> bool:
    """Whether a space has too many arms to list, so that some are proposed for each batch."""
    size = math.prod(math.inf if grid is None else len(grid) for grid in _grids(space).values())
    return size > (MAX_RANGE_GRID if space.range_parameters else MAX_ARMS)


def enumerate_arms(space: SearchSpace) -> list[Parameters]:
    """The full grid of a space that is not searched."""
    grids: dict[str, Any] = _grids(space)
    arms: dict[tuple, Parameters] = {}
    for row in itertools.product(*grids.values()):
        point = dict(zip(grids, row, strict=True))
        if all(constraint.check(point) for constraint in space.parameter_constraints):
            arm = completed(space, point)
            arms[tuple(arm.items())] = arm
    if not arms:
        raise InputError(f"No arm meets the parameter constraints {space.parameter_constraints}.")
    return list(arms.values())


def parameters_in(space: SearchSpace, table: pd.DataFrame, what: str) -> list[Parameters]:
    """The parameterization of each row of a table, in the search space's types."""
    if space.is_hierarchical:  # A parameter that does not apply to an arm may be left empty.
        dependent = space.parameters.keys() - space.top_level_parameters.keys()
        stand_ins = {n: get_dummy_value_for_parameter(space[n]) for n in dependent & {*table}}
        table = table.astype(dict.fromkeys(stand_ins, object)).fillna(stand_ins)
    columns: dict[str, list[Any]] = {}
    for name, parameter in space.parameters.items():
        if isinstance(parameter, DerivedParameter):
            continue
        if name not in table:
            if not isinstance(parameter, FixedParameter):
                raise lacking(what, f"for the parameter {name!r}", table.columns)
            columns[name] = [parameter.value] * len(table)
        elif parameter.parameter_type == ParameterType.BOOL:
            columns[name] = flags(table[name]).tolist()
        elif parameter.is_numeric:
            values = numbers(table[name], complete=True).tolist()
            columns[name] = [parameter.cast(v) if v % 1 == 0 else v for v in values]
        elif table[name].hasnans:
            raise InputError(
                f"{what} has a missing value for the parameter {name!r}. pandas reads 'None' and "
                "'NA' as missing unless given keep_default_na=False."
            )
        else:
            spelled = {as_text(value): value for value in values_of(parameter) or ()}
            # In any case, unless that is all that tells two values apart.
            forms = Counter(map(folded, spelled))
            loose = {folded(text): x for text, x in spelled.items() if forms[folded(text)] == 1}
            texts = map(as_text, table[name])
            columns[name] = [spelled.get(text, loose.get(folded(text), text)) for text in texts]
    rows = zip(*columns.values(), strict=True)
    return [completed(space, dict(zip(columns, row, strict=True))) for row in rows]
