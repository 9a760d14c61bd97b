"""The posterior behind a real Ax `Adapter`, for `predict` and Ax's analyses."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from ax.adapter.base import Adapter
from ax.adapter.data_utils import ExperimentData
from ax.adapter.torch import TorchAdapter
from ax.core.arm import Arm
from ax.core.observation import ObservationData, ObservationFeatures
from ax.core.search_space import SearchSpace, SearchSpaceDigest
from ax.core.types import TModelPredictArm
from ax.exceptions.core import AxError
from ax.generators.base import Generator
from ax.generators.torch.botorch_modular.generator import BoTorchGenerator
from ax.utils.stats.model_fit_stats import DIAGNOSTIC_FNS, FISHER_EXACT_TEST_P
from botorch.models.model import Model
from botorch.posteriors.gpytorch import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from ax_rho.ax_bridge.private import note_best_arm
from ax_rho.batch.proposals import surface_of
from ax_rho.cache import Cache
from ax_rho.data.arm_readings import per_arm_table, summary_rows
from ax_rho.data.arms import key_of
from ax_rho.data.cube import Cube
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import target_of
from ax_rho.data.observations import ONE_ARM_TRIALS
from ax_rho.data.search_space import Parameters, applicable
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import Predictions, decide, predictions, require_evidence
from ax_rho.linalg import pad_to
from ax_rho.models.belief import LinearBelief
from ax_rho.models.hierarchical import fit, no_data
from ax_rho.models.statistics import combine, summarise
from ax_rho.models.structure import kernel_structure, points_of
from ax_rho.models.surface import Surface

AXS_LEVEL = 0.1  # of the test by which `assess_model_fit` judges an adapter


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
            experiment=snapshot.experiment,
            generator=self._generator_for(snapshot),
            data=snapshot.data,
        )
        signatures = self._metric_signatures
        self.outcomes = [
            n for n, m in snapshot.experiment.metrics.items() if m.signature in signatures
        ]

    def _generator_for(self, snapshot: Snapshot) -> Generator:
        return PosteriorGenerator()

    def _fit(self, search_space: SearchSpace, experiment_data: ExperimentData) -> None:
        """The model is fitted from unit rows when it is first asked, not from Ax's summaries."""

    def _covering(self, points: list[Parameters]) -> Snapshot:
        """A view in which every point is an arm. Those that are new are not in use."""
        snapshot = self.snapshot
        if len(arms := snapshot.arms.with_new(points)) == len(snapshot.arms):
            return snapshot
        return replace(snapshot, arms=arms).offering(pad_to(snapshot.arms.live, len(arms)))

    def _arms_at(self, points: list[ObservationFeatures]) -> list[Parameters]:
        """Ax has filled in parameters that do not apply to a point, or came after its trial."""
        arms, found = self.snapshot.arms, []
        backfill = arms.space.backfill_values().items()
        for point in points:
            arm = applicable(arms.space, point.parameters)
            older = dict(arm.items() - backfill)
            found.append(
                older
                if key_of(arm) not in arms.positions and key_of(older) in arms.positions
                else arm
            )
        return found

    def _observations(self, found: Predictions, rows: Iterable[int]) -> list[ObservationData]:
        signatures = [self.snapshot.experiment.metrics[name].signature for name in found]
        means, variances = (
            torch.stack(part, 1).numpy() for part in zip(*found.values(), strict=True)
        )
        return [ObservationData(signatures, means[row], np.diag(variances[row])) for row in rows]

    def _predict(
        self,
        observation_features: list[ObservationFeatures],
        use_posterior_predictive: bool = False,
    ) -> list[ObservationData]:
        snapshot = self._covering(arms := self._arms_at(observation_features))
        require_evidence(snapshot)
        return self._observations(predictions(snapshot), map(snapshot.arms.index, arms))

    def _refitted(self, metric: str, training: list[int]) -> tuple[Tensor, Tensor]:
        """Each arm's mean and variance, from the per-arm summaries of the `training` arms."""
        snapshot, one = self.snapshot, torch.ones(1, dtype=torch.float64)
        n_arms, known = len(snapshot.arms), snapshot.known_metrics
        structure = self._cache.get("kernel", None, lambda: kernel_structure(snapshot.arms, known))
        table = self._cache.get(
            ("table", metric), None, lambda: per_arm_table(snapshot, target_of(metric), set())
        )
        parts = [no_data(n_arms, 1, one)]
        for source in summary_rows(table[table["arm"].isin(training)], one, None):
            rows = source.parts[0]()
            weights = rows.weight, rows.within_variance
            parts.append(summarise(rows.design, rows.arm, rows.outcome, n_arms, *weights))
        return LinearBelief(fit(combine(parts), structure=structure)).arm_means(one)

    def _held_out(
        self, metric: str, training: list[int], arms: list[int], trials: Sequence[int | None]
    ) -> tuple[Tensor, Tensor]:
        """Means and variances of `arms` in `trials`, given the `training` arms alone."""
        snapshot = self.snapshot
        if metric in snapshot.known_metrics:
            means, variances = predictions(snapshot, [metric])[metric]
        elif snapshot.arms.is_searched and evidence_of(snapshot, target_of(metric)).exists:
            surface, seen = surface_of(evidence := evidence_of(snapshot, target_of(metric)))
            order = {rows.label: number for number, rows in enumerate(evidence.batches)}
            batch = [order.get(trial, order.get(ONE_ARM_TRIALS, -1)) for trial in trials]  # type: ignore[arg-type]
            points = self._cache.get("points", None, lambda: points_of(snapshot.arms).points)
            out = ~torch.isin(seen, torch.tensor(training))
            return surface.held_out(points[arms], torch.tensor(batch), out)
        else:
            means, variances = self._refitted(metric, training)
        return means[arms], variances[arms]

    def _positions(self, data: pd.DataFrame) -> list[int]:
        positions = self.snapshot.arms.positions_by_name
        return [positions[name] for name in data.index.get_level_values("arm_name")]

    def _cross_validate(
        self,
        search_space: SearchSpace,
        cv_training_data: ExperimentData,
        cv_test_points: list[ObservationFeatures],
        use_posterior_predictive: bool = False,
    ) -> list[ObservationData]:
        training = self._positions(cv_training_data.arm_data)
        arms = [*map(self.snapshot.arms.index, self._arms_at(cv_test_points))]
        trials = [point.trial_index for point in cv_test_points]
        found = {name: self._held_out(name, training, arms, trials) for name in self.outcomes}
        return self._observations(found, range(len(arms)))

    def passes_axs_check(self) -> bool:
        """Whether Ax's leave-one-out test of the objective's metrics would find a good fit."""
        observed = self.get_training_data(filter_in_design=True).observation_data
        for name, _ in self.snapshot.goals.objective:
            column = "mean", self.snapshot.experiment.metrics[name].signature
            rows = observed.dropna(subset=[column]) if column in observed else observed[:0]
            arm, trial = np.array(self._positions(rows)), rows.index.get_level_values("trial_index")
            if len(arms := set(arm.tolist())) < 2:
                return False
            means = np.empty(len(rows))
            for left_out in arms:
                others, at = [*arms - {left_out}], arm == left_out
                means[at] = self._held_out(name, others, [*arm[at]], [*trial[at]])[0].numpy()
            seen = rows[column].to_numpy()
            if DIAGNOSTIC_FNS[FISHER_EXACT_TEST_P](seen, means, 0 * means) > AXS_LEVEL:
                return False
        return True

    def model_best_point(self, *args: Any, **kwargs: Any) -> tuple[Arm, TModelPredictArm] | None:
        """Ax can report only an arm that is in a trial."""
        return best_reported(self.snapshot)


