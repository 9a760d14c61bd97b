"""REAL-Bandit on a simulated catalogue of 100 offers and 50 features, with three hidden tastes."""

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, low_rank_tables, real_strategy

N_OFFERS, N_FEATURES, BATCHES, BATCH_SIZE = 100, 50, 12, 200


def main() -> None:
    rng = np.random.default_rng(0)
    offers = pd.Index([f"offer_{index}" for index in range(N_OFFERS)])
    features = [f"x{index}" for index in range(N_FEATURES)]
    slopes = rng.normal(size=(N_FEATURES, 3)) @ rng.normal(size=(3, N_OFFERS)) / N_FEATURES**0.5

    client = BatchClient(random_seed=0)
    offer = ChoiceParameterConfig("offer", offers.tolist(), "str", is_ordered=False)
    client.configure_experiment(parameters=[offer])
    client.configure_optimization(objective="spend")
    client.set_generation_strategy(real_strategy(batches=BATCHES, features=features))

    for number in range(BATCHES):
        people = rng.normal(size=(BATCH_SIZE, N_FEATURES))
        ids = number * BATCH_SIZE + np.arange(BATCH_SIZE)
        batch = client.get_next_batch(pd.DataFrame(people, columns=features).assign(unit_id=ids))
        means = people @ slopes
        earned = means[np.arange(BATCH_SIZE), offers.get_indexer(batch["offer"])]
        spend = earned + rng.normal(size=BATCH_SIZE)
        client.attach_outcomes(pd.DataFrame({"unit_id": ids, "spend": spend}))
        print(f"Batch {number + 1}: {earned.sum() / means.max(1).sum():.0%} of the best possible")

    tables = low_rank_tables(client.experiment)
    print(f"Fitted rank: {tables.rank}")
    print(tables.singular_values.head(5).to_string(index=False))


if __name__ == "__main__":
    main()
