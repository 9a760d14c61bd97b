"""A project folder whose experiments mix many options, to keep as a sample of a stored format.

Each experiment has two finished batches, and a third that is still open, with half of its outcomes.
Format 1 has no "catalogue", which its release could not save.
"""

import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig, StorageConfig

from ax_rho import (
    BatchClient,
    Prior,
    Share,
    real_strategy,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)

SIZE, ARMS, NUMBERS = 120, list("ABCDEFG"), [f"z{i}" for i in range(6)]
COSTS = pd.DataFrame({"arm": ARMS, "cost": [0, 1, 2, 1, 1, 3, 0.5]})
CATALOGUE = COSTS.assign(weight=[0, 2, 0, 1, 0, 0, 1])


def people(number, size=SIZE):
    rng = np.random.default_rng(number)
    ids = number * 1000 + np.arange(size)
    table = pd.DataFrame(rng.normal(size=(size, 6)).round(2), columns=NUMBERS)
    return table.assign(
        unit_id=[f"p{i}" for i in ids],
        home=ids // 2,
        region=rng.choice(["north", "south", "west"], size),
        adult=rng.random(size) < 0.8,
        postage=rng.integers(1, 4, size) / 10,
    )


def outcomes(units, batch):
    rng = np.random.default_rng(len(units))
    lift = (batch["arm"] == "B") * (1 + units["z0"])
    noise = rng.normal(size=(2, len(units))).round(2)
    return units[["unit_id"]].assign(y=lift + noise[0], returns=1 + noise[1] / 4)


def history():
    units = people(9).assign(arm=np.resize(ARMS, SIZE))
    return units[["arm", "z0", "region"]].assign(y=outcomes(units, units)["y"])


# Each experiment's strategy and outcome constraints.
EXPERIMENTS = {
    "guarded": lambda: (
        rho_strategy(
            batches=5,
            features=["z0", "region"],
            arms=COSTS,
            history=history(),
            discount=0.5,
            control_share=0.15,
            shares=[Share("B", most=0.5, within="region")],
            eligible={"C": "adult"},
        ),
        ["cost <= 1.2", "returns <= 1.5 * baseline"],
    ),
    "clusters": lambda: (
        top_two_strategy(
            features=["z0"],
            cluster="home",
            arms=COSTS,
            total_budget={"cost": 600},
            capacity={"B": 40},
            batches=5,
        ),
        [],
    ),
    "formula": lambda: (
        rho_strategy(
            batches=5,
            formula="arm * z0 + region",
            prior=Prior(noise_variance=1.0),
            goal="best_arm",
            unit_costs={"stamps": {"B": "postage"}},
            target=people(8),
        ),
        ["stamps <= 0.05"],
    ),
    "low_rank": lambda: (real_strategy(batches=5, features=NUMBERS), []),
    "forced": lambda: (real_strategy(features=NUMBERS, exploration="forced", rank=1), []),
    "catalogue": lambda: (top_two_strategy(features=["z0", "region"]), ["cost + 2*weight <= 3"]),
    "parquet": lambda: (uniform_strategy(features=["region"], shares=[Share(least=0.1)]), []),
}


def logged(client):
    """Every stored cell of every unit."""
    probabilities = client.get_probabilities().reset_index(drop=True)
    return client.get_log().reset_index(drop=True).join(probabilities)


def write_experiment(name, folder):
    client = BatchClient(StorageConfig(url=f"sqlite:///{folder}/ax.db"), random_seed=0)
    arm = ChoiceParameterConfig("arm", ARMS, "str", is_ordered=False)
    if name == "catalogue":
        client.configure_experiment_from_arms(CATALOGUE[:-1], name=name)
        client.add_arms(CATALOGUE[-1:])
    else:
        client.configure_experiment(name=name, parameters=[arm])
    client.set_status_quo({"arm": "A"})
    strategy, constraints = EXPERIMENTS[name]()
    client.configure_optimization(objective="y", outcome_constraints=constraints)
    client.set_generation_strategy(strategy)
    if name == "parquet":
        client.store_rows_in(folder / "rows")
    if name == "catalogue":
        client.configure_ratio("yield", numerator="y", denominator="returns")
        client.configure_cap("capped", metric="y", at=1.5)
        log = people(0).assign(arm=np.resize(ARMS[:6], SIZE))
        client.attach_log(log.merge(outcomes(log, log)), fixed_shares=True, keep=["postage"])
    for number in range(len(client.experiment.trials), 2):
        units = people(number)
        client.attach_outcomes(outcomes(units, client.get_next_batch(units, keep=["postage"])))
    client.retire_arms("G")
    units = people(2)
    step = SIZE // 10 if name == "catalogue" else SIZE
    client.get_next_batch(units[:step], key="third", expected_units=3 * SIZE)
    for start in range(step, SIZE, step):
        client.add_units(units[start : start + step])
    batch = client.get_assignments(2)
    client.add_units(people(3), key="more")
    client.attach_outcomes(outcomes(units, batch))

    client.save_to_json_file(folder / f"{name}.json")
    client.export_policy(folder / f"{name}.policy.json")
    logged(client).to_csv(folder / f"{name}.log.csv", index=False)
    client.get_policy().probabilities(people(7)).to_csv(folder / f"{name}.policy.csv", index=False)


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_project(archive):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in EXPERIMENTS:
            write_experiment(name, folder)
        with closing(sqlite3.connect(folder / "ax.db")) as database:
            database.execute("VACUUM")
        with tarfile.open(archive, "w:xz") as packed:
            for path in sorted(folder.iterdir()):
                packed.add(path, path.name, filter=anonymous)
