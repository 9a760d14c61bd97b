"""How many units an experiment needs, found by simulating it at several sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from ax.generation_strategy.generation_strategy import GenerationStrategy
from scipy.optimize import isotonic_regression
from tqdm.auto import tqdm

from ax_rho.comparison import plots
from ax_rho.comparison.problems.arm_means import FixedArms
from ax_rho.comparison.problems.base import Problem, require_count, require_positive
from ax_rho.comparison.problems.columns import finite_numbers, labels, require_columns
from ax_rho.comparison.runner import compare
from ax_rho.core import model, statistics
from ax_rho.strategies import rho_strategy, uniform_strategy

PILOT_DRAWS = 4000
BOOTSTRAP_DRAWS = 200
DESIGN = ["strategy", "batches"]

Scenario = Callable[..., Problem]
"""Makes a problem from the keywords `batches` and `batch_size`."""


def guessed_effect(*, n_arms: int, effect: float, noise_sd: float) -> Scenario:
    """One arm is better by `effect` than all the others; outcomes spread by `noise_sd`."""
    means = require_positive("effect", effect) * np.eye(require_count("n_arms", n_arms))
    return partial(FixedArms, means, noise_sd=require_positive("noise_sd", noise_sd))


def from_pilot(table: pd.DataFrame, *, arm: str, outcome: str, minimize: bool = False) -> Scenario:
    """Arm means drawn from the posterior of a randomized pilot, which has a row for each unit.

    Taking the pilot's own means as true would overstate the gaps, and so ask for too few units.
    """
    require_columns(table, [arm, outcome])
    arms, names = labels(table, arm)
    outcomes = torch.tensor(finite_numbers(table, outcome))
    if len(table) <= len(names) or outcomes.min() == outcomes.max():
        raise ValueError(f"The pilot has too little variation in {outcome!r} to show its noise.")
    constant = torch.ones_like(outcomes)[:, None]
    posterior = model.fit(statistics.summarise(constant, torch.tensor(arms), outcomes, len(names)))
    means = np.random.default_rng(0).multivariate_normal(
        posterior.mean[:, 0].numpy(), posterior.covariance(constant[0]).numpy(), PILOT_DRAWS
    )
    noise_sd = posterior.noise_variance.sqrt().numpy()
    return partial(FixedArms, means, noise_sd=noise_sd, arms=names, minimize=minimize)


@dataclass(frozen=True)
class Sizing:
    """`runs` has a row for each strategy, batch count, batch size and replication."""

    runs: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        """Mean `regret` and `right_pick`, each with its `_sem`, for every design on the grid."""
        grouped = self.runs.groupby([*DESIGN, "batch_size", "units"], sort=False)
        return grouped.agg(
            regret=("regret", "mean"),
            regret_sem=("regret", "sem"),
            right_pick=("right_pick", "mean"),
            right_pick_sem=("right_pick", "sem"),
        ).reset_index()

    def units_needed(
        self, *, right_pick: float | None = None, regret: float | None = None
    ) -> pd.DataFrame:
        """Total `units` that reach one target, for each strategy and batch count.

        Sizes on the grid are interpolated, never extrapolated: `note` says when the answer
        lies outside them. `units_sem` comes from resampling the replications.
        """
        if right_pick is not None and regret is None and 0 < right_pick < 1:
            runs, target = self.runs.assign(loss=1 - self.runs["right_pick"]), 1 - right_pick
        elif regret is not None and right_pick is None:
            runs, target = self.runs.assign(loss=self.runs["regret"]), regret
            require_positive("regret", regret)
        else:
            raise ValueError("Give one target: right_pick between 0 and 1, or regret.")
        rows = [
            dict(zip(DESIGN, design, strict=True))
            | _units_for(part.pivot(index="replication", columns="units", values="loss"), target)
            for design, part in runs.groupby(DESIGN, sort=False)
        ]
        return pd.DataFrame(rows)

    def plot(self, metric: str = "right_pick") -> go.Figure:
        """`right_pick` or `regret` against total units."""
        if metric not in ("right_pick", "regret"):
            raise ValueError(f"metric must be 'right_pick' or 'regret', not {metric!r}.")
        table = self.table.rename(columns={metric: "mean", f"{metric}_sem": "sem"})
        return plots.lines(table, "units", metric, line_dash="batches", log_x=True)


def size_experiment(
    scenario: Scenario,
    *,
    batches: Sequence[int],
    batch_sizes: Sequence[int],
    strategies: Callable[[int], Mapping[str, GenerationStrategy]] | None = None,
    replications: int = 500,
    workers: int | None = 1,
    progress: bool = True,
    **options: Any,
) -> Sizing:
    """Simulate every pair of a batch count and a batch size.

    Args:
        scenario: `guessed_effect(...)`, `from_pilot(...)`, or any function that makes a problem
            from the keywords `batches` and `batch_size`.
        strategies: Makes the named strategies for a batch count; by default RHO and uniform.
        workers: As in `compare`. One by default: most designs take less than starting a process.
        options: `seed`, `executor` or `checkpoint`, for `compare`.
    """
    grid = list(itertools.product(sorted(set(batches)), sorted(set(batch_sizes))))
    if not grid:
        raise ValueError("batches and batch_sizes each need at least one value.")
    problems = [scenario(batches=count, batch_size=size) for count, size in grid]
    parts = []
    for problem in tqdm(problems, unit="design", disable=not progress):
        named = strategies(problem.batches) if strategies else _adaptive_and_uniform(problem)
        runs = compare(
            problem, named, replications, workers=workers, progress=False, **options
        ).runs
        parts.append(
            runs[["strategy", "replication", "regret", "right_pick"]].assign(
                batches=problem.batches,
                batch_size=problem.batch_sizes[0],
                units=sum(problem.batch_sizes),
            )
        )
    return Sizing(pd.concat(parts, ignore_index=True))


def _adaptive_and_uniform(problem: Problem) -> dict[str, GenerationStrategy]:
    rho = rho_strategy(batches=problem.batches, features=problem.features, goal=problem.goal)
    return {"rho": rho, "uniform": uniform_strategy()}


def _units_for(losses: pd.DataFrame, target: float) -> dict[str, object]:
    """Where the mean of `losses` (replications by total units) falls to `target`."""
    sizes, values = losses.columns.to_numpy(), losses.to_numpy()

    def falling(rows: np.ndarray) -> np.ndarray:
        return isotonic_regression(rows.mean(0), increasing=False).x

    def crossing(curve: np.ndarray) -> float:
        return float(np.exp(np.interp(-target, -curve, np.log(sizes))))

    curve = falling(values)
    if not curve[-1] <= target <= curve[0]:
        note = f"more than {sizes[-1]}" if target < curve[-1] else f"fewer than {sizes[0]}"
        return {"units": np.nan, "units_sem": np.nan, "note": note}
    resamples = np.random.default_rng(0).integers(len(values), size=(BOOTSTRAP_DRAWS, len(values)))
    spread = np.std([crossing(falling(values[rows])) for rows in resamples])
    return {"units": round(crossing(curve)), "units_sem": round(spread), "note": ""}
