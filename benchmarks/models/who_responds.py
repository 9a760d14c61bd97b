"""Each person's effect beside EconML's causal forest, and the coverage of the gain curve's band.

    python -m benchmarks models.who_responds curved [--replications 3] [--units 5000]
    python -m benchmarks models.who_responds hillstrom --data hillstrom.csv.gz [--replications 2]
    python -m benchmarks models.who_responds band [--replications 100]

The first two need `pip install econml`. Both methods get the same rows and the true probabilities,
and are timed from a table to effects with errors for new people. The forest is `CausalForestDML`
with its default 100 trees, boosted trees for the outcome, and either its default leaves of 5 or
leaves of 100, which suit noisy outcomes. Real data have no true effects, so Hillstrom's held-out
half gives a doubly robust score for each person, whose squared error ranks methods as the truth's
would. It is shown less that of one effect for everyone.
"""

import argparse
import logging
import time
from functools import partial

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, rho_strategy, top_two_strategy, uniform_strategy

ARMS, FEATURES = [0, 1, 2], [f"x{number}" for number in range(6)]


def new_client(strategy, seed: int = 0) -> BatchClient:
    client = BatchClient(random_seed=seed)
    arms = ChoiceParameterConfig("arm", ARMS, "int", is_ordered=False)
    client.configure_experiment(parameters=[arms])
    client.set_status_quo({"arm": 0})
    client.configure_optimization(objective="y")
    client.set_generation_strategy(strategy)
    return client


def ours(log: pd.DataFrame, people: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    client = new_client(uniform_strategy(features=list(people)))
    client.attach_log(log.assign(propensity=1 / len(ARMS)))
    table = client.predict_effects(people)
    return tuple(table[name].to_numpy().reshape(len(people), -1) for name in ("effect", "sem"))


def forest(log: pd.DataFrame, people: pd.DataFrame, leaf: int) -> tuple[np.ndarray, np.ndarray]:
    from econml.dml import CausalForestDML
    from sklearn.dummy import DummyClassifier
    from sklearn.ensemble import HistGradientBoostingRegressor

    columns = pd.get_dummies(pd.concat([log[list(people)], people])).to_numpy(float)
    model = CausalForestDML(
        model_y=HistGradientBoostingRegressor(early_stopping=True, random_state=0),
        model_t=DummyClassifier(),
        discrete_treatment=True,
        min_samples_leaf=leaf,
        random_state=0,
    ).fit(log["y"].to_numpy(), log["arm"].to_numpy(), X=columns[: len(log)])
    found = model.const_marginal_effect_inference(columns[len(log) :])
    return found.point_estimate, found.stderr


METHODS = {
    "ax-rho": ours,
    "forest, leaves of 5": partial(forest, leaf=5),
    "forest, leaves of 100": partial(forest, leaf=100),
}


def curved_means(people: pd.DataFrame) -> np.ndarray:
    """A wave and a U for one arm; a step, and a product of two features, for the other."""
    x = people[FEATURES].to_numpy().T
    effects = [0 * x[0], np.sin(2 * x[0]) + 0.4 * (x[1] ** 2 - 1), (x[2] > 0.5) + 0.5 * x[0] * x[3]]
    return np.stack(effects, 1) + (x[0] + np.abs(x[4]))[:, None]


def simulated_people(n_units: int, rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(n_units, len(FEATURES))), columns=FEATURES)


def curved(options: argparse.Namespace, rng: np.random.Generator) -> list[dict]:
    log, people = (simulated_people(options.units, rng) for _ in range(2))
    arm, means = rng.choice(ARMS, len(log)), curved_means(people)
    y = curved_means(log)[np.arange(len(log)), arm] + rng.normal(size=len(log))
    truth = means[:, 1:] - means[:, :1]

    def score(effect: np.ndarray, sem: np.ndarray) -> dict:
        error = np.abs(effect - truth)
        return {"rmse": np.mean(error**2) ** 0.5, "coverage": np.mean(error < 1.96 * sem)}

    return contest(log.assign(arm=arm, y=y), people, score)


def hillstrom(options: argparse.Namespace, rng: np.random.Generator) -> list[dict]:
    table = pd.read_csv(options.data)
    features = ["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]
    arm = table["segment"].map({"No E-Mail": 0, "Mens E-Mail": 1, "Womens E-Mail": 2})
    rows = table[features].assign(arm=arm, y=table["visit"]).sample(frac=1, random_state=rng)
    log, held_out = rows[::2], rows[1::2]
    means = log.groupby("arm")["y"].mean().to_numpy()
    given = held_out["arm"].to_numpy()[:, None] == ARMS
    scores = means + len(ARMS) * given * (held_out["y"].to_numpy()[:, None] - means)
    truth = scores[:, 1:] - scores[:, :1]

    def score(effect: np.ndarray, _: np.ndarray) -> dict:
        excess = 1e4 * ((effect - truth) ** 2 - (means[1:] - means[0] - truth) ** 2).mean(1)
        return {
            "squared error, points²": excess.mean(),
            "its sem in one split": pd.Series(excess).sem(),
        }

    return contest(log, held_out[features], score)


def contest(log: pd.DataFrame, people: pd.DataFrame, score) -> list[dict]:
    rows = []
    for name, method in METHODS.items():
        start = time.perf_counter()
        found = method(log, people)
        rows.append({"method": name, "seconds": time.perf_counter() - start, **score(*found)})
    return [row | {"time over ours": row["seconds"] / rows[0]["seconds"]} for row in rows]


def band(options: argparse.Namespace, rng: np.random.Generator) -> list[dict]:
    """Skewed outcomes that depend on the features in curves, and effects that do not at all.

    Any way of treating a share q then gains q times the effect, whatever the model thinks.
    """
    rows = []
    for strategy in (uniform_strategy, top_two_strategy, rho_strategy):
        client = new_client(strategy(batches=3, features=FEATURES[:3]), int(rng.integers(2**31)))
        for number in range(3):
            people = simulated_people(600, rng)
            batch = client.get_next_batch(people.assign(unit_id=people.index + 600 * number))
            y = people["x0"] ** 2 + 0.3 * (batch["arm"] > 0) + rng.exponential(size=600)
            client.attach_outcomes(batch[["unit_id"]].assign(y=y))
        curve = client.estimate_gain_curve()
        table = curve.table[curve.table["status"] == "ok"]
        covered = (0.3 * table["budget"]).between(table["gain_low"], table["gain_high"])
        found = {"coverage": covered.mean(), "ok": len(table) / 10, "false claims": curve.helps}
        rows.append({"method": strategy.__name__, **found})
    return rows


def main() -> None:
    parts = {part.__name__: part for part in (curved, hillstrom, band)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data")
    parser.add_argument("--units", type=int, default=5000)
    parser.add_argument("--replications", type=int)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    count = options.replications or {"curved": 3, "hillstrom": 2, "band": 100}[options.part]
    if options.part != "band":  # No method is timed on its imports.
        curved(argparse.Namespace(units=600), np.random.default_rng(0))
    runs = (parts[options.part](options, np.random.default_rng(seed)) for seed in range(count))
    results = pd.DataFrame([row for run in runs for row in run]).groupby("method", sort=False)
    mean, sem = (table.map("{:.3f}".format) for table in (results.mean(), results.sem()))
    print(f"{options.part}, {count} replications\n{(mean + ' ± ' + sem).to_markdown()}")


if __name__ == "__main__":
    main()
