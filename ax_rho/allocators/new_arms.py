"""Which points of a searched space to try next.

RHO values a batch by the expected worth of the best arm afterwards. Here that is made large one
arm at a time, on fixed draws of the surface over a pool of promising points. Until there is a
surface to draw from, the points are those that would tell most about the whole space.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ax_rho.data.cube import RESOLUTION, Cube, Points
from ax_rho.models.surface import Surface, correlation, typical_lengths

DRAWS, POOL, CLIMBERS = 256, 288, 16
# The pool is chosen from this many points anywhere, and as many near the leaders.
SPREAD_POINTS = 160
# In lengths: the steps of the climbers, and the distances of the points near the leaders.
CLIMBING_STEPS, NEAR_STEPS = (0.3, 0.15, 0.08, 0.03, 0.01), (0.1, 0.25, 0.5)
MOST_OPTIMISM = 2.0  # of a climber, in standard deviations
# What the error of a bound at the best arm will come to, as a share of one mean's error.
MARGIN = 0.5
PRECISE = 0.01  # Means with a smaller error, as a share of their spread, call for finer steps.
# The error variance that the first points are laid out for, as a share of the surface's.
DESIGN_ERROR = 0.25


@dataclass(frozen=True)
class Aim:
    """A metric times `scale`. As an objective it is to be large; as a bound, not below `least`.

    Attributes:
        ratio: The multiple of the status quo's value that is taken off first.
        by_person: (n_cells, n_people) how some people differ from the average on each cell's arm.
    """

    surface: Surface
    scale: float
    least: float | None = None
    ratio: float = 0.0
    by_person: Tensor | None = None


@dataclass(frozen=True)
class Search:
    """What is wanted of an arm.

    Attributes:
        baseline: (1, n_axes) where the status quo lies.
        sigmas: The standard errors by which an arm must keep a bound, to be shown to keep it.
        spread: What the doubt about the objectives is multiplied by.
    """

    cube: Cube
    objectives: Sequence[Aim]
    bounds: Sequence[Aim]
    baseline: Tensor
    sigmas: float
    spread: float
    generator: torch.Generator

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(*shape, generator=self.generator, dtype=torch.float64)

    def _weights(self, n_rows: int) -> Tensor:
        """(n_objectives, n_rows, 1) directions in which to push a frontier out."""
        weights = self._normal(len(self.objectives), n_rows, 1).abs()
        return weights / weights.norm(dim=0)

    def _worth(
        self, points: Tensor, weights: Tensor, deviations: Callable[[Aim, Tensor], Tensor]
    ) -> Tensor:
        """(n_rows, n_points) if each metric were its mean plus a row of `deviations`.

        Several objectives are scalarised so that the mean over directions of the best worth is
        the hypervolume (Golovin and Zhang 2020). A point that breaks a bound is below all others.
        """
        gains = []
        for aim in self.objectives:
            surface, seen = aim.surface, aim.scale * aim.surface.cells.mean
            values = aim.scale * surface.means(points) + self.spread * deviations(aim, points)
            if aim.by_person is not None:
                person = torch.arange(len(values)) % aim.by_person.shape[1]
                values = values + surface.smoothed(points, aim.by_person).T[person]
            least = seen.median() - seen.std(correction=0) if aim.least is None else aim.least
            gains.append((values - least) / (abs(aim.scale) * surface.spread))
        worth = gains[0] if len(gains) == 1 else (torch.stack(gains) / weights).amin(0)
        both, short = torch.cat([points, self.baseline]), torch.zeros_like(worth)
        for aim in self.bounds:
            values = aim.scale * aim.surface.means(both) + deviations(aim, both)
            room = values[:, :-1] - aim.ratio * values[:, -1:] - (aim.least or 0.0)
            error = aim.surface.error**0.5 * MARGIN
            room = room / abs(aim.scale) - self.sigmas * error * (points != self.baseline).any(1)
            short += room.clamp_max(0) / aim.surface.spread
        return worth.where(short == 0, worth.min() + short)

    def _hopeful(self, points: Tensor, weights: Tensor) -> Tensor:
        """The worth to climbers of rising optimism. The first has none."""
        optimism = torch.linspace(0, MOST_OPTIMISM, CLIMBERS, dtype=torch.float64)[:, None]
        return self._worth(
            points, weights, lambda aim, at: optimism * abs(aim.scale) * aim.surface.sds(at)
        )

    def _drawn(self, aim: Aim, points: Tensor) -> Tensor:
        factor = aim.surface.factor(points)
        half = self._normal(DRAWS // 2, len(points))[:, : factor.shape[1]] @ factor.T
        return aim.scale * torch.cat([half, -half])

    @property
    def resolution(self) -> float:
        """Finer where means are precise. Near a peak, a loss grows as the square of the step."""
        surface = self.objectives[0].surface
        return RESOLUTION * min(1.0, (surface.error**0.5 / surface.spread / PRECISE) ** 0.5)

    def _near(self, anchors: Tensor, steps: Sequence[float], n_points: int) -> Points:
        def some(values: Tensor) -> Tensor:
            return values[torch.randint(len(values), (n_points,), generator=self.generator)]

        lengths = torch.stack([a.surface.lengths for a in (*self.objectives, *self.bounds)])
        step = some(torch.tensor(steps, dtype=torch.float64))[:, None]
        points = some(anchors) + step * lengths.amin(0).clamp_max(1) * self._normal(
            n_points, anchors.shape[1]
        )
        # A value with no order has no neighbours, so now and then it is drawn afresh.
        fresh, luck = torch.rand(2, *points.shape, generator=self.generator, dtype=torch.float64)
        points = fresh.where(torch.from_numpy(self.cube.is_level) & (luck < step), points)
        return self.cube.rounded(points.numpy(), self.resolution)

    def pool(self, known: Tensor, start: Points) -> Points:
        """`start`, the peaks that climbers reach from it and from `known`, and points near them."""
        weights, found = self._weights(CLIMBERS), start
        is_precise = self.resolution < RESOLUTION

        def leaders(points: Tensor, count: int) -> Tensor:
            return self._hopeful(points, weights).topk(min(count, len(points))).indices

        peaks = torch.cat([known, torch.from_numpy(start.positions)])
        peaks = peaks[leaders(peaks, 2).unique()]
        for step in CLIMBING_STEPS[: None if is_precise else -2]:
            near = self._near(peaks, [step], SPREAD_POINTS // 2)
            points = torch.cat([torch.from_numpy(near.positions), peaks])
            best = leaders(points, 2).unique()
            found, peaks = found + near[best[best < len(near)].numpy()], points[best]
        anchors = torch.cat([known, peaks[leaders(peaks, 1)[0]]])
        best = leaders(anchors, 6)
        best = best[0] if len(self.objectives) == 1 else best[:, 0]
        return found + self._near(anchors[best], NEAR_STEPS, SPREAD_POINTS)

    def choose(
        self, points: Tensor, is_open: Tensor, drawn: Tensor, settled: Tensor, count: int
    ) -> tuple[list[int], list[int]]:
        """Up to `count` of the open points that each add to the expected best; then the next best.

        Args:
            points: (n_points, n_axes).
            is_open: (n_points,) those that may be chosen.
            drawn: (n_points,) those that will be measured anyway.
            settled: (n_points,) those that count at their present means.
            count: The most to choose.
        """
        hopes = self._hopeful(points, self._weights(CLIMBERS))
        order = hopes.argsort(1, True).argsort(1).amin(0).argsort(stable=True)
        rows, weights = order[: max(POOL, count)], self._weights(DRAWS)
        draws = self._worth(points[rows], weights, self._drawn)
        best = draws.where(drawn[rows], draws.min()).amax(1)
        if settled.any():
            zeros = draws.new_zeros(DRAWS, 1)
            best = best.maximum(self._worth(points[settled], weights, lambda *_: zeros).amax(1))
        draws, rows = draws[:, is_open[rows]], rows[is_open[rows]]
        chosen: list[int] = []
        while len(chosen) < min(count, len(rows)):
            gain, column = (draws - best[:, None]).clamp_min_(0).sum(0).max(0)
            if gain <= 0:
                break
            chosen.append(int(rows[column]))
            best = best.maximum(draws[:, column])
        return chosen, [row for row in order[is_open[order]].tolist() if row not in chosen]


def spread_out(
    points: Tensor, is_level: Tensor, is_open: Tensor, drawn: Tensor, count: int
) -> tuple[list[int], list[int]]:
    """Open points that each most lower the variance of all differences; then the others."""
    covariance = correlation(points, points, typical_lengths(points.shape[1]), is_level)
    covariance += covariance.mean() - covariance.mean(0) - covariance.mean(1, keepdim=True)
    waiting, is_open = drawn.nonzero()[:, 0].tolist(), is_open & ~drawn
    chosen: list[int] = []
    while len(chosen) < count and is_open.any():
        error = covariance.diagonal() + DESIGN_ERROR
        if waiting:
            row = waiting.pop()
        else:
            row = int((covariance.square().sum(0) / error).where(is_open, -np.inf).argmax())
            chosen.append(row)
            is_open[row] = False
        covariance = covariance.addr(covariance[row], covariance[row], alpha=-1 / float(error[row]))
    return chosen, is_open.nonzero()[:, 0].tolist()
