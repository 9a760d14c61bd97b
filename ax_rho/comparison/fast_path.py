"""Runs this package's allocators on many replications at once, with the calls that a node makes."""

from __future__ import annotations

from dataclasses import fields, replace

import numpy as np
import pandas as pd
import torch
from ax.generation_strategy.generation_strategy import GenerationStrategy
from torch import Tensor

from ax_rho.comparison.arena import Arena, seed_for
from ax_rho.comparison.learner import Learner
from ax_rho.comparison.problems.base import Problem
from ax_rho.core import draw, policy, rho
from ax_rho.core.allocators import Rho, Situation, TopTwo, Uniform, steady_situation
from ax_rho.core.lookahead import Decision
from ax_rho.plugin.population import BATCH, N_UNITS
from ax_rho.plugin.settings import Settings

MOST_REPLICATIONS = 16  # in a chunk; more no longer fit the processor's cache
MOST_CELLS = 4_000_000  # of a chunk's largest table
HANDLED_SETTINGS = {"batches", "features", "prior", "goal", "floor", "forecast", "target"}


def supports(problem: Problem, strategy: GenerationStrategy) -> bool:
    """Whether the fast path does all that the strategy asks. Ax's path reports any misuse."""
    node, *others = strategy._nodes
    allocator, settings = getattr(node, "allocator", None), getattr(node, "settings", None)
    if others or problem.limits or not isinstance(settings, Settings):
        return False
    defaults = Settings()
    unhandled = [field.name for field in fields(Settings) if field.name not in HANDLED_SETTINGS]
    tables = [table for table in (settings.forecast, settings.target) if table is not None]
    return (
        type(allocator) in (Rho, TopTwo, Uniform)
        and all(_same(getattr(settings, name), getattr(defaults, name)) for name in unhandled)
        and set(settings.features) <= set(problem.features)
        and (settings.batches or problem.batches) >= problem.batches
        and (problem.steady or not settings.features or settings.target is not None)
        and all(_plain(table, settings) for table in tables)
        and (settings.target is None or len(settings.target) <= rho.PLANNING_TARGETS)
    )


def chunk_size(problem: Problem) -> int:
    n_arms, n_columns = len(problem.arms), 1 + len(problem.features)
    n_units = 1 if problem.by_totals else max(problem.batch_sizes)
    cells = max(n_units * max(n_arms, n_columns), n_arms * n_columns**2)
    return min(max(MOST_CELLS // cells, 1), MOST_REPLICATIONS)


def run(
    problem: Problem, strategy: GenerationStrategy, seed: int, replications: range
) -> pd.DataFrame:
    node = strategy._nodes[0]
    allocator, settings = node.allocator, node.settings  # type: ignore[attr-defined]
    arena = Arena(problem, seed, replications)
    learner = Learner(problem, settings.features, settings.prior, len(replications))
    planning = torch.Generator().manual_seed(seed_for(seed, replications.start, "plan"))
    drawing = [torch.Generator().manual_seed(seed_for(seed, i, "draw")) for i in replications]
    for number, size in enumerate(problem.batch_sizes, start=1):
        units = arena.arrive()
        with arena.timed():
            design = learner.design(
                [u.take(np.arange(1)) for u in units] if problem.by_totals else units
            )
            situation = _situation(
                learner, settings, design, size, number, getattr(allocator, "earn", 0.0)
            )
            if isinstance(allocator, Uniform) or number == 1:
                plan = policy.Plan(policy.uniform_policy(len(problem.arms), design))
            else:
                plan = allocator.plan(learner.posterior(), situation, planning)
            probabilities = policy.with_floor(
                plan.policy.log_weights(design, None), situation.floor
            )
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


def _situation(
    learner: Learner, settings: Settings, design: Tensor, size: int, number: int, earn: float
) -> Situation:
    """Batch `number`, counting from 1, followed by the forecast or else by batches like it."""
    left = (settings.batches or number) - number + 1
    coming = settings.forecast
    if coming is not None:
        coming = coming[coming[BATCH].between(number + 1, number + left - 1)]
        left -= coming[BATCH].nunique()
    floor = policy.default_floor(number, earn) if settings.floor is None else settings.floor
    situation = steady_situation(design, left, batch_size=size, goal=settings.goal, floor=floor)

    def rows_of(table: pd.DataFrame) -> tuple[Tensor, Tensor]:
        sizes = table.reindex(columns=[N_UNITS])[N_UNITS].fillna(1).to_numpy(float)
        rows = learner.encoding.design(table)
        return rows.expand(len(design), -1, -1), torch.tensor(sizes).expand(len(design), -1)

    if coming is not None and len(coming):
        rows, sizes = rows_of(coming)
        situation = replace(
            situation,
            design=torch.cat([situation.design, rows], -2),
            units_now=torch.cat([situation.units_now, torch.zeros_like(sizes)], -1),
            units_later=torch.cat([situation.units_later, sizes], -1),
        )
    if settings.target is not None:
        rows, sizes = rows_of(settings.target)
        weight = sizes / sizes.sum(-1, keepdim=True)
        one_context = settings.goal == "best_arm"
        decision = Decision(weight[:, None] @ rows) if one_context else Decision(rows, weight)
        situation = replace(situation, decision=decision)
    return situation


def _same(value: object, default: object) -> bool:
    return not isinstance(value, pd.DataFrame) and value == default


def _plain(table: pd.DataFrame, settings: Settings) -> bool:
    """A short table of segments: the features, and perhaps a positive size for each."""
    return (
        set(table.columns) - {BATCH, N_UNITS} == set(settings.features)
        and len(table) <= rho.PLANNING_UNITS // 2
        and (N_UNITS not in table or bool((table[N_UNITS] > 0).all()))
    )
