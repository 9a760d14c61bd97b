"""Runs many replications at once, through the steps that plan a real batch but without trials.

Nothing is planned here. The limits are worked out once for all replications, their beliefs and
samples are stacked, and the allocator is called once on the stack.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import repeat
from typing import cast

import numpy as np
import pandas as pd
import torch
from ax.generation_strategy.generation_strategy import GenerationStrategy
from torch import Tensor

from ax_rho.allocators.interface import NextBatch, PlanningSample, Uniform
from ax_rho.ax_bridge.node import BatchNode
from ax_rho.batch.assign import PLANNING_ORDER, Draw, draw_salt
from ax_rho.batch.plan import Planning
from ax_rho.comparison import ax_path
from ax_rho.comparison.learner import Learner, groups, stacked, stacked_beliefs, unstacked
from ax_rho.comparison.problems.problem import Problem
from ax_rho.comparison.scoring import score, shown_lifts
from ax_rho.comparison.truth import Truth
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.population import (
    PLANNING_TARGETS,
    Enrolled,
    sampling_keys,
    target_population,
)
from ax_rho.data.settings import Settings
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.ids import smallest
from ax_rho.decision.decision import Decision, required
from ax_rho.decision.within import affordable_arms
from ax_rho.limits.projection import FeasibleSet
from ax_rho.limits.stacked import StackedLimits
from ax_rho.models.belief import LinearBelief
from ax_rho.models.fitting import BUILT_IN, chosen_model, is_gaussian, model_of

MOST_STACKED = 16  # plans in one call; more no longer fit the processor's cache
MOST_CELLS = 4_000_000  # of a chunk's largest table
# With any other option, the limits or the model depend on each replication's history.
HANDLED = {"batches", "features", "prior", "model", "goal", "floor", "forecast", "target", "device"}
HANDLED |= {"shares", "control_share", "capacity", "arms", "batch_size"}


def supports(problem: Problem, strategy: GenerationStrategy, power: bool = False) -> bool:
    """Whether the fast path does all that the strategy asks. Ax's path reports any misuse."""
    if (node := ax_path.sole_node(strategy)) is None:
        return False
    if problem.has_late_outcomes or problem.objectives:
        return False
    settings, defaults = node.settings, Settings()
    model = chosen_model(settings.model, node.allocator)
    others = [field.name for field in fields(Settings) if field.name not in HANDLED]
    known = () if settings.arms is None else settings.arms.columns
    # With features, the best single arm and its lift are checked against every unit's probability.
    one_arm = "best_arm" in (problem.goal, settings.goal) and settings.prior is None
    return (
        not (settings.features and (one_arm or power))
        and all(_same(getattr(settings, name), getattr(defaults, name)) for name in others)
        and model in BUILT_IN.values()
        and is_gaussian(model)
        and all(limit.metric in known for limit in problem.limits)
        and set(settings.features) <= set(problem.features)
        and not settings.group_columns
        and (settings.batches or problem.batches) >= problem.batches
    )


def _same(value: object, default: object) -> bool:
    return not isinstance(value, pd.DataFrame) and value == default


