"""From a stream of scored pieces to each rule's mean, its differences and their covariance."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ax_rho.core.inference.cells import Cells, combine_batches
from ax_rho.core.inference.influence import InfluenceSums, InfluenceTotals
from ax_rho.core.inference.scores import Scores, sum_scores
from ax_rho.core.inference.two_way import ratio

Key = TypeVar("Key", bound=Hashable)

# Below this many effective units, no interval is offered.
MIN_EFFECTIVE_UNITS = 10.0


@dataclass(frozen=True)
class Estimates:
    """Estimates of the *targets*: each rule's mean, then each contrast asked for.

    Attributes:
        value: (..., n_targets), NaN where the log cannot tell.
        covariance: (..., n_targets, n_targets).
        degrees_of_freedom: (..., n_targets) of the variance (Satterthwaite).
        rare_step: (..., n_targets, 2) how far one more rare outcome would move the estimate, on
            the side that is added and on the side that is subtracted. 0 for symmetric outcomes.
        level_gap: (..., n_targets) a shift that intervals must also cover; see `Cells`.
        trusted: (..., n_targets) whether there is enough data for an interval.
        effective_units: (..., n_rules) size of a plain sample that would be as informative.
        cells: the per-batch totals and weights behind all this.
    """

    value: Tensor
    covariance: Tensor
    degrees_of_freedom: Tensor
    rare_step: Tensor
    level_gap: Tensor
    trusted: Tensor
    effective_units: Tensor
    cells: Cells

    @property
    def variance(self) -> Tensor:
        """(..., n_targets)."""
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0)


def estimate(
    read: Callable[[], Iterable[tuple[Key, int, Scores]]],
    contrasts: Tensor,
    *,
    paced_by: int | None = None,
) -> dict[Key, Estimates]:
    """Estimate every rule's mean outcome over the units enrolled, and differences between rules.

    Args:
        read: yields `(key, batch, scores)` for each piece, and is called twice. Each key (a metric,
            a group) gets its own estimates. Pieces may come in any order and are not kept.
        contrasts: (n_contrasts, n_rules), each row with one +1 and one -1, or all zero.
        paced_by: see `combine_batches`.
    """
    return estimate_in_parts(lambda total: [total(read())], contrasts, paced_by=paced_by)


def estimate_in_parts(
    each_part: Callable[[Callable[[Iterable[tuple[Key, int, Scores]]], Any]], list[Any]],
    contrasts: Tensor,
    *,
    paced_by: int | None = None,
) -> dict[Key, Estimates]:
    """`estimate` for a log in parts that share no cluster, and may be read in other processes.

    `each_part` applies a function to each part's stream of pieces, and returns the results.
    """

    def sum_part(pieces: Iterable[tuple[Key, int, Scores]]) -> dict[tuple[Key, int], Any]:
        found: dict[tuple[Key, int], Any] = defaultdict(int)
        for key, batch, scores in pieces:
            found[key, batch] += sum_scores(scores)
        return found

    sums: dict[Key, dict[int, Any]] = defaultdict(lambda: defaultdict(int))
    for part in each_part(sum_part):
        for (key, batch), total in part.items():
            sums[key][batch] += total
    position = {key: {batch: i for i, batch in enumerate(sorted(sums[key]))} for key in sums}
    cells = {
        key: combine_batches([sums[key][batch] for batch in position[key]], paced_by=paced_by)
        for key in sums
    }
    targets = torch.cat([torch.eye(contrasts.shape[-1]).to(contrasts), contrasts])

    def sum_influence(pieces: Iterable[tuple[Key, int, Scores]]) -> dict[Key, InfluenceSums]:
        totals: dict[Key, InfluenceTotals] = {}
        for key, batch, scores in pieces:
            if key not in totals:
                totals[key] = InfluenceTotals(cells[key], targets)
            totals[key].add(position[key][batch], scores)
        return {key: total.total() for key, total in totals.items()}

    influence: dict[Key, Any] = defaultdict(int)
    for part in each_part(sum_influence):
        for key, total in part.items():
            influence[key] += total
    return {key: _summarize(cells[key], influence[key], targets) for key in cells}


def differences_from(reference: int, n_rules: int) -> Tensor:
    """(n_rules, n_rules) contrasts of every rule with one of them."""
    identity = torch.eye(n_rules, dtype=torch.float64)
    return identity - identity[reference]


def _summarize(cells: Cells, influence: InfluenceSums, targets: Tensor) -> Estimates:
    mean = cells.fit.mean
    square, cube = influence.residuals.unbind(-1)
    # Third over second moment: the size of a typical rare outcome. For 0/1 outcomes the rate
    # gives it, even in an arm that has had no success.
    binary = cells.sums.not_binary.sum(-2) == 0
    rare_size = torch.where(binary, 1 - 2 * mean.clamp(0, 1), ratio(cube, square).unsqueeze(-1))
    is_contrast = (targets < 0).any(-1)
    added = rare_size @ targets.clamp(min=0).mT
    subtracted = torch.where(is_contrast, rare_size @ (-targets).clamp(min=0).mT, added)
    part2, signed2, part4 = influence.parts.unbind(-2)
    sides = torch.stack([added * (part2 + signed2), -subtracted * (part2 - signed2)], -1) / 2

    n_rules = mean.shape[-1]
    effective = torch.minimum(
        ratio(torch.ones_like(mean), part2[..., :n_rules]), cells.expected_units
    )
    effective = effective * cells.fit.identified
    # Rounded, so that exactly enough units are not lost to the last bit.
    enough = (effective.round(decimals=6) >= MIN_EFFECTIVE_UNITS) & (cells.sums.nonzero.sum(-2) > 0)

    def for_targets(holds: Tensor) -> Tensor:
        return (~holds).to(mean) @ targets.abs().mT == 0

    return Estimates(
        value=torch.where(for_targets(cells.fit.identified), mean @ targets.mT, torch.nan),
        covariance=targets @ influence.covariance @ targets.mT,
        degrees_of_freedom=(ratio(part2.square(), part4) - 1 - is_contrast.to(mean)).clamp(min=1),
        rare_step=sides,
        level_gap=cells.level_gap * targets.sum(-1),
        trusted=for_targets(enough),
        effective_units=effective,
        cells=cells,
    )
