"""Each arm's mean among the people whom a plan would give it, from the logged probabilities."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.data.arm_readings import NOMINAL_UNITS, per_arm_table
from ax_rho.data.batches import Batch
from ax_rho.data.blocks import Logged, LoggedUnits, map_blocks, read_blocks, related_keys, replayed
from ax_rho.data.goals import Target
from ax_rho.data.observations import BatchRows, learned_part, unit_rows
from ax_rho.data.people import People
from ax_rho.data.population import target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.errors import InputError
from ax_rho.inference.adjustment import RegressionSums, shared_slopes, sum_regression
from ax_rho.inference.cells import NORMAL_UNITS
from ax_rho.inference.estimator import Estimates, estimate, estimate_in_parts
from ax_rho.inference.scores import Scores, score_arms

# Any people's probabilities, (n_people, n_arms), under the plan that is being checked.
Rule = Callable[[People], Tensor]

# More arms than this are estimated together, save those with the largest shares.
MOST_RULES = 64
# Added to every probability, so that an arm that nobody would get is estimated on everyone.
TRACE = 1e-3
# Old batches say little of the next one. They are read back until one of these is passed:
ENOUGH = (3, 2_000_000), (20, 30_000), (60, 0)  # batches and units
# A handful of units adds only noise to an arm, if it is under this share of its largest batch.
THIN = 0.03
# Keeps a column that hardly varied in a batch from giving a few units all the weight.
RIDGE = 0.02
# A log of up to this many numbers is kept in memory, as each plan reads it several times.
SMALL_LOG = 2_000_000


@dataclass(frozen=True)
class Exposure:
    """Estimates for these rules: each arm, or pool of arms, on the people who would get it; then,
    if there is a status quo, that on the people who would get another arm, and that on everyone.

    Attributes:
        estimates: Of the rules' means, adjusted by the shared slopes to the people at hand.
        rule: (n_arms,) each arm's rule. The status quo's is the last.
        seen: (n_arms,) each arm's share of the outcomes, summed over the batches.
    """

    estimates: Estimates
    rule: Tensor
    seen: Tensor


def estimate_exposure(
    snapshot: Snapshot,
    target: Target,
    context: Tensor,
    plan: tuple[Rule, Tensor] | None = None,
) -> Exposure | None:
    """Doubly robust estimates that owe nothing to the outcome model; None if nothing was logged.

    A logged unit counts for an arm by its probability under the plan over the one that it had.
    Units are also weighted to resemble the people at hand, and outcomes are adjusted by each
    batch's own least-squares slopes. Ax's per-arm means serve where no unit has an outcome.

    Args:
        snapshot: The experiment.
        target: A weighted sum of metrics.
        context: (n_columns,) the mean design row of the people at hand.
        plan: A rule, and the arms' shares (n_arms,) under it. By default, each arm for everyone.
    """
    learned = learned_part(snapshot, target)
    recent = _recent(unit_rows(snapshot, learned))
    if not recent:
        return _from_arm_means(snapshot, target)
    sums = {rows.label: _regression(snapshot, learned, rows) for rows in recent}
    fits = {label: _fit(found, context.cpu()) for label, found in sums.items()}
    counts = torch.stack([found.by_arm[:, 0] for found in sums.values()])
    thin = dict(zip(sums, counts < (THIN * counts.amax(0)).clamp_max(NORMAL_UNITS), strict=True))
    seen, counts = (counts / counts.sum(1, keepdim=True)).sum(0), counts.sum(0)
    shares = None if plan is None else plan[1].cpu()
    rules = _Rules.of(counts if shares is None else shares, snapshot.arms.status_quo, shares)

    def scored(blocks: Iterable[LoggedUnits]) -> Iterator[tuple[None, int, Scores]]:
        for block in blocks:
            slopes, overfit, level, tilt = fits[block.trial_index]
            prediction = (block.design @ slopes).expand_as(block.probabilities)
            logged = block.logged(target, prediction, overfit)
            chance = None if plan is None else _chances(block, plan[0])
            likeness = (block.design @ tilt).clamp_min(0)[:, None] * ~thin[block.trial_index]
            yield None, block.trial_index, rules.score(logged, chance, likeness, level)

    batches = [batch for batch in snapshot.batches if batch.index in fits]
    if float(counts.sum()) * (len(counts) + snapshot.encoding.width) <= SMALL_LOG:
        return rules.estimated(list(scored(_whole_batches(snapshot, target, batches))), seen)
    read = replayed(snapshot, lambda: scored(read_blocks(snapshot, [target], batches)))

    def each_part(total: Callable) -> list:
        if any(batch.partitioned for batch in batches):
            return map_blocks(snapshot, [target], lambda blocks: total(scored(blocks)), batches)
        return [total(read())]

    found: dict[None, Estimates] = estimate_in_parts(each_part, rules.no_contrasts)
    return Exposure(found[None], rules.of_arm, seen)


@dataclass(frozen=True)
class _Rules:
    of_arm: Tensor  # (n_arms,)
    control: int | None
    mass: Tensor  # (n_rules,): the share of the people that each rule covers

    @classmethod
    def of(cls, priority: Tensor, control: int | None, shares: Tensor | None = None) -> "_Rules":
        arms = priority.argsort(descending=True, stable=True)
        if control is not None:
            arms = torch.cat([arms[arms != control], arms.new_tensor([control])])
        of_arm = torch.empty_like(arms)
        of_arm[arms] = torch.arange(len(arms)).clamp_max(MOST_RULES)
        if control is not None:
            of_arm[control] = min(len(arms), MOST_RULES + 2)
        covered = torch.ones(len(arms)).double() if shares is None else shares + TRACE
        mass = torch.bincount(of_arm, covered)
        if control is not None:
            mass[-2:] = mass.new_tensor([1 if shares is None else 1 - shares[control] + TRACE, 1])
        return cls(of_arm, control, mass)

    @property
    def no_contrasts(self) -> Tensor:
        return self.mass.new_empty(0, len(self.mass))

    def score(
        self, logged: Logged, chance: Tensor | None, likeness: Tensor, level: float
    ) -> Scores:
        """Scores for units with these chances under the plan and these weights, by arm."""
        by_arm, is_open = score_arms(logged), logged.probabilities > 0
        weight, square = by_arm.spread(by_arm.weight), by_arm.expected_square.where(is_open, 0.0)
        wanted = torch.ones_like(weight) if chance is None else chance + TRACE
        column = self.of_arm
        if (control := self.control) is not None:
            moved = (is_open.sum(1) > 1).double() if chance is None else 1 - chance[:, control]
            wanted[:, control] = 1
            wanted = torch.cat([wanted, (moved + TRACE)[:, None]], 1)
            weight, square = (torch.cat([t, t[:, control, None]], 1) for t in (weight, square))
            likeness = torch.cat([likeness, likeness[:, control, None]], 1)
            column = torch.cat([column, column[control, None] - 1])
        wanted = wanted * likeness / self.mass[column]
        zeros = weight.new_zeros(len(weight), len(self.mass))
        return Scores(
            logged,
            weight=zeros.index_add(1, column, weight * wanted),
            expected_square=zeros.index_add(1, column, square * wanted.square()),
            prediction=zeros + level,
        )

    def estimated(self, pieces: list[tuple[None, int, Scores]], seen: Tensor) -> Exposure:
        return Exposure(estimate(lambda: pieces, self.no_contrasts)[None], self.of_arm, seen)


def _recent(batches: list[BatchRows]) -> list[BatchRows]:
    n_units = np.cumsum([rows.n_rows for rows in reversed(batches)])
    count = min(max(least, int((n_units < units).sum()) + 1) for least, units in ENOUGH)
    return batches[-count:]


def _whole_batches(snapshot: Snapshot, target: Target, batches: list[Batch]) -> list[LoggedUnits]:
    """A block for each batch, however many parts it came in."""

    def read(batch: Batch) -> dict[str, Any]:
        blocks = list(read_blocks(snapshot, [target], [batch]))

        def joined(column: Callable[[LoggedUnits], Tensor]) -> Tensor:
            return torch.cat([column(block) for block in blocks])

        return {
            "units": pd.concat([block.units for block in blocks], ignore_index=True),
            "keys": np.concatenate([block.keys for block in blocks]),
            "outcomes": {target: joined(lambda block: block.outcomes[target])},
        } | {
            name: joined(attrgetter(name))
            for name in ("design", "arm", "probabilities", "propensity")
            if getattr(blocks[0], name) is not None
        }

    layout = snapshot.strategy, snapshot.encoding, snapshot.arms.parameters
    held = snapshot.cache.peek(("whole batches", target), layout) or {}
    held = {(b.index, b.version): held.get((b.index, b.version)) or read(b) for b in batches}
    snapshot.cache.put(("whole batches", target), layout, held)
    code = related_keys(snapshot).get_indexer
    return [
        LoggedUnits(snapshot, index, cluster=torch.from_numpy(code(rows["keys"])), **rows)
        for (index, _), rows in held.items()
    ]


def _regression(snapshot: Snapshot, learned: Target, rows: BatchRows) -> RegressionSums:
    n_arms = len(snapshot.arms)

    def compute() -> RegressionSums:
        first, *others = rows.map(lambda p: sum_regression(p.design, p.arm, p.outcome, n_arms))
        return sum(others, first)

    key = rows.version, snapshot.encoding, n_arms
    return snapshot.cache.get(("exposure", learned, rows.label), key, compute)


def _fit(sums: RegressionSums, context: Tensor) -> tuple[Tensor, Tensor, float, Tensor]:
    """A batch's slopes and their overfit, its prediction at `context`, and its `tilt`.

    Weighted by `design @ tilt = 1 + (design - mean) @ inv(covariance) @ (context - mean)`, the
    batch's rows have the mean `context` (calibration: Deville and Sarndal 1992).
    """
    slopes, overfit = shared_slopes(sums)
    second = sums.products[:-1, :-1] / sums.products[0, 0]
    mean = second[0]
    covariance = second - mean.outer(mean) + RIDGE * torch.eye(len(mean)).to(mean)
    tilt = torch.linalg.solve(covariance, context - mean)
    tilt[0] += 1 - mean @ tilt
    return slopes, overfit, float(context @ slopes), tilt


def _chances(block: LoggedUnits, rule: Rule) -> Tensor | None:
    """The rule's probabilities for logged units; None for those stored before it could apply."""
    snapshot = block.log
    with suppress(InputError):
        people = block.people
        if snapshot.cluster is None:
            return rule(people).cpu()
        member = torch.from_numpy(pd.factorize(block.keys)[0]).to(people.size.device)
        return rule(people.merged(member))[member].cpu()
    return None


