"""Replays a real trial with RHO: which cash incentive brings people back for a test result?

Data: Thornton (2008), "The Demand for, and Impact of, Learning HIV Status", from `causaldata`.
"""

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig
from causaldata import thornton_hiv
from replay import replay, shares_by_batch

from ax_rho import BatchClient, rho_strategy

INCENTIVES = ["none", "small", "medium", "large"]
FEATURES = ["over_30", "lives_far"]

trial = thornton_hiv.load_pandas().data.dropna(subset=["got", "tinc"])
trial["incentive"] = pd.cut(trial["tinc"], [-1, 0, 0.75, 1.75, np.inf], labels=INCENTIVES)
trial["over_30"], trial["lives_far"] = trial["age"] > 30, trial["distvct"] > 2

client = BatchClient(random_seed=0)
client.configure_experiment(
    name="Thornton incentives",
    parameters=[ChoiceParameterConfig("incentive", INCENTIVES, "str", is_ordered=True)],
)
client.set_status_quo({"incentive": "none"})
client.configure_optimization(objective="got")
client.set_generation_strategy(rho_strategy(batches=5, features=FEATURES))
replay(client, trial, arm="incentive", features=FEATURES, batches=5, batch_size=500)

print(f"Shares by batch\n{shares_by_batch(client, 'incentive')}")
print(f"\nPlans\n{client.get_plans()[['value', 'uniform_value', 'stop_reason']]}")
kinds = trial[FEATURES].drop_duplicates(ignore_index=True)
print(f"\nRecommendation\n{kinds.join(client.recommend(kinds)).round(3)}")
best, outcome, *_ = client.get_best_parameterization()
print("\nBest single arm: {}, {:.3f} ± {:.3f}".format(best["incentive"], *outcome["got"]))
client.write_report("report.html")
print("Wrote report.html")
