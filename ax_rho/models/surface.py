"""The kernel over the arms of a searched space, with a length for each parameter.

    arm's level = smooth(position) + bowl(position) + the arm's own effect

The first is a Matérn 5/2 process. The second lets the edges of the space differ from its middle
all together, as they do when bounds are set around good values. The lengths and sizes are learned
by marginal likelihood from the means by arm and batch. `hierarchical.fit` takes them as given.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from scipy.optimize import minimize
from torch import Tensor

from ax_rho.models.statistics import Statistics

# Log-normal hyperpriors. A length is typically this times the root of the number of parameters
# (Hvarfner, Hellsten and Nardi 2024). The logs vary apart, and all together, by these spreads.
TYPICAL_LENGTH, LENGTH_SPREADS = 0.35, (0.6, 0.5)
# The kernel, arms' own effects, batch effects and noise: typical standard deviations in units of
# the spread of the means, and the spread of each one's logarithm.
TYPICAL_SIZES, SIZE_SPREADS = (1.0, 0.03, 0.3, 0.1), (1.0, 2.0, 1.0, 2.0)
BOWL_VARIANCE, LEVEL_VARIANCE = 4.0, 100.0
# With one mean, its arm's effect is taken to be about this share of its level, or of the noise.
TYPICAL_EFFECT = 0.15
# With this many degrees of freedom within arms, the noise need not be learned from the means.
KNOWN_NOISE_FREEDOM = 20
SLOPE_UNITS = 3.0  # Units' worth of pull from an arm's slopes towards those of all arms.
JITTER = 1e-10  # of the kernel's variance, so that noise-free means have a Cholesky factor
MOST_CELLS, MOST_RANK = 512, 192  # The cost is cubic in each.
# The kernel's factors stop once what they leave is this share of a mean's error variance.
RANK_TOLERANCE = 0.01


def _matern(distance: Tensor) -> tuple[Tensor, Tensor]:
    """The correlation, and minus twice its derivative in the squared distance."""
    scaled = 5**0.5 * distance
    decay = (-scaled).exp()
    slope = (1 + scaled) * decay
    return slope + scaled.square() / 3 * decay, 5 / 3 * slope


def correlation(first: Tensor, second: Tensor, lengths: Tensor, is_level: Tensor) -> Tensor:
    """Between points (n, n_axes) and (m, n_axes). Unequal values with no order are 1 apart."""
    rows, columns = ((points / lengths)[:, ~is_level] for points in (first, second))
    distance = torch.cdist(rows, columns, compute_mode="donot_use_mm_for_euclid_dist")
    if is_level.any():
        differ = (first[:, None, is_level] != second[:, is_level]).to(distance)
        distance = (distance.square() + differ @ lengths[is_level] ** -2).clamp_min(1e-300).sqrt()
    return _matern(distance)[0]


def typical_lengths(n_axes: int) -> Tensor:
    return torch.full((n_axes,), TYPICAL_LENGTH * n_axes**0.5, dtype=torch.float64)


def _bowl(points: Tensor, is_level: Tensor) -> Tensor:
    apart = (points[:, ~is_level] - 0.5).square()
    return apart.sum(-1) * (BOWL_VARIANCE / max(apart.shape[1], 1)) ** 0.5


@dataclass(frozen=True, eq=False)
class PlacedMeans:
    """The mean outcome of each arm in each batch. Equal cells hash alike, so a fit is shared."""

    points: Tensor  # (n_cells, n_axes)
    is_level: Tensor  # (n_axes,)
    mean: Tensor  # (n_cells,)
    units: Tensor  # (n_cells,)
    batch: Tensor  # (n_cells,)
    within: Tensor  # (2,): the sum of squares within cells, and its degrees of freedom

    @cached_property
    def _bytes(self) -> bytes:
        return b"".join(getattr(self, field.name).numpy().tobytes() for field in fields(self))

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacedMeans) and self._bytes == other._bytes

    @property
    def known_noise(self) -> float | None:
        squares, freedom = self.within.tolist()
        return squares / freedom if freedom >= KNOWN_NOISE_FREEDOM else None

    def spreads(self) -> tuple[float, float]:
        """The standard deviations of the means within batches, and between batches."""
        weight = 1 / (1 / self.units + 1 / self.units.median())  # A small cell is mostly noise.
        totals = torch.bincount(self.batch, weight)
        level = (torch.bincount(self.batch, weight * self.mean) / totals)[self.batch]
        freedom, weight = len(weight) - int((totals > 0).sum()), weight / weight.sum()
        overall, noise = float(weight @ self.mean), self.known_noise or 0.0
        between = float(weight @ (level - overall).square()) ** 0.5
        error = noise / float(self.units.median())
        within = max(float(weight @ (self.mean - level).square()), error) ** 0.5
        if freedom == 0 or within <= 1e-12 * abs(overall):
            within = between or TYPICAL_EFFECT * max(abs(overall), noise**0.5) or 1.0
        return within, between


@dataclass(frozen=True, eq=False)
class ArmPoints:
    """Where the arms lie in the search space's cube."""

    points: Tensor  # (n_arms, n_axes)
    is_level: Tensor  # (n_axes,): whose values have no order

    def cells(self, data: Statistics) -> tuple[PlacedMeans, Tensor]:
        """The means for the average unit, the most precise if there are many; and their arms."""
        arm, batch = (data.batch_design[:, 0] > 0).nonzero().T
        design, total = data.batch_design[arm, :, batch], data.batch_outcome[arm, batch]
        units, average = design[:, 0], design / design[:, :1]
        # Slopes from within the cells, so that who got an arm is not taken for its effect.
        seen, row = arm.unique(return_inverse=True)
        whole, size = data.gram[seen], units.sum()
        gram = whole.index_add(0, row, design[:, :, None] * average[:, None], alpha=-1)[:, 1:, 1:]
        moment = data.moment[seen].index_add(0, row, average * total[:, None], alpha=-1)[:, 1:]
        ridge = (SLOPE_UNITS * whole.sum(0).diagonal()[1:] / size).clamp_min(1e-12).diag()
        shared = torch.linalg.solve(gram.sum(0) + ridge, moment.sum(0))
        slopes = torch.linalg.solve(gram + ridge, (moment + ridge @ shared)[..., None])[row, :, 0]
        apart = (average - design.sum(0) / size)[:, 1:]
        mean = data.centre + total / units - (apart * slopes).sum(1)
        squares = data.square[seen].sum() - total @ (total / units) - moment.sum(0) @ shared
        freedom = data.count[seen].sum() - len(arm) - len(shared)
        within = torch.stack([squares, freedom]).clamp_min(0)
        kept = units.flip(0).argsort(descending=True, stable=True)[:MOST_CELLS]
        kept = (len(units) - 1 - kept).sort().values
        arm, mean, units, batch = (part[kept].cpu() for part in (arm, mean, units, batch))
        return PlacedMeans(self.points[arm], self.is_level, mean, units, batch, within.cpu()), arm


