"""A policy tree on the experiment's features, and its leaves in words."""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.wording import arm_labels, format_number
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.features import Factor
from ax_rho.data.tables.ids import mix
from ax_rho.inference.tree import Tree, fit_tree
from ax_rho.models.belief import Belief

SAMPLE_UNITS = 2000


def sample_units(snapshot: Snapshot) -> pd.DataFrame:
    """About `SAMPLE_UNITS` of the units enrolled."""
    parts = [part for batch in snapshot.batches for part in batch.parts]

    def draw() -> pd.DataFrame:
        one_in = max(1, sum(map(len, parts)) // SAMPLE_UNITS)
        salt = snapshot.salt("sample")
        rows = [part.units[mix(part.keys, salt + part.slot[0]) % one_in == 0] for part in parts]
        return pd.concat(rows, ignore_index=True)

    return snapshot.cache.get("sample", [part.token for part in parts], draw)


def plain_columns(encoding: Encoding) -> dict[Factor, int]:
    """The design's columns that are not products, by position."""
    single = ((column[0], i) for i, column in enumerate(encoding.columns, 1) if len(column) == 1)
    return {factor: i for factor, i in single if not encoding.is_as_given(factor)}


def tree_features(encoding: Encoding, design: Tensor) -> Tensor:
    """The plain columns, with NaN where a number is missing."""
    plain = plain_columns(encoding)
    features = design[:, list(plain.values())]
    for position, (name, level) in enumerate(plain):
        if level is None and (name, "") in plain:
            features[design[:, plain[name, ""]] == 1, position] = torch.nan
    return features


def tree_for(snapshot: Snapshot, fitted: Belief, design: Tensor, depth: int) -> Tree:
    """The tree that earns most on `design` if the belief's means are right."""
    rewards = fitted.predict(design).cpu()
    rewards[:, ~snapshot.arms.live] = rewards.min() - 1
    return fit_tree(tree_features(snapshot.encoding, design), rewards, depth)


def leaves_table(snapshot: Snapshot, tree: Tree) -> pd.DataFrame:
    """`rule`, `arm_name`, `arm` and `share` of the units, for each leaf."""
    factors, labels = list(plain_columns(snapshot.encoding)), arm_labels(snapshot)

    def leaves(node: Tree, conditions: list[str]) -> Iterator[tuple[str, str, str, float]]:
        if node.below is None or node.above is None:
            arm, rule = int(node.reward.argmax()), " and ".join(conditions) or "everyone"
            yield rule, snapshot.arms.names[arm], labels[arm], node.share
        else:
            below, above = _conditions(snapshot.encoding, factors[node.column], node.threshold)
            yield from leaves(node.below, [*conditions, below])
            yield from leaves(node.above, [*conditions, above])

    return pd.DataFrame(leaves(tree, []), columns=["rule", "arm_name", "arm", "share"])


def _conditions(encoding: Encoding, factor: Factor, threshold: float) -> tuple[str, str]:
    name, level = factor
    if level is not None:
        return f"{name} is not {level or 'missing'}", f"{name} is {level or 'missing'}"
    feature = next(feature for feature in encoding.features if feature.name == name)
    # Rounded so that a threshold of 0 does not come back from the scaling as 1e-17.
    step = abs(feature.value_at(threshold + 1e-3) - feature.value_at(threshold)) * 1e3
    cut = round(feature.value_at(threshold) / step, 9) * step + 0.0
    above = f"{name} > {format_number(cut)}"
    return f"{name} ≤ {format_number(cut)}", f"({above} or missing)" if feature.labels else above
