"""A log of a million rows attached and analysed, against statsmodels fitting it.

    python -m benchmarks speed.log [--units 1000000] [--features 20] [--data FOLDER]

Both start from the same pandas table, and end with an interval for each arm. With --data, it also
values the uniform policy from the Open Bandit Dataset's Thompson log (Saito and others, 2020).
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, top_two_strategy
from benchmarks.support.timing import seconds

N_ARMS, N_BATCHES = 10, 5


def simulated_log(n_units: int, features: list[str]) -> pd.DataFrame:
    """Each unit's favoured arm follows its first feature, and is given half of the time."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.normal(size=(n_units, len(features))), columns=features)
    favoured = (log[features[0]] > 0).to_numpy() * 1
    arm = np.where(rng.random(n_units) < 0.5, favoured, rng.integers(0, N_ARMS, n_units))
    return log.assign(
        unit_id=np.arange(n_units),
        batch=np.arange(n_units) * N_BATCHES // n_units,
        arm=arm,
        propensity=0.5 / N_ARMS + 0.5 * (arm == favoured),
        y=0.005 * arm + log[features[0]] + rng.normal(size=n_units),
    )


def client_for(arms: list[int], objective: str, features: list[str]) -> BatchClient:
    client = BatchClient(random_seed=0)
    client.configure_experiment([ChoiceParameterConfig("arm", arms, "int", is_ordered=False)])
    client.configure_optimization(objective=objective)
    client.set_generation_strategy(top_two_strategy(features=features))
    return client


def ours(log: pd.DataFrame, features: list[str]) -> pd.DataFrame:
    client = client_for(list(range(N_ARMS)), "y", features)
    client.attach_log(log)
    return client.estimate_effects()


def peer(log: pd.DataFrame, features: list[str]) -> np.ndarray:
    dummies = [pd.get_dummies(log["arm"]), pd.get_dummies(log["batch"], drop_first=True)]
    matrix = pd.concat([*dummies, log[features]], axis=1).to_numpy(float)
    model = sm.WLS(log["y"].to_numpy(), matrix, weights=1 / log["propensity"].to_numpy())
    return model.fit(cov_type="HC1").conf_int()


def uniform_click_rate(path: Path) -> pd.Series:
    log = pd.read_csv(path).rename(columns={"item_id": "arm", "propensity_score": "propensity"})
    items = sorted(log["arm"].unique().tolist())
    client = client_for(items, "click", [])
    client.attach_log(log.assign(batch=log["timestamp"].str[:10]), keep=[])
    effects = client.estimate_effects(pools={"uniform": items})
    return effects.set_index("pool").loc["uniform", ["mean", "ci_low", "ci_high", "status"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=20)
    parser.add_argument("--data", type=Path, help="the folder that holds the data files")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    for name in ("bts", "random") if options.data else ():
        found = uniform_click_rate(options.data / f"open_bandit_{name}.csv.gz")
        print(f"The uniform policy's click rate, from the {name} log: {found.to_dict()}")

    features = [f"x{number}" for number in range(options.features)]
    log = simulated_log(options.units, features)
    for task in (ours, peer):
        task(log[::500], features)  # Imports and first calls are not counted.
    own, other = (seconds(lambda task=task: task(log, features)) for task in (ours, peer))
    print(f"statsmodels WLS with HC1 errors: {other:.2f} s")
    print(f"attach_log and estimate_effects: {own:.2f} s, {other / own:.1f} times as fast")


if __name__ == "__main__":
    main()
