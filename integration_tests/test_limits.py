"""Budgets, guardrails, shares and eligibility, for every strategy."""

import numpy as np
import pandas as pd
import pytest
from ax.core.analysis_card import ErrorAnalysisCard

from ax_rho import InfeasibleLimits, InputError, Prior, Share, real_strategy, rho_strategy
from integration_tests.helpers import by_arm, leaves, new_client, people, probabilities, run

COST = pd.Series({"A": 0.0, "B": 0.1, "C": 0.25})
ARMS = COST.rename_axis("arm").reset_index(name="cost")
GAINS = by_arm(B=0.3, C=0.35)


def spend(rows):
    return rows["arm"].map(COST).groupby(rows["trial_index"]).mean()


@pytest.mark.parametrize("size", [1, 7, 60, 10_000])
def test_a_budget_holds_in_every_batch_and_in_the_advice(strategy, size):
    client = new_client(strategy(features=["age"], arms=ARMS), constraints=["cost <= 0.05"])
    spent = spend(run(client, 3, size, y=GAINS))
    advised = client.recommend(people(9, size))["arm"].map(COST).mean()
    assert max(*spent, advised) <= 0.05
    assert client.get_best_parameterization()[0] == {"arm": "A"}
    if size == 10_000:
        assert min(*spent, advised) >= 0.95 * 0.05


def test_a_budget_of_nothing_bars_what_costs(strategy):
    client = new_client(strategy(arms=ARMS), constraints=["cost <= 0"])
    assert (run(client, 2, y=GAINS)["propensity"] == 1).all()


def test_costs_may_vary_by_unit(strategy):
    options = {"features": ["x"], "arms": ARMS, "unit_costs": {"cost": "age"}}
    client = new_client(strategy(**options), constraints=["cost <= 2"])
    rows = run(client, 2, 3000, y=GAINS)
    spent = (rows["arm"].map(COST) * rows["age"]).groupby(rows["trial_index"]).mean()
    assert spent.between(1.9, 2).all()


def test_a_known_cost_in_the_objective_needs_no_outcome(strategy):
    client = new_client(strategy(arms=ARMS), objective="y - 8*cost")
    run(client, 2, 900, y=by_arm(B=1.5, C=1.8))
    assert client.get_best_parameterization()[0] == {"arm": "B"}
    assert client.recommend(people(9, 1))["mean"].item() == pytest.approx(0.7, abs=0.15)


def test_a_total_budget_is_paced(strategy):
    client = new_client(strategy(arms=ARMS, total_budget={"cost": 200}))
    spent = spend(run(client, 5, 1000, y=GAINS)) * 1000
    assert 190 <= spent.sum() <= 200
    assert spent.max() < 50


def test_rho_saves_its_budget_for_the_people_who_matter():
    target = pd.DataFrame({"x": [1]})
    forecast = [pd.DataFrame({"x": [x], "n_units": [500]}) for x in (0, 0, 1)]
    options = {"features": ["x"], "target": target, "forecast": forecast, "arms": ARMS[:2]}
    prior = Prior(noise_variance=1, arm_effects=0.001, arm_slopes=0.1)
    client = new_client(
        rho_strategy(batches=3, prior=prior, total_budget={"cost": 15}, **options), "AB"
    )
    used = []
    for number, x in enumerate((0, 0, 1)):
        batch = client.get_next_batch(people(number, 500).assign(x=x))
        client.attach_outcomes(batch.assign(y=0.0))
        used.append(batch["arm"].map(COST).sum())
    assert sum(used) <= 15 and used[2] > 9


def test_shares_hold_overall_and_within_groups(strategy):
    shares = [Share("A", least=0.2, within="region"), Share(most=0.45)]
    client = new_client(strategy(features=["region"], shares=shares))
    rows = run(client, 2, 900, y=by_arm(B=1, C=0.8))
    logged = probabilities(client, 1)
    assert logged.mean().max() <= 0.45 + 1e-6
    assert logged["A"].groupby(rows["region"][900:].to_numpy()).mean().min() >= 0.2 - 1e-6


def test_a_control_share_is_exact(strategy):
    client = new_client(strategy(features=["age"], control_share=0.15), status_quo="A")
    run(client, 2, y=GAINS)
    np.testing.assert_allclose(probabilities(client)["A"], 0.15)


@pytest.mark.parametrize("capacity", [{"B": 30}, {"B": 30, "C": 40, "D": 0, "E": 25}])
def test_capacity_is_never_passed(strategy, capacity):
    client = new_client(strategy(features=["age"], capacity=capacity), "ABCDE")
    rows = run(client, 3, 300, y=GAINS)
    counts = pd.crosstab(rows["trial_index"], rows["arm"]).reindex(columns=list(capacity))
    assert (counts.fillna(0) <= pd.Series(capacity)).all(axis=None)
    assert counts.loc[0, "B"] >= 25


@pytest.mark.parametrize("goal", ["policy", "best_arm"])
def test_a_barred_arm_has_probability_zero_and_is_never_advised(strategy, goal):
    if goal == "best_arm" and strategy.func is real_strategy:
        with pytest.raises(InputError, match="best_arm"):
            strategy(goal=goal)
        return
    client = new_client(strategy(eligible={"B": "x", "C": "x"}, goal=goal))
    rows = run(client, 2, y=by_arm(B=1))
    barred = (rows["x"] == 0).to_numpy()
    np.testing.assert_array_equal(probabilities(client)[barred], [[1, 0, 0]] * barred.sum())
    assert client.recommend(pd.DataFrame({"x": [0, 1]}))["arm"].tolist() == ["A", "B"]


