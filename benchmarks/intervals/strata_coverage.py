"""Intervals under `strata`, where sites differ far more than people do; and redraws of one batch.

python -m benchmarks intervals.strata_coverage [coverage] [redraws] [--scale 0.1]
"""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from ax_rho import rho_strategy, top_two_strategy, uniform_strategy
from benchmarks.support.reporting import Bench, show
from integration_tests.helpers import new_client, people, probabilities

EFFECTS = {"A": 0.0, "B": 0.1, "C": 0.15}
STRATEGIES = [uniform_strategy, rho_strategy, top_two_strategy]


def one_run(seed: int) -> list[bool]:
    """Three batches over 30 sites, of about 20 people each. The model is not told of the sites."""
    rng, strategy = np.random.default_rng(seed), STRATEGIES[seed % 3]
    client = new_client(strategy(batches=3, strata=["site"]), status_quo="A", seed=seed)
    level = rng.normal(0, 2, 30)
    for number in range(3):
        site = rng.integers(30, size=600)
        batch = client.get_next_batch(people(number, 600, seed).assign(site=site))
        client.attach_outcomes(batch.assign(y=rng.normal(level[site] + batch["arm"].map(EFFECTS))))
    rows = client.estimate_effects().set_index("arm")
    truth, a = pd.Series(EFFECTS), rows.loc["A"]
    inside = truth.between(rows["difference_low"], rows["difference_high"])
    return [inside["B"], inside["C"], a["ci_low"] <= level.mean() <= a["ci_high"]]


def coverage(bench: Bench) -> None:
    found = np.array(Parallel(bench.args.workers)(map(delayed(one_run), range(bench.count(1000)))))
    by_run = {"differences": found[:, :2].mean(1), "the status quo's mean": found[:, 2]}
    cells = {
        k: f"{100 * v.mean():.1f} ± {100 * v.std() / len(v) ** 0.5:.1f}" for k, v in by_run.items()
    }
    show("Coverage of 95% intervals, %", {f"{len(found)} runs": pd.Series(cells)})


def redraws(bench: Bench) -> None:
    """Eligibility gives people of one site different probabilities."""
    units, drawn = people(0, 60).assign(site=np.arange(60) % 7), []
    for seed in range(bench.count(1000)):
        strategy = uniform_strategy(strata=["site"], eligible={"C": "x"}, control_share=0.2)
        client = new_client(strategy, status_quo="A", seed=seed)
        drawn.append(client.get_next_batch(units)["arm"].to_numpy())
    logged = probabilities(client)
    frequency = (np.array(drawn)[..., None] == logged.columns.to_numpy()).mean(0)
    chance = logged.to_numpy()
    z = (frequency - chance)[chance > 0] / np.sqrt(chance * (1 - chance) / len(drawn))[chance > 0]
    cells = {"sd (1 by chance)": f"{z.std():.2f}", f"largest of {len(z)}": f"{abs(z).max():.2f}"}
    show("Frequencies less the logged probabilities, in standard errors", {"": pd.Series(cells)})


if __name__ == "__main__":
    Bench(__doc__).run(coverage, redraws)
