"""Results for a part of a long run: its latest batches, and the arms that are still in use."""

from dataclasses import replace
from numbers import Integral

from ax_rho.data.snapshot import Snapshot
from ax_rho.errors import InputError


def limited(snapshot: Snapshot, last_batches: int | None, live_only: bool) -> Snapshot:
    """A view of the `last_batches` that have outcomes, and of later ones.

    Its first arm is the oldest that is still in use, which has met the most of the others.
    """
    is_count = isinstance(last_batches, Integral) and not isinstance(last_batches, bool)
    if last_batches is not None and not (is_count and last_batches >= 1):
        raise InputError(f"last_batches is {last_batches!r}; give a whole number from 1, or None.")
    if live_only not in (True, False):
        raise InputError(f"live_only is {live_only!r}; it must be True or False.")
    if last_batches is None and not live_only:
        return snapshot
    observed = [b for b in snapshot.batches if any(part.metrics for part in b.parts)]
    recent = observed[-(last_batches or len(observed)) :]
    start = recent[0].index if len(recent) < len(observed) else 0
    arms = snapshot.arms
    given = {arms.positions_by_name[arm.name] for batch in recent for arm in batch.trial.arms}
    return replace(
        snapshot,
        batches=[batch for batch in snapshot.batches if batch.index >= start],
        trials=[trial for trial in snapshot.trials if trial.index >= start],
        live_only=live_only,
        first_arm=min(given, key=lambda arm: (not arms.live[arm], arm), default=0),
    )
