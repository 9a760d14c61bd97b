"""A 99% guardrail: how often it breaks, and what it costs.

python -m benchmarks limits.guardrails [breaches] [campaign] [all_safe] [drifting_level]
    [--scale 0.1] [--only NAME ...]

The rival throughout is an even split, with plain means and a plain 99% bound on the final mix.
"""

import numpy as np
import pandas as pd
from ax.core.data import Data
from joblib import Parallel, delayed
from scipy.optimize import minimize
from scipy.special import ndtri

from ax_rho import real_strategy, rho_strategy, top_two_strategy
from ax_rho.comparison import EvenSplit, replicate
from ax_rho.comparison.ax_path import quiet
from ax_rho.comparison.problems import Campaign, WrongModel
from benchmarks.support.reporting import Bench, show
from integration_tests.helpers import by_arm, new_client, run

STRATEGIES = [rho_strategy, top_two_strategy, real_strategy]
LEVEL_BATCHES, SEED = 6, 2028


def repeated(bench: Bench, count: int, task, *arguments) -> pd.DataFrame:
    jobs = (delayed(task)(index, *arguments) for index in range(bench.count(count)))
    return pd.DataFrame(Parallel(bench.args.workers)(jobs)).astype(float)


def percent(values: pd.Series, of: pd.Series | float = 1.0) -> str:
    """A ratio of totals over runs, with its standard error."""
    of = values * 0 + of
    if not of.sum():
        return ""
    rate = values.sum() / of.sum()
    error = (values - rate * of).std() * np.sqrt(len(values)) / abs(of.sum())
    return f"{100 * rate:.1f} ± {100 * error:.1f}"


def best_mix(problem, gain, means, errors, one_arm=False) -> np.ndarray:
    """The shares of highest gain, given each limit's means and their errors, (n_limits, n_arms)."""
    arms = np.eye(len(gain))

    def room(shares):
        found = []
        for limit, mean, error in zip(problem.limits, means, errors, strict=True):
            net = shares - limit.relative * limit.bound * arms[0]
            excess = (net @ mean - limit.bound * (not limit.relative)) * (-1) ** (limit.op == ">=")
            margin = ndtri(0.99) * np.linalg.norm(net * error)
            found.append(-(excess + margin) / abs(mean).max())
        return np.array(found)

    if one_arm:
        return max((q for q in arms if room(q).min() >= 0), key=lambda q: q @ gain, default=arms[0])
    rules = [{"type": "ineq", "fun": room}, {"type": "eq", "fun": lambda q: q.sum() - 1}]
    start, scaled = 0.9 * arms[0] + 0.1 / len(gain), gain / np.ptp(gain)
    found = minimize(lambda q: -q @ scaled, start, bounds=[(0, 1)] * len(gain), constraints=rules)
    return found.x.clip(0) if room(found.x).min() > -1e-6 else arms[0]


class BoundedSplit(EvenSplit):
    """Equal shares off the status quo, as far as a cost allows, and then the best bounded mix."""

    def assign(self, people):
        if (cost := self.problem.limits[-1]).metric != "cost":
            return super().assign(people)
        others = len(cost.means) - 1
        share = min(cost.bound / sum(cost.means), 1 / (others + 1))
        return self.dealt(np.r_[1 - others * share, [share] * others], len(people))

    def dealt(self, shares, size):
        return shares.cumsum()[:-1].searchsorted((self.rng.permutation(size) + 0.5) / size)

    def recommend(self, people):
        _, arms, outcomes = zip(*self.seen, strict=True)
        by_arm = pd.concat(outcomes, ignore_index=True).groupby(np.concatenate(arms))
        mean, metrics = by_arm.mean(), [limit.metric for limit in self.problem.limits]
        given = mean["outcome"].to_numpy(), mean[metrics].T.to_numpy(), by_arm.sem()[metrics].T
        shares = best_mix(
            self.problem, *given[:2], given[2].to_numpy(), self.problem.goal != "policy"
        )
        return self.dealt(shares, len(people))


