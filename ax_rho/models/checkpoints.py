"""What kind of outcome a metric is, and the samples from which a model's shape is learned.

Shapes are learned from the batches up to a checkpoint. Checkpoints follow from the batches'
sizes alone, so a reloaded experiment finds the same ones, and they get rarer as the run grows.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from ax_rho.cache import Cache
from ax_rho.data.moments import about
from ax_rho.data.observations import UnitRows
from ax_rho.data.tables.bulk import power_of_two
from ax_rho.data.tables.ids import mix, smallest
from ax_rho.models.amounts import HEAVY_KURTOSIS, Amounts, learn_amounts
from ax_rho.models.belief import Bounds, Observations
from ax_rho.models.observed_rows import Rows, joined

# The factor by which the rows must grow before curves, or amounts, are learned again.
CURVES_GROWTH, AMOUNTS_GROWTH = 2.0, 1.2
# Early rows steer the rest of the run, and are quick to learn from.
EARLY_GROWTH, EARLY_ROWS = 1.5, 3000
# Once they fill the sample, more rows make it fresher but no larger.
LATE_GROWTH = 4.0
# A sample has at most this many rows, and fewer if it would have more than this many numbers.
SAMPLE_ROWS, SAMPLE_ELEMENTS = 1 << 15, 1 << 21
MOST_PARTS = 64  # A sample's parts are merged when there are more.


@dataclass(frozen=True, eq=False)
class Summary:
    """Of the outcomes that came one to a row. Means of many units count only for the range."""

    least: float = math.inf
    most: float = -math.inf
    by_arm: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the number of rows
    n_amounts: int = 0  # outcomes other than zero
    extremes: tuple[float, ...] = ()  # the lowest two and the highest two of those
    origin: float = 0.0
    powers: tuple[float, ...] = (0.0,) * 4  # sums of (amount - origin) ** k, for k from 1 to 4

    @classmethod
    def of(cls, rows: UnitRows) -> "Summary":
        outcome = rows.outcome.numpy()
        if len(outcome) == 0:
            return cls()
        seen = cls(float(outcome.min()), float(outcome.max()))
        if rows.within_variance is not None:
            return seen
        by_arm = np.bincount(rows.arm.numpy()).astype(float)
        if len(amounts := outcome[outcome != 0]) == 0:
            return replace(seen, by_arm=by_arm)
        origin = float(amounts.mean())
        square = (apart := amounts - origin) ** 2
        # Not `@`: NumPy's BLAS threads would then spin on the cores that torch needs.
        powers = 0.0, float(square.sum()), float((square * apart).sum()), float((square**2).sum())
        return cls(seen.least, seen.most, by_arm, len(amounts), _ends(amounts), origin, powers)

    def powers_about(self, origin: float) -> list[float]:
        return about([self.n_amounts, *self.powers], np.float64(self.origin - origin))[1:]

    def __add__(self, other: "Summary") -> "Summary":
        n_amounts = self.n_amounts + other.n_amounts
        origin = self.origin + (other.origin - self.origin) * other.n_amounts / max(n_amounts, 1)
        fewer, by_arm = sorted([self.by_arm, other.by_arm], key=len)
        by_arm = by_arm + np.pad(fewer, (0, len(by_arm) - len(fewer)))
        return Summary(
            min(self.least, other.least),
            max(self.most, other.most),
            by_arm,
            n_amounts,
            _ends(np.array(self.extremes + other.extremes)),
            origin,
            tuple(
                a + b
                for a, b in zip(self.powers_about(origin), other.powers_about(origin), strict=True)
            ),
        )

    @property
    def n_rows(self) -> int:
        return int(self.by_arm.sum())

    @property
    def is_heavy_tailed(self) -> bool:
        _, square, _, fourth = self.powers
        varies = len(self.extremes) == 4 and self.extremes[0] < self.extremes[-1]
        return varies and self.n_amounts * fourth > HEAVY_KURTOSIS * square * square


def _ends(values: np.ndarray) -> tuple[float, ...]:
    if len(values) > 4:
        values = np.partition(values, (1, -2))[[0, 1, -2, -1]]
    return tuple(sorted(values.tolist()))


@dataclass(frozen=True)
class Checkpoint:
    n_batches: int = 0
    summary: Summary = Summary()


@dataclass(frozen=True)
class Checkpoints:
    """All the batches, and those from which curves and amounts are learned."""

    latest: Checkpoint = Checkpoint()
    curves: Checkpoint = Checkpoint()
    amounts: Checkpoint = Checkpoint()

    def after(self, batch: Summary) -> "Checkpoints":
        summary, before = self.latest.summary + batch, self.amounts.summary
        latest = Checkpoint(self.latest.n_batches + 1, summary)
        learned = self.curves.summary.n_rows
        growth = CURVES_GROWTH if learned < SAMPLE_ROWS else LATE_GROWTH
        for_curves = summary.n_rows >= learned * (EARLY_GROWTH if learned < EARLY_ROWS else growth)
        # A new record is not left to wait: one such order could swing the next decision.
        record = max(summary.most, -summary.least) > 2 * max(before.most, -before.least)
        for_amounts = record or summary.n_rows >= AMOUNTS_GROWTH * before.n_rows
        return Checkpoints(
            latest, latest if for_curves else self.curves, latest if for_amounts else self.amounts
        )


def checkpoints(observations: Observations) -> Checkpoints:
    batches, cache = observations.batches, observations.cache

    def add(found: Checkpoints, position: int) -> Checkpoints:
        batch = batches[position]
        slot = "summary", batch.label
        parts = cache.get(slot, batch.version, partial(batch.map, Summary.of))
        return found.after(sum(parts[1:], parts[0]))

    return cache.fold("checkpoints", observations.versions, add, Checkpoints())


def shape_checkpoint(observations: Observations) -> Checkpoint | None:
    """That from which to learn how the features act; None if there are none, or the user said."""
    encoding, has_formula = observations.encoding, observations.structure.arm_columns is not None
    if encoding.width == 1 or encoding.raw or has_formula:
        return None
    at = checkpoints(observations).curves
    return at if at.summary.n_rows else None


def bounds(observations: Observations) -> Bounds | None:
    """The range of a rate, or of an amount of one sign, if every outcome so far lies in it."""
    seen = checkpoints(observations).latest.summary
    if seen.least > seen.most or seen.least < 0 < seen.most:
        return None
    size = power_of_two(max(-seen.least, seen.most))  # Rounded, as it leaves in exported files.
    if seen.least < 0:
        return Bounds(-math.inf, 0.0, size)
    return Bounds(0.0, 1.0, 1.0) if seen.most <= 1 else Bounds(0.0, math.inf, size)


def _sampled(
    rows: UnitRows, position: int, label: int, size: int, amounts: bool, most: int
) -> Rows:
    """At most `size` of the rows, and none whose priority is over `most`."""
    outcome = rows.outcome.numpy()
    keys = np.arange(len(outcome), dtype="uint64") if rows.keys is None else rows.keys
    wanted = np.flatnonzero(((outcome != 0) | (not amounts)) & (rows.within_variance is None))
    # Mixed twice, so that a person who comes again is sampled afresh.
    priority = mix(mix(keys[wanted], 0), int(label) % 2**64).view("int64")
    lowest = np.flatnonzero(priority <= most)
    lowest = lowest[smallest(priority[lowest], size)]
    chosen = torch.from_numpy(wanted[lowest])
    return Rows(
        design=rows.design.index_select(0, chosen),
        arm=rows.arm[chosen],
        outcome=rows.outcome[chosen],
        weight=rows.outcome.new_ones(len(chosen)) if rows.weight is None else rows.weight[chosen],
        batch=torch.full_like(chosen, position),
        n_arms=0,
        key=torch.from_numpy(priority[lowest]),
        person=torch.from_numpy(keys[wanted[lowest]].view("int64")),
    )


def sample_size(observations: Observations) -> int:
    """It halves as the width doubles, so that one more column seldom changes the sample."""
    return min(SAMPLE_ROWS, SAMPLE_ELEMENTS >> (observations.encoding.width - 1).bit_length())


def sample_key(observations: Observations, n_batches: int) -> tuple:
    """What a sample of the first `n_batches` depends on."""
    return observations.versions[:n_batches], observations.layout, sample_size(observations)


def _sampled_parts(observations: Observations, n_batches: int, amounts: bool) -> list[Rows]:
    versions, layout, size = sample_key(observations, n_batches)

    def add(parts: list[Rows], position: int) -> list[Rows]:
        batch = observations.batches[position]
        full = parts[0].key if parts and len(parts[0]) == size else None
        most = 2**63 - 1 if full is None else int(full[-1])
        options = {"label": batch.label, "size": size, "amounts": amounts, "most": most}
        parts = parts + batch.map(partial(_sampled, position=position, **options))
        is_large = len(parts) > MOST_PARTS or sum(map(len, parts)) > 2 * size
        return [joined(parts).lowest(size)] if is_large else parts

    observations.cache.put(("sampled", amounts), layout, n_batches)
    kept = observations.cache.get(("sample", amounts), (layout, size), Cache)
    return kept.fold("parts", versions, add, [])


def sample_of(observations: Observations, n_batches: int, *, amounts: bool = False) -> Rows:
    """A sample of the rows of the first `n_batches`; with `amounts`, of those that are not zero."""
    parts = _sampled_parts(observations, n_batches, amounts)
    sample = parts[0] if len(parts) == 1 else joined(parts).lowest(sample_size(observations))
    return replace(sample, n_arms=observations.n_arms)


def sample_ahead(observations: Observations) -> None:
    """Sample a new batch while its rows are at hand, to spare reading it at the next checkpoint."""
    n_batches = len(observations.batches)
    for amounts in (False, True):
        if observations.cache.peek(("sampled", amounts), observations.layout) == n_batches - 1:
            _sampled_parts(observations, n_batches, amounts)


def amounts_of(observations: Observations, at: Checkpoint | None = None) -> Amounts | None:
    """The map that steadies a heavy-tailed metric's outcomes; None if its tails are light."""
    at = at or checkpoints(observations).amounts
    seen = at.summary
    if not seen.is_heavy_tailed:
        return None

    def learn() -> Amounts | None:
        sample = sample_of(observations, at.n_batches, amounts=True)
        return learn_amounts(sample, seen.extremes, seen.n_amounts, torch.from_numpy(seen.by_arm))

    key = sample_key(observations, at.n_batches)
    return observations.cache.get(("amounts", at.n_batches), key, learn)


def steadied_sample(observations: Observations, at: Checkpoint) -> Rows:
    """A sample of the rows up to a checkpoint, with heavy tails steadied as they were then."""
    sample, amounts = sample_of(observations, at.n_batches), amounts_of(observations, at)
    return sample if amounts is None else replace(sample, outcome=amounts(sample.outcome))
