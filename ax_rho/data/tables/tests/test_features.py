"""Features as they come: wild, skewed, in text, or from too few people."""

import numpy as np
import pandas as pd
import pytest
import torch

from ax_rho.data.tables import codec
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.features import FAR_ABOVE, FAR_BELOW, OTHER, outline
from ax_rho.data.tables.frames import kind_of
from ax_rho.data.tables.samples import SAMPLE_ROWS
from ax_rho.errors import InputError

X = [("x",)]
RNG = np.random.default_rng(0)


def fitted(values, **options):
    frame = pd.DataFrame({"x": values})
    encoding = Encoding(**options).extended(frame, X)
    return encoding, encoding.design(frame).numpy()


def standardised(values):
    return (values - values.mean()) / values.std()


def enrol(*batches):
    frames, encoding = [pd.DataFrame({"x": values}) for values in batches], Encoding()
    for number, frame in enumerate(frames):
        earlier, rows = sum(map(len, frames[:number])), pd.concat(frames[: number + 1])
        encoding = encoding.enrolling(frame, X, earlier, lambda rows=rows: rows)
    return encoding


@pytest.mark.parametrize("size", [24, 60, 5000])
@pytest.mark.parametrize(
    "law",
    [
        lambda rng, size: rng.normal(1e9, 3, size),
        lambda rng, size: rng.uniform(18, 72, size),
        lambda rng, size: rng.poisson(2, size),
        lambda rng, size: np.arange(size) < 10,
        lambda rng, size: rng.gamma(3, size=size) * (np.arange(size) % 2),
    ],
)
def test_a_well_behaved_number_is_only_standardised(law, size):
    values = law(np.random.default_rng(size), size).astype(float)
    np.testing.assert_allclose(fitted(values)[1][:, 1], standardised(values), atol=1e-6)


@pytest.mark.parametrize("share", [0.001, 0.04, 0.3, 0.8])
@pytest.mark.parametrize("code", [-999, 999999, 1e300])
@pytest.mark.parametrize("usual", [np.arange(2), np.arange(1, 6), RNG.normal(45, 12, 999)])
def test_a_wild_value_stands_apart_and_leaves_the_rest_alone(usual, code, share):
    values, wild = np.resize(usual, 4000).astype(float), np.arange(4000) < 4000 * share
    encoding, design = fitted(np.where(wild, code, values))
    assert encoding.labels == ["constant", "x", f"x={FAR_BELOW if code < 0 else FAR_ABOVE}"]
    np.testing.assert_array_equal(design[wild, 1:], [[0, 1]] * wild.sum())
    np.testing.assert_allclose(design[~wild, 1], standardised(values[~wild]), atol=1e-9)
    assert encoding.wild_counts(pd.DataFrame({"x": [code, usual[0], None]})) == {"x": 1}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sigma", [1.5, 3])
def test_a_skewed_number_becomes_its_logarithm(sigma, sign):
    normal = np.random.default_rng(1).normal(size=3000)
    values = sign * np.exp(10 + sigma * normal)
    encoding, design = fitted(values)
    assert np.corrcoef(design[:, 1], sign * normal)[0, 1] > 0.995
    assert encoding.features[0].value_at(design[7, 1]) == pytest.approx(values[7])
    assert codec.loads(codec.dumps(encoding)).scales == encoding.scales


def test_spend_that_is_mostly_zero_has_no_far_value():
    rng = np.random.default_rng(1)
    design = fitted(rng.lognormal(3, 1.1, 4000) * (rng.random(4000) < 0.2))[1]
    assert design.shape[1] == 3 and design[:, 1].max() < 7


def test_two_populations_both_keep_their_values():
    values = np.r_[RNG.uniform(0, 1, 700), RNG.uniform(100, 200, 300)]
    assert (np.diff(fitted(np.sort(values))[1][:, 1]) > 0).all()


def test_a_wild_value_met_later_is_bounded():
    encoding, _ = fitted(RNG.uniform(18, 72, 1000))
    design = encoding.design(pd.DataFrame({"x": [999999, -999, 130, 75]}))[:, 1]
    assert design[:2].tolist() == [0, 0] and 1.8 < design[3] < design[2] < 4


