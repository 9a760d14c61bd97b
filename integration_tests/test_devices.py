"""Another device gives the processor's answers: CUDA where there is one, and a stand-in always."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch

from ax_rho import BatchClient, BatchPolicy, Share, real_strategy, rho_strategy, top_two_strategy
from ax_rho.allocators import real, rho, top_two
from ax_rho.batch import in_blocks
from ax_rho.data.tables import rounding
from ax_rho.models.low_rank import model as low_rank
from ax_rho.models.low_rank import sampler as posterior
from integration_tests.helpers import new_client
from integration_tests.other_device import other_device

ARMS, FEATURES = list("ABCDEF"), [f"x{column}" for column in range(6)]
COSTS = pd.DataFrame({"arm": ARMS, "cost": [0.0, 1, 1, 2, 2, 3]})
LIMITS = {"arms": COSTS, "eligible": {"F": "adult"}, "shares": [Share("B", least=0.1)]}
CASES = {
    "rho": (rho_strategy, LIMITS, {"constraints": ["cost <= 1.4"], "status_quo": "A"}),
    "top_two": (top_two_strategy, {}, {"constraints": ["z <= 2"], "status_quo": "A"}),
    "rho_free": (rho_strategy, {"eligible": {"F": "adult"}}, {"status_quo": "A"}),
    "rho_guarded": (rho_strategy, {"protect": False}, {"constraints": ["z <= 0.1"]}),
    "objectives": (rho_strategy, {}, {"objective": "y, z", "status_quo": "A"}),
    "top_two_tied": (top_two_strategy, {"model": "low_rank", "cluster": "home"}, {}),
    "capacities": (top_two_strategy, {"capacity": dict.fromkeys("ABC", 50)}, {}),
    "real": (real_strategy, LIMITS, {}),
    "real_forced": (real_strategy, {"exploration": "forced"}, {}),
}
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


def people(number, size=400):
    values = np.random.default_rng(number).normal(size=(size, len(FEATURES)))
    units = pd.DataFrame(values, columns=FEATURES)
    return units.assign(
        unit_id=np.arange(size) + number * 10**6,
        adult=units["x5"] > -1,
        home=np.arange(size) // 2 + number * 10**6,
    )


def answers(case, device, folder):
    """After an even batch: the later ones' probabilities, the recommendations, and the client."""
    strategy, options, setup = CASES[case]
    settings = {"batches": 4, "features": FEATURES, "device": device, **options}
    client = new_client(strategy(**settings), ARMS, **setup)
    units, rng = people(0, 900), np.random.default_rng(1)
    arm = client.get_next_batch(units)["arm"].map(ARMS.index)
    y = rng.normal((arm - 2.5) * units["x0"] / 4)
    extra = {"z": rng.normal(size=len(y))} if "z" in client.experiment.metrics else {}
    client.attach_outcomes(units[["unit_id"]].assign(y=y, **extra))
    advice = client.recommend(people(8), weights={"y": 1} if case == "objectives" else None)
    client.get_next_batch(people(4))
    client.get_next_batch(people(2), expected_units=800)
    client.save_to_json_file(folder / "run.json")
    client = BatchClient.load_from_json_file(folder / "run.json")
    client.add_units(people(3))
    return client.get_probabilities().to_numpy()[len(units) :], advice, client


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Take the paths of large and wide problems, which are the ones that get a GPU."""
    monkeypatch.setattr(rho, "EXACT_SIZE", 0)
    monkeypatch.setattr(rho, "PLANNING_COLUMNS", 4)
    monkeypatch.setattr(top_two, "SKETCH_COLUMNS", 3)
    monkeypatch.setattr(low_rank, "MOST_NUMBERS", 0)
    monkeypatch.setattr(posterior, "COLD_SWEEPS", 8)
    monkeypatch.setattr(rounding, "MANY_NUMBERS", 0)
    monkeypatch.setattr(in_blocks, "MANY_NUMBERS", 0)
    for module in (real, top_two):
        monkeypatch.setattr(module, "MOST_PRECISE_SCORES", 0)


@pytest.mark.parametrize("kind", ["stand-in", pytest.param("cuda", marks=NO_CUDA)])
@pytest.mark.parametrize("case", CASES)
def test_a_device_gives_the_processors_answers(case, kind, tmp_path):
    expected, expected_advice, plain = answers(case, "cpu", tmp_path)
    with other_device() if kind == "stand-in" else nullcontext(kind) as device:
        found, advice, client = answers(case, device, tmp_path)
        client.get_policy().save(tmp_path / "policy.json")
    # Devices may sign eigenvectors differently, which gives the samplers other draws.
    tolerance = 0.04 if kind == "cuda" else 3e-3 if case == "rho_free" else 1e-3
    assert np.abs(found - expected).mean() < tolerance
    assert (advice["arm"] == expected_advice["arm"]).mean() > 0.9
    exported = BatchPolicy.load(tmp_path / "policy.json").probabilities(people(2))
    assert (exported - plain.get_policy().probabilities(people(2))).abs().mean(
        axis=None
    ) < tolerance
