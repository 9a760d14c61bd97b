"""Each arm's mean and its difference from a reference arm, as tables."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch

from ax_rho.analysis.stopping import recommendable
from ax_rho.analysis.wording import OK, arm_columns, notes, statuses
from ax_rho.core.inference.estimator import Estimates, differences_from, estimate_in_parts
from ax_rho.core.inference.intervals import interval
from ax_rho.core.inference.scores import Scores, score_arms
from ax_rho.core.inference.winner import correct_for_selection, pick_winner
from ax_rho.errors import InputError
from ax_rho.estimation.logged import LoggedUnits, map_blocks, observed_metrics
from ax_rho.estimation.working_model import WorkingModel
from ax_rho.experiment.goals import Target, target_of
from ax_rho.experiment.settings import ArmSelector
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.tables.frames import levels, select

MAX_GROUPS = 100
NO_OUTCOMES = "No batch of units has an outcome yet, so there is nothing to estimate."

Key = tuple[str, str | None]  # a metric and a group


def objective_as_stated(snapshot: Snapshot) -> tuple[str, Target, float]:
    """The objective's name, its weights as reported, and +1 or -1 for which way is better."""
    objective = snapshot.goals.objective
    if len(objective) == 1:
        ((name, weight),) = objective
        return name, target_of(name), float(np.sign(weight))
    config = snapshot.experiment.optimization_config
    assert config is not None
    return config.objective.expression, objective, 1.0


def effects_table(
    snapshot: Snapshot,
    *,
    metrics: Sequence[str] | None = None,
    reference: ArmSelector | None = None,
    by: str | None = None,
    level: float = 0.95,
    always_valid: bool = False,
) -> pd.DataFrame:
    """See `BatchClient.estimate_effects`."""
    require_level(level)
    targets = _targets(snapshot, metrics)
    baseline = _reference(snapshot, reference)
    found = _estimate(snapshot, targets, baseline, by)
    tables = []
    for name, group in sorted(found, key=lambda key: (list(targets).index(key[0]), key[1] or "")):
        estimates = found[name, group]
        columns = torch.stack(
            [estimates.value, *interval(estimates, level, always_valid=always_valid)]
        )
        table = _table(snapshot, estimates, name, targets[name], baseline, columns.numpy())
        if by is not None:
            column = f"{by}_group" if by in table else by
            table.insert(table.columns.get_loc("metric_name"), column, group or None)
        tables.append(table[snapshot.arms.live.numpy() | (table["n_units"] > 0)])
    return pd.concat(tables, ignore_index=True)


def winner_row(
    snapshot: Snapshot, *, reference: ArmSelector | None = None, level: float = 0.95
) -> pd.Series:
    """See `BatchClient.estimate_winner`."""
    require_level(level)
    name, target, sign = objective_as_stated(snapshot)
    baseline, n_arms = _reference(snapshot, reference), len(snapshot.arms)
    estimates = _estimate(snapshot, {name: target}, baseline, None)[name, None]
    candidates = estimates.trusted[:n_arms] & recommendable(snapshot)
    if not candidates.any():
        raise InputError("No arm has enough data for an interval yet, so there is no winner.")
    winner = pick_winner(estimates, candidates, sign)
    columns = torch.full((3, 2 * n_arms), torch.nan, dtype=torch.float64)
    for position in (winner, winner + n_arms):
        if estimates.trusted[position]:
            corrected = correct_for_selection(estimates, candidates, position, level, sign)
            columns[:, position] = torch.stack(corrected)
    return _table(snapshot, estimates, name, target, baseline, columns.numpy()).iloc[int(winner)]


def require_level(level: float) -> None:
    if not 0.5 <= level < 1:
        raise InputError(f"level is {level}; it must be at least 0.5 and below 1, such as 0.95.")


