"""Small simulated experiments, run through the public interface."""

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient


def choice(name, values, ordered=False):
    kind = type(values[0]).__name__
    return ChoiceParameterConfig(name=name, values=values, parameter_type=kind, is_ordered=ordered)


def new_client(
    strategy, arms="ABC", *, objective="y", constraints=None, status_quo=None, seed=0, **setup
):
    client = BatchClient(random_seed=seed)
    client.configure_experiment(**{"parameters": [choice("arm", list(arms))]} | setup)
    if status_quo is not None:
        client.set_status_quo({"arm": status_quo})
    client.configure_optimization(objective=objective, outcome_constraints=constraints)
    client.set_generation_strategy(strategy)
    return client


def people(number, size=200, seed=0):
    """Batch `number`, with ids that no other batch has."""
    rng = np.random.default_rng([seed, number])
    return pd.DataFrame(
        {
            "unit_id": np.arange(size) + number * 10**7,
            "x": rng.integers(0, 2, size),
            "age": rng.normal(40, 10, size),
            "region": rng.choice(["north", "south", "west"], size),
        }
    )


def by_arm(**means):
    """Outcomes with unit noise around each arm's mean."""
    return lambda rows, rng: rows["arm"].map(means).fillna(0) + rng.normal(size=len(rows))


def outcomes_for(units, batch, seed=0, **metrics):
    rows = batch.join(units.drop(columns="unit_id"))
    rng = np.random.default_rng([seed, 99, batch["trial_index"].iloc[0]])
    values = {name: metric(rows, rng) for name, metric in metrics.items()}
    return batch[["unit_id"]].assign(**values)


def run(client, numbers, size=200, seed=0, **metrics):
    """Run some batches in full; returns their assignments, joined to the features."""
    tables = []
    for number in range(numbers) if isinstance(numbers, int) else numbers:
        units = people(number, size, seed)
        batch = client.get_next_batch(units)
        client.attach_outcomes(outcomes_for(units, batch, seed, **metrics))
        tables.append(batch.join(units.drop(columns="unit_id")))
    return pd.concat(tables, ignore_index=True)


def probabilities(client, trial_index=None):
    """Logged probabilities, with the arms' values as column names."""
    values = {name: arm.parameters["arm"] for name, arm in client.experiment.arms_by_name.items()}
    return client.get_probabilities(trial_index).rename(columns=values)


def leaves(cards):
    return [leaf for card in cards for leaf in card.flatten()]
