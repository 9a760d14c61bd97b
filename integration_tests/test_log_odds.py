"""Rates on the log odds, through real experiments."""

from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy, uniform_strategy
from ax_rho.data.tables import codec
from ax_rho.models.odds.linearised import RateCurves
from ax_rho.models.tests.test_default import belief_of
from integration_tests.helpers import choice, new_client, outcomes_for, people, run
from integration_tests.scale.test_dask import assert_close, pandas_twin, spread
from integration_tests.test_export import served

DOSES = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
FEATURES = ["age", "x", "region"]


def rate(rows, dose):
    return expit(0.5 - (dose - 4 - (rows["age"] - 40) / 8) ** 2 / 2)


def works(rows, rng):
    return rng.random(len(rows)) < rate(rows, rows["dose"])


def dosing(strategy, **setup):
    return new_client(strategy, parameters=[choice("dose", DOSES, ordered=True)], **setup)


def is_on(client):
    basis = belief_of(client).basis
    return basis is not None and isinstance(basis.curves[0], RateCurves)


def share_of_best(client):
    table = people(9, 1000)
    best = np.max([rate(table, dose) for dose in DOSES], 0)
    return rate(table, client.recommend(table)["dose"]).mean() / best.mean()


@pytest.mark.parametrize(
    "strategy", [rho_strategy, top_two_strategy, partial(top_two_strategy, coin=1), real_strategy]
)
def test_every_strategy_finds_each_persons_dose(strategy):
    client = dosing(strategy(batches=3, features=FEATURES))
    run(client, 3, 500, y=works)
    assert is_on(client) and share_of_best(client) > 0.98


@pytest.fixture(scope="module")
def trial():
    client = dosing(rho_strategy(batches=6, features=FEATURES))
    run(client, 4, 600, y=works)
    return client


def test_effects_are_near_the_truth_and_within_their_errors(trial):
    table = people(9, 300)
    truth = np.array([rate(table, dose) for dose in DOSES]).T
    fitted = belief_of(trial)
    from ax_rho.ax_bridge.private import snapshot_of

    design = snapshot_of(trial.experiment).encoding.design(table)
    error = fitted.predict(design).numpy() - truth
    assert np.abs(error).mean() < 0.03
    assert 0.3 < np.mean(error**2 / fitted.variance(design).numpy()) < 1.5
    found = trial.predict_effects(table)
    print(found.head(10).to_string())


def test_a_reload_and_the_exports_agree(trial, tmp_path):
    trial.save_to_json_file(str(tmp_path / "trial.json"))
    again = BatchClient.load_from_json_file(str(tmp_path / "trial.json"))
    assert is_on(again) and codec.dumps(belief_of(again)) == codec.dumps(belief_of(trial))
    again.get_next_batch(people(4))
    assert "RateCurves" in codec.dumps(codec.loads(codec.dumps(again.get_policy())))
