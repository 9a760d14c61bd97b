"""The programs of Ax's tutorials in small, on its own `Client`, with only the strategy changed."""

import numpy as np
import pandas as pd
import pytest
import torch
from ax.adapter.cross_validation import assess_model_fit, compute_diagnostics, cross_validate
from ax.adapter.torch import TorchAdapter
from ax.analysis import SensitivityAnalysisPlot
from ax.api.client import Client
from ax.api.protocols.metric import IMetric
from ax.api.protocols.runner import IRunner, TrialStatus
from ax.core.analysis_card import ErrorAnalysisCard
from ax.early_stopping.strategies import PercentileEarlyStoppingStrategy
from botorch.test_functions import Hartmann

from ax_rho import rho_strategy, top_two_strategy
from integration_tests.helpers import choice, leaves
from integration_tests.test_searched_spaces import PLANE, ask_and_tell, hill, number, stock


def start(parameters, objective, strategy, **optimization):
    client = Client(random_seed=0)
    client.configure_experiment(parameters=parameters, name="tutorial")
    client.configure_optimization(objective=objective, **optimization)
    client.set_generation_strategy(strategy)
    return client


def loop(client, measure, calls, size=1):
    for _ in range(calls):
        for index, arm in client.get_next_trials(size).items():
            client.complete_trial(index, measure(arm))


def hartmann(arm):
    return float(Hartmann(6)(torch.tensor([[arm[f"x{i}"] for i in range(6)]]).double()))


def test_quickstart():
    def booth(arm):
        return (arm["u"] + 2 * arm["v"] - 7) ** 2 + (2 * arm["u"] + arm["v"] - 5) ** 2

    plane = [number(name, -10.0, 10.0) for name in "uv"]
    client = start(plane, "-booth", rho_strategy(batches=20))
    loop(client, lambda arm: {"booth": booth(arm)}, 20)
    assert booth(client.get_best_parameterization()[0]) < 0.2  # what Ax's default reaches


def test_getting_started():
    client = start([number(f"x{i}") for i in range(6)], "-h", rho_strategy(batches=10))
    loop(client, lambda arm: {"h": hartmann(arm)}, 10, 3)
    best, said, index, name = client.get_best_parameterization()
    table = client.summarize()
    assert hartmann(best) == pytest.approx(table["h"].min(), abs=0.05)
    assert said["h"][0] == pytest.approx(hartmann(best), abs=0.05)
    assert table["arm_name"][index] == name
    assert hartmann(best) < -2  # One point in 70 is, of points at random.


def test_analyses():
    client = stock([*PLANE, choice("idle", ["p", "q", "r"])])
    ask_and_tell(client, hill, 4, 4)
    cards = leaves(client.compute_analyses(display=False))
    assert [card.subtitle for card in cards if isinstance(card, ErrorAnalysisCard)] == []
    assert {"SensitivityAnalysisPlot", "SlicePlot"} <= {card.name for card in cards}
    (card,) = client.compute_analyses([SensitivityAnalysisPlot("y", "first")], display=False)
    # The two terms of `hill` are independent, so their variances are in the ratio of the indices.
    grid = np.linspace(0, 1, 1001)
    a, b = hill({"a": grid, "b": 3}).var(), hill({"a": 0.8, "b": 10 * grid}).var()
    found = card.df.set_index("parameter_name")["sensitivity"][["a", "b", "idle"]]
    np.testing.assert_allclose(found, [a / (a + b), -b / (a + b), 0], atol=0.06)


def test_materials_science():
    def printed(arm):
        density = arm["fill"] / arm["layer"] / 100
        strength, weight = {"lines": (1, 1), "waves": (5, 3), "comb": (10, 9)}[arm["pattern"]]
        return {"strength": density * strength, "weight": density * weight / 2}

    space = [number("fill", 0.0, 100.0), number("layer", 0.1, 0.4)]
    space.append(choice("pattern", ["lines", "waves", "comb"]))
    client = start(space, "strength", rho_strategy(batches=6), outcome_constraints=["weight <= 10"])
    for known in ((10.43, 0.3, "waves"), (55.54, 0.12, "lines"), (33.57, 0.24, "comb")):
        arm = dict(zip(["fill", "layer", "pattern"], known, strict=True))
        client.complete_trial(client.attach_trial(arm), printed(arm))
    loop(client, printed, 6, 3)
    best = printed(client.get_best_parameterization()[0])
    assert best["weight"] <= 10 and best["strength"] > 25  # No comb within the bound passes 22.3.


