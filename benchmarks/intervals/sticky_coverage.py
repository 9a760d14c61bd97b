"""Do intervals cover when people return and keep their arms?

    python -m benchmarks intervals.sticky_coverage [--runs 1000] [worlds...]

Each batch holds 400 of 700 people, each of whom has a lasting level of their own. Outcomes bend
with the feature and are skewed, so the model is wrong. The last column is the coverage of plain
means over the rows of a sticky even split, which take every row for a new person.
"""

import argparse
import logging

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy, uniform_strategy

POOL, SIZE, BATCHES = 700, 400, 4
EFFECTS = {"A": 0.0, "B": 0.3, "C": 0.15, "D": 0.2}
WORLDS = {
    "top_two": (top_two_strategy, {}),
    "rho": (rho_strategy, {}),
    "real": (real_strategy, {}),
    "uniform": (uniform_strategy, {}),
    "clusters": (top_two_strategy, {"cluster": "home"}),
    "moved": (top_two_strategy, {"eligible": {"B": "open"}}),  # D is also retired half way.
}


def one_run(world: str, seed: int) -> dict[str, float]:
    """Whether the interval for B against A holds the truth."""
    rng, (strategy, options) = np.random.default_rng(seed), WORLDS[world]
    pool = pd.DataFrame({"unit_id": range(POOL), "x": rng.normal(size=POOL)})
    pool["home"] = pool["unit_id"] // 4
    owner = pool["home" if "cluster" in options else "unit_id"]
    pool["level"] = np.abs(pool["x"]) + rng.exponential(size=POOL)[owner]
    client = BatchClient(random_seed=seed)
    client.configure_experiment(
        [ChoiceParameterConfig("t", list(EFFECTS), "str", is_ordered=False)]
    )
    client.set_status_quo({"t": "A"})
    client.configure_optimization(objective="y")
    client.set_generation_strategy(
        strategy(batches=BATCHES, features=["x"], sticky=True, **options)
    )
    for number in range(BATCHES):
        if world == "moved" and number == BATCHES // 2:
            client.retire_arms("D")
        units = pool.sample(SIZE, random_state=rng).assign(open=rng.random(SIZE) < 0.85)
        batch = client.get_next_batch(units)
        # B's effect varies about its mean, which is the truth for people like these.
        effect = batch["t"].map(EFFECTS) + 0.3 * (batch["t"] == "B") * np.sign(units["x"])
        client.attach_outcomes(batch.assign(y=rng.normal(units["level"] + effect, 0.5)))
    row = client.estimate_effects().set_index("t").loc["B"]
    plain = client.get_log().groupby("t")["y"].agg(["mean", "sem"]).loc[["A", "B"]]
    gap, sem = plain["mean"].diff().iloc[1], np.hypot(*plain["sem"])
    return {
        "covers": row["difference_low"] <= EFFECTS["B"] <= row["difference_high"],
        "width": row["difference_high"] - row["difference_low"],
        "ok": row["status"] == "ok",
        "plain means cover": abs(gap - EFFECTS["B"]) <= 1.96 * sem
        if world == "uniform"
        else np.nan,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=list(WORLDS))
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    for world in options.worlds:
        seeds = range(options.seed, options.seed + options.runs)
        runs = pd.DataFrame([one_run(world, seed) for seed in seeds]).astype(float)
        cells = (f"{n} {c.mean():.3f} ± {c.sem():.3f}" for n, c in runs.items() if c.notna().any())
        print(f"{world}, {options.runs} runs: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
