"""The default model beside the linear one, with heavy tails and with effects that change.

python -m benchmarks models.model_quality [heavy_tails] [change] [no_change]
"""

import numpy as np
import pandas as pd

from ax_rho import real_strategy, rho_strategy, top_two_strategy
from ax_rho.comparison import EvenSplit, replicate
from ax_rho.comparison.ax_path import client_for
from ax_rho.comparison.problems import TimeSeries
from ax_rho.comparison.problems.problem import OUTCOME, PARAMETER
from benchmarks.support.reporting import Bench, show
from benchmarks.support.workload import quiet

MODELS = ("default", "linear")


def rates(by_batch, batch_size):
    return TimeSeries(by_batch, batch_size=batch_size, arms=list("ABCD"[: len(by_batch[0])]))


class Revenue(TimeSeries):
    """Log-normal orders of mean `size`, and a share `large` of large ones. D earns most."""

    by_totals = False

    def __init__(self, sigma, buying=0.05, size=1.0, large=0.0, large_size=40.0):
        shape = [np.broadcast_to(value, 4) for value in (buying, size, large)]
        self.law, self.sigma, self.large_size = np.array(shape), sigma, large_size
        means = self.law[0] * self.law[1] + self.law[2] * large_size
        super().__init__([means] * 4, batch_size=3000, noise_sd=1, arms=list("ABCD"))

    def world(self, rng):
        world = super().world(rng)

        def observe(arms):
            (buying, size, large), chance = self.law[:, arms], rng.random(len(arms))
            order = (chance < buying) * size + (chance > 1 - large) * self.large_size
            return order * rng.lognormal(-(self.sigma**2) / 2, self.sigma, len(arms))

        world.observe = observe
        return world


def text(values, digits=0):
    values = 100 * pd.Series(values, dtype=float)
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"


def heavy_tails(bench):
    worlds = {
        "D has more buyers": Revenue(1.8, buying=[0.05, 0.05, 0.05, 0.07]),
        "D's orders are all larger": Revenue(1.5, size=[1, 1, 1, 1.4]),
        "D has fewer and larger": Revenue(1.2, [0.05, 0.05, 0.05, 0.04], [1, 1, 1, 1.7]),
        "only D has large orders": Revenue(0.7, large=[0, 0, 0, 0.0015]),
        "D has more large orders": Revenue(0.7, large=[0.001, 0.001, 0.001, 0.0025]),
    }
    strategies = {f"RHO, {model}": rho_strategy(batches=4, model=model) for model in MODELS}
    strategies["even split, plain means"] = EvenSplit()
    rows, runs = {}, range(bench.count(200))
    for name, problem in worlds.items():
        right = {
            label: text([replicate(problem, strategy, run).picked_arm == "D" for run in runs])
            for label, strategy in strategies.items()
        }
        rows[name] = pd.Series(right)
    show(f"The right arm, in percent of {len(runs)} runs of four batches of 3,000", rows)


def earners(batches, **options):
    return {
        "Thompson": top_two_strategy(coin=1, **options),
        "RHO, earn=1": rho_strategy(batches=batches, earn=1, **options),
        "REAL": real_strategy(batches=batches, **options),
    }


def winner_after(problem, strategy, seed):
    """`estimate_winner` after a run of the problem's rates."""
    client, rng = client_for(problem, strategy, seed), np.random.default_rng(seed)
    world = problem.world(rng)
    for number, size in enumerate(problem.batch_sizes):
        means = world.next_batch().means[0]
        batch = client.get_next_batch(pd.DataFrame({"unit_id": number * size + np.arange(size)}))
        rate = means[pd.Index(problem.arms).get_indexer(batch[PARAMETER])]
        client.attach_outcomes(batch.assign(**{OUTCOME: rng.random(size) < rate}))
    return client.estimate_winner()


def change(bench):
    worlds = {
        "A and B swap": [0.1, 0.15, 0.1],
        "B rises past a steady A": [0.15, 0.2, 0.1],
        "nothing changes": [0.15, 0.1, 0.1],
    }
    rows, runs = {}, range(bench.count(24))
    for name, after in worlds.items():
        problem, row = rates([[0.15, 0.1, 0.1]] * 8 + [after] * 12, 2000), {}
        for label, strategy in earners(20).items():
            found = pd.DataFrame([winner_after(problem, strategy, run) for run in runs])
            right, sure = found[PARAMETER] == "ABC"[np.argmax(after)], found["stands_out"]
            row[label] = " / ".join(map(text, (right, right & sure, ~right & sure)))
        rows[name] = pd.Series(row)
    show(
        f"Winners that are right / right and stand out / wrong and stand out; {len(runs)} runs",
        rows,
    )


def no_change(bench):
    season = 0.05 + 0.1 * np.sin(np.arange(25) / 5)[:, None]
    worlds = {
        "a clear leader": np.tile([0.15, 0.1, 0.1], (25, 1)),
        "close arms": np.tile([0.11, 0.1, 0.095, 0.09], (25, 1)),
        "rare events": np.tile([0.015, 0.01, 0.012, 0.008], (25, 1)),
        "a season that all share": season + np.array([0.15, 0.1, 0.12]),
    }
    rows = {}
    for name, means in worlds.items():
        problem, row = rates(means, 2000), {}
        for label in earners(25):
            strategies = {model: earners(25, model=model)[label] for model in MODELS}
            runs = bench.compare(problem, strategies, 128).runs
            regret = runs.groupby("strategy")["cumulative_regret"]
            default, linear = (regret.get_group(model).to_numpy() for model in MODELS)
            even = 2000 * (means.max(1) - means.mean(1)).sum()
            row[label] = text((default - linear) / (even - linear.mean()), 1)
        rows[name] = pd.Series(row)
    show(
        f"Percent lost of the gain over an even split in 25 batches; {bench.count(128)} runs", rows
    )


if __name__ == "__main__":
    quiet()
    Bench(__doc__).run(heavy_tails, change, no_change)
