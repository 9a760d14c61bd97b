"""When a metric is fitted on the log odds, and from which rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.data.tables.samples import FEWEST_PEOPLE
from ax_rho.linalg import pad_to
from ax_rho.models.belief import Observations
from ax_rho.models.checkpoints import Checkpoint, checkpoints, sample_key, sample_of
from ax_rho.models.curves.basis import CurvedBasis
from ax_rho.models.curves.residuals import FEWEST_ROWS
from ax_rho.models.odds.linearised import RateCurves, Slopes
from ax_rho.models.odds.logistic import Logistic, fit_logistic
from ax_rho.models.sample import Sample
from ax_rho.models.structure import ordered_descriptors

# What the fit must gain over straight lines. If those are right, the gain is about normal with
# some mean -g and variance 4 g, so whatever g is, it passes with a chance of at most 1%.
LEAST_GAIN = 2.33**2
# The fit's cost is square in its slopes, and that of its translation linear in arms and people.
MOST_SLOPES, MOST_DESCRIPTORS, MOST_ARMS, MOST_PEOPLE = 256, 4, 1000, 2048


@dataclass(frozen=True)
class Odds:
    """A logistic fit that beats straight lines, for the experiment's arms as they now are."""

    fit: Logistic
    people: Tensor  # some rows of the design
    descriptors: Tensor  # (n_arms, n_descriptors)

    def curves(self) -> RateCurves:
        return RateCurves.of(self.fit, self.people, self.descriptors)

    def leaves(self, sample: Sample) -> Sample:
        """The sample, less the part of its outcomes that `slopes` accounts for."""
        loading, level = self.fit.by_arm(self.descriptors, self.fit.mean)
        index = self.fit.features(sample.design) @ self.fit.parts(self.fit.mean)[0]
        odds = (torch.cat([index, index**2], 1) * loading.T[sample.arm]).sum(1) + level[sample.arm]
        average = self.fit.rates(self.people, self.descriptors, self.fit.mean).mean(0)
        return replace(sample, outcome=sample.outcome - odds.sigmoid() + average[sample.arm])


def odds_of(observations: Observations, at: Checkpoint) -> Odds | None:
    """The logistic fit to the rows up to a checkpoint, if they are 0 or 1 and call for one."""
    seen, width = at.summary, observations.encoding.width
    is_rate = set(seen.extremes) == {1} and seen.n_rows >= FEWEST_ROWS
    if not is_rate or min(seen.n_amounts, seen.n_rows - seen.n_amounts) < FEWEST_PEOPLE:
        return None
    if width > MOST_SLOPES or observations.n_arms > MOST_ARMS:
        return None
    room = min(MOST_DESCRIPTORS, MOST_SLOPES // width - 1)
    descriptors = ordered_descriptors(observations.arms, room)

    def learn() -> tuple[Logistic, Tensor, Tensor] | None:
        sample = sample_of(observations, at.n_batches)
        if len(sample.person[:FEWEST_ROWS].unique()) < FEWEST_PEOPLE:
            return None
        placed = descriptors[sample.arm.unique()]
        varies = (placed != placed[0]).any(0)
        return fit_logistic(sample, descriptors[:, varies]), sample.design[:MOST_PEOPLE], varies

    # Arms that were added since the checkpoint make no difference to the fit.
    key = sample_key(observations, at.n_batches), descriptors[: len(seen.by_arm)].tolist()
    found = observations.cache.get(("odds", at.n_batches), key, learn)
    if found is None or not found[0].gain > LEAST_GAIN:
        return None
    return Odds(found[0], pad_to(found[1], width), descriptors[:, found[2]])


def slopes_of(observations: Observations, basis: CurvedBasis | None) -> Slopes | None:
    """The latest logistic fit in a basis that has columns for one. It is the fresher of the two."""
    if basis is None or not isinstance(basis.curves[0], RateCurves):
        return None
    found = checkpoints(observations)
    at = max(found.curves, found.amounts, key=lambda checkpoint: checkpoint.n_batches)
    odds = odds_of(observations, at)
    if odds is None:
        return None
    share = min(1, sample_key(observations, 0)[2] / at.summary.n_rows)
    return Slopes.of(odds.fit, odds.people, odds.descriptors, CurvedBasis(basis.curves[:1]), share)
