import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ax_rho.comparison.problems import (
    DataExhaustedError,
    DayOfWeek,
    FixedArms,
    Limit,
    Personalization,
    Replay,
    RewardMatrix,
    TimeSeries,
)
from ax_rho.comparison.problems.problem import place_in_queue


def first_batch(problem, arms, seed=0):
    world = problem.world(np.random.default_rng(seed))
    return world.next_batch(), world.observe(np.asarray(arms))


def test_place_in_queue_counts_earlier_members():
    assert place_in_queue(np.array([2, 0, 2, 2, 0])).tolist() == [0, 0, 1, 2, 1]


@pytest.mark.parametrize(
    ("noise", "law"),
    [("gaussian", stats.norm()), ("gumbel", stats.gumbel_r()), ("student_t", stats.t(3))],
)
def test_noise_has_its_law_with_mean_zero_and_the_stated_variance(noise, law):
    problem = Personalization(noise=noise, noise_variance=4, batch_size=20_000, n_arms=2)
    units, outcomes = first_batch(problem, np.zeros(20_000, int))
    standard = (outcomes - units.means[:, 0]) / 2
    assert stats.kstest(standard * law.std() + law.mean(), law.cdf).pvalue > 0.01


def test_personalization_has_the_papers_contexts_and_prior():
    problem = Personalization(context_variance=5, n_arms=400, batch_size=2000)
    units, _ = first_batch(problem, np.zeros(2000, int))
    contexts = pd.DataFrame(units.features).to_numpy()
    slopes, residual, *_ = np.linalg.lstsq(contexts, units.means)
    assert (contexts.mean(), contexts.var()) == pytest.approx((1, 5), rel=0.08)
    assert slopes.var() == pytest.approx(0.001, rel=0.1)
    assert residual.max() < 1e-20


def test_each_day_arrives_in_turn_and_all_are_scored():
    world = DayOfWeek().world(np.random.default_rng(0))
    by_day = [world.next_batch().means[0] for _ in range(7)]
    np.testing.assert_allclose(by_day, world.population.means)


def test_luck_does_not_depend_on_the_arms_chosen():
    one, other = (Personalization(batch_size=4).world(np.random.default_rng(1)) for _ in range(2))
    units, _ = one.next_batch(), other.next_batch()
    first_on_arm_3 = one.observe(np.array([3, 0, 0, 0]))[0] - units.means[0, 3]
    assert other.observe(np.array([1, 2, 3, 4]))[2] - units.means[2, 3] == pytest.approx(
        first_on_arm_3
    )
    np.testing.assert_array_equal(one.next_batch().means, other.next_batch().means)


@pytest.mark.parametrize("noise_sd", [None, 0.4])
def test_totals_have_the_law_of_separate_units(noise_sd):
    world = FixedArms([0.2, 0.8], noise_sd=noise_sd, batches=1, batch_size=55).world(
        np.random.default_rng(0)
    )
    world.next_batch()
    counts = np.array([5, 50])
    means, variances = np.stack([world.observe_totals(counts) for _ in range(2000)], 1)
    np.testing.assert_allclose(means.mean(0), [0.2, 0.8], atol=0.015)
    np.testing.assert_allclose(means.var(0), 0.16 / counts, rtol=0.12)
    np.testing.assert_allclose(variances.mean(0), 0.16, rtol=0.06)


def test_time_series_scores_the_traffic_weighted_mean():
    series = pd.DataFrame({"a": [0.0, 4.0], "b": [2.0, 2.0]})
    problem = TimeSeries(series, batch_size=[30, 10], noise_sd=1)
    assert problem.arms == ["a", "b"]
    assert problem.world(np.random.default_rng(0)).population.means.tolist() == [[1, 2]]


def confounded_trial():
    """Arm b is better by 1, but was mostly given early, when outcomes were lower by 10."""
    late = np.arange(4000) >= 2000
    is_b = (np.arange(4000) % 10 == 0) == late
    return pd.DataFrame(
        {
            "arm": np.where(is_b, "b", "a"),
            "y": 10.0 * late + is_b,
            "late": late,
            "p": np.where(np.arange(4000) % 10 == 0, 0.1, 0.9),
        }
    )


