"""People and clusters who return keep their first arm."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from ax_rho import BatchClient, InfeasibleLimits, Share, rho_strategy, uniform_strategy
from ax_rho.batch.partitioned import table as dask_tables
from integration_tests.helpers import by_arm, new_client, people, probabilities, run

PRICES = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 1.0]})
EVERYONE = people(0, 600).assign(home=lambda t: t["unit_id"] // 3, ok=True)


def arms_of(client, units, **options):
    return client.get_next_batch(units, **options)["arm"]


def test_those_who_return_keep_their_arm_and_its_propensity_after_a_reload(strategy, tmp_path):
    client = new_client(strategy(features=["age"], sticky=True))
    run(client, [1], y=by_arm(B=0.5))
    first = client.get_next_batch(EVERYONE[:400])
    client.attach_outcomes(first.assign(y=5.0 * (first["arm"] == "C")))
    client.save_to_json_file(tmp_path / "e.json")
    client = BatchClient.load_from_json_file(tmp_path / "e.json")
    second = pd.concat(
        [
            client.get_next_batch(EVERYONE[200:201], expected_units=400),
            client.add_units(EVERYONE[201:].astype({"unit_id": str})),
        ]
    )
    columns = ["arm", "propensity"]
    pd.testing.assert_frame_equal(second[columns][:200], first[columns][200:])
    assert client.get_plans()[["n_returning", "n_moved"]].iloc[-1].tolist() == [200, 0]


@pytest.mark.parametrize("spread", [False, True])
def test_a_new_member_gets_the_arm_of_the_household(spread, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_tables, "ROWS_IN_A_PART", 100)
    client = new_client(uniform_strategy(cluster="home", sticky=True))
    client.store_rows_in(tmp_path)
    arms = []
    for units in (EVERYONE[::3], EVERYONE[EVERYONE.index % 3 > 0]):
        arm = arms_of(client, dd.from_pandas(units, npartitions=2) if spread else units)
        arms.append(arm.compute() if spread else arm)
    by_home = pd.concat(arms).groupby(EVERYONE["home"])
    assert by_home.nunique().max() == 1 and by_home.first().nunique() == 3
    assert client.get_plans()["n_returning"].tolist() == [0, 400]


def test_the_barred_and_those_on_a_retired_arm_are_moved_and_counted():
    client = new_client(uniform_strategy(sticky=True, eligible={"B": "ok"}), "ABCD")
    first = arms_of(client, EVERYONE)
    barred = EVERYONE.assign(ok=EVERYONE.index % 2 == 0)
    second, third = arms_of(client, barred), arms_of(client, barred)
    moved = (first == "B") & ~barred["ok"]
    assert ((second != first) == moved).all() and third.equals(second)
    client.retire_arms("C")
    fourth = arms_of(client, EVERYONE)
    assert ((fourth != first) == (first == "C")).all()
    assert client.get_plans()["n_moved"].tolist() == [0, moved.sum(), moved.sum(), 150]
    np.testing.assert_allclose(probabilities(client, 3)[list("ABD")], 1 / 3)


def test_a_failed_batch_was_treated_and_an_abandoned_one_was_not():
    for verb, keeps in [("mark_trial_failed", True), ("mark_trial_abandoned", False)]:
        client = new_client(uniform_strategy(sticky=True))
        first = arms_of(client, EVERYONE)
        getattr(client, verb)(0)
        assert arms_of(client, EVERYONE).equals(first) == keeps


def test_new_people_get_what_the_returning_leave_of_each_limit(strategy):
    options = {"arms": PRICES, "sticky": True, "shares": [Share("C", most=0.15)]}
    client = new_client(strategy(**options), constraints=["cost <= 0.3"])
    first = arms_of(client, EVERYONE)
    treated = EVERYONE[first != "A"][:100]
    second = arms_of(client, pd.concat([treated, people(1, 400)], ignore_index=True))
    assert second[:100].tolist() == first[treated.index].tolist()
    assert 140 <= (second != "A").sum() <= 150 and (second == "C").sum() <= 77
    with pytest.raises(InfeasibleLimits, match=r"100 of these units .* sticky"):
        client.get_next_batch(treated)


def test_returning_people_may_run_ahead_of_a_total_budgets_pace():
    client = new_client(
        uniform_strategy(batches=4, arms=PRICES, sticky=True, total_budget={"cost": 400})
    )
    first = arms_of(client, EVERYONE)
    treated = EVERYONE[first != "A"]
    client.set_generation_strategy(
        uniform_strategy(batches=9, arms=PRICES, sticky=True, total_budget={"cost": 400})
    )
    assert arms_of(client, treated).equals(first[treated.index])


def test_rho_gives_new_people_the_arm_that_the_returning_cannot_try():
    def share_of_new_arm(returning):
        client = new_client(rho_strategy(batches=2, sticky=True), "AB")
        run(client, 1, 40, y=by_arm())
        client.add_arms(pd.DataFrame({"arm": ["C"]}))
        client.get_next_batch(pd.concat([people(0 if returning else 2, 40), people(1, 20)]))
        return probabilities(client, 1)["C"][40:].mean()

    assert share_of_new_arm(returning=True) > share_of_new_arm(returning=False) + 0.1


def test_redraws_match_the_logged_probabilities():
    """Over seeds, for each person: with a budget, newcomers, and people moved off an arm."""
    given, logged = [], []
    for seed in range(60):
        strategy = uniform_strategy(sticky=True, arms=PRICES, eligible={"B": "ok"})
        client = new_client(strategy, constraints=["cost <= 0.5"], seed=seed)
        client.get_next_batch(EVERYONE[:30])
        arm = arms_of(client, EVERYONE[:90].assign(ok=np.arange(90) % 2 == 0))
        given.append(arm.to_numpy()[:, None] == np.array(list("ABC")))
        logged.append(probabilities(client, 1).to_numpy())
    given, logged = np.array(given), np.array(logged)
    sd = np.sqrt((logged * (1 - logged)).sum(0))
    z = (given - logged).sum(0)[sd > 0] / sd[sd > 0]
    assert not given[logged == 0].any() and np.abs(z).max() < 4 and 0.8 < z.std() < 1.2


def test_a_sticky_clusters_later_rows_add_little_to_the_model():
    def sem(returning):
        client = new_client(uniform_strategy(cluster="home", sticky=True), "AB")
        level = np.random.default_rng(0).normal(size=200)
        for number in range(4):
            home = np.arange(200) % 50 + (0 if returning else 50 * number)
            batch = client.get_next_batch(people(number).assign(home=home))
            client.attach_outcomes(batch.assign(y=level[home] + 0.1 * np.sin(batch["unit_id"])))
        means = client.get_model().posterior(client.get_model().inputs(pd.DataFrame(index=[0])))
        return float(means.variance.max()) ** 0.5

    assert sem(returning=True) > 1.5 * sem(returning=False)
