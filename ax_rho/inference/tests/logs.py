"""Small logs for the tests."""

import torch

from ax_rho.data.blocks import Logged
from ax_rho.inference.estimator import differences_from, estimate
from ax_rho.inference.scores import score_arms
from ax_rho.limits.draw import pick, stratified_uniform


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


def normal(rng, *shape):
    return torch.randn(shape, generator=rng, dtype=torch.float64)


def drawn_batch(rng, shares, outcomes, **fields):
    """A batch with `shares` of the arms, given every unit's `outcomes` (..., n_units, n_arms)."""
    probabilities = tensor(shares).expand_as(outcomes)
    rank = torch.rand(outcomes.shape[:-1], generator=rng).argsort(-1)
    arm = pick(probabilities, stratified_uniform(rank, rng))
    outcome = outcomes.gather(-1, arm[..., None])[..., 0]
    return Logged(arm, probabilities, outcome, torch.zeros_like(outcomes), **fields)


def estimate_arms(log):
    """Targets are the arms' means, then their differences from arm 0."""
    pieces = [(None, batch, score_arms(logged)) for batch, logged in enumerate(log)]
    return estimate(lambda: pieces, differences_from(0, log[0].probabilities.shape[-1]))[None]


def coverage(ends, truth):
    return ((ends[0] <= truth) & (truth <= ends[1])).double().mean(0)


def level_for(n_intervals):
    """The level at which that many sound intervals all hold in 99 of 100 seeds."""
    return 1 - 0.01 / n_intervals
