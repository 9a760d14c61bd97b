"""The REAL estimator: a nuclear-norm fit on half the rows, then row enhancement on the rest."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.linalg import pad_to
from ax_rho.models.low_rank.draws import SubspaceBelief, linear_posterior
from ax_rho.models.low_rank.nuclear import NuclearFit, NuclearRegression
from ax_rho.models.observed_rows import Rows
from ax_rho.models.posterior import Posterior

# With fewer arms or columns than this, low rank saves little, and the linear model is used.
LEAST_SIDE = 6
PENALTY_STEP = 0.6
PATH_LENGTH = 14
# A smaller penalty must cut the held-out error by this share to be worth its higher rank.
WORTHWHILE_GAIN = 0.01
# A component counts towards the rank when it helps on the held-out half by this t statistic.
SIGNIFICANT = 3.0
# Only the subspace is kept, so the solver need not run to the last digit.
TOLERANCE, MAX_ITERATIONS = 0.1, 60


@dataclass(frozen=True)
class Estimate:
    belief: SubspaceBelief | Posterior
    basis: Tensor  # (n_columns, rank): the top right singular vectors
    noise_variance: float
    penalty: float
    memory: dict[str, Tensor]  # the next call's warm start


def is_small(n_arms: int, n_columns: int, rank: int | None) -> bool:
    """Whether low rank would restrict the matrix too little to be worth assuming."""
    side = min(n_arms, n_columns)
    return side < LEAST_SIDE if rank is None else side <= rank


def _held_out(problem: NuclearRegression, fit: NuclearFit, rows: Rows) -> tuple[float, int]:
    """Error on `rows` once the components' shrinkage is undone, and the rank that helps."""
    root = rows.weight.sqrt()
    target = rows.within_batches(rows.outcome) * root
    most = min(len(fit.singular_values), len(rows) // 4)
    if most == 0:
        return float(target @ target), 0
    parts = problem.components(fit, rows)[:, :most].T
    parts = torch.stack([rows.within_batches(part) * root for part in parts], 1)
    gains = (torch.linalg.qr(parts).Q.T @ target).square()
    error = (target @ target - gains.sum()).clamp_min(1e-12 * target @ target)
    # Each component pays for its place; the best prefix is the rank.
    profit = (gains - SIGNIFICANT**2 * error / (max(len(rows), rows.n_units) - most)).cumsum(0)
    best = int(profit.argmax())
    if profit[best] <= 0:
        return float(target @ target), 0
    return float(target @ target - profit[best]), best + 1


def _recall(memory: dict[str, Tensor], problem: NuclearRegression) -> NuclearFit:
    """The last solution under today's arm scales; only its product matters as a start."""
    rank = memory["right"].shape[1]
    left = (
        pad_to(memory["left"].to(problem.target), problem.rows.n_arms, rank)
        / problem.arm_scale[:, None]
    )
    right = pad_to(memory["right"].to(left), problem.rows.design.shape[1], rank)
    return NuclearFit(left, left.new_ones(rank), right)


def _choose_penalty(
    problem: NuclearRegression, held_out: Rows, start: NuclearFit | None, share: float
) -> tuple[NuclearFit, float, float]:
    """Walk down from `share` of the largest penalty; the best fit, its penalty and its share."""
    largest = problem.largest_penalty()
    best = None
    for _ in range(PATH_LENGTH):
        start = problem.solve(
            share * largest, start, tolerance=TOLERANCE, max_iterations=MAX_ITERATIONS
        )
        error, rank = _held_out(problem, start, held_out)
        if best is None or error < (1 - WORTHWHILE_GAIN) * best[0]:
            best = (error, start, share)
        elif rank > 0 or share < PENALTY_STEP**2.5:
            break
        share *= PENALTY_STEP
    assert best is not None
    return best[1], best[2] * largest, best[2]


def real_estimate(
    rows: Rows,
    *,
    rank: int | None = None,
    penalty: float | None = None,
    noise_variance: float | None = None,
    memory: dict[str, Tensor] | None = None,
) -> Estimate:
    """Estimate the arms-by-columns matrix from at least two rows.

    Each arm's rows are dealt in turn to two halves. The first gives the nuclear-norm fit, with
    arms scaled by their counts so that uneven shares do not tilt it. The second is independent
    of that fit: it chooses the penalty and the rank, and refits each arm on the top right
    singular vectors. That refit is the default linear model, where the slides use least
    squares, so an arm with few rows or none falls back on what the arms share.
    """
    if is_small(rows.n_arms, rows.design.shape[1], rank):
        whole = linear_posterior(rows, noise_variance)
        basis = torch.linalg.svd(whole.mean, full_matrices=False).Vh.T
        return Estimate(whole, basis, float(whole.noise_variance.mean()), 0.0, {})
    first, second = rows.halves()
    smoothed = first.arm_weight + first.arm_weight.mean()
    problem = NuclearRegression(first, (smoothed.mean() / smoothed).sqrt())
    start = _recall(memory, problem) if memory else None
    share = min(PENALTY_STEP, float(memory["share"]) / PENALTY_STEP) if memory else PENALTY_STEP
    if penalty is None:
        fit, penalty, share = _choose_penalty(problem, second, start, share)
    else:
        fit = problem.solve(penalty, start, tolerance=TOLERANCE / 10)
    basis = fit.right[:, : _held_out(problem, fit, second)[1] if rank is None else rank]

    directions = torch.block_diag(basis.new_ones(1, 1), torch.linalg.qr(basis[1:]).Q)
    enhanced = linear_posterior(replace(second, design=second.design @ directions), noise_variance)
    kept = slice(0, 2 * basis.shape[1] + 2)  # The rest is noise, and would bloat the state.
    return Estimate(
        belief=SubspaceBelief(directions, enhanced),
        basis=basis,
        noise_variance=float(enhanced.noise_variance.mean()),
        penalty=penalty,
        memory={
            "left": (fit.left * fit.singular_values * problem.arm_scale[:, None])[:, kept],
            "right": fit.right[:, kept],
            "share": basis.new_tensor(share),
        },
    )
