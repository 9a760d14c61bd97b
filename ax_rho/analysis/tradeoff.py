"""What the recommended policy is worth in each of several objectives, as their weights vary."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from ax.exceptions.core import UnsupportedError
from botorch.utils.multi_objective import is_non_dominated

from ax_rho.analysis.effects import MEAN
from ax_rho.analysis.policy_value import policy_value
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import require_evidence
from ax_rho.decision.frontier import spread_weights
from ax_rho.errors import InputError

# Weightings between the extremes. For two objectives, these are the eighths.
BETWEEN = 7
Weights = Mapping[str, float]


def _default_weights(snapshot: Snapshot) -> list[Weights]:
    """Each learned objective alone, and mixes in round numbers, from the first objective on."""
    first, *_ = names = [name for name, _ in snapshot.goals.several]
    mixes = sorted(spread_weights(snapshot, BETWEEN), key=lambda weights: -weights[first])
    rounded = [{n: float(f"{w / mix[first]:.2g}") for n, w in mix.items()} for mix in mixes]
    alone = [{name: 1.0} for name in names if name not in snapshot.known_metrics]
    return [*alone[: first in alone[0]], *rounded, *alone[first in alone[0] :]]


def tradeoff(
    snapshot: Snapshot, weights: Sequence[Weights] | None = None, level: float = 0.95
) -> pd.DataFrame:
    """See `BatchClient.estimate_tradeoff`."""
    if not (signs := dict(snapshot.goals.several)):
        raise UnsupportedError("One objective has no trade-off; call estimate_policy_value.")
    require_evidence(snapshot)
    weights = _default_weights(snapshot) if weights is None else weights
    if not (isinstance(weights, Sequence) and weights and all(weights)):
        raise InputError("weights must be a list of one or more dicts, as `recommend` takes them.")

    def row(value: pd.DataFrame, policy: str) -> dict[str, object]:
        by_metric = value[value["policy"] == policy].set_index("metric_name").loc[list(signs)]
        found: dict[str, object] = {}
        for name, ends in by_metric[MEAN].iterrows():
            found |= zip([f"{name}", f"{name}_low", f"{name}_high"], ends, strict=True)
        worst = next((status for status in by_metric["status"] if status != "ok"), "ok")
        return found | {"n_scored": by_metric["n_scored"].min(), "status": worst}

    rows, views = [], [snapshot.weighted(each) for each in weights]
    for each, view in zip(weights, views, strict=True):
        value = policy_value(view, level=level).metrics
        stated = {f"{name}_weight": float(each.get(name, 0)) for name in signs}
        rows.append({"policy": "recommended policy"} | stated | row(value, "recommended policy"))
    if snapshot.arms.status_quo is not None:
        rows.append({"policy": "status quo"} | row(value, "status quo"))
    table = pd.DataFrame(rows)
    means = torch.tensor((table[list(signs)] * signs).to_numpy()).nan_to_num(-torch.inf)
    return table.assign(on_frontier=is_non_dominated(means, deduplicate=False).numpy())
