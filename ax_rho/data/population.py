"""Who has been enrolled, who is still to come, and for whom the decision is made."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.cache import Cache
from ax_rho.data.arms import Arms
from ax_rho.data.batches import BatchPart
from ax_rho.data.log import Log
from ax_rho.data.people import People, PeopleReader, stack
from ax_rho.data.tables.frames import first_row, numbers
from ax_rho.data.tables.ids import mix, smallest
from ax_rho.data.tables.samples import N_UNITS as N_UNITS
from ax_rho.errors import InputError
from ax_rho.linalg import pad_to

BATCH = "batch"
# Plans are made on at most this many units and targets.
PLANNING_UNITS, PLANNING_TARGETS = 1024, 512


def sample_sizes(arms: Arms) -> tuple[int, int]:
    """How many units and targets to plan on: fewer with many arms, to bound time and memory."""
    n_arms = int((~arms.retired).sum())
    units = min(PLANNING_UNITS, max(128, 200_000 // n_arms))
    return units, min(PLANNING_TARGETS, max(16, 30_000 // n_arms))


def _sizes(log: Log, table: pd.DataFrame) -> np.ndarray:
    """How many units each row of a forecast or target stands for."""
    names = [n for n in (N_UNITS, "weight") if n in table and n not in log.features]
    if not names:
        return np.ones(len(table))
    sizes = numbers(table[names[0]].fillna(1))
    if (sizes < 0).any() or not sizes.any():
        raise InputError(f"{first_row(table[names[0]], sizes <= 0)}; sizes must be positive.")
    return sizes


def _weighted(log: Log, table: pd.DataFrame, what: str) -> People | None:
    if (frame := log.described(table, what)) is None:
        return None
    people = PeopleReader.of(log).read(frame)
    sizes = _sizes(log, table.loc[frame.index])
    shuffled = torch.randperm(len(people), generator=log.generator(what))
    return replace(people, size=people.size.new_tensor(sizes)).take(shuffled)


@dataclass(frozen=True)
class Enrolled:
    """The units so far, for a simulated run that keeps them outside its snapshot."""

    total: Tensor  # the sum of their design rows
    sample: People | None  # as `enrolled` gives it


def sampling_keys(log: Log, keys: np.ndarray, trial_index: int) -> np.ndarray:
    """The units with the smallest of these stand for all that were enrolled."""
    # Salted by batch, so that the sample does not depend on how the batch was split.
    return mix(keys, log.salt("enrolled", trial_index))


def profiles(log: Log, parts: list[BatchPart]) -> list[tuple[Tensor, pd.DataFrame]]:
    """For each part, the sum of its design rows and a sample of people indexed by random keys."""

    def profile(part: BatchPart) -> tuple[Tensor, pd.DataFrame]:
        total = part.design(log.encoding).sum(0)
        keys = sampling_keys(log, part.keys, part.slot[0])
        rows = smallest(keys, PLANNING_TARGETS)
        return total, part.units.iloc[rows].set_axis(keys[rows])

    return log.per_part("profile", profile, parts, given=log.encoding.scales, outcomes=False)


def _over_profiles(log: Log, parts: list[BatchPart], add: Callable, start: Any) -> Any:
    """`add` over the profile of each part in turn, resumed where the last call stopped."""
    found: dict[int, tuple[Tensor, pd.DataFrame]] = {}

    def step(so_far: Any, position: int) -> Any:
        if not found:  # All at once, so that workers can share the reading.
            found.update(enumerate(profiles(log, parts[position:]), position))
        return add(so_far, *found[position])

    cache = log.cache.get(("enrolled", add.__name__), log.encoding.scales, Cache)
    return cache.fold("enrolled", [part.token for part in parts], step, start)


def _enrolled_sum(log: Log) -> Tensor:
    def add_total(so_far: Tensor, total: Tensor, _: pd.DataFrame) -> Tensor:
        width = max(len(so_far), len(total))
        return pad_to(so_far, width) + pad_to(total, width)

    width = log.encoding.width
    total = _over_profiles(log, log.parts, add_total, torch.zeros(1, dtype=torch.float64))
    return pad_to(total[:width], width).clone()


def enrolled(log: Log) -> People | None:
    """A sample of all units so far, sized to stand for them."""
    if not (parts := log.parts):
        return None

    def add_sample(so_far: pd.DataFrame | None, _: Tensor, sample: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([so_far, sample]).sort_index().iloc[:PLANNING_TARGETS]

    sample = _over_profiles(log, parts, add_sample, None)
    # Batches from before an option was set lack its columns.
    if not set(needed := log.rule_columns) <= set(sample):
        return None
    if len(usable := sample.dropna(subset=needed) if needed else sample) == 0:
        return None
    people = PeopleReader.of(log).read(usable.reset_index(drop=True))
    return people.take(torch.arange(len(people)), sum(batch.n_units for batch in log.batches))


def mean_context(log: Log) -> Tensor:
    """The mean design row of the target population, or else of the units so far."""
    if (target := stated_target(log)) is not None:
        return target.mean(target.design).cpu()
    return enrolled_context(log)


def enrolled_context(log: Log) -> Tensor:
    total = _enrolled_sum(log)
    history = log.settings.history
    if not log.batches and history is not None:
        total = log.encoding.design(history).sum(0)
    total[0] = total[0] or 1
    return total / total[0]


def stated_target(log: Log) -> People | None:
    table = log.settings.target
    if table is None:
        return None
    key = log.strategy, log.encoding, log.arms
    target = log.cache.get("target", key, lambda: _weighted(log, table, "target"))
    if target is None and log.features:
        raise InputError(f"The target table has no column {log.features[0]!r}.")
    return target


def later_units(log: Log, n_units: float, batches_left: int | None) -> tuple[float, People | None]:
    """The later units that resemble this batch's, by number, and the others as forecast."""
    settings, n_later = log.settings, (batches_left or 1) - 1
    usual = settings.batch_size or n_units
    if settings.forecast is None or settings.batches is None:
        return usual * n_later, None
    table = settings.forecast[settings.forecast[BATCH] > settings.batches - n_later]
    unforecast = usual * (n_later - table[BATCH].nunique())
    if len(table) == 0:
        return unforecast, None
    if (coming := _weighted(log, table, "forecast")) is None:
        return unforecast + float(_sizes(log, table).sum()), None
    return unforecast, coming.resampled(sample_sizes(log.arms)[0] // 2)


def target_population(
    log: Log, planned: People | None, past: Enrolled | None = None, *, costs: bool = True
) -> tuple[People, Tensor]:
    """The stated target, or everyone in the run, past and `planned`; and its mean design row.

    A caller that needs no `costs` gets an answer even before any unit has shown what it costs.
    """
    if (target := stated_target(log)) is not None:
        return target.resampled(PLANNING_TARGETS), target.mean(target.design)
    total = (past.total if past else _enrolled_sum(log)).to(log.settings.device)
    if planned is not None:
        total = total + planned.size @ planned.design
        if planned.alike:
            return planned.resampled(1), total / total[0]
    earlier = past.sample if past else enrolled(log)
    populations = [people for people in (planned, earlier) if people is not None]
    if not populations:
        return average_unit(log, 1.0, costs=costs), enrolled_context(log).to(total)
    return replace(stack(populations), groups={}).resampled(PLANNING_TARGETS), total / total[0]


def average_unit(log: Log, n_units: float, *, costs: bool = True) -> People:
    """One row for a batch whose units are not shown."""
    design = enrolled_context(log)[None]
    reader = PeopleReader.of(log)
    reader = reader if costs else replace(reader, arm_values={}, unit_values={})
    people = reader.read(pd.DataFrame(index=[0]), design)
    return replace(people, size=people.size * n_units)
