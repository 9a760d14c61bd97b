"""What a change in mid-run means for the batches so far, and which changes are refused."""

from ax_rho.batch.outcomes import publish
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.experiment.waiting import recounted


def apply_strategy(snapshot: Snapshot) -> None:
    """Bring the stored batches into line with a new strategy."""
    for batch in snapshot.batches:
        begun = any(part.attached_metrics for part in batch.parts)
        if begun and (changed := recounted(snapshot, batch)) is not batch:
            publish(snapshot, changed)
