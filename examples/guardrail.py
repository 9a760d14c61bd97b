"""More visits without losing revenue: e-mail C, a discount, wins visits but fails the guard."""

from simulated import EMAIL, customers, rng

from ax_rho import BatchClient, rho_strategy

VISITS, REVENUE = {"A": 0.10, "B": 0.15, "C": 0.20}, {"A": 10.0, "B": 10.8, "C": 8.0}

client = BatchClient(random_seed=0)
client.configure_experiment(parameters=[EMAIL])
client.set_status_quo({"email": "A"})
client.configure_optimization(objective="visit", outcome_constraints=["revenue >= 0.98 * baseline"])
client.set_generation_strategy(rho_strategy(batches=4, features=["age"]))

for number in range(4):
    batch = client.get_next_batch(customers(number))
    batch["visit"] = batch["email"].map(VISITS) > rng.random(len(batch))
    batch["revenue"] = rng.normal(batch["email"].map(REVENUE), 3)
    client.attach_outcomes(batch)
    print(batch["email"].value_counts(normalize=True).sort_index().round(2).to_dict())

print("Unprotected shares:", client.get_plans()["unprotected_share"].round(2).tolist())
print("Best single arm:", client.get_best_parameterization()[0]["email"])
