"""Several objectives: their scales, the weightings that span them, and the arms on the frontier."""

import math

import numpy as np
import torch
from ax.api.types import TOutcome, TParameterization
from ax.exceptions.core import UnsupportedError
from botorch.utils.multi_objective import is_non_dominated
from scipy.stats import qmc

from ax_rho.data.evidence import evidence_of
from ax_rho.data.log import once
from ax_rho.data.population import target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import Decision, require_evidence
from ax_rho.decision.recommend import parameterization
from ax_rho.models.belief import LinearBelief
from ax_rho.models.fitting import known_coefficients, linear_belief
from ax_rho.models.posterior import Posterior

# The weightings that batches take in turn. Each has a fit, whose sums are kept for its next turn.
TURNS = 8


@once
def objective_beliefs(snapshot: Snapshot) -> dict[str, LinearBelief]:
    """The belief of each of several objectives, signed so that more is better."""
    beliefs = {}
    for name, sign in snapshot.goals.several:
        if name in snapshot.known_metrics:
            mean = known_coefficients(snapshot, ((name, sign),)).to(snapshot.settings.device)
            none, noise = 0 * mean[..., None], torch.ones_like(mean[:, 0])
            beliefs[name] = LinearBelief(Posterior(mean, none, none, noise, 0 * noise[0]))
        else:
            beliefs[name] = linear_belief(evidence_of(snapshot, ((name, sign),)))
    return beliefs


@once
def spreads(snapshot: Snapshot) -> dict[str, float]:
    """By how much the arms differ for a person in each objective, counting what is in doubt.

    It is the nearest power of two, so that it seldom changes from one batch to the next.
    """
    people, live = target_population(snapshot, None, costs=False)[0], snapshot.arms.live
    found = {}
    for name, belief in objective_beliefs(snapshot).items():
        means = belief.predict(people.design)
        squares = (means - means[:, live].mean(1, True)) ** 2 + belief.unshared_sd(
            people.design
        ) ** 2
        variance = float(people.mean(squares)[live].mean())
        found[name] = 2.0 ** round(math.log2(variance or 1) / 2)
    return found


def spread_weights(snapshot: Snapshot, count: int) -> list[dict[str, float]]:
    """Weightings of the objectives, the even one first, and then ever finer between the extremes.

    The gaps between the sorted coordinates of Halton's points cover the simplex evenly.
    """
    scales = spreads(snapshot)
    points = np.sort(qmc.Halton(len(scales) - 1, scramble=False).random(count + 1)[1:])
    shares = np.diff(points, prepend=0, append=1)
    shares[0] = 1 / len(scales)
    return [
        dict(zip(scales, (row / list(scales.values())).tolist(), strict=True)) for row in shares
    ]


def weighted_for_batch(snapshot: Snapshot) -> Snapshot:
    """The view in which an allocator sees one objective for the next batch.

    One that `plans_frontier` reads each of several objectives apart, and earns on their even
    weighting. Any other gets the weightings in turn.
    """
    goals = snapshot.goals
    if not (goals.several and evidence_of(snapshot, goals.objective).exists):
        return snapshot
    turn = 0 if getattr(snapshot.allocator, "plans_frontier", False) else snapshot.batches_run()
    weights = spread_weights(snapshot, TURNS)[max(turn - 1, 0) % TURNS]
    return snapshot.weighted(weights)


def frontier_arms(snapshot: Snapshot) -> list[int]:
    """The arms that keep the constraints, reach the thresholds and are beaten in all by no other.

    They are judged by their means over the target population. The best in the first objective
    comes first.
    """
    goals = snapshot.goals
    if not goals.several:
        raise UnsupportedError("One objective has no frontier; call get_best_parameterization.")
    require_evidence(snapshot)
    decision = Decision(snapshot)
    means = {name: mean for name, (mean, _) in decision.predictions(dict(goals.several)).items()}
    kept = decision.candidates
    for bound in goals.thresholds:
        ((name, weight),) = bound.target
        baseline = float(means[name][snapshot.arms.status_quo or 0])
        net = weight * means[name] - bound.ratio(baseline) * baseline
        kept = kept & (bound.sign * (net - bound.value) <= 0)
    values = torch.stack([sign * means[name] for name, sign in goals.several], -1)[kept]
    order = values[:, 0].argsort(descending=True, stable=True)
    arms = kept.nonzero()[order, 0][is_non_dominated(values[order], deduplicate=False)].tolist()
    if len(arms) == 1:
        decision.warn_if_unshown(arms[0])
    return arms


def pareto_frontier(snapshot: Snapshot) -> list[tuple[TParameterization, TOutcome, int, str]]:
    """See `BatchClient.get_pareto_frontier`."""
    return [parameterization(snapshot, arm) for arm in frontier_arms(snapshot)]
