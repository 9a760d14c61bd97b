"""Plotly figures. Each draws one card's table and computes nothing."""

import html
from collections.abc import Iterable, Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative
from plotly.subplots import make_subplots

# Past these counts colours and labels can no longer be told apart; the table keeps every row.
MAX_COLOURS = 10
MAX_ROWS = 20
MAX_PANELS = 6
MAX_LABEL_LENGTH = 36
COLOURS = qualitative.Safe
BLUE, GREY, RED = "#3366aa", "#bbbbbb", "#cc3311"
LEGEND = {"title": None, "traceorder": "normal", "itemclick": "toggleothers"}


def as_text(value: object, length: int = MAX_LABEL_LENGTH) -> str:
    """A label that Plotly shows as typed. It would otherwise read tags, `%{...}` and `$...$`."""
    text = str(value)
    if len(text) > length:
        # Names of crossed parameters often differ only at the end.
        text = f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%", "&#37;")


def _styled(figure: go.Figure, **layout: object) -> go.Figure:
    margin = {"l": 10, "r": 10, "t": 30, "b": 10}
    figure.update_layout(template="plotly_white", margin=margin, height=420, legend=LEGEND)
    return (
        figure.update_layout(**layout).update_yaxes(automargin=True).update_xaxes(automargin=True)
    )


def _label_axis(labels: Iterable[object]) -> dict:
    """Rows by position, since labels may repeat once shortened, or look like numbers or dates."""
    text = [as_text(label) for label in labels]
    span = [len(text) - 0.5, -0.5]
    return {"tickvals": list(range(len(text))), "ticktext": text, "range": span, "zeroline": False}


