"""Draws arms for a table of units, and keeps the result on their trial."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from torch import Tensor

from ax_rho.batch.plan import Planned, plan_batch, whole_batch
from ax_rho.batch.policy import BatchPolicy
from ax_rho.batch.sticky import Returning, earlier_parts
from ax_rho.batch.terms import part_ways, under_policy
from ax_rho.data.arms import Arms
from ax_rho.data.batches import FORMAT, KEY, Batch, BatchPart, StoredBatch, StoredPart
from ax_rho.data.people import People, PeopleReader, in_clusters
from ax_rho.data.population import profiles
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.data.tables.frames import UNIT_ID, select, storable
from ax_rho.data.tables.ids import keys_of, mix, require_distinct
from ax_rho.data.tables.memory import explaining_lack_of_memory, require_memory
from ax_rho.data.tables.rounding import Rounded, of_arms
from ax_rho.errors import InputError
from ax_rho.limits import budgets
from ax_rho.limits.budgets import Room
from ax_rho.limits.draw import draw, draw_in_blocks
from ax_rho.limits.protection import Protection
from ax_rho.limits.shares import only_where_possible
from ax_rho.limits.solver import solve
from ax_rho.limits.strata import strata_of

NO_SHARE = 1e-12  # The weight in a trial of an arm that is planned for nobody.
# A part with this many rows may be unlike the rest, and is checked against the log by itself.
CHECKED_ALONE = 256
PLANNING_ORDER = 1  # Sets the order in which rows are sampled apart from that of the draw.

# In a part's usage: the prefix of what is left of a limit so far, and its unprotected units.
SPARE, UNPROTECTED = "ax_rho spare: ", "ax_rho unprotected"


@dataclass(frozen=True)
class UnitTable:
    """A checked table of units."""

    frame: pd.DataFrame  # `unit_id` and the columns to store
    keys: np.ndarray
    expected_units: int | None = None  # the size of the whole batch, if more units are to come
    # Where `frame` is only a sample to plan on: rows that are encoded as the whole table would be.
    outline: pd.DataFrame | None = None

    @property
    def to_encode(self) -> pd.DataFrame:
        return self.frame if self.outline is None else self.outline

    @staticmethod
    def columns(snapshot: Snapshot, keep: Sequence[str] = ()) -> list[str]:
        settings = snapshot.settings
        needed = [
            UNIT_ID,
            *snapshot.features,
            *snapshot.rule_columns,
            *settings.group_columns,
            *settings.strata,
            *keep,
        ]
        return needed if settings.cluster is None else [*needed, settings.cluster]

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        units: pd.DataFrame,
        keep: Sequence[str] = (),
        expected_units: int | None = None,
    ) -> "UnitTable":
        frame = select(units, cls.columns(snapshot, keep), "The units table")
        if len(frame) == 0:
            raise InputError("The units table has no rows.")
        if not (expected_units is None or isinstance(expected_units, Real)):
            raise InputError(f"expected_units is {expected_units!r}; it must be a number.")
        if expected_units is not None and not len(frame) <= expected_units < math.inf:
            raise InputError(
                f"expected_units is {expected_units}, but {len(frame)} are here already."
            )
        keys = keys_of(frame[UNIT_ID])
        require_distinct(keys, frame[UNIT_ID], "A unit may be in a batch only once.")
        return cls(frame, keys, expected_units)


def draw_salt(snapshot: Snapshot, trial_index: int, position: int) -> int:
    # Two experiments with one seed must not give the same people the same luck.
    experiment = snapshot.experiment
    identity = experiment.name if experiment.has_name else None
    parameters = sorted(experiment.search_space.parameters)
    return snapshot.salt("draw", identity, parameters, trial_index, position)


@dataclass(frozen=True)
class Draw:
    """The rows that get an arm each: the units, or their clusters."""

    rows: People
    member: Tensor | None  # (n_units,): each unit's row, for clusters
    keys: np.ndarray
    salt: int
    folder: str | None  # for the rows, if they are not kept inside the experiment

    @classmethod
    def of(cls, snapshot: Snapshot, units: UnitTable, people: People, *place: int) -> "Draw":
        salt = draw_salt(snapshot, *place)
        folder = snapshot.properties.get("rows") if units.outline is None else None
        if (column := snapshot.settings.cluster) is None:
            rows, member, keys = people, None, units.keys
        else:
            rows, member, keys = in_clusters(people, units.frame, column)
        if snapshot.settings.strata:
            rows = replace(rows, stratum=strata_of(snapshot.settings, units.frame, member))
        return cls(rows, member, keys, salt, folder)

    def order(self, purpose: int) -> Tensor:
        order = np.argsort(mix(self.keys, self.salt ^ purpose))
        return torch.from_numpy(order).to(self.rows.size.device)

    def returning(
        self,
        snapshot: Snapshot,
        units: UnitTable,
        allowed: Tensor,
        trial_index: int,
        bucket: tuple[int, int] = (0, 1),
    ) -> Returning:
        """Which rows have one of the `allowed` arms to keep, from before this trial."""
        parts = earlier_parts(snapshot, trial_index, bucket)
        return Returning.of(snapshot, parts, allowed, self.keys, units.keys, self.member)

    def arms(self, probabilities: Tensor | Rounded, balanced: list[Tensor]) -> Tensor:
        """An arm for each row."""
        generator = torch.Generator().manual_seed(self.salt)
        if isinstance(probabilities, Rounded):
            return draw_in_blocks(probabilities, self.order(0), generator)
        table = probabilities.expand(len(self.rows), -1)
        return draw(table, self.order(0), generator, balanced, self.rows.stratum)

    def pack(
        self,
        frame: pd.DataFrame,
        policy: BatchPolicy,
        probabilities: Tensor | Rounded,
        balanced: list[Tensor],
        returning: Returning | None = None,
        noted: Callable[[Tensor], dict[str, float]] | None = None,
    ) -> StoredPart:
        """Draw the arms and store them. A large table of `probabilities` is first rounded.

        `noted` gives more entries for the part's usage, from the rows' arms.
        """
        logged = probabilities
        if isinstance(probabilities, Tensor):
            alike = all((t == probabilities[:1]).all() for t in (probabilities[:9], probabilities))
            logged = probabilities = probabilities[:1] if alike else probabilities
            if returning is not None and returning.any_kept:
                logged = returning.logged(probabilities)
            elif not alike:
                logged = policy.round_in_place(probabilities) or probabilities
        arm = self.arms(probabilities, balanced)
        usage = budgets.usage(policy.budgets, self.rows, arm)
        usage |= {} if returning is None else returning.counts(self.rows.size)
        usage |= {} if noted is None else noted(arm)
        if self.member is not None:
            arm, logged = arm[self.member], logged if len(logged) == 1 else logged[self.member]
        return BatchPart.pack(storable(frame), arm, logged, usage, self.folder)


@dataclass(frozen=True)
class Assignment:
    """A drawn batch that has no trial yet."""

    planned: Planned
    stored: StoredBatch
    units: UnitTable
    design: Tensor
    as_planned: bool  # whether the units were drawn from `planned.probabilities`

    @property
    def token(self) -> str:
        return self.stored["pieces"][0]["token"]


@explaining_lack_of_memory()
def assign_batch(
    snapshot: Snapshot,
    units: UnitTable,
    batches_left: int | None,
    *,
    trial_index: int | None = None,
    weights: Tensor | None = None,
    most_arms: int | None = None,
) -> Assignment:
    """Plan and draw a batch. The snapshot's encoding must cover the units."""
    people = PeopleReader.of(snapshot).read(units.frame)
    if not people.alike:  # Before the limits are worked out, which may take such a table too.
        require_memory(len(people), len(snapshot.arms), in_blocks=True)
    index = snapshot.next_index if trial_index is None else trial_index
    draw, n_units = Draw.of(snapshot, units, people, index, 0), len(units.frame)
    rows, order, kept = draw.rows, draw.order(PLANNING_ORDER), None
    if snapshot.settings.sticky:
        kept = draw.returning(snapshot, units, rows.allowed, index).sample(rows, order)
    if more_to_come := (units.expected_units or 0) > n_units:
        rows, order = whole_batch(snapshot, rows, order, units.expected_units or 0)
    # Otherwise the plan is for rows that only stand for the batch, and these are drawn as a part.
    as_planned = not more_to_come and kept is None
    planned = plan_batch(
        *(snapshot, rows, order, batches_left),
        n_units=units.expected_units,
        weights=weights,
        most_arms=most_arms,
        rounded=as_planned,
        kept=kept,
    )
    policy = planned.policy
    if as_planned:
        part = draw.pack(units.frame, policy, planned.probabilities, planned.balanced)
    elif units.outline is not None:  # A sample of a Dask table, whose draw is not used.
        part = draw.pack(units.frame, policy, policy.applied(draw.rows), [])
    else:
        planned, part = _first_part(snapshot, planned, units, people, index)
    if not as_planned or units.expected_units is not None:
        # A running trial takes no more arms, so it must hold all that its units may get.
        shares = planned.shares.maximum(NO_SHARE * policy.offered.to(planned.shares))
        planned = replace(planned, shares=shares)
    stored = _stored(snapshot, planned, part, units.expected_units)
    return Assignment(planned, stored, units, people.design.cpu(), as_planned)


