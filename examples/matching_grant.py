"""Reads a finished field experiment as a log: python examples/matching_grant.py charitable.csv.gz

Karlan and List (2007, "Does Price Matter in Charitable Giving?") sent 50,083 past donors a letter.
A third got the usual one, and the rest one of 36 offers to match their gift. The file needs the
columns ratio, size and ask ("none" for the usual letter), gave, amount and red_state.
"""

import sys

import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient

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
client.attach_log(log, fixed_shares=True)
