"""Plotly figures. Each draws one card's table and computes nothing."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
from plotly.basedatatypes import BaseTraceType
from plotly.colors import qualitative
from plotly.subplots import make_subplots

# Past these counts colours and labels can no longer be told apart; the table keeps every row.
MAX_COLOURS = 10
MAX_ROWS = 20
MAX_PANELS = 6
MAX_LABEL_LENGTH = 44
COLOURS = qualitative.Safe
BLUE, GREY, RED = "#3366aa", "#bbbbbb", "#cc3311"
HEIGHT = 380
# A template of our own, as Plotly's take longer to check than a card takes to work out.
_AXIS = {"automargin": True, "gridcolor": "#e8edf3", "zerolinecolor": "#e8edf3"}
TEMPLATE = {
    "layout": {
        "xaxis": _AXIS,
        "yaxis": _AXIS | {"ticklabelstandoff": 6},
        "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
        "legend": {"traceorder": "normal", "itemclick": "toggleothers"},
    }
}


def as_text(value: object, length: int = MAX_LABEL_LENGTH) -> str:
    """A label that Plotly shows as typed. It would otherwise read tags, `%{...}` and `$...$`."""
    text = str(value)
    if len(text) > length:
        # Names of crossed parameters often differ only at the end.
        text = f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%", "&#37;")


@dataclass(frozen=True)
class Panel:
    """An axis: its title, the columns that it shows, and whether they are percentages."""

    title: str
    columns: Sequence[str]
    is_share: bool = False

    @property
    def hover_format(self) -> str:
        return ".3~p" if self.is_share else ".4~g"

    @property
    def axis(self) -> dict:
        ticks = {"tickformat": "~p"} if self.is_share else {"exponentformat": "none"}
        return {"title": as_text(self.title, 50), "hoverformat": self.hover_format, **ticks}


def _figure(traces: Sequence[BaseTraceType], **layout: object) -> go.Figure:
    return go.Figure(traces, {"template": TEMPLATE, "height": HEIGHT, **layout})


def _panels(n_rows: int, n_columns: int, **options: object) -> go.Figure:
    return make_subplots(n_rows, n_columns, figure=_figure([]), **options)


def _label_axis(labels: Iterable[object]) -> dict:
    """Rows by position, since labels may repeat once shortened, or look like numbers or dates."""
    text = [as_text(label) for label in labels]
    span = [len(text) - 0.5, -0.5]
    return {"tickvals": list(range(len(text))), "ticktext": text, "range": span, "zeroline": False}


def _trial_axis(trials: Sequence[int]) -> dict:
    return {"title": "Batch (trial index)", "dtick": max(1, (max(trials) - min(trials)) // 10)}


def _by_arm(table: pd.DataFrame, index: str, values: str) -> pd.DataFrame:
    """A column for each of the largest arms, and one for all the others."""
    wide = table.pivot_table(values, index, "arm", "sum", fill_value=0, observed=True, sort=False)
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
    return _figure(
        bars,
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
    return _figure(
        lines,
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
    return _figure(
        bars,
        barmode="stack",
        showlegend=True,
        xaxis={"title": "Share of the segment", "tickformat": ".0%"},
        yaxis=_label_axis(wide.index),
    )


def _points(rows: pd.DataFrame, labels: pd.Series, panel: Panel, along: str) -> dict:
    """A scatter of the rows that have an interval, with its bars `along` the x or the y axis."""
    value, low, high = panel.columns
    known, form = rows[rows[low].notna()], panel.hover_format
    error = {"array": known[high] - known[value], "arrayminus": known[value] - known[low]}
    ends = f"%{{customdata[0]:{form}}} to %{{customdata[1]:{form}}}"
    return {
        along: known[value],
        "y" if along == "x" else "x": known.index,
        f"error_{along}": error | {"width": 3},
        "marker": {"color": BLUE, "size": 8},
        "customdata": known[[low, high]].to_numpy(),
        "text": [as_text(name, 200) for name in labels[rows[low].notna().to_numpy()]],
        "hovertemplate": f"%{{text}}: %{{{along}:{form}}} ({ends})",
        "name": "",
    }


def _side_by_side(panels: Sequence[Panel], gap: float) -> Iterable[tuple[Panel, str, list[float]]]:
    """One panel or two, each with the suffix of its axes and its stretch of the width."""
    domains = [[0, (1 - gap) / 2], [(1 + gap) / 2, 1]] if len(panels) > 1 else [[0.0, 1.0]]
    return zip(panels, ["", "2"], domains, strict=False)


def intervals_figure(table: pd.DataFrame, labels: pd.Series, panels: Sequence[Panel]) -> go.Figure:
    """The first rows as points with bars. The last of the panels is of differences."""
    rows, labels = table.head(MAX_ROWS).reset_index(drop=True), labels.head(MAX_ROWS)
    traces, axes = [], {}
    for panel, suffix, domain in _side_by_side(panels, 0.06):
        points = _points(rows, labels, panel, "x")
        traces.append(go.Scatter(points, mode="markers", xaxis=f"x{suffix}"))
        zero = {"zeroline": panel is panels[-1], "zerolinecolor": "grey"}
        axes[f"xaxis{suffix}"] = panel.axis | zero | {"domain": domain}
    axes["xaxis"]["rangemode"] = "tozero" if len(panels) == 1 else "normal"
    note = {"xref": "x domain", "x": 0.5, "showarrow": False, "font": {"color": "grey"}}
    unknown = rows[rows[panels[0].columns[1]].isna()].get("status", {})
    notes = [note | {"y": row, "text": as_text(status, 60)} for row, status in unknown.items()]
    height = min(460, 110 + 30 * len(rows))
    return _figure(
        traces,
        showlegend=False,
        yaxis=_label_axis(labels),
        height=height,
        annotations=notes,
        **axes,
    )


def dose_figure(
    table: pd.DataFrame, labels: pd.Series, dose: pd.Series, panels: Sequence[Panel]
) -> go.Figure:
    """Rows in order of `dose` as a line with bars, in two panels: means, and then differences."""
    ticked = slice(None, None, -(-len(table) // MAX_COLOURS))
    ticks = {"tickvals": dose[ticked], "ticktext": [as_text(x, 20) for x in labels[ticked]]}
    across = ticks | {"title": as_text(dose.name), "zeroline": False}
    traces, axes = [], {}
    for panel, suffix, domain in _side_by_side(panels, 0.12):
        points = _points(table.set_axis(dose.to_numpy()), labels, panel, "y")
        x, y = f"x{suffix}", f"y{suffix}"
        traces.append(go.Scatter(points, mode="lines+markers", line_width=1, xaxis=x, yaxis=y))
        zero = {"zeroline": panel is panels[-1], "zerolinecolor": "grey"}
        axes[f"xaxis{suffix}"] = across | {"domain": domain, "anchor": y}
        axes[f"yaxis{suffix}"] = panel.axis | zero | {"anchor": x}
    return _figure(traces, showlegend=False, **axes)


def gain_figure(table: pd.DataFrame, x: Panel, y: Panel) -> go.Figure:
    """Lines of `gain` and `untargeted` against the budget, each in its band."""
    traces, budgets = [], table[x.columns[0]]
    lines = [("untargeted", "At random", "#777777"), ("gain", "Those who respond most", BLUE)]
    for column, name, colour in lines:
        band = go.Scatter(
            x=[*budgets, *budgets[::-1]],
            y=[*table[f"{column}_low"], *table[f"{column}_high"][::-1]],
            mode="none",
            fill="toself",
            fillcolor=colour,
            opacity=0.2,
            hoverinfo="skip",
            showlegend=False,
        )
        line = {"mode": "lines+markers", "line": {"color": colour}, "name": name}
        traces += [band, go.Scatter(x=budgets, y=table[column], **line)]
    xaxis, yaxis = (panel.axis | {"rangemode": "tozero"} for panel in (x, y))
    return _figure(traces, xaxis=xaxis, yaxis=yaxis, legend={"traceorder": "reversed"})


def tradeoff_figure(table: pd.DataFrame, panels: Sequence[Panel]) -> go.Figure:
    """The second objective, and any third, against the first; grey where not `on_frontier`."""
    across, *others = panels
    points = {
        "mode": "markers+text",
        "text": table["policy"].where(table["policy"] == "status quo", ""),
        "textposition": "top right",
        "marker": {"color": [BLUE if on else GREY for on in table["on_frontier"]], "size": 9},
        "name": "",
    }
    traces, axes = [], {}
    for panel, suffix, domain in _side_by_side(others, 0.12):
        for along, (value, low, high) in {"x": across.columns, "y": panel.columns}.items():
            bars = {"array": table[high] - table[value], "arrayminus": table[value] - table[low]}
            points |= {along: table[value], f"error_{along}": bars | {"color": GREY, "width": 0}}
        traces.append(go.Scatter(points, xaxis=f"x{suffix}", yaxis=f"y{suffix}"))
        axes[f"xaxis{suffix}"] = across.axis | {"domain": domain, "anchor": f"y{suffix}"}
        axes[f"yaxis{suffix}"] = panel.axis | {"anchor": f"x{suffix}"}
    return _figure(traces, showlegend=False, **axes)


def limits_figure(table: pd.DataFrame) -> go.Figure:
    """For each `limit`, its `value` and `bound` by `trial_index`; rows not `within` are red."""
    panels = list(table.groupby("limit", sort=False))[:MAX_PANELS]
    width, titles = min(2, len(panels)), [as_text(name, 50) for name, _ in panels]
    figure = _panels(-(-len(panels) // width), width, subplot_titles=titles)
    for position, (_, rows) in enumerate(panels):
        place = {"row": position // width + 1, "col": position % width + 1}
        common = {"x": rows["trial_index"], "showlegend": position == 0}
        line = {"color": "black", "dash": "dash", "width": 1}
        bound = {"line": line, "marker": {"symbol": "line-ew-open", "size": 14}}
        figure.add_scatter(
            y=rows["bound"], name="Bound", mode="lines+markers", **bound, **common, **place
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
        figure.update_yaxes(rangemode="tozero" if rows["margin"].eq(0).all() else "normal", **place)
        figure.update_xaxes(axis if last_row else axis | {"title": None}, zeroline=False, **place)
    return figure


def spectrum_figure(table: pd.DataFrame) -> go.Figure:
    """Bars of `singular_value` by `component`, grey for those not `kept`."""
    table = table.head(max(MAX_ROWS, 2 * table["kept"].sum()))
    colours = [BLUE if kept else GREY for kept in table["kept"]]
    bars = go.Bar(x=table["component"], y=table["singular_value"], marker_color=colours)
    axis = {"title": "Component", "dtick": max(1, len(table) // 10)}
    return _figure([bars], xaxis=axis, yaxis={"title": "Singular value"})


def loadings_figure(table: pd.DataFrame) -> go.Figure:
    """For each `kind`, a heat map of the largest `loading`s by `name` and `component`."""
    kinds = list(table.groupby("kind", sort=False))
    figure = _panels(1, len(kinds), horizontal_spacing=0.25)
    for column, (kind, rows) in enumerate(kinds, start=1):
        wide = rows.pivot_table("loading", "name", "component", sort=False)
        wide = wide.loc[wide.pow(2).sum(axis=1).nlargest(MAX_ROWS).index]
        figure.add_heatmap(
            z=wide, x=wide.columns, coloraxis="coloraxis", name="", row=1, col=column
        )
        figure.update_yaxes(_label_axis(wide.index), row=1, col=column)
        figure.update_xaxes(title=f"Component, by {kind}", dtick=1, row=1, col=column)
    return figure.update_layout(coloraxis={"colorscale": "RdBu", "cmid": 0}, height=460)
