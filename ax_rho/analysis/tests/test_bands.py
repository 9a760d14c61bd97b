import numpy as np
import pandas as pd
import pytest

from ax_rho.data.bands import Bands, cut_between

COLUMNS = {
    "age": lambda rng, n: rng.integers(18, 80, n),
    "salary": lambda rng, n: rng.normal(60_000, 12_000, n).round(),
    "mostly_zero": lambda rng, n: rng.lognormal(3, 2, n).round(2) * (rng.random(n) < 0.3),
    "tiny": lambda rng, n: rng.normal(1, 1e-9, n),
    "gappy": lambda rng, n: np.where(rng.random(n) < 0.02, np.nan, rng.normal(size=n)),
    "joined": lambda rng, n: (
        pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, n), "D")
    ),
    "town": lambda rng, n: rng.zipf(2, n).astype(str),
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("size", [5, 45, 300, 3000])
def test_no_group_is_shown_for_fewer_than_ten_and_no_cut_is_one_persons(name, size):
    column = pd.Series(COLUMNS[name](np.random.default_rng(size), size), name=name)
    bands = Bands.of(column, 4)
    codes, labels = bands.split(column)
    counts = pd.Series(np.array(labels)[codes]).value_counts()
    assert all(counts[label] >= 10 for label in bands.labels)
    assert size < 300 or len(bands.labels) >= 2
    if column.dtype.kind in "if":
        assert not [cut for cut in bands.cuts or () if 0 < (column == cut).sum() < 10]


def test_bands_are_about_even_and_read_as_words():
    ages = pd.Series(np.arange(1200) % 60 + 20, name="age")
    bands = Bands.of(ages, 3)
    words = ["age up to 40", "age over 40, up to 60", "age over 60"]
    assert list(map(bands.described, bands.labels)) == words
    assert bands.split(pd.Series([40, 40.5, 99, None]))[0].tolist() == [0, 1, 2, 3]
    days = pd.Series(pd.date_range("2024-01-01", periods=100).strftime("%Y-%m-%d"), name="joined")
    assert Bands.of(days.repeat(10), 2).labels == ("up to 2024-02-17", "after 2024-02-17")


@pytest.mark.parametrize(
    ("values", "expected"),
    [([45, 46], 45.5), ([0.3, 0.4], 0.35), ([59_990, 60_020], 60_000.5), ([-np.e, np.pi], 0)],
)
def test_a_cut_is_short_and_off_the_columns_steps(values, expected):
    assert cut_between(*values, np.array(values, float)) == expected
