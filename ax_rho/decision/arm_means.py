"""Each arm's mean from now on: the model's, corrected by the logged probabilities."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ax_rho.data.batches import Batch
from ax_rho.data.blocks import LoggedUnits, map_blocks
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target, target_of
from ax_rho.data.log import once
from ax_rho.data.observations import UnitRows, learned_part, unit_rows
from ax_rho.data.population import stated_target
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import Ratio
from ax_rho.data.visits import related_keys
from ax_rho.inference.cells import NORMAL_UNITS
from ax_rho.inference.estimator import estimate_in_parts, sum_batches
from ax_rho.inference.model_check import Correction, correct_by_design
from ax_rho.inference.scores import Scores, ScoreSums, score_arms
from ax_rho.inference.sums import stack_sums
from ax_rho.inference.two_way import fit_two_way, ratio
from ax_rho.models.belief import LinearBelief
from ax_rho.models.default import fit_in_time
from ax_rho.models.fitting import BUILT_IN, linear_belief, model_of, target_context
from ax_rho.models.statistics import combine, summarise
from ax_rho.models.structure import kernel_structure

# Units are compared with others who could get the same arms. In a block of rows, rarer sets of
# arms than these many are lumped together, and count for the arms that were open to all of them.
MOST_ARM_SETS = 16
# The check costs the cube of the arms. With more than these, the model alone ranks them.
MOST_CHECKED_ARMS = 1024
# Keeps the ratio of an arm with next to no denominator finite.
LEAST_SCALE = 0.05


@dataclass(frozen=True, eq=False)
class ArmMeans:
    """The belief of each arm's mean, if the whole target population got it from now on.

    Attributes:
        mean: (n_arms,).
        variance: (n_arms,).
        reported: (n_arms,) the means, brought within the outcome's range.
        joint: Works out the `covariance`, which between thousands of arms is dear.
    """

    mean: Tensor
    variance: Tensor
    reported: Tensor
    joint: Callable[[], Tensor]

    @cached_property
    def covariance(self) -> Tensor:
        """(n_arms, n_arms)."""
        return self.joint()


def _ratio_in(snapshot: Snapshot, target: Target) -> Ratio | None:
    metric = snapshot.derived.get(target[0][0])
    return metric if len(target) == 1 and isinstance(metric, Ratio) else None


@once
def arm_means(snapshot: Snapshot, target: Target, before: int | None = None) -> ArmMeans:
    """The belief of a target, from all trials or those `before` an index.

    In each batch, an arm's *design* estimate is the model's mean plus its residuals weighted by one
    over their probabilities, which is right whatever the model. The plain model without features
    combines these over batches, and `correct_by_design` weighs the result against the model's own.
    """
    fitted = linear_belief(evidence_of(snapshot, target).before(before))
    context = target_context(snapshot, fitted)
    overall = fitted.posterior.at(context)
    mean, variance = overall.mean[:, 0].cpu(), overall.variance(context.new_ones(1, 1))[0].cpu()
    doubt: Tensor | float = 0.0
    if not _is_taken_at_its_word(snapshot) and (found := model_check(snapshot, target, before)):
        mean, doubt = mean + found.shift, found.covariance
        variance = (variance + doubt.diagonal()).clamp(min=0)

    def joint() -> Tensor:
        return _at(fitted, context)[1] + doubt

    metric = _ratio_in(snapshot, target)
    if (
        metric is None
        or not evidence_of(snapshot, below := target_of(metric.denominator)).before(before).batches
    ):
        return ArmMeans(mean, variance, fitted.bounded(mean.to(context), context).cpu(), joint)
    # The model's outcome has one scale for all arms. An arm's ratio has its own denominator's.
    scales = arm_means(snapshot, below, before).mean / metric.scale
    stretch, point = 1 / scales.clamp(min=LEAST_SCALE), target[0][1] * metric.point
    mean = point + stretch * (mean - point)
    return ArmMeans(mean, stretch**2 * variance, mean, lambda: stretch[:, None] * joint() * stretch)


def model_check(snapshot: Snapshot, target: Target, before: int | None = None) -> Correction | None:
    """What the design would change in the model's belief; None if it has nothing to say."""
    learned = learned_part(snapshot, target)
    seen = {r.label for r in unit_rows(snapshot, learned) if before is None or r.label < before}
    if not seen or not 2 <= len(snapshot.arms) <= MOST_CHECKED_ARMS:
        return None
    batches = [batch for batch in snapshot.batches if batch.index in seen]
    fitted = linear_belief(evidence_of(snapshot, learned).before(before))
    context = target_context(snapshot, fitted)
    # Whatever else the answer depends on moves the model's means too.
    means = _at(fitted, context)[0].numpy().tobytes()
    key = [(batch.index, batch.version) for batch in batches], snapshot.strategy, means
    correct = partial(_correction, snapshot, batches, learned, fitted, context)
    return snapshot.cache.get(("correction", learned, before is None), key, correct)