def _first_part(
    snapshot: Snapshot, planned: Planned, units: UnitTable, people: People, index: int
) -> tuple[Planned, StoredPart]:
    policy, n_units = planned.policy, len(units.frame)
    rooms = [Room.of(budget, n_units) for budget in policy.budgets]
    protection = under_policy(snapshot, policy, index)
    part = draw_part(snapshot, policy, units, rooms, (index, 0), protection, {}, people=people)
    report = planned.report | {"unprotected_share": unprotected_units([part]) / n_units}
    if units.expected_units is None:  # The returning have fixed much of the batch's shares.
        arm = BatchPart(part, snapshot.cache, (index, 0)).arm
        given = torch.bincount(arm, minlength=len(snapshot.arms)).to(planned.shares)
        planned = replace(planned, shares=given / n_units)
    return replace(planned, report=report), part


def _stored(
    snapshot: Snapshot, planned: Planned, part: StoredPart, expected_units: int | None
) -> StoredBatch:
    encoding = snapshot.encoding
    stored: StoredBatch = {
        "crc32": 0,
        "format": FORMAT,
        "arms": json.dumps(snapshot.arms.parameters),
        "encoding": snapshot.cache.get("encoding text", encoding, lambda: codec.dumps(encoding)),
        "policy": codec.dumps(planned.policy),
        "memory": codec.dumps(planned.memory) if planned.memory else None,
        "unprotected_share": planned.report["unprotected_share"],
        "accepting_units": expected_units is not None,
        "closed": [],
        "pieces": [part],
    }
    if expected_units is not None:
        stored["expected_units"] = int(expected_units)
    stored["crc32"] = Batch.checksum(stored)
    return stored


