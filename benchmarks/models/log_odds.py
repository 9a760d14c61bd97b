"""What fitting rates on the log odds gains, on real doses and in made-up worlds.

    python -m benchmarks models.log_odds doses --data warfarin.csv.gz [--runs 10]
    python -m benchmarks models.log_odds coupon plans own_slopes lines useless

doses: each patient is given a weekly dose of warfarin between 7 and 90 mg, and all that comes back
is whether it was within 20% of their own. After eight batches of 500, the figure is the percentage
of 1,500 other patients for whom `recommend` is right. The table is the International Warfarin
Pharmacogenetics Consortium's (2009), with the stable dose in a column named `dose`.

The others have four batches of 1,000, and the figure is the share of the possible gain over a
random arm. "no odds" is the default model with the log odds switched off.
"""

import argparse
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
from ax.api.configs import RangeParameterConfig
from scipy.special import expit
from sklearn.linear_model import HuberRegressor, LogisticRegression
from sklearn.model_selection import GridSearchCV

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy, uniform_strategy

STRATEGIES = {
    "rho": rho_strategy,
    "top-two": top_two_strategy,
    "thompson": partial(top_two_strategy, coin=1.0),
    "real": real_strategy,
    "even": uniform_strategy,
}
LEAST_DOSE, MOST_DOSE = 7, 90
DOSES = np.geomspace(LEAST_DOSE, MOST_DOSE, 40)


def is_right(dose, needed) -> np.ndarray:
    return np.asarray(abs(dose / needed - 1) <= 0.2)


def as_numbers(people: pd.DataFrame) -> np.ndarray:
    """Standardised numbers with a flag for each gap, and a flag for each value of a category."""
    numbers = people.select_dtypes("number")
    numbers = (numbers - numbers.mean()) / np.where(numbers.nunique() > 2, numbers.std(), 1)
    flags = pd.get_dummies(people.drop(columns=numbers.columns), dummy_na=True)
    return np.c_[numbers.fillna(0), numbers.isna(), flags].astype(float)


def logistic_fit(columns: np.ndarray, outcomes: np.ndarray):
    grid = {"C": np.geomspace(0.01, 3, 6)}
    model = LogisticRegression(solver="newton-cholesky")
    return GridSearchCV(model, grid, scoring="neg_log_loss", cv=4).fit(columns, outcomes)


def even_logistic_doses(table: pd.DataFrame, seen, scored, rng) -> np.ndarray:
    """A parabola in the log dose, whose level and slope are linear in the patient."""
    x, logs = as_numbers(table.drop(columns="dose")), np.log(DOSES)

    def columns(rows, dose):
        place = np.broadcast_to((np.log(dose) - logs.mean()) / logs.std(), len(rows))[:, None]
        return np.c_[x[rows], x[rows] * place, 10 * place, 10 * place**2]  # The last go free.

    given = rng.choice(DOSES, len(seen))
    fit = logistic_fit(columns(seen, given), is_right(given, table["dose"].iloc[seen]))
    return DOSES[np.argmax([fit.decision_function(columns(scored, dose)) for dose in DOSES], 0)]


def known_doses(table: pd.DataFrame, seen, scored, _) -> np.ndarray:
    """No experiment: a robust regression on each patient's own dose."""
    x, logs = as_numbers(table.drop(columns="dose")), np.log(table["dose"].to_numpy())
    return np.exp(
        HuberRegressor(alpha=1, max_iter=2000).fit(x[seen], logs[seen]).predict(x[scored])
    )


DOSE_RIVALS = {"even, logistic": even_logistic_doses, "doses known": known_doses}


def doses(table: pd.DataFrame, method: str, seed: int) -> float:
    scored, seen, _ = np.split(np.random.default_rng(seed).permutation(len(table)), [1500, 5500])
    people, needed = table.drop(columns="dose"), table["dose"].to_numpy()
    if method in DOSE_RIVALS:
        chosen = DOSE_RIVALS[method](table, seen, scored, np.random.default_rng([seed, 1]))
        return 100 * is_right(chosen, needed[scored]).mean()
    client = BatchClient(random_seed=seed)
    dose = RangeParameterConfig("dose", (LEAST_DOSE, MOST_DOSE), "float", scaling="log")
    client.configure_experiment([dose])
    client.configure_optimization(objective="right")
    client.set_generation_strategy(STRATEGIES[method](batches=8, features=list(people)))
    for rows in seen.reshape(8, -1):
        batch = client.get_next_batch(people.iloc[rows].assign(unit_id=rows))
        client.attach_outcomes(batch.assign(right=is_right(batch["dose"], needed[rows])))
    return 100 * is_right(client.recommend(people.iloc[scored])["dose"], needed[scored]).mean()


@dataclass
class World:
    arms: pd.DataFrame  # "arm", "cost" and any attributes
    rates: Callable[[np.ndarray], np.ndarray]  # (n_people, 8) -> (n_people, n_arms)
    amount: float | np.ndarray = 1.0  # of a sale, by arm
    log_spread: float = 0.0  # of the amounts

    def values(self, x: np.ndarray) -> np.ndarray:
        return self.rates(x) * self.amount - self.arms["cost"].to_numpy()


