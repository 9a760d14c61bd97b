"""Each arm's mean and its difference from a reference arm, as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from ax.exceptions.core import DataRequiredError
from torch import Tensor

from ax_rho.analysis.wording import OK, notes, statuses
from ax_rho.data.bands import Bands
from ax_rho.data.evidence import evidence_of, reported_metrics
from ax_rho.data.goals import Target, target_of
from ax_rho.data.headcount import sample_people
from ax_rho.data.log import once
from ax_rho.data.settings import ArmSelector
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import Ratio
from ax_rho.data.tables.frames import kind_of, select
from ax_rho.data.waiting import waiting_note
from ax_rho.errors import InputError
from ax_rho.inference.cells import ROUNDING
from ax_rho.inference.estimator import Estimates
from ax_rho.inference.intervals import holm, interval, lift, p_value
from ax_rho.inference.layouts import Layout, PoolsOption, by_arm, layouts_for
from ax_rho.inference.measures import Key, KnownMean, Mean, Measure, RatioOfMeans
from ax_rho.inference.pools import Effects, changes_who_returns, estimate_pools
from ax_rho.inference.working_model import WorkingModel

ALL_UNITS, SELECTIVE = "all units", "changes who comes back"
MEAN = ["mean", "ci_low", "ci_high"]
DIFFERENCE = ["difference", "difference_low", "difference_high"]
LIFT = ["lift", "lift_low", "lift_high"]
EXTRA = ["extra_outcomes", "extra_outcomes_low", "extra_outcomes_high"]
COST_PER_EXTRA = ["cost_per_extra", "cost_per_extra_low", "cost_per_extra_high"]
_N_DESCRIBED = "_n_described"
# `by=` cuts a number that has more values than a clock has hours into this many bands.
MOST_VALUES, N_BANDS = 24, 4


class NoOutcomes(InputError, DataRequiredError):
    """It is too early to estimate anything."""

    @classmethod
    def in_(cls, snapshot: Snapshot) -> "NoOutcomes":
        words = "No batch of units has outcomes that count yet, so there is nothing to estimate."
        return cls(f"{words} {waiting_note(snapshot)}".strip())


@dataclass(frozen=True)
class Reading:
    """How sure intervals are to be, and whether they will be read after every batch."""

    level: float = 0.95
    always_valid: bool = False

    def __post_init__(self) -> None:
        if not 0.5 <= self.level < 1:
            raise InputError(
                f"level is {self.level}; it must be at least 0.5 and below 1, such as 0.95."
            )


def objective_as_stated(snapshot: Snapshot) -> tuple[str, Target, float]:
    """The objective's name, its weights as reported, and +1 or -1 for which way is better."""
    snapshot.goals.require_one()
    objective = snapshot.goals.objective
    if len(objective) == 1:
        ((name, weight),) = objective
        return name, target_of(name), float(np.sign(weight))
    return snapshot.goals.expression, objective, 1.0


def effects_table(
    snapshot: Snapshot,
    *,
    metrics: Sequence[str] | None = None,
    reference: ArmSelector | None = None,
    by: str | Sequence[str] | None = None,
    factors: str | Sequence[str] | None = None,
    pools: PoolsOption | None = None,
    cost: str | None = None,
    level: float = 0.95,
    always_valid: bool = False,
) -> pd.DataFrame:
    """See `BatchClient.estimate_effects`."""
    reading, by = Reading(level, always_valid), _names(by)
    groups = [_banded(snapshot, name) for name in by]
    targets, cost = named_targets(snapshot, metrics), cost_metric(snapshot, cost)
    measures = {name: measure_of(snapshot, target) for name, target in targets.items()}
    if cost is not None and cost not in measures:
        measures[cost] = cost_measure(snapshot, cost, next(iter(targets.values())))

    def place(key: Key) -> list:
        bands = (each.labels if isinstance(each, Bands) else () for each in groups)
        return [
            ([*order, label].index(label), label)
            for order, label in zip(bands, key[1], strict=True)
        ]

    tables: dict[str, list[pd.DataFrame]] = {name: [] for name in targets}
    for layout in layouts_for(snapshot, reference, _names(factors), pools):
        found = estimate_pools(snapshot, measures, layout.pools, groups)
        results = {key: results_of(parts, reading) for key, parts in found.items()}
        for name, group in sorted((key for key in found if key[0] in targets), key=place):
            table = results[name, group]
            if cost is not None:
                table = with_costs(snapshot, table, name, results.get((cost, group)), cost)
            note = notes(snapshot, found[name, group][0].estimates, targets[name])
            values = dict(zip(by, group, strict=True))
            tables[name].append(labelled(table, layout, name, note, values))
    if not (by_metric := [pd.concat(found) for found in tables.values() if found]):
        raise NoOutcomes.in_(snapshot)
    for table in by_metric:
        table["p_adjusted"] = holm(torch.tensor(table["p_value"].to_numpy())).numpy()
    return pd.concat(by_metric, ignore_index=True)


