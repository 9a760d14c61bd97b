"""The parts of a batch that is fed many times, as a row each.

Ax keeps a trial's metadata in one cell, so adding a part there would rewrite all the earlier
ones. They return to that cell when the trial ends.
"""

import json
import operator
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, count
from typing import Any

import sqlalchemy as sa
from ax.core.base_trial import BaseTrial
from sqlalchemy.orm.attributes import set_committed_value

from ax_rho.ax_bridge.carried import OPEN_BATCH
from ax_rho.data.batches import KEY
from ax_rho.errors import DamagedStateError

_MOST_IN_ONE_CELL = 8

PARTS = sa.Table(
    "ax_rho_part",
    sa.MetaData(),
    sa.Column("trial_id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("part", sa.Text, nullable=False),
)
_INSERT = PARTS.insert()


def kept_apart(trial: BaseTrial) -> bool:
    parts = trial.run_metadata.get(KEY, {}).get("pieces", ())
    return trial.status.is_running and len(parts) > _MOST_IN_ONE_CELL


def outline(metadata: dict[str, Any]) -> dict[str, Any]:
    """A trial's metadata with a count in place of its parts, under a key that no reader trusts."""
    others = {key: value for key, value in metadata.items() if key != KEY}
    return others | {OPEN_BATCH: metadata[KEY] | {"pieces": len(metadata[KEY]["pieces"])}}


def write(connection: sa.Connection, trial_id: int, new: Sequence, old: Sequence) -> None:
    """Bring a trial's rows from `old` to `new`. A part that changes is a new object."""
    replaced = list(compress(count(), map(operator.is_not, new, old)))
    if not old:  # A database that was set up in format 2 may lack the table.
        PARTS.create(connection, checkfirst=True)
    if not old or len(new) < len(old):
        connection.execute(
            PARTS.delete().where(
                PARTS.c.trial_id == trial_id, PARTS.c.position >= min(len(new), len(old))
            )
        )
    if replaced:
        update = PARTS.update().where(
            PARTS.c.trial_id == trial_id, PARTS.c.position == sa.bindparam("at")
        )
        connection.execute(update, [{"at": at, "part": json.dumps(new[at])} for at in replaced])
    if added := range(len(old), len(new)):
        rows = [{"trial_id": trial_id, "position": at, "part": json.dumps(new[at])} for at in added]
        connection.execute(_INSERT, rows)


def rejoin(connection: sa.Connection, trial_rows: Sequence[Any]) -> frozenset[int]:
    """Put the parts back into the trials just read; returns the indices of those that had any."""
    apart = {row.id: row for row in trial_rows if OPEN_BATCH in (row.run_metadata or {})}
    found = defaultdict(list)
    if apart and sa.inspect(connection).has_table(PARTS.name):
        query = PARTS.select().where(PARTS.c.trial_id.in_(apart)).order_by(PARTS.c.position)
        for part in connection.execute(query):
            found[part.trial_id].append(json.loads(part.part))
    for trial_id, row in apart.items():
        metadata = dict(row.run_metadata)
        batch = metadata.pop(OPEN_BATCH)
        if len(found[trial_id]) != batch["pieces"]:
            raise DamagedStateError(
                f"Trial {row.index} is damaged in the database: {len(found[trial_id])} of its "
                f"{batch['pieces']} parts are left. Restore the database from a backup."
            )
        whole = metadata | {KEY: batch | {"pieces": found[trial_id]}}
        set_committed_value(row, "run_metadata", whole)
    return frozenset(row.index for row in apart.values())
