"""How often the 95% intervals hold after adaptive assignment, beside the naive interval.

    python -m benchmarks intervals.coverage [--runs 2000] [--strategies rho] [--scenarios drift]

Runs come from `coverage_runs.py`. Figures are percentages, with standard errors. Our
coverage is of the intervals marked "ok"; lifts are measured where outcomes are rates.
"""

import argparse
from collections.abc import Iterator

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from ax_rho.data.blocks import Logged
from ax_rho.inference.estimator import Estimates, differences_from, estimate
from ax_rho.inference.intervals import holm, interval, lift, p_value
from ax_rho.inference.scores import score_arms, score_choices
from ax_rho.inference.selection import correct_for_selection, pick_winner
from benchmarks.intervals.coverage_runs import SCENARIOS, STRATEGIES, Scenario, simulate

RUNS_AT_ONCE = 16


def estimate_arms(log: list[Logged]) -> Estimates:
    pieces = [(None, batch, score_arms(logged)) for batch, logged in enumerate(log)]
    return estimate(lambda: pieces, differences_from(0, log[0].probabilities.shape[-1]))[None]


def true_targets(scenario: Scenario, n_batches: int) -> Tensor:
    means = torch.stack([scenario.arm_means(batch) for batch in range(n_batches)]).mean(0)
    return torch.cat([means, means - means[0]])


def holds(ends: tuple[Tensor, Tensor], truth: Tensor) -> Tensor:
    """1 where the interval holds, 0 where it misses, NaN where there is none."""
    low, high = ends
    return torch.where(low.isnan(), torch.nan, ((low <= truth) & (truth <= high)).double())


def naive_interval(log: list[Logged]) -> tuple[Tensor, Tensor]:
    n_arms = log[0].probabilities.shape[-1]
    given = torch.nn.functional.one_hot(torch.cat([b.arm for b in log], -1), n_arms)
    outcome = torch.cat([b.outcome for b in log], -1)[..., None]
    count = given.sum(-2)
    mean = (given * outcome).sum(-2) / count
    variance = (given * (outcome - mean[:, None]).square()).sum(-2) / (count - 1) / count
    value = torch.cat([mean, mean - mean[:, :1]], -1)
    half = stats.norm.isf(0.025) * torch.cat([variance, variance + variance[:, :1]], -1).sqrt()
    return value - half, value + half


def personalising_declared(log: list[Logged]) -> Tensor:
    """Whether each batch's earlier policy beat its earlier best single arm, beyond the interval."""

    def pieces() -> Iterator:
        for batch, logged in enumerate(log[1:]):
            personal = logged.prediction.argmax(-1)
            single = logged.prediction.mean(-2, keepdim=True).argmax(-1).expand_as(personal)
            yield None, batch, score_choices(logged, torch.stack([personal, single], -1))

    values = estimate(pieces, differences_from(1, 2)[:1], paced_by=2)[None]
    return (interval(values)[0][:, 2] > 0).double()


def measure(log: list[Logged], scenario: Scenario) -> dict[str, Tensor]:
    """Each figure's values, (n_runs, n_values)."""
    n_arms = len(scenario.effects)
    looks = [estimate_arms(log[:look]) for look in range(1, len(log) + 1)]
    final, truth = looks[-1], true_targets(scenario, len(log))
    ok = torch.where(final.whole_run, 0.0, torch.nan)
    ours, naive = holds(interval(final), truth) + ok, holds(naive_interval(log), truth)
    lifts = holds(lift(final)[1:], truth / truth[0].abs()) + ok
    adjusted = torch.stack([holm(run) for run in p_value(final)[:, n_arms + 1 :]])
    every_look = torch.stack(
        [
            holds(interval(look, always_valid=True), true_targets(scenario, count))
            .where(look.whole_run, 1.0)
            .nan_to_num(1.0)
            for count, look in enumerate(looks, start=1)
        ]
    ).amin(0)
    candidates = final.trusted[:, :n_arms]
    winner = pick_winner(final, candidates)
    _, *winner_ends = correct_for_selection(final, candidates, winner)
    means, differences = slice(n_arms), slice(n_arms + 1, None)
    return {
        "means": ours[:, means],
        "differences": ours[:, differences],
        "lifts": lifts[:, differences] if scenario.binary else torch.nan * lifts[:, differences],
        "any p_adjusted < 0.05": (adjusted < 0.05).any(-1, keepdim=True).double(),
        "naive means": naive[:, means],
        "naive differences": naive[:, differences],
        "all looks": torch.cat([every_look[:, means], every_look[:, differences]], -1),
        "winner": holds(tuple(winner_ends), truth[winner])[:, None],
        "not ok": ours[:, means].isnan().double(),
        "personalise": personalising_declared(log)[:, None],
    }


def study(strategy: str, scenario: Scenario, runs: int, seed: int = 0) -> dict[str, Tensor]:
    rng = torch.Generator().manual_seed(seed)
    sizes = [len(block) for block in torch.arange(runs).split(RUNS_AT_ONCE)]
    blocks = [measure(simulate(strategy, scenario, size, rng), scenario) for size in sizes]
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def describe(figures: dict[str, Tensor]) -> dict[str, str]:
    """Percentages with their standard errors, and the range over arms for our own intervals."""
    row = {}
    for name, values in figures.items():
        by_run = 100 * values.nanmean(-1)
        by_run = by_run[~by_run.isnan()]
        if len(by_run) > 1:
            row[name] = f"{100 * values.nanmean():.1f} ({by_run.std() / len(by_run) ** 0.5:.1f})"
    by_arm = 100 * torch.cat([figures["means"], figures["differences"]], -1).nanmean(0)
    return row | {"range over arms": f"{by_arm.min():.1f} to {by_arm.max():.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES, choices=STRATEGIES)
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    options = parser.parse_args()
    rows = [
        {"strategy": strategy, "scenario": name}
        | describe(study(strategy, SCENARIOS[name], options.runs, options.seed))
        for strategy in options.strategies
        for name in options.scenarios
    ]
    print(pd.DataFrame(rows).to_markdown(index=False))


if __name__ == "__main__":
    main()
