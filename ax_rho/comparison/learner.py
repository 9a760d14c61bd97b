"""A strategy's own encoding and model, applied to many replications without Ax trials."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.cache import Cache
from ax_rho.comparison.problems.problem import OUTCOME, Columns
from ax_rho.comparison.truth import Truth
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import target_of
from ax_rho.data.observations import BatchRows, UnitRows
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import UNIT_ID
from ax_rho.models.belief import LinearBelief, Observations
from ax_rho.models.checkpoints import amounts_of
from ax_rho.models.default import DefaultModel, basis_of, fit_in_time
from ax_rho.models.fitting import model_of, observations_of
from ax_rho.models.linear import statistics_of

Item = TypeVar("Item")


def groups(keys: Iterable[Hashable]) -> list[tuple[int, ...]]:
    """The positions that hold each distinct key."""
    found = defaultdict(list)
    for position, key in enumerate(keys):
        found[key].append(position)
    return [tuple(positions) for positions in found.values()]


def stacked(items: Sequence[Item]) -> Item:
    """Like tensors, or dataclasses of them, on a new leading axis. A single item stays as it is."""
    first: Any = items[0]
    if len(items) > 1 and isinstance(first, Tensor):
        return torch.stack(items)  # type: ignore[arg-type, return-value]
    if len(items) > 1 and is_dataclass(first):
        parts = {f.name: stacked([getattr(item, f.name) for item in items]) for f in fields(first)}
        return replace(first, **parts)  # type: ignore[type-var, return-value]
    return first


def stacked_beliefs(beliefs: Sequence[LinearBelief]) -> LinearBelief:
    """One belief as it is, or the posteriors and drifts of several that have no basis."""
    if len(beliefs) == 1:
        return beliefs[0]
    return stacked([LinearBelief(b.posterior, drift=b.drift) for b in beliefs])


def unstacked(item: Any, count: int) -> Sequence[Any]:
    """The inverse of `stacked`."""
    if count > 1 and isinstance(item, Tensor) and item.dim():
        return item.unbind()
    if count > 1 and is_dataclass(item):
        names = [field.name for field in fields(item)]
        parts = zip(*(unstacked(getattr(item, name), count) for name in names), strict=True)
        kind: Any = type(item)
        return [kind(**dict(zip(names, part, strict=True))) for part in parts]
    return [item] * count


class Learner:
    """Reads what happened in each of `truths` as the experiment of `snapshot` would.

    The snapshot is of an experiment that has been set up and has no trials. Each replication has
    its own view of it, since each learns its own encoding.
    """

    def __init__(self, snapshot: Snapshot, truths: Sequence[Truth]) -> None:
        self.snapshot, self.truths = snapshot, truths
        self.views = [snapshot] * len(truths)
        self.designs: list[list[Tensor]] = [[] for _ in truths]  # by replication, then batch
        self._frames: list[list[pd.DataFrame]] = [[] for _ in truths]
        self._versions = [0] * len(truths)
        self._blank = observations_of(evidence_of(snapshot, target_of(OUTCOME)))
        self._caches: dict[tuple[int, ...], Cache] = {}

    def meet(self, features: Sequence[Columns], n_rows: Sequence[int], enrol: bool = True) -> None:
        """Take in each replication's next people, whose design is then `designs[run][-1]`."""
        names = self.snapshot.features
        if not names:
            ones = {n: torch.ones(n, 1, dtype=torch.float64) for n in set(n_rows)}
            for designs, n in zip(self.designs, n_rows, strict=True):
                designs.append(ones[n])
        elif (together := self._as_given(features)) is not None:
            self.views = [self.views[0].covering(together)] * len(features)
            parts = self.views[0].encoding.design(together).split(list(n_rows))
            for designs, design in zip(self.designs, parts, strict=True):
                designs.append(design)
        else:
            for run, columns in enumerate(features):
                self._meet_alone(run, columns, enrol)

    def _as_given(self, features: Sequence[Columns]) -> pd.DataFrame | None:
        """All replications' people, if one encoding serves them: plain numbers, under a prior."""
        if not self.snapshot.encoding.raw or any(self._frames):
            return None
        names = self.snapshot.features
        columns = {name: np.concatenate([part[name] for part in features]) for name in names}
        plain = all(c.dtype.kind in "biuf" and np.isfinite(c).all() for c in columns.values())
        return pd.DataFrame(columns) if plain else None

    def _meet_alone(self, run: int, columns: Columns, enrol: bool) -> None:
        truth, frames, before = self.truths[run], self._frames[run], self.views[run]

        def table(columns: Columns, batch: int | None) -> pd.DataFrame:
            ids = {} if batch is None else {UNIT_ID: truth.keys(batch).view("int64")}
            return pd.DataFrame(ids | {name: columns[name] for name in before.features})

        batch = len(self.designs[run])
        frames += [table(truth.played[past].features, past) for past in range(len(frames), batch)]
        frame = table(columns, batch if enrol else None)
        view = self.views[run] = (
            before.enrolling(frame, frames) if enrol else before.covering(frame)
        )
        old, new = before.encoding, view.encoding
        if (old.scales, old.columns) != (new.scales, new.columns):
            self.designs[run] = [new.design(earlier) for earlier in frames]
            self._versions[run] += 1
        frames.append(frame)
        self.designs[run].append(new.design(frame))

    def meet_population(self) -> None:
        """Take in any batches that were planned elsewhere, and then the people who are scored."""
        for batch in range(len(self.designs[0]), len(self.truths[0].played)):
            played = [truth.played[batch] for truth in self.truths]
            self.meet([each.features for each in played], [len(each.arms) for each in played])
        scored = [truth.population for truth in self.truths]
        self.meet([each.features for each in scored], [len(each.means) for each in scored], False)

    def beliefs(self) -> list[LinearBelief]:
        """Each replication's belief of the objective, in which larger is better."""
        model, generator = model_of(self.snapshot), self.snapshot.generator("belief")
        learns_shape = isinstance(model, DefaultModel) and self._blank.prior is None
        alone = [learns_shape and self._has_own_shape(run) for run in range(len(self.truths))]
        widths = [view.encoding.width for view in self.views]
        together = groups((run,) if alone[run] else width for run, width in enumerate(widths))
        kept = {*together, *((run,) for run in range(len(self.truths)))}
        self._caches = {runs: cache for runs, cache in self._caches.items() if runs in kept}
        found: dict[int, LinearBelief] = {}
        for runs in together:
            seen = self._observations(runs)
            if learns_shape and len(runs) > 1:
                fitted = unstacked(
                    fit_in_time(statistics_of(seen), structure=seen.structure), len(runs)
                )
            else:
                fitted = unstacked(model.fit(seen, generator), len(runs))
            if (sign := self.truths[0].problem.sign) != 1:
                fitted = [belief.adjusted(sign, torch.zeros(seen.n_arms, 1)) for belief in fitted]
            found |= dict(zip(runs, fitted, strict=True))
        return [found[run] for run in range(len(self.truths))]

    def _has_own_shape(self, run: int) -> bool:
        """Whether a replication shows curves or heavy tails, which an arm's totals never do."""
        if self.truths[run].played[0].count is not None:
            return False
        seen = self._observations((run,))
        return amounts_of(seen) is not None or basis_of(seen) is not None

    def _observations(self, runs: tuple[int, ...]) -> Observations:
        """Those of one replication, or of several on a leading axis."""
        version = tuple(self._versions[run] for run in runs)
        batches = [
            BatchRows(batch, version, len(played.arms), (partial(self._rows, runs, batch),))
            for batch, played in enumerate(self.truths[0].played)
        ]
        encoding, cache = self.views[runs[0]].encoding, self._caches.setdefault(runs, Cache())
        return replace(self._blank, batches=batches, encoding=encoding, cache=cache)

    def _rows(self, runs: tuple[int, ...], batch: int) -> UnitRows:
        played = [self.truths[run].played[batch] for run in runs]

        def column(name: str, dtype: type = float) -> Tensor:
            values: np.ndarray = np.array([getattr(each, name) for each in played], dtype)
            return torch.from_numpy(values if len(runs) > 1 else values[0])

        arms, outcomes = column("arms", np.int64), column("outcomes")
        design = stacked([self.designs[run][batch] for run in runs]).expand(*arms.shape, -1)
        if played[0].count is not None:
            return UnitRows(design, arms, outcomes, column("count"), column("variance"))
        keys = self.truths[runs[0]].keys(batch) if len(runs) == 1 else None
        return UnitRows(design, arms, outcomes, keys=keys)