@pytest.mark.parametrize("reuse_rows", [False, True])
@pytest.mark.parametrize("design", [{"period": "late"}, {"propensity": "p"}])
def test_replay_is_unbiased_when_the_logged_shares_changed(design, reuse_rows):
    replay = Replay(
        confounded_trial(),
        arm="arm",
        outcome="y",
        batches=1,
        batch_size=200,
        reuse_rows=reuse_rows,
        **design,
    )
    np.testing.assert_allclose(replay.cells.weights @ replay.cells.means, [5, 6])
    seen = np.stack([first_batch(replay, [0, 1] * 100, seed)[1] for seed in range(100)])
    np.testing.assert_allclose([seen[:, ::2].mean(), seen[:, 1::2].mean()], [5, 6], atol=0.2)


def test_replay_keeps_the_effect_of_a_feature():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "arm": rng.integers(2, size=4000),
            "age": np.where(rng.random(4000) < 0.1, np.nan, rng.normal(size=4000)),
            "town": rng.choice(["north", "south", None], 4000),
        }
    )
    table["y"] = table["arm"] * (table["town"] == "north")
    replay = Replay(
        table, arm="arm", outcome="y", features=["age", "town"], batches=1, batch_size=300
    )
    units, outcomes = first_batch(replay, [1] * 300)
    np.testing.assert_array_equal(outcomes, units.features["town"] == "north")


def test_replay_uses_each_row_once_and_says_when_they_run_out():
    table = pd.DataFrame({"arm": ["a", "b"] * 6, "y": range(12)})
    world = Replay(table, arm="arm", outcome="y", batches=3, batch_size=3).world(
        np.random.default_rng(0)
    )
    seen = []
    with pytest.raises(DataExhaustedError, match="batch 3 of 3: arm 'b' has only 6"):
        for _ in range(3):
            world.next_batch()
            seen += world.observe(np.ones(3, int)).tolist()
    assert sorted(seen) == [1, 3, 5, 7, 9, 11]


def test_reward_matrix_reveals_each_row_once_under_the_chosen_arm():
    table = pd.DataFrame({"x": range(8), "a": range(10, 18), "b": range(20, 28)})
    problem = RewardMatrix(table, arms=["a", "b"], features=["x"], batches=1, batch_size=8)
    units, outcomes = first_batch(problem, [0, 1] * 4)
    assert sorted(units.features["x"]) == list(range(8))
    assert (outcomes - units.features["x"]).tolist() == [10, 20] * 4


def replay_of(table, **options):
    return Replay(table, **{"arm": "arm", "outcome": "y", "batches": 1, "batch_size": 2} | options)


TRIAL = pd.DataFrame({"arm": list("abab"), "y": [1.0, 2, 3, 4], "week": [1, 1, 1, 2]})
RATES = FixedArms([0.1, 0.2], batches=1, batch_size=2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: replay_of(TRIAL, outcome="z"), "one column named 'z'"),
        (lambda: replay_of(TRIAL, features=["y"]), "'y' is given more than one role"),
        (lambda: replay_of(TRIAL.assign(y=[1, "n/a", 3, 4])), "row 1 has 'n/a'"),
        (lambda: replay_of(TRIAL.assign(arm=["a", "b", None, "b"])), "'arm' needs a value.*row 2"),
        (lambda: replay_of(TRIAL, period="week"), "'a' has no rows where 'week' is 2"),
        (lambda: replay_of(TRIAL, propensity="week"), "probability above 0.*row 3"),
        (lambda: replay_of(TRIAL.assign(arm="a")), "two or more distinct arms"),
        (lambda: replay_of(TRIAL, batch_size=[2, 2]), "2 sizes for 1 batches"),
        (lambda: RewardMatrix(TRIAL, arms=["y", "week"], batches=5, batch_size=1), "needs 5 units"),
        (lambda: FixedArms([0.1, 1.2], batches=1, batch_size=2), "rates from 0 to 1; found 1.2"),
        (lambda: Personalization(noise="cauchy"), "noise must be one of"),
        (lambda: Personalization(batch_size=0), "batch_size must be a positive"),
        (lambda: RATES.with_limits(Limit("cost", [1, 2], "<=", 0.5)), "No single arm"),
        (lambda: RATES.with_limits(Limit("cost", [1], "<=", 5)), "and 2 means"),
    ],
)
def test_bad_input_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()
