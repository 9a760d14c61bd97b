"""The model's terms for an experiment: a kernel over its arms, or the user's formula."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np
import pandas as pd
import torch
from ax.core.parameter import ChoiceParameter
from torch import Tensor

from ax_rho.data.arms import Arms
from ax_rho.data.cube import Cube
from ax_rho.data.tables.encoding import MAX_COLUMNS, Encoding
from ax_rho.data.tables.formula import ARM, Term
from ax_rho.data.tables.frames import holds_numbers, levels, numbers
from ax_rho.errors import InputError
from ax_rho.models.hierarchical import SharedTerms, Structure
from ax_rho.models.kernel import arm_terms, traits_of
from ax_rho.models.surface import ArmPoints

# More numeric attributes than this are taken for one vector, with one scale.
MOST_NUMBERS = 16


def _descriptor(arms: Arms, name: str, *, raw: bool = False) -> Tensor:
    """A parameter or attribute by arm: float64 where it is ordered, level numbers otherwise."""
    parameter = arms.space.parameters.get(name)
    column = arms.attributes[name] if parameter is None else arms.table[name]
    ordered = holds_numbers(column) if parameter is None else arms.is_ordered(name)
    if not ordered:
        return torch.from_numpy(levels(column, len(arms))[0])
    if isinstance(parameter, ChoiceParameter) and not parameter.is_numeric:
        column = column.map({value: rank for rank, value in enumerate(parameter.values)})
    values = pd.Series(numbers(column))
    if not raw and getattr(parameter, "log_scale", False):
        values = np.log(values.where(values > 0))
    return torch.tensor(values.fillna(values.mean()).fillna(0).to_numpy())


def ordered_descriptors(arms: Arms, most: int) -> Tensor:
    """The first ordered parameters, and then attributes, (n_arms, at most `most`)."""
    found = (_descriptor(arms, name)[:, None] for name in (*arms.varying, *arms.attributes))
    ordered = islice(filter(torch.is_floating_point, found), most)
    return torch.cat([torch.zeros(len(arms), 0, dtype=torch.float64), *ordered], 1)


def points_of(arms: Arms) -> ArmPoints:
    cube = Cube(arms.space)
    return ArmPoints(*map(torch.from_numpy, (cube.positions(arms.parameters), cube.is_level)))


def kernel_structure(
    arms: Arms, known_metrics: Collection[str], *, with_traits: bool = False
) -> Structure:
    """The default model, with shared terms wherever arms have something in common.

    `with_traits` lets them share whom they suit as well, which needs features.
    """
    terms = _like_arms(arms, known_metrics) if with_traits or not arms.is_searched else ()
    traits = traits_of(terms) if with_traits else ()
    if arms.is_searched:
        return Structure(points=points_of(arms), traits=traits)
    return Structure(terms, traits=traits)


def _like_arms(arms: Arms, known_metrics: Collection[str]) -> tuple[SharedTerms, ...]:
    if len(arms) <= 2:
        return ()
    attributes = [name for name in arms.attributes if name not in known_metrics]
    values = {name: _descriptor(arms, name) for name in (*arms.varying, *attributes)}
    vectors = [
        torch.stack([_factor(values.pop(name), raw=False)[:, 0] for name in names], -1)
        for names in _vectors([name for name in attributes if values[name].is_floating_point()])
    ]
    ordered = [each for each in values.values() if each.is_floating_point()]
    unordered = [each for each in values.values() if not each.is_floating_point()]
    return arm_terms(ordered, unordered, vectors)


def _vectors(names: Sequence[str]) -> list[list[str]]:
    """Long runs of names such as e0, e1, ...; then the other names, if those are many too."""
    by_stem = defaultdict(list)
    for name in names:
        by_stem[str(name).rstrip("0123456789")].append(name)
    others = [name for run in by_stem.values() if len(run) <= MOST_NUMBERS for name in run]
    return [run for run in (*by_stem.values(), others) if len(run) > MOST_NUMBERS]


def formula_structure(terms: Sequence[Term], arms: Arms, encoding: Encoding) -> Structure:
    """Each term is a product of unit columns times a product of arm columns."""
    arm_columns = {*arms.space.parameters, *arms.attributes}
    shared: list[int] = []
    own: list[int] = []
    groups = []
    for term in terms:
        of_arm = [name for name in term if name in arm_columns]
        columns = encoding.columns_of([n for n in term if n not in arm_columns and n != ARM])
        if ARM in term:
            own += columns
        elif not of_arm:
            shared += columns
        else:
            loading = torch.ones(len(arms), 1, dtype=torch.float64)
            for name in of_arm:
                factor = _factor(_descriptor(arms, name, raw=True), encoding.raw)
                if loading.shape[1] * factor.shape[1] * len(columns) > MAX_COLUMNS:
                    raise InputError(
                        f"The term {':'.join(term)} has over {MAX_COLUMNS:,} coefficients. For a "
                        f"coefficient for each arm, write {ARM!r} in place of its parameters."
                    )
                loading = (loading[:, :, None] * factor[:, None]).flatten(1)
            groups.append(SharedTerms(loading, columns))
    slopes = tuple(sorted(set(own) - {0}))
    return Structure(tuple(groups), tuple(shared), slopes, arm_effects=0 in own)


def _factor(values: Tensor, raw: bool) -> Tensor:
    if not values.is_floating_point():
        return torch.nn.functional.one_hot(values).double()
    return (values if raw else (values - values.mean()) / (values.std(correction=0) or 1))[:, None]
