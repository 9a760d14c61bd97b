"""What the model expects of each person: each arm's effect, or the whole belief for BoTorch."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from ax.exceptions.core import DataRequiredError
from torch import Tensor

from ax_rho.analysis.effects import objective_as_stated
from ax_rho.analysis.wording import arm_columns
from ax_rho.batch.partitioned.survey import survey
from ax_rho.batch.partitioned.table import Table
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target, target_of
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID, select
from ax_rho.data.tables.memory import explaining_lack_of_memory, require_table
from ax_rho.data.workers import is_dask
from ax_rho.decision.decision import require_evidence
from ax_rho.decision.person_means import InRatios, person_means
from ax_rho.errors import InputError
from ax_rho.inference.layouts import by_arm
from ax_rho.models.as_botorch import ArmModel
from ax_rho.models.belief import Belief, LinearBelief
from ax_rho.models.fitting import linear_belief

# Another model's errors come from this many draws, which leaves them about 2% uncertain.
N_DRAWS = 1024
# Joint draws can cost the cube of their points, so only this many are drawn together.
POINTS_AT_ONCE = 256
FEWER = "There is a row for each person and arm. Pass fewer people, or a Dask table in small parts."


def person_effects(
    snapshot: Snapshot, people: Any, metric: str | None, reference: ArmSelector | None
) -> Any:
    """See `BatchClient.predict_effects`."""
    base = by_arm(snapshot, reference).pools.reference
    target, factor = _target(snapshot, metric)
    reading = snapshot.features, "The people table", [UNIT_ID]
    table = Table.of(people, *reading) if is_dask(people) else None
    outline = select(people, *reading) if table is None else survey(snapshot, table).outline
    fitted, encoding = person_means(snapshot, target), snapshot.encoding
    seed = snapshot.salt("effects")
    # Labels that the experiment never saw move no prediction, as in `recommend`, but add doubt.
    view, device = snapshot.covering(outline), snapshot.settings.device
    wider = view.encoding if view.encoding.width > encoding.width else None
    wider_fit = fitted if wider is None else person_means(view, target)
    shown = snapshot.arms.live & (torch.arange(len(snapshot.arms)) != base)
    arms = arm_columns(snapshot, ["effect", "sem"])[shown.numpy()]

    def effects(frame: pd.DataFrame) -> pd.DataFrame:
        # Beside the arm's own columns, a row has its index, its id, the effect and its error.
        require_table(len(frame) * len(arms), arms.shape[1] + 4, FEWER)
        design = encoding.design(frame).to(device)
        effect = variance = design.new_zeros(0, len(shown))
        if len(frame):
            means = fitted.predict(design)
            effect, variance = means - means[:, base, None], _variance(fitted, design, base, seed)
        if wider is not None:
            columns = wider.design(frame).to(design)
            if (new := columns[:, design.shape[1] :].any(1)).any():
                variance[new] = _variance(wider_fit, columns[new], base, seed)
        rows = arms.take(np.tile(np.arange(len(arms)), len(frame)))
        rows = rows.set_axis(frame.index.repeat(len(arms)))
        if UNIT_ID in frame:
            rows.insert(0, UNIT_ID, frame[UNIT_ID].array.repeat(len(arms)))
        size, sem = (x.cpu()[:, shown].flatten().numpy() for x in (effect, variance.sqrt()))
        return rows.assign(effect=factor * size, sem=abs(factor) * sem)

    with explaining_lack_of_memory(FEWER):
        return effects(outline) if table is None else table.lazily(effects)


def arm_model(snapshot: Snapshot, metric: str | None) -> ArmModel:
    """See `BatchClient.get_model`."""
    if metric is None:
        snapshot.goals.require_one()
    target = snapshot.goals.objective if metric is None else _observed(snapshot, metric)
    beliefs = person_means(snapshot, target), linear_belief(evidence_of(snapshot, target))
    return ArmModel(*beliefs, snapshot.encoding, snapshot.arms.names)


def _observed(snapshot: Snapshot, metric: str) -> Target:
    observed = [name for name in snapshot.experiment.metrics if name not in snapshot.known_metrics]
    if metric not in observed:
        raise InputError(f"metric {metric!r} is not one of those that are observed, {observed}.")
    return target_of(metric)


def _target(snapshot: Snapshot, metric: str | None) -> tuple[Target, float]:
    """What to fit, and the factor that turns it into the metric as the user named it."""
    if metric is None or (
        not snapshot.goals.several and metric == objective_as_stated(snapshot)[0]
    ):
        require_evidence(snapshot)
        return snapshot.goals.objective, snapshot.goals.reporting_sign
    if not evidence_of(snapshot, _observed(snapshot, metric)).exists:
        raise DataRequiredError(f"No outcome of {metric!r} counts yet.")
    return target_of(metric), 1.0


def _variance(fitted: Belief, design: Tensor, base: int, seed: int) -> Tensor:
    """(n_people, n_arms) of each arm's difference from `base`. What the two share cancels."""
    if isinstance(fitted, InRatios):
        # var(s z - t w) = s t var(z - w) + (s - t) (s var(z) - t var(w))
        s, apart = fitted.stretch(design), _variance(fitted.linear, design, base, seed)
        t, own = s[:, base, None], s * fitted.linear.variance(design)
        return (s * t * apart + (s - t) * (own - own[:, base, None])).clamp(min=0)
    if isinstance(fitted, LinearBelief):
        own, shared = fitted.posterior.own, fitted.posterior.shared
        apart = torch.cat([shared - shared[base], own[base].expand_as(own)], -1)
        return replace(fitted, posterior=replace(fitted.posterior, shared=apart)).variance(design)
    generator, n_arms = torch.Generator().manual_seed(seed), fitted.predict(design[:1]).shape[1]
    blocks = design.split(max(1, POINTS_AT_ONCE // n_arms))
    draws = (fitted.draw(rows, N_DRAWS, generator) for rows in blocks)
    return torch.cat([(drawn - drawn[..., base, None]).var(0) for drawn in draws])
