"""What last time's arm does to this time's outcome, where those who return are drawn afresh.

To roll an arm out is to give it every time. If last time's arm is shown to bear on a metric, then
of those who return only the ones who drew the same arm again tell what that does. Last time's draw
was random, so weighted by one over its probability they stand for all the rest, whatever form the
carry-over takes. Until it is shown, every row counts and nothing is lost.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.data import workers
from ax_rho.data.batches import Batch, BatchPart
from ax_rho.data.goals import Target
from ax_rho.data.id_index import repeating_trials
from ax_rho.data.independence import RETURN_SIGNIFICANCE, Draws, p_values
from ax_rho.data.log import Log, once
from ax_rho.data.observations import BatchRows, UnitRows, outcome_of, probability_reader, usable
from ax_rho.data.steering import unconfounded
from ax_rho.data.visits import Visits, cluster_keys, earlier_batches, last_visits
from ax_rho.linalg import block_rows


@once
def carries_over(log: Log, learned: Target) -> bool:
    """Whether last time's arm is shown to bear on a sum of metrics."""
    if log.settings.sticky:
        return False
    trials = repeating_trials(log) if log.cluster is None else None
    batches = [
        b for b in log.batches[1:] if b.counted_parts and (trials is None or b.index in trials)
    ]
    if not batches:
        return False
    sums = torch.stack([_tested(log, batch, learned) for batch in batches]).sum(0)
    # A rule that keeps people on an arm or off it, as a frequency cap does, will go on doing so.
    is_fresh = p_values(sums[..., -1:]).min() >= RETURN_SIGNIFICANCE / len(log.arms)
    return bool(is_fresh and p_values(sums[..., :-1]).min() < RETURN_SIGNIFICANCE)


def _groups(batch: Batch) -> list[Sequence[BatchPart]]:
    """The parts that can be held together."""
    parts = batch.counted_parts
    return [[part] for part in parts] if batch.partitioned else [parts]


def _tested(log: Log, batch: Batch, learned: Target) -> Tensor:
    def add_up() -> Tensor:
        test = partial(_sums, log, batch, learned)
        return torch.stack(workers.each(test, _groups(batch), batch.partitioned)).sum(0)

    earlier = [other.index for other in earlier_batches(log, batch.index)]
    key = batch.version_for(dict(learned)), earlier, log.encoding, log.strategy, len(log.arms)
    return log.cache.get(("carried over", batch.index, learned), key, add_up)


def _sums(log: Log, batch: Batch, learned: Target, parts: Sequence[BatchPart]) -> Tensor:
    """`Draws.sums` (3, n_arms, 3) of last time's draw of each arm, against three things.

    They are this time's residual; that of the people who are on the arm now, which shows an arm
    that wears off; and being on it now, which shows draws that are not fresh.
    """
    n_arms = len(log.arms)
    sums = torch.zeros(3, n_arms, 3, dtype=torch.float64)
    outcome = np.concatenate(
        [np.where(usable(log, batch, p), outcome_of(p, learned), np.nan) for p in parts]
    )
    seen = ~np.isnan(outcome)
    member, keys = pd.factorize(np.concatenate([cluster_keys(log, p) for p in parts])[seen])
    if not (visits := list(last_visits(log, batch.index, pd.Index(keys)))):
        return sums
    arm = torch.cat([part.arm for part in parts])[seen]
    design = torch.cat([part.design(log.encoding) for part in parts])[seen]
    member = torch.from_numpy(member)
    # A cluster is one draw.
    residual = torch.bincount(member, _residuals(design, arm, torch.from_numpy(outcome[seen])))
    arm = arm.new_empty(len(keys)).index_put_((member,), arm)
    for here, last_arm, probabilities, propensity in _last_draws(log, visits):
        draws = Draws.of(last_arm, probabilities, propensity)
        values = torch.stack([residual[here], torch.ones_like(residual[here])], 1)
        on_it_now = draws.where(arm[here, None] == torch.arange(n_arms))
        sums += torch.cat([draws.sums(values[:, :1]), on_it_now.sums(values)], -1)
    return sums


