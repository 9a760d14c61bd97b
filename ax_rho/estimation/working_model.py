"""Predictions that narrow the intervals, made without the outcomes that they are compared with."""

import torch
from torch import Tensor

from ax_rho.core.inference.adjustment import shared_slopes, sum_regression
from ax_rho.core.inference.scores import Logged
from ax_rho.estimation.logged import LoggedUnits
from ax_rho.experiment.goals import Target
from ax_rho.experiment.observations import BatchRows, learned_part, unit_rows
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.models.fitting import belief

# The model is refitted when the rows have grown by this factor, so long runs cost few fits.
REFIT_GROWTH = 1.3
# A batch with more than this many times the rows before it is better adjusted by its own slopes.
OWN_SLOPES_FROM = 2


class WorkingModel:
    """For each batch with outcomes, coefficients from the batches before it."""

    def __init__(self, snapshot: Snapshot, target: Target) -> None:
        self.target = target
        learned = learned_part(snapshot, target)
        self._fits: dict[int, tuple[Tensor, Tensor | float]] = {}
        seen, fitted, earlier = 0, 0, torch.empty(0)
        for source in unit_rows(snapshot, learned):
            if source.n_rows > OWN_SLOPES_FROM * seen or snapshot.encoding.width == 1:
                self._fits[source.label] = _own_slopes(source, len(snapshot.arms))
            else:
                if seen >= REFIT_GROWTH * fitted:
                    fitted, earlier = seen, belief(snapshot, learned, source.label).mean.cpu()
                self._fits[source.label] = earlier, 1.0
            seen += source.n_rows

    def covers(self, block: LoggedUnits) -> bool:
        """Whether the block's batch has any outcome."""
        return block.trial_index in self._fits

    def logged(self, block: LoggedUnits) -> Logged:
        coefficients, overfit = self._fits[block.trial_index]
        prediction = block.design @ coefficients.T + block.known_values(self.target)
        return block.logged(self.target, prediction, overfit)


def _own_slopes(source: BatchRows, n_arms: int) -> tuple[Tensor, Tensor]:
    first, *others = source.map(lambda p: sum_regression(p.design, p.arm, p.outcome, n_arms))
    slopes, overfit = shared_slopes(sum(others, first))
    return slopes.T.expand(n_arms, -1), overfit
