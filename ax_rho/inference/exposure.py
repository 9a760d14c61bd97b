"""What the randomisation alone shows of a guardrail's metric, by arm and under any plan.

Outcomes are weighted by one over their logged probabilities, so nothing here rests on a model of
how they depend on people.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from ax_rho.data.batches import Batch
from ax_rho.data.blocks import LoggedUnits, map_blocks
from ax_rho.data.carry_over import carries_over
from ax_rho.data.evidence import Evidence
from ax_rho.data.observations import PAST, UnitRows
from ax_rho.data.people import PeopleReader
from ax_rho.data.population import enrolled_context
from ax_rho.data.tables.ids import mix
from ax_rho.inference.adjustment import RegressionSums, shared_slopes, sum_regression
from ax_rho.inference.cells import NORMAL_UNITS
from ax_rho.inference.plan_check import LoggedSample
from ax_rho.inference.two_way import ratio
from ax_rho.models.fitting import known_coefficients, linear_belief

# A plan that tells people apart is checked on about this many logged units at most.
CHECKED_UNITS = 30_000


@dataclass(frozen=True)
class Cells:
    """Each arm's outcomes in each batch. Tensors are (n_batches, n_arms), oldest batch first.

    Attributes:
        labels: The batches'.
        mean: Over all of the batch's people, adjusted to the population's mean features.
        units: The independent units that it is worth; 0 where the arm was not given.
        square: `units` times the variance of one unit's outcome.
        cube: `units` times its third central moment.
        count: The outcomes behind it.
        assigned: The units that were given the arm, with an outcome or without.
    """

    labels: tuple[int, ...]
    mean: Tensor
    units: Tensor
    square: Tensor
    cube: Tensor
    count: Tensor
    assigned: Tensor

    def noise(self, harmful: Tensor, risk: float) -> Tensor:
        """Each arm's variance for one unit, at the harmful end of its mean's interval.

        A rare event that an arm has not shown yet must not make it look precisely known. With n
        units of variance v and third moment k, the margin that is passed with chance `risk` is

            step + sqrt(t^2 v / n + step^2),    step = (2 z^2 + 1) k / (6 v n)

        (Johnson 1978, shaped like Wilson's interval). This is the variance that gives it.

        Args:
            harmful: (n_arms,) 1 where a higher mean does harm, and -1 where a lower one does.
            risk: Between 0 and 0.5.
        """
        units, square, cube = self.units.sum(0), self.square.sum(0), self.cube.sum(0)
        pooled, level = square.sum() / units.sum(), (self.units * self.mean).sum() / units.sum()
        variance = (square + NORMAL_UNITS * pooled) / (units + NORMAL_UNITS)
        event = ratio(cube.sum(), square.sum())
        if pooled <= 1e-20:  # All zeros, or all ones, are a rate with no event yet.
            event = (level.abs() < 1e-9).double() - ((level - 1).abs() < 1e-9).double()
        event = (harmful * ratio(cube, square)).maximum(harmful * event).clamp_min(0)
        z, units = max(stats.norm.isf(risk), 1.0), units.clamp_min(1)
        t = stats.t.isf(stats.norm.sf(z), (units + NORMAL_UNITS).numpy())
        step = (2 * z**2 + 1) / 6 * event / units
        margin = step + (torch.from_numpy(t) ** 2 * variance / units + step**2).sqrt()
        return (units * (margin / z) ** 2).clamp_min(1e-18 * float(level) ** 2 + 1e-100)

    def worsening(self, sign: float, noise: Tensor, control: int | None) -> Tensor:
        """(n_arms,) by how much more harm each arm did in the latest batch than before, if any.

        Arms are compared with the status quo, or else with the whole batch. A change d of variance
        v counts for `d - v / d`, the part of it that luck does not explain.
        """
        precision = self.units / noise
        weight = precision if control is None else precision * (torch.arange(len(noise)) == control)
        total = weight.sum(1, keepdim=True)
        effect = sign * (self.mean - ratio((weight * self.mean).sum(1, keepdim=True), total))
        precision = ratio(precision * total, precision + total)
        before = precision[:-1].sum(0)
        change = effect[-1] - ratio((precision * effect)[:-1].sum(0), before)
        variance = 1 / precision[-1] + 1 / before
        return (change - variance / change.clamp_min(1e-150)).clamp_min(0)


@dataclass(frozen=True)
class Exposure:
    """A metric as the randomisation shows it.

    Attributes:
        cells: By batch and arm.
        context: The mean design row at which they are stated.
        sample: None if nothing tells units apart and nobody returns.
    """

    cells: Cells
    context: Tensor
    sample: LoggedSample | None


def exposure_of(evidence: Evidence) -> Exposure | None:
    """From this experiment's units, or Ax's per-arm means; None if it has neither."""

    def read() -> Exposure | None:
        log, with_units = evidence.log, {rows.label for rows in evidence.units}
        read = {b.index: _of_batch(evidence, b) for b in log.batches if b.index in with_units}
        sums = [batch.design for batch in read.values()] or [enrolled_context(log)]
        total = torch.stack(sums).sum(0)
        context = total / total[0]
        found = {label: batch.cells(context) for label, batch in read.items()}
        for rows in evidence.batches:
            if rows.label > PAST and rows.label not in with_units:
                found[rows.label] = _of_means(evidence, rows.parts[0](), context)
        if not found:
            return None
        labels = tuple(sorted(found))
        cells = Cells(labels, *torch.stack([found[label] for label in labels], 1))
        return Exposure(cells, context, _sample(evidence, read, cells))

    return evidence.kept(("exposure", evidence.target), read)


@dataclass(frozen=True)
class _Batch:
    """One batch's `totals` (n_totals, n_arms) from `_summed`, about its regression; its sample."""

    design: Tensor  # (n_columns,): the sum of the rows with an outcome
    slopes: Tensor  # (n_columns,)
    offsets: Tensor  # (n_arms,)
    totals: Tensor
    overfit: float
    sample: list[tuple[pd.DataFrame, Tensor, Tensor, np.ndarray]]

    def cells(self, context: Tensor) -> Tensor:
        """The tensors of `Cells`, stacked."""
        weight, weight_square, weight_cube, total, draws, mass, square, cube = self.totals[:8]
        count, assigned, opened, inverse = self.totals[8:]
        # Units of low probability may not have been drawn, and yet the mean lacks them.
        units = ratio(weight**2, weight_square).minimum(ratio(opened**2, inverse))
        # A rare event could have fallen on any weight, so the moments of the two are taken apart.
        variance = ratio(square, mass) * self.overfit**2 * ratio(draws, draws - 1)
        third = ratio(cube, mass) * ratio(weight_cube * weight, weight_square**2)
        mean = context @ self.slopes + self.offsets + ratio(total, weight)
        return torch.stack([mean, units, units * variance, units * third, count, assigned])


def _of_batch(evidence: Evidence, batch: Batch) -> _Batch:
    """Two passes over a batch's rows: least-squares slopes, and then weighted residuals."""
    log, target, n_arms = evidence.log, evidence.target, len(evidence.log.arms)
    gated = [int(log.arms.select(arm).int().argmax()) for arm in log.settings.eligible]
    anyone = log.encoding.width == 1 and not log.rule_columns and not log.settings.group_columns
    by_person = log.cluster is not None or log.settings.sticky

    def columns(block: LoggedUnits) -> tuple[Tensor, Tensor]:
        """The design and which arms were open, for those to whom fewer were may be unlike."""
        is_open = block.probabilities.sign()
        forced = (is_open @ is_open.new_ones(n_arms, 1) == 1).to(is_open)
        outcome = block.logged(target, block.probabilities).outcome
        return torch.cat([block.design, forced, is_open[:, gated]], 1), outcome

    def regression(blocks: Iterator[LoggedUnits]) -> RegressionSums:
        found = ((block.arm, *columns(block)) for block in blocks)
        return reduce(add, (sum_regression(x, arm, y, n_arms) for arm, x, y in found))

    def read() -> _Batch:
        sums: RegressionSums = reduce(add, map_blocks(log, [target], regression, [batch]))
        slopes, overfit = shared_slopes(sums)
        slopes, width, count = slopes[:, 0], log.encoding.width, sums.by_arm[:, 0]
        to_residual = torch.cat([-slopes, slopes.new_ones(1)])
        offsets = ratio(sums.by_arm @ to_residual, count)
        spread = float(to_residual @ sums.products @ to_residual / count.sum())
        open_level = float(sums.products[0, width:-1] @ slopes[width:] / count.sum())

        def total(blocks: Iterator[LoggedUnits]) -> tuple[Tensor, list]:
            rows, sample, opened = [], [], torch.zeros(4, n_arms, dtype=torch.float64)
            for block in blocks:
                design, outcome = columns(block)
                known, chances = ~outcome.isnan(), block.probabilities
                given = block.logged(target, chances).propensity
                given = chances.gather(1, block.arm[:, None])[:, 0] if given is None else given
                weight = known / given.where(known, 1.0)
                residual = (outcome - design @ slopes - offsets[block.arm]).nan_to_num()
                rows.append((block.keys, block.arm, weight, residual))
                chances = chances if known.all() else chances[known]
                opened[0] += block.arm[known].bincount(minlength=n_arms)
                opened[1] += block.arm.bincount(minlength=n_arms)
                ones = chances.new_ones(len(chances))  # A product sums short rows far faster.
                opened[2] += ones @ chances.sign()
                opened[3] += ones @ chances.reciprocal().nan_to_num_(posinf=0)
                if anyone and not log.settings.sticky:
                    continue
                # Units that sway a mean most, such as rare events, are the likeliest to be kept.
                sway = (1 + residual**2 / max(spread, 1e-300)) * weight / (2 * (count > 0).sum())
                share = (known.double() if by_person else sway) / count.sum()
                luck = torch.from_numpy(mix(block.keys, log.salt("checked")) / 2.0**64)
                kept = (luck < CHECKED_UNITS * share).nonzero()[:, 0]
                net = outcome - design[:, width:] @ slopes[width:] + open_level
                values = block.arm, net, weight, share * count.sum(), luck
                table = torch.stack([each.take(kept) for each in values], 1)
                units = block.units.filter([*log.rule_columns, *log.settings.group_columns])
                at = kept.numpy()
                sample.append(
                    (units.iloc[at], block.design.index_select(0, kept), table, block.keys[at])
                )
            return torch.cat([_summed(rows, n_arms, log.cluster), opened]), sample

        found = map_blocks(log, [target], total, [batch])
        totals = torch.stack([totals for totals, _ in found]).sum(0)
        sample = [piece for _, pieces in found for piece in pieces]
        line = sums.products[0, :width], slopes[:width], offsets + open_level
        return _Batch(*line, totals, float(overfit), sample)

    carried = carries_over(log, evidence.learned)
    key = batch.version_for(dict(target)), log.encoding, log.setup, carried
    return evidence.cache.get(("exposure", target, batch.index), key, read)


def _summed(rows: Sequence[tuple], n_arms: int, cluster: str | None) -> Tensor:
    """By arm, the sums of W, W^2, W^3, W r, 1, V, V r^2 and V r^3 over the draws.

    W is the weight of a unit or of a whole cluster, r its mean residual, and V is W times its size.
    """
    keys, *columns = zip(*rows, strict=True)
    arm, weight, residual = map(torch.cat, columns)
    size = (weight > 0).double()
    if cluster is not None:
        pairs = mix(np.concatenate(keys), 0) + arm.numpy().astype("uint64")
        draw = torch.from_numpy(pd.factorize(pairs)[0])
        weight, total, size = (draw.bincount(each) for each in (weight, weight * residual, size))
        residual, arm = ratio(total, weight), arm.new_empty(len(size)).scatter_(0, draw, arm)
    terms = weight, weight**2, weight**3, weight * residual, size.clamp_max(1)
    moments = (weight * size * residual**power for power in (0, 2, 3))
    return torch.stack([arm.bincount(term, n_arms) for term in (*terms, *moments)])


def _of_means(evidence: Evidence, rows: UnitRows, context: Tensor) -> Tensor:
    """The tensors of `Cells` for one batch of Ax's means, of which an arm may have several."""
    assert rows.weight is not None and rows.within_variance is not None
    n_arms, mean, variance = len(evidence.log.arms), rows.outcome, rows.within_variance
    if variance.isnan().any():  # No standard error was given, so the model has learned one.
        learned = linear_belief(evidence).posterior.noise_variance.cpu() / evidence.scale**2
        variance = variance.where(variance.isfinite(), learned[rows.arm])
    # Means that could be rates are read as such, so that few events are little evidence. A rate
    # with k events lies about the square root of k standard errors above 0.
    are_rates = (mean.minimum(1 - mean) >= 0.9 * (variance / rows.weight).sqrt()).all()
    third = are_rates * variance * ratio(variance * (1 - 2 * mean), mean * (1 - mean))
    terms = evidence.scale * mean, mean**0, evidence.scale**2 * variance, evidence.scale**3 * third
    total, units, square, cube = (rows.arm.bincount(rows.weight * t, n_arms) for t in terms)
    known = known_coefficients(evidence.log, evidence.target) @ context
    return torch.stack([ratio(total, units) + known, units, square, cube, units, units])


def _sample(evidence: Evidence, read: dict[int, _Batch], cells: Cells) -> LoggedSample | None:
    """The batches' samples, thinned to `CHECKED_UNITS` in all."""
    log, n_arms = evidence.log, len(evidence.log.arms)
    thinning = CHECKED_UNITS / max(sum(float(batch.design[0]) for batch in read.values()), 1)
    part_of_arm, pieces = ratio(cells.units, cells.units.sum(0)), []
    for label, batch in read.items():
        position = cells.labels.index(label)
        for units, design, table, keys in batch.sample:
            if not set(log.settings.cost_columns) <= set(units):  # From before they were named.
                continue
            arm, outcome, weight, sway, luck = table.T
            arm, chance = arm.long(), (thinning * sway).clamp_max(1)
            weight = weight * ratio(part_of_arm[position], batch.totals[0])[arm]
            kept = (luck < chance).nonzero()[:, 0]
            columns = design, position * n_arms + arm, outcome, weight, chance
            pieces.append(
                (
                    units.iloc[kept.numpy()],
                    keys[kept.numpy()],
                    *(c.index_select(0, kept) for c in columns),
                )
            )
    if not sum(len(piece[0]) for piece in pieces):
        return None
    frames, keys, *tensors = zip(*pieces, strict=True)
    design, cell, *rest = map(torch.cat, tensors)
    frame = pd.concat(frames, ignore_index=True).dropna(axis=1)
    person = torch.from_numpy(pd.factorize(np.concatenate(keys))[0])
    draw = torch.arange(len(cell))
    if log.cluster is not None:
        draw = (person * (int(cell.max()) + 1) + cell).unique(return_inverse=True)[1]
    return LoggedSample(PeopleReader.of(log).read(frame, design), draw, person, cell, *rest)
