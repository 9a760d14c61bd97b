"""Predictions that narrow the intervals. Poor ones cost width, and add no bias."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ax_rho.data.blocks import MOST_HELD, Logged, LoggedUnits, map_blocks
from ax_rho.data.evidence import Evidence
from ax_rho.data.holdout import REFIT_GROWTH
from ax_rho.data.log import Log
from ax_rho.data.observations import learned_part
from ax_rho.data.visits import related_keys
from ax_rho.inference.adjustment import RegressionSums, shared_slopes, squares_left, sum_regression
from ax_rho.inference.stratum_levels import StratumLevels, stratum_levels
from ax_rho.linalg import block_rows
from ax_rho.models.belief import LinearBelief
from ax_rho.models.fitting import linear_belief

# A batch with more than this many times the rows before it is better adjusted by its own slopes.
OWN_SLOPES_FROM = 2
# What is summed: the batches without an earlier model, those with one, and that model's residuals.
PLAIN, MODELLED, RESIDUALS = range(3)


class WorkingModel:
    """Whichever of two ways to predict the outcomes leaves the smaller residuals.

    One is ordinary regression adjustment: least-squares slopes that all arms and batches share.
    The other gives each batch the experiment's model as fitted to the batches before it, which can
    also follow curves and effects that differ by person, and takes those slopes for the rest.
    """

    def __init__(self, evidence: Evidence) -> None:
        log, self.target = evidence.log, evidence.target
        self._log = log
        self._labels = {rows.label for rows in evidence.units}
        self._earlier = _earlier_fits(evidence)
        self._strata: dict[int, StratumLevels] = {}
        if not self._labels:
            return
        totals = _totals(evidence, self._earlier)
        everywhere, clusters = _pooled(totals, PLAIN, MODELLED)
        self._slopes, self._overfit = shared_slopes(everywhere, clusters)
        if self._earlier:
            plain, clusters = _pooled(totals, PLAIN)
            slopes, overfit = shared_slopes(plain, clusters)
            residuals = squares_left(_pooled(totals, RESIDUALS)[0], slopes.new_zeros(1, 1), 1.0)
            if residuals + squares_left(plain, slopes, overfit) < squares_left(
                everywhere, self._slopes, self._overfit
            ):
                self._slopes, self._overfit = slopes, overfit
            else:
                self._earlier = {}
        if log.strata:
            self._strata = stratum_levels(log, self.target, self._labels, self.logged)

    def covers(self, block: LoggedUnits) -> bool:
        """Whether the block's batch has any outcome."""
        return block.trial_index in self._labels

    def logged(self, block: LoggedUnits) -> Logged:
        overfit: Tensor | float = 1.0
        if (earlier := self._earlier.get(block.trial_index)) is None:
            prediction, overfit = block.design @ self._slopes, self._overfit
        else:
            prediction = predictions(self._log, earlier.predict, block.design)
        prediction = prediction + block.known_values(self.target)
        if (levels := self._strata.get(block.trial_index)) is not None:
            prediction, overfit = prediction + levels.of(block)[:, None], overfit * levels.overfit
        return block.logged(self.target, prediction, overfit)


def predictions(log: Log, predict: Callable[[Tensor], Tensor], design: Tensor) -> Tensor:
    """(n_units, n_arms). Curves are dear and rows are read often, so a small log's are kept."""
    fitted = getattr(predict, "__self__", None)
    is_small = len(log.arms) * sum(batch.n_units for batch in log.batches) <= MOST_HELD
    if not (isinstance(fitted, LinearBelief) and fitted.basis is not None and is_small):
        return predict(design.to(log.settings.device)).cpu()
    # Equal rows have equal projections on an arbitrary direction, and others almost never.
    marks = design @ torch.arange(design.shape[1]).to(design).add(0.5).sin()
    contents = (hash(table.cpu().numpy().tobytes()) for table in (fitted.posterior.mean, marks))
    return log.answers.get(("predicted", *contents), None, lambda: predict(design).cpu())


def _earlier_fits(evidence: Evidence) -> dict[int, LinearBelief]:
    """By trial, a model of the batches before it, where there are enough of them."""
    log = evidence.log
    # Those who keep their arms show the same luck again, which such a model would have learned.
    if log.encoding.width == 1 or (log.settings.sticky and len(related_keys(log))):
        return {}
    learned = replace(evidence, target=learned_part(log, evidence.target))
    fits, seen, fitted_on = {}, 0, 0
    for rows in evidence.units:
        if rows.n_rows <= OWN_SLOPES_FROM * seen:
            if seen >= REFIT_GROWTH * fitted_on:
                fitted_on, latest = seen, linear_belief(learned.before(rows.label))
            fits[rows.label] = latest
        seen += rows.n_rows
    return fits


def _totals(evidence: Evidence, earlier: dict[int, LinearBelief]) -> dict[tuple, Any]:
    """For each kind of sums: the "products", the "clusters"' totals, and each trial's by arm."""
    log, target = evidence.log, evidence.target
    n_clusters, width = len(related_keys(log)), log.encoding.width
    is_drawn_together = log.settings.sticky or log.cluster is not None
    # No slope can follow any one of very many clusters.
    if not is_drawn_together or n_clusters > block_rows(torch.device("cpu"), width):
        n_clusters = 0

    def add_up(blocks: Iterator[LoggedUnits]) -> dict[tuple, Any]:
        totals: dict[tuple, Any] = defaultdict(int)
        for block in blocks:
            design, outcome, trial = block.design, block.outcomes[target], block.trial_index
            kind = MODELLED if trial in earlier else PLAIN
            tables = {kind: (design, outcome)}
            if kind == MODELLED:
                predicted = predictions(log, earlier[trial].predict, design).gather(
                    1, block.arm[:, None]
                )
                tables[RESIDUALS] = design[:, :1], outcome - predicted[:, 0]
            for name, (columns, values) in tables.items():
                sums = sum_regression(columns, block.arm, values, len(log.arms))
                totals[name, "products"] += sums.products
                totals[name, trial] += sums.by_arm
            rows = (block.cluster >= 0) & ~outcome.isnan() & (n_clusters > 0)
            by_cluster = design.new_zeros(n_clusters, width)
            totals[kind, "clusters"] += by_cluster.index_add_(0, block.cluster[rows], design[rows])
        return totals

    labels = {rows.label for rows in evidence.units}
    totals: dict[tuple, Any] = defaultdict(int)
    for part in map_blocks(log, [target], add_up, [b for b in log.batches if b.index in labels]):
        for key, total in part.items():
            totals[key] += total
    return dict(totals)


def _pooled(totals: dict[tuple, Any], *kinds: int) -> tuple[RegressionSums, Any]:
    """Sums with an intercept for each arm in each batch, and the clusters' totals."""
    products: Any = sum(totals.get((kind, "products"), 0) for kind in kinds)
    clusters = sum(totals[kind, "clusters"] for kind in kinds if (kind, "clusters") in totals)
    cells = [total for (kind, at), total in totals.items() if kind in kinds and isinstance(at, int)]
    return RegressionSums(products, torch.cat(cells)), clusters
