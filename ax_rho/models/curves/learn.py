"""From a sample of outcomes to the curves that it supports, if any."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ax_rho.data.tables.bulk import power_of_two
from ax_rho.data.tables.samples import FEWEST_PEOPLE
from ax_rho.linalg import identity_like
from ax_rho.models.curves.basis import CurvedBasis, Curves, matern, whitening
from ax_rho.models.curves.relevance import learn_metric
from ax_rho.models.curves.residuals import FEWEST_ROWS, ROWS_A_LANDMARK, Residuals, linear_residuals
from ax_rho.models.curves.screen import Signs, screen
from ax_rho.models.hierarchical import TYPICAL_INTERACTION
from ax_rho.models.observed_rows import Rows

# The chance that a test lets curves in when there are none. They would cost time and little else.
# It falls in proportion past this many rows, where time counts and real curves are plain to see.
TEST_LEVEL, MANY_ROWS = 0.02, 4000
# Landmarks leave in exported policies. Each is a mean of ten people, rounded to this share of the
# kernel's lengthscale, so that nobody can be worked out from means that overlap.
GRID = 1 / 16
# Residuals under this share of the outcome's variance are the fit's own rounding.
EXACT_FIT = 1e-5
FEWEST_LANDMARKS, MOST_LANDMARKS = 96, 384  # And no more than four times the root of the rows.
MOST_SHARED, FEWEST_COLUMNS, LANDMARKS_A_COLUMN = 48, 4, 2
# The columns that are dropped may add this share to a fit's error, or take it from its gain. That
# is judged for this many times the rows, as the curves must serve until they are learned again.
MOST_LOST, ROWS_AHEAD = 0.02, 2
NO_LOSS = 1e-4  # of the gain. Without it, each row would cost more the more rows there are.
# Arms times columns squared, past which curves get fewer columns. They get half at the most.
MOST_ELEMENTS = 4_000_000


class _Components(NamedTuple):
    """The principal components of a kernel's Nyström columns, largest first."""

    landmarks: Tensor
    mixing: Tensor  # (n_landmarks, n_landmarks): from the kernel, for variances that sum to one
    mean: Tensor  # (n_landmarks,): of the kernel
    share: Tensor  # (n_landmarks,): each one's variance

    @classmethod
    def of(cls, rows: Residuals, metric: Tensor, count: int) -> "_Components":
        landmarks = rows.blended(rows.landmarks(metric, count, passes=2), metric).double()
        landmarks = (landmarks / GRID).round().unique(dim=0) * GRID
        mixing = whitening(landmarks, 1e-4)
        points = rows.features[rows.shuffled[: 2 * ROWS_A_LANDMARK * count]] @ metric
        kernel = matern(points, landmarks.float())
        mean = kernel.mean(0)
        columns = kernel.sub_(mean) @ mixing.float()
        variance, directions = torch.linalg.eigh((columns.T @ columns / len(columns)).double())
        total = variance.sum().clamp_min(1e-12)
        mixing = mixing @ directions.flip(1) / total.sqrt()
        return cls(landmarks.float(), mixing.float(), mean, variance.flip(0).clamp_min(0) / total)

    def n_useful(self, information: float) -> int:
        """How many to keep, if an arm's units have `information` on a column of unit variance.

        With information i, against its prior's 1, a column leaves the error `i / (1 + i)` if it
        is fitted, and i if it is dropped.
        """
        each = self.share * information
        error = each / (1 + each)
        lost = (each - error).flip(0).cumsum(0)
        allowed = max(MOST_LOST * min(error.sum(), lost[-1]), NO_LOSS * lost[-1])
        useful = int((lost > allowed).sum())
        return max(useful, min(FEWEST_COLUMNS, int((self.share > 1e-6).sum())))


