"""The opening of the report: what to do, and why, in a few sentences."""

import math
from collections.abc import Iterator
from contextlib import suppress

import pandas as pd
import torch
from ax.analysis.healthcheck.healthcheck_analysis import HealthcheckStatus
from ax.core.analysis_card import AnalysisCardBase

from ax_rho.analysis.cards.card import ExperimentAnalysis, name_of, scale_of, with_ends
from ax_rho.analysis.cards.run import broken_limit, has_limits, health_findings
from ax_rho.analysis.cards.targeting import personalising, recommended_mix, scored_policy
from ax_rho.analysis.effects import (
    ALL_UNITS,
    COST_PER_EXTRA,
    DIFFERENCE,
    EXTRA,
    LIFT,
    Reading,
    cost_metric,
    measure_of,
    objective_as_stated,
    results_of,
)
from ax_rho.analysis.report.formats import Look, lift, plain, quoted, total
from ax_rho.analysis.stopping import DEFAULT_REGRET_SHARE, stopping_summary
from ax_rho.analysis.summaries import recommended_sample
from ax_rho.analysis.winner import Winner, objective_estimates, winner_of, winner_row
from ax_rho.analysis.wording import OK, arm_labels, format_chance
from ax_rho.data.evidence import evidence_of
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.derived import Ratio
from ax_rho.data.waiting import waiting_note
from ax_rho.decision.decision import decide
from ax_rho.errors import InputError
from ax_rho.inference.pools import Pools, estimate_pools
from ax_rho.limits.projection import InfeasibleLimits

Line = tuple[str, str]  # a topic, and what there is to say of it
# A mix that gives this share of people the best single arm is not worth the trouble.
NEARLY_ALL = 0.9
NO_CASE = "No arm stands out, so there is no clear case for a change."
OVER_STATUS_QUO = with_ends("over_status_quo")


class DecisionCard(ExperimentAnalysis):
    """What to roll out, as the subtitle; and a `finding` on each `topic` behind that."""

    def make_card(self, snapshot: Snapshot) -> AnalysisCardBase:
        headline, lines = _decision(snapshot)
        if failed := _checks(snapshot, HealthcheckStatus.FAIL):
            lines = [
                ("Failed check", " ".join(failed.values())),
                ("If it is sound", headline),
                *lines,
            ]
            headline = "Do not act on these results yet: a check has failed."
        if has_limits(snapshot) and (broken := broken_limit(snapshot)):
            lines.append(("Limits", broken))
        if waiting := waiting_note(snapshot, advice=False):
            lines.append(("Waiting", waiting))
        if warned := _checks(snapshot, HealthcheckStatus.WARNING):
            lines.append(("Checks", f"See the warnings at the end: {'; '.join(warned).lower()}."))
        elif not failed:
            lines.append(("Checks", "No health check has failed."))
        table = pd.DataFrame(lines, columns=["topic", "finding"])
        return self._card("Decision", headline, table, look=Look(folded=False))


def _checks(snapshot: Snapshot, status: HealthcheckStatus) -> dict[str, str]:
    found = health_findings(snapshot)
    return {title: found[title].message for title in found if found[title].status == status}


def _decision(snapshot: Snapshot) -> tuple[str, list[Line]]:
    if not evidence_of(snapshot, snapshot.goals.objective).exists:
        return "There is nothing to decide yet: no outcome counts so far.", []
    winner, row = winner_of(snapshot), None
    with suppress(InputError):  # No arm has an interval yet.
        row = winner_row(snapshot)
    standing = _standing(snapshot, winner)
    if _policy_wins(snapshot):
        headline = f"Roll out a mix: {recommended_mix(snapshot)}."
        lines = [*_of_policy(snapshot), ("One arm for all", standing)]
    else:
        headline = _headline(snapshot, winner, row)
        lines = [("Best arm", standing), *(() if row is None else _of_arm(snapshot, winner, row))]
        if headline == NO_CASE and (together := _together(snapshot)) is not None:
            headline = "No arm stands out, but together they beat the status quo."
            size = scale_of(snapshot).difference(*together)
            metric = objective_as_stated(snapshot)[0]
            lines.append(("Together", f"On average, the other arms change {metric} by {size}."))
    if snapshot.encoding.width > 1:
        lines.append(("Personalising", personalising(snapshot)))
    go_on = (
        "Yes: there are too few outcomes." if row is None else _whether_to_go_on(snapshot, winner)
    )
    return headline, [*lines, ("Go on?", go_on)]


def _is_gain(snapshot: Snapshot, difference: pd.Series) -> bool:
    """Whether a difference and both ends of its interval lie on the better side of 0."""
    return bool((objective_as_stated(snapshot)[2] * difference > 0).all())


