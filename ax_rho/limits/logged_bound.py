"""A guardrail as the logged probabilities see it: a second bound, which trusts no model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ax_rho.inference.drift import DriftPrior, forecast
from ax_rho.inference.estimator import MIN_EFFECTIVE_UNITS, Estimates
from ax_rho.inference.exposure import Exposure
from ax_rho.inference.intervals import interval
from ax_rho.inference.two_way import ratio
from ax_rho.limits.projection import CUT_MARGIN, MeanLimit

# Before the batches show otherwise, an arm's effect typically moves from one to the next by the
# first share of its size and the second of its standard error, and the overall level by the third
# share of the outcome's sd, or of its mean if that is less and no outcome is negative.
EFFECT_STEP, UNSEEN_STEP, LEVEL_STEP = 0.07, 0.15, 0.025
# An effect's wild step is this many of a batch's standard errors, up to this share of the
# outcome's sd. The level's is that share of the size above.
WILD_STEP, WILD_SHARE = 3.0, 0.15
# The chances that a series wanders, and that it wobbles, by wild steps. Two batches that agree do
# not rule out a trend in an effect, so until there is a third, that has a greater chance.
WANDERS, WOBBLES, WANDERS_AT_FIRST = 0.2, 0.1, 0.5
# An absolute bound stands or falls with the level, which is presumed unsteady until the batches
# show otherwise. These are its wild step's share, and its two chances.
LEVEL_WILD_SHARE, LEVEL_WANDERS, LEVEL_WOBBLES = 0.2, 0.3, 0.5
# The batches that are called protected are those whose level has looked steady, some by luck. So a
# plan leaves the level the margin for this part of the risk, where there is room for that.
PLANNED_RISK = 0.2
# A recommendation is for things as they stand, so it allows for little more drift than has shown.
ADVICE_WARINESS = 0.25
# A drifting level threatens every arm alike. It is given at most this share of the safest arm's
# room, or no arm could ever be taken up; a batch that it could break is not called protected.
MOST_LEVEL_DRIFT = 0.8
# An arm with fewer units than this is taken to be at least as noisy as the rest.
FEW_UNITS = 30.0
VAST = 1e8


@dataclass(frozen=True)
class LoggedBound:
    """An upper confidence bound, convex in the arms' shares `q`, on a batch's excess over a limit:

        q @ expected + sqrt(u @ correlation @ u + (q @ drift) ** 2 + level_drift ** 2) + slack

    Here `u = q @ terms * margin` holds each estimate's part in the error. Its margin is to the end
    of its interval that does harm, which for rare events is far longer than the other (the method
    of variance estimates recovery: Zou and Donner 2008).

    Attributes:
        name: The constraint, as the user wrote it.
        expected: (n_arms,) the excess if everyone got the arm, less any of `level_drift` for
            which there is no room.
        terms: (n_arms, n_rules) the excess as a weighted sum of the estimates.
        margins: (2, n_rules) from each estimate down and up to its interval's ends.
        side_of: (n_rules, n_rules) sums the weights that decide which end does harm. Estimates
            of the status quo on different people largely cancel, so they go by their net weight.
        correlation: (n_rules, n_rules) of the estimates.
        drift: (n_arms,) how far the arm's effect may move by the next batch.
        level_drift: How far the overall level may.
        allows_for_drift: False if the level could break the bound.
        least: (n_arms,) a lower confidence bound on the arm's excess, pooled or in the last batch.
        untested: (n_arms,) arms with no outcome, of which the bound says nothing.
        pooled: (n_arms,) arms that were estimated only together with others.
        seen: (n_arms,) each arm's share of the outcomes, summed over the batches.
        slack: Held back from the limit.
    """

    name: str
    expected: Tensor
    terms: Tensor
    margins: Tensor
    side_of: Tensor
    correlation: Tensor
    drift: Tensor
    level_drift: float
    allows_for_drift: bool
    least: Tensor
    untested: Tensor
    pooled: Tensor
    seen: Tensor
    slack: float = 0.0

    def _margin(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The square root (...,) at `shares` (..., n_arms), and its gradient."""
        return self._margin_of(shares @ self.terms, shares @ self.drift)

    def _margin_of(self, weights: Tensor, drift: Tensor) -> tuple[Tensor, Tensor]:
        margin = torch.where(weights @ self.side_of > 0, self.margins[1], self.margins[0])
        pull = margin * ((weights * margin) @ self.correlation)
        root = ((weights * pull).sum(-1).clamp_min(0) + drift**2 + self.level_drift**2).sqrt()
        return root, pull

    def columns(self, design: Tensor) -> Tensor:
        return design

    def excess(self, design: Tensor, weight: Tensor, probabilities: Tensor) -> float:
        shares = (weight @ probabilities).cpu()
        return float(shares @ self.expected + self._margin(shares)[0]) + self.slack

    def cut(self, design: Tensor, weight: Tensor, probabilities: Tensor) -> MeanLimit | None:
        if self.excess(design, weight, probabilities) <= 0:
            return None
        shares = (weight @ probabilities).cpu()
        root, pull = self._margin(shares)
        root = root.clamp_min(1e-150)
        slopes = self.expected + (self.terms @ pull + self.drift * (shares @ self.drift)) / root
        room = -(self.level_drift**2) / root - CUT_MARGIN / 2 * root
        return MeanLimit(self.name, slopes.to(probabilities), float(room), slack=self.slack)

    def by_arm(self) -> tuple[Tensor, Tensor]:
        most = self.expected + self._margin_of(self.terms, self.drift)[0]
        unknown = self.untested | self.pooled
        return self.least.masked_fill(unknown, -math.inf), most.masked_fill(unknown, math.inf)


