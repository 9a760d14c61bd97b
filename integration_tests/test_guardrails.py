"""Guardrails hold when the model is wrong, and conflicts name every limit at fault."""

import numpy as np
import pandas as pd
import pytest
from ax.api.client import Client
from ax.core.data import Data

from ax_rho import (
    BatchClient,
    InfeasibleLimits,
    Share,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.comparison import replicate
from ax_rho.comparison.problems import Campaign
from ax_rho.data.people import PeopleReader
from ax_rho.decision.decision import decide
from integration_tests.helpers import by_arm, choice, new_client, people, probabilities, run

RELATIVE = ["z >= 0.95 * baseline"]


def threshold(rows):
    """B harms only the old, who also gain most from it. A straight line misses most of that."""
    return 10 - 6.0 * (rows["arm"] == "B") * (rows["age"] > 50)


def guarded(strategy, true_mean, batches=4, size=2000, constraints=RELATIVE):
    client = new_client(strategy, "AB", constraints=constraints, status_quo="A")
    metrics = {
        "y": lambda rows, rng: rng.normal((rows["arm"] == "B") * (rows["age"] - 38) / 20),
        "z": lambda rows, rng: rng.normal(true_mean(rows), 2),
    }
    return client, run(client, batches, size, **metrics)


def advised(client, units):
    return units.assign(arm=client.recommend(units)["arm"], trial_index=4)


def protected_means(client, rows, true_mean):
    means = true_mean(rows).groupby(rows["trial_index"]).mean()
    return means[(client.get_plans()["unprotected_share"] == 0).to_numpy()]


def test_a_plan_that_singles_out_the_harmed_is_held_back(strategy):
    client, rows = guarded(strategy(features=["age"], model="linear"), threshold)
    means = protected_means(client, rows, threshold)
    assert len(means) >= 2 and means.min() >= 9.5
    assert 9.5 <= threshold(advised(client, people(9, 2000))).mean() < 9.95


def test_later_parts_dask_and_a_reload_keep_it_too(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    strategy = top_two_strategy(coin=1, features=["age"], model="linear")
    client, _ = guarded(strategy, threshold, batches=3)
    client.store_rows_in(tmp_path / "rows")
    client.save_to_json_file(tmp_path / "e.json")
    other, units = BatchClient.load_from_json_file(tmp_path / "e.json"), people(3, 3000)
    pd.testing.assert_frame_equal(other.recommend(units), client.recommend(units))
    lazy = dd.from_pandas(units, npartitions=2)
    for table in other.recommend(lazy), other.get_next_batch(lazy):
        assert 9.5 <= threshold(units.assign(arm=table.compute()["arm"])).mean() < 9.98
    # The young come first, and leave the plan no hint of the harm.
    units = units.sort_values("age")
    parts = [client.get_next_batch(units[:1500], expected_units=3000)]
    parts += [client.add_units(units[start : start + 100]) for start in range(1500, 2000, 100)]
    parts.append(client.add_units(units[2000:]))
    assert threshold(units.assign(arm=pd.concat(parts)["arm"])).mean() >= 9.5


def test_a_breach_pulls_back_the_next_batch_and_the_advice(strategy):
    def true_mean(rows):
        return 10 - 2.0 * (rows["arm"] == "B") * (rows["trial_index"] > 0)

    client, rows = guarded(strategy(), true_mean)
    assert true_mean(rows).groupby(rows["trial_index"]).mean()[2:].min() >= 9.5
    assert true_mean(advised(client, people(9, 500))).mean() >= 9.5
    assert client.get_best_parameterization()[0] == {"arm": "A"}


def test_a_safe_better_arm_is_taken_up_by_steps():
    client = new_client(top_two_strategy(coin=1), "AB", constraints=RELATIVE, status_quo="A")
    rows = run(client, 4, 2000, y=by_arm(B=0.5), z=lambda rows, rng: rng.normal(10, 2, len(rows)))
    shares = rows["arm"].eq("B").groupby(rows["trial_index"]).mean()
    assert shares[0] == 0.2 and 0.3 < shares[1] <= 0.401 and shares[3] > 0.8
    assert client.get_plans()["unprotected_share"].tolist()[1:] == [0, 0, 0]
    assert client.get_best_parameterization()[0] == {"arm": "B"}


@pytest.mark.parametrize("swing", [0.0, 0.1])
def test_an_absolute_bound_leaves_room_for_the_drift_that_has_shown_and_no_more(swing):
    def true_mean(rows):
        return 10 + swing * (-1.0) ** rows["trial_index"] - 2.0 * (rows["arm"] == "B")

    client, rows = guarded(uniform_strategy(), true_mean, batches=6, constraints=["z >= 9"])
    means = protected_means(client, rows, true_mean)
    assert means[2:].min() >= 9 if swing else len(means) == 5 and 9 <= means.iloc[-1] < 9.12


def test_a_safe_arm_is_taken_up_while_the_level_is_in_doubt():
    def z(rows, rng):  # B looks the safer in the pilot, as it may by luck.
        lucky = (rows["arm"] == "B") * (rows["trial_index"] == 0)
        return 8 + 4 * (rows.groupby("arm").cumcount() % 2) + 0.15 * lucky

    client = new_client(top_two_strategy(coin=1), "AB", constraints=["z >= 9.5"], status_quo="A")
    rows = run(client, 4, 2000, y=by_arm(B=0.5), z=z)
    shares = rows["arm"].eq("B").groupby(rows["trial_index"]).mean()
    assert shares[1] <= 0.401 and shares[3] > 0.8
    assert client.get_best_parameterization()[0] == {"arm": "B"}


@pytest.mark.parametrize("option", ["eligible", "budget"])
def test_a_very_safe_arm_that_is_out_of_reach_does_not_cost_the_safe_mix(option):
    def true_mean(rows):
        return threshold(rows) + 80.0 * (rows["arm"] == "C")

    prices = pd.DataFrame({"arm": list("ABC"), "cost": [0, 0, 1]})
    limit = {"eligible": {"C": "x"}}
    if option == "budget":
        limit = {"arms": prices, "unit_costs": {"cost": "dear"}, "constraints": ["cost <= 1"]}
    strategy = uniform_strategy(features=["age"], model="linear", protect=False, **limit)
    client, rng = (
        new_client(strategy, constraints=RELATIVE, status_quo="A"),
        np.random.default_rng(0),
    )
    for number in range(2):
        units = people(number, 2000).assign(dear=1.0)
        units["arm"] = client.get_next_batch(units)["arm"]
        gain = (units["arm"] == "B") * (units["age"] - 38) / 20 - (units["arm"] == "C")
        outcomes = {"y": rng.normal(gain), "z": rng.normal(true_mean(units), 2)}
        client.attach_outcomes(units[["unit_id"]].assign(**outcomes))
    advice = advised(client, people(9, 1000).assign(x=0, dear=1e6))
    assert 9.5 <= true_mean(advice).mean() < 9.9


def test_a_guardrail_widens_a_control_share_no_further_than_it_must():
    client, rows = guarded(
        uniform_strategy(control_share=0.1), lambda r: 10 - 0.6 * (r["arm"] == "B")
    )
    assert client.get_plans()["unprotected_share"].iloc[-1] == 0
    assert 0.3 < rows["arm"][-2000:].eq("B").mean() < 0.5 / 0.6


def test_an_added_arm_is_unprotected_until_it_has_outcomes():
    client, _ = guarded(uniform_strategy(), lambda rows: 10 + 0 * rows["x"], batches=3)
    client.add_arms(pd.DataFrame({"arm": ["C"]}))
    given = client.get_next_batch(people(3, 2000))["arm"].value_counts(normalize=True)
    assert given["B"] > 0.3 and 0 < given["C"] <= 0.201
    assert client.get_plans()["unprotected_share"].iloc[-1] == pytest.approx(given["C"], abs=0.002)


def test_rates_from_a_loop_without_units_are_read_as_counts_of_events():
    def shares_after(n_units):
        client = new_client(uniform_strategy(), "AB", constraints=["z <= 0.004"], status_quo="A")
        experiment, strategy = client.experiment, uniform_strategy()
        for _ in range(2):
            ((plan,),) = strategy.gen(experiment)
            trial = experiment.new_batch_trial(plan).mark_running(no_runner_required=True)
            events = {"A": n_units // 1000, "B": n_units // 4000}
            rows = [
                (arm.name, metric, metric, rate, (rate * (1 - rate) / n_units) ** 0.5, n_units)
                for arm in trial.arms
                for metric, rate in (("y", 0.1), ("z", events[arm.parameters["arm"]] / n_units))
            ]
            columns = ["arm_name", "metric_name", "metric_signature", "mean", "sem", "n"]
            frame = pd.DataFrame(rows, columns=columns).assign(trial_index=trial.index)
            experiment.attach_data(Data(df=frame))
            trial.mark_completed()
        return plan.gen_metadata["unprotected_share"]

    assert shares_after(500) == pytest.approx(0.2)  # No event at all, and so a sem of 0.
    assert shares_after(40_000) == 0


def test_a_stock_client_is_protected_one_trial_at_a_time():
    client = Client(random_seed=0)
    client.configure_experiment([choice("arm", ["A", "B"])])
    client.configure_optimization(objective="y", outcome_constraints=["z <= 1"])
    client.set_generation_strategy(uniform_strategy())
    for _ in range(4):
        for index, arm in client.get_next_trials(2).items():
            harmful = arm["arm"] == "B"
            client.complete_trial(index, {"y": (1.0 * harmful, 0.01), "z": (3.0 * harmful, 0.01)})
    later = [client.get_next_trials(1) for _ in range(12)]
    assert np.mean([arm["arm"] == "B" for trial in later for arm in trial.values()]) <= 0.5


PRICES = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1, 1]})
CONFLICTS = {
    "control_share": (
        {"control_share": 0.7, "shares": [Share("B", least=0.5), Share("C", most=0.9)]},
        ["control_share = 0.7", "share of B >= 0.5"],
    ),
    "eligibility": (
        {"eligible": {"B": "x", "C": "always"}, "shares": [Share("B", least=0.8)]},
        ["eligible: B only where x", "share of B >= 0.8"],
    ),
    "pilot": (
        {"constraints": ["y >= 0.9 * baseline"], "shares": [Share("B", least=0.5)]},
        ["pilot_share = 0.2", "y >= 0.9 * baseline", "share of B >= 0.5"],
    ),
    "a barred arm": (
        {"capacity": {"B": 0, "C": 900}, "shares": [Share("B", least=0.1)]},
        ["capacity of B <= 0", "share of B >= 0.1"],
    ),
    "a barred status quo": (
        {"capacity": {"A": 0}, "control_share": 0.2},
        ["capacity of A <= 0", "control_share = 0.2"],
    ),
    "a budget": (
        {"constraints": ["cost <= 0.3"], "arms": PRICES, "control_share": 0.5},
        ["cost <= 0.3", "control_share = 0.5"],
    ),
    "three at once": (
        {"capacity": {"B": 100}, "eligible": {"C": "x"}, "shares": [Share("A", most=0.2)]},
        ["capacity of B <= 100", "eligible: C only where x", "share of A <= 0.2"],
    ),
}


