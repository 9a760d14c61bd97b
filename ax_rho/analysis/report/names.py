"""What a report's reader calls the metrics, the features and the arms."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ax_rho.analysis.wording import arm_labels
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.errors import InputError


def with_names(snapshot: Snapshot, names: Mapping[ArmSelector, str]) -> Snapshot:
    """A view whose `shown` gives the reader's word for a metric, a feature or an arm's name."""
    columns = [*snapshot.experiment.metrics, *snapshot.features, *snapshot.arms.varying]
    found = {}
    for name, words in names.items():
        if not (isinstance(words, str) and words.strip()):
            raise InputError(f"names gives {words!r} for {name!r}, where text is needed.")
        found[str(name) if name in columns else _one_arm(snapshot, name, columns)] = words
    view = replace(snapshot, display_names=found)
    ((label, count),) = Counter(arm_labels(view)).most_common(1)
    if count > 1:
        raise InputError(f"names leaves {count} arms called {label!r}.")
    return view


def _one_arm(snapshot: Snapshot, selector: ArmSelector, columns: list[str]) -> str:
    try:
        chosen = snapshot.arms.select(selector).nonzero()[:, 0].tolist()
    except InputError as error:
        raise InputError(f"names has {selector!r}, which is none of {columns}. {error}") from None
    if len(chosen) > 1:
        raise InputError(f"names has {selector!r}, which means {len(chosen)} arms; name one.")
    return snapshot.arms.names[chosen[0]]
