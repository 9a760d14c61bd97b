"""What the rows of an effects table are: arms, the levels of a factor, or pools of arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.data.log import Log
from ax_rho.data.settings import ArmSelector
from ax_rho.data.tables.frames import as_text
from ax_rho.errors import InputError
from ax_rho.inference.pools import Pools

MOST_NAMED = 20  # in an error: an embedding has hundreds of columns

PoolsOption = Mapping[str, ArmSelector | Sequence[ArmSelector]]


@dataclass(frozen=True)
class Layout:
    """Rows that share a reference.

    Attributes:
        labels: the columns that say what each pool is.
        reference_column: the name and value of the column that says what the reference is.
        always_shown: (n_pools,) whether the row is listed even if it has no units.
    """

    pools: Pools
    labels: pd.DataFrame
    reference_column: tuple[str, str]
    always_shown: np.ndarray


def one_arm(log: Log, selector: ArmSelector) -> int:
    matches = log.arms.select(selector).nonzero()[:, 0]
    if len(matches) > 1:
        raise InputError(f"{selector!r} matches {len(matches)} arms; name one.")
    return int(matches)


def layouts_for(
    log: Log,
    reference: ArmSelector | None,
    factors: Sequence[str],
    pools: PoolsOption | None,
) -> list[Layout]:
    if factors and pools is not None:
        raise InputError("Give factors or pools, not both: each makes a table of its own.")
    if factors:
        return [_levels(log, name, reference) for name in factors]
    if pools is not None:
        return [_pools(log, pools, reference)]
    return [_live_arms(by_arm(log, reference)) if log.live_only else by_arm(log, reference)]


def by_arm(log: Log, reference: ArmSelector | None) -> Layout:
    arms = log.arms
    position = log.reference if reference is None else one_arm(log, reference)
    column = "reference_arm_name", arms.names[position]
    return Layout(Pools.of_arms(len(arms), position), arms.table, column, arms.live.numpy())


def _live_arms(whole: Layout) -> Layout:
    """The rows of `by_arm` for the arms in use, and for the reference."""
    reference = whole.pools.reference
    rows = np.union1d(np.flatnonzero(whole.always_shown), reference)
    pools = Pools(whole.pools.members[rows], int((rows < reference).sum()))
    labels = whole.labels.iloc[rows].reset_index(drop=True)
    return Layout(pools, labels, whole.reference_column, whole.always_shown[rows])


def _in_the_run(log: Log) -> Tensor:
    """(n_arms,) whether the arm was given in a batch that has outcomes, and is to be shown."""
    observed = (b for b in log.batches if any(part.metrics for part in b.parts))
    given = {arm.name for batch in observed for arm in batch.trial.arms}
    found = torch.tensor([name in given for name in log.arms.names])
    return found & log.arms.live if log.live_only else found


def _reference_arms(log: Log, reference: ArmSelector | None) -> Tensor:
    if reference is not None:
        return log.arms.select(reference)
    return torch.arange(len(log.arms)) == log.reference


def _levels(log: Log, name: str, reference: ArmSelector | None) -> Layout:
    arms, attributes = log.arms, list(log.arms.attributes)
    if name in arms.varying:
        values = pd.Series([as_text(arm.get(name)) for arm in arms.parameters])
    elif name in attributes:
        values = arms.attributes[name].astype(object).map(as_text, na_action="ignore")
    else:
        others = f", and the arms' attributes are {attributes[:MOST_NAMED]}" if attributes else ""
        raise InputError(
            f"factors names {name!r}; the parameters that vary are {list(arms.varying)}{others}."
        )
    codes, labels = pd.factorize(values.where(_in_the_run(log).numpy()))
    if len(labels) == 0:
        raise InputError(f"No arm with a value for {name!r} has an outcome yet.")
    members = torch.from_numpy(codes) == torch.arange(len(labels))[:, None]
    holding = (members & _reference_arms(log, reference)).any(1).nonzero()[:, 0].tolist()
    # A reference such as "size=large" leaves the other parameters with the default one.
    default = max(0, int(codes[log.reference]))
    position = holding[0] if len(holding) == 1 else default
    table = pd.DataFrame({"parameter": name, "level": labels, "n_arms": members.sum(1).numpy()})
    column = "reference_level", labels[position]
    return Layout(Pools(members, position), table, column, np.ones(len(labels), bool))


def _pools(log: Log, pools: PoolsOption, reference: ArmSelector | None) -> Layout:
    if not isinstance(pools, Mapping) or not pools:
        raise InputError('pools must name lists of arms, as in {"any offer": ["call", "coupon"]}.')
    arms, in_run, masks = log.arms, _in_the_run(log), {}
    for label, chosen in pools.items():
        listed: Any = chosen if pd.api.types.is_list_like(chosen) else [chosen]
        masks[as_text(label)] = (
            in_run & sum(map(arms.select, listed), torch.zeros(len(arms))).bool()
        )
        if not masks[as_text(label)].any():
            raise InputError(f"The pool {label!r} holds no arm that has an outcome yet.")
    if reference is not None and as_text(reference) in masks:
        base = as_text(reference)
    else:
        wanted = _reference_arms(log, reference)
        holding = [label for label, mask in masks.items() if mask[wanted].all()]
        base = holding[0] if holding else _reference_label(log, reference, masks)
        masks.setdefault(base, wanted)
    members = torch.stack(list(masks.values()))
    if (shared := (members.sum(0) > 1).nonzero()).numel():
        first, second, *_ = (label for label, mask in masks.items() if mask[shared[0]])
        name = arms.names[int(shared[0])]
        raise InputError(f"Arm {name} is in both {first!r} and {second!r}; pools may share no arm.")
    table = pd.DataFrame({"pool": list(masks), "n_arms": members.sum(1).numpy()})
    found = Pools(members, list(masks).index(base))
    return Layout(found, table, ("reference_pool", base), np.ones(len(masks), bool))


def _reference_label(log: Log, reference: ArmSelector | None, taken: Mapping) -> str:
    if reference is not None:
        return as_text(reference)
    label = "first arm" if log.arms.status_quo is None else "status quo"
    return f"{label} (reference)" if label in taken else label
