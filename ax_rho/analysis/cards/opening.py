"""The opening of the report: what to do, and why, in a few sentences."""

import math

import pandas as pd
import torch
from ax.analysis.healthcheck.healthcheck_analysis import HealthcheckStatus
from ax.core.analysis_card import AnalysisCardBase

from ax_rho.analysis.cards.card import ExperimentAnalysis, scale_of
from ax_rho.analysis.cards.frontiers import frontier_in_words
from ax_rho.analysis.cards.run import broken_limit, has_limits, health_findings
from ax_rho.analysis.cards.targeting import personalising, scored_policy
from ax_rho.analysis.cards.worth import Line, Worth, has_ratio, is_gain, worth_of_arm, worth_of_mix
from ax_rho.analysis.effects import (
    DIFFERENCE,
    Reading,
    measure_of,
    objective_as_stated,
    results_of,
)
from ax_rho.analysis.report.formats import Look, quoted
from ax_rho.analysis.rollout import rollout_of
from ax_rho.analysis.stopping import DEFAULT_REGRET_SHARE, stopping_summary
from ax_rho.analysis.winner import Winner, is_too_early, objective_estimates, winner_of
from ax_rho.analysis.wording import arm_in_words, bound_in_words, format_chance
from ax_rho.data.evidence import evidence_of
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.waiting import waiting_note
from ax_rho.decision.decision import NoChoice, Rollout, decide
from ax_rho.inference.pools import Pools, estimate_pools

# An arm that goes to this share of the people is said to go to everyone.
NEARLY_ALL = 0.99
MOST_NAMED = 4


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
    if snapshot.goals.several:
        return frontier_in_words(snapshot)
    winner = winner_of(snapshot)
    if isinstance(rollout := rollout_of(snapshot), NoChoice):
        return "Roll out nothing yet: no choice is known to keep the limits.", []
    shares, is_early = rollout.shares, is_too_early(snapshot)
    if shares.max() < NEARLY_ALL:
        worth = None if is_early else worth_of_mix(snapshot, rollout)
        headline = _mix_headline(snapshot, rollout, winner, worth)
        lines = [("Who gets what", _how_shared(snapshot)), *(worth.lines() if worth else ())]
        lines.append(("One arm for all", _standing(snapshot, winner)))
    else:
        worth = None if is_early else worth_of_arm(snapshot, rollout, int(shares.argmax()))
        headline = _arm_headline(snapshot, rollout, winner, worth)
        lines = [("Best arm", _standing(snapshot, winner)), *(worth.lines() if worth else ())]
    if is_early:
        headline = f"It is too early to choose. The best guess is {_shares(snapshot, rollout)}."
    elif not (winner.stands_out or _personalising_pays(snapshot)):
        lines += _together(snapshot)
    if snapshot.goals.constraints:
        lines.append(("Bounds", _bounds(snapshot, rollout)))
    if snapshot.encoding.width > 1:
        lines.append(("Personalising", personalising(snapshot)))
    go_on = "Yes: there are too few outcomes." if is_early else _whether_to_go_on(snapshot, winner)
    return headline, [*lines, ("Go on?", go_on)]


def _arm_headline(snapshot: Snapshot, rollout: Rollout, winner: Winner, worth: Worth | None) -> str:
    arm, control = int(rollout.shares.argmax()), snapshot.arms.status_quo
    name = arm_in_words(snapshot, arm)
    if rollout.unshown:
        return f"Nothing is shown to keep the limits, not even {name}, the status quo, which stays."
    if winner.stands_out and arm == winner.arm:
        return f"Keep {name}, the status quo." if arm == control else f"Roll out {name}."
    if arm == control:
        return f"No arm stands out. The best guess is to keep {name}, the status quo."
    if control is None:
        return f"No arm stands out. The best guess is {name}."
    if worth and worth.is_gain:
        return f"No arm stands out, but {name} leads and beats the status quo."
    return (
        f"No arm stands out. The best guess is {name}, which is not shown to beat the status quo."
    )


def _mix_headline(snapshot: Snapshot, rollout: Rollout, winner: Winner, worth: Worth | None) -> str:
    has_case = winner.stands_out and winner.arm != snapshot.arms.status_quo
    if has_case or _personalising_pays(snapshot) or (worth and worth.is_gain):
        return f"Roll out {_shares(snapshot, rollout)}."
    return f"No choice stands out. The best guess is {_shares(snapshot, rollout)}."