@pytest.mark.parametrize(("options", "names"), CONFLICTS.values(), ids=CONFLICTS)
def test_a_conflict_names_every_limit_in_it_and_no_other(options, names):
    client = new_client(uniform_strategy(**options), status_quo="A")
    with pytest.raises(InfeasibleLimits) as error:
        client.get_next_batch(people(0, 1000).assign(always=True))
    assert [name for name in names if name not in str(error.value)] == []
    assert not any(name in str(error.value) for name in ("always", "C <= 0.9", "C <= 900"))


def test_many_limits_from_one_option_do_not_crowd_out_another():
    strategy = uniform_strategy(shares=[Share(least=0.04)], control_share=0.5)
    client = new_client(strategy, [f"a{i}" for i in range(20)], status_quo="a0")
    with pytest.raises(InfeasibleLimits, match=r"and 15 more from Share.*; control_share = 0.5"):
        client.get_next_batch(people(0))


def harms_from(batch):
    return lambda rows: 10 - 3.0 * (rows["arm"] == "B") * (rows["trial_index"] >= batch)


def reported(client, number, true_mean, size=2000):
    """A batch's rows with their outcomes, none of which is attached."""
    rows, rng = client.get_next_batch(people(number, size)), np.random.default_rng(number)
    return rows.assign(y=rng.normal(rows["arm"] == "B"), z=rng.normal(true_mean(rows)))


