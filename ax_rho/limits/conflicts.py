"""Why no allocation meets the limits: every limit at fault, and the nearest bounds that work."""

import math
from collections.abc import Iterable

from torch import Tensor

from ax_rho.limits.projection import FeasibleSet, MeanLimit, listed

MAX_REMEDIES = 4
# A rule is at fault if lifting it would save more than this share of what the unmet limits charge.
NOTICEABLE = 1e-4

# A rule's name, and the reserved probabilities and open arms that there would be without it.
Lifted = tuple[str, tuple[Tensor, Tensor | None]]


def explain(feasible: FeasibleSet, lifted: Iterable[Lifted]) -> str:
    """The message for a projection that has just failed.

    The prices at which it stopped prove the conflict: even the allocation that is cheapest at
    those prices passes the priced sum of the bounds (Farkas's lemma). So the limits with a price
    are at fault, and so is each rule, such as eligibility, without which that allocation would be
    cheaper.
    """
    zeros = feasible.weight.new_zeros(len(feasible.weight), feasible.reserved.shape[-1])
    charges = sum((price * feasible.values_of(limit) for limit, price in feasible.unmet), zeros)

    def least(reserved: Tensor, open_arms: Tensor | None) -> float:
        cheapest = (charges if open_arms is None else charges.where(open_arms, math.inf)).amin(-1)
        rest = (1 - reserved.sum(-1)) * cheapest.nan_to_num(posinf=0.0)
        return float(feasible.weight @ ((reserved * charges).sum(-1) + rest))

    spread = float(feasible.weight @ (charges.amax(-1) - charges.amin(-1)))
    now = least(feasible.reserved, feasible.open_arms) - NOTICEABLE * spread
    rules = [name for name, without in lifted if spread and least(*without) < now]
    stated = [limit for limit, _ in feasible.unmet if any(limit is x for x in feasible.stated)]
    sources = list({limit.source or limit.name: limit for limit in reversed(stated)}.values())
    found = (_nearest(feasible, limit) for limit in sources[::-1][:MAX_REMEDIES])
    if remedies := ", and for ".join(filter(None, found)):
        advice = f"With the rest unchanged, the nearest feasible bound for {remedies}."
    else:
        advice = "Relax one or more of them."
    return f"{listed(feasible.unmet, rules)} {advice}"


def _nearest(feasible: FeasibleSet, limit: MeanLimit) -> str | None:
    """The tightest bound that `limit` could have beside the others, if they can be met."""
    others = feasible.with_limits([other for other in feasible.stated if other is not limit])
    if (best := others.maximise(-feasible.values_of(limit))[0]) is None:
        return None
    alone = feasible.with_limits([limit])
    bound = round((alone.usage(best)[0] + limit.slack) / alone.ranges[0], 6) * alone.ranges[0]
    if bound <= limit.bound:  # A guardrail is in the way, and this bound is not the cause.
        return None
    return f"{limit.name} is {bound * limit.to_stated + 0.0:.4g}"
