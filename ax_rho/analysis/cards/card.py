"""What our cards have in common: when they apply, and how they become Ax's cards."""

import copy
import html
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from ax.adapter.base import Adapter
from ax.analysis.analysis import Analysis
from ax.analysis.plotly.plotly_analysis import create_plotly_analysis_card
from ax.core.analysis_card import AnalysisCard, AnalysisCardBase, AnalysisCardGroup
from ax.core.experiment import Experiment
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.analysis.effects import objective_as_stated
from ax_rho.analysis.report.formats import Look, Scale, quoted
from ax_rho.analysis.wording import arm_labels
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.batches import BatchPart
from ax_rho.data.evidence import evidence_of, observed_metrics
from ax_rho.data.holdout import steps_of
from ax_rho.data.snapshot import Snapshot
from ax_rho.errors import InputError

SIGNIFICANCE = 0.05
# What a card needs, and what to say when it is lacking.
Need = tuple[Callable[[Snapshot], object], str]
UNITS: Need = (lambda snapshot: snapshot.batches, "No batch of units has been assigned yet.")
OUTCOMES: Need = (observed_metrics, "No unit has an outcome yet.")
SCORED: Need = (steps_of, "No unit has an outcome of the objective yet.")
EVIDENCE: Need = (
    lambda snapshot: evidence_of(snapshot, snapshot.goals.objective).exists,
    "No evidence yet.",
)
FEATURES: Need = (lambda snapshot: snapshot.encoding.width > 1, "The strategy has no features.")


class ExperimentAnalysis(Analysis):
    """An analysis that needs nothing but the experiment."""

    needs: tuple[Need, ...] = (UNITS,)
    _shared: Snapshot | None = None

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        raise NotImplementedError

    def reading(self, snapshot: Snapshot) -> Self:
        """A copy that reads this snapshot, and so reuses what other cards worked out."""
        bound = copy.copy(self)
        bound._shared = snapshot
        return bound

    def validate_applicable_state(
        self,
        experiment: Experiment | None = None,
        generation_strategy: GenerationStrategy | None = None,
        adapter: Adapter | None = None,
    ) -> str | None:
        if experiment is None or experiment.optimization_config is None:
            return "This needs an experiment with an objective."
        snapshot = self._shared or snapshot_of(experiment)
        return next((lack for holds, lack in self.needs if not holds(snapshot)), None)

    def compute(
        self,
        experiment: Experiment | None = None,
        generation_strategy: GenerationStrategy | None = None,
        adapter: Adapter | None = None,
    ) -> AnalysisCardBase:
        if (lack := self.validate_applicable_state(experiment)) is not None:
            raise InputError(lack)
        assert experiment is not None
        return self.make_card(self._shared or snapshot_of(experiment))

    def _card(
        self,
        title: str,
        finding: str,
        table: pd.DataFrame | None = None,
        figure: go.Figure | None = None,
        look: Look | None = None,
    ) -> AnalysisCard:
        # Ax writes titles into its HTML as they are, and ours hold users' names for things.
        title, finding = html.escape(title, quote=False), html.escape(finding.strip(), quote=False)
        look = replace(look or Look(), names=self._shared.display_names if self._shared else {})
        table = look.on(pd.DataFrame() if table is None else table)
        if figure is None:
            return self._create_analysis_card(title, finding, table)
        return create_plotly_analysis_card(type(self).__name__, title, finding, table, figure)

    def _group(self, title: str, cards: list[AnalysisCard]) -> AnalysisCardBase:
        if len(cards) == 1:
            return cards[0]
        return AnalysisCardGroup(type(self).__name__, title, "", cards)


def scale_of(snapshot: Snapshot, metric: str | None = None) -> Scale:
    """How to write a metric, by default the objective: as a rate if all its outcomes are 0 or 1."""
    name = objective_as_stated(snapshot)[0] if metric is None else metric
    parts = [part for batch in snapshot.batches for part in batch.parts if name in part.metrics]

    def is_binary(part: BatchPart) -> bool:
        outcome = part.outcome(name)
        return bool(((outcome == 0) | (outcome == 1) | np.isnan(outcome)).all())

    found = snapshot.per_part(("binary", name), is_binary, parts)
    return Scale(is_rate=bool(parts) and all(found))


def name_of(snapshot: Snapshot, arm: int) -> str:
    """An arm in a sentence: by its values, unless it is a status quo that has several."""
    if arm == snapshot.arms.status_quo and len(snapshot.arms.varying) > 1:
        return "the status quo"
    return quoted(arm_labels(snapshot)[arm])


def with_ends(*names: str) -> list[str]:
    """The columns of estimates and of their intervals."""
    return [f"{name}{end}" for name in names for end in ("", "_low", "_high")]
