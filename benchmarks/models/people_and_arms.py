"""What crossing people with arms gains, and what it costs where there is nothing to find.

    python -m benchmarks models.people_and_arms PROBLEM... [--runs 8] [--first-seed 200]

A problem is topic, price, price_range, embedding, score, unrelated or useless. The figure is the
share of the possible gain over a random arm that `recommend` gets for new people; for topic and
embedding, among arms that nobody has had. "own slopes" is the default model without the crossed
terms, and for score with the columns as plain features. Kernel ridge has an even split of the same
people, and chooses its lengths and penalty by leave-one-out error. The topics have a formula
that states the truth. Differences are from the first method, in points of its regret too.
"""

import argparse
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

import numpy as np
import pandas as pd
from ax.api.configs import RangeParameterConfig
from scipy.spatial.distance import cdist
from scipy.special import expit

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy, uniform_strategy

BATCHES, SCORED = 4, 2000
STRATEGIES = {
    "rho": lambda **options: rho_strategy(batches=BATCHES, **options),
    "top-two": top_two_strategy,
    "real": lambda **options: real_strategy(batches=BATCHES, **options),
    "even split": uniform_strategy,
}

RIVALS = {"price": ["kernel ridge"], "topic": ["even split, formula"]}


@dataclass
class World:
    arms: pd.DataFrame  # "item", and attributes
    people: Callable[[int], pd.DataFrame]
    means: Callable[[pd.DataFrame, pd.DataFrame], np.ndarray]  # (n_people, n_arms)
    outcomes: Callable[[np.ndarray, pd.DataFrame], np.ndarray]  # from means, and the arms given
    batch_size: int
    n_unseen: int = 0  # The last arms are added after the run, and the others retired.
    is_range: bool = False
    options: dict = field(default_factory=dict)


def normal_table(rng, n_rows: int, n_columns: int, stem: str) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(n_rows, n_columns))).add_prefix(stem)


