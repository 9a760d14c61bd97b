"""Draws arms for a table of units, and keeps the result on their trial."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from torch import Tensor

from ax_rho.core.draw import draw
from ax_rho.core.limits import InfeasibleLimits
from ax_rho.errors import InputError
from ax_rho.plugin import caps, rules
from ax_rho.plugin.batch_policy import BatchPolicy
from ax_rho.plugin.cohort import Cohort, Reader, require_an_arm
from ax_rho.plugin.id_index import all_pieces, id_index
from ax_rho.plugin.ledger import Ledger
from ax_rho.plugin.planning import Planned, plan_batch
from ax_rho.plugin.population import profiles
from ax_rho.plugin.records import FORMAT, KEY, Piece, Record, Stored
from ax_rho.tables import codec
from ax_rho.tables.frames import first_row, select, storable
from ax_rho.tables.ids import UNIT_ID, keys_of, mix, require_distinct

PLANNING_ORDER = 1  # Sets the order in which rows are sampled apart from that of the draw.


@dataclass(frozen=True)
class Arrivals:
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
    def columns(ledger: Ledger, keep: Sequence[str] = ()) -> list[str]:
        settings = ledger.settings
        needed = [UNIT_ID, *ledger.features, *ledger.rule_columns, *settings.group_columns, *keep]
        return needed if settings.cluster is None else [*needed, settings.cluster]

    @classmethod
    def of(
        cls,
        ledger: Ledger,
        units: pd.DataFrame,
        keep: Sequence[str] = (),
        expected_units: int | None = None,
    ) -> "Arrivals":
        frame = select(units, cls.columns(ledger, keep), "The units table")
        if len(frame) == 0:
            raise InputError("The units table has no rows.")
        if expected_units is not None and expected_units < len(frame):
            raise InputError(
                f"expected_units is {expected_units}, but {len(frame)} are here already."
            )
        keys = keys_of(frame[UNIT_ID])
        require_distinct(keys, frame[UNIT_ID], "A unit may be in a batch only once.")
        return cls(frame, keys, expected_units)


def draw_salt(ledger: Ledger, trial_index: int, position: int) -> int:
    # Two experiments with one seed must not give the same people the same luck.
    experiment = ledger.experiment
    identity = experiment.name if experiment.has_name else None
    parameters = sorted(experiment.search_space.parameters)
    return ledger.salt("draw", identity, parameters, trial_index, position)


@dataclass(frozen=True)
class _Draw:
    """The rows that get an arm each: the units, or their clusters."""

    rows: Cohort
    member: Tensor | None  # (n_units,): each unit's row, for clusters
    keys: np.ndarray
    salt: int
    folder: str | None  # for the rows, if they are not kept inside the experiment

    @classmethod
    def of(cls, ledger: Ledger, arrivals: Arrivals, cohort: Cohort, *place: int) -> "_Draw":
        salt = draw_salt(ledger, *place)
        folder = ledger.properties.get("rows") if arrivals.outline is None else None
        if (column := ledger.settings.cluster) is None:
            return cls(cohort, None, arrivals.keys, salt, folder)
        keys, index = np.unique(keys_of(arrivals.frame[column]), return_inverse=True)
        member = torch.from_numpy(index).to(cohort.size.device)
        rows = cohort.merged(member)
        if rows.allowed.dim() == 2:
            require_an_arm(rows.allowed[member], arrivals.frame, "the whole cluster of ")
        return cls(rows, member, keys, salt, folder)

    def order(self, purpose: int) -> Tensor:
        order = np.argsort(mix(self.keys, self.salt ^ purpose))
        return torch.from_numpy(order).to(self.rows.size.device)

    def pack(
        self,
        frame: pd.DataFrame,
        policy: BatchPolicy,
        probabilities: Tensor,
        balanced: list[Tensor],
    ) -> Stored:
        generator = torch.Generator().manual_seed(self.salt)
        arm = draw(probabilities.expand(len(self.rows), -1), self.order(0), generator, balanced)
        usage = caps.usage(policy.caps, self.rows, arm)
        if all((table == probabilities[:1]).all() for table in (probabilities[:9], probabilities)):
            probabilities = probabilities[:1]
        elif self.member is not None:
            probabilities = probabilities[self.member]
        arm = arm if self.member is None else arm[self.member]
        return Piece.pack(storable(frame), arm, probabilities, usage, self.folder)


@dataclass(frozen=True)
class Draft:
    """A drawn batch that has no trial yet."""

    planned: Planned
    stored: Stored
    arrivals: Arrivals
    design: Tensor

    @property
    def token(self) -> str:
        return self.stored["pieces"][0]["token"]


def draft_batch(
    ledger: Ledger,
    arrivals: Arrivals,
    batches_left: int | None,
    *,
    trial_index: int | None = None,
    weights: Tensor | None = None,
    most_arms: int | None = None,
) -> Draft:
    """Plan and draw a batch. The ledger's encoding must cover the arrivals."""
    cohort = Reader.of(ledger).read(arrivals.frame)
    index = ledger.next_index if trial_index is None else trial_index
    rows = _Draw.of(ledger, arrivals, cohort, index, 0)
    planned = plan_batch(
        ledger,
        rows.rows,
        rows.order(PLANNING_ORDER),
        batches_left,
        n_units=arrivals.expected_units,
        weights=weights,
        most_arms=most_arms,
    )
    stored = {
        "format": FORMAT,
        "arms": json.dumps(ledger.arms.parameters),
        "encoding": codec.dumps(ledger.encoding),
        "policy": codec.dumps(planned.policy),
        "memory": codec.dumps(planned.memory) if planned.memory else None,
        "unprotected_share": planned.report["unprotected_share"],
        "accepting_units": arrivals.expected_units is not None,
        "pieces": [
            rows.pack(arrivals.frame, planned.policy, planned.probabilities, planned.balanced)
        ],
    }
    stored["crc32"] = Record.checksum(stored)
    return Draft(planned, stored, arrivals, cohort.design.cpu())


