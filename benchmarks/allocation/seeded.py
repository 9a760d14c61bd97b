"""Seeded assignments and results for each strategy under several limits, to compare two checkouts.

    python -m benchmarks allocation.seeded FILE

The first run writes FILE. A later one, on other code, lists the cases that differ from it.
"""

import itertools
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

import ax_rho

ARMS, SIZE, BATCHES = list("abcd"), 1200, 3
COSTS = pd.DataFrame({"t": ARMS, "cost": [0, 1, 2, 3]})
STRATEGIES = ("rho", "top_two", "real", "uniform")
LIMITS = {
    "free": {},
    "no features": {"features": []},
    "budget": {"arms": COSTS, "total_budget": {"cost": SIZE * BATCHES}},
    "capacity": {"capacity": {"b": 150}},
    "shares": {"shares": [ax_rho.Share(least=0.1)]},
    "control share": {"control_share": 0.4},
    "strata": {"strata": ["member"]},
    "eligible": {"eligible": {"c": "member"}},
    "guardrail": {"constraints": ["spend >= 0.95 * baseline"]},
}


def run(strategy, options):
    """Checksums of each batch's arms and of the recommendation, and the estimated means."""
    client, rng = ax_rho.BatchClient(random_seed=0), np.random.default_rng(0)
    client.configure_experiment([ChoiceParameterConfig("t", ARMS, "str", is_ordered=False)])
    client.set_status_quo({"t": "a"})
    client.configure_optimization("y")
    client.configure_tracking_metrics(["spend"])
    make = getattr(ax_rho, f"{strategy}_strategy")
    client.set_generation_strategy(make(batches=BATCHES, **{"features": ["x"]} | options))
    chosen = []
    for number in range(BATCHES):
        people = pd.DataFrame({"unit_id": SIZE * number + np.arange(SIZE)})
        people = people.assign(x=rng.normal(size=SIZE), member=rng.random(SIZE) < 0.5)
        chosen.append((batch := client.get_next_batch(people))["t"])
        arm, noise = np.searchsorted(ARMS, batch["t"].to_numpy(str)), rng.normal(size=(2, SIZE))
        y = 0.05 * arm + 0.2 * (arm == 1) * people["x"] + noise[0]
        client.attach_outcomes(batch.assign(y=y, spend=10 - 0.3 * arm + noise[1]))
    chosen.append(client.recommend(people)["t"])
    *batches, recommended = (zlib.crc32("".join(arms).encode()) for arms in chosen)
    means = client.estimate_effects()["mean"].round(8).fillna(0).tolist()
    return {"assignments": batches, "recommend": recommended, "effects": means}


if __name__ == "__main__":
    cases, path = itertools.product(STRATEGIES, LIMITS), Path(sys.argv[1])
    found = {f"{name}, {limit}": run(name, LIMITS[limit]) for name, limit in cases}
    if not path.exists():
        path.write_text(json.dumps(found))
    kept = json.loads(path.read_text())
    differing = {case: [n for n in got if got[n] != kept[case][n]] for case, got in found.items()}
    for case in filter(differing.get, differing):
        print(f"{case}: {', '.join(differing[case])}")
    print(f"{sum(not names for names in differing.values())} of {len(found)} cases are the same.")
