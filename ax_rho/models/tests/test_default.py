"""The default model, through real experiments."""

import dask
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from ax_rho import BatchClient, Prior, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import target_of
from ax_rho.data.observations import UnitRows
from ax_rho.data.tables import codec
from ax_rho.models import checkpoints as outcomes
from ax_rho.models.belief import Bounds
from ax_rho.models.checkpoints import Checkpoints, Summary
from ax_rho.models.fitting import linear_belief, target_context
from integration_tests.helpers import new_client, outcomes_for, people, probabilities, run
from integration_tests.scale.test_dask import assert_close, pandas_twin, spread


def belief_of(client, before=None, **options):
    evidence = evidence_of(snapshot_of(client.experiment), target_of("y"))
    return linear_belief(evidence.before(before), **options)


def middle_aged(rows):
    return (rows["age"] - 40).abs() < 7


def curved(rows, rng):
    """B suits the middle-aged, and A the others."""
    return rng.normal(1.0 * ((rows["arm"] == "B") == middle_aged(rows)))


def revenue(rows, rng):
    """Heavy-tailed and curved, and B gains from the fourth batch on."""
    late = (rows["arm"] == "B") * (rows["trial_index"] >= 3)
    rate = 0.1 + 0.3 * ((rows["arm"] == "B") == middle_aged(rows)) + 0.4 * late
    return (rng.random(len(rows)) < rate) * rng.lognormal(3, 1.3, len(rows))


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy, uniform_strategy])
def test_every_strategy_finds_a_band(strategy):
    client = new_client(strategy(batches=3, features=["age", "region"]), "AB")
    run(client, 3, 600, y=curved)
    table = people(9, 500)
    assert ((client.recommend(table)["arm"] == "B") == middle_aged(table)).mean() > 0.9


def test_an_interaction_of_two_flags_is_found():
    def either(rows):
        return (rows["x"] == 1) ^ (rows["region"] == "north")

    client = new_client(rho_strategy(batches=2, features=["x", "region"]), "AB")
    run(client, 2, 600, y=lambda rows, rng: rng.normal((rows["arm"] == "B") * (either(rows) - 0.5)))
    table = people(9)
    assert ((client.recommend(table)["arm"] == "B") == either(table)).all()


@pytest.mark.parametrize(
    "options",
    [
        {"features": ["age"], "model": "linear"},
        {"features": ["age"], "prior": Prior(noise_variance=1, arm_effects=1)},
        {"formula": "age * arm"},
    ],
)
def test_plain_terms_stay_plain(options):
    client = new_client(uniform_strategy(**options), "AB")
    run(client, 1, 1000, y=curved)
    assert belief_of(client).basis is None


def test_where_nothing_shows_the_model_is_the_linear_one():
    beliefs = []
    for model in ("default", "linear"):
        client = new_client(uniform_strategy(features=["age", "region"], model=model))
        run(client, 3, 500, y=lambda rows, rng: rng.normal(rows["age"] / 40 * (rows["arm"] == "B")))
        beliefs.append(belief_of(client))
    (default, linear), plain = (b.posterior for b in beliefs), beliefs[0]
    assert plain.basis is None and plain.amounts is None and not plain.has_changed
    # Time only adds to the arms' levels, and by less than the doubt that it adds.
    assert torch.equal(default.mean[:, 1:], linear.mean[:, 1:])
    steady, added = linear.arm_covariance(), default.arm_covariance() - linear.arm_covariance()
    assert not added[:, 1:].any() and (added[:, 0, 0] < steady[:, 0, 0]).all()
    assert ((default.mean - linear.mean)[:, 0].square() < added[:, 0, 0]).all()


@pytest.mark.parametrize("objective", ["y", "-y", "y - cost"])
def test_predicted_rates_are_rates(objective):
    arms = pd.DataFrame({"arm": list("AB"), "cost": [0.0, 0.1]})
    client = new_client(uniform_strategy(features=["age"], arms=arms), "AB", objective=objective)
    run(client, 1, 90, y=lambda rows, rng: rows["age"] + rng.normal(0, 3, len(rows)) > 40)
    found = client.recommend(pd.DataFrame({"age": np.linspace(10, 70, 50)}))
    rate = found["mean"] + 0.1 * (found["arm"] == "B") * ("cost" in objective)
    assert rate.between(0, 1).all() and rate.min() < 0.01 and rate.max() > 0.99