def _from_arm_means(snapshot: Snapshot, target: Target) -> Exposure | None:
    learned = learned_part(snapshot, target)
    table = per_arm_table(snapshot, learned, set())
    if len(table) == 0:
        return None
    label, arm = (np.tile(table[name].to_numpy("int64"), 2) for name in ("label", "arm"))
    outcome, count = _as_two_points(*(table[n].to_numpy(float) for n in ("mean", "sem", "n")))
    if learned != target:
        people, _ = target_population(snapshot, None, costs=False)
        outcome = outcome + people.mean(people.values(target)).cpu().numpy()[arm]
    n_arms = len(snapshot.arms)
    totals = partial(torch.bincount, minlength=n_arms)
    rules = _Rules.of(totals(torch.tensor(arm), torch.tensor(count)), snapshot.arms.status_quo)
    pieces = []
    for batch in np.unique(label)[-ENOUGH[-1][0] :].tolist():
        rows = (label == batch) & (count > 0)
        given, values, units = (torch.tensor(column[rows]) for column in (arm, outcome, count))
        shares = (totals(given, units) / units.sum()).expand(len(given), -1)
        level = float(units @ values / units.sum())
        logged = Logged(given, shares, values, torch.full_like(shares, level), count=units)
        pieces.append((None, batch, rules.score(logged, None, torch.ones_like(shares), level)))
    seen = torch.stack([scores.logged.probabilities[0] for *_, scores in pieces]).sum(0)
    return rules.estimated(pieces, seen)


