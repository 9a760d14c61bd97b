"""Ax analyses for batch experiments. Each makes its table first, and its plot only draws that."""

from collections.abc import Mapping, Sequence

from ax.analysis.analysis import Analysis
from ax.analysis.overview import OverviewAnalysis
from ax.core.analysis_card import AnalysisCardBase
from ax.core.experiment import Experiment
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.analysis.cards.card import ExperimentAnalysis
from ax_rho.analysis.cards.findings import EffectsCard, ProbabilityBestCard
from ax_rho.analysis.cards.frontiers import TradeoffCard
from ax_rho.analysis.cards.opening import DecisionCard
from ax_rho.analysis.cards.run import HealthChecks, LimitsCard, SharesCard
from ax_rho.analysis.cards.targeting import (
    GainCurveCard,
    LowRankCard,
    PolicyValueCard,
    RespondersCard,
    SegmentsCard,
)
from ax_rho.analysis.report.names import with_names
from ax_rho.analysis.scope import limited
from ax_rho.ax_bridge.private import snapshot_of, stored_properties
from ax_rho.data.batches import batches_of, counts
from ax_rho.data.blocks import holding
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot

__all__ = [
    "DecisionCard",
    "EffectsCard",
    "ExperimentAnalysis",
    "GainCurveCard",
    "HealthChecks",
    "LimitsCard",
    "LowRankCard",
    "PolicyValueCard",
    "ProbabilityBestCard",
    "RespondersCard",
    "SegmentsCard",
    "SharesCard",
    "TradeoffCard",
]

IN_ORDER = (
    DecisionCard,
    EffectsCard,
    RespondersCard,
    PolicyValueCard,
    SegmentsCard,
    GainCurveCard,
    ProbabilityBestCard,
    SharesCard,
    LimitsCard,
    LowRankCard,
    HealthChecks,
)
FOR_SEVERAL_OBJECTIVES = (
    DecisionCard,
    TradeoffCard,
    EffectsCard,
    SharesCard,
    LimitsCard,
    HealthChecks,
)


def compute_cards(
    experiment: Experiment,
    strategy: GenerationStrategy | None,
    analyses: Sequence[Analysis] | None,
    names: Mapping[ArmSelector, str] | None = None,
    last_batches: int | None = None,
    live_only: bool = False,
) -> list[AnalysisCardBase]:
    """See `BatchClient.compute_analyses`. Ours share one snapshot, and so their work."""
    has_units = any(counts(batch.trial) for batch in batches_of(experiment))
    if not has_units and "strategy" not in stored_properties(experiment):
        chosen = [OverviewAnalysis()] if analyses is None else analyses
        return [analysis.compute_or_error_card(experiment, strategy) for analysis in chosen]
    snapshot = with_names(limited(snapshot_of(experiment), last_batches, live_only), names or {})
    with holding(snapshot):
        chosen = _default_analyses(snapshot) if analyses is None else analyses
        ready = (a.reading(snapshot) if isinstance(a, ExperimentAnalysis) else a for a in chosen)
        return [analysis.compute_or_error_card(experiment, strategy) for analysis in ready]


def _default_analyses(snapshot: Snapshot) -> list[Analysis]:
    """Those of our cards that apply, with Ax's overview where there are no units."""
    experiment = snapshot.experiment
    kinds = FOR_SEVERAL_OBJECTIVES if experiment.is_moo_problem else IN_ORDER
    cards = (kind().reading(snapshot) for kind in kinds)
    analyses: list[Analysis] = [c for c in cards if not c.validate_applicable_state(experiment)]
    if not snapshot.batches:
        # Ax's overview fails on an experiment with no data; ours says what is lacking.
        has_data = any(counts(experiment.trials[i]) for i in snapshot.data.trial_indices)
        analyses.append(OverviewAnalysis() if has_data else SharesCard())
    return analyses
