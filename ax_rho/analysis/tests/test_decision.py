import html
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from ax.analysis.plotly.plotly_analysis import PlotlyAnalysisCard

from ax_rho import BatchClient, uniform_strategy
from ax_rho.analysis.cards import DecisionCard, EffectsCard
from ax_rho.analysis.report.formats import Scale, lift, plain, total
from ax_rho.analysis.tests.test_cards import cards_of
from ax_rho.cache import cache_of
from ax_rho.data import blocks
from ax_rho.data.batches import HELD_FITS, HELD_ROWS
from ax_rho.inference import pools
from integration_tests.helpers import by_arm, choice, new_client, outcomes_for, people, run

PRICES = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 2.0]})


def decision(client):
    (card,) = cards_of(client, [DecisionCard()]).values()
    return html.unescape(card.subtitle), dict(card.df.to_numpy())


def rates(**by_name):
    return lambda rows, rng: rng.random(len(rows)) < rows["arm"].map(by_name)


@pytest.fixture(scope="module")
def clear_win():
    client = new_client(uniform_strategy(features=["age"], arms=PRICES), status_quo="A")
    client.configure_tracking_metrics(["cost"])
    run(client, 2, 1500, y=rates(A=0.1, B=0.2, C=0.5))
    return client


def test_a_clear_win_gives_its_lift_totals_and_cost(clear_win):
    headline, lines = decision(clear_win)
    means = clear_win.get_log().groupby("arm")["y"].mean()
    gain = means["C"] - means["A"]
    assert headline == "Roll out “C”."
    assert f"raises y by {100 * gain:.0f} points" in lines["Effect"]
    assert f"a lift of {lift(clear_win.estimate_winner()['lift'])}" in lines["Effect"]
    assert "all 3,000 people" in lines["In total"] and "add 6,000 to cost" in lines["In total"]
    each = float(lines["In total"].split("costs ")[1].split()[0])
    assert each == pytest.approx(2 / gain, rel=0.01)
    assert lines["Go on?"].startswith("No need")


def test_cards_with_nothing_to_say_are_a_line_and_the_page_has_no_arm_codes(clear_win, tmp_path):
    cards = cards_of(clear_win)
    plotted = {title for title, card in cards.items() if isinstance(card, PlotlyAnalysisCard)}
    assert next(iter(cards)) == "Decision"
    assert plotted == {"Effects on y", "Probability of being best"}
    clear_win.write_report(tmp_path / "report.html")
    body = (tmp_path / "report.html").read_text("utf-8").split("<body>")[-1]
    assert ">0_1<" not in body and ">0_0<" not in body
    assert f"<td>{plain(100 * cards['Effects on y'].df['mean'][0])}%</td>" in body


def test_the_cards_of_one_report_estimate_the_effects_once(clear_win, monkeypatch):
    calls, estimate = [], pools._estimate
    monkeypatch.setattr(
        pools, "_estimate", lambda *given: calls.append(given[3]) or estimate(*given)
    )
    shared = cards_of(clear_win)["Effects on y"].df
    assert sum(not by for by in calls) <= 2  # the objective, and the cost
    pd.testing.assert_frame_equal(shared, cards_of(clear_win, [EffectsCard()])["Effects on y"].df)


def test_holding_rows_and_fits_changes_no_card_and_lets_them_go(clear_win, monkeypatch):
    held = cards_of(clear_win)
    assert cache_of(clear_win.experiment).peek(HELD_ROWS, None) is None
    assert cache_of(clear_win.experiment).peek(HELD_FITS, None) is None
    monkeypatch.setattr("ax_rho.analysis.cards.holding", nullcontext)
    monkeypatch.setattr(blocks, "MOST_HELD", 0)
    for title, card in cards_of(clear_win).items():
        pd.testing.assert_frame_equal(card.df, held[title].df)


def test_a_null_result_claims_nothing_and_names_the_waiting_batch():
    client = new_client(uniform_strategy(), status_quo="A")
    client.get_next_batch(people(0, 30))
    assert decision(client)[0].startswith("There is nothing to decide yet")
    run(client, [1], 900, y=rates(A=0.3, B=0.3, C=0.3))
    headline, lines = decision(client)
    (guess,) = set(client.recommend(people(9))["arm"])
    assert headline.startswith("No arm stands out. The best guess is") and f"“{guess}”" in headline
    assert "which may be chance" in lines["Effect"]
    assert "In total" not in lines
    assert lines["Waiting"].startswith("Trial 0 is waiting for 'y' for 30")


