from dataclasses import dataclass

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from ax.exceptions.core import DataRequiredError
from scipy.optimize import linprog

from ax_rho import (
    BatchClient,
    InputError,
    real_strategy,
    register,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.data.blocks import Logged
from ax_rho.inference.tests.logs import level_for
from ax_rho.inference.upgrades import Upgrades, score_spending, shares_within
from integration_tests.helpers import new_client, outcomes_for, people, run

PRICES = pd.DataFrame({"arm": list("ABC"), "cost": [0.0, 1.0, 4.0]})


def effect(rows):
    """B gives 2 where x is 1, and costs 1 elsewhere. C gives 3 where x is 1."""
    return (rows["arm"] == "B") * (3 * rows["x"] - 1) + (rows["arm"] == "C") * 3 * rows["x"]


def outcome(rows, rng):
    return 5 + effect(rows) + rng.normal(size=len(rows))


def finished(strategy=uniform_strategy, objective="y", sign=1, **options):
    strategy = strategy(batches=3, features=["x", "region"], arms=PRICES, **options)
    client = new_client(strategy, objective=objective, status_quo="A")
    client.configure_tracking_metrics(["cost"])
    run(client, 3, 1200, y=lambda rows, rng: sign * outcome(rows, rng))
    return client


@pytest.fixture(scope="module")
def client():
    return finished()


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy, real_strategy])
def test_effects_and_curve_find_the_truth_under_every_strategy(strategy):
    client, units = finished(strategy, floor=0.3), people(9, 50).set_axis(range(100, 150))
    table = client.predict_effects(units)
    assert list(table) == ["unit_id", "arm_name", "arm", "effect", "sem"]
    assert table["arm"].tolist() == ["B", "C"] * 50
    truth = effect(table.join(units["x"]))
    assert (abs(table["effect"] - truth) < 4 * table["sem"]).all() and table["sem"].max() < 0.3
    curve = client.estimate_gain_curve(at=[0.25, 0.5], level=level_for(2 * 3))
    assert curve.helps
    assert curve.table["gain_low"].lt([0.75, 1.5]).all()
    assert curve.table["gain_high"].gt([0.75, 1.5]).all()


def test_errors_are_those_of_the_joint_posterior(client):
    units, model = people(9, 5), client.get_model()
    posterior = model.posterior(model.inputs(units))
    covariance = posterior.distribution.covariance_matrix
    contrasts = torch.tensor([[1.0, 0, -1], [0, 1, -1]]).double()
    table = client.predict_effects(units, reference="C")
    np.testing.assert_allclose(table["effect"], (posterior.mean[..., 0] @ contrasts.T).flatten())
    variance = ((contrasts @ covariance) * contrasts).sum(-1).flatten()
    np.testing.assert_allclose(table["sem"] ** 2, variance, rtol=1e-3)


@dataclass(frozen=True)
class Shifted:
    """Every arm's mean has a doubt of its own, with variance 1, and one of 100 that all share."""

    def predict(self, design):
        return torch.arange(3.0).double().expand(len(design), -1)

    def variance(self, design):
        return 101 + 0 * self.predict(design)

    def draw(self, design, n_draws, generator):
        noise = torch.randn(n_draws, 1, 4, generator=generator, dtype=torch.float64)
        return self.predict(design) + noise[..., :3] + 10 * noise[..., 3:]


@register("tests.ShiftedModel")
@dataclass(frozen=True)
class ShiftedModel:
    def fit(self, observations, generator):
        return Shifted()


def test_what_arms_share_cancels_in_any_model():
    client = finished(model=ShiftedModel())
    table = client.predict_effects(people(9, 200))
    assert table["effect"].tolist() == [1, 2] * 200
    np.testing.assert_allclose(table["sem"], 2**0.5, rtol=0.1)


def test_a_new_label_adds_doubt_and_no_rows_give_no_rows():
    client = new_client(uniform_strategy(features=["region"]), "AB")
    gain = {"north": 2, "south": -2, "west": 0}
    run(
        client,
        1,
        600,
        y=lambda r, g: (r["arm"] == "B") * r["region"].map(gain) + g.normal(size=600),
    )
    table = client.predict_effects(pd.DataFrame({"region": ["north", "east"]}))
    assert table["sem"].iloc[1] > 3 * table["sem"].iloc[0]
    assert client.predict_effects(people(0)[:0]).empty


def test_dask_and_a_reload_give_the_same(client, tmp_path):
    spread = new_client(uniform_strategy(features=["x", "region"], arms=PRICES), status_quo="A")
    spread.store_rows_in(tmp_path / "rows")
    batch = spread.get_next_batch(dd.from_pandas(units := people(0, 900), 3)).compute()
    batch = batch.sort_values("unit_id", ignore_index=True)
    spread.attach_outcomes(dd.from_pandas(outcomes_for(units, batch, y=outcome), 2))
    assert spread.estimate_gain_curve().helps

    client.save_to_json_file(path := str(tmp_path / "saved.json"))
    loaded = BatchClient.load_from_json_file(path)
    lazy = loaded.predict_effects(dd.from_pandas(units, 3))
    pd.testing.assert_frame_equal(lazy.compute(), client.predict_effects(units), check_dtype=False)
    pd.testing.assert_frame_equal(*(c.estimate_gain_curve().table for c in (loaded, client)))


