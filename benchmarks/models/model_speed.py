"""What the default model costs in time and memory.

python -m benchmarks models.model_speed [curves_off] [curves_on] [long_run] [wide] [million]

`--scale` below 1 leaves out the forest on 400,000 rows, which takes minutes. Run `wide` and
`million` in a process each: they report its peak memory.
"""

import statistics

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor

from ax_rho import BatchClient, rho_strategy
from benchmarks.support import workload
from benchmarks.support.reporting import Bench, show
from benchmarks.support.timing import seconds


def new_client(batches, n_arms, n_features, **options):
    client = workload.configure(
        BatchClient(random_seed=0), batches=batches, n_arms=n_arms, n_features=0
    )
    features = workload.feature_names(n_features)
    client.set_generation_strategy(rho_strategy(batches=batches, features=features, **options))
    return client


def curved_outcomes(people, batch):
    """Each offer suits a stretch of x0 and x1, and all share a U in x2."""
    outcomes, offer = workload.outcomes(people, batch), batch["offer"].to_numpy(dtype=int)
    curve = np.sin(2 * people["x0"] + offer) * np.cos(people["x1"]) + people["x2"] ** 2 / 4
    return outcomes.assign(spend=outcomes["spend"] + curve)


def rounds(client, n_rounds, n_units, n_features, outcomes=workload.outcomes, log=None):
    """Seconds to assign each batch and attach its outcomes."""
    times = []
    for number in range(n_rounds):
        people, got = workload.units(number, n_units, max(n_features, 1)), []
        assign = seconds(lambda p=people, got=got: got.append(client.get_next_batch(p)))
        found = outcomes(people, got[0])
        times.append(assign + seconds(lambda found=found: client.attach_outcomes(found)))
        if log is not None:
            log.append(people.assign(offer=got[0]["offer"].astype(int), spend=found["spend"]))
    return times


def curves_off(bench):
    rows = {}
    for n_units, n_arms, n_features in (
        (1000, 3, 0),
        (700, 8, 14),
        (10_000, 10, 20),
        (120_000, 12, 17),
    ):
        times = {
            model: rounds(new_client(8, n_arms, n_features, model=model), 8, n_units, n_features)
            for model in ("linear", "default")
        }
        mean = {model: statistics.mean(values[1:]) for model, values in times.items()}
        rows[f"{n_units:,} units, {n_arms} arms, {n_features} features"] = pd.Series(
            {f"{model}, ms": f"{1e3 * value:.0f}" for model, value in mean.items()}
            | {"ratio": f"{mean['default'] / mean['linear']:.2f}"}
        )
    show("A linear truth: the mean of rounds 2 to 8", rows)


def forest_seconds(log, n_features):
    """Stock extra trees for each arm on all batches but the last, which they then score."""
    seen, names = pd.concat(log[:-1]), workload.feature_names(n_features)

    def fit_and_predict():
        for _, rows in seen.groupby("offer"):
            ExtraTreesRegressor().fit(rows[names], rows["spend"]).predict(log[-1][names])

    return seconds(fit_and_predict)


def curves_on(bench):
    cases = [(4000, 2, 10), (4000, 10, 16), (400_000, 10, 16)]
    rows = {}
    for n_rows, n_arms, n_features in cases[: 3 if bench.args.scale >= 1 else 2]:
        client, log = new_client(10, n_arms, n_features), []
        # The ninth batch is planned on eight, and that is a round in which curves are relearned.
        times = rounds(client, 10, n_rows // 8, n_features, curved_outcomes, log)
        forest = forest_seconds(log[:9], n_features)
        rows[f"{n_rows:,} rows, {n_arms} arms, {n_features} features"] = pd.Series(
            {
                "forest, s": f"{forest:.2f}",
                "round that learns curves, s": f"{times[8]:.2f}",
                "next round, s": f"{times[9]:.2f}",
                "forest / first": f"{forest / times[8]:.1f}",
                "forest / second": f"{forest / times[9]:.1f}",
            }
        )
    show("A curved truth: a whole round, beside a forest's fit and predict", rows)


def long_run(bench):
    def changing(people, batch):
        """The best offer changes every hundred batches."""
        outcomes, number = workload.outcomes(people, batch), batch["trial_index"].iloc[0]
        best = batch["offer"].to_numpy(dtype=int) == number // 100 % 4
        return outcomes.assign(spend=outcomes["spend"] + 0.5 * best)

    times = rounds(new_client(1000, 4, 3), 505, 100, 3, changing)
    early, late = (statistics.median(times[number - 5 : number + 4]) for number in (10, 500))
    figures = {"10th, ms": 1e3 * early, "500th, ms": 1e3 * late, "ratio": late / early}
    show("Batches of 100 whose best arm changes", {"RHO": pd.Series(figures).round(1)})


def peak(title, n_arms, n_features, n_units, outcomes):
    before, client = workload.memory("VmRSS"), new_client(4, n_arms, n_features)
    times = rounds(client, 3, n_units, n_features, outcomes)
    people = workload.units(9, n_units, n_features)
    figures = {
        "last round, s": times[-1],
        "recommend, s": seconds(lambda: client.recommend(people)),
    }
    figures["peak GB above the start"] = (workload.memory("VmHWM") - before) / 1e9
    figures["a batch's GB"] = people.memory_usage().sum() / 1e9
    show(title, {"RHO": pd.Series(figures).round(2)})


def wide(bench):
    peak(
        "Three batches of 4,000 over 200 arms, with 315 columns", 200, 314, 4000, workload.outcomes
    )


def million(bench):
    peak("Three batches of a million over 10 arms, with curves", 10, 10, 10**6, curved_outcomes)


if __name__ == "__main__":
    workload.quiet()
    Bench(__doc__).run(curves_off, curves_on, long_run, wide, million)
