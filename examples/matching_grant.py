"""Reads a finished field experiment as a log: python examples/matching_grant.py charitable.csv.gz

Karlan and List (2007, "Does Price Matter in Charitable Giving?") sent 50,083 past donors a letter.
A third got the usual one, and the rest one of 36 offers to match their gift. The file needs the
columns ratio, size and ask ("none" for the usual letter), gave, amount and red_state.
"""

import sys

import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, uniform_strategy

OFFER = ["ratio", "size", "ask"]

log = pd.read_csv(sys.argv[1])
client = BatchClient()
client.configure_experiment(
    parameters=[
        ChoiceParameterConfig(name, sorted(set(log[name])), "str", is_ordered=False)
        for name in OFFER
    ]
)
client.set_status_quo(dict.fromkeys(OFFER, "none"))
client.configure_optimization(objective="gave")
client.configure_tracking_metrics(["amount"])
# Only 37 of the combinations were letters.
client.set_generation_strategy(uniform_strategy(arms=log[OFFER].drop_duplicates()))
client.attach_log(log, fixed_shares=True)

any_match = {"any match": ["ratio=1", "ratio=2", "ratio=3"], "none": "ratio=none"}
columns = ["metric_name", "pool", "mean", "difference", "difference_low", "difference_high"]
effects = client.estimate_effects(pools=any_match)
print(effects[columns].round(4).to_string(index=False))

by_state = client.estimate_effects(metrics=["gave"], pools=any_match, by="red_state")
by_state = by_state[(by_state["pool"] == "any match") & by_state["red_state"].astype(int).ge(0)]
print(by_state[["red_state", *columns[3:]]].round(3).to_string(index=False))
