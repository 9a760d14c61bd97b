import numpy as np
import pandas as pd
import pytest

from ax_rho import InputError, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.evidence import evidence_of
from ax_rho.data.holdout import known_before, steps_of
from ax_rho.inference.tests.logs import level_for
from ax_rho.models.fitting import belief
from integration_tests.helpers import by_arm, new_client, outcomes_for, people, run

FEATURES = ["x", "age", "region"]


def a_for_the_young(rows, rng):
    """The best policy is worth 1, arm A 0.69, arm B 0.31 and arm C 0."""
    return (rows["arm"] == np.where(rows["age"] <= 45, "A", "B")) + rng.normal(size=len(rows))


@pytest.fixture(scope="module")
def client():
    client = new_client(rho_strategy(batches=4, features=FEATURES), status_quo="C")
    run(client, 4, 1000, y=a_for_the_young)
    return client


def test_personalising_is_found_to_help_and_a_tree_explains_it(client):
    before = client.recommend(people(9))
    value = client.estimate_policy_value(tree_depth=1, level=level_for(3))
    assert value.helps
    assert value.verdict.startswith("Personalising helps.")
    table = value.table.set_index("policy")
    for name, truth in {
        "recommended policy": 0.98,
        "best single arm": 0.69,
        "status quo": 0,
    }.items():
        assert table["ci_low"][name] < truth < table["ci_high"][name]
    assert abs(table["over_policy"]["tree"]) < 0.1
    assert value.tree["arm"].tolist() == ["A", "B"]
    assert float(value.tree["rule"][0].removeprefix("age ≤ ")) == pytest.approx(45, abs=3)
    pd.testing.assert_frame_equal(client.recommend(people(9)), before)


def test_a_users_rule_is_scored_on_every_batch_however_it_names_arms(client):
    def values(units):
        return np.where(units["age"] <= 45, "A", "B")

    def shuffled_names(units):
        return pd.Series(values(units), units.index).map({"A": "0_0", "B": "0_1"})[::-1]

    table = client.estimate_policy_value(values, level=0.99).table
    assert table["n_scored"].tolist() == [4000, 3000, 4000]
    assert table["over_status_quo_low"][0] < 1 < table["over_status_quo_high"][0]
    same = client.estimate_policy_value(shuffled_names, level=0.99).table
    pd.testing.assert_frame_equal(same, table)
    assert "does worse" in client.estimate_policy_value(lambda units: "C").verdict


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "A"}, "must be a function"),
        ({"rule": lambda units: ["A"]}, r"shape \(1,\)"),
        ({"rule": lambda units: "Z"}, "No arm matches 'Z'"),
        ({"tree_depth": 0}, "tree_depth is 0"),
        ({"trial_indices": [0]}, "policy learned before"),
        ({"trial_indices": [1, 7]}, "trial_index 7"),
    ],
)
def test_bad_options_are_named(client, options, message):
    with pytest.raises(InputError, match=message):
        client.estimate_policy_value(**options)


def test_a_rule_that_picks_barred_arms_is_refused_with_their_share():
    client = new_client(top_two_strategy(eligible={"C": "x"}))
    barred = (run(client, 2, y=by_arm())["x"] == 0).mean()
    with pytest.raises(InputError, match=f"For {barred:.1%} of units.*probability 0"):
        client.estimate_policy_value(lambda units: "C")
    allowed = client.estimate_policy_value(lambda units: np.where(units["x"], "C", "A"))
    assert allowed.table["status"][0] == "ok"


def test_a_policy_never_sees_the_outcomes_that_score_it():
    units, fits = people(0, 400), []
    for spoil in (0, 100):
        client = new_client(uniform_strategy(features=FEATURES))
        outcomes = outcomes_for(units, client.get_next_batch(units), y=by_arm())
        client.attach_outcomes(outcomes)
        snapshot = snapshot_of(client.experiment)
        step = steps_of(snapshot)[2]
        later = step.is_reached_by(snapshot, snapshot.batches[0].parts[0].keys, 0)
        client.attach_outcomes(outcomes.assign(y=outcomes["y"] + spoil * later), correct=True)
        snapshot = snapshot_of(client.experiment)
        fits.append(
            belief(
                evidence_of(known_before(snapshot, step), snapshot.goals.objective)
            ).posterior.mean
        )
    assert 150 < later.sum() < 250
    assert fits[0].any()
    np.testing.assert_array_equal(*fits)


def test_one_batch_is_enough_and_a_minimised_gain_is_positive():
    client = new_client(uniform_strategy(features=FEATURES), objective="-y")
    with pytest.raises(InputError, match="nothing to estimate"):
        client.estimate_policy_value()
    run(client, 1, 4000, y=lambda rows, rng: -a_for_the_young(rows, rng))
    value = client.estimate_policy_value()
    assert value.helps
    assert value.table["mean"][0] == pytest.approx(-0.95, abs=0.15)
    assert "is 0." in value.verdict


def test_spending_a_budget_is_not_mistaken_for_personalising():
    prices = pd.DataFrame({"arm": ["A", "B"], "cost": [0.0, 1.0]})
    strategy = top_two_strategy(features=FEATURES, arms=prices)
    client = new_client(strategy, "AB", constraints=["cost <= 0.5"])
    run(client, 4, 600, y=by_arm(B=2))
    value = client.estimate_policy_value()
    assert not value.helps
    assert value.table["policy"][1] == "best mix of arms"
    np.testing.assert_allclose(value.table["mean"], 1, atol=0.15)
    with pytest.raises(InputError, match="cannot be held to 'cost"):
        client.estimate_policy_value(tree_depth=2)
