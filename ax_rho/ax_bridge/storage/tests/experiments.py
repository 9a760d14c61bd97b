"""A small batch experiment made of stock Ax parts."""

import pandas as pd
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig
from ax.core.data import Data

from ax_rho import BatchClient


def new_client(storage_config=None, random_seed=None, name="trial", cls=BatchClient):
    client = cls(storage_config=storage_config, random_seed=random_seed)
    client.configure_experiment(
        name=name,
        parameters=[
            RangeParameterConfig(name="x", bounds=(0, 1), parameter_type="float"),
            ChoiceParameterConfig(
                name="email", values=["a", "b", "c"], parameter_type="str", is_ordered=False
            ),
        ],
    )
    client.configure_optimization(objective="visit - 2 * cost")
    client.configure_generation_strategy(method="random_search", initialization_random_seed=0)
    return client


def add_batch(client, rows="rows"):
    with client._transaction():
        experiment = client._experiment
        runs = client._generation_strategy.gen(experiment, n=3)[0]
        trial = experiment.new_batch_trial(generator_runs=runs)
        trial.update_run_metadata({"ours": {"rows": rows}})
        trial.mark_running(no_runner_required=True)
    return trial.index


def finish_batch(client, index, mean=0.5):
    with client._transaction():
        trial = client._experiment.trials[index]
        frame = pd.DataFrame({"arm_name": list(trial.arms_by_name)}).assign(
            trial_index=index, metric_name="visit", metric_signature="visit", mean=mean, sem=0.25
        )
        client._experiment.attach_data(Data(df=frame))
        trial.update_run_metadata({"ours": {**trial.run_metadata["ours"], "outcomes": mean}})
        trial.mark_completed()


def describe(client):
    """What a user could observe, in plain values that later changes cannot reach."""
    experiment, strategy = client._experiment, client._generation_strategy
    return {
        "seed": client._random_seed,
        "properties": repr(experiment._properties),
        "parameters": list(experiment.parameters),
        "objective": sorted(experiment.optimization_config.objective.metric_weights),
        "metrics": sorted(experiment.metrics),
        "arms": {name: dict(arm.parameters) for name, arm in experiment.arms_by_name.items()},
        "by_status": {key: set(value) for key, value in experiment.trial_indices_by_status.items()},
        "trials": [
            (index, trial.status, repr(trial.run_metadata), [arm.name for arm in trial.arms])
            for index, trial in experiment.trials.items()
        ],
        "abandoned": [arm.name for t in experiment.trials.values() for arm in t.abandoned_arms],
        "data": [
            (row.trial_index, row.arm_name, f"{row.mean:.12g}")
            for row in experiment.lookup_data().df.itertuples()
        ],
        "node": strategy.current_node_name,
        "runs": [[arm.signature for arm in run.arms] for run in strategy._generator_runs],
    }
