"""Coverage of lifts, ratios and factor effects, and false alarms, after adaptive assignment.

    python -m benchmarks intervals.coverage_lifts [--runs 1000] [--strategies rho] [--worlds equal]

Every run goes through `BatchClient` with default settings. In "shop", a 2 x 3 factorial moves how
often people order and how much an order is worth, which also depend on age in a way that is not
linear. In "equal", 12 arms share one conversion rate. Figures are percentages of the rows marked
"ok", or of runs for the alarms, with standard errors.
"""

import argparse

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient
from benchmarks.intervals.coverage_worlds import Counts, percentages
from benchmarks.support.workload import STRATEGIES

BATCHES, BATCH_SIZE = 4, 1500
SHOP = pd.DataFrame(
    {
        "size": ["small"] * 3 + ["large"] * 3,
        "tone": ["plain", "warm", "urgent"] * 2,
        "orders": [0.50, 0.55, 0.52, 0.56, 0.62, 0.54],
        "order_value": [20.0, 21.0, 19.0, 20.0, 20.5, 22.0],
    }
).eval("revenue = orders * order_value")


def started(levels: dict[str, list[str]], objective: str, strategy: str, seed: int) -> BatchClient:
    client = BatchClient(random_seed=seed)
    client.configure_experiment(
        parameters=[ChoiceParameterConfig(n, v, "str", is_ordered=False) for n, v in levels.items()]
    )
    client.set_status_quo({name: values[0] for name, values in levels.items()})
    client.configure_optimization(objective=objective)
    client.set_generation_strategy(STRATEGIES[strategy](batches=BATCHES, features=["age"]))
    return client


def next_batch(client: BatchClient, number: int, rng: np.random.Generator) -> pd.DataFrame:
    ids, age = BATCH_SIZE * number + np.arange(BATCH_SIZE), rng.uniform(20, 70, BATCH_SIZE)
    return client.get_next_batch(pd.DataFrame({"unit_id": ids, "age": age})).assign(age=age)


def covered(table: pd.DataFrame, truth: pd.Series, low: str, high: str) -> tuple[float, float]:
    """Of the rows marked "ok", less the reference's where it is compared with itself."""
    rows = (table["status"] == "ok") & (table[low] < table[high])
    return truth.between(table[low], table[high])[rows].sum(), rows.sum()


def shop(strategy: str, seed: int) -> Counts:
    levels = {name: SHOP[name].unique().tolist() for name in ("size", "tone")}
    client, rng = started(levels, "revenue", strategy, seed), np.random.default_rng(seed)
    client.configure_ratio("order_value", numerator="revenue", denominator="orders")
    for number in range(BATCHES):
        rows = next_batch(client, number, rng).merge(SHOP, how="left")
        orders = rng.poisson(rows["orders"] * np.where(rows["age"] < 45, 1.5, 0.5))
        revenue = rng.gamma(2 * orders, rows["order_value"] / 2)
        client.attach_outcomes(rows[["unit_id"]].assign(orders=orders, revenue=revenue))

    table = client.estimate_effects(metrics=["revenue", "order_value"])
    found = {}
    for metric, rows in table.groupby("metric_name", sort=False):
        rows = rows.merge(SHOP)
        lifts = rows[metric] / SHOP[metric][0] - 1
        found[f"{metric} lift"] = covered(rows, lifts, "lift_low", "lift_high")
    found["order_value"] = covered(rows, rows["order_value"], "ci_low", "ci_high")
    factors = client.estimate_effects(metrics=["revenue"], factors=list(levels))
    means = pd.concat([SHOP.groupby(name)["revenue"].mean() for name in levels])
    truth = factors["level"].map(means) - factors["reference_level"].map(means)
    found["factor effect"] = covered(factors, truth, "difference_low", "difference_high")
    return found | {"ok": ((table["status"] == "ok").sum(), len(table))}


def equal(strategy: str, seed: int) -> Counts:
    client = started({"arm": [f"a{i}" for i in range(12)]}, "bought", strategy, seed)
    rng = np.random.default_rng(seed)
    for number in range(BATCHES):
        rows = next_batch(client, number, rng)
        client.attach_outcomes(rows[["unit_id"]].assign(bought=rng.random(BATCH_SIZE) < 0.1))
    alarms = client.estimate_effects()[["p_value", "p_adjusted"]] < 0.05
    return {f"any {name} < 0.05": (column.any(), 1) for name, column in alarms.items()}


WORLDS = {"shop": shop, "equal": equal}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategies", nargs="+", default=list(STRATEGIES), choices=STRATEGIES)
    parser.add_argument("--worlds", nargs="+", default=list(WORLDS), choices=WORLDS)
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.runs)
    for world in options.worlds:
        rows = {
            s: percentages([WORLDS[world](s, seed) for seed in seeds]) for s in options.strategies
        }
        print(pd.DataFrame(rows).T.rename_axis(world).to_markdown(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