@pytest.mark.parametrize("constraint", ["z >= 0.95 * baseline", "z >= 9.5"])
@pytest.mark.parametrize("missing", [1, 600])
def test_outcomes_that_do_not_count_yet_raise_an_alarm(constraint, missing):
    client, _ = guarded(top_two_strategy(coin=1), harms_from(3), 3, constraints=[constraint])
    rows = reported(client, 3, harms_from(3))
    client.attach_outcomes(rows.assign(z=rows["z"].mask(rows.index < missing)))
    assert harms_from(3)(client.get_next_batch(people(4, 2000))).mean() >= 9.5
    assert client.get_best_parameterization()[0] == {"arm": "A"}


def test_events_that_arrive_before_their_zeros_raise_no_alarm():
    client = new_client(uniform_strategy(), "AB", constraints=["z <= 0.05"], status_quo="A")
    run(client, 2, 2000, y=by_arm(), z=lambda rows, rng: rng.random(len(rows)) < 0.02)
    client.attach_outcomes(client.get_next_batch(people(2, 2000))[:40].assign(z=1.0))
    assert client.get_next_batch(people(3, 2000))["arm"].eq("B").mean() == 0.5
    assert client.get_plans()["unprotected_share"].iloc[-1] == 0


def test_stale_evidence_protects_nothing():
    client, _ = guarded(uniform_strategy(), harms_from(9), batches=2)
    for number in range(2, 5):
        client.attach_outcomes(reported(client, number, harms_from(9)).drop(columns="z"))
    assert client.get_plans()["unprotected_share"].tolist() == pytest.approx([0.2, 0, 0, 0, 0.2])


