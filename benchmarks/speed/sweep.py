"""Shapes and mixes of options drawn at random, with each verb timed beside its peer.

    python -m benchmarks speed.sweep [--draws 30] [--first 0]
    python -m benchmarks speed.sweep --named [--units 900000] [--only plain curves]

A round (assign, then attach) and `recommend` stand beside MABWiser's LinTS, and `estimate_effects`
beside a statsmodels regression with robust errors. It prints the ten worst ratios of our time to
the peer's, and each verb's median and worst. `--named` times a few fixed cases in their place.
The process's peak memory comes last; for that of one case, run it alone.
"""

import argparse
import statistics
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import statsmodels.api as sm
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient
from benchmarks.support import workload
from benchmarks.support.timing import seconds

ROUNDS = 5  # The first has nothing to plan on, and is not counted.
OPTIONS = ("curves", "guardrail", "strata", "budget", "eligible")
OPTION_CHANCE = 0.25


@dataclass(frozen=True)
class Case:
    strategy: str = "rho"
    units: int = 90_000
    arms: int = 7
    features: int = 10
    options: tuple[str, ...] = ()

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng(seed)
        sizes = (int(np.exp(rng.uniform(*np.log(ends)))) for ends in ((2e3, 1e5), (3, 30), (2, 30)))
        options = tuple(name for name in OPTIONS if rng.random() < OPTION_CHANCE)
        return cls(str(rng.choice(list(workload.STRATEGIES))), *sizes, options)

    def client(self):
        client, offers = BatchClient(random_seed=0), list(range(self.arms))
        client.configure_experiment([ChoiceParameterConfig("offer", offers, "int", False)])
        client.set_status_quo({"offer": 0})
        client.configure_optimization("spend", ["kept >= 0.99 * baseline"] * self.has("guardrail"))
        costs = pd.DataFrame({"offer": offers, "cost": np.linspace(0, 1, self.arms)})
        settings = {
            "strata": {"strata": ["region"]},
            "budget": {"arms": costs, "total_budget": {"cost": 0.3 * ROUNDS * self.units}},
            "eligible": {"eligible": {1: "member"}},
        }
        given = {k: v for name in self.options for k, v in settings.get(name, {}).items()}
        features = workload.feature_names(self.features)
        make = workload.STRATEGIES[self.strategy]
        client.set_generation_strategy(make(batches=ROUNDS, features=features, **given))
        return client

    def has(self, option):
        return option in self.options

    def people(self, number):
        rng, people = (
            np.random.default_rng(number),
            workload.units(number, self.units, self.features),
        )
        return people.assign(region=rng.integers(20, size=self.units), member=people.index % 3 > 0)

    def outcomes(self, people, offer):
        table = workload.outcomes(people, pd.DataFrame({"offer": offer}))
        table["spend"] += self.has("curves") * np.cos(2 * people["x1"]) * (offer % 3 - 0.5)
        noise = np.random.default_rng(people["unit_id"].iloc[0] + 1).normal(size=len(people))
        return table.assign(kept=10 - 0.3 * (offer % 2) + noise) if self.has("guardrail") else table


def timed(case):
    """Seconds for each verb: ours, and the peer's."""
    from mabwiser.mab import MAB, LearningPolicy

    client, features = case.client(), workload.feature_names(case.features)
    bandit, ours, theirs = MAB(list(range(case.arms)), LearningPolicy.LinTS(), seed=0), [], []
    for number in range(ROUNDS):
        people, found = case.people(number), {}
        contexts = people[features].to_numpy()

        def assign(people=people, found=found):
            found["ours"] = client.get_next_batch(people)["offer"].to_numpy(int)

        def predict(contexts=contexts, found=found, first=number == 0):
            found["theirs"] = found["ours"] if first else np.array(bandit.predict(contexts))

        assigning, predicting = seconds(assign), seconds(predict)
        table, rewards = (
            case.outcomes(people, found["ours"]),
            case.outcomes(people, found["theirs"]),
        )
        fitting = found["theirs"], rewards["spend"].to_numpy(), contexts
        ours.append(assigning + seconds(lambda table=table: client.attach_outcomes(table)))
        theirs.append(predicting + seconds(lambda given=fitting: bandit.partial_fit(*given)))
    log = client.get_log()

    def regression():
        columns = pd.concat([pd.get_dummies(log["offer"], dtype=float), log[features]], axis=1)
        sm.OLS(log["spend"], columns).fit(cov_type="HC1").bse  # noqa: B018

    return {
        "round": (statistics.median(ours[1:]), statistics.median(theirs[1:])),
        "recommend": (
            seconds(lambda: client.recommend(people)),
            seconds(lambda: bandit.predict(contexts)),
        ),
        "estimate_effects": (
            seconds(lambda: client.estimate_effects(metrics=["spend"])),
            seconds(regression),
        ),
    }


def named(units):
    return {
        "plain": Case(units=units),
        **{name: Case(units=units, options=(name,)) for name in OPTIONS[:3]},
        "all": Case(units=units, options=OPTIONS[:3]),
        "small": Case(units=700),
    }


def table_of(cases):
    timed(Case(units=500))  # The first call of anything is slow.
    rows = [
        asdict(case)
        | {"options": " ".join(case.options), "verb": verb, "seconds": ours, "ratio": ours / theirs}
        for case in cases
        for verb, (ours, theirs) in timed(case).items()
    ]
    return pd.DataFrame(rows).round({"seconds": 3, "ratio": 2})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--named", action="store_true")
    parser.add_argument("--units", type=int, default=Case.units, help="in the named cases")
    parser.add_argument("--only", nargs="+", choices=list(named(0)), default=list(named(0)))
    arguments = parser.parse_args()
    workload.quiet()
    if arguments.named:
        cases = map(named(arguments.units).get, arguments.only)
        print(table_of(cases).sort_values("verb", kind="stable").to_string(index=False))
    else:
        table = table_of(map(Case.drawn, range(arguments.first, arguments.first + arguments.draws)))
        print(table.nlargest(10, "ratio").to_string(index=False))
        print(table.groupby("verb")["ratio"].agg(["median", "max"]).to_string())
    print(f"Peak memory: {workload.memory('VmHWM') / 1e9:.2f} GB")
