"""`write_report` on a large experiment, against `estimate_effects` and against another checkout.

    python -m benchmarks speed.report [--units 500000] [--against PATH_TO_CHECKOUT]

Each call starts from a freshly loaded experiment, so it pays for decoding the rows and for fits.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, rho_strategy


def finished_experiment(n_units: int, n_arms: int, n_features: int) -> BatchClient:
    client, rng = BatchClient(random_seed=0), np.random.default_rng(0)
    features = [f"x{number}" for number in range(n_features)]
    arms = ChoiceParameterConfig("arm", list(range(n_arms)), "int", is_ordered=False)
    client.configure_experiment(parameters=[arms])
    client.set_status_quo({"arm": 0})
    client.configure_optimization(objective="y")
    client.set_generation_strategy(rho_strategy(batches=6, features=features))
    slopes = rng.normal(0, 0.05, n_arms)
    for ids in np.array_split(np.arange(n_units), 5):
        units = pd.DataFrame(rng.normal(size=(len(ids), n_features)), columns=features)
        batch = client.get_next_batch(units.assign(unit_id=ids))
        mean = 0.005 * batch["arm"] + units["x0"] + slopes[batch["arm"]] * units["x1"]
        client.attach_outcomes(batch[["unit_id"]].assign(y=mean + rng.normal(size=len(ids))))
    return client


def timed(n_units: int, n_arms: int, n_features: int) -> list[float]:
    """Seconds for `write_report` and for `estimate_effects`: the fastest of four calls each."""
    with tempfile.TemporaryDirectory() as folder:
        path, page = str(Path(folder) / "experiment.json"), Path(folder) / "report.html"
        finished_experiment(n_units, n_arms, n_features).save_to_json_file(path)

        def once(verb) -> float:
            client = BatchClient.load_from_json_file(path)
            start = time.perf_counter()
            verb(client)
            return time.perf_counter() - start

        verbs = lambda client: client.write_report(page), BatchClient.estimate_effects
        return [min(once(verb) for _ in range(4)) for verb in verbs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=500_000)
    parser.add_argument("--arms", type=int, default=8)
    parser.add_argument("--features", type=int, default=10)
    parser.add_argument("--against", help="a checkout of another version, to time the same work")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    report, effects = timed(options.units, options.arms, options.features)
    print(f"write_report: {report:.2f} s, {report / effects:.1f} times estimate_effects")
    if options.against:
        sizes = [f"--{name}={getattr(options, name)}" for name in ("units", "arms", "features")]
        environment = os.environ | {"PYTHONPATH": options.against}
        theirs = subprocess.check_output(
            [sys.executable, __file__, *sizes], env=environment, text=True
        ).splitlines()[-1]
        print(f"{options.against}: {theirs}")
        print(f"This version takes {report / float(theirs.split()[1]):.2f} of that time.")


if __name__ == "__main__":
    main()
