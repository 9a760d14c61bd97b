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
from ax_rho.comparison.problems.base import OUTCOME, Columns
from ax_rho.comparison.truth import Truth
from ax_rho.core.change import fit_changing
from ax_rho.experiment.goals import target_of
from ax_rho.experiment.observations import BatchRows, UnitRows
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.models.base import LinearBelief, Observations
from ax_rho.models.default import DefaultModel, basis_of
from ax_rho.models.fitting import model_of, observations_of
from ax_rho.models.linear import statistics_of
from ax_rho.models.outcomes import amounts_of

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
    """One belief as it is, or the posteriors of several that have no basis."""
    return (
        beliefs[0] if len(beliefs) == 1 else LinearBelief(stacked([b.posterior for b in beliefs]))
    )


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
        self._versions = [0] * len(truths)
        self._blank = observations_of(snapshot, target_of(OUTCOME))
        self._caches: dict[tuple[int, ...], Cache] = {}

    def meet(self, features: Sequence[Columns], n_rows: Sequence[int]) -> None:
        """Take in each replication's next people, whose design is then `designs[run][-1]`."""
        before, (self.views, designs) = self.views, self._encode(features, n_rows)
        for run, (old, view) in enumerate(zip(before, self.views, strict=True)):
            if self.designs[run] and view.encoding != old.encoding:
                earlier = (pd.DataFrame(played.features) for played in self.truths[run].played)
                self.designs[run] = [
                    view.encoding.design(frame)
                    for _, frame in zip(self.designs[run], earlier, strict=False)
                ]
                self._versions[run] += 1
            self.designs[run].append(designs[run])

    def _encode(
        self, features: Sequence[Columns], n_rows: Sequence[int]
    ) -> tuple[list[Snapshot], list[Tensor]]:
        """For each replication, the view that covers these people, and their design."""
        names, first = self.snapshot.features, self.views[0]
        if not names:
            ones = {n: torch.ones(n, 1, dtype=torch.float64) for n in set(n_rows)}
            return self.views, [ones[n] for n in n_rows]
        if first.encoding.raw and all(view is first for view in self.views):
            columns = {name: np.concatenate([part[name] for part in features]) for name in names}
            if all(c.dtype.kind in "biuf" and np.isfinite(c).all() for c in columns.values()):
                # Under a stated prior, numbers are taken as they are: one encoding serves all.
                view = first.covering(frame := pd.DataFrame(columns))
                return [view] * len(features), list(view.encoding.design(frame).split(list(n_rows)))
        frames = [pd.DataFrame({name: part[name] for name in names}) for part in features]
        views = [view.covering(frame) for view, frame in zip(self.views, frames, strict=True)]
        return views, [v.encoding.design(frame) for v, frame in zip(views, frames, strict=True)]

    def meet_population(self) -> None:
        """Take in any batches that were planned elsewhere, and then the people who are scored."""
        for batch in range(len(self.designs[0]), len(self.truths[0].played)):
            played = [truth.played[batch] for truth in self.truths]
            self.meet([each.features for each in played], [len(each.arms) for each in played])
        populations = [truth.population for truth in self.truths]
        self.meet([units.features for units in populations], [len(u.means) for u in populations])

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
                fitted = _without_shapes(seen, len(runs))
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
            values = np.array([getattr(each, name) for each in played], dtype)
            return torch.from_numpy(values if len(runs) > 1 else values[0])

        arms, outcomes = column("arms", np.int64), column("outcomes")
        design = stacked([self.designs[run][batch] for run in runs]).expand(*arms.shape, -1)
        if played[0].count is not None:
            return UnitRows(design, arms, outcomes, column("count"), column("variance"))
        keys = self.truths[runs[0]].keys(batch) if len(runs) == 1 else None
        return UnitRows(design, arms, outcomes, keys=keys)


def _without_shapes(seen: Observations, count: int) -> Sequence[LinearBelief]:
    """The default model's fit to `count` replications that show no curves and no heavy tails."""
    fitted = fit_changing(statistics_of(seen), structure=seen.structure).now
    # Those in which nothing changes were padded with empty factors, which would shift the draws.
    used = fitted.shared.flatten(1, 2).any(1).flip(-1).cummax(-1).values.sum(-1).tolist()
    return [
        LinearBelief(replace(posterior, shared=posterior.shared[..., :n_factors]))
        for posterior, n_factors in zip(unstacked(fitted, count), used, strict=True)
    ]