def test_a_person_with_no_arm_is_named(strategy):
    client = new_client(strategy(eligible=dict.fromkeys("ABC", "x")))
    with pytest.raises(InputError, match=r"row 2 \(unit_id 2\)"):
        client.get_next_batch(people(0, 4).assign(x=[1, 1, 0, 1]))


def test_conflicting_limits_are_refused_before_any_trial(strategy):
    client = new_client(
        strategy(arms=ARMS, shares=[Share("C", least=0.4)]), constraints=["cost <= 0.05"]
    )
    with pytest.raises(InfeasibleLimits, match=r"cost <= 0.05 is 0.10") as error:
        client.get_next_batch(people(0, 1000))
    assert "share of C >= 0.4" in str(error.value)
    assert not client.experiment.trials


def revenue(rows, rng):
    return 10 - 3 * (rows["arm"] == "C") + rng.normal(size=len(rows))


def test_a_guardrail_pilots_then_protects_and_still_learns(strategy):
    constraints = ["revenue >= 0.98 * baseline"]
    client = new_client(strategy(features=["age"]), constraints=constraints, status_quo="A")
    rows = run(client, 4, 3000, y=by_arm(B=0.3, C=0.6), revenue=revenue)
    np.testing.assert_allclose(probabilities(client, 0)["A"], 0.8)
    assert client.get_plans()["unprotected_share"].tolist() == pytest.approx([0.2, 0, 0, 0])
    assert (rows["arm"].eq("C").groupby(rows["trial_index"]).mean()[1:] <= 0.2 / 3).all()
    assert client.get_best_parameterization()[0] == {"arm": "B"}
    assert client.recommend(people(9, 2000))["arm"].eq("C").mean() <= 0.2 / 3
    cards = leaves(client.compute_analyses(display=False))
    assert [card.subtitle for card in cards if isinstance(card, ErrorAnalysisCard)] == []


def test_a_guardrail_that_nothing_can_prove_does_not_starve_learning(strategy):
    client = new_client(strategy(), constraints=["z >= baseline"], status_quo="A")
    rows = run(
        client, 4, 500, y=GAINS, z=lambda rows, rng: 5.0 + rows.groupby("arm").cumcount() % 2
    )
    assert (rows["arm"].ne("A").groupby(rows["trial_index"]).mean() > 0.15).all()
    assert (client.get_plans()["unprotected_share"] > 0).all()


def test_the_objective_itself_can_have_a_floor(strategy):
    client = new_client(strategy(constraints=["y >= 0.8"]))
    rows = run(client, 3, 1500, y=by_arm(A=1, B=0.6, C=0.9))
    assert client.get_plans()["unprotected_share"].tolist() == [1, 0, 0]
    expected = rows["arm"].map({"A": 1, "B": 0.6, "C": 0.9}).groupby(rows["trial_index"]).mean()
    assert (expected[1:] > 0.8).all()


def test_protection_can_be_switched_off_in_the_run_but_not_in_the_advice(strategy):
    client = new_client(strategy(protect=False), constraints=["revenue >= 9.5"], status_quo="A")
    run(client, 2, 600, y=by_arm(B=0.5, C=1), revenue=revenue)
    assert probabilities(client, 0)["C"].mean() > 0.3
    assert client.get_plans()["unprotected_share"].tolist() == [1, 1]
    assert client.get_best_parameterization()[0] == {"arm": "B"}


def test_a_guardrail_that_every_arm_breaks_is_refused(strategy):
    client = new_client(strategy(), constraints=["revenue >= 12"])
    run(client, 1, 600, y=GAINS, revenue=revenue)
    with pytest.raises(InfeasibleLimits, match=r"nearest feasible bound for revenue >= 12 is 9\."):
        client.get_next_batch(people(1))


@pytest.mark.parametrize(
    ("constraint", "status_quo", "message"),
    [("z >= baseline - 5", "A", "misread"), ("z >= 0.9 * baseline", None, "needs a status quo")],
)
def test_baselines_that_ax_would_misread_are_refused(strategy, constraint, status_quo, message):
    with pytest.raises(InputError, match=message):
        client = new_client(strategy(), constraints=[constraint], status_quo=status_quo)
        client.get_next_batch(people(0))


def test_a_budget_that_shrinks_the_pilot_does_not_prolong_it(strategy):
    limits = ["cost <= 0.01", "z >= -3"]
    client = new_client(strategy(arms=ARMS), constraints=limits, status_quo="A")
    run(client, 2, 2000, y=GAINS, z=by_arm())
    first, second = client.get_plans()["unprotected_share"]
    assert 0.05 < first < 0.1 and second == 0


def test_a_price_list_with_other_headers_still_binds(strategy):
    arms = ARMS.set_axis(["Arm ", "COST"], axis=1)
    client = new_client(strategy(arms=arms), constraints=["cost <= 0.05"])
    assert spend(run(client, 1, y=GAINS)).item() <= 0.05
