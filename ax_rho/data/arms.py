"""The experiment's arms in the order that every tensor uses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from ax.core.arm import Arm
from ax.core.experiment import Experiment
from ax.core.parameter import ChoiceParameter, DerivedParameter, FixedParameter
from ax.core.search_space import SearchSpace
from torch import Tensor

from ax_rho.data.batches import counts
from ax_rho.data.cube import Cube
from ax_rho.data.search_space import (
    MAX_ARMS,
    Parameters,
    check_supported,
    enumerate_arms,
    is_searched,
    membership,
    parameters_in,
)
from ax_rho.data.settings import ArmSelector
from ax_rho.data.tables.frames import as_text, numbers
from ax_rho.errors import InputError

FIRST_POINTS = 64  # from which the centre of a searched space is found

Key = tuple[tuple[str, object], ...]


def key_of(parameters: Parameters) -> Key:
    return tuple(sorted(parameters.items()))


def describe(parameters: Parameters) -> str:
    return ", ".join(f"{name}={as_text(value)}" for name, value in parameters.items())


@dataclass(frozen=True, eq=False)
class Arms:
    """Every arm that the model knows. The list only grows, so positions never change."""

    space: SearchSpace
    parameters: tuple[Parameters, ...]
    live: Tensor  # (n_arms,): may be assigned and recommended
    retired: Tensor  # (n_arms,): withdrawn by the user, or abandoned
    attributes: pd.DataFrame  # a row for each arm: the other columns of the arms table
    status_quo: int | None
    names: tuple[str, ...]  # Ax's; a description for an arm that is in no trial yet
    is_searched: bool = False  # whether more are proposed for each batch, from a larger space

    def __len__(self) -> int:
        return len(self.parameters)

    @cached_property
    def positions(self) -> dict[Key, int]:
        return {key_of(parameters): i for i, parameters in enumerate(self.parameters)}

    @cached_property
    def positions_by_name(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    @cached_property
    def table(self) -> pd.DataFrame:
        """`arm_name` and each parameter, a row for each arm."""
        table = pd.DataFrame(list(self.parameters), columns=list(self.space.parameters))
        table.insert(0, "arm_name", self.names)
        return table

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The columns of `table` as arrays."""
        return {str(name): column.array for name, column in self.table.items()}

    @cached_property
    def varying(self) -> list[str]:
        fixed = FixedParameter | DerivedParameter
        return [name for name, p in self.space.parameters.items() if not isinstance(p, fixed)]

    @cached_property
    def labels(self) -> list[str]:
        """Each arm in words, by the parameters that vary."""
        return [describe({n: arm[n] for n in self.varying if n in arm}) for arm in self.parameters]

    def index(self, parameters: Parameters) -> int:
        return self.positions[key_of(parameters)]

    def matching(self, fixed: Parameters) -> Tensor:
        """Mask (n_arms,) of the arms in use that have some values."""
        return self.live & torch.tensor([fixed.items() <= arm.items() for arm in self.parameters])

    def with_new(self, arms: Sequence[Parameters]) -> "Arms":
        """These and, in use, those of `arms` that are new."""
        new = {key_of(arm): arm for arm in arms if key_of(arm) not in self.positions}.values()
        are_new = torch.ones(len(new), dtype=torch.bool)
        return replace(
            self,
            parameters=(*self.parameters, *new),
            live=torch.cat([self.live, are_new]),
            retired=torch.cat([self.retired, ~are_new]),
            attributes=self.attributes.reindex(range(len(self) + len(new))),
            names=(*self.names, *map(describe, new)),
        )

    def among(self, kept: Tensor) -> "Arms":
        """The arms of a mask (n_arms,), which has any status quo, as if there were no others."""
        if kept.all():
            return self
        chosen, control = kept.tolist(), self.status_quo
        return replace(
            self,
            parameters=tuple(compress(self.parameters, chosen)),
            live=self.live[kept],
            retired=self.retired[kept],
            attributes=self.attributes[kept.numpy()].reset_index(drop=True),
            status_quo=None if control is None else sum(chosen[:control]),
            names=tuple(compress(self.names, chosen)),
        )

    def ax_arm(self, position: int, experiment: Experiment) -> Arm:
        known = experiment.arms_by_name.get(self.names[position])
        return known.clone() if known else Arm(parameters=self.parameters[position])

    def is_ordered(self, name: str) -> bool:
        parameter = self.space.parameters[name]
        return not isinstance(parameter, ChoiceParameter) or parameter.is_ordered

    @cached_property
    def _texts(self) -> dict[str, np.ndarray]:
        columns = {**dict(self.attributes.items()), **dict(self.table.items())}
        return {str(n): np.array([as_text(v) for v in c], object) for n, c in columns.items()}

    def select(self, selector: ArmSelector) -> Tensor:
        """Mask (n_arms,) of the arms that an option refers to."""
        text = as_text(selector)
        columns = [*self.varying[: len(self.varying) == 1], "arm_name"]
        masks = [self._texts[column] == text for column in columns]
        pairs = [[side.strip() for side in part.split("=", 1)] for part in text.split(",")]
        if all(len(pair) == 2 and pair[0] in self._texts for pair in pairs):
            masks.append(np.all([self._texts[name] == value for name, value in pairs], axis=0))
        for mask in masks:
            if mask.any():
                return torch.from_numpy(mask)
        if self.is_searched and all(self._is_a_choice(*pair) for pair in pairs):
            return torch.zeros_like(self.live)  # Such arms may yet be proposed.
        raise InputError(
            f"No arm matches {selector!r}. Write it like {describe(self.parameters[0])!r}."
        )

    def _is_a_choice(self, name: str, value: str = "") -> bool:
        return value in map(as_text, getattr(self.space.parameters.get(name), "values", ()))

    def known_values(self, metric: str) -> Tensor:
        """A column of the arms table, (n_arms,). Arms out of use may lack a value."""
        values = torch.tensor(numbers(self.attributes[metric]))
        if (missing := values.isnan() & self.live).any():
            arm = describe(self.parameters[int(missing.nonzero()[0])])
            raise InputError(f"The arms table gives no {metric!r} for the arm {arm}.")
        return values.nan_to_num()