def best_reported(snapshot: Snapshot) -> tuple[Arm, TModelPredictArm] | None:
    """The best of the arms that have a result, with its means and their covariance."""
    with suppress(AxError):  # Ax also builds an adapter when it saves, which must not fail.
        decision, arms = decide(snapshot), snapshot.arms
        reported = set(snapshot.data.df["arm_name"])
        for best in (arm for arm in decision.ranking.tolist() if arms.names[arm] in reported):
            found = decision.predictions()
            means = {name: float(mean[best]) for name, (mean, _) in found.items()}
            errors = {a: {b: float(found[a][1][best]) * (a == b) for b in found} for a in found}
            return arms.ax_arm(best, snapshot.experiment), (means, errors)
    return None


class _Means(Model):
    """Some metrics' means, at positions in the cube; a choice is given by its rank."""

    def __init__(self, surfaces: Sequence[Surface], counts: Tensor) -> None:
        super().__init__()
        self.surfaces = surfaces
        self.counts = torch.nn.Parameter(counts, requires_grad=False)  # Ax reads its device.

    @property
    def num_outputs(self) -> int:
        return len(self.surfaces)

    def posterior(self, X: Tensor, *args: Any, **kwargs: Any) -> GPyTorchPosterior:
        """Ax takes one metric at a time, and only its mean."""
        (surface,) = self.surfaces
        points = X.double().where(self.counts == 0, (X + 0.5) / self.counts.clamp_min(1))
        mean = surface.means(points.flatten(0, -2)).view(X.shape[:-1])
        return GPyTorchPosterior(
            MultivariateNormal(mean, DiagLinearOperator(torch.ones_like(mean)))
        )

    def subset_output(self, idcs: list[int]) -> "_Means":
        return _Means([self.surfaces[number] for number in idcs], self.counts.data)


