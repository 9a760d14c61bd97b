"""What straight lines leave unexplained in a sample, which is all that curves are judged on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ax_rho.data.tables.samples import FEWEST_PEOPLE
from ax_rho.linalg import identity_like
from ax_rho.models.observed_rows import Rows
from ax_rho.models.statistics import in_order_of_arm

SWEEPS = 3
FEWEST_ROWS, ROWS_A_LANDMARK = 100, 32
MOST_ARMS = 64  # Those with fewest rows beyond it are taken for one.
# Rows whose nearest neighbours are compared, and the share of their mean variance added to each
# direction's, so that a direction in which neighbours never differ is not stretched without end.
NEIGHBOUR_ROWS, LEAST_LOCAL_VARIANCE = 512, 0.01


@dataclass(frozen=True)
class Residuals:
    """A sample's rows in order of arm, in float32, whose rounding is far below the noise."""

    features: Tensor  # (n_rows, n_features): centred, with about unit spread
    residual: Tensor  # (n_rows,): in units of the outcome's standard deviation
    weight: Tensor  # (n_rows,)
    person: Tensor  # (n_rows,): equal for the rows of one person
    sizes: list[int]  # rows of each arm that has any
    shuffled: Tensor  # (n_rows,): the rows in an order that looks random
    centre: Tensor  # (n_columns,), and
    scaling: Tensor  # (n_columns, n_features): features = (design - centre) @ scaling
    shared_slopes: Tensor  # (1, n_features)
    arm_slopes: Tensor  # (n_arms, n_features): what was fitted of each arm's own
    slope_ratio: float = 0.0  # an arm slope's prior variance over the noise variance

    def pooled(self) -> "Residuals":
        """The same rows, as if all had one arm."""
        return replace(self, sizes=[len(self.residual)], arm_slopes=self.shared_slopes)

    @cached_property
    def arm(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.sizes))

    @cached_property
    def variance(self) -> Tensor:
        return self.weight @ self.residual.square() / self.weight.sum()

    def products(self, left: Tensor, right: Tensor) -> Tensor:
        """Each arm's `left' right`, (n_arms, n_left, n_right)."""
        pairs = zip(left.T.split(self.sizes, 1), right.split(self.sizes), strict=True)
        return torch.stack([a @ b for a, b in pairs])

    def gram(self, *columns: Tensor) -> Tensor:
        """Each arm's weighted sums of products of all `columns`, about its own means."""
        rows = torch.cat([torch.ones_like(self.weight[:, None]), *columns], 1)
        if (self.weight != 1).any():
            rows = rows * self.weight.sqrt()[:, None]
        return about_means(self.products(rows, rows))

    def fitted(self, columns: Tensor, coefficients: Tensor) -> Tensor:
        """Each row's value under its arm's coefficients (n_arms, width), less the arm's mean."""
        values = torch.cat(list(map(torch.mv, columns.split(self.sizes), coefficients)))
        return values - group_means(values, self.weight, self.arm)[self.arm]

    @cached_property
    def local_spread(self) -> tuple[Tensor, Tensor]:
        """Eigenvalues and vectors of the covariance of differences between nearest neighbours.

        Dividing by it brings out directions that separate groups of like people, however little
        of the features' variance they hold. The second pass finds neighbours in that metric.
        """
        rows = points = self.features[self.shuffled[:NEIGHBOUR_ROWS]]
        for _ in range(2):
            length = points.square().sum(-1)
            distance = (length + length[:, None]).addmm_(points, points.T, alpha=-2).numpy()
            distance[distance < 1e-4 * float(length.mean())] = float("inf")  # Copies are not near.
            gaps = rows - rows[distance.argmin(1)]
            # In float32, the many rows of zeros that categories leave can make `eigh` return NaN.
            values, vectors = (part.float() for part in torch.linalg.eigh((gaps.T @ gaps).double()))
            values = values.clamp_min(0) / values.mean().clamp_min(1e-12) + LEAST_LOCAL_VARIANCE
            points = rows @ (vectors * values.rsqrt())
        return values, vectors

    def landmarks(self, metric: Tensor, count: int, passes: int) -> Tensor:
        """Up to `count` k-means centres under `metric`, as rows of features. Some may be people."""
        rows = self.features[self.shuffled[: ROWS_A_LANDMARK * count]]
        points = rows @ metric
        # Discrete features repeat, and equal landmarks would be wasted.
        key = (rows * torch.arange(2, rows.shape[1] + 2, dtype=rows.dtype).log()).sum(-1).numpy()
        first = np.sort(np.unique(key, return_index=True)[1])
        centres = rows[first[:count]]
        for _ in range(passes):
            placed = centres @ metric
            closeness = torch.addmm(placed.square().sum(-1), points, placed.T, beta=-0.5)
            nearest = torch.from_numpy(closeness.numpy().argmax(1))
            members = torch.bincount(nearest, minlength=len(centres))[:, None].to(rows)
            centres = (1e-3 * centres).index_add(0, nearest, rows) / (members + 1e-3)
        return centres

    def blended(self, centres: Tensor, metric: Tensor) -> Tensor:
        """For each centre, the mean of the ten people who are nearest to it, after `metric`.

        One who came again counts once, with their nearest row.
        """
        chosen = self.shuffled[: max(FEWEST_ROWS, ROWS_A_LANDMARK * len(centres))]
        points = self.features[chosen] @ metric
        people, person = self.person[chosen].unique(return_inverse=True)
        distance = torch.cdist(centres @ metric, points)
        row = torch.arange(len(points)).expand_as(distance)
        if len(people) < len(points):
            whose, blank = person.expand_as(distance), distance[:, : len(people)]
            least = blank.scatter_reduce(1, whose, distance, "amin", include_self=False)
            row = row * (distance == least[:, person])
            row = torch.zeros_like(blank, dtype=row.dtype).scatter_reduce(1, whose, row, "amax")
            distance = least
        return points[row.gather(1, distance.topk(FEWEST_PEOPLE, largest=False).indices)].mean(1)


