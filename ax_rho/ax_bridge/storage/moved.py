"""Finds an experiment's Parquet rows after its project folder was moved or copied."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ax.core.experiment import Experiment

from ax_rho.ax_bridge.private import own_properties
from ax_rho.data.batches import KEY


def follow_rows(experiment: Experiment, saved_in: str | None, found_in: Path | None) -> None:
    """Point to the rows that stand beside the experiment's file as they did when it was saved.

    Rows that stayed behind keep their place. Files have random names, so no other's can be taken.

    Args:
        saved_in: The file's folder when it was written, which format 1 does not record.
        found_in: Its folder now, or None if the experiment is on a server.
    """
    own = own_properties(experiment)
    old = own.get("rows")
    if old is None or found_in is None or saved_in == str(found_in) or not os.path.isabs(old):
        return
    batches = [trial for trial in experiment.trials.values() if KEY in trial.run_metadata]
    sample = next(_files(batches[0].run_metadata[KEY]), None) if batches else None
    for place in _places(Path(old), saved_in, found_in):
        if sample is None:
            moved = saved_in is not None and Path(old).is_relative_to(saved_in)
        else:
            moved = (place / os.path.relpath(sample, old)).exists()
        if moved and place.as_posix() != old:
            new = own["rows"] = place.as_posix()
            for trial in batches:
                trial.update_run_metadata({KEY: _repointed(trial.run_metadata[KEY], old, new)})
        if moved:
            return


def _places(old: Path, saved_in: str | None, found_in: Path) -> Iterator[Path]:
    if saved_in is not None:
        if old.anchor == Path(saved_in).anchor:  # No relative path leads to another drive.
            yield Path(os.path.normpath(found_in / os.path.relpath(old, saved_in)))
        return
    for top in (found_in, *found_in.parents):
        yield from (top.joinpath(*old.parts[first:]) for first in range(len(old.parts), 0, -1))


def _files(stored: Any) -> Iterator[str]:
    if isinstance(stored, dict) and "parquet" in stored:
        yield stored["parquet"]
    elif isinstance(stored, dict | list):
        for item in stored.values() if isinstance(stored, dict) else stored:
            yield from _files(item)


def _repointed(stored: Any, old: str, new: str) -> Any:
    if isinstance(stored, list):
        return [_repointed(item, old, new) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if stored.get("parquet", "").startswith(f"{old}/"):
        return stored | {"parquet": new + stored["parquet"].removeprefix(old)}
    return {key: _repointed(item, old, new) for key, item in stored.items()}
