"""RHO's solver beside the published recipe and a general solver.

python -m benchmarks allocation.planning [recipe] [limits] [arms]
"""

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize

from ax_rho.allocators import rho
from ax_rho.allocators.interface import NextBatch, steady_sample
from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.allocators.rho import Rho
from ax_rho.data.prior import Prior
from ax_rho.limits.guardrails import Guardrail
from ax_rho.limits.projection import FeasibleSet, MeanLimit
from ax_rho.linalg import normal_draws, quadratic_form, weighted_gram
from ax_rho.models.belief import LinearBelief
from ax_rho.models.hierarchical import fit
from ax_rho.models.statistics import combine, summarise
from ax_rho.models.tests.reference import normal, plan_value, random_posterior, seeded
from benchmarks.support.reporting import Bench, show
from benchmarks.support.timing import median_seconds, seconds

BATCHES_LEFT = 8
SETTINGS = [(0.2, 0.1), (0.2, 5), (1, 0.1), (1, 5)]


def study(seed, n_units, noise, spread, learned, n_arms=10, n_features=5):
    """The personalization study after two uniform batches of 100: a posterior and a new batch."""
    generator = seeded(seed)
    truth = 0.001**0.5 * normal(generator, n_arms, n_features)

    def people(count):
        features = 1 + spread**0.5 * normal(generator, count, n_features)
        return torch.cat([torch.ones(count, 1), features], 1)

    parts = []
    for _ in range(2):
        design = people(10 * n_arms)
        arm = torch.arange(len(design)) % n_arms
        outcome = (design[:, 1:] * truth[arm]).sum(1) + noise**0.5 * normal(generator, len(arm))
        parts.append(summarise(design, arm, outcome, n_arms))
    prior = None if learned else Prior(noise_variance=noise, arm_slopes=0.001)
    return fit(combine(parts), prior=prior), people(n_units)


def ours(posterior, design):
    plan = Rho().plan(
        NextBatch.of(LinearBelief(posterior), steady_sample(design, BATCHES_LEFT)), seeded(0)
    )
    return plan.policy.log_weights(design, None).softmax(-1)


def published(posterior, design):
    """A logit for each batch, unit and arm; 20 Adam steps at 0.4; 1,000 fresh draws a step.

    Arms are drawn independently, as in the authors' code, and in float32 to be quick.
    """
    generator, covariance = seeded(0), posterior.arm_covariance()
    precision, eye = 1 / posterior.noise_variance[:, None, None], torch.eye(design.shape[1])
    mean = (design @ posterior.mean.T).float()
    logits = torch.zeros(BATCHES_LEFT, *mean.shape, dtype=design.dtype, requires_grad=True)
    optimiser = torch.optim.Adam([logits], lr=0.4, eps=1e-15)
    for _ in range(20):
        information = weighted_gram(design, logits.softmax(-1).sum(0)) * precision
        change = covariance - torch.linalg.solve(eye + covariance @ information, covariance)
        sd = torch.einsum("ni,kij,nj->nk", design, change, design).clamp_min(1e-30).sqrt().float()
        slope = torch.empty_like(mean)
        for rows in torch.arange(len(design)).split(100):  # In blocks, to stay in cache.
            draws = torch.randn(len(rows), 1000, mean.shape[1], generator=generator)
            best = (mean[rows, None] + sd[rows, None].detach() * draws).max(-1).indices
            won = draws.gather(-1, best[..., None])[..., 0]
            slope[rows] = torch.zeros_like(mean[rows]).scatter_add_(1, best, won) / 1000
        optimiser.zero_grad()
        (-(sd * slope).sum() / len(design)).backward()
        optimiser.step()
    return logits.detach().softmax(-1).mean(0)


