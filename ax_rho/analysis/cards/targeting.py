"""The cards on who responds: whether personalising pays, how, and what targeting earns."""

import math

import pandas as pd
from ax.core.analysis_card import AnalysisCardBase

from ax_rho.analysis.cards.card import (
    EVIDENCE,
    FEATURES,
    SCORED,
    SIGNIFICANCE,
    UNITS,
    ExperimentAnalysis,
    Need,
    name_of,
    scale_of,
    with_ends,
)
from ax_rho.analysis.effects import DIFFERENCE, MEAN, cost_metric, objective_as_stated
from ax_rho.analysis.gain_curve import gain_curve
from ax_rho.analysis.low_rank_tables import low_rank_tables
from ax_rho.analysis.policy_value import NothingToScore, PolicyValue, policy_value
from ax_rho.analysis.report import figures
from ax_rho.analysis.report.figures import Panel
from ax_rho.analysis.report.formats import Look, quoted
from ax_rho.analysis.responders import TOGETHER, reference_arm, responders_table
from ax_rho.analysis.summaries import segments_table
from ax_rho.analysis.wording import arm_labels
from ax_rho.data.holdout import steps_of
from ax_rho.data.log import once
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import NoChoice
from ax_rho.models.fitting import model_of
from ax_rho.models.low_rank.model import LowRankModel

TREE_DEPTH = 2
# A gain within this share of the width of the mean's own interval is not worth a figure.
NEGLIGIBLE = 0.05
OVER_BEST_ARM = with_ends("over_best_arm")
STATUS_QUO: Need = (
    lambda snapshot: snapshot.arms.status_quo is not None and snapshot.arms.live.sum() > 1,
    "There is no status quo, and another arm to measure against it.",
)


@once
def scored_policy(snapshot: Snapshot) -> PolicyValue | None:
    """The value of the recommended policy, and of a tree if one can stand in; None if too early."""
    has_tree = snapshot.encoding.width > 1 and not snapshot.goals.constraints
    try:
        depth = TREE_DEPTH if has_tree else None
        return policy_value(snapshot, tree_depth=depth) if steps_of(snapshot) else None
    except NothingToScore:
        return None


def personalising(snapshot: Snapshot) -> str:
    """Whether personalising pays, in words."""
    value = scored_policy(snapshot)
    if value is None or math.isnan(value.table["over_best_arm_low"][0]):
        return "There is too little data to tell."
    row, rival = value.table.iloc[0], value.table["policy"][1]
    gain, width = row[OVER_BEST_ARM], row["ci_high"] - row["ci_low"]
    if not value.helps and gain.abs().max() <= NEGLIGIBLE * width:
        return f"It does not pay: the model finds next to nothing better than the {rival}."
    verdict = "It has not been shown to pay"
    if gain.min() * gain.max() > 0:
        verdict = "It pays" if value.helps else "It does not pay"
    size, metric = scale_of(snapshot).difference(*gain), snapshot.shown(row["metric_name"])
    return f"{verdict}. Against the {rival}, it changes {metric} by {size}."


class PolicyValueCard(ExperimentAnalysis):
    """The table of `estimate_policy_value`, and the rules of a tree where that is worth having."""

    needs = (SCORED, FEATURES)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title, scale = "Is personalising worth it?", scale_of(snapshot)
        finding = personalising(snapshot)
        if (value := scored_policy(snapshot)) is None:
            return self._card(title, finding)
        table = value.table
        rates = MEAN + with_ends("over_best_arm", "over_status_quo", "over_policy")
        look, metric = Look(rates * scale.is_rate), snapshot.shown(table["metric_name"][0])
        if not value.helps:
            return self._card(title, finding, table, look=look)
        panels = [
            Panel(metric if scale.is_rate else f"Mean {metric}", MEAN, scale.is_rate),
            Panel(f"Difference from the {table['policy'][1]}", OVER_BEST_ARM, scale.is_rate),
        ]
        labels = table["policy"].replace({"recommended policy": "personalised"})
        figure = figures.intervals_figure(table, labels.replace({"tree": "simple rule"}), panels)
        finding += " Each choice is scored on people whom the model had not seen."
        cards = [self._card(title, finding, table, figure, look)]
        if value.tree is not None:
            gap = table.iloc[-1][with_ends("over_policy")]
            finding = "This rule comes nearest to the model's choices."
            if gap.notna().all() and gap.any():
                finding += f" Used in their place, it changes {metric} by {scale.difference(*gap)}."
            look = Look(["share"], folded=False)
            cards.append(self._card("A simple rule", finding, value.tree, look=look))
        return self._group("Policy value", cards)