def test_a_prior_keeps_numbers_as_given():
    values = np.r_[RNG.lognormal(0, 3, 300), -999]
    np.testing.assert_array_equal(fitted(values, raw=True)[1][:, 1], values)


def test_a_cost_can_be_read_back_exactly():
    frame = pd.DataFrame({"x": np.r_[RNG.lognormal(0, 2, 300), 1e7]})
    encoding = Encoding().extended(frame[:300], X).with_costs(["x"], X)
    position, origin, scale = encoding.exact_column("x")
    np.testing.assert_allclose(origin + scale * encoding.design(frame)[:, position], frame["x"])


@pytest.mark.parametrize("first", [[40.0], [40, 40.001], [None, None], [30, 999999], ["35", "41"]])
def test_a_tiny_first_batch_fixes_nothing(first):
    later = RNG.uniform(18, 72, 1000).round(1)
    encoding = enrol(first, later)
    design = encoding.design(pd.DataFrame({"x": later}))
    np.testing.assert_allclose(
        design[:, encoding.labels.index("x")], standardised(later), atol=0.02
    )


def test_a_few_numeric_codes_may_turn_out_to_be_labels():
    assert enrol([1, 2] * 10, ["2", "A3", "B7"] * 10).labels[1:] == ["x=1", "x=2", "x=a3", "x=b7"]
    with pytest.raises(InputError, match="'A3' in row 1"):
        enrol([1, 2] * 50, ["2", "A3"])


def test_scales_follow_a_drift_and_are_seldom_refitted():
    weeks = [RNG.uniform(7 * week, 7 * week + 7, 300) for week in range(20)]
    design = enrol(*weeks).design(pd.DataFrame({"x": [0, 70, 139]}))[:, 1]
    assert design.diff().min() > 1
    steady = [RNG.normal(size=1) for _ in range(600)]
    assert enrol(*steady[:400]).scales == enrol(*steady).scales


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (["2024-03-01", "2024-03-02 10:00", "2024-03-02T10:00:00+02:00", ""], "date"),
        (["1.5", "2"], "number"),
        (["-3", "4", None], "number"),
        (["TRUE", "false"], "number"),
        (["007", "12"], "category"),
        (["10%", "20%"], "category"),
        (["1.2.10", "1.3.0"], "category"),
        (["18-24", "25-34", "65+"], "category"),
        (["2024-01", "2024-02"], "category"),
        (pd.Categorical(["1.5", "01/02/2024"]), "category"),
    ],
)
def test_text_is_read_as_it_is_meant(text, kind):
    assert kind_of(pd.Series(text)) == kind


def test_iso_text_and_datetimes_are_one():
    text = pd.Series(["2024-03-01", "2024-03-05T02:00:00+02:00", None, "2024-03-03 12:00"] * 10)
    days = pd.to_datetime(text, format="ISO8601", utc=True)
    encoding, design = fitted(text)
    np.testing.assert_array_equal(design, fitted(days)[1])
    np.testing.assert_array_equal(design, encoding.design(pd.DataFrame({"x": days})))
    assert encoding.features[0].value_at(design[1, 1]) == pytest.approx(19787)


@pytest.mark.parametrize(
    "odd", ["01/02/2024", "1.2.2024", "2024/02/01", "1 Feb 2024", "Feb 1, 2024", "01-Feb-24"]
)
def test_other_dates_are_refused_with_the_remedy(odd):
    for column in ([odd], ["2024-01-01", "2024-01-02", odd]):
        with pytest.raises(InputError, match=rf"'{odd}' in row .*pd\.to_datetime"):
            fitted(column)


def test_a_decimal_comma_is_refused():
    with pytest.raises(InputError, match=r"'1,5' in row 0.*decimal"):
        fitted(["1,5", "2"])


def test_outlines_of_parts_encode_as_the_whole_does():
    size = 3 * SAMPLE_ROWS + 900
    frame = pd.DataFrame({"unit_id": range(size), "skewed": RNG.lognormal(0, 2, size), "flag": 0})
    frame = frame.assign(text=RNG.normal(size=size).astype(str), town="a")
    frame.loc[5, ["skewed", "flag", "text", "town"]] = np.nan, 1, "1e+09", "b"
    known = dict.fromkeys(frame.columns[1:])
    parts = [outline(frame[start::3], known) for start in range(3)]
    terms = [(name,) for name in known]
    whole = Encoding().extended(frame, terms)
    assert Encoding().extended(outline(pd.concat(parts), known), terms) == whole
    assert whole.width == 9 and torch.all(whole.design(frame)[:, 1:].std(0) > 0)