def _at(fitted: LinearBelief, context: Tensor) -> tuple[Tensor, Tensor]:
    context = context.to(fitted.posterior.mean)
    return (fitted.posterior.mean @ context).cpu(), fitted.posterior.covariance(context).cpu()


def _is_taken_at_its_word(snapshot: Snapshot) -> bool:
    """A stated prior is the user's word, and a model of nothing but arms is the design's own."""
    settings = snapshot.settings
    if settings.prior is not None or len(snapshot.arms) > MOST_CHECKED_ARMS:
        return True
    plain = any(model_of(snapshot) == model for model in BUILT_IN.values())
    plain &= snapshot.encoding.width == 1 and settings.formula is None and settings.history is None
    return plain and settings.cluster is None and not snapshot.rule_columns


def _correction(
    snapshot: Snapshot, batches: list[Batch], learned: Target, fitted: LinearBelief, context: Tensor
) -> Correction:
    unbounded = replace(fitted, bounds=None)

    def scored(blocks: Iterator[LoggedUnits]) -> Iterator[tuple[bytes, int, Scores]]:
        for block in blocks:
            for arm_set, rows in _by_arm_set(block):
                logged = rows.logged(learned, unbounded.predict(rows.design).cpu())
                if fitted.amounts is not None:  # One huge order must not swing the design either.
                    steadied = fitted.amounts(logged.outcome.nan_to_num())
                    logged = replace(logged, outcome=steadied + 0 * logged.outcome)
                yield arm_set, rows.trial_index, score_arms(logged)

    def each_part(total: Callable) -> list:
        return map_blocks(snapshot, [learned], lambda blocks: total(scored(blocks)), batches)

    by_batch: dict[int, list[ScoreSums]] = defaultdict(list)
    for _, of_set in sorted(sum_batches(each_part).items()):
        for label, sums in of_set.items():
            by_batch[label].append(sums)
    totals = stack_sums([sums for label in sorted(by_batch) for sums in by_batch[label]])
    sampled, covariance = _at(fitted, context)
    mean = sampled if fitted.basis is None else _exact_mean(snapshot, fitted, totals)
    noise = _noise(totals)
    if len(related_keys(snapshot)):
        noise = noise * _design_effect(each_part, noise)
    rows = {t: _as_rows(stack_sums(by_batch[t]), mean, noise) for t in sorted(by_batch)}
    seen = torch.cat([found.arm for found in rows.values()]).unique()
    shift, doubt = mean - sampled, torch.zeros_like(covariance)
    if len(seen) < 2:
        return Correction(shift, doubt, math.nan)
    design_mean, design_covariance = _over_batches(snapshot, rows.values())
    among = seen[:, None], seen
    more_rows = len(evidence_of(snapshot, learned).batches) > len(unit_rows(snapshot, learned))
    found = correct_by_design(
        (design_mean - mean)[seen], covariance[among], design_covariance[among], more_rows=more_rows
    )
    # An arm that the design says nothing of keeps its place among the others.
    shift += torch.full_like(mean, float(found.shift.mean())).index_put((seen,), found.shift)
    return Correction(shift, doubt.index_put(among, found.covariance), found.p_value)


