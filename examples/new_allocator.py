"""An allocator of your own: favour, for each person, the arms whose upper bound is highest."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, LinearBelief, Plan, Share, make_strategy, register


@register("examples.OptimisticPolicy")
@dataclass(frozen=True)
class OptimisticPolicy:
    belief: LinearBelief
    optimism: float

    def log_weights(self, design, allowed):
        sd = self.belief.variance(design).sqrt()
        upper = self.belief.predict(design) + self.optimism * sd
        return upper / sd.mean(-1, keepdim=True)


@register("examples.Optimistic")
@dataclass(frozen=True)
class Optimistic:
    optimism: float = 1.0

    def plan(self, batch, generator):
        if not batch.informed:
            return batch.even_plan()
        return Plan(OptimisticPolicy(batch.belief, self.optimism), {"optimism": self.optimism})


if __name__ == "__main__":
    client, rng = BatchClient(random_seed=0), np.random.default_rng(0)
    email = ChoiceParameterConfig("email", ["A", "B", "C"], "str", is_ordered=False)
    client.configure_experiment(parameters=[email])
    client.configure_optimization(objective="visit")
    # Limits need no code in the allocator.
    strategy = make_strategy(Optimistic(), features=["age"], shares=[Share(least=0.1)])
    client.set_generation_strategy(strategy)

    for week in range(4):
        units = pd.DataFrame({"unit_id": 1000 * week + np.arange(1000)})
        batch = client.get_next_batch(units.assign(age=rng.uniform(18, 80, 1000)))
        rate = batch["email"].map({"A": 0.10, "B": 0.18, "C": 0.12})
        client.attach_outcomes(batch.assign(visit=rng.random(1000) < rate))

    print(batch["email"].value_counts(normalize=True))
    print("Best single arm:", client.get_best_parameterization()[0]["email"])
