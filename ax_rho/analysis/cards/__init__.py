"""Ax analyses for batch experiments. Each makes its table first, and its plot only draws that."""

from ax.analysis.analysis import Analysis
from ax.analysis.overview import OverviewAnalysis
from ax.core.experiment import Experiment

from ax_rho.analysis.cards.card import ExperimentAnalysis
from ax_rho.analysis.cards.findings import EffectsCard, ProbabilityBestCard
from ax_rho.analysis.cards.opening import DecisionCard
from ax_rho.analysis.cards.run import HealthChecks, LimitsCard, SharesCard
from ax_rho.analysis.cards.targeting import (
    GainCurveCard,
    LowRankCard,
    PolicyValueCard,
    SegmentsCard,
)
from ax_rho.ax_bridge.private import snapshot_of, stored_properties
from ax_rho.data.batches import batches_of, counts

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
    "SegmentsCard",
    "SharesCard",
    "default_analyses",
]

IN_ORDER = (
    DecisionCard,
    EffectsCard,
    PolicyValueCard,
    SegmentsCard,
    GainCurveCard,
    ProbabilityBestCard,
    SharesCard,
    LimitsCard,
    LowRankCard,
    HealthChecks,
)


def default_analyses(experiment: Experiment) -> list[Analysis] | None:
    """Our cards, with Ax's overview where there are no units; None leaves it all to Ax.

    They share one snapshot, and so their work: compute them before the experiment changes.
    """
    has_units = any(counts(batch.trial) for batch in batches_of(experiment))
    if not has_units and "strategy" not in stored_properties(experiment):
        return None
    analyses: list[Analysis] = []
    if experiment.optimization_config is not None:
        snapshot = snapshot_of(experiment)
        cards = (kind().reading(snapshot) for kind in IN_ORDER)
        analyses += [card for card in cards if card.validate_applicable_state(experiment) is None]
    if not has_units:
        # Ax's overview fails on an experiment with no data; ours says what is lacking.
        analyses.append(
            OverviewAnalysis()
            if any(counts(experiment.trials[i]) for i in experiment.lookup_data().trial_indices)
            else SharesCard()
        )
    return analyses
