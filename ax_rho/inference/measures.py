"""What is averaged over units: a sum of metrics, a cost known in advance, or a ratio."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ax_rho.data.blocks import Logged, LoggedUnits
from ax_rho.data.goals import Target
from ax_rho.data.tables.derived import linearised
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.data.tables.ids import keys_of
from ax_rho.data.visits import Visits
from ax_rho.inference.cells import ROUNDING
from ax_rho.inference.estimator import MIN_EFFECTIVE_UNITS, Estimates
from ax_rho.inference.scores import Scores
from ax_rho.inference.working_model import WorkingModel

Group = tuple[str, ...]
Key = tuple[str, Group]  # a measure's name, and a value of each `by` column
Score = Callable[[Logged], Scores]  # for the rules that are estimated
MeansOf = Callable[["Measure"], dict[Group, Estimates]]


class Measure(ABC):
    """Turns a block of units into the scores that the estimator reads."""

    @property
    @abstractmethod
    def targets(self) -> list[Target]:
        """The sums of metrics that blocks must carry."""

    @abstractmethod
    def scored(self, block: LoggedUnits, group: Group, score: Score) -> Scores | None:
        """None if the block's batch has no outcome."""

    def prepared(self, means_of: MeansOf, members: Tensor, means: slice) -> "Measure":
        """The measure with any first estimates that it needs, of the pools of rules `members`."""
        return self

    def finished(self, group: Group, estimates: Estimates) -> Estimates:
        """The estimator's answer, less any trust that it should not have."""
        return estimates


@dataclass(frozen=True)
class Mean(Measure):
    """A weighted sum of metrics. Units that lack the `also_needs` are left out."""

    model: WorkingModel
    also_needs: tuple[Target, ...] = ()

    @property
    def targets(self) -> list[Target]:
        return [self.model.target, *self.also_needs]

    def scored(self, block: LoggedUnits, group: Group, score: Score) -> Scores | None:
        if not self.model.covers(block):
            return None
        logged = self.model.logged(block)
        for target in self.also_needs:
            outcome = logged.outcome.masked_fill(block.outcomes[target].isnan(), torch.nan)
            logged = replace(logged, outcome=outcome)
        return score(logged)


@dataclass(frozen=True)
class KnownMean(Measure):
    """Metrics that are known under every arm, such as a price, over the units with an outcome."""

    target: Target
    outcome: Target

    @property
    def targets(self) -> list[Target]:
        return [self.outcome]

    def scored(self, block: LoggedUnits, group: Group, score: Score) -> Scores | None:
        logged = block.logged(self.outcome, block.known_values(self.target))
        given = logged.prediction.gather(1, block.arm[:, None])[:, 0]
        return score(replace(logged, outcome=given.masked_fill(logged.outcome.isnan(), torch.nan)))


@dataclass(frozen=True)
class ComesBack(Measure):
    """Whether a unit's id, or if not `by_person` its cluster, stands in a later batch."""

    visits: Visits
    by_person: bool

    @property
    def targets(self) -> list[Target]:
        return []

    def scored(self, block: LoggedUnits, group: Group, score: Score) -> Scores | None:
        if block.trial_index == block.log.batches[-1].index:
            return None
        keys = keys_of(block.units[UNIT_ID]) if self.by_person else block.keys
        last = self.visits.at(self.visits.last, keys, block.trial_index)
        outcome = torch.from_numpy(last > block.trial_index).double()
        drawn = block.probabilities.gather(1, block.arm[:, None])[:, 0] > 0
        came = replace(block, outcomes={(): outcome.where(drawn, torch.nan)})
        return score(came.logged((), torch.zeros_like(block.probabilities)))


