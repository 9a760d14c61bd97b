"""Experiments that were run elsewhere."""

import io
import warnings
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from ax.api.configs import StorageConfig
from ax.core.batch_trial import BatchTrial

from ax_rho import BatchClient, InputError, top_two_strategy, uniform_strategy
from benchmarks.speed.log import uniform_click_rate
from integration_tests.helpers import by_arm, choice, new_client, people, run

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="the data is not beside the checkout")
NUMBERS = ["mean", "ci_low", "ci_high", "difference"]


def empty_client(parameters=None, objective="y"):
    client = BatchClient(random_seed=0)
    client.configure_experiment(parameters=parameters or [choice("arm", list("ABC"))], name="e")
    client.configure_optimization(objective=objective)
    return client


def targeted_log(size=6000, seed=0):
    """B goes mostly to those with x, who do better anyway: plain means are off by 0.6 and more."""
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 2, size)
    chances = np.where(x[:, None], [0.1, 0.8, 0.1], [0.6, 0.1, 0.3])
    arm = (rng.random((size, 1)) > chances.cumsum(1)).sum(1)
    table = pd.DataFrame({"x": x, "arm": np.array(list("ABC"))[arm], "batch": np.arange(size) % 2})
    table["propensity"] = chances[np.arange(size), arm]
    table[["p_A", "p_B", "p_C"]] = chances
    return table.assign(y=rng.normal(2 * x + np.array([0, 0.3, 0.6])[arm], 0.5))


@pytest.mark.parametrize("columns", [None, {arm: f"p_{arm}" for arm in "ABC"}])
def test_propensities_undo_targeting(columns):
    client, table = empty_client(), targeted_log()
    summary = client.attach_log(table, probabilities=columns)
    assert summary[["trial_index", "n_units"]].to_numpy().tolist() == [[0, 3000], [1, 3000]]
    trials = client.experiment.trials.values()
    assert all(isinstance(t, BatchTrial) and t.status.is_completed for t in trials)
    effects = client.estimate_effects()
    weighted = table.groupby("arm").apply(lambda t: np.average(t["y"], weights=1 / t["propensity"]))
    np.testing.assert_allclose(effects["mean"], weighted, atol=0.01)
    assert (effects["ci_low"] < [1, 1.3, 1.6]).all() and (effects["ci_high"] > [1, 1.3, 1.6]).all()
    in_order = table.sort_values("batch", kind="stable")
    np.testing.assert_allclose(client.get_assignments()["propensity"], in_order["propensity"])
    assert client.get_probabilities().notna().sum(axis=1).eq(3 if columns else 1).all()


def test_the_run_goes_on_from_a_stored_log(strategy, tmp_path):
    client = empty_client()
    client.attach_log(targeted_log(1500))
    client.store_rows_in(tmp_path / "rows")
    client.save_to_json_file(tmp_path / "e.json")
    database = StorageConfig(url=f"sqlite:///{tmp_path}/e.db")
    BatchClient.load_from_json_file(tmp_path / "e.json", database)
    found = []
    for each in (client, BatchClient.load_from_database("e", database)):
        each.set_generation_strategy(strategy(batches=1, features=["x"]))
        best = each.recommend(pd.DataFrame({"x": [0, 1]}))
        assert best["arm"].tolist() == ["C", "C"]
        np.testing.assert_allclose(best["mean"], [0.6, 2.6], atol=0.15)
        found.append((run(each, 1, y=by_arm()), each.estimate_effects()))
    for first, second in zip(*found, strict=True):
        pd.testing.assert_frame_equal(first, second)


