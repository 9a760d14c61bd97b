"""What a rule for choosing arms is worth, on units that had no part in choosing it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.between_arms import TOO_FAR, mix_for, score_mix
from ax_rho.analysis.effects import (
    NoOutcomes,
    Reading,
    cost_measure,
    measure_of,
    named_targets,
    objective_as_stated,
    rule_statuses,
)
from ax_rho.analysis.held_out import Cell, Fit, estimate_rules, fits_before, held_out
from ax_rho.analysis.tree_rules import TreeRule, leaves_table, tree_for
from ax_rho.analysis.wording import notes, with_interval
from ax_rho.data.blocks import LoggedUnits, replayed
from ax_rho.data.headcount import sample_people
from ax_rho.data.holdout import steps_of
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.best_within import greedy
from ax_rho.decision.decision import decide
from ax_rho.errors import InputError
from ax_rho.inference.cells import ROUNDING
from ax_rho.inference.estimator import Estimates, differences_from
from ax_rho.inference.intervals import interval
from ax_rho.inference.layouts import one_arm
from ax_rho.inference.measures import Score, targets_of
from ax_rho.inference.scores import score_choices
from ax_rho.inference.working_model import predictions

Rule = Callable[[pd.DataFrame], Any]
MAX_TREE_DEPTH = 6
POLICY, BLIND = 0, 1


class NothingToScore(NoOutcomes):
    """It is too early to value a policy."""


@dataclass(frozen=True)
class PolicyValue:
    """The answer of `estimate_policy_value`; docs/results.md describes the columns.

    Attributes:
        table: a row for the policy, the best single arm, the status quo and the tree.
        helps: whether the policy beats the best single arm beyond its interval.
        verdict: the same in a sentence.
        tree: the leaves of the tree fitted to all data, if one was asked for.
        metrics: the rows of `table` for every metric, and not only the objective.
    """

    table: pd.DataFrame
    helps: bool
    verdict: str
    tree: pd.DataFrame | None
    metrics: pd.DataFrame


def _choices(
    fit: Fit, block: LoggedUnits, personal: bool, tree: TreeRule | None
) -> dict[str, Tensor]:
    """The arms that a fit would have recommended: blind to features, `personal`, and by a tree.

    There are none if nothing could have been recommended yet.
    """
    people = block.people
    # A batch says nothing of arms that it could not give.
    if not block.probabilities.amin() > 0:
        given = (block.probabilities > 0).to(people.allowed)
        allowed = people.allowed & given
        people = people.limited_to(allowed.where(allowed.any(-1, keepdim=True), given))

    def blind(design: Tensor) -> Tensor:
        return fit.arm_means.expand(len(design), -1)

    decision = decide(fit.view)
    arms = {"blind": decision.choose_by(blind(people.design), people, None, blind)}
    if personal:
        value_of = decision.value_of if decision.is_personal else fit.fitted.predict
        values = predictions(block.log, value_of, block.design).to(people.design)
        arms["policy"] = decision.choose_by(values, people, None, value_of)
    if tree is not None:
        arms["tree"] = greedy(tree.scores(block.units).to(people.design), people)
    found = {name: arm for name, arm in arms.items() if isinstance(arm, Tensor)}
    return found if len(found) == len(arms) else {}


def policy_value(
    snapshot: Snapshot,
    rule: Rule | None = None,
    *,
    tree_depth: int | None = None,
    trial_indices: Sequence[int] | None = None,
    level: float = 0.95,
) -> PolicyValue:
    """See `BatchClient.estimate_policy_value`."""
    _check(snapshot, rule, tree_depth, level)
    objective, _, sign = objective_as_stated(snapshot)
    if not steps_of(snapshot):
        raise NoOutcomes.in_(snapshot)
    chosen = None if trial_indices is None else {snapshot.batch(i).index for i in trial_indices}
    batches = [batch for batch in snapshot.batches if chosen is None or batch.index in chosen]
    targets = named_targets(snapshot)
    measures = {name: measure_of(snapshot, target) for name, target in targets.items()}
    for name in filter(snapshot.experiment.metrics.__contains__, snapshot.known_metrics):
        targets[name] = targets[objective]
        measures[name] = cost_measure(snapshot, name, targets[objective])
    control = snapshot.arms.status_quo
    names = ["policy", "blind", *["control"] * (control is not None), *["tree"] * bool(tree_depth)]
    smallest = torch.full((len(names),), torch.inf, dtype=torch.float64)

    def tree_of(value_of: Callable[[Tensor], Tensor]) -> TreeRule:
        return tree_for(snapshot, value_of, sample_people(snapshot), tree_depth or 0)

    fits = dict.fromkeys(filter(None, fits_before(snapshot))) if tree_depth else {}
    trees = {fit: tree_of(fit.fitted.predict) for fit in fits}

    @partial(replayed, snapshot)
    def read() -> Iterator[tuple[Cell, LoggedUnits, Score]]:
        n_units = n_unsupported = 0
        for cell, fit, block in held_out(snapshot, targets_of(measures), batches):
            arms = {} if fit is None else _choices(fit, block, rule is None, trees.get(fit))
            score: Any = score_choices
            if rule is not None:
                answer = rule(block.units.copy())
                as_arms = partial(_apply, snapshot, answer, block)
                if not snapshot.arms.is_searched:
                    arms["policy"] = as_arms()
                elif (mix := mix_for(snapshot, answer, block, as_arms)) is None:
                    continue
                else:
                    arms["policy"], score = mix.argmax(1), partial(score_mix, mix=mix)
            if not arms:
                continue
            if control is not None:
                arms["control"] = torch.full_like(block.arm, control)
            undefined = torch.full_like(block.arm, -1)
            choices = torch.stack([arms.get(name, undefined).cpu() for name in names], 1)
            chances = block.probabilities.gather(1, choices.clamp(min=0))
            smallest.clamp_(max=chances.where(choices >= 0, torch.inf).amin(0))
            n_units += len(block.arm)
            n_unsupported += int((chances[:, POLICY] == 0).sum())
            yield cell, block, partial(score, choices=choices)
        if rule is not None and snapshot.arms.is_searched and not n_units:
            raise InputError(TOO_FAR)
        if n_unsupported:
            raise InputError(
                f"For {n_unsupported / n_units:.1%} of units ({n_unsupported:,} of {n_units:,}) "
                "the rule picks an arm that had probability 0, so the log cannot say what it is "
                "worth. Change the rule for them, or choose batches with trial_indices=."
            )

    contrasts = torch.cat([differences_from(i, len(names)) for i in range(len(names))])
    found = estimate_rules(measures, read, contrasts, paced_by=2 if rule is None else None)
    if objective not in found:
        raise NothingToScore("No units have both outcomes and a policy learned before them.")
    tables = {}
    for name, estimates in found.items():
        tables[name] = table = _table(snapshot, estimates, names, rule is None, level)
        table.insert(1, "metric_name", name)
        table.insert(
            table.shape[1] - 1, "smallest_propensity", smallest.nan_to_num(posinf=0).numpy()
        )
        table["note"] = notes(snapshot, estimates, targets[name])
    helps, verdict = _verdict(tables[objective], sign, rule is None)
    tree = leaves_table(snapshot, tree_of(decide(snapshot).value_of)) if tree_depth else None
    return PolicyValue(
        tables[objective], helps, verdict, tree, pd.concat(tables.values(), ignore_index=True)
    )


def _check(snapshot: Snapshot, rule: Rule | None, tree_depth: int | None, level: float) -> None:
    Reading(level)
    if rule is not None and not callable(rule):
        raise InputError("rule must be a function from a table of units to an arm for each.")
    if tree_depth is not None:
        if rule is not None:
            raise InputError("A tree stands in for the recommended policy; leave out rule.")
        require_tree(snapshot, tree_depth)


def require_tree(snapshot: Snapshot, depth: int) -> None:
    if depth not in range(1, MAX_TREE_DEPTH + 1):
        raise InputError(f"tree_depth is {depth}; give 1 to {MAX_TREE_DEPTH}.")
    if snapshot.goals.constraints and snapshot.settings.goal == "policy":
        raise InputError(f"A tree cannot be held to {snapshot.goals.constraints[0].name!r}.")


def _apply(snapshot: Snapshot, answer: Any, block: LoggedUnits) -> Tensor:
    """The arm that a rule's `answer` names for each unit of the block."""
    if isinstance(answer, pd.DataFrame):
        if "arm_name" not in answer:
            raise InputError("The rule returned a table with no column 'arm_name'.")
        answer = answer["arm_name"]
    if isinstance(answer, pd.Series) and answer.index.sort_values().equals(block.units.index):
        answer = answer.sort_index()
    if np.ndim(answer) == 0:
        answer = [answer] * len(block.arm)
    if np.shape(answer) != block.arm.shape:
        raise InputError(
            f"The rule returned shape {np.shape(answer)} for {len(block.arm):,} units."
        )
    codes, chosen = pd.factorize(pd.Series(answer), use_na_sentinel=False)
    return torch.tensor([one_arm(snapshot, arm) for arm in chosen])[codes]


