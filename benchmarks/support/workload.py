"""A synthetic campaign for the storage and scale benchmarks."""

import logging
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig

from ax_rho import BatchClient, real_strategy, rho_strategy, top_two_strategy

NAME = "campaign"
STRATEGIES = {"rho": rho_strategy, "top_two": top_two_strategy, "real": real_strategy}


def quiet() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")


def memory(field: str) -> int:
    """Bytes of this process, on Linux: "VmRSS" is resident memory, and "VmHWM" its peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def feature_names(n_features: int) -> list[str]:
    return [f"x{column}" for column in range(n_features)]


def configure(
    client: BatchClient, *, batches: int, n_arms: int, n_features: int, name: str = NAME
) -> BatchClient:
    """Do whichever steps of the set-up the client has not had yet."""
    if client._maybe_experiment is None:
        offer = ChoiceParameterConfig(
            name="offer", values=list(range(n_arms)), parameter_type="int", is_ordered=False
        )
        client.configure_experiment(name=name, parameters=[offer])
    if client._experiment.optimization_config is None:
        client.configure_optimization(objective="spend")
    if client._maybe_generation_strategy is None:
        features = feature_names(n_features)
        client.set_generation_strategy(rho_strategy(batches=batches, features=features))
    return client


def units(part: int, n_units: int, n_features: int) -> pd.DataFrame:
    """The same people for the same arguments; each part has ids of its own."""
    values = np.random.default_rng(part).standard_normal((n_features, n_units)).T
    frame = pd.DataFrame(values, columns=feature_names(n_features), copy=False)
    return frame.assign(unit_id=np.arange(n_units) + part * n_units)


def outcomes(people: pd.DataFrame, batch: pd.DataFrame) -> pd.DataFrame:
    """Odd offers suit people with a high x0, and even ones the rest. The noise variance is 1."""
    sign = 2 * (batch["offer"].to_numpy(dtype=int) % 2) - 1
    noise = np.random.default_rng([1, *people["unit_id"].iloc[:1]]).standard_normal(len(people))
    return people[["unit_id"]].assign(spend=0.2 * sign * people["x0"] + noise)