def _policy_wins(snapshot: Snapshot) -> bool:
    """Whether giving different people different arms is shown to beat any one arm for all."""
    constrained = bool(snapshot.goals.constraints)
    if snapshot.settings.goal != "policy" or not (constrained or snapshot.encoding.width > 1):
        return False
    try:
        chosen = recommended_sample(snapshot)[2]
    except InfeasibleLimits:
        return False
    if len(chosen.unique()) == 1:
        return False
    if (value := scored_policy(snapshot)) is None or value.helps or not constrained:
        return value is not None and value.helps
    # Features do not help, but the limits may allow a better arm for some and not for all.
    means = decide(snapshot).means.mean
    unlimited = int(means.where(snapshot.arms.live, -math.inf).argmax())
    arm = winner_of(snapshot).arm
    nearly_all = arm != snapshot.arms.status_quo and (chosen == arm).double().mean() >= NEARLY_ALL
    if (arm == unlimited or nearly_all) and _has_single_arm(snapshot):
        return False
    row = value.table.iloc[0]
    return "over_status_quo" not in row or _is_gain(snapshot, row[OVER_STATUS_QUO])


def _has_single_arm(snapshot: Snapshot) -> bool:
    return len(decide(snapshot).ranking) > 0


def _headline(snapshot: Snapshot, winner: Winner, row: pd.Series | None) -> str:
    name = quoted(arm_labels(snapshot)[winner.arm])
    if not _has_single_arm(snapshot):
        return "Roll out nothing yet: no arm is known to keep the limits."
    if row is None:
        return "It is too early to choose: no arm has enough data."
    if winner.stands_out:
        keeps = winner.arm == snapshot.arms.status_quo
        return f"Keep {name}, the status quo." if keeps else f"Roll out {name}."
    if snapshot.arms.status_quo is None:
        return "No arm stands out."
    if _is_gain(snapshot, row[DIFFERENCE]):
        return f"No arm stands out, but {name} leads and beats the status quo."
    return NO_CASE


def _standing(snapshot: Snapshot, winner: Winner) -> str:
    labels, chance = arm_labels(snapshot), format_chance(winner.chances[winner.arm])
    name, limited = quoted(labels[winner.arm]), snapshot.goals.constraints
    among = f" of the {int(snapshot.arms.live.sum()):,} arms"
    if limited and _has_single_arm(snapshot):
        among = " of the arms that keep the limits if everyone gets them"
        if len(decide(snapshot).ranking) == 1:
            return f"Only {name} is known to keep the limits if everyone gets it."
    elif limited:
        return "No arm is known to keep the limits if everyone gets it."
    words = f"{name} leads. The chance that it is the best{among} is {chance}."
    if winner.stands_out:
        words = f"{name} is the best{among}, with a chance of {chance}.{winner.caveat}"
    if winner.run_leader != winner.arm:
        earlier = quoted(labels[winner.run_leader])
        words += f" Effects have changed: {earlier} led over the run, and {name} leads now."
        words += " The figures below are averages over the run."
    return words


def _of_arm(snapshot: Snapshot, winner: Winner, row: pd.Series) -> Iterator[Line]:
    """What the winner does against the reference arm, marked down for its luck."""
    scale, metric = scale_of(snapshot), row["metric_name"]
    if math.isnan(row["ci_low"]):
        yield "Effect", f"It cannot be measured yet: the arm was {row['status']}."
        return
    words = f"With it, {metric} averages {scale.mean(row['mean'])}"
    base = snapshot.arms.names.index(row["reference_arm_name"])
    if base == winner.arm or math.isnan(row["difference_low"]):
        low, high = scale.mean(row["ci_low"]), scale.mean(row["ci_high"])
        yield "Effect", f"{words} (95% interval {low} to {high})."
        return
    if not _is_gain(snapshot, row[DIFFERENCE]):
        rival, ends = name_of(snapshot, base), scale.ends(*row[DIFFERENCE[1:]])
        yield "Effect", f"It is not shown to beat {rival}. The change in {metric} may be {ends}."
        return
    words = _change(snapshot, base, row[DIFFERENCE], row["mean"])
    if row[LIFT].notna().all():
        words += " That is a lift of {} ({} to {}).".format(*map(lift, row[LIFT]))
    if winner.chances[winner.arm] < 0.99:
        words += " These figures allow for the luck of coming first."
    if row["status"] != OK:
        words += f" Read them with care ({row['status']})."
    yield "Effect", words
    if not _is_ratio(snapshot):
        if EXTRA[0] in row:
            whom = row["population"] if row["population"] != ALL_UNITS else None
            costs = row["extra_cost"], row[COST_PER_EXTRA].tolist()
            yield "In total", _totals(snapshot, row[EXTRA], whom, *costs)
        elif row["population"] == ALL_UNITS:
            yield "In total", _totals(snapshot, row[DIFFERENCE] * _n_measured(snapshot))


