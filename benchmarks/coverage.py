"""How often the 95% intervals hold after adaptive assignment, beside the naive interval.

    python -m benchmarks.coverage [--runs 2000] [--strategies rho top_two] [--scenarios equal]

Each run is five batches of 500 units with two features and four arms, assigned by the package's
allocators with their default floor. Runs are a leading tensor dimension.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from ax_rho.core import rho
from ax_rho.core.draw import draw, pick, rounding_slack, stratified_uniform
from ax_rho.core.inference.adjustment import shared_slopes, sum_regression
from ax_rho.core.inference.estimator import Estimates, differences_from, estimate
from ax_rho.core.inference.intervals import interval
from ax_rho.core.inference.scores import Logged, score_arms, score_rules
from ax_rho.core.inference.winner import correct_for_selection, pick_winner
from ax_rho.core.limits import FeasibleSet, Limit
from ax_rho.core.lookahead import Decision
from ax_rho.core.model import fit
from ax_rho.core.policy import default_floor, with_floor
from ax_rho.core.posterior import Posterior
from ax_rho.core.statistics import combine, summarise
from ax_rho.core.thompson import top_two_policy

N_ARMS, N_BATCHES, BATCH_SIZE = 4, 5, 500
RUNS_AT_ONCE = 50
COST = torch.tensor([0.0, 1.0, 1.0, 2.0], dtype=torch.float64)


@dataclass(frozen=True)
class Scenario:
    """Arm a's mean is `effects[a]`, plus `drift` a batch, plus terms in the features of mean 0."""

    effects: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    drift: float = 0.0
    arm_drift: float = 0.0
    binary: bool = False
    nonlinear: bool = False
    budget: float | None = None

    def arm_means(self, batch: int) -> Tensor:
        trend = self.drift + self.arm_drift * torch.tensor([0.0, 1.0, -1.0, 0.5]).double()
        return torch.tensor(self.effects, dtype=torch.float64) + trend * batch

    def outcomes(self, design: Tensor, batch: int, arm: Tensor, rng: torch.Generator) -> Tensor:
        x, z = design[..., 1], design[..., 2]
        mean = self.arm_means(batch)[arm]
        if self.binary:
            return torch.bernoulli(mean * (1 + 0.5 * x.tanh()), generator=rng)
        if self.nonlinear:
            terms = torch.stack([(x**2 - 1) / 2, (2 * x).sin(), x * z, z.sign() / 2], -1)
            mean = mean + terms.gather(-1, arm[..., None])[..., 0]
        return mean + 0.5 * x + torch.randn(x.shape, generator=rng, dtype=x.dtype)


SCENARIOS = {
    "equal": Scenario(),
    "winner": Scenario(effects=(0.0, 0.0, 0.1, 0.5)),
    "drift": Scenario(effects=(0.0, 0.0, 0.1, 0.2), drift=1.0),
    "rare": Scenario(effects=(0.015, 0.015, 0.02, 0.03), binary=True),
    "nonlinear": Scenario(effects=(0.0, 0.0, 0.1, 0.2), nonlinear=True),
    "budget": Scenario(effects=(0.0, 0.1, 0.2, 0.3), budget=0.6),
    "changing": Scenario(effects=(0.0, 0.0, 0.1, 0.2), arm_drift=0.1),
}


def allocator_scores(
    strategy: str, posterior: Posterior, design: Tensor, batch: int, rng: torch.Generator
) -> Tensor:
    if strategy == "top_two":
        return top_two_policy(posterior, rng).log_weights(design, None)
    sample = design[..., :128, :]
    units = torch.full_like(sample[..., 0], (N_BATCHES - batch) * BATCH_SIZE / sample.shape[-2])
    decision = Decision(sample[..., : rho.PLANNING_TARGETS, :])
    return rho.solve(posterior, sample, units, decision, rng).policy.log_weights(design, None)


