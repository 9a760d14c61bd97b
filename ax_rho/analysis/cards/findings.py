"""The cards on what each arm does, and on which is best."""

import numpy as np
import pandas as pd
from ax.core.analysis_card import AnalysisCard, AnalysisCardBase

from ax_rho.analysis.cards.card import (
    EVIDENCE,
    OUTCOMES,
    SIGNIFICANCE,
    ExperimentAnalysis,
    name_of,
    scale_of,
)
from ax_rho.analysis.effects import DIFFERENCE, LIFT, MEAN, effects_table, objective_as_stated
from ax_rho.analysis.report import figures
from ax_rho.analysis.report.figures import Panel
from ax_rho.analysis.report.formats import Look, quoted
from ax_rho.analysis.stopping import chance_history
from ax_rho.analysis.winner import winner_of
from ax_rho.analysis.wording import arm_labels
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import decide


class EffectsCard(ExperimentAnalysis):
    """For each metric, the table of `estimate_effects`, best arm first, or doses in order.

    Args:
        always_valid: Widen the intervals so that they hold when read after every batch.
    """

    needs = (OUTCOMES,)

    def __init__(self, *, always_valid: bool = False) -> None:
        self.always_valid = always_valid

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        table = effects_table(snapshot, always_valid=self.always_valid)
        metrics = table.groupby("metric_name", sort=False)
        return self._group("Effects", [self._metric(snapshot, str(n), rows) for n, rows in metrics])

    def _metric(self, snapshot: Snapshot, metric: str, table: pd.DataFrame) -> AnalysisCard:
        several = dict(snapshot.goals.several)
        objective, _, sign = (None, (), 1.0) if several else objective_as_stated(snapshot)
        if metric != objective:
            sign = several.get(
                metric, -1 if snapshot.experiment.metrics[metric].lower_is_better else 1
            )
        labels = dict(zip(snapshot.arms.names, arm_labels(snapshot), strict=True))
        rank, doses = (-sign * table["mean"]).where(table["ci_low"].notna()), _doses(snapshot)
        best = table["arm_name"][rank.sort_values().index[0]]
        rank = rank if doses is None else table["arm_name"].map(doses)
        table = table.loc[rank.sort_values(kind="stable").index].reset_index(drop=True)
        base, is_rate = table["reference_arm_name"][0], scale_of(snapshot, metric).is_rate
        if not (table.loc[table["arm_name"] == base, "ci_low"] > 0).all():
            table = table.drop(columns=LIFT)  # A percentage of a loss, or of nothing, misleads.
        name, note = snapshot.shown(metric), table["note"][0]
        title, look = f"Effects on {name}", Look([*LIFT, *(MEAN + DIFFERENCE) * is_rate])
        if table["ci_low"].isna().all():
            return self._card(title, f"No arm has enough data yet. {note}", table, look=look)

        rival = name_of(snapshot, snapshot.arms.names.index(base))
        finding = _count_of_differences(table, rival)
        finding += " Bars are 95% intervals"
        finding += ", which hold when read after every batch." if self.always_valid else "."
        shown, kept = table, [base]
        if metric == objective:
            kept.append(leader := snapshot.arms.names[winner_of(snapshot).arm])
            if leader != best and not snapshot.goals.constraints:
                finding += f" With all that is known of the arms, {quoted(labels[leader])} is"
                finding += " expected to do best from now on."
        if len(table) > figures.MAX_ROWS and doses is None:
            is_kept = table["arm_name"].isin(kept)
            shown = table[is_kept | ((~is_kept).cumsum() <= figures.MAX_ROWS - is_kept.sum())]
            finding += " The plot shows the best arms, and the table all."
        against = Panel(f"Difference from {rival}", DIFFERENCE, is_rate)
        if "lift" in shown and shown["lift_low"].notna().equals(shown["difference_low"].notna()):
            against = Panel(f"Lift over {rival}", LIFT, True)
        panels = [Panel(name if is_rate else f"Mean {name}", MEAN, is_rate), against]
        arms = shown["arm_name"]
        if doses is None:
            figure = figures.intervals_figure(shown, arms.map(labels), panels)
        else:
            dose = arms.map(doses).rename(snapshot.shown(snapshot.arms.varying[0]))
            figure = figures.dose_figure(shown, arms.map(labels), dose, panels)
        return self._card(title, f"{finding} {note}", table, figure, look)


def _doses(snapshot: Snapshot) -> dict[str, float] | None:
    """Each arm's place on a line, by its name, if the arms differ in one ordered parameter."""
    arms = snapshot.arms
    if len(arms.varying) != 1 or not arms.is_ordered(name := arms.varying[0]) or len(arms) < 3:
        return None
    parameter, values = arms.space.parameters[name], arms.table[name]
    if not parameter.is_numeric:
        places = values.map(
            {value: at for at, value in enumerate(getattr(parameter, "values", ()))}
        )
    else:
        places = values.astype(float)
        if getattr(parameter, "log_scale", False):
            places = np.log(places.where(places > 0))
    # A status quo that is off the scale comes first, a step apart.
    step = (places.max() - places.min()) / len(places) or 1
    return dict(zip(arms.names, places.fillna(places.min() - step), strict=True))


def _count_of_differences(table: pd.DataFrame, reference: str) -> str:
    n_others, differ = len(table) - 1, table[table["p_adjusted"] < SIGNIFICANCE]
    higher, lower = (differ["difference"] > 0).sum(), (differ["difference"] < 0).sum()
    if n_others == 1:
        verdict = "higher than" if higher else "lower than" if lower else "not shown to differ from"
        return f"The other arm is {verdict} {reference}."
    counts = [
        f"{count} {'is' if count == 1 else 'are'} clearly {way}"
        for count, way in [(higher, "higher"), (lower, "lower")]
        if count
    ]
    found = " and ".join(counts) or "none is shown to differ"
    return f"Of the {n_others:,} arms beside {reference}, {found}, allowing for their number."


class ProbabilityBestCard(ExperimentAnalysis):
    """`probability_best` by `trial_index` and arm."""

    needs = (EVIDENCE,)

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        table = chance_history(snapshot)
        moves = table["trial_index"].nunique() > 1 and decide(snapshot).contenders.sum() > 1
        figure = figures.chance_figure(table) if moves else None
        finding, look = winner_of(snapshot).verdict, Look(["probability_best"])
        if snapshot.goals.constraints:
            finding = f"If everyone must get the same arm: {finding}"
        return self._card("Probability of being best", finding, table, figure, look)