def arms_table(count: int, **columns) -> pd.DataFrame:
    return pd.DataFrame({"arm": [f"a{k}" for k in range(count)], "cost": 0.0} | columns)


def coupon(rng) -> World:
    """A coupon multiplies the odds, so it pays only for those who might go either way."""
    slopes = rng.normal(size=(8, 1)) * 0.6
    return World(arms_table(2, cost=[0, 0.1]), lambda x: expit(x @ slopes - 1.5 + [0, 0.9]))


def plans(rng) -> World:
    """Revenue at six prices, with baskets that vary. What people will pay is linear in them."""
    prices, slopes = np.linspace(4, 19, 6), rng.normal(size=(8, 1)) * 1.3
    arms = arms_table(6, price=prices)
    return World(arms, lambda x: expit((8 + x @ slopes - prices) / 2), prices, 0.8)


def own_slopes(rng) -> World:
    """Each of four arms has slopes of its own on the log odds, beside strong shared ones."""
    slopes = rng.normal(size=(8, 1)) * 0.5 + rng.normal(size=(8, 4)) * 0.2
    return World(arms_table(4), lambda x: expit(x @ slopes - 2))


def lines(rng) -> World:
    """The rates are straight lines."""
    slopes = rng.normal(size=(8, 1)) * 0.04 + rng.normal(size=(8, 4)) * 0.02
    return World(arms_table(4, size=range(4)), lambda x: (0.4 + x @ slopes).clip(0, 1))


def useless(rng) -> World:
    """The rate peaks at some size, and the features say nothing."""
    sizes = np.linspace(-2, 2, 12)
    rates = expit(-1 - (sizes - rng.uniform(-1, 1)) ** 2)
    return World(arms_table(12, size=sizes), lambda x: np.tile(rates, (len(x), 1)))


WORLDS = {world.__name__: world for world in (coupon, plans, own_slopes, lines, useless)}


def share_of_gain(make: Callable[..., World], method: str, seed: int) -> float:
    world = make(rng := np.random.default_rng(seed))
    scored, seen = rng.normal(size=(4000, 8)), rng.normal(size=(4000, 8))
    sales = (rng.random((4000, 1)) < world.rates(seen)) * world.amount
    sales = sales * rng.lognormal(-(world.log_spread**2) / 2, world.log_spread, (4000, 1))
    names = pd.Index(world.arms["arm"])
    if method == "even, logistic":  # Shared slopes, and each arm's own, with true amounts.
        flags = np.eye(len(names))

        def columns(x, arm):
            own = (x[:, :, None] * flags[arm][..., None, :]).reshape(len(x), -1)
            return np.c_[3 * x, own, np.broadcast_to(10 * flags[arm], (len(x), len(names)))]

        given = rng.integers(len(names), size=4000)
        fit = logistic_fit(columns(seen, given), sales[np.arange(4000), given] > 0)
        rates = np.array([fit.predict_proba(columns(scored, a))[:, 1] for a in range(len(names))])
        chosen = (rates.T * world.amount - world.arms["cost"].to_numpy()).argmax(1)
    else:
        client, features = BatchClient(random_seed=seed), list("abcdefgh")
        client.configure_experiment_from_arms(world.arms)
        client.configure_optimization(objective="y - cost")
        client.set_generation_strategy(STRATEGIES[method](batches=4, features=features))
        for rows in np.arange(4000).reshape(4, -1):
            batch = client.get_next_batch(
                pd.DataFrame(seen[rows], columns=features).assign(unit_id=rows)
            )
            outcomes = sales[rows, names.get_indexer(batch["arm"])]
            client.attach_outcomes(pd.DataFrame({"unit_id": rows, "y": outcomes}))
        chosen = names.get_indexer(client.recommend(pd.DataFrame(scored, columns=features))["arm"])
    values = world.values(scored)
    earned = values[np.arange(4000), chosen].mean()
    return 100 * (earned - values.mean()) / (values.max(1).mean() - values.mean())


def figures(run: Callable[[str, int], float], method: str, seeds: range) -> pd.Series:
    with ExitStack() as switches:
        if method.endswith(", no odds"):
            switches.enter_context(patch("ax_rho.models.odds.rates._odds_at", return_value=None))
        return pd.Series([run(method.removesuffix(", no odds"), seed) for seed in seeds])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=["doses", *WORLDS])
    parser.add_argument("--data", help="the table of patients")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--methods", nargs="+", default=["rho", "rho, no odds", "even, logistic"])
    arguments = parser.parse_args()
    if "doses" in arguments.problems and not arguments.data:
        parser.error("doses needs --data")
    logging.disable(logging.WARNING)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    for problem in arguments.problems:
        if problem == "doses":
            run = partial(doses, pd.read_csv(arguments.data))
        else:
            run = partial(share_of_gain, WORLDS[problem])
        first = None
        for method in arguments.methods:
            began, found = time.process_time(), figures(run, method, seeds)
            first = found if first is None else first
            print(
                f"{problem:12}{method:20}{found.mean():6.1f} ± {found.sem():.1f}%, against the "
                f"first {(found - first).mean():+.1f} ± {(found - first).sem():.1f}; "
                f"{(time.process_time() - began) / len(seeds):.1f} s a run",
                flush=True,
            )


if __name__ == "__main__":
    main()
