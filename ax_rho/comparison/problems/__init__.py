"""Problems to compare strategies on."""

from ax_rho.comparison.problems import datasets
from ax_rho.comparison.problems.campaign import Campaign
from ax_rho.comparison.problems.featureless import FixedArms, RandomArms, TimeSeries
from ax_rho.comparison.problems.labelled import LabelledTable
from ax_rho.comparison.problems.landscape import Landscape
from ax_rho.comparison.problems.low_rank import LowRank
from ax_rho.comparison.problems.problem import Limit, Problem, Units, World
from ax_rho.comparison.problems.replay import DataExhaustedError, Replay
from ax_rho.comparison.problems.reward_matrix import RewardMatrix
from ax_rho.comparison.problems.studies import DayOfWeek, Personalization
from ax_rho.comparison.problems.wrong_models import WrongModel

__all__ = [
    "Campaign",
    "DataExhaustedError",
    "DayOfWeek",
    "FixedArms",
    "LabelledTable",
    "Landscape",
    "Limit",
    "LowRank",
    "Personalization",
    "Problem",
    "RandomArms",
    "Replay",
    "RewardMatrix",
    "TimeSeries",
    "Units",
    "World",
    "WrongModel",
    "datasets",
]