@dataclass(frozen=True)
class _Measured:
    """The rules' estimates, each (n_rules,), with their values and units in each batch."""

    estimates: Estimates
    risk: float

    @cached_property
    def tested(self) -> Tensor:
        return self.estimates.value.isfinite() & (self.estimates.effective_units > 0)

    @cached_property
    def mean(self) -> Tensor:
        return self.estimates.value.nan_to_num()

    @cached_property
    def sigmas(self) -> float:
        return -float(ndtri(self.risk))

    @cached_property
    def noise(self) -> Tensor:
        """The variance of one unit's outcome."""
        units = self.estimates.effective_units
        return ratio((self.estimates.variance * units.square()).sum(), units.sum())

    @cached_property
    def margins(self) -> Tensor:
        # Unlike a table of results, a bound has to be given with few units, or with no event.
        found = self.estimates
        freedom = found.degrees_of_freedom.clamp_min(MIN_EFFECTIVE_UNITS - 1)
        found = replace(found, trusted=self.tested, degrees_of_freedom=freedom, even_sides=None)
        low, high = interval(found, 1 - 2 * self.risk)
        units = found.effective_units
        least = self.sigmas * ratio(self.noise, units).sqrt() * (units < FEW_UNITS)
        return torch.stack([self.mean - low, high - self.mean]).nan_to_num().maximum(least)

    def correlation(self, *, has_control: bool) -> Tensor:
        covariance = self.estimates.covariance.nan_to_num()
        sd = covariance.diagonal().clamp_min(0).sqrt()
        correlation = ratio(covariance, sd.outer(sd)).fill_diagonal_(1)
        if has_control and not sd[-1] > 0:  # With no variance to show it, they are still one arm.
            correlation[-2:, -2:] = 1
        return correlation

    @cached_property
    def by_batch(self) -> tuple[Tensor, Tensor]:
        """Each batch's estimate less the pooled one, and its variance, (n_batches, n_rules)."""
        cells = self.estimates.cells
        sums = cells.sums
        units = ratio(sums.weight.square(), sums.weight_square)
        units = units.minimum(ratio(sums.units.square(), sums.expected_square)) * self.tested
        value = cells.prediction + ratio(sums.weighted_residual, sums.weight)
        # From the pooled margins, since a batch with no event shows no variance of its own.
        pooled = (self.margins.mean(0) / self.sigmas).square()
        pooled = pooled.clamp_min(1e-24 * float(self.mean.square().max()) + 1e-100)
        share = ratio(units, units.sum(0)).clamp_min(1 / VAST)
        return (value - self.mean) * (units > 0), pooled / share


