import numpy as np
import pandas as pd
import pytest
from ax.benchmark.benchmark import benchmark_replication

from ax_rho import rho_strategy
from ax_rho.comparison import ax_rivals, benchmark_method, benchmark_problem
from ax_rho.comparison.problems import Personalization, Replay, TimeSeries


def test_trials_carry_the_drift_and_the_noise_of_their_share():
    series = TimeSeries([[1, 2], [11, 12]], noise_sd=[0.1, 0.2], batch_size=[200, 800])
    method = benchmark_method(ax_rivals(2)["factorial"], n_arms=2)
    data = benchmark_replication(benchmark_problem(series), method, 0).experiment.lookup_data().df
    data = data.sort_values(["trial_index", "arm_name"])
    np.testing.assert_allclose(data["sem"], [0.01, 0.02, 0.005, 0.01])
    np.testing.assert_allclose(data["mean"], [1, 2, 11, 12], atol=0.08)


def test_rho_gets_full_marks_on_a_clear_replay():
    table = pd.DataFrame({"arm": list("abc") * 100, "y": np.tile([5, 0, 7], 100)})
    table["y"] += np.random.default_rng(0).normal(size=300)
    replay = Replay(table, arm="arm", outcome="y", minimize=True, batches=2, batch_size=30)
    method = benchmark_method(rho_strategy(batches=2), n_arms=3)
    result = benchmark_replication(benchmark_problem(replay), method, seed=0)
    assert result.score_trace[-1] == pytest.approx(100)


def test_features_are_refused():
    with pytest.raises(ValueError, match="has features or limits"):
        benchmark_problem(Personalization())
