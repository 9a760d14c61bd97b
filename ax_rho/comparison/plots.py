"""Plots of tables that have `strategy`, `mean` and `sem` columns. Whiskers are 95% intervals."""

from __future__ import annotations

import html

import pandas as pd
import plotly.express as px
import plotly.graph_objects as go

NORMAL_95 = 1.96


def bars(table: pd.DataFrame, metric: str) -> go.Figure:
    figure = px.bar(_drawable(table), x="mean", y="strategy", error_x="margin", **_style(metric))
    return figure.update_yaxes(type="category", autorange="reversed")


def lines(table: pd.DataFrame, x: str, metric: str, **options: object) -> go.Figure:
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
