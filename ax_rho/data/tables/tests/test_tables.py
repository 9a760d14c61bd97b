import numpy as np
import pandas as pd
import pytest
import torch

from ax_rho.data.tables import codec
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.formula import parse
from ax_rho.data.tables.frames import numbers, select, storable
from ax_rho.data.tables.ids import keys_of
from ax_rho.errors import DamagedStateError, InputError

TERMS = [("age",), ("town",), ("member",)]
FIRST = pd.DataFrame({"age": [10, 30], "town": ["b", "a"], "member": [True, True]})
FIRST = pd.concat([FIRST] * 10)
LATER = pd.DataFrame({"age": [None, 40], "town": ["c", None], "member": [False, None]})
LATER = pd.concat([LATER] * 10)


def test_a_design_worked_by_hand():
    encoding = Encoding().extended(FIRST, TERMS).extended(LATER, TERMS)
    assert dict(zip(encoding.labels, encoding.design(LATER[:2]).T.tolist(), strict=True)) == {
        "constant": [1, 1],
        "age": [0, 2],
        "town=a": [0, 0],
        "town=b": [0, 0],
        "member": [-1, 0],
        "age=(missing)": [1, 0],
        "town=(missing)": [0, 1],
        "town=c": [1, 0],
        "member=(missing)": [0, 1],
    }


def test_later_batches_only_append_columns():
    first = Encoding().extended(FIRST, TERMS)
    wider = first.extended(LATER, TERMS).design(FIRST)
    assert torch.equal(wider[:, : first.width], first.design(FIRST))
    assert not wider[:, first.width :].any()


def test_a_category_is_the_same_as_number_or_text():
    encoding = Encoding().extended(pd.DataFrame({"c": ["1", "2"] * 10}), [("c",)])
    assert encoding.design(pd.DataFrame({"c": [2.0, 1.0]})).tolist() == [[1, 0, 1], [1, 1, 0]]


def test_headers_are_found_in_any_case_and_empty_rows_dropped():
    frame = pd.DataFrame({" Unit_ID": [1, None], "AGE": [3, None], "other": [0, None]})
    assert select(frame, ["unit_id", "age"], "It").to_dict("list") == {"unit_id": [1], "age": [3]}
    with pytest.raises(InputError, match="more than one column"):
        select(frame.assign(Age=1), ["age"], "It")


def test_numbers_in_text_and_dates():
    np.testing.assert_array_equal(
        numbers(pd.Series([" 1.5", "TRUE", "", None])), [1.5, 1, np.nan, np.nan]
    )
    assert numbers(pd.Series(pd.to_datetime(["1970-01-03"], utc=True))).tolist() == [2]


def test_keys_ignore_spelling_but_not_leading_zeros():
    long = 2**62
    as_text = keys_of(pd.Series(["7", " 8.0", "007", "a", str(long)]))
    assert as_text[[0, 1, 4]].tolist() == keys_of(pd.Series([7, 8, long])).tolist()
    assert len(set(as_text)) == 5


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("a*b", [("a",), ("b",), ("a", "b")]),
        ("(a + b):c + a:c", [("a", "c"), ("b", "c")]),
        ("`odd (name)`:arm", [("arm", "odd (name)")]),
    ],
)
def test_formulas_expand(formula, terms):
    assert parse(formula) == terms


def test_stored_text_is_exact_and_keeps_users_text_as_text():
    table = storable(
        pd.DataFrame({"__type": ["=1+1", None], "mixed": [1, "a"], "x": [0.1, 1e-300]})
    )
    value = {"class": "Encoding", 3: (table, torch.tensor([1 / 3]).double(), float("inf"))}
    loaded = codec.loads(codec.dumps(value))
    assert loaded["class"] == "Encoding"
    pd.testing.assert_frame_equal(loaded[3][0], table)
    assert loaded[3][1:] == value[3][1:]


def test_a_changed_character_is_noticed():
    blob = codec.pack_tensor(torch.rand(100, generator=torch.Generator().manual_seed(0)))
    text = blob["base64"]
    with pytest.raises(DamagedStateError):
        codec.unpack_tensor(blob | {"base64": text[:8] + text[8:16].swapcase() + text[16:]})


def test_a_category_is_one_whatever_its_case_or_unicode_form():
    frame = pd.DataFrame({"c": ["Süd", "SU\u0308D ", "Nord", "nord"] * 5})
    assert Encoding().extended(frame, [("c",)]).labels == ["constant", "c=nord", "c=süd"]


def test_a_number_column_with_one_odd_cell_is_not_taken_for_a_category():
    frame = pd.DataFrame({"spend": [f"{n}.5" for n in range(20)] + ["1,234.5"]})
    with pytest.raises(InputError, match=r"'1,234\.5' in row 20"):
        Encoding().extended(frame, [("spend",)])


def test_short_and_long_tables_are_encoded_and_stored_alike():
    rng, size = np.random.default_rng(0), 20_000
    long = pd.DataFrame(
        {
            "single": rng.normal(1e4, 1, size).astype("float32"),
            "count": rng.integers(0, 9, size),
            "flag": rng.random(size) < 0.5,
            "gappy": np.where(rng.random(size) < 0.3, np.nan, 1.5),
            "text": rng.choice(["a", "b"], size),
        }
    )
    encoding, short = Encoding().extended(long, [(name,) for name in long]), long[:50]
    assert torch.equal(encoding.design(short), encoding.design(long)[:50])
    for frame in (short, long):
        pd.testing.assert_frame_equal(codec.unpack_table(codec.pack_table(frame)), frame)
