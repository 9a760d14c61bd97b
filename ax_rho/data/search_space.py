"""From an Ax search space to a finite list of parameterizations."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from ax.core.parameter import (
    ChoiceParameter,
    DerivedParameter,
    FixedParameter,
    Parameter,
    ParameterType,
    RangeParameter,
)
from ax.core.search_space import SearchSpace
from ax.exceptions.core import UnsupportedError
from scipy.stats import qmc

from ax_rho.data.tables.frames import as_text, flags, folded, lacking, numbers
from ax_rho.errors import InputError

MAX_ARMS = 20_000
# Parameter constraints may cut a grid down, so a larger one is tried before it is refused.
MAX_GRID = 200_000
LONGEST_INTEGER_RANGE = 256  # Longer ones are sampled like continuous ranges.

Parameters = dict[str, Any]


def check_supported(space: SearchSpace) -> None:
    for name, parameter in space.parameters.items():
        kinds = {
            "has dependent parameters": parameter.is_hierarchical,
            "is a fidelity parameter": parameter.is_fidelity,
            "is a task parameter": getattr(parameter, "is_task", False),
            "is disabled": parameter.is_disabled,
            "was added in mid-run": parameter.backfill_value is not None,
        }
        for kind, applies in kinds.items():
            if applies:
                raise UnsupportedError(f"Parameter {name!r} {kind}, which ax-rho does not handle.")


def membership(space: SearchSpace) -> Callable[[Parameters], bool]:
    """Ax's `check_membership`, which would search a catalogue's list once for each arm."""
    first, *others = space.parameters.values()
    if others or space.parameter_constraints or not isinstance(first, ChoiceParameter):
        return space.check_membership
    values = set(first.values)
    return lambda arm: arm.keys() == {first.name} and arm[first.name] in values


def _values(parameter: Parameter) -> list[Any] | None:
    """Every value of a parameter, or None if it must be sampled."""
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


def _at(parameter: Parameter, position: float) -> Any:
    """The value a share `position` of the way through a parameter."""
    if (values := _values(parameter)) is not None:
        return values[int(position * len(values))]
    assert isinstance(parameter, RangeParameter)
    ends = np.array([parameter.lower, parameter.upper], float)
    if parameter.log_scale:
        value = math.exp(np.interp(position, [0, 1], np.log(ends)))
    else:
        value = float(np.interp(position, [0, 1], ends))
    return parameter.cast(round(value) if parameter.parameter_type == ParameterType.INT else value)


def _with_derived(space: SearchSpace, point: Parameters) -> Parameters:
    return {
        name: parameter.compute(point) if isinstance(parameter, DerivedParameter) else point[name]
        for name, parameter in space.parameters.items()
    }


def enumerate_arms(space: SearchSpace, n_sampled: int) -> list[Parameters]:
    """The full grid; or, with a continuous range, `n_sampled` space-filling points."""
    free = {n: p for n, p in space.parameters.items() if not isinstance(p, DerivedParameter)}
    grids = [values for parameter in free.values() if (values := _values(parameter)) is not None]
    is_grid = len(grids) == len(free)
    size = math.prod(map(len, grids)) if is_grid else n_sampled
    too_many = InputError(
        f"The search space has {size:,} arms, and the limit is {MAX_ARMS:,}. List the ones to "
        "try in `arms=`."
    )
    if size > (MAX_GRID if space.parameter_constraints and is_grid else MAX_ARMS):
        raise too_many
    rows: Any = itertools.product(*grids)
    if not is_grid:
        # The same points every time; the half step keeps them off the bounds.
        net = qmc.Sobol(len(free), scramble=False).random_base2(16) + 2.0**-17
        rows = (tuple(map(_at, free.values(), row)) for row in net)
    arms: dict[tuple, Parameters] = {}
    for row in rows:
        point = dict(zip(free, row, strict=True))
        if all(constraint.check(point) for constraint in space.parameter_constraints):
            arms[row] = _with_derived(space, point)
        if len(arms) > MAX_ARMS:
            raise too_many
        if len(arms) == size:
            break
    if not arms:
        raise InputError(f"No arm meets the parameter constraints {space.parameter_constraints}.")
    return list(arms.values())


def parameters_in(space: SearchSpace, table: pd.DataFrame, what: str) -> list[Parameters]:
    """The parameterization of each row of a table, in the search space's types."""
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
            spelled = {as_text(value): value for value in _values(parameter) or ()}
            # In any case, unless that is all that tells two values apart.
            forms = Counter(map(folded, spelled))
            loose = {folded(text): x for text, x in spelled.items() if forms[folded(text)] == 1}
            texts = map(as_text, table[name])
            columns[name] = [spelled.get(text, loose.get(folded(text), text)) for text in texts]
    rows = zip(*columns.values(), strict=True)
    return [_with_derived(space, dict(zip(columns, row, strict=True))) for row in rows]
