"""Ax's JSON snapshot, without a second copy of the experiment."""

from typing import Any

import pandas as pd
from ax.api.client import Client
from ax.api.configs import StorageConfig
from ax.core.experiment import Experiment
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.storage.json_store.decoder import generation_strategy_from_json, object_from_json
from ax.storage.json_store.encoder import object_to_json
from ax.storage.json_store.encoders import generation_strategy_to_dict
from ax.storage.json_store.registry import CORE_CLASS_ENCODER_REGISTRY, CORE_ENCODER_REGISTRY


def frame_to_json(frame: pd.DataFrame) -> str:
    """As Ax writes `Data`, but at pandas' best precision: the default turns 1e-11 into 0."""
    return frame.to_json(double_precision=15)


def snapshot(client: Client) -> dict[str, Any]:
    """What `Client.load_from_json_file` reads. Unit rows are shared with the experiment."""
    encoders, class_encoders = CORE_ENCODER_REGISTRY, CORE_CLASS_ENCODER_REGISTRY
    if (custom := _custom_registries(client._storage_config)) is not None:
        encoders, class_encoders = custom.json_encoder_registry, custom.json_class_encoder_registry
    encoders = {
        **encoders,
        pd.DataFrame: lambda frame: {"__type": "DataFrame", "value": frame_to_json(frame)},
        # Ax repeats the whole experiment inside the strategy, and never reads that copy back.
        GenerationStrategy: lambda strategy: (
            generation_strategy_to_dict(strategy) | {"experiment": None, "db_id": None}
        ),
    }
    state = {
        "_type": type(client).__name__,
        "experiment": client._experiment,
        "generation_strategy": client._maybe_generation_strategy,
    }
    return object_to_json(state, encoders, class_encoders)


def restore(
    state: dict[str, Any], config: StorageConfig | None
) -> tuple[Experiment, GenerationStrategy | None]:
    """The experiment and strategy of a snapshot, which is used up."""
    registries: tuple[Any, ...] = ()
    if (custom := _custom_registries(config)) is not None:
        registries = (custom.json_decoder_registry, custom.json_class_decoder_registry)
    # Ax would force the status quo into every batch trial at weight 1, or fail if it has another.
    status_quo, state["experiment"]["status_quo"] = state["experiment"]["status_quo"], None
    experiment = object_from_json(state["experiment"], *registries)
    experiment.status_quo = object_from_json(status_quo, *registries)
    if (strategy := state["generation_strategy"]) is not None:
        strategy = generation_strategy_from_json(strategy, experiment, *registries)
    return experiment, strategy


def _custom_registries(config: StorageConfig | None) -> Any:
    if config is None or config.registry_bundle is None:
        return None
    return config.registry_bundle.sqa_config
