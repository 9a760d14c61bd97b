"""Default strategies against Ax's built-ins on public experiments. `--only none` skips Ax's."""

from functools import partial
from pathlib import Path

from ax_rho import rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.comparison import ax_rivals, size_experiment
from ax_rho.comparison.problems import datasets
from benchmarks.allocation.rho_studies import default_beside_linear
from benchmarks.support.reporting import Bench, cells, percent, show

UNIFORM_MULTIPLES = (0.5, 1, 1.5, 2.5, 5)


def against_built_ins(bench, title, scenario, ours=1024, theirs=64, gp=8):
    problem = scenario()
    strategies = {
        "rho": rho_strategy(batches=problem.batches),
        "top_two": top_two_strategy(),
        "uniform": uniform_strategy(),
    }
    rivals = ax_rivals(len(problem.arms))
    strategies |= {name: rivals[name] for name in rivals if name in (bench.args.only or rivals)}
    counts = dict.fromkeys(["rho", "top_two", "uniform"], ours)
    result = bench.compare(problem, strategies, theirs, botorch=gp, sobol=theirs // 2, **counts)
    table = result.table.set_index("metric")
    scale = 100 / table.loc["regret"].set_index("strategy").loc["uniform", "mean"]
    rows = {
        "replications": table.loc["regret"].set_index("strategy")["replications"],
        "regret": cells(table.loc["regret"], "mean", "sem", "{:.2g}"),
        "right pick": cells(table.loc["right_pick"], "mean", "sem", "{:.2f}"),
        "% of uniform's regret": percent(result, "uniform", "regret"),
    }
    for label, metric in (("common rule", "regret"), ("own pick", "own_regret")):
        excess = result.relative_to("rho", metric).set_index("strategy").drop("rho") * scale
        excess = excess.reset_index()
        rows[f"points above RHO, {label}"] = cells(excess, "difference", "difference_sem", "{:.0f}")
    size = problem.batch_sizes[0]
    show(f"{title}: {len(problem.arms)} arms, {problem.batches} batches of {size:,}", rows)

    sizing = size_experiment(
        scenario,
        batches=[problem.batches],
        batch_sizes=[round(size * multiple) for multiple in UNIFORM_MULTIPLES],
        strategies=lambda _: {"uniform": uniform_strategy()},
        replications=bench.count(ours),
        **bench.options,
    )
    rho = table.loc["regret"].set_index("strategy").loc["rho"]
    multiples = []
    for regret in (rho["mean"], rho["mean"] + rho["sem"], rho["mean"] - rho["sem"]):
        needed = sizing.units_needed(regret=max(regret, 1e-300)).iloc[0]
        ends = {"fewer": f"under {UNIFORM_MULTIPLES[0]}", "more": f"over {UNIFORM_MULTIPLES[-1]}"}
        multiple = f"{needed['units'] / sum(problem.batch_sizes):.1f}"
        multiples.append(ends.get(needed["note"].partition(" ")[0], multiple))
    print(
        "\nUniform needs {} times RHO's units ({} to {} at one standard error).".format(*multiples)
    )


def file(bench, name):
    return Path(bench.args.data) / name


def hillstrom(bench):
    scenario = partial(datasets.hillstrom, file(bench, "hillstrom.csv.gz"))
    against_built_ins(bench, "Hillstrom", scenario, gp=12)


def pennsylvania(bench):
    scenario = partial(datasets.pennsylvania, file(bench, "penn_jae.dat"))
    against_built_ins(bench, "Pennsylvania", scenario)


def phone_calls(bench):
    scenario = partial(datasets.phone_calls, file(bench, "phone_calls.csv"))
    against_built_ins(bench, "Phone calls", scenario)


def asos(bench):
    against_built_ins(bench, "ASOS", partial(datasets.asos, file(bench, "asos.csv.gz")))


def upworthy(bench):
    for n_arms in (6, 10):
        scenario = partial(datasets.upworthy, file(bench, "upworthy.csv.gz"), n_arms=n_arms)
        against_built_ins(bench, "Upworthy", scenario)


def jester(bench):
    scenario = partial(datasets.jester, file(bench, "jester.csv.gz"))
    against_built_ins(bench, "Jester", scenario, ours=256, theirs=24, gp=6)


def jester_earnings(bench):
    rows = {}
    for with_features in (False, True):
        problem = datasets.jester(
            file(bench, "jester.csv.gz"),
            with_features=with_features,
            goal="policy",
            batches=20,
            batch_size=360,
        )
        strategies = {
            "rho, earn=1": rho_strategy(batches=20, earn=1, features=problem.features),
            "linear thompson": top_two_strategy(coin=1, features=problem.features),
        }
        runs = bench.compare(problem, strategies, 48 if with_features else 160).runs
        # Each person comes once, so what is not regret is the rating earned.
        earned = problem.units.means.max(1).mean() - runs["cumulative_regret"] / 7200
        summary = earned.groupby(runs["strategy"]).agg(["mean", "sem"]).reset_index()
        rows["with features" if with_features else "without"] = cells(
            summary, "mean", "sem", "{:.3f}"
        )
    show("Jester: mean rating earned in 20 batches of 360", rows)


def default_model(bench):
    def load(loader, name, **options):
        return loader(file(bench, name), **options)

    hillstrom_features = ["recency", "history", "mens", "womens", "newbie", "channel"]
    cases = {
        "Hillstrom": (load(datasets.hillstrom, "hillstrom.csv.gz"), 256),
        "Pennsylvania": (load(datasets.pennsylvania, "penn_jae.dat"), 256),
        "Phone calls": (load(datasets.phone_calls, "phone_calls.csv"), 256),
        "ASOS": (load(datasets.asos, "asos.csv.gz"), 512),
        "Upworthy": (load(datasets.upworthy, "upworthy.csv.gz"), 256),
        "Jester": (load(datasets.jester, "jester.csv.gz"), 64),
        "Hillstrom, with features": (
            load(datasets.hillstrom, "hillstrom.csv.gz", features=hillstrom_features),
            48,
        ),
        "Jester, with features": (load(datasets.jester, "jester.csv.gz", with_features=True), 4),
    }
    rows = {name: default_beside_linear(bench, *case, "own_regret") for name, case in cases.items()}
    show("The default model's cost beside model='linear', in points of uniform's regret", rows)


if __name__ == "__main__":
    parts = hillstrom, pennsylvania, phone_calls, asos, upworthy, jester, jester_earnings
    Bench(__doc__, needs_data=True).run(*parts, default_model)
