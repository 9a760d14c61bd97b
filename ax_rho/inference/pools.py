"""The means of arms, or of pools of arms, and their differences from a reference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ax_rho.data.bands import Bands
from ax_rho.data.blocks import LoggedUnits, map_blocks
from ax_rho.data.independence import RETURN_SIGNIFICANCE
from ax_rho.data.log import Log
from ax_rho.data.tables.frames import UNIT_ID, levels, select
from ax_rho.data.tables.ids import mix
from ax_rho.data.visits import Visits
from ax_rho.errors import InputError
from ax_rho.inference.estimator import Estimates, estimate_in_parts
from ax_rho.inference.intervals import holm, p_value
from ax_rho.inference.measures import ComesBack, Group, Key, Measure, estimate_measures, targets_of
from ax_rho.inference.scores import Scores, score_arms

MAX_GROUPS = 100

By = Sequence[str | Bands]  # columns to take apart by their values, or in bands


@dataclass(frozen=True)
class Pools:
    """Sets of arms that share none. A pool's mean is that of an even mix of its arms.

    Attributes:
        members: (n_pools, n_arms) whether the arm is in the pool.
        reference: the position of the pool that the others are compared with.
    """

    members: Tensor
    reference: int

    @classmethod
    def of_arms(cls, n_arms: int, reference: int) -> "Pools":
        return cls(torch.eye(n_arms, dtype=torch.bool), reference)

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def arms(self) -> Tensor:
        """The positions of the arms that are in any pool. They are the estimator's rules."""
        return self.members.any(0).nonzero()[:, 0]

    @cached_property
    def weights(self) -> Tensor:
        """(n_pools, n_rules)."""
        members = self.members[:, self.arms].double()
        return members / members.sum(1, keepdim=True)

    @cached_property
    def contrasts(self) -> Tensor:
        """Each pool's mean, unless it is a rule's, and then each pool's difference."""
        differences = self.weights - self.weights[self.reference]
        are_rules = torch.equal(self.weights, torch.eye(len(self.arms)).double())
        return differences if are_rules else torch.cat([self.weights, differences])

    @property
    def means(self) -> slice:
        """Where the pools' means are among the estimator's targets."""
        return slice(-2 * len(self), -len(self))

    @property
    def differences(self) -> slice:
        return slice(-len(self), None)


@dataclass(frozen=True)
class Effects:
    """Estimates for some pools, over the units to whom they were open.

    Attributes:
        pools: the pools that were estimated together.
        positions: (n_pools,) where they are among those asked for.
        wanted: (n_pools,) whether these are the estimates to report for the pool.
        n_all_units: the units with an outcome, including those to whom the pools were not open.
        selective: (n_pools,) as `changes_who_returns` gives it.
    """

    estimates: Estimates
    pools: Pools
    positions: Tensor
    wanted: Tensor
    n_all_units: int
    selective: Tensor | None = None

    @property
    def n_units(self) -> int:
        return int(self.estimates.cells.sums.units.sum())


def estimate_pools(
    log: Log, measures: Mapping[str, Measure], pools: Pools, by: By = ()
) -> dict[Key, list[Effects]]:
    """Each pool's estimates, in exactly one of the `Effects` of each measure and group.

    Where an arm was barred to some of a batch's units, nothing can be said of it for them. Its pool
    and the reference are then estimated again, on the units to whom both were open.
    """
    found, selective = _estimated(log, measures, pools, by), changes_who_returns(log, pools)
    return {
        key: [replace(part, selective=selective[part.positions]) for part in parts]
        for key, parts in found.items()
    }


def _estimated(
    log: Log, measures: Mapping[str, Measure], pools: Pools, by: By
) -> dict[Key, list[Effects]]:
    asked = pools.members.nonzero().numpy().tobytes(), pools.reference, *by
    held = {name: log.answers.peek((name, asked), m) for name, m in measures.items()}
    if new := {name: measures[name] for name in measures if held[name] is None}:
        found = _by_population(log, new, pools, by)
        for name, measure in new.items():
            held[name] = {key: parts for key, parts in found.items() if key[0] == name}
            log.answers.put((name, asked), measure, held[name])
    return {key: parts for found in held.values() for key, parts in found.items()}


def changes_who_returns(log: Log, pools: Pools) -> Tensor:
    """(n_pools,) whether a pool's people are shown to come back more or less than the reference's.

    Later batches then hold other people than they would have if everyone had got that pool's arms.
    """
    visits = Visits.of(log, log.batches, UNIT_ID)
    measure = (
        ComesBack(visits, True)
        if visits.n_returning
        else ComesBack(Visits.of(log, log.batches), False)
    )
    chances = torch.full((len(pools),), torch.nan, dtype=torch.float64)
    if measure.visits.n_returning:
        for part in _estimated(log, {"ax_rho comes back": measure}, pools, ()).popitem()[1]:
            chance = p_value(part.estimates)[part.pools.differences]
            chances[part.positions[part.wanted]] = chance[part.wanted]
    chances[pools.reference] = torch.nan
    return holm(chances) < RETURN_SIGNIFICANCE


