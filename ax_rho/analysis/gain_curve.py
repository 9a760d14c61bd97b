"""What targeting earns at each budget, on units that had no part in choosing the targets."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.effects import (
    NoOutcomes,
    Reading,
    measure_of,
    objective_as_stated,
    rule_statuses,
)
from ax_rho.analysis.held_out import Cell, Fit, estimate_rules, fits_before, held_out
from ax_rho.analysis.policy_value import NothingToScore, values_and_ends
from ax_rho.analysis.wording import OK, notes
from ax_rho.data.blocks import LoggedUnits, replayed
from ax_rho.data.goals import Target
from ax_rho.data.headcount import sample_people
from ax_rho.data.holdout import steps_of
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.errors import InputError
from ax_rho.inference.estimator import Estimates
from ax_rho.inference.layouts import by_arm
from ax_rho.inference.measures import Score
from ax_rho.inference.upgrades import Upgrades, score_spending, shares_within
from ax_rho.inference.working_model import predictions

N_POINTS, MOST_POINTS = 10, 100
# Upgrades are ranked in this many bands. Those in the band at which a budget runs out tie.
N_BANDS = 256
TARGETED = 0  # the first of the two ways to spend a budget


@dataclass(frozen=True)
class GainCurve:
    """The answer of `estimate_gain_curve`; docs/report.md describes the columns.

    Attributes:
        table: A row for each budget or share treated.
        advantage: `over_untargeted` averaged over the rows, and the two ends of its interval.
        helps: Whether that whole interval lies on the better side of 0.
        verdict: The same in a sentence.
    """

    table: pd.DataFrame
    advantage: tuple[float, float, float]
    helps: bool
    verdict: str


@dataclass(frozen=True)
class _Spending:
    """How a budget is spent: on `cost`, or without one on treating as many people."""

    reference: int
    cost: str | None

    def prices(self, people: People) -> Tensor:
        """What each arm costs over the reference, (n_units or 1, n_arms). No saving is spent."""
        n_arms = people.allowed.shape[-1]
        if self.cost is None:
            return (torch.arange(n_arms) != self.reference).double()[None]
        known = people.known[self.cost].cpu()
        return torch.atleast_2d(known - known[..., self.reference, None]).clamp(min=0)

    def upgrades(self, fit: Fit, people: People, means: Tensor, given: Tensor) -> list[Upgrades]:
        """By each unit's own predicted `means`, and by the arms' overall means."""
        allowed = torch.atleast_2d(people.allowed.cpu() & given).clone()
        allowed[:, self.reference] = True
        prices, only_gains = self.prices(people), self.cost is not None
        return [
            Upgrades.of(values.where(allowed, -math.inf), prices, only_gains=only_gains).for_each(
                len(people)
            )
            for values in (means, fit.arm_means.cpu())
        ]

    def band_edges(self, fit: Fit, sample: People) -> list[Tensor]:
        means = fit.fitted.predict(sample.design).cpu()
        found = self.upgrades(fit, sample, means, torch.tensor(True))
        return [upgrades.edges(N_BANDS) for upgrades in found]


def gain_curve(
    snapshot: Snapshot,
    *,
    cost: str | None = None,
    at: Sequence[float] | None = None,
    reference: ArmSelector | None = None,
    level: float = 0.95,
) -> GainCurve:
    """See `BatchClient.estimate_gain_curve`.

    The units are read once to find where each budget runs out in each step, which takes no outcome
    of theirs. The estimator then scores the reference, and both ways of spending each budget.
    """
    Reading(level)
    if cost is not None and cost not in snapshot.known_metrics:
        known = snapshot.known_metrics
        raise InputError(f"cost is {cost!r}; the metrics that are known in advance are {known}.")
    spending = _Spending(by_arm(snapshot, reference).pools.reference, cost)
    if not steps_of(snapshot):
        raise NoOutcomes.in_(snapshot)
    sample = PeopleReader.of(snapshot).read(sample_people(snapshot))
    budgets, fits = _budgets(snapshot, spending, sample, at), fits_before(snapshot)
    edges = {fit: spending.band_edges(fit, sample) for fit in dict.fromkeys(filter(None, fits))}
    measure = measure_of(snapshot, objective_as_stated(snapshot)[1])

    @partial(replayed, snapshot)
    def pieces() -> Iterator[tuple[tuple[Cell, Fit], LoggedUnits, list[tuple[Upgrades, Tensor]]]]:
        for cell, fit, block in _scorable(
            snapshot, measure.targets, spending.reference, len(budgets)
        ):
            means = predictions(snapshot.log, fit.fitted.predict, block.design)
            given = block.probabilities.amin() > 0 or block.probabilities > 0
            found = spending.upgrades(fit, block.people, means, given)
            yield (
                (cell, fit),
                block,
                [(u, u.bands(e)) for u, e in zip(found, edges[fit], strict=True)],
            )

    totals: dict[tuple, Tensor] = defaultdict(lambda: budgets.new_zeros(2, N_BANDS + 1, 2))
    n_units: dict[tuple, int] = defaultdict(int)
    n_free = 0
    for step, block, ways in pieces():
        totals[step] += torch.stack(
            [u.totals(bands, N_BANDS + 1, spending.reference) for u, bands in ways]
        )
        n_units[step] += len(block.arm)
        n_free += int((ways[TARGETED][0].arms[:, 0] != spending.reference).sum())
    if not totals:
        raise NothingToScore("No units have both outcomes and a model learned before them yet.")
    taken = {step: shares_within(totals[step][..., 0], budgets * n_units[step]) for step in totals}

    def read() -> Iterator[tuple[Cell, LoggedUnits, Score]]:
        for step, block, ways in pieces():
            shares = [(u, bands, t) for t, (u, bands) in zip(taken[step], ways, strict=True)]
            yield step[0], block, partial(score_spending, reference=spending.reference, ways=shares)

    contrasts, n_rules = _contrasts(len(budgets)), 1 + 2 * len(budgets)
    found = estimate_rules({"": measure}, read, contrasts, paced_by=n_rules)[""]
    by_step = [totals[step][TARGETED].T @ taken[step][TARGETED] for step in totals]
    spent, treated = torch.stack(by_step).sum(0)
    n_scored = sum(n_units.values())
    columns = {"budget": budgets, "spent": spent / n_scored}
    columns["share_treated"] = (treated + n_free) / n_scored
    table = pd.DataFrame({name: values.numpy() for name, values in columns.items()})
    return _finished(snapshot, table, found, level, cost)


def _budgets(
    snapshot: Snapshot, spending: _Spending, sample: People, at: Sequence[float] | None
) -> Tensor:
    """By default, tenths of what it costs to give everyone the dearest arm."""
    dearest = float(spending.prices(sample)[:, snapshot.arms.live].amax(1).mean())
    if at is None:
        if not dearest:
            raise NothingToScore("No arm costs more than the reference yet, so no budget binds.")
        return dearest * torch.arange(1, N_POINTS + 1).double() / N_POINTS
    budgets = pd.to_numeric(pd.Series(np.ravel(at)), errors="coerce").to_numpy(float)
    most = 1.0 if spending.cost is None else np.finfo(float).max
    if not 0 < len(budgets) <= MOST_POINTS or not ((budgets > 0) & (budgets <= most)).all():
        kind = "budgets a person, above 0" if spending.cost else "shares, above 0 and at most 1"
        raise InputError(f"at is {at!r}; give 1 to {MOST_POINTS} {kind}.")
    return torch.tensor(np.unique(budgets))


def _scorable(
    snapshot: Snapshot, targets: list[Target], reference: int, n_points: int
) -> Iterator[tuple[Cell, Fit, LoggedUnits]]:
    """The units that have an outcome and could have got the reference, with what came before."""
    for cell, fit, block in held_out(snapshot, targets, width=2 * n_points):
        known = ~torch.stack([block.outcomes[target] for target in targets]).isnan().any(0)
        counted = (block.probabilities[:, reference] > 0) & known
        if fit is not None and counted.any():
            yield cell, fit, block if counted.all() else block.take(counted.nonzero()[:, 0].numpy())


def _contrasts(n_points: int) -> Tensor:
    """Each gain, each untargeted gain, each difference between them, and the mean difference."""
    rules = torch.eye(1 + 2 * n_points, dtype=torch.float64)
    targeted, untargeted = rules[1:].chunk(2)
    over = targeted - untargeted
    return torch.cat([rules[1:] - rules[0], over, over.mean(0, keepdim=True)])


def _finished(
    snapshot: Snapshot, table: pd.DataFrame, found: Estimates, level: float, cost: str | None
) -> GainCurve:
    metric, target, sign = objective_as_stated(snapshot)
    n_points = len(table)
    values = values_and_ends(found, level)[:, 1 + 2 * n_points :].numpy()
    table["metric_name"] = metric
    for position, name in enumerate(["gain", "untargeted", "over_untargeted"]):
        columns = values[:, position * n_points : (position + 1) * n_points]
        table[[name, f"{name}_low", f"{name}_high"]] = columns.T
    status = rule_statuses(snapshot, found)
    table["n_scored"] = int(found.cells.sums.units.sum())
    table["status"] = [
        words if words != OK or status[0] == OK else f"the reference arm was {status[0]}"
        for words in status[1 : 1 + n_points]
    ]
    table["note"] = notes(snapshot, found, target)

    value, low, high = values[:, -1].tolist()
    helps = min(sign * low, sign * high) > 0
    blind = "spending as much" if cost else "treating as many"
    verdict = f"Targeting {'beats' if helps else 'has not been shown to beat'} {blind} at random."
    if math.isnan(low):
        verdict = "There is too little data to tell."
    return GainCurve(table, (value, low, high), helps, verdict)
