"""The cards on how the experiment ran: its shares, its limits and its health."""

import html
import re

from ax.analysis.healthcheck.healthcheck_analysis import (
    HealthcheckStatus,
    create_healthcheck_analysis_card,
)
from ax.core.analysis_card import AnalysisCard, AnalysisCardBase

from ax_rho.analysis import health
from ax_rho.analysis.cards.card import UNITS, ExperimentAnalysis, name_of
from ax_rho.analysis.report import figures
from ax_rho.analysis.report.formats import Look, plain
from ax_rho.analysis.summaries import limits_table, shares_table
from ax_rho.data.headcount import n_people
from ax_rho.data.log import once
from ax_rho.data.snapshot import Snapshot

# Planned shares within this factor of each other count as even.
ABOUT_EVEN = 1.05


class SharesCard(ExperimentAnalysis):
    """`n_units`, `share` and `planned_share` by `trial_index` and arm."""

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        table = shares_table(snapshot)
        planned, n_units, count = table["planned_share"], table["n_units"].sum(), n_people(snapshot)
        whom = f"{count:,} people"
        if count < n_units:
            whom = f"{n_units:,} turns of {whom}"
        finding, figure = f"The {whom} were divided evenly among the arms.", None
        if planned.max() > ABOUT_EVEN * planned.min():
            most = table.groupby(table["arm"].cat.codes)["n_units"].sum()
            finding = (
                f"Of the {whom}, the most went to {name_of(snapshot, int(most.idxmax()))}: "
                f"{most.max() / n_units:.0%}. All results allow for uneven shares."
            )
            figure = figures.shares_figure(table) if len(snapshot.batches) > 1 else None
        look = Look(["share", "planned_share"])
        return self._card("Shares by batch", finding, table, figure, look)


def has_limits(snapshot: Snapshot) -> bool:
    settings = snapshot.settings
    return bool(snapshot.goals.constraints or settings.total_budget or settings.capacity)


def limit_in_words(snapshot: Snapshot, limit: str) -> str:
    """A constraint as it was written, with the reader's names for its metrics."""
    return re.sub(r"\w+", lambda word: snapshot.shown(word[0]), limit)


def broken_limit(snapshot: Snapshot) -> str:
    """The first bound that a batch is seen to break, in words; empty if there is none."""
    table = limits_table(snapshot)
    if table["within"].all():
        return ""
    broken = table[~table["within"]]
    first = broken.iloc[0]
    limit = limit_in_words(snapshot, first.limit)
    words = f"Trial {first.trial_index} broke {limit}, at {plain(first.value, 4)}."
    if share := snapshot.batch(first.trial_index).stored["unprotected_share"]:
        words += f" {share:.0%} of it was exploring without protection."
    return f"{words} In all, {len(broken)} of {len(table)} checks of a bound failed."


class LimitsCard(ExperimentAnalysis):
    """Each budget's, capacity's and guardrail's `value` and `bound` by `trial_index`."""

    needs = (UNITS, (has_limits, "There is no budget, capacity or guardrail."))

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        title, table = "Budgets and guardrails", limits_table(snapshot)
        if table.empty:
            return self._card(title, "No batch has anything to hold against a bound yet.", table)
        table = table.assign(limit=[limit_in_words(snapshot, limit) for limit in table["limit"]])
        finding = broken_limit(snapshot) or "No batch is seen to break a bound."
        return self._card(title, finding, table, figures.limits_figure(table))


@once
def health_findings(snapshot: Snapshot) -> dict[str, health.Finding]:
    """With several objectives, each check's worst finding on any of those that are learned."""
    learned = [name for name, _ in snapshot.goals.several if name not in snapshot.known_metrics]
    views = [snapshot.weighted({name: 1}) for name in learned] or [snapshot]

    def gravity(finding: health.Finding) -> tuple[bool, bool]:
        return finding.status == HealthcheckStatus.FAIL, finding.status == HealthcheckStatus.WARNING

    return {title: max(map(check, views), key=gravity) for title, check in health.CHECKS.items()}


class HealthChecks(ExperimentAnalysis):
    """An Ax health check card for each of `health.CHECKS`."""

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        cards: list[AnalysisCard] = []
        for title, found in health_findings(snapshot).items():
            message = html.escape(found.message, quote=False)
            table = Look(["share", "tiny_share"], names=snapshot.display_names).on(found.table)
            parts = health.CHECKS[title].__name__, title, message, table, found.status
            cards.append(create_healthcheck_analysis_card(*parts))
        return self._group("Health checks", cards)