def _shares(snapshot: Snapshot, rollout: Rollout) -> str:
    shares, arms = rollout.shares.sort(descending=True, stable=True)
    if shares[0] >= NEARLY_ALL:
        return arm_in_words(snapshot, int(arms[0]))
    named = max(1, min(MOST_NAMED, int((shares >= 1 - NEARLY_ALL).sum())))
    words = [f"{arm_in_words(snapshot, int(arms[at]))} to {shares[at]:.0%}" for at in range(named)]
    words += ["other arms to the rest"] * bool(shares[:named].sum() < NEARLY_ALL)
    return "a mix: " + " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _personalising_pays(snapshot: Snapshot) -> bool:
    value = scored_policy(snapshot) if decide(snapshot).is_personal else None
    return value is not None and value.helps


def _how_shared(snapshot: Snapshot) -> str:
    reasons = [
        (decide(snapshot).is_personal, "each person's features"),
        (snapshot.settings.eligible, "who may get what"),
        (snapshot.goals.constraints, "the limits"),
    ]
    by = " and by ".join(words for holds, words in reasons if holds)
    return f"The arm is decided by {by}. The team can list who gets which."


def _bounds(snapshot: Snapshot, rollout: Rollout) -> str:
    """How the roll-out stands with each constraint."""
    control, words = snapshot.arms.status_quo or 0, []
    broken = [each.constraint.name for each in decide(snapshot).standings if each.breaks[control]]
    for constraint in snapshot.goals.constraints:
        verb = "It keeps" if constraint.known else "It is shown to keep"
        if constraint.name in rollout.unshown:
            verb = "It breaks" if constraint.name in broken else "It is not shown to keep"
        words.append(f"{verb} {quoted(bound_in_words(snapshot, constraint))}.")
    return " ".join(words)


def _standing(snapshot: Snapshot, winner: Winner) -> str:
    decision, name = decide(snapshot), arm_in_words(snapshot, winner.arm)
    among, chance = f"the {int(snapshot.arms.live.sum()):,} arms", winner.chances[winner.arm]
    if snapshot.goals.constraints:
        among = "the arms that keep the limits if everyone gets them"
        if not len(decision.ranking) or decision.unshown(winner.arm):
            return "No arm is known to keep the limits if everyone gets it."
        if len(decision.ranking) == 1:
            return f"Only {name} is known to keep the limits if everyone gets it."
    words = f"{name} leads. The chance that it is the best of {among} is {format_chance(chance)}."
    if winner.stands_out:
        words = f"{name} is the best of {among}, with a chance of {format_chance(chance)}."
    if winner.run_leader != winner.arm:
        earlier = arm_in_words(snapshot, winner.run_leader)
        words += f" Effects have changed: {earlier} led over the run, and {name} leads now."
        words += " The figures for effects are averages over the run."
    return words


def _together(snapshot: Snapshot) -> list[Line]:
    """The difference from the status quo of all other arms as one, if that is a gain."""
    control, (name, target, _) = snapshot.arms.status_quo, objective_as_stated(snapshot)
    is_control = torch.arange(len(snapshot.arms)) == (control or 0)
    given = objective_estimates(snapshot).cells.sums.matched.sum(0) > 0
    others = decide(snapshot).contenders & given & ~is_control
    if control is None or others.sum() < 2:
        return []
    pools = Pools(torch.stack([is_control, others]), 0)
    found = estimate_pools(snapshot, {name: measure_of(snapshot, target)}, pools)
    difference = results_of(found[name, ()], Reading()).loc[1, DIFFERENCE]
    change = f"change {snapshot.shown(name)} by {scale_of(snapshot).difference(*difference)}"
    words = f"Together, the other arms beat the status quo. On average, they {change}."
    return [("Together", words)] if is_gain(snapshot, difference) else []


def _whether_to_go_on(snapshot: Snapshot, winner: Winner) -> str:
    summary, scale = stopping_summary(snapshot), scale_of(snapshot)
    left, metric = summary.batches_left, snapshot.shown(objective_as_stated(snapshot)[0])
    can_foresee = bool(left) and not math.isnan(summary.expected_gain)
    at_stake = summary.expected_gain if can_foresee else summary.expected_regret
    done = " The planned batches have all been sent." if left == 0 else ""
    if at_stake <= DEFAULT_REGRET_SHARE * summary.gain_so_far:
        return f"No need: more data would add next to nothing.{done}"
    batches = "The one batch left" if left == 1 else f"The {left} batches left"
    source, most = (batches, "about") if can_foresee else ("More data", "at most about")
    gain = f"{source} would improve {metric} by {most} {scale.size(at_stake)}"
    gain += "" if scale.is_rate or has_ratio(snapshot) else " a person"
    if winner.stands_out and decide(snapshot).is_personal:
        return f"Only to refine who gets what. {gain}.{done}"
    return f"If it is worth the wait. {gain}, through a better choice.{done}"