@pytest.mark.parametrize("features", [[], ["age"]])
def test_on_evidence_explores_fully_until_a_batch_is_shown_to_break_the_bound(features):
    strategy = uniform_strategy(protect="on_evidence", features=features)
    client, rows = guarded(strategy, harms_from(2))
    shares = rows["arm"].eq("B").groupby(rows["trial_index"]).mean()
    assert shares[:3].tolist() == [0.5] * 3 and 0 < shares[3] < 0.5 / 3
    assert client.get_best_parameterization()[0] == {"arm": "A"}


def test_on_evidence_is_alarmed_by_a_first_batch_that_is_still_waiting():
    strategy = uniform_strategy(protect="on_evidence")
    client = new_client(strategy, "ABC", constraints=RELATIVE, status_quo="A")
    client.attach_outcomes(reported(client, 0, harms_from(0))[1:])
    given = client.get_next_batch(people(1, 2000))["arm"].value_counts(normalize=True)
    assert given.to_dict() == {"A": 0.5, "C": 0.5}


def test_a_floor_that_the_status_quo_breaks_is_kept_by_a_mix():
    def true_mean(rows):
        return 10 + 1.0 * (rows["arm"] == "B")

    strategy = top_two_strategy(features=["age"])
    client, rows = guarded(strategy, true_mean, 3, constraints=["z >= 1.07 * baseline"])
    assert protected_means(client, rows, true_mean).min() >= 10.7
    assert 10.7 <= true_mean(advised(client, people(9, 2000))).mean() < 10.95


@pytest.mark.parametrize("how", ["open", "sticky", "dask"])
def test_every_protected_draw_is_balanced_on_its_guardrail(how, tmp_path):
    """Drawn independently, the harm's total would miss its mean by 3 * sqrt(n p (1 - p)), or 20."""

    def true_mean(rows):
        return 10 - 3.0 * rows["x"] * (rows["arm"] == "B")

    strategy = uniform_strategy(features=["x"], sticky=how == "sticky")
    client, _ = guarded(strategy, true_mean, batches=2)
    client.store_rows_in(tmp_path)
    units = pd.concat(
        [people(1, 2000)[: 10 * (how == "sticky")], people(2, 1200)], ignore_index=True
    )
    if how == "dask":
        client.get_next_batch(pytest.importorskip("dask.dataframe").from_pandas(units, 2))
    else:
        client.get_next_batch(units[:600], expected_units=len(units))
        client.add_units(units[600:])
    logged = client.get_assignments(2).set_index("unit_id")["arm"]
    chance = probabilities(client, 2)["B"]
    logged, chance = (t.compute() if hasattr(t, "compute") else t for t in (logged, chance))
    harmed = units.set_index("unit_id")["x"][logged.index].to_numpy() * (logged.index >= 2 * 10**7)
    assert client.get_plans()["unprotected_share"].iloc[-1] == 0
    assert abs(harmed @ (logged.eq("B").to_numpy() - chance.to_numpy())) < 4