def _of_policy(snapshot: Snapshot) -> Iterator[Line]:
    """What the recommended policy does against the status quo."""
    value = scored_policy(snapshot)
    assert value is not None
    row, base = value.table.iloc[0], snapshot.arms.status_quo
    how = (
        "Each person's features decide their arm." if value.helps else "The limits set the shares."
    )
    yield "Who gets what", f"{how} Get the list from recommend()."
    if base is None or math.isnan(row["over_status_quo_low"]) or _is_ratio(snapshot):
        return
    gain, before = row[OVER_STATUS_QUO], value.table.set_index("policy").loc["status quo"]
    words = _change(snapshot, base, gain, row["mean"])
    if before["ci_low"] * before["ci_high"] > 0 and _is_gain(snapshot, gain):
        words += f" That is a lift of about {lift(gain.iloc[0] / abs(before['mean']))}."
    yield "Effect", words
    if _is_gain(snapshot, gain):
        n_units, spent, each = _n_measured(snapshot), 0.0, []
        if (cost := cost_metric(snapshot, None)) is not None:
            _, people, chosen = recommended_sample(snapshot)
            prices = people.known[cost].expand(len(people), -1)
            spent = float((prices.gather(1, chosen[:, None])[:, 0] - prices[:, base]).mean())
            each = [spent / abs(gain.iloc[0]), *sorted(spent / gain.iloc[1:].abs())]
        yield "In total", _totals(snapshot, gain * n_units, None, spent * n_units, each)


def _change(snapshot: Snapshot, base: int, difference: pd.Series, mean: float) -> str:
    scale, (value, low, high) = scale_of(snapshot), difference
    metric, rival = objective_as_stated(snapshot)[0], name_of(snapshot, base)
    if low * high <= 0:
        return f"Against {rival}, the change in {metric} may be {scale.ends(low, high)}."
    least, most = map(scale.digits, sorted([abs(low), abs(high)]))
    size = f"{scale.size(abs(value))} (95% interval {least} to {most})"
    way = "raises" if value > 0 else "lowers"
    return f"Against {rival}, it {way} {metric} by {size}, to {scale.mean(mean)}."


def _together(snapshot: Snapshot) -> pd.Series | None:
    """The difference from the status quo of all other arms as one, if that is a gain."""
    control, (name, target, _) = snapshot.arms.status_quo, objective_as_stated(snapshot)
    is_control = torch.arange(len(snapshot.arms)) == (control or 0)
    given = objective_estimates(snapshot).cells.sums.matched.sum(0) > 0
    others = decide(snapshot).contenders & given & ~is_control
    if control is None or others.sum() < 2:
        return None
    pools = Pools(torch.stack([is_control, others]), 0)
    found = estimate_pools(snapshot, {name: measure_of(snapshot, target)}, pools)
    difference = results_of(found[name, ()], Reading()).loc[1, DIFFERENCE]
    return difference if _is_gain(snapshot, difference) else None


def _is_ratio(snapshot: Snapshot) -> bool:
    return any(isinstance(snapshot.derived.get(n), Ratio) for n, _ in snapshot.goals.objective)


def _n_measured(snapshot: Snapshot) -> int:
    return int(objective_estimates(snapshot).cells.sums.units.sum())


def _totals(
    snapshot: Snapshot,
    extra: pd.Series,
    whom: str | None = None,
    spent: float = 0.0,
    each: list[float] | None = None,
) -> str:
    """A gain and its interval in total, with what it would cost in all and for each one."""
    whom = whom or f"all {_n_measured(snapshot):,} people measured"
    value, low, high = map(total, [abs(extra.iloc[0]), *sorted(extra.iloc[1:].abs())])
    way, cost = "raise" if extra.iloc[0] > 0 else "lower", cost_metric(snapshot, None)
    metric = objective_as_stated(snapshot)[0]
    words = f"Given to {whom}, it would {way} {metric} by {value} ({low} to {high})"
    if spent > 0 and each:
        words += f" and add {total(spent)} to {cost}."
        got = "gained" if way == "raise" else "avoided"
        return words + " Each one {} costs {} ({} to {}).".format(got, *map(plain, each))
    return words + (f" and save {total(-spent)} in {cost}." if spent < 0 else ".")


def _whether_to_go_on(snapshot: Snapshot, winner: Winner) -> str:
    summary, scale = stopping_summary(snapshot), scale_of(snapshot)
    left, metric = summary.batches_left, objective_as_stated(snapshot)[0]
    can_foresee = bool(left) and not math.isnan(summary.expected_gain)
    at_stake = summary.expected_gain if can_foresee else summary.expected_regret
    done = " The planned batches have all been sent." if left == 0 else ""
    if at_stake <= DEFAULT_REGRET_SHARE * summary.gain_so_far:
        return f"No need: more data would add next to nothing.{done}"
    batches = "The one batch left" if left == 1 else f"The {left} batches left"
    source, most = (batches, "about") if can_foresee else ("More data", "at most about")
    gain = f"{source} would improve {metric} by {most} {scale.size(at_stake)}"
    gain += "" if scale.is_rate or _is_ratio(snapshot) else " a person"
    if winner.stands_out and snapshot.settings.goal == "policy" and snapshot.encoding.width > 1:
        return f"Only to refine who gets what. {gain}.{done}"
    return f"If it is worth the wait. {gain}, through a better choice.{done}"
