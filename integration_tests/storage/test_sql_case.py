"""The tree as a SQL expression, run on SQLite and PostgreSQL."""

import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from ax_rho import uniform_strategy
from ax_rho.analysis.tree_rules import sample_units, tree_features, tree_for
from ax_rho.data.evidence import evidence_of
from ax_rho.models.fitting import belief
from integration_tests.helpers import new_client

TOWN, CONTROL = 'home "town"; --', "it's as ever"
TOWNS = ["ÉVRY", "x'); DROP TABLE people; --\\", "two\nlines", None]
GAINS = {
    "age": lambda u: (u["age"] - 45).clip(-30, 30).fillna(20) / 15,
    "spend": lambda u: np.log(u["spend"].clip(1)) - 2,
    TOWN: lambda u: 2 * u[TOWN].isin(TOWNS[:3]) - 1 - 2 * (u[TOWN] == TOWNS[0]),
    "member": lambda u: 2 * u["member"] - 1,
    "store": lambda u: 2 * (u["store"] == 102) - 1,
    "joined": lambda u: (u["joined"] - pd.Timestamp("2024-02-01")).dt.days / 15,
    "price": lambda u: u["price"].astype(float) - 5,
}


def customers(seed, size=1200):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "unit_id": range(size),
            "age": rng.choice([np.nan, -999, *range(18, 73)], size),
            "spend": rng.lognormal(3, 2, size),
            TOWN: rng.choice(np.array(TOWNS), size),
            "member": rng.random(size) < 0.5,
            "store": pd.Categorical(rng.choice([101, 102, 103], size)),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 60, size), "D"),
            "price": rng.uniform(1, 9, size).round(1).astype(str),
            "adult": rng.random(size) < 0.8,
        }
    )


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """For each pair of features: the SQL, and the tree's own arms for new people."""
    found, units, table = [], customers(0), customers(1)
    table.loc[:39, "spend"] = [np.nan, 1e30, -1e9, 0] * 10
    table.loc[40:59, TOWN] = ["Oslo", " ÉVRY "] * 10
    table.loc[60:69, "joined"] = pd.NaT
    for names in (["age", TOWN], ["spend", "member"], ["store", "joined"], ["price", "age"]):
        strategy = uniform_strategy(features=names, eligible={"C": "adult"}, model="linear")
        client = new_client(uniform_strategy())
        client.set_status_quo({"arm": "A"}, CONTROL)
        client.set_generation_strategy(strategy)
        batch = client.get_next_batch(units)
        gains = (GAINS[n](units) * (batch["arm"] == a) for n, a in zip(names, "BC", strict=True))
        client.attach_outcomes(batch.assign(y=sum(gains)))
        client.export_recommendation(path := tmp_path_factory.mktemp("t") / "t.sql", tree_depth=3)

        snapshot = client._snapshot()
        encoding, fitted = (
            snapshot.encoding,
            belief(evidence_of(snapshot, snapshot.goals.objective)),
        )
        tree = tree_for(snapshot, fitted, encoding.design(sample_units(snapshot)), 3)
        rewards = tree.rewards(tree_features(encoding, encoding.design(table))).numpy().copy()
        rewards[~table["adult"], snapshot.arms.index({"arm": "C"})] = -np.inf
        sql = path.read_text("utf-8")
        assert all(name[:4] in sql for name in names)
        found.append((sql, np.array(snapshot.arms.names)[rewards.argmax(1)]))
    return table, found


def test_the_sql_gives_the_trees_arms(storage, trees):
    table, found = trees
    with sa.create_engine(storage.url, poolclass=sa.NullPool).begin() as connection:
        table.astype({"store": int}).to_sql("people", connection)
        for sql, expected in found:
            rows = connection.exec_driver_sql(f"SELECT {sql} FROM people ORDER BY unit_id")
            assert len(set(expected)) == 3
            assert rows.scalars().all() == expected.tolist()