def listed_arms(
    space: SearchSpace, tables: Sequence[pd.DataFrame], added: pd.DataFrame | None
) -> tuple[list[Parameters] | None, pd.DataFrame]:
    """The arms on offer with their attributes: the rows of the last table, or the whole space.

    `added` rows join the last table, unless it has them. A searched space has no list.
    """
    check_supported(space, searched := not tables and is_searched(space))
    if searched:
        return None, pd.DataFrame()
    if not tables:
        arms = enumerate_arms(space)
        return arms, pd.DataFrame(index=range(len(arms)))
    if added is not None:
        whole = pd.concat([tables[-1], added], ignore_index=True)
        labels = pd.Series([str(key_of(a)) for a in parameters_in(space, whole, "The arms table")])
        tables = [*tables[:-1], whole[~labels.duplicated() | (whole.index < len(tables[-1]))]]
    attributes = None
    for table in tables:
        if not 0 < len(table) <= MAX_ARMS:
            raise InputError(f"The arms table has {len(table):,} rows; give 1 to {MAX_ARMS:,}.")
        arms = parameters_in(space, table, "The arms table")
        keys = pd.Index([str(key_of(arm)) for arm in arms])
        if keys.has_duplicates:
            twice = describe(arms[int(np.argmax(keys.duplicated()))])
            raise InputError(f"The arms table lists the arm {twice} twice.")
        own = table.drop(columns=list(space.parameters), errors="ignore").set_axis(keys)
        attributes = own if attributes is None else own.combine_first(attributes).loc[keys]
    assert attributes is not None
    return arms, attributes.reset_index(drop=True)


def assemble(
    experiment: Experiment,
    listed: Sequence[Parameters] | None,
    attributes: pd.DataFrame,
    earlier: Iterable[Parameters],
    others: Sequence[Parameters],
    retired: set[Key],
) -> Arms:
    """Arms in `earlier` order, then the listed ones, the status quo, the trials' and `others`.

    Where none are `listed`, the space is searched, and all of these that it holds are in use.
    """
    space, trials = experiment.search_space, sorted(experiment.trials.items())
    is_member = membership(space)
    control = [experiment.status_quo.parameters] if experiment.status_quo else []
    names = {key_of(arm.parameters): name for name, arm in experiment.arms_by_name.items()}
    once_each = {name: arm for _, trial in trials for name, arm in trial.arms_by_name.items()}
    tried = [arm.parameters for arm in once_each.values()]
    arms = {key_of(arm): arm for arm in (*earlier, *(listed or ()), *control, *tried, *others)}
    for arm in listed or ():
        if key_of(arm) not in names and not is_member(arm):
            raise InputError(f"The arm {describe(arm)} is not in the search space.")
    rows = {key_of(arm): row for row, arm in enumerate(listed or ())}
    offered = set(rows)
    if listed is None:
        sound = (
            trial for _, trial in trials if counts(trial) and not trial.status.is_early_stopped
        )
        given = (arm.parameters for trial in sound for arm in trial.arms_by_name.values())
        offered = {*map(key_of, others), *map(key_of, given)}
    live = {key for key in offered if is_member(arms[key])} | {*map(key_of, control)}
    if listed is None and live <= retired:  # The search starts from the centre.
        cube = Cube(space)
        starts = (cube.arm(values) for values in cube.spread(FIRST_POINTS, seed=0).values)
        start = next(arm for arm in starts if key_of(arm) not in retired)
        arms[key_of(start)], live = start, {key_of(start)}
    if live <= retired:
        raise InputError("Every arm has been retired or abandoned.")
    return Arms(
        space=space,
        parameters=tuple(arms.values()),
        live=torch.tensor([key in live and key not in retired for key in arms]),
        retired=torch.tensor([key in retired for key in arms]),
        attributes=attributes.reindex([rows.get(key, -1) for key in arms]).set_axis(
            range(len(arms))
        ),
        status_quo=list(arms).index(key_of(control[0])) if control else None,
        names=tuple(names.get(key) or describe(arm) for key, arm in arms.items()),
        is_searched=listed is None,
    )
