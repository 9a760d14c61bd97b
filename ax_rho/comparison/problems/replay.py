"""Replays a randomized trial's table under any new assignment rule.

A unit that is given an arm receives the outcome of a logged unit from its own cell who had that
arm. Unlike rejection replay, no unit is thrown away, so batches keep their size.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.columns import finite_numbers, labels, refuse_rows, require_columns
from ax_rho.comparison.problems.problem import (
    Columns,
    Goal,
    Problem,
    Units,
    World,
    place_in_queue,
    require_count,
    require_flag,
    require_names,
)
from ax_rho.errors import InputError

MAX_SPLIT_LEVELS = 32  # rarer categories are too small to fill a cell of their own


class DataExhaustedError(InputError):
    """A replay needs more logged rows than its table has."""


class Replay(Problem):
    """A randomized trial, run again under other strategies. Regret is against its own means.

    Args:
        table: A row for each unit.
        arm: The column of logged arms.
        outcome: The column of outcomes.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.
        features: Columns for strategies to use. Rows are grouped into cells of similar units,
            and a unit shows its cell's typical values, so every policy is replayed without bias.
        period: A column within whose values the arms' shares were constant. Give it, or
            `propensity`, if the shares changed during the trial.
        propensity: A column with the probability that each row had of its logged arm.
        goal: "policy" scores an arm for each unit, and "best_arm" one arm for all. By default
            "policy" where there are features.
        minimize: Whether a lower outcome is better.
        min_rows: The fewest rows of each arm that a cell may be left with by a split.
        reuse_rows: Draw outcomes with replacement. By default each row is used at most once
            in a replication, and `DataExhaustedError` says when and where the rows ran out.
        name: A name for the problem.

    Raises:
        InputError: If a column is absent or has a bad value, or a period lacks an arm.

    Example:
        >>> trial = pd.DataFrame({"offer": ["none", "5%"] * 50, "bought": [0, 1, 0, 0] * 25})
        >>> Replay(trial, arm="offer", outcome="bought", batches=2, batch_size=20).arms
        ['5%', 'none']
    """

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        arm: str,
        outcome: str,
        batches: int,
        batch_size: int | Sequence[int],
        features: Sequence[str] = (),
        period: str | None = None,
        propensity: str | None = None,
        goal: Goal | None = None,
        minimize: bool = False,
        min_rows: int = 100,
        reuse_rows: bool = False,
        name: str = "replay",
    ) -> None:
        optional = [column for column in (period, propensity) if column is not None]
        table = require_columns(
            table, [arm, outcome, *require_names("features", features), *optional]
        )
        arms, arm_names = labels(table, arm)
        super().__init__(
            name=name,
            arms=arm_names,
            batches=batches,
            batch_size=batch_size,
            features=features,
            goal=goal,
            minimize=minimize,
        )
        self.reuse_rows = require_flag("reuse_rows", reuse_rows)
        periods = _periods(table, period, arms, self.arms)
        described = table[self.features]
        cells = _split_into_cells(described, arms, periods, require_count("min_rows", min_rows))

        # One queue for each cell and arm, laid end to end.
        queues = cells * len(self.arms) + arms
        order = np.argsort(queues, kind="stable")
        self.queues, self.outcomes = queues[order], finite_numbers(table, outcome)[order]
        self.weights = _inverse_propensities(table, propensity)[order]
        self.weight_before = self.weights.cumsum() - self.weights
        self.starts = np.searchsorted(self.queues, np.arange(queues.max() + 1))
        self.totals = np.add.reduceat(self.weights, self.starts)
        means = np.add.reduceat(self.weights * self.outcomes, self.starts) / self.totals
        self.cells = Units(
            _typical_features(described, cells),
            means.reshape(-1, len(self.arms)),
            np.bincount(cells) / len(cells),
        )

    def world(self, rng: np.random.Generator) -> World:
        return _ResampledWorld(self, rng) if self.reuse_rows else _QueueWorld(self, rng)


class _ReplayWorld(World):
    def __init__(self, replay: Replay, rng: np.random.Generator) -> None:
        self._replay, self._rng, self._batch = replay, rng, -1
        self.population = replay.cells

    def next_batch(self) -> Units:
        self._batch += 1
        cells, size = self.population, self._replay.batch_sizes[self._batch]
        self._cells = self._rng.choice(len(cells.means), size, p=cells.weights)
        return cells.take(self._cells)

    def _queues(self, arms: np.ndarray) -> np.ndarray:
        return self._cells * len(self._replay.arms) + arms


class _ResampledWorld(_ReplayWorld):
    def observe(self, arms: np.ndarray) -> np.ndarray:
        replay, queues = self._replay, self._queues(arms)
        uniforms = self._rng.random((len(replay.arms), len(arms)))[arms, place_in_queue(arms)]
        before = replay.weight_before
        targets = before[replay.starts[queues]] + uniforms * replay.totals[queues]
        return replay.outcomes[np.searchsorted(before, targets, side="right") - 1]


class _QueueWorld(_ReplayWorld):
    def __init__(self, replay: Replay, rng: np.random.Generator) -> None:
        super().__init__(replay, rng)
        # Thinning by inverse propensity leaves what a trial with constant shares would have had.
        largest = np.maximum.reduceat(replay.weights, replay.starts)[replay.queues]
        kept = rng.permutation(np.flatnonzero(rng.random(len(largest)) * largest < replay.weights))
        self._rows = kept[np.argsort(replay.queues[kept], kind="stable")]
        self._lengths = np.bincount(replay.queues[kept], minlength=len(replay.starts))
        self._ends = self._lengths.cumsum()
        self._next = self._ends - self._lengths

    def observe(self, arms: np.ndarray) -> np.ndarray:
        replay, queues = self._replay, self._queues(arms)
        places = self._next[queues] + place_in_queue(queues)
        short = np.flatnonzero(places >= self._ends[queues])
        if len(short):
            raise DataExhaustedError(
                f"The data ran out in batch {self._batch + 1} of {replay.batches}: arm "
                f"{replay.arms[arms[short[0]]]!r} has only {self._lengths[queues[short[0]]]} "
                "usable rows for units of one kind. Use fewer units, or pass reuse_rows=True."
            )
        self._next += np.bincount(queues, minlength=len(self._next))
        return replay.outcomes[self._rows[places]]


def _periods(
    table: pd.DataFrame, period: str | None, arms: np.ndarray, arm_names: list[str]
) -> np.ndarray:
    if period is None:
        return np.zeros(len(table), dtype=np.int64)
    periods, names = labels(table, period)
    counts = np.bincount(periods * len(arm_names) + arms, minlength=len(names) * len(arm_names))
    if not counts.all():
        where, arm = divmod(int(counts.argmin()), len(arm_names))
        raise InputError(
            f"Arm {arm_names[arm]!r} has no rows where {period!r} is {names[where]!r}, so it "
            "cannot be replayed there. Leave out that arm or that period."
        )
    return periods


def _inverse_propensities(table: pd.DataFrame, propensity: str | None) -> np.ndarray:
    if propensity is None:
        return np.ones(len(table))
    values = finite_numbers(table, propensity)
    refuse_rows(table, propensity, (values <= 0) | (values > 1), "a probability above 0")
    return 1 / values


def _split_into_cells(
    features: pd.DataFrame, arms: np.ndarray, periods: np.ndarray, min_rows: int
) -> np.ndarray:
    """Each row's cell, from halving the periods while all arms keep `min_rows` on both sides.

    Outcomes are never looked at, so cells cannot favour an arm. Features take turns.
    """
    candidates = _orderings(features)
    n_arms = int(arms.max()) + 1
    cells = np.empty(len(arms), dtype=np.int64)
    pending = [(rows, 0) for rows in pd.Series(periods).groupby(periods).indices.values()]
    n_cells = 0
    while pending:
        rows, turn = pending.pop()
        for step in range(turn, turn + len(candidates)):
            low = _lower_half(candidates[step % len(candidates)][rows])
            counts = np.bincount(arms[rows] + n_arms * low, minlength=2 * n_arms)
            if counts.min() >= min_rows:
                pending += [(rows[low], step + 1), (rows[~low], step + 1)]
                break
        else:
            cells[rows], n_cells = n_cells, n_cells + 1
    return cells


def _typical_features(features: pd.DataFrame, cells: np.ndarray) -> Columns:
    """For each cell, the mean of each number and the commonest value of each category."""
    grouped = features.groupby(cells)
    return {
        name: (
            grouped[name].mean().to_numpy(dtype=float, na_value=np.nan)
            if pd.api.types.is_numeric_dtype(column)
            else np.array([part.mode(dropna=False).iloc[0] for _, part in grouped[name]], object)
        )
        for name, column in features.items()
    }


def _orderings(features: pd.DataFrame) -> list[np.ndarray]:
    orderings = []
    for _, column in features.items():
        if pd.api.types.is_numeric_dtype(column):
            orderings.append(column.rank(method="dense", na_option="top").to_numpy(dtype=float))
        else:
            codes, _ = pd.factorize(column, use_na_sentinel=False)
            commonest = np.argsort(-np.bincount(codes), kind="stable")[:MAX_SPLIT_LEVELS]
            orderings += [(codes == code).astype(float) for code in commonest]
    return orderings


def _lower_half(values: np.ndarray) -> np.ndarray:
    """The more even of the two cuts at the median, which differ when values tie."""
    median = np.median(values)
    return min(values < median, values <= median, key=lambda low: abs(low.mean() - 0.5))
