from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ax_rho.comparison.problems import datasets

DATA = Path(__file__).parents[4] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"The real data is not at {DATA}")


def true_means(problem):
    population = problem.world(np.random.default_rng(0)).population
    return dict(zip(problem.arms, np.average(population.means, 0, population.weights), strict=True))


def test_asos_totals_are_differenced(tmp_path):
    totals = {
        "time_since_start": [2, 1],
        "count_c": [200, 100],
        "count_t": [100, 50],
        "mean_c": [0.2, 0.1],
        "mean_t": [0.4, 0.2],
    }
    fixed = {"experiment_id": "e", "variant_id": 1, "metric_id": 1}
    table = pd.DataFrame(totals | fixed | {"variance_c": 4.0, "variance_t": 9.0})
    table.to_csv(tmp_path / "asos.csv")
    problem = datasets.asos(tmp_path / "asos.csv", batches=2)
    np.testing.assert_allclose(problem.means, [[[0.1, 0.2], [0.3, 0.6]]])
    np.testing.assert_allclose(problem.sds, [[[2, 3], [2, 3]]])


def test_upworthy_leaves_out_doubtful_weeks_and_small_tests(tmp_path):
    tests = {
        "clickability_test_id": list("aabbc"),
        "test_week": [201440] * 2 + [201340] * 2 + [201501],
    }
    pd.DataFrame(tests | {"impressions": 100, "clicks": range(1, 6)}).to_csv(tmp_path / "u.csv")
    problem = datasets.upworthy(tmp_path / "u.csv", n_arms=2, batches=1)
    assert problem.means.tolist() == [[[0.01, 0.02]]]


@needs_data
@pytest.mark.parametrize("features", [[], ["recency", "channel"]])
def test_hillstrom_has_its_known_visit_rates(features):
    rates = true_means(datasets.hillstrom(DATA / "hillstrom.csv.gz", features=features))
    known = {"Mens E-Mail": 0.183, "No E-Mail": 0.106, "Womens E-Mail": 0.151}
    assert rates == pytest.approx(known, abs=0.001)


@needs_data
def test_the_other_files_load():
    assert max(true_means(datasets.jester(DATA / "jester.csv.gz")).values()) == pytest.approx(
        3.93, abs=0.005
    )
    weeks = datasets.pennsylvania(DATA / "penn_jae.dat")
    assert weeks.minimize and weeks.cells.means.shape == (4, 7)
    assert datasets.phone_calls(DATA / "phone_calls.csv").cells.means.shape == (17, 6)
