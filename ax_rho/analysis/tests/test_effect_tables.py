"""Lifts, p-values, groups, pools and costs, against calculations by hand."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.multitest import multipletests

from ax_rho import InputError, real_strategy, uniform_strategy
from integration_tests.helpers import by_arm, choice, new_client, outcomes_for, people, run

Z = stats.norm.isf(0.025)


@pytest.fixture(scope="module")
def priced():
    prices = pd.DataFrame({"arm": list("ABCD"), "cost": [0.0, 1.0, 2.0, 0.0]})
    client = new_client(uniform_strategy(arms=prices), "ABCD", status_quo="A")
    client.configure_tracking_metrics(["cost", "spent"])
    units = people(0, 8000)
    batch = client.get_next_batch(units, keep=["x", "region"])
    metrics = {"y": by_arm(A=2, B=2.4, C=2.03, D=2.07), "spent": by_arm(A=1, B=3, C=1.5)}
    client.attach_outcomes(outcomes_for(units, batch, **metrics))
    return client


def test_lifts_and_p_values_of_an_even_split_are_the_textbook_ones(priced):
    table = priced.estimate_effects(metrics="y").set_index("arm")
    groups = {arm: rows.to_numpy() for arm, rows in priced.get_log().groupby("arm")["y"]}
    control = groups.pop("A")
    for arm, values in groups.items():
        spread = np.hypot(stats.sem(values) / values.mean(), stats.sem(control) / control.mean())
        expected = values.mean() / control.mean() * np.exp([0, -Z * spread, Z * spread]) - 1
        found = table.loc[arm, ["lift", "lift_low", "lift_high"]].to_numpy(float)
        np.testing.assert_allclose(found, expected, atol=2e-4)
    welch = [stats.ttest_ind(values, control, equal_var=False).pvalue for values in groups.values()]
    np.testing.assert_allclose(table["p_value"][1:], welch, rtol=0.02, atol=1e-9)
    adjusted = multipletests(table["p_value"][1:], method="holm")[1]
    np.testing.assert_allclose(table["p_adjusted"][1:], adjusted)
    assert table.loc["A", "lift"] == 0
    assert np.isnan(table.loc["A", "p_adjusted"])


def test_groups_of_two_columns_have_their_own_means_and_are_one_family(priced):
    table = priced.estimate_effects(metrics="y", by=["region", "x"])
    expected = priced.get_log().groupby(["region", "x", "arm"])["y"].mean()
    assert list(zip(table["region"], table["x"].astype(int), table["arm"], strict=True)) == list(
        expected.index
    )
    np.testing.assert_allclose(table["mean"], expected)
    assert table["p_adjusted"].min() == pytest.approx(18 * table["p_value"].min())


def test_a_known_cost_gives_extra_outcomes_and_the_cost_of_each(priced):
    table = priced.estimate_effects(metrics="y").set_index("arm")
    np.testing.assert_allclose(table["extra_outcomes_low"], 8000 * table["difference_low"])
    np.testing.assert_allclose(table["extra_cost"], [0, 8000, 16000, 0], atol=1e-8)
    each = table[["cost_per_extra", "cost_per_extra_low", "cost_per_extra_high"]]
    gains = table.loc["B", ["difference", "difference_high", "difference_low"]].to_numpy(float)
    np.testing.assert_allclose(each.loc["B"], 1 / gains)
    assert table.loc["C", "difference_low"] < 0
    assert each.loc["C", "cost_per_extra_high"] == np.inf
    assert each.loc[["A", "D"]].isna().all(axis=None)


def test_an_observed_cost_adds_its_own_uncertainty(priced):
    table = priced.estimate_effects(cost="spent").set_index(["metric_name", "arm"])
    gain, spent = table.loc["y", "B"], table.loc["spent", "B"]
    assert gain["cost_per_extra"] == pytest.approx(spent["difference"] / gain["difference"])
    assert gain["cost_per_extra_low"] < spent["difference"] / gain["difference_high"]
    assert gain["cost_per_extra_high"] < spent["difference_high"] / gain["difference_low"]


def test_a_pool_is_the_even_mix_of_its_arms(priced):
    table = priced.estimate_effects(metrics="y", pools={"paid": ["B", "C"]}).set_index("pool")
    outcomes = priced.get_log().groupby("arm")["y"]
    mean, sem = outcomes.mean(), outcomes.sem()
    assert list(table.index) == ["paid", "status quo"]
    row = table.loc["paid"]
    assert row["difference"] == pytest.approx(mean[["B", "C"]].mean() - mean["A"])
    error = np.hypot(np.hypot(sem["B"], sem["C"]) / 2, sem["A"])
    assert row["difference_high"] - row["difference_low"] == pytest.approx(2 * Z * error, rel=0.003)
    assert (row["n_units"], row["extra_cost"]) == (4000, pytest.approx(12_000))

    pools = {"paid": ["B", "C"], "free": ["A", "D"]}
    assert set(priced.estimate_effects(pools=pools)["reference_pool"]) == {"free"}
    assert set(priced.estimate_effects(pools=pools, reference="paid")["reference_pool"]) == {"paid"}


def test_a_factorial_gives_each_parameters_levels():
    parameters = [choice("size", ["small", "large"]), choice("tone", ["plain", "warm", "urgent"])]
    client = new_client(uniform_strategy(), parameters=parameters)
    client.set_status_quo({"size": "small", "tone": "plain"})

    def outcome(rows, rng):
        return rng.normal(3.0 * (rows["size"] == "large") + 0.3 * (rows["tone"] == "warm"))

    run(client, 1, 1200, y=outcome)
    table = client.estimate_effects(factors=["size", "tone"]).set_index(["parameter", "level"])
    log = client.get_log()
    for name, base in {"size": "small", "tone": "plain"}.items():
        means = log.groupby(name)["y"].mean()
        found = table.loc[name].loc[means.index]
        np.testing.assert_allclose(found["difference"], means - means[base], atol=1e-9)
    # The other parameter's large effect is no part of the noise.
    warm = table.loc["tone", "warm"]
    assert warm["difference_high"] - warm["difference"] == pytest.approx(Z / 200**0.5, rel=0.08)
    moved = client.estimate_effects(factors=["size", "tone"], reference="tone=warm")
    assert list(moved["reference_level"].unique()) == ["small", "warm"]


def test_combinations_that_were_never_given_are_left_out_of_a_level():
    parameters = [choice("size", ["small", "large"]), choice("tone", ["plain", "warm"])]
    client = new_client(uniform_strategy(), parameters=parameters)
    log = pd.DataFrame({"size": ["small", "large", "large"], "tone": ["plain", "plain", "warm"]})
    log = pd.concat([log.assign(y=[1.0, 2.0, 4.0])] * 30)
    client.attach_log(log, fixed_shares=True)
    table = client.estimate_effects(factors="size")
    np.testing.assert_allclose(table[["n_arms", "mean"]], [[1, 1], [2, 3]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factors": "colour"}, "parameters that vary"),
        ({"factors": "arm", "pools": {"a": "A"}}, "not both"),
        ({"pools": {"one": ["B", "C"], "two": ["C"]}}, "in both 'one' and 'two'"),
        ({"pools": {"one": []}}, "holds no arm"),
        ({"pools": ["B", "C"]}, "must name lists"),
        ({"cost": "price"}, "cost is 'price'"),
    ],
)
def test_bad_options_are_named(priced, options, message):
    with pytest.raises(InputError, match=message):
        priced.estimate_effects(**options)


def test_a_barred_arm_is_compared_on_the_units_to_whom_it_was_open():
    client = new_client(uniform_strategy(eligible={"B": "x", "C": "young"}), status_quo="A")
    units = people(0, 3000).assign(young=lambda rows: rows["age"] < 35)
    batch = client.get_next_batch(units)
    rows = batch.join(units[["x", "young"]])
    rows["y"] = np.random.default_rng(0).normal(5 * rows["x"] + (rows["arm"] == "B"))
    client.attach_outcomes(rows[["unit_id", "y"]])
    table = client.estimate_effects().set_index("arm")
    assert set(table["status"]) == {"ok"}
    assert table.loc["A", "population"] == "all units"
    for arm, is_open in {"B": rows["x"] == 1, "C": rows["young"]}.items():
        means = {
            name: np.average(given["y"], weights=1 / given["propensity"])
            for name, given in rows[is_open].groupby("arm")
        }
        assert table.loc[arm, "mean"] == pytest.approx(means[arm])
        assert table.loc[arm, "difference"] == pytest.approx(means[arm] - means["A"])
        assert table.loc[arm, "population"].startswith(f"the {is_open.sum():,} of 3,000 units")


def test_later_weeks_count_under_a_frequency_cap():
    client = new_client(uniform_strategy(eligible={"B": "rested"}), "AB", status_quo="A")
    units, widths = people(0, 2000).assign(rested=True), []
    for _ in range(3):
        batch = client.get_next_batch(units)
        outcomes = outcomes_for(units, batch, y=by_arm(B=0.1))
        client.attach_outcomes(outcomes.assign(trial_index=batch["trial_index"]))
        units["rested"] = batch["arm"] == "A"
        row = client.estimate_effects().set_index("arm").loc["B"]
        widths.append(row["difference_high"] - row["difference_low"])
    # Open in the three weeks: everyone, a half, and three quarters.
    np.testing.assert_allclose(widths, 4 * Z / np.sqrt([2000, 3000, 4500]), rtol=0.05)


def test_an_arm_dropped_early_is_not_marked_ok():
    client = new_client(real_strategy(batches=4, floor=1e-4), status_quo="A")
    run(client, 2, 600, y=by_arm(B=-3, C=3))
    table = client.estimate_effects(reference="C").set_index("arm")
    assert table.loc[["B", "C"], "status"].tolist() == ["hardly given in part of the run", "ok"]
    assert table.loc["B", "difference_low"] < -6 < table.loc["B", "difference_high"]


def test_axs_summary_leaves_a_cost_of_zero_in_its_own_units(priced):
    table = priced.summarize().set_index("arm").sort_index()
    means = priced.get_log().groupby("arm")["y"].mean()
    assert table["cost"].tolist() == [0, 1, 2, 0]
    changes = table["y"].astype(str).str.rstrip("%").astype(float)
    np.testing.assert_allclose(changes, 100 * (means / means["A"] - 1), atol=0.1)


def test_strata_give_the_intervals_of_a_regression_with_their_levels():
    client = new_client(uniform_strategy(strata=["site"]), "AB")
    units = people(0, 600).assign(site=np.arange(600) // 10)
    batch = client.get_next_batch(units)
    rng = np.random.default_rng(0)
    outcome = rng.normal(5 * rng.normal(size=60)[units["site"]] + (batch["arm"] == "B"))
    client.attach_outcomes(batch[["unit_id"]].assign(y=outcome))
    expected = smf.ols("y ~ arm + C(site)", client.get_log()).fit().conf_int().loc["arm[T.B]"]
    found = (
        client.estimate_effects().set_index("arm").loc["B", ["difference_low", "difference_high"]]
    )
    np.testing.assert_allclose(found.astype(float), expected, atol=0.003)


def test_a_batch_assigned_a_few_units_at_a_time_gives_its_groups_means():
    client, units = new_client(uniform_strategy(), "AB"), people(0, 120)
    client.get_next_batch(units[:10], expected_units=120, keep=["x"])
    for start in range(10, 120, 10):
        client.add_units(units[start : start + 10], keep=["x"])
    client.attach_outcomes(units[["unit_id"]].assign(y=units["age"]))
    expected = client.get_log().groupby(["x", "arm"])["y"].mean()
    np.testing.assert_allclose(client.estimate_effects(by="x")["mean"], expected)


def test_axs_summary_answers_before_any_outcome_beside_a_status_quo():
    client = new_client(uniform_strategy(), status_quo="A")
    client.get_next_batch(people(0))
    assert client.summarize()["arm"].sort_values().tolist() == ["A", "B", "C"]
