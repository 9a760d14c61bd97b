"""Who has been enrolled, who is still to come, and for whom the decision is made."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.core.linalg import pad_to
from ax_rho.core.rho import PLANNING_TARGETS, sample_sizes
from ax_rho.errors import InputError
from ax_rho.plugin import workers
from ax_rho.plugin.cohort import Cohort, Reader, stack
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.records import Piece
from ax_rho.tables.frames import first_row, numbers
from ax_rho.tables.ids import mix, smallest

BATCH, N_UNITS = "batch", "n_units"


def _sizes(ledger: Ledger, table: pd.DataFrame) -> np.ndarray:
    """How many units each row of a forecast or target stands for."""
    names = [n for n in (N_UNITS, "weight") if n in table and n not in ledger.features]
    if not names:
        return np.ones(len(table))
    sizes = numbers(table[names[0]].fillna(1))
    if (sizes < 0).any() or not sizes.any():
        raise InputError(f"{first_row(table[names[0]], sizes <= 0)}; sizes must be positive.")
    return sizes


def _weighted(ledger: Ledger, table: pd.DataFrame, what: str) -> Cohort | None:
    if (people := ledger.described(table, what)) is None:
        return None
    cohort = Reader.of(ledger).read(people)
    sizes = _sizes(ledger, table.loc[people.index])
    shuffled = torch.randperm(len(cohort), generator=ledger.generator(what))
    return replace(cohort, size=cohort.size.new_tensor(sizes)).take(shuffled)


def profiles(ledger: Ledger, pieces: list[Piece]) -> list[tuple[Tensor, pd.DataFrame]]:
    """For each piece, the sum of its design rows and a sample of people indexed by random keys."""

    def profile(piece: Piece) -> tuple[Tensor, pd.DataFrame]:
        total = piece.design(ledger.encoding).sum(0)
        # Salted by batch, so that the sample does not depend on how the batch was split.
        keys = mix(piece.keys, ledger.salt("enrolled", piece.slot[0]))
        rows = smallest(keys, PLANNING_TARGETS)
        return total, piece.units.iloc[rows].set_axis(keys[rows])

    return workers.by_piece("profile", pieces, lambda piece: piece.token, profile)


def _enrolled_sum(ledger: Ledger) -> Tensor:
    width = ledger.encoding.width
    pieces = [piece for record in ledger.records for piece in record.pieces]
    sums = (total for total, _ in profiles(ledger, pieces))
    return sum((pad_to(s[:width], width) for s in sums), torch.zeros(width, dtype=torch.float64))


def enrolled(ledger: Ledger) -> Cohort | None:
    """A sample of all units so far, sized to stand for them."""
    pieces = [piece for record in ledger.records for piece in record.pieces]
    if not pieces:
        return None

    found = profiles(ledger, pieces)

    def add(sample: pd.DataFrame | None, position: int) -> pd.DataFrame:
        return pd.concat([sample, found[position][1]]).sort_index().iloc[:PLANNING_TARGETS]

    sample = ledger.memo.fold("enrolled", [piece.token for piece in pieces], add, None)
    assert sample is not None
    # Batches from before an option was set lack its columns.
    usable = sample.dropna(subset=[column for column in ledger.rule_columns if column in sample])
    if not set(ledger.rule_columns) <= set(sample) or len(usable) == 0:
        return None
    cohort = Reader.of(ledger).read(usable.reset_index(drop=True))
    return cohort.take(torch.arange(len(cohort)), sum(map(len, pieces)))


def mean_context(ledger: Ledger) -> Tensor:
    """The mean design row of the target population, or else of the units so far."""
    if (target := stated_target(ledger)) is not None:
        return target.mean(target.design).cpu()
    return enrolled_context(ledger)


def enrolled_context(ledger: Ledger) -> Tensor:
    total = _enrolled_sum(ledger)
    history = ledger.settings.history
    if not ledger.records and history is not None:
        total = ledger.encoding.design(history).sum(0)
    total[0] = total[0] or 1
    return total / total[0]


def stated_target(ledger: Ledger) -> Cohort | None:
    table = ledger.settings.target
    if table is None:
        return None
    key = ledger.strategy, ledger.encoding, ledger.arms
    target = ledger.memo.get("target", key, lambda: _weighted(ledger, table, "target"))
    if target is None and ledger.features:
        raise InputError(f"The target table has no column {ledger.features[0]!r}.")
    return target


def later_units(
    ledger: Ledger, n_units: float, batches_left: int | None
) -> tuple[float, Cohort | None]:
    """The later units that resemble this batch's, by number, and the others as forecast."""
    settings, n_later = ledger.settings, (batches_left or 1) - 1
    usual = settings.batch_size or n_units
    if settings.forecast is None or settings.batches is None:
        return usual * n_later, None
    table = settings.forecast[settings.forecast[BATCH] > settings.batches - n_later]
    unforecast = usual * (n_later - table[BATCH].nunique())
    if len(table) == 0:
        return unforecast, None
    if (coming := _weighted(ledger, table, "forecast")) is None:
        return unforecast + float(_sizes(ledger, table).sum()), None
    return unforecast, coming.resampled(sample_sizes(len(ledger.arms))[0] // 2)


def target_population(ledger: Ledger, planned: Cohort | None) -> tuple[Cohort, Tensor]:
    """The stated target, or everyone in the run, past and `planned`; and its mean design row."""
    if (target := stated_target(ledger)) is not None:
        return target.resampled(PLANNING_TARGETS), target.mean(target.design)
    total = _enrolled_sum(ledger).to(ledger.settings.device)
    if planned is not None:
        total = total + planned.size @ planned.design
        if planned.alike:
            return planned.resampled(1), total / total[0]
    cohorts = [cohort for cohort in (planned, enrolled(ledger)) if cohort is not None]
    if not cohorts:
        return average_unit(ledger, 1.0), enrolled_context(ledger).to(total)
    return replace(stack(cohorts), groups={}).resampled(PLANNING_TARGETS), total / total[0]


def average_unit(ledger: Ledger, n_units: float) -> Cohort:
    """One row for a batch whose units are not shown."""
    design = enrolled_context(ledger)[None]
    cohort = Reader.of(ledger).read(pd.DataFrame(index=[0]), design)
    return replace(cohort, size=cohort.size * n_units)
