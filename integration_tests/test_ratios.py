"""Ratios and capped metrics: reported, optimised, constrained and stored."""

import numpy as np
import pandas as pd
import pytest
from ax.api.configs import StorageConfig
from scipy import stats

from ax_rho import (
    BatchClient,
    InputError,
    UnitMetric,
    real_strategy,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.decision.bounds import guardrails_of
from integration_tests.helpers import choice, leaves, new_client, people
from integration_tests.test_ax_loops import SlowRunner

# B has the most orders and the most revenue, and C the largest orders.
ORDERS, VALUE = {"A": 0.5, "B": 1.2, "C": 0.25}, {"A": 20.0, "B": 15.0, "C": 26.0}


def sales(batch, seed):
    rng = np.random.default_rng(seed)
    orders = rng.poisson(batch["arm"].map(ORDERS))
    revenue = rng.gamma(4 * orders, batch["arm"].map(VALUE) / 4)
    return batch[["unit_id"]].assign(orders=orders, revenue=revenue)


def shop(strategy, objective="order_value", constraints=None, **client_options):
    client = BatchClient(random_seed=0, **client_options)
    client.configure_experiment(name="shop", parameters=[choice("arm", list("ABC"))])
    client.set_status_quo({"arm": "A"})
    client.configure_ratio("order_value", numerator="revenue", denominator="orders")
    client.configure_optimization(objective=objective, outcome_constraints=constraints)
    client.set_generation_strategy(strategy)
    return client


def run(client, numbers, size=1500):
    for number in numbers:
        batch = client.get_next_batch(people(number, size), keep=["x"])
        client.attach_outcomes(sales(batch, number))
    return batch


def by_hand(rows):
    """The ratio and its standard error by the delta method."""
    ratio = rows["revenue"].sum() / rows["orders"].sum()
    return ratio, stats.sem(rows["revenue"] - ratio * rows["orders"]) / rows["orders"].mean()


@pytest.fixture(scope="module")
def even():
    client = shop(uniform_strategy(), "revenue")
    run(client, [0], 9000)
    return client


def test_a_ratio_of_an_even_split_is_the_delta_methods(even):
    table = even.estimate_effects(metrics="order_value").set_index("arm")
    data = even.experiment.lookup_data().df.query("metric_name == 'order_value'")
    log = even.get_log()
    base, base_error = by_hand(log[log["arm"] == "A"])
    for arm, rows in log.groupby("arm"):
        (ratio, error), row = by_hand(rows), table.loc[arm]
        assert row["mean"] == pytest.approx(ratio)
        assert row["lift"] == pytest.approx(ratio / base - 1)
        # Ours are a little wider, for the outcomes' skewness.
        assert 0.99 < (row["ci_high"] - row["ci_low"]) / (3.92 * error) < 1.06
        width = 3.92 * np.hypot(error, base_error) * (arm != "A")
        assert row["difference_high"] - row["difference_low"] == pytest.approx(width, rel=0.01)
        in_ax = data.set_index("arm_name").loc[row["arm_name"], ["mean", "sem"]]
        np.testing.assert_allclose(in_ax.astype(float), [ratio, error], rtol=1e-3)
    assert "order_value" not in log


def test_groups_and_pools_have_their_own_ratios(even):
    log = even.get_log()
    groups = even.estimate_effects(metrics="order_value", by="x")
    expected = [by_hand(rows)[0] for _, rows in log.groupby(["x", "arm"])]
    np.testing.assert_allclose(groups["mean"], expected)
    pooled = even.estimate_effects(metrics="order_value", pools={"new": ["B", "C"]})
    assert pooled["mean"][0] == pytest.approx(by_hand(log[log["arm"] != "A"])[0])


def test_a_ratio_of_few_orders_has_no_interval():
    client = shop(uniform_strategy())
    batch = client.get_next_batch(people(0, 900))
    orders = batch.groupby("arm").cumcount() < batch["arm"].map({"A": 100, "B": 3, "C": 0})
    revenue = orders * np.random.default_rng(0).exponential(20, 900)
    client.attach_outcomes(batch.assign(orders=orders, revenue=revenue))
    table = client.estimate_effects(metrics="order_value").set_index("arm")
    assert table["ci_low"].notna().tolist() == [True, False, False]
    assert table["mean"].notna().tolist() == [True, True, False]
    assert set(table["status"][1:]) == {"too rarely given"}


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy, real_strategy])
def test_every_strategy_optimises_a_ratio(strategy):
    client = shop(strategy(batches=3, features=["age"]))
    last = run(client, range(3))
    parameters, outcome, *_ = client.get_best_parameterization()
    assert parameters == {"arm": "C"}
    assert outcome["order_value"][0] == pytest.approx(26, abs=2.5)
    np.testing.assert_allclose(client.get_best_arms(3)["mean"], [26, 20, 15], atol=2.5)
    assert (client.recommend(people(9))["arm"] == "C").mean() > 0.9
    assert (last["arm"] == "C").mean() > 0.25
    assert all(trial.status.is_completed for trial in client.experiment.trials.values())


