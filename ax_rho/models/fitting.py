"""The experiment's model, fitted to any weighted sum of its metrics."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ax_rho.cache import Cache
from ax_rho.data import workers
from ax_rho.data.batches import HELD_FITS, BatchPart
from ax_rho.data.goals import Target
from ax_rho.data.observations import (
    batch_rows,
    has_unit_rows,
    learned_part,
    outcome_of,
    usable,
)
from ax_rho.data.people import PeopleReader
from ax_rho.data.population import mean_context, stated_target, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec, formula
from ax_rho.errors import InputError
from ax_rho.models.belief import Belief, LinearBelief, Observations, OutcomeModel, require_small
from ax_rho.models.default import DefaultModel
from ax_rho.models.hierarchical import Structure
from ax_rho.models.linear import LinearModel
from ax_rho.models.low_rank.model import LowRankModel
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


def model_of(snapshot: Snapshot) -> OutcomeModel:
    return chosen_model(snapshot.settings.model, snapshot.allocator)


def is_gaussian(model: OutcomeModel) -> bool:
    """Whether the model's own belief is a `LinearBelief` with a covariance for each arm."""
    return getattr(model, "gaussian", False)


def check_size(snapshot: Snapshot) -> None:
    """Refuse, before any unit is assigned, a problem that the model could not fit afterwards."""
    if is_gaussian(model_of(snapshot)):
        require_small(len(snapshot.arms), snapshot.encoding.width)


def has_evidence(snapshot: Snapshot, target: Target) -> bool:
    return has_unit_rows(snapshot, target) or bool(batch_rows(snapshot, target))


def belief(
    snapshot: Snapshot, target: Target, before: int | None = None, *, cautious: bool = False
) -> Belief:
    """The model's belief of a target, from all trials or those `before` an index."""
    fitted, scale = _fit(snapshot, target, before, cautious)
    known = known_coefficients(snapshot, target)
    if isinstance(fitted, LinearBelief):
        return fitted.adjusted(scale, known)
    return _Adjusted(fitted, scale, known)


def linear_belief(
    snapshot: Snapshot, target: Target, before: int | None = None, *, cautious: bool = False
) -> LinearBelief:
    """The same belief as plain tensors: itself if it is a `LinearBelief`, or else a summary."""
    fitted, scale = _fit(snapshot, target, before, cautious, linear=True)
    assert isinstance(fitted, LinearBelief)
    return fitted.adjusted(scale, known_coefficients(snapshot, target))


def target_context(snapshot: Snapshot, fitted: LinearBelief) -> Tensor:
    """The mean of the target population in a belief's basis."""
    mean_row = mean_context(snapshot).to(snapshot.settings.device)
    if fitted.basis is None:
        return mean_row
    people = stated_target(snapshot) or target_population(snapshot, None, costs=False)[0]
    return fitted.context(mean_row, people.design, people.size)


def observations_of(
    snapshot: Snapshot, learned: Target, before: int | None = None, *, cautious: bool = False
) -> Observations:
    """The outcomes of a sum of learned metrics. A stated prior describes the objective's only."""
    objective, weight = learned_part(snapshot, snapshot.goals.objective), None
    if learned == objective:
        weight = 1.0
    elif len(learned) == len(objective) == 1 and learned[0][0] == objective[0][0]:
        weight = objective[0][1] / learned[0][1]
    return Observations(
        batches=batch_rows(snapshot, learned, before),
        arms=snapshot.arms,
        encoding=snapshot.encoding,
        structure=structure_of(snapshot),
        prior=None if weight is None else snapshot.settings.prior,
        weight=weight,
        cautious=cautious,
        device=snapshot.settings.device,
        memory={} if weight is None else snapshot.memory(before),
        cache=snapshot.cache.get(("model", learned), None, Cache),
    )


