"""A table that holds every unit's outcome under every arm."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.columns import finite_numbers, require_columns
from ax_rho.comparison.problems.problem import (
    Goal,
    Problem,
    Units,
    World,
    require_flag,
    require_names,
)
from ax_rho.comparison.problems.replay import DataExhaustedError


class RewardMatrix(Problem):
    """Units arrive in a random order, and each reveals the column of the arm that it is given.

    Recommendations are scored on the whole table. With `goal="policy"` the reference is each
    row's own best outcome, which no policy can reach: compare differences, not ratios.

    Args:
        table: A row for each unit.
        arms: The columns that hold the outcomes, one for each arm.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        features: Columns for strategies to use.
        goal: "policy" scores an arm for each unit, and "best_arm" one arm for all. By default
            "policy" where there are features.
        minimize: Whether a lower outcome is better.
        reuse_rows: Draw units with replacement, so that the run can be longer than the table.
        name: A name for the problem.

    Raises:
        InputError: If a column is absent or has a bad value, or the table is too short.

    Example:
        >>> ratings = pd.DataFrame({"pun": [1, 4, 2, 5], "riddle": [3, 3, 4, 1]})
        >>> RewardMatrix(ratings, arms=["pun", "riddle"], batches=2, batch_size=2).goal
        'best_arm'
    """

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        arms: Sequence[str],
        batches: int,
        batch_size: int | Sequence[int],
        features: Sequence[str] = (),
        goal: Goal | None = None,
        minimize: bool = False,
        reuse_rows: bool = False,
        name: str = "reward_matrix",
    ) -> None:
        table = require_columns(table, [*arms, *require_names("features", features)])
        super().__init__(
            name=name,
            arms=arms,
            batches=batches,
            batch_size=batch_size,
            features=features,
            goal=goal,
            minimize=minimize,
        )
        if not reuse_rows and sum(self.batch_sizes) > len(table):
            raise DataExhaustedError(
                f"The run needs {sum(self.batch_sizes)} units, but the table has {len(table)} "
                "rows. Use fewer units, or pass reuse_rows=True."
            )
        self.reuse_rows = require_flag("reuse_rows", reuse_rows)
        self.units = Units(
            {feature: table[feature].to_numpy() for feature in features},
            np.column_stack([finite_numbers(table, arm) for arm in arms]),
        )

    def world(self, rng: np.random.Generator) -> World:
        return _MatrixWorld(self, rng)


class _MatrixWorld(World):
    def __init__(self, problem: RewardMatrix, rng: np.random.Generator) -> None:
        self.population = problem.units
        ends = np.cumsum(problem.batch_sizes)
        rows = rng.choice(len(problem.units.means), ends[-1], replace=problem.reuse_rows)
        self._arrivals = iter(np.split(rows, ends[:-1]))

    def next_batch(self) -> Units:
        self._rows = next(self._arrivals)
        return self.population.take(self._rows)

    def observe(self, arms: np.ndarray) -> np.ndarray:
        return self.population.means[self._rows, arms]
