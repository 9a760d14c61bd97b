"""Random tables through the exported files: SQLite, PostgreSQL, DuckDB and onnxruntime."""

# ruff: noqa: RUF001

import itertools
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlalchemy as sa

from ax_rho import InputError, uniform_strategy
from ax_rho.analysis.tree_rules import allowed_arms, tree_for
from ax_rho.data.headcount import sample_people
from ax_rho.decision.decision import decide
from integration_tests.helpers import new_client
from integration_tests.random_tables import FEATURES, random_people
from integration_tests.test_export import served

SIZE, LEVELS = 600, 12
TOWN = 'home "town"; --'
START = pd.Timestamp("2024-03-30 09:00")  # Europe's clocks change a day later.
SPELLINGS = [
    ["Évry", "ÉVRY\t", " e\u0301vry", "E\u0301VRY\r\n"],
    ["Großstadt", "GROSSSTADT", "\xa0großstadt\u2003", "GROẞSTADT"],
    ["x'); DROP TABLE people; --\\", "X'); drop table people; --\\ "],
    ["two\r\nlines", "Two\r\nLines"],
    ["Οδός", "ΟΔΌΣ", "οδόσ"],
    ["İstanbul"],
    ["istanbul", "ISTANBUL"],
    ["web", "\uff37\uff25\uff22", "WEB"],
    ["Нижний Новгород", "НИЖНИЙ\xa0НОВГОРОД"],
    [None, "", " \t"],
]


def odd(rng, values, *others):
    return pd.Series(values).mask(rng.random(SIZE) < 0.15, rng.choice(np.array(others), SIZE))


def times(rng, level):
    return pd.Series(START + pd.to_timedelta(level * 4 * 3600 + rng.integers(0, 14400, SIZE), "s"))


def with_offsets(rng, level):
    zones = rng.choice(["UTC", "Asia/Kathmandu", "America/St_Johns", "Pacific/Kiritimati"], SIZE)
    moments = zip(times(rng, level).dt.tz_localize("UTC"), zones, strict=True)
    return [moment.tz_convert(zone).isoformat().replace("+00:00", "Z") for moment, zone in moments]


