"""A BoTorch model as the outcome model: Top-Two sampling on a `SingleTaskGP`.

A coupon works on the middle-aged only, which no straight line in age can show.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood

from ax_rho import BatchClient, BoTorchModel, register, top_two_strategy


@register("examples.GaussianProcess")
@dataclass(frozen=True)
class GaussianProcess(BoTorchModel):
    tuning_rows: int = 150  # Fields are stored with the experiment.

    def build(self, inputs, outcomes, weights):
        # Tuning costs the cube of its rows at every step, so it gets a sample of them.
        tuned = SingleTaskGP(inputs[: self.tuning_rows], outcomes[: self.tuning_rows])
        likelihood = ExactMarginalLogLikelihood(tuned.likelihood, tuned)
        fit_gpytorch_mll(likelihood, optimizer_kwargs={"options": {"maxiter": 15}})
        return SingleTaskGP(
            inputs, outcomes, likelihood=tuned.likelihood, covar_module=tuned.covar_module
        )


if __name__ == "__main__":
    client, rng = BatchClient(random_seed=0), np.random.default_rng(0)
    offer = ChoiceParameterConfig("offer", ["none", "coupon"], "str", is_ordered=False)
    client.configure_experiment(parameters=[offer])
    client.configure_optimization(objective="spend")
    client.set_generation_strategy(top_two_strategy(features=["age"], model=GaussianProcess()))

    for week in range(3):
        units = pd.DataFrame({"unit_id": 100 * week + np.arange(100)})
        units["age"] = rng.uniform(18, 80, 100)
        batch = client.get_next_batch(units)
        gain = np.where(units["age"].between(35, 62), 2, -2) * (batch["offer"] == "coupon")
        client.attach_outcomes(batch.assign(spend=rng.normal(20 + gain)))

    advice = client.recommend(pd.DataFrame({"age": [22, 48, 75]}))
    print("At 22, 48 and 75:", ", ".join(advice["offer"]))
