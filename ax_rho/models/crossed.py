"""Terms that cross people with arms, so that an arm learns whom it suits from the arms like it.

A *trait* is one thing that describes the arms, such as a price or a topic, as loadings
(n_arms, rank). Its term gives each product of a loading and a person's column a coefficient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# A direction is dropped if the arms vary along it by less than this share of the leading one.
LEAST_VARIANCE = 0.01
# A step of the fit costs arms times columns times the square of the coefficients.
MOST_COEFFICIENTS, MOST_WORK = 512, 2 * 10**9
CROSSED_CURVES = 16  # the leading columns of each set of curves

Columns = tuple[int, ...]


def principal(loadings: Tensor, most: int) -> Tensor:
    """At most `most` principal components of (n_arms, any), scaled to a total variance of one."""
    vectors, sizes, _ = torch.linalg.svd(loadings - loadings.mean(0), full_matrices=False)
    rank = min(most, int((sizes.square() > LEAST_VARIANCE * sizes[0] ** 2).sum()))
    return vectors[:, :rank] * sizes[:rank] * (len(loadings) ** 0.5 / sizes[:rank].norm())


def _leading(traits: Sequence[Tensor], rank: int) -> list[Tensor]:
    """The traits with `rank` loadings in all: the largest, or one mixture if they are too many."""
    if len(traits) > rank:
        return [principal(torch.cat(list(traits), -1), rank)]
    # As shares of its leading one, so that every trait keeps that.
    variances = [trait.square().sum(0) / trait[:, 0].square().sum() for trait in traits]
    place = torch.cat(variances).argsort(descending=True, stable=True).argsort()
    kept = (place < rank).split([len(each) for each in variances])
    return [trait[:, chosen] for trait, chosen in zip(traits, kept, strict=True)]


def crossed(
    traits: Sequence[Tensor], slopes: Columns, curves: Sequence[Columns], n_columns: int
) -> list[tuple[Tensor, Columns]]:
    """The loadings and the columns of each group of coefficients that has a scale of its own.

    Args:
        traits: From `principal`.
        slopes: The features' columns.
        curves: The columns of each set of curves, the largest first.
        n_columns: All the model's columns, on which the cost depends.
    """
    if not traits or not slopes:
        return []
    room = min(MOST_COEFFICIENTS, int((MOST_WORK / (len(traits[0]) * n_columns)) ** 0.5))
    groups = [(trait, slopes) for trait in _leading(traits, max(1, room // len(slopes)))]
    room -= len(slopes) * sum(trait.shape[1] for trait, _ in groups)
    for columns in (each[:CROSSED_CURVES] for each in curves):
        if (rank := room // (len(curves) * len(columns))) > 0:
            groups += [(trait, columns) for trait in _leading(traits, rank)]
    return groups
