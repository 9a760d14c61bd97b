"""Every type of column and id, through every store."""

import datetime
import enum
import uuid
from decimal import Decimal

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pandas.testing import assert_frame_equal

from ax_rho.data.tables import codec, parquet
from ax_rho.data.tables.frames import is_time_of_day, kind_of, numbers, select, storable
from ax_rho.data.tables.ids import keys_of
from ax_rho.data.tables.stacking import stacked
from ax_rho.errors import DamagedStateError, InputError

DAYS = [datetime.date(2024, 3, 1), None, datetime.date(1969, 12, 31)]
MOMENTS = [datetime.datetime(2024, 3, 1, 12), None, datetime.datetime(1999, 1, 1)]
TIMES = [datetime.time(1, 2, 3), None, datetime.time(23)]
SPANS = [datetime.timedelta(days=2), None, datetime.timedelta(seconds=-5)]
MONEY = [Decimal("1234567890123456789012.50"), None, Decimal("-0.01")]


def objects(*values):
    return pd.Series(values, dtype=object)


def backed(values, kind):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, kind)))


COLUMNS = {
    **{kind: pd.Series([1, 0, 1], dtype=kind) for kind in ("bool", "int8", "uint64", "float16")},
    **{kind: pd.Series([1, None, 0], dtype=kind) for kind in ("boolean", "UInt8", "Float32")},
    **{k: pd.Series(["a", None, ""], dtype=k) for k in ("string[python]", "string[pyarrow]")},
    "Int64": pd.Series([2**62 + 1, None, 0], dtype="Int64"),
    "text": pd.Series(["a", np.nan, "=1"]),
    "text objects": objects("a", np.nan, "é"),
    "seconds": pd.Series(MOMENTS, dtype="datetime64[s]"),
    "zoned": pd.Series(MOMENTS).dt.tz_localize("Europe/Paris"),
    "durations": pd.Series(SPANS, dtype="timedelta64[s]"),
    "periods": pd.Series(["2024-01", None, "2023-05"], dtype="period[M]"),
    "intervals": pd.Series(pd.IntervalIndex.from_breaks([0.0, 1, 2, 4], closed="left")),
    "sparse": pd.Series(pd.arrays.SparseArray([7, 7, 3], fill_value=7)),
    "ordered": pd.Series(pd.Categorical(["hi", None, "lo"], ["lo", "mid", "hi"], ordered=True)),
    "codes": pd.Series(pd.Categorical([102, 101, None], [101, 102])),
    "bins": pd.cut(pd.Series([1, 5, 9]), 2),
    "mixed category": pd.Series(pd.Categorical([1, "1", None])),
    "decimals": objects(*MONEY),
    "big integers": objects(2**70, -(10**5000), 3),
    "bytes": objects(b"\xff\x00", None, b""),
    "uuids": objects(uuid.UUID(int=1), None, uuid.UUID(int=2**127)),
    "dates": objects(*DAYS),
    "moments": objects(*MOMENTS),
    "times": objects(*TIMES),
    "spans": objects(*SPANS),
    "mixed": objects(1, "1", True),
    "nested": objects([1, "a"], {"k": (2.5, None)}, None),
    "empty": objects(None, None, None),
    **{
        f"arrow {kind}": backed(values, kind)
        for values, kinds in [
            (DAYS, [pa.date32(), pa.date64()]),
            (MOMENTS, [pa.timestamp("s"), pa.timestamp("ns", "Asia/Tokyo")]),
            (TIMES, [pa.time32("s"), pa.time64("ns")]),
            (SPANS, [pa.duration("s")]),
            (MONEY, [pa.decimal128(30, 2), pa.decimal256(50, 2)]),
            ([1, None, 2], [pa.int16(), pa.float32(), pa.dictionary(pa.int8(), pa.int64())]),
            (["a", None, "b"], [pa.string(), pa.dictionary(pa.int8(), pa.string())]),
            ([b"ab", None, b"\xff\xfe"], [pa.binary(2), pa.large_binary()]),
            ([[1], None, []], [pa.list_(pa.int32())]),
            ([{"a": 1}, None, {"a": 2}], [pa.struct({"a": pa.int8()})]),
            ([None] * 3, [pa.null()]),
        ]
        for kind in kinds
    },
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_loads_as_it_was(name, tmp_path):
    frame = storable(pd.DataFrame({"id": range(3), name: COLUMNS[name]}))
    inside = codec.loads(codec.dumps(frame))
    for loaded in (inside, parquet.read(parquet.write(inside, str(tmp_path), "units"))):
        assert loaded.dtypes.tolist() == frame.dtypes.tolist()
        assert loaded[name].isna().tolist() == frame[name].isna().tolist()
        assert loaded[name].dropna().tolist() == frame[name].dropna().tolist()


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1j]),
        objects(enum.Enum("Colour", "RED").RED),
        objects("\ud800"),
        backed([(1, 2, 3)], pa.month_day_nano_interval()),
    ],
)
def test_what_cannot_be_stored_is_refused_by_name(column):
    with pytest.raises(InputError, match=r"'odd'.* cannot be stored"):
        codec.dumps(storable(column.to_frame("odd")))


