"""Outcomes as they really arrive, and changes in mid-run."""

import io
from functools import partial

import numpy as np
import pandas as pd
import pytest
from ax.exceptions.core import DataRequiredError

from ax_rho import BatchPolicy, InputError, Share, rho_strategy
from integration_tests.helpers import by_arm, new_client, outcomes_for, people, probabilities, run


def started(strategy, batches=1, units=people, **options):
    client = new_client(strategy(features=["age"]), **options)
    client.configure_tracking_metrics(["z"])
    tables = []
    for number in range(batches):
        batch = client.get_next_batch(units(number))
        tables.append(outcomes_for(units(number), batch, y=by_arm(B=0.4), z=by_arm()))
    return client, pd.concat(tables, ignore_index=True)


def means(client):
    return np.array([p["y"] for p in client.predict([{"arm": arm} for arm in "ABC"])])


def test_any_order_of_uploads_equals_one_clean_upload(strategy):
    (clean, outcomes), (messy, _) = (started(strategy, 2, objective="y + z") for _ in range(2))
    clean.attach_outcomes(outcomes)
    shuffled = outcomes.sample(frac=1, random_state=0)
    messy.attach_outcomes(shuffled[:150][["unit_id", "z"]])
    messy.attach_outcomes(shuffled[100:].assign(y=shuffled["y"].where(shuffled["y"] > 0)))
    with pytest.raises(DataRequiredError, match="Trial 0 is waiting"):
        messy.recommend(people(5, 3))
    assert not any(trial.status.is_completed for trial in messy.experiment.trials.values())
    for _ in range(2):
        messy.attach_outcomes(pd.read_csv(io.StringIO(shuffled.to_csv())))
    assert all(trial.status.is_completed for trial in messy.experiment.trials.values())
    pd.testing.assert_frame_equal(messy.summarize(), clean.summarize())
    pd.testing.assert_frame_equal(messy.get_next_batch(people(2)), clean.get_next_batch(people(2)))


def test_a_conflicting_repeat_needs_to_be_called_a_correction(strategy):
    (client, outcomes), (reference, _) = started(strategy), started(strategy)
    fixed = outcomes.assign(y=outcomes["y"].where(outcomes.index != 7, 9.0))
    client.attach_outcomes(outcomes)
    before = means(client)
    with pytest.raises(InputError, match=r"Unit 7 already has y .* correct=True"):
        client.attach_outcomes(fixed)
    np.testing.assert_array_equal(means(client), before)
    client.attach_outcomes(fixed, correct=True)
    reference.attach_outcomes(fixed)
    np.testing.assert_allclose(means(client), means(reference))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.drop(columns=["y", "z"]), r"no column for any of the metrics \['y', 'z'\]"),
        (lambda t: t.assign(unit_id=t["unit_id"] + 1), "200 in row 199, which is not in any batch"),
        (lambda t: t.assign(trial_index=3), "not in trial 3"),
        (lambda t: pd.concat([t, t[5:6]]), "5 in row 5 again"),
        (lambda t: t.assign(y=t["y"].where(t.index != 9, -np.inf)), "'y' has -inf in row 9"),
        (lambda t: t.assign(y="1,5"), "'y' has '1,5' in row 0"),
    ],
)
def test_bad_outcomes_are_named_and_change_nothing(spoil, message):
    client, outcomes = started(lambda **options: rho_strategy(batches=2, **options))
    before = client._to_json_snapshot()
    with pytest.raises(InputError, match=message):
        client.attach_outcomes(spoil(outcomes))
    assert client._to_json_snapshot() == before


def test_closing_a_batch_needs_the_meaning_of_missing(strategy):
    results = {}
    for meaning in ("zero", "unknown"):
        client, outcomes = started(strategy)
        client.attach_outcomes(outcomes[:50].assign(y=1.0))
        with pytest.raises(InputError, match="150 units of trial 0 have no 'y'"):
            client.close_batch()
        client.close_batch(missing=meaning)
        assert client.experiment.trials[0].status.is_completed
        data = client.experiment.lookup_data().df.query("metric_name == 'y'")
        results[meaning] = data["n"].sum(), np.average(data["mean"], weights=data["n"])
    assert results == {"zero": (200, pytest.approx(0.25)), "unknown": (50, pytest.approx(1))}


def test_late_rows_go_to_their_own_batch_and_missing_is_not_zero(strategy):
    client, outcomes = started(partial(strategy, outcomes_arrive_at_random=True))
    outcomes["y"] += 10
    client.attach_outcomes(outcomes[:80])
    client.get_next_batch(people(1))
    assert means(client)[:, 0].min() > 9
    client.attach_outcomes(outcomes[80:])
    data = client.experiment.lookup_data().df.query("metric_name == 'y'")
    assert data.groupby("trial_index")["n"].sum().to_dict() == {0: 200}


def test_rho_counts_pending_units_as_information_on_its_way():
    def share_of_a(pending):
        client = new_client(rho_strategy(batches=2, outcomes_arrive_at_random=True), "AB")
        batch = client.get_next_batch(people(0, 600))
        rank = batch.groupby("arm").cumcount()
        client.attach_outcomes(batch[(rank < 20) | (batch["arm"] == "B")].assign(y=rank % 2))
        if not pending:
            client.close_batch(missing="unknown")
        client.get_next_batch(people(1))
        return probabilities(client, 1)["A"].mean()

    assert share_of_a(pending=True) == pytest.approx(0.5, abs=0.1)
    assert share_of_a(pending=False) > 0.65


