import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ax_rho import uniform_strategy
from ax_rho.comparison import Sizing, from_pilot, guessed_effect, size_experiment
from ax_rho.comparison.problems import Limit
from ax_rho.errors import InputError


@pytest.fixture(scope="module")
def two_arms():
    return size_experiment(
        guessed_effect(n_arms=2, effect=0.01, noise_sd=1),
        batches=[1],
        batch_sizes=[20_000, 60_000, 125_000, 600_000],
        strategies=lambda _: {"uniform": uniform_strategy()},
        replications=640,
        progress=False,
    )


@pytest.mark.parametrize(
    ("target", "z"),
    [
        ({"right_pick": 0.9}, stats.norm.ppf(0.9)),
        ({"regret": 0.001}, stats.norm.ppf(0.9)),
        ({"pairwise_power": 0.8}, stats.norm.ppf(0.975) + stats.norm.ppf(0.8)),
        # Given that the arm won, a lift this far from zero has a chance of 2.5% by luck alone.
        ({"power": 0.8}, stats.norm.isf(0.025 / 2) + stats.norm.ppf(0.8)),
    ],
)
def test_units_needed_match_the_textbook_formula(two_arms, target, z):
    row = two_arms.units_needed(**target).iloc[0]
    assert abs(row["units"] - (2 * z / 0.01) ** 2) < 4 * row["units_sem"]
    assert row["units_sem"] < 0.15 * row["units"]


def test_a_rates_power_matches_statsmodels():
    power = pytest.importorskip("statsmodels.stats.proportion").power_proportions_2indep
    scenario, even = guessed_effect(n_arms=3, effect=0.004, rate=0.01), {"u": uniform_strategy()}
    row = size_experiment(
        scenario, batches=[2], batch_sizes=[12_000], strategies=lambda _: even, progress=False
    ).table.iloc[0]
    assert abs(row["pairwise_power"] - power(0.004, 0.01, 8000).power) < 0.03
    assert row["power"] < row["pairwise_power"]


def test_the_smallest_effect_has_the_power_asked_for(two_arms):
    effect = two_arms.smallest_effect(power=0.8).set_index("units").loc[20_000, "effect"]
    again = size_experiment(
        guessed_effect(n_arms=2, effect=effect, noise_sd=1),
        batches=[1],
        batch_sizes=[20_000],
        strategies=lambda _: {"uniform": uniform_strategy()},
        seed=1,
        progress=False,
    )
    assert again.table["power"].item() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: guessed_effect(n_arms=3, effect=0.1), "either noise_sd"),
        (lambda: guessed_effect(n_arms=3, effect=0.2, rate=0.9), "at most 1"),
        (lambda: guessed_effect(n_arms=3, effect="big", rate=0.1), "effect must be positive"),
        (lambda: size_experiment(3, batches=[1], batch_sizes=[9]), "must be functions"),
        (lambda: size_experiment(dict, batches=4, batch_sizes=[9]), "batches must be a list"),
        (lambda: size_experiment(dict, batches=[4], batch_sizes=[9]), "A Problem"),
        (lambda: Sizing(pd.DataFrame({"regret": [1]})).smallest_effect(), "Name a status quo"),
    ],
)
def test_bad_options_are_refused_by_name(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_target_outside_the_grid_is_not_extrapolated(two_arms):
    rows = pd.concat([two_arms.units_needed(right_pick=0.5), two_arms.units_needed(power=0.999)])
    assert rows["note"].tolist() == ["fewer than 20000", "more than 600000"]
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


def test_a_guardrail_is_priced_for_each_mode():
    """With n people on each of two arms, the bound's margin is 2.33 * 2 * sqrt(2 / n), of 0.5."""
    revenue = Limit("revenue", [10, 10], ">=", 0.95, noise_sd=2, relative=True)
    sizing = size_experiment(
        guessed_effect(n_arms=2, effect=1, noise_sd=1, guardrail=revenue),
        batches=[1],
        batch_sizes=[40, 10_000],
        replications=2,
        progress=False,
    )
    table = sizing.table.set_index(["units", "strategy"])
    assert (table.loc[10_000, "bound_shown"] == 1).all() and table.loc[
        40, "bound_shown"
    ].mean() < 0.3
    assert (table["regret"] == 1 - table["bound_shown"]).all()
    lost = table.loc[10_000, "cumulative_regret"]
    assert lost.tolist() == pytest.approx([8000, 5000, 5000, 5000], abs=1)


def test_a_guardrail_can_be_added_to_any_scenario():
    refunds = Limit("refund", [0.01, 0.2], "<=", 0.05, is_rate=True)
    options = {"batches": [2], "batch_sizes": [1000], "replications": 2, "progress": False}
    scenario = guessed_effect(n_arms=2, effect=1, noise_sd=1)
    table = size_experiment(scenario, guardrail=refunds, **options).table.set_index("strategy")
    assert table["violations"].tolist() == [0, 0.5, 1, 1] and (table["right_pick"] == 1).all()
    with pytest.raises(InputError, match="needs a name of its own and 3 means"):
        guessed_effect(n_arms=3, effect=1, noise_sd=1, guardrail=refunds)
