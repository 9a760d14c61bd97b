"""Strata: groups of units within which the draw is balanced, and which must be drawn whole."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.data.batches import Batch
from ax_rho.data.settings import Settings
from ax_rho.data.tables.frames import first_row
from ax_rho.data.tables.ids import joint_keys
from ax_rho.errors import InputError

# A Dask task takes whole strata, and so up to this many times as many rows as it otherwise would.
LARGEST_STRATIFIED = 8


def strata_of(settings: Settings, frame: pd.DataFrame, member: Tensor | None) -> Tensor:
    """Each unit's stratum, from 0; or each cluster's, given each unit's cluster as `member`."""
    stratum = np.unique(joint_keys(frame, settings.strata), return_inverse=True)[1]
    if member is not None:
        cluster, by_unit = member.cpu().numpy(), stratum
        stratum = np.empty(cluster.max() + 1, by_unit.dtype)
        stratum[cluster] = by_unit
        if (split := stratum[cluster] != by_unit).any():
            raise InputError(
                f"{first_row(frame[settings.cluster], split)}, a cluster that lies in several "
                f"strata of {list(settings.strata)}. A cluster gets one arm, so with both cluster "
                "and strata its units must agree in those columns."
            )
    return torch.from_numpy(stratum).to(settings.device)


def require_new_strata(settings: Settings, batch: Batch, frame: pd.DataFrame) -> None:
    """Refuse more units for a stratum of the batch: a later draw cannot even out an earlier one
    unless it forces arms on people, whose probabilities would then be 0 or 1."""
    columns = settings.strata
    tables = (part.units for part in batch.parts)
    seen = [joint_keys(units, columns) for units in tables if set(columns) <= set(units)]
    if seen and (again := np.isin(joint_keys(frame, columns), np.concatenate(seen))).any():
        raise InputError(
            f"{first_row(frame[columns[0]], again)}, in a stratum that this batch has drawn "
            "already. With strata, hand over each stratum whole. To balance each day's arrivals "
            "by themselves, add a column for the day to strata."
        )


def too_large(column: pd.Series) -> InputError:
    """The error for a Dask task with too many rows. `column` is their first column of strata."""
    value, count = next(iter(column.value_counts().items()))
    return InputError(
        f"On Dask, one worker draws all the rows that share a value of the first of strata, and "
        f"{count:,} rows have {column.name} = {value}. Put a finer column first, or leave strata "
        "out: a group so large is all but balanced by chance."
    )
