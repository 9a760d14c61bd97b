"""One simulated experiment, with what the strategy did beside what was true."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from ax.exceptions.core import DataRequiredError
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.client import BatchClient
from ax_rho.comparison.ax_path import ThroughAx, client_seed, judge_snapshot, quiet
from ax_rho.comparison.hypervolume import hypervolume_loss
from ax_rho.comparison.learner import Learner
from ax_rho.comparison.problems.problem import (
    OUTCOME,
    PARAMETER,
    Problem,
    require_count,
    require_problem,
)
from ax_rho.comparison.rivals import Rival
from ax_rho.comparison.scoring import score
from ax_rho.comparison.truth import Truth, stream
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.decision.bounds import guardrails_of
from ax_rho.errors import InputError

CHUNK_SIZE = 4

Strategy = GenerationStrategy | Rival


class Replication:
    """One run of a problem, a batch at a time, with its client and its truth to look at.

    Args:
        problem: The experiment to simulate.
        strategy: Any Ax generation strategy or `Rival`. It is copied, not changed.
        index: Which of the problem's replications, as `compare` numbers them.
        seed: As in `compare`.

    Raises:
        InputError: If an argument is not valid.

    Example:
        >>> from ax_rho.comparison.problems import WrongModel
        >>> run = Replication(WrongModel("plain", batch_size=90), uniform_strategy())
        >>> run.run_batch().columns.tolist()
        ['unit_id', 'x', 'arm', 'outcome']
        >>> len(run.finish().batches), run.best_arm, run.true_means().idxmax()
        (4, 'B', 'B')
    """

    def __init__(
        self, problem: Problem, strategy: Strategy, index: int = 0, *, seed: int = 0
    ) -> None:
        self.problem = require_problem(problem)
        index, seed = require_count("index", index, least=0), require_count("seed", seed, least=0)
        if not isinstance(strategy, Strategy):
            raise InputError(f"{strategy!r} is neither an Ax GenerationStrategy nor a Rival.")
        self.truth, self.seconds = Truth(problem, seed, index), 0.0
        if isinstance(strategy, Rival):
            self._player = copy.deepcopy(strategy)
        else:
            with quiet():
                self._player = ThroughAx(problem, strategy, client_seed(strategy, seed, index))
        self._player.start(problem, stream(seed, index, "rival"))
        self._late: list[tuple[pd.DataFrame, np.ndarray, pd.DataFrame]] = []

    @property
    def client(self) -> BatchClient:
        """The client that runs the experiment. Its parameter is "arm", its objective "outcome"."""
        if not isinstance(self._player, ThroughAx):
            raise InputError("A Rival runs without Ax, so this replication has no client.")
        return self._player.client

    def run_batch(self) -> pd.DataFrame:
        """Assign the next batch, and report its outcomes save those that come late.

        Returns:
            A row for each unit: `unit_id`, its features, `arm` and each metric.

        Raises:
            InputError: If every batch has been run, or a rival gives no valid arm for each unit.

        Example:
            >>> from ax_rho.comparison import EvenSplit, problems
            >>> problem = problems.FixedArms([0.1, 0.5], batches=2, batch_size=9)
            >>> run = Replication(problem, EvenSplit())
            >>> run.run_batch().shape
            (9, 3)
        """
        people, arms, outcomes = self._run_units()
        given = np.array(self.problem.arms)[arms]
        return people.assign(**{PARAMETER: given}, **outcomes).reset_index(names=UNIT_ID)

    def _run_units(self) -> tuple[pd.DataFrame, np.ndarray, pd.DataFrame]:
        truth = self.truth
        if len(truth.played) == self.problem.batches:
            raise InputError(f"All {self.problem.batches} batches of the problem have been run.")
        truth.arrive()
        people = truth.people()
        with self._timed():
            arms = self._checked(self._player.assign(people), people)
        outcomes = pd.DataFrame(truth.play(arms), people.index)
        self._report_late()
        ready = people, arms, outcomes
        if self.problem.has_late_outcomes:
            late = truth.world.late(outcomes[OUTCOME].to_numpy())
            self._late.append((people[late], arms[late], outcomes[late]))
            ready = people[~late], arms[~late], outcomes[~late]
        self._report(*ready)
        return people, arms, outcomes

    def _report(self, people: pd.DataFrame, arms: np.ndarray, outcomes: pd.DataFrame) -> None:
        if len(arms):
            with self._timed():
                self._player.learn(people, arms, outcomes)

    def _report_late(self) -> None:
        while self._late:
            self._report(*self._late.pop())

    def _checked(self, arms: np.ndarray, people: pd.DataFrame) -> np.ndarray:
        arms, n_arms = np.asarray(arms), len(self.problem.arms)
        if arms.shape != (len(people),) or not np.isin(arms, np.arange(n_arms)).all():
            raise InputError(
                f"{type(self._player).__name__} must give each of {len(people)} people an arm's "
                f"position, from 0 to {n_arms - 1}."
            )
        return arms.astype(np.int64)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Counts the strategy's own work. Other threads and processes do not inflate it."""
        with quiet():
            start = time.thread_time()
            yield
            self.seconds += time.thread_time() - start

    def finish(self) -> Self:
        """Run the batches that are left, and report every outcome.

        Returns:
            This replication.

        Example:
            >>> from ax_rho.comparison import EvenSplit, problems
            >>> problem = problems.FixedArms([0.1, 0.5], batches=2, batch_size=9)
            >>> run = Replication(problem, EvenSplit())
            >>> len(run.finish().batches)
            2
        """
        while len(self.truth.played) < self.problem.batches:
            self._run_units()
        self._report_late()
        return self

    def _finish_quickly(self) -> Self:
        """As `finish`, but without units where the strategy would not read them."""
        problem, player = self.problem, self._player
        one_metric = not (problem.limits or problem.objectives)
        if isinstance(player, ThroughAx) and not player.reads_units and one_metric:
            for _ in range(problem.batches * problem.by_totals):
                self.truth.arrive()
                with self._timed():
                    player.run_totals(self.truth)
        return self.finish()

    @property
    def batches(self) -> pd.DataFrame:
        """A row for each batch so far: each metric's true mean as assigned, and `broken`."""
        return pd.DataFrame([played.assigned for played in self.truth.played])

    @property
    def shares(self) -> pd.DataFrame:
        """Each arm's share of each batch so far."""
        names = self.problem.arms
        counts = [np.bincount(p.arms, p.count, len(names)) for p in self.truth.played]
        return pd.DataFrame([count / count.sum() for count in counts], columns=names)

    def true_means(self, metric: str = OUTCOME) -> pd.Series:
        """Each arm's mean had all units so far got it, which `estimate_effects` estimates.

        Args:
            metric: "outcome", or a limit's metric.

        Returns:
            The means, by arm.

        Raises:
            InputError: If no batch has been run with that metric.

        Example:
            >>> from ax_rho.comparison import EvenSplit, problems
            >>> problem = problems.FixedArms([0.1, 0.5], batches=2, batch_size=9)
            >>> run = Replication(problem, EvenSplit())
            >>> run.finish().true_means().round(2).tolist()
            [0.1, 0.5]
        """
        by_arm = [played.by_arm[metric] for played in self.truth.played if metric in played.by_arm]
        if not by_arm:
            raise InputError(f"No batch so far has the metric {metric!r}.")
        sizes = self.problem.batch_sizes[: len(by_arm)]
        return pd.Series(np.average(by_arm, 0, sizes), self.problem.arms)

    @property
    def population(self) -> pd.DataFrame:
        """The people on whom recommendations are scored."""
        return pd.DataFrame(self.truth.population.features, range(len(self.truth.population.means)))

    @property
    def best_arm(self) -> str:
        """The arm that is truly best for that population, of those that meet the limits."""
        return self.problem.arms[self.truth.best_arm]

    @cached_property
    def recommended(self) -> np.ndarray:
        """The position of the arm that the finished run recommends to each of the population."""
        people = self.finish().population
        with quiet():
            return self._checked(self._player.recommend(people), people)

    @property
    def picked_arm(self) -> str:
        """The arm that the finished run recommends; for a policy, its commonest."""
        return self.problem.arms[np.bincount(self.recommended).argmax()]

    @property
    def recommendation(self) -> pd.Series:
        """As a row of `batches`, for the finished run's recommendation."""
        return pd.Series(self.truth.true_means(self.truth.population, self.recommended)[1])

    @cached_property
    def frontier(self) -> list[str]:
        """With several objectives, the arms that the finished run puts on the frontier."""
        self.finish()
        with quiet():
            return [self.problem.arms[arm] for arm in self._player.frontier()]

    def _frontier_scores(self) -> dict[str, float]:
        arms = [self.problem.arms.index(name) for name in self.frontier]
        return {
            "replication": self.truth.index,
            "hypervolume_loss": hypervolume_loss(self.problem, self.truth.by_arm, arms),
            "violations": self.batches["broken"].mean(),
            "seconds": self.seconds,
        }

    def _shown(self) -> dict[str, float]:
        """Whether the results show a lift over the status quo: the winner's, and the best arm's."""
        end = "difference_high" if self.problem.minimize else "difference_low"
        effects = self.client.estimate_effects(metrics=[OUTCOME]).set_index(PARAMETER)[end]
        try:
            winner = self.client.estimate_winner()[end]
        except (DataRequiredError, InputError):  # No arm has enough data for an interval.
            winner = np.nan
        ends = {"power": winner, "pairwise_power": effects[self.best_arm]}
        shown = {name: float(self.problem.sign * value > 0) for name, value in ends.items()}
        snapshot = snapshot_of(self.client.experiment)
        if guardrails := guardrails_of(snapshot):
            best = snapshot.arms.index({PARAMETER: self.best_arm})
            shown["bound_shown"] = float(all(each.by_arm()[1][best] <= 0 for each in guardrails))
        return shown


