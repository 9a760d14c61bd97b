"""Users' own models and allocators, and the built-in models under every allocator."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from ax.api.configs import StorageConfig
from botorch.models import SingleTaskGP
from pandas.testing import assert_frame_equal

from ax_rho import (
    BatchClient,
    BatchPolicy,
    InputError,
    Plan,
    Prior,
    Share,
    compare,
    make_strategy,
    real_strategy,
    register,
    rho_strategy,
    top_two_strategy,
    uniform_strategy,
)
from ax_rho.comparison.problems import FixedArms
from examples.gaussian_process import GaussianProcess
from examples.new_allocator import Optimistic
from integration_tests.helpers import by_arm, new_client, people, probabilities, run


@register("tests.ArmMeans")
@dataclass(frozen=True)
class ArmMeans:
    """Plain means, with a belief that is no `LinearBelief`."""

    def fit(self, observations, generator):
        rows = observations.rows()
        count = torch.bincount(rows.arm, rows.weight, rows.n_arms) + 1e-9
        mean = torch.bincount(rows.arm, rows.weight * rows.outcome, rows.n_arms) / count
        return Means(mean, (rows.outcome - mean[rows.arm]).var() / count)


@dataclass(frozen=True)
class Means:
    mean: torch.Tensor
    error: torch.Tensor

    def predict(self, design):
        return self.mean.expand(len(design), -1)

    def variance(self, design):
        return self.error.expand(len(design), -1)

    def draw(self, design, n_draws, generator):
        noise = torch.randn(n_draws, 1, len(self.mean), generator=generator, dtype=torch.float64)
        return self.predict(design) + self.error.sqrt() * noise


OWN = {
    "gp": partial(top_two_strategy, model=GaussianProcess()),
    "means": partial(top_two_strategy, model=ArmMeans(), coin=1),
    "allocator": partial(make_strategy, Optimistic()),
}
own = pytest.mark.parametrize("make", OWN.values(), ids=OWN)


def test_a_models_own_numbers_come_back_for_people_and_are_checked_for_arms():
    client = new_client(top_two_strategy(model=ArmMeans(), features=["age"]), objective="-y")
    run(client, 1, y=by_arm(B=-1))
    plain = client.get_log().groupby("arm")["y"].mean()
    np.testing.assert_allclose(client.recommend(people(5))["mean"], plain["B"])
    # An arm's overall mean is held to the logged probabilities, whoever's the model is.
    overall = client.get_best_arms(3).set_index("arm").loc["C"]
    assert client.predict([{"arm": "C"}])[0]["y"][0] == pytest.approx(overall["mean"])
    assert abs(overall["mean"] - plain["C"]) < overall["sem"]
    model = client.get_model("y")
    np.testing.assert_allclose(model.posterior(model.inputs(people(5, 1))).mean[0, :, 0], plain)


@own
def test_limits_hold_and_results_answer(make, tmp_path):
    costs = pd.DataFrame({"arm": list("ABC"), "cost": [0, 1, 0]})
    strategy = make(features=["age"], arms=costs, shares=[Share("C", least=0.1)], batches=3)
    limits = ["cost <= 0.3", "r >= 0.8 * baseline"]
    client = new_client(strategy, constraints=limits, status_quo="A")
    table = run(client, 3, 100, y=by_arm(B=2), r=by_arm(A=20, B=20, C=20))
    assert (table["arm"] == "B").groupby(table["trial_index"]).mean().max() <= 0.3
    assert probabilities(client, 2)["C"].mean() >= 0.1 - 1e-4
    assert 0.1 < (client.recommend(people(7))["arm"] == "B").mean() <= 0.3
    effect = client.estimate_effects(metrics=["y"]).set_index("arm").loc["B"]
    assert effect["difference_low"] < 2.3 and effect["difference_high"] > 1.7
    assert client.get_stopping_summary().expected_regret >= 0
    client.export_policy(tmp_path / "policy.json")
    exported = BatchPolicy.load(tmp_path / "policy.json").probabilities(people(2, 100))
    np.testing.assert_allclose(exported, client.get_probabilities(2), atol=1e-3)


@own
def test_a_reloaded_run_goes_on_alike(make, tmp_path):
    client = new_client(make(features=["age"]), name="own")
    run(client, 1, 60, y=by_arm(B=1))
    client.get_next_batch(people(1, 30), expected_units=60)
    client.save_to_json_file(tmp_path / "run.json")
    storage = StorageConfig(url=f"sqlite:///{tmp_path}/run.db")
    from_file = BatchClient.load_from_json_file(tmp_path / "run.json")
    BatchClient.load_from_json_file(tmp_path / "run.json", storage)
    copies = client, from_file, BatchClient.load_from_database("own", storage)
    first, *others = (
        pd.concat([copy.add_units(people(2, 30)), copy.get_next_batch(people(3, 60))])
        for copy in copies
    )
    for other in others:
        assert_frame_equal(other, first)


def test_they_run_through_compare():
    problem = FixedArms([0, 0, 2], noise_sd=1, batches=2, batch_size=45)
    strategies = {"even": uniform_strategy()} | {name: make() for name, make in OWN.items()}
    runs = compare(problem, strategies, 2, workers=1, progress=False).runs
    assert (runs["own_regret"] == 0).all()
    lost = runs.groupby("strategy")["cumulative_regret"].mean()
    assert lost.idxmax() == "even"


def test_a_stock_gp_needs_no_class_of_ones_own():
    client = new_client(top_two_strategy(model=SingleTaskGP, features=["x"]), "AB")
    run(client, 1, 120, y=lambda rows, rng: rng.normal((rows["arm"] == "B") * (4 * rows["x"] - 2)))
    assert client.recommend(pd.DataFrame({"x": [0, 1]}))["arm"].tolist() == ["A", "B"]


@pytest.mark.parametrize("make", [real_strategy, top_two_strategy, uniform_strategy])
@pytest.mark.parametrize("model", ["linear", "low_rank"])
def test_one_model_stands_behind_recommend_and_get_model(make, model):
    rng, names, arms = np.random.default_rng(0), [f"x{i}" for i in range(8)], list("ABCDEFGH")
    truth = pd.DataFrame(np.outer(rng.normal(size=8), rng.normal(size=8)), arms)
    client = new_client(make(features=names, model=model), arms)
    for number in range(2):
        x = rng.normal(size=(300, 8))
        units = pd.DataFrame(x, columns=names).assign(unit_id=np.arange(300) + 300 * number)
        batch = client.get_next_batch(units)
        means = (x * truth.loc[batch["arm"]].to_numpy()).sum(1)
        client.attach_outcomes(batch.assign(y=rng.normal(means)))
    fitted, advice = client.get_model(), client.recommend(units)
    best = fitted.posterior(fitted.inputs(units)).mean[..., 0].argmax(-1)
    assert [fitted.arm_names[arm] for arm in best] == advice["arm_name"].tolist()
    earned = (x * truth.loc[advice["arm"]].to_numpy()).sum(1).mean()
    assert earned > 0.85 * (x @ truth.to_numpy().T).max(1).mean()


@dataclass(frozen=True)
class Unregistered:
    def plan(self, batch, generator):
        return batch.even_plan()


@register("tests.Forgetful")
@dataclass(frozen=True)
class Forgetful:
    def plan(self, batch, generator):
        return Plan(Unregistered()) if batch.informed else batch.even_plan()


REFUSED = {
    "allocator cannot be stored": lambda: make_strategy(Unregistered()),
    "policy cannot be stored": lambda: make_strategy(Forgetful()),
    "not an allocator": lambda: make_strategy(Optimistic),
    "Gaussian and linear": lambda: rho_strategy(batches=2, model=GaussianProcess()),
    "model is 'forest'": lambda: top_two_strategy(model="forest"),
    "cannot honour `prior`": lambda: uniform_strategy(
        model=ArmMeans(), prior=Prior(noise_variance=1)
    ),
    "your_package.Name": lambda: register("Mine"),
    "taken by the class ArmMeans": lambda: register("tests.ArmMeans")(Unregistered),
    "frozen": lambda: register("tests.Plain")(type("Plain", (), {})),
    "earn is 'a'": lambda: rho_strategy(batches=2, earn="a"),
    "coin is 0": lambda: top_two_strategy(coin=0),
    "rank is 0": lambda: real_strategy(rank=0),
    "batches is '5'": lambda: rho_strategy(batches="5"),
    "floor is 'low'": lambda: top_two_strategy(floor="low"),
    "device is 'abacus'": lambda: top_two_strategy(device="abacus"),
    "forecast is 7": lambda: rho_strategy(batches=2, forecast=7),
    "noise_variance": lambda: Prior(noise_variance="1"),
}


@pytest.mark.parametrize(("message", "call"), REFUSED.items(), ids=REFUSED)
def test_what_would_fail_later_is_refused_at_set_up(message, call):
    with pytest.raises(InputError, match=message):
        call()