def assign(
    scores: Tensor, design: Tensor, floor: float, budget: float | None, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Probabilities and arms. Units are in random order already."""
    order = torch.arange(BATCH_SIZE)
    if budget is None:
        probabilities = with_floor(scores, floor)
        uniform = stratified_uniform(order.expand(scores.shape[:-1]), rng)
        return probabilities, pick(probabilities, uniform)
    limit = Limit("cost", COST, budget, slack=rounding_slack([COST])[0] / BATCH_SIZE)
    ones = design[0, :, :1]
    reserved = torch.full((1, N_ARMS), floor / N_ARMS, dtype=torch.float64)
    limits = FeasibleSet(design[0], ones[:, 0] / BATCH_SIZE, ones, reserved, None, [limit])
    projected = [limits.project(run, 1e-6) for run in scores]
    return torch.stack(projected), torch.stack([draw(p, order, rng, [COST]) for p in projected])


def simulate(strategy: str, scenario: Scenario, runs: int, rng: torch.Generator) -> list[Logged]:
    """Each batch's rows, with predictions from the batches before it."""
    log, history = [], []
    for batch in range(N_BATCHES):
        design = torch.randn(runs, BATCH_SIZE, 3, generator=rng, dtype=torch.float64)
        design[..., 0] = 1
        posterior = fit(combine(history)) if history else None
        scores = design.new_zeros(runs, BATCH_SIZE, N_ARMS)
        if posterior is not None:
            scores = allocator_scores(strategy, posterior, design, batch, rng)
        probabilities, arm = assign(scores, design, default_floor(batch + 1), scenario.budget, rng)
        outcome = scenario.outcomes(design, batch, arm, rng)
        history.append(summarise(design, arm, outcome, N_ARMS))
        if posterior is None:
            slopes, overfit = shared_slopes(sum_regression(design, arm, outcome, N_ARMS))
            prediction = (design @ slopes).expand_as(probabilities)
        else:
            prediction, overfit = design @ posterior.mean.mT, 1.0
        log.append(Logged(arm, probabilities, outcome, prediction, overfit=overfit))
    return log


def estimate_arms(log: list[Logged]) -> Estimates:
    pieces = [(None, batch, score_arms(logged)) for batch, logged in enumerate(log)]
    return estimate(lambda: pieces, differences_from(0, N_ARMS))[None]


def true_targets(scenario: Scenario, n_batches: int) -> Tensor:
    means = torch.stack([scenario.arm_means(batch) for batch in range(n_batches)]).mean(0)
    return torch.cat([means, means - means[0]])


def holds(ends: tuple[Tensor, Tensor], truth: Tensor) -> Tensor:
    """1 where the interval holds, 0 where it misses, NaN where there is none."""
    low, high = ends
    return torch.where(low.isnan(), torch.nan, ((low <= truth) & (truth <= high)).double())


def naive_interval(log: list[Logged]) -> tuple[Tensor, Tensor]:
    given = torch.nn.functional.one_hot(torch.cat([b.arm for b in log], -1), N_ARMS)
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
            rules = torch.nn.functional.one_hot(torch.stack([personal, single], -1), N_ARMS)
            yield None, batch, score_rules(logged, rules.double())

    values = estimate(pieces, differences_from(1, 2)[:1], paced_by=2)[None]
    return (interval(values)[0][:, 2] > 0).double()


def measure(log: list[Logged], scenario: Scenario) -> dict[str, Tensor]:
    """Each figure's values, (n_runs, n_values)."""
    looks = [estimate_arms(log[:look]) for look in range(1, N_BATCHES + 1)]
    final, truth = looks[-1], true_targets(scenario, N_BATCHES)
    ends, naive_ends = interval(final), naive_interval(log)
    ours, naive = holds(ends, truth), holds(naive_ends, truth)
    every_look = torch.stack(
        [
            holds(interval(look, always_valid=True), true_targets(scenario, count)).nan_to_num(1.0)
            for count, look in enumerate(looks, start=1)
        ]
    ).amin(0)
    candidates = final.trusted[:, :N_ARMS]
    winner = pick_winner(final, candidates)
    _, *winner_ends = correct_for_selection(final, candidates, winner)
    means, differences = slice(N_ARMS), slice(N_ARMS + 1, None)
    return {
        "means": ours[:, means],
        "differences": ours[:, differences],
        "naive means": naive[:, means],
        "naive differences": naive[:, differences],
        "all looks": torch.cat([every_look[:, means], every_look[:, differences]], -1),
        "winner": holds(tuple(winner_ends), truth[winner])[:, None],
        "no interval": ours[:, means].isnan().double(),
        "width to naive": ((ends[1] - ends[0]) / (naive_ends[1] - naive_ends[0]))[:, differences],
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
        row[name] = f"{100 * values.nanmean():.1f} ({by_run.std() / len(by_run) ** 0.5:.1f})"
    by_arm = 100 * torch.cat([figures["means"], figures["differences"]], -1).nanmean(0)
    return row | {"range over arms": f"{by_arm.min():.1f} to {by_arm.max():.1f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategies", nargs="+", default=["rho", "top_two"])
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    options = parser.parse_args()
    rows = {
        (strategy, name): describe(study(strategy, SCENARIOS[name], options.runs, options.seed))
        for strategy in options.strategies
        for name in options.scenarios
    }
    print(
        pd.DataFrame(rows)
        .T.rename_axis(["strategy", "scenario"])
        .reset_index()
        .to_markdown(index=False)
    )


if __name__ == "__main__":
    main()