def test_a_minimised_metric_is_lowered_and_a_best_status_quo_is_kept():
    client = new_client(uniform_strategy(), objective="-y", status_quo="A")
    run(client, 1, 600, y=by_arm(A=5, B=3, C=6))
    headline, lines = decision(client)
    assert headline == "Roll out “B”." and "it lowers y by" in lines["Effect"]
    assert "it would lower y by 1," in lines["In total"]
    client.retire_arms("B")
    headline, lines = decision(client)
    assert headline == "Keep “A”, the status quo."
    assert lines["Effect"].startswith("Against “A”, “C” raises y by")


def test_a_budget_that_affords_a_better_arm_for_some_gives_a_mix():
    client = new_client(uniform_strategy(arms=PRICES), status_quo="A", constraints=["cost <= 0.5"])
    run(client, 2, 1000, y=by_arm(B=0.2, C=2))
    headline, lines = decision(client)
    assert headline == "Roll out a mix: “A” to 75% and “C” to 25%."
    spent = lines["In total"].split(" and add ")[1].split()[0].replace(",", "")
    assert float(spent) == pytest.approx(0.5 * 2000, rel=0.01)


def test_the_headline_gives_even_a_small_share_that_recommend_gives():
    client = new_client(uniform_strategy(arms=PRICES), status_quo="A", constraints=["cost <= 1.05"])
    run(client, 2, 1000, y=by_arm(B=2, C=3))
    assert decision(client)[0] == "Roll out a mix: “B” to 95% and “C” to 5%."


def test_personalising_leads_where_it_pays():
    client = new_client(uniform_strategy(features=["x"]), "AB", status_quo="A")
    run(client, 2, 500, y=lambda rows, rng: (rows["arm"] == "B") == rows["x"])
    headline, lines = decision(client)
    assert headline.startswith("Roll out a mix") and lines["Personalising"].startswith("It pays")


def test_a_change_names_both_leaders():
    client = new_client(uniform_strategy(), "AB")
    run(client, 3, 600, y=by_arm(A=2))
    run(client, [3, 4], 600, y=by_arm(B=1))
    _, lines = decision(client)
    assert client.get_best_parameterization()[0] == {"arm": "B"}
    assert "“A” led over the run, and “B” leads now" in lines["Best arm"]


def test_a_failed_check_comes_before_any_advice():
    client = new_client(uniform_strategy())
    batch = client.get_next_batch(units := people(0, 300))
    client.attach_outcomes(outcomes_for(units, batch, y=by_arm(B=2))[batch["arm"] != "C"])
    client.close_batch(missing="unknown")
    headline, lines = decision(client)
    assert headline.startswith("Do not act") and next(iter(lines)) == "Failed check"


def test_many_like_arms_are_judged_together_and_go_by_their_values():
    client = BatchClient(random_seed=0)
    sizes = choice("size", ["none", *(f"{n}k" for n in range(1, 12))])
    client.configure_experiment(parameters=[sizes, choice("tone", ["warm", "plain"])])
    client.set_status_quo({"size": "none", "tone": "plain"})
    client.configure_optimization(objective="y")
    client.set_generation_strategy(uniform_strategy(control_share=0.4))
    batch = client.get_next_batch(people(0, 4000))
    noise = np.random.default_rng(0).normal(size=4000)
    treated = batch["arm_name"] != "status_quo"
    client.attach_outcomes(batch[["unit_id"]].assign(y=0.13 * treated + noise))
    headline, lines = decision(client)
    assert headline.startswith("No arm stands out") and "beat the status quo" in lines["Together"]
    labels = cards_of(client)["Effects on y"].get_figure().layout.yaxis.ticktext
    assert len(labels) == 20 and "size=none, plain" in labels


def test_numbers_read_plainly():
    assert [plain(x) for x in (0.0, -0.0, 0.00012345, 12.0, 1234567.8)] == [
        "0",
        "0",
        "0.000123",
        "12",
        "1,234,568",
    ]
    assert total(12345.6) == "12,300"
    assert Scale(True).difference(0.012, -0.001, 0.025) == "+1.2 points (-0.1 to +2.5)"
