"""`real_strategy` behind `BatchClient`, as a player of the REAL benchmarks."""

import logging

import numpy as np
import pandas as pd

from ax_rho import real_strategy
from ax_rho.comparison.ax_path import client_for
from ax_rho.comparison.problems.problem import OUTCOME, PARAMETER, Problem
from benchmarks.real.baselines import Player


class ClientPlayer(Player):
    def __init__(self, problem: Problem, seed: int, **options: object) -> None:
        logging.disable(logging.INFO)
        strategy = real_strategy(batches=problem.batches, features=problem.features, **options)
        self.client = client_for(problem, strategy, seed)
        self.arms, self.features = pd.Index(problem.arms), problem.features
        self.ids = np.arange(-1, 0)

    def choose(self, features: np.ndarray) -> np.ndarray:
        self.ids = self.ids[-1] + 1 + np.arange(len(features))
        units = pd.DataFrame(features, columns=self.features).assign(unit_id=self.ids)
        self.batch = self.client.get_next_batch(units)
        return self.arms.get_indexer(self.batch[PARAMETER])

    def update(self, features: np.ndarray, arms: np.ndarray, outcomes: np.ndarray) -> None:
        self.client.attach_outcomes(
            self.batch[["unit_id", "trial_index"]].assign(**{OUTCOME: outcomes})
        )
