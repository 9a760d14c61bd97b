import numpy as np
import pandas as pd
import pytest
from ax.analysis.plotly.plotly_analysis import PlotlyAnalysisCard
from ax.core.analysis_card import ErrorAnalysisCard, NotApplicableStateAnalysisCard

from ax_rho import Share, real_strategy, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.analysis.cards import HealthChecks, LimitsCard, SegmentsCard
from integration_tests.helpers import by_arm, leaves, new_client, outcomes_for, people, run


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
    assert cards["Tiny propensities"].subtitle.startswith("2 of 3 arms")
