"""Comparing strategies, and sizing an experiment before it is run. See docs/compare.md."""

from ax_rho.comparison import problems
from ax_rho.comparison.ax_benchmark import benchmark_method, benchmark_problem
from ax_rho.comparison.chunks import compare
from ax_rho.comparison.problems.featureless import from_pilot, guessed_effect
from ax_rho.comparison.replication import Replication, replicate
from ax_rho.comparison.results import Comparison
from ax_rho.comparison.rivals import EvenSplit, Rival, ax_rivals
from ax_rho.comparison.sizing import Sizing, size_experiment

__all__ = [
    "Comparison",
    "EvenSplit",
    "Replication",
    "Rival",
    "Sizing",
    "ax_rivals",
    "benchmark_method",
    "benchmark_problem",
    "compare",
    "from_pilot",
    "guessed_effect",
    "problems",
    "replicate",
    "size_experiment",
]