@pytest.mark.parametrize("bound", ["18", "0.9 * baseline"])
def test_a_bound_on_a_ratio_holds_for_the_mix_of_arms(bound):
    client = shop(top_two_strategy(coin=1), "orders", [f"order_value >= {bound}"])
    for arms in (run(client, range(4), 3000)["arm"], client.recommend(people(9, 3000))["arm"]):
        orders = arms.map(ORDERS)
        assert (orders * arms.map(VALUE)).sum() / orders.sum() >= 18
    assert (arms == "B").mean() > 0.02  # The bound allows 22%, less a margin for doubt.
    assert client.get_best_parameterization()[0] == {"arm": "A"}


def season_of(batch, number, orders, value, level=0.0):
    """All values rise by 40% from the third batch on. `level` is added to every order's."""
    rng = np.random.default_rng(number)
    count = rng.poisson(batch["arm"].map(orders))
    each = batch["arm"].map(value) * (1.4 if number >= 2 else 1)
    revenue = rng.gamma(16 * count, each / 16) + level * count
    return batch[["unit_id"]].assign(orders=count, revenue=revenue)


@pytest.mark.parametrize("level", [0, 123_456])
@pytest.mark.parametrize("features", [[], ["age"]])
def test_a_good_season_and_many_digits_favour_no_arm(level, features):
    client = shop(top_two_strategy(features=features))
    for number in range(4):
        batch = client.get_next_batch(people(number, 2000))
        worth = {"A": 50, "B": 46, "C": 42}
        client.attach_outcomes(season_of(batch, number, ORDERS, worth, level))
    best = client.get_best_arms(3)
    assert best["arm"].tolist() == list("ABC")
    assert (client.recommend(people(9))["arm"] == "A").mean() > 0.95
    # The season is worth 1.2 on average. B's thousands of orders, of sd 15, tell its gap to 0.5.
    assert best["mean"][0] - best["mean"][1] == pytest.approx(4 * 1.2, abs=1.5)
    assert best["mean"][0] - level == pytest.approx(60, abs=3)


