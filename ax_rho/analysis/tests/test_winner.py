"""Every result names one winner, and it does not need the model to be right."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from ax_rho import rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.inference.model_check import correct_by_design
from ax_rho.inference.tests.logs import tensor
from integration_tests.helpers import by_arm, leaves, new_client, outcomes_for, people, run


def named_by_each(client):
    cards = {card.title: card for card in leaves(client.compute_analyses(display=False))}
    return {
        client.get_best_parameterization()[0]["arm"],
        client.get_best_arms(2)["arm"][0],
        client.estimate_winner()["arm"],
        client.get_stopping_summary().arms["arm"][0],
        *client.recommend(people(9, 5))["arm"],
    }, cards


def test_a_formula_that_cannot_see_the_best_arm_is_overruled():
    doses = pd.DataFrame({"arm": list("ABC"), "dose": [0.0, 1.0, 2.0]})
    client = new_client(uniform_strategy(arms=doses, formula="dose", goal="best_arm"))
    run(client, 2, 900, y=by_arm(B=1.0, C=0.3))
    named, cards = named_by_each(client)
    assert named == {"B"}
    assert client.get_best_parameterization()[1]["y"][0] == pytest.approx(1, abs=0.12)
    verdict = client.get_stopping_summary().verdict
    assert verdict == "B is the best arm, with a chance of over 99%."
    assert any(verdict in card.subtitle for card in cards.values())


def test_arms_are_compared_on_people_who_could_get_them_all():
    client = new_client(uniform_strategy(eligible={"B": "x"}))
    run(client, 1, 3000, y=lambda rows, rng: by_arm(C=0.4)(rows, rng) + 5 * rows["x"])
    assert client.get_best_parameterization()[0]["arm"] == "C"


def test_large_clusters_count_for_all_their_people():
    # B helps the half of all people who live in the few large homes, and harms the others a little.
    home = np.r_[np.arange(4000) // 40, 100 + np.arange(4000)]
    units = pd.DataFrame({"unit_id": range(8000), "home": home, "large": home < 100})
    client = new_client(uniform_strategy(cluster="home"), "AB")

    def outcome(rows, rng):
        shared = rng.normal(size=4100)[rows["home"]]
        return shared + (rows["arm"] == "B") * np.where(rows["large"], 2.0, -0.5)

    client.attach_outcomes(outcomes_for(units, client.get_next_batch(units), y=outcome))
    assert client.get_best_parameterization()[0]["arm"] == "B"


def test_no_equal_arm_stands_out_and_the_leaders_mean_is_one_that_gifts_allow():
    client = new_client(rho_strategy(batches=2), [f"a{i}" for i in range(20)])
    run(client, 2, 6000, y=lambda rows, rng: (rng.random(6000) < 0.02) * rng.exponential(50, 6000))
    winner, table = client.estimate_winner(), client.estimate_effects().set_index("arm")
    assert not winner["stands_out"]
    assert winner["verdict"].startswith(f"No arm stands out. {winner['arm']} leads")
    assert winner["arm"] == client.get_best_parameterization()[0]["arm"]
    assert table["mean"].mean() - 0.1 <= winner["mean"] < table.loc[winner["arm"], "mean"]
    assert 0 <= winner["ci_low"] < 1 < winner["ci_high"]


def test_a_near_tie_of_two_arms_does_not_pull_the_winner_down_to_the_others():
    client = new_client(uniform_strategy(), "ABCD")
    batch = client.get_next_batch(people(0, 1200))
    noise = pd.Series(np.random.default_rng(0).normal(size=1200))
    noise -= noise.groupby(batch["arm"]).transform("mean")
    means = batch["arm"].map({"A": 0, "B": 0, "C": 2, "D": 2.002})
    client.attach_outcomes(batch.assign(y=means + noise))
    assert 2 <= client.estimate_winner()["mean"] <= 2.002


def test_the_winner_of_a_minimised_metric_keeps_its_lift():
    client = new_client(top_two_strategy(features=["age"]), objective="-y", status_quo="A")
    run(client, 2, 600, y=by_arm(A=10, B=8, C=10))
    winner, row = client.estimate_winner(), client.estimate_effects().set_index("arm").loc["B"]
    assert (winner["arm"], winner["stands_out"]) == ("B", True)
    columns = ["lift", "lift_low", "lift_high"]
    np.testing.assert_allclose(winner[columns].astype(float), row[columns].astype(float), atol=3e-3)


def test_the_design_prevails_where_it_is_as_precise_or_contradicts_the_model():
    model = torch.eye(3).double()
    for gap, design in [(tensor([1, -1, 0]), model), (tensor([60, -60, 0]), 9 * model)]:
        assert_close(correct_by_design(gap, model, design).shift, gap, rtol=0.02, atol=1e-6)
    assert correct_by_design(tensor([60, -60, 0]), model, 9 * model).p_value < 1e-9


def test_a_precise_model_that_agrees_with_the_design_is_mostly_kept():
    model, gap = torch.eye(3).double(), tensor([8, -8, 0])
    found = correct_by_design(gap, model, 100 * model, more_rows=True)
    assert found.shift.abs().max() < 0.2 * 8
    assert 0 < found.covariance[0, 0] < 20
    assert found.p_value == pytest.approx(np.exp(-128 / 100 / 2), rel=0.02)
