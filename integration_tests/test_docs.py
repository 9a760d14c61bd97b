"""Every `python` block of the manual runs, page by page, and prints what the page shows."""

import re

import pytest

from benchmarks.manual.blocks import CODE_AND_OUTPUT, PAGES, alike, outputs_in, run

WITH_CODE = [page for page in PAGES if CODE_AND_OUTPUT.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refilled, names = run(page)
    assert any("ax_rho" in str(getattr(value, "__module__", "")) for value in names.values())
    for shown, printed in zip(*map(outputs_in, [page.read_text("utf-8"), refilled]), strict=True):
        advice = "If that is right, run `python -m benchmarks manual.outputs`."
        assert alike(shown, printed), f"The page shows\n{shown}but this prints\n{printed}{advice}"


@pytest.mark.parametrize(
    ("printed", "is_alike"),
    [
        ("long   0.124  55% of 12,001\ntrial 2 -0.000", True),
        ("long 0.125 54% of 12,000\ntrial 2 0.000", False),
        ("long 0.123 54% of 12,000\ntrial 3 0.000", False),
        ("short 0.123 54% of 12,000\ntrial 2 0.000", False),
        ("long 0.123 54% of 12,000", False),
    ],
)
def test_only_last_digits_and_padding_may_differ(printed, is_alike):
    assert alike("long 0.123 54% of 12,000\ntrial 2 0.000", printed) == is_alike


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