def logged_bound(
    name: str,
    exposure: Exposure,
    risk: float,
    *,
    sign: float,
    bound: float,
    control: int | None,
    multiple: float,
    drift_risk: float,
    advice: bool = False,
) -> LoggedBound | None:
    """The bound on `sign * (mean - multiple * the status quo's) - bound`, broken with `risk`.

    `drift_risk` is the chance that drift passes its margin, and `advice` whether the bound is for
    a recommendation. None if the log has nothing on any arm, or on a relative bound's status quo.
    """
    found, rule = _Measured(exposure.estimates, risk), exposure.rule
    untested = ~found.tested[rule]
    has_control = control is not None and bool(found.tested[-2:].all())
    if untested.all() or (multiple and not has_control):
        return None
    effects, level, side_of = _weights(found, sign, multiple, has_control=has_control)
    terms = effects + level
    pooled = terms @ found.mean - bound

    correlation = found.correlation(has_control=has_control)
    shift, drift, (needed, planned) = _drift(
        found, effects, level, sign, drift_risk, advice=advice, absolute=not multiple
    )
    below, above = (
        _error(terms, ends, side_of, correlation) for ends in (found.margins, found.margins.flip(0))
    )
    rooms = -(pooled + shift)[rule].masked_fill(untested, math.inf)
    # An arm that looks safer than the status quo by luck must not push the plan off it.
    room = (rooms - above[rule]).max().maximum(rooms[control]) if has_control else rooms.max()
    level_drift, forgiven, fits = _level_within(
        needed, planned, float(room), float(rooms.max()), advice=advice
    )

    change, variance = (values[-1] for values in found.by_batch)
    latest = pooled + terms @ change - found.sigmas * (terms.square() @ variance).sqrt()
    return LoggedBound(
        name=name,
        expected=(pooled + shift - forgiven)[rule],
        terms=terms[rule],
        margins=found.margins,
        side_of=side_of,
        correlation=correlation,
        drift=drift[rule],
        level_drift=level_drift,
        allows_for_drift=fits,
        least=(pooled - below).maximum(latest)[rule],
        untested=untested,
        pooled=torch.bincount(rule)[rule] > 1,
        seen=exposure.seen,
    )


