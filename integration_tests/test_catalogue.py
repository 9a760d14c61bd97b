"""Arms with attributes that come and go, and scores for each pair of a person and an arm."""

from dataclasses import dataclass

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from ax.api.configs import StorageConfig

from ax_rho import (
    BatchClient,
    InputError,
    Plan,
    make_strategy,
    real_strategy,
    register,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.allocators.interface import uniform_policy
from ax_rho.data import forgetting
from ax_rho.data.observations import UnitRows
from ax_rho.data.steering import unconfounded
from ax_rho.models import default
from integration_tests.test_export import served

TOPICS = np.array(["sport", "news", "food"])
ITEMS = pd.DataFrame({"item": [f"i{k}" for k in range(60)], "topic": np.resize(TOPICS, 60)})
ITEMS["cost"] = np.resize([0.0, 1.0], 60)
TOPIC = ITEMS.set_index("item")["topic"]
STRATEGIES = {
    "rho": lambda **options: rho_strategy(batches=12, earn=1, **options),
    "top-two": lambda **options: top_two_strategy(coin=1, **options),
    "real": real_strategy,
}
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


def start(strategy, items=ITEMS[:12], constraints=None, status_quo=None, storage=None):
    client = BatchClient(storage, random_seed=0)
    client.configure_experiment_from_arms(items, name="shop")
    if status_quo:
        client.set_status_quo({"item": status_quo})
    client.configure_optimization(objective="y", outcome_constraints=constraints)
    client.set_generation_strategy(strategy)
    return client


def readers(week, size=600):
    rng = np.random.default_rng(week)
    ids = size * week + np.arange(size)
    return pd.DataFrame(
        {"unit_id": ids, "likes": rng.choice(TOPICS, size), "x": rng.normal(size=size)}
    )


def matches(table, units):
    return table["item"].map(TOPIC).to_numpy() == units["likes"].to_numpy()


def run_week(client, week, gain=1.0):
    units, rng = readers(week), np.random.default_rng([1, week])
    batch = client.get_next_batch(units)
    y, harm = rng.normal(gain * matches(batch, units)), rng.normal(size=len(units)) / 10
    outcomes = batch.assign(y=y, harm=harm)
    client.attach_outcomes(outcomes[["unit_id", *client.experiment.metrics.keys() - {"cost"}]])
    return batch


def turn_over(client, weeks, step=3):
    """Twelve items are on offer. Each week, `step` are replaced, but never the first."""
    for week in weeks:
        run_week(client, week)
        client.add_arms(ITEMS[12 + step * week :][:step])
        client.retire_arms(ITEMS["item"][1 + step * week :][:step].tolist())


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(forgetting, "KEPT_RETIRED", 3)
    monkeypatch.setattr(forgetting, "STEP", 6)


@each_strategy
def test_items_that_nobody_has_had_go_to_the_readers_of_their_topic(strategy):
    client = start(strategy(features=["likes", "x"]))
    run_week(client, 0), run_week(client, 1)
    client.add_arms(ITEMS[12:18])
    client.retire_arms(ITEMS["item"][:12])
    units = readers(2)
    assert matches(client.recommend(units), units).mean() > 0.9
    assert matches(client.get_next_batch(units), units).mean() > 0.7


@pytest.mark.parametrize("strategy", [top_two_strategy, real_strategy])
def test_a_wide_embedding_personalises_new_items(strategy):
    rng = np.random.default_rng(0)
    qualities, taste = rng.normal(size=(50, 2)), rng.normal(size=(12, 2)) / 4
    wide = qualities @ rng.normal(size=(2, 384)) + rng.normal(size=(50, 384))
    items = ITEMS[["item"]][:50].join(pd.DataFrame(wide).add_prefix("e"))
    units = pd.DataFrame(rng.normal(size=(3000, 12))).add_prefix("x")
    means = units.to_numpy() @ taste @ qualities.T

    def earned(table):
        return means[np.arange(3000), table["item"].str[1:].astype(int)]

    client = start(strategy(features=list(units)), items[:40])
    batch = client.get_next_batch(units.assign(unit_id=range(3000)))
    client.attach_outcomes(batch.assign(y=rng.normal(earned(batch))))
    client.add_arms(items[40:])
    client.retire_arms(items["item"][:40])
    assert earned(client.recommend(units)).mean() > 0.9 * means[:, 40:].max(1).mean()


@each_strategy
def test_a_plan_costs_no_more_as_arms_are_retired(strategy, short_memory, monkeypatch):
    fit, fitted = default.fit, []
    monkeypatch.setattr(default, "fit", lambda d, **o: fitted.append(len(d.gram)) or fit(d, **o))
    client = start(strategy(features=["likes", "x"], model="default"))
    turn_over(client, range(10))
    units = readers(10)
    batch = client.get_next_batch(units)
    assert fitted == [15, 18, 15, 18, 15, 18, 15, 18, 15, 18]  # 42 arms have been on offer.
    assert set(batch["item"]) <= {"i0", *ITEMS["item"][31:42]}
    assert matches(batch, units).mean() > 0.8
    assert len(client.get_policy().policy.arms) == 42
    assert int(client.get_policy().policy.arms.sum()) <= 18
    stored = client.get_policy().probabilities(units)
    np.testing.assert_allclose(stored, client.get_probabilities(10)[stored.columns], atol=1e-9)
    assert len(client.estimate_effects(metrics="y")) >= 39  # Results forget nothing.


@each_strategy
def test_limits_hold_and_a_reload_repeats_once_arms_are_forgotten(strategy, short_memory, tmp_path):
    made = strategy(features=["likes", "x"], capacity={"topic=news": 150})
    client = start(made, constraints=["cost <= 0.25", "harm <= 0.5"], status_quo="i0")
    turn_over(client, range(4))
    client.save_to_json_file(tmp_path / "shop.json")
    loaded, units = BatchClient.load_from_json_file(tmp_path / "shop.json"), readers(4)
    batch = client.get_next_batch(units)
    pd.testing.assert_frame_equal(batch, loaded.get_next_batch(units))
    assert batch["item"].map(ITEMS.set_index("item")["cost"]).mean() <= 0.25
    assert (batch["item"].map(TOPIC) == "news").sum() <= 150
    assert matches(batch, units).mean() > 0.6


def test_rho_under_a_budget_plans_as_if_arms_retired_at_the_start_had_never_been():
    def shares(n_retired):
        items = ITEMS[["item", "cost"]][: 4 + n_retired]
        client = start(rho_strategy(batches=3, goal="best_arm"), items, ["cost <= 0.4"], "i2")
        client.retire_arms(items["item"][4:])
        batch = client.get_next_batch(readers(0, 2000))
        means = batch["item"].map({"i0": 0.0, "i1": -0.3, "i2": -0.3, "i3": 0.05})
        noise = pd.Series(np.random.default_rng(0).normal(size=2000))
        noise -= noise.groupby(batch["item"]).transform("mean")
        client.attach_outcomes(batch.assign(y=means + noise))
        return client.get_next_batch(readers(1, 2000))["item"].value_counts(normalize=True)

    assert (shares(0) - shares(20)).abs().max() < 0.05


def test_rows_that_are_kept_are_unconfounded_as_they_would_be_alone():
    rng = torch.Generator().manual_seed(0)
    design, arm = torch.ones(3000, 1).double(), torch.randint(4, (3000,), generator=rng)
    is_open = torch.ones(3000, 4, dtype=torch.bool)
    is_open[:, 3] = (torch.rand(3000, generator=rng) < 0.5) | (arm == 3)
    outcome, kept = 5.0 * is_open[:, 3].double(), torch.tensor([False, True, False, True])
    weight, levels = unconfounded(design, arm, outcome, 0.25 * design[:, 0], is_open)
    rows = forgetting._kept(lambda: UnitRows(design, arm, outcome, weight, levels=levels), kept)
    assert torch.equal(rows.arm, arm[kept[arm]] // 2)
    assert rows.net(rows.outcome).std() < 0.01  # The outcome was nothing but that level.


@register("tests.CountsArms")
@dataclass(frozen=True)
class CountsArms:
    def plan(self, batch, generator):
        return Plan(uniform_policy(len(batch.live), batch.known), {"seen": len(batch.live)})


def test_an_allocator_of_ones_own_sees_every_arm_in_its_place(short_memory):
    client = start(make_strategy(CountsArms(), features=["likes"]))
    turn_over(client, range(5))
    assert client.get_plans()["seen"].tolist() == [12, 15, 18, 21, 24]


@pytest.fixture(scope="module")
def even_run():
    """Six weeks of an even split. The level rises by 1 a week, and sport is worth 0.5 more."""
    client, tables = start(uniform_strategy(features=["likes"])), []
    for week in range(6):
        if week:
            client.add_arms(ITEMS[9 + 3 * week :][:3])
            client.retire_arms(ITEMS["item"][3 * week - 3 :][:3].tolist())
        batch = client.get_next_batch(readers(week, 1200))
        mean = week + 0.5 * (batch["item"].map(TOPIC) == "sport")
        tables.append(batch.assign(y=np.random.default_rng(week).normal(mean, 0.2)))
        client.attach_outcomes(tables[-1])
    return client, pd.concat(tables)


def test_results_can_be_limited_to_live_arms_and_recent_batches(even_run):
    client, rows = even_run
    live = ITEMS["item"][15:27].tolist()
    assert len(client.estimate_effects()) == 27
    assert client.estimate_effects(live_only=True)["item"].tolist() == live
    assert client.estimate_effects(last_batches=2)["item"].tolist() == ITEMS["item"][12:27].tolist()

    table = client.estimate_effects(last_batches=1, live_only=True).set_index("item")
    seen = rows[rows["trial_index"] == 5].groupby("item")["y"]
    np.testing.assert_allclose(table["mean"], seen.mean()[live], atol=0.01)
    assert table["n_units"].tolist() == seen.size()[live].tolist()
    assert table.loc["i15", "difference"] == 0
    assert table["ci_low"].notna().all()
    pd.testing.assert_frame_equal(
        client.estimate_effects(last_batches=99, reference="i15"),
        client.estimate_effects(reference="i15"),
    )


def test_factors_take_attributes(even_run):
    table = even_run[0].estimate_effects(factors="topic", last_batches=3, live_only=True)
    table = table.set_index("level").loc[TOPICS]
    assert table["n_arms"].tolist() == [4, 4, 4]
    assert (table["reference_level"] == "sport").all()
    np.testing.assert_allclose(table["difference"], [0, -0.5, -0.5], atol=0.05)
    whole = even_run[0].estimate_effects(factors="topic").set_index("level").loc[TOPICS]
    np.testing.assert_allclose(whole["difference"], [0, -0.5, -0.5], atol=0.1)


def test_a_report_on_recent_batches_says_so_and_leaves_out_retired_arms(even_run, tmp_path):
    even_run[0].write_report(tmp_path / "report.html", last_batches=2, live_only=True)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "results of the last 2 batches" in page
    assert "2,400 people" in page
    assert "could not be made" not in page
    effects = page[page.index("Effects on y") :].split("</section>")[0]
    assert "<td>i26</td>" in effects
    assert "<td>i14</td>" not in effects


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"last_batches": 0}, "last_batches is 0"),
        ({"last_batches": 1.5}, "whole number"),
        ({"live_only": "yes"}, "True or False"),
        ({"factors": "colour"}, r"attributes are \['topic', 'cost'\]"),
    ],
)
def test_a_bad_limit_on_results_is_refused(even_run, option, words):
    with pytest.raises(InputError, match=words):
        even_run[0].estimate_effects(**option)


