"""What limits add to a Top-Two batch: its time over the same batch's without any.

python -m benchmarks limits.limits_speed [--scale 4]   (50,000 units by 150 arms, times the scale)
"""

import numpy as np
import pandas as pd

from ax_rho import Share, top_two_strategy
from benchmarks.support.reporting import Bench, show
from benchmarks.support.timing import seconds
from integration_tests.helpers import new_client, people, run

ARMS = list(range(150))
PRICES = pd.DataFrame({"arm": ARMS, "cost": np.linspace(0, 1, len(ARMS))})
LIMITS = {
    "none": {},
    "a least share for one arm": {"shares": [Share(0, least=0.1)]},
    "a least share for each arm": {"shares": [Share(least=0.005)]},
    "a budget": {"arms": PRICES, "constraints": ["cost <= 0.3"]},
    "a budget on unit costs": {
        "arms": PRICES,
        "unit_costs": {"cost": "age"},
        "constraints": ["cost <= 12"],
    },
}


def batch_seconds(n_units: int, options: dict) -> float:
    client = new_client(top_two_strategy(features=["age"], **options), ARMS)
    run(client, 1, 6000, y=lambda rows, rng: rng.normal(rows["arm"] / 150 * (rows["age"] - 35) / 9))
    units = people(1, n_units)
    return seconds(lambda: client.get_next_batch(units))


def limits(bench: Bench) -> None:
    n_units = bench.count(50_000)
    batch_seconds(1000, {})
    times = pd.Series({name: batch_seconds(n_units, options) for name, options in LIMITS.items()})
    rows = {"seconds": times, "ratio": times / times["none"]}
    show(f"{n_units:,} units", {name: row.map("{:.2f}".format) for name, row in rows.items()})


if __name__ == "__main__":
    Bench(__doc__).run(limits)
