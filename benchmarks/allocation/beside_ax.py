"""A list of arms: our strategies, with default settings, beside Ax's Thompson and BoTorch ones.

Regret is that of each strategy's own pick, as a percentage of a plain A/B test's.
"""

from ax_rho import real_strategy, rho_strategy, top_two_strategy
from ax_rho.comparison import EvenSplit, ax_rivals, compare
from ax_rho.comparison.problems import Personalization, RandomArms
from benchmarks.support.reporting import Bench, percent, show

SEED = 2029
RUNS = {"botorch": 96, "thompson": 192, "eb_thompson": 192, "real": 192}
OTHER_RUNS = 384


def beside_ax(bench, title, problem, ours, fewer=1):
    rivals = ax_rivals(len(problem.arms))
    strategies = {"a/b": EvenSplit(), **ours} | {n: rivals[n] for n in RUNS if n in rivals}
    chosen = {"a/b", "rho", *(bench.args.only or strategies)}
    strategies = {name: strategy for name, strategy in strategies.items() if name in chosen}
    counts = {name: bench.count(RUNS.get(name, OTHER_RUNS) / fewer) for name in strategies}
    result = compare(problem, strategies, counts, seed=SEED, **bench.options)
    seconds = result.runs.groupby("strategy")["seconds"].mean()
    rows = {
        "% of a/b's": percent(result, "a/b", "own_expected_regret"),
        "% of rho's": percent(result, "rho", "own_expected_regret"),
        "the same, by one model for all": percent(result, "rho", "expected_regret"),
        "seconds a run": seconds.map("{:.2f}".format),
    }
    show(f"{title}; runs: {counts}", rows)


def arms(bench):
    problem = RandomArms(n_arms=20, effect_sd=0.1, noise_sd=1, batches=4, batch_size=2000)
    ours = {"rho": rho_strategy, "top_two": top_two_strategy, "real": real_strategy}
    ours = {name: make(batches=problem.batches) for name, make in ours.items()}
    beside_ax(bench, "20 arms, four batches of 2,000", problem, ours)


def personalization(bench, context_variance, fewer):
    problem = Personalization(noise_variance=0.2, context_variance=context_variance)
    told = {"batches": problem.batches, "features": problem.features}
    ours = {"rho": rho_strategy(**told), "top_two": top_two_strategy(**told)}
    ours["rho, no features"] = rho_strategy(batches=problem.batches)
    beside_ax(bench, f"Personalization (0.2, {context_variance})", problem, ours, fewer)


def weak_features(bench):
    """The setting of the RHO paper's study that is kindest to a strategy with no features."""
    personalization(bench, 0.1, fewer=1.5)


def strong_features(bench):
    personalization(bench, 5, fewer=8)


if __name__ == "__main__":
    Bench(__doc__).run(arms, weak_features, strong_features)