class SurfaceGenerator(PosteriorGenerator, BoTorchGenerator):
    """What Ax's sensitivity analysis reads of a generator: the space, and a model of the means."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot, self.cube = snapshot, Cube(snapshot.arms.space)
        self.counts = [len(getattr(axis, "values", ())) for axis in self.cube.axes]

    @property
    def search_space_digest(self) -> SearchSpaceDigest:
        choices, is_level = np.array(self.counts) > 0, self.cube.is_level
        return SearchSpaceDigest(
            feature_names=[axis.name for axis in self.cube.axes],
            bounds=[(0.0, max(1.0, count - 1.0)) for count in self.counts],
            ordinal_features=np.flatnonzero(choices & ~is_level).tolist(),
            categorical_features=np.flatnonzero(is_level).tolist(),
        )

    @property
    def surrogate(self) -> Any:
        snapshot = self.snapshot
        learned = (n for n in snapshot.experiment.metrics if n not in snapshot.known_metrics)
        evidence = {name: evidence_of(snapshot, target_of(name)) for name in learned}
        surfaces = {name: surface_of(each)[0] for name, each in evidence.items() if each.exists}
        model = _Means([*surfaces.values()], torch.tensor(self.counts, dtype=torch.float64))
        return SimpleNamespace(outcomes=[*surfaces], model=model)


class SurfaceAdapter(BatchAdapter, TorchAdapter):  # type: ignore[misc]
    """The same as a `TorchAdapter`, of which Ax asks the best arm, the frontier and its plots."""

    def _generator_for(self, snapshot: Snapshot) -> Generator:
        return SurfaceGenerator(snapshot)

    def infer_objective_thresholds(self, *args: Any, **kwargs: Any) -> list:
        """Without stated thresholds, the whole frontier is of interest."""
        return []


def adapter_for(snapshot: Snapshot) -> BatchAdapter:
    """The adapter through which Ax's own verbs give the decision's best arm.

    Ax asks a `TorchAdapter` for it only if that passes a test of fit, and otherwise takes the best
    raw mean of any one trial. With another adapter, it reads a note on the latest trial.
    """
    config = snapshot.experiment.optimization_config
    if config is not None and config.is_moo_problem:
        return SurfaceAdapter(snapshot)
    if config is not None and snapshot.arms.is_searched:
        adapter = SurfaceAdapter(snapshot)
        if adapter.passes_axs_check():
            return adapter
    plain = BatchAdapter(snapshot)
    # Units that come by hand come through `BatchClient`, which needs no note.
    if config is not None and not (snapshot.batches and snapshot.experiment.runner is None):
        runs = (run for trial in reversed(snapshot.trials) for run in trial.generator_runs)
        if (latest := next(runs, None)) is not None:
            note_best_arm(latest, plain.model_best_point())
    return plain