SCORES = {f"i{k}": f"score_{k}" for k in range(15)}


def scored_readers(week, n_scores=12, size=600):
    """Scores are on a scale of their own, and each item's differ in level and in spread."""
    normal = np.random.default_rng([2, week]).normal(size=(size, 15))
    scores = 50 + np.arange(15) / 3 + normal * np.resize([5, 15], 15)
    table = pd.DataFrame(scores, columns=list(SCORES.values())).iloc[:, :n_scores]
    return readers(week, size).join(table)


def scored_means(units, items):
    is_match = units[["likes"]].to_numpy() == TOPIC[items].to_numpy()
    return units[[SCORES[item] for item in items]].set_axis(items, axis=1) / 10 + is_match


def earned(table, means):
    return means.to_numpy()[np.arange(len(means)), means.columns.get_indexer(table["item"])]


def share_of_gain(table, means):
    return (earned(table, means).mean() - means.mean(axis=None)) / (
        means.max(axis=1).mean() - means.mean(axis=None)
    )


def with_scores(strategy, n_scores=12, **options):
    scores = dict(list(SCORES.items())[:n_scores])
    return strategy(features=["likes"], pair_features={"score": scores}, **options)


def run_scored(client, weeks, spread=lambda table: table):
    for week in weeks:
        units = scored_readers(week)
        client.get_next_batch(spread(units))
        batch = units[["unit_id"]].merge(client.get_assignments(week))
        mean = earned(batch, scored_means(units, ITEMS["item"][:12].tolist()))
        outcomes = batch[["unit_id"]].assign(y=np.random.default_rng(week).normal(mean))
        client.attach_outcomes(spread(outcomes))
    return client