def _weights(
    found: _Measured, sign: float, multiple: float, *, has_control: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """An arm's excess is its effect on those whom it would move, and then the overall level's.
    These are the weights of both on the estimates, and `LoggedBound.side_of`."""
    n_rules = len(found.mean)
    effects, level = sign * torch.eye(n_rules).double(), torch.zeros(n_rules).double()
    side_of = torch.eye(n_rules).double()
    if has_control:
        effects[:, -2] -= sign
        effects[-1], level[-1], side_of[-2:, -2:] = 0, sign * (1 - multiple), 1
        effects[~found.tested] = 0
    else:
        worst = int((sign * found.mean).where(found.tested, -math.inf).argmax())
        effects[~found.tested] = effects[worst].clone()
    return effects, level, side_of


def _error(terms: Tensor, ends: Tensor, side_of: Tensor, correlation: Tensor) -> Tensor:
    """The margin of each row of `terms`, whose positive weights take the first of the `ends`."""
    margin = torch.where(terms @ side_of > 0, ends[0], ends[1]) * terms
    return ((margin @ correlation) * margin).sum(-1).clamp_min(0).sqrt()


def _level_within(
    needed: float, planned: float, room: float, widest_room: float, *, advice: bool
) -> tuple[float, float, bool]:
    """The level's margin, the part of it that is forgiven, and whether the `needed` one fits.

    If it does not, a batch's arms may raise the bound by the rest of the room. A very
    wide margin hides their own error, so it is cut to where an error of a whole room would just
    show: `hypot(widest_room, margin) - margin = widest_room - most`.
    """
    most = MOST_LEVEL_DRIFT * max(0.0, room)
    if needed <= most or advice or not most:
        return min(planned, most), 0.0, needed <= most
    left = widest_room - most
    margin = min(planned, (widest_room**2 - left**2) / (2 * left))
    return margin, margin - most, False


def _drift(
    found: _Measured,
    effects: Tensor,
    level: Tensor,
    sign: float,
    risk: float,
    *,
    advice: bool,
    absolute: bool,
) -> tuple[Tensor, Tensor, list[float]]:
    """By rule, how much worse than its pooled estimate the next batch is expected to be, and the
    margin for its effect's drift; then the margins that the level's needs, and is planned with."""
    (change, variance), has_control = found.by_batch, not effects[-1].any()
    precision = found.tested / variance
    if has_control:
        precision[:, -2:] = 0
    weight = ratio(precision, precision.sum(1, keepdim=True))
    together, spread = (weight * change).sum(1), (weight.square() * variance).sum(1)
    spread = spread.where(weight.sum(1) > 0, variance.amax(1))
    if has_control:
        own, own_variance = change @ effects.T, variance @ effects.square().T
        size = effects @ found.mean
        overall = level[-1] * change[:, -1], level[-1] ** 2 * variance[:, -1]
        moved = sign * (together - change[:, -2]), spread + variance[:, -2]
    else:
        own, own_variance = sign * (change - together[:, None]), variance
        size = found.mean - (weight.mean(0) @ found.mean)
        overall = moved = sign * together, spread

    scale = found.noise.sqrt()
    if not found.estimates.cells.sums.negative.any():
        scale = scale.minimum(found.mean[-1] if has_control else weight.mean(0) @ found.mean).abs()
    level_size = float(scale * (abs(level[-1]) if has_control else 1))
    # The level comes twice, once for each of its margins.
    values, variances = (
        torch.column_stack(series).numpy()
        for series in zip((own, own_variance), moved, overall, overall, strict=True)
    )
    variances, n_rules = variances.clip(min=1e-100), len(effects)
    error = (1 / variances).sum(0) ** -0.5
    step = np.hypot(EFFECT_STEP * np.append(size.numpy(), [0, 0, 0]), UNSEEN_STEP * error)
    sd = float(found.noise.sqrt())
    prior = _prior(step, variances, sd, level_size, advice=advice, absolute=absolute)
    risks = np.full(len(step), risk)
    risks[-1] *= PLANNED_RISK if absolute and not advice else 1
    mean, most = forecast(values, variances, prior, risks)
    shift = mean.clip(min=0)
    drift = np.sqrt(((most - shift).clip(min=0) ** 2 - (ndtri(risks) * error) ** 2).clip(min=0))
    own_shift = shift[:n_rules]
    if has_control:
        # Many small arms may turn bad together, where no single one shows it.
        plausible = values[-1, :n_rules] + np.sqrt(variances[-1, :n_rules])
        own_shift = np.maximum(own_shift, np.minimum(shift[n_rules], plausible))
    moves = effects.any(1)
    return (
        torch.from_numpy(own_shift) * moves + shift[-1],
        torch.from_numpy(drift[:n_rules]) * moves,
        np.maximum.accumulate(drift[-2:]).tolist(),
    )


def _prior(
    step: np.ndarray,
    variances: np.ndarray,
    sd: float,
    level_size: float,
    *,
    advice: bool,
    absolute: bool,
) -> DriftPrior:
    """For series of effects with these typical steps; the last two series are the level."""
    wariness, is_level = ADVICE_WARINESS if advice else 1.0, np.arange(len(step)) >= len(step) - 2
    # One batch shows no change of effect, and a wild guess would bar all that a pilot can show.
    n_telling = (variances < 100 * variances.min(0)).sum(0)
    wild = (WILD_STEP * variances[-3:].min(0) ** 0.5).clip(max=WILD_SHARE * sd)
    wild = np.where(n_telling > 1, np.maximum(wild, step), step)
    step = np.maximum(step, is_level * LEVEL_STEP * level_size)
    wanders = np.where(is_level | advice | (n_telling > 2), WANDERS, WANDERS_AT_FIRST)
    unsteady = is_level & absolute & (not advice)
    share = np.where(unsteady, LEVEL_WILD_SHARE, wariness * WILD_SHARE)
    return DriftPrior(
        typical_step=wariness * step,
        wild_step=np.maximum(wild, is_level * share * level_size),
        wanders=np.where(unsteady, LEVEL_WANDERS, wariness * wanders),
        wobbles=np.where(unsteady, LEVEL_WOBBLES, wariness * WOBBLES),
    )
