"""Simulations through `BatchClient`: limits that must hold, and what the model costs or saves.

python -m benchmarks limits.limits_and_models [budget] [guardrail] [useless_features] [factorial]
"""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from ax_rho import InfeasibleLimits, real_strategy, rho_strategy, top_two_strategy
from benchmarks.support.reporting import Bench, show
from integration_tests.helpers import choice, new_client, people, run

STRATEGIES = [rho_strategy, top_two_strategy, real_strategy]


def repeated(bench, task, count, *arguments):
    jobs = (delayed(task)(seed, *arguments) for seed in range(bench.count(count)))
    return np.array(Parallel(bench.args.workers)(jobs), float)


def mean_and_error(values, form="{:.1f}"):
    return f"{form} ± {form}".format(values.mean(), values.std(ddof=1) / len(values) ** 0.5)


def noisy(means):
    return lambda rows, rng: rng.normal(rows["arm"].map(means))


def budget_run(seed):
    rng, size = np.random.default_rng(seed), (30, 300, 10_000)[seed // 3 % 3]
    cost = pd.Series([0, *rng.uniform(0.5, 2, 3)], list("ABCD"))
    bound = round(rng.uniform(0.05, 0.3), 3)
    options = {"features": ["age"], "arms": cost.rename_axis("arm").reset_index(name="cost")}
    strategy = STRATEGIES[seed % 3](batches=3, **options)
    client = new_client(strategy, "ABCD", constraints=[f"cost <= {bound}"], seed=seed)
    rows = run(client, 3, size, seed, y=noisy(cost * rng.uniform(0.1, 0.4, 4)))
    used = rows["arm"].map(cost).groupby(rows["trial_index"]).mean() / bound
    return (used > 1).sum(), used.mean() if size == 10_000 else np.nan, used.min()


def budget(bench: Bench) -> None:
    broken, used, least = repeated(bench, budget_run, 1000).T
    large = ~np.isnan(used)
    row = {
        "runs": str(len(broken)),
        "batches over budget": f"{broken.sum():.0f}",
        "% used at 10,000 units": mean_and_error(100 * used[large]),
        "least": f"{100 * least[large].min():.1f}",
    }
    show("A known budget: three batches of 30, 300 or 10,000", {"all strategies": pd.Series(row)})


def guardrail_run(seed, relative):
    """Arms that help the objective harm the guarded metric, by amounts not told."""
    rng = np.random.default_rng(seed)
    harm = pd.Series([0, *rng.uniform(-0.1, 0.8, 3)], list("ABCD"))
    constraint = "z >= 0.98 * baseline" if relative else "z >= 4.85"
    strategy = STRATEGIES[seed % 3](batches=4, features=["age"])
    client = new_client(strategy, "ABCD", constraints=[constraint], status_quo="A", seed=seed)
    try:
        run(client, 4, 1000, seed, y=noisy(harm / 2), z=noisy(5 - harm))
    except InfeasibleLimits:
        return 0, 0, 0
    rows = client.get_assignments()
    true_mean = (5 - rows["arm"].map(harm)).groupby(rows["trial_index"]).mean()
    claimed = (client.get_plans()["unprotected_share"] == 0).to_numpy()
    return claimed.sum(), (true_mean[claimed] < (4.9 if relative else 4.85)).sum(), 3


def guardrail(bench: Bench) -> None:
    rows = {}
    for name, relative in (("relative to the status quo", True), ("absolute", False)):
        claimed, broken, later = repeated(bench, guardrail_run, 500, relative).T
        rate = broken.sum() / claimed.sum()
        error = (broken - rate * claimed).std() * len(broken) ** 0.5 / claimed.sum()
        rows[name] = pd.Series(
            {
                "batches that claimed it": f"{claimed.sum():.0f} of {later.sum():.0f}",
                "broken, %": f"{100 * rate:.2f} ± {100 * error:.2f}",
            }
        )
    show("A 99% guardrail: batches 2 to 4, of 1,000 units each", rows)


def useless_run(seed, n_arms, size, effect):
    rng, names = np.random.default_rng(seed), [f"f{i}" for i in range(10)]
    truth = rng.normal(0, effect, n_arms)
    tables = [pd.DataFrame(rng.normal(size=(size, 10)), columns=names) for _ in range(6)]
    noise, regrets = rng.normal(size=(5, n_arms, size)), []
    for features in ([], names):
        client = new_client(rho_strategy(batches=5, features=features), range(n_arms), seed=seed)
        for number, table in enumerate(tables[:5]):
            batch = client.get_next_batch(table.assign(unit_id=table.index + number * size))
            arm, turn = batch["arm"].to_numpy(), batch.groupby("arm").cumcount()
            client.attach_outcomes(batch.assign(y=truth[arm] + noise[number, arm, turn]))
        regrets.append(truth.max() - truth[client.recommend(tables[5])["arm"]].mean())
    return regrets[1] - regrets[0], truth.max() - truth.mean()


def useless_features(bench: Bench) -> None:
    rows = {}
    for n_arms, size, effect in ((3, 200, 0.1), (10, 200, 0.1), (5, 1000, 0.05), (5, 100, 0.3)):
        extra, gap = repeated(bench, useless_run, 150, n_arms, size, effect).T
        name = f"{n_arms} arms, 5 batches of {size}, effects {effect} of the noise"
        rows[name] = pd.Series(
            {"extra regret, % of the gap": mean_and_error(100 * extra / gap.mean())}
        )
    show("Ten useless features, with RHO", rows)


def factorial_run(seed, additive_share):
    """Regret is its expectation given the data under the true prior: the same mean, less noise."""
    rng, levels = np.random.default_rng(seed), list("pqrs")
    cells = pd.MultiIndex.from_product([levels] * 3)
    alike = sum(codes[:, None] == codes for codes in cells.codes) / 3
    prior = 0.3**2 * (additive_share * alike + (1 - additive_share) * np.eye(64))
    truth, labels = np.linalg.cholesky(prior) @ rng.normal(size=64), cells.map("".join)
    draws, regrets = rng.normal(size=(64, 2000)), []
    for parameters in ([choice(n, levels) for n in "abc"], [choice("a", list(labels))]):
        client = new_client(rho_strategy(batches=4), parameters=parameters, seed=seed)
        names, noise = [p.name for p in parameters], np.random.default_rng([seed, 1])
        count, total = np.zeros((2, 64))
        for number in range(4):
            batch = client.get_next_batch(people(number, 200))
            arm = labels.get_indexer(batch[names].astype(object).sum(axis=1))
            outcome = noise.normal(truth[arm])
            client.attach_outcomes(batch.assign(y=outcome))
            count += np.bincount(arm, minlength=64)
            total += np.bincount(arm, outcome, minlength=64)
        covariance = np.linalg.inv(np.linalg.inv(prior) + np.diag(count))
        mean, best = covariance @ total, client.get_best_parameterization()[0]
        top = (mean[:, None] + np.linalg.cholesky(covariance) @ draws).max(0).mean()
        regrets.append(top - mean[labels.get_loc("".join(best[name] for name in names))])
    return regrets


def factorial(bench: Bench) -> None:
    rows = {}
    for name, share in (("95% additive", 0.95), ("not additive", 0.0)):
        crossed, unrelated = repeated(bench, factorial_run, 480, share).T
        ratio = crossed.mean() / unrelated.mean()
        error = (crossed - ratio * unrelated).std() / len(crossed) ** 0.5 / unrelated.mean()
        rows[name] = pd.Series(
            {"regret, % of unrelated arms'": f"{100 * ratio:.0f} ± {100 * error:.0f}"}
        )
    show("A 4 x 4 x 4 factorial: four batches of 200, effects 0.3 of the noise", rows)


if __name__ == "__main__":
    Bench(__doc__).run(budget, guardrail, useless_features, factorial)
