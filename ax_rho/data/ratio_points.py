"""The point at which a ratio is made linear, in each batch.

`numerator - R * denominator` compares arms as their ratios do only if `R` is the ratio in question
in that very batch. If all values rise for a season and `R` does not, the arm with more orders wins.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from ax.exceptions.core import UnsupportedError

from ax_rho.data.batches import BatchPart
from ax_rho.data.goals import Constraint
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import Derived, Ratio, Read, values_of
from ax_rho.errors import InputError

# In finding the leader, each arm's ratio counts as many events at its batches' ratio as well.
PRIOR_EVENTS = 30.0


@dataclass(frozen=True)
class _Fit:
    """The ratio of arm `a` in batch `t`, as `ratios[a] + seasons[t]`. The seasons average 0."""

    ratios: np.ndarray  # (n_arms,)
    steadied: np.ndarray  # (n_arms,) the same, drawn toward the others where events are few
    scales: np.ndarray  # (n_arms,) the denominator's means
    seasons: np.ndarray  # (n_batches,)


def totals(
    metric: Ratio, read: Read, arm: np.ndarray, n_arms: int, weight: np.ndarray
) -> np.ndarray:
    """(5, n_arms) weighted sums of 1, both metrics, the events, and the weights themselves."""
    top, bottom = read(metric.numerator), read(metric.denominator)
    known = ~np.isnan(top + bottom)
    columns = (weight * column for column in (known, top, bottom, bottom != 0, weight))
    return np.stack([np.bincount(arm[known], column[known], n_arms) for column in columns])


def settled_ratio(
    snapshot: Snapshot, derived: Derived, name: str, history: Read | None
) -> tuple[Ratio, dict[int, Ratio]]:
    """The ratio for the `history`, if there is one, and for each batch by its trial's index.

    Its point is where the experiment's question is answered exactly. For the objective that is the
    leader's ratio, which only a better arm or policy can beat (Dinkelbach 1967). For a constraint
    it is the bound.
    """
    metric = derived[name]
    assert isinstance(metric, Ratio)
    cells = _cells(snapshot, derived, name, metric)
    past = None if history is None else _overall(metric, history)
    if not (seen := {index: cell for index, cell in cells.items() if cell[2].sum()}):
        return past or metric, {}
    fit = _two_way(*np.stack(list(seen.values()), 1))
    constraints: Sequence[Constraint] = ()
    weight = 0.0
    with suppress(InputError, UnsupportedError):  # One that is half set up has no goals yet.
        constraints, objective = snapshot.goals.constraints, dict(snapshot.goals.objective)
        weight = objective.get(name, 0.0)
    arm, point, follows = _question(snapshot, name, fit, constraints, weight)
    metric = replace(metric, point=float(point), scale=float(fit.scales[arm]))
    if any(c.change is not None and c.target[0][0] == name for c in constraints):
        metric = replace(metric, sizes=tuple((fit.scales / metric.scale).tolist()))
    seasons = zip(seen, (follows * fit.seasons).tolist(), strict=True)
    by_batch = {index: replace(metric, season=season) for index, season in seasons}
    if past is not None:
        metric = replace(metric, season=follows * (past.point - float(fit.steadied.mean())))
    return metric, by_batch


def _overall(metric: Ratio, read: Read) -> Ratio | None:
    """The ratio made linear at that of all rows together."""
    top, bottom = read(metric.numerator), read(metric.denominator)
    if not bottom[known := ~np.isnan(top + bottom)].sum():
        return None
    scale = float(bottom[known].mean())
    return replace(metric, point=float(top[known].mean()) / scale, scale=scale)


def _cells(snapshot: Snapshot, derived: Derived, name: str, metric: Ratio) -> dict[int, np.ndarray]:
    """By batch, (4, n_arms) the units, the two metrics' totals, and the events.

    Units are weighted by one over their probability, so that targeting passes for no season, and
    the totals are those of as many unweighted units as are equally precise.
    """
    n_arms, parts = len(snapshot.arms), as_stored(snapshot.parts)

    def total(part: BatchPart) -> np.ndarray:
        read = partial(values_of, derived, read=part.attached_outcome)
        return totals(metric, read, part.arm.numpy(), n_arms, 1 / part.propensity().numpy())

    given = metric.inputs, [derived.get(n) for n in metric.inputs], n_arms
    sums: dict[int, np.ndarray] = {}
    found = snapshot.per_part(("ratio", name), total, parts, given=given)
    for part, some in zip(parts, found, strict=True):
        sums[part.slot[0]] = sums.get(part.slot[0], 0) + some
    return {index: s[:4] * s[0] / np.where(s[4] > 0, s[4], 1) for index, s in sums.items()}


def as_stored(parts: Sequence[BatchPart]) -> list[BatchPart]:
    """The parts without derived metrics, on which their versions then do not depend."""
    return [replace(part, derived={}) for part in parts]


def _two_way(units: np.ndarray, top: np.ndarray, bottom: np.ndarray, events: np.ndarray) -> _Fit:
    """From totals (n_batches, n_arms).

    `top - (effect + level) * bottom` sums to 0 over each batch, and to `prior * effect` over each
    arm. The effects are eliminated, which leaves one equation for each batch's level.
    """
    overall, prior_units = top.sum() / bottom.sum(), PRIOR_EVENTS * units.sum() / events.sum()
    excess, prior = top - overall * bottom, prior_units * bottom.sum() / units.sum()
    by_arm = bottom.sum(0)
    share = bottom / (by_arm + prior)
    system = np.diag(bottom.sum(1)) - share @ bottom.T
    levels = np.linalg.solve(system, excess.sum(1) - share @ excess.sum(0))
    left, level = excess.sum(0) - levels @ bottom, levels @ bottom.sum(1) / bottom.sum()
    return _Fit(
        ratios=overall + level + left / np.where(by_arm == 0, np.inf, by_arm),
        steadied=overall + level + left / (by_arm + prior),
        scales=(by_arm + prior) / (units.sum(0) + prior_units),
        seasons=levels - level,
    )


def _question(
    snapshot: Snapshot, name: str, fit: _Fit, constraints: Sequence[Constraint], weight: float
) -> tuple[int, float, float]:
    """The arm that the question is about, the point, and how far that moves with the seasons."""
    control = snapshot.arms.status_quo
    typical = int(fit.scales.argsort()[len(fit.scales) // 2])
    for constraint in constraints:
        if list(weights := dict(constraint.target)) != [name]:
            continue
        if constraint.change is None or control is None:
            return typical, constraint.value / weights[name], 0.0
        multiple = constraint.ratio(fit.ratios[control])
        return control, multiple * fit.ratios[control], multiple
    arm = control or 0
    if weight:
        arm = int(np.where(snapshot.arms.live.numpy(), weight * fit.steadied, -np.inf).argmax())
    return arm, fit.steadied[arm], 1.0
