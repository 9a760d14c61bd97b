"""Runs this package's allocators on many replications at once, with the calls that a node makes."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import cast

import numpy as np
import pandas as pd
import torch
from ax.generation_strategy.generation_strategy import GenerationStrategy
from torch import Tensor

from ax_rho.allocators.base import (
    NextBatch,
    Plan,
    PlanningSample,
    Uniform,
    default_floor,
    uniform_policy,
    with_floor,
)
from ax_rho.allocators.lookahead import Decision
from ax_rho.allocators.rho import Rho, steady_sample
from ax_rho.allocators.top_two import TopTwo
from ax_rho.ax_bridge.node import BatchNode
from ax_rho.comparison.arena import Arena, seed_for
from ax_rho.comparison.learner import Learner
from ax_rho.comparison.problems.base import Problem, Units
from ax_rho.experiment.population import BATCH, N_UNITS, PLANNING_TARGETS, PLANNING_UNITS
from ax_rho.experiment.settings import Settings
from ax_rho.limits import draw
from ax_rho.models.base import LinearBelief

MOST_REPLICATIONS = 16  # in a chunk; more no longer fit the processor's cache
MOST_CELLS = 4_000_000  # of a chunk's largest table
HANDLED_SETTINGS = {"batches", "features", "prior", "goal", "floor", "forecast", "target"}


def supports(problem: Problem, strategy: GenerationStrategy) -> bool:
    """Whether the fast path does all that the strategy asks. Ax's path reports any misuse."""
    node, *others = strategy._nodes
    if others or problem.limits or type(node) is not BatchNode:
        return False
    allocator, settings, defaults = node.allocator, node.settings, Settings()
    unhandled = [field.name for field in fields(Settings) if field.name not in HANDLED_SETTINGS]
    tables = [table for table in (settings.forecast, settings.target) if table is not None]
    return (
        type(allocator) in (Rho, TopTwo, Uniform)
        and all(_same(getattr(settings, name), getattr(defaults, name)) for name in unhandled)
        and set(settings.features) <= set(problem.features)
        and (settings.batches or problem.batches) >= problem.batches
        and (problem.steady or not settings.features or settings.target is not None)
        and all(_plain(table, settings) for table in tables)
        and (settings.target is None or len(settings.target) <= PLANNING_TARGETS)
    )


def chunk_size(problem: Problem) -> int:
    n_arms, n_columns = len(problem.arms), 1 + len(problem.features)
    n_units = 1 if problem.by_totals else max(problem.batch_sizes)
    cells = max(n_units * max(n_arms, n_columns), n_arms * n_columns**2)
    return min(max(MOST_CELLS // cells, 1), MOST_REPLICATIONS)


class Planner:
    """A strategy's probabilities in each of `count` replications."""

    def __init__(
        self, problem: Problem, strategy: GenerationStrategy, count: int, generator: torch.Generator
    ) -> None:
        node = cast(BatchNode, strategy._nodes[0])
        self._allocator, self._settings = node.allocator, node.settings
        self._problem, self._generator = problem, generator
        self.learner = Learner(problem, self._settings.features, self._settings.prior, count)

    def probabilities(self, units: list[Units], number: int) -> Tensor:
        """(count, n_units, n_arms) for batch `number`, from 1; one row if simulated by totals."""
        size, earn = len(units[0].means), getattr(self._allocator, "earn", 0.0)
        if self._problem.by_totals:
            units = [part.take(np.arange(1)) for part in units]
        design = self.learner.design(units)
        sample = _sample(self.learner, self._settings, design, size, number, earn)
        if isinstance(self._allocator, Uniform) or number == 1:
            plan = Plan(uniform_policy(len(self._problem.arms), design))
        else:
            plan = self._allocator.plan(
                NextBatch.of(LinearBelief(self.learner.posterior()), sample), self._generator
            )
        return with_floor(plan.policy.log_weights(design, None), sample.floor)


def run(
    problem: Problem, strategy: GenerationStrategy, seed: int, replications: range
) -> pd.DataFrame:
    def generator(index: int, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(seed_for(seed, index, purpose))

    arena = Arena(problem, seed, replications)
    planner = Planner(problem, strategy, len(replications), generator(replications.start, "plan"))
    learner, drawing = planner.learner, [generator(index, "draw") for index in replications]
    for number, size in enumerate(problem.batch_sizes, start=1):
        units = arena.arrive()
        with arena.timed():
            probabilities = planner.probabilities(units, number)
        if problem.by_totals:
            counts = arena.apportion(probabilities[:, 0].numpy())
            learner.add_totals(counts, *arena.play_totals(counts))
        else:
            uniforms = [
                draw.stratified_uniform(torch.randperm(size, generator=g), g) for g in drawing
            ]
            arms = draw.pick(probabilities, torch.stack(uniforms)).numpy()
            learner.add(units, arms, arena.play(arms))
    return arena.score(learner.choose(learner.posterior(), arena.populations, problem.goal))


def _sample(
    learner: Learner, settings: Settings, design: Tensor, size: int, number: int, earn: float
) -> PlanningSample:
    """Batch `number`, counting from 1, followed by the forecast or else by batches like it."""
    left = (settings.batches or number) - number + 1
    coming = settings.forecast
    if coming is not None:
        coming = coming[coming[BATCH].between(number + 1, number + left - 1)]
        left -= coming[BATCH].nunique()
    floor = default_floor(number, earn) if settings.floor is None else settings.floor
    sample = steady_sample(design, left, batch_size=size, goal=settings.goal, floor=floor)

    def rows_of(table: pd.DataFrame) -> tuple[Tensor, Tensor]:
        sizes = table.reindex(columns=[N_UNITS])[N_UNITS].fillna(1).to_numpy(float)
        rows = learner.encoding.design(table)
        return rows.expand(len(design), -1, -1), torch.tensor(sizes).expand(len(design), -1)

    if coming is not None and len(coming):
        rows, sizes = rows_of(coming)
        sample = replace(
            sample,
            design=torch.cat([sample.design, rows], -2),
            units_now=torch.cat([sample.units_now, torch.zeros_like(sizes)], -1),
            units_later=torch.cat([sample.units_later, sizes], -1),
        )
    if settings.target is not None:
        rows, sizes = rows_of(settings.target)
        weight = sizes / sizes.sum(-1, keepdim=True)
        one_context = settings.goal == "best_arm"
        decision = Decision(weight[:, None] @ rows) if one_context else Decision(rows, weight)
        sample = replace(sample, decision=decision)
    return sample


def _same(value: object, default: object) -> bool:
    return not isinstance(value, pd.DataFrame) and value == default


def _plain(table: pd.DataFrame, settings: Settings) -> bool:
    """A short table of segments: the features, and perhaps a positive size for each."""
    return (
        set(table.columns) - {BATCH, N_UNITS} == set(settings.features)
        and len(table) <= PLANNING_UNITS // 2
        and (N_UNITS not in table or bool((table[N_UNITS] > 0).all()))
    )
