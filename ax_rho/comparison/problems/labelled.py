"""A table of labelled rows, run as an experiment."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.columns import labels, require_columns
from ax_rho.comparison.problems.problem import (
    Problem,
    Units,
    World,
    require_count,
    require_names,
    require_numbers,
)
from ax_rho.errors import InputError


class LabelledTable(Problem):
    """There is an arm for each label, and a person succeeds more often on that of their own.

    This follows Bietti, Agarwal and Langford, "A Contextual Bandit Bake-off". It shows how well
    a strategy learns who needs what from features like yours. Each replication holds out other
    rows, and `own_right_pick` is the share of those that get the arm of their label. The other
    rows arrive in a random order, and come again as new people if they run out.

    Args:
        table: A row for each person.
        label: The column of labels.
        features: The columns that strategies see; by default all the others.
        rates: The chance of success on one's own arm, and on any other.
        held_out: The number of rows on which the final policy is scored.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        name: A name for the problem.

    Raises:
        InputError: If a column is absent, a label is empty, or no rows are left to run on.

    Example:
        >>> table = pd.DataFrame({"age": range(20, 80), "plan": ["basic"] * 30 + ["plus"] * 30})
        >>> problem = LabelledTable(table, label="plan", rates=(0.5, 0.2), held_out=20)
        >>> problem.arms, problem.features
        (['basic', 'plus'], ['age'])
    """

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        label: str,
        features: Sequence[str] | None = None,
        rates: tuple[float, float] = (1.0, 0.0),
        held_out: int = 1000,
        batches: int = 8,
        batch_size: int | Sequence[int] = 500,
        name: str = "labelled_table",
    ) -> None:
        table = require_columns(table, [label])
        others = table.columns.drop(label).tolist()
        features = require_names("features", others if features is None else features)
        require_columns(table, [label, *features])
        own, arms = labels(table, label)
        super().__init__(
            name=name,
            arms=arms,
            batches=batches,
            batch_size=batch_size,
            features=features,
            goal="policy",
        )
        chances = require_numbers("rates", rates)
        if chances.shape != (2,) or not 0 <= chances[1] < chances[0] <= 1:
            raise InputError(f"rates must be two chances, the larger first, not {rates!r}.")
        self.held_out = require_count("held_out", held_out)
        if self.held_out >= len(table):
            raise InputError(f"held_out is {held_out}, but the table has only {len(table)} rows.")
        self.units = Units(
            {feature: table[feature].to_numpy() for feature in features},
            np.where(own[:, None] == np.arange(len(arms)), *chances),
        )

    def world(self, rng: np.random.Generator) -> World:
        return _LabelledWorld(self, rng)


class _LabelledWorld(World):
    def __init__(self, problem: LabelledTable, rng: np.random.Generator) -> None:
        self._units, self._rng = problem.units, rng
        held, rest = np.split(rng.permutation(len(problem.units.means)), [problem.held_out])
        self.population = problem.units.take(held)
        ends = np.cumsum(problem.batch_sizes)
        self._arrivals = iter(np.split(np.resize(rest, ends[-1]), ends[:-1]))

    def next_batch(self) -> Units:
        self._latest = self._units.take(next(self._arrivals))
        return self._latest

    def observe(self, arms: np.ndarray) -> np.ndarray:
        chances = self._latest.means[np.arange(len(arms)), arms]
        return (self._rng.random(len(arms)) < chances).astype(float)
