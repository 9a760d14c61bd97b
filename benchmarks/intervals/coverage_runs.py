"""Simulated experiments for the coverage study, assigned by the package's own allocators.

A run uses the strategy's default model and floor. Runs are a leading dimension.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ax_rho.allocators.interface import NextBatch, Plan, default_floor, steady_sample, with_floor
from ax_rho.allocators.real import Real
from ax_rho.allocators.rho import Rho
from ax_rho.allocators.top_two import TopTwo
from ax_rho.data.blocks import Logged
from ax_rho.inference.adjustment import shared_slopes, sum_regression
from ax_rho.limits.draw import draw, pick, rounding_slack, stratified_uniform
from ax_rho.limits.projection import FeasibleSet, MeanLimit
from ax_rho.models.belief import LinearBelief
from ax_rho.models.hierarchical import fit
from ax_rho.models.low_rank.arm_rows import Rows
from ax_rho.models.low_rank.enhancement import is_small
from ax_rho.models.posterior import Posterior
from ax_rho.models.statistics import combine, summarise

STRATEGIES = ["rho", "top_two", "real"]
PLANNING_SAMPLE = 128
COST = torch.tensor([0.0, 1.0, 1.0, 2.0], dtype=torch.float64)


@dataclass(frozen=True)
class Scenario:
    """Arm a's mean is `effects[a]`, plus `drift` a batch, plus terms in the features of mean 0."""

    effects: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    n_batches: int = 5
    batch_size: int = 500
    n_features: int = 2
    drift: float = 0.0
    arm_drift: float = 0.0
    arm_slopes: float = 0.0
    binary: bool = False
    nonlinear: bool = False
    budget: float | None = None

    @property
    def arm_signs(self) -> Tensor:
        """How strongly each arm follows what differs by arm: 0, 1, -1, 1/2, 0, 1, ..."""
        return torch.tensor([0.0, 1.0, -1.0, 0.5]).double()[torch.arange(len(self.effects)) % 4]

    def arm_means(self, batch: int) -> Tensor:
        trend = self.drift + self.arm_drift * self.arm_signs
        return torch.tensor(self.effects, dtype=torch.float64) + trend * batch

    def outcomes(self, design: Tensor, batch: int, arm: Tensor, rng: torch.Generator) -> Tensor:
        x, z = design[..., 1], design[..., 2]
        mean = self.arm_means(batch)[arm]
        if self.binary:
            return torch.bernoulli(mean * (1 + 0.5 * x.tanh()), generator=rng)
        if self.nonlinear:
            terms = torch.stack([(x**2 - 1) / 2, (2 * x).sin(), x * z, z.sign() / 2], -1)
            mean = mean + terms.gather(-1, arm[..., None])[..., 0]
        mean = mean + 0.5 * x + self.arm_slopes * self.arm_signs[arm] * z
        return mean + torch.randn(x.shape, generator=rng, dtype=x.dtype)


SMALL_EFFECTS = (0.0, 0.0, 0.1, 0.2)
RARE_RATES = (0.015, 0.015, 0.02, 0.03)
SCENARIOS = {
    "equal": Scenario(),
    "winner": Scenario(effects=(0.0, 0.0, 0.1, 0.5)),
    "drift": Scenario(effects=SMALL_EFFECTS, drift=1.0),
    "rare": Scenario(effects=RARE_RATES, binary=True, batch_size=2000),
    "nonlinear": Scenario(effects=SMALL_EFFECTS, nonlinear=True),
    "budget": Scenario(effects=(0.0, 0.1, 0.2, 0.3), budget=0.6),
    "few_successes": Scenario(effects=RARE_RATES, binary=True),
    "changing": Scenario(effects=SMALL_EFFECTS, arm_drift=0.1),
    "small_batches": Scenario(SMALL_EFFECTS, n_batches=20, batch_size=60, nonlinear=True),
    "low_rank": Scenario(effects=SMALL_EFFECTS * 2, n_features=6, arm_slopes=0.5),
}


