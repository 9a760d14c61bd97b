"""Ax's JSON snapshot, with nothing rounded or cut, and without a second copy of the experiment."""

from functools import partial
from typing import Any

import pandas as pd
from ax.api.configs import StorageConfig
from ax.core.experiment import Experiment
from ax.core.objective import Objective
from ax.core.optimization_config import OptimizationConfig
from ax.core.outcome_constraint import OutcomeConstraint, ScalarizedOutcomeConstraint
from ax.core.parameter import MAX_VALUES_CHOICE_PARAM, ChoiceParameter
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.storage.json_store.decoder import generation_strategy_from_json, object_from_json
from ax.storage.json_store.decoders import choice_parameter_from_json
from ax.storage.json_store.encoder import object_to_json
from ax.storage.json_store.encoders import (
    choice_parameter_to_dict,
    experiment_to_dict,
    generation_strategy_to_dict,
    outcome_constraint_to_dict,
)
from ax.storage.json_store.registry import (
    CORE_CLASS_DECODER_REGISTRY,
    CORE_CLASS_ENCODER_REGISTRY,
    CORE_DECODER_REGISTRY,
    CORE_ENCODER_REGISTRY,
)

from ax_rho.ax_bridge.private import (
    goal_from_json,
    goal_to_json,
    passing_as_small,
    with_values,
    without_adapter,
)
from ax_rho.errors import UnknownClassError, encoding

_GOALS = "ax_rho_goals"


def frame_to_json(frame: pd.DataFrame) -> str:
    """As Ax writes `Data`, but at pandas' best precision: the default turns 1e-11 into 0."""
    return frame.to_json(double_precision=15)


def _constraint_to_dict(constraint: OutcomeConstraint) -> dict[str, Any]:
    if type(constraint) is OutcomeConstraint and len(constraint.metric_names) == 1:
        return outcome_constraint_to_dict(constraint)
    return {
        "__type": "OutcomeConstraint",
        "expression": constraint.expression,
        "metric_name_to_signature": constraint.metric_name_to_signature,
    }


def _experiment_to_dict(experiment: Experiment) -> dict[str, Any]:
    stored = experiment_to_dict(experiment)
    if (config := experiment.optimization_config) is not None:
        stored["optimization_config"]["outcome_constraints"] = config.outcome_constraints
    return stored


def _goals(config: OptimizationConfig | None) -> dict[str, Any]:
    """Entries that take the place of those in Ax's form, when we are the ones to load."""
    if config is None:
        return {}

    def entry(goal: Objective | OutcomeConstraint) -> dict[str, Any]:
        return {"__type": "AxRhoGoal", **goal_to_json(goal)}

    goals = {"outcome_constraints": list(map(entry, config.outcome_constraints))}
    return goals if config.is_moo_problem else {**goals, "objective": entry(config.objective)}


def _choice_from_json(values: list[Any], **fields: Any) -> ChoiceParameter:
    few = choice_parameter_from_json(values=values[:MAX_VALUES_CHOICE_PARAM], **fields)
    return with_values(few, values)


_ENCODERS: dict[type, Any] = {
    pd.DataFrame: lambda frame: {"__type": "DataFrame", "value": frame_to_json(frame)},
    Experiment: _experiment_to_dict,
    # Ax would keep a constraint's first metric only, without its weight.
    OutcomeConstraint: _constraint_to_dict,
    ScalarizedOutcomeConstraint: _constraint_to_dict,
    ChoiceParameter: lambda parameter: choice_parameter_to_dict(passing_as_small(parameter)),
    # Ax repeats the whole experiment inside the strategy, and never reads that copy back.
    GenerationStrategy: lambda strategy: (
        generation_strategy_to_dict(without_adapter(strategy)) | {"experiment": None, "db_id": None}
    ),
}


def snapshot(
    experiment: Experiment, strategy: GenerationStrategy | None, config: StorageConfig | None
) -> dict[str, Any]:
    """What `Client.load_from_json_file` reads. Unit rows are shared with the experiment."""
    encoders, class_encoders = CORE_ENCODER_REGISTRY, CORE_CLASS_ENCODER_REGISTRY
    if (custom := _custom_registries(config)) is not None:
        encoders, class_encoders = custom.json_encoder_registry, custom.json_class_encoder_registry
    state = {"experiment": experiment, "generation_strategy": strategy}
    with encoding():
        stored = object_to_json(state, encoders | _ENCODERS, class_encoders)
    return stored | {_GOALS: _goals(experiment.optimization_config)}


def restore(
    state: dict[str, Any], config: StorageConfig | None
) -> tuple[Experiment, GenerationStrategy | None]:
    """The experiment and strategy of a snapshot, which is used up."""
    decoders, class_decoders = CORE_DECODER_REGISTRY, CORE_CLASS_DECODER_REGISTRY
    if (custom := _custom_registries(config)) is not None:
        decoders, class_decoders = custom.json_decoder_registry, custom.json_class_decoder_registry
    decoders = decoders | {"ChoiceParameter": _choice_from_json, "AxRhoGoal": goal_from_json}
    decode = partial(
        object_from_json, decoder_registry=decoders, class_decoder_registry=class_decoders
    )
    stored = state["experiment"]
    if goals := state.get(_GOALS):
        stored["optimization_config"] |= goals
    for source in filter(None, [stored["runner"], *stored["tracking_metrics"]]):
        if source["__type"] not in decoders:
            raise UnknownClassError.named(source["__type"])
    # Ax would force the status quo into every batch trial at weight 1, or fail if it has another.
    status_quo, stored["status_quo"] = stored["status_quo"], None
    experiment = decode(stored)
    experiment.status_quo = decode(status_quo)
    if (strategy := state["generation_strategy"]) is not None:
        strategy = generation_strategy_from_json(strategy, experiment, decoders, class_decoders)
    return experiment, strategy


def _custom_registries(config: StorageConfig | None) -> Any:
    if config is None or config.registry_bundle is None:
        return None
    return config.registry_bundle.sqa_config
