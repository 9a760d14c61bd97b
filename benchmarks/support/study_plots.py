"""The images in docs/. Matplotlib draws them, as Plotly needs a browser to write one."""

from matplotlib.figure import Figure

from ax_rho.comparison.results import NORMAL_95

NAMES = {
    "rho": "RHO (ax-rho)",
    "factorial": "Ax factorial",
    "thompson": "Ax Thompson",
    "thompson_top2": "Ax Thompson, top 2",
    "eb_thompson": "Ax empirical-Bayes Thompson",
    "sobol": "Ax Sobol",
    "botorch": "BoTorch GP, qLogNEI",
}
RULES = {
    "own_expected_regret": "Each strategy's own recommendation",
    "expected_regret": "One final model on each strategy's data",
}


def headline_plot(result, path):
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (metric, title) in zip(
        figure.subplots(1, 2, sharey=True), RULES.items(), strict=True
    ):
        rows = result.table[result.table["metric"] == metric][::-1]
        colours = ["#1f6feb" if name == "rho" else "#aab2bd" for name in rows["strategy"]]
        axes.barh(
            rows["strategy"].map(NAMES), rows["mean"], xerr=NORMAL_95 * rows["sem"], color=colours
        )
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("Regret (lower is better; 95% intervals)")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Simulated personalization study: 10 arms, 5 features, 10 batches of 100")
    _save(figure, path)


def horizon_plot(table, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, rows in table.groupby("strategy", sort=False):
        margin = NORMAL_95 * rows["percent_sem"]
        axes.errorbar(rows["batches"], rows["percent"], margin, marker="o", capsize=3, label=name)
    axes.set(xlabel="Batches of 100", ylabel="Regret, % of uniform's")
    axes.legend(frameon=False, loc=(0.4, 0.6), ncols=2)
    _save(figure, path)


def _save(figure, path):
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120)