def _names(option: str | Sequence[str] | None) -> list[str]:
    return [option] if isinstance(option, str) else list(dict.fromkeys(option or ()))


def _banded(snapshot: Snapshot, name: str) -> str | Bands:
    """A column's bands if it holds numbers or dates with many values; otherwise its name."""
    column = select(sample_people(snapshot), [], "units", [name]).get(name)
    if column is None or kind_of(column) == "category" or column.nunique() <= MOST_VALUES:
        return name
    return Bands.of(column, N_BANDS)


def named_targets(snapshot: Snapshot, metrics: Sequence[str] | None = None) -> dict[str, Target]:
    """By default the objective, and then every metric that has unit outcomes."""
    observed = {metric: target_of(metric) for metric in reported_metrics(snapshot)}
    if not observed:
        raise NoOutcomes.in_(snapshot)
    available = (
        {} if snapshot.goals.several else dict([objective_as_stated(snapshot)[:2]])
    ) | observed
    wanted = _names(metrics) or list(available)
    if unknown := [metric for metric in wanted if metric not in available]:
        raise InputError(f"{unknown[0]!r} has no unit outcomes; these have: {list(observed)}.")
    return {metric: available[metric] for metric in wanted}


@once
def measure_of(snapshot: Snapshot, target: Target) -> Measure:
    ratio = snapshot.derived.get(target[0][0])
    if len(target) > 1 or not isinstance(ratio, Ratio):
        return Mean(WorkingModel(evidence_of(snapshot, target)))
    above, below = (WorkingModel(evidence_of(snapshot, target_of(name))) for name in ratio.inputs)
    return RatioOfMeans(above, below)


def cost_metric(snapshot: Snapshot, cost: str | None) -> str | None:
    """The metric named; by default the one whose values are known in advance, if only one is."""
    known = snapshot.known_metrics
    if cost is None:
        return known[0] if len(known) == 1 else None
    if cost not in (choices := [*known, *reported_metrics(snapshot)]):
        raise InputError(f"cost is {cost!r}, which is not one of the metrics {choices}.")
    return cost


def cost_measure(snapshot: Snapshot, cost: str, outcome: Target) -> Measure:
    if cost in snapshot.known_metrics:
        return KnownMean(target_of(cost), outcome)
    return measure_of(snapshot, target_of(cost))


def results_of(parts: Sequence[Effects], reading: Reading) -> pd.DataFrame:
    """A row of numbers for each pool, indexed by its position."""
    tables = [_results(part, reading)[part.wanted.numpy()] for part in parts]
    return tables[0] if len(tables) == 1 else pd.concat(tables).sort_index()


def _results(part: Effects, reading: Reading) -> pd.DataFrame:
    estimates, pools, always_valid = part.estimates, part.pools, reading.always_valid
    ends = interval(estimates, reading.level, always_valid=always_valid)
    values = torch.stack([estimates.value, *ends])
    lifts = torch.stack(lift(estimates, reading.level, always_valid=always_valid))
    lifts = lifts.where(estimates.value.isfinite(), torch.nan)[:, pools.differences]
    chance = p_value(estimates, always_valid=always_valid)[pools.differences]
    lifts[:, pools.reference], chance[pools.reference] = 0.0, torch.nan
    columns = within_range(part, values[:, pools.means], values[:, pools.differences], lifts)
    matched = (pools.weights > 0).double() @ estimates.cells.sums.matched.sum(0)
    population = f"the {part.n_units:,} of {part.n_all_units:,} units to whom it was open"
    return pd.DataFrame(
        {
            **columns,
            "p_value": chance.numpy(),
            "p_adjusted": np.nan,
            "n_units": matched.long().numpy(),
            "effective_units": estimates.effective_units[pools.means].numpy(),
            "population": ALL_UNITS if part.n_units == part.n_all_units else population,
            "status": _statuses(part),
            _N_DESCRIBED: part.n_units,
        },
        index=part.positions.numpy(),
    )