@each_strategy
def test_a_score_and_a_topic_serve_new_items_in_every_verb(strategy, tmp_path):
    storage = StorageConfig(url=f"sqlite:///{tmp_path}/ax.db")
    client = run_scored(start(with_scores(strategy), storage=storage), range(2))
    client.add_arms(ITEMS[12:15])
    client.set_generation_strategy(with_scores(strategy, 15))
    client.retire_arms(ITEMS["item"][1:12])
    units, items = scored_readers(2, 15), ["i0", "i12", "i13", "i14"]
    client.get_next_batch(units)

    client = BatchClient.load_from_database("shop", storage)
    units = scored_readers(3, 15)
    means, chosen = scored_means(units, items), client.recommend(units)
    assert share_of_gain(chosen, means) > 0.95
    effects = client.predict_effects(units)
    expected = means[items[1:]].sub(means["i0"], axis=0).stack()
    found = effects.set_index("item", append=True)["effect"].loc[expected.index]
    assert (found - expected).std() < 0.2 * expected.std()
    client.export_recommendation(path := tmp_path / "policy.onnx")
    assert served(path, units).tolist() == chosen["arm_name"].tolist()


def test_dask_tables_give_the_same_choices(short_memory, tmp_path):
    def spread(table):
        return dd.from_pandas(table, npartitions=3, sort=False)

    client, units = start(with_scores(top_two_strategy)), scored_readers(5)
    client.store_rows_in(tmp_path / "rows")
    with dask.config.set(scheduler="synchronous"):
        run_scored(client, range(2), spread)
        chosen = (
            client.recommend(spread(units)).compute().set_index("unit_id").loc[units["unit_id"]]
        )
    assert share_of_gain(chosen, scored_means(units, ITEMS["item"][:12].tolist())) > 0.95


