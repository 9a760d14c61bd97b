"""A draw that is balanced within strata."""

import numpy as np
import pandas as pd
import pytest

from ax_rho import BatchClient, InputError, top_two_strategy, uniform_strategy
from integration_tests.helpers import by_arm, new_client, people, probabilities, run

PRICES = pd.DataFrame({"arm": list("ABCD"), "cost": [0, 1, 1, 3]})


def sites(number, size=800):
    units = people(number, size)
    return units.assign(
        site=units.index // 20, home=units["unit_id"] // 4 * 2 + (units.index % 4 > 2)
    )


def off_by(client, units, given, by):
    """The largest gap between an arm's count in a stratum and its expected count."""
    logged = probabilities(client, given["trial_index"].iloc[0]).droplevel(0).loc[units["unit_id"]]
    drawn = given["arm"].to_numpy()[:, None] == logged.columns.to_numpy()
    return (drawn - logged).groupby([units[c].to_numpy() for c in by]).sum().abs().max(axis=None)


def test_a_site_of_twenty_gets_five_of_each_of_four_arms():
    units = sites(0)
    given = new_client(uniform_strategy(strata=["site"]), "ABCD").get_next_batch(units)
    assert (pd.crosstab(units["site"], given["arm"]) == 5).all(axis=None)


def test_personal_probabilities_a_budget_and_a_reload(strategy, tmp_path):
    options = {"features": ["age"], "strata": ["region", "x"], "arms": PRICES}
    client = new_client(strategy(**options), "ABCD", constraints=["cost <= 0.5"])
    run(
        client,
        1,
        800,
        y=lambda rows, rng: rng.normal((rows["arm"] == "B") * (rows["age"] - 40) / 9),
    )
    client.save_to_json_file(tmp_path / "e.json")
    other, units = BatchClient.load_from_json_file(tmp_path / "e.json"), sites(1)
    given = client.get_next_batch(units)
    assert off_by(client, units, given, ["region", "x"]) < 1
    assert given.merge(PRICES)["cost"].mean() <= 0.5
    assert other.get_next_batch(units[::-1])["arm"][::-1].tolist() == given["arm"].tolist()


def test_clusters_are_counted_whole_and_keep_a_budget():
    strategy = top_two_strategy(strata=["site"], cluster="home", arms=PRICES)
    client, units = new_client(strategy, "ABCD", constraints=["cost <= 0.5"]), sites(0, 4000)
    given, first = client.get_next_batch(units), ~units["home"].duplicated()
    assert off_by(client, units[first], given[first], ["site"]) < 1
    assert 0.47 < given.merge(PRICES)["cost"].mean() <= 0.5


def test_a_cluster_in_two_strata_is_named():
    client = new_client(uniform_strategy(strata=["x"], cluster="home"))
    with pytest.raises(InputError, match=r"'home'.*several strata of \['x'\]"):
        client.get_next_batch(sites(0))
    assert not client.experiment.trials


def test_an_open_batch_takes_each_stratum_whole():
    client, units = new_client(uniform_strategy(strata="site"), "ABCD"), sites(0, 100)
    client.get_next_batch(units[:40], expected_units=100)
    assert (client.add_units(units[40:80])["arm"].value_counts() == 10).all()
    with pytest.raises(InputError, match="hand over each stratum whole"):
        client.add_units(units[80:].assign(site=1))
    assert len(client.get_assignments()) == 80


def test_strata_hold_on_dask(tmp_path, monkeypatch):
    dd = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr("ax_rho.batch.partitioned.table.ROWS_IN_A_PART", 80)
    client, units = new_client(uniform_strategy(strata=["site"]), "ABCD"), sites(0)
    client.store_rows_in(tmp_path)
    with pytest.raises(InputError, match="800 rows have site = 7"):
        client.get_next_batch(dd.from_pandas(units.assign(site=7), npartitions=2))
    given = client.get_next_batch(dd.from_pandas(units, npartitions=3)).compute()
    assert (pd.crosstab(units["site"], given["arm"]) == 5).all(axis=None)
    client.attach_outcomes(given.assign(y=by_arm(B=9)(given, np.random.default_rng(0))))
    assert client.get_best_parameterization()[0] == {"arm": "B"}
