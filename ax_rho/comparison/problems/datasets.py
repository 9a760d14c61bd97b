"""Public experiments as problems. The data is not shipped: each loader takes a CSV file's path."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike

import numpy as np
import pandas as pd

from ax_rho.comparison.problems.columns import require_columns
from ax_rho.comparison.problems.featureless import FixedArms, TimeSeries
from ax_rho.comparison.problems.problem import Goal, require_count
from ax_rho.comparison.problems.replay import Replay
from ax_rho.comparison.problems.reward_matrix import RewardMatrix
from ax_rho.errors import InputError

Path = str | PathLike[str]

JESTER_FEATURES = tuple(f"joke_{number}" for number in (5, 7, 8, 13, 15, 16, 17, 18, 19, 20))
# The archive's authors advise against causal use of 25 June 2013 to 10 January 2014.
UPWORTHY_DOUBTFUL_WEEKS = (201325, 201402)


def hillstrom(
    path: Path,
    *,
    outcome: str = "visit",
    features: Sequence[str] = (),
    batches: int = 5,
    batch_size: int = 200,
) -> Replay:
    """Three e-mails sent to 64,000 customers (Kevin Hillstrom, MineThatData, 2008).

    Args:
        path: Your copy of the data, as a CSV file.
        outcome: "visit", "conversion" or "spend".
        features: Columns for strategies to use.
        batches: The number of batches.
        batch_size: The units in each batch.

    Returns:
        A replay that uses each row once.

    Raises:
        InputError: If the file lacks a column, or an option is not valid.

    Example:
        >>> problem = hillstrom("hillstrom.csv", features=["recency"])  # doctest: +SKIP
    """
    return Replay(
        pd.read_csv(path),
        arm="segment",
        outcome=outcome,
        features=features,
        batches=batches,
        batch_size=batch_size,
        name="hillstrom",
    )


def pennsylvania(
    path: Path, *, features: Sequence[str] = (), batches: int = 5, batch_size: int = 1000
) -> Replay:
    """Weeks unemployed under seven reemployment bonuses (the extract of Bilias, 2000).

    Only the first four quarters have all seven groups. Shares changed by quarter, so outcomes
    are drawn within quarters; the groups are small, so with replacement.

    Args:
        path: Your copy of the data, separated by spaces.
        features: Columns for strategies to use.
        batches: The number of batches.
        batch_size: The units in each batch.

    Returns:
        A replay in which lower is better.

    Raises:
        InputError: If the file lacks a column, or an option is not valid.

    Example:
        >>> problem = pennsylvania("penn_jae.dat")  # doctest: +SKIP
    """
    table = pd.read_csv(path, sep=r"\s+")
    quarters = ["q1", "q2", "q3", "q4"]
    require_columns(table, quarters)
    table = table[table[quarters].any(axis=1)]
    return Replay(
        table.assign(quarter=table[quarters].idxmax(axis=1)),
        arm="tg",
        outcome="inuidur1",
        period="quarter",
        features=features,
        minimize=True,
        reuse_rows=True,
        batches=batches,
        batch_size=batch_size,
        name="pennsylvania",
    )


def phone_calls(path: Path, *, batches: int = 5, batch_size: int = 1000) -> Replay:
    """Six kinds of phone call (Maximilian Kasy's public files).

    Args:
        path: Your copy of the data, as a CSV file.
        batches: The number of batches.
        batch_size: The units in each batch.

    Returns:
        A replay within the dated batches, with replacement, since the trial was adaptive.

    Raises:
        InputError: If the file lacks a column, or an option is not valid.

    Example:
        >>> problem = phone_calls("phone_calls.csv")  # doctest: +SKIP
    """
    return Replay(
        pd.read_csv(path),
        arm="treatment",
        outcome="outcome",
        period="date",
        reuse_rows=True,
        batches=batches,
        batch_size=batch_size,
        name="phone_calls",
    )


def jester(
    path: Path,
    *,
    with_features: bool = False,
    goal: Goal | None = None,
    batches: int = 5,
    batch_size: int = 720,
) -> RewardMatrix:
    """Ratings of 90 jokes (Goldberg and others, 2001).

    Args:
        path: Your copy of the data, as a CSV file.
        with_features: Offer the ratings of ten other jokes as features.
        goal: "policy" or "best_arm"; by default "policy" with features.
        batches: The number of batches.
        batch_size: The units in each batch.

    Returns:
        Every person's rating of every joke.

    Raises:
        InputError: If the file lacks a column, or an option is not valid.

    Example:
        >>> problem = jester("jester.csv", with_features=True)  # doctest: +SKIP
    """
    table = pd.read_csv(path)
    jokes = [f"joke_{number}" for number in range(1, 101)]
    return RewardMatrix(
        table,
        arms=[joke for joke in jokes if joke not in JESTER_FEATURES],
        features=JESTER_FEATURES if with_features else (),
        goal=goal,
        batches=batches,
        batch_size=batch_size,
        reuse_rows=batches * batch_size > len(table),
        name="jester",
    )


def upworthy(path: Path, *, n_arms: int = 6, batches: int = 5, batch_size: int = 4000) -> FixedArms:
    """Headline tests (Upworthy Research Archive; Matias, Munger and Aubin Le Quere).

    Args:
        path: Your copy of the data, as a CSV file.
        n_arms: Use the first so many headlines of each test that has as many.
        batches: The number of batches.
        batch_size: The units in each batch.

    Returns:
        A problem that draws a test in each replication, and takes its click rates as true.

    Raises:
        InputError: If the file lacks a column, or an option is not valid.

    Example:
        >>> problem = upworthy("upworthy.csv", n_arms=4)  # doctest: +SKIP
    """
    table = pd.read_csv(path)
    require_columns(table, ["clickability_test_id", "test_week", "impressions", "clicks"])
    table = table[~table["test_week"].between(*UPWORTHY_DOUBTFUL_WEEKS)]
    rates = table.assign(
        rate=table["clicks"] / table["impressions"],
        place=table.groupby("clickability_test_id").cumcount(),
    ).pivot(index="clickability_test_id", columns="place", values="rate")
    cases = rates.reindex(columns=range(require_count("n_arms", n_arms))).dropna()
    if cases.empty:
        raise InputError(f"No test has {n_arms} headlines; the largest has {rates.shape[1]}.")
    return FixedArms(cases, batches=batches, batch_size=batch_size, name="upworthy")


def asos(path: Path, *, metric: int = 1, batches: int = 5, batch_size: int = 200_000) -> TimeSeries:
    """Online tests with their real drift (Liu, Cardoso, Couturier and McCoy, 2021).

    The file's running totals are differenced over spans of equal traffic. Earlier visitors go on
    converting, so a difference may exceed any possible rate: outcomes are Gaussian, with the last
    recorded variance.

    Args:
        path: Your copy of the data, as a CSV file.
        metric: The file's `metric_id`.
        batches: The number of batches.
        batch_size: The units in each batch.

    Returns:
        A problem that draws one variant and its control in each replication.

    Raises:
        InputError: If the file lacks a column, or an option is not valid.

    Example:
        >>> problem = asos("asos.csv", metric=2)  # doctest: +SKIP
    """
    table = pd.read_csv(path)
    totals = [f"{kind}_{arm}" for kind in ("count", "mean", "variance") for arm in "ct"]
    require_columns(
        table, ["experiment_id", "variant_id", "metric_id", "time_since_start", *totals]
    )
    table = table[table["metric_id"] == metric].dropna(subset=totals)
    if table.empty:
        raise InputError(f"The file has no complete rows with metric_id {metric!r}.")
    tests = table.sort_values("time_since_start").groupby(["experiment_id", "variant_id"])
    require_count("batches", batches)
    return TimeSeries(
        [_means_by_span(test, batches) for _, test in tests],
        noise_sd=np.sqrt(tests[["variance_c", "variance_t"]].last().to_numpy())[:, None],
        arms=["control", "variant"],
        batch_size=batch_size,
        name="asos",
    )


def _means_by_span(test: pd.DataFrame, spans: int) -> np.ndarray:
    """(spans, 2). Both arms are cut at the same moments, or drift would pass for an effect."""
    clock = np.append(0, test["count_c"].cummax())
    cuts = np.linspace(0, clock[-1], spans + 1)

    def gained(total: pd.Series) -> np.ndarray:
        return np.diff(np.interp(cuts, clock, np.append(0, total)))

    counts = {arm: test[f"count_{arm}"] for arm in "ct"}
    return np.column_stack([gained(n * test[f"mean_{a}"]) / gained(n) for a, n in counts.items()])