@dataclass(frozen=True)
class RatioOfMeans(Measure):
    """The mean of one metric over the mean of another, by the delta method.

    With first estimates `R` of a pool's ratio and `D` of its denominator, a unit's outcome under
    its rules is `R + (numerator - R * denominator) / D`. The mean of that is the ratio, and its
    variance is the delta method's.
    """

    numerator: WorkingModel
    denominator: WorkingModel
    points: dict[Group, Tensor] = field(default_factory=dict)  # (2, n_rules): R and D
    # (n_targets,) how many events a denominator as precise as this one would be the count of.
    events: dict[Group, Tensor] = field(default_factory=dict)
    signed: frozenset[Group] = frozenset()  # where either part has negative outcomes

    @property
    def targets(self) -> list[Target]:
        return [self.numerator.target, self.denominator.target]

    def prepared(self, means_of: MeansOf, members: Tensor, means: slice) -> "RatioOfMeans":
        above = means_of(Mean(self.numerator, (self.denominator.target,)))
        below = means_of(Mean(self.denominator, (self.numerator.target,)))
        points, events = {}, {}
        for group in above.keys() & below.keys():
            top, bottom = (found[group].value[means].nan_to_num() for found in (above, below))
            least = ROUNDING * bottom.abs().max()
            bottom = bottom.where(bottom.abs() > least, 0.0)
            point = torch.stack([(top / bottom).where(bottom != 0, 0.0), bottom])
            points[group] = point @ members.to(point)
            sides = below[group].sides
            events[group] = (sides.value.square() / sides.variance.clamp(min=0)).where(
                sides.value.abs() > least, 0.0
            )
        parts = [*above.items(), *below.items()]
        signed = frozenset(group for group, found in parts if found.cells.sums.negative.any())
        return replace(self, points=points, events=events, signed=signed)

    def scored(self, block: LoggedUnits, group: Group, score: Score) -> Scores | None:
        if not (self.numerator.covers(block) and self.denominator.covers(block)):
            return None
        above, below = self.numerator.logged(block), self.denominator.logged(block)
        point, size = self.points[group]
        size = size.where(size != 0, torch.inf)
        # A unit counts only if it has both. If either carries over, both take its weights.
        unknown = above.outcome.isnan() | below.outcome.isnan()
        propensity = (below if self.denominator.target in block.carried else above).propensity
        top, bottom = (
            score(
                replace(
                    one, outcome=one.outcome.masked_fill(unknown, torch.nan), propensity=propensity
                )
            )
            for one in (above, below)
        )
        own_point, own_size = (top.beside_weight(values[None]) for values in (point, size))
        return replace(
            top,
            prediction=linearised(top.prediction, bottom.prediction, point, size),
            own_residual=(top.residual - own_point * bottom.residual) / own_size,
        )

    def finished(self, group: Group, estimates: Estimates) -> Estimates:
        """A ratio rests on its denominator's events, such as orders, and not on its units."""
        events = self.events[group].where(estimates.sides.used, torch.inf).amin(-1)
        sums = estimates.cells.sums
        sums = replace(sums, negative=sums.negative + (group in self.signed))
        return replace(
            estimates,
            cells=replace(estimates.cells, sums=sums),
            value=estimates.value.where(events > 0, torch.nan),
            degrees_of_freedom=estimates.degrees_of_freedom.minimum(events - 1).clamp(min=1),
            trusted=estimates.trusted & (events >= MIN_EFFECTIVE_UNITS),
        )


def targets_of(measures: Mapping[str, Measure]) -> list[Target]:
    """The sums of metrics that blocks must carry for them all."""
    return list(dict.fromkeys(target for each in measures.values() for target in each.targets))


def estimate_measures(
    measures: Mapping[str, Measure],
    run: Callable[[Mapping[str, Measure]], dict[Key, Estimates]],
    members: Tensor,
    means: slice,
) -> dict[Key, Estimates]:
    """`run` of the measures, after any first estimates that they need.

    Args:
        measures: By name.
        run: Reads the log, and estimates some measures.
        members: (n_pools, n_rules) the rules that share a ratio's first estimates.
        means: Where those pools' means are among the targets.
    """

    def means_of(measure: Measure) -> dict[Group, Estimates]:
        return {group: estimates for (_, group), estimates in run({"": measure}).items()}

    ready = {name: each.prepared(means_of, members, means) for name, each in measures.items()}
    return {key: ready[key[0]].finished(key[1], found) for key, found in run(ready).items()}
