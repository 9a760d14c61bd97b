"""Each arm's mean from now on: the model's, corrected by the logged probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target
from ax_rho.data.log import once
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.ratios import overall_stretch, terms_of
from ax_rho.inference.model_check import model_check
from ax_rho.models.fitting import BUILT_IN, linear_belief, model_of, target_context


@dataclass(frozen=True, eq=False)
class ArmMeans:
    """The belief of each arm's mean, if the whole target population got it from now on.

    Attributes:
        mean: (n_arms,).
        variance: (n_arms,).
        reported: (n_arms,) the means, brought within the outcome's range.
        shift: (n_arms,) what the logged probabilities have added to the model's own means.
        joint: Works out the `covariance`, which between thousands of arms is dear.
    """

    mean: Tensor
    variance: Tensor
    reported: Tensor
    shift: Tensor
    joint: Callable[[], Tensor]

    @cached_property
    def covariance(self) -> Tensor:
        """(n_arms, n_arms)."""
        return self.joint()


@once
def arm_means(snapshot: Snapshot, target: Target, before: int | None = None) -> ArmMeans:
    """The belief of a target, from all trials or those `before` an index. A ratio is a ratio."""
    whole = linear_means(snapshot, target, before)
    mean, parts = whole.mean, []
    for term in terms_of(snapshot, target, before):
        linear = linear_means(snapshot, term.linear, before)
        below = linear_means(snapshot, term.denominator, before).reported
        mean = mean + term.weight * (term.ratio(linear.mean, below) - linear.mean)
        parts.append((term, linear.variance, term.stretch(below)))
    if not parts:
        return whole
    by = overall_stretch(whole.variance, parts)
    variance, shift = by**2 * whole.variance, by * whole.shift
    return ArmMeans(mean, variance, mean, shift, lambda: by[:, None] * whole.covariance * by)


@once
def linear_means(snapshot: Snapshot, target: Target, before: int | None = None) -> ArmMeans:
    """`arm_means` of the outcome that the model is given."""
    fitted = linear_belief(evidence := evidence_of(snapshot, target).before(before))
    context = target_context(snapshot, fitted)
    overall = fitted.posterior.at(context)
    mean, variance = overall.mean[:, 0].cpu(), overall.variance(context.new_ones(1, 1))[0].cpu()
    found = None if _is_taken_at_its_word(snapshot) else model_check(evidence)
    shift = 0 * mean if found is None else found.shift
    if found is not None:
        mean, variance = mean + shift, (variance + found.covariance.diagonal()).clamp(min=0)

    def joint() -> Tensor:
        return fitted.posterior.covariance(context).cpu() + (found.covariance if found else 0)

    return ArmMeans(mean, variance, fitted.bounded(mean.to(context), context).cpu(), shift, joint)


def _is_taken_at_its_word(snapshot: Snapshot) -> bool:
    """A stated prior is the user's word, and a model of nothing but arms is the design's own."""
    settings = snapshot.settings
    is_ours = type(model_of(snapshot)) in map(type, BUILT_IN.values())
    only_arms = snapshot.encoding.width == 1 and settings.formula is None
    plain = is_ours and only_arms and settings.history is None and snapshot.cluster is None
    return plain or settings.prior is not None