def linear_scores(
    strategy: str,
    posterior: Posterior,
    design: Tensor,
    left: int,
    floor: float,
    rng: torch.Generator,
) -> Tensor:
    sample, size = design[:, :PLANNING_SAMPLE], design.shape[-2]
    planned_on = steady_sample(sample, left, batch_size=size, floor=floor)
    allocator = Rho() if strategy == "rho" else TopTwo()
    return allocator.plan(
        NextBatch.of(LinearBelief(posterior), planned_on), rng
    ).policy.log_weights(design, None)


def real_scores(
    log: list[Logged],
    designs: list[Tensor],
    posterior: Posterior,
    left: int,
    memories: list[dict],
    rng: torch.Generator,
) -> Tensor:
    """REAL's scores for the last of `designs`. Updates `memories`."""
    size, (n_arms, n_columns) = designs[-1].shape[1], posterior.mean.shape[1:]
    batch = NextBatch.of(LinearBelief(posterior), steady_sample(designs[-1], left))
    if is_small(n_arms, n_columns, None):
        # REAL then reads only the linear posterior, so one plan serves all runs.
        return Real().plan_on_belief(batch, rng).policy.log_weights(designs[-1], None)

    def plan(run: int) -> Plan:
        by_batch = {
            i: Rows(
                x[run], b.arm[run], b.outcome[run], x[run, :, 0], torch.full((size,), i), n_arms
            )
            for i, (x, b) in enumerate(zip(designs, log, strict=False))
        }
        found = Real().plan_on_rows(replace(batch, memory=memories[run]), by_batch, rng)
        memories[run] = found.memory or memories[run]
        return found

    return torch.stack([plan(i).policy.log_weights(x, None) for i, x in enumerate(designs[-1])])


def assign(
    scores: Tensor, design: Tensor, floor: float, budget: float | None, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Probabilities and arms. Units are in random order already."""
    _, size, n_arms = scores.shape
    order = torch.arange(size)
    if budget is None:
        probabilities = with_floor(scores, floor)
        uniform = stratified_uniform(order.expand(scores.shape[:-1]), rng)
        return probabilities, pick(probabilities, uniform)
    limit = MeanLimit("cost", COST, budget, slack=rounding_slack([COST])[0] / size)
    ones, reserved = design[0, :, :1], design.new_full((1, n_arms), floor / n_arms)
    limits = FeasibleSet(design[0], ones[:, 0] / size, ones, reserved, None, [limit])
    projected = [limits.project(run, 1e-6) for run in scores]
    return torch.stack(projected), torch.stack([draw(p, order, rng, [COST]) for p in projected])


def simulate(strategy: str, scenario: Scenario, runs: int, rng: torch.Generator) -> list[Logged]:
    """Each batch's rows, with predictions from the batches before it."""
    shape, n_arms = (runs, scenario.batch_size, 1 + scenario.n_features), len(scenario.effects)
    log, designs, history, memories = [], [], [], [{} for _ in range(runs)]
    for batch in range(scenario.n_batches):
        design = torch.randn(shape, generator=rng, dtype=torch.float64)
        design[..., 0] = 1
        designs.append(design)
        posterior = fit(combine(history)) if history else None
        left, floor = (
            scenario.n_batches - batch,
            default_floor(batch + 1, float(strategy == "real")),
        )
        if posterior is None:
            scores = design.new_zeros(*shape[:2], n_arms)
        elif strategy == "real":
            scores = real_scores(log, designs, posterior, left, memories, rng)
        else:
            scores = linear_scores(strategy, posterior, design, left, floor, rng)
        probabilities, arm = assign(scores, design, floor, scenario.budget, rng)
        outcome = scenario.outcomes(design, batch, arm, rng)
        history.append(summarise(design, arm, outcome, n_arms))
        if posterior is None:
            slopes, overfit = shared_slopes(sum_regression(design, arm, outcome, n_arms))
            prediction = (design @ slopes).expand_as(probabilities)
        else:
            prediction, overfit = design @ posterior.mean.mT, 1.0
        log.append(Logged(arm, probabilities, outcome, prediction, overfit=overfit))
    return log