def test_dask_batches_are_planned_without_forgotten_arms(short_memory, tmp_path):
    client = start(top_two_strategy(features=["likes", "x"], coin=1), ITEMS[:24])
    client.store_rows_in(tmp_path / "rows")
    with dask.config.set(scheduler="synchronous"):
        for week in range(2):
            units = readers(week, 2000)
            batch = client.get_next_batch(dd.from_pandas(units, npartitions=3)).compute()
            batch = units.merge(batch)
            y = np.random.default_rng(week).normal(matches(batch, batch))
            client.attach_outcomes(batch[["unit_id"]].assign(y=y))
            client.retire_arms(ITEMS["item"][: 12 * (1 - week)])
    assert set(batch["item"]) <= set(ITEMS["item"][12:24])
    assert matches(batch, batch).mean() > 0.9


def test_a_retired_items_score_may_be_left_empty():
    client = run_scored(start(with_scores(top_two_strategy)), range(1))
    client.retire_arms("i3")
    units, items = scored_readers(1), ITEMS["item"][:12].drop(3).tolist()
    chosen = client.recommend(units.assign(score_3=np.nan))
    assert share_of_gain(chosen, scored_means(units, items)) > 0.9
    batch = client.get_next_batch(units.assign(score_3=np.nan))
    mean = earned(batch, scored_means(units, items))
    client.attach_outcomes(batch.assign(y=np.random.default_rng(1).normal(mean)))
    chosen = client.recommend(units.assign(score_3=np.nan))
    assert share_of_gain(chosen, scored_means(units, items)) > 0.95


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({"i0": "likes"}, "needs numbers in the column 'likes'"),
        ({"i99": "score_0"}, "No arm matches 'i99'"),
        ({"i0": "absent"}, "absent"),
        (["score_0"], "pair_features"),
    ],
)
def test_bad_pair_features_are_refused(scores, words):
    with pytest.raises(InputError, match=words):
        start(top_two_strategy(pair_features={"score": scores})).get_next_batch(scored_readers(0))
