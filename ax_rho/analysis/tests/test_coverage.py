from dataclasses import replace

import numpy as np
from scipy import stats

from benchmarks.intervals.coverage import SCENARIOS, one_run


def test_intervals_hold_where_plain_ones_do_not():
    scenario = replace(SCENARIOS["drift"], n_batches=3, batch_size=400)
    runs = [one_run(("rho", "top_two")[seed % 2], scenario, seed) for seed in range(20)]
    held, out_of = ({k: sum(run[k][i] for run in runs) for k in runs[0]} for i in range(2))
    for name in ("means", "differences", "all looks", "winner"):
        # A run's intervals may all miss together, so the bound is that of 20 draws.
        assert held[name] / out_of[name] >= stats.binom.ppf(0.01, 20, 0.95) / 20
    assert held["ok"] > 0.75 * out_of["ok"]
    assert np.divide(held["naive"], out_of["naive"]) < 0.7