def test_like_arms_vouch_for_an_untried_one():
    doses = [choice("dose", list(range(21)), ordered=True)]
    table = pd.DataFrame({"dose": [dose for dose in range(21) if dose not in (3, 17)]})
    client = BatchClient(random_seed=0)
    client.configure_experiment(doses)
    client.set_status_quo({"dose": 0})
    client.configure_optimization("y", RELATIVE)
    client.set_generation_strategy(uniform_strategy(arms=table, protect=False))
    outcomes = {"y": lambda rows, rng: rng.normal(0.1 * rows["dose"])}
    run(client, 1, 8000, z=lambda rows, rng: rng.normal(10 - rows["dose"] ** 2 / 200), **outcomes)
    client.set_generation_strategy(uniform_strategy(arms=pd.DataFrame({"dose": [0, 3, 17]})))
    assert client.get_best_parameterization()[0] == {"dose": 3}


def test_a_plain_mix_is_advised_where_telling_people_apart_would_only_widen_the_bound():
    client = new_client(
        uniform_strategy(features=["age"], protect=False),
        "AB",
        constraints=["z <= 0.015"],
        status_quo="A",
    )

    def events(rows, rng):
        return rng.random(len(rows)) < 0.005 + 0.045 * (rows["arm"] == "B")

    run(client, 1, 8000, y=by_arm(B=1), z=events)
    units = people(9, 4000)
    given = client.recommend(units)["arm"].eq("B")
    assert 0.1 < given.mean() < 0.01 / 0.045 and abs(given.corr(units["age"])) < 0.1
    crowd = PeopleReader.of(snapshot := snapshot_of(client.experiment)).read(units)
    with pytest.warns(UserWarning, match="recommend splits people who are alike at random"):
        rule = decide(snapshot).rule(crowd)
    assert 0.05 < rule.choose(crowd).double().mean() < given.mean()


def test_a_bound_is_as_tight_as_a_plain_test_and_breaks_as_seldom():
    """Only 30% of the people can have B. The margin of a plain 99% bound leaves 24.9% on it."""
    shares = []
    for seed in range(40):
        client = new_client(
            uniform_strategy(protect=False),
            "AB",
            constraints=["z >= 0.97 * baseline"],
            status_quo="A",
            seed=seed,
        )
        run(client, 1, 500, seed, y=by_arm(B=1), z=by_arm(A=10, B=9))
        shares.append(client.recommend(people(9, 2000))["arm"].eq("B").mean())
    # One run's share has an sd of 1.8%. Three of 40 pass the bound less than once in 100 times.
    assert np.mean(shares) == pytest.approx(0.249, abs=0.01) and sum(np.array(shares) > 0.3) < 3


def test_a_harm_that_curves_with_a_feature_is_bounded_for_whole_clusters():
    def true_mean(rows):
        return 10 - 3.0 * (rows["arm"] == "B") * (abs(rows["age"] - 40) > 10)

    def households(number):
        return people(number, 3000).assign(home=lambda rows: rows["unit_id"] // 6)

    strategy = uniform_strategy(features=["age"], cluster="home", protect=False)
    client, rng = (
        new_client(strategy, "AB", constraints=RELATIVE, status_quo="A"),
        np.random.default_rng(0),
    )
    rows = (units := households(0)).assign(arm=client.get_next_batch(units)["arm"])
    outcomes = {"y": rng.normal(rows["arm"] == "B"), "z": rng.normal(true_mean(rows), 0.5)}
    client.attach_outcomes(rows[["unit_id"]].assign(**outcomes))
    assert 9.5 <= true_mean(advised(client, households(9))).mean() < 9.7


@pytest.mark.parametrize("late", [False, True])
def test_a_campaign_is_protected_and_reaches_its_best_mailer(late):
    """The third mailer is clearly the best for its cost, and the fourth draws complaints."""
    arms = {"responses": (0.3, 0.3, 0.45, 0.46), "complaints": (0.004, 0.004, 0.005, 0.08)}
    problem = Campaign(**arms, costs=(0, 0.3, 0.4, 0.4), late=late, batches=4, batch_size=4000)
    played = replicate(problem, rho_strategy(batches=4, **problem.options))
    protected = (played.client.get_plans()["unprotected_share"] == 0).to_numpy()
    assert protected[-1] and not played.batches["broken"][protected].any()
    best = 0.3 + 0.15 * 0.25 / 0.4
    assert not played.recommendation["broken"] and played.recommendation["outcome"] > best - 0.002