def adopt(trial: BaseTrial, draft: Draft) -> None:
    """Put a draft's rows on its trial, and spare the memo from decoding what is at hand."""
    trial.update_run_metadata({KEY: draft.stored})
    ledger = Ledger(trial.experiment)
    (piece,) = ledger.record(trial.index).pieces
    ledger.memo.put("units", piece.token, storable(draft.arrivals.frame).reset_index(drop=True))
    ledger.memo.put("design", (piece.token, ledger.encoding), draft.design)
    ledger.memo.put(("keys", piece.slot), piece.token, draft.arrivals.keys.copy())
    if ledger.settings.cluster is None:
        table = draft.planned.probabilities.cpu().expand(len(piece), -1)
        ledger.memo.put("propensity", piece.token, table.gather(1, piece.arm[:, None])[:, 0])
    profiles(ledger, [piece])


def draft_from_weights(ledger: Ledger, trial: BatchTrial, arrivals: Arrivals) -> Draft:
    """Draw from the weights of a trial that another generator made, within the same limits."""
    ledger = ledger.covering(arrivals.to_encode)
    weights = torch.zeros(len(ledger.arms), dtype=torch.float64)
    for arm, weight in trial.arm_weights.items():
        weights[ledger.arms.index(arm.parameters)] += weight
    # Its arms may be points of a continuous range that are not among ours.
    ledger.arms = replace(ledger.arms, live=(weights > 0) & ~ledger.arms.retired)
    return draft_batch(
        ledger, arrivals, ledger.settings.batches, trial_index=trial.index, weights=weights
    )


def stored_policy(ledger: Ledger, record: Record) -> BatchPolicy:
    text = record.stored["policy"]
    policy: BatchPolicy = ledger.memo.get("policy", text, lambda: codec.loads(text))
    n_arms = len(policy.offered)
    arms = ledger.arms
    return replace(policy, arm_names=arms.names[:n_arms], arm_parameters=arms.parameters[:n_arms])


def _require_new(ledger: Ledger, record: Record, arrivals: Arrivals) -> None:
    index, pieces = id_index(ledger), all_pieces(ledger)
    first, count = index.span(arrivals.keys)
    latest = index.piece[(first + count - 1).clip(min=0)]
    again = (count > 0) & (np.array([piece.slot[0] for piece in pieces])[latest] == record.index)
    if again.any():
        raise InputError(
            f"{first_row(arrivals.frame[UNIT_ID], again)}, which is already in the batch."
        )
    if (column := ledger.settings.cluster) is not None:
        seen = np.concatenate([keys_of(piece.units[column]) for piece in record.pieces])
        if (split := np.isin(keys_of(arrivals.frame[column]), seen)).any():
            raise InputError(
                f"{first_row(arrivals.frame[column], split)}, a cluster that already has its arm. "
                "Hand over each cluster whole."
            )


