from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch

from ax_rho import InputError, real_strategy, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.data.blocks import Logged
from ax_rho.inference.tests.logs import estimate_arms, level_for, tensor
from integration_tests.helpers import by_arm, new_client, outcomes_for, people, run

FEATURES = ["x", "age", "region"]
HILLSTROM = Path(__file__).parents[4] / "shared" / "data" / "hillstrom.csv.gz"


def with_age(**means):
    return lambda rows, rng: by_arm(**means)(rows, rng) + rows["age"] / 5


def holds(table, truth, low="ci_low", high="ci_high"):
    return ((table[low] <= truth) & (truth <= table[high])).all()


@pytest.mark.parametrize(("batches", "tolerance"), [(1, 1e-8), (4, 0.25)])
def test_a_uniform_experiment_matches_a_regression(batches, tolerance):
    client = new_client(uniform_strategy(features=FEATURES), status_quo="A")
    run(client, batches, 2400 // batches, y=with_age(B=0.2, C=0.5))
    formula = "y ~ arm + x + age + region + C(trial_index)"
    regression = smf.ols(formula, client.get_log()).fit(cov_type="HC2")
    names = ["arm[T.B]", "arm[T.C]"]
    table = client.estimate_effects().set_index("arm").loc[["B", "C"]]
    errors = regression.bse[names].to_numpy()
    assert (abs(table["difference"] - regression.params[names].values) < tolerance * errors).all()
    widths = table["difference_high"] - table["difference_low"]
    np.testing.assert_allclose(widths, 2 * 1.96 * errors, rtol=0.02)


def test_six_rows_give_plain_means_and_say_that_they_are_too_few():
    client = new_client(uniform_strategy(), "AB")
    batch = client.get_next_batch(people(0, 6)).sort_values("arm")
    client.attach_outcomes(batch[["unit_id"]].assign(y=[1, 2, 6, 4, 5, 9]))
    table = client.estimate_effects()
    np.testing.assert_allclose(table[["mean", "difference"]], [[3, 0], [6, 3]])
    assert table["ci_low"].isna().all()
    assert set(table["status"]) == {"too rarely given"}
    with pytest.raises(InputError, match="no winner"):
        client.estimate_winner()


@pytest.mark.skipif(not HILLSTROM.exists(), reason="the Hillstrom data is not beside the checkout")
def test_hillstrom_visit_rates():
    rows = pd.read_csv(HILLSTROM).rename_axis("unit_id").reset_index()
    arms = ["No E-Mail", "Womens E-Mail", "Mens E-Mail"]
    client = new_client(uniform_strategy(features=["recency", "channel"]), arms, objective="visit")
    batch = client.get_next_batch(rows)
    # A customer's outcome is known only where our draw agrees with the trial's.
    client.attach_outcomes(rows.loc[batch["arm"] == rows["segment"], ["unit_id", "visit"]])
    client.close_batch(missing="unknown")
    assert holds(client.estimate_effects().set_index("arm").loc[arms], [0.106, 0.151, 0.183])

    thirds = torch.full((len(rows), 3), 1 / 3, dtype=torch.float64)
    given = torch.tensor(rows["segment"].map(arms.index).to_numpy())
    whole_trial = Logged(given, thirds, tensor(rows["visit"].tolist()), 0 * thirds)
    assert estimate_arms([whole_trial]).value[:3].numpy().round(3).tolist() == [0.106, 0.151, 0.183]


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy, real_strategy])
def test_a_rise_in_an_uneven_batch_leaves_differences_alone(strategy):
    tables = []
    for rise in (0, 5):
        client = new_client(strategy(batches=3, features=["x"]), status_quo="A")
        run(client, 2, 400, y=by_arm(B=0.3, C=0.6))
        run(client, [2], 400, y=by_arm(A=rise, B=rise + 0.3, C=rise + 0.6))
        tables.append(client.estimate_effects().set_index("arm").sort_index())
    np.testing.assert_allclose(tables[0]["difference"], tables[1]["difference"], atol=1e-9)
    assert holds(tables[1], np.array([0, 0.3, 0.6]) + 5 / 3)


@pytest.fixture(scope="module")
def client():
    client = new_client(top_two_strategy(features=["x", "age"]), objective="-y", status_quo="C")
    client.configure_tracking_metrics(["z"])
    for number in range(3):
        units = people(number, 600)
        batch = client.get_next_batch(units, keep=["region"])
        metrics = {
            "y": lambda rows, rng: by_arm(A=-1)(rows, rng) + (rows["arm"] == "B") * rows["x"],
            "z": lambda rows, rng: rng.random(len(rows)) < 0.3,
        }
        client.attach_outcomes(outcomes_for(units, batch, **metrics))
    return client


