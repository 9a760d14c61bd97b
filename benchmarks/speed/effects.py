"""`estimate_effects` on a million units, against a statsmodels regression with robust errors.

    python -m benchmarks speed.effects [--units 1000000] [--batches 5]

Ours starts from a freshly loaded experiment, so it pays for decoding the rows and fitting the
model. The regression starts from its matrix, already built.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, top_two_strategy

N_ARMS = 10
FEATURES = [f"x{number}" for number in range(20)]


def finished_experiment(n_units: int, n_batches: int) -> BatchClient:
    client, rng = BatchClient(random_seed=0), np.random.default_rng(0)
    arms = ChoiceParameterConfig("arm", list(range(N_ARMS)), "int", is_ordered=False)
    client.configure_experiment(parameters=[arms])
    client.configure_optimization(objective="y")
    client.set_generation_strategy(top_two_strategy(features=FEATURES))
    for ids in np.array_split(np.arange(n_units), n_batches):
        units = pd.DataFrame(rng.normal(size=(len(ids), len(FEATURES))), columns=FEATURES)
        batch = client.get_next_batch(units.assign(unit_id=ids))
        outcome = 0.005 * batch["arm"] + units["x0"] + rng.normal(size=len(ids))
        client.attach_outcomes(batch[["unit_id"]].assign(y=outcome))
    return client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=1_000_000)
    parser.add_argument("--batches", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "experiment.json")
        finished_experiment(options.units, options.batches).save_to_json_file(path)
        client = BatchClient.load_from_json_file(path)

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        client.estimate_effects()
        seconds.append(time.perf_counter() - start)

    log = client.get_log()
    dummies = [pd.get_dummies(log["arm"]), pd.get_dummies(log["trial_index"], drop_first=True)]
    matrix = pd.concat([*dummies, log[FEATURES]], axis=1).to_numpy(float)
    start = time.perf_counter()
    sm.OLS(log["y"].to_numpy(), matrix).fit(cov_type="HC1").conf_int()
    peer = time.perf_counter() - start
    print(f"statsmodels OLS with HC1 errors: {peer:.2f} s")
    for name, ours in zip(["first call after loading", "second call"], seconds, strict=True):
        print(f"estimate_effects, {name}: {ours:.2f} s, {peer / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
