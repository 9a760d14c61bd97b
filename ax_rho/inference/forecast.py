"""From each batch's weighted means by arm to a belief of the arms' means to come."""

from dataclasses import replace

from scipy import special, stats
from torch import Tensor

from ax_rho.data.evidence import Evidence
from ax_rho.inference.exposure import Cells
from ax_rho.models.belief import LinearBelief
from ax_rho.models.default import fit_in_time
from ax_rho.models.fitting import structure_of
from ax_rho.models.hierarchical import Structure
from ax_rho.models.statistics import combine, summarise
from ax_rho.models.structure import kernel_structure

# That a guardrail's metric moves at all between batches, before the data are seen.
CHANCE_OF_DRIFT = 0.3


def arm_structure(evidence: Evidence) -> Structure:
    """What arms have in common. A user's formula is a model of people too, and is not used."""
    log = evidence.log
    if log.settings.formula is None:
        return replace(structure_of(log), pairs=())
    return kernel_structure(log.arms, log.known_metrics)


def arm_forecast(cells: Cells, noise: Tensor, structure: Structure, risk: float) -> LinearBelief:
    """The arms' means and their drift, from the default model with nothing but arms in it.

    Arms lend each other strength, but a few of them say little of how much arms differ. So that
    spread is taken at the top of its confidence interval: three arms are then judged each by
    itself, as in an A/B test, and sixty by their pooled evidence.

    Args:
        cells: The evidence.
        noise: (n_arms,) the variance of one unit's outcome.
        structure: From `arm_structure`.
        risk: One less the confidence.
    """
    tried = cells.units.sum(0) > 0
    typical, freedom = noise[tried].mean(), max(int(tried.sum()) - 1, 1)
    sums = []
    for mean, units in zip(cells.mean, cells.units * typical / noise, strict=True):
        arm = units.nonzero()[:, 0]
        ones = mean.new_ones(len(arm))
        sums.append(summarise(ones[:, None], arm, mean[arm], len(mean), units[arm], typical * ones))
    widened = replace(structure, widening=freedom / stats.chi2.ppf(risk, freedom))
    return _with_shown_drift(fit_in_time(combine(sums), structure=widened), len(sums), risk)


def _with_shown_drift(fitted: LinearBelief, n_batches: int, risk: float) -> LinearBelief:
    """The model always allows for some drift. A bound counts it by the chance that there is any."""
    if (drift := fitted.drift) is None:
        return fitted
    evidence = drift.any_evidence.maximum(drift.effect_evidence)
    shown = float((evidence + special.logit(CHANCE_OF_DRIFT)).sigmoid())
    # A few batches say little of how large the next move is, so its tails are Student's.
    z = max(stats.norm.isf(risk), 1.0)
    moves = drift.scaled(shown * stats.t.isf(stats.norm.sf(z), n_batches) / z)
    level = {"level_shift": shown * drift.level_shift, "level_doubt": shown * drift.level_doubt}
    variance = fitted.posterior.own.square().sum(-1, keepdim=True)
    own = (variance - (1 - shown) * drift.effect_doubt[:, None, None]).clamp_min(0).sqrt()
    return LinearBelief(replace(fitted.posterior, own=own), drift=replace(moves, **level))
