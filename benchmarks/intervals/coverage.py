"""How often the 95% intervals hold after adaptive assignment, beside the naive interval.

    python -m benchmarks intervals.coverage [--runs 200] [--strategies rho] [--scenarios drift]

Every run goes through `BatchClient` with default settings. Figures are percentages, with standard
errors. Our coverage is of the rows marked "ok".
"""

import argparse
from dataclasses import dataclass
from itertools import count

import numpy as np
import pandas as pd

from benchmarks.intervals.coverage_worlds import Counts, percentages
from benchmarks.support.workload import STRATEGIES
from integration_tests.helpers import new_client

COST = [0.0, 1.0, 1.0, 2.0]


@dataclass(frozen=True)
class Scenario:
    """Arm a's mean is `effects[a]`, plus `drift` a batch, plus terms in the features of mean 0."""

    effects: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    n_batches: int = 5
    batch_size: int = 500
    n_features: int = 2
    drift: float = 0.0
    arm_drift: float = 0.0
    arm_slopes: float = 0.0
    kind: str = "normal"
    budget: float | None = None

    @property
    def arm_signs(self) -> np.ndarray:
        """How strongly each arm follows what differs by arm."""
        return np.resize([0.0, 1.0, -1.0, 0.5], len(self.effects))

    def arm_means(self, batch: float) -> np.ndarray:
        return self.effects + (self.drift + self.arm_drift * self.arm_signs) * batch

    def outcomes(self, units: pd.DataFrame, batch: int, arm: np.ndarray, rng) -> np.ndarray:
        x, z, mean = units["x0"].to_numpy(), units["x1"].to_numpy(), self.arm_means(batch)[arm]
        if self.kind == "rate":
            return rng.random(len(arm)) < mean * (1 + 0.5 * np.tanh(x))
        if self.kind == "amount":  # One in ten orders, and the orders' sizes are log-normal.
            orders = rng.random(len(arm)) < 0.1 * (1 + 0.5 * np.tanh(x))
            return 10 * mean * orders * rng.lognormal(-0.5, 1, len(arm))
        if self.kind == "nonlinear":
            mean = mean + np.choose(arm, [(x**2 - 1) / 2, np.sin(2 * x), x * z, np.sign(z) / 2])
        return rng.normal(mean + 0.5 * x + self.arm_slopes * self.arm_signs[arm] * z)


SMALL_EFFECTS = (0.0, 0.0, 0.1, 0.2)
RARE_RATES = (0.015, 0.015, 0.02, 0.03)
SCENARIOS = {
    "equal": Scenario(),
    "drift": Scenario(SMALL_EFFECTS, drift=1.0),
    "rare": Scenario(RARE_RATES, kind="rate", batch_size=2000),
    "few_successes": Scenario(RARE_RATES, kind="rate"),
    "amounts": Scenario((1.0, 1.0, 1.2, 1.4), kind="amount", batch_size=2000),
    "nonlinear": Scenario(SMALL_EFFECTS, kind="nonlinear"),
    "budget": Scenario((0.0, 0.1, 0.2, 0.3), budget=0.6),
    "changing": Scenario(SMALL_EFFECTS, arm_drift=0.1),
    "small_batches": Scenario(SMALL_EFFECTS, n_batches=12, batch_size=100, kind="nonlinear"),
    "low_rank": Scenario(SMALL_EFFECTS * 2, n_features=6, arm_slopes=0.5),
}


def holds(rows: pd.DataFrame, truth: np.ndarray) -> tuple[pd.Series, pd.Series]:
    """For the rows marked "ok", whether the mean's interval holds, and the difference's."""
    rows = rows[rows["status"] == "ok"]
    mean, others = pd.Series(truth[rows["arm"]], rows.index), rows["arm"] > 0
    differences = (mean - truth[0]).between(rows["difference_low"], rows["difference_high"])
    return mean.between(rows["ci_low"], rows["ci_high"]), differences[others]


def one_run(strategy: str, scenario: Scenario, seed: int) -> Counts:
    rng, arms = np.random.default_rng(seed), range(len(scenario.effects))
    features, size = [f"x{i}" for i in range(scenario.n_features)], scenario.batch_size
    prices = pd.DataFrame({"arm": range(4), "cost": COST}) if scenario.budget else None
    client = new_client(
        STRATEGIES[strategy](batches=scenario.n_batches, features=features, arms=prices),
        arms,
        constraints=scenario.budget and [f"cost <= {scenario.budget}"],
        seed=seed,
    )
    always = pd.Series(True, arms)
    for batch in range(scenario.n_batches):
        units = pd.DataFrame(rng.normal(size=(size, len(features))), columns=features)
        given = client.get_next_batch(units.assign(unit_id=size * batch + np.arange(size)))
        outcome = scenario.outcomes(units, batch, given["arm"].to_numpy(), rng)
        client.attach_outcomes(given[["unit_id"]].assign(y=outcome))
        truth = scenario.arm_means(batch / 2)
        look = holds(client.estimate_effects(always_valid=True), truth)[1]
        always[look.index] &= look

    means, differences = holds(client.estimate_effects(), truth)
    winner = client.estimate_winner()
    plain = client.get_log().groupby("arm")["y"].agg(["mean", "sem"]).reindex(arms)
    error = (plain["mean"] - truth) - (plain["mean"] - truth)[0]
    naive = (error.abs() <= 1.96 * np.hypot(plain["sem"], plain["sem"][0]))[1:]
    checked = {
        "means": means,
        "differences": differences,
        "naive": naive,
        "all looks": always[1:],
        "winner": holds(winner.to_frame().T.infer_objects(), truth)[0],
    }
    found = {name: (held.sum(), len(held)) for name, held in checked.items()}
    return found | {"ok": (len(means), len(arms))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--strategies", nargs="+", default=list(STRATEGIES), choices=STRATEGIES)
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    options = parser.parse_args()
    rows, seeds = [], count(options.first)
    for strategy in options.strategies:
        runs = {
            name: [one_run(strategy, SCENARIOS[name], next(seeds)) for _ in range(options.runs)]
            for name in options.scenarios
        }
        runs["all"] = [run for found in runs.values() for run in found]
        rows += [{"strategy": strategy, "case": name} | percentages(runs[name]) for name in runs]
    print(pd.DataFrame(rows).to_markdown(index=False))


if __name__ == "__main__":
    main()