def test_every_verb_reports_a_ratio_as_a_ratio():
    client = shop(uniform_strategy(features=["x"]))
    units = people(0, 18_000)
    batch = client.get_next_batch(units)
    is_c, rng = batch["arm"] == "C", np.random.default_rng(0)
    # C has a quarter of A's orders. They are worth 4 more, or 12 more among those who order less.
    orders = rng.poisson(np.where(is_c, 0.25, 1) * (2 - units["x"]))
    value = 20 + is_c * (4 + 8 * units["x"]) - 3 * (batch["arm"] == "B")
    client.attach_outcomes(batch.assign(orders=orders, revenue=rng.gamma(16 * orders, value / 16)))
    effects = client.predict_effects(units).query("arm == 'C'")
    by_group = effects.groupby(units["x"])[["effect", "sem"]].mean()
    # C has 1,500 orders of sd 6 in one group, and 750 of sd 8 in the other.
    np.testing.assert_array_less(abs(by_group["effect"] - [4, 12]), [0.7, 1.3])
    np.testing.assert_array_less(abs(by_group["effect"] - [4, 12]), 4 * by_group["sem"])
    np.testing.assert_array_less(by_group["sem"], 1)
    chosen = client.recommend(units).groupby(units["x"])
    assert chosen["arm"].agg(set).tolist() == [{"C"}, {"C"}]
    np.testing.assert_allclose(chosen["mean"].mean() - 20, by_group["effect"], atol=0.4)
    overall = (2 * 4 + 12) / 3
    value, curve = client.estimate_policy_value().table, client.estimate_gain_curve().table
    assert value["over_status_quo"][0] == pytest.approx(overall, abs=0.8)
    assert curve["gain"].iloc[-1] == pytest.approx(overall, abs=0.8)


def test_a_budget_is_spent_on_the_mix_with_the_highest_ratio():
    # C's orders are the largest, but B's are many: on half the people B gives 25.3, and C 22.
    prices = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 1.0]})
    client = shop(uniform_strategy(arms=prices), constraints=["cost <= 0.5"])
    batch = client.get_next_batch(people(0, 6000))
    worth = {"A": 20, "B": 26, "C": 30}
    client.attach_outcomes(season_of(batch, 0, {"A": 0.4, "B": 3, "C": 0.1}, worth))
    shares = client.recommend(people(9, 1000))["arm"].value_counts(normalize=True)
    assert shares.to_dict() == pytest.approx({"A": 0.5, "B": 0.5}, abs=0.01)


def test_a_relative_bound_on_a_ratio_has_the_delta_methods_margin():
    client = shop(uniform_strategy(protect=False), "orders", ["order_value >= 0.9 * baseline"])
    batch = client.get_next_batch(people(0, 9000))
    worth = dict.fromkeys("ABC", 20)
    client.attach_outcomes(season_of(batch, 0, {"A": 0.3, "B": 1.5, "C": 0.3}, worth))
    (guardrail,) = guardrails_of(client._snapshot())
    least, most = (float(end[1]) for end in guardrail.by_arm())
    (base, base_error), (ratio, error) = (
        by_hand(r) for _, r in [*client.get_log().groupby("arm")][:2]
    )
    by_delta = (0.9 * base - ratio) / np.hypot(error, 0.9 * base_error)
    assert guardrail.sigmas * (most + least) / (most - least) == pytest.approx(by_delta, rel=0.15)


def test_one_cap_serves_all_arms(even):
    even.configure_cap("at_40", metric="revenue", at=40)
    even.configure_cap("top_tenth", metric="revenue", quantile=0.9)
    even.configure_ratio("capped_value", numerator="at_40", denominator="orders")
    log, table = even.get_log(), even.estimate_effects().set_index(["metric_name", "arm"])
    found = np.ceil(log["revenue"][log["revenue"] > 0].quantile(0.9))
    for name, cap in {"at_40": 40, "top_tenth": found}.items():
        expected = log["revenue"].clip(upper=cap).groupby(log["arm"]).mean()
        np.testing.assert_allclose(table.loc[name, "mean"], expected)
        assert set(table.loc[name, "note"]) == {f"revenue is capped at {cap:g}."}
    ratios = table.loc["at_40", "mean"] / table.loc["orders", "mean"]
    np.testing.assert_allclose(table.loc["capped_value", "mean"], ratios)
    cards = leaves(even.compute_analyses(display=False))
    assert not [card for card in cards if type(card).__name__ == "ErrorAnalysisCard"]


def test_a_ratio_waits_for_both_of_its_parts():
    client = shop(uniform_strategy())
    outcomes = sales(client.get_next_batch(people(0)), 0)
    client.attach_outcomes(outcomes.drop(columns="orders"))
    assert client.experiment.trials[0].status.is_running
    with pytest.raises(InputError, match="waiting for 'orders'"):
        client.estimate_winner()
    client.attach_outcomes(outcomes)
    assert client.experiment.trials[0].status.is_completed


