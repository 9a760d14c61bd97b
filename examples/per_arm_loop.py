"""A hand-written loop with no units: per-arm means go in, and arm weights come out."""

import pandas as pd
from ax.core import (
    ChoiceParameter,
    Data,
    Experiment,
    Metric,
    Objective,
    OptimizationConfig,
    ParameterType,
    SearchSpace,
)
from simulated import VISIT_RATE, rng

from ax_rho import rho_strategy

email = ChoiceParameter("email", ParameterType.STRING, ["A", "B", "C"], False, sort_values=False)
objective = Objective(expression="visit", metric_name_to_signature={"visit": "visit"})
experiment = Experiment(
    SearchSpace([email]),
    optimization_config=OptimizationConfig(objective),
    tracking_metrics=[Metric("visit")],
)
strategy = rho_strategy(batches=3, seed=0)

for _ in range(3):
    trial = experiment.new_batch_trial(generator_runs=strategy.gen(experiment)[0])
    trial.mark_running(no_runner_required=True)
    rows = []
    for arm, weight in trial.normalized_arm_weights().items():
        visited = pd.Series(rng.random(round(3000 * weight)) < VISIT_RATE[arm.parameters["email"]])
        rows.append({"arm_name": arm.name, **visited.agg(["mean", "sem"]), "n": len(visited)})
    labels = {"trial_index": trial.index, "metric_name": "visit", "metric_signature": "visit"}
    experiment.attach_data(Data(df=pd.DataFrame(rows).assign(**labels)))
    trial.mark_completed()
    print({arm.parameters["email"]: round(w, 2) for arm, w in trial.arm_weights.items()})

print("Best single arm:", trial.generator_runs[0].best_arm_predictions[0].parameters["email"])
