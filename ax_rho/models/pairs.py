"""The terms of `pair_features`: numbers that describe a person and an arm together.

Each of the columns is encoded as a feature, on a scale of its own. A term undoes that scale, so
that one coefficient means the same for every arm.
"""

import torch

from ax_rho.data.log import Log
from ax_rho.data.tables.features import STRAIGHT, Feature
from ax_rho.errors import InputError
from ax_rho.models.belief import MAX_MODEL_SIZE
from ax_rho.models.hierarchical import PairTerms


def pair_terms(log: Log) -> tuple[PairTerms, ...]:
    """A term for each pair feature, from those of its columns that have held a value."""
    named, n_arms, width = log.settings.pair_features, len(log.arms), log.encoding.width
    if named and n_arms * width**2 > MAX_MODEL_SIZE:
        raise InputError(
            f"With pair_features, {n_arms:,} arms have {width:,} columns. The limit on arms times "
            f"columns squared is {MAX_MODEL_SIZE:,}, which one pair feature reaches at 270 arms."
        )
    return tuple(_terms(log, name) for name in named)


def _terms(log: Log, name: str) -> PairTerms:
    encoding, features = log.encoding, {f.name: f for f in log.encoding.features}
    slopes = torch.zeros(len(log.arms), encoding.width, dtype=torch.float64)
    own, has_value = torch.zeros_like(slopes), torch.zeros_like(log.arms.live)
    for selector, column in log.settings.pair_features[name].items():
        arms, feature = log.arms.select(selector).nonzero()[:, 0], features.get(column)
        if feature is None or feature.is_untyped:
            continue
        if not feature.is_number:
            raise InputError(f"The pair feature {name!r} needs numbers in the column {column!r}.")
        level, origin, scale = _straight(feature)
        slopes[arms], own[arms], has_value[arms] = 0, 0, True
        slopes[arms, 0] = origin
        slopes[arms, 1 + encoding.columns.index(((column, level),))] = scale
        if column not in log.settings.features:  # Otherwise the arm has its slope anyway.
            own[arms[:, None], list(encoding.columns_of([column]))] = 1
    if has_value.any() and not encoding.raw:
        slopes[has_value, 0] -= slopes[has_value, 0].mean()
        slopes /= slopes[has_value].square().sum(1).mean().sqrt() or 1.0
    return PairTerms(slopes, own)


def _straight(feature: Feature) -> tuple[str | None, float, float]:
    """The level whose column is linear in a number, which is then `origin + scale * column`."""
    if feature.straight_scale:
        return STRAIGHT, feature.straight_origin, feature.straight_scale
    return None, feature.origin, feature.scale
