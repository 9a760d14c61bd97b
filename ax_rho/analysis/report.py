"""Analysis cards as one HTML page that needs no network."""

import html
from collections.abc import Iterable

import pandas as pd
from ax.analysis.healthcheck.healthcheck_analysis import HealthcheckAnalysisCard
from ax.analysis.plotly.plotly_analysis import PlotlyAnalysisCard
from ax.core.analysis_card import AnalysisCard, AnalysisCardBase, NotApplicableStateAnalysisCard
from plotly.offline import get_plotlyjs

from ax_rho.analysis.wording import format_number

# Browsers slow to a crawl on longer tables. The card's own `df` keeps every row.
MAX_TABLE_ROWS = 2000
PLOT_CONFIG = {"displayModeBar": False, "responsive": True}
NO_NETWORK = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
)
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 60em; margin: 2em auto; }
section { border: 1px solid #ddd; border-radius: 6px; margin: 1.2em; padding: 0 1.2em 1em; }
h1 { margin: 0 0.6em; } h2 { font-size: 1.15em; margin-bottom: 0; } p { margin-top: 0.3em; }
summary { color: #36a; cursor: pointer; } .table { max-height: 28em; overflow: auto; }
table { border-collapse: collapse; font-size: 0.85em; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #eee; padding: 0.2em 0.7em; text-align: right; }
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
    heading, finding, plot, unfolded = _text(card.title), _text(card.subtitle), "", True
    if isinstance(card, PlotlyAnalysisCard):
        plot = card.get_figure().to_html(PLOT_CONFIG, include_plotlyjs=False, full_html=False)
        unfolded = False
    elif isinstance(card, HealthcheckAnalysisCard):
        status = card.get_status().name
        heading += f' <span class="status {status}">{status}</span>'
        unfolded = not card.is_passing()
    elif isinstance(card, NotApplicableStateAnalysisCard):
        finding = _text(card.blob)
    return f"<section><h2>{heading}</h2><p>{finding}</p>{plot}{_table(card.df, unfolded)}</section>"


def _text(markup: str) -> str:
    """Ax shows titles as HTML, so ours come escaped and others' may not. Both end up as text."""
    return html.escape(html.unescape(markup))


def _table(table: pd.DataFrame, unfolded: bool) -> str:
    if table.empty:
        return ""
    shown = table.head(MAX_TABLE_ROWS)
    label = "Table" if len(shown) == len(table) else f"First {len(shown):,} of {len(table):,} rows"
    body = shown.to_html(index=False, border=0, na_rep="", float_format=format_number)
    opened = " open" if unfolded else ""
    return f'<details{opened}><summary>{label}</summary><div class="table">{body}</div></details>'