def _trial_axis(trials: Sequence[int]) -> dict:
    return {"title": "Batch (trial index)", "dtick": max(1, (max(trials) - min(trials)) // 10)}


def _by_arm(table: pd.DataFrame, index: str, values: str) -> pd.DataFrame:
    """A column for each of the largest arms, and one for all the others."""
    wide = table.pivot_table(values, index, "arm", aggfunc="sum", fill_value=0, sort=False)
    wide = wide.sort_index(axis=1).rename(columns=str)
    if wide.shape[1] <= MAX_COLOURS:
        return wide
    shown = (wide.mean() + wide.iloc[-1]).nlargest(MAX_COLOURS - 1).index
    others = wide.drop(columns=shown)
    return pd.concat([wide[shown], others.sum(axis=1).rename(f"{others.shape[1]} others")], axis=1)


def _series(wide: pd.DataFrame, arms: pd.Series) -> Iterable[tuple[dict, pd.Series]]:
    """Each column with its name and colour. With few arms, an arm's colour is always the same."""
    known = arms.cat.categories
    for position, (arm, values) in enumerate(wide.items()):
        colour = GREY
        if arm in known:
            colour = COLOURS[known.get_loc(arm) if len(known) <= MAX_COLOURS else position]
        yield {"name": as_text(arm), "marker_color": colour, "hoverlabel_namelength": -1}, values


def shares_figure(table: pd.DataFrame) -> go.Figure:
    """Stacked bars of `share` by `trial_index` and `arm`."""
    wide = _by_arm(table, "trial_index", "share")
    bars = [go.Bar(x=wide.index, y=y, **style) for style, y in _series(wide, table["arm"])]
    return _styled(
        go.Figure(bars),
        barmode="stack",
        xaxis=_trial_axis(wide.index),
        yaxis={"title": "Share of units", "tickformat": ".0%"},
    )


def chance_figure(table: pd.DataFrame) -> go.Figure:
    """Lines of `probability_best` by `trial_index` and `arm`."""
    wide = _by_arm(table, "trial_index", "probability_best")
    lines = [
        go.Scatter(x=wide.index, y=y, mode="lines+markers", **style)
        for style, y in _series(wide, table["arm"])
    ]
    return _styled(
        go.Figure(lines),
        xaxis=_trial_axis(wide.index),
        yaxis={"title": "Probability of being best", "tickformat": ".0%", "range": [-0.03, 1.03]},
    )


def segments_figure(table: pd.DataFrame) -> go.Figure:
    """A stacked bar for each `segment`, of the `share` that is recommended each `arm`."""
    wide = _by_arm(table, "segment", "share").head(MAX_ROWS)
    bars = [
        go.Bar(x=x, y=list(range(len(wide))), orientation="h", **style)
        for style, x in _series(wide, table["arm"])
    ]
    return _styled(
        go.Figure(bars),
        barmode="stack",
        showlegend=True,
        xaxis={"title": "Share of the segment", "tickformat": ".0%"},
        yaxis=_label_axis(wide.index),
    )


def intervals_figure(
    table: pd.DataFrame, labels: pd.Series, panels: dict[str, tuple[str, str, str]]
) -> go.Figure:
    """The first rows as points with bars. `panels` maps titles to (value, low, high) columns.

    Panels after the first show differences, and get a line at zero.
    """
    rows, labels = table.head(MAX_ROWS).reset_index(drop=True), labels.head(MAX_ROWS)
    figure = make_subplots(cols=len(panels), shared_yaxes=True, horizontal_spacing=0.06)
    for column, (title, (value, low, high)) in enumerate(panels.items(), start=1):
        known = rows[rows[low].notna()]
        error = {"array": known[high] - known[value], "arrayminus": known[value] - known[low]}
        points = go.Scatter(
            x=known[value],
            y=known.index,
            error_x=error | {"width": 3},
            mode="markers",
            marker={"color": BLUE, "size": 8},
            customdata=known[[low, high]],
            text=[as_text(name, 200) for name in labels.iloc[known.index]],
            hovertemplate="%{text}: %{x:.4g} (%{customdata[0]:.4g} to %{customdata[1]:.4g})",
            name="",
        )
        figure.add_trace(points, row=1, col=column)
        figure.update_xaxes(title=as_text(title, 50), zeroline=False, row=1, col=column)
        if column > 1:
            figure.add_vline(0, line={"color": "grey", "width": 1}, row=1, col=column)
    first_low = next(iter(panels.values()))[1]
    for row, status in rows.loc[rows[first_low].isna(), "status"].items():
        note = {"text": as_text(status, 60), "font_color": "grey", "bgcolor": "white"}
        figure.add_annotation(xref="x domain", x=0.5, y=row, showarrow=False, **note)
    figure.update_yaxes(range=[len(rows) - 0.5, -0.5], tickvals=list(rows.index), zeroline=False)
    height = min(460, 150 + 30 * len(rows))
    return _styled(figure, showlegend=False, yaxis=_label_axis(labels), height=height)


def limits_figure(table: pd.DataFrame) -> go.Figure:
    """For each `limit`, its `value` and `bound` by `trial_index`; rows not `within` are red."""
    panels = list(table.groupby("limit", sort=False))[:MAX_PANELS]
    width = min(2, len(panels))
    figure = make_subplots(
        rows=-(-len(panels) // width),
        cols=width,
        subplot_titles=[as_text(name, 50) for name, _ in panels],
    )
    for position, (_, rows) in enumerate(panels):
        place = {"row": position // width + 1, "col": position % width + 1}
        common = {"x": rows["trial_index"], "showlegend": position == 0}
        line = {"color": "black", "dash": "dash", "width": 1}
        bound = {"line": line, "marker": {"symbol": "line-ew-open", "size": 14}}
        figure.add_scatter(
            y=rows["bound"], name="Constraint", mode="lines+markers", **bound, **common, **place
        )
        colours = [BLUE if within else RED for within in rows["within"]]
        figure.add_scatter(
            y=rows["value"],
            error_y={"array": rows["margin"], "color": BLUE, "width": 3},
            name="Delivered",
            mode="markers",
            marker={"color": colours, "size": 9},
            **common,
            **place,
        )
        axis = _trial_axis(rows["trial_index"].tolist())
        last_row = position >= len(panels) - width
        figure.update_xaxes(axis if last_row else axis | {"title": None}, zeroline=False, **place)
    return _styled(figure)


def spectrum_figure(table: pd.DataFrame) -> go.Figure:
    """Bars of `singular_value` by `component`, grey for those not `kept`."""
    table = table.head(max(MAX_ROWS, 2 * table["kept"].sum()))
    colours = [BLUE if kept else GREY for kept in table["kept"]]
    bars = go.Bar(x=table["component"], y=table["singular_value"], marker_color=colours)
    axis = {"title": "Component", "dtick": max(1, len(table) // 10)}
    return _styled(go.Figure(bars), xaxis=axis, yaxis_title="Singular value")


def loadings_figure(table: pd.DataFrame) -> go.Figure:
    """For each `kind`, a heat map of the largest `loading`s by `name` and `component`."""
    kinds = list(table.groupby("kind", sort=False))
    figure = make_subplots(cols=len(kinds), horizontal_spacing=0.25)
    for column, (kind, rows) in enumerate(kinds, start=1):
        wide = rows.pivot_table("loading", "name", "component", sort=False)
        wide = wide.loc[wide.pow(2).sum(axis=1).nlargest(MAX_ROWS).index]
        figure.add_heatmap(
            z=wide, x=wide.columns, coloraxis="coloraxis", name="", row=1, col=column
        )
        figure.update_yaxes(_label_axis(wide.index), row=1, col=column)
        figure.update_xaxes(title=f"Component, by {kind}", dtick=1, row=1, col=column)
    return _styled(figure, coloraxis={"colorscale": "RdBu", "cmid": 0}, height=460)
