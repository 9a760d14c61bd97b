"""Scores finished replications, alike whoever assigned the arms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.comparison.learner import Learner, groups, stacked
from ax_rho.comparison.truth import Played, Truth, stream
from ax_rho.data.blocks import Logged
from ax_rho.inference.estimator import differences_from, estimate
from ax_rho.inference.intervals import interval
from ax_rho.inference.scores import score_arms
from ax_rho.inference.selection import correct_for_selection
from ax_rho.models.belief import LinearBelief

POSTERIOR_DRAWS = 64  # antithetic pairs behind an expected regret


def score(
    judge: Learner,
    own: Sequence[np.ndarray],
    beliefs: Sequence[LinearBelief] | None = None,
) -> pd.DataFrame:
    """A row for each replication.

    Args:
        judge: The common model, which is the same whatever the strategy.
        own: The strategy's arm for each unit of each replication's population.
        beliefs: The judge's final beliefs, if it has met the population and they are at hand.
    """
    if beliefs is None:
        judge.meet_population()
    truths, beliefs = judge.truths, beliefs or judge.beliefs()
    problem, targets = truths[0].problem, _targets(judge, beliefs)
    means = [(rows @ b.posterior.mean.mT).cpu() for rows, b in zip(targets, beliefs, strict=True)]
    barred = np.where(problem.feasible_arms, 0, -np.inf)
    common = [(values.numpy() + barred).argmax(-1) for values in means]
    runs = pd.DataFrame(map(_row, truths, common, own))
    if problem.gaussian_prior is not None:
        expected = np.empty((len(truths), 2))
        for group in groups(rows.shape for rows in targets):
            best = _expected_best(
                *([each[i] for i in group] for each in (truths, beliefs, targets))
            )
            for run, by_unit in zip(group, best, strict=True):
                gaps, shares = by_unit[:, None] - means[run].numpy(), truths[run].population.shares
                expected[run] = [_chosen(gaps, arms, shares) for arms in (common[run], own[run])]
        runs[["expected_regret", "own_expected_regret"]] = expected
    return runs


def _targets(judge: Learner, beliefs: Sequence[LinearBelief]) -> list[Tensor]:
    """The rows that decide a population's arms, in the belief's basis: each unit's, or the mean."""
    populations = [truth.population for truth in judge.truths]
    targets = []
    for units, belief, (*_, design) in zip(populations, beliefs, judge.designs, strict=True):
        rows = belief.columns(design)
        one_arm = judge.truths[0].problem.goal == "best_arm"
        targets.append(rows.new_tensor(units.shares)[None] @ rows if one_arm else rows)
    return targets


def _chosen(values: np.ndarray, arms: np.ndarray, shares: np.ndarray) -> float:
    """The mean over units of `values` (n_units or 1, n_arms) at their `arms` (n_units or 1,)."""
    return (np.take_along_axis(values, arms[:, None], -1)[:, 0] * shares).sum()


def _row(truth: Truth, common: np.ndarray, own: np.ndarray) -> dict[str, object]:
    problem, units, shares = truth.problem, truth.population, truth.population.shares
    gaps = truth.gaps(units.means if problem.goal == "policy" else (shares @ units.means)[None])
    row: dict[str, object] = {"replication": truth.index}
    for prefix, arms in (("", common), ("own_", own)):
        row[f"{prefix}regret"] = _chosen(gaps, arms, shares)
        row[f"{prefix}right_pick"] = 1 - round(_chosen(gaps != 0, arms, shares), 12)
    curve = np.cumsum([played.regret for played in truth.played]).tolist()
    row["cumulative_regret"] = curve[-1]
    row["violations"] = np.mean([played.assigned["broken"] for played in truth.played])
    if problem.status_quo is not None:
        row["true_lift"] = problem.baseline(truth.gaps(shares @ units.means)).item()
    if problem.limits:
        row["own_violation"] = float(truth.true_means(units, own)[1]["broken"])
    return row | {"units": np.cumsum(problem.batch_sizes).tolist(), "curve": curve}


