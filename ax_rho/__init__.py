"""Batched adaptive experiments over people with features, as Ax generation strategies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ax_rho.allocators.interface import Allocator, NextBatch, Plan, Policy
from ax_rho.analysis.gain_curve import GainCurve
from ax_rho.analysis.low_rank_tables import LowRankTables, low_rank_tables
from ax_rho.analysis.policy_value import PolicyValue
from ax_rho.analysis.stopping import RegretStoppingStrategy, StoppingSummary
from ax_rho.ax_bridge.runner import KnownMetric, UnitMetric, UnitRunner
from ax_rho.batch.policy import BatchPolicy
from ax_rho.client import BatchClient
from ax_rho.data.prior import Prior
from ax_rho.data.settings import Share
from ax_rho.errors import ConflictError, DamagedStateError, FetchError, InputError, NewerFormatError
from ax_rho.extension import register
from ax_rho.limits.projection import InfeasibleLimits
from ax_rho.models.belief import Belief, LinearBelief, Observations, OutcomeModel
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

if TYPE_CHECKING:
    from ax_rho.comparison import compare, size_experiment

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


def __getattr__(name: str) -> Any:
    """Load `comparison` when it is first used: running an experiment does not need it."""
    if name not in ("comparison", "compare", "size_experiment"):
        raise AttributeError(f"module 'ax_rho' has no attribute {name!r}")
    comparison = import_module("ax_rho.comparison")
    return comparison if name == "comparison" else getattr(comparison, name)