def _by_population(
    log: Log, measures: Mapping[str, Measure], pools: Pools, by: By
) -> dict[Key, list[Effects]]:
    everyone = torch.zeros(len(log.arms), dtype=torch.bool)
    positions, found = torch.arange(len(pools)), {}
    barred = {}
    for key, estimates in _estimate(log, measures, pools, by, everyone).items():
        sums = estimates.cells.sums
        partly = ((sums.open_units > 0) & (sums.open_units < sums.units)).any(0)
        barred[key] = everyone.index_put((pools.arms,), partly)
        wanted = torch.ones(len(pools), dtype=torch.bool)
        found[key] = [Effects(estimates, pools, positions, wanted, int(sums.units.sum()))]
    if not found or not (any_barred := torch.stack(list(barred.values())).any(0)).any():
        return found

    needs = (pools.members | pools.members[pools.reference]) & any_barred
    population = _population_codes(log, needs)
    for code in population[needs.any(1)].unique():
        wanted = (population == code) & needs.any(1)
        kept = positions[wanted | (positions == pools.reference)]
        some = Pools(pools.members[kept], int((kept < pools.reference).sum()))
        open_to = needs[wanted][0]
        for key, estimates in _estimate(log, measures, some, by, open_to).items():
            if (barred[key] & open_to).any() and estimates.cells.sums.units.any():
                whole = found[key][0]
                found[key][0] = replace(whole, wanted=whole.wanted & ~wanted)
                found[key].append(Effects(estimates, some, kept, wanted[kept], whole.n_all_units))
    return found


def _population_codes(log: Log, needs: Tensor) -> Tensor:
    """A number for each row of `needs` (n, n_arms), equal if they are open to the same units."""

    def total(blocks: Iterator[LoggedUnits]) -> Tensor:
        codes = torch.zeros(len(needs), dtype=torch.float64)
        for block in blocks:
            closed = (block.probabilities == 0).double() @ needs.double().T > 0
            # Small whole numbers, whose sum is exact in any order.
            marks = mix(block.keys, block.trial_index) % np.uint64(2**20) + np.uint64(1)
            codes += torch.from_numpy(marks.astype(float)) @ closed.double()
        return codes

    return torch.stack(map_blocks(log, [], total)).sum(0)


def _estimate(
    log: Log,
    measures: Mapping[str, Measure],
    pools: Pools,
    by: By,
    open_to: Tensor,
) -> dict[Key, Estimates]:
    """Estimates over the units to whom all the arms of the mask `open_to` were open."""

    def run(measures: Mapping[str, Measure]) -> dict[Key, Estimates]:
        targets, score = targets_of(measures), partial(score_arms, arms=pools.arms)
        groups: set[Group] = set()

        def scored(blocks: Iterator[LoggedUnits]) -> Iterator[tuple[Key, int, Scores]]:
            for block in blocks:
                if open_to.any():
                    is_open = (block.probabilities[:, open_to] > 0).all(1)
                    block = block.take(np.flatnonzero(is_open))
                for group, rows in _split(block, by):
                    groups.add(group)
                    if len(groups) > MAX_GROUPS:
                        raise InputError(
                            f"by={list(map(_name, by))} gives over {MAX_GROUPS} groups."
                        )
                    for name, measure in measures.items():
                        if (scores := measure.scored(rows, group, score)) is not None:
                            yield (name, group), rows.trial_index, scores

        def each_part(total: Callable) -> list:
            return map_blocks(log, targets, lambda blocks: total(scored(blocks)))

        return estimate_in_parts(each_part, pools.contrasts)

    return estimate_measures(measures, run, pools.weights > 0, pools.means)


def _name(column: str | Bands) -> str:
    return column.name if isinstance(column, Bands) else column


def _split(block: LoggedUnits, by: By) -> Iterator[tuple[Group, LoggedUnits]]:
    if len(block.arm) == 0:
        return
    if not by:
        yield (), block
        return
    name = _name(by[0])
    if name not in (table := select(block.units, [], "units", [name])):
        raise InputError(
            f"Trial {block.trial_index} stored the columns {list(block.units)}, and not {name!r}. "
            "Columns are stored with get_next_batch(units, keep=[...])."
        )
    column = table[name].reindex(block.units.index)
    codes, labels = by[0].split(column) if isinstance(by[0], Bands) else levels(column, MAX_GROUPS)
    for code, label in enumerate(labels):
        for others, rows in _split(block.take(np.flatnonzero(codes == code)), by[1:]):
            yield (label, *others), rows
