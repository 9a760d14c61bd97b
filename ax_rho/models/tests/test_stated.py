"""A prior with a mean for each coefficient and a full covariance."""

import numpy as np
import pandas as pd
import pytest

from ax_rho import BatchClient, InputError, Prior, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.models.tests.test_default import belief_of
from integration_tests.helpers import new_client, people, probabilities

ARMS = pd.DataFrame({"arm": list("ABC"), "price": [1.0, 2.0, 4.0]})
MEANS = {"constant": 1, "age": 0.02, "arm=B": 0.5, "price:region=north": -0.3, "age:arm=C": 0.01}


def terms(rows):
    price = rows["arm"].map(ARMS.set_index("arm")["price"])
    age, north = rows["age"], rows["region"] == "north"
    columns = age**0, age, rows["arm"] == "B", price * north, age * (rows["arm"] == "C")
    return np.column_stack(columns).astype(float)


def test_the_posterior_is_that_of_bayesian_regression(tmp_path):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(5, 5)) * np.array([1, 0.01, 0.1, 0.1, 0.001])[:, None]
    covariance = pd.DataFrame(root @ root.T, list(MEANS), list(MEANS))
    prior = Prior(noise_variance=2, coefficients=pd.Series(MEANS), covariance=covariance[::-1])
    client = new_client(uniform_strategy(features=["age", "region"], arms=ARMS, prior=prior))
    tables = []
    for number in range(2):
        batch = client.get_next_batch(units := people(number, 100))
        tables.append(units.assign(arm=batch["arm"], y=rng.normal(2, 1, 100)))
        client.attach_outcomes(tables[-1][["unit_id", "y"]])
    client.save_to_json_file(tmp_path / "run.json")
    client, rows = BatchClient.load_from_json_file(tmp_path / "run.json"), pd.concat(tables)

    x, precision = terms(rows), np.linalg.inv(covariance)
    after = np.linalg.inv(precision + x.T @ x / 2)
    mean = after @ (precision @ list(MEANS.values()) + x.T @ rows["y"] / 2)
    belief, design = belief_of(client), snapshot_of(client.experiment).encoding.design(rows)
    for position, arm in enumerate("ABC"):
        x = terms(rows.assign(arm=arm))
        np.testing.assert_allclose(belief.predict(design)[:, position], x @ mean, atol=1e-8)
        np.testing.assert_allclose(
            belief.variance(design)[:, position], (x @ after * x).sum(1), 1e-6
        )


@pytest.mark.parametrize("strategy", [rho_strategy, top_two_strategy])
def test_the_first_batch_leaves_out_an_arm_that_is_known_to_be_bad(strategy):
    means = {"arm=A": 0, "arm=B": 0, "arm=C": -5}
    prior = Prior(noise_variance=1, coefficients=means, covariance=0.01 * np.eye(3))
    client = new_client(strategy(batches=2, prior=prior))
    client.get_next_batch(people(0))
    assert probabilities(client)["C"].max() < 0.05


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        ((), "needs a row and a column"),
        ([[1, 2], [2, 1]], "negative variance"),
        ([[1, 0], [0.5, 1]], "symmetric"),
        ([[1, 0], [0, np.nan]], "finite"),
        (pd.DataFrame(np.eye(2), ["age", "x"], ["age", "x"]), "constant"),
    ],
)
def test_a_bad_covariance_is_named(covariance, message):
    with pytest.raises(InputError, match=message):
        Prior(noise_variance=1, coefficients={"constant": 0, "age": 0}, covariance=covariance)


@pytest.mark.parametrize(
    ("name", "message"),
    [("height", "not a feature"), ("arm=Z", "arm=A"), ("arm", "arm=A"), ("region", "region=north")],
)
def test_a_bad_name_is_refused_before_anyone_is_assigned(name, message):
    prior = Prior(noise_variance=1, coefficients={name: 0}, covariance=[[1]])
    client = new_client(rho_strategy(batches=2, features=["age", "region"], prior=prior))
    with pytest.raises(InputError, match=message):
        client.get_next_batch(people(0))
    assert not client.experiment.trials