def test_automl_and_early_stopping():
    def trained(arm, epoch):
        fit = 0.95 - (np.log10(arm["rate"]) + 3) ** 2 / 100 - 0.2 / arm["width"] ** 0.5
        return {"score": fit * (1 - 0.5 ** (epoch + 1)), "seconds": arm["width"] / 300}

    space = [number("rate", 1e-8, 1.0, scaling="log"), number("width", 5, 500, "int")]
    bounds = ["score >= 0.8", "seconds <= 1"]
    client = start(space, "score, -seconds", top_two_strategy(), outcome_constraints=bounds)
    client.set_early_stopping_strategy(
        PercentileEarlyStoppingStrategy(["score"], min_progression=1)
    )
    default = {"rate": 1e-5, "width": 100}
    client.complete_trial(client.attach_baseline(default), trained(default, 5), progression=5)
    for _ in range(12):
        ((index, arm),) = client.get_next_trials(1).items()
        client.attach_data(index, trained(arm, 1), progression=1)
        if trained(arm, 1)["score"] < 0.55:
            client.mark_trial_early_stopped(index)
        else:
            client.complete_trial(index, trained(arm, 5), progression=5)
    frontier = client.get_pareto_frontier()
    truth = pd.DataFrame([trained(arm, 5) for arm, *_ in frontier])
    assert len(truth) > 1 and truth["score"].max() > 0.9 and truth["seconds"].min() < 0.1
    said = [outcome["score"][0] for _, outcome, *_ in frontier]
    np.testing.assert_allclose(said, truth["score"], atol=0.02)


class Simulator(IRunner):
    def run_trial(self, trial_index, parameterization):
        return dict(parameterization)

    def poll_trial(self, trial_index, trial_metadata):
        return TrialStatus.COMPLETED


class Height(IMetric):
    def fetch(self, trial_index, trial_metadata):
        return 0, (hill(trial_metadata), 0.0)


@pytest.mark.parametrize("parallelism", [1, 3])
def test_closed_loop(parallelism, monkeypatch):
    monkeypatch.setattr("ax.orchestration.orchestrator.sleep", lambda seconds: None)
    client = stock(PLANE, rho_strategy(batches=4))
    client.configure_runner(Simulator())
    client.configure_metrics([Height("y")])
    client.run_trials(12, parallelism, initial_seconds_between_polls=0)
    assert client.summarize()["trial_status"].tolist() == ["COMPLETED"] * 12
    assert hill(client.get_best_parameterization()[0]) > -0.05


def test_many_idle_parameters_and_a_pruning_target():
    names = [f"x{i}" for i in range(50)]
    target = {"pruning_target_parameterization": dict.fromkeys(names, 0.5)}
    client = start([*map(number, names)], "-h", top_two_strategy(), **target)
    loop(client, lambda arm: {"h": hartmann(arm)}, 4, 3)
    assert hartmann(client.get_best_parameterization()[0]) < -0.5  # as at the centre


@pytest.mark.parametrize("sem", [0.01, 3.0, 30.0])
def test_the_best_arm_is_that_of_predict_whether_or_not_ax_trusts_the_fit(sem):
    client, rng = stock(PLANE), np.random.default_rng(0)
    tried = ask_and_tell(client, lambda arm: hill(arm) + sem * rng.normal(), 3, 5, sem=sem)
    arms, adapter = tried.to_dict("records"), client._generation_strategy.adapter
    said = [found["y"][0] for found in client.predict(arms)]
    assert client.get_best_parameterization()[0] == arms[np.argmax(said)]
    fit = assess_model_fit(compute_diagnostics(cross_validate(adapter)))
    assert isinstance(adapter, TorchAdapter) == bool(fit.good_fit_metrics_to_fisher_score)
