"""Guardrails: constraints on learned metrics, which hold with a stated probability."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.data.goals import Constraint, Target
from ax_rho.data.people import People
from ax_rho.inference.exposure import Cells
from ax_rho.inference.plan_check import TRACE, Check, Rule
from ax_rho.inference.two_way import ratio
from ax_rho.limits.projection import CUT_MARGIN, InfeasibleLimits, MeanLimit
from ax_rho.limits.shares import linear_in
from ax_rho.models.belief import Basis
from ax_rho.models.posterior import Posterior


@dataclass(frozen=True)
class Guardrail:
    """A confidence bound on the *excess*, `sign * (mean - ratio * the status quo's) - bound`.

    For people with probabilities p, and so with the arms' shares q, the excess is at most

        q @ (expected + feared + surcharge) + mean(p * by_person)
            + sigmas * sqrt(|q * own|^2 + |q @ shared|^2)

    which is convex in p. The constraint holds if that is 0 or less. All but `by_person` comes
    from the randomisation. That term is the outcome model's, and steers an arm to those whom it
    harms least; `check` makes up for whatever it gets wrong.

    Attributes:
        name: The constraint, as the user wrote it.
        expected: (n_arms,) the excess if the logged population got the arm.
        own: (n_arms,) the part of its standard error that is the arm's alone.
        shared: (n_arms, n_factors) loadings on the errors that arms have in common.
        sigmas: The standard errors that the confidence calls for.
        unknown: (n_arms,) arms of which the bound says nothing. It takes them for the status quo.
        vouches: False without evidence that counts. Only its lower end can then be trusted.
        noise: (n_arms,) the variance of one unit's outcome.
        means: The arms' means of the metric, which `expected`, `own` and `shared` restate.
        slopes: (n_arms, n_columns) that give `by_person`, if people have features.
        basis: Of those columns; None if they are the design's own.
        log: What `check` reads. Without it, this value holds no rows.
        feared: (n_arms,) more harm, of which there has been bad news but no proof.
        surcharge: (n_arms,) what `check` has found for the plan at hand.
        slack: Held back for the rounding of a draw.
    """

    name: str
    expected: Tensor
    own: Tensor
    shared: Tensor
    sigmas: float
    unknown: Tensor
    vouches: bool = True
    target: Target = ()
    sign: float = 1.0
    bound: float = 0.0
    ratio: float = 0.0
    baseline: int | None = None
    noise: Tensor | None = None
    means: Posterior | None = None
    slopes: Tensor | None = None
    basis: Basis | None = None
    log: Check | None = None
    feared: Tensor | float = 0.0
    surcharge: Tensor | float = 0.0
    slack: float = 0.0

    @classmethod
    def unproven(
        cls, constraint: Constraint, sigmas: float, control: int | None, like: Tensor
    ) -> "Guardrail":
        """With no evidence. `like` is (n_arms,), and has the sign of the status quo's mean."""
        zeros, sign = torch.zeros_like(like), constraint.sign
        return cls(
            *(constraint.name, zeros, zeros, zeros[:, None], sigmas, zeros == 0),
            vouches=False,
            target=constraint.target,
            sign=sign,
            bound=sign * constraint.value,
            ratio=constraint.ratio(float(like[control or 0])),
            baseline=control,
        )

    @property
    def harmful(self) -> Tensor:
        """(n_arms,) 1 where a higher mean of the metric raises the excess, and -1 elsewhere."""
        is_baseline = torch.arange(len(self.expected)) == (self.baseline or 0)
        return self.sign * (1 - 2 * is_baseline.double() * bool(self.ratio))

    def net(self, values: Tensor) -> Tensor:
        """Values by arm (n_arms, ...) of the metric, as their part in the excess."""
        return self.sign * (values - self.ratio * values[self.baseline or 0])

    def given(self, means: Posterior, noise: Tensor, unknown: Tensor) -> "Guardrail":
        """The bound from a forecast of the arms' means."""
        own, control = means.own[:, 0].norm(dim=-1), self.baseline or 0
        # The status quo's error is in every arm's excess under a relative bound, so it is shared.
        is_control = torch.arange(len(own)) == control
        common = [means.shared[:, 0], own * is_control]
        shared, expected = self.net(torch.column_stack(common)), self.net(means.mean[:, 0])
        stand_in = (
            control if self.baseline is not None else expected.where(~unknown, -math.inf).argmax()
        )
        source = torch.arange(len(own)).where(~unknown, stand_in)
        return replace(
            self,
            expected=expected[source] - self.bound,
            own=own * ~is_control * ~unknown,
            shared=shared[source],
            unknown=unknown,
            vouches=not (self.ratio and unknown[control]),
            noise=noise,
            means=means,
        )

    def by_person(self, design: Tensor) -> Tensor | None:
        """(n_rows, n_arms) by how much the model takes each excess to depart from `expected`."""
        return None if self.slopes is None else linear_in(self.basis, self.slopes, design)

    def values(self, by_person: Tensor | None, like: Tensor) -> Tensor:
        """Each row's expected excess under each arm, or one row (n_arms,) for all."""
        return (self.expected + self.feared).to(like) + (0 if by_person is None else by_person)

    def _at(self, shares: Tensor) -> tuple[float, Tensor]:
        """The standard error at the arms' `shares`, and its gradient."""
        pull = self.own**2 * shares + self.shared @ (shares @ self.shared)
        error = float(shares @ pull) ** 0.5
        return error, pull / max(error, 1e-150)

    def margin(self, shares: Tensor) -> float:
        """What the confidence adds to the excess at the arms' `shares`."""
        return self.sigmas * self._at(shares.cpu())[0]

    def interval(
        self, by_person: Tensor | None, weight: Tensor, probabilities: Tensor
    ) -> tuple[float, float]:
        """The least and most that the excess could be, for rows with these shares of the units."""
        shares = (weight @ probabilities).cpu()
        excess, margin = float(shares @ self.expected), self.margin(shares)
        if by_person is not None:
            excess += float(weight @ torch.einsum("na,na->n", probabilities, by_person))
        most = excess + margin + float((shares * (self.feared + self.surcharge)).sum()) + self.slack
        return excess - margin, most if self.vouches else math.inf

    def cut(
        self, by_person: Tensor | None, weight: Tensor, probabilities: Tensor
    ) -> MeanLimit | None:
        """The tangent limit at an allocation that breaks the bound; None if it holds."""
        if self.interval(by_person, weight, probabilities)[1] <= 0:
            return None
        return self.tangent(by_person, weight @ probabilities)

    def tangent(self, by_person: Tensor | None, shares: Tensor) -> MeanLimit:
        """The tangent limit where the arms have these `shares`."""
        error, gradient = self._at(shares.cpu())
        by_arm = self.expected + self.feared + self.surcharge + self.sigmas * gradient
        by_arm = by_arm.to(shares)
        cut = MeanLimit(self.name, by_arm, -CUT_MARGIN * self.sigmas * error, slack=self.slack)
        if by_person is None or self.slopes is None:
            return cut
        coefficients = self.slopes.clone()
        coefficients[:, 0] += by_arm
        return replace(cut, values=by_person + by_arm, coefficients=coefficients, basis=self.basis)

    @property
    def errors(self) -> Tensor:
        """(n_arms,) the standard errors of `expected`."""
        return self.own.hypot(self.shared.norm(dim=-1))

    def by_arm(self) -> tuple[Tensor, Tensor]:
        """The least and most (n_arms,) that the excess could be if everyone got one arm."""
        margin = self.sigmas * self.errors
        least, most = self.expected - margin, self.expected + self.feared + margin
        return least.where(~self.unknown, -math.inf), most.where(
            ~self.unknown & self.vouches, math.inf
        )

    def for_all(self, by_person: Tensor | None, weight: Tensor) -> "Guardrail":
        """The bound for plans that treat all of these rows alike."""
        shift = 0 if by_person is None else (weight @ by_person).cpu()
        return replace(self, expected=self.expected + shift, slopes=None, surcharge=0.0)

    def check(self, rule: Rule, people: People, probabilities: Tensor) -> tuple[float, float]:
        """What the log adds to each end of a plan's `interval`, from those whom it gives each arm.

        A plan may single out the people whom an arm harms, where the model does not see it. It may
        also have been fitted to the log's own luck, so the log can only make the bound stricter.
        """
        if self.log is None:
            return 0.0, 0.0
        shares = people.mean(probabilities).cpu()
        baseline = self.ratio * (torch.arange(len(shares)) == (self.baseline or 0))
        shift, variance = self.log.against(rule, people.mean(people.design), shares, baseline)
        shift, error = max(self.sign * shift, 0), self._at(shares)[0]
        wider = self.sigmas * ((error**2 + variance) ** 0.5 - error)
        return shift - wider, shift + wider

    def raised(self, added: float, shares: Tensor) -> "Guardrail":
        """The bound that is higher by `added` at these shares, for those off the status quo."""
        moved = (torch.arange(len(shares)) != self.baseline) * torch.ones_like(self.expected)
        return replace(self, surcharge=added * moved / (shares.cpu() @ moved).clamp_min(TRACE))

    def checked(self, rule: Rule, people: People, probabilities: Tensor) -> "Guardrail":
        """The bound `raised` by its `check` of a plan. With no log, an earlier check stands."""
        if self.log is None:
            return self
        return self.raised(self.check(rule, people, probabilities)[1], people.mean(probabilities))

    def in_batch(self, cells: Cells, position: int, noise: Tensor) -> "Guardrail":
        """The bound from one batch's plain means alone. It vouches for nothing, but may alarm.

        Those who have reported are no random sample. The rest may be like them, or may have had no
        event. The kinder reading is `expected`, and the other is `feared`.
        """
        mean, units = cells.mean[position], cells.units[position]
        error = ratio(noise, units).sqrt()[:, None, None]
        unknown = (units == 0) | bool(self.ratio and units[self.baseline] == 0)
        plain = Posterior(mean[:, None], error, 0 * error, noise, noise.new_zeros(()))
        alike = self.given(plain, noise, unknown)
        zeros = self.net(mean * ratio(cells.count, cells.assigned)[position]) - self.bound
        expected = alike.expected.minimum(zeros.where(~unknown, alike.expected))
        feared = alike.expected - expected
        return replace(alike, expected=expected, feared=feared, vouches=False, log=None)

    def alarmed(self, batch: "Guardrail") -> "Guardrail":
        """The bound, fearing the worst of each arm that `in_batch` shows to have got worse."""
        gap, error = batch.expected - self.expected, batch.errors
        worse = (gap > self.sigmas * error.hypot(self.errors)) & ~batch.unknown
        feared = worse * (gap + batch.feared + self.sigmas * error)
        return replace(self, feared=feared.clamp_min(self.feared))


def shown_unsafe(guardrails: Sequence[Guardrail], offered: Tensor) -> Tensor:
    """Those `offered` (n_arms,) that break some guardrail, as surely as a batch must keep it."""
    unsafe = torch.zeros_like(offered)
    for guardrail in guardrails:
        unsafe |= (guardrail.by_arm()[0] > 0).to(unsafe)
    return unsafe & offered


def unreachable(guardrails: Sequence[Guardrail], live: Tensor) -> InfeasibleLimits:
    """The error for guardrails that no arm can be trusted to keep, with bounds that one can."""
    remedies = []
    for guardrail in guardrails:
        most = float(guardrail.by_arm()[1][live.cpu()].min())
        net = " above that multiple of the baseline" if guardrail.ratio else ""
        if most < math.inf:
            remedies.append(
                f"{guardrail.name} is {guardrail.sign * (guardrail.bound + most):.4g}{net}"
            )
    nearest = f" The nearest feasible bound for {', and for '.join(remedies)}." if remedies else ""
    names = "; ".join(guardrail.name for guardrail in guardrails)
    return InfeasibleLimits(f"On the data so far, no arm meets {names}.{nearest}")
