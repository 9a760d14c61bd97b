"""A table of people as tensors: their design, the arms they may get, and what those cost."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.data.goals import Target
from ax_rho.data.log import Log
from ax_rho.data.tables import codec
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.features import MAX_CATEGORIES
from ax_rho.data.tables.frames import UNIT_ID, flags, levels, numbers
from ax_rho.data.tables.ids import keys_of
from ax_rho.errors import InputError

Group = tuple[str, str]  # a column and one of its labels


@dataclass(frozen=True)
class People:
    """Rows that each stand for `size` units: one unit, a cluster, or a share of a population."""

    design: Tensor  # (n_rows, n_columns)
    size: Tensor  # (n_rows,)
    allowed: Tensor  # (n_arms,) or (n_rows, n_arms)
    known: dict[str, Tensor]  # by metric, (n_arms,) or (n_rows, n_arms)
    groups: dict[Group, Tensor]  # (n_rows,): the share of the row's units in the group
    stratum: Tensor | None = None  # (n_rows,): from 0, for rows that are about to be drawn

    def __len__(self) -> int:
        return len(self.size)

    @property
    def alike(self) -> bool:
        """Whether nothing tells the rows apart."""
        by_row = any(values.dim() == 2 for values in (self.allowed, *self.known.values()))
        return self.design.shape[1] == 1 and not by_row and not self.groups

    @property
    def mask(self) -> Tensor | None:
        """`allowed` as a policy takes it."""
        return None if self.allowed.all() else self.allowed.expand(len(self), -1)

    def mean(self, values: Tensor) -> Tensor:
        """The mean over units of (n_rows, d) values; (d,) values are their own."""
        return values if values.dim() == 1 else self.size @ values / self.size.sum()

    def values(self, target: Target) -> Tensor:
        """The known metrics' part of a weighted sum."""
        parts = (weight * self.known[name] for name, weight in target if name in self.known)
        return sum(parts, self.size.new_zeros(self.allowed.shape[-1]))

    def limited_to(self, allowed: Tensor) -> "People":
        return replace(self, allowed=allowed)

    def take(self, rows: Tensor | slice, total: float | None = None) -> "People":
        """Some rows, scaled to stand for `total` units if that is given."""
        size = self.size[rows]
        return People(
            design=self.design[rows],
            size=size if total is None else size * (total / size.sum()),
            allowed=self.allowed if self.allowed.dim() == 1 else self.allowed[rows],
            known={name: v if v.dim() == 1 else v[rows] for name, v in self.known.items()},
            groups={group: members[rows] for group, members in self.groups.items()},
        )

    def blocks(self, size: int) -> Iterator["People"]:
        """The rows in turn, `size` at a time."""
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def resampled(self, most: int) -> "People":
        """At most `most` distinct rows with the same distribution, by systematic sampling."""
        # Equal rows have equal projections on an arbitrary direction, and others almost never.
        by_row = [v for v in (self.design, self.allowed, *self.known.values()) if v.dim() == 2]
        table = torch.cat([*by_row, *(m[:, None] for m in self.groups.values())], 1)
        direction = torch.arange(table.shape[1]).to(table).add(0.5).sin()
        _, first, kind = np.unique(
            (table * direction).sum(1).cpu().numpy(), return_index=True, return_inverse=True
        )
        size = np.bincount(kind, self.size.cpu().numpy())
        if len(size) > most:
            # In their given order, which is random: the projection's would bias the spread.
            points = (np.arange(most) + 0.5) * size.sum() / most
            rows = np.searchsorted(self.size.cpu().numpy().cumsum(), points)
            size = np.bincount(kind[rows], minlength=len(size)) * size.sum() / most
        kept = self.take(torch.from_numpy(first[size > 0]))
        return replace(kept, size=self.size.new_tensor(size[size > 0]))

    def merged(self, cluster: Tensor) -> "People":
        """One row for each value of `cluster` (n_rows,), which runs from 0 without gaps."""
        size = torch.bincount(cluster, self.size)

        def mean(values: Tensor) -> Tensor:
            total = size.new_zeros(len(size), values.shape[1])
            return total.index_add_(0, cluster, values * self.size[:, None]) / size[:, None]

        return People(
            design=mean(self.design),
            size=size,
            allowed=self.allowed
            if self.allowed.dim() == 1
            else mean((~self.allowed).double()) == 0,
            known={name: v if v.dim() == 1 else mean(v) for name, v in self.known.items()},
            groups={group: mean(members[:, None])[:, 0] for group, members in self.groups.items()},
        )


def stack(populations: Sequence[People]) -> People:
    """One people after another. Only the first one's groups are kept."""

    def join(tables: list[Tensor]) -> Tensor:
        if all(table.dim() == 1 for table in tables):
            return tables[0]
        return torch.cat([t.expand(len(c), -1) for t, c in zip(tables, populations, strict=True)])

    size = torch.cat([people.size for people in populations])
    rest = size.new_zeros(len(size) - len(populations[0]))
    return People(
        design=torch.cat([people.design for people in populations]),
        size=size,
        allowed=join([people.allowed for people in populations]),
        known={name: join([c.known[name] for c in populations]) for name in populations[0].known},
        groups={
            group: torch.cat([members, rest]) for group, members in populations[0].groups.items()
        },
    )


