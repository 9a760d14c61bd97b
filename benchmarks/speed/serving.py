"""The exported policy against `recommend`: agreement, the time for one person, and memory.

Run: python -m benchmarks speed.serving [PEOPLE]
"""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy, uniform_strategy
from benchmarks.support.timing import median_seconds
from benchmarks.support.workload import quiet

NUMBERS = [f"x{column}" for column in range(8)]
FEATURES = [*NUMBERS, "town"]
ARMS = pd.DataFrame({"offer": list("ABCDEFGH"), "cost": np.arange(8) % 3})
RUNS = {
    "RHO": (rho_strategy, None),
    "RHO, budget": (rho_strategy, ["cost <= 0.5"]),
    "Top-Two, linear": (partial(top_two_strategy, model="linear"), None),
    "REAL": (real_strategy, None),
    "even split": (uniform_strategy, None),
}
PERSON = {name: [0.5] for name in NUMBERS} | {"town": ["t3"]}
# Unlike getrusage, this peak starts afresh in a child process.
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def customers(number: int, size: int) -> pd.DataFrame:
    rng = np.random.default_rng(number)
    table = pd.DataFrame(rng.normal(size=(size, len(NUMBERS))), columns=NUMBERS)
    table["x1"] = np.exp(2 * table["x1"]).mask(rng.random(size) < 0.1)
    towns = [f"t{town}" for town in range(10 + number)]
    return table.assign(unit_id=np.arange(size) + number * 10**7, town=rng.choice(towns, size))


def trained(strategy, constraints) -> BatchClient:
    client, rng = BatchClient(random_seed=0), np.random.default_rng(0)
    offer = ChoiceParameterConfig("offer", list(ARMS["offer"]), "str", is_ordered=False)
    client.configure_experiment([offer])
    client.configure_optimization(objective="y", outcome_constraints=constraints)
    client.set_generation_strategy(strategy(batches=2, features=FEATURES, arms=ARMS))
    for number in range(2):
        batch = client.get_next_batch(units := customers(number, 3000))
        arm = batch["offer"].map(ord)
        client.attach_outcomes(batch.assign(y=rng.normal(np.sin(arm + 2 * units["x0"]), 0.5)))
    return client


def peak_megabytes(code: str) -> float:
    result = subprocess.run(
        [sys.executable, "-c", f"{code};{PEAK}"], capture_output=True, check=True
    )
    return int(result.stdout.split()[-1]) / 1024


def main(n_people: int = 50_000) -> None:
    quiet()
    people, folder = customers(5, n_people), tempfile.TemporaryDirectory()
    feed = {name: people[name].to_numpy(object if name == "town" else float) for name in FEATURES}
    one, person = {name: values[:1] for name, values in feed.items()}, people[:1].assign(town="t3")
    model, saved = f"{folder.name}/policy.onnx", f"{folder.name}/run.json"
    for name, run in RUNS.items():
        client = trained(*run)
        client.export_recommendation(model, people=people)
        session = onnxruntime.InferenceSession(model)
        same = (session.run(None, feed)[0] == client.recommend(people)["arm_name"]).mean()
        served = median_seconds(partial(session.run, None, one), 200)
        asked = median_seconds(partial(client.recommend, person), 10)
        print(
            f"{name}: {same:.3%} of {n_people:,} agree; one person takes {served * 1e3:.3f} ms "
            f"against {asked * 1e3:.1f} ms, a ratio of {served / asked:.3f} (target: under 0.1)"
        )
    client.save_to_json_file(saved)
    light = peak_megabytes(
        f"import onnxruntime as o;o.InferenceSession({model!r}).run(None, {PERSON})"
    )
    heavy = peak_megabytes(
        "import ax_rho, pandas;"
        f"ax_rho.BatchClient.load_from_json_file({saved!r}).recommend(pandas.DataFrame({PERSON}))"
    )
    print(
        f"Memory: {light:.0f} MB against {heavy:.0f} MB, {light / heavy:.2f} (target: under 0.25)"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
