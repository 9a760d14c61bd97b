"""Ax analyses for batch experiments. Each makes its table first, and its plot only draws that."""

import html
from collections.abc import Callable

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from ax.adapter.base import Adapter
from ax.analysis.analysis import Analysis
from ax.analysis.healthcheck.healthcheck_analysis import create_healthcheck_analysis_card
from ax.analysis.overview import OverviewAnalysis
from ax.analysis.plotly.plotly_analysis import create_plotly_analysis_card
from ax.core.analysis_card import AnalysisCard, AnalysisCardBase, AnalysisCardGroup
from ax.core.experiment import Experiment
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.analysis import figures, health
from ax_rho.analysis.effects import effects_table, objective_as_stated
from ax_rho.analysis.low_rank_tables import low_rank_tables
from ax_rho.analysis.policy_value import NothingToScore, policy_value
from ax_rho.analysis.stopping import chance_history, stopping_summary
from ax_rho.analysis.summaries import limits_table, segments_table, shares_table
from ax_rho.analysis.winner import recommendable, winner_row
from ax_rho.analysis.wording import arm_labels, format_number, with_interval
from ax_rho.ax_bridge.private import snapshot_of, stored_properties
from ax_rho.errors import InputError
from ax_rho.estimation.holdout import steps_of
from ax_rho.estimation.logged import observed_metrics
from ax_rho.experiment.batches import batches_of, counts
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.limits.projection import InfeasibleLimits
from ax_rho.models.fitting import has_evidence, model_of
from ax_rho.models.low_rank import LowRankModel

# What a card needs, and what to say when it is lacking.
Need = tuple[Callable[[Snapshot], object], str]
UNITS: Need = (lambda snapshot: snapshot.batches, "No batch of units has been assigned yet.")
OUTCOMES: Need = (observed_metrics, "No unit has an outcome yet.")
SCORED: Need = (steps_of, "No unit has an outcome of the objective yet.")
EVIDENCE: Need = (
    lambda snapshot: has_evidence(snapshot, snapshot.goals.objective),
    "No evidence yet.",
)
FEATURES: Need = (lambda snapshot: snapshot.encoding.width > 1, "The strategy has no features.")
TREE_DEPTH = 2


class ExperimentAnalysis(Analysis):
    """An analysis that needs nothing but the experiment."""

    needs: tuple[Need, ...] = (UNITS,)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        raise NotImplementedError

    def validate_applicable_state(
        self,
        experiment: Experiment | None = None,
        generation_strategy: GenerationStrategy | None = None,
        adapter: Adapter | None = None,
    ) -> str | None:
        if experiment is None or experiment.optimization_config is None:
            return "This needs an experiment with an objective."
        snapshot = snapshot_of(experiment)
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
        return self.make_card(snapshot_of(experiment))

    def _card(
        self, title: str, finding: str, table: pd.DataFrame, figure: go.Figure | None = None
    ) -> AnalysisCard:
        # Ax writes titles into its HTML as they are, and ours hold users' names for things.
        title, finding = html.escape(title, quote=False), html.escape(finding.strip(), quote=False)
        if figure is None:
            return self._create_analysis_card(title, finding, table)
        return create_plotly_analysis_card(type(self).__name__, title, finding, table, figure)

    def _group(self, title: str, cards: list[AnalysisCard]) -> AnalysisCardBase:
        if len(cards) == 1:
            return cards[0]
        return AnalysisCardGroup(type(self).__name__, title, "", cards)


