"""What a rule for choosing arms is worth, on units that had no part in choosing it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.effects import NoOutcomes, Reading, objective_as_stated
from ax_rho.analysis.held_out import fits_before
from ax_rho.analysis.tree_rules import TreeRule, leaves_table, tree_for
from ax_rho.analysis.wording import notes, statuses, with_interval
from ax_rho.data.blocks import LoggedUnits, read_blocks, replayed
from ax_rho.data.evidence import evidence_of
from ax_rho.data.headcount import sample_people
from ax_rho.data.holdout import split, steps_of
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.best_within import greedy
from ax_rho.decision.decision import decide
from ax_rho.errors import InputError
from ax_rho.inference.cells import ROUNDING
from ax_rho.inference.estimator import Estimates, differences_from, estimate
from ax_rho.inference.intervals import interval
from ax_rho.inference.layouts import one_arm
from ax_rho.inference.scores import Scores, score_choices
from ax_rho.inference.working_model import WorkingModel
from ax_rho.limits.projection import InfeasibleLimits
from ax_rho.models.belief import Belief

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
    """

    table: pd.DataFrame
    helps: bool
    verdict: str
    tree: pd.DataFrame | None = None


@dataclass(frozen=True)
class _Learned:
    """What would have been recommended before a step."""

    view: Snapshot
    fitted: Belief
    arm_means: Tensor  # (n_arms,), over all units enrolled
    tree: TreeRule | None

    def choices(self, block: LoggedUnits, means: Tensor, names: list[str]) -> dict[str, Tensor]:
        """Each named rule's arms, given the block's predicted `means`."""
        people = block.people
        # A batch says nothing of arms that it could not give.
        if not block.probabilities.amin() > 0:
            given = (block.probabilities > 0).to(people.allowed)
            allowed = people.allowed & given
            people = people.limited_to(allowed.where(allowed.any(-1, keepdim=True), given))

        def blind(design: Tensor) -> Tensor:
            return self.arm_means.expand(len(design), -1)

        rules = {"policy": (means, self.fitted.predict), "blind": (blind(means), blind)}
        arms = {
            name: decide(self.view).choose_by(values, people, None, value_of)
            for name, (values, value_of) in rules.items()
            if name in names
        }
        if self.tree is not None:
            arms["tree"] = greedy(self.tree.scores(block.units).to(means), people)
        return arms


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
    metric, target, sign = objective_as_stated(snapshot)
    if not (steps := steps_of(snapshot)):
        raise NoOutcomes.in_(snapshot)
    chosen = None if trial_indices is None else {snapshot.batch(i).index for i in trial_indices}
    batches = [batch for batch in snapshot.batches if chosen is None or batch.index in chosen]
    sample = sample_people(snapshot) if tree_depth else pd.DataFrame()
    learned = _learn(snapshot, sample, tree_depth)
    model = None if rule is None else WorkingModel(evidence_of(snapshot, target))
    control = snapshot.arms.status_quo
    names = ["policy", "blind", *["control"] * (control is not None), *["tree"] * bool(tree_depth)]
    smallest = torch.full((len(names),), torch.inf, dtype=torch.float64)

    def read() -> Iterator[tuple[None, int, Scores]]:
        n_units = n_unsupported = 0
        for whole in read_blocks(snapshot, [target], batches):
            for position, block in split(whole, steps):
                past, arms = learned[position], {}
                if past is not None:
                    means = past.fitted.predict(block.people.design)
                    try:
                        arms = past.choices(block, means, names[rule is not None :])
                    except InfeasibleLimits:
                        past = None  # Nothing could have been recommended yet.
                if rule is not None and model is not None:
                    arms["policy"], logged = _apply(snapshot, rule, block), model.logged(block)
                elif past is not None:
                    logged = block.logged(target, means.cpu() * snapshot.goals.reporting_sign)
                else:
                    continue
                if control is not None:
                    arms["control"] = torch.full_like(block.arm, control)
                for name, arm in arms.items():
                    least = block.probabilities.gather(1, arm.cpu()[:, None]).min()
                    smallest[names.index(name)].clamp_(max=least)
                undefined = torch.full_like(block.arm, -1)
                choices = torch.stack([arms.get(name, undefined).cpu() for name in names], 1)
                scores = score_choices(logged, choices)
                n_units += len(block.arm)
                n_unsupported += int(scores.expected_square[:, POLICY].isinf().sum())
                yield None, position, scores
        if n_unsupported:
            raise InputError(
                f"For {n_unsupported / n_units:.1%} of units ({n_unsupported:,} of {n_units:,}) "
                "the rule picks an arm that had probability 0, so the log cannot say what it is "
                "worth. Change the rule for them, or choose batches with trial_indices=."
            )

    contrasts = torch.cat([differences_from(i, len(names)) for i in range(len(names))])
    found = estimate(replayed(snapshot, read), contrasts, paced_by=2 if rule is None else None)
    if not found:
        raise NothingToScore("No units have both outcomes and a policy learned before them.")
    table = _table(snapshot, found[None], names, rule is None, level)
    table.insert(1, "metric_name", metric)
    table.insert(
        len(table.columns) - 1, "smallest_propensity", smallest.nan_to_num(posinf=0).numpy()
    )
    table["note"] = notes(snapshot, found[None], target)
    helps, verdict = _verdict(table, sign, rule is None)
    if tree_depth is None:
        return PolicyValue(table, helps, verdict)
    tree = tree_for(snapshot, decide(snapshot).value_of, sample, tree_depth)
    return PolicyValue(table, helps, verdict, leaves_table(snapshot, tree))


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


def _learn(
    snapshot: Snapshot, sample: pd.DataFrame, tree_depth: int | None
) -> list[_Learned | None]:
    fits, learned = fits_before(snapshot), {}
    for fit in dict.fromkeys(filter(None, fits)):
        tree = tree_for(snapshot, fit.fitted.predict, sample, tree_depth) if tree_depth else None
        learned[fit] = _Learned(fit.view, fit.fitted, fit.arm_means, tree)
    return [None if fit is None else learned[fit] for fit in fits]


def _apply(snapshot: Snapshot, rule: Rule, block: LoggedUnits) -> Tensor:
    """The rule's arm for each unit of the block."""
    answer = rule(block.units.copy())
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
        "status": statuses(estimates),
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
