import csv
import shutil

import numpy as np
import pandas as pd
import pytest

from ax_rho import InputError, real_strategy, uniform_strategy
from ax_rho.analysis.cards import EffectsCard
from integration_tests.helpers import by_arm, leaves, new_client, outcomes_for, people, run

ARMS = ["</script><img src=x onerror=alert(1)>", "<b>5% off</b> & $9$ %{x}", "=1+1", "007"]
REGIONS = {"north": "<i>nörth</i>", "south": "@SUM(A1)", "west": "-west"}
METRIC = "<u>visits</u>"
QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def client():
    strategy = real_strategy(features=["region", "age"], floor=0.5, capacity={ARMS[0]: 400})
    client = new_client(strategy, ARMS, name="<h1>Test</h1>")
    client.configure_tracking_metrics([METRIC])

    def outcome(rows, rng):
        suited = (rows["region"] == REGIONS["north"]) == (rows["arm"] == ARMS[0])
        return 2 * suited + rng.normal(size=len(rows))

    for number in range(3):
        units = people(number, 400).replace({"region": REGIONS})
        batch = client.get_next_batch(units)
        client.attach_outcomes(outcomes_for(units, batch, **{"y": outcome, METRIC: by_arm()}))
    return client


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_report_opens_offline_and_names_stay_text(client, tmp_path):
    from playwright.sync_api import sync_playwright

    path, problems, requests = tmp_path / "report.html", [], []
    client.write_report(path)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET_BROWSER
        )
        page = browser.new_page(offline=True)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_function(
            "[...document.querySelectorAll('.plotly-graph-div')]"
            ".every(plot => plot.querySelector('.xtick'))"
        )
        n_plots = page.locator(".plotly-graph-div").count()
        headings = page.locator("h1, h2").all_text_contents()
        labels = page.locator(".ytick, .legendtext").all_text_contents()
        cells = page.locator("td").all_text_contents()
        injected = page.locator("body img, body b, body i, body u").count()
        browser.close()
    assert (problems, requests, injected) == ([], [path.as_uri()], 0)
    assert n_plots == 10
    assert {"<h1>Test</h1>: results", f"Effects on {METRIC}"} <= set(headings)
    assert {*ARMS[1:], f"region = {REGIONS['north']}"} <= set(labels)
    assert set(ARMS) <= set(cells)


def test_names_stay_text_in_a_notebook(client):
    for card in leaves(client.compute_analyses([EffectsCard()], display=False)):
        markup = card._to_html(depth=0)
        assert METRIC not in markup
        assert "<img" not in markup


def test_the_log_holds_what_was_assigned(client, tmp_path):
    log, assigned = client.get_log(), client.get_assignments()
    columns = ["unit_id", "trial_index", "region", "age", "arm_name", "arm", "propensity"]
    assert list(log) == [*columns, "y", METRIC]
    pd.testing.assert_frame_equal(log[list(assigned)], assigned, check_dtype=False)
    client.export_log(tmp_path / "log.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "log.parquet"), log)


def test_no_text_in_the_csv_is_a_formula(client, tmp_path):
    client.export_log(tmp_path / "log.csv")
    with open(tmp_path / "log.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    table = pd.DataFrame(rows, columns=header)
    assert set(table["arm"]) == {*ARMS[:2], "'=1+1", "007"}
    assert set(table["region"]) == {"<i>nörth</i>", "'@SUM(A1)", "'-west"}
    np.testing.assert_array_equal(table["y"], client.get_log()["y"])
    with pytest.raises(InputError, match=r"\.csv or \.parquet"):
        client.export_log(tmp_path / "log.xlsx")


def test_batches_with_different_columns_make_one_log(tmp_path):
    client = new_client(uniform_strategy())
    run(client, 1, 10, y=by_arm())
    later = people(1, 10).assign(unit_id=list("abcdefghij"), adult=True)
    client.get_next_batch(later.astype({"region": "category"}), keep=["region", "x", "adult"])
    client.export_log(tmp_path / "log.parquet")
    log = pd.read_parquet(tmp_path / "log.parquet")
    assert log["unit_id"].tolist() == [*"0123456789", *"abcdefghij"]
    assert log[["region", "x", "adult", "y"]].isna().sum().tolist() == [10] * 4