def values_and_ends(estimates: Estimates, level: float) -> Tensor:
    """(3, n_targets). Two rules that made the same choices differ by 0, not by rounding errors."""
    ends = torch.stack([estimates.value, *interval(estimates, level)])
    size, error = estimates.value.abs().nan_to_num().max(), estimates.variance.max().sqrt()
    return ends.masked_fill((ends.abs() <= ROUNDING * size + ROUNDING**0.5 * error).all(0), 0.0)


def _table(
    snapshot: Snapshot, estimates: Estimates, names: list[str], recommended: bool, level: float
) -> pd.DataFrame:
    titles = {
        "policy": "recommended policy" if recommended else "your rule",
        "blind": "best mix of arms" if snapshot.goals.constraints else "best single arm",
        "control": "status quo",
        "tree": "tree",
    }
    ends = values_and_ends(estimates, level).unflatten(1, (-1, len(names)))
    columns = dict(zip(["mean", "ci_low", "ci_high"], ends[:, 0].numpy(), strict=True))
    prefixes = {"blind": "over_best_arm", "control": "over_status_quo", "policy": "over_policy"}
    for name, prefix in prefixes.items():
        if name in names and (name != "policy" or "tree" in names):
            labels = [prefix, f"{prefix}_low", f"{prefix}_high"]
            columns |= zip(labels, ends[:, 1 + names.index(name)].numpy(), strict=True)
    sums = estimates.cells.sums
    # A learned rule has nothing to go on at first; `n_scored` says whom its row describes.
    learned = torch.tensor(
        [name != "control" and (recommended or name != "policy") for name in names]
    )
    estimates = replace(estimates, whole_run=estimates.whole_run[: len(names)] | learned)
    overlap = {
        "n_scored": (sums.units * sums.expected_square.isfinite()).sum(0).long().numpy(),
        "n_matched": sums.matched.sum(0).long().numpy(),
        "effective_units": estimates.effective_units[: len(names)].numpy(),
        "status": rule_statuses(snapshot, estimates),
    }
    return pd.DataFrame({"policy": [titles[name] for name in names], **columns, **overlap})


def _verdict(table: pd.DataFrame, sign: float, recommended: bool) -> tuple[bool, str]:
    row, rival = table.iloc[POLICY], table["policy"].iloc[BLIND]
    gain = sign * row["over_best_arm"]
    low, high = sorted([sign * row["over_best_arm_low"], sign * row["over_best_arm_high"]])
    if np.isnan(low):
        weak = table[table["status"] != "ok"].iloc[0]
        return False, f"Too little data to tell ({weak['policy']}: {weak['status']})."
    subject = "Personalising" if recommended else "Your rule"
    if low == high == 0:
        return False, f"{subject} does not help: it gave everyone the {rival}."
    size = f"Its gain in {row['metric_name']} over the {rival} is {with_interval(gain, low, high)}."
    if low > 0:
        return True, f"{subject} helps. {size}"
    if high < 0:
        return False, f"{subject} does worse. {size}"
    return False, f"{subject} has not been shown to help. {size}"
