"""From a stream of scored pieces to each rule's mean, its differences and their covariance."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ax_rho.data.steering import CHANCE_SHORTFALL
from ax_rho.inference.cells import MOST_ABSENT, NORMAL_UNITS, Cells, combine_batches
from ax_rho.inference.influence import InfluenceSums, InfluenceTotals
from ax_rho.inference.scores import Scores, ScoreSums, sum_scores
from ax_rho.inference.two_way import ratio

Key = TypeVar("Key", bound=Hashable)

# Below this many effective units, no interval is offered.
MIN_EFFECTIVE_UNITS = 10.0


@dataclass(frozen=True)
class Sides:
    """Each target as what is added less what is subtracted. Shapes are (..., n_targets, 2).

    Attributes:
        used: (n_targets, 2) whether the side holds any rule. A mean subtracts none.
        value: each side's estimate.
        variance: each side's.
        covariance: (..., n_targets) between the two.
        rare_step: how far one more rare outcome would move the side; 0 for symmetric outcomes.
            It is the higher of what the side's own outcomes and all outcomes suggest.
        lower_step: the lower of those two. Each serves the end that it makes wider.
        level_gap: a shift that intervals must also cover; see `Cells`.
    """

    used: Tensor
    value: Tensor
    variance: Tensor
    covariance: Tensor
    rare_step: Tensor
    lower_step: Tensor
    level_gap: Tensor


@dataclass(frozen=True)
class Estimates:
    """Estimates of the *targets*: each rule's mean, then each contrast asked for.

    Attributes:
        value: (..., n_targets), NaN where the log cannot tell.
        covariance: (..., n_targets, n_targets).
        degrees_of_freedom: (..., n_targets) of the variance (Satterthwaite).
        sides: what intervals are made from.
        even_sides: the same with all units counted alike, where that differs and can be trusted.
        trusted: (..., n_targets) whether there is enough data for an interval.
        whole_run: (..., n_targets) whether the interval holds for the average over the run even
            if effects change. If not, it is mostly about the batches in which the rule was given.
        unseen: (..., n_rules) whether the rule's inverse propensities fall clearly short of the
            units, so that it was closed to some of them, and the log does not say to whom.
        effective_units: (..., n_targets) size of a plain sample that would be as informative as
            the added side. The first `n_rules` are the rules' own.
        cells: the per-batch totals and weights behind all this.
    """

    value: Tensor
    covariance: Tensor
    degrees_of_freedom: Tensor
    sides: Sides
    even_sides: Sides | None
    trusted: Tensor
    whole_run: Tensor
    unseen: Tensor
    effective_units: Tensor
    cells: Cells

    @property
    def variance(self) -> Tensor:
        """(..., n_targets)."""
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0)


def estimate(
    read: Callable[[], Iterable[tuple[Key, Any, Scores]]],
    contrasts: Tensor,
    *,
    paced_by: int | None = None,
) -> dict[Key, Estimates]:
    """Estimate every rule's mean outcome over the units enrolled, and differences between rules.

    Args:
        read: yields `(key, batch, scores)` for each piece, and is called twice. Each key (a metric,
            a group) gets its own estimates. Batches have labels that sort. Pieces may come in any
            order and are not kept.
        contrasts: (n_contrasts, n_rules) weights on the rules' means, such as +1 and -1 for a
            difference, or equal shares for the mean of several.
        paced_by: see `combine_batches`.
    """
    return estimate_in_parts(lambda total: [total(read())], contrasts, paced_by=paced_by)


def sum_batches(
    each_part: Callable[[Callable[[Iterable[tuple[Key, Any, Scores]]], Any]], list[Any]],
) -> dict[Key, dict[int, ScoreSums]]:
    """The totals of each key in each batch: the first reading of `estimate_in_parts`."""

    def sum_part(pieces: Iterable[tuple[Key, Any, Scores]]) -> dict[tuple[Key, Any], Any]:
        found: dict[tuple[Key, Any], Any] = defaultdict(int)
        for key, batch, scores in pieces:
            found[key, batch] += sum_scores(scores)
        return found

    sums: dict[Key, dict[int, Any]] = defaultdict(lambda: defaultdict(int))
    for part in each_part(sum_part):
        for (key, batch), total in part.items():
            sums[key][batch] += total
    return sums


def estimate_in_parts(
    each_part: Callable[[Callable[[Iterable[tuple[Key, Any, Scores]]], Any]], list[Any]],
    contrasts: Tensor,
    *,
    paced_by: int | None = None,
) -> dict[Key, Estimates]:
    """`estimate` for a log in parts that share no cluster, and may be read in other processes.

    `each_part` applies a function to each part's stream of pieces, and returns the results.
    """

    sums = sum_batches(each_part)
    position = {key: {batch: i for i, batch in enumerate(sorted(sums[key]))} for key in sums}
    cells = {
        key: replace(
            combine_batches([sums[key][batch] for batch in position[key]], paced_by=paced_by),
            labels=tuple(position[key]),
        )
        for key in sums
    }
    targets = torch.cat([torch.eye(contrasts.shape[-1]).to(contrasts), contrasts])

    fits = {(key, False): found for key, found in cells.items()}
    fits |= {(key, True): found.even for key, found in cells.items() if found.even is not None}

    def sum_influence(pieces: Iterable[tuple[Key, Any, Scores]]) -> dict[Any, InfluenceSums]:
        totals: dict[Any, InfluenceTotals] = {}
        for key, batch, scores in pieces:
            for fit in ((key, even) for even in (False, True) if (key, even) in fits):
                if fit not in totals:
                    totals[fit] = InfluenceTotals(fits[fit], targets)
                totals[fit].add(position[key][batch], scores)
        return {fit: total.total() for fit, total in totals.items()}

    influence: dict[Any, Any] = defaultdict(int)
    for part in each_part(sum_influence):
        for fit, total in part.items():
            influence[fit] += total
    found = {fit: _summarize(fits[fit], influence[fit], targets) for fit in fits}
    return {key: _with_even(found[key, False], found.get((key, True)), targets) for key in cells}


def differences_from(reference: int, n_rules: int) -> Tensor:
    """(n_rules, n_rules) contrasts of every rule with one of them."""
    identity = torch.eye(n_rules, dtype=torch.float64)
    return identity - identity[reference]


def _for_targets(holds: Tensor, targets: Tensor) -> Tensor:
    """(..., n_targets) whether `holds` (..., n_rules) is true of every rule in the target."""
    return (~holds).to(targets) @ targets.abs().mT == 0


def _summarize(cells: Cells, influence: InfluenceSums, targets: Tensor) -> Estimates:
    mean = cells.fit.mean
    weights = torch.stack([targets.clamp(min=0), (-targets).clamp(min=0)], -1)
    total = weights.sum(-2)

    def by_side(values: Tensor, power: int = 1) -> Tensor:
        return torch.einsum("...r,trs->...ts", values, weights**power)

    square, cube = influence.residuals.unbind(-1)
    # Third over second moment: the size of a typical rare outcome. For 0/1 outcomes the rate
    # gives it, even in an arm that has had no success.
    binary = cells.sums.not_binary.sum(-2) == 0
    sizes = ratio(cube, square), ratio(cube.sum(-1, keepdim=True), square.sum(-1, keepdim=True))
    own, pooled = (by_side(torch.where(binary, 1 - 2 * mean.clamp(0, 1), size)) for size in sizes)
    part2, signed2, part4 = influence.parts.unbind(-2)
    side_parts = torch.stack([part2 + signed2, part2 - signed2], -1) / 2
    # An amount's skew cancels as far as the two sides weigh their units alike, so an even split has
    # the plain t interval. A side with few outcomes other than 0 has not shown its spread, though.
    nonzero = (cells.sums.matched_nonzero * (cells.fit.weight > 0)).sum(-2)
    events = torch.einsum("...r,trs->...ts", nonzero, weights.sign())
    cancelled = (ratio(events, events + NORMAL_UNITS) * ~binary.unsqueeze(-1)).amin(
        -1, keepdim=True
    )
    side_parts = side_parts - cancelled * side_parts.amin(-1, keepdim=True)
    covariance = influence.covariance + cells.fit.doubt
    pulled = torch.einsum("...rq,tqs->...trs", covariance, weights)
    sides = Sides(
        used=total > 0,
        value=by_side(mean),
        variance=(weights * pulled).sum(-2),
        covariance=(weights[..., 0] * pulled[..., 1]).sum(-1),
        rare_step=ratio(own.maximum(pooled) * side_parts, total.square()),
        lower_step=ratio(own.minimum(pooled) * side_parts, total.square()),
        level_gap=cells.level_gap.unsqueeze(-1) * total,
    )

    units = ratio(torch.ones_like(mean), part2[..., : mean.shape[-1]])
    units = torch.minimum(units, cells.expected_units) * cells.fit.identified
    effective = ratio(total.square(), by_side(ratio(torch.ones_like(units), units), 2))
    # Rounded, so that exactly enough units are not lost to the last bit.
    enough = ((effective.round(decimals=6) >= MIN_EFFECTIVE_UNITS) | ~sides.used).all(-1)
    # One unit on an arm gives its mean, but says nothing of that mean's error.
    seen = _for_targets((units > 0) & (cells.sums.matched.sum(-2) > 1), targets)
    is_contrast = (targets < 0).any(-1).to(mean)
    return Estimates(
        value=(mean @ targets.mT).where(_for_targets(cells.fit.identified, targets), torch.nan),
        covariance=targets @ covariance @ targets.mT,
        degrees_of_freedom=(ratio(part2.square(), part4) - 1 - is_contrast).clamp(min=1),
        sides=sides,
        even_sides=None,
        trusted=enough & seen & (cells.sums.nonzero.sum(-2) > 0),
        whole_run=_for_targets(cells.whole_run, targets),
        unseen=_falls_short(cells, ratio(cells.expected_units, units)),
        effective_units=effective[..., 0] * _for_targets(units > 0, targets),
        cells=cells,
    )


def _falls_short(cells: Cells, design_effect: Tensor) -> Tensor:
    """(..., n_rules) for `Estimates.unseen`. Clusters multiply the variance by `design_effect`."""
    sums = cells.sums
    used = sums.expected_square.isfinite() & (cells.fit.batch_share > 0)

    def total(values: Tensor) -> Tensor:
        return values.where(used, 0.0).sum(-2)

    # Each unit's weight has the mean 1, and a variance below its mean square.
    n_units, square = total(sums.units), total(sums.weight_square.maximum(sums.expected_square))
    chance = CHANCE_SHORTFALL * (square * design_effect).sqrt()
    return n_units - total(sums.weight) > chance.maximum(MOST_ABSENT * n_units)


def _with_even(found: Estimates, even: Estimates | None, targets: Tensor) -> Estimates:
    if even is None:
        return found
    differs = ~_for_targets(~found.cells.uneven, targets)
    used = differs & found.whole_run & even.value.isfinite()

    def pick(name: str) -> Tensor:
        ours, theirs = getattr(found.sides, name), getattr(even.sides, name)
        return theirs.where(used if ours.shape == used.shape else used.unsqueeze(-1), ours)

    picked = {field.name: pick(field.name) for field in fields(Sides)[1:]}
    return replace(found, even_sides=replace(found.sides, **picked))
