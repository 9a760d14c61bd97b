"""Outcome tables as a warehouse gives them."""

import io
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from ax_rho import InputError, uniform_strategy
from integration_tests.helpers import choice, new_client, people


@pytest.fixture(params=["pandas", "dask"])
def given(request):
    return lambda table: table if request.param == "pandas" else dd.from_pandas(table, 3)


def orders_of(ids, size=500):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"unit_id": rng.choice(ids, size), "y": rng.exponential(20, size)})


def test_orders_are_summed_and_outsiders_are_counted(given):
    client = new_client(uniform_strategy())
    client.get_next_batch(people(0, 300))
    orders = orders_of([*range(400), np.nan])
    ours = orders[orders["unit_id"] < 300]
    with pytest.raises(InputError, match="combine='sum'"):
        client.attach_outcomes(given(ours))
    with pytest.raises(InputError, match="unknown_ids='skip'"):
        client.attach_outcomes(given(orders.dropna()), combine="sum")
    for _ in range(2):  # A retry adds nothing.
        counts = client.attach_outcomes(given(orders), combine="sum", unknown_ids="skip")
        assert counts.to_dict() == {"attached": len(ours), "skipped": 500 - len(ours)}
    client.close_batch(missing="zero")
    expected = ours.groupby("unit_id")["y"].sum().reindex(range(300), fill_value=0)
    np.testing.assert_allclose(client.get_log()["y"], expected)


def test_skipping_does_not_hide_the_wrong_file_or_mangled_ids(given):
    client = new_client(uniform_strategy())
    client.get_next_batch(people(0).assign(unit_id=[f"{n:03}" for n in range(200)]))
    with pytest.raises(InputError, match="None of the outcomes table's 500 rows"):
        client.attach_outcomes(given(orders_of(range(300, 900))), combine="sum", unknown_ids="skip")
    with pytest.raises(InputError, match="Leading zeros"):
        client.attach_outcomes(given(orders_of(range(200))), combine="sum", unknown_ids="skip")


def test_ids_that_differ_in_case_alone_may_be_other_people():
    client = new_client(uniform_strategy())
    client.get_next_batch(pd.DataFrame({"unit_id": ["aB", "Cd"]}))
    table = pd.DataFrame({"unit_id": ["Ab", "Cd"], "y": 1.0})
    assert client.attach_outcomes(table, unknown_ids="skip")["skipped"] == 1


def test_a_column_that_is_not_a_metric_is_named(given):
    client = new_client(uniform_strategy(features=["age"]))
    table = client.get_next_batch(people(0)).assign(Y=1.0, age=people(0)["age"])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        client.attach_outcomes(given(table))
    with pytest.warns(UserWarning, match=r"configure_tracking_metrics\(\['spend'\]\)"):
        client.attach_outcomes(given(table.assign(spend=2.0)))


@pytest.mark.parametrize("column", ["arm", "arm_name"])
def test_a_table_that_names_another_arm_is_refused(given, column):
    client, units = new_client(uniform_strategy(), "AB"), people(0)
    pieces = client.get_next_batch(units[:100], expected_units=200), client.add_units(units[100:])
    table = pd.concat(pieces)[["unit_id", column]].assign(y=1.0)
    one, other = table[column].unique()
    table.loc[[17, 120, 150], column] = table[column].map({one: other, other: one})
    with pytest.raises(InputError, match=r"^3 of .* in row 17, but unit 17 got"):
        client.attach_outcomes(given(table))
    assert "y" not in client.get_log()


def test_arms_that_a_file_has_respelled_are_the_same_arms():
    parameters = [
        choice("dose", [0.1, 1 / 3], ordered=True),
        choice("gift", [False, True]),
        choice("code", ["007", "None", "1.50"]),
    ]
    client = new_client(uniform_strategy(), parameters=parameters)
    text = client.get_next_batch(people(0)).assign(y=1.0).to_csv(float_format="%.7g")
    client.attach_outcomes(pd.read_csv(io.StringIO(text)).astype({"gift": int}))
    assert client.experiment.trials[0].status.is_completed


def test_orders_in_any_order_are_one_upload_and_an_empty_amount_is_awaited(given):
    client = new_client(uniform_strategy())
    client.get_next_batch(people(0, 4))
    amounts = [19.99, 4.35, -19.99, -4.35, 30, None, 5, None]
    orders = pd.DataFrame({"unit_id": [0, 0, 0, 0, 1, 1, 2, 2], "y": amounts})
    for seed in range(4):
        client.attach_outcomes(given(orders.sample(frac=1, random_state=seed)), combine="sum")
    np.testing.assert_allclose(client.get_log()["y"], [0, np.nan, np.nan, np.nan], atol=1e-12)
    client.attach_outcomes(given(orders[6:].fillna(2)), combine="sum")
    client.close_batch(missing="zero")  # The amount that is known is not lost with the empty one.
    np.testing.assert_allclose(client.get_log()["y"], [0, 30, 7, 0], atol=1e-12)


def test_closing_with_zeros_covers_a_metric_that_had_no_event():
    client = new_client(uniform_strategy())
    client.configure_tracking_metrics(["complaint"])
    for number in range(2):
        batch = client.get_next_batch(people(number))
        client.attach_outcomes(batch.assign(y=1.0))
        client.attach_outcomes(batch[:number].assign(complaint=1))
        client.close_batch(missing="zero")
    assert client.get_log()["complaint"].value_counts().to_dict() == {0: 399, 1: 1}


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.complete_trial(0),
        lambda client: client.attach_data(trial_index=0, raw_data={"y": 1.0}),
        lambda client: client.mark_trial_early_stopped(0),
    ],
)
def test_axs_verbs_on_a_batch_of_units_name_the_right_ones(call):
    client = new_client(uniform_strategy())
    client.get_next_batch(people(0))
    with pytest.raises(InputError, match=r"attach_outcomes.*close_batch"):
        call(client)
    assert client.get_plans()["n_waiting"].tolist() == [200]


def test_columns_that_are_not_used_are_never_converted():
    polars = pytest.importorskip("polars")
    odd = polars.Series([object()] * 20, dtype=polars.Object)
    units = polars.DataFrame(
        {"unit_id": range(20), "tags": [["a"]] * 20, "odd": odd, "y": [1] * 20}
    )
    client = new_client(uniform_strategy())
    client.get_next_batch(units)
    with pytest.warns(UserWarning, match="'tags', 'odd'"):
        assert client.attach_outcomes(units)["attached"] == 20


def test_a_table_that_cannot_fit_is_refused_at_once(monkeypatch):
    client = new_client(uniform_strategy())
    client.get_next_batch(people(0))
    monkeypatch.setattr("ax_rho.data.tables.memory.SURELY_FITS", 0)
    monkeypatch.setattr("ax_rho.data.tables.memory._memory_limit", lambda: 1000)
    for verb in (client.get_probabilities, client.get_assignments, client.get_log):
        with pytest.raises(InputError, match=r"200 rows .* export_log"):
            verb()


def test_a_spreadsheets_headers_are_read_and_its_totals_refused():
    client, text = (
        new_client(uniform_strategy(features=["last_spend"])),
        "Unit Id,Last Spend\n1,5\n2,7\n",
    )
    with pytest.raises(InputError, match="'Total' in row 2, which looks like a row of totals"):
        client.get_next_batch(pd.read_csv(io.StringIO(text + "Total,12\n")))
    assert client.get_next_batch(pd.read_csv(io.StringIO(text)))["unit_id"].tolist() == [1, 2]
