"""The names that the examples in docstrings may use."""

import doctest

import numpy as np
import pandas as pd
import pytest
from ax.api.configs import ChoiceParameterConfig

import ax_rho

RATES = {"none": 0.1, "short": 0.3, "long": 0.6}


def people(number):
    ages = np.random.default_rng(number).integers(18, 80, 600)
    return pd.DataFrame({"unit_id": np.arange(600) + 600 * number, "age": ages})


def client_after_three_batches(email, objective="visit"):
    client, rng = ax_rho.BatchClient(random_seed=0), np.random.default_rng(0)
    client.configure_experiment(name="spring", parameters=[email])
    client.set_status_quo({"email": "none"})
    client.configure_optimization(objective=objective)
    client.set_generation_strategy(ax_rho.rho_strategy(batches=5, features=["age"]))
    for number in range(3):
        batch = client.get_next_batch(people(number))
        rates = batch["email"].map(RATES).astype(float)
        names = client.experiment.optimization_config.objective.metric_names
        client.attach_outcomes(batch.assign(**{name: rng.random(600) < rates for name in names}))
    return client


@pytest.fixture(autouse=True)
def names_for_examples(request):
    example = getattr(request.node, "dtest", None)
    if not isinstance(example, doctest.DocTest):
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    email = ChoiceParameterConfig("email", list(RATES), "str", is_ordered=False)
    names = {name: getattr(ax_rho, name) for name in ax_rho.__all__}
    names |= {"np": np, "pd": pd, "email": email, "people": people(0), "new_people": people(3)}
    if "client" in example.docstring:
        names["client"] = client_after_three_batches(email)
    if "two_objectives." in example.docstring:
        names["two_objectives"] = client_after_three_batches(email, "visit, -complaint")
    request.getfixturevalue("doctest_namespace").clear()
    request.getfixturevalue("doctest_namespace").update(names)
