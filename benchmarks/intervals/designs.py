"""Random designs in which a column that is no feature drives both the draw and the outcome.

    python -m benchmarks intervals.designs [--runs 500] [--first 0]

Each run goes through `BatchClient`, under a strategy drawn at random. Regret is in standard
deviations of the noise, beside that of the arm with the best inverse-propensity weighted mean.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

import ax_rho

DESIGNS = (
    "blocks",
    "targeted",
    "closed",
    "eligibility",
    "costs",
    "groups",
    "returning",
    "rotating",
)
STRATEGIES = (ax_rho.rho_strategy, ax_rho.top_two_strategy, ax_rho.real_strategy)
BATCHES, SIZE = 3, 1200


class World:
    """People with a feature `x` and a hidden `z`, whose outcomes depend strongly on both."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.design = DESIGNS[seed % len(DESIGNS)]
        self.arms = np.array(list("ABCD")[: rng.integers(2 + (self.design == "rotating"), 5)])
        self.effect = rng.normal(0, 0.08, len(self.arms))
        self.pull, self.common = rng.choice([-1, 1]) * rng.uniform(0.5, 2), rng.uniform(0.2, 0.7)
        self.features = ["x"] * (rng.random() < 0.6)
        self.is_rate = rng.random() < 0.3
        # Where an arm is closed to some, only an effect that all share can be known for everyone.
        varies = self.design not in ("closed", "eligibility", "costs", "returning", "rotating")
        self.by_z = rng.normal(0, 0.15, len(self.arms)) * varies

    def people(self, batch, common=None):
        x, z = self.rng.normal(size=SIZE), self.rng.random(SIZE) < (common or self.common)
        ids = SIZE * batch + np.arange(SIZE)
        return pd.DataFrame({"unit_id": ids, "x": x, "z": z, "price": 0.3 + 2.0 * z})

    @property
    def scale(self):
        return 0.15 if self.is_rate else 1.0

    def outcomes(self, people, given):
        arm, z = (
            self.arms.searchsorted(np.asarray(given, str)),
            people["z"].to_numpy() - self.common,
        )
        mean = self.effect[arm] + (self.pull + self.by_z[arm]) * z + 0.4 * np.tanh(people["x"])
        if self.is_rate:
            return (self.rng.random(len(arm)) < 0.5 + self.scale * mean).astype(float)
        return mean + self.rng.normal(size=len(arm))


def logged(world, client):
    """Another system's batches, with only the given arm's propensity."""
    rng, tables = world.rng, []
    tilt = rng.normal(size=len(world.arms))
    for batch in range(BATCHES):
        people = world.people(batch)
        score = people["z"].to_numpy() - 0.5
        if world.design == "targeted":
            score = score + 0.3 * people["x"].to_numpy() + 0.2 * rng.normal(size=SIZE)
        chances = np.exp(1.5 * score[:, None] * tilt) + 0.1
        if world.design == "closed":
            chances[:, 1:] *= people[["z"]].to_numpy()
        chances /= chances.sum(1, keepdims=True)
        arm = (rng.random(SIZE)[:, None] > chances.cumsum(1)[:, :-1]).sum(1)
        people = people.assign(batch=batch, t=world.arms[arm], propensity=chances[range(SIZE), arm])
        tables.append(people.assign(y=world.outcomes(people, people["t"])))
    client.attach_log(pd.concat(tables, ignore_index=True))


def assigned(world, client):
    people = None
    for batch in range(BATCHES):
        if world.design == "returning" and people is not None:
            # Those with z come back to the arms that they had, beside newcomers who mostly lack it.
            people = pd.concat([people[people["z"]], world.people(batch, 0.1)], ignore_index=True)
        else:
            people = world.people(batch)
        if world.design == "rotating" and batch == 1:
            client.add_arms(pd.DataFrame({"t": world.arms[-1:]}))
        if world.design == "rotating" and batch == 2:
            client.retire_arms(world.arms[1])
        given = client.get_next_batch(people)
        level = (world.design == "rotating") * world.rng.normal(0, 0.5) * (not world.is_rate)
        client.attach_outcomes(given.assign(y=world.outcomes(people, given["t"]) + level))


def options_for(world):
    last, costs = world.arms[-1], pd.DataFrame({"t": world.arms, "cost": range(len(world.arms))})
    budget = {"cost": 0.3 * SIZE * BATCHES * len(world.arms)}
    return {
        "eligibility": {"eligible": {last: "z"}},
        "rotating": {"eligible": {world.arms[1]: "z"}},
        "costs": {"arms": costs, "unit_costs": {"cost": "price"}, "total_budget": budget},
        "groups": {"shares": [ax_rho.Share(last, least=0.2, within="z")], "strata": ["z"]},
        "returning": {"sticky": True},
    }.get(world.design, {})


def run(seed):
    world, client = World(seed), ax_rho.BatchClient(random_seed=seed)
    first = world.arms[: len(world.arms) - (world.design == "rotating")].tolist()
    client.configure_experiment([ChoiceParameterConfig("t", first, "str", is_ordered=False)])
    client.set_status_quo({"t": "A"})
    client.configure_optimization("y")
    strategy = STRATEGIES[world.rng.integers(len(STRATEGIES))]
    client.set_generation_strategy(
        strategy(batches=BATCHES, features=world.features, **options_for(world))
    )
    (logged if world.design in DESIGNS[:3] else assigned)(world, client)

    truth = pd.Series(world.effect - world.effect[0], world.arms)
    effects = client.estimate_effects().set_index("t")
    ok = effects[effects["status"] == "ok"].drop("A", errors="ignore")
    true = world.scale * truth[ok.index]
    live = truth.drop(world.arms[1]) if world.design == "rotating" else truth
    summary, people = client.get_stopping_summary(), world.people(BATCHES).assign(z=True)
    weighted = effects["difference"].reindex(live.index).fillna(-np.inf).idxmax()
    return {
        "design": world.design,
        "stands out": summary.stands_out,
        "wrongly": summary.stands_out and summary.arms["t"].iloc[0] != live.idxmax(),
        "intervals": len(ok),
        "covering": int(((ok["difference_low"] <= true) & (true <= ok["difference_high"])).sum()),
        "regret": live.max() - live[client.recommend(people)["t"]].mean(),
        "weighted regret": live.max() - live[weighted],
    }


def study(seeds):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pd.DataFrame(map(run, seeds))


def summarised(runs):
    def share(count, total):
        rate = count / max(total, 1)
        return f"{100 * rate:.1f} ± {100 * (rate * (1 - rate) / max(total, 1)) ** 0.5:.1f}"

    excess = runs["regret"] - runs["weighted regret"]
    return pd.Series(
        {
            "runs": len(runs),
            "stands out": runs["stands out"].sum(),
            "of those wrong, %": share(runs["wrongly"].sum(), runs["stands out"].sum()),
            "coverage, %": share(runs["covering"].sum(), runs["intervals"].sum()),
            "regret": f"{runs['regret'].mean():.4f}",
            "over weighted means": f"{excess.mean():+.4f} ± {excess.sem():.4f}",
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    runs = study(range(arguments.first, arguments.first + arguments.runs))
    table = {design: summarised(rows) for design, rows in runs.groupby("design")}
    print(pd.DataFrame(table | {"all": summarised(runs)}).T.to_string())
