"""Batched adaptive experiments over people with features, as Ax generation strategies."""

from ax_rho.allocators.real_glue import real_node, real_strategy
from ax_rho.analysis.low_rank_tables import LowRankTables, low_rank_tables
from ax_rho.analysis.policy_value import PolicyValue
from ax_rho.analysis.stopping import RegretStoppingStrategy, StoppingSummary
from ax_rho.ax_bridge.runner import KnownMetric, UnitMetric, UnitRunner
from ax_rho.batch.policy import BatchPolicy
from ax_rho.client import BatchClient
from ax_rho.comparison import compare, size_experiment
from ax_rho.core.model import Prior
from ax_rho.errors import ConflictError, DamagedStateError, InputError, NewerFormatError
from ax_rho.experiment.settings import Share
from ax_rho.limits.projection import InfeasibleLimits
from ax_rho.strategies import (
    rho_node,
    rho_strategy,
    top_two_node,
    top_two_strategy,
    uniform_strategy,
)

__all__ = [
    "BatchClient",
    "BatchPolicy",
    "ConflictError",
    "DamagedStateError",
    "InfeasibleLimits",
    "InputError",
    "KnownMetric",
    "LowRankTables",
    "NewerFormatError",
    "PolicyValue",
    "Prior",
    "RegretStoppingStrategy",
    "Share",
    "StoppingSummary",
    "UnitMetric",
    "UnitRunner",
    "compare",
    "low_rank_tables",
    "real_node",
    "real_strategy",
    "rho_node",
    "rho_strategy",
    "size_experiment",
    "top_two_node",
    "top_two_strategy",
    "uniform_strategy",
]
