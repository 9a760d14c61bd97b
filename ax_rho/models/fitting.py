"""The experiment's model, fitted to any weighted sum of its metrics."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ax_rho.data.batches import BatchPart
from ax_rho.data.evidence import Evidence
from ax_rho.data.goals import Target
from ax_rho.data.log import Log
from ax_rho.data.observations import outcome_of, usable
from ax_rho.data.people import PeopleReader
from ax_rho.data.population import mean_context, stated_target, target_population
from ax_rho.data.tables import codec, formula
from ax_rho.errors import InputError
from ax_rho.models.belief import Belief, LinearBelief, Observations, OutcomeModel, require_small
from ax_rho.models.default import DefaultModel
from ax_rho.models.hierarchical import Structure
from ax_rho.models.linear import LinearModel
from ax_rho.models.low_rank.model import LowRankModel
from ax_rho.models.pairs import pair_terms
from ax_rho.models.statistics import summarise
from ax_rho.models.structure import formula_structure, kernel_structure
from ax_rho.models.summary import summarised

BUILT_IN: dict[str, OutcomeModel] = {
    "default": DefaultModel(),
    "linear": LinearModel(),
    "low_rank": LowRankModel(),
}
DEFAULT_MODEL = "default"


def chosen_model(option: Any, allocator: object) -> OutcomeModel:
    """What `model=` names; without it, the allocator's `default_model`, or else ours."""
    model = getattr(allocator, "default_model", DEFAULT_MODEL) if option is None else option
    return BUILT_IN[model] if isinstance(model, str) else model


def model_of(log: Log) -> OutcomeModel:
    return chosen_model(log.settings.model, log.allocator)


def is_gaussian(model: OutcomeModel) -> bool:
    """Whether the model's own belief is a `LinearBelief` with a covariance for each arm."""
    return getattr(model, "gaussian", False)


def check_size(log: Log) -> None:
    """Refuse, before any unit is assigned, a problem that the model could not fit afterwards."""
    pair_terms(log)
    if is_gaussian(model_of(log)):
        require_small(len(log.arms), log.encoding.width)


def belief(evidence: Evidence) -> Belief:
    """The model's belief of the evidence's target."""
    fitted, known = _fit(evidence), known_coefficients(evidence.log, evidence.target)
    if isinstance(fitted, LinearBelief):
        return fitted.adjusted(evidence.scale, known)
    return _Adjusted(fitted, evidence.scale, known)


def linear_belief(evidence: Evidence) -> LinearBelief:
    """The same belief as plain tensors: itself if it is a `LinearBelief`, or else a summary."""
    fitted = _fit(evidence)

    def summary() -> LinearBelief:
        seen = observations_of(evidence)
        return summarised(fitted, seen, evidence.log.generator("summary"))

    is_linear = isinstance(fitted, LinearBelief)
    linear: Any = fitted if is_linear else evidence.kept("summary", summary)
    return linear.adjusted(evidence.scale, known_coefficients(evidence.log, evidence.target))


def target_context(log: Log, fitted: LinearBelief) -> Tensor:
    """The mean of the target population in a belief's basis."""
    mean_row = mean_context(log).to(log.settings.device)
    if fitted.basis is None:
        return mean_row
    people = stated_target(log) or target_population(log, None, costs=False)[0]
    return fitted.context(mean_row, people.design, people.size)


def observations_of(evidence: Evidence) -> Observations:
    """What a model is given. A stated prior describes the objective only."""
    log, weight = evidence.log, evidence.objective_weight
    return Observations(
        batches=evidence.batches,
        arms=log.arms,
        encoding=log.encoding,
        structure=structure_of(log),
        prior=None if weight is None else log.settings.prior,
        weight=weight,
        device=log.settings.device,
        memory=evidence.memory,
        cache=evidence.cache,
    )


def _fit(evidence: Evidence) -> Belief:
    def fit() -> Belief:
        seen = observations_of(evidence)
        return model_of(evidence.log).fit(seen, evidence.log.generator("belief"))

    return evidence.kept("belief", fit)


def structure_of(log: Log) -> Structure:
    """The model's terms: a kernel over the arms, or the user's formula."""

    has_features = bool(log.settings.features)

    def build() -> Structure:
        if (text := log.settings.formula) is None:
            return kernel_structure(log.arms, log.known_metrics, with_traits=has_features)
        return formula_structure(formula.parse(text), log.arms, log.encoding)

    return replace(log.cache.get("structure", log.setup, build), pairs=pair_terms(log))


@dataclass(frozen=True)
class _Adjusted:
    """Any model's belief of `scale * metric + design @ known.T`."""

    fitted: Belief
    scale: float
    known: Tensor

    def predict(self, design: Tensor) -> Tensor:
        return self.scale * self.fitted.predict(design) + design @ self.known.to(design).T

    def variance(self, design: Tensor) -> Tensor:
        return self.scale**2 * self.fitted.variance(design)

    def draw(self, design: Tensor, n_draws: int, generator: torch.Generator) -> Tensor:
        drawn = self.fitted.draw(design, n_draws, generator)
        return self.scale * drawn + design @ self.known.to(design).T


def known_coefficients(log: Log, target: Target) -> Tensor:
    """The known metrics' part of a target, as coefficients (n_arms, n_columns) on the design."""
    reader, encoding = PeopleReader.of(log), log.encoding
    coefficients = torch.zeros(len(log.arms), encoding.width, dtype=torch.float64)
    for metric, weight in target:
        if metric not in log.known_metrics:
            continue
        coefficients[:, 0] += weight * reader.arm_values[metric]
        for column, factor in reader.unit_values[metric]:
            if (column,) not in log.unit_terms:
                raise InputError(
                    f"{metric!r} is summed with learned metrics and varies with the column "
                    f"{column!r}; add that column to `features`."
                )
            if (found := encoding.exact_column(column)) is not None:
                position, origin, scale = found
                coefficients[:, 0] += weight * origin * factor
                coefficients[:, position] += weight * scale * factor
    return coefficients


def pending_gram(evidence: Evidence, fitted: LinearBelief) -> Tensor | None:
    """Gram matrices (n_arms, p, p) of the units in running batches that have no outcome yet."""
    log, target, n_arms = evidence.log, evidence.learned, len(evidence.log.arms)

    def waiting(part: BatchPart) -> Tensor:
        used = usable(log, running[part.slot[0]], part)
        rows = torch.from_numpy(np.isnan(outcome_of(part, target)) & used)
        design, arm = part.design(log.encoding)[rows], part.arm[rows]
        return summarise(design, arm, 0 * design[:, 0], n_arms, basis=fitted.basis).gram

    running = {r.index: r for r in log.batches if not r.trial.status.is_terminal}
    basis = codec.dumps(fitted.basis) if running else None
    given = target, log.encoding, n_arms, basis, [b.abandoned_arms for b in running.values()]
    parts = [part for batch in running.values() for part in batch.parts]
    grams = log.per_part("pending", waiting, parts, given=given)
    return sum(grams[1:], grams[0]).to(log.settings.device) if grams else None
