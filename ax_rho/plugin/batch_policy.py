"""A batch's policy with its limits priced in. It applies to any people, without an experiment."""

import json
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from ax_rho.core.limits import FeasibleSet
from ax_rho.core.policy import Policy, SoftmaxPolicy
from ax_rho.core.thompson import TopTwoPolicy
from ax_rho.errors import DamagedStateError, NewerFormatError, decoding
from ax_rho.files import write_json
from ax_rho.plugin import rules
from ax_rho.plugin.caps import Cap
from ax_rho.plugin.cohort import Cohort, Group, Reader
from ax_rho.plugin.records import FORMAT
from ax_rho.plugin.rules import Reserve
from ax_rho.tables import codec
from ax_rho.tables.frames import select

codec.registered(SoftmaxPolicy)
codec.registered(TopTwoPolicy)


@codec.registered
@dataclass(frozen=True)
class Prices:
    """What the limits subtract from each unit's scores."""

    linear: Tensor  # (n_arms, n_columns), on the design
    by_group: dict[Group, Tensor]  # (n_arms,)
    by_cap: dict[str, float]
    temper: float = 1.0

    @classmethod
    def of(cls, feasible: FeasibleSet, groups: list[Group], caps: Collection[str]) -> "Prices":
        linear = feasible.design.new_zeros(feasible.reserved.shape[-1], feasible.design.shape[-1])
        by_group: dict[Group, Tensor] = {}
        by_cap = {}
        for limit, price in zip(feasible.limits, feasible.prices.tolist(), strict=True):
            if price == 0:
                continue
            if limit.coefficients is not None:
                linear += price * limit.coefficients
            elif limit.name in caps:
                by_cap[limit.name] = price
            elif limit.group == rules.THIS_BATCH:
                linear[:, 0] += price * limit.values
            else:
                group = groups[limit.group - rules.FIRST_GROUP]
                by_group[group] = price * limit.values + by_group.get(group, 0)
        return cls(linear, by_group, by_cap, feasible.temper)


@codec.registered
@dataclass(frozen=True)
class BatchPolicy:
    """Each unit's probabilities as a function of its own row.

    On the batch that it was made for, it gives the logged probabilities. On other people,
    budgets and shares hold on average only.
    """

    arm_names: tuple[str, ...]
    arm_parameters: tuple[dict, ...]
    columns: tuple[str, ...]
    reader: Reader
    policy: Policy
    reserve: Reserve
    prices: Prices
    caps: tuple[Cap, ...]
    offered: Tensor  # (n_arms,): the arms in use in this batch

    def allowed(self, cohort: Cohort) -> Tensor:
        allowed = cohort.allowed & self.offered.to(cohort.allowed)
        return allowed.where(allowed.any(-1, keepdim=True), cohort.allowed)

    def scores(self, cohort: Cohort, unpriced: Collection[str] = ()) -> Tensor:
        """Priced log weights (n_rows, n_arms), for a cohort limited to `allowed`.

        The caps named in `unpriced` are left for the caller to price afresh.
        """
        prices, design = self.prices, cohort.design
        scores = self.policy.log_weights(design, cohort.mask) * prices.temper
        scores -= design @ prices.linear.to(design).T
        for group, price in prices.by_group.items():
            if group in cohort.groups:
                scores -= cohort.groups[group][:, None] * price.to(design)
        for cap in self.caps:
            if cap.name in prices.by_cap and cap.name not in unpriced:
                scores -= prices.by_cap[cap.name] * cap.values(cohort)
        return scores

    def probabilities(self, units: pd.DataFrame) -> pd.DataFrame:
        """A row for each unit and a column for each arm name."""
        frame = select(units, self.columns, "The units table")
        cohort = self.reader.read(frame)
        cohort = cohort.limited_to(self.allowed(cohort))
        table = rules.feasible_set(cohort, self.reserve).project(self.scores(cohort))
        return pd.DataFrame(table.cpu().numpy(), index=frame.index, columns=list(self.arm_names))

    @property
    def arms(self) -> pd.DataFrame:
        """Each arm's parameters, indexed by `arm_name`."""
        return pd.DataFrame(list(self.arm_parameters), pd.Index(self.arm_names, name="arm_name"))

    def save(self, filepath: str | os.PathLike[str]) -> None:
        """Write the policy as JSON. It holds category labels and coefficients, but no rows."""
        text = codec.dumps(self)
        write_json(
            {"format": FORMAT, "crc32": zlib.crc32(text.encode()), "policy": json.loads(text)},
            filepath,
        )

    @staticmethod
    def load(filepath: str | os.PathLike[str]) -> "BatchPolicy":
        source = f"the policy in {os.fspath(filepath)!r}"
        with open(filepath, encoding="utf-8-sig") as file, decoding(source):
            stored = json.load(file)
            if stored["format"] > FORMAT:
                raise NewerFormatError(f"Upgrade ax-rho to read {source}.")
            text = json.dumps(stored["policy"], separators=(",", ":"))
            if zlib.crc32(text.encode()) != stored["crc32"]:
                raise DamagedStateError(f"Cannot read {source}: it does not match its checksum.")
            return codec.loads(text)


def fixed_shares(weights: Tensor) -> Policy:
    """The policy of a generator that gives arm weights (n_arms,)."""
    return SoftmaxPolicy(weights.clamp_min(torch.finfo(weights.dtype).tiny).log()[:, None, None])
