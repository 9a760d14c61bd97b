"""REAL's regret when each of its two hand-set constants is moved, across sizes and noise.

python -m benchmarks real.constants [--scale 0.5]
"""

from unittest.mock import patch

import numpy as np
import pandas as pd

from ax_rho.allocators import real_sampling
from ax_rho.comparison.problems.low_rank import LowRank
from benchmarks.real.baselines import play
from benchmarks.real.client import ClientPlayer
from benchmarks.support.reporting import Bench, show

# Arms, features, batches and their size. Only the last has more arms than REAL opens.
SIZES = ((30, 20, 15, 200), (80, 40, 30, 150), (600, 12, 12, 600))
MOVES = {"SPREAD_GROWTH": (2 / 3, 3 / 2), "ROOT_FACTOR": (1 / 2, 2)}


def regrets(problem: LowRank, n_seeds: int) -> np.ndarray:
    return np.array([play(problem, ClientPlayer(problem, s), s)[-1] for s in range(n_seeds)])


def moved(bench: Bench) -> None:
    rows, n_seeds = {}, bench.count(8)
    for n_arms, n_features, batches, size in SIZES:
        for noise_variance in (0.25, 9.0):
            problem = LowRank(
                n_arms=n_arms,
                n_features=n_features,
                noise_variance=noise_variance,
                batches=batches,
                batch_size=size,
            )
            default = regrets(problem, n_seeds)
            row = {"regret": f"{default.mean():,.0f}"}
            for name in list(MOVES)[: 1 + (n_arms > 100)]:
                for factor in MOVES[name]:
                    with patch.object(real_sampling, name, factor * getattr(real_sampling, name)):
                        more = pd.Series(regrets(problem, n_seeds) - default) / default.mean()
                    row[f"{name} x {factor:.2f}"] = f"{more.mean():+.0%} ± {more.sem():.0%}"
            rows[f"{n_arms} by {n_features}, noise {noise_variance}"] = pd.Series(row)
    show(f"Cumulative regret, and its change on the same {n_seeds} seeds", rows)


if __name__ == "__main__":
    Bench(__doc__).run(moved)
