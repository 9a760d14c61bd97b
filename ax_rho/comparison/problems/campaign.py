"""A campaign with a budget and a guardrail, in which the best choice is a mix of arms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from ax_rho.comparison.problems.problem import (
    PARAMETER,
    Limit,
    Problem,
    Units,
    World,
    require_all,
    require_flag,
    require_numbers,
)
from ax_rho.comparison.problems.studies import numbered_arms
from ax_rho.errors import InputError

SCORED_UNITS = 5000


class Campaign(Problem):
    """Mailers that raise a response rate, at a known cost and with rare complaints.

    The first arm is the status quo. People have an age, which bears on nothing. The budget does
    not reach everyone, so a recommendation is a mix, and `own_regret` may be negative: it is
    measured from the best single arm that meets the limits.

    Args:
        responses: Each arm's response rate.
        costs: Each arm's cost for one person.
        complaints: Each arm's complaint rate.
        budget: The most that may be spent, per person.
        most_complaints: The guardrail on the complaint rate.
        late: Whether a batch's outcomes come only after the next one has gone out.
        batches: The number of batches.
        batch_size: The units in each batch: one number, or one for each batch.

    Raises:
        InputError: If an option is not valid.

    Example:
        >>> [limit.expression for limit in Campaign().limits]
        ['complaint <= 0.01', 'cost <= 0.25']
    """

    def __init__(
        self,
        *,
        responses: Sequence[float] = (0.3, 0.318, 0.325, 0.348, 0.381),
        costs: Sequence[float] = (0, 0.26, 0.26, 0.36, 0.57),
        complaints: Sequence[float] = (0.004, 0.004, 0.005, 0.008, 0.03),
        budget: float = 0.25,
        most_complaints: float = 0.01,
        late: bool = False,
        batches: int = 5,
        batch_size: int | Sequence[int] = 7500,
    ) -> None:
        rates = require_numbers("responses", responses)
        if rates.ndim != 1:
            raise InputError("responses must be a list with a rate for each arm.")
        require_all("responses are rates from 0 to 1", rates, (rates >= 0) & (rates <= 1))
        arms = numbered_arms(len(rates))
        super().__init__(
            name="campaign", arms=arms, batches=batches, batch_size=batch_size, features=["age"]
        )
        self.responses, self.status_quo = rates, arms[0]
        self.has_late_outcomes = require_flag("late", late)
        self.limits = self.with_limits(
            Limit("complaint", complaints, "<=", most_complaints, is_rate=True),
            Limit("cost", costs, "<=", budget),
        ).limits
        self.prices = pd.DataFrame({PARAMETER: arms, "cost": costs})

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"arms": self.prices}

    def world(self, rng: Generator) -> World:
        return _CampaignWorld(self, rng)


class _CampaignWorld(World):
    def __init__(self, problem: Campaign, rng: Generator) -> None:
        self._rates, self._sizes, self._rng = problem.responses, iter(problem.batch_sizes), rng
        self.population = self._people(SCORED_UNITS)

    def _people(self, size: int) -> Units:
        means = np.broadcast_to(self._rates, (size, len(self._rates)))
        return Units({"age": self._rng.uniform(20, 80, size)}, means)

    def next_batch(self) -> Units:
        return self._people(next(self._sizes))

    def observe(self, arms: np.ndarray) -> np.ndarray:
        return (self._rng.random(len(arms)) < self._rates[arms]).astype(float)

    def late(self, outcomes: np.ndarray) -> np.ndarray:
        return np.ones(len(outcomes), dtype=bool)
