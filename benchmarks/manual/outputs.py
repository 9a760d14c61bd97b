"""Rewrites the printed output and the plots that the README and the tutorial show.

python -m benchmarks manual.outputs
"""

import contextlib
import io
import re
import shutil
import tempfile
from pathlib import Path

import pandas as pd
from playwright.sync_api import sync_playwright

from ax_rho.analysis.cards import EffectsCard

ROOT = Path(__file__).parents[2]
CODE_AND_OUTPUT = re.compile(r"^(```python\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.S | re.M)


def refresh(page):
    """Run a page's code, and refill each `text` block that follows some. Returns its names."""
    names = {}

    def run(found):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(found[2], names)
        return found[1] + (f"\n```text\n{printed.getvalue()}```\n" if found[3] else "")

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        page.write_text(CODE_AND_OUTPUT.sub(run, page.read_text("utf-8")), "utf-8")
    return names


def save_plots(figures):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 800, "height": 500})
        for name, figure in figures.items():
            figure.update_layout(width=760, height=300)
            page.set_content(figure.to_html(config={"displayModeBar": False}))
            page.locator(".plot-container .svg-container").screenshot(
                path=ROOT / "docs" / "images" / f"{name}.png"
            )


if __name__ == "__main__":
    pd.set_option("display.width", 120, "display.max_columns", 20)
    refresh(ROOT / "README.md")
    tutorial = refresh(ROOT / "docs" / "tutorial.md")
    effects = EffectsCard().compute(tutorial["client"].experiment).flatten()[0]
    power = tutorial["sizing"].plot("power")
    save_plots({"tutorial_power": power, "tutorial_effects": effects.get_figure()})
