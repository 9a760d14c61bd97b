"""How many units an experiment needs, found by simulating it at several sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from ax.generation_strategy.generation_strategy import GenerationStrategy
from scipy.optimize import isotonic_regression
from scipy.special import ndtri
from tqdm.auto import tqdm

from ax_rho.comparison.chunks import compare
from ax_rho.comparison.problems.featureless import Scenario
from ax_rho.comparison.problems.problem import (
    Limit,
    Problem,
    require_count,
    require_positive,
    require_problem,
)
from ax_rho.comparison.results import lines
from ax_rho.errors import InputError
from ax_rho.strategies import rho_strategy, uniform_strategy

BOOTSTRAP_DRAWS = 200
DESIGN = ["strategy", "batches"]
CHANCES = ("right_pick", "power", "pairwise_power", "bound_shown")
PRICES = ("cumulative_regret", "violations")  # of a guardrail, during the run
MODES = {"rho": True, "rho, on_evidence": "on_evidence", "rho, unprotected": False}


@dataclass(frozen=True)
class Sizing:
    """What `size_experiment` found.

    Args:
        runs: A row for each strategy, batch count, batch size and replication.

    Example:
        >>> design = {"strategy": "rho", "batches": 1, "batch_size": 100, "units": 100}
        >>> Sizing(pd.DataFrame(design | {"regret": [0, 1]})).table["regret"].tolist()
        [0.5]
    """

    runs: pd.DataFrame

    @property
    def metrics(self) -> list[str]:
        """`regret` and `right_pick`; with a status quo, `power` and `pairwise_power` too.

        A guardrail adds `bound_shown`, the chance that the best arm which keeps it is shown to;
        `cumulative_regret`, what the run itself loses; and `violations`, the share of batches
        that break it.
        """
        return [metric for metric in ("regret", *CHANCES, *PRICES) if metric in self.runs]

    @property
    def table(self) -> pd.DataFrame:
        """The mean of each metric, and its `_sem`, for every design on the grid."""
        grouped = self.runs.groupby([*DESIGN, "batch_size", "units"], sort=False)
        columns = {
            metric + suffix: (metric, how)
            for metric in self.metrics
            for suffix, how in (("", "mean"), ("_sem", "sem"))
        }
        return grouped.agg(**columns).reset_index()

    def units_needed(
        self,
        *,
        power: float | None = None,
        pairwise_power: float | None = None,
        right_pick: float | None = None,
        regret: float | None = None,
        bound_shown: float | None = None,
    ) -> pd.DataFrame:
        """The total units that reach one target, for each strategy and batch count.

        Sizes on the grid are interpolated, never extrapolated.

        Args:
            power: The chance that `estimate_winner` shows a lift over the status quo.
            pairwise_power: The chance that the truly best arm's row in `estimate_effects` does.
            right_pick: The chance of picking the best arm.
            regret: The mean outcome that the pick loses.
            bound_shown: The chance that the best arm which keeps the guardrail is shown to.

        Returns:
            `units`; `units_sem`, from resampling the replications; and a `note` where the
            answer lies outside the grid.

        Raises:
            InputError: Unless there is exactly one valid target.

        Example:
            >>> runs = {"strategy": "rho", "batches": 1, "replication": 0, "true_lift": 0.1}
            >>> runs |= {"batch_size": [100, 900], "units": [100, 900], "power": [0.5, 0.8]}
            >>> Sizing(pd.DataFrame(runs)).units_needed(power=0.8)["units"].tolist()
            [900]
        """
        targets = dict(zip(CHANCES, (right_pick, power, pairwise_power, bound_shown), strict=True))
        given = {name: x for name, x in (targets | {"regret": regret}).items() if x is not None}
        if len(given) != 1:
            raise InputError(f"Give one target: {', '.join(CHANCES)} or regret.")
        ((metric, target),) = given.items()
        self._require_metric(metric)
        if metric == "regret":
            require_positive(metric, target)
        elif not isinstance(target, Real) or not 0 < target < 1:
            raise InputError(f"Give one target: {metric} between 0 and 1, not {target!r}.")
        rows = [
            dict(zip(DESIGN, design, strict=True))
            | _units_for(part.pivot(index="replication", columns="units")[metric], metric, target)
            for design, part in self.runs.groupby(DESIGN, sort=False)
        ]
        return pd.DataFrame(rows)

    def smallest_effect(self, *, power: float = 0.8) -> pd.DataFrame:
        """The smallest lift of the best arm over the status quo that each design would show.

        Power depends on lift * sqrt(units) when all gaps between arms grow alike, so

            effect = the scenario's lift * sqrt(units needed for `power` / the design's units).

        The noise is held as it is in the scenario. For a rate that is a few percent low where
        the effect found is several times the one guessed; guess again nearer to it.

        Args:
            power: The chance that `estimate_winner` shows a lift over the status quo.

        Returns:
            For every design on the grid, the `effect` in the outcome's units, its `effect_sem`,
            and a `note` where the grid does not span that power.

        Raises:
            InputError: If `power` is not between 0 and 1, or there is no status quo.

        Example:
            >>> runs = {"strategy": "rho", "batches": 1, "replication": 0, "true_lift": 0.1}
            >>> runs |= {"batch_size": [100, 900], "units": [100, 900], "power": [0.5, 0.8]}
            >>> Sizing(pd.DataFrame(runs)).smallest_effect()["effect"].round(2).tolist()
            [0.3, 0.1]
        """
        needed = self.units_needed(power=power).rename(columns={"units": "needed"})
        grouped = self.runs.groupby([*DESIGN, "batch_size", "units"], sort=False)
        table = grouped["true_lift"].mean().reset_index().merge(needed, on=DESIGN)
        effect = table["true_lift"] * np.sqrt(table["needed"] / table["units"])
        return table[[*DESIGN, "batch_size", "units"]].assign(
            effect=effect,
            effect_sem=effect * table["units_sem"] / table["needed"] / 2,
            note=table["note"].map(lambda note: note and f"widen the grid: it takes {note} units"),
        )

    def plot(self, metric: str = "right_pick") -> go.Figure:
        """A metric against total units.

        Args:
            metric: One of `metrics`.

        Returns:
            A Plotly figure, with a line for each strategy and batch count.

        Raises:
            InputError: If there is no such metric.

        Example:
            >>> runs = {"strategy": "rho", "batches": 1, "replication": 0, "true_lift": 0.1}
            >>> runs |= {"batch_size": [100, 900], "units": [100, 900], "power": [0.5, 0.8]}
            >>> Sizing(pd.DataFrame(runs)).plot("power").data[0].y.tolist()
            [0.5, 0.8]
        """
        self._require_metric(metric)
        table = self.table.rename(columns={metric: "mean", f"{metric}_sem": "sem"})
        return lines(table, "units", metric, line_dash="batches", log_x=True)

    def _require_metric(self, metric: str) -> None:
        if metric not in self.metrics:
            needed = "a guardrail and " * (metric in ("bound_shown", *PRICES))
            remedy = f"Name {needed}a status quo in the scenario." * (metric in CHANCES + PRICES)
            raise InputError(f"There is no {metric!r}, only {self.metrics}. {remedy}".strip())


def size_experiment(
    scenario: Scenario,
    *,
    batches: Sequence[int],
    batch_sizes: Sequence[int],
    guardrail: Limit | None = None,
    strategies: Callable[[int], Mapping[str, GenerationStrategy]] | None = None,
    replications: int | None = None,
    seed: int = 0,
    workers: int | None = 1,
    executor: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    device: str | None = None,
    progress: bool = True,
) -> Sizing:
    """Find what each size of experiment would deliver, by simulating it many times.

    Args:
        scenario: `guessed_effect(...)`, `from_pilot(...)`, or any function that makes a problem
            from the keywords `batches` and `batch_size`. Power needs a status quo in it.
        batches: The numbers of batches to try.
        batch_sizes: The units in a batch to try, with each number of batches.
        guardrail: A bound on a second metric, with your guess of its mean on each arm. Each
            strategy is then scored on its own pick, which must be shown to keep the bound.
        strategies: Makes the named strategies for a number of batches; by default RHO, and an
            even split as "uniform". With a guardrail, RHO runs under each mode of `protect`, and
            the even split is unprotected.
        replications: Runs of each design. By default 500, or 1,600 with a status quo, which
            puts the standard error of a power of 80% at one point. A guardrail's runs are slower,
            and it takes 100.
        seed: As in `compare`.
        workers: As in `compare`. One by default: most designs take less than starting a process.
        executor: As in `compare`.
        checkpoint: As in `compare`.
        device: As in `compare`.
        progress: Whether to show a progress bar.

    Returns:
        Every run's regret, whether it picked the best arm, and whether it showed a lift.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> from ax_rho.comparison import guessed_effect
        >>> sizing = size_experiment(
        ...     guessed_effect(n_arms=3, effect=0.5, noise_sd=1),
        ...     batches=[2], batch_sizes=[2000], replications=4, progress=False,
        ... )
        >>> sizing.table[["strategy", "units", "power"]]
          strategy  units  power
        0      rho   4000    1.0
        1  uniform   4000    1.0
    """
    if not callable(scenario) or not (strategies is None or callable(strategies)):
        raise InputError("scenario and strategies must be functions; see help(size_experiment).")
    grid = itertools.product(_levels("batches", batches), _levels("batch_sizes", batch_sizes))
    problems = [require_problem(scenario(batches=count, batch_size=size)) for count, size in grid]
    if guardrail is not None:
        problems = [problem.with_limits(*problem.limits, guardrail) for problem in problems]
    run = partial(compare, seed=seed, workers=workers, executor=executor, checkpoint=checkpoint)
    parts = []
    for problem in tqdm(problems, unit="design", disable=not progress):
        named = strategies(problem.batches) if strategies else _adaptive_and_uniform(problem)
        power = problem.status_quo is not None
        guarded = _has_guardrail(problem)
        count = (
            (100 if guarded else 1600 if power else 500) if replications is None else replications
        )
        runs = run(problem, named, count, power=power, device=device, progress=False).runs
        if guarded:  # The common judge is told which arms keep the bound, and a strategy is not.
            runs = runs.assign(regret=runs["own_regret"], right_pick=runs["own_right_pick"])
        kept = ["strategy", "replication", "regret", *CHANCES, *PRICES * guarded, "true_lift"]
        parts.append(
            runs.filter(kept).assign(
                batches=problem.batches,
                batch_size=problem.batch_sizes[0],
                units=sum(problem.batch_sizes),
            )
        )
    return Sizing(pd.concat(parts, ignore_index=True))


def _levels(name: str, values: Sequence[int]) -> list[int]:
    if np.ndim(values) != 1 or len(values) == 0:
        raise InputError(f"{name} must be a list with at least one value, not {values!r}.")
    return sorted({require_count(name, value) for value in values})


def _has_guardrail(problem: Problem) -> bool:
    known = problem.options.get("arms", ())
    return any(limit.metric not in known for limit in problem.limits)


def _adaptive_and_uniform(problem: Problem) -> dict[str, GenerationStrategy]:
    rho = partial(rho_strategy, batches=problem.batches, **problem.options)
    if not _has_guardrail(problem):
        return {"rho": rho(), "uniform": uniform_strategy(**problem.options)}
    modes = {name: rho(protect=mode) for name, mode in MODES.items()}
    return modes | {"uniform": uniform_strategy(protect=False, **problem.options)}


def _units_for(results: pd.DataFrame, metric: str, target: float) -> dict[str, object]:
    """Where the mean of `results` (replications by total units) reaches `target`.

    A chance is interpolated as a normal test's is: its normal quantile is linear in sqrt(units).
    """
    sizes, values = results.columns.to_numpy(), results.to_numpy(float)
    sign, margin = (
        -1 if metric == "regret" else 1,
        min(0.5 / len(values), target / 2, (1 - target) / 2),
    )

    def rising(rows: np.ndarray) -> np.ndarray:
        return isotonic_regression(sign * rows.mean(0)).x

    def crossing(curve: np.ndarray) -> float:
        if metric == "regret":
            return float(np.exp(np.interp(-target, curve, np.log(sizes))))
        return float(
            np.interp(ndtri(target), ndtri(curve.clip(margin, 1 - margin)), sizes**0.5) ** 2
        )

    curve = rising(values)
    if not curve[0] <= sign * target <= curve[-1]:
        note = f"more than {sizes[-1]}" if sign * target > curve[-1] else f"fewer than {sizes[0]}"
        return {"units": np.nan, "units_sem": np.nan, "note": note}
    resamples = np.random.default_rng(0).integers(len(values), size=(BOOTSTRAP_DRAWS, len(values)))
    spread = np.std([crossing(rising(values[rows])) for rows in resamples])
    return {"units": round(crossing(curve)), "units_sem": round(spread), "note": ""}
