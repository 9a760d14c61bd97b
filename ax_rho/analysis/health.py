"""Checks that an experiment ran as planned. Each gives a table, a status and a sentence."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from ax.analysis.healthcheck.healthcheck_analysis import HealthcheckStatus
from scipy import stats

from ax_rho.analysis.effects import NoOutcomes, objective_as_stated
from ax_rho.analysis.winner import objective_estimates, winner_of
from ax_rho.analysis.wording import arm_labels, format_number, labelled
from ax_rho.data.evidence import evidence_of
from ax_rho.data.snapshot import Snapshot
from ax_rho.inference.balance import balance
from ax_rho.inference.estimator import MIN_EFFECTIVE_UNITS
from ax_rho.inference.model_check import model_check
from ax_rho.inference.tally import tally
from ax_rho.inference.two_way import ratio
from ax_rho.models.fitting import linear_belief, target_context

# The chance that a sound experiment fails a check, over all of its arms and batches.
FALSE_ALARM = 0.001
# Above this share missing from finished batches, results rest on why they are missing.
NOTABLE_MISSING = 0.05
# In standard deviations; the usual limit for imbalance that regression can still mend.
NOTABLE_SHIFT = 0.25
NOTABLE_TINY_SHARE = 0.5


@dataclass(frozen=True)
class Finding:
    table: pd.DataFrame
    status: HealthcheckStatus
    message: str


def by_batch_and_arm(snapshot: Snapshot, **columns: np.ndarray) -> pd.DataFrame:
    """A long table from (n_batches, n_arms) columns."""
    n_batches, n_arms = len(snapshot.batches), len(snapshot.arms)
    return pd.DataFrame(
        {
            "trial_index": np.repeat([batch.index for batch in snapshot.batches], n_arms),
            "arm_name": snapshot.arms.names * n_batches,
            "arm": labelled(snapshot, np.tile(range(n_arms), n_batches)),
            **{name: values.ravel() for name, values in columns.items()},
        }
    )


def _binomial_p(count: np.ndarray, total: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Two-sided. Conservative where units' chances differ, or counts were balanced by the draw."""
    size = np.ceil(total)
    chance = np.clip(expected / np.maximum(size, 1), 0, 1)
    below = stats.binom.cdf(np.ceil(count), size, chance)
    return np.minimum(1, 2 * np.minimum(below, stats.binom.sf(np.floor(count) - 1, size, chance)))


