"""Features and ids as they come, through the client."""

import uuid
from decimal import Decimal

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from ax_rho import BatchClient, rho_strategy, top_two_strategy, uniform_strategy
from integration_tests.helpers import new_client


def run(client, tables, gain, noise=1.0):
    rng, start = np.random.default_rng(0), 0
    for table in tables:
        units = table.assign(unit_id=start + np.arange(len(table)))
        batch, start = client.get_next_batch(units), start + len(table)
        client.attach_outcomes(batch.assign(y=rng.normal(gain(units, batch["arm"]), noise)))


def reloaded(client, folder):
    client.save_to_json_file(folder / "run.json")
    return BatchClient.load_from_json_file(folder / "run.json")


@pytest.mark.parametrize(("first_size", "spoilt"), [(1000, 0), (1000, 2), (2, 0)])
def test_one_absurd_age_does_not_erase_personalisation(first_size, spoilt, tmp_path):
    def gain(units, arm):
        return (45 - units["age"].clip(18, 72)) / 30 * arm.map({"A": 0, "B": 1, "C": -1})

    rng, sizes = np.random.default_rng(1), [first_size, 1000, 1000, 1000]
    tables = [pd.DataFrame({"age": rng.uniform(18, 72, size)}) for size in sizes]
    tables[spoilt].loc[0, "age"] = 999999
    client = new_client(rho_strategy(batches=4, features=["age"]))
    run(client, tables, gain)
    people = pd.DataFrame({"age": [*np.linspace(18, 72, 200), 999999, -999]})
    chosen = client.recommend(people)
    assert gain(people, chosen["arm"])[:200].mean() > 0.42
    assert chosen["mean"].abs().max() < 1.5
    assert_frame_equal(reloaded(client, tmp_path).recommend(people), chosen)


def test_the_best_arm_may_flip_at_a_skewed_features_median():
    def suited(units, arm):
        return 1.0 * ((arm == "B") == (units["income"] > np.exp(10)))

    rng = np.random.default_rng(1)
    tables = [pd.DataFrame({"income": rng.lognormal(10, 2.2, 2000)}) for _ in range(2)]
    client = new_client(rho_strategy(batches=2, features=["income"]), "AB")
    run(client, tables, suited, noise=2)
    assert suited(tables[0], client.recommend(tables[0])["arm"]).mean() > 0.9


def test_a_skewed_cost_in_the_objective_is_exact():
    costs = pd.DataFrame({"arm": ["A", "B"], "cost": [0, 0.1]})
    strategy = uniform_strategy(features=["basket"], arms=costs, unit_costs={"cost": "basket"})
    client = new_client(strategy, "AB", objective="y - cost")
    table = pd.DataFrame({"basket": np.random.default_rng(1).lognormal(3, 2, 3000)})
    run(client, [table], lambda units, arm: 10.0 * (arm == "B"), noise=0.01)
    chosen = client.recommend(pd.DataFrame({"basket": [1, 50, 99, 101, 5000]}))
    assert chosen["arm"].tolist() == list("BBBAA")
    np.testing.assert_allclose(chosen["mean"], [9.9, 5, 0.1, 0, 0], atol=0.02)


def test_dask_reads_each_column_as_pandas_does(tmp_path):
    rng, size = np.random.default_rng(1), 600
    units = pd.DataFrame(
        {
            "unit_id": range(size),
            "store": pd.Categorical(rng.choice([101, 102, 103], size)),
            "member": pd.Categorical(rng.random(size) < 0.5),
            "band": pd.cut(rng.normal(size=size), 3),
            "price": [Decimal(int(cents)) / 100 for cents in rng.integers(100, 999, size)],
            "rating": rng.choice(["1.5", "2", "4.5", None], size),
            "joined": rng.choice(["2024-01-05", "2024-03-01", "2023-12-31"], size),
            "spend": np.where(rng.random(size) < 0.1, -999, rng.lognormal(0, 2, size)),
        }
    )
    strategy, found = top_two_strategy(features=list(units.columns[1:])), []
    with dask.config.set(scheduler="synchronous"):
        for table in (units, dd.from_pandas(units, npartitions=3)):
            client = new_client(strategy.clone_reset())
            client.store_rows_in(tmp_path)
            (batch,) = dask.compute(client.get_next_batch(table))
            client.attach_outcomes(batch.assign(y=(batch["arm"] == "B") * (units["store"] == 102)))
            found += [client.recommend(units), *dask.compute(client.recommend(table))]
    assert (found[0]["arm"][units["store"] == 102] == "B").all()
    for other in found[1:]:
        assert_frame_equal(other, found[0], atol=1e-6, check_dtype=False)