def replicate(
    problem: Problem, strategy: Strategy, index: int = 0, *, seed: int = 0
) -> Replication:
    """Run one whole replication, to look at its client beside the truth.

    Args:
        problem: The experiment to simulate.
        strategy: Any Ax generation strategy or `Rival`. It is copied, not changed.
        index: Which of the problem's replications, as `compare` numbers them.
        seed: As in `compare`.

    Returns:
        The finished run.

    Raises:
        InputError: If an argument is not valid.

    Example:
        >>> from ax_rho.comparison.problems import FixedArms
        >>> problem = FixedArms([0.1, 0.5], batches=2, batch_size=200)
        >>> run = replicate(problem, rho_strategy(batches=2))
        >>> run.picked_arm, run.best_arm, len(run.client.get_log())
        ('arm_1', 'arm_1', 400)
    """
    return Replication(problem, strategy, index, seed=seed).finish()


def run(
    problem: Problem,
    strategy: Strategy,
    seed: int,
    replications: range,
    *,
    device: str | None,
    power: bool,
) -> pd.DataFrame:
    """The scores of some replications, run one at a time."""
    if problem.objectives:
        if power:
            raise InputError("power is about one objective, and this problem has several.")
        runs = (Replication(problem, strategy, index, seed=seed) for index in replications)
        return pd.DataFrame([each._frontier_scores() for each in runs])
    truths, own, extras = [], [], []
    for index in replications:
        each = Replication(problem, strategy, index, seed=seed)
        (each.finish if power else each._finish_quickly)()
        truths.append(each.truth)
        own.append(each.recommended)
        extras.append((each._shown() if power else {}) | {"seconds": each.seconds})
    judge = Learner(judge_snapshot(problem, seed, device), truths)
    return score(judge, own).join(pd.DataFrame(extras))