@pytest.mark.parametrize("read_as", [int, float, str])
@pytest.mark.parametrize("given_as", [int, str])
def test_ids_match_as_numbers_or_as_text(strategy, given_as, read_as):
    client, outcomes = started(strategy, units=lambda n: people(n).astype({"unit_id": given_as}))
    client.attach_outcomes(outcomes.astype({"unit_id": read_as}))
    assert client.experiment.trials[0].status.is_completed


def test_mangled_ids_name_the_cause(strategy):
    def padded(number):
        return people(number).assign(unit_id=lambda t: t["unit_id"].map("{:05}".format))

    client, outcomes = started(strategy, units=padded)
    with pytest.raises(InputError, match="Leading zeros"):
        client.attach_outcomes(outcomes.astype({"unit_id": int}))
    with pytest.raises(InputError, match="too long for a float"):
        client.attach_outcomes(outcomes.assign(unit_id=1e17))


def test_a_repeated_person_needs_a_trial_index_and_counts_for_less(strategy):
    def sem(repeat):
        client = new_client(strategy(floor=1.0), "AB")
        for number in range(5):
            batch = client.get_next_batch(people(0 if repeat else number))
            outcomes = batch.assign(y=np.random.default_rng(0).normal(size=200))
            if repeat and number:
                with pytest.raises(InputError, match="more than one batch"):
                    client.attach_outcomes(outcomes.drop(columns="trial_index"))
            client.attach_outcomes(outcomes)
        assert client.experiment.lookup_data().df["n"].sum() == 1000
        return client.predict([{"arm": "A"}])[0]["y"][1]

    assert sem(repeat=True) > 1.3 * sem(repeat=False)


def test_clusters_share_an_arm_and_count_as_they_should(strategy):
    client = new_client(strategy(features=["age"], cluster="store"), "AB")
    units = people(0, 2000).assign(store=lambda t: t["unit_id"] % 40)
    batch = client.get_next_batch(units)
    assert (batch.groupby(units["store"])["arm"].nunique() == 1).all()
    store_effect = np.random.default_rng(0).normal(size=40)
    client.attach_outcomes(batch.assign(y=store_effect[units["store"]]))
    assert 40**-0.5 * 0.7 < client.predict([{"arm": "A"}])[0]["y"][1] < 20**-0.5 * 1.3


def test_arms_are_added_and_retired(strategy):
    client = new_client(strategy(features=["age"]))
    run(client, 2, y=by_arm(A=1))
    logged = probabilities(client)
    client.add_arms(pd.DataFrame({"arm": ["D"]}))
    client.retire_arms("A")
    run(client, [2], y=by_arm(A=1))
    new = probabilities(client, 2)
    assert (new["A"] == 0).all() and (new[["B", "C", "D"]] > 0).all(axis=None)
    pd.testing.assert_frame_equal(probabilities(client).loc[[0, 1], list("ABC")], logged)
    assert "A" not in set(client.recommend(people(9))["arm"])
    assert client.get_best_parameterization()[0] != {"arm": "A"}


@pytest.mark.parametrize("verb", ["mark_trial_failed", "mark_trial_abandoned"])
def test_a_failed_batch_leaves_the_model_and_the_horizon(strategy, verb):
    client = new_client(strategy(batches=2))
    run(client, 1, y=by_arm(B=1))
    before = means(client)
    batch = client.get_next_batch(people(1))
    client.attach_outcomes(batch[1:].assign(y=batch["arm"].eq("B") * -50.0))
    getattr(client, verb)(1)
    np.testing.assert_allclose(means(client), before)
    assert client.get_next_batch(people(2))["trial_index"].iloc[0] == 2


def test_an_abandoned_arm_leaves_the_model(strategy):
    client = new_client(strategy())
    run(client, 1, y=by_arm(A=50))
    assert means(client)[0, 0] > 40
    client.experiment.trials[0].mark_arm_abandoned("0_0")
    assert abs(means(client)[0, 0]) < 1
    assert "A" not in set(client.get_next_batch(people(1))["arm"])


def test_units_in_pieces_keep_the_policy_and_the_budget(strategy):
    arms = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 3.0]})
    client = new_client(strategy(features=["age"], arms=arms), constraints=["cost <= 0.5"])
    run(client, 1, y=by_arm(B=0.5, C=0.6))
    units = people(1, 700)
    pieces = [client.get_next_batch(units[:100], expected_units=700)]
    client.attach_outcomes(pieces[0].assign(y=0.0))
    for start, stop in [(100, 101), (101, 102), (102, 110), (110, 700)]:
        pieces.append(client.add_units(units[start:stop]))
    batch = pd.concat(pieces)
    spent = batch["arm"].map(arms.set_index("arm")["cost"]).cumsum()
    assert all(spent[stop - 1] <= 0.5 * stop for stop in (100, 101, 102, 110, 700))
    assert spent.iloc[-1] > 0.45 * 700
    pd.testing.assert_frame_equal(client.get_assignments(1), batch)
    with pytest.raises(InputError, match="already in the batch"):
        client.add_units(units[105:106])


def test_an_exported_policy_gives_the_logged_probabilities(strategy, tmp_path):
    arms = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 3.0]})
    options = {
        "features": ["age", "region"],
        "arms": arms,
        "unit_costs": {"cost": "age"},
        "eligible": {"B": "x"},
        "shares": [Share("C", least=0.1, within="region")],
    }
    client = new_client(strategy(**options), constraints=["cost <= 25", "z >= -0.4"])
    run(client, 3, 500, y=by_arm(B=0.5, C=0.6), z=by_arm(B=-0.8))
    client.export_policy(tmp_path / "policy.json")
    found = BatchPolicy.load(tmp_path / "policy.json").probabilities(people(2, 500)[::-1])
    np.testing.assert_allclose(found[::-1], client.get_probabilities(2), atol=1e-9)
    assert (tmp_path / "policy.json").stat().st_size < 100_000
