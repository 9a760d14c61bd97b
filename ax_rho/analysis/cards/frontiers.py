"""With several objectives: the arms on the frontier in words, and the card on the trade-off."""

from ax.core.analysis_card import AnalysisCardBase

from ax_rho.analysis.cards.card import SCORED, ExperimentAnalysis, scale_of, with_ends
from ax_rho.analysis.cards.worth import Line
from ax_rho.analysis.policy_value import NothingToScore
from ax_rho.analysis.report import figures
from ax_rho.analysis.report.figures import Panel
from ax_rho.analysis.report.formats import Look
from ax_rho.analysis.tradeoff import tradeoff
from ax_rho.analysis.wording import arm_in_words
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import predictions
from ax_rho.decision.frontier import frontier_arms


def frontier_in_words(snapshot: Snapshot) -> tuple[str, list[Line]]:
    """The report's headline, and a line for each arm on the frontier."""
    arms, found = frontier_arms(snapshot), predictions(snapshot, dict(snapshot.goals.several))
    lines = []
    for arm in arms[: figures.MAX_ROWS]:
        means = (
            f"{snapshot.shown(name)} {scale_of(snapshot, name).mean(float(mean[arm]))}"
            for name, (mean, _) in found.items()
        )
        lines.append((arm_in_words(snapshot, arm), f"Expected: {', '.join(means)}."))
    if len(arms) > 1:
        choice = "The choice depends on what each objective is worth to you."
        return f"{len(arms)} arms are unbeaten on the objectives taken together. {choice}", lines
    if arms:
        return f"As one arm for all, the best guess in every objective is {lines[0][0]}.", lines
    return "No arm is expected to reach all the thresholds within the limits.", lines


class TradeoffCard(ExperimentAnalysis):
    """The table of `estimate_tradeoff`."""

    needs = ((lambda snapshot: snapshot.goals.several, "There is only one objective."), SCORED)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title = "What one objective costs in another"
        try:
            table = tradeoff(snapshot)
        except NothingToScore as reason:
            return self._card(title, str(reason))
        panels = [
            Panel(snapshot.shown(name), with_ends(name), scale_of(snapshot, name).is_rate)
            for name, _ in snapshot.goals.several
        ]
        look = Look([column for panel in panels if panel.is_share for column in panel.columns])
        finding = (
            "Each point is what would be rolled out under one weighting of the objectives, scored "
            "on people whom the model had not seen. Bars are 95% intervals, and a grey point is "
            "beaten in every objective by another."
        )
        return self._card(title, finding, table, figures.tradeoff_figure(table, panels), look)