def _by_arm_set(block: LoggedUnits) -> Iterator[tuple[bytes, LoggedUnits]]:
    is_open = (block.probabilities > 0).numpy()
    if (is_open == is_open[0]).all():
        yield np.packbits(is_open[0]).tobytes(), block
        return
    sets, member, size = np.unique(np.packbits(is_open, 1), False, True, True, axis=0)
    common = np.argsort(-size, kind="stable")[:MOST_ARM_SETS]
    for position in common:
        yield sets[position].tobytes(), block.take(np.flatnonzero(member == position))
    if len(sets) > MOST_ARM_SETS:
        yield b"", block.take(np.flatnonzero(~np.isin(member, common)))


def _exact_mean(snapshot: Snapshot, fitted: LinearBelief, totals: ScoreSums) -> Tensor:
    """The model's mean over everyone. A context holds only a sample's mean of curved terms."""
    if (stated := stated_target(snapshot)) is None:
        return totals.prediction.sum(0) / totals.units.sum()
    return _at(fitted, stated.mean(fitted.columns(stated.design)))[0]


def _noise(totals: ScoreSums) -> Tensor:
    """(n_arms,) the residuals' variance within batches, drawn a little toward that of all arms."""
    spread = totals.weighted_square - ratio(totals.weighted_residual.square(), totals.weight)
    units = ratio(totals.weight.square(), totals.weight_square)
    squares = (ratio(spread, totals.weight) * units).sum(0).clamp(min=0)
    freedom = (units - 1).clamp(min=0).sum(0)
    overall = ratio(totals.weighted_square.sum(), totals.weight.sum())
    pooled = (squares.sum() + overall) / (freedom.sum() + 1)
    return (squares + NORMAL_UNITS * pooled) / (freedom + NORMAL_UNITS)


def _design_effect(each_part: Callable, noise: Tensor) -> float:
    """How many times clusters and returning people multiply the variance of a difference."""
    ratios = [noise.new_empty(0)]
    for found in estimate_in_parts(each_part, noise.new_empty(0, len(noise))).values():
        first, second = torch.combinations(found.effective_units.nonzero()[:, 0]).T
        actual = (
            found.variance[first] + found.variance[second] - 2 * found.covariance[first, second]
        )
        alone = noise / found.cells.expected_units
        ratios.append(actual / (alone[first] + alone[second]))
    return max(1.0, float(torch.cat(ratios).nanmean().nan_to_num(1.0, 1.0)))


def _as_rows(sums: ScoreSums, mean: Tensor, noise: Tensor) -> UnitRows:
    """One batch's design estimates, from its totals (n_arm_sets, n_arms), as means of units."""
    drawn = ratio(sums.weight.square(), sums.weight_square)
    units = drawn.minimum(ratio(sums.units.square(), sums.expected_square))
    units = units * ((units > 0).sum(1, keepdim=True) > 1)
    residual = ratio(sums.weighted_residual, sums.weight)
    if len(units) > 1:
        fit = fit_two_way(residual, units, ratio(units.sum(1, keepdim=True), units.sum()))
        residual, units = fit.mean[None], units.sum(0, keepdim=True) * fit.identified
    arm = units[0].nonzero()[:, 0]
    value = mean + residual[0]
    return UnitRows(mean.new_ones(len(arm), 1), arm, value[arm], units[0, arm], noise[arm])


def _over_batches(snapshot: Snapshot, batches: Iterable[UnitRows]) -> tuple[Tensor, Tensor]:
    """The arms' means now, and their covariance, by the default model of nothing but arms."""
    sums = [
        summarise(b.design, b.arm, b.outcome, len(snapshot.arms), b.weight, b.within_variance)
        for b in batches
        if len(b.arm)
    ]
    structure = kernel_structure(snapshot.arms, snapshot.known_metrics)
    fitted = fit_in_time(combine(sums), structure=structure).posterior
    return _at(LinearBelief(fitted), fitted.mean.new_ones(1))
