"""The lines of the report's opening that say what a choice does to every metric."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
import torch

from ax_rho.analysis.cards.card import SIGNIFICANCE, name_of, scale_of, with_ends
from ax_rho.analysis.cards.targeting import scored_policy
from ax_rho.analysis.effects import (
    ALL_UNITS,
    DIFFERENCE,
    LIFT,
    MEAN,
    cost_metric,
    effects_table,
    objective_as_stated,
)
from ax_rho.analysis.report.formats import lift, plain, total
from ax_rho.analysis.rollout import mix_effects
from ax_rho.analysis.winner import objective_estimates, winner_row
from ax_rho.analysis.wording import OK, arm_in_words
from ax_rho.data.headcount import n_people
from ax_rho.data.log import once
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import Rollout, decide
from ax_rho.decision.ratios import terms_of
from ax_rho.inference.layouts import by_arm

Line = tuple[str, str]  # a topic, and what there is to say of it


@dataclass(frozen=True)
class Worth:
    """What a choice does, against a rival.

    Attributes:
        snapshot: The experiment.
        table: By metric, the columns `MEAN` and `DIFFERENCE`, and perhaps `LIFT`.
        rival: In words.
        costs: By metric that is known in advance, what the choice adds for each person.
        remark: Sentences on how to read the objective's figures, each with a space before it.
        subject: The choice in words.
        is_for_all: Whether the figures describe every unit that was measured.
    """

    snapshot: Snapshot
    table: pd.DataFrame
    rival: str
    costs: dict[str, float]
    remark: str = ""
    subject: str = "it"
    is_for_all: bool = True

    @property
    def objective(self) -> pd.Series:
        return self.table.loc[objective_as_stated(self.snapshot)[0]]

    @property
    def is_gain(self) -> bool:
        return is_gain(self.snapshot, self.objective[DIFFERENCE])

    def lines(self) -> Iterator[Line]:
        row, shown = self.objective, self.snapshot.shown
        words = f"Against {self.rival}, {self.subject} {self._change(row)}."
        if row.reindex(LIFT).notna().all() and row["difference_low"] * row["difference_high"] > 0:
            words += " That is a lift of {} ({} to {}).".format(*map(lift, row[LIFT]))
        yield "Effect", words + self.remark
        skipped = {row.name, *self.costs}
        others = [
            self._change(other) for name, other in self.table.iterrows() if name not in skipped
        ]
        for name, cost in self.costs.items():
            others.append(f"changes {shown(name)} by {plain(cost, signed=True)} a person")
        if others:
            yield "Other metrics", " ".join(f"It {change}." for change in others)
        if self.is_gain and self.is_for_all and not has_ratio(self.snapshot):
            yield "In total", self._totals()

    def _change(self, row: pd.Series) -> str:
        scale, metric = scale_of(self.snapshot, str(row.name)), self.snapshot.shown(str(row.name))
        value, low, high = row[DIFFERENCE]
        if math.isnan(low):
            return f"has an effect on {metric} that cannot be measured yet"
        if low * high <= 0:
            size = f"{scale.size(value, signed=True)} (95% interval {scale.ends(low, high)})"
            return f"changes {metric} by {size}, which may be chance"
        least, most = map(scale.digits, sorted([abs(low), abs(high)]))
        size = f"{scale.size(abs(value))} (95% interval {least} to {most})"
        way = "raises" if value > 0 else "lowers"
        return f"{way} {metric} by {size}, to {scale.mean(row['mean'])}"

    def _totals(self) -> str:
        """The gain and its interval in total, with what it would cost in all and for each one."""
        snapshot, gain = self.snapshot, self.objective[DIFFERENCE]
        n_units = int(objective_estimates(snapshot).cells.sums.units.sum())
        whom = f"to all {n_units:,} people measured"
        if n_people(snapshot) < sum(map(len, snapshot.parts)):
            whom = f"in all {n_units:,} measured turns of the {n_people(snapshot):,} people"
        sizes = [abs(gain.iloc[0]), *sorted(gain.iloc[1:].abs())]
        way, got = ("raise", "gained") if gain.iloc[0] > 0 else ("lower", "avoided")
        words = f"Given {whom}, it would {way} {snapshot.shown(str(self.objective.name))}"
        words += " by {} ({} to {})".format(*(total(size * n_units) for size in sizes))
        if (cost := cost_metric(snapshot, None)) is None or not (spent := self.costs.get(cost, 0)):
            return f"{words}."
        if spent < 0:
            return f"{words} and save {total(-spent * n_units)} in {snapshot.shown(cost)}."
        words += f" and add {total(spent * n_units)} to {snapshot.shown(cost)}."
        each = (plain(spent / sizes[at]) for at in (0, 2, 1))
        return words + " Each one {} costs {} ({} to {}).".format(got, *each)


def is_gain(snapshot: Snapshot, difference: pd.Series) -> bool:
    """Whether a difference and both ends of its interval lie on the better side of 0."""
    return bool((objective_as_stated(snapshot)[2] * difference > 0).all())


def has_ratio(snapshot: Snapshot) -> bool:
    """A ratio has no total, and no value for one person."""
    return bool(terms_of(snapshot, snapshot.goals.objective))


@once
def _by_arm(snapshot: Snapshot) -> pd.DataFrame:
    return effects_table(snapshot).set_index("metric_name")


def _reference(snapshot: Snapshot) -> int:
    return by_arm(snapshot, None).pools.reference


def _rows_of(snapshot: Snapshot, arm: int) -> pd.DataFrame:
    table = _by_arm(snapshot)
    return table[table["arm_name"] == snapshot.arms.names[arm]].reindex(table.index.unique())


def _extra_costs(rollout: Rollout, rival: int, arm: int | None = None) -> dict[str, float]:
    """What the roll-out, or else one `arm`, adds to each known metric for a person."""
    found = {}
    for name, known in rollout.people.known.items():
        extra = (known - known[..., rival, None]).expand_as(rollout.probabilities)
        each = (extra * rollout.probabilities).sum(1) if arm is None else extra[:, arm]
        found[name] = float(rollout.people.mean(each[:, None]))
    return found


def worth_of_arm(snapshot: Snapshot, rollout: Rollout, arm: int) -> Worth | None:
    """Against the reference. If it is that itself, what the best of the other arms would do."""
    decision, base, subject = decide(snapshot), _reference(snapshot), "it"
    name = objective_as_stated(snapshot)[0]
    if arm == base:
        others = snapshot.arms.live & (torch.arange(len(snapshot.arms)) != base)
        if not others.any():
            return None
        arm = int(decision.means.mean.where(others, -math.inf).argmax())
        subject = arm_in_words(snapshot, arm)
        subject = subject if others.sum() == 1 else f"the best other arm, {subject},"
    table, remark = _rows_of(snapshot, arm), ""
    row = table.loc[name]
    if arm == decision.leader and not math.isnan(row["difference_low"]):
        fair = winner_row(snapshot)
        is_clear = row["p_adjusted"] < SIGNIFICANCE and is_gain(snapshot, row[DIFFERENCE])
        if is_clear and not is_gain(snapshot, fair[DIFFERENCE]):
            remark = " It was picked for coming first, so its true effect is likely to be smaller."
        else:
            columns = [*MEAN, *DIFFERENCE, *LIFT]
            table.loc[name, columns] = fair[columns].astype(float)
            if decision.chances[arm] < 0.99:
                remark = " These figures allow for the luck of coming first."
    if row["status"] != OK:
        remark += f" Read this with care ({row['status']})."
    if not _rows_of(snapshot, base).loc[name, "ci_low"] > 0:
        table = table.drop(columns=LIFT)  # A percentage of a loss, or of nothing, misleads.
    costs, is_for_all = _extra_costs(rollout, base, arm), row["population"] == ALL_UNITS
    return Worth(snapshot, table, name_of(snapshot, base), costs, remark, subject, is_for_all)


def worth_of_mix(snapshot: Snapshot, rollout: Rollout) -> Worth | None:
    """From held-out people where features are shown to matter, and else from the arms' shares."""
    base, name = _reference(snapshot), objective_as_stated(snapshot)[0]
    rival, costs = name_of(snapshot, base), _extra_costs(rollout, base)
    value = scored_policy(snapshot) if snapshot.encoding.width > 1 else None
    if value is None or not value.helps:
        table = mix_effects(snapshot, rollout.shares, base)
        if name in table.index and not math.isnan(table.loc[name, "difference_low"]):
            return Worth(snapshot, table, rival, costs)
    # An arm that is closed to some people cannot be given at random.
    if (value := scored_policy(snapshot)) is None:
        return None
    table, over = value.metrics.groupby("metric_name", sort=False).head(1), "over_status_quo"
    if snapshot.arms.status_quo is None:
        over, rival, costs = "over_best_arm", f"the {value.table['policy'][1]}", {}
    table = table.rename(columns=dict(zip(with_ends(over), DIFFERENCE, strict=True)))
    remark = " This is what the same method earned on people whom it had not seen."
    return Worth(snapshot, table.set_index("metric_name"), rival, costs, remark)