def test_the_curve_by_budget_buys_the_best_value_first(client):
    curve = client.estimate_gain_curve(cost="cost", at=[0.25, 0.5, 1.25, 2])
    # B for those with x = 1 gains 2 for each 1 spent, and then C in its place 1 for each 3.
    np.testing.assert_allclose(curve.table["gain"], [0.5, 1, 1.25, 1.5], atol=0.1)
    np.testing.assert_allclose(curve.table["spent"][:3], [0.25, 0.5, 1.25])
    np.testing.assert_allclose(curve.table["share_treated"][:3], [0.25, 0.5, 0.5], atol=0.02)
    # Without features, B gains 0.5 for 1, and then C 1 more for 3.
    np.testing.assert_allclose(curve.table["untargeted"], [0.125, 0.25, 0.583, 0.833], atol=0.1)


def test_a_minimised_metric_keeps_its_own_sign(client):
    mirrored = finished(objective="-y", sign=-1)
    ours, theirs = mirrored.estimate_gain_curve(), client.estimate_gain_curve()
    assert ours.helps
    np.testing.assert_allclose(ours.table["gain"][:4], -theirs.table["gain"][:4], atol=0.05)
    effects = [c.predict_effects(people(9, 9))["effect"] for c in (mirrored, client)]
    np.testing.assert_allclose(effects[0], -effects[1], atol=1e-3)


def test_people_are_given_only_arms_that_were_open_to_them():
    strategy = uniform_strategy(features=["x"], eligible={"C": "may_call"})
    client = new_client(strategy, status_quo="A")
    units = people(0, 4000).assign(may_call=lambda rows: rows["age"] > 40)
    client.attach_outcomes(outcomes_for(units, client.get_next_batch(units), y=outcome))
    (row,) = client.estimate_gain_curve(at=[0.5]).table.itertuples()
    assert row.status == "ok" and row.gain == pytest.approx(1.25, abs=0.12)


def test_useless_features_earn_nothing_and_bad_input_is_named(client):
    blind = new_client(uniform_strategy(features=["age", "region"]), status_quo="A")
    with pytest.raises(DataRequiredError):
        blind.predict_effects(people(0))
    with pytest.raises(DataRequiredError):
        blind.estimate_gain_curve()
    run(blind, 2, 1000, y=outcome)
    assert not blind.estimate_gain_curve().helps
    for options in [{"cost": "y"}, {"at": [0.5, 2]}, {"at": []}, {"at": ["most"]}, {"level": 95}]:
        with pytest.raises(InputError, match=f"{next(iter(options))} is "):
            client.estimate_gain_curve(**options)
    with pytest.raises(InputError, match="metric 'cost' is not"):
        client.predict_effects(people(0), metric="cost")
    with pytest.raises(InputError, match="region"):
        client.predict_effects(people(0).drop(columns="region"))


def test_upgrades_solve_the_linear_programme_and_score_as_its_rule():
    generator, (n, n_arms) = torch.Generator().manual_seed(0), (30, 5)
    values, prices = torch.rand(2, n, n_arms, generator=generator, dtype=torch.float64)
    prices[:, 0] = 0
    upgrades = Upgrades.of(values, prices, only_gains=True)
    bands = upgrades.bands(upgrades.edges(256))
    budgets = torch.tensor([1.0, 4.0, 30.0]).double()
    shares = shares_within(upgrades.totals(bands, 256, 0)[:, 0], budgets)
    path = torch.nn.functional.one_hot(upgrades.arms, n_arms).double()
    rules = path[:, :1] + torch.einsum("nuk,nua->nka", shares[bands], path.diff(dim=1))
    one_each = np.kron(np.eye(n), np.ones(n_arms))
    for budget, rule in zip(budgets, rules.unbind(1), strict=True):
        gains, costs = values.numpy().ravel(), prices.numpy().reshape(1, -1)
        best = linprog(-gains, costs, [float(budget)], one_each, np.ones(n))
        assert float((rule * values).sum()) == pytest.approx(-best.fun)

    arm = torch.randint(n_arms, (n,), generator=generator)
    logged = Logged(arm, values.softmax(1), values[:, 0], values)
    ours, given = score_spending(logged, 0, [(upgrades, bands, shares)]), (torch.arange(n), arm)
    weight = rules.transpose(1, 2)[given] / logged.probabilities[given][:, None]
    torch.testing.assert_close(ours.weight[:, 1:], weight)
    torch.testing.assert_close(ours.prediction[:, 1:], (rules * values[:, None]).sum(-1))