def test_effects_by_group_and_from_a_chosen_arm(client):
    table = client.estimate_effects(metrics=["y"], by="x", reference="B", level=level_for(10))
    table = table.sort_values(["x", "arm"])
    assert table["x"].tolist() == list("000111")
    assert holds(table, [-1, 0, 0, -1, 1, 0])
    assert holds(table, [-1, 0, 0, -2, 0, -1], "difference_low", "difference_high")
    regions = client.estimate_effects(by="region")
    assert regions.groupby("metric_name")["n_units"].sum().tolist() == [1800, 1800]


def test_the_always_valid_form_is_wider_and_a_minimised_winner_is_lowest(client):
    plain, always = client.estimate_effects(), client.estimate_effects(always_valid=True)
    ratio = (always["ci_high"] - always["ci_low"]) / (plain["ci_high"] - plain["ci_low"])
    assert ratio.between(1.4, 1.8).all()
    winner = client.estimate_winner(level=level_for(1))
    assert winner["arm"] == "A"
    assert winner["difference_low"] < -1 < winner["difference_high"] < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "town"}, "not 'town'.*keep="),
        ({"metrics": ["w"]}, "'w' has no unit outcomes"),
        ({"reference": "D"}, "No arm matches 'D'"),
        ({"level": 95}, "level is 95"),
    ],
)
def test_bad_options_are_named(client, options, message):
    with pytest.raises(InputError, match=message):
        client.estimate_effects(**options)


def test_a_group_may_be_named_like_a_column_of_the_result():
    client = new_client(uniform_strategy())
    batch = client.get_next_batch(people(0).rename(columns={"region": "status"}), keep=["status"])
    client.attach_outcomes(batch[["unit_id"]].assign(y=7.5))
    table = client.estimate_effects(by="status")
    assert set(table["status_group"]) == {"north", "south", "west"}
    np.testing.assert_allclose(table[["ci_low", "ci_high"]], 7.5)


def test_there_are_no_effects_before_an_outcome():
    client = new_client(uniform_strategy())
    client.get_next_batch(people(0))
    with pytest.raises(InputError, match="nothing to estimate"):
        client.estimate_effects()


def test_old_rows_without_propensities_are_left_out_and_counted():
    history = pd.DataFrame({"arm": list("AB") * 250, "y": [50.0, 0.0] * 250})
    client = new_client(uniform_strategy(history=history), "AB")
    run(client, 2, 300, y=by_arm(B=1))
    table = client.estimate_effects(level=0.99)
    assert holds(table, [0, 1])
    assert set(table["note"]) == {"500 rows given as history or as arms' means are left out."}


def test_an_arm_barred_to_some_is_estimated_only_where_it_is_open():
    client = new_client(uniform_strategy(eligible={"C": "x"}))
    run(client, 2, 400, y=by_arm(C=1))
    table = client.estimate_effects()
    assert set(table["status"]) == {"ok"}
    assert (table["population"] == "all units").tolist() == [True, True, False]
    groups = client.estimate_effects(by="x")
    assert groups["status"].tolist() == ["ok", "ok", "never given", "ok", "ok", "ok"]


def test_a_scalarised_objective_with_a_known_cost_gets_its_own_rows():
    prices = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 2.0]})
    client = new_client(uniform_strategy(arms=prices), objective="y - 2*cost")
    run(client, 2, y=by_arm(B=3))
    means = client.estimate_effects().pivot(index="arm", columns="metric_name", values="mean")
    np.testing.assert_allclose(means["y - 2*cost"], means["y"] - [0, 2, 4])


def test_abandoned_trials_and_arms_leave_the_estimates():
    client = new_client(uniform_strategy())
    run(client, 1, 300, y=by_arm())
    for number in (1, 2):
        batch = client.get_next_batch(people(number, 300)).iloc[1:]
        client.attach_outcomes(batch[["unit_id"]].assign(y=1000.0 * (batch["arm"] == "C")))
    client.mark_trial_abandoned(1)
    client.experiment.trials[2].mark_arm_abandoned("0_2")
    table = client.estimate_effects()
    assert table["n_units"].iloc[2] == 100
    assert table["mean"].abs().max() < 1


@pytest.mark.parametrize("related", ["home", "unit_id"])
def test_copies_of_an_outcome_in_a_cluster_or_a_person_add_no_precision(related):
    rng = np.random.default_rng(0)
    value = rng.normal(size=300)
    client = new_client(uniform_strategy(**{"cluster": "home"} if related == "home" else {}), "A")
    units = pd.DataFrame({"unit_id": range(1200), "home": np.arange(1200) % 300})
    for batch in [units] if related == "home" else [units[:300]] * 4:
        index = client.get_next_batch(batch)["trial_index"]
        client.attach_outcomes(batch[["unit_id"]].assign(y=value[batch["home"]], trial_index=index))
    row = client.estimate_effects().iloc[0]
    assert row["ci_high"] - row["ci_low"] == pytest.approx(3.92 * value.std() / 300**0.5, rel=0.02)
