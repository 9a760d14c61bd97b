"""How often `BatchClient` says that personalising helps, with useless features and useful ones.

    python -m benchmarks intervals.personalising [--runs 200]

A run has 1,200 units, three arms that are equal on average, ten features and unit noise. Where one
feature matters, the best policy gains 0.32 over any single arm. The coverage of the arms' means is
a check on the whole path from stored rows to intervals.
"""

import argparse
import logging

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, rho_strategy

N_UNITS = 1200
FEATURES = [f"x{number}" for number in range(10)]
# The number of batches, and how strongly the first feature tilts the arms.
CASES = {
    "useless, 4 batches": (4, 0.0),
    "useless, 1 batch": (1, 0.0),
    "useful, 4 batches": (4, 0.4),
}


def one_run(seed: int, n_batches: int, tilt: float) -> dict[str, float]:
    client, rng = BatchClient(random_seed=seed), np.random.default_rng(seed)
    arms = ChoiceParameterConfig("arm", [-1, 0, 1], "int", is_ordered=False)
    client.configure_experiment(parameters=[arms])
    client.configure_optimization(objective="y")
    client.set_generation_strategy(rho_strategy(batches=n_batches, features=FEATURES))
    for ids in np.array_split(np.arange(N_UNITS), n_batches):
        units = pd.DataFrame(rng.normal(size=(len(ids), len(FEATURES))), columns=FEATURES)
        batch = client.get_next_batch(units.assign(unit_id=ids))
        outcome = tilt * batch["arm"] * units["x0"] + rng.normal(size=len(ids))
        client.attach_outcomes(batch[["unit_id"]].assign(y=outcome))
    effects = client.estimate_effects()
    return {
        "declared to help": client.estimate_policy_value().helps,
        "means covered": (effects["ci_low"] * effects["ci_high"] <= 0).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = parser.parse_args().runs
    logging.disable(logging.INFO)
    rows = {}
    for name, case in CASES.items():
        figures = 100 * pd.DataFrame([one_run(seed, *case) for seed in range(runs)], dtype=float)
        rows[name] = {label: f"{v.mean():.1f} ({v.sem():.1f})" for label, v in figures.items()}
    print(pd.DataFrame(rows).T.rename_axis("features").to_markdown())


if __name__ == "__main__":
    main()