@pytest.mark.parametrize("through", ["memory", "csv", "dask"])
def test_our_own_log_goes_back_in_whole(through, tmp_path):
    source, client = (new_client(top_two_strategy(), status_quo="A") for _ in range(2))
    for _ in range(2):  # The same people twice.
        batch = source.get_next_batch(people(0))
        source.attach_outcomes(batch.assign(y=np.sin(batch.index) + 0.2 * (batch["arm"] == "B")))
    for number, closed in [(1, True), (2, False)]:
        batch = source.get_next_batch(people(number), keep=["region"])
        source.attach_outcomes(batch[::2].assign(y=1.0 * (batch.index[::2] % 3)))
        if closed:
            source.close_batch(missing="unknown")
    table = log = source.get_log()
    if through == "csv":
        table = pd.read_csv(io.StringIO(log.to_csv()))
    elif through == "dask":
        client.store_rows_in(tmp_path)
        table = dd.from_pandas(log, npartitions=3)
    for _ in range(2):  # The second time adds nothing.
        client.attach_log(table)
    pd.testing.assert_frame_equal(client.get_log(), log, check_dtype=False)
    pd.testing.assert_frame_equal(*(c.estimate_effects()[NUMBERS] for c in (client, source)))
    pd.testing.assert_frame_equal(*(c.get_best_arms(3) for c in (client, source)))
    assert client.get_plans()["n_waiting"].tolist() == [0, 0, 0, 100]
    with pytest.raises(InputError, match="already trial 0, with other outcomes"):
        client.attach_log(log.assign(y=0.0))


def test_a_dask_log_without_ids_gives_the_results_of_pandas(tmp_path):
    table, clients = targeted_log(), [empty_client(), empty_client()]
    clients[0].attach_log(table)
    clients[1].store_rows_in(tmp_path)
    clients[1].attach_log(dd.from_pandas(table, npartitions=3))
    pd.testing.assert_frame_equal(*(client.estimate_effects()[NUMBERS] for client in clients))


def test_fixed_shares_are_taken_batch_by_batch():
    """B's share rises as everyone's outcome does, so pooled means would favour it."""
    arms = np.r_[["A"] * 900, ["B"] * 100, ["A"] * 100, ["B"] * 900]
    day = np.repeat(["2026-02-01", "2026-01-09"], 1000)
    table = pd.DataFrame(
        {"arm": arms, "Batch": day, "y": 10.0 * (day > "2026-02") + np.arange(2000) % 2}
    )
    client = empty_client([choice("arm", ["A", "B"])])
    with pytest.raises(InputError, match="fixed_shares=True"):
        client.attach_log(table)
    assert client.attach_log(table, fixed_shares=True)["batch"].tolist() == sorted(set(day))
    assert client.estimate_effects()["difference"][1] == pytest.approx(0, abs=1e-9)


def test_a_log_of_converters_waits_unless_its_gaps_are_explained():
    table = pd.DataFrame({"arm": ["A", "B"] * 500, "y": ([1.0] * 2 + [None] * 18) * 50})
    waiting, told = empty_client(), empty_client()
    waiting.attach_log(table, fixed_shares=True)
    assert waiting.get_plans()["n_waiting"].tolist() == [900]
    told.attach_log(table, fixed_shares=True, missing="zero")
    np.testing.assert_allclose(told.estimate_effects()["mean"][:2], 0.1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t.assign(propensity=1 / 3),
        lambda t: t.assign(propensity=t["propensity"] / 2),
        lambda t: t.assign(propensity=t["propensity"] ** 0.3),
        lambda t: t[(t["arm"] != "A") | (t.index % 4 > 1)],
    ],
)
def test_propensities_that_contradict_the_shares_are_flagged(spoil):
    with pytest.warns(UserWarning, match="propensities imply about"):
        assert empty_client().attach_log(spoil(targeted_log(20_000)))["warning"].all()


def test_true_propensities_are_not_flagged():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for seed in range(10):
            assert not empty_client().attach_log(targeted_log(400, seed))["warning"].any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.drop(columns="arm"), "no column 'arm'"),
        (lambda t: t.drop(columns="y"), "no column for any of the metrics.*'p_A'"),
        (lambda t: t.assign(batch=t["batch"].map("0{}/02/2024".format)), "pd.to_datetime"),
        (lambda t: t.assign(arm=t["arm"].mask(t.index == 7, "d")), "Row 7 .* arm=d"),
        (lambda t: t.assign(propensity=t["propensity"].mask(t.index == 7, 0)), "0.0 in row 7"),
        (lambda t: t.assign(propensity=t["propensity"] * 100), "where a probability"),
        (lambda t: t.assign(batch=t["batch"].mask(t.index == 7)), "row 7; each row needs a batch"),
        (lambda t: t.assign(batch=t.index), "1,000 batches"),
        (lambda t: t.assign(unit_id=t.index // 4), "in a batch only once"),
        (lambda t: t[:0], "no rows"),
    ],
)
def test_a_faulty_log_is_named_and_changes_nothing(spoil, message):
    client = empty_client()
    with pytest.raises(InputError, match=message):
        client.attach_log(spoil(targeted_log(1200)))
    assert not client.experiment.trials