def _curves(rows: Residuals, signs: Signs, scale_up: float, most: int) -> tuple[Curves, Tensor]:
    """The leading components of the likeliest kernel; and what shared ones leave over."""
    metric, ratio = learn_metric(rows, signs.relevance)
    information = ROWS_AHEAD * ratio * scale_up * float(rows.weight.sum()) / len(rows.sizes)
    ceiling = max(int(4 * (scale_up * len(rows.residual)) ** 0.5), FEWEST_LANDMARKS)
    ceiling = min(ceiling, MOST_LANDMARKS, 2 * len(rows.residual) // FEWEST_PEOPLE)
    count = min(FEWEST_LANDMARKS, ceiling)
    # Every later pass over people costs a kernel for each landmark, and few columns need few.
    while True:
        found = _Components.of(rows, metric, count)
        width = min(most, found.n_useful(information))
        if count == ceiling or LANDMARKS_A_COLUMN * width <= count:
            break
        count = min(2 * count, ceiling)
    mixing = found.mixing[:, : min(width, count // LANDMARKS_A_COLUMN)].contiguous()
    size = float(rows.variance * ratio / (1 + ratio)) ** 0.5
    shared = len(rows.sizes) == 1
    curves = Curves(
        centre=rows.centre,
        metric=rows.scaling @ metric,
        landmarks=found.landmarks,
        mixing=mixing,
        offset=found.mean.double() @ mixing.double(),
        shared_size=size if shared else size / 3,
        arm_size=min(size, TYPICAL_INTERACTION) if shared else size,
    )
    if not shared:
        return curves, rows.residual
    columns = replace(curves, centre=0 * metric[:, 0], metric=metric)(rows.features)
    sums = rows.gram(columns, rows.residual[:, None])[0]
    gram = ratio * sums[:-1, :-1]
    coefficients = torch.linalg.solve(gram + identity_like(gram), ratio * sums[:-1, -1])
    return curves, rows.residual - columns @ coefficients


@torch.inference_mode(False)
def learn_curves(sample: Rows, n_arms: int, n_rows: int | None = None) -> CurvedBasis | None:
    """A basis for the curves and interactions that a sample shows, or None if it shows none.

    Curves that all arms share, and those in the differences between arms, get a distance each:
    the features that matter for one need not matter for the other.

    Args:
        sample: Rows of the experiment.
        n_arms: How many arms it has, which limits the number of columns.
        n_rows: How many rows the sample stands for. More rows earn more columns.

    Example:
        >>> import torch
        >>> x = torch.linspace(-2, 2, 400, dtype=torch.float64)
        >>> design, arm = torch.stack([x**0, x], 1), torch.arange(400) % 2
        >>> noise = torch.randn(400, generator=torch.Generator().manual_seed(0)) / 2
        >>> learn_curves(Rows.shuffled(design, arm, arm * x + noise), 2) is None
        True
        >>> learn_curves(Rows.shuffled(design, arm, arm * x**2 + noise), 2).n_extra > 0
        True
    """
    if len(sample.people[:FEWEST_ROWS].unique()) < FEWEST_PEOPLE:
        return None
    if len(sample) < FEWEST_ROWS or (rows := linear_residuals(sample)) is None:
        return None
    # Rounded, so that a basis outlasts the adding of a few arms.
    widest = int((MOST_ELEMENTS / power_of_two(n_arms)) ** 0.5)
    room = min(widest - len(rows.centre), widest // 2)
    if room < 2 * FEWEST_COLUMNS or rows.variance < EXACT_FIT:
        return None
    scale_up = (n_rows or len(sample)) / len(sample)
    level = TEST_LEVEL * min(1, MANY_ROWS / len(sample))
    shared, by_arm = screen(rows)
    found = []
    if shared.p_value < level and shared.p_value <= by_arm.p_value:
        curves, left = _curves(rows.pooled(), shared, scale_up, min(MOST_SHARED, room // 2))
        found.append(curves)
        rows = replace(rows, residual=left)
        room, by_arm = room - curves.width, screen(rows)[1]
    if by_arm.p_value < level:
        # With the arms' slopes left out, the kernel would be fitted to a smooth curve's ripples.
        rows = replace(rows, residual=rows.residual + rows.fitted(rows.features, rows.arm_slopes))
        found.append(_curves(rows, by_arm, scale_up, room)[0])
    return CurvedBasis(tuple(found)) if found else None
