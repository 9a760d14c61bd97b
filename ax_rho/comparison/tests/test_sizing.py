import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ax_rho import uniform_strategy
from ax_rho.comparison import from_pilot, guessed_effect, size_experiment


@pytest.fixture(scope="module")
def two_arms():
    return size_experiment(
        guessed_effect(n_arms=2, effect=0.01, noise_sd=1),
        batches=[1],
        batch_sizes=[20_000, 50_000, 125_000],
        strategies=lambda _: {"uniform": uniform_strategy()},
        replications=800,
        progress=False,
    )


@pytest.mark.parametrize("target", [{"right_pick": 0.9}, {"regret": 0.001}])
def test_units_needed_match_the_textbook_formula(two_arms, target):
    row = two_arms.units_needed(**target).iloc[0]
    assert abs(row["units"] - (2 * stats.norm.ppf(0.9) / 0.01) ** 2) < 4 * row["units_sem"]
    assert row["units_sem"] < 0.15 * row["units"]


def test_a_target_outside_the_grid_is_not_extrapolated(two_arms):
    rows = pd.concat(two_arms.units_needed(right_pick=chance) for chance in (0.5, 0.999))
    assert rows["note"].tolist() == ["fewer than 20000", "more than 125000"]
    assert rows["units"].isna().all()
    with pytest.raises(ValueError, match="Give one target"):
        two_arms.units_needed(right_pick=90)


def test_the_plot_draws_the_table(two_arms):
    assert two_arms.plot().data[0].y.tolist() == two_arms.table["right_pick"].tolist()


def test_adaptive_beats_uniform_with_many_arms():
    scenario = guessed_effect(n_arms=12, effect=0.1, noise_sd=1)
    sizing = size_experiment(
        scenario, batches=[4], batch_sizes=[2000], replications=96, progress=False
    )
    chance = sizing.table.set_index("strategy")["right_pick"]
    assert chance["rho"] > chance["uniform"]


def test_a_pilot_gives_uncertain_shrunken_means_and_its_noise():
    rng = np.random.default_rng(0)
    pilot = pd.DataFrame({"arm": np.arange(1000) % 10, "y": rng.normal(50, 3, 1000)})
    problem = from_pilot(pilot, arm="arm", outcome="y")(batches=1, batch_size=10)
    means = problem.means[:, 0]
    assert means.mean(0).std() < 0.8 * pilot.groupby("arm")["y"].mean().std(ddof=0)
    assert 0.1 < means.std(0).mean() < 0.3  # At most the standard error of one arm's mean.
    np.testing.assert_allclose(problem.sds[0, 0], 3, rtol=0.2)
    with pytest.raises(ValueError, match="too little variation in 'y'"):
        from_pilot(pilot.assign(y=0), arm="arm", outcome="y")
