"""A table of arms as an Ax search space, and changes to the arms in mid-run."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress
from typing import Any, Literal, TypeAlias

import pandas as pd
from ax.api.types import TParameterization
from ax.core.arm import Arm
from ax.core.experiment import Experiment
from ax.core.parameter import (
    MAX_VALUES_CHOICE_PARAM,
    ChoiceParameter,
    FixedParameter,
    ParameterType,
)
from ax.core.search_space import SearchSpace
from pandas.api.types import is_list_like

from ax_rho.ax_bridge.private import own_properties, snapshot_of
from ax_rho.data.arms import key_of
from ax_rho.data.log import Properties
from ax_rho.data.search_space import MAX_ARMS, membership, parameters_in
from ax_rho.data.settings import ArmSelector
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import as_pandas, as_text, first_row, holds_numbers, select, storable
from ax_rho.errors import InputError

ID_NAMES = ("arm", "arm_id", "id", "name")

NewArms: TypeAlias = pd.DataFrame | Sequence[TParameterization | ArmSelector]


def _choice(name: str, kind: ParameterType, values: list[Any], ordered: bool) -> ChoiceParameter:
    many = len(values) > MAX_VALUES_CHOICE_PARAM  # Then only our own stores can save it.
    return ChoiceParameter(
        name, kind, values, ordered, sort_values=kind.is_numeric, bypass_cardinality_check=many
    )


def catalogue_experiment(
    table: pd.DataFrame, id_column: str | None, name: str | None
) -> Experiment:
    """An experiment with one parameter, the arm's id, that keeps the table."""
    table = as_pandas(table, "The arms table")
    table = select(table, [str(label) for label in table], "The arms table").dropna(how="all")
    if not 2 <= len(table) <= MAX_ARMS:
        raise InputError(f"The arms table has {len(table):,} rows; give 2 to {MAX_ARMS:,}.")
    if id_column is None:
        named = [label for label in table if label.strip().casefold() in ID_NAMES]
        texts = [n for n in table if not holds_numbers(table[n]) and table[n].is_unique]
        id_column = next(iter([*named, *texts]), None)
    if id_column is None:
        id_column, table = "arm", table.assign(arm=range(len(table)))
    ids = select(table, [id_column], "The arms table")[id_column]
    if (bad := ids.isna() | ids.duplicated()).any():
        raise InputError(f"{first_row(ids, bad)}; each arm needs an id of its own.")
    whole = ids.dtype.kind in "iu"
    values = ids.tolist() if whole else [as_text(value) for value in ids]
    parameter = _choice(
        id_column, ParameterType.INT if whole else ParameterType.STRING, values, False
    )
    experiment = Experiment(SearchSpace([parameter]), name=name)
    own_properties(experiment)["catalogue"] = codec.dumps(
        storable(table.assign(**{id_column: values}))
    )
    return experiment


def set_status_quo(experiment: Experiment, parameters: TParameterization, arm_name: str) -> None:
    space = experiment.search_space
    space.check_types(dict(parameters), allow_extra_params=False, raise_error=True)
    arm = space.cast_arm(Arm(dict(parameters)))
    known = experiment.arms_by_signature.get(arm.signature)
    experiment.status_quo = known or Arm(arm.parameters, arm_name)


def _as_table(experiment: Experiment, arms: NewArms) -> pd.DataFrame:
    if not isinstance(arms, list | tuple):
        return as_pandas(arms, "The arms table")
    if all(isinstance(arm, Mapping) for arm in arms):
        return pd.DataFrame(list(arms))
    name, *others = experiment.search_space.tunable_parameters or experiment.parameters
    if others:
        raise InputError(f"Give each arm as a dict, with a value for {[name, *others]}.")
    return pd.DataFrame({name: arms})


def _append(
    properties: Properties, key: Literal["catalogue", "added"], table: pd.DataFrame
) -> None:
    earlier = [codec.loads(properties[key])] if key in properties else []
    properties[key] = codec.dumps(storable(pd.concat([*earlier, table], ignore_index=True)))


def add_arms(experiment: Experiment, arms: NewArms) -> None:
    """Give choice parameters the new values, and a table of arms or a searched space the rows."""
    table = _as_table(experiment, arms)
    space, properties = experiment.search_space.clone(), own_properties(experiment)
    if not (names := [name for name in space.parameters if name in table]):
        raise InputError(f"The table has no column for any of {list(space.parameters)}.")
    for name in names:
        old = space.parameters[name]
        if isinstance(old, ChoiceParameter | FixedParameter):
            given = [row[name] for row in parameters_in(SearchSpace([old]), table, "The table")]
            is_choice = isinstance(old, ChoiceParameter)
            values = list(dict.fromkeys([*(old.values if is_choice else [old.value]), *given]))  # type: ignore[union-attr]
            # Ax calls any two choices ordered; that must not rank a third.
            ordered = isinstance(old, ChoiceParameter) and old.is_ordered and len(old.values) > 2
            if len(values) > 1:
                space.update_parameter(_choice(name, old.parameter_type, values, ordered))
    if "catalogue" in properties:
        _append(properties, "catalogue", table)
    experiment.search_space = space
    snapshot = snapshot_of(experiment)
    listed = snapshot.settings.arms
    if not {*snapshot.arms.varying, *([] if listed is None else listed)} <= {*table}:
        return  # These are values, and not whole arms.
    added, is_member = parameters_in(space, table, "The table"), membership(space)
    retired = {*map(key_of, compress(snapshot.arms.parameters, snapshot.arms.retired))}
    for arm in added:
        if not is_member(arm) or key_of(arm) in retired:
            raise InputError(f"The arm {arm} is outside the search space, or was retired.")
    if listed is not None or snapshot.arms.is_searched:
        _append(properties, "added", table)


def retire_arms(
    experiment: Experiment, selectors: Iterable[ArmSelector | Sequence[ArmSelector]]
) -> None:
    arms, properties = snapshot_of(experiment).arms, own_properties(experiment)
    retired = json.loads(properties.get("retired", "[]"))
    lists: list[Any] = [each if is_list_like(each) else [each] for each in selectors]
    for selector in chain(*lists):
        retired += [arms.parameters[i] for i in arms.select(selector).nonzero()[:, 0].tolist()]
    properties["retired"] = json.dumps(retired)
    snapshot_of(experiment)  # Refuses to leave none.