def recipe(bench: Bench) -> None:
    rows = {}
    for learned in (False, True):
        for n_units, problems in ((100, 24), (1000, 8), (10_000, 2)):
            found = []
            for seed in range(bench.count(problems)):
                posterior, design = study(seed, n_units, *SETTINGS[seed % 4], learned)
                targets, units = design[:1000], torch.full((n_units,), 1.0 * BATCHES_LEFT).double()
                draws = normal(seeded(seed), len(targets), 10, 200_000 // len(targets))
                plans = [ours(posterior, design)]
                theirs = seconds(lambda: plans.append(published(posterior, design)))  # noqa: B023
                plans.append(torch.full_like(plans[0], 0.1))
                values = [
                    float(plan_value(posterior, design, units, p, targets, draws)) for p in plans
                ]
                now = float((targets @ posterior.mean.T).amax(1).mean())
                mine = median_seconds(lambda: ours(posterior, design), 3)  # noqa: B023
                found.append([mine, theirs, 100 * (values[0] - now) / (values[1] - now)])
            mine, theirs, value = np.array(found).T
            rows[f"{'default model' if learned else 'true prior'}, {n_units:,} units"] = pd.Series(
                {
                    "ours, ms": f"{1e3 * mine.mean():.1f}",
                    "recipe, ms": f"{1e3 * theirs.mean():.0f}",
                    "times faster": f"{theirs.mean() / mine.mean():.0f}",
                    "value, % of recipe": f"{value.mean():.2f} ± {pd.Series(value).sem():.2f}",
                }
            )
    show("Planning 8 batches: value is the expected gain over deciding now", rows)


def budgeted(design, cost, bound):
    weight, ones = design[:, 0] / len(design), design[:, :1]
    return FeasibleSet(design, weight, ones, 0 * cost[None], None, [MeanLimit("cost", cost, bound)])


def gain_beside_slsqp(seed, n_features):
    """Our gain over the most even feasible plan, and SLSQP's: four arms, one or two groups."""
    posterior = random_posterior(seed, 4, n_features=n_features, n_units=60, effect=0.1)
    design = torch.tensor([[1.0, -1.0], [1.0, 1.0]] if n_features else [[1.0]]).double()
    cost, units = torch.arange(4).double(), design[:, 0] * 600 / len(design)
    draws = normal_draws(1 << 15, 4, seeded(9))[None]

    def loss(point):
        point = torch.tensor(point, requires_grad=True)
        value = -1e3 * plan_value(posterior, design, units, point.view(-1, 4), design, draws)
        value.backward()
        return value.item(), point.grad.numpy()

    feasible = budgeted(design, cost, 1.2)
    even = feasible.project(torch.zeros(len(design), 4).double()).flatten().numpy()
    constraints = [
        {"type": "eq", "fun": lambda p: p.reshape(-1, 4).sum(1) - 1},
        {"type": "ineq", "fun": lambda p: 1.2 - p.reshape(-1, 4).mean(0) @ cost.numpy()},
    ]
    bounds = [(1e-6, 1)] * len(even)
    peer = minimize(loss, even, jac=True, bounds=bounds, constraints=constraints, tol=1e-9)
    policy = rho.solve(
        posterior, design, units, FinalChoice(design), seeded(0), feasible=feasible
    ).policy
    mine = feasible.project(quadratic_form(design, policy.weights)).flatten().numpy()
    return loss(even)[0] - loss(mine)[0], loss(even)[0] - peer.fun


def limits(bench: Bench) -> None:
    rows = {}
    for n_features, name in enumerate(["no features", "two groups"]):
        mine, peer = np.array([gain_beside_slsqp(s, n_features) for s in range(bench.count(30))]).T
        error = (mine - peer * mine.sum() / peer.sum()).std() * len(mine) ** 0.5 / peer.sum()
        rows[name] = pd.Series(
            {
                "% of SLSQP's gain": f"{100 * mine.sum() / peer.sum():.1f} ± {100 * error:.1f}",
                "problems within 1%": f"{(mine >= 0.99 * peer).sum()} of {len(mine)}",
                "worst, %": f"{100 * (mine / peer).min():.0f}",
            }
        )
    show("A budgeted plan beside a general solver", rows)

    rows = {}
    for n_units in (100, 1000):
        times = sum(plan_times(seed, n_units) for seed in range(8))
        ratios = {"budget": times[1] / times[0], "guardrail": times[2] / times[0]}
        rows[f"{n_units:,} units"] = pd.Series(ratios).map("{:.1f}".format)
    show("Time of a plan under a binding limit, over that of a free one", rows)


def plan_times(seed, n_units):
    posterior, design = study(seed, n_units, *SETTINGS[seed % 4], learned=True)
    given = posterior, design, design[:, 0] * BATCHES_LEFT, FinalChoice(design[:256])
    cost = torch.arange(10).double()
    slopes = posterior.mean[0] - posterior.mean
    guard = Guardrail(
        *("floor", 0 * cost - 0.03, 0 * cost + 0.02, 0 * cost[:, None], 2.326, cost < 0),
        slopes=slopes,
    )
    limited = [
        lambda: None,
        lambda: budgeted(design, cost, 2),
        lambda: FeasibleSet(
            design, design[:, 0] / n_units, design[:, :1], 0 * cost[None], None, (), [guard]
        ),
    ]
    return np.array(
        [median_seconds(lambda f=f: rho.solve(*given, seeded(0), feasible=f()), 3) for f in limited]
    )


def arms(bench: Bench) -> None:
    times = {}
    for n_arms in (10, 100):
        problems = [study(seed, 1000, 1, 1, True, n_arms, 30) for seed in range(3)]
        times[n_arms] = sum(median_seconds(lambda p=p: ours(*p), 1) for p in problems) / 3
    row = {f"{n} arms, ms": f"{1e3 * t:.0f}" for n, t in times.items()}
    show(
        "Planning with 30 features",
        {"RHO": pd.Series(row | {"ratio": f"{times[100] / times[10]:.1f}"})},
    )


if __name__ == "__main__":
    Bench(__doc__).run(recipe, limits, arms)
