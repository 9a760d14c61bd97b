"""REAL on the Jester ratings (Goldberg, Roeder, Gupta and Perkins, 2001), through `BatchClient`.

    python -m benchmarks real.jester PATH/jester.csv.gz

Ten jokes' ratings are the features, and the other 90 jokes are the arms.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.datasets import jester
from ax_rho.comparison.problems.problem import OUTCOME, PARAMETER
from ax_rho.comparison.problems.reward_matrix import RewardMatrix
from benchmarks.real.baselines import play
from benchmarks.real.client import ClientPlayer

EARNING_SEEDS, POLICY_SEEDS = 40, 20
TRAINING_RATERS = 5000


def mean_rating(problem: RewardMatrix, seed: int) -> float:
    """The run meets every rater once, so the mean follows from the regret."""
    regret = play(problem, ClientPlayer(problem, seed), seed)[-1]
    return problem.units.means.max(1).mean() - regret / sum(problem.batch_sizes)


def held_out_ratings(table: pd.DataFrame, whole: RewardMatrix, seed: int) -> dict[str, float]:
    shuffled = table.sample(frac=1, random_state=seed)
    training, others = shuffled[:TRAINING_RATERS], shuffled[TRAINING_RATERS:]
    player = ClientPlayer(whole, seed)
    client, raters = player.client, training[whole.features].assign(unit_id=training.index)
    for _ in range(whole.batches):
        batch = client.get_next_batch(raters)
        given = np.arange(len(batch)), player.arms.get_indexer(batch[PARAMETER])
        client.attach_outcomes(batch.assign(**{OUTCOME: training[whole.arms].to_numpy()[given]}))
    advice = player.arms.get_indexer(client.recommend(others[whole.features])[PARAMETER])
    ratings = others[whole.arms].to_numpy()
    policy, single = ratings[np.arange(len(others)), advice].mean(), ratings.mean(0).max()
    return {"policy": policy, "their best single joke": single, "gain": policy - single}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path
    problem = jester(path, with_features=True, batches=20, batch_size=360)
    earned = pd.Series([mean_rating(problem, seed) for seed in range(EARNING_SEEDS)])
    print(f"20 batches of 360: mean rating {earned.mean():.3f} ± {earned.sem():.3f}")
    table = pd.read_csv(path)
    held_out = pd.DataFrame(held_out_ratings(table, problem, s) for s in range(POLICY_SEEDS))
    print("The same 5,000 raters in each of 20 batches, scored on the others:")
    print(held_out.agg(["mean", "sem", "min"]).round(3).to_markdown())


if __name__ == "__main__":
    main()
