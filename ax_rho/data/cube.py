"""A search space as a unit cube, for one that has too many arms to list."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import torch
from ax.core.parameter import ChoiceParameter, ParameterType, RangeParameter
from ax.core.parameter_constraint import PARAMETER_CONSTRAINT_TOLERANCE
from ax.core.search_space import SearchSpace
from botorch.exceptions.errors import BotorchError
from botorch.utils.sampling import HitAndRunPolytopeSampler
from scipy.linalg import qr
from scipy.special import expit, logit

from ax_rho.data.search_space import Parameters, completed, values_of
from ax_rho.errors import InputError

# Floats are rounded to steps of about this share of their range, or of a finer one.
RESOLUTION = 0.01
# A narrow polytope may hold few round points. Finer steps are tried until this share is kept.
FINER_STEPS, LEAST_KEPT = (1, 1e-1, 1e-2, 1e-4), 1 / 8
PROJECTION_SWEEPS = 20
# Of the walk through a polytope: its points, and the steps before the first and between two.
WALKED_POINTS, BURN_IN, THINNING = 512, 200, 4

Axis = RangeParameter | ChoiceParameter


def _warp(parameter: RangeParameter) -> tuple[np.ufunc, np.ufunc]:
    """To the scale on which a range is searched, and back."""
    if parameter.log_scale:
        return np.log, np.exp
    return (logit, expit) if parameter.logit_scale else (np.positive, np.positive)


def _position(parameter: Axis, values: np.ndarray) -> np.ndarray:
    if isinstance(parameter, ChoiceParameter):
        ranks = {value: rank for rank, value in enumerate(values_of(parameter) or ())}
        return (np.array([ranks.get(value, -1) for value in values]) + 0.5) / len(ranks)
    warp = _warp(parameter)[0]
    low, high = warp([parameter.lower, parameter.upper])
    with np.errstate(all="ignore"):  # An arm from outside the bounds may have no logarithm.
        return np.nan_to_num((warp(values.astype(float)) - low) / (high - low), False, 0, 1, 0)


def _value(parameter: Axis, position: np.ndarray, resolution: float) -> np.ndarray:
    if isinstance(parameter, ChoiceParameter):
        listed = np.array(values_of(parameter), object)
        return listed[(position * len(listed)).astype(int).clip(0, len(listed) - 1)]
    warp, unwarp = _warp(parameter)
    low, high = warp([parameter.lower, parameter.upper])
    value = unwarp(low + position * (high - low))
    # The largest of 1, 2 or 5 times a power of ten within 1.5 times the wanted step.
    wanted = 1.5 * (unwarp(low + (position + resolution) * (high - low)) - value)
    digits = -np.floor(np.log10(wanted.clip(1e-300)))
    multiple = np.array([1, 2, 5])[np.searchsorted([2, 5], wanted * 10**digits)]
    most = 0 if parameter.parameter_type == ParameterType.INT else parameter.digits
    if most is not None:
        digits, multiple = digits.clip(max=most), np.where(digits > most, 1, multiple)
    # Powers of ten below 1 are inexact, so divide by those above: 3 / 10, and not 3 * 0.1.
    up, down = 10 ** digits.clip(min=0), 10 ** (-digits).clip(min=0)
    rounded = np.round(value * up / down / multiple) * multiple * down / up + 0.0
    return rounded.clip(parameter.lower, parameter.upper)


@lru_cache(maxsize=8)
def _walk(normals: tuple, offsets: tuple, is_equality: tuple) -> np.ndarray:
    """Points from all over the part of the cube where `normals @ point <= offsets`."""
    left, right = (torch.tensor(side, dtype=torch.float64) for side in (normals, offsets))
    equal, binds = torch.tensor(np.array(is_equality)), left.any(1)
    below, on = [
        (left[rows], right[rows, None]) if rows.any() else None
        for rows in (binds & ~equal, binds & equal)
    ]
    bounds = left.new_tensor([[0.0], [1.0]]).repeat(1, left.shape[1])
    walk = HitAndRunPolytopeSampler(
        below, on, bounds, n_burnin=BURN_IN, n_thinning=THINNING, seed=0
    )
    return walk.draw(WALKED_POINTS).numpy()


@dataclass(frozen=True, eq=False)
class Cube:
    """A point has a position from 0 to 1 for each parameter that varies, (..., n_axes).

    Attributes:
        fixed: Values that every new point must have.
    """

    space: SearchSpace
    fixed: Parameters = field(default_factory=dict)

    @cached_property
    def axes(self) -> list[Axis]:
        """In order of name, which no store changes."""
        return [p for _, p in sorted(self.space.parameters.items()) if isinstance(p, Axis)]

    @cached_property
    def is_level(self) -> np.ndarray:
        """The axes whose values have no order, (n_axes,)."""
        return np.array([isinstance(p, ChoiceParameter) and not p.is_ordered for p in self.axes])

    @cached_property
    def held(self) -> Parameters:
        """The `fixed` values, and those of the parameters that are disabled."""
        return {p.name: p.default_value for p in self.axes if p.is_disabled} | self.fixed

    def positions(self, arms: Sequence[Parameters]) -> np.ndarray:
        """Where arms lie, (n_arms, n_axes). A parameter that does not apply is in the middle."""
        points = np.full((len(arms), len(self.axes)), 0.5)
        for column, axis in zip(points.T, self.axes, strict=True):
            values = np.array([arm.get(axis.name, axis.backfill_value) for arm in arms], object)
            given = np.array([value is not None for value in values], bool)
            column[given] = _position(axis, values[given])
        return points

    @cached_property
    def _box(self) -> np.ndarray:
        """The least and the greatest position of a new point, (2, n_axes)."""
        is_held = [axis.name in self.held for axis in self.axes]
        return np.where(is_held, self.positions([self.held]), [[0.0], [1.0]])

    @cached_property
    def _constraints(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`weights @ values <= bounds`, and which of these rows are equalities."""
        given = self.space.parameter_constraints
        weights = [[c.constraint_dict.get(axis.name, 0.0) for axis in self.axes] for c in given]
        return (
            np.reshape(weights, (len(given), len(self.axes))),
            np.array([c.bound for c in given]),
            np.array([c.is_equality for c in given], bool),
        )

    @cached_property
    def _planes(self) -> tuple[np.ndarray, np.ndarray]:
        """The constraints on the positions that are free, as `normals @ point <= offsets`."""
        weights, bounds, _ = self._constraints
        low, high = np.zeros((2, len(self.axes)))
        for number in np.flatnonzero(weights.any(0)):
            axis = self.axes[number]
            ends = [self.held[axis.name]] * 2 if axis.name in self.held else None
            low[number], high[number] = ends or _value(axis, np.array([0.0, 1.0]), 1e-9)
        return weights * (high - low), bounds - weights @ low

    def _projected(self, points: np.ndarray) -> np.ndarray:
        """Points moved to about the nearest that keep the bounds and the constraints."""
        points, planes = points.clip(*self._box), [*zip(*self._planes, strict=True)]
        for _ in range(PROJECTION_SWEEPS * bool(planes)):
            for (normal, offset), is_equality in zip(planes, self._constraints[2], strict=True):
                excess = (points @ normal - offset) / (normal @ normal or 1)
                points -= np.outer(excess if is_equality else excess.clip(0), normal)
            points = points.clip(*self._box)
        return points

    def _balance(self, columns: list[np.ndarray]) -> None:
        """Mend the equalities that rounding broke, by solving for one float in each."""
        weights, bounds, is_equality = self._constraints
        is_float = [
            isinstance(p, RangeParameter) and p.python_type is float and p.name not in self.held
            for p in self.axes
        ]
        free = weights[is_equality] * is_float
        pivots = qr(free, pivoting=True)[2][: np.linalg.matrix_rank(free)]
        missing = (bounds - self._sums(columns))[:, is_equality]
        for number, move in zip(pivots, np.linalg.pinv(free[:, pivots]) @ missing.T, strict=True):
            axis = self.axes[number]
            assert isinstance(axis, RangeParameter)
            columns[number] = (columns[number] + move).round(12).clip(axis.lower, axis.upper)

    def _sums(self, columns: list[np.ndarray]) -> np.ndarray:
        weights = self._constraints[0]
        sums = np.zeros((len(columns[0]), len(weights)))
        for number in np.flatnonzero(weights.any(0)):
            sums += np.outer(columns[number].astype(float), weights[:, number])
        return sums

    def rounded(self, points: np.ndarray, resolution: float) -> "Points":
        """Arms of the space near `points`. Those that would break a constraint are left out."""
        points = self._projected(points)
        for finer in FINER_STEPS:
            if len(found := self._at_steps(points, resolution * finer)) > LEAST_KEPT * len(points):
                break
        return found

    def _at_steps(self, points: np.ndarray, resolution: float) -> "Points":
        held, (_, bounds, is_equality) = self.held, self._constraints
        columns = [
            np.full(len(points), held[axis.name], object)
            if axis.name in held
            else _value(axis, column, resolution)
            for axis, column in zip(self.axes, points.T, strict=True)
        ]
        if is_equality.any():
            self._balance(columns)
        excess = self._sums(columns) - bounds
        keeps = np.where(is_equality, abs(excess), excess) <= PARAMETER_CONSTRAINT_TOLERANCE
        values = np.array(columns, object).T[keeps.all(1)]
        if self.space.is_hierarchical:
            return Points(values, self.positions([self.arm(row) for row in values]))
        return Points(values, np.stack([*map(_position, self.axes, values.T)], 1))

    def arm(self, values: np.ndarray) -> Parameters:
        """The parameterization for a row of `Points.values`."""
        given = {axis.name: axis.cast(value) for axis, value in zip(self.axes, values, strict=True)}
        return completed(self.space, given)

    def spread(self, n_points: int, seed: int, resolution: float = RESOLUTION) -> "Points":
        """The centre, and about `n_points` arms from all over the space."""
        sobol = torch.quasirandom.SobolEngine(len(self.axes), scramble=True, seed=seed)
        points = sobol.draw(n_points, dtype=torch.float64).numpy()
        (normals, offsets), is_equality = self._planes, self._constraints[2]
        inside = (points @ normals.T <= offsets).all(1)
        # Where few points of the cube keep the constraints, BoTorch walks among those that do.
        if is_equality.any() or inside.mean() < 1 / 2:
            try:
                walked = _walk(tuple(map(tuple, normals)), tuple(offsets), tuple(is_equality))
            except (BotorchError, ValueError):
                raise self._none_left() from None
            # A walk is slow to cross a sliver, so half of the points are projected instead.
            walked = np.random.default_rng(seed).permutation(walked)[: n_points // 2]
            points = np.r_[walked, self._projected(points[len(walked) :])]
        points = np.r_[points.mean(0, keepdims=True).round(2), points]
        if len(found := self.rounded(points, resolution)) == 0:
            raise self._none_left()
        return found

    def _none_left(self) -> InputError:
        held = f" with {self.held}" if self.held else ""
        constraints = self.space.parameter_constraints
        return InputError(f"No arm{held} meets the parameter constraints {constraints}.")


@dataclass(frozen=True)
class Points:
    """Arms that a cube has rounded. Both arrays are (n_points, n_axes)."""

    values: np.ndarray
    positions: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray) -> "Points":
        return Points(self.values[rows], self.positions[rows])

    def __add__(self, other: "Points") -> "Points":
        return Points(np.r_[self.values, other.values], np.r_[self.positions, other.positions])

    def besides(self, known: np.ndarray) -> "Points":
        """Each of these once, but for those at `known` positions."""
        first = np.unique(np.r_[known, self.positions].round(12), axis=0, return_index=True)[1]
        return self[np.sort(first[first >= len(known)]) - len(known)]
