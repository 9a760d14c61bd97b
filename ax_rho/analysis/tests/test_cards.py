import html
import json
import re
from base64 import b64decode

import numpy as np
import pandas as pd
import pytest
from ax.analysis.plotly.plotly_analysis import PlotlyAnalysisCard
from ax.core.analysis_card import ErrorAnalysisCard, NotApplicableStateAnalysisCard

from ax_rho import (
    BatchClient,
    InputError,
    Share,
    real_strategy,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.analysis.cards import (
    EffectsCard,
    HealthChecks,
    LimitsCard,
    RespondersCard,
    SegmentsCard,
)
from integration_tests.helpers import by_arm, choice, leaves, new_client, outcomes_for, people, run


def cards_of(client, analyses=None):
    cards = leaves(client.compute_analyses(analyses, display=False))
    assert not [card.blob for card in cards if isinstance(card, ErrorAnalysisCard)]
    return {card.title: card for card in cards}


def health(client):
    return {c.name: c.get_status().name for c in cards_of(client, [HealthChecks()]).values()}


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy, real_strategy])
def test_there_is_no_error_card_at_any_stage(strategy):
    client = new_client(strategy(batches=3, features=["x", "region"]))
    assert cards_of(client)
    batch = client.get_next_batch(people(0, 30))
    assert "Shares by batch" in cards_of(client)
    client.attach_outcomes(batch[["unit_id"]].assign(y=0)[:1])
    assert cards_of(client)
    client.close_batch(missing="unknown")
    assert "Effects on y" in cards_of(client)
    assigned = run(client, [1, 2], y=by_arm(B=1))
    cards = cards_of(client)
    assert {"Is personalising worth it?", "Probability of being best"} <= cards.keys()
    shares = cards["Shares by batch"].df.query("trial_index == 2").set_index("arm")["n_units"]
    counts = assigned.query("trial_index == 2")["arm"].value_counts()
    assert shares[shares > 0].to_dict() == counts.to_dict()


def test_plots_stay_small_at_200_arms_and_tables_stay_whole():
    arms = [f"headline {number}" for number in range(200)]
    slope = pd.Series(np.linspace(-2, 2, 200), arms)
    client = new_client(real_strategy(batches=2, features=["x", "age", "region"]), arms)
    run(
        client,
        2,
        2400,
        y=lambda rows, rng: rows["arm"].map(slope) * rows["x"] + by_arm()(rows, rng),
    )
    cards = cards_of(client)
    assert len(cards["Effects on y"].df) == 200
    loadings = cards["Loadings"].df.query("kind == 'arm' and component == 1").set_index("name")
    assert abs(loadings["loading"].corr(slope)) > 0.9
    for card in cards.values():
        if isinstance(card, PlotlyAnalysisCard):
            figure = card.get_figure()
            assert len(figure.data) <= 10
            assert len(figure.layout.yaxis.ticktext or ()) <= 20


def test_segments_show_who_gets_which_arm():
    client = new_client(uniform_strategy(features=["age", "x", "region"]), "AB")
    run(client, 1, 1000, y=lambda rows, rng: (rows["arm"] == "B") == rows["x"])
    (card,) = cards_of(client, [SegmentsCard()]).values()
    rows = card.df[card.df["segment"] != "everyone"].head(2)
    assert rows[["segment", "arm", "share"]].values.tolist() == [
        ["x = 0", "A", 1],
        ["x = 1", "B", 1],
    ]


def test_limits_are_shown_against_their_bounds():
    prices = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 2.0]})
    strategy = top_two_strategy(arms=prices, total_budget={"cost": 300}, batches=2, protect=False)
    client = new_client(strategy, constraints=["cost <= 0.8", "z >= 0"])
    run(client, 2, y=by_arm(C=1), z=by_arm(A=1, B=-5, C=-5))
    log = client.get_log()
    cost = log["arm"].map(prices.set_index("arm")["cost"]).groupby(log["trial_index"])
    (card,) = cards_of(client, [LimitsCard()]).values()
    limits = dict(list(card.df.groupby("limit")))
    np.testing.assert_allclose(limits["cost <= 0.8"]["value"], cost.mean())
    np.testing.assert_allclose(limits["total cost <= 300"]["value"], cost.sum().cumsum())
    np.testing.assert_allclose(limits["total cost <= 300"]["bound"], 300)
    np.testing.assert_allclose(limits["z >= 0"]["value"], log.groupby("trial_index")["z"].mean())
    assert card.df["within"].tolist() == [True] * 4 + [False] * 2
    assert "Trial 0 broke z &gt;= 0" in card.subtitle


def test_a_card_that_does_not_apply_says_why():
    (card,) = new_client(uniform_strategy()).compute_analyses([LimitsCard()], display=False)
    assert isinstance(card, NotApplicableStateAnalysisCard)
    assert "No batch of units" in card.blob


