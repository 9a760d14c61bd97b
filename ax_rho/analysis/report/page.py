"""Analysis cards as one HTML page that needs no network."""

import html
import json
from collections.abc import Iterable
from functools import partial

import pandas as pd
import plotly.io
from ax.analysis.healthcheck.healthcheck_analysis import HealthcheckAnalysisCard
from ax.analysis.plotly.plotly_analysis import PlotlyAnalysisCard
from ax.core.analysis_card import (
    AnalysisCard,
    AnalysisCardBase,
    ErrorAnalysisCard,
    NotApplicableStateAnalysisCard,
)
from plotly.offline import get_plotlyjs

from ax_rho.analysis.report.formats import Look, percent, plain
from ax_rho.data.tables.samples import FEWEST_PEOPLE

DECISION_CARD = "DecisionCard"
# Browsers slow to a crawl on longer tables. The card's own `df` keeps every row.
MAX_TABLE_ROWS = 2000
PLOT_CONFIG = {"displayModeBar": False, "responsive": True}
NO_NETWORK = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
)
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 58em; margin: 1.2em auto;
  padding: 0 1em; overflow-wrap: break-word; }
h1 { font-size: 1.1em; color: #666; margin: 0; } h2 { font-size: 1.15em; margin: 0.8em 0 0; }
section { border: 1px solid #ddd; border-radius: 6px; margin: 0.8em 0; padding: 0 1.2em 0.8em; }
p { margin: 0.3em 0; } summary { cursor: pointer; } section > details > summary { color: #36a; }
.decision { background: #f3f7fc; border-color: #36a; } .decision h2 { font-size: 1.45em; }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: 0.35em 1.2em;
  margin: 0.6em 0 0.2em; } dt { font-weight: bold; color: #36a; } dd { margin: 0; }
.line { border-bottom: 1px solid #eee; padding: 0.35em 1.2em; margin: 0; }
.line h2 { display: inline; font-size: 1em; margin-right: 0.4em; }
.table { max-height: 28em; overflow: auto; }
table { border-collapse: collapse; font-size: 0.85em; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #eee; padding: 0.2em 0.7em; text-align: right;
  white-space: nowrap; }
th { background: #f6f6f6; position: sticky; top: 0; }
.status { border-radius: 4px; color: white; font-size: 0.75em; padding: 0.15em 0.5em; }
.PASS { background: #274; } .FAIL { background: #c31; } .WARNING { background: #a60; }
.INFO { background: #36a; }
"""


def render_report(title: str, cards: Iterable[AnalysisCardBase]) -> str:
    """The page: each card's heading, finding, plot and table. Plotly's script is inlined."""
    sections = "\n".join(_section(card) for group in cards for card in group.flatten())
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{NO_NETWORK}">\n'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">\n'
        f"<title>{html.escape(title)}</title><style>{STYLE}</style>\n"
        f"<script>{get_plotlyjs()}</script></head>\n"
        f"<body><h1>{html.escape(title)}</h1>\n{sections}</body></html>\n"
    )


def _section(card: AnalysisCard) -> str:
    heading, finding, plot = _text(card.title), _text(card.subtitle), ""
    one_line = card.df.empty or Look.of(card.df).folded
    if isinstance(card, PlotlyAnalysisCard):
        options = {"include_plotlyjs": False, "full_html": False, "validate": False}
        plot, one_line = plotly.io.to_html(json.loads(card.blob), PLOT_CONFIG, **options), False
    elif isinstance(card, HealthcheckAnalysisCard):
        status = card.get_status().name
        heading += f' <span class="status {status}">{status}</span>'
        one_line = card.is_passing()
    elif isinstance(card, NotApplicableStateAnalysisCard):
        finding = _text(card.blob)
    elif isinstance(card, ErrorAnalysisCard):  # Its message and traceback may quote a row.
        return f'<div class="line"><h2>{heading}</h2> This part could not be made.</div>'
    elif card.name == DECISION_CARD and "finding" in card.df:
        return _opening(card)
    label, table = _table(card.df)
    if one_line:
        line = f"<h2>{heading}</h2> {finding}"
        if not table:
            return f'<div class="line">{line}</div>'
        return f'<details class="line"><summary>{line}</summary>{table}</details>'
    if table:
        table = f"<details{'' if plot else ' open'}><summary>{label}</summary>{table}</details>"
    return f"<section><h2>{heading}</h2><p>{finding}</p>{plot}{table}</section>"


def _opening(card: AnalysisCard) -> str:
    rows = "".join(
        f"<dt>{html.escape(topic)}</dt><dd>{html.escape(finding)}</dd>"
        for topic, finding in zip(card.df["topic"], card.df["finding"], strict=True)
    )
    return f'<section class="decision"><h2>{_text(card.subtitle)}</h2><dl>{rows}</dl></section>'


def _text(markup: str) -> str:
    """Ax shows titles as HTML, so ours come escaped and others' may not. Both end up as text."""
    return html.escape(html.unescape(markup))


def _table(table: pd.DataFrame) -> tuple[str, str]:
    """What to call the table, and its markup; none if it is empty."""
    if table.empty:
        return "", ""
    look = Look.of(table)
    shown = table.head(MAX_TABLE_ROWS).drop(columns=list(look.hidden), errors="ignore")
    shown.attrs = {}  # pandas would copy them for every column
    if {"n_units", "mean"} <= set(shown):  # A mean of a few people's outcomes nearly tells each.
        shown.loc[shown["n_units"] < FEWEST_PEOPLE, shown.select_dtypes(float).columns] = None
    if "metric_name" in shown:
        shown["metric_name"] = shown["metric_name"].map(lambda name: look.names.get(name, name))
    shown = shown.assign(
        **{c: shown[c].map(percent, na_action="ignore") for c in look.percentages if c in shown}
    )
    label = "Table" if len(shown) == len(table) else f"First {len(shown):,} of {len(table):,} rows"
    body = shown.to_html(index=False, border=0, na_rep="", float_format=partial(plain, digits=4))
    return label, f'<div class="table">{body}</div>'