def adopt(snapshot: Snapshot, trial: BaseTrial, assignment: Assignment) -> Batch:
    """Put an assignment's rows on its trial, and spare the cache from decoding what is at hand."""
    trial.update_run_metadata({KEY: assignment.stored})
    batch, cache = Batch(trial, assignment.stored, snapshot.cache), snapshot.cache
    (part,), encoding = batch.parts, assignment.planned.policy.reader.encoding
    cache.put("units", part.token, storable(assignment.units.frame).reset_index(drop=True))
    cache.put("design", (part.token, encoding), assignment.design)
    cache.put(("keys", part.slot), part.token, assignment.units.keys.copy())
    if assignment.as_planned and snapshot.settings.cluster is None:
        propensity = of_arms(assignment.planned.probabilities, part.arm)
        cache.put("propensity", part.token, propensity.cpu())
    profiles(replace(snapshot, encoding=encoding), [part])
    return batch


def assign_from_weights(snapshot: Snapshot, trial: BatchTrial, units: UnitTable) -> Assignment:
    """Draw from the weights of a trial that another generator made, within the same limits."""
    snapshot = snapshot.enrolling(units.to_encode)
    weights = torch.zeros(len(snapshot.arms), dtype=torch.float64)
    for arm, weight in trial.arm_weights.items():
        weights[snapshot.arms.index(arm.parameters)] += weight
    # Its arms may be points of a continuous range that are not among ours.
    snapshot = snapshot.offering((weights > 0) & ~snapshot.arms.retired)
    return assign_batch(
        snapshot, units, snapshot.settings.batches, trial_index=trial.index, weights=weights
    )


