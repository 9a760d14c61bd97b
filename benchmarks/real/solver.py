"""The nuclear-norm fit beside CVXPY: the same optimum, and the ratio of their times.

python -m benchmarks real.solver
"""

import time

import cvxpy
import numpy as np
import torch

from ax_rho.models.low_rank.nuclear import NuclearRegression
from ax_rho.models.low_rank.tests.problems import low_rank_matrix, observe, seeded
from ax_rho.models.observed_rows import Rows

SIZES = ((10, 10, 200), (20, 20, 600), (30, 30, 1000), (40, 40, 2000))
PENALTY_SHARE = 0.1


def convex_solver(rows: Rows, penalty: float, solver: str) -> tuple[torch.Tensor, float]:
    """The minimiser and the optimum, with batch effects as explicit free variables."""
    matrix = cvxpy.Variable((rows.n_arms, rows.design.shape[1]))
    effects = cvxpy.Variable(len(rows.batch_weight))
    fitted = cvxpy.sum(cvxpy.multiply(matrix[rows.arm.numpy()], rows.design.numpy()), axis=1)
    residual = rows.outcome.numpy() - fitted - effects[rows.batch_position.numpy()]
    loss = cvxpy.sum_squares(cvxpy.multiply(np.sqrt(rows.weight.numpy()), residual)) / 2
    problem = cvxpy.Problem(cvxpy.Minimize(loss + penalty * cvxpy.normNuc(matrix)))
    optimum = problem.solve(solver=solver)
    return torch.from_numpy(matrix.value), float(optimum)


def fastest(run, *arguments, repeats: int):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = run(*arguments)
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def ours(rows: Rows, penalty: float) -> float:
    problem = NuclearRegression(rows)
    return problem.objective(problem.solve(penalty, tolerance=1e-2), penalty)


def main() -> None:
    print("| Arms x columns, rows | Ours | Solver | Its time | Ratio | Objective, ours / its - 1 |")
    print("|---|---|---|---|---|---|")
    for n_arms, n_columns, n_rows in SIZES:
        generator = seeded()
        rows = observe(generator, low_rank_matrix(generator, n_arms, n_columns), n_rows)
        penalty = PENALTY_SHARE * NuclearRegression(rows).largest_penalty()
        value, seconds = fastest(ours, rows, penalty, repeats=5)
        for solver in ("CLARABEL", "SCS"):
            (_, optimum), its = fastest(convex_solver, rows, penalty, solver, repeats=2)
            print(
                f"| {n_arms} x {n_columns}, {n_rows} | {seconds * 1e3:.1f} ms | {solver} "
                f"| {its * 1e3:.0f} ms | {its / seconds:.0f} | {value / optimum - 1:.0e} |"
            )


if __name__ == "__main__":
    main()