class EffectsCard(ExperimentAnalysis):
    """For each metric, the table of `estimate_effects`, best arm first."""

    needs = (OUTCOMES,)

    def __init__(self, *, always_valid: bool = False) -> None:
        self.always_valid = always_valid

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        table = effects_table(snapshot, always_valid=self.always_valid)
        metrics = table.groupby("metric_name", sort=False)
        return self._group("Effects", [self._metric(snapshot, str(n), rows) for n, rows in metrics])

    def _metric(self, snapshot: Snapshot, metric: str, table: pd.DataFrame) -> AnalysisCard:
        objective, _, sign = objective_as_stated(snapshot)
        if metric != objective:
            sign = -1 if snapshot.experiment.metrics[metric].lower_is_better else 1
        labels = dict(zip(snapshot.arms.names, arm_labels(snapshot), strict=True))
        rank = (-sign * table["mean"]).where(table["ci_low"].notna())
        table = table.loc[rank.sort_values().index].reset_index(drop=True)
        reference = labels[table["reference_arm_name"][0]]
        kind = "after every batch" if self.always_valid else "after adaptive assignment"
        finding = f"95% intervals that hold {kind}."
        competing = np.array(snapshot.arms.names)[recommendable(snapshot).numpy()]
        known = table["ci_low"].notna() & table["arm_name"].isin(competing)
        if metric == objective and known.any() and not self.always_valid:
            best = winner_row(snapshot)
            size = with_interval(best["mean"], best["ci_low"], best["ci_high"])
            finding += f" {best['verdict']} Allowing for its luck, its mean is {size}."
        if len(table) > figures.MAX_ROWS:
            finding += f" The plot shows the best {figures.MAX_ROWS} of {len(table)} arms."
        panels = {
            f"Mean {metric}": ("mean", "ci_low", "ci_high"),
            f"Difference from {reference}": ("difference", "difference_low", "difference_high"),
        }
        figure = figures.intervals_figure(table, table["arm_name"].map(labels), panels)
        return self._card(f"Effects on {metric}", f"{finding} {table['note'][0]}", table, figure)


class PolicyValueCard(ExperimentAnalysis):
    """The table of `estimate_policy_value`, and the rules of a tree where that is worth having."""

    needs = (SCORED, FEATURES)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title = "Is personalising worth it?"
        try:
            value = policy_value(
                snapshot, tree_depth=None if snapshot.goals.constraints else TREE_DEPTH
            )
        except NothingToScore as reason:
            return self._card(title, str(reason), pd.DataFrame())
        table = value.table
        difference = ("over_best_arm", "over_best_arm_low", "over_best_arm_high")
        panels = {
            f"Mean {table['metric_name'][0]}": ("mean", "ci_low", "ci_high"),
            f"Difference from the {table['policy'][1]}": difference,
        }
        finding = f"{value.verdict} Each choice is scored on units that came after it was made."
        cards = [
            self._card(
                title, finding, table, figures.intervals_figure(table, table["policy"], panels)
            )
        ]
        if value.helps and value.tree is not None:
            gap = table.iloc[-1][["over_policy", "over_policy_low", "over_policy_high"]]
            finding = (
                f"Against the full policy, such a tree changes the mean by {with_interval(*gap)}."
            )
            cards.append(self._card("A simple rule", finding, value.tree))
        return self._group("Policy value", cards)


class ProbabilityBestCard(ExperimentAnalysis):
    """`probability_best` by `trial_index` and arm, and whether to go on."""

    needs = (EVIDENCE,)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        table = chance_history(snapshot)
        summary = stopping_summary(snapshot)
        finding = f"{summary.verdict} {summary}"
        return self._card("Probability of being best", finding, table, figures.chance_figure(table))


class SharesCard(ExperimentAnalysis):
    """`n_units`, `share` and `planned_share` by `trial_index` and arm."""

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        table = shares_table(snapshot)
        finding = f"How {table['n_units'].sum():,} units were divided among the arms."
        return self._card("Shares by batch", finding, table, figures.shares_figure(table))


class SegmentsCard(ExperimentAnalysis):
    """The `share` of each `segment` that is recommended each arm."""

    needs = (UNITS, EVIDENCE, FEATURES)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title = "Who gets which arm"
        try:
            table = segments_table(snapshot)
        except InfeasibleLimits as reason:
            return self._card(title, str(reason), pd.DataFrame())
        finding = (
            "Today's recommendation for the units enrolled, by the features that most sway it."
        )
        return self._card(title, finding, table, figures.segments_figure(table))


