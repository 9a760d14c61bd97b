"""One batch a day for a week, with quiet weekends on which another e-mail works best."""

import pandas as pd
from simulated import EMAIL, customers, rng

from ax_rho import BatchClient, rho_strategy

week = pd.DataFrame(
    {
        "batch": range(1, 8),
        "day": ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"],
        "n_units": [3000] * 5 + [1000] * 2,
    }
)

client = BatchClient(random_seed=0)
client.configure_experiment(parameters=[EMAIL])
client.configure_optimization(objective="visit")
client.set_generation_strategy(rho_strategy(batches=7, features=["day"], forecast=week))

for number, day, size in week.itertuples(index=False):
    units = customers(number, 3000)[:size].assign(day=day)
    batch = client.get_next_batch(units)
    rate = 0.1 + 0.1 * (batch["email"] == ("C" if day in ("Sat", "Sun") else "B"))
    client.attach_outcomes(batch.assign(visit=rate > rng.random(size)))

print("By day:", "".join(client.recommend(week)["email"]))
print("Best single arm:", client.get_best_parameterization()[0]["email"])
