"""The examples run, and reach the answer that is built into their data."""

import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HILLSTROM = ROOT.parent / "shared" / "data" / "hillstrom.csv.gz"


@pytest.fixture
def output_of(monkeypatch, tmp_path, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.delitem(sys.modules, "simulated", raising=False)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "name", ["orchestrator", "per_arm_loop", "stock_client", "guardrail", "new_allocator"]
)
def test_the_simulated_examples_find_the_best_email(output_of, name):
    assert output_of(name).endswith("Best single arm: B\n")


def test_the_gaussian_process_finds_the_middle_aged(output_of):
    assert output_of("gaussian_process").endswith("none, coupon, none\n")


def test_the_weekly_cycle_finds_the_weekend(output_of):
    assert "By day: BBBBBCC" in output_of("weekly_cycle")


def test_ax_benchmark_beats_a_blind_pick(output_of):
    assert float(output_of("ax_benchmark_loop").split()[-1]) < 14.5


def test_the_demo_picks_an_incentive_and_writes_its_report(output_of, tmp_path):
    assert "Best single arm: large" in output_of("demo")
    assert "Thornton incentives" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not HILLSTROM.exists(), reason=f"no {HILLSTROM.name} beside the checkout")
@pytest.mark.parametrize(("options", "best"), [([], "mens"), (["--budget", "0.05"], "none")])
def test_hillstrom(output_of, options, best):
    assert output_of("hillstrom", str(HILLSTROM), *options).endswith(f"Best single arm: {best}\n")


@pytest.mark.skipif(not HILLSTROM.exists(), reason="no data beside the checkout")
def test_the_matching_grant_works_in_red_states(output_of):
    *_, blue, red = output_of(
        "matching_grant", str(HILLSTROM.parent / "charitable.csv.gz")
    ).splitlines()
    assert (blue.split()[:2], red.split()[:2]) == (["0", "0.001"], ["1", "0.009"])


def test_the_many_arms_example_finds_its_three_tastes(output_of):
    assert "Fitted rank: 3" in output_of("many_arms")
