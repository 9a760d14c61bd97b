"""Nuclear-norm regression by accelerated proximal gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.models.low_rank.arm_rows import ArmGroups
from ax_rho.models.observed_rows import Rows


@dataclass(frozen=True)
class NuclearFit:
    """The matrix `left * singular_values @ right.T`, strongest component first."""

    left: Tensor  # (n_arms, rank)
    singular_values: Tensor  # (rank,)
    right: Tensor  # (n_columns, rank)
    iterations: int = 0

    @property
    def matrix(self) -> Tensor:
        return self.left * self.singular_values @ self.right.T


def shrink_spectrum(matrix: Tensor, threshold: float) -> NuclearFit:
    """Lower every singular value by `threshold`, dropping those that reach zero."""
    if matrix.shape[0] < matrix.shape[1]:
        flipped = shrink_spectrum(matrix.T, threshold)
        return NuclearFit(flipped.right, flipped.singular_values, flipped.left)
    # The Gram matrix is faster than an SVD, and loses accuracy only far below the top value.
    squares, right = torch.linalg.eigh(matrix.T @ matrix)
    kept = squares > max(threshold**2, 1e-14 * float(squares[-1]))
    values, right = squares[kept].sqrt().flip(0), right[:, kept].flip(1)
    return NuclearFit(matrix @ right / values, values - threshold, right)


class NuclearRegression:
    """Minimises `sum_i w_i (y_i - b_batch - s_a B_a' x_i)^2 / 2 + penalty * ||B||_*`.

    Batch effects b are free, and are profiled out. `arm_scale` holds s (n_arms,): a smaller
    value penalises that arm's coefficients `s_a B_a` more. A step costs two passes over the
    rows and one eigendecomposition on the matrix's shorter side.
    """

    def __init__(self, rows: Rows, arm_scale: Tensor | None = None) -> None:
        self.rows = rows
        self.arm_scale = torch.ones_like(rows.arm_weight) if arm_scale is None else arm_scale
        self.groups = ArmGroups(rows.arm, rows.n_arms)
        self.target = rows.within_batches(rows.outcome)
        self.row_scale = rows.weight * self.arm_scale[rows.arm]

    def components(self, fit: NuclearFit, rows: Rows) -> Tensor:
        """Each component's part in the prediction for any `rows`, (n_rows, rank)."""
        factors = fit.left * fit.singular_values * self.arm_scale[:, None]
        return (rows.design @ fit.right).mul_(factors[rows.arm])

    def _predict(self, fit: NuclearFit) -> Tensor:
        return self.rows.within_batches(self.components(fit, self.rows).sum(-1))

    def _descent(self, residual: Tensor) -> Tensor:
        return self.groups.total((self.row_scale * residual)[:, None], self.rows.design)[:, 0]

    def largest_penalty(self) -> float:
        """The penalty from which on the solution is zero."""
        return float(torch.linalg.matrix_norm(self._descent(self.target), 2))

    def objective(self, fit: NuclearFit, penalty: float) -> float:
        square = self.rows.weight @ (self.target - self._predict(fit)).square()
        return float(square / 2 + penalty * fit.singular_values.sum())

    def solve(
        self,
        penalty: float,
        start: NuclearFit | None = None,
        *,
        tolerance: float = 1e-5,
        max_iterations: int = 2000,
    ) -> NuclearFit:
        """Iterate until the optimality condition holds to `tolerance`, relative to the penalty."""
        rows = self.rows
        if start is None:
            empty = rows.design.new_zeros
            start = NuclearFit(empty(rows.n_arms, 0), empty(0), empty(rows.design.shape[1], 0))
        fit, matrix, prediction = start, start.matrix, self._predict(start)
        point, point_prediction = matrix, prediction
        # Curvature along low-rank steps is far below its worst case, so it is found by trial.
        curvature = float((rows.arm_weight * self.arm_scale**2).max())
        run = iteration = 0
        while iteration < max_iterations:
            descent = self._descent(self.target - point_prediction)
            while True:
                iteration += 1
                fit = shrink_spectrum(point + descent / curvature, penalty / curvature)
                new_matrix, new_prediction = fit.matrix, self._predict(fit)
                step = new_matrix - point
                distance = float(step.norm())
                moved = float(rows.weight @ (new_prediction - point_prediction).square())
                if moved <= curvature * distance**2 or distance <= 1e-12 * float(matrix.norm()):
                    break
                curvature = max(1.5 * curvature, moved / distance**2)
            if curvature * distance <= tolerance * penalty:
                break
            change = new_matrix - matrix
            run = 0 if float((step * change).sum()) < 0 else run + 1  # Restart on overshoot.
            momentum = run / (run + 3)
            point = new_matrix + momentum * change
            point_prediction = new_prediction + momentum * (new_prediction - prediction)
            matrix, prediction = new_matrix, new_prediction
            curvature *= 0.95
        return NuclearFit(fit.left, fit.singular_values, fit.right, iteration)
