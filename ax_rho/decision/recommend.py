"""The decision as tables: the best arms for everyone, and the arm for each person."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from ax.api.types import TOutcome, TParameterization
from torch import Tensor

from ax_rho.data.people import People, PeopleReader, in_clusters
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.frames import UNIT_ID, select
from ax_rho.data.tables.ids import keys_of, mix
from ax_rho.decision.best_within import greedy
from ax_rho.decision.decision import Decision, decide, predictions, required
from ax_rho.decision.person_means import person_means
from ax_rho.linalg import block_rows
from ax_rho.models.belief import Belief, LinearBelief, under_arm

Wider = tuple[Encoding, Belief]


def best_arms_table(snapshot: Snapshot, k: int | None) -> pd.DataFrame:
    """See `BatchClient.get_best_arms`."""
    decision, sign = decide(snapshot), snapshot.goals.reporting_sign
    decision.warn_if_unshown(decision.best_arm)
    best = decision.ranking[: k or snapshot.settings.best_k].numpy()
    mean, variance = decision.means.reported.numpy()[best], decision.means.variance.numpy()[best]
    table = snapshot.arms.table.take(best).reset_index(drop=True)
    return table.assign(mean=sign * mean, sem=abs(sign) * variance**0.5)


def best_parameterization(snapshot: Snapshot) -> tuple[TParameterization, TOutcome, int, str]:
    """See `BatchClient.get_best_parameterization`."""
    decision = decide(snapshot)
    decision.warn_if_unshown(best := decision.best_arm)
    return parameterization(snapshot, best)


def parameterization(snapshot: Snapshot, arm: int) -> tuple[TParameterization, TOutcome, int, str]:
    """An arm as Ax gives its best: parameters, each metric's mean and sem, last trial and name."""
    name, found = snapshot.arms.names[arm], predictions(snapshot)
    outcome = {m: (float(mean[arm]), float(var[arm]) ** 0.5) for m, (mean, var) in found.items()}
    trial = max((t.index for t in snapshot.trials if name in t.arms_by_name), default=-1)
    return dict(snapshot.arms.parameters[arm]), outcome, trial, name


def recommend(snapshot: Snapshot, people: pd.DataFrame) -> pd.DataFrame:
    """See `BatchClient.recommend`."""
    decision, columns = decide(snapshot), [*snapshot.features, *snapshot.rule_columns]
    frame = select(people, columns, "The people table", id_columns(snapshot))
    table = recommendations(decision, frame, with_new_labels(snapshot, frame))
    if decision.guardrails and len(arms := table["arm_name"].unique()) == 1:
        arm = snapshot.arms.names.index(arms[0])
        decision.warn_if_unshown(arm, PeopleReader.of(snapshot).read(frame))
    return table


def with_new_labels(snapshot: Snapshot, frame: pd.DataFrame) -> Wider | None:
    """The fit with columns for labels that only `frame` has, which add doubt but move no choice."""
    view = snapshot.covering(frame)
    if view.encoding.width == snapshot.encoding.width:
        return None
    return view.encoding, person_means(view, view.goals.objective)


def id_columns(snapshot: Snapshot) -> list[str]:
    """The columns that say who shares an arm, of which the first that a table has is used."""
    return [*filter(None, [snapshot.settings.cluster]), UNIT_ID]


def recommendations(decision: Decision, frame: pd.DataFrame, wider: Wider | None) -> pd.DataFrame:
    """The decision for a checked table of people. `wider` is from `with_new_labels`."""
    snapshot = decision.snapshot
    people, sign = PeopleReader.of(snapshot).read(frame), snapshot.goals.reporting_sign
    arm, mean, variance = _choices(decision, people, frame)
    if wider is not None:
        columns = wider[0].design(frame).to(people.design)
        if (new := columns[:, people.design.shape[1] :].any(1)).any():
            variance[new] = under_arm(wider[1], columns[new], arm[new])[1]
    table = snapshot.arms.table.take(arm.cpu().numpy()).set_axis(frame.index)
    if UNIT_ID in frame:
        table.insert(0, UNIT_ID, frame[UNIT_ID].array)
    return table.assign(
        mean=sign * mean.cpu().numpy(), sem=abs(sign) * variance.cpu().numpy() ** 0.5
    )


def _choices(decision: Decision, people: People, frame: pd.DataFrame) -> tuple[Tensor, ...]:
    """Each person's arm, and their mean and its variance under it."""
    snapshot, fitted = decision.snapshot, decision.belief
    one_by_one = not snapshot.goals.constraints and snapshot.settings.cluster not in frame
    has_basis = isinstance(fitted, LinearBelief) and fitted.basis is not None
    if decision.is_personal and one_by_one and has_basis and len(people):
        assert isinstance(fitted, LinearBelief)
        found = (_in_basis(fitted, some) for some in people.blocks(block_rows(people.size.device)))
        return tuple(map(torch.cat, zip(*found, strict=True)))
    arm = _choose_for_table(decision, people, frame) if len(people) else people.size.long()
    if snapshot.encoding.width > 1:
        return arm, *under_arm(fitted, people.design, arm)
    means = decision.means
    return arm, means.reported.to(people.design)[arm], means.variance.to(people.design)[arm]


def _in_basis(fitted: LinearBelief, people: People) -> tuple[Tensor, ...]:
    """`_choices` where a basis is dear, and so worked out once for the choice and its error."""
    columns, plain = fitted.columns(people.design), replace(fitted, basis=None)
    arm = greedy(plain.predict(columns), people)
    return arm, *under_arm(plain, columns, arm)


def _choose_for_table(decision: Decision, people: People, frame: pd.DataFrame) -> Tensor:
    """A cluster gets the one arm that is best for its people together."""
    snapshot = decision.snapshot

    def order(keys: np.ndarray) -> Tensor:
        return torch.from_numpy(np.argsort(mix(keys, snapshot.salt("people"))))

    if (column := snapshot.settings.cluster) is None or column not in frame:
        shuffled = snapshot.goals.constraints and UNIT_ID in frame
        keys = keys_of(frame[UNIT_ID]) if shuffled else None
        return required(decision.choose(people, None if keys is None else order(keys)))
    rows, member, keys = in_clusters(people, frame, column)
    values = decision.value_of(people.design)
    totals = values.new_zeros(len(rows), values.shape[1]).index_add_(0, member, values)
    return required(decision.choose(rows, order(keys), totals / rows.size[:, None]))[member]