def test_outcomes_for_two_arms_of_three_fail_the_health_checks():
    client = new_client(uniform_strategy())
    batch = client.get_next_batch(people(0, 300))
    client.attach_outcomes(outcomes_for(people(0, 300), batch, y=by_arm())[batch["arm"] != "C"])
    client.close_batch(missing="unknown")
    found = health(client)
    assert (found["traffic"], found["missing_outcomes"]) == ("FAIL", "FAIL")
    assert "Arm C has 0 outcomes" in cards_of(client)["Delivered against planned traffic"].subtitle


def test_a_delivered_uneven_plan_passes_and_even_losses_only_warn():
    client = new_client(uniform_strategy(shares=[Share("A", least=0.9)], features=["age"]))
    assigned = run(client, 2, 1000, y=by_arm())
    assert assigned["arm"].value_counts().tolist() == pytest.approx([1800, 100, 100], abs=2)
    assert set(health(client).values()) == {"PASS"}
    batch = client.get_next_batch(people(2, 1000))
    client.attach_outcomes(batch[["unit_id"]].assign(y=1.0)[:500])
    assert set(health(client).values()) == {"PASS"}
    client.close_batch(missing="unknown")
    assert health(client)["missing_outcomes"] == "WARNING"


def test_large_clusters_do_not_fail_the_traffic_check():
    client = new_client(uniform_strategy(cluster="store"))
    units = people(0, 5000).assign(store=lambda units: np.sqrt(units.index).astype(int) // 10)
    client.attach_outcomes(outcomes_for(units, client.get_next_batch(units), y=by_arm()))
    assert health(client)["traffic"] == "PASS"


def test_an_older_population_and_starved_arms_give_warnings():
    client = new_client(top_two_strategy(features=["age"], coin=1.0, floor=1e-4))
    run(client, 3, y=by_arm(A=5))
    client.get_next_batch(people(3).eval("age = age + 10"))
    cards = cards_of(client, [HealthChecks()])
    assert "In trial 3, age moved by +" in cards["Population drift"].subtitle
    # A dropped arm is tried again now and then, so count those that most units could hardly get.
    logged = pd.concat([client.get_probabilities(trial).iloc[:, -3:] for trial in range(4)])
    n_starved = ((logged < 0.01 / 3).mean() > 0.5).sum()
    assert cards["Tiny propensities"].subtitle.startswith(f"{n_starved} of 3 arms")


def test_who_responds_names_the_feature_and_measures_its_groups():
    client = new_client(uniform_strategy(features=["age", "x", "region"]), status_quo="A")

    def outcome(rows, rng):
        return (rows["arm"] == "C") * (rows["region"] == "west") + by_arm(B=1)(rows, rng)

    log = run(client, 1, 3000, y=outcome)
    (card,) = cards_of(client, [RespondersCard()]).values()
    assert card.subtitle.startswith("The effect of “C” depends on region:")
    assert "age" not in card.subtitle
    rows = card.df[card.df["feature"] == "region"].set_index("group")
    y = client.get_log()["y"].groupby([log["region"], log["arm"]])
    means, variances = y.mean().unstack(), (y.var() / y.size()).unstack()
    error = (variances["C"] + variances["A"]) ** 0.5
    # Both use the same people, so they differ by far less than their error.
    assert (abs(rows["difference"] - means["C"] + means["A"]) < error / 2).all()
    width = rows["difference_high"] - rows["difference_low"]
    np.testing.assert_allclose(width, 2 * 1.96 * error, rtol=0.1)


def test_who_responds_seldom_names_a_feature_where_none_matters():
    def alarms(seed):
        client = new_client(uniform_strategy(features=["age", "x", "region"]), seed=seed)
        run(client, 1, 600, seed, y=lambda rows, rng: rows["x"] + by_arm(B=1)(rows, rng))
        return "depends on" in RespondersCard().compute(client.experiment).subtitle

    # Of 20 tests at 5%, more than 4 fire three times in a thousand.
    assert sum(map(alarms, range(20))) <= 4


@pytest.mark.parametrize("doses", [[0, 5, 10, 40], ["none", "low", "medium", "high"]])
def test_ordered_arms_are_drawn_as_a_dose_and_its_response(doses):
    client = new_client(uniform_strategy(), parameters=[choice("arm", doses, ordered=True)])
    response = dict(zip(doses, [1, 3, 4, 2], strict=True))
    run(client, 1, 400, y=lambda rows, rng: rows["arm"].map(response).astype(float))
    card = cards_of(client)["Effects on y"]
    figure = card.get_figure()
    assert card.df["arm"].tolist() == doses
    assert list(figure.layout.xaxis.ticktext) == list(map(str, doses))
    line = json.loads(figure.to_json(), object_hook=_array)["data"][0]
    np.testing.assert_allclose(line["y"], [1, 3, 4, 2])
    np.testing.assert_allclose(line["x"], doses if doses[0] == 0 else range(4))


def _array(found):
    return np.frombuffer(b64decode(found["bdata"]), found["dtype"]) if "bdata" in found else found


def words_of(client, path, **options):
    client.write_report(path, **options)
    return html.unescape(
        re.sub(r"<(script|style).*?</\1>|<.*?>", " ", path.read_text("utf-8"), flags=re.S)
    )


def test_a_log_is_reported_without_a_strategy_and_a_loss_has_no_lift(tmp_path):
    client = BatchClient()
    client.configure_experiment([choice("arm", ["A", "B"])])
    client.configure_optimization(objective="y")
    arm = np.resize(["A", "B"], 400)
    y = np.random.default_rng(0).normal(-5 + (arm == "B"))
    client.attach_log(pd.DataFrame({"arm": arm, "propensity": 0.5, "y": y}))
    words = words_of(client, tmp_path / "report.html")
    assert "Roll out “B”" in words
    assert "lift" not in words.lower()


def test_the_report_uses_the_readers_words_and_counts_people(tmp_path):
    strategy = uniform_strategy(features=["x", "region"], capacity={"arm_c": 100})
    client = new_client(strategy, ["arm_a", "arm_b", "arm_c"], objective="y_7d", status_quo="arm_a")
    rng, units = np.random.default_rng(0), people(0, 500)
    for week in range(4):
        batch = client.get_next_batch(units)
        gain = (batch["arm"] == "arm_b") * (3 * (units["region"] == "west") - 1)
        client.attach_outcomes(batch.assign(y_7d=rng.normal(5 + gain))[: 500 - (week == 3)])
    names = {"y_7d": "sales", "arm_a": "no mail", "arm=arm_b": "coupon", "region": "area"}
    words = words_of(client, path := tmp_path / "report.html", names=names)
    sentences = " ".join(
        re.findall(
            r"<(?:h2|p|dd|summary)>(.*?)</(?:p|dd|summary)>",
            path.read_text("utf-8").split("<body>")[1],
        )
    )
    assert "Effects on sales" in words and "depends on area" in words and "500 people" in words
    assert (
        re.findall(
            r"y_7d|arm_[ab]|[12],\d00 people|\w+\(\w*[),]|\b(?:floor|missing)=|attach_", sentences
        )
        == []
    )
    for wrong, cause in [({"y": "sales"}, "names has 'y'"), ({"arm_a": "arm_b"}, "2 arms called")]:
        with pytest.raises(InputError, match=cause):
            client.write_report(path, names=wrong)


def test_the_page_shows_no_mean_of_a_few_people(tmp_path):
    client = new_client(uniform_strategy(shares=[Share("C", most=0.01)]))
    run(client, 2, 100, y=lambda rows, rng: np.where(rows["arm"] == "C", 777.0, rng.random(100)))
    assert "777" not in words_of(client, tmp_path / "report.html", analyses=[EffectsCard()])


def test_a_relative_bound_follows_each_batchs_own_status_quo_also_in_a_log():
    client = new_client(
        uniform_strategy(), "AB", constraints=["z >= 0.9 * baseline"], status_quo="A"
    )
    rng, batch, arm = np.random.default_rng(0), np.arange(6000) // 2000, np.resize(["A", "B"], 6000)
    z = rng.normal(np.array([10, 20, 40])[batch] - 12 * ((arm == "B") & (batch == 2)))
    log = pd.DataFrame({"batch": batch, "arm": arm, "propensity": 0.5, "y": z, "z": z})
    client.attach_log(log)
    (card,) = cards_of(client, [LimitsCard()]).values()
    np.testing.assert_allclose(card.df["value"], log.groupby("batch")["z"].mean())
    np.testing.assert_allclose(card.df["bound"], 0.9 * log[arm == "A"].groupby("batch")["z"].mean())
    assert card.df["within"].tolist() == [True, True, False]
    # The noise is learned from 6,000 outcomes, to about 1%, and widened a little for their skew.
    np.testing.assert_allclose(card.df["margin"], 2.326 * np.hypot(0.5, 0.4) / 1000**0.5, rtol=0.05)


def test_a_feature_and_an_eligibility_column_may_be_added_on_the_way():
    client = new_client(uniform_strategy(features=["age"]), status_quo="A")
    run(client, 1, 400, y=by_arm())
    client.set_generation_strategy(
        uniform_strategy(features=["age", "region"], eligible={"C": "x"})
    )
    run(
        client,
        [1],
        400,
        y=lambda rows, rng: 5.0 * (rows["arm"] == "B") * (rows["region"] == "west"),
    )
    assert {"Who responds", "Who gets which arm"} <= cards_of(client).keys()
