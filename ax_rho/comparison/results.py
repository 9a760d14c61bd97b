"""The tables and plots that a comparison returns."""

from __future__ import annotations

import html
from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go

from ax_rho.errors import InputError

NORMAL_95 = 1.96
METRICS = (
    "regret",
    "expected_regret",
    "right_pick",
    "own_regret",
    "own_expected_regret",
    "own_right_pick",
    "hypervolume_loss",
    "cumulative_regret",
    "violations",
    "own_violation",
    "power",
    "pairwise_power",
    "seconds",
)


@dataclass(frozen=True)
class Comparison:
    """What `compare` found.

    Metrics that start with `own_` score each strategy's own recommendation. The others score
    its data, by what one common model would recommend from it.

    Args:
        runs: A row for each strategy and replication, with a column for each metric.

    Example:
        >>> runs = {"strategy": list("aabb"), "replication": [0, 1, 0, 1], "regret": [2, 4, 1, 2]}
        >>> result = Comparison(pd.DataFrame(runs))
        >>> result.table["mean"].tolist()
        [3.0, 1.5]
    """

    runs: pd.DataFrame

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that this comparison has."""
        return [metric for metric in METRICS if metric in self.runs]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each strategy and metric: `mean`, its standard error `sem`, `replications`."""
        long = self.runs.melt("strategy", self.metrics, var_name="metric")
        return _summarise(long, ["strategy", "metric"], "value")

    @property
    def curves(self) -> pd.DataFrame:
        """Cumulative regret after each batch: `strategy`, `units`, `mean`, `sem`."""
        if "curve" not in self.runs:
            raise InputError("With several objectives there is no regret to add up.")
        steps = self.runs[["strategy", "units", "curve"]].explode(["units", "curve"])
        return _summarise(
            steps.astype({"units": int, "curve": float}), ["strategy", "units"], "curve"
        )

    def relative_to(self, baseline: str, metric: str = "regret") -> pd.DataFrame:
        """Each strategy against one of them, paired on the replications that both ran.

        Pairing cancels the luck that they share, so these standard errors are the ones that
        tell whether two strategies differ.

        Args:
            baseline: A strategy's name.
            metric: One of `metrics`.

        Returns:
            A row for each strategy: the `difference` of the means, 100 times their ratio as
            `percent`, the `_sem` of each, and `replications`.

        Raises:
            InputError: If there is no such strategy or metric.

        Example:
            >>> runs = {"strategy": ["a", "b"], "replication": 0, "regret": [2, 1]}
            >>> Comparison(pd.DataFrame(runs)).relative_to("a")["percent"].tolist()
            [100.0, 50.0]
        """
        self._require_metric(metric)
        names = self.runs["strategy"].unique().tolist()
        if baseline not in names:
            raise InputError(f"No strategy is named {baseline!r}; choose from {names}.")
        values = self.runs.pivot(index="replication", columns="strategy", values=metric)[names]
        difference = values.sub(values[baseline], axis=0)
        reference = (values - difference).mean().replace(0, np.nan)
        ratio = difference.mean() / reference
        # The delta method: a ratio of means varies as this residual does, over the denominator.
        residual = difference - np.outer(values[baseline], ratio)
        return pd.DataFrame(
            {
                "difference": difference.mean(),
                "difference_sem": difference.sem(),
                "percent": 100 * (1 + ratio),
                "percent_sem": 100 * residual.sem() / reference.abs(),
                "replications": difference.count(),
            }
        ).reset_index()

    def plot(self, metric: str = "regret") -> go.Figure:
        """A bar for each strategy, with a 95% interval.

        Args:
            metric: One of `metrics`.

        Returns:
            A Plotly figure.

        Raises:
            InputError: If there is no such metric.

        Example:
            >>> runs = {"strategy": ["a", "b"], "replication": 0, "regret": [2, 1]}
            >>> Comparison(pd.DataFrame(runs)).plot().data[0].x.tolist()
            [2.0, 1.0]
        """
        self._require_metric(metric)
        table = self.table
        return _bars(table[table["metric"] == metric], metric)

    def plot_curves(self) -> go.Figure:
        """Cumulative regret against units assigned.

        Returns:
            A Plotly figure, with a line for each strategy.

        Example:
            >>> runs = {"strategy": "a", "units": [[10, 20]], "curve": [[3, 4]]}
            >>> Comparison(pd.DataFrame(runs)).plot_curves().data[0].y.tolist()
            [3.0, 4.0]
        """
        return lines(self.curves, "units", "cumulative_regret")

    def __repr__(self) -> str:
        table = self.table
        cells = table["mean"].map("{:.4g}".format) + table["sem"].map(" ± {:.2g}".format)
        wide = table.assign(cell=cells).pivot(index="metric", columns="strategy", values="cell")
        return wide.loc[self.metrics, table["strategy"].unique()].to_string()

    def _require_metric(self, metric: str) -> None:
        if metric not in self.metrics:
            raise InputError(f"No metric is named {metric!r}; choose from {self.metrics}.")


def _summarise(long: pd.DataFrame, keys: list[str], value: str) -> pd.DataFrame:
    grouped = long.groupby(keys, sort=False)[value]
    return grouped.agg(mean="mean", sem="sem", replications="count").reset_index()


def _bars(table: pd.DataFrame, metric: str) -> go.Figure:
    figure = px.bar(_drawable(table), x="mean", y="strategy", error_x="margin", **_style(metric))
    return figure.update_yaxes(type="category", autorange="reversed")


def lines(table: pd.DataFrame, x: str, metric: str, **options: object) -> go.Figure:
    """A line for each `strategy` through its `mean`, with 95% whiskers from its `sem`."""
    return px.line(
        _drawable(table),
        x=x,
        y="mean",
        color="strategy",
        error_y="margin",
        markers=True,
        **_style(metric),
        **options,
    )


def _drawable(table: pd.DataFrame) -> pd.DataFrame:
    # Plotly reads tags in labels, and a strategy's name must stay text.
    names = table["strategy"].map(lambda name: html.escape(name, quote=False))
    return table.assign(strategy=names, margin=NORMAL_95 * table["sem"])


def _style(metric: str) -> dict[str, object]:
    return {"labels": {"mean": metric.replace("_", " ")}, "template": "plotly_white"}