@pytest.mark.parametrize("zeros", [0, 0.4, 0.9])
@pytest.mark.parametrize("sigma", [1, 1.3, 2])
def test_the_straight_line_is_kept_beside_a_logarithm(sigma, zeros):
    rng = np.random.default_rng(2)
    values = rng.lognormal(3, sigma, 20_000) * (rng.random(20_000) > zeros)
    design = fitted(values)[1]
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, values)[0], values, atol=1e-6)


@pytest.mark.parametrize("share", [0.003, 0.03, 0.25])
@pytest.mark.parametrize("spread", [0, 100])
def test_large_values_that_many_share_are_data_and_not_missing(share, spread):
    rng = np.random.default_rng(3)
    is_large = rng.random(6000) < share
    values = np.where(is_large, rng.normal(499, spread, 6000), rng.choice([0, 5, 9, 15], 6000))
    missing = rng.random(6000) < 0.3
    encoding, design = fitted(np.where(missing, np.nan, values))
    np.testing.assert_array_equal(design[:, encoding.labels.index("x=(missing)")], missing)
    line = np.where(missing, -7, values)
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, line)[0], line, atol=1e-6)


def test_big_customers_who_come_later_get_their_line_too():
    later = np.r_[RNG.uniform(0, 100, 2970), RNG.uniform(5000, 9000, 30)]
    design = enrol(RNG.uniform(0, 100, 3000), later).design(pd.DataFrame({"x": later})).numpy()
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, later)[0], later, atol=1e-6)


def stored_numbers(feature):
    bulk = feature.bulk
    scaled = [feature.origin, feature.given_origin, feature.straight_origin]
    return np.array([*vars(bulk).values(), *scaled, feature.scale, feature.straight_scale])


@pytest.mark.parametrize("size", [1, 9, 11, 41, 301])
@pytest.mark.parametrize("sigma", [0.2, 2])
def test_no_stored_number_is_a_persons_value_however_often_they_return(size, sigma):
    values = np.random.default_rng(size).lognormal(10, sigma, size)
    frame = pd.DataFrame({"unit_id": range(size), "x": values}).iloc[[*range(size)] * 12]
    (feature,) = Encoding().extended(frame, X).features
    assert not np.isclose(stored_numbers(feature)[:, None], values, rtol=1e-7).any()
    assert (feature.scale > 0) == (size >= 10)


def test_the_one_person_who_differs_cannot_be_worked_out():
    found = [fitted(np.r_[np.zeros(500), salary])[0] for salary in (61_234.0, 60_111.0)]
    assert found[0] == found[1]


def test_a_label_needs_ten_people_and_not_ten_rows():
    frame = pd.DataFrame({"unit_id": range(19), "x": ["nine"] * 9 + ["ten"] * 10})
    encoding = Encoding().extended(pd.concat([frame] * 12), X)
    assert encoding.labels[1:] == ["x=ten", f"x={OTHER}"]
    found = encoding.design(pd.DataFrame({"x": ["nine", "ten", "unseen"]}))
    assert found[:, 1:].tolist() == [[0, 1], [1, 0], [0, 1]]


def test_parts_pool_thousands_of_labels_as_the_whole_does():
    codes = pd.Series(np.random.default_rng(4).zipf(1.3, 60_000) % 5000).astype(str)
    frame = pd.DataFrame({"unit_id": range(len(codes)), "x": codes})
    parts = pd.concat([outline(frame[start::3], {"x": None}) for start in range(3)])
    whole = Encoding().extended(frame, X)
    assert Encoding().extended(outline(parts, {"x": None}), X) == whole
    counts = codes.value_counts()
    assert set(whole.features[0].labels) == set(counts.index[counts >= 10])


def test_ids_are_refused_as_a_feature():
    with pytest.raises(InputError, match="Is it an id"):
        fitted([f"user {n}" for n in range(600)])