class SegmentsCard(ExperimentAnalysis):
    """The `share` of each `segment` that is recommended each arm."""

    needs = (UNITS, EVIDENCE, FEATURES)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title, figure = "Who gets which arm", None
        if isinstance(table := segments_table(snapshot), NoChoice):
            return self._card(title, "No choice of arms is known to keep the limits.")
        finding, value = "No one feature sways the choice much.", scored_policy(snapshot)
        if value is None or not value.helps:
            finding = "No group of people is shown to need an arm of its own."
        elif table["segment"].nunique() > 1:
            finding, figure = "These features sway the choice most.", figures.segments_figure(table)
        return self._card(title, finding, table, figure, Look(["share"]))


class RespondersCard(ExperimentAnalysis):
    """An arm's `difference` from the status quo in each `group` of the features that may matter."""

    needs = (SCORED, FEATURES)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title, table, scale = "Who responds", responders_table(snapshot), scale_of(snapshot)
        metric = snapshot.shown(objective_as_stated(snapshot)[0])
        look, clear = Look(DIFFERENCE * scale.is_rate), table[table["p_adjusted"] < SIGNIFICANCE]
        if clear.empty:
            finding = f"No feature is shown to change what an arm does to {metric}."
            return self._card(title, finding, table, look=look)
        sentences, rival = [], name_of(snapshot, reference_arm(snapshot))
        for (feature, arm), rows in clear.groupby(["feature", "arm"], sort=False):
            ends = rows.sort_values("difference").iloc[[0, -1]].iterrows()
            least, most = (
                f"{scale.difference(*row[DIFFERENCE])} where that is {row.group}" for _, row in ends
            )
            what = arm if arm == TOGETHER else quoted(arm)
            sentences.append(f"The effect of {what} depends on {feature}: {least}, and {most}.")
        finding = f"{' '.join(sentences)} These are changes in {metric}, with 95% intervals."
        labels = clear["feature"] + ": " + clear["group"]
        if clear["arm"].nunique() > 1:
            labels = clear["arm"].replace(TOGETHER, "all arms") + ", " + labels
        panel = Panel(f"Difference from {rival}", DIFFERENCE, scale.is_rate)
        figure = figures.intervals_figure(clear, labels, [panel])
        return self._card(title, finding, table, figure, look)


class GainCurveCard(ExperimentAnalysis):
    """The table of `estimate_gain_curve`: by budget if one cost is known, or else by share."""

    needs = (SCORED, FEATURES, STATUS_QUO)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title, cost = "What targeting earns", cost_metric(snapshot, None)
        try:
            curve = gain_curve(snapshot, cost=cost)
        except NothingToScore as reason:
            return self._card(title, str(reason))
        table, scale = curve.table, scale_of(snapshot)
        rates = with_ends("gain", "untargeted", "over_untargeted") * scale.is_rate
        look = Look(["share_treated", *rates, *["budget", "spent"] * (cost is None)])
        if not curve.helps:
            return self._card(title, curve.verdict, table, look=look)
        metric = snapshot.shown(table["metric_name"][0])
        limited = "only some can be treated" if cost is None else "the budget is limited"
        finding = (
            f"If {limited}, it pays to choose whom. Averaged over the curve, choosing changes "
            f"{metric} by {scale.difference(*curve.advantage)}. Bands are 95% intervals, from "
            "people whom the model had not seen."
        )
        spent = f"Budget: {snapshot.shown(cost)} a person" if cost else "Share treated"
        x = Panel(spent, ["budget"], not cost)
        y = Panel(f"Change in {metric}, over all people", with_ends("gain"), scale.is_rate)
        return self._card(title, finding, table, figures.gain_figure(table, x, y), look)


class LowRankCard(ExperimentAnalysis):
    """REAL-Bandit's singular values, and the arms' and features' loadings."""

    needs = (
        (lambda snapshot: isinstance(model_of(snapshot), LowRankModel), "This is for REAL."),
        EVIDENCE,
    )

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        found = low_rank_tables(snapshot.experiment)
        spectrum = found.singular_values
        if not found.rank:
            finding = "No pattern in how the arms differ stands above the noise."
            return self._card("Spectrum", finding, spectrum)
        finding = f"Components of the arms' differences that stand above the noise: {found.rank}."
        cards = [self._card("Spectrum", finding, spectrum, figures.spectrum_figure(spectrum))]
        kinds = {
            "arm": found.arm_loadings.set_axis(arm_labels(snapshot)),
            "feature": found.feature_loadings.set_index("feature"),
        }
        components = range(1, found.rank + 1)
        wide = {k: t.iloc[:, -found.rank :].set_axis(components, axis=1) for k, t in kinds.items()}
        table = pd.concat(wide).stack().rename_axis(["kind", "name", "component"])
        table = table.reset_index(name="loading")
        finding = "Arms of one colour suit units that are high in the features of that colour."
        cards.append(self._card("Loadings", finding, table, figures.loadings_figure(table)))
        return self._group("Low-rank fit", cards)