# Each makes a column that rises with, or else stands for, a `level` from 0 to 11.
COLUMNS = {
    "age": lambda rng, level: odd(rng, 20.0 + 5 * level + rng.integers(0, 5, SIZE), np.nan, -999),
    "spend": lambda rng, level: odd(rng, 2 ** (level + rng.random(SIZE)), np.nan, 1e12),
    "rate": lambda rng, level: level / 10,
    "single": lambda rng, level: (level / 10).astype("float32"),
    "long": lambda rng, level: pd.array(10**12 + level, "Int64"),
    "price": lambda rng, level: odd(rng, [f"{x / 4 + 0.1}\t" for x in level], ""),
    "member": lambda rng, level: level > 5,
    "maybe": lambda rng, level: odd(rng, pd.array(level > 5, "boolean"), None),
    "said": lambda rng, level: np.where(level > 5, "TRUE ", "false"),
    "store": lambda rng, level: pd.Categorical(101 + level // 4),
    TOWN: lambda rng, level: [rng.choice(SPELLINGS[x % len(SPELLINGS)]) for x in level],
    "day": lambda rng, level: odd(rng, START.normalize() + pd.to_timedelta(level, "D"), pd.NaT),
    "date": lambda rng, level: (START + pd.to_timedelta(level, "D")).date,
    "naive": times,
    "zoned": lambda rng, level: times(rng, level).dt.tz_localize("UTC").dt.tz_convert("CET"),
    "iso": lambda rng, level: odd(rng, times(rng, level).dt.strftime("%Y-%m-%dT%H:%M"), ""),
    "offsets": with_offsets,
    "clock": lambda rng, level: odd(rng, [f"{2 * x}:{rng.integers(60):02}" for x in level], ""),
}


def customers(rng, names):
    """A table, and the level behind each of its columns."""
    levels = {name: rng.integers(0, LEVELS, SIZE) for name in names}
    columns = {name: COLUMNS[name](rng, level) for name, level in levels.items()}
    return pd.DataFrame(
        {"unit_id": range(SIZE), **columns, "adult": rng.random(SIZE) < 0.7}
    ), levels


def trained(units, gains, **options):
    features = [name for name in units if name not in ("unit_id", "adult", options.get("cluster"))]
    client = new_client(uniform_strategy(features=features, **{"model": "linear"} | options))
    client.set_status_quo({"arm": "A"}, "it's as ever")
    batch = client.get_next_batch(units)
    client.attach_outcomes(batch.assign(y=sum(g * (batch["arm"] == a) for a, g in gains.items())))
    return client


def in_sqlite(table, query):
    with closing(sqlite3.connect(":memory:")) as database:
        table.to_sql("people", database)
        return database.execute(query).fetchall()


def in_duckdb(table, query):
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
        database.execute("SET TimeZone = 'Asia/Kolkata'").register("people", table)
        return database.execute(query).fetchall()


@pytest.fixture(params=["sqlite", "duckdb", "postgresql"])
def engine(request):
    if request.param != "postgresql":
        return in_sqlite if request.param == "sqlite" else in_duckdb
    url = f"postgresql+psycopg://ax@/postgres?host={request.getfixturevalue('postgresql_socket')}"

    def in_postgresql(table, query):
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as database:
            database.exec_driver_sql("SET TIME ZONE 'America/St_Johns'")
            table.to_sql("people", database, dtype={"rate": sa.REAL})
            return database.connection.execute(query).fetchall()  # Nothing is committed.

    return in_postgresql


def by_sql(engine, table, path):
    rows = engine(table, f"SELECT {path.read_text('utf-8')} FROM people ORDER BY unit_id")
    return np.array([name for (name,) in rows])


def by_tree(client, table, depth):
    snapshot = client._snapshot()
    rule = tree_for(snapshot, decide(snapshot).value_of, sample_people(snapshot), depth)
    scores = rule.scores(table).where(allowed_arms(snapshot, table), -np.inf)
    return np.array(snapshot.arms.names)[scores.argmax(1)]


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    """For pairs of columns: new people, the SQL's file, and the same tree's arms in Python."""
    found, rng = [], np.random.default_rng(0)
    order = [*rng.permutation(list(COLUMNS)).tolist(), TOWN, "zoned", TOWN, "offsets", TOWN]
    for names in itertools.pairwise(order):
        units, levels = customers(rng, names)
        gains = {"A": 0}
        for arm, name in zip("BC", names, strict=True):
            by_level = rng.choice([-1, 1]) * (np.arange(LEVELS) - rng.uniform(4, 7))
            gains[arm] = (rng.permutation(by_level) if name == TOWN else by_level)[levels[name]]
        client = trained(units, gains, eligible={"C": "adult"})
        client.export_recommendation(path := tmp_path_factory.mktemp("t") / "t.sql", tree_depth=4)
        assert all(f'"{name[:4]}' in path.read_text("utf-8") for name in names)
        table = customers(rng, names)[0]
        found.append((table, path, by_tree(client, table, 4)))
    return found


def test_the_sql_gives_the_arms_of_the_same_tree_in_python(engine, rules):
    for table, path, expected in rules:
        assert (by_sql(engine, table, path) == expected).all(), list(table)


@pytest.mark.parametrize("spellings", SPELLINGS, ids=range(len(SPELLINGS)))
def test_each_label_is_known_in_any_spelling(engine, spellings, tmp_path):
    first = [each[0] for each in SPELLINGS]
    town = pd.Series(first * 30, dtype=object)
    units = pd.DataFrame({"unit_id": town.index, TOWN: town})
    client = trained(units, {"B": 2 * town.isin(spellings[:1]) - 1, "C": -9})
    table = pd.Series(list(itertools.chain(*SPELLINGS)), name=TOWN).rename_axis("unit_id")
    table = table[table != "\uff37\uff25\uff22"].reset_index()  # SQL knows wide letters if seen.
    client.export_recommendation(path := tmp_path / "rule.sql", tree_depth=1)
    expected = client.recommend(table)
    assert (expected["arm"] == "B").tolist() == table[TOWN].fillna("").isin(spellings).tolist()
    assert by_sql(engine, table, path).tolist() == expected["arm_name"].tolist()


def test_onnx_gives_the_arms_of_recommend(tmp_path):
    rng = np.random.default_rng(1)
    units, levels = customers(rng, COLUMNS)
    units[TOWN] = [SPELLINGS[x % len(SPELLINGS)][0] for x in levels[TOWN]]
    gains = {a: sum(rng.normal(size=LEVELS).cumsum()[x] for x in levels.values()) for a in "ABC"}
    client = trained(units, {a: g - g.mean() for a, g in gains.items()}, eligible={"C": "adult"})
    client.export_recommendation(path := tmp_path / "policy.onnx")
    table = customers(rng, COLUMNS)[0]
    expected = client.recommend(table)["arm_name"]
    assert expected.value_counts().min() > 50
    # The service's own conversions, as docs/deploy.md states them.
    for name in ("date", "zoned", "iso", "offsets"):
        table[name] = pd.to_datetime(table[name], utc=True, format="ISO8601").dt.tz_convert(None)
    table["price"], table["store"] = pd.to_numeric(table["price"]), table["store"].astype(str)
    table["clock"] = pd.to_timedelta((table["clock"] + ":00").replace(":00", None))
    table["said"] = table["said"] != "false"
    assert (served(path, table) == expected).all()
    assert len(served(path, table[:0])) == 0


def as_stored(table):
    """SQLite's driver takes no decimals, and pandas would send them to PostgreSQL as text."""
    return table.astype({"decimal": float}) if "decimal" in table else table


@pytest.fixture(scope="module")
def random_rules(tmp_path_factory):
    """As `rules`, for every type of column that the manual accepts, but durations."""
    found, rng = [], np.random.default_rng(2)
    kinds = rng.permutation([name for name in FEATURES if name != "duration"]).tolist()
    for names in itertools.pairwise(kinds):
        people = random_people(rng, SIZE, names, "int")
        gains = {arm: 2 * people.high[name] - 1.1 for arm, name in zip("BC", names, strict=True)}
        client = trained(people.table("pandas"), gains)
        client.export_recommendation(path := tmp_path_factory.mktemp("t") / "t.sql", tree_depth=3)
        table = random_people(rng, SIZE, names, "int").table("pandas")
        expected = by_tree(client, table, 3)
        assert len(set(expected)) > 1
        found.append((as_stored(table), path, expected))
    return found


def test_the_sql_reads_every_type_of_column(engine, random_rules):
    for table, path, expected in random_rules:
        assert (by_sql(engine, table, path) == expected).all(), list(table)


def test_onnx_reads_every_type_of_column(tmp_path):
    rng = np.random.default_rng(3)
    people, others = (random_people(rng, SIZE, list(FEATURES), "int") for _ in range(2))
    gains = {a: sum(rng.normal() * (high - 0.5) for high in people.high.values()) for a in "ABC"}
    client, table = trained(people.table("pandas"), gains), others.table("pandas")
    client.export_recommendation(path := tmp_path / "policy.onnx")
    expected = client.recommend(table)["arm_name"]
    assert expected.value_counts().min() > 50
    for name in ("date", "zoned time", "date in text"):
        table[name] = pd.to_datetime(table[name], utc=True).dt.tz_convert(None)
    table["time of day"] = pd.to_timedelta(table["time of day"].map(str, na_action="ignore"))
    table["number in text"] = pd.to_numeric(table["number in text"])
    assert (served(path, table.astype({"category": object})) == expected).all()


AGE = np.arange(SIZE) % 60 + 18
SHAPES = {
    "band": {"B": np.where(abs(AGE - 45) < 6, 1, -1)},
    "either_or": {"B": np.where((AGE > 47) == (np.arange(SIZE) // 60 % 2 == 0), 1, -1)},
    "open_to_few": {"B": np.sign(AGE - 40.5), "C": 9},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_policy_that_two_splits_can_say_is_found(shape, tmp_path):
    units = pd.DataFrame({"age": AGE, "north": np.arange(SIZE) // 60 % 2})
    units = pd.concat([units] * 3, ignore_index=True).rename_axis("unit_id").reset_index()
    units["adult"] = units["unit_id"] % 7 == 0
    gains = {arm: np.resize(gain, len(units)) for arm, gain in ({"C": -9} | SHAPES[shape]).items()}
    client = trained(units, gains, model=None, eligible={"C": "adult"})
    client.export_recommendation(path := tmp_path / "rule.sql")
    best = np.where(units["adult"] & (gains["C"] > 0), "C", np.where(gains["B"] > 0, "B", "A"))
    expected = client.recommend(units)
    # The model may put each edge a year out, which is 1 in 60 people.
    assert (expected["arm"] != best).mean() <= 2 / 60
    assert (by_sql(in_sqlite, units, path) != expected["arm_name"]).mean() <= 2 / 60


def test_labels_that_want_one_arm_take_one_split(tmp_path):
    units = pd.DataFrame({"unit_id": range(SIZE), "region": [f"r{age % 12}" for age in AGE]})
    client = trained(units, {"B": AGE % 2 - 0.5, "C": -9})
    client.export_recommendation(path := tmp_path / "rule.sql", tree_depth=1)
    assert (by_sql(in_sqlite, units, path) == client.recommend(units)["arm_name"]).all()
    words = client.estimate_policy_value(tree_depth=1).tree["rule"]
    assert words[1] == "region is r0 or r10 or r2 or r4 or r6 or r8"


def test_one_arm_for_all_is_written_as_that_arm_also_under_a_budget(tmp_path):
    units, costs = pd.DataFrame({"unit_id": range(SIZE), "age": AGE}), {"cost": [0, 1, 2]}
    options = {"arms": pd.DataFrame({"arm": list("ABC")} | costs), "constraints": ["cost <= 1"]}
    client = trained(units, {"B": AGE - 40, "C": 99}, goal="best_arm", **options)
    client.export_recommendation(path := tmp_path / "rule.sql")
    assert set(client.recommend(units)["arm"]) == {"B"}
    assert path.read_text() == f"'{client.recommend(units)['arm_name'][0]}'\n"


def test_a_duration_is_refused_until_it_is_given_in_days(tmp_path):
    units = pd.DataFrame({"unit_id": range(SIZE), "tenure": pd.to_timedelta(AGE, "D")})
    client, path = trained(units, {"B": AGE - 40.5, "C": -99}), tmp_path / "rule.sql"
    with pytest.raises(InputError, match="'tenure', a duration"):
        client.export_recommendation(path)
    assert not path.exists()
    client.export_recommendation(path, people=(in_days := units.assign(tenure=AGE)))
    assert (by_sql(in_sqlite, in_days, path) == client.recommend(units)["arm_name"]).all()


@pytest.mark.parametrize("name", ["rule.sql", "policy.onnx"])
def test_a_file_that_would_split_clusters_is_refused(name, tmp_path):
    units = pd.DataFrame({"unit_id": range(SIZE), "age": AGE, "home": np.arange(SIZE) % 200})
    client = trained(units, {"B": AGE - 40.5, "C": -99}, cluster="home")
    with pytest.raises(InputError, match="cannot keep each 'home' on one arm"):
        client.export_recommendation(tmp_path / name)
    assert list(tmp_path.iterdir()) == []
    if name == "rule.sql":
        for people in (units.drop(columns="home"), units.assign(home=AGE)):
            client.export_recommendation(tmp_path / name, people=people)
            expected = client.recommend(people)["arm_name"]
            assert (by_sql(in_sqlite, people, tmp_path / name) == expected).all()