def draw_piece(
    ledger: Ledger,
    policy: BatchPolicy,
    arrivals: Arrivals,
    allowances: Sequence[float],
    place: tuple[int, int],
    *,
    shares: bool = False,
) -> Stored:
    """Draw more units under a batch's policy, using at most `allowances` of its caps.

    With `shares`, these units by themselves also keep to the bounds on shares.
    """
    cohort = replace(policy.reader, device=ledger.settings.device).read(arrivals.frame)
    live = ledger.arms.live[: len(policy.offered)].to(cohort.allowed)
    allowed = policy.allowed(cohort) & live
    require_an_arm(allowed.expand(len(cohort), -1), arrivals.frame)
    rows = _Draw.of(ledger, arrivals, cohort.limited_to(allowed), *place)
    hard = caps.harden(policy.caps, allowances, rows.rows)
    people = rows.rows.limited_to(hard.allowed)
    if not people.allowed.any(-1).all():
        raise InfeasibleLimits(
            f"{'; '.join(c.name for c in policy.caps)} leave no arm for these units."
        )
    scores = policy.scores(people, unpriced=[cap.name for cap in hard.caps])
    limits = [*hard.limits, *(rules.share_limits(ledger, people) if shares else ())]
    probabilities = rules.feasible_set(people, policy.reserve, limits).try_project(scores)
    if probabilities is None:  # What is left of a budget may not afford the floor.
        reserve = replace(policy.reserve, floor=0 * policy.reserve.floor)
        probabilities = rules.feasible_set(people, reserve, limits).project(scores)
    return rows.pack(arrivals.frame, policy, probabilities, hard.balanced)


def add_piece(ledger: Ledger, record: Record, arrivals: Arrivals) -> Record:
    """Assign more units in a running batch. Its hard limits hold for all its units so far."""
    _require_new(ledger, record, arrivals)
    encoding = ledger.covering(arrivals.frame).encoding
    policy = stored_policy(ledger, record)
    n_units = record.n_units + len(arrivals.frame)
    allowances = [cap.allowance(n_units) - record.used(cap.name) for cap in policy.caps]
    piece = draw_piece(ledger, policy, arrivals, allowances, (record.index, len(record.pieces)))
    changes = {"pieces": [*record.stored["pieces"], piece], "encoding": codec.dumps(encoding)}
    return record.updated(**changes, crc32=Record.checksum(record.stored | changes))


def assignment_table(ledger: Ledger, piece: Piece) -> pd.DataFrame:
    """`unit_id`, `trial_index`, `arm_name`, each parameter and `propensity` for a piece's units."""
    arm = piece.arm
    table = ledger.arms.table.take(arm.numpy()).reset_index(drop=True)
    table.insert(0, "trial_index", piece.slot[0])
    table.insert(0, UNIT_ID, piece.units[UNIT_ID])
    propensity = piece.memo.peek("propensity", piece.token)
    if propensity is None:
        propensity = piece.probabilities().gather(1, arm[:, None])[:, 0]
    return table.assign(propensity=propensity.numpy())


def keyed(record: Record, key: object) -> Record:
    """Name the record's latest piece, so that a retry finds it."""
    if key is None:
        return record
    *earlier, latest = record.stored["pieces"]
    return record.updated(pieces=[*earlier, latest | {"key": str(key)}])


def in_order(
    ledger: Ledger, piece: Piece, frame: pd.DataFrame, keys: np.ndarray
) -> pd.DataFrame | None:
    """A piece's assignment row for row with `frame`; None unless they hold the same units."""
    rows = pd.Index(piece.keys).get_indexer(keys)
    if len(rows) != len(piece) or (rows < 0).any():
        return None
    table = assignment_table(ledger, piece).take(rows).set_axis(frame.index)
    return table.assign(unit_id=frame[UNIT_ID].array)


def retried(ledger: Ledger, key: str, arrivals: Arrivals) -> pd.DataFrame | None:
    """The assignment already made under `key`, in the order of `arrivals`, or None."""
    for piece in all_pieces(ledger):
        if piece.stored["key"] == key:
            if (table := in_order(ledger, piece, arrivals.frame, arrivals.keys)) is None:
                used_for = "a Dask table" if piece.partitioned else "other units"
                raise InputError(
                    f"The key {key!r} was used for {used_for}, in trial {piece.slot[0]}."
                )
            return table
    return None
