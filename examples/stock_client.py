"""Ax's stock `Client`: each one-arm trial is a draw from the plan, and each call is a batch."""

from ax.api.client import Client
from simulated import EMAIL, VISIT_RATE, rng

from ax_rho import rho_strategy

client = Client(random_seed=0)
client.configure_experiment(parameters=[EMAIL])
client.configure_optimization(objective="visit")
client.set_generation_strategy(rho_strategy(batches=3))

for _ in range(3):
    for index, parameters in client.get_next_trials(max_trials=6).items():
        rate = rng.binomial(500, VISIT_RATE[parameters["email"]]) / 500
        client.complete_trial(index, {"visit": (rate, (rate * (1 - rate) / 500) ** 0.5)})

print("Best single arm:", client.get_best_parameterization()[0]["email"])
