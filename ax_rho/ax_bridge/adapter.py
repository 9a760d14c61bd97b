"""The posterior behind a real Ax `Adapter`, for `predict` and Ax's analyses."""

import numpy as np
import pandas as pd
import torch
from ax.adapter.base import Adapter
from ax.adapter.data_utils import ExperimentData
from ax.core.observation import ObservationData, ObservationFeatures
from ax.core.search_space import SearchSpace
from ax.generators.base import Generator

from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.cache import Cache
from ax_rho.data.arm_readings import per_arm_table, summary_rows
from ax_rho.data.arms import key_of
from ax_rho.data.goals import target_of
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import Predictions, predictions, require_evidence
from ax_rho.models.belief import LinearBelief
from ax_rho.models.hierarchical import fit, no_data
from ax_rho.models.statistics import combine, summarise
from ax_rho.models.structure import kernel_structure


class PosteriorGenerator(Generator):
    @property
    def can_predict(self) -> bool:
        return True

    @property
    def can_model_in_sample(self) -> bool:
        return True


class BatchAdapter(Adapter):
    """Predicts any arm's mean, tried or not. The node, which has the units, generates."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self._cache = snapshot, Cache()
        super().__init__(
            experiment=snapshot.experiment, generator=PosteriorGenerator(), data=snapshot.data
        )
        signatures = self._metric_signatures
        self.outcomes = [
            n for n, m in snapshot.experiment.metrics.items() if m.signature in signatures
        ]

    def _fit(self, search_space: SearchSpace, experiment_data: ExperimentData) -> None:
        """The model is fitted from unit rows when it is first asked, not from Ax's summaries."""

    def _covering(self, points: list[ObservationFeatures]) -> Snapshot:
        snapshot = self.snapshot
        new = [p.parameters for p in points if key_of(p.parameters) not in snapshot.arms.positions]
        if not new:
            return snapshot
        return snapshot_of(
            snapshot.experiment, snapshot.strategy, data=snapshot.data, extra_arms=new
        )

    def _observations(
        self, snapshot: Snapshot, points: list[ObservationFeatures], found: Predictions
    ) -> list[ObservationData]:
        signatures = [snapshot.experiment.metrics[name].signature for name in found]
        means, variances = (
            torch.stack(part, 1).numpy() for part in zip(*found.values(), strict=True)
        )
        arms = (snapshot.arms.index(point.parameters) for point in points)
        return [ObservationData(signatures, means[arm], np.diag(variances[arm])) for arm in arms]

    def _predict(
        self,
        observation_features: list[ObservationFeatures],
        use_posterior_predictive: bool = False,
    ) -> list[ObservationData]:
        snapshot = self._covering(observation_features)
        require_evidence(snapshot)
        return self._observations(snapshot, observation_features, predictions(snapshot))

    def _cross_validate(
        self,
        search_space: SearchSpace,
        cv_training_data: ExperimentData,
        cv_test_points: list[ObservationFeatures],
        use_posterior_predictive: bool = False,
    ) -> list[ObservationData]:
        """Refit on the per-arm summaries of the training arms, which is all that Ax holds out."""
        snapshot = self._covering(cv_test_points)
        names = set(cv_training_data.arm_data.index.get_level_values("arm_name"))
        training = [i for i, name in enumerate(snapshot.arms.names) if name in names]
        n_arms, one = len(snapshot.arms), torch.ones(1, dtype=torch.float64)
        structure = snapshot.cache.get(
            "arm kernel",
            snapshot.arms,
            lambda: kernel_structure(snapshot.arms, snapshot.known_metrics),
        )
        found = predictions(snapshot, snapshot.known_metrics)
        for metric in (name for name in self.outcomes if name not in found):
            table: pd.DataFrame = self._cache.get(
                metric,
                None,
                lambda m=metric: per_arm_table(snapshot, target_of(m), set()),  # type: ignore[misc]
            )
            parts = [no_data(n_arms, 1, one)]
            for source in summary_rows(table[table["arm"].isin(training)], one, None):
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
            found[metric] = LinearBelief(fit(combine(parts), structure=structure)).arm_means(one)
        found = {name: pair for name, pair in found.items() if name in snapshot.experiment.metrics}
        return self._observations(snapshot, cv_test_points, found)
