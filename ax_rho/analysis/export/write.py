"""`export_recommendation`: the final policy, written in the form that a file's name asks for."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.export.sql_case import tree_as_sql
from ax_rho.analysis.policy_value import require_tree
from ax_rho.analysis.tree_rules import allowed_arms, tree_for
from ax_rho.data.headcount import each_once, sample_people, sample_rows
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.population import stated_target, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID, select
from ax_rho.data.tables.ids import keys_of
from ax_rho.decision.decision import decide, require_evidence
from ax_rho.decision.rule import FinalPolicy
from ax_rho.errors import InputError
from ax_rho.files import replacing

# Limits are priced, and a rule is checked, on about this many of the units enrolled.
MOST_PRICED_UNITS = 50_000
TREE_DEPTH = 2


def export_recommendation(
    snapshot: Snapshot,
    filepath: str | os.PathLike[str],
    people: pd.DataFrame | None,
    tree_depth: int | None,
) -> None:
    """See `BatchClient.export_recommendation`."""
    suffix = Path(filepath).suffix.lower()
    if suffix not in (".onnx", ".sql"):
        raise InputError(f"{os.fspath(filepath)!r} must end in .onnx, or in .sql for a tree.")
    if suffix == ".onnx" and tree_depth is not None:
        raise InputError("`tree_depth` is for a .sql file.")
    require_evidence(snapshot)
    snapshot = replace(snapshot, settings=replace(snapshot.settings, device="cpu"))
    if people is not None:
        needed, ids = [*snapshot.features, *snapshot.rule_columns], [snapshot.settings.cluster]
        people = select(people, needed, "The people table", [UNIT_ID, *filter(None, ids)])
        if len(people) == 0:
            raise InputError("The people table has no rows.")
    if suffix == ".onnx":
        data = _as_onnx(snapshot, people)
    else:
        data = _as_sql(snapshot, people, TREE_DEPTH if tree_depth is None else tree_depth)
    with replacing(filepath) as file:
        file.buffer.write(data)


def _as_onnx(snapshot: Snapshot, people: pd.DataFrame | None) -> bytes:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise ImportError("Writing ONNX needs its extra: pip install 'ax-rho[onnx]'.")
    from ax_rho.analysis.export.onnx_graph import policy_as_onnx

    reader, rule = PeopleReader.of(snapshot), _rule(snapshot, people)
    _require_whole_clusters(snapshot, people, lambda units: rule.scores(reader.read(units)))
    return policy_as_onnx(reader, rule, snapshot.arms)


def _as_sql(snapshot: Snapshot, people: pd.DataFrame | None, depth: int) -> bytes:
    require_tree(snapshot, depth)
    grown_on = sample_people(snapshot) if people is None else _some_of(snapshot, people)
    if len(grown_on) == 0:
        if snapshot.features:
            raise InputError("No unit has been enrolled to grow a tree on. Give people=.")
        grown_on = pd.DataFrame(index=[0])  # Everyone is alike.
    tree = tree_for(snapshot, _rule(snapshot, people).value_of, grown_on, depth)

    def scores(units: pd.DataFrame) -> Tensor:
        return tree.scores(units).where(allowed_arms(snapshot, units), -torch.inf)

    _require_whole_clusters(snapshot, people, scores)
    seen = sample_rows(snapshot, MOST_PRICED_UNITS) if people is None else people
    return tree_as_sql(snapshot, tree, seen).encode()


def _some_of(snapshot: Snapshot, people: pd.DataFrame) -> pd.DataFrame:
    order = torch.randperm(len(people), generator=snapshot.generator("tree"))
    return each_once(people.iloc[order[:MOST_PRICED_UNITS].numpy()])


def _rule(snapshot: Snapshot, people: pd.DataFrame | None) -> FinalPolicy:
    """With its limits priced on `people`, or else on the target or the units enrolled."""
    priced_on: People | None = stated_target(snapshot) if people is None else None
    if priced_on is None and len(units := _checked_on(snapshot, people)):
        priced_on = PeopleReader.of(snapshot).read(units)
    return decide(snapshot).rule(priced_on or target_population(snapshot, None)[0])


def _checked_on(snapshot: Snapshot, people: pd.DataFrame | None) -> pd.DataFrame:
    """`people`, or else units enrolled, if any has the columns that the limits name."""
    if people is not None:
        return people
    units = sample_rows(snapshot, MOST_PRICED_UNITS)
    return units if set(snapshot.rule_columns) <= set(units) else units.iloc[:0]


def _require_whole_clusters(
    snapshot: Snapshot, people: pd.DataFrame | None, scores: Callable[[pd.DataFrame], Tensor]
) -> None:
    """A file sees one person at a time. That will do if a cluster's people all get one arm."""
    if (column := snapshot.settings.cluster) is None:
        return
    if column not in (units := _checked_on(snapshot, people)):
        return
    if len(units := units.dropna(subset=[column])) == 0:
        return
    # A cluster's features may change from one batch to the next.
    groups = [keys_of(units[column]), *[units.index.to_numpy()] * (people is None)]
    if (split := pd.Series(scores(units).argmax(-1).numpy()).groupby(groups).nunique() > 1).any():
        raise InputError(
            f"An exported policy decides for each person alone, and so cannot keep each {column!r} "
            f"on one arm: it would split {split.mean():.1%} of them. Use recommend. If they may be "
            f"split from now on, pass people= without the column {column!r}."
        )
