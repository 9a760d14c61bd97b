"""The REAL-Bandit slides' study and its variations: cumulative regret at 40,000 units.

    python -m benchmarks real.study [--plot regret.png]

Both REAL methods run through `BatchClient`, and are told neither the rank nor the noise. Each
finished run is kept in `--folder`, so an interrupted study resumes; empty it to measure afresh.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.real.baselines import SETTINGS, TUNED, play, regret_curve, tuned_settings
from benchmarks.real.client import ClientPlayer

EXPLORATIONS = {"REAL, default": "posterior", "REAL, as published": "forced"}
SEEDS = {
    "slides": dict.fromkeys(EXPLORATIONS, 10) | dict.fromkeys(TUNED, 4),
    "rank 1": {"REAL, default": 2, "Thompson": 3},
    "rank 10": {"REAL, default": 2, "Thompson": 3},
    "50 arms": {"REAL, default": 2, "Thompson": 3},
    "1,000 arms": {"REAL, default": 2, "Thompson": 2},
    "full rank": {"REAL, default": 3, "Thompson": 4},
}


def run(setting: str, method: str, seed: int) -> np.ndarray:
    problem = SETTINGS[setting]
    if method in EXPLORATIONS:
        return play(problem, ClientPlayer(problem, seed, exploration=EXPLORATIONS[method]), seed)
    return regret_curve(problem, method, seed, **tuned_settings(method, setting))


def curves(folder: Path, settings: list[str], methods: list[str]) -> pd.DataFrame:
    """The mean and standard error of each method's regret, after each batch."""
    folder.mkdir(parents=True, exist_ok=True)
    runs = []
    for setting in settings:
        units = np.cumsum(SETTINGS[setting].batch_sizes)
        for method in methods:
            for seed in range(SEEDS[setting].get(method, 0)):
                file = folder / f"{setting}-{method}-{seed}.npy"
                if not file.exists():
                    np.save(file, run(setting, method, seed))
                regret = np.load(file)
                print(f"{setting}, {method}, seed {seed}: {regret[-1]:,.0f}", flush=True)
                run_table = {"setting": setting, "method": method, "units": units, "regret": regret}
                runs.append(pd.DataFrame(run_table))
    grouped = pd.concat(runs).groupby(["setting", "method", "units"], sort=False)["regret"]
    return grouped.agg(["mean", "sem", "count"]).reset_index()


def plot(table: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for method, curve in table.groupby("method", sort=False):
        margin = 1.96 * curve["sem"]
        axes.plot(curve["units"], curve["mean"], label=method)
        axes.fill_between(curve["units"], curve["mean"] - margin, curve["mean"] + margin, alpha=0.2)
    axes.set(xlabel="Units", ylabel="Cumulative regret", xlim=(0, None), ylim=(0, None))
    axes.set_title("200 arms, 201 features, rank 3 (bands: 95% intervals)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--methods", nargs="+", choices=SEEDS["slides"], default=SEEDS["slides"])
    parser.add_argument("--folder", type=Path, default=Path("build/real_study"))
    parser.add_argument("--plot", type=Path, help="where to draw the slides' study")
    arguments = parser.parse_args()
    table = curves(arguments.folder, arguments.settings, list(arguments.methods))
    final = table.groupby(["setting", "method"], sort=False).tail(1)
    print(final.drop(columns="units").to_markdown(index=False, floatfmt=",.0f"))
    if arguments.plot:
        plot(table[table["setting"] == "slides"], arguments.plot)


if __name__ == "__main__":
    main()