def _fit(
    snapshot: Snapshot, target: Target, before: int | None, cautious: bool, *, linear: bool = False
) -> tuple[Belief, float]:
    """The fit to a target's learned part, and the multiple of it that the target holds."""
    learned, scale = learned_part(snapshot, target), 1.0
    if len(learned) == 1:  # A metric and its multiples share one fit.
        ((metric, scale),) = learned
        learned = ((metric, 1.0),)
    seen = observations_of(snapshot, learned, before, cautious=cautious)
    # The warm start is part of the key, so that a reloaded experiment gives the same answer.
    warm = [b.index for b in snapshot.batches if b.stored["memory"]] if seen.memory else None
    key = seen.versions, warm, warm and before, seen.weight, seen.encoding, _structure_key(snapshot)
    held, name = snapshot.cache.peek(HELD_FITS, None), (learned, cautious, key)

    def fit() -> Belief:
        found = next((belief for other, belief in held or () if other == name), None)
        if found is None:
            found = model_of(snapshot).fit(seen, snapshot.generator("belief"))
            if held is not None:
                held.append((name, found))
        return found

    fitted = seen.cache.get(("belief", cautious), key, fit)
    if linear and not isinstance(fitted, LinearBelief):
        exact, generator = fitted, snapshot.generator("summary")
        fitted = seen.cache.get(
            ("summary", cautious), key, lambda: summarised(exact, seen, generator)
        )
    return fitted, scale


def _structure_key(snapshot: Snapshot) -> tuple:
    arms, catalogue = snapshot.arms, snapshot.properties.get("catalogue")
    columns = snapshot.settings.formula and snapshot.encoding.columns
    described = repr(arms.space), catalogue, snapshot.known_metrics
    return snapshot.strategy, arms.parameters, described, columns


def structure_of(snapshot: Snapshot) -> Structure:
    """The model's terms: a kernel over the arms, or the user's formula."""

    def build() -> Structure:
        if (text := snapshot.settings.formula) is None:
            return kernel_structure(snapshot.arms, snapshot.known_metrics)
        return formula_structure(formula.parse(text), snapshot.arms, snapshot.encoding)

    return snapshot.cache.get("structure", _structure_key(snapshot), build)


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


def known_coefficients(snapshot: Snapshot, target: Target) -> Tensor:
    """The known metrics' part of a target, as coefficients (n_arms, n_columns) on the design."""
    reader, encoding = PeopleReader.of(snapshot), snapshot.encoding
    coefficients = torch.zeros(len(snapshot.arms), encoding.width, dtype=torch.float64)
    for metric, weight in target:
        if metric not in snapshot.known_metrics:
            continue
        coefficients[:, 0] += weight * reader.arm_values[metric]
        for column, factor in reader.unit_values[metric]:
            if (column,) not in snapshot.unit_terms:
                raise InputError(
                    f"{metric!r} is summed with learned metrics and varies with the column "
                    f"{column!r}; add that column to `features`."
                )
            if (found := encoding.exact_column(column)) is not None:
                position, origin, scale = found
                coefficients[:, 0] += weight * origin * factor
                coefficients[:, position] += weight * scale * factor
    return coefficients


def pending_gram(snapshot: Snapshot, fitted: LinearBelief) -> Tensor | None:
    """Gram matrices (n_arms, p, p) of the units in running batches that have no outcome yet."""
    target = learned_part(snapshot, snapshot.goals.objective)
    n_arms = len(snapshot.arms)

    def waiting(part: BatchPart) -> Tensor:
        used = usable(snapshot, running[part.slot[0]], part)
        rows = torch.from_numpy(np.isnan(outcome_of(part, target)) & used)
        design, arm = part.design(snapshot.encoding)[rows], part.arm[rows]
        return summarise(design, arm, 0 * design[:, 0], n_arms, basis=fitted.basis).gram

    running = {r.index: r for r in snapshot.batches if not r.trial.status.is_terminal}
    layout = snapshot.encoding, n_arms, codec.dumps(fitted.basis) if running else None
    keys = {index: (batch.version, target, layout) for index, batch in running.items()}
    parts = [part for batch in running.values() for part in batch.parts]
    grams = workers.by_part("pending", parts, lambda part: keys[part.slot[0]], waiting)
    return sum(grams[1:], grams[0]).to(snapshot.settings.device) if grams else None