def _has_limits(snapshot: Snapshot) -> bool:
    return bool(
        snapshot.goals.constraints or snapshot.settings.total_budget or snapshot.settings.capacity
    )


class LimitsCard(ExperimentAnalysis):
    """Each budget's, capacity's and guardrail's `value` and `bound` by `trial_index`."""

    needs = (UNITS, (_has_limits, "There is no budget, capacity or guardrail."))

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title, table = "Budgets and guardrails", limits_table(snapshot)
        if table.empty:
            return self._card(title, "No constrained metric has an outcome yet.", table)
        finding = "No batch is seen to break a bound."
        if len(broken := table[~table["within"]]):
            first = broken.iloc[0]
            finding = (
                f"Trial {first.trial_index} broke {first.limit}, at {format_number(first.value)}."
            )
            if share := snapshot.batch(first.trial_index).stored["unprotected_share"]:
                finding += f" {share:.0%} of it was exploring without protection."
            finding += f" In all, {len(broken)} of {len(table)} checks failed."
        return self._card(title, finding, table, figures.limits_figure(table))


class LowRankCard(ExperimentAnalysis):
    """REAL-Bandit's singular values, and the arms' and features' loadings."""

    needs = (
        (lambda snapshot: isinstance(model_of(snapshot), LowRankModel), "This is for REAL."),
        EVIDENCE,
    )

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        found = low_rank_tables(snapshot.experiment)
        finding = f"Components of the arms' differences that stand above the noise: {found.rank}."
        spectrum = found.singular_values
        cards = [self._card("Spectrum", finding, spectrum, figures.spectrum_figure(spectrum))]
        if found.rank:
            kinds = {
                "arm": found.arm_loadings.set_axis(arm_labels(snapshot)),
                "feature": found.feature_loadings.set_index("feature"),
            }
            components = range(1, found.rank + 1)
            wide = {
                k: t.iloc[:, -found.rank :].set_axis(components, axis=1) for k, t in kinds.items()
            }
            table = pd.concat(wide).stack().rename_axis(["kind", "name", "component"])
            table = table.reset_index(name="loading")
            finding = "Arms of one colour suit units that are high in the features of that colour."
            cards.append(self._card("Loadings", finding, table, figures.loadings_figure(table)))
        return self._group("Low-rank fit", cards)


class HealthChecks(ExperimentAnalysis):
    """An Ax health check card for each of `health.CHECKS`."""

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        cards: list[AnalysisCard] = []
        for title, check in health.CHECKS.items():
            found = check(snapshot)
            message = html.escape(found.message, quote=False)
            parts = check.__name__, title, message, found.table, found.status
            cards.append(create_healthcheck_analysis_card(*parts))
        return self._group("Health checks", cards)


def default_analyses(experiment: Experiment) -> list[Analysis] | None:
    """Our cards, with Ax's overview where there are no units; None leaves it all to Ax."""
    has_units = any(counts(batch.trial) for batch in batches_of(experiment))
    if not has_units and "strategy" not in stored_properties(experiment):
        return None
    analyses = _applicable(experiment)
    if not has_units:
        # Ax's overview fails on an experiment with no data; ours says what is lacking.
        analyses.append(
            OverviewAnalysis()
            if any(counts(experiment.trials[i]) for i in experiment.lookup_data().trial_indices)
            else SharesCard()
        )
    return analyses


def _applicable(experiment: Experiment) -> list[Analysis]:
    kinds = EffectsCard, PolicyValueCard, SegmentsCard, ProbabilityBestCard, SharesCard, LimitsCard
    analyses = (kind() for kind in (*kinds, LowRankCard, HealthChecks))
    return [one for one in analyses if one.validate_applicable_state(experiment) is None]
