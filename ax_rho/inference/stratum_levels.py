"""Each stratum's level in each batch. A draw that balances strata leaves these out of the error."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from ax_rho.data.blocks import Logged, LoggedUnits, map_blocks
from ax_rho.data.goals import Target
from ax_rho.data.log import Log
from ax_rho.data.tables.ids import joint_keys
from ax_rho.inference.two_way import fit_two_way, ratio

# A stratum with fewer draws than this keeps its level in the residuals, which errs toward width.
LEAST_DRAWS = 4


@dataclass(frozen=True)
class StratumLevels:
    """One batch's mean residual by stratum key, and the factor for `Logged.overfit`."""

    levels: pd.Series
    overfit: float

    def of(self, block: LoggedUnits) -> Tensor:
        keys = joint_keys(block.units, block.log.strata)
        return torch.tensor(self.levels.reindex(keys, fill_value=0.0).to_numpy())


def stratum_levels(
    log: Log,
    target: Target,
    trial_indices: Collection[int],
    predicted: Callable[[LoggedUnits], Logged],
) -> dict[int, StratumLevels]:
    """By trial, for those of `trial_indices` that stored the strata's columns."""
    strata = log.strata

    def totals(blocks: Iterator[LoggedUnits]) -> list[pd.DataFrame]:
        found = []
        for block in (block for block in blocks if set(strata) <= set(block.units)):
            logged = predicted(block)
            residual = logged.outcome - logged.prediction.gather(1, block.arm[:, None])[:, 0]
            rows = pd.DataFrame({"total": residual.numpy(), "units": 1.0, "arm": block.arm.numpy()})
            rows = rows.assign(trial=block.trial_index, stratum=joint_keys(block.units, strata))
            rows["draws"] = 1.0 * ~pd.Index(block.keys).duplicated()
            found.append(rows.dropna().groupby(["trial", "stratum", "arm"]).sum())
        return found

    batches = [batch for batch in log.batches if batch.index in trial_indices]
    parts = [table for part in map_blocks(log, [target], totals, batches) for table in part]
    return (
        {trial: _fit(cells) for trial, cells in pd.concat(parts).groupby("trial")} if parts else {}
    )


def _fit(cells: pd.DataFrame) -> StratumLevels:
    # The arms' own effects go first, or a stratum's level would absorb some of them. They are
    # measured within strata, since a log may have given each stratum other shares.
    by_cell = cells.groupby(["stratum", "arm"])[["total", "units"]].sum().unstack(fill_value=0.0)
    total, units = (torch.tensor(by_cell[name].to_numpy()) for name in ("total", "units"))
    effect = fit_two_way(ratio(total, units), units, units.sum(1, True) / units.sum()).mean
    arms = cells.index.get_level_values("arm")
    of_arm = pd.Series(effect.numpy(), by_cell["units"].columns)[arms]
    cells = cells.assign(total=cells["total"] - cells["units"] * of_arm.to_numpy())
    found = cells.groupby("stratum").sum()
    free, found = found["draws"].sum(), found[found["draws"] >= LEAST_DRAWS]
    # A fitted level shrinks its residuals' squares, but leaves a balanced comparison as it was.
    overfit = (free / (free - max(len(found) - 1, 0))) ** 0.5 if free else 1.0
    return StratumLevels(found["total"] / found["units"], overfit)