def named(table: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([pd.DataFrame({"item": [f"i{k}" for k in table.index]}), table], axis=1)


def coin(rng):
    return lambda means, _: 1.0 * (rng.random(len(means)) < means)


def topic(rng) -> World:
    """Readers click 4% of the items on their topic, and 1% of the others."""
    topics = ["sport", "news", "food", "travel"]

    def means(people, arms):
        return 0.01 + 0.03 * (people[["likes"]].to_numpy() == arms["topic"].to_numpy())

    def people(size):
        return pd.DataFrame({"likes": rng.choice(topics, size)})

    return World(named(pd.DataFrame({"topic": topics * 5})), people, means, coin(rng), 10_000, 4)


def price(rng, is_range: bool = False) -> World:
    """Revenue at 40 prices. What people will pay follows two of four features, one by a curve."""

    def means(people, arms):
        worth = 10 + 3 * people["x0"] + 2.5 * np.tanh(2 * people["x1"])
        prices = arms["price"].to_numpy()
        return prices * expit((worth.to_numpy()[:, None] - prices) / 1.5)

    def revenue(means, arms):
        return arms["price"].to_numpy() * (
            rng.random(len(means)) < means / arms["price"].to_numpy()
        )

    arms = named(pd.DataFrame({"price": np.linspace(2, 20, 40)}))
    return World(arms, lambda n: normal_table(rng, n, 4, "x"), means, revenue, 750, 0, is_range)


def embedding(rng) -> World:
    """120 items have 384 noisy numbers, which mix the 6 qualities that 8 features respond to."""
    qualities, taste = rng.normal(size=(120, 6)), rng.normal(size=(8, 6)) / 16
    columns = qualities @ rng.normal(size=(6, 384)) + 2 * rng.normal(size=(120, 384))
    own = rng.normal(size=(8, 120)) / 40

    def means(people, arms):
        return (people.to_numpy() @ (taste @ qualities.T + own))[:, arms.index]

    arms = named(pd.DataFrame(columns).add_prefix("e"))
    return World(arms, lambda n: normal_table(rng, n, 8, "x"), means, gaussian(rng), 1500, 20)


def score(rng) -> World:
    """Another model's score for each of 40 arms sets the log odds."""
    arms = named(pd.DataFrame(index=range(40)))
    options = {"pair_features": {"score": {f"i{k}": f"s{k}" for k in range(40)}}}

    def means(people, arms):
        return expit(0.5 * people.to_numpy() - 2)[:, arms.index]

    return World(
        arms, lambda n: normal_table(rng, n, 40, "s"), means, coin(rng), 1000, options=options
    )


def unrelated(rng, slope: float = 0.1) -> World:
    """24 arms have three attributes that say nothing of their effects or their slopes."""
    levels, slopes = rng.normal(size=24) / 6, slope * rng.normal(size=(4, 24))
    arms = named(normal_table(rng, 24, 2, "size").assign(brand=rng.choice(list("abcd"), 24)))

    def means(people, arms):
        return (levels + people.to_numpy() @ slopes)[:, arms.index]

    return World(arms, lambda n: normal_table(rng, n, 4, "x"), means, gaussian(rng), 750)


def gaussian(rng):
    return lambda means, _: means + rng.normal(size=len(means))


WORLDS = {
    "topic": topic,
    "price": price,
    "price_range": lambda rng: price(rng, is_range=True),
    "embedding": embedding,
    "score": score,
    "unrelated": unrelated,
    "useless": lambda rng: unrelated(rng, slope=0.0),
}


def given(
    world: World, people: pd.DataFrame, table: pd.DataFrame
) -> tuple[np.ndarray, pd.DataFrame]:
    """Each person's mean under the arm that a table gives them, and that arm's row."""
    name = "price" if world.is_range else "item"
    position, values = pd.factorize(table[name])
    arms = pd.DataFrame({name: values})
    if not world.is_range:
        arms = world.arms.iloc[pd.Index(world.arms[name]).get_indexer(values)]
    return world.means(people, arms)[np.arange(len(people)), position], arms.iloc[position]


def ours(world: World, strategy: Callable, people: pd.DataFrame, seed: int) -> np.ndarray:
    client, n_seen = BatchClient(random_seed=seed), len(world.arms) - world.n_unseen
    if world.is_range:
        client.configure_experiment([RangeParameterConfig("price", (2, 20), "float")])
    else:
        client.configure_experiment_from_arms(world.arms[:n_seen])
    client.configure_optimization(objective="y")
    client.set_generation_strategy(strategy(**world.options or {"features": list(people)}))
    for ids in np.arange(BATCHES * world.batch_size).reshape(BATCHES, -1):
        units = world.people(len(ids))
        batch = client.get_next_batch(units.assign(unit_id=ids))
        outcomes = world.outcomes(*given(world, units, batch))
        client.attach_outcomes(pd.DataFrame({"unit_id": ids, "y": outcomes}))
    if world.n_unseen:
        client.add_arms(world.arms[n_seen:])
        client.retire_arms(*world.arms["item"][:n_seen])
    return given(world, people, client.recommend(people))[0]


def kernel_ridge(world: World, people: pd.DataFrame, rng) -> np.ndarray:
    units = world.people(BATCHES * world.batch_size)
    arms = world.arms.iloc[rng.integers(len(world.arms), size=len(units))]
    outcomes = world.outcomes(*given(world, units, arms))
    outcomes, prices, fits = outcomes - outcomes.mean(), arms["price"].to_numpy(), []
    landmarks = np.c_[units, prices][:400]
    for of_people, of_price in itertools.product((2, 3, 5, 8), (2, 4, 8)):

        def kernel(x, price, lengths=(*[of_people] * units.shape[1], of_price)):
            return np.exp(-cdist(np.c_[x, price] / lengths, landmarks / lengths, "sqeuclidean") / 2)

        values, vectors = np.linalg.eigh(kernel(landmarks[:, :-1], landmarks[:, -1]))
        whiten = vectors[:, values > 1e-8] / np.sqrt(values[values > 1e-8])
        left, sizes, right = np.linalg.svd(kernel(units, prices) @ whiten, full_matrices=False)
        for penalty in (0.03, 0.1, 0.3, 1, 3):
            kept, scores = sizes**2 / (sizes**2 + penalty), left.T @ outcomes
            errors = (outcomes - left @ (kept * scores)) / (1 - left**2 @ kept)
            fits.append((errors @ errors, kernel, whiten @ right.T @ (kept / sizes * scores)))
    _, kernel, weights = min(fits, key=lambda fit: fit[0])
    values = [kernel(people, np.full(len(people), each)) @ weights for each in world.arms["price"]]
    return given(world, people, world.arms.iloc[np.argmax(values, 0)])[0]


def share_of_gain(problem: str, method: str, seed: int) -> float:
    world = WORLDS[problem](np.random.default_rng(seed))
    people = world.people(SCORED)
    if method == "kernel ridge":
        earned = kernel_ridge(world, people, np.random.default_rng([seed, 1]))
    else:
        name, _, without = method.partition(", ")
        world.options = {} if without else world.options
        if without == "formula":
            world.options = {"formula": "likes * topic"}
        with patch("ax_rho.models.structure.traits_of", lambda _: ()) if without else nullcontext():
            earned = ours(world, STRATEGIES[name], people, seed)
    means = world.means(people, world.arms[-world.n_unseen :])
    return 100 * (earned.mean() - means.mean()) / (means.max(1).mean() - means.mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("problems", nargs="+", choices=WORLDS)
    parser.add_argument("--runs", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--methods", nargs="+", default=[*STRATEGIES, "top-two, own slopes"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    for problem in arguments.problems:
        first = None
        for method in arguments.methods + RIVALS.get(problem, []):
            began = time.process_time()
            shares = pd.Series([share_of_gain(problem, method, seed) for seed in seeds])
            seconds = (time.process_time() - began) / len(seeds)
            first = shares if first is None else first
            apart, regret = shares - first, max(100 - first.mean(), 1e-9) / 100
            print(
                f"{problem:12}{method:22}{shares.mean():6.1f} ± {shares.sem():.1f}%, against the "
                f"first {apart.mean():+.1f} ± {apart.sem():.1f}, or "
                f"{-apart.mean() / regret:+.1f} ± {apart.sem() / regret:.1f} of its regret; "
                f"{seconds:.1f} s a run",
                flush=True,
            )