def _targets(snapshot: Snapshot, metrics: Sequence[str] | None) -> dict[str, Target]:
    name, objective, _ = objective_as_stated(snapshot)
    observed = {metric: target_of(metric) for metric in observed_metrics(snapshot)}
    if not observed:
        raise InputError(NO_OUTCOMES)
    available = {name: objective} | observed
    wanted = [metrics] if isinstance(metrics, str) else metrics or list(available)
    if unknown := [metric for metric in wanted if metric not in available]:
        raise InputError(f"{unknown[0]!r} has no unit outcomes; these have: {list(observed)}.")
    return {metric: available[metric] for metric in wanted}


def one_arm(snapshot: Snapshot, selector: ArmSelector) -> int:
    matches = snapshot.arms.select(selector).nonzero()[:, 0]
    if len(matches) > 1:
        raise InputError(f"{selector!r} matches {len(matches)} arms; name one.")
    return int(matches)


def _reference(snapshot: Snapshot, reference: ArmSelector | None) -> int:
    return (snapshot.arms.status_quo or 0) if reference is None else one_arm(snapshot, reference)


def _estimate(
    snapshot: Snapshot,
    targets: dict[str, Target],
    reference: int,
    by: str | None,
) -> dict[Key, Estimates]:
    models = {name: WorkingModel(snapshot, target) for name, target in targets.items()}
    groups: set[str | None] = set()

    def scored(blocks: Iterator[LoggedUnits]) -> Iterator[tuple[Key, int, Scores]]:
        for block in blocks:
            for group, rows in _split(block, by):
                groups.add(group)
                if len(groups) > MAX_GROUPS:
                    raise InputError(f"{by!r} has over {MAX_GROUPS} values; group them first.")
                for name, model in models.items():
                    if model.covers(rows):
                        yield (name, group), rows.trial_index, score_arms(model.logged(rows))

    def each_part(total: Callable) -> list:
        return map_blocks(snapshot, list(targets.values()), lambda blocks: total(scored(blocks)))

    if not (found := estimate_in_parts(each_part, differences_from(reference, len(snapshot.arms)))):
        raise InputError(NO_OUTCOMES)
    return found


def _split(block: LoggedUnits, by: str | None) -> Iterator[tuple[str | None, LoggedUnits]]:
    if by is None:
        yield None, block
        return
    column = select(block.units, [], "units", [by])
    if by not in column:
        raise InputError(
            f"Trial {block.trial_index} stored the columns {list(block.units)}, and not {by!r}. "
            "Columns are stored with get_next_batch(units, keep=[...])."
        )
    codes, labels = levels(column[by].reindex(block.units.index), MAX_GROUPS)
    for code, label in enumerate(labels):
        yield label, block.take(np.flatnonzero(codes == code))


def _table(
    snapshot: Snapshot,
    estimates: Estimates,
    name: str,
    target: Target,
    reference: int,
    columns: np.ndarray,
) -> pd.DataFrame:
    """`columns` is (3, n_targets): the values and their intervals' ends."""
    means, differences = np.split(columns, 2, axis=1)
    sums = estimates.cells.sums
    if not sums.not_binary.any():
        means, differences = means.clip(0, 1), differences.clip(-1, 1)
    status = np.array(statuses(estimates), dtype=object)
    if status[reference] != OK:
        status[status == OK] = f"no difference: the reference arm was {status[reference]}"
    results = pd.DataFrame(
        {
            "metric_name": name,
            **dict(zip(["mean", "ci_low", "ci_high"], means, strict=True)),
            "reference_arm_name": snapshot.arms.names[reference],
            **dict(
                zip(["difference", "difference_low", "difference_high"], differences, strict=True)
            ),
            "n_units": sums.matched.sum(0).long().numpy(),
            "effective_units": estimates.effective_units[: len(status)].numpy(),
            "status": status.astype(str),
            "note": notes(snapshot, estimates, target),
        }
    )
    return pd.concat([arm_columns(snapshot, results.columns), results], axis=1)
