"""Continuous problems in `compare`."""

import numpy as np
import pytest

from ax_rho import InputError, rho_strategy
from ax_rho.comparison import EvenSplit, ax_rivals, compare
from ax_rho.comparison.problems import Landscape


def test_the_top_is_the_published_one():
    terrain = Landscape("hartmann6").terrain(np.random.default_rng(0))
    published = np.array([[0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]])
    assert terrain.top == pytest.approx(terrain.objective(published)[0], rel=1e-5)


def test_the_best_point_keeps_the_guardrail_and_no_point_that_does_is_better():
    rng = np.random.default_rng(0)
    terrain, points = Landscape(dimensions=2, guardrail=True).terrain(rng), rng.random((50_000, 2))
    found = terrain.objective(points)[terrain.room(points) >= 0].max()
    assert found <= terrain.best < found + 0.05


def test_axs_strategies_run_beside_ours():
    problem = Landscape("branin", batches=2, arms=2, noise=0.01)
    strategies = ax_rivals(problem) | {"rho": rho_strategy(batches=2)}
    runs = compare(problem, strategies, 1, workers=1, progress=False).runs
    assert runs["strategy"].tolist() == ["sobol", "botorch", "rho"]
    assert runs["regret"].between(0, 600).all()  # The lowest point is 570% below the top.
    with pytest.raises(InputError, match="no units"):
        compare(problem, {"plain": EvenSplit()}, 1)