@dataclass(frozen=True, eq=False)
class Surface:
    """A kernel with its sizes, as variances, and the cells that they were learned from."""

    cells: PlacedMeans
    lengths: Tensor  # (n_axes,)
    size: float
    own: float
    batch: float
    noise: float  # of one unit

    @property
    def error(self) -> float:
        """The variance of a typical cell's mean."""
        return self.noise / float(self.cells.units.median())

    @cached_property
    def spread(self) -> float:
        """The standard deviation of the means within batches."""
        return self.cells.spreads()[0]

    def covariance(self, first: Tensor, second: Tensor, *, own: bool = True) -> Tensor:
        """Of the levels at two sets of points (n, n_axes) and (m, n_axes), before any data."""
        levels = self.cells.is_level
        smooth = correlation(first, second, self.lengths, levels)
        bowl = _bowl(first, levels).outer(_bowl(second, levels))
        return self.size * (smooth + bowl) + self.own * own * (smooth >= 1).to(smooth)

    def _variance(self, points: Tensor) -> Tensor:
        return self.size * (1 + _bowl(points, self.cells.is_level).square()) + self.own

    def loadings(self, points: Tensor, is_seen: Tensor) -> tuple[Tensor, Tensor]:
        """Shared factors (n_arms, rank), and the variance (n_arms,) that they leave to each arm."""
        pivots = points[is_seen.int().argsort(descending=True, stable=True)[:MOST_CELLS]]
        tolerance = RANK_TOLERANCE * min(self.error, self.size) + self.own
        kernel = self.covariance(pivots, pivots, own=False).numpy()
        factor, order, rank, _ = dpstrf(kernel, tolerance, lower=1)
        rank = min(max(rank, 1), MOST_RANK)
        cross = self.covariance(pivots[order[:rank] - 1], points, own=False)
        lower = torch.from_numpy(factor[:rank, :rank])
        root = torch.linalg.solve_triangular(lower, cross, upper=False).T
        return root, (self._variance(points) - root.square().sum(1)).clamp_min(self.own)

    @cached_property
    def _level(self) -> float:
        return LEVEL_VARIANCE * self.spread**2

    @cached_property
    def root(self) -> Tensor:
        """R (n_cells, n_cells), where R' R is the inverse of the means' covariance."""
        cells = self.cells
        same_batch = (cells.batch[:, None] == cells.batch).double()
        full = self.covariance(cells.points, cells.points) + self._level + self.batch * same_batch
        factor = torch.linalg.cholesky(full + (self.noise / cells.units).diag())
        return torch.linalg.solve_triangular(factor, torch.eye(len(full)).to(full), upper=False)

    def _cross(self, points: Tensor) -> Tensor:
        return self.covariance(points, self.cells.points) + self._level

    def smoothed(self, points: Tensor, values: Tensor) -> Tensor:
        """The means (n_points, ...) that cells with `values` (n_cells, ...) would have led to."""
        centre = values.mean(0)
        return centre + self._cross(points) @ (self.root.T @ (self.root @ (values - centre)))

    def means(self, points: Tensor) -> Tensor:
        return self.smoothed(points, self.cells.mean)

    def sds(self, points: Tensor) -> Tensor:
        explained = (self._cross(points) @ self.root.T).square().sum(1)
        return (self._variance(points) + self._level - explained).clamp_min(0).sqrt()

    def held_out(self, points: Tensor, batch: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        """Means and variances at points, each in a `batch`, as if the cells `out` were unknown."""
        cells, centre = self.cells, self.cells.mean[~out].mean().nan_to_num()
        cross = self._cross(points) + self.batch * (batch[:, None] == cells.batch).double()
        # To leave cells out is to project the whitened data off their columns of the root.
        basis = torch.linalg.qr(self.root[:, out]).Q
        whitened = cross @ self.root.T
        whitened = whitened - whitened @ basis @ basis.T
        variance = self._variance(points) + self._level + self.batch - whitened.square().sum(1)
        return centre + whitened @ (self.root @ (cells.mean - centre)), variance.clamp_min(0)

    def interpolation(self, known: Tensor, wanted: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
        """Weights (n_wanted, n_known) that sum to 1, and the variance of what each row misses."""
        among, cross = self.covariance(known, known), self.covariance(wanted, known)
        solved = torch.linalg.solve(among + ridge.diag(), torch.cat([cross, cross[:1] ** 0]).T).T
        weights, even = solved[:-1], solved[-1] / solved[-1].sum()
        weights = weights + (1 - weights.sum(1, keepdim=True)) * even
        return weights, self._variance(wanted) + (weights * (weights @ among - 2 * cross)).sum(1)

    def factor(self, points: Tensor) -> Tensor:
        """F (n_points, rank), where F F' is the covariance of the levels there, given the cells."""
        explained = self._cross(points) @ self.root.T
        covariance = self.covariance(points, points) + self._level - explained @ explained.T
        lower, order, rank, _ = dpstrf(covariance.numpy(), RANK_TOLERANCE * self.own, lower=1)
        return torch.from_numpy(np.tril(lower)[order.argsort(), :rank])


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # The result outlives its caller, and Ax differentiates it.
def learn_surface(cells: PlacedMeans) -> Surface:
    """The likeliest lengths and sizes. The search is on their logarithms, in standard units."""
    (n_cells, n_axes), (spread, between) = cells.points.shape, cells.spreads()
    outcome, typical_units = (cells.mean - cells.mean.mean()) / spread, float(cells.units.median())
    gaps = cells.points[:, None] - cells.points
    gaps = torch.where(cells.is_level, (gaps != 0).double(), gaps.square()).flatten(0, 1)
    bowl = _bowl(cells.points, cells.is_level)
    bowl, same_arm = bowl.outer(bowl).flatten(), (gaps.sum(1) == 0).double()
    same_batch = (cells.batch[:, None] == cells.batch).flatten()
    parts = torch.stack([same_arm, same_batch, (typical_units / cells.units).diag().flatten()])
    squares, freedom = cells.within.tolist()
    squares, freedom = squares / spread**2 / typical_units, freedom * (cells.known_noise is None)

    centre = np.log([*typical_lengths(n_axes).tolist(), *TYPICAL_SIZES])
    centre[-2] = max(centre[-2], math.log(between / spread or 1e-300))
    covariance = np.diag(np.square([*[LENGTH_SPREADS[0]] * n_axes, *SIZE_SPREADS]))
    covariance[:n_axes, :n_axes] += LENGTH_SPREADS[1] ** 2
    stiffness, least = np.linalg.inv(covariance), math.log(JITTER) / 2
    bounds = [(least, -least / 2)] * len(centre)
    if cells.known_noise is not None:
        centre[-1] = math.log(max(cells.known_noise / spread**2 / typical_units, JITTER)) / 2
        bounds[-1] = centre[-1], centre[-1]

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior. Its slope in the covariance is `(C^-1 - C^-1 y y' C^-1) / 2`."""
        scales = torch.from_numpy(np.exp(2 * logs))
        lengths, size, sizes = scales[:n_axes], scales[n_axes], scales[-3:]
        smooth, slope = _matern((gaps @ lengths.reciprocal()).sqrt())
        smooth = smooth.add_(bowl).add_(same_arm, alpha=JITTER)
        full = (size * smooth + sizes @ parts + LEVEL_VARIANCE).view(n_cells, n_cells)
        factor = torch.linalg.cholesky(full)
        inverse = torch.cholesky_inverse(factor)
        weights = inverse @ outcome
        twice = inverse.addr_(weights, weights, alpha=-1).reshape(-1)
        by_length = size / 2 * (twice * slope) @ gaps / lengths
        gradient = torch.cat(
            [2 * by_length, size * (smooth @ twice)[None], sizes * (parts @ twice)]
        )
        value = float(outcome @ weights / 2 + factor.diagonal().log().sum())
        pull, repeats = stiffness @ (logs - centre), bool(freedom) * squares / float(sizes[-1])
        value += pull @ (logs - centre) / 2 + freedom * logs[-1] + repeats / 2
        pull[-1] += freedom - repeats
        return value, gradient.numpy() + pull

    found = minimize(loss, centre, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-4).x
    size, own, batch, error = (spread**2 * np.exp(2 * found[n_axes:])).tolist()
    lengths = torch.from_numpy(np.exp(found[:n_axes]))
    return Surface(cells, lengths, size, own + JITTER * size, batch, error * typical_units)