def _as_two_points(mean: np.ndarray, sem: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, ...]:
    """Two outcomes for each mean, and their numbers of units, that give its standard error.

    Means that could be rates become zeros and ones, so that few events read as little evidence.
    A mean with no standard error is one unit's.
    """
    alone, spread = np.isnan(sem), mean * (1 - mean)
    n, sem = np.where(alone, 1.0, n), np.nan_to_num(sem)
    # A rate with k events lies about the square root of k standard errors above 0.
    fits = (spread == 0) | (~alone & (sem > 0) & (np.minimum(mean, 1 - mean) >= 0.9 * sem))
    if fits.all():
        n = np.divide(spread, sem**2, out=n.copy(), where=spread > 0)
        n = np.where(np.isnan(n), np.nanmin([*n, np.inf]), n)
        n = np.where(np.isinf(n), NOMINAL_UNITS, n)
        return np.repeat([0.0, 1.0], len(n)), np.concatenate([n * (1 - mean), n * mean])
    if (sem > 0).any():
        typical = NOMINAL_UNITS * np.median(sem[sem > 0] ** 2)
        n = np.divide(typical, sem**2, out=n.copy(), where=np.isnan(n) & (sem > 0))
    n = np.nan_to_num(n, nan=NOMINAL_UNITS)
    sd = sem * np.sqrt(n)
    return np.concatenate([mean - sd, mean + sd]), np.concatenate([n, n]) / 2