def _surprise(
    snapshot: Snapshot, count: np.ndarray, total: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """P-values (n_batches, n_arms): of the batch, or of the arm over all batches if smaller."""
    totals = tally(snapshot)
    # A cluster is one draw, however many units it has.
    cluster_size = (totals.companions / totals.assigned.sum(-1)).numpy()[:, None]
    scaled = [values / cluster_size for values in np.broadcast_arrays(count, total, expected)]
    return np.minimum(_binomial_p(*scaled), _binomial_p(*(values.sum(0) for values in scaled)))


def _is_alarming(p_values: pd.Series) -> bool:
    return bool(p_values.min() * 2 * len(p_values) < FALSE_ALARM)


def traffic(snapshot: Snapshot) -> Finding:
    """Units that came back with an outcome, against what their probabilities would give."""
    totals = tally(snapshot)
    reported, planned = totals.reported.numpy(), totals.planned_reported.numpy()
    p_value = _surprise(snapshot, reported, reported.sum(1, keepdims=True), planned)
    table = by_batch_and_arm(
        snapshot, planned=planned, delivered=reported.astype(int), p_value=p_value
    )
    table = table[table["planned"] > 0].sort_values("p_value", kind="stable", ignore_index=True)
    if doubts := [words for batch in snapshot.batches for words in batch.warnings]:
        return Finding(table, HealthcheckStatus.FAIL, doubts[0])
    if table.empty:
        return Finding(table, HealthcheckStatus.INFO, "No outcome has come back yet.")
    if not _is_alarming(table["p_value"]):
        return Finding(table, HealthcheckStatus.PASS, "Outcomes came back in the planned shares.")
    rows = table[table["arm"] == table["arm"].iloc[0]]
    return Finding(
        table,
        HealthcheckStatus.FAIL,
        f"Arm {rows['arm'].iloc[0]} has {rows['delivered'].sum():,} outcomes where the plan gives "
        f"{rows['planned'].sum():,.0f}. Check delivery and logging before trusting any result.",
    )


def missing_outcomes(snapshot: Snapshot) -> Finding:
    """Whether some arms lack more outcomes than others in the same batch."""
    totals, metrics = tally(snapshot), snapshot.metrics
    if not metrics:
        return Finding(pd.DataFrame(), HealthcheckStatus.INFO, "No outcome has come back yet.")
    assigned = (totals.assigned * (totals.open_to > 0)).numpy()
    tables = []
    for metric, missing in zip(metrics, totals.missing.numpy().swapaxes(0, 1), strict=True):
        share = missing.sum(1, keepdims=True) / assigned.sum(1, keepdims=True).clip(1)
        table = by_batch_and_arm(
            snapshot,
            assigned=assigned.astype(int),
            missing=missing.astype(int),
            p_value=_surprise(snapshot, missing, assigned, share * assigned),
        )
        table.insert(0, "metric_name", metric)
        tables.append(table[table["assigned"] > 0])
    table = pd.concat(tables).sort_values("p_value", kind="stable", ignore_index=True)
    if _is_alarming(table["p_value"]):
        worst = table.loc[table["p_value"] == table["p_value"].min()].iloc[0]
        return Finding(
            table,
            HealthcheckStatus.FAIL,
            f"{snapshot.shown(worst.metric_name)} is missing at a different rate for arm "
            f"{worst.arm} than for the others, which can bias every comparison.",
        )
    finished = [batch.index for batch in snapshot.batches if batch.trial.status.is_completed]
    closed = table[
        table["trial_index"].isin(finished) & table["metric_name"].isin(snapshot.goals.required)
    ]
    if (share := closed["missing"].sum() / max(1, closed["assigned"].sum())) > NOTABLE_MISSING:
        message = f"{share:.0%} of finished batches' outcomes are missing, evenly across arms."
        return Finding(table, HealthcheckStatus.WARNING, f"{message} Results are for the rest.")
    return Finding(table, HealthcheckStatus.PASS, "No arm lacks more outcomes than the others.")


def arms_alike(snapshot: Snapshot) -> Finding:
    """Each arm's people against the rest, in every stored column, given their probabilities."""
    found = balance(snapshot)
    if not found.labels:
        return Finding(pd.DataFrame(), HealthcheckStatus.INFO, "Needs features or stored columns.")
    arm = np.repeat(range(len(snapshot.arms)), len(found.labels))
    table = pd.DataFrame(
        {
            "arm_name": np.array(snapshot.arms.names)[arm],
            "arm": labelled(snapshot, arm),
            "feature": found.labels * len(snapshot.arms),
            "difference_in_sd": found.difference.flatten().numpy(),
            "p_adjusted": found.p_value.flatten().numpy(),
        }
    )
    is_unlike = table["p_adjusted"].to_numpy() < FALSE_ALARM
    is_fault = is_unlike & np.tile(found.is_before, len(snapshot.arms))
    order = np.lexsort((-table["difference_in_sd"].abs(), table["p_adjusted"], ~is_fault))
    worst = (table := table.iloc[order].reset_index(drop=True)).iloc[0]
    if not is_unlike.any():
        return Finding(
            table, HealthcheckStatus.PASS, "The arms' people are as alike as chance allows."
        )
    seen = (
        f"The people on arm {worst.arm} differ from the rest in "
        f"{snapshot.shown(worst.feature)}, by {worst.difference_in_sd:+.2f} standard deviations, "
        "more than the logged probabilities explain."
    )
    advice = "how arms were drawn, and who stayed, before trusting any result."
    if is_fault.any():
        return Finding(table, HealthcheckStatus.FAIL, f"{seen} Check {advice}")
    return Finding(
        table,
        HealthcheckStatus.WARNING,
        f"{seen} That is harmless if the arm caused it. If it was known beforehand, check {advice}",
    )


def population_drift(snapshot: Snapshot) -> Finding:
    """Each batch's mean of each feature column, against that of the batches before it."""
    totals = tally(snapshot)
    design = totals.design.numpy()
    if len(design) < 2 or design.shape[-1] == 1:
        return Finding(pd.DataFrame(), HealthcheckStatus.INFO, "Needs two batches with features.")
    now, before = design[1:], design.cumsum(0)[:-1]
    n_now, n_before = now[:, 0, :1], before[:, 0, :1]
    mean, square = ((now + before)[..., 1:] / (n_now + n_before)[..., None]).swapaxes(0, 1)
    # A constant column has no spread, and its difference is rounding error.
    sd = np.sqrt(np.maximum(square - mean**2, 1e-12 * square + 1e-300))
    shift = (now[:, 0, 1:] / n_now - before[:, 0, 1:] / n_before) / sd
    cluster_size = totals.companions.numpy()[1:, None] / n_now
    error = np.sqrt((1 / n_now + 1 / n_before) * cluster_size)
    table = pd.DataFrame(
        {
            "trial_index": np.repeat([r.index for r in snapshot.batches[1:]], shift.shape[1]),
            "feature": snapshot.encoding.labels[1:] * len(shift),
            "shift_in_sd": shift.ravel(),
            "p_value": 2 * stats.norm.sf(np.abs(shift / error)).ravel(),
        }
    ).sort_values("shift_in_sd", key=abs, ascending=False, ignore_index=True)
    real = table["p_value"] * len(table) < FALSE_ALARM
    shifted = table[real & (table["shift_in_sd"].abs() > NOTABLE_SHIFT)]
    if shifted.empty:
        return Finding(table, HealthcheckStatus.PASS, "The batches hold similar units.")
    worst = shifted.iloc[0]
    return Finding(
        table,
        HealthcheckStatus.WARNING,
        f"In trial {worst.trial_index}, {snapshot.shown(worst.feature)} moved by "
        f"{worst.shift_in_sd:+.2f} standard deviations. Results describe the units enrolled, and "
        "later ones may differ.",
    )


def tiny_propensities(snapshot: Snapshot) -> Finding:
    """How much each arm's probabilities let weighted estimates learn about it."""
    totals = tally(snapshot)
    table = pd.DataFrame(
        {
            "arm_name": snapshot.arms.names,
            "arm": arm_labels(snapshot),
            "assigned": totals.assigned.sum(0).long().numpy(),
            "effective_units": ratio(totals.open_to.square(), totals.inverse).sum(0).numpy(),
            "tiny_share": ratio(totals.tiny.sum(0), totals.open_to.sum(0)).numpy(),
        }
    )[(snapshot.arms.live & totals.open_to.any(0)).numpy()].sort_values(
        "effective_units", ignore_index=True
    )
    starved = table["effective_units"].round(6) < MIN_EFFECTIVE_UNITS
    starved |= table["tiny_share"] > NOTABLE_TINY_SHARE
    if not starved.any():
        return Finding(table, HealthcheckStatus.PASS, "Every arm kept a usable probability.")
    return Finding(
        table,
        HealthcheckStatus.WARNING,
        f"{starved.sum()} of {len(table)} arms, such as {table['arm'][starved].iloc[0]}, had too "
        "little chance with most units, so their intervals are wide or absent. Giving every arm "
        "a larger least share would narrow them.",
    )


def model_against_design(snapshot: Snapshot) -> Finding:
    """The model's mean for each arm, against what the logged probabilities make of it."""
    objective, sign = snapshot.goals.objective, snapshot.goals.reporting_sign
    if (found := model_check(evidence_of(snapshot, objective))) is None:
        return Finding(
            pd.DataFrame(), HealthcheckStatus.INFO, "Needs outcomes, and from 2 to 1,024 arms."
        )
    fitted = linear_belief(evidence_of(snapshot, objective))
    mean = fitted.arm_means(target_context(snapshot, fitted))[0].cpu()
    table = pd.DataFrame(
        {
            "arm_name": snapshot.arms.names,
            "arm": arm_labels(snapshot),
            "model_mean": sign * mean.numpy(),
            "corrected_mean": sign * (mean + found.shift).numpy(),
            "p_value": found.p_value,
        }
    ).take(found.shift.abs().argsort(descending=True).tolist())
    table = table.reset_index(drop=True)
    if found.p_value >= FALSE_ALARM:
        return Finding(table, HealthcheckStatus.PASS, "The model agrees with the weighted means.")
    worst = table.iloc[0]
    harm = "The winner and each person's recommendation follow your prior, and may be wrong."
    if snapshot.settings.prior is None:
        harm = "Effects and the winner allow for this; each person's recommendation may be poor."
    return Finding(
        table,
        HealthcheckStatus.WARNING,
        f"The model puts arm {worst.arm} at {format_number(worst.model_mean)}, and the logged "
        f"probabilities at {format_number(worst.corrected_mean)}. {harm}",
    )


def changing_effects(snapshot: Snapshot) -> Finding:
    """Whether the model finds that the arms' effects have moved. A new mix of people is no move."""
    try:
        run = objective_estimates(snapshot)
    except NoOutcomes:
        return Finding(pd.DataFrame(), HealthcheckStatus.INFO, "No outcome has come back yet.")
    cells, n_arms = run.cells, len(snapshot.arms)
    if len(cells.labels) < 2:
        return Finding(pd.DataFrame(), HealthcheckStatus.INFO, "Needs outcomes from two batches.")
    table = pd.DataFrame(
        {
            "trial_index": np.repeat(cells.labels, n_arms),
            "arm_name": snapshot.arms.names * len(cells.labels),
            "arm": labelled(snapshot, np.tile(range(n_arms), len(cells.labels))),
            "n_units": cells.sums.matched.long().flatten().numpy(),
            "mean": cells.value.flatten().numpy(),
            "mean_if_steady": cells.fit.fitted.flatten().numpy(),
        }
    )
    table = table[table["n_units"] > 0].reset_index(drop=True)
    if not linear_belief(evidence_of(snapshot, snapshot.goals.objective)).has_changed:
        return Finding(table, HealthcheckStatus.PASS, "The arms' effects show no sign of change.")
    winner, labels = winner_of(snapshot), arm_labels(snapshot)
    metric = snapshot.shown(objective_as_stated(snapshot)[0])
    return Finding(
        table,
        HealthcheckStatus.WARNING,
        f"The arms' effects on {metric} differ between batches. "
        f"{labels[winner.run_leader]} led over the run, and {labels[winner.arm]} leads now. "
        "Effects are averages over the run, and what comes next may differ again.",
    )


def wild_values(snapshot: Snapshot) -> Finding:
    """Features with values so far from the rest, such as -999, that they are set apart."""
    parts, encoding = snapshot.parts, snapshot.encoding
    counts = snapshot.per_part(
        "wild", lambda part: encoding.wild_counts(part.units), given=encoding, outcomes=False
    )
    total = pd.DataFrame(counts).sum().astype(int).sort_values(ascending=False, kind="stable")
    table = total.rename_axis("feature").reset_index(name="n_wild")
    table["share"] = table["n_wild"] / sum(map(len, parts))
    if not total.any():
        return Finding(table, HealthcheckStatus.PASS, "No feature has a wild value.")
    listed = ", ".join(
        f"{snapshot.shown(name)} ({count:,})" for name, count in total[total > 0].head().items()
    )
    return Finding(
        table,
        HealthcheckStatus.WARNING,
        f"Some values lie far from all the others, in {listed}. The model sets them apart. If "
        "they are codes or slips, nothing need be done; if they are real, check their units.",
    )


CHECKS = {
    "Delivered against planned traffic": traffic,
    "Missing outcomes by arm": missing_outcomes,
    "Arms alike before treatment": arms_alike,
    "Population drift": population_drift,
    "Tiny propensities": tiny_propensities,
    "Wild values": wild_values,
    "Model against design": model_against_design,
    "Effects that change": changing_effects,
}