@pytest.mark.parametrize("column", ["batch", "trial_index"])
def test_history_is_read_batch_by_batch(column):
    """The arms are alike, but B was given mostly in the better week."""
    arms = np.r_[["A"] * 900, ["B"] * 100, ["A"] * 100, ["B"] * 900]
    week = np.repeat([1, 2], 1000)
    y = np.random.default_rng(0).normal(5 * week)
    history = pd.DataFrame({"arm": arms, column: week, "y": y})
    means = new_client(uniform_strategy(history=history), "AB").get_best_arms(2)["mean"]
    assert abs(means[0] - means[1]) < 0.3


def reloaded(client, folder):
    client.save_to_json_file(folder / "e.json")
    return BatchClient.load_from_json_file(folder / "e.json")


@pytest.mark.parametrize("given", ["argument", "strategy", "dask"])
def test_fixed_shares_are_taken_within_each_stratum(given, tmp_path):
    rng, client = np.random.default_rng(0), empty_client([choice("arm", ["A", "B"])])
    site = rng.integers(0, 3, 3000)
    treated = rng.random(3000) < np.array([0.1, 0.5, 0.8])[site]
    table = pd.DataFrame({"site": site, "arm": np.where(treated, "B", "A")})
    table["y"] = rng.normal(10 * site + 2 * treated * site)
    if given == "strategy":
        client.set_generation_strategy(uniform_strategy(strata=["site"]))
    client.store_rows_in(tmp_path)
    strata = [] if given == "strategy" else ["site"]
    log = dd.from_pandas(table, 3) if given == "dask" else table
    client.attach_log(log, fixed_shares=True, strata=strata)
    client = reloaded(client, tmp_path)
    client.set_generation_strategy(top_two_strategy())
    by_site = table.groupby(["site", "arm"])["y"].mean().unstack()
    stratified = np.average(by_site["B"] - by_site["A"], weights=np.bincount(site))
    found = client.estimate_effects().iloc[1]
    assert found["difference"] == pytest.approx(stratified, abs=1e-6)
    assert found["difference_high"] - found["difference_low"] < 0.5  # Sites' levels would give 2.
    assert len(client.get_next_batch(people(0))) == 200


def test_a_logs_clusters_outlast_a_reload_and_a_strategy(tmp_path):
    rng, home = np.random.default_rng(0), np.arange(2000) // 20
    table = pd.DataFrame({"home": home, "arm": rng.choice(["A", "B"], 100)[home]})
    table = table.assign(propensity=0.5, y=rng.normal(rng.normal(size=100)[home]))
    client, named = empty_client(), new_client(uniform_strategy(cluster="home"))
    client.attach_log(table, cluster="home", keep=[])
    named.attach_log(table)
    client = reloaded(client, tmp_path)
    client.set_generation_strategy(uniform_strategy())
    pd.testing.assert_frame_equal(*(c.estimate_effects()[NUMBERS] for c in (client, named)))
    pd.testing.assert_frame_equal(*(c.get_best_arms(2) for c in (client, named)))
    assert len(client.get_next_batch(people(0))) == 200
    with pytest.raises(InputError, match="randomised by 'home'"):
        client.set_generation_strategy(uniform_strategy(cluster="street"))


