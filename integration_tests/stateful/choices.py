"""The strategies, options and constraints that a sequence draws from."""

from functools import partial

import pandas as pd
import pyarrow as pa

import ax_rho
from ax_rho import Share
from integration_tests.stateful.world import PRICES, people

STRATEGIES = {
    "top_two": ax_rho.top_two_strategy,
    "uniform": ax_rho.uniform_strategy,
    "rho": partial(ax_rho.rho_strategy, batches=9),
    "real": ax_rho.real_strategy,
    "earning_rho": partial(ax_rho.rho_strategy, batches=9, earn=0.5, myopic=True),
    "forced_real": partial(ax_rho.real_strategy, exploration="forced"),
}

# Each is some keyword arguments of a strategy. Where two set the same one, lists are joined.
OPTIONS = {
    "number": {"features": ["x"]},
    "category": {"features": ["site"]},
    "integer_category": {"features": ["store"]},
    "best_arm": {"goal": "best_arm"},
    "horizon": {"batches": 4},
    "forecast": {"batches": 6, "forecast": [50, 80]},
    "target": {"target": people(range(20)).drop(columns="unit_id")},
    "history": {"history": pd.DataFrame({"t": list("ABC") * 4, "y": [2, 2.5, 2.2, 2.9] * 3})},
    "no_floor": {"floor": 0.0},
    "cluster": {"cluster": "home"},
    "strata": {"strata": ["site"]},
    "at_random": {"outcomes_arrive_at_random": True},
    "sticky": {"sticky": True},
    "low_rank": {"model": "low_rank"},
    "formula": {"formula": "t * x + site + store"},
    "prior": {"prior": ax_rho.Prior(noise_variance=0.3, level=9, arm_effects=1, arm_slopes=0.1)},
    "best_two": {"goal": "best_arm", "best_k": 2},
    "batch_size": {"batch_size": 500},
    "high_floor": {"floor": 0.6},
    "wide_pilot": {"pilot_share": 0.5, "confidence": 0.9},
    "unprotected": {"protect": False},
    "linear": {"model": "linear"},
    "eligible": {"eligible": {"B": "ok"}},
    "capacity": {"capacity": {"B": 12}},
    "total_budget": {"total_budget": {"cost": 60}},
    "unit_costs": {"unit_costs": {"cost": "basket"}},
    "most": {"shares": [Share("C", most=0.2)]},
    "least": {"shares": [Share("C", least=0.1)]},
    "most_within": {"shares": [Share("B", most=0.1, within="site")]},
    "control_share": {"control_share": 0.3},
    "own_floor": {"constraints": ["y >= 0.9 * baseline"]},
}

# Outcome constraints, for `configure_optimization`.
CONSTRAINTS = {
    "budget": "cost <= 0.3",
    "summed_budget": "postage + 2*cost <= 0.7",
    "guardrail": "r >= 0.95 * baseline",
    "absolute_guardrail": "bought <= 0.6",
}

# Further keyword arguments of `attach_outcomes`, each with the table that it is meant for.
UPLOADS = {
    "plain": lambda table: (table, {}),
    "shuffled": lambda table: (table.sample(frac=1, random_state=0), {}),
    "arrow": lambda table: (pa.table(table) if table["unit_id"].dtype != object else table, {}),
    "orders": lambda table: (pd.concat([halved(table)] * 2), {"combine": "sum"}),
    "with_guests": lambda table: (
        pd.concat([table, table[:1].assign(trial_index=99)]),
        {"unknown_ids": "skip"},
    ),
}


def halved(table):
    return table.assign(**table.drop(columns=["unit_id", "trial_index"]) / 2)


def keywords(options):
    merged = {}
    for name in options:
        for key, value in OPTIONS[name].items():
            joined = isinstance(value, list) and key in merged
            merged[key] = merged[key] + value if joined else value
    return merged


def strategy_for(name, options, priced_arms=None):
    """`priced_arms` are the rows of the arms table, which a catalogue does not need."""
    prices = {} if priced_arms is None else {"arms": PRICES[PRICES["t"].isin(priced_arms)]}
    return STRATEGIES[name](**prices, **keywords(options))