@codec.registered("Reader")
@dataclass(frozen=True)
class PeopleReader:
    """All that it takes to turn people into a people, with no Ax object."""

    encoding: Encoding
    live: Tensor  # (n_arms,)
    eligible: tuple[tuple[str, Tensor], ...]  # a column, and the arms that it governs
    arm_values: dict[str, Tensor]  # by known metric, (n_arms,)
    unit_values: dict[str, tuple[tuple[str, Tensor], ...]]  # a column, and its factor by arm
    group_columns: tuple[str, ...]
    device: str = "cpu"

    @classmethod
    def of(cls, log: Log) -> "PeopleReader":
        arms, settings = log.arms, log.settings
        arm_values, unit_values = {}, {}
        for metric in log.known_metrics:
            listed, by_unit = metric in arms.attributes, settings.unit_costs.get(metric, {})
            values = arms.known_values(metric) if listed else torch.zeros(len(arms)).double()
            if isinstance(by_unit, str):
                if not listed:
                    raise InputError(
                        f"unit_costs multiplies {metric!r} by the column {by_unit!r}, so the arms "
                        f"table needs a column {metric!r}."
                    )
                factors, values = [(by_unit, values)], torch.zeros_like(values)
            else:
                factors = [(name, arms.select(arm).double()) for arm, name in by_unit.items()]
                for _, chosen in factors:
                    values = values * (1 - chosen)
            arm_values[metric], unit_values[metric] = values, tuple(factors)
        eligible = tuple((column, arms.select(arm)) for arm, column in settings.eligible.items())
        groups = tuple(settings.group_columns)
        return cls(
            log.encoding, arms.live, eligible, arm_values, unit_values, groups, settings.device
        )

    @property
    def rule_columns(self) -> list[str]:
        costs = (column for pairs in self.unit_values.values() for column, _ in pairs)
        return list(dict.fromkeys([*(column for column, _ in self.eligible), *costs]))

    def known(self, frame: pd.DataFrame, metric: str) -> Tensor:
        columns = {}
        for column, _ in self.unit_values[metric]:
            if column not in frame:
                raise InputError(f"{metric!r} varies by unit, and needs the column {column!r}.")
            columns[column] = torch.tensor(numbers(frame[column], complete=True))
        return self._known(columns, metric)

    def _known(self, columns: Mapping[str, Tensor], metric: str) -> Tensor:
        by_unit = (columns[column][:, None] * factor for column, factor in self.unit_values[metric])
        return sum(by_unit, self.arm_values[metric])

    def _allowed(self, columns: Mapping[str, Tensor]) -> Tensor:
        allowed = self.live
        for column, governed in self.eligible:
            if column in columns:
                allowed = allowed & ((columns[column] == 1)[:, None] | ~governed)
        return allowed

    def people_of(self, design: Tensor, columns: Mapping[str, Tensor]) -> People:
        """As `read`, from tensors for the `rule_columns`, so that it can be traced for export."""
        known = {metric: self._known(columns, metric) for metric in self.arm_values}
        return People(design, design[:, 0], self._allowed(columns), known, {})

    def read(self, frame: pd.DataFrame, design: Tensor | None = None) -> People:
        given = (column for column, _ in self.eligible if column in frame)
        allowed = self._allowed({name: torch.from_numpy(flags(frame[name])) for name in given})
        require_an_arm(allowed, frame)
        groups: dict[Group, Tensor] = {}
        for column in self.group_columns:
            if column in frame:
                codes, labels = levels(frame[column], MAX_CATEGORIES)
                groups |= {(column, x): torch.from_numpy(codes == i) for i, x in enumerate(labels)}
        design = (self.encoding.design(frame) if design is None else design).to(self.device)
        return People(
            design=design,
            size=design.new_ones(len(frame)),
            allowed=allowed.to(self.device),
            known={name: self.known(frame, name).to(self.device) for name in self.arm_values},
            groups={group: members.to(design) for group, members in groups.items()},
        )


def in_clusters(
    people: People, frame: pd.DataFrame, column: str
) -> tuple[People, Tensor, np.ndarray]:
    """A row for each cluster, each person's row (n_people,), and the clusters' keys."""
    keys, index = np.unique(keys_of(frame[column]), return_inverse=True)
    member = torch.from_numpy(index).to(people.size.device)
    rows = people.merged(member)
    if rows.allowed.dim() == 2:
        require_an_arm(rows.allowed[member], frame, "the whole cluster of ")
    return rows, member, keys


def require_an_arm(allowed: Tensor, frame: pd.DataFrame, whose: str = "") -> None:
    if allowed.dim() == 2 and (stuck := ~allowed.any(-1)).any():
        row = int(stuck.nonzero()[0])
        unit = f" (unit_id {frame[UNIT_ID].iloc[row]})" if UNIT_ID in frame else ""
        raise InputError(f"No arm is allowed for {whose}row {frame.index[row]}{unit}.")
