import pytest

from benchmarks.intervals.coverage import study
from benchmarks.intervals.coverage_runs import SCENARIOS


@pytest.mark.parametrize(("strategy", "scenario"), [("top_two", "drift"), ("real", "equal")])
def test_intervals_hold_where_plain_ones_do_not(strategy, scenario):
    runs = study(strategy, SCENARIOS[scenario], runs=160, seed=1)
    figures = {name: float(values.nanmean()) for name, values in runs.items()}
    assert figures["means"] == pytest.approx(0.95, abs=0.04)
    assert figures["differences"] > 0.91
    assert (figures["not ok"] > 0.5) == (strategy == "real")  # It drops arms early.
    assert figures["naive differences"] < 0.7
    assert figures["all looks"] >= 0.95
    assert figures["personalise"] <= 0.05