def chunk_size(problem: Problem, strategy: GenerationStrategy) -> int:
    """A power of two, so that no chunk straddles two seeds."""
    n_arms, n_columns = len(problem.arms), 1 + len(problem.features)
    sizes = [1] if problem.by_totals else problem.batch_sizes
    cells = max(max(sizes) * n_arms, sum(sizes) * n_columns, n_arms * n_columns**2)
    # Where each replication learns its own encoding and curves, larger chunks would save nothing.
    settings = cast(BatchNode, strategy.current_node).settings
    most = MOST_STACKED if settings.features and settings.prior is None else ax_path.SIDE_BY_SIDE
    return min(1 << (max(MOST_CELLS // cells, 1).bit_length() - 1), most)


@dataclass(frozen=True, eq=False)
class _Later(Snapshot):
    """A blank experiment that has nonetheless run `n_batches`."""

    n_batches: int

    @property
    def next_index(self) -> int:
        return self.n_batches

    def batches_run(self, node: str | None = None) -> int:
        return self.n_batches


class SideBySide:
    """The replications `truths` of the experiment that `snapshot` has set up."""

    def __init__(self, snapshot: Snapshot, truths: Sequence[Truth]) -> None:
        self.learner, self.truths, self.problem = (
            Learner(snapshot, truths),
            truths,
            truths[0].problem,
        )
        self._runs, self._sampling_keys = range(len(truths)), [np.empty(0, "uint64")] * len(truths)
        self.anyone = PeopleReader.of(snapshot).read(pd.DataFrame(index=[0]))
        self.seconds = 0.0

    def _people(self, design: Tensor, n_units: float) -> People:
        design = design.to(self.anyone.design)
        size = design.new_tensor(n_units / len(design)).expand(len(design))
        return replace(self.anyone, design=design, size=size)

    def run_batch(self) -> list[Tensor]:
        """Plan and play the next batch. Returns each replication's probabilities."""
        number, learner = len(self.truths[0].played), self.learner
        features = [truth.arrive().features for truth in self.truths]
        size, by_totals = self.problem.batch_sizes[number], self.problem.by_totals
        started = time.thread_time()
        learner.meet(features, [1 if by_totals else size] * len(features))
        later = {id(v): _Later(**_fields(v), n_batches=number) for v in learner.views}
        views = [later[id(view)] for view in learner.views]
        salt = draw_salt(views[0], number, 0)
        keys = [np.zeros(1, "uint64") if by_totals else truth.keys(number) for truth in self.truths]
        draws = [
            Draw(self._people(designs[-1].expand(size, -1), size), None, own, salt, None)
            for designs, own in zip(learner.designs, keys, strict=True)
        ]
        probabilities, balanced = self._plan(views, draws, number)
        self.seconds += time.thread_time() - started
        for run, truth in enumerate(self.truths):
            if by_totals:
                truth.play_totals(probabilities[run][0].cpu().numpy())
            else:
                truth.play(draws[run].arms(probabilities[run], balanced).cpu().numpy())
            if learner.snapshot.features:
                more = sampling_keys(views[run], keys[run], number)
                self._sampling_keys[run] = np.concatenate([self._sampling_keys[run], more])
        return probabilities

    def _plan(
        self, views: Sequence[Snapshot], draws: Sequence[Draw], number: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each replication's probabilities, and the values on which all draws are balanced."""
        settings, size = views[0].settings, self.problem.batch_sizes[number]
        left = None if settings.batches is None else settings.batches - number
        found: dict[int, Tensor] = {}
        beliefs = cache(self.learner.beliefs)
        layouts = (v.encoding.width if settings.forecast is None else v.encoding for v in views)
        for runs in groups(layouts):
            first = draws[runs[0]]
            order = first.order(PLANNING_ORDER)
            planning = Planning.of(views[runs[0]], first.rows, order, left, n_units=size)
            batch, terms = planning.next_batch(), planning.terms
            if isinstance(views[0].allocator, Uniform) or not (number or batch.informed):
                scores = planning.allocate(batch).policy.log_weights(terms.rows.design, None)
                found |= dict.fromkeys(runs, terms.feasible().project(scores))
                continue
            samples = self._samples(planning, runs, views, draws, beliefs())
            for part in groups(_shape(run, beliefs()[run], samples[run]) for run in runs):
                chosen = [runs[position] for position in part]
                belief = stacked_beliefs([beliefs()[run] for run in chosen])
                sample = stacked([samples[run] for run in chosen])
                design = stacked([draws[run].rows.design[: len(terms.rows)] for run in chosen])
                probabilities = _planned(planning, batch, belief, sample, design)
                found |= dict(zip(chosen, unstacked(probabilities, len(chosen)), strict=True))
        return [found[run] for run in self._runs], terms.hard.balanced

    def _samples(
        self,
        planning: Planning,
        runs: Sequence[int],
        views: Sequence[Snapshot],
        draws: Sequence[Draw],
        beliefs: Sequence[LinearBelief],
    ) -> dict[int, PlanningSample]:
        """What `planning` would give each of these replications to plan on."""
        snapshot, terms = planning.snapshot, planning.terms
        if not snapshot.features:
            return _without_features(planning, {run: beliefs[run] for run in runs})
        samples = {}
        for run in runs:
            rows = replace(terms.rows, design=draws[run].rows.design[: len(terms.rows)])
            order = draws[run].order(PLANNING_ORDER)
            own = replace(
                planning, snapshot=views[run], order=order, ways=[replace(terms, people=rows)]
            )
            samples[run] = own.sample(beliefs[run], None, self._enrolled(run))
        return samples

    def _enrolled(self, run: int) -> Enrolled | None:
        if not (n_units := len(keys := self._sampling_keys[run])):
            return None
        design = torch.cat(self.learner.designs[run])[:n_units]
        sample = design[torch.from_numpy(smallest(keys, PLANNING_TARGETS))]
        return Enrolled(design.sum(0), self._people(sample, n_units))

    def recommended(self, beliefs: Sequence[LinearBelief]) -> list[np.ndarray]:
        """Each replication's arm for each unit of its population."""
        found = []
        for run, (*_, design) in enumerate(self.learner.designs):
            view, belief = self.learner.views[run], beliefs[run]
            if "best_arm" in (self.problem.goal, view.settings.goal):
                arms = self.best_arm(run, belief).expand(len(design))
            else:
                people = self._people(design, len(design))
                arms = required(Decision(view).choose_by(belief.predict(people.design), people))
            found.append(arms.cpu().numpy())
        return found

    def best_arm(self, run: int, belief: LinearBelief) -> Tensor:
        view, people = self.learner.views[run], self.anyone
        context = people.design[0]
        if view.features:
            people, mean_row = target_population(view, None, self._enrolled(run))
            context = belief.context(mean_row, people.design, people.size)
        means = belief.posterior.mean @ context
        return means.where(affordable_arms(view, people), -torch.inf).argmax()


def _without_features(
    planning: Planning, beliefs: dict[int, LinearBelief]
) -> dict[int, PlanningSample]:
    """The replications' samples, which differ only in the prices that limits put on the arms."""
    runs, samples = list(beliefs), {}
    if not planning.snapshot.goals.constraints:
        return dict.fromkeys(runs, planning.sample(beliefs[runs[0]], None))
    for part in groups(belief.posterior.shared.shape for belief in beliefs.values()):
        sample = planning.sample(stacked_beliefs([beliefs[runs[at]] for at in part]), None)
        offset = sample.decision.offset
        offsets = offset.unbind() if offset is not None and offset.dim() > 2 else repeat(offset)
        for at, own in zip(part, offsets, strict=False):
            samples[runs[at]] = replace(sample, decision=replace(sample.decision, offset=own))
    return samples


def _planned(
    planning: Planning,
    batch: NextBatch,
    belief: LinearBelief,
    sample: PlanningSample,
    design: Tensor,
) -> Tensor:
    """The probabilities (..., n_rows, n_arms) for one replication, or for a stack of them."""

    def for_each(limits: FeasibleSet) -> FeasibleSet:
        return StackedLimits(limits, len(design)) if design.dim() > 2 else copy.copy(limits)

    sample = replace(sample, feasible=for_each(planning.feasible))
    batch = replace(batch, informed=True, fit=lambda: belief, draw_sample=lambda _: sample)
    scores = planning.allocate(batch).policy.log_weights(design, planning.terms.rows.mask)
    return for_each(planning.terms.feasible()).project(scores)


def _fields(snapshot: Snapshot) -> dict:
    return {field.name: getattr(snapshot, field.name) for field in fields(Snapshot)}


def _shape(run: int, belief: LinearBelief, sample: PlanningSample) -> Hashable:
    """Equal for replications that can be stacked. One with a basis of its own goes alone."""
    if belief.basis is not None:
        return run
    decision = sample.decision
    shapes = belief.posterior.shared.shape, decision.targets.shape, decision.offset is None
    return run // MOST_STACKED, shapes


def run(
    problem: Problem,
    strategy: GenerationStrategy,
    seed: int,
    replications: range,
    *,
    device: str | None,
    power: bool,
) -> pd.DataFrame:
    truths = [Truth(problem, seed, index) for index in replications]
    client_seed = ax_path.client_seed(strategy, seed, replications.start)
    snapshot = ax_path.blank_snapshot(problem, strategy, client_seed)
    runs = SideBySide(snapshot, truths)
    # Only the first unit's probabilities are kept: without features, all units have the same.
    shares = [torch.stack([p[0].cpu() for p in runs.run_batch()]) for _ in range(problem.batches)]
    runs.learner.meet_population()
    beliefs = runs.learner.beliefs()
    own, settings = runs.recommended(beliefs), snapshot.settings
    common = problem.features, problem.prior, chosen_model(None, None)
    if (snapshot.features, settings.prior, model_of(snapshot)) == common and settings.arms is None:
        scores = score(runs.learner, own, beliefs)
    else:
        judge = Learner(ax_path.judge_snapshot(problem, client_seed, device), truths)
        scores = score(judge, own)
    if power:
        winners = torch.stack([runs.best_arm(*each) for each in enumerate(beliefs)]).cpu()
        candidates = affordable_arms(snapshot, runs.anyone).cpu()
        scores = scores.assign(**shown_lifts(truths, shares, winners, candidates))
    return scores.assign(seconds=runs.seconds / len(truths))
