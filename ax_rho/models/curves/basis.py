"""Columns that turn a linear model into an approximate Gaussian process."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ax_rho.linalg import by_row_blocks, identity_like, inverse_root

# Keeps the square root's slope finite where a point lies on a landmark.
LEAST_SQUARED_DISTANCE = 1e-12


def matern_parts(points: Tensor, landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """`matern`, and its factor `exp(-d)`: its slope in the squared distance is minus half that."""
    # Squared lengths ride along as columns, so one product gives the squared distances.
    own, theirs = (part.square().sum(-1, keepdim=True) for part in (points, landmarks))
    left = torch.cat([points, own, torch.ones_like(own)], -1)
    right = torch.cat([-2 * landmarks, torch.ones_like(theirs), theirs], -1)
    squares = (left @ right.T).clamp_min_(LEAST_SQUARED_DISTANCE)
    distance = squares.mul_(squares.rsqrt())  # Torch's `sqrt` takes twice as long.
    decay = (distance * (-1 / math.log(2))).exp2_()  # And its `exp`, three times.
    return torch.addcmul(decay, decay, distance), decay


def matern(points: Tensor, landmarks: Tensor) -> Tensor:
    """The Matérn 3/2 kernel `(1 + d) exp(-d)` at distance d, (..., n_points, n_landmarks)."""
    return matern_parts(points, landmarks)[0]


def whitening(landmarks: Tensor, jitter: float) -> Tensor:
    """W such that `matern(points, landmarks) @ W` takes independent unit coefficients."""
    inner = matern(landmarks, landmarks)
    return inverse_root(inner + jitter * identity_like(inner))


@dataclass(frozen=True)
class Curves:
    """Nyström columns `matern((x - centre) @ metric, landmarks) @ mixing - offset`.

    The columns are centred and uncorrelated over the units that they were learned on, come in
    order of falling variance, and their variances sum to about one. The larger tensors are float32,
    as each batch's policy stores a copy; the columns are worked out in the design's precision.
    """

    centre: Tensor  # (n_inputs,): for the leading columns of the design
    metric: Tensor  # (n_inputs, n_directions)
    landmarks: Tensor  # (n_landmarks, n_directions)
    mixing: Tensor  # (n_landmarks, width)
    offset: Tensor  # (width,)
    # First guesses at the size of the curves, as standard deviations in units of the outcome's.
    shared_size: float
    arm_size: float

    @property
    def width(self) -> int:
        return self.mixing.shape[-1]

    def __call__(self, design: Tensor) -> Tensor:
        centre, metric, landmarks, mixing, offset = (
            part.to(design)
            for part in (self.centre, self.metric, self.landmarks, self.mixing, self.offset)
        )
        points = (design[..., : len(centre)] - centre) @ metric

        def columns(some: Tensor) -> Tensor:
            return (matern(some, landmarks) @ mixing).sub_(offset)

        return by_row_blocks(columns, 3 * len(landmarks), points)


class CurveSet(Protocol):
    """Centred columns with first guesses at their sizes, as `Curves` has."""

    @property
    def width(self) -> int: ...
    @property
    def shared_size(self) -> float: ...
    @property
    def arm_size(self) -> float: ...
    def __call__(self, design: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class CurvedBasis:
    """Maps a design (..., n_units, n_columns) to itself followed by each set of curves."""

    curves: tuple[CurveSet, ...]

    @property
    def n_extra(self) -> int:
        return sum(curves.width for curves in self.curves)

    def __call__(self, design: Tensor) -> Tensor:
        def expand(rows: Tensor) -> Tensor:
            return torch.cat([rows, *(curves(rows) for curves in self.curves)], -1)

        return by_row_blocks(expand, design.shape[-1] + self.n_extra, design)
