"""The client's verbs for reading results. docs/results.md is their guide."""

import os
from collections.abc import Sequence

import pandas as pd
from ax.analysis.analysis import Analysis
from ax.analysis.overview import OverviewAnalysis
from ax.api.client import Client
from ax.core.analysis_card import AnalysisCardBase

from ax_rho.analysis.cards import SharesCard, default_analyses
from ax_rho.analysis.effects import effects_table, winner_row
from ax_rho.analysis.log import log_parts, write_log
from ax_rho.analysis.policy_value import PolicyValue, Rule, policy_value
from ax_rho.analysis.report import render_report
from ax_rho.analysis.stopping import StoppingSummary, stopping_summary
from ax_rho.experiment.settings import ArmSelector
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.files import replacing


class ResultsClient(Client):
    """Reads results from the experiment, and never changes it."""

    def estimate_effects(
        self,
        *,
        metrics: Sequence[str] | None = None,
        reference: ArmSelector | None = None,
        by: str | None = None,
        level: float = 0.95,
        always_valid: bool = False,
    ) -> pd.DataFrame:
        """Each arm's mean had every unit enrolled got it, and its difference from a reference arm.

        The intervals hold under adaptive assignment, drift and a wrong outcome model. Where there
        is too little data for one, its ends are NaN and the row's `status` says why.

        Args:
            metrics: by default the objective and every metric with unit outcomes.
            reference: by default the status quo, or else the first arm.
            by: a feature, or a column stored with `keep=`; each value gets its own rows.
            level: the share of intervals that hold.
            always_valid: widen the intervals so that they hold when read after every batch.
        """
        return effects_table(
            Snapshot(self._experiment),
            metrics=metrics,
            reference=reference,
            by=by,
            level=level,
            always_valid=always_valid,
        )

    def estimate_winner(
        self, *, reference: ArmSelector | None = None, level: float = 0.95
    ) -> pd.Series:
        """The `estimate_effects` row of the arm with the best estimate, less the luck of its win.

        Only arms in use that keep the outcome constraints compete.
        """
        return winner_row(Snapshot(self._experiment), reference=reference, level=level)

    def estimate_policy_value(
        self,
        rule: Rule | None = None,
        *,
        tree_depth: int | None = None,
        trial_indices: Sequence[int] | None = None,
        level: float = 0.95,
    ) -> PolicyValue:
        """The objective under a policy, against the best single arm and the status quo.

        Each batch scores the policy and the arm that the data before it would have recommended.

        Args:
            rule: a function from a table of units to an arm for each, to score in place of the
                recommended policy. It must not have been fitted to the batches scored.
            tree_depth: also score a decision tree of this depth that stands in for the policy.
            trial_indices: the batches to score; by default all.
            level: the share of intervals that hold.
        """
        snapshot = Snapshot(self._experiment)
        return policy_value(
            snapshot, rule, tree_depth=tree_depth, trial_indices=trial_indices, level=level
        )

    def get_stopping_summary(self) -> StoppingSummary:
        """Each arm's chance of being best, the regret of stopping now, and the gain of going on."""
        return stopping_summary(Snapshot(self._experiment))

    def compute_analyses(
        self, analyses: Sequence[Analysis] | None = None, display: bool = True
    ) -> list[AnalysisCardBase]:
        """As Ax's. The default is ax-rho's cards, with Ax's overview where there are no units."""
        snapshot = Snapshot(self._experiment)
        if analyses is None and (snapshot.batches or snapshot.strategy is not None):
            analyses = default_analyses(self._experiment)
            if not snapshot.batches:
                # Ax's overview fails on an experiment with no data; ours says what is lacking.
                analyses.append(OverviewAnalysis() if snapshot.data.trial_indices else SharesCard())
        return super().compute_analyses(analyses, display)

    def write_report(
        self, filepath: str | os.PathLike[str], analyses: Sequence[Analysis] | None = None
    ) -> None:
        """Write the cards as one HTML file that opens offline."""
        name = self._experiment.name if self._experiment.has_name else "Experiment"
        page = render_report(f"{name}: results", self.compute_analyses(analyses, display=False))
        with replacing(filepath) as file:
            file.buffer.write(page.encode())

    def get_log(self) -> pd.DataFrame:
        """A row for each unit in each batch: stored columns, arm, propensity and outcomes."""
        return pd.concat(log_parts(Snapshot(self._experiment)), ignore_index=True)

    def export_log(self, filepath: str | os.PathLike[str]) -> None:
        """Write `get_log` a part at a time, to a path that ends in .parquet or .csv."""
        write_log(Snapshot(self._experiment), filepath)
