"""Batched adaptive experiments over people with features, as Ax generation strategies."""

from ax_rho.allocators.base import Allocator, NextBatch, Plan, Policy
from ax_rho.analysis.gain_curve import GainCurve
from ax_rho.analysis.low_rank_tables import LowRankTables, low_rank_tables
from ax_rho.analysis.policy_value import PolicyValue
from ax_rho.analysis.stopping import RegretStoppingStrategy, StoppingSummary
from ax_rho.ax_bridge.runner import KnownMetric, UnitMetric, UnitRunner
from ax_rho.batch.policy import BatchPolicy
from ax_rho.client import BatchClient
from ax_rho.comparison import compare, size_experiment
from ax_rho.core.model import Prior
from ax_rho.errors import ConflictError, DamagedStateError, FetchError, InputError, NewerFormatError
from ax_rho.experiment.settings import Share
from ax_rho.extension import register
from ax_rho.limits.projection import InfeasibleLimits
from ax_rho.models.base import Belief, LinearBelief, Observations, OutcomeModel
from ax_rho.models.from_botorch import BoTorchModel
from ax_rho.strategies import (
    make_strategy,
    real_node,
    real_strategy,
    rho_node,
    rho_strategy,
    top_two_node,
    top_two_strategy,
    uniform_strategy,
)

__all__ = [
    "Allocator",
    "BatchClient",
    "BatchPolicy",
    "Belief",
    "BoTorchModel",
    "ConflictError",
    "DamagedStateError",
    "FetchError",
    "GainCurve",
    "InfeasibleLimits",
    "InputError",
    "KnownMetric",
    "LinearBelief",
    "LowRankTables",
    "NewerFormatError",
    "NextBatch",
    "Observations",
    "OutcomeModel",
    "Plan",
    "Policy",
    "PolicyValue",
    "Prior",
    "RegretStoppingStrategy",
    "Share",
    "StoppingSummary",
    "UnitMetric",
    "UnitRunner",
    "compare",
    "low_rank_tables",
    "make_strategy",
    "real_node",
    "real_strategy",
    "register",
    "rho_node",
    "rho_strategy",
    "size_experiment",
    "top_two_node",
    "top_two_strategy",
    "uniform_strategy",
]
