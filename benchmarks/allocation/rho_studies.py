"""The studies of the RHO paper (Che, Wang and Namkoong), as a percentage of uniform's regret."""

import pandas as pd

from ax_rho import rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.comparison.problems import DayOfWeek, Personalization, RandomArms
from benchmarks.support.reporting import Bench, percent, show

# (noise variance, context variance): the replications that bring standard errors under 1.
SETTINGS = {(0.2, 0.1): 1760, (0.2, 5): 240, (1, 0.1): 1280, (1, 5): 256}


def study(setting, **options):
    return Personalization(noise_variance=setting[0], context_variance=setting[1], **options)


def papers_strategies(problem, **options):
    told = {"features": problem.features, "prior": problem.prior, "goal": problem.goal} | options
    return {
        "uniform": uniform_strategy(**told),
        "thompson": top_two_strategy(coin=1, **told),
        "top_two": top_two_strategy(**told),
        "myopic": rho_strategy(batches=problem.batches, myopic=True, **told),
        "rho": rho_strategy(batches=problem.batches, **told),
    }


def gaussian(bench):
    rows = {}
    for setting, count in SETTINGS.items():
        problem = study(setting)
        result = bench.compare(problem, papers_strategies(problem), count, myopic=min(count, 320))
        rows[str(setting)] = percent(result, "uniform", "expected_regret")
    show("Personalization, Gaussian noise, true prior", rows)


def other_noise(bench):
    for noise in ("gumbel", "student_t"):
        rows = {}
        for setting in SETTINGS:
            problem = study(setting, noise=noise)
            count = 320 if setting[1] < 1 else 128
            result = bench.compare(problem, papers_strategies(problem), count)
            rows[str(setting)] = percent(result, "uniform", "regret")
        show(f"Personalization, {noise} noise, true prior", rows)


def horizon(bench):
    rows = {}
    for batches in (2, 4, 7, 10, 15):
        problem = study((0.2, 0.1), batches=batches)
        strategies = papers_strategies(problem)
        del strategies["myopic"]
        result = bench.compare(problem, strategies, 256)
        rows[f"{batches} batches"] = percent(result, "uniform", "expected_regret")
    show("Personalization (0.2, 0.1) by horizon, Gaussian noise", rows)


def day_strategies(problem):
    strategies = papers_strategies(problem, target=problem.week)
    del strategies["myopic"]
    told = {"features": problem.features, "prior": problem.prior, "target": problem.week}
    return strategies | {
        "rho_forecast": rho_strategy(
            batches=problem.batches, goal=problem.goal, forecast=problem.forecast, **told
        ),
        "blind": top_two_strategy(coin=1, prior=problem.prior),
    }


def day_of_week(bench):
    cases = {
        "one best arm, noise 0.2": (DayOfWeek(goal="best_arm"), 640),
        "an arm a day, noise 0.2": (DayOfWeek(goal="policy"), 256),
        "one best arm, noise 1": (DayOfWeek(goal="best_arm", noise_variance=1), 192),
        "an arm a day, noise 1": (DayOfWeek(goal="policy", noise_variance=1), 128),
        "one best arm, noise 0.2, 20 units a day but 1,000 on Sunday": (
            DayOfWeek(goal="best_arm", batch_size=[20] * 6 + [1000]),
            192,
        ),
    }
    rows, forecast = {}, {}
    for name, (problem, count) in cases.items():
        result = bench.compare(problem, day_strategies(problem), count)
        rows[name] = percent(result, "uniform", "expected_regret")
        forecast[name] = percent(result, "rho", "expected_regret")[["rho_forecast"]]
    show("Day of week, true prior", rows)
    show("The same, as a percentage of RHO without the forecast", forecast)


def launch(bench):
    """Small test batches, then a launch: without the forecast, RHO earns too early."""
    sizes = [100] * 4 + [20_000]
    problem = RandomArms(n_arms=10, effect_sd=0.2, noise_sd=1, batches=5, batch_size=sizes)
    strategies = {
        "rho": rho_strategy(batches=5, earn=1, prior=problem.prior),
        "rho_forecast": rho_strategy(batches=5, earn=1, prior=problem.prior, forecast=sizes),
    }
    result = bench.compare(problem, strategies, 800)
    rows = {"4 batches of 100, then 20,000": percent(result, "rho", "cumulative_regret")}
    show("Cumulative regret with earn=1, as a percentage of RHO without the forecast", rows)


def learned_prior(bench):
    cases = {str(s): (study(s), {}, 256 if s[1] < 1 else 96) for s in SETTINGS}
    for goal in ("best_arm", "policy"):
        days = DayOfWeek(goal=goal)
        cases[f"day of week, {goal}"] = (
            days,
            {"target": days.week},
            128,
        )
    rows = {}
    for name, (problem, options, count) in cases.items():
        told = papers_strategies(problem, **options)
        learned = papers_strategies(problem, prior=None, **options)
        strategies = {
            "uniform": told["uniform"],
            "told": told["rho"],
            "learned": learned["rho"],
            "uniform_learned": learned["uniform"],
        }
        result = bench.compare(problem, strategies, count)
        scale = 100 / result.runs.query("strategy == 'uniform'")["expected_regret"].mean()
        row = {}
        for column, strategy, baseline, metric in [
            ("RHO, common rule", "learned", "told", "expected_regret"),
            ("RHO, end to end", "learned", "told", "own_expected_regret"),
            ("uniform, end to end", "uniform_learned", "uniform", "own_expected_regret"),
        ]:
            cost = result.relative_to(baseline, metric).set_index("strategy").loc[strategy] * scale
            row[column] = f"{cost['difference']:.1f} ± {cost['difference_sem']:.1f}"
        rows[name] = pd.Series(row)
    show("Cost of learning the prior and noise, in points of uniform's regret", rows)


def default_beside_linear(bench, problem, replications, metric):
    """What the default model adds to the linear one's regret, in points of uniform's."""
    options = {"batches": problem.batches, **problem.options}
    strategies = {
        "uniform": uniform_strategy(model="linear", **options),
        "uniform, default": uniform_strategy(**options),
        "rho": rho_strategy(model="linear", **options),
        "rho, default": rho_strategy(**options),
    }
    result = bench.compare(problem, strategies, replications)
    scale = 100 / result.runs.query("strategy == 'uniform'")[metric].mean()
    row = {"replications": bench.count(replications)}
    for name in ("rho", "uniform"):
        cost = result.relative_to(name, metric).set_index("strategy").loc[f"{name}, default"]
        row[name] = f"{scale * cost['difference']:.1f} ± {scale * cost['difference_sem']:.1f}"
    return pd.Series(row)


def default_model(bench):
    rows = {
        str(setting): default_beside_linear(bench, study(setting), 64, "own_expected_regret")
        for setting in SETTINGS
    }
    show("Personalization: the default model's cost, in points of uniform's regret", rows)


if __name__ == "__main__":
    Bench(__doc__).run(
        gaussian, day_of_week, launch, learned_prior, default_model, horizon, other_noise
    )
