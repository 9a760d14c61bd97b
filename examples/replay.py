"""Runs a `BatchClient` against the table of a finished randomized trial. Used by other examples."""

import numpy as np
import pandas as pd

from ax_rho import BatchClient


def replay(
    client: BatchClient,
    trial: pd.DataFrame,
    *,
    arm: str,
    features: list[str],
    batches: int,
    batch_size: int,
) -> None:
    """Enrol the trial's people in random order.

    Each one gets the outcomes of a real participant with the same features who had that arm.
    """
    rng = np.random.default_rng(0)
    people = trial[features].sample(batches * batch_size, random_state=rng, ignore_index=True)
    people["unit_id"] = people.index
    metrics = [name for name in client.experiment.metrics if name in trial]
    stand_ins = trial.groupby([*features, arm], observed=True).indices
    for start in range(0, len(people), batch_size):
        units = people[start : start + batch_size]
        batch = client.get_next_batch(units)
        rows = np.empty(len(units), int)
        alike = units.assign(**{arm: batch[arm]}).groupby([*features, arm], observed=True)
        for kind, members in alike.indices.items():
            rows[members] = rng.choice(stand_ins[kind], len(members))
        client.attach_outcomes(trial[metrics].iloc[rows].assign(unit_id=units["unit_id"].array))


def shares_by_batch(client: BatchClient, arm: str) -> str:
    assigned = client.get_assignments()
    shares = pd.crosstab(assigned["trial_index"], assigned[arm], normalize="index")
    return shares.to_string(float_format="{:.0%}".format)
