"""Dask tables against the pandas path, with pieces small enough that there are several."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, InputError, Share, real_strategy, rho_strategy, top_two_strategy
from ax_rho.batch.partitioned import survey, table
from ax_rho.data import id_index
from ax_rho.data.batches import BatchPart
from ax_rho.data.tables import parquet
from ax_rho.data.workers import _in_task
from integration_tests.helpers import new_client, people

FEATURES = ["x", "age", "region"]
COSTS = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 3.0]})


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(table, "ROWS_IN_A_PART", 1000)
    monkeypatch.setattr(survey, "SAMPLE_SIZE", 1500)
    monkeypatch.setattr(id_index, "KEYS_IN_A_BUCKET", 2500)
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def start(tmp_path):
    def start(strategy=None, **options):
        client = new_client(strategy or rho_strategy(batches=3, features=FEATURES), **options)
        client.store_rows_in(tmp_path / "rows")
        return client

    return start


def spread(frame, n_parts=4):
    return dd.from_pandas(frame, npartitions=n_parts, sort=False)


def outcomes(units, batch):
    noise = np.random.default_rng(batch["trial_index"].iloc[0]).normal(size=len(units))
    gain = (batch["arm"] == "B") * (units["x"] - 0.5) + 0.4 * (batch["arm"] == "C")
    return batch[["unit_id", "trial_index"]].assign(y=gain.astype(float) + noise)


def run(client, units):
    batch = client.get_next_batch(spread(units)).compute()
    client.attach_outcomes(spread(outcomes(units, batch).sample(frac=1, random_state=0), 3))
    return batch


def pandas_twin(client, path):
    """The same experiment with each batch's rows in one ordinary piece."""
    client.save_to_json_file(path / "twin.json")
    twin = BatchClient.load_from_json_file(path / "twin.json")
    for record in twin._snapshot().all_batches:
        pieces = record.parts
        whole = BatchPart.pack(
            pd.concat([piece.units for piece in pieces]),
            torch.cat([piece.arm for piece in pieces]),
            torch.cat([piece.probabilities() for piece in pieces]),
            {},
        )
        results = pd.concat([piece.outcomes for piece in pieces], ignore_index=True)
        if len(results.columns):
            whole = BatchPart(whole, record.cache, (record.index, 0)).with_outcomes(results)
        record.updated(pieces=[whole | {"counted": pieces[0].metrics}])
    return twin


def assert_close(left, right, tolerance=1e-7):
    assert_frame_equal(left, right, check_dtype=False, check_index_type=False, atol=tolerance)


@pytest.mark.parametrize(
    "strategy",
    [rho_strategy(batches=3, features=FEATURES, earn=0.5), top_two_strategy(features=FEATURES)],
)
def test_results_match_the_pandas_path(start, tmp_path, strategy):
    client, untouched = start(strategy.clone_reset()), new_client(strategy.clone_reset())
    first = people(0, 3000).sort_values("age")
    first.loc[first.index[:5], "age"] = np.nan
    first.loc[first.index[-1], "region"] = "east"
    run(client, first)
    untouched.get_next_batch(first)
    encoded = [c._snapshot().encoding.design(first) for c in (client, untouched)]
    torch.testing.assert_close(*encoded, atol=1e-12, rtol=0)
    assert len(client._snapshot().batch().parts) == 3

    client.get_next_batch(spread(people(1, 2000)))  # Stays pending.
    twin, units = pandas_twin(client, tmp_path), people(2, 3000)
    client.get_next_batch(spread(units))
    twin.get_next_batch(units)
    logged = client.get_probabilities(2).sort_index()
    assert logged.std().max() > 0.01
    assert_close(logged, twin.get_probabilities(2).sort_index())
    assert_close(client.recommend(spread(units)).compute(), twin.recommend(units))
    assert_close(client.get_best_arms(3), twin.get_best_arms(3))
    for by in (None, "region"):
        assert_close(client.estimate_effects(by=by), twin.estimate_effects(by=by))
    by_arm = twin._snapshot().batch(0).parts[0]
    expected = pd.Series(by_arm.outcome("y")).groupby(by_arm.arm.numpy()).agg(["mean", "sem"])
    assert_close(client.experiment.lookup_data().df[["mean", "sem"]], expected)


def test_a_table_that_fits_one_piece_gets_the_arms_of_the_pandas_path(start):
    units = people(0, 900)
    expected = new_client(rho_strategy(batches=3, features=FEATURES)).get_next_batch(units)
    assert_close(start().get_next_batch(spread(units)).compute(), expected)