def _last_draws(
    log: Log, visits: Iterable[tuple[np.ndarray, BatchPart, np.ndarray]]
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """`last_visits` in blocks: positions, and their arms, probabilities and propensities."""
    size = block_rows(torch.device("cpu"), len(log.arms))
    for positions, part, rows in visits:
        read, arm, propensity = probability_reader(log, part), part.arm, part.propensity()
        blocks = (torch.from_numpy(at).split(size) for at in (positions, rows))
        for here, there in zip(*blocks, strict=True):
            yield here, arm[there], read(there), propensity[there]


def _residuals(design: Tensor, arm: Tensor, outcome: Tensor) -> Tensor:
    """Outcomes less their arm's mean and a line in the features, which would only add noise."""
    table = torch.cat([design[:, 1:], outcome[:, None]], 1)
    count = torch.bincount(arm)
    totals = table.new_zeros(len(count), table.shape[1]).index_add_(0, arm, table)
    table = table - totals[arm] / count[arm, None]
    products = table.T @ table
    slopes = torch.linalg.pinv(products[:-1, :-1], hermitian=True) @ products[:-1, -1]
    residual = table[:, -1] - table[:, :-1] @ slopes
    # What is left of an outcome with no noise is rounding, which may follow any pattern.
    return residual.where(residual.abs() > 1e-9 * outcome.abs().max(), 0.0)


def chance_kept(log: Log, trial_index: int, keys: np.ndarray, arm: Tensor) -> Tensor:
    """For rows of a trial, the probability of last time's draw if it gave the same `arm`.

    It is infinite for those who drew another, and NaN for those who could not have had this one.
    They count as newcomers, or nothing could be learned of a new arm.
    """
    member, distinct = pd.factorize(keys)
    now = arm.new_empty(len(distinct)).index_put_((torch.from_numpy(member),), arm)
    chance = torch.full((len(distinct),), torch.nan, dtype=torch.float64)
    visits = last_visits(log, trial_index, pd.Index(distinct))
    for here, last_arm, probabilities, propensity in _last_draws(log, visits):
        was_open = probabilities.gather(1, now[here, None])[:, 0] > 0
        chance[here] = propensity.where(last_arm == now[here], torch.inf).where(was_open, torch.nan)
    return chance[member]


def keeping_to_arms(log: Log, learned: Target, batches: list[BatchRows]) -> list[BatchRows]:
    """A model's rows; if anything carries over, those that tell what keeping to an arm does."""
    if not carries_over(log, learned):
        return batches
    visits, by_index = Visits.of(log, log.batches), {batch.index: batch for batch in log.batches}
    n_rows = sum(batch.n_units for batch in log.batches)
    returning = round(visits.n_returning / n_rows, 1)  # Rounded, as a new value refits every batch.

    def kept(rows: BatchRows) -> BatchRows:
        batch = by_index[rows.label]
        parts = batch.counted_parts
        groups = [[part] for part in parts] if len(rows.parts) == len(parts) else [parts]
        readers = zip(rows.parts, groups, strict=True)
        earlier = tuple(other.index for other in earlier_batches(log, batch.index))
        return replace(
            rows,
            version=(rows.version, earlier, returning),
            parts=tuple(partial(_kept_rows, log, *reader, returning) for reader in readers),
        )

    return [kept(rows) for rows in batches]


def _kept_rows(
    log: Log, read: Callable[[], UnitRows], parts: Sequence[BatchPart], returning: float
) -> UnitRows:
    """The rows of newcomers and of those who kept their arm.

    If a share k of those who return kept an arm, each stands for 1 / k. With a share r of the run's
    rows `returning`, that multiplies a mean's variance by `1 - r + r / k`, and all weights are
    divided by as much. So newcomers count no more than their share, even in the first batch.
    """
    rows = read()
    if rows.keys is None or len(rows.arm) == 0:
        return rows
    position = pd.Index(np.concatenate([part.keys for part in parts])).get_indexer(rows.keys)
    keys = np.concatenate([cluster_keys(log, part) for part in parts])[position]
    chance = chance_kept(log, parts[0].slot[0], keys, rows.arm)
    is_new, kept, outcome = chance.isnan(), chance.isfinite(), rows.net(rows.outcome)
    weight = is_new.to(outcome)
    if kept.any():
        everyone = torch.ones(1, len(log.arms), dtype=torch.bool).expand(int(kept.sum()), -1)
        weight[kept] = unconfounded(
            rows.design[kept], rows.arm[kept], outcome[kept], chance[kept], everyone
        )[0]

    def of_arm(values: Tensor) -> Tensor:
        return torch.bincount(rows.arm, values.to(outcome))[rows.arm]

    # Where few return, the arm's share of the batch says how many would have kept it.
    share = of_arm(torch.ones_like(outcome)) / len(outcome)
    share_kept = (of_arm(weight * kept) + share) / (of_arm(~is_new) + 1)
    weight = weight.where(is_new, weight / share_kept) / (1 - returning + returning / share_kept)
    used = is_new | kept
    return UnitRows(
        rows.design[used],
        rows.arm[used],
        outcome[used],
        (weight * rows.units)[used],
        keys=rows.keys[used.numpy()],
    )