def test_a_propensity_of_one_shows_that_the_other_arms_were_closed():
    table = pd.DataFrame({"arm": list("abAA") * 50, "propensity": [0.5, 0.5, 1, 1] * 50, "y": 1.0})
    client = empty_client([choice("arm", ["A", "B"])])
    client.attach_log(table)
    expected = [[0.5, np.nan], [np.nan, 0.5], [1, 0], [1, 0]]
    np.testing.assert_array_equal(client.get_probabilities()[:4], expected)


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("with_batches", [False, True])
def test_no_row_is_attached_twice(with_ids, with_batches):
    whole, client = targeted_log(900).assign(unit_id=range(900)), empty_client()
    whole = whole.drop(columns=["unit_id"] * (not with_ids) + ["batch"] * (not with_batches))
    first = client.attach_log(whole[:600])
    pd.testing.assert_frame_equal(client.attach_log(whole[:600][::-1]), first)
    for other in (whole, whole[:300], whole[500:]):
        with pytest.raises(InputError, match=r"may already be in trial 0.*mark_trial_abandoned"):
            client.attach_log(other)
    client.attach_log(whole[600:])
    assert len(client.get_log()) == 900


def test_an_experiment_refuses_its_own_log():
    client = new_client(uniform_strategy())
    run(client, 1, y=by_arm())
    with pytest.raises(InputError, match="may already be in trial 0"):
        client.attach_log(client.get_log())


@pytest.mark.parametrize("form", ["2024-{:02}", "week {}", "{}/2024", "2024-{:02}-01", "{}"])
def test_batches_run_in_order_of_time_whichever_upload_they_came_in(form, tmp_path):
    rng, month = np.random.default_rng(0), np.repeat([8, 9, 10, 11], 200)
    table = pd.DataFrame({"batch": map(form.format, month), "arm": rng.choice(["A", "B"], 800)})
    table = table.assign(propensity=0.5, y=rng.normal((table["arm"] == "B") * (9.5 - month)))
    storage, at_once = StorageConfig(url=f"sqlite:///{tmp_path}/e.db"), empty_client()
    at_once.attach_log(table)
    empty_client().save_to_json_file(tmp_path / "e.json")
    client = BatchClient.load_from_json_file(tmp_path / "e.json", storage)
    client.attach_log(table[month % 2 == 1].sort_values("batch", ascending=False, kind="stable"))
    assert client.attach_log(table[:600])["trial_index"].tolist() == [2, 3, 4]
    for found in (client, BatchClient.load_from_database("e", storage)):
        assert found.get_log()["y"].tolist() == table["y"].tolist()
        assert len(found.get_assignments()) == 800
        pd.testing.assert_frame_equal(found.get_best_arms(2), at_once.get_best_arms(2))


def test_an_older_batch_cannot_go_before_one_of_our_own():
    client, table = new_client(uniform_strategy()), targeted_log(300)
    client.attach_log(table.assign(batch="March 2024"))
    client.get_next_batch(people(0))
    with pytest.raises(InputError, match="'Dec 2023' is older than 'March 2024'"):
        client.attach_log(table.assign(batch="Dec 2023"))


@needs_data
def test_the_matching_grant_has_its_published_effects():
    table = pd.read_csv(DATA / "charitable.csv.gz")
    levels = [choice(name, sorted(set(table[name]))) for name in ("ratio", "size", "ask")]
    client = empty_client(levels, "gave")
    client.configure_tracking_metrics(["amount"])
    client.set_status_quo(dict.fromkeys(("ratio", "size", "ask"), "none"))
    client.attach_log(table, fixed_shares=True)
    effects = client.estimate_effects().dropna(subset="mean")
    means = effects.groupby(["metric_name", effects["ratio"] != "none"])["mean"].mean()
    np.testing.assert_allclose(means["gave"], [0.0179, 0.0220], atol=1e-4)
    np.testing.assert_allclose(means["amount"], [0.81, 0.97], atol=0.006)


@needs_data
def test_a_thompson_log_values_the_uniform_policy_as_the_random_log_does():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Its propensities are true.
        found = uniform_click_rate(DATA / "open_bandit_bts.csv.gz")
    random_rate = pd.read_csv(DATA / "open_bandit_random.csv.gz")["click"].mean()
    assert found["ci_low"] < random_rate < found["ci_high"] < 0.01
