"""`real_strategy` at low-rank sizes, on wild features, rates, revenue, change and corrections."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from ax_rho import BatchClient, real_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.batch.partitioned import table
from ax_rho.data.evidence import evidence_of
from ax_rho.models.fitting import observations_of
from ax_rho.models.low_rank import model as low_rank
from integration_tests.helpers import new_client
from integration_tests.test_real import (
    ARMS,
    EXPLORATIONS,
    FEATURES,
    client_with,
    earned,
    share_of_best,
    units,
)


def play(client, outcome, numbers, size=400):
    """`outcome(people, batch, number, rng)` gives y. Returns the last people and their batch."""
    for number in numbers:
        people = units(number, size)
        batch = client.get_next_batch(people)
        y = outcome(people, batch, number, np.random.default_rng(number))
        client.attach_outcomes(batch[["unit_id"]].assign(y=y))
    return people, batch


def test_one_wild_value_does_not_spoil_a_feature():
    client, people = client_with(batches=2), units(0, 2000)
    wild = people.copy()
    wild.loc[0, FEATURES[:6]] = 999_999
    batch = client.get_next_batch(wild)
    client.attach_outcomes(batch[["unit_id"]].assign(y=earned(people, batch)))
    assert share_of_best(units(9), client.recommend(units(9))) > 0.97


def test_rates_stay_between_zero_and_one():
    client = client_with(batches=3)
    play(client, lambda p, b, _, rng: rng.logistic(size=len(p)) < 4 * earned(p, b), range(3))
    means = client.recommend(units(9))["mean"]
    assert means.between(0, 1).all() and means.max() > 0.99


def test_one_huge_order_does_not_win():
    def revenue(people, batch, number, rng):
        buys = rng.random(len(batch)) < np.where(batch["arm"] == "a07", 0.3, 0.1)
        amounts = buys * rng.lognormal(3, 1.5, len(batch))
        amounts[np.flatnonzero(batch["arm"] == "a01")[:1]] = 1e5 * (number == 0)
        return amounts

    _, batch = play(client := client_with(batches=3), revenue, range(3), size=3000)
    assert (batch["arm"] == "a07").mean() > 0.9
    assert (client.recommend(units(9))["arm"] == "a07").mean() > 0.9


@EXPLORATIONS
def test_traffic_follows_a_change_in_the_best_arm(exploration, tmp_path):
    def outcome(people, batch, number, rng):
        return rng.normal(1.0 * (batch["arm"] == ("a03" if number < 8 else "a11")))

    client = client_with(exploration=exploration, batches=30)
    assert (play(client, outcome, range(8))[1]["arm"] == "a03").mean() > 0.9
    last = play(client, outcome, range(8, 18))[1]
    assert (last["arm"] == "a03").mean() < 0.05
    if exploration == "posterior":  # The published algorithm waits for its next forced batch.
        assert (client.get_assignments().query("trial_index >= 14")["arm"] == "a11").mean() > 0.8
        client.save_to_json_file(tmp_path / "run.json")
        loaded = BatchClient.load_from_json_file(tmp_path / "run.json")
        pd.testing.assert_frame_equal(*(c.get_next_batch(units(50)) for c in (client, loaded)))


def test_a_correction_counts_at_the_next_batch():
    client, people = client_with(), units(0, 30_000)
    first = client.get_next_batch(people)
    right = np.random.default_rng(0).normal(earned(people, first))
    client.attach_outcomes(first.assign(y=np.roll(right, 1)))  # Joined on the wrong rows.
    client.get_next_batch(units(1))
    client.attach_outcomes(first.assign(y=right), correct=True)
    assert share_of_best(units(2), client.get_next_batch(units(2))) > 0.97


def test_people_whose_rows_agree_all_count():
    """Segment and arm fix the outcome, as with a price list."""
    rng = np.random.default_rng(0)
    value = rng.normal(size=(len(ARMS), 8))
    people = pd.DataFrame({"unit_id": range(4000), "segment": rng.choice(list("abcdefgh"), 4000)})
    client = new_client(real_strategy(features=["segment"]), ARMS)
    batch = client.get_next_batch(people)
    cell = pd.Index(ARMS).get_indexer(batch["arm"]), people["segment"].map("abcdefgh".index)
    client.attach_outcomes(batch.assign(y=value[cell]))
    advice = client.recommend(pd.DataFrame({"segment": list("abcdefgh")}))
    assert advice["mean"].tolist() == pytest.approx(value.max(0), abs=0.02)


def test_dask_sends_the_client_a_few_rows_for_each_arm(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "ROWS_IN_A_PART", 1000)
    monkeypatch.setattr(low_rank, "MOST_NUMBERS", 10_000)
    monkeypatch.setattr(low_rank, "PARTS_AT_ONCE", 2)
    people, spread = units(0, 5000), client_with()
    spread.store_rows_in(tmp_path / "rows")
    with dask.config.set(scheduler="synchronous"):
        batch = spread.get_next_batch(dd.from_pandas(people, npartitions=5)).compute()
        outcomes = batch[["unit_id"]].assign(y=earned(people, batch) + np.sin(people["unit_id"]))
        spread.attach_outcomes(dd.from_pandas(outcomes, npartitions=3))
        snapshot = snapshot_of(spread.experiment)
        (rows,) = low_rank.rows_by_batch(
            observations_of(evidence_of(snapshot, (("y", 1.0),)))
        ).values()
        assert len(rows) == len(ARMS) * 2 * (len(FEATURES) + 2)
        assert rows.n_units == pytest.approx(5000)
        assert share_of_best(units(1), spread.get_next_batch(units(1))) > 0.95
