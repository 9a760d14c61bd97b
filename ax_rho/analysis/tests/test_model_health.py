import numpy as np
import pandas as pd

from ax_rho import uniform_strategy
from ax_rho.analysis.cards import HealthChecks
from integration_tests.helpers import by_arm, leaves, new_client, people, run


def check(client, name):
    cards = leaves(client.compute_analyses([HealthChecks()], display=False))
    return next(card for card in cards if card.name == name)


def test_a_model_that_the_design_contradicts_gives_a_warning():
    doses = pd.DataFrame({"arm": list("ABC"), "dose": [0.0, 1.0, 2.0]})
    for middle, status in [(0.15, "PASS"), (1.0, "WARNING")]:
        client = new_client(uniform_strategy(arms=doses, formula="dose"))
        run(client, 1, 1500, y=by_arm(B=middle, C=0.3))
        card = check(client, "model_against_design")
        assert card.get_status().name == status
    assert card.subtitle.startswith("The model puts arm B at 0.4")
    means = client.get_log().groupby("arm")["y"].mean()
    np.testing.assert_allclose(
        card.df.set_index("arm")["corrected_mean"][means.index], means, atol=0.03
    )


def test_effects_that_change_give_a_warning_and_a_level_that_moves_does_not():
    client = new_client(uniform_strategy(), "AB")
    run(client, 2, 600, y=by_arm(B=1))
    run(client, [2], 600, y=by_arm(A=5, B=6))
    assert check(client, "changing_effects").get_status().name == "PASS"
    run(client, [3], 600, y=by_arm(A=5, B=4))
    card = check(client, "changing_effects")
    assert card.get_status().name == "WARNING"
    assert "B led over the run" in card.subtitle
    means = client.get_log().groupby(["trial_index", "arm"])["y"].mean()
    np.testing.assert_allclose(card.df["mean"], means)


def test_wild_values_are_counted_by_feature():
    client = new_client(uniform_strategy(features=["age", "x", "region"]))
    client.get_next_batch(people(0, 1000))
    assert check(client, "wild_values").get_status().name == "PASS"
    units = people(1, 1000)
    units.loc[:2, "age"] = [999_999, -999, -999]
    client.get_next_batch(units)
    card = check(client, "wild_values")
    assert card.get_status().name == "WARNING"
    assert "age (3)" in card.subtitle
