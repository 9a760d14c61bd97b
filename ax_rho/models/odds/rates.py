"""When a metric is fitted on the log odds, and from which rows."""

from dataclasses import dataclass, replace

from torch import Tensor

from ax_rho.data.tables.samples import FEWEST_PEOPLE
from ax_rho.linalg import by_row_blocks, pad_to
from ax_rho.models.belief import Observations
from ax_rho.models.checkpoints import (
    Checkpoint,
    checkpoints,
    sample_key,
    sample_size,
    shape_checkpoint,
    steadied_sample,
)
from ax_rho.models.curves.basis import CurvedBasis
from ax_rho.models.curves.learn import MANY_ROWS
from ax_rho.models.curves.residuals import FEWEST_ROWS
from ax_rho.models.observed_rows import Rows
from ax_rho.models.odds.linearised import RateCurves, Slopes
from ax_rho.models.odds.logistic import Logistic, fit_logistic
from ax_rho.models.structure import ordered_descriptors

# A test passes at this many standard deviations. If straight lines are right, the gain over them is
# about normal with some mean -g and variance 4 g, so it passes the square with a chance under 1%.
CLEAR = 2.33
# The fit's cost is square in its slopes, and that of its translation linear in arms and people.
MOST_SLOPES, MOST_DESCRIPTORS, MOST_ARMS, MOST_PEOPLE = 256, 4, 1000, 2048


@dataclass(frozen=True, eq=False)
class Odds:
    """A logistic fit, for the experiment's arms as they now are."""

    fit: Logistic
    people: Tensor  # some rows of the design
    descriptors: Tensor  # (n_arms, n_descriptors)
    n_rows: int  # that were fitted
    key: tuple  # equal for equal fits

    def curves(self) -> RateCurves:
        return RateCurves.of(self.fit, self.people, self.descriptors)

    def leaves(self, sample: Rows) -> Rows:
        """The sample, less the part of its outcomes that `slopes_of` accounts for."""

        def means(design: Tensor) -> Tensor:
            return self.fit.means(design, self.descriptors, self.fit.mean)

        def own(design: Tensor, arm: Tensor) -> Tensor:
            return means(design).gather(1, arm)

        fitted = by_row_blocks(own, len(self.descriptors), sample.design, sample.arm[:, None])[:, 0]
        average = means(self.people).mean(0)[sample.arm]
        return replace(sample, outcome=sample.outcome - fitted + average)


def _has_both(n_events: int, n_rows: int) -> bool:
    return n_rows >= FEWEST_ROWS and min(n_events, n_rows - n_events) >= FEWEST_PEOPLE


def _beats_lines(sample: Rows, descriptors: Tensor) -> bool:
    """The test leaves out the arms' own slopes, which would be most of its cost."""
    # With many rows, a gain must also be large enough to pay for the time that it costs.
    needed = CLEAR**2 * max(1, len(sample) / MANY_ROWS)
    return fit_logistic(sample, descriptors, least_bend=(needed - CLEAR**2) / 2)[1] > needed


def _odds_at(observations: Observations, at: Checkpoint, *, is_tested: bool) -> Odds | None:
    seen, width = at.summary, observations.encoding.width
    is_large = width > MOST_SLOPES or observations.n_arms > MOST_ARMS
    if is_large or not _has_both(seen.n_amounts, seen.n_rows):
        return None
    room = min(MOST_DESCRIPTORS, MOST_SLOPES // width - 1)
    descriptors = ordered_descriptors(observations.arms, room)

    def learn() -> tuple[Logistic, Tensor, Tensor, int] | None:
        sample = steadied_sample(observations, at)
        are_many = len(sample.people[:FEWEST_ROWS].unique()) >= FEWEST_PEOPLE
        if not (are_many and _has_both(int(sample.outcome.count_nonzero()), len(sample))):
            return None
        placed = descriptors[sample.arm.unique()]
        varies = (placed != placed[0]).any(0)
        if is_tested and not _beats_lines(sample, descriptors[:, varies]):
            return None
        most = int(MOST_SLOPES * min(1, MANY_ROWS / len(sample)) ** 0.5)  # for the same work
        fit, _ = fit_logistic(sample, descriptors[:, varies], most_slopes=most)
        return fit, sample.design[:MOST_PEOPLE].clone(), varies, len(sample)

    # Arms that were added since the checkpoint make no difference to the fit.
    key = sample_key(observations, at.n_batches), descriptors[: len(seen.by_arm)].tolist()
    if (found := observations.cache.get(("odds", at.n_batches, is_tested), key, learn)) is None:
        return None
    fit, people, varies, n_rows = found
    return Odds(fit, pad_to(people, width), descriptors[:, varies], n_rows, key)


def odds_of(observations: Observations) -> Odds | None:
    """The logistic fit to the rows from which curves are learned, if it beats straight lines."""
    at = shape_checkpoint(observations)
    return None if at is None else _odds_at(observations, at, is_tested=True)


def follows_parameters(observations: Observations) -> bool:
    """Whether the arms are ordered parameters alone, and the fit shows whom their values suit."""
    arms = observations.arms
    odds = odds_of(observations) if all(map(arms.is_ordered, arms.varying)) else None
    return odds is not None and odds.fit.crossing() > CLEAR


def slopes_of(observations: Observations, basis: CurvedBasis | None) -> Slopes | None:
    """The latest logistic fit, in a basis that has columns for one. It may be the fresher."""
    if basis is None or not isinstance(basis.curves[0], RateCurves):
        return None
    found = checkpoints(observations)
    # A sample that is full gains nothing by being fresher.
    has_room = found.curves.summary.n_rows < sample_size(observations)
    at = (
        found.amounts
        if has_room and found.amounts.n_batches > found.curves.n_batches
        else found.curves
    )
    if (odds := _odds_at(observations, at, is_tested=at is found.curves)) is None:
        return None

    def translate() -> Slopes:
        columns, share = CurvedBasis(basis.curves[:1]), odds.n_rows / at.summary.n_rows
        return Slopes.of(odds.fit, odds.people, odds.descriptors, columns, share)

    key = odds.key, odds.descriptors.tolist(), observations.encoding.width, basis
    return observations.cache.get("odds as slopes", key, translate)
