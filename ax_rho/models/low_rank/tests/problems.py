"""Small simulated problems with a known matrix."""

import torch

from ax_rho.models.observed_rows import Rows


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def randn(generator, *shape):
    return torch.randn(*shape, generator=generator, dtype=torch.float64)


def contexts(generator, n_rows, n_columns):
    design = randn(generator, n_rows, n_columns)
    design[:, 0] = 1
    return design


def low_rank_matrix(generator, n_arms=30, n_columns=20, rank=2):
    """Each factor explains a variance of about 1; the constant's column is zero."""
    matrix = randn(generator, n_arms, rank) @ randn(generator, rank, n_columns) / n_columns**0.5
    matrix[:, 0] = 0
    return matrix


def observe(generator, matrix, n_rows, *, noise_sd=0.5, n_batches=4, design=None, arm=None):
    n_arms, n_columns = matrix.shape
    design = contexts(generator, n_rows, n_columns) if design is None else design
    arm = torch.randint(n_arms, (n_rows,), generator=generator) if arm is None else arm
    outcome = (design * matrix[arm]).sum(1) + noise_sd * randn(generator, n_rows)
    batch = torch.arange(n_rows) * n_batches // n_rows
    return Rows(design, arm, outcome, torch.ones_like(outcome), batch, n_arms)


def contrast_error(estimate, matrix, design=None):
    """Relative error in the differences between arms, which are all that a choice needs."""
    error, truth = (m - m.mean(0) for m in (estimate - matrix, matrix))
    if design is not None:
        error, truth = error @ design.T, truth @ design.T
    return float(error.norm() / truth.norm())