@pytest.mark.parametrize("store", ["json", "sql", "parquet"])
def test_a_reloaded_ratio_goes_on_as_before(store, tmp_path):
    storage = StorageConfig(url=f"sqlite:///{tmp_path}/ax.db") if store == "sql" else None
    client = shop(top_two_strategy(), storage_config=storage)
    client.configure_cap("capped", metric="revenue")
    if store == "parquet":
        client.store_rows_in(tmp_path / "rows")
    run(client, range(2), 400)
    client.save_to_json_file(path := str(tmp_path / "shop.json"))
    twin = BatchClient.load_from_json_file(path)
    other = BatchClient.load_from_database("shop", storage) if storage else client
    pd.testing.assert_frame_equal(twin.estimate_effects(), other.estimate_effects())
    pd.testing.assert_frame_equal(run(twin, [2], 400), run(other, [2], 400))


def test_dask_gives_the_same_ratios(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    tables = []
    for spread in (lambda table: table, lambda table: dd.from_pandas(table, 2)):
        client = shop(uniform_strategy(goal="best_arm", features=["age"]))
        client.configure_cap("capped", metric="revenue")
        if tables:
            client.store_rows_in(tmp_path)
        batch = client.get_next_batch(spread(people(0, 600)))
        batch = batch.compute() if tables else batch
        client.attach_outcomes(spread(sales(batch.sort_values("unit_id"), 0)))
        tables.append((client.estimate_effects(), client.get_best_arms(3)))
    for plain, spread in zip(*tables, strict=True):
        pd.testing.assert_frame_equal(plain, spread)


def test_history_teaches_a_ratio_before_any_batch():
    past = people(0, 3000).assign(arm=np.resize(list("ABC"), 3000))
    history = past[["arm"]].join(sales(past, 0).drop(columns="unit_id"))
    best = shop(top_two_strategy(history=history)).get_best_arms(3)
    assert best["arm"].tolist() == list("CAB")
    np.testing.assert_allclose(best["mean"], [26, 20, 15], atol=2)


class Sales(UnitMetric):
    def get_outcomes(self, trial, assignment):
        return sales(assignment, trial.index)


def test_a_runner_fetches_only_the_parts():
    client = shop(top_two_strategy())
    client.configure_runner(SlowRunner(1500))
    client.configure_metrics([Sales("revenue"), Sales("orders")])
    client.run_trials(2, initial_seconds_between_polls=0)
    assert client.get_best_parameterization()[0] == {"arm": "C"}


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda c: c.configure_ratio("y", numerator="a", denominator="b"), "outcomes of its own"),
        (lambda c: c.configure_ratio("r", numerator="y", denominator="y"), "must all differ"),
        (lambda c: c.configure_ratio("arm", numerator="y", denominator="b"), "cannot name"),
        (lambda c: c.configure_ratio("r", numerator="y", denominator="cost"), "known in advance"),
        (lambda c: c.configure_cap("c", metric="first"), "itself worked out"),
        (lambda c: c.configure_cap("c", metric="y", at=1, quantile=0.5), "not both"),
        (lambda c: c.configure_cap("c", metric="y", quantile=99), "between 0 and 1"),
        (lambda c: c.configure_cap("c", metric="y", at=np.nan), "finite"),
    ],
)
def test_a_bad_definition_is_named_and_changes_nothing(define, message):
    prices = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 2.0]})
    client = new_client(uniform_strategy(arms=prices), constraints=["cost <= 2"])
    client.configure_ratio("first", numerator="y", denominator="z")
    client.attach_outcomes(client.get_next_batch(people(0, 30)).assign(y=1.0))
    before = set(client.experiment.metrics)
    with pytest.raises(InputError, match=message):
        define(client)
    assert set(client.experiment.metrics) == before
    assert set(client.estimate_effects()["metric_name"]) == {"y"}