def within_range(
    part: Effects, means: Tensor, differences: Tensor, lifts: Tensor
) -> dict[str, np.ndarray]:
    """Columns from three (3, n_pools) tensors, held to what outcomes of this kind allow."""
    sums = part.estimates.cells.sums
    if not sums.negative.any():
        means, lifts = means.clamp(min=0), lifts.clamp(min=-1)
    if not sums.not_binary.any():
        means, differences = means.clamp(max=1), differences.clamp(-1, 1)
    values = torch.cat([means, differences, lifts]).numpy()
    return dict(zip([*MEAN, *DIFFERENCE, *LIFT], values, strict=True))


def _statuses(part: Effects) -> list[str]:
    pools = part.pools
    found = statuses(part.estimates, pools.weights > 0, pools.means)
    if part.selective is not None:
        found = [
            SELECTIVE if is_so else words
            for is_so, words in zip(part.selective, found, strict=True)
        ]
    if (theirs := found[pools.reference]) == OK:
        return found
    has_interval = part.estimates.trusted[pools.means][pools.reference]
    words = f"{'' if has_interval else 'no difference: '}the reference arm was {theirs}"
    return [words if status == OK else status for status in found]


def rule_statuses(snapshot: Snapshot, estimates: Estimates) -> list[str]:
    """`statuses` for rules that may give any arm."""
    is_selective = changes_who_returns(snapshot, by_arm(snapshot, None).pools).any()
    found = statuses(estimates)
    return [f"an arm {SELECTIVE}" if is_selective and words == OK else words for words in found]


def with_costs(
    snapshot: Snapshot, table: pd.DataFrame, name: str, costs: pd.DataFrame | None, cost: str
) -> pd.DataFrame:
    """`table` with the totals had all the units it describes got the arm, and the cost of each."""
    if name == cost or costs is None or isinstance(snapshot.derived.get(name), Ratio):
        return table
    goals = snapshot.goals
    is_minimised = (goals.several or len(goals.objective) == 1) and dict(goals.objective).get(
        name, 0
    ) < 0
    gains, spent = table[DIFFERENCE].to_numpy().T, costs[DIFFERENCE].to_numpy().T
    if cost in snapshot.known_metrics:
        exact = np.where(
            abs(spent[0]) > ROUNDING * costs["mean"].abs().max(), spent[0], 0 * spent[0]
        )
        spent = np.stack([exact] * 3)
    n_units = table[_N_DESCRIBED].to_numpy()
    each = _cost_of_each(spent, -gains[[0, 2, 1]] if is_minimised else gains)
    columns = {
        **dict(zip(EXTRA, gains * n_units, strict=True)),
        "extra_cost": spent[0] * n_units,
        **dict(zip(COST_PER_EXTRA, each, strict=True)),
    }
    at = table.columns.get_loc("n_units")
    added = pd.DataFrame(columns, table.index)
    return pd.concat([table.iloc[:, :at], added, table.iloc[:, at:]], axis=1)


def _cost_of_each(spent: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """`spent / gains` from each one's value and two ends (Donner and Zou 2012).

    An end `r` solves `(cost - r * gain)^2 = cost's margin^2 + (r * gain's margin)^2`. It is
    infinite where nothing may have been gained, and all is NaN where nothing extra was spent.
    """
    cost, gain = spent[0], gains[0]
    free = cost**2 - (spent - cost) ** 2
    square = gain**2 - (gains[[0, 2, 1]] - gain) ** 2
    with np.errstate(all="ignore"):
        root = np.sqrt(((cost * gain) ** 2 - free * square).clip(0))
        low = np.where(spent[1] > 0, free[1] / (cost * gain + root[1]), 0.0)
        each = np.stack([cost / gain, low, (cost * gain + root[2]) / square[2]])
    return np.where(cost > 0, np.where(gains[[0, 2, 1]] <= 0, np.inf, each), np.nan)


def labelled(
    table: pd.DataFrame, layout: Layout, name: str, note: str, group: Mapping[str, str]
) -> pd.DataFrame:
    """The finished rows: what each is about, and then its numbers."""
    table = table.drop(columns=_N_DESCRIBED).assign(note=note)
    table.insert(0, "metric_name", name)
    table.insert(table.columns.get_loc("difference"), *layout.reference_column)
    taken = {*table.columns, *EXTRA, "extra_cost", *COST_PER_EXTRA}
    labels = layout.labels.rename(columns=lambda c: f"{c}_parameter" if c in taken else c)
    for column, value in group.items():
        labels[f"{column}_group" if column in taken or column in labels else column] = value or None
    table = labels.loc[table.index].join(table)
    return table[layout.always_shown[table.index] | (table["n_units"] > 0)]