def test_the_result_is_row_for_row_whatever_the_order_and_partitions(start):
    units = people(0, 3000).assign(unit_id=lambda rows: "u" + rows["unit_id"].astype(str))
    shuffled = units.sample(frac=1, random_state=1).astype({"region": "category"})
    one = start().get_next_batch(spread(units, 2)).compute()
    other = start().get_next_batch(spread(shuffled, 7).rename(columns=str.upper)).compute()
    assert other["unit_id"].tolist() == shuffled["unit_id"].tolist()
    assert_close(other.sort_index(), one)


@pytest.mark.parametrize(
    ("strategy", "setup"),
    [
        (rho_strategy(batches=2), {}),
        (rho_strategy(batches=2, features=FEATURES, goal="best_arm"), {}),
        (real_strategy(features=FEATURES), {}),
        (top_two_strategy(features=FEATURES), {"constraints": ["z <= 0.3"], "status_quo": "A"}),
    ],
)
def test_other_strategies_recommend_as_on_the_pandas_path(start, strategy, setup):
    client = start(strategy, **setup)
    for number in range(2):
        units = people(number, 2000)
        batch = run(client, units)
        if setup:
            harm = np.random.default_rng(number).normal(0.5 * (batch["arm"] == "C"), 0.1)
            client.attach_outcomes(spread(batch[["unit_id"]].assign(z=harm)))
    chosen, exact = client.recommend(spread(units)).compute(), client.recommend(units)
    if setup:
        assert chosen["mean"].mean() == pytest.approx(exact["mean"].mean(), abs=0.01)
        assert 0.4 < (chosen["arm"] == "C").mean() <= 0.6
    else:
        assert_close(chosen, exact)


def test_a_retry_returns_the_stored_assignment(start):
    client, units = start(), people(0, 3000)
    batch = client.get_next_batch(spread(units), key="monday").compute()
    assert_close(client.get_next_batch(spread(units[::-1], 3), key="monday").compute(), batch[::-1])
    with pytest.raises(InputError, match="other units"):
        client.get_next_batch(spread(people(1, 3000)), key="monday")
    assert len(client.experiment.trials) == 1


def test_limits_hold_when_partitions_differ(start):
    strategy = rho_strategy(
        batches=2,
        features=FEATURES,
        arms=COSTS,
        capacity={"B": 500},
        shares=[Share("C", least=0.05, within="region")],
    )
    client = start(strategy, constraints=["cost <= 0.6"])
    for number in range(2):
        units = people(number, 4000).sort_values(["x", "region"])
        batch = run(client, units)
        assert 0.55 < batch["arm"].map(dict(COSTS.values)).mean() <= 0.6
        assert (batch["arm"] == "B").sum() <= 500
        chance = client.get_probabilities(number).droplevel(0).loc[units["unit_id"]].iloc[:, 2]
        assert chance.groupby(units["region"].to_numpy()).mean().min() >= 0.05 - 1e-6
    chosen, exact = client.recommend(spread(units)).compute(), client.recommend(units)
    assert chosen.index.equals(units.index)
    assert chosen["arm"].map(dict(COSTS.values)).mean() <= 0.6
    assert chosen["mean"].mean() == pytest.approx(exact["mean"].mean(), abs=0.01)


def test_clusters_stay_whole_across_partitions(start, tmp_path):
    client = start(rho_strategy(batches=2, features=FEATURES, cluster="home"))
    units = people(0, 3000).assign(home=np.arange(3000) % 700)
    batch = run(client, units)
    assert batch.groupby(units["home"])["arm"].nunique().max() == 1
    assert_close(client.estimate_effects(), pandas_twin(client, tmp_path).estimate_effects())
    again = people(1, 3000).assign(home=np.arange(3000))
    again.loc[2999, "unit_id"] = again.loc[0, "unit_id"]
    with pytest.raises(InputError, match="only once"):
        client.get_next_batch(spread(again))


def test_people_in_two_batches_count_as_on_the_pandas_path(start, tmp_path):
    client, units = start(), people(0, 3000)
    habit = np.random.default_rng(5).normal(size=3000) * 2
    for _ in range(2):
        results = outcomes(units, client.get_next_batch(spread(units)).compute())
        client.attach_outcomes(spread(results.assign(y=results["y"] + habit)))
    with pytest.raises(InputError, match="more than one batch"):
        client.attach_outcomes(spread(results.drop(columns="trial_index")))
    # The correlation between a person's outcomes is estimated in each piece, hence the tolerance.
    sem = [c.get_best_arms(3)["sem"] for c in (client, pandas_twin(client, tmp_path))]
    np.testing.assert_allclose(*sem, rtol=0.03)


