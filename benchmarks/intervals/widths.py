"""Our intervals' widths over those of statsmodels' regression adjustment, on the same even split.

    python -m benchmarks intervals.widths [--runs 40] [--first 0]

The rival is least squares on the arm and the covariates as given, with HC1 errors. A missing
covariate is filled with its mean, beside a column that says so.
"""

import argparse

import numpy as np
import pandas as pd
import statsmodels.api as sm

from ax_rho import uniform_strategy
from integration_tests.helpers import new_client

KINDS = ("normal", "skewed", "zero-heavy", "partly missing", "ten skewed", "curved")
SHAPES = ((1, 2000), (2, 5000), (8, 250))  # batches, and units in each


def draw(kind: str, size: int, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Covariates, and the outcomes under the status quo."""
    before = rng.lognormal(3, 1.3, (size, 10 if kind == "ten skewed" else 1))
    if kind in ("normal", "curved"):
        before = rng.normal(50, 10, before.shape)
    if kind == "zero-heavy":
        before *= rng.random(before.shape) < 0.4
    signal = (before[:, 0] - 50) ** 2 / 5 if kind == "curved" else 0.9 * before.mean(1)
    outcome = signal * rng.gamma(20, 1 / 20, size) + rng.gamma(1, 5, size)
    if kind == "partly missing":
        before[rng.random(size) < 0.2] = np.nan
    return pd.DataFrame(before).add_prefix("x"), outcome


def one_run(kind: str, n_batches: int, size: int, seed: int) -> dict[str, float]:
    covariates, outcome = draw(kind, n_batches * size, np.random.default_rng(seed))
    client = new_client(uniform_strategy(features=list(covariates)), "AB", seed=seed)
    treated = np.zeros(len(outcome))
    for ids in np.arange(len(outcome)).reshape(n_batches, size):
        batch = client.get_next_batch(covariates.iloc[ids].assign(unit_id=ids))
        treated[ids] = batch["arm"] == "B"
        client.attach_outcomes(batch[["unit_id"]].assign(y=outcome[ids] + treated[ids]))
    missing = covariates.isna().loc[:, covariates.isna().any()]
    columns = np.column_stack([treated, covariates.fillna(covariates.mean()), missing])
    rival = sm.OLS(outcome + treated, sm.add_constant(columns)).fit(cov_type="HC1")
    low, high = rival.conf_int()[1]
    row = client.estimate_effects().iloc[1]
    return {
        "ratio": (row["difference_high"] - row["difference_low"]) / (high - low),
        "covers": row["difference_low"] <= 1 <= row["difference_high"],
        "rival covers": low <= 1 <= high,
    }


def summarised(runs: pd.DataFrame) -> pd.Series:
    cells = {name: f"{column.mean():.3f} ± {column.sem():.3f}" for name, column in runs.items()}
    return pd.Series(cells | {"largest ratio": f"{runs['ratio'].max():.3f}"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    cases = [(kind, *shape) for kind in KINDS for shape in SHAPES]
    runs = {
        case: pd.DataFrame(
            one_run(*case, options.first + number * options.runs + i) for i in range(options.runs)
        ).astype(float)
        for number, case in enumerate(cases)
    }
    runs["all", "", ""] = pd.concat(runs.values())
    print(pd.DataFrame({case: summarised(found) for case, found in runs.items()}).T.to_string())


if __name__ == "__main__":
    main()
