"""The same 2,000 people in each of six batches: what carries over, and what it costs to ask.

    python -m benchmarks intervals.returning [--runs 100] [--first 0] [worlds...]

A rate of 20% is moved by this time's arm and by last time's. Every run goes through `BatchClient`,
under each strategy in turn. Figures are percentages, with standard errors:

    shown     runs whose note says that last time's arm carries over
    right     runs that recommend the arm that is best to keep to; "plain" is the same for plain
              means of an even split
    wrong     runs in which another arm stands out
    covered   intervals of differences, in rows marked "ok", that hold the effect over the run
"""

import argparse

import numpy as np
import pandas as pd

from benchmarks.intervals.coverage_worlds import Counts, percentages
from benchmarks.support.workload import STRATEGIES
from integration_tests.helpers import new_client

BATCHES, SIZE = 6, 2000
NOW = np.array([0.0, 0.05, 0.02])
# What is added to the rate, by last time's arm (rows) and this time's (columns).
WORLDS = {
    "nothing": np.zeros((3, 3)),
    "borrowed": np.outer([0, -0.10, 0], np.ones(3)),
    "slight": np.outer([0, -0.02, 0], np.ones(3)),
    "lasting": np.outer([0, 0, 0.08], np.ones(3)),
    "wears off": np.diag([0, -0.10, 0]),
}


def one_run(carried: np.ndarray, seed: int) -> Counts:
    rng, strategy = np.random.default_rng(seed), list(STRATEGIES.values())[seed % len(STRATEGIES)]
    client = new_client(strategy(batches=BATCHES), range(3), status_quo=0, seed=seed)
    people, own = pd.DataFrame({"unit_id": range(SIZE)}), rng.uniform(0.1, 0.3, SIZE)

    def outcomes(last: np.ndarray | None, arm: np.ndarray) -> np.ndarray:
        return rng.random(SIZE) < own + NOW[arm] + (0 if last is None else carried[last, arm])

    last = last_even = None
    even = []
    for _ in range(BATCHES):
        batch = client.get_next_batch(people)
        arm, even_arm = batch["arm"].to_numpy(), rng.integers(3, size=SIZE)
        client.attach_outcomes(batch.assign(y=outcomes(last, arm)))
        even.append(pd.Series(outcomes(last_even, even_arm), even_arm))
        last, last_even = arm, even_arm
    truth = NOW + carried.diagonal() * (1 - 1 / BATCHES)
    table, winner = client.estimate_effects().set_index("arm"), client.estimate_winner()
    rows = table[table["status"] == "ok"].drop(0, errors="ignore")
    covered = pd.Series(truth)[rows.index].between(rows["difference_low"], rows["difference_high"])
    return {
        "shown": ("carries over" in table["note"][0], 1),
        "right": (client.recommend(people[:1])["arm"][0] == truth.argmax(), 1),
        "plain": (pd.concat(even).groupby(level=0).mean().idxmax() == truth.argmax(), 1),
        "wrong": (winner["stands_out"] and winner["arm"] != truth.argmax(), 1),
        "covered": (covered.sum(), len(covered)),
        "ok": (len(covered), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=list(WORLDS))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.runs)
    rows = {w: percentages([one_run(WORLDS[w], seed) for seed in seeds]) for w in options.worlds}
    print(pd.DataFrame(rows).T.to_markdown())


if __name__ == "__main__":
    main()