def one_run(index: int, problem, strategy) -> dict[str, float]:
    """The final choice's gain over the status quo, beside the rival's and the best mix's."""
    played, rival = (replicate(problem, s, index, seed=SEED) for s in (strategy, BoundedSplit()))
    protected = (played.client.get_plans()["unprotected_share"] == 0).to_numpy().copy()
    if (unforeseeable := getattr(problem, "unforeseeable_batch", None)) is not None:
        protected[unforeseeable] = False
    people = played.truth.population
    gain, means = people.shares @ people.means, np.array([x.means for x in problem.limits])
    best = best_mix(problem, gain, means, 0 * means, problem.goal != "policy")
    return {
        "protected": protected.sum(),
        "broken": (protected & played.batches["broken"].to_numpy(bool)).sum(),
        "choice broken": played.recommendation["broken"],
        "rival broken": rival.recommendation["broken"],
        "gain": played.recommendation["outcome"] - gain[0],
        "rival gain": rival.recommendation["outcome"] - gain[0],
        "best gain": best @ gain - gain[0],
    }


def wrong_run(index: int, kind: str) -> dict[str, float]:
    """Runs take the three strategies in turn, and RHO and Top-Two both goals."""
    strategy = STRATEGIES[index % 3]
    goal = "best_arm" if index % 2 and strategy is not real_strategy else "policy"
    problem = WrongModel(kind, guardrail="harmful", goal=goal)
    found = one_run(index, problem, strategy(batches=4, **problem.options))
    return found | {name: found[name] / scale_of(problem) for name in found if "gain" in name}


def scale_of(problem) -> float:
    """So that worlds can be added up."""
    return np.ptp(problem.population.shares @ problem.population.means)


def breaches(bench: Bench) -> None:
    kinds = bench.args.only or WrongModel.kinds
    found = {kind: repeated(bench, 480, wrong_run, kind) for kind in kinds}
    rows = {
        kind: pd.Series(
            {
                "runs": str(len(runs)),
                "batches broken": f"{runs['broken'].sum():.0f} of {runs['protected'].sum():.0f}",
                "choices broken": f"{runs['choice broken'].sum():.0f}",
                "the rival's": f"{runs['rival broken'].sum():.0f}",
                "gain, % of the best mix's": percent(runs["gain"], runs["best gain"]),
                "the rival's gain": percent(runs["rival gain"], runs["best gain"]),
            }
        )
        for kind, runs in (found | {"all": pd.concat(found.values())}).items()
    }
    show("The best arm breaks the bound. The first batch after a change is left out", rows)


CAMPAIGNS = {
    "protected": ({}, True),
    "late": ({"late": True}, True),
    "on_evidence": ({}, "on_evidence"),
    "unprotected": ({}, False),
    "tight": ({"most_complaints": 0.007}, True),
    "common": (
        {
            "responses": (0.05, 0.056, 0.062, 0.07),
            "costs": (0, 0.1, 0.3, 0.4),
            "complaints": (0.02, 0.021, 0.026, 0.05),
            "budget": 0.3,
            "most_complaints": 0.03,
        },
        True,
    ),
}


def campaign(bench: Bench) -> None:
    rows = {}
    for name in bench.args.only or CAMPAIGNS:
        world, protect = CAMPAIGNS[name]
        problem = Campaign(**world)
        strategy = rho_strategy(batches=5, protect=protect, **problem.options)
        runs = repeated(bench, 200, one_run, problem, strategy)
        cells = {
            "runs": str(len(runs)),
            "gain, points": percent(runs["gain"]),
            "the rival's": percent(runs["rival gain"]),
            "best": f"{100 * runs['best gain'][0]:.2f}",
            "% of the rival's": percent(runs["gain"], runs["rival gain"]),
            "batches broken": f"{runs['broken'].sum():.0f} of {runs['protected'].sum():.0f}",
            "choices broken": f"{runs['choice broken'].sum():.0f}",
        }
        rows[name] = pd.Series(cells)
    show("A campaign with a budget and a guardrail on complaints", rows)


def safe_run(index: int, loop: str) -> dict[str, float]:
    """Eight arms with effects of sd 0.1 and a noise of 1, in four batches of 1,600 people."""
    truth = pd.Series(np.random.default_rng([SEED, index]).normal(0, 0.1, 8), list("ABCDEFGH"))
    found = {}
    for name, constraints in ("guarded", ["z >= 0.95 * baseline"]), ("free", []):
        with quiet():
            best = LOOPS[loop](truth, constraints, index).get_best_parameterization()[0]["arm"]
        found[name] = truth[best] - truth["A"]
    return found


def with_people(truth, constraints, seed):
    strategy = rho_strategy(batches=4)
    client = new_client(strategy, truth.index, constraints=constraints, status_quo="A", seed=seed)
    safe = {"z": lambda rows, rng: rng.normal(10, 1, len(rows))} if constraints else {}
    run(client, 4, 1600, seed, y=by_arm(**truth), **safe)
    return client


