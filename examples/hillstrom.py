"""Replays Kevin Hillstrom's e-mail trial (MineThatData, 2008) from a CSV file.

    python examples/hillstrom.py hillstrom.csv.gz
    python examples/hillstrom.py hillstrom.csv.gz --budget 0.05

With a budget, an e-mail costs $0.10 (our assumption) and the budget is in dollars a customer.
"""

import argparse

import pandas as pd
from ax.api.configs import ChoiceParameterConfig
from replay import replay, shares_by_batch

from ax_rho import BatchClient, rho_strategy

EMAILS = {"No E-Mail": "none", "Mens E-Mail": "mens", "Womens E-Mail": "womens"}
FEATURES = ["recency", "channel", "mens", "womens"]
PRICES = pd.DataFrame({"email": ["none", "mens", "womens"], "cost": [0.0, 0.10, 0.10]})

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("--budget", type=float)
args = parser.parse_args()

trial = pd.read_csv(args.path, usecols=[*FEATURES, "segment", "visit"])
trial["email"] = trial["segment"].map(EMAILS)
trial["recency"] = (trial["recency"] - 1) // 3  # In quarters, so that everyone has stand-ins.

client = BatchClient(random_seed=0)
client.configure_experiment(
    parameters=[ChoiceParameterConfig("email", list(EMAILS.values()), "str", is_ordered=False)]
)
limits = [] if args.budget is None else [f"cost <= {args.budget}"]
client.configure_optimization(objective="visit", outcome_constraints=limits)
client.set_generation_strategy(
    rho_strategy(batches=5, features=FEATURES, arms=PRICES if limits else PRICES[["email"]])
)
replay(client, trial, arm="email", features=FEATURES, batches=5, batch_size=4000)

print(f"Shares by batch\n{shares_by_batch(client, 'email')}")
advice = client.recommend(trial)
print(f"\nRecommended shares\n{advice['email'].value_counts(normalize=True).round(3).to_string()}")
print(f"\nExpected visit rate: {advice['mean'].mean():.3f}")
print("Best single arm:", client.get_best_parameterization()[0]["email"])