def stored_policy(snapshot: Snapshot, batch: Batch) -> BatchPolicy:
    if not (text := batch.stored["policy"]):
        raise InputError(f"Trial {batch.index} came from a log, so its policy is not known.")
    policy: BatchPolicy = snapshot.cache.get("policy", text, lambda: codec.loads(text))
    n_arms = len(policy.offered)
    arms = snapshot.arms
    return replace(policy, arm_names=arms.names[:n_arms], arm_parameters=arms.parameters[:n_arms])


@explaining_lack_of_memory()
def draw_part(
    snapshot: Snapshot,
    policy: BatchPolicy,
    units: UnitTable,
    rooms: Sequence[Room],
    place: tuple[int, int],
    protection: Protection | None,
    spare: Mapping[str, float] | None = None,
    *,
    people: People | None = None,
    n_buckets: int | None = None,
) -> StoredPart:
    """Draw some of a batch's units under its policy, within the limits as they now stand.

    Args:
        rooms: For each of the policy's budgets.
        place: The trial's index, and the part's position or bucket.
        protection: From `under_policy`.
        spare: What earlier parts left of the other limits. A Dask bucket has none: it keeps
            every limit by itself.
        people: The units, if they have been read.
        n_buckets: Of a Dask table.
    """
    people = PeopleReader.of(snapshot).read(units.frame) if people is None else people
    require_memory(len(people), len(snapshot.arms))
    draw = Draw.of(snapshot, units, people, *place)
    rows, returning = only_where_possible(draw.rows, policy.offered), None
    if snapshot.settings.sticky:
        safe = rows if protection is None else only_where_possible(rows, protection.in_doubt)
        bucket = (place[1], n_buckets) if n_buckets else (0, 1)
        returning = draw.returning(snapshot, units, safe.allowed, place[0], bucket)
        rows = returning.pinned(rows)
    pairs = zip(rooms, policy.budgets, strict=True)
    allowances = [room.allowance(budget, rows) for room, budget in pairs]
    if protection is not None and len(rows) < CHECKED_ALONE:
        protection = protection.without_rows()
    ways = part_ways(snapshot, rows, policy, allowances, spare or {}, protection)
    kept = returning.in_words(rows.size) if returning is not None and returning.any_kept else ""
    found = solve(ways, policy.scores, preface=kept)

    def noted(arm: Tensor) -> dict[str, float]:
        usage = {SPARE + name: total for name, total in found.spare(arm).items()}
        return usage | {UNPROTECTED: found.unprotected_share * len(units.frame)}

    balanced = found.limits.hard.balanced
    return draw.pack(units.frame, policy, found.probabilities, balanced, returning, noted)


def unprotected_units(parts: Sequence[StoredPart]) -> float:
    """Of parts that `draw_part` made."""
    return sum(json.loads(part["usage"])[UNPROTECTED] for part in parts)


def assignment_table(arms: Arms, part: BatchPart, ids: pd.Series | None = None) -> pd.DataFrame:
    """`unit_id`, `trial_index`, `arm_name`, each parameter and `propensity` for a part's units.

    Args:
        ids: The part's ids as they were handed over, whose index the table then has.
    """
    arm, ids = part.arm.numpy(), part.units[UNIT_ID] if ids is None else ids
    columns = {UNIT_ID: ids.array.copy(), "trial_index": np.full(len(arm), part.slot[0])}
    columns |= {name: column.take(arm) for name, column in arms.columns.items()}
    columns["propensity"] = part.propensity().numpy().copy()
    return pd.DataFrame(columns, index=ids.index, copy=False)


def as_handed_over(arms: Arms, part: BatchPart, units: UnitTable) -> pd.DataFrame:
    """A new part's assignment, with the index and ids of the table that it came from."""
    return assignment_table(arms, part, units.frame[UNIT_ID])


def keyed(batch: Batch, key: object) -> Batch:
    """Name the batch's latest part, so that a retry finds it."""
    if key is None:
        return batch
    *earlier, latest = batch.stored["pieces"]
    return batch.updated(pieces=[*earlier, latest | {"key": str(key)}])