def _expected_best(truths: list, beliefs: list, targets: list) -> np.ndarray:
    """The posterior mean of the best arm's outcome at each target, (n_replications, n_targets).

    Regret measured from it has the same mean as from the truth, and far less noise.
    """
    posterior, rows = stacked([belief.posterior for belief in beliefs]), stacked(targets)
    n_arms, n_columns, n_factors = posterior.shared.shape[-3:]
    shape = (n_factors + n_arms * n_columns, POSTERIOR_DRAWS)
    draws = (stream(truth.seed, truth.index, "score").standard_normal(shape) for truth in truths)
    normal = stacked([rows.new_tensor(each) for each in draws])
    deviations = posterior.deviations(
        normal[..., n_factors:, :].unflatten(-2, (n_arms, n_columns)),
        normal[..., None, :n_factors, :],
    )
    feasible = truths[0].problem.feasible_arms
    moves = rows.unsqueeze(-3) @ deviations[..., feasible, :, :]
    centre = (posterior.mean[..., feasible, :] @ rows.mT).unsqueeze(-1)
    best = torch.add((centre + moves).amax(-3), (centre - moves).amax(-3)).mean(-1) / 2
    return best.cpu().numpy().reshape(len(truths), -1)


def shown_lifts(
    truths: Sequence[Truth], probabilities: Sequence[Tensor], winners: Tensor, candidates: Tensor
) -> dict[str, np.ndarray]:
    """Whether runs without features show a lift, by the estimator of a real run's results.

    Args:
        probabilities: For each batch, each run's shares, (n_runs, n_arms).
        winners: The arm that each run picked, (n_runs,).
        candidates: The arms that could have been picked, (n_arms,).

    Returns:
        `power`, as `estimate_winner` would show it, and `pairwise_power`, as the truly best arm's
        row of `estimate_effects` would. Each is 0 or 1 for each run.
    """
    problem, n_arms = truths[0].problem, len(candidates)
    batches = [
        ("objective", batch, score_arms(_logged([truth.played[batch] for truth in truths], shares)))
        for batch, shares in enumerate(probabilities)
    ]
    control = problem.arms.index(problem.status_quo or problem.arms[0])
    estimates = estimate(lambda: batches, differences_from(control, n_arms))["objective"]
    rivals, lift = candidates & estimates.trusted[:, :n_arms], n_arms + winners
    _, *ends = correct_for_selection(estimates, rivals, lift, sign=problem.sign, winner=winners)
    runs, best = torch.arange(len(truths)), torch.tensor([truth.best_arm for truth in truths])
    nearer = {
        "power": ends[problem.minimize].where(estimates.trusted[runs, lift], torch.nan),
        "pairwise_power": interval(estimates)[problem.minimize][runs, n_arms + best],
    }
    return {name: (problem.sign * end > 0).double().numpy() for name, end in nearer.items()}


def _logged(played: Sequence[Played], shares: Tensor) -> Logged:
    """One batch of each run. An arm's total becomes two rows with its mean and its variance."""

    def column(name: str) -> Tensor:
        return torch.tensor(np.stack([getattr(each, name) for each in played]))

    arm, outcome, count = column("arms"), column("outcomes"), None
    if played[0].count is not None:
        n, mean = column("count").double(), outcome
        variance = column("variance") * (n - 1).clamp_min(0) / n.clamp_min(1)
        is_rate = torch.isclose(variance, mean * (1 - mean), rtol=1e-12)
        high, low = mean + variance.sqrt(), mean - variance.sqrt()
        outcome = torch.cat([high.where(~is_rate, 1.0), low.where(~is_rate, 0.0)], -1)
        share_high = mean.where(is_rate, 0.5)
        arm, count = arm.repeat(1, 2), torch.cat([n * share_high, n * (1 - share_high)], -1)
    weight = torch.ones_like(outcome) if count is None else count
    level = (weight * outcome).sum(-1) / weight.sum(-1)
    shape = *outcome.shape, shares.shape[-1]
    prediction = level[:, None, None].expand(shape)
    return Logged(arm, shares[:, None].expand(shape), outcome, prediction, count=count)
