"""Predictions that narrow the intervals, made without the outcomes that they are compared with."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ax_rho.data.blocks import Logged, LoggedUnits
from ax_rho.data.evidence import Evidence
from ax_rho.data.observations import BatchRows, learned_part
from ax_rho.inference.adjustment import shared_slopes, sum_regression
from ax_rho.inference.stratum_levels import StratumLevels, stratum_levels
from ax_rho.models.fitting import linear_belief

# The model is refitted when the rows have grown by this factor, so long runs cost few fits.
REFIT_GROWTH = 1.3
# A batch with more than this many times the rows before it is better adjusted by its own slopes.
OWN_SLOPES_FROM = 2


class WorkingModel:
    """For each batch with outcomes, predictions from the batches before it."""

    def __init__(self, evidence: Evidence) -> None:
        log, target = evidence.log, evidence.target
        self.target = target
        learned = replace(evidence, target=learned_part(log, target))
        self._fits: dict[int, tuple[Callable[[Tensor], Tensor], Tensor | float]] = {}
        seen, fitted_on, earlier = 0, 0, None
        for rows in evidence.units:
            if rows.n_rows > OWN_SLOPES_FROM * seen or log.encoding.width == 1:
                self._fits[rows.label] = _own_slopes(rows, len(log.arms), evidence.scale)
            else:
                if earlier is None or seen >= REFIT_GROWTH * fitted_on:
                    fitted_on, earlier = seen, linear_belief(learned.before(rows.label))
                self._fits[rows.label] = earlier.predict, 1.0
            seen += rows.n_rows
        self._strata: dict[int, StratumLevels] = {}
        if log.strata:
            self._strata = stratum_levels(log, target, self._fits, self.logged)

    def covers(self, block: LoggedUnits) -> bool:
        """Whether the block's batch has any outcome."""
        return block.trial_index in self._fits

    def logged(self, block: LoggedUnits) -> Logged:
        predict, overfit = self._fits[block.trial_index]
        prediction = predict(block.design).cpu() + block.known_values(self.target)
        if (levels := self._strata.get(block.trial_index)) is not None:
            prediction, overfit = prediction + levels.of(block)[:, None], overfit * levels.overfit
        return block.logged(self.target, prediction, overfit)


def _own_slopes(
    rows: BatchRows, n_arms: int, scale: float
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    first, *others = rows.map(lambda p: sum_regression(p.design, p.arm, p.outcome, n_arms))
    slopes, overfit = shared_slopes(sum(others, first))
    return lambda design: (design @ (scale * slopes)).expand(-1, n_arms), overfit