def test_bounds_keep_the_order_of_the_arms():
    means = torch.tensor([[-2.0, -0.5, 0.25, 1.5, 3]], dtype=torch.float64)
    bounded = Bounds(0.0, 1.0, 1.0)(means, means[:, :1])
    torch.testing.assert_close(bounded, means.clamp(0, 1), atol=1e-8, rtol=0)
    assert (bounded.diff() > 0).all() and bounded.min() >= 0 and bounded.max() <= 1


def test_a_new_best_arm_takes_the_traffic():
    def converts(rows, rng):
        best = np.where(rows["trial_index"] < 6, "A", "B")
        return rng.random(len(rows)) < np.where(rows["arm"] == best, 0.2, 0.1)

    client = new_client(top_two_strategy(coin=1))
    last = run(client, 14, 1500, y=converts).tail(1500)
    assert (last["arm"] == "B").mean() > 0.8 and client.get_best_parameterization()[0]["arm"] == "B"
    fitted = belief_of(client)
    now, overall = (b.posterior.mean[1, 0] for b in (fitted, fitted.over_run()))
    assert fitted.has_changed and now == pytest.approx(0.2, abs=0.03) and overall < now


@pytest.fixture(scope="module")
def shop():
    client = new_client(rho_strategy(batches=8, features=["age"]), "AB")
    return client, run(client, 6, 800, y=revenue)


def test_a_reload_gives_the_same_belief_and_the_same_next_batch(shop, tmp_path):
    fitted = belief_of(shop[0])
    assert fitted.basis and fitted.amounts and fitted.overall and fitted.bounds
    shop[0].save_to_json_file(str(tmp_path / "shop.json"))
    one, other = (BatchClient.load_from_json_file(str(tmp_path / "shop.json")) for _ in range(2))
    assert codec.dumps(belief_of(one)) == codec.dumps(fitted)
    belief_of(other, before=2)  # Whatever else has been worked out must not matter.
    for client in (one, other):
        client.get_next_batch(people(6))
    pd.testing.assert_frame_equal(probabilities(one, 6), probabilities(other, 6))


def test_an_arms_mean_is_that_of_its_predictions_for_everyone(shop):
    snapshot = snapshot_of(shop[0].experiment)
    fitted = belief_of(shop[0])
    expected = fitted.posterior.predict(fitted.columns(snapshot.encoding.design(shop[1]))).mean(0)
    torch.testing.assert_close(fitted.arm_means(target_context(snapshot, fitted))[0], expected)


def test_dask_gives_the_fit_of_pandas(monkeypatch, tmp_path):
    monkeypatch.setattr(outcomes, "SAMPLE_ROWS", 1024)
    monkeypatch.setattr("ax_rho.batch.partitioned.table.ROWS_IN_A_PART", 1000)
    client, units = new_client(rho_strategy(batches=2, features=["age"]), "AB"), people(0, 3000)
    client.store_rows_in(tmp_path / "rows")
    with dask.config.set(scheduler="synchronous"):
        batch = client.get_next_batch(spread(units)).compute()
        client.attach_outcomes(spread(outcomes_for(units, batch, y=revenue)))
        twin, fitted = pandas_twin(client, tmp_path), belief_of(client)
        assert fitted.basis and fitted.amounts
        assert_close(client.recommend(spread(units)).compute(), twin.recommend(units))


def test_summaries_of_parts_add_up_to_that_of_the_whole():
    rng = np.random.default_rng(0)
    values, arm = (
        (1e6 + rng.lognormal(0, 1, 500)) * (rng.random(500) < 0.5),
        rng.integers(0, 3, 500),
    )
    parts = [
        Summary.of(UnitRows(None, torch.tensor(arm[rows]), torch.tensor(values[rows])))
        for rows in np.split(np.arange(500), [1, 2, 200])
    ]
    total, amounts = sum(parts, Summary()), np.sort(values[values != 0])
    assert total.extremes == tuple(amounts[[0, 1, -2, -1]]) and total.least == 0
    assert total.by_arm.tolist() == np.bincount(arm).tolist()
    kurtosis = total.n_amounts * total.powers[3] / total.powers[1] ** 2
    assert kurtosis == pytest.approx(stats.kurtosis(amounts, fisher=False))


def test_shapes_are_learned_ever_more_seldom():
    batch, found = Summary(0, 1, np.array([50.0, 50.0])), [Checkpoints()]
    for _ in range(1000):
        found.append(found[-1].after(batch))
    assert len({at.curves.n_batches for at in found}) < 16
    assert all(2 * at.curves.n_batches >= at.latest.n_batches for at in found[:328])
    assert all(4 * at.curves.n_batches >= at.latest.n_batches for at in found)
    assert found[-1].after(Summary(0, 9, batch.by_arm)).amounts.n_batches == 1001
