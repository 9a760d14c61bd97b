"""`export_recommendation`: the final policy, written in the form that a file's name asks for."""

import math
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from ax_rho.analysis.export.sql_case import tree_as_sql
from ax_rho.analysis.policy_value import require_tree
from ax_rho.data.batches import BatchPart
from ax_rho.data.log import each_part
from ax_rho.data.people import People, PeopleReader
from ax_rho.data.population import stated_target, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import select
from ax_rho.data.tables.ids import mix
from ax_rho.decision.decision import decide, require_evidence
from ax_rho.errors import InputError
from ax_rho.files import replacing

# Limits are priced on about this many of the enrolled units at most.
MOST_PRICED_UNITS = 100_000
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
    if (tree_depth if suffix == ".onnx" else people) is not None:
        raise InputError("`tree_depth` is for a .sql file, and `people` for an .onnx one.")
    require_evidence(snapshot)
    snapshot = replace(snapshot, settings=replace(snapshot.settings, device="cpu"))
    if suffix == ".onnx":
        data = _as_onnx(snapshot, people)
    else:
        require_tree(snapshot, depth := TREE_DEPTH if tree_depth is None else tree_depth)
        data = tree_as_sql(snapshot, depth).encode()
    with replacing(filepath) as file:
        file.buffer.write(data)


def _as_onnx(snapshot: Snapshot, people: pd.DataFrame | None) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise ImportError("Writing ONNX needs its extra: pip install 'ax-rho[onnx]'.")
    from ax_rho.analysis.export.onnx_graph import policy_as_onnx

    reader, seen = PeopleReader.of(snapshot), _enrolled(snapshot)
    priced_on: People | None
    if people is None:
        priced_on = stated_target(snapshot) or _readable(reader, seen)
    else:
        seen = select(people, [*snapshot.features, *snapshot.rule_columns], "The people table")
        if len(seen) == 0:
            raise InputError("The people table has no rows.")
        priced_on = reader.read(seen)
    policy = decide(snapshot).rule(priced_on or target_population(snapshot, None)[0])
    return policy_as_onnx(reader, policy, snapshot.arms, seen)


def _enrolled(snapshot: Snapshot) -> pd.DataFrame:
    parts = [part for batch in snapshot.batches for part in batch.parts]
    one_in = math.ceil(sum(map(len, parts)) / MOST_PRICED_UNITS)

    def sample(part: BatchPart) -> pd.DataFrame:
        return part.units[mix(part.keys, part.slot[0]) % one_in == 0]

    found = each_part(sample, parts)
    return pd.concat(found, ignore_index=True) if found else pd.DataFrame()


def _readable(reader: PeopleReader, units: pd.DataFrame) -> People | None:
    """Batches from before an option was set lack its columns."""
    if not set(reader.rule_columns) <= set(units):
        return None
    units = units.dropna(subset=reader.rule_columns)
    return reader.read(units) if len(units) else None
