"""The posterior behind a real Ax `Adapter`, for `predict` and Ax's analyses."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from ax.adapter.base import Adapter
from ax.adapter.data_utils import ExperimentData
from ax.core.observation import ObservationData, ObservationFeatures
from ax.core.search_space import SearchSpace
from ax.generators.base import Generator
from torch import Tensor

from ax_rho.core.model import fit, no_data
from ax_rho.core.posterior import Belief, Posterior
from ax_rho.core.statistics import combine, summarise
from ax_rho.plugin import evidence
from ax_rho.plugin.arms import key_of
from ax_rho.plugin.decisions import require_evidence
from ax_rho.plugin.goals import target_of
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.memo import Memo
from ax_rho.plugin.methods import belief
from ax_rho.plugin.observations import per_arm_table, summary_sources
from ax_rho.plugin.population import mean_context, target_population
from ax_rho.plugin.structure import kernel_structure

Predictions = dict[str, tuple[Tensor, Tensor]]  # by metric: means and variances, (n_arms,)


def _at(fitted: Belief, context: Tensor) -> tuple[Tensor, Tensor]:
    context = context.to(fitted.mean)
    if isinstance(fitted, Posterior):
        fitted, context = fitted.at(context), context[:1]
    return (fitted.mean @ context).cpu(), fitted.variance(context[None])[0].cpu()


def predictions(ledger: Ledger, metrics: Sequence[str] | None = None) -> Predictions:
    """Each arm's mean over the target population, for the metrics that are known or have data."""
    context, found = mean_context(ledger), {}
    for metric in ledger.experiment.metrics if metrics is None else metrics:
        if metric in ledger.known_metrics:
            people, _ = target_population(ledger, None)
            mean = people.mean(people.known[metric]).cpu()
            found[metric] = mean, torch.zeros_like(mean)
        elif evidence.has_evidence(ledger, target_of(metric)):
            found[metric] = _at(belief(ledger, target_of(metric)), context)
    return found


class PosteriorGenerator(Generator):
    @property
    def can_predict(self) -> bool:
        return True

    @property
    def can_model_in_sample(self) -> bool:
        return True


class BatchAdapter(Adapter):
    """Predicts any arm's mean, tried or not. The node, which has the units, generates."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self._memo = ledger, Memo()
        super().__init__(
            experiment=ledger.experiment, generator=PosteriorGenerator(), data=ledger.data
        )
        signatures = self._metric_signatures
        self.outcomes = [
            n for n, m in ledger.experiment.metrics.items() if m.signature in signatures
        ]

    def _fit(self, search_space: SearchSpace, experiment_data: ExperimentData) -> None:
        """The model is fitted from unit rows when it is first asked, not from Ax's summaries."""

    def _covering(self, points: list[ObservationFeatures]) -> Ledger:
        ledger = self.ledger
        new = [p.parameters for p in points if key_of(p.parameters) not in ledger.arms.positions]
        if not new:
            return ledger
        return Ledger(ledger.experiment, ledger.strategy, data=ledger.data, extra_arms=new)

    def _observations(
        self, ledger: Ledger, points: list[ObservationFeatures], found: Predictions
    ) -> list[ObservationData]:
        signatures = [ledger.experiment.metrics[name].signature for name in found]
        means, variances = (
            torch.stack(part, 1).numpy() for part in zip(*found.values(), strict=True)
        )
        arms = (ledger.arms.index(point.parameters) for point in points)
        return [ObservationData(signatures, means[arm], np.diag(variances[arm])) for arm in arms]

    def _predict(
        self,
        observation_features: list[ObservationFeatures],
        use_posterior_predictive: bool = False,
    ) -> list[ObservationData]:
        ledger = self._covering(observation_features)
        require_evidence(ledger)
        return self._observations(ledger, observation_features, predictions(ledger))

    def _cross_validate(
        self,
        search_space: SearchSpace,
        cv_training_data: ExperimentData,
        cv_test_points: list[ObservationFeatures],
        use_posterior_predictive: bool = False,
    ) -> list[ObservationData]:
        """Refit on the per-arm summaries of the training arms, which is all that Ax holds out."""
        ledger = self._covering(cv_test_points)
        names = set(cv_training_data.arm_data.index.get_level_values("arm_name"))
        training = [i for i, name in enumerate(ledger.arms.names) if name in names]
        n_arms, one = len(ledger.arms), torch.ones(1, dtype=torch.float64)
        structure = ledger.memo.get(
            "arm kernel", ledger.arms, lambda: kernel_structure(ledger.arms, ledger.known_metrics)
        )
        found = predictions(ledger, ledger.known_metrics)
        for metric in (name for name in self.outcomes if name not in found):
            table: pd.DataFrame = self._memo.get(
                metric,
                None,
                lambda m=metric: per_arm_table(ledger, target_of(m), set()),  # type: ignore[misc]
            )
            parts = [no_data(n_arms, 1, one)]
            for source in summary_sources(table[table["arm"].isin(training)], one, None):
                rows = source.parts[0]()
                parts.append(
                    summarise(
                        rows.design,
                        rows.arm,
                        rows.outcome,
                        n_arms,
                        rows.weight,
                        rows.within_variance,
                    )
                )
            found[metric] = _at(fit(combine(parts), structure=structure), one)
        found = {name: pair for name, pair in found.items() if name in ledger.experiment.metrics}
        return self._observations(ledger, cv_test_points, found)