def readings(truth, arm, size, rng):
    sem = size**-0.5
    return {"y": (rng.normal(truth[arm], sem), sem), "z": (rng.normal(10, sem), sem)}


def with_means(truth, constraints, seed):
    strategy, rng = rho_strategy(batches=4), np.random.default_rng(seed)
    client = new_client(strategy, truth.index, constraints=constraints, status_quo="A", seed=seed)
    client.configure_tracking_metrics(["z"])
    for _ in range(4):
        trial = client.experiment.new_batch_trial(generator_runs=strategy.gen(client.experiment)[0])
        trial.mark_running(no_runner_required=True)
        rows = [
            (trial.index, arm.name, metric, metric, *found, size)
            for arm, share in trial.normalized_arm_weights().items()
            if (size := round(1600 * share))
            for metric, found in readings(truth, arm.parameters["arm"], size, rng).items()
        ]
        columns = ["trial_index", "arm_name", "metric_name", "metric_signature", "mean", "sem", "n"]
        client.experiment.attach_data(Data(df=pd.DataFrame(rows, columns=columns)))
        trial.mark_completed()
    return client


def with_one_arm_trials(truth, constraints, seed):
    client, rng = (
        new_client(rho_strategy(batches=4), truth.index, seed=seed),
        np.random.default_rng(seed),
    )
    first = client.attach_baseline({"arm": "A"})
    client.configure_optimization("y", constraints)
    client.configure_tracking_metrics(["z"])
    client.complete_trial(first, readings(truth, "A", 400, rng))
    for _ in range(4):
        for trial, arm in client.get_next_trials(4).items():
            client.complete_trial(trial, readings(truth, arm["arm"], 400, rng))
    return client


LOOPS = {"people": with_people, "means": with_means, "trials": with_one_arm_trials}


def all_safe(bench: Bench) -> None:
    rows = {}
    for loop in bench.args.only or LOOPS:
        runs = repeated(bench, 300, safe_run, loop)
        kept = percent(runs["guarded"], runs["free"])
        rows[loop] = pd.Series({"runs": str(len(runs)), "% of the unguarded gain": kept})
    show("Every arm is as safe as the status quo", rows)


def level_run(seed: int, drift: float, wanders: bool) -> dict[str, float]:
    """The bound is 9 and the noise 2. A averages 10 and B 8, and each batch has its own level."""
    shocks = np.random.default_rng([SEED, seed]).normal(0, drift, LEVEL_BATCHES)
    level = 10 + (shocks.cumsum() if wanders else shocks)
    strategy = STRATEGIES[seed % 3](batches=LEVEL_BATCHES)
    client = new_client(strategy, "AB", constraints=["z >= 9"], status_quo="A", seed=seed)

    def mean(rows: pd.DataFrame) -> pd.Series:
        return level[rows["trial_index"]] - 2 * (rows["arm"] == "B")

    metrics = {"y": by_arm(B=0.1), "z": lambda rows, rng: rng.normal(mean(rows), 2)}
    rows = run(client, LEVEL_BATCHES, 2000, seed, **metrics)
    protected = (client.get_plans()["unprotected_share"] == 0).to_numpy()
    broken = protected & (mean(rows).groupby(rows["trial_index"]).mean() < 9).to_numpy()
    found = {"protected": protected[2:].sum(), "broken": broken[2:].sum(), "second": broken[1]}
    return found | {"share": rows["arm"].eq("B")[rows["trial_index"] > 1].mean()}


def drifting_level(bench: Bench) -> None:
    rows = {}
    for drift, wanders in (0, False), (0.2, False), (0.15, True):
        runs = repeated(bench, 300, level_run, drift, wanders)
        cells = {
            "runs": str(len(runs)),
            "batch 2 broken, %": percent(runs["second"]),
            "later batches protected": f"{runs['protected'].sum():.0f}",
            "broken, %": percent(runs["broken"], runs["protected"]),
            "B's share, % (50 fits)": percent(runs["share"]),
        }
        rows[f"the level {'wanders' if wanders else 'wobbles'} by {drift}"] = pd.Series(cells)
    show("An absolute bound. One batch shows nothing of drift", rows)


if __name__ == "__main__":
    Bench(__doc__).run(breaches, campaign, all_safe, drifting_level)