def about_means(sums: Tensor) -> Tensor:
    """Sums of products (n_arms, p, p), centred by their first column, which is the constant."""
    return sums[:, 1:, 1:] - sums[:, 1:, :1] * sums[:, :1, 1:] / sums[:, :1, :1]


def group_means(values: Tensor, weight: Tensor, group: Tensor) -> Tensor:
    totals = torch.bincount(group, weight).clamp_min(1e-30)
    return torch.bincount(group, values * weight) / totals


def _ridge(gram: Tensor, moment: Tensor, noise: Tensor, least: float = 0.0) -> tuple[Tensor, float]:
    """Slopes (n_groups, p) shrunk by the prior variance that their scores' size implies.

    With slopes of variance v, `E |moment|^2 = noise tr(gram) + v |gram|^2`. Returns v / noise too.
    No group counts for more than the median one: a large arm sets the shared slopes, and so would
    say that no arm has any of its own.
    """
    trace = gram.diagonal(dim1=-2, dim2=-1).sum(-1) + 1e-30
    say = (trace.median() / trace).clamp_max(1).square()
    beyond_noise = moment.square().sum(-1) / noise - trace
    excess = float(say @ beyond_noise / (say @ gram.square().sum((-2, -1)) + 1e-30))
    # The upper end keeps collinear columns solvable in float32.
    ratio = min(max(excess, least), 1e4 / float(gram.max() + 1e-30))
    return torch.linalg.solve(ratio * gram + identity_like(gram), ratio * moment), ratio


def _standardised(sample: Rows) -> Residuals | None:
    design, outcome = sample.design, sample.outcome
    centre = design.mean(0)
    centred = (design - centre).float()
    low, high = (torch.from_numpy(extreme(centred.numpy(), 0)) for extreme in (np.min, np.max))
    spread = centred.square().mean(0).sqrt()
    varying = (high > low).nonzero()[:, 0]
    if len(varying) == 0 or outcome.min() == outcome.max():
        return None
    # A flag's two values are set as far apart as an even one's, so that a rare one is not huge.
    is_flag = -low * high < 1.001 * spread.square()
    unit = torch.where(is_flag, (high - low) / 2, spread)[varying]
    # Later columns may belong to categories that these rows lack, and that other designs omit.
    centre = centre[: int(varying[-1]) + 1]
    scaling = torch.eye(len(centre), dtype=unit.dtype)[:, varying] / unit
    arm = sample.arm
    if len(sizes := torch.bincount(arm)) > MOST_ARMS:
        arm = sizes.argsort(descending=True, stable=True).argsort().clamp_max(MOST_ARMS - 1)[arm]
    order = in_order_of_arm(arm)
    return Residuals(
        features=centred.index_select(0, order)[:, : len(centre)] @ scaling,
        residual=((outcome - outcome.mean()) / outcome.std()).float()[order],
        weight=sample.weight.float()[order],
        person=sample.people[order],
        sizes=[size for size in torch.bincount(arm).tolist() if size],
        shuffled=torch.empty_like(order).scatter_(0, order, torch.arange(len(order))),
        centre=centre,
        scaling=scaling,
        shared_slopes=torch.zeros(()),
        arm_slopes=torch.zeros(()),
    )


def linear_residuals(sample: Rows) -> Residuals | None:
    """Residuals from batch and arm effects and shared and arm slopes, fitted in turn.

    None if no feature varies, or the outcome does not.
    """
    if (rows := _standardised(sample)) is None:
        return None
    features, weight, residual = rows.features, rows.weight, rows.residual
    batch = torch.empty_like(sample.batch).scatter_(0, rows.shuffled, sample.batch)
    batch_size, gram = torch.bincount(batch, weight), rows.gram(features)
    pooled_gram, weighted = gram.sum(0, keepdim=True), features * weight[:, None]
    effects, shared, own = torch.zeros_like(batch_size), 0 * gram[:1, 0], 0 * gram[:, 0]
    # Where rows are plenty, a shrunken shared slope would leave a trace that passes for a curve.
    least = float(len(features) > 10 * features.shape[1])
    for _ in range(SWEEPS):
        residual = residual - group_means(residual, weight, rows.arm)[rows.arm]
        noise = (weight @ residual.square() / weight.sum()).clamp_min(1e-12)
        moment = rows.products(residual[:, None], weighted)[:, 0]
        moment = moment + (gram @ (shared + own)[..., None])[..., 0]
        before = shared + own
        left = (moment - (gram @ own[..., None])[..., 0]).sum(0, True)
        shared, _ = _ridge(pooled_gram, left, noise, least)
        own, ratio = _ridge(gram, moment - (gram @ shared[..., None])[..., 0], noise)
        residual = residual - rows.fitted(features, shared + own - before) + effects[batch]
        sums = torch.bincount(batch, residual * weight)
        spread = ((sums.square() - noise * batch_size).sum() / batch_size.square().sum()).clamp_min(
            0
        )
        effects = sums * spread / (spread * batch_size + noise)
        residual = residual - effects[batch]
    residual = residual - group_means(residual, weight, rows.arm)[rows.arm]
    return replace(rows, residual=residual, shared_slopes=shared, arm_slopes=own, slope_ratio=ratio)
