"""The ways in which a batch with guardrails may be assigned: protected, watched, or as a pilot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ax_rho.limits.guardrails import Guardrail, shown_unsafe
from ax_rho.limits.projection import FeasibleSet, MeanLimit
from ax_rho.limits.shares import only_where_possible
from ax_rho.limits.solver import Limits

# A batch may take this many times as large a share off the status quo as all the batches before
# it did together; more after a small pilot, so that everyone can be reached by the fourth batch.
LEAST_GROWTH = 2.0
# A bound that leaves the arms in doubt less than this part of a pilot would starve the experiment.
LEAST_OF_PILOT = 0.5


@dataclass(frozen=True)
class Protection:
    """What the evidence allows the next batch, whoever its people are.

    Attributes:
        guardrails: All of the experiment's, for this batch.
        lasting: The same as things stand, which show what is unsafe.
        latest: From the latest batches, each by itself, which may show it sooner.
        live: (n_arms,) the arms in use.
        control: The status quo's position.
        pilot_share: The share that may explore where the evidence does not vouch for it.
        seen: The share of each earlier batch that was off the status quo, summed.
        throttles: False if a batch is held back only once it is shown to break a bound.
        is_stale: Whether the evidence is too old to vouch for this batch.
    """

    guardrails: Sequence[Guardrail]
    lasting: Sequence[Guardrail]
    latest: Sequence[Guardrail]
    live: Tensor
    control: int | None
    pilot_share: float
    seen: float
    throttles: bool = True
    is_stale: bool = False

    @cached_property
    def in_doubt(self) -> Tensor:
        """(n_arms,) the arms in use that have not been shown to break a guardrail."""
        in_doubt = self.live & ~shown_unsafe(self.lasting, self.live)
        lately = in_doubt & ~shown_unsafe(self.latest, in_doubt)
        if self.control is not None:  # One bad batch can tell against every arm.
            lately[self.control] = in_doubt[self.control]
        return lately if lately.any() else in_doubt

    @cached_property
    def _moved(self) -> Tensor | None:
        """(n_arms,) all arms but the status quo; None if there is no such arm to stay on."""
        if self.control is None or not self.in_doubt[self.control]:
            return None
        return torch.arange(len(self.live)) != self.control

    @cached_property
    def _leaves_room(self) -> bool:
        """Whether the most even batch within the bounds would teach about as much as a pilot."""
        one, zeros = torch.ones(1, 1, dtype=torch.float64), 0 * self.live[None].double()
        bounds = [replace(guardrail, slopes=None) for guardrail in self.guardrails]
        even = FeasibleSet(one, one[0], one, zeros, self.live[None], (), bounds).try_project(zeros)
        if even is None or self._moved is None:
            return even is not None
        arms = self.in_doubt & self._moved
        pilot = min(self.pilot_share if self.throttles else 1, float(arms.sum() / (arms.sum() + 1)))
        return float(even[0, arms].sum()) >= LEAST_OF_PILOT * pilot

    def without_rows(self) -> "Protection":
        """The same with no logged units to check a plan on, so that workers can take it."""
        now, lasting = (
            [replace(b, log=None) for b in bounds] for bounds in (self.guardrails, self.lasting)
        )
        return replace(self, guardrails=now, lasting=lasting)

    def ways(self, limits: Limits) -> list[Limits]:
        """The other `limits` with each way to assign the batch, in order of preference."""
        everyone = torch.ones_like(self.live)
        free = replace(limits, watched=[*self.lasting, *self.latest], unprotected=everyone)
        ways = [] if self.throttles else [free]
        if not self.is_stale and all(guardrail.vouches for guardrail in self.guardrails):
            protected = self._protected(limits)
            safest = [protected, replace(protected, gives_way=True)]
            if not self._leaves_room:
                ways.append(self._pilot(free, self.pilot_share if self.throttles else 1))
            ways += safest
        elif not self.throttles:
            ways.append(self._pilot(free, 1))
        return [*ways, self._pilot(limits, self.pilot_share)]

    def _protected(self, limits: Limits) -> Limits:
        """Exposure widens by steps, since a small pilot can miss a rare harm."""
        unknown = torch.stack([guardrail.unknown for guardrail in self.guardrails]).any(0)
        steps = [MeanLimit("a step in the share of untried arms", unknown, self.pilot_share)]
        if self._moved is not None and limits.reserve.control_share is None:
            most = max(LEAST_GROWTH, self.pilot_share ** (-1 / 3)) * self.seen
            name = "a step in the share of arms off the status quo"
            steps.append(MeanLimit(name, self._moved, max(self.pilot_share, most)))
        steps = [s for s in steps if self.throttles and s.bound < 1 and s.values[self.live].any()]
        return replace(limits, guardrails=self.guardrails, steps=steps, unprotected=unknown)

    def _pilot(self, limits: Limits, share: float) -> Limits:
        """The arms in doubt get up to a `share` of the batch, and the status quo the rest."""
        names = " or ".join(guardrail.name for guardrail in self.guardrails)
        arms = self.in_doubt.clone()
        if any(guardrail.ratio for guardrail in self.guardrails):  # The baseline must be measured.
            arms[self.control] = self.live[self.control]
        people = only_where_possible(limits.people, arms)
        unsafe = {f"{names}, which some arms break": limits.people.allowed & ~people.allowed}
        exposed = torch.ones_like(self.live) if self._moved is None else self._moved
        causes = limits.causes.with_barred(unsafe)
        pilot = replace(limits, people=people, causes=causes, unprotected=exposed)
        stated = limits.reserve.control_share
        if self._moved is None or 1 - share <= (stated or 0):
            return pilot
        name = f"pilot_share = {share:g}, until the outcomes confirm {names}"
        if stated is None:
            return replace(pilot, steps=[MeanLimit(name, self._moved, share)])
        reserve = replace(limits.reserve, control_share=1 - share)
        return replace(pilot, reserve=reserve, causes=replace(causes, control_share=name))
