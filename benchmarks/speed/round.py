"""One round through `BatchClient` beside MABWiser and Vowpal Wabbit, and a sweep of every call.

python -m benchmarks speed.round [peers] [sweep]
"""

import gc
import logging
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from ax.orchestration.orchestrator import Orchestrator
from ax.orchestration.orchestrator_options import OrchestratorOptions, TrialType

from ax_rho import (
    BatchClient,
    UnitMetric,
    UnitRunner,
    real_strategy,
    rho_strategy,
    top_two_strategy,
)
from benchmarks.support import workload
from benchmarks.support.reporting import Bench, show
from benchmarks.support.timing import seconds

N_FEATURES = 20
FIRST_BATCH = 10_000  # At most; it is not timed.
FEATURES = workload.feature_names(N_FEATURES)
STRATEGIES = {"RHO": rho_strategy, "Top-Two": top_two_strategy, "REAL": real_strategy}


def new_client(strategy, n_arms):
    client = workload.configure(BatchClient(random_seed=0), batches=8, n_arms=n_arms, n_features=0)
    client.set_generation_strategy(strategy(batches=8, features=FEATURES))
    return client


def our_round(client, people):
    batch = []
    assign = seconds(lambda: batch.append(client.get_next_batch(people)))
    outcomes = workload.outcomes(people, batch[0])
    return assign, seconds(lambda: client.attach_outcomes(outcomes))


def mabwiser_round(bandit, people):
    contexts, arms = people.drop(columns="unit_id").to_numpy(), []
    predict = seconds(lambda: arms.extend(bandit.predict(contexts)))
    chosen = np.array(arms)
    rewards = workload.outcomes(people, pd.DataFrame({"offer": chosen}))["spend"].to_numpy()
    return predict + seconds(lambda: bandit.partial_fit(chosen, rewards, contexts))


def vowpal_round(workspace, people):
    lines, chances = [], []

    def predict():
        template = "| " + " ".join(f"{name}:%.6g" for name in FEATURES)
        lines.extend(template % tuple(row) for row in people[FEATURES].to_numpy().tolist())
        chances.extend(workspace.predict(line) for line in lines)

    elapsed, table = seconds(predict), np.array(chances)
    arms = (table.cumsum(1) < np.random.default_rng(0).random((len(table), 1))).sum(1).clip(max=9)
    rewards = workload.outcomes(people, pd.DataFrame({"offer": arms}))["spend"]
    logged = zip(
        arms.tolist(), rewards, table[np.arange(len(arms)), arms].tolist(), lines, strict=True
    )
    return elapsed + seconds(
        lambda: [workspace.learn(f"{a + 1}:{-r:.6g}:{p:.6g} {line}") for a, r, p, line in logged]
    )


def peers(bench: Bench) -> None:
    from mabwiser.mab import MAB, LearningPolicy
    from vowpalwabbit import Workspace

    rows = {}
    for n_units in (1000, 100_000):
        first = workload.units(99, n_units, N_FEATURES)
        bandit = MAB(list(range(10)), LearningPolicy.LinTS(alpha=1.0), seed=0)
        bandit.fit(np.arange(n_units) % 10, first["x1"].to_numpy(), first[FEATURES].to_numpy())
        workspace = Workspace("--cb_explore 10 --quiet")
        clients = {name: new_client(STRATEGIES[name], 10) for name in ("RHO", "Top-Two")}
        times = {name: [] for name in (*clients, "MABWiser", "Vowpal Wabbit")}
        for part in range(6):
            people = workload.units(part, n_units, N_FEATURES)
            for name, client in clients.items():
                times[name].append(sum(our_round(client, people)))
            times["MABWiser"].append(mabwiser_round(bandit, people))
            times["Vowpal Wabbit"].append(vowpal_round(workspace, people))
        median = {name: statistics.median(values[1:]) for name, values in times.items()}
        rows[f"{n_units:,} units"] = pd.Series(
            {f"{name}, ms": f"{1e3 * value:.0f}" for name, value in median.items()}
            | {
                "MABWiser / RHO": f"{median['MABWiser'] / median['RHO']:.1f}",
                "Vowpal Wabbit / Top-Two": f"{median['Vowpal Wabbit'] / median['Top-Two']:.1f}",
            }
        )
    show("Assign, then attach: 10 arms, 20 features, median of rounds 2 to 6", rows)


class Campaign(UnitRunner):
    def __init__(self, n_units):
        self.n_units, self.people = n_units, None

    def get_units(self, batch_number):
        self.people = workload.units(batch_number, self.n_units, N_FEATURES)
        return self.people

    def deliver(self, trial, assignment):
        """Nothing is sent."""


class Spend(UnitMetric):
    def get_outcomes(self, trial, assignment):
        return workload.outcomes(trial.experiment.runner.people, assignment)


def every_call(strategy, n_units, n_arms, path):
    client = new_client(strategy, n_arms)
    our_round(client, workload.units(0, min(n_units, FIRST_BATCH), N_FEATURES))
    people = workload.units(1, n_units, N_FEATURES)
    times = dict(zip(("assign", "attach"), our_round(client, people), strict=True))
    calls = {
        "recommend": lambda: client.recommend(people),
        "best": client.get_best_parameterization,
        "predict": lambda: client.predict([{"offer": 0}]),
        "probabilities": lambda: client.get_probabilities(1),
        "effects": client.estimate_effects,
        "save": lambda: client.save_to_json_file(path),
        "load": lambda: BatchClient.load_from_json_file(path),
    }
    times |= {name: seconds(call) for name, call in calls.items()}
    return times | {"Orchestrator round": orchestrated(client, n_units)}


def orchestrated(client, n_units):
    client.configure_runner(Campaign(n_units))
    client.configure_metrics([Spend("spend")])
    options = OrchestratorOptions(
        trial_type=TrialType.BATCH_TRIAL,
        init_seconds_between_polls=0,
        min_seconds_before_poll=0,
        logging_level=logging.WARNING,
    )
    orchestrator = Orchestrator(client.experiment, client._generation_strategy, options)
    return seconds(lambda: orchestrator.run_n_trials(1))


def sweep(bench: Bench) -> None:
    """`--scale` below 1 leaves out the million units."""
    with tempfile.TemporaryDirectory() as folder:
        for n_units in (100, 10_000, 1_000_000)[: 3 if bench.args.scale >= 1 else 2]:
            rows = {}
            for n_arms in (2, 20, 200):
                for name, strategy in STRATEGIES.items():
                    gc.collect()  # An experiment and its trials refer to each other.
                    times = every_call(strategy, n_units, n_arms, Path(folder) / "state.json")
                    rows[f"{name}, {n_arms} arms"] = pd.Series(times).map("{:.3f}".format)
            show(f"Seconds for the second batch of {n_units:,} units, with 20 features", rows)


if __name__ == "__main__":
    Bench(__doc__).run(peers, sweep)
