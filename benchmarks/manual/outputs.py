"""Rewrites the printed output and the pictures that the manual shows.

python -m benchmarks manual.outputs [page.md ...]
"""

import contextlib
import shutil
import sys
import tempfile

from playwright.sync_api import sync_playwright

from ax_rho.analysis.cards import EffectsCard
from benchmarks.manual.blocks import PAGES, ROOT, outputs_in, run


def tutorial_pictures(names, browser_page):
    effects = EffectsCard().compute(names["client"].experiment).flatten()[0]
    figures = {"power": names["sizing"].plot("power"), "effects": effects.get_figure()}
    for name, figure in figures.items():
        figure.update_layout(width=760, height=300)
        browser_page.set_content(figure.to_html(config={"displayModeBar": False}))
        plot = browser_page.locator(".plot-container .svg-container")
        plot.screenshot(path=ROOT / "docs" / "images" / f"tutorial_{name}.png")


def report_picture(names, browser_page):
    with open("report.html", encoding="utf-8") as file:
        browser_page.set_content(file.read())
    browser_page.locator(".decision").screenshot(path=ROOT / "docs" / "images" / "report.png")


PICTURES = {"tutorial.md": tutorial_pictures, "report.md": report_picture}


def refresh(page):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        text, names = run(page)
        page.write_text(text, "utf-8")
        if page.name in PICTURES:
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                PICTURES[page.name](names, browser.new_page(viewport={"width": 960, "height": 600}))


if __name__ == "__main__":
    for page in PAGES:
        shows_any = page.name in PICTURES or outputs_in(page.read_text("utf-8"))
        if shows_any and page.name in (sys.argv[1:] or [page.name]):
            refresh(page)