@pytest.mark.parametrize(
    "make_id",
    [
        lambda n: Decimal(10**24 + n),
        lambda n: 2**70 + n,
        lambda n: (37 * n).to_bytes(4),
        lambda n: uuid.UUID(int=n),
    ],
)
@pytest.mark.parametrize("in_parquet", [False, True])
def test_ids_of_any_type_survive_a_reload(make_id, in_parquet, tmp_path):
    ids = [make_id(n) for n in range(150)]
    units = pd.DataFrame({"unit_id": pd.Series(ids, dtype=object)})
    units["day"] = pd.Series(range(150), dtype="int32[pyarrow]").astype(pd.ArrowDtype(pa.date32()))
    client = new_client(top_two_strategy(features=["day"]))
    if in_parquet:
        client.store_rows_in(tmp_path / "rows")
    batch = client.get_next_batch(units)
    client = reloaded(client, tmp_path)
    assert_frame_equal(client.get_assignments(), batch)
    client.attach_outcomes(batch.assign(y=batch["arm"] == "C")[::-1])
    assert set(client.recommend(units)["arm"]) == {"C"}
    client.export_log(tmp_path / "log.csv")
    log = pd.read_csv(tmp_path / "log.csv", dtype={"unit_id": str}, engine="python")
    assert len(set(log["unit_id"])) == len(ids)


def test_polars_and_arrow_tables_serve_as_pandas_ones_do():
    polars = pytest.importorskip("polars")
    units = pd.DataFrame({"unit_id": range(200), "x": np.arange(200) % 7, "town": ["a", "b"] * 100})
    arms, found = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1, 2]}), []
    for convert in (pd.DataFrame, pa.table, polars.from_pandas):
        tables = {"arms": convert(arms), "target": convert(units), "forecast": [convert(units)]}
        client = BatchClient(random_seed=0)
        client.configure_experiment_from_arms(convert(arms[:2]))
        client.add_arms(convert(arms[2:]))
        client.configure_optimization(objective="y")
        client.set_generation_strategy(rho_strategy(batches=2, features=["x", "town"], **tables))
        batch = client.get_next_batch(convert(units))
        client.attach_outcomes(convert(batch.assign(y=(batch["arm"] == "B") * (units["x"] - 3))))
        found.append(client.recommend(convert(units)))
        assert_frame_equal(found[-1], found[0])


def labels_of(client):
    return client.get_policy().reader.encoding.features[0].labels


def test_a_label_gets_its_own_term_once_ten_people_have_had_it(tmp_path):
    """The town "slow" has four new people a week, and "few" the same four every week."""
    client, found = new_client(uniform_strategy(features=["town"]), "AB"), []
    for week in range(4):
        units = pd.DataFrame({"unit_id": 100 * week + np.arange(60), "town": "big"})
        units.loc[:3, "town"] = "slow"
        units.loc[4:7, ["unit_id", "town"]] = [[-n, "few"] for n in range(1, 5)]
        batch = client.get_next_batch(units)
        client.attach_outcomes(batch.assign(y=5.0 * (units["town"] == "slow") + units.index % 2))
        found.append(labels_of(client))
        chosen = client.recommend(units)
    assert found == [("big",), ("big",), ("big", "slow"), ("big", "slow")]
    # The earlier rows have moved to the new term, as in a client that reads them afresh.
    assert_frame_equal(reloaded(client, tmp_path).recommend(units), chosen)
    assert chosen["mean"][0] == pytest.approx(5.5, abs=0.5)


def test_a_label_that_becomes_common_finds_room(monkeypatch):
    monkeypatch.setattr("ax_rho.data.tables.features.MAX_CATEGORIES", 5)
    client = new_client(uniform_strategy(features=["town"]), "AB")
    first = pd.DataFrame({"unit_id": range(72), "town": [*"abcdef"] * 12})
    client.get_next_batch(first)
    client.get_next_batch(pd.DataFrame({"unit_id": range(100, 400), "town": "new"}))
    assert len(labels_of(client)) == 5 and "new" in labels_of(client)


@pytest.mark.parametrize(("sigma", "zeros", "gaps"), [(1, 0, 0), (1.5, 0.7, 0), (1.3, 0.3, 0.2)])
def test_intervals_are_as_narrow_as_regression_adjustments(sigma, zeros, gaps):
    sm = pytest.importorskip("statsmodels.api")

    rng, size = np.random.default_rng(5), 6000
    before = rng.lognormal(3, sigma, size) * (rng.random(size) >= zeros)
    units = pd.DataFrame({"before": np.where(rng.random(size) < gaps, np.nan, before)})
    client = new_client(uniform_strategy(features=["before"]), "AB")
    run(client, [units], lambda _, arm: 0.9 * before + (arm == "B"), noise=5 + 0.1 * before)
    log, found = client.get_log(), client.estimate_effects().iloc[1]
    columns = np.c_[log["arm"] == "B", log["before"].fillna(0), log["before"].isna()]
    plain = sm.OLS(log["y"], sm.add_constant(columns[:, : 2 + (gaps > 0)])).fit(cov_type="HC1")
    width = found["difference_high"] - found["difference_low"]
    assert width < 1.05 * np.ptp(plain.conf_int().iloc[1])


@pytest.mark.parametrize("kind", ["Object", "Int128"])
def test_polars_ids_that_arrow_cannot_hold_come_back_equal(kind):
    polars = pytest.importorskip("polars")
    ids = [uuid.UUID(int=n) if kind == "Object" else 2**100 + n for n in range(5)]
    units = polars.DataFrame({"unit_id": polars.Series(ids, dtype=getattr(polars, kind))})
    assert new_client(uniform_strategy()).get_next_batch(units)["unit_id"].tolist() == ids
