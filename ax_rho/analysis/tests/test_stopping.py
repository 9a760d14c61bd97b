import numpy as np
import pytest
from ax.exceptions.core import DataRequiredError
from ax.orchestration.orchestrator import Orchestrator
from ax.orchestration.orchestrator_options import OrchestratorOptions, TrialType
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.encoder import object_to_json
from scipy import stats

from ax_rho import (
    InputError,
    Prior,
    RegretStoppingStrategy,
    UnitMetric,
    UnitRunner,
    rho_strategy,
    uniform_strategy,
)
from integration_tests.helpers import by_arm, new_client, people, run


def expected_excess(gap, sd):
    """E max(0, N(-gap, sd ** 2))."""
    return sd * stats.norm.pdf(gap / sd) - gap * stats.norm.sf(gap / sd)


def test_two_arms_match_the_closed_form():
    prior = Prior(noise_variance=1.0, arm_effects=1.0)
    client = new_client(uniform_strategy(batches=4, prior=prior), "AB")
    with pytest.raises(DataRequiredError, match="no evidence"):
        client.get_stopping_summary()
    batch = client.get_next_batch(people(0, 100))
    client.attach_outcomes(batch[["unit_id"]].assign(y=0.1 * (batch["arm"] == "B")))
    gap, now, at_end = 0.1 * 50 / 51, 2 / 51, 2 / 201

    summary = client.get_stopping_summary()
    assert summary.arms["arm"].tolist() == ["B", "A"]
    assert summary.arms["probability_best"][0] == pytest.approx(
        stats.norm.cdf(gap / now**0.5), abs=0.005
    )
    assert summary.expected_regret == pytest.approx(expected_excess(gap, now**0.5), rel=0.02)
    assert summary.expected_gain == pytest.approx(
        expected_excess(gap, (now - at_end) ** 0.5), rel=0.05
    )
    assert summary.gain_so_far == pytest.approx(gap / 2)
    assert summary.batches_left == 3
    run(client, [1, 2, 3], y=by_arm())
    assert client.get_stopping_summary().expected_gain == 0


class StoppingRunner(UnitRunner):
    def get_units(self, batch_number):
        return people(batch_number, 100)

    def deliver(self, trial, assignment):
        pass


class StoppingMetric(UnitMetric):
    def get_outcomes(self, trial, assignment):
        outcome = by_arm(B=0.4)(assignment, np.random.default_rng(trial.index))
        return assignment[["unit_id"]].assign(y=outcome)


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({}, True),
        ({"probability_best": 0.99}, True),
        ({"min_gain": 1e-3}, True),
        ({"max_regret": 0, "min_trials": 8}, False),
    ],
)
def test_the_orchestrator_obeys(options, stops):
    client = new_client(strategy := rho_strategy(batches=8))
    experiment = client.experiment
    experiment.runner = StoppingRunner()
    client._set_metrics([StoppingMetric("y")])
    stopping = RegretStoppingStrategy(**options)
    assert object_from_json(object_to_json(stopping)) == stopping
    settings = OrchestratorOptions(
        trial_type=TrialType.BATCH_TRIAL,
        global_stopping_strategy=stopping,
        init_seconds_between_polls=0,
        min_seconds_before_poll=0,
    )
    Orchestrator(experiment, strategy, settings).run_n_trials(8)
    assert (len(experiment.trials) < 8) == stops
    assert client.get_best_parameterization()[0] == {"arm": "B"}


def test_a_bad_threshold_is_named():
    with pytest.raises(InputError, match="probability_best is 95"):
        RegretStoppingStrategy(probability_best=95)