@pytest.mark.parametrize(
    ("ids", "text"),
    [
        (objects(Decimal(7), Decimal("1E+3"), Decimal("8.00")), ["7", "1000", "8"]),
        (objects(Decimal(f"{10**30 + 1}.0"), 2**70, 5), [str(10**30 + 1), str(2**70), "5"]),
        (objects(2**64, -3), [str(2**64), "-3"]),
        (backed([Decimal(10**20 + 1)], pa.decimal128(38, 9)), [str(10**20 + 1)]),
        (objects(b"abc", b"12"), ["abc", "12"]),
        (objects(uuid.UUID(int=5)), ["00000000-0000-0000-0000-000000000005"]),
    ],
)
def test_an_id_is_the_same_as_its_text(ids, text):
    assert keys_of(ids).tolist() == keys_of(pd.Series(text)).tolist()


def test_binary_ids_are_told_apart():
    ids = [n.to_bytes(4, order) for order in ("big", "little") for n in range(1, 200)]
    assert len(set(keys_of(objects(*ids)))) == len(ids)


def test_keys_are_those_of_format_1():
    keys = keys_of(pd.Series(["a", "007", "1234567890123456789", "-5"]))
    assert keys.tolist() == [
        13950350942979735504,
        4175678020806771434,
        12572598113853713432,
        18446744073709551611,
    ]


@pytest.mark.parametrize("name", ["arrow date32[day]", "arrow date64[ms]", "dates"])
def test_dates_are_days_since_1970(name):
    np.testing.assert_array_equal(numbers(COLUMNS[name], dates=True), [19783, np.nan, -1])


def test_polars_and_arrow_tables_keep_every_digit():
    polars = pytest.importorskip("polars")
    columns = {"Unit_ID": [2**62 + 1, None], "town": ["a", None], "other": [0.5, None]}
    for table in (pa.table(columns), polars.DataFrame(columns)):
        found = select(table, ["unit_id", "town"], "It")
        assert found.to_dict("list") == {"unit_id": [2**62 + 1], "town": ["a"]}
    with pytest.raises(InputError, match="not Series"):
        select(polars.Series([1]), [], "It")


class Buckets(MemoryFileSystem):
    """As s3fs: paths start with a bucket, `makedirs` creates one, and listings are cached."""

    protocol, root_marker, store, pseudo_dirs = "buckets", "", {}, [""]
    listing = None

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("buckets://").rstrip("/")

    def _open(self, path, *arguments, **options):
        if not self.exists(path.partition("/")[0]):
            raise FileNotFoundError("The specified bucket does not exist")
        return super()._open(path, *arguments, **options)

    def size(self, path):
        self.listing = set(self.store) if self.listing is None else self.listing
        if path not in self.listing:
            raise FileNotFoundError(path)
        return super().size(path)

    def invalidate_cache(self, path=None):
        self.listing = None


def test_an_object_store_gains_no_bucket_and_its_old_listing_is_no_damage():
    fsspec.register_implementation("buckets", Buckets, clobber=True)
    system, frame = fsspec.filesystem("buckets"), pd.DataFrame({"x": [1]})
    with pytest.raises(InputError, match="typo/rows: check that its bucket"):
        parquet.write(frame, parquet.folder_url("buckets://typo/rows"), "units")
    assert not system.exists("typo")
    system.mkdir("real")
    for _ in range(2):
        reference = parquet.write(frame, parquet.folder_url("buckets://real/rows"), "units")
        assert_frame_equal(parquet.read(reference), frame)
    system.rm(reference["parquet"])
    system.invalidate_cache()
    with pytest.raises(DamagedStateError, match="missing"):
        parquet.read(reference)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.to_datetime(["2024-03-01", "2024-03-01 10:00:00.5"], format="ISO8601")),
        pd.Series(pd.to_timedelta(["1 days", "36 hours"])),
        pd.Series([16_000_000, 0.5], dtype="float32"),
        pd.Series([-(2**63), 10**18]),
        objects(7, "a", 7.5, datetime.date(2024, 3, 1), 2**64, b"\xff"),
    ],
)
def test_an_ids_key_does_not_depend_on_the_others_in_its_column(column):
    alone = [keys_of(column[row : row + 1].infer_objects())[0] for row in range(len(column))]
    assert keys_of(column).tolist() == alone == keys_of(column.astype(object)).tolist()


def test_times_of_day_are_numbers():
    for column in (objects(*TIMES), backed(TIMES, pa.time32("s")), ["1:02:03", "", "23:00"]):
        np.testing.assert_allclose(numbers(pd.Series(column)) * 86_400, [3723, np.nan, 82_800])
        assert kind_of(pd.Series(column)) == "number" and is_time_of_day(pd.Series(column))
    assert kind_of(pd.Series(["1:10", "1:20"])) == "category"


@pytest.mark.parametrize(
    "others", [[2**63 + 1], [-1], [0.5], ["a"], [None], [np.nan], pd.array([None, 1], "Int8")]
)
@pytest.mark.parametrize("first", [[2**60 + 1], [2**63 + 3], [True], pd.Categorical([7])])
def test_stacking_changes_no_value(first, others):
    tables = [pd.DataFrame({"x": first}), pd.DataFrame({"x": others}), pd.DataFrame({"y": [1]})]
    expected = [None if pd.isna(x) else x for table in tables[:2] for x in table["x"].tolist()]
    found = stacked(tables)["x"].tolist()
    assert [None if pd.isna(x) else x for x in found] == [*expected, None]
