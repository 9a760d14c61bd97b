"""Which features an arm's effect depends on. The model suggests them, and the log measures them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from ax_rho.analysis.effects import DIFFERENCE, Reading, measure_of, objective_as_stated, results_of
from ax_rho.analysis.summaries import SHOWN_FEATURES, feature_bands
from ax_rho.analysis.wording import arm_labels
from ax_rho.data.bands import Bands
from ax_rho.data.batches import BatchPart
from ax_rho.data.evidence import evidence_of
from ax_rho.data.headcount import sample_people
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import decide
from ax_rho.inference.pools import Pools, estimate_pools
from ax_rho.inference.tally import tally
from ax_rho.models.fitting import linear_belief

COLUMNS = ["feature", "group", "arm", *DIFFERENCE, "n_units", "p_adjusted"]
# Measuring takes a pass over the log, so a feature in which the model sees next to nothing is left.
LEAST_STRENGTH = 0.25
TOGETHER = "the other arms together"


class _Suggestion(NamedTuple):
    strength: float  # the chi-square that the model's differences between the groups would give
    bands: Bands
    arms: Tensor  # (n_arms,) those whose effect it is, taken as one
    n_tries: int  # tests that it stands for, since it was picked on the same data


def reference_arm(snapshot: Snapshot) -> int:
    return snapshot.reference


def responders_table(snapshot: Snapshot) -> pd.DataFrame:
    """An arm's `difference` from the reference in each `group` of a few features, clearest first.

    `p_adjusted` tests that a feature's groups have one effect, allowing for all that were tried.
    """
    chosen = sorted(_suggestions(snapshot), key=lambda each: -each.strength)[:SHOWN_FEATURES]
    rows = [
        row
        for each in chosen
        if each.strength > LEAST_STRENGTH
        for row in _measured(snapshot, each)
    ]
    table = pd.DataFrame(rows, columns=COLUMNS)
    return table.sort_values("p_adjusted", kind="stable", ignore_index=True)


def _suggestions(snapshot: Snapshot) -> Iterator[_Suggestion]:
    """For each feature, the arm whose effect should be seen to vary most, or all arms together."""
    people, base = sample_people(snapshot), reference_arm(snapshot)
    design = snapshot.encoding.design(people).to(snapshot.settings.device)
    means, n_units = decide(snapshot).belief.predict(design).cpu(), tally(snapshot).assigned.sum(0)
    others = snapshot.arms.live & (n_units > 0) & (torch.arange(len(n_units)) != base)
    if not (n_others := int(others.sum())):
        return
    effects = means[:, others] - means[:, base, None]
    effects = torch.cat([effects, effects.mean(1, keepdim=True)], 1)
    # The variance with which the log shows each of those effects.
    noise = n_units[others].reciprocal()
    noise = torch.cat([noise, noise.mean()[None] / n_others]) + 1 / n_units[base]
    fitted = linear_belief(evidence_of(snapshot, snapshot.goals.objective))
    noise *= float(fitted.posterior.noise_variance.mean())
    # A feature that was added on the way cannot be measured in the batches before.
    stored = set.intersection(*snapshot.per_part("columns", _columns, outcomes=False))
    features = [b for b in feature_bands(snapshot) if len(b.labels) > 1 and b.name in stored]
    for bands in features:
        group = torch.from_numpy(bands.split(people[bands.name])[0])
        size = torch.bincount(group).clamp_min(1)
        sums = effects.new_zeros(len(size), n_others + 1)
        sums.index_add_(0, group, effects - effects.mean(0))
        strength, at = ((sums.square() / size[:, None]).sum(0) / len(group) / noise).max(0)
        is_pool = bool(at == n_others)
        arms = others if is_pool else others & (others.cumsum(0) == at + 1)
        # Half of the risk of a false alarm goes to the pool, and half to the single arms.
        n_tries = len(features) * min(n_others, 2) * (1 if is_pool else n_others)
        yield _Suggestion(float(strength), bands, arms, n_tries)


def _columns(part: BatchPart) -> set[str]:
    return set(part.units)


def _measured(snapshot: Snapshot, suggestion: _Suggestion) -> Iterator[tuple]:
    (name, target, _), bands = objective_as_stated(snapshot), suggestion.bands
    is_base = torch.arange(len(snapshot.arms)) == reference_arm(snapshot)
    pools, measures = (
        Pools(torch.stack([is_base, suggestion.arms]), 0),
        measure_of(snapshot, target),
    )
    found = estimate_pools(snapshot, {name: measures}, pools, [bands])
    groups = (label for label in bands.labels if (name, (label,)) in found)
    results = {label: results_of(found[name, (label,)], Reading()) for label in groups}
    results = {
        label: rows for label, rows in results.items() if rows[DIFFERENCE].notna().all(axis=None)
    }
    if len(results) < 2:
        return
    sizes = np.array([rows.loc[1, DIFFERENCE] for rows in results.values()], float)
    p_value = min(1.0, suggestion.n_tries * _all_alike(*sizes.T))
    first, *more = suggestion.arms.nonzero()[:, 0].tolist()
    feature, arm = snapshot.shown(bands.name), TOGETHER if more else arm_labels(snapshot)[first]
    for (label, rows), size in zip(results.items(), sizes, strict=True):
        yield feature, label or "missing", arm, *size, rows["n_units"][1], p_value


def _all_alike(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    """The p-value of Cochran's `Q = sum (value - mean)^2 / error^2`, from 95% intervals."""
    error = (high - low) / (2 * stats.norm.isf(0.025))
    if not error.any():
        return float(np.ptp(value) == 0)
    weight = np.where(error > 0, error, error[error > 0].min()) ** -2.0
    apart = value - np.average(value, weights=weight)
    return float(stats.chi2.sf(weight @ apart**2, len(value) - 1))
