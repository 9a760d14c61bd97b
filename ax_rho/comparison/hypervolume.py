"""The frontier of a problem with several objectives, and what a list of arms loses of it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from botorch.utils.multi_objective import Hypervolume, is_non_dominated
from torch import Tensor

from ax_rho.comparison.problems.problem import OUTCOME, Problem


def _above_thresholds(problem: Problem, means: pd.DataFrame) -> Tensor:
    """(n_arms, n_objectives), and 0 for an arm that has no mean or breaks a limit.

    `means` has each metric's, by the position of each arm.
    """
    means = means.reindex(range(len(problem.arms)))
    gains = [problem.sign * (means[OUTCOME] - problem.threshold)]
    for each in problem.objectives:
        values = means[each.metric]
        bound = each.bound * (problem.baseline(values) if each.relative else 1)
        gains.append(values - bound if each.op == ">=" else bound - values)
    table = np.nan_to_num(np.column_stack(gains)).clip(0)
    for limit in problem.limits:
        table[limit.passed_by(means[limit.metric], problem.baseline(means[limit.metric]))] = 0
    return torch.tensor(table)


def frontier_of(problem: Problem, means: pd.DataFrame) -> list[int]:
    """The arms on the frontier, were these their means."""
    gains = _above_thresholds(problem, means)
    arms = (gains > 0).all(1).nonzero()[:, 0]
    return arms[is_non_dominated(gains[arms])].tolist()


def hypervolume_loss(problem: Problem, means: pd.DataFrame, arms: Sequence[int]) -> float:
    """The share of the volume between the thresholds and the true frontier that `arms` miss."""
    gains = _above_thresholds(problem, means)
    volume = Hypervolume(gains.new_zeros(gains.shape[1])).compute
    whole = volume(gains[frontier_of(problem, means)])
    return max(1 - volume(gains[list(arms)]) / whole, 0.0) if whole else 0.0