def test_outcomes_in_pieces_and_closing(start):
    client, units = start(), people(0, 3000)
    results = outcomes(units, client.get_next_batch(spread(units)).compute())
    client.attach_outcomes(spread(results[:2000].astype({"unit_id": str})))
    client.attach_outcomes(results[1500:2500])
    with pytest.raises(InputError, match="500 units"):
        client.close_batch()
    client.attach_outcomes(spread(results[:1].assign(y=100.0), 1), correct=True)
    client.close_batch(missing="zero")
    data = client.experiment.lookup_data().df
    assert data["n"].sum() == 3000
    assert data["mean"] @ data["n"] == pytest.approx(100 + results["y"][1:2500].sum())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda rows: pd.concat([rows, rows[7:8]]), "7 in row 7 again"),
        (lambda rows: rows.assign(y=rows["y"].mask(rows.index == 9, np.inf)), "inf in row 9"),
        (lambda rows: rows.replace({"unit_id": {2222: -5}}), "-5 in row 2222, which is not in"),
        (lambda rows: rows.assign(y=rows["y"] + 1), "correct=True"),
        (lambda rows: rows.drop(columns="y"), "no column"),
    ],
)
def test_bad_outcomes_are_named_and_change_nothing(start, spoil, cause):
    client, units = start(), people(0, 3000)
    results = outcomes(units, client.get_next_batch(spread(units)).compute())
    client.attach_outcomes(results[:10])
    before = repr(client.experiment.trials[0].run_metadata)
    with pytest.raises(InputError, match=cause):
        client.attach_outcomes(spread(spoil(results)))
    assert repr(client.experiment.trials[0].run_metadata) == before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda rows: pd.concat([rows, rows[7:8]]), "7 in row 7 again"),
        (lambda rows: rows.assign(age=rows["age"].mask(rows.index == 9, np.inf)), "inf in row 9"),
        (lambda rows: rows.drop(columns="age"), "no column 'age'"),
        (lambda rows: rows.assign(region=rows["unit_id"].astype(str)), "Is it an id"),
        (lambda rows: rows[:0], "no rows"),
    ],
)
def test_bad_units_are_named_and_make_no_trial(start, spoil, cause):
    client = start()
    with pytest.raises(InputError, match=cause):
        client.get_next_batch(spread(spoil(people(0, 3000))))
    assert not client.experiment.trials


def test_a_table_that_changes_between_passes_is_refused(start):
    client, reads = start(), iter(range(100))
    units = dd.from_delayed([dask.delayed(lambda: people(next(reads), 2000))()], people(0, 0))
    with pytest.raises(InputError, match="read again"):
        client.get_next_batch(units)
    assert not client.experiment.trials


def test_a_place_for_the_rows_is_required():
    with pytest.raises(InputError, match="store_rows_in"):
        new_client(rho_strategy(batches=2)).get_next_batch(spread(people(0)))


def test_only_tasks_read_the_rows(start, tmp_path, monkeypatch):
    def read(*arguments, original=parquet.read):
        assert _in_task.get()
        return original(*arguments)

    monkeypatch.setattr(parquet, "read", read)
    client = start()
    run(client, people(0, 3000))
    client.save_to_json_file(tmp_path / "run.json")
    client = BatchClient.load_from_json_file(tmp_path / "run.json")
    run(client, people(1, 3000))
    assert len(client.recommend(spread(people(2, 3000))).compute()) == 3000
    assert client.estimate_effects()["n_units"].sum() == 6000


@pytest.mark.parametrize("limited", [False, True])
def test_results_can_be_assigned_to_a_table_that_was_read_from_files(start, tmp_path, limited):
    """Its partitions have one index, by which Dask would shuffle any table not made from it."""
    units = people(0, 2400).assign(**{f"unused {n}": np.arange(2400) / n for n in range(1, 9)})
    spread(units, 8).to_parquet(tmp_path / "units", write_index=False)
    lazy = dd.read_parquet(tmp_path / "units")
    strategy = top_two_strategy(features=["x"], arms=COSTS)
    client = start(strategy, constraints=["cost <= 1"] if limited else None)
    batch = client.get_next_batch(lazy)
    logged = client.get_assignments().set_index("unit_id").loc[units["unit_id"]].reset_index()
    client.attach_outcomes(batch.assign(y=(batch["arm"] == "B") * (lazy["x"] - 0.5)))
    assert lazy.assign(arm=batch["arm"])[["age", "arm"]].compute()["arm"].tolist() == [
        *logged["arm"]
    ]
    best = client.recommend(lazy)
    joined = lazy.assign(arm=batch["arm"], best=best["arm"], whose=best["unit_id"])
    # Asking for fewer columns lets Dask merge the partitions.
    for found in (joined.compute(), joined[["unit_id", "arm", "best", "whose"]].compute()):
        assert found["unit_id"].tolist() == found["whose"].tolist() == logged["unit_id"].tolist()
        assert found["arm"].tolist() == logged["arm"].tolist()
        assert found["best"].tolist() == best["arm"].compute().tolist()
