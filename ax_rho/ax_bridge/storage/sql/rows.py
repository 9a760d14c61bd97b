"""Ax objects as rows of Ax's schema and back, mended where Ax's translation loses something."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import sqlalchemy as sa
from ax.api.configs import StorageConfig
from ax.core.objective import Objective
from ax.core.outcome_constraint import OutcomeConstraint
from ax.core.parameter import MAX_VALUES_CHOICE_PARAM, ChoiceParameter, Parameter
from ax.storage.sqa_store.decoder import Decoder
from ax.storage.sqa_store.encoder import Encoder
from ax.storage.sqa_store.sqa_config import SQAConfig
from sqlalchemy.orm.attributes import set_committed_value

from ax_rho.ax_bridge.private import goal_from_json, goal_to_json, passing_as_small, with_values

_GOAL = "ax_rho_goal"  # In the properties of the row of an objective or a constraint.


class _WholeEncoder(Encoder):
    def parameter_to_sqa(self, parameter: Parameter) -> Any:
        is_choice = isinstance(parameter, ChoiceParameter)
        return super().parameter_to_sqa(passing_as_small(parameter) if is_choice else parameter)  # type: ignore[arg-type]

    def objective_to_sqa(self, objective: Objective, experiment_metrics: Any = None) -> Any:
        row = super().objective_to_sqa(objective, experiment_metrics)
        if objective.is_scalarized_objective:  # Without it, Ax would read -a - b as a + b.
            row.properties = {"expression": objective.expression}
        return row if objective.is_multi_objective else _with_goal(row, objective)

    def outcome_constraint_to_sqa(
        self, outcome_constraint: Any, experiment_metrics: Any = None
    ) -> Any:
        if len(outcome_constraint.metric_names) == 1:
            row = super().outcome_constraint_to_sqa(outcome_constraint, experiment_metrics)
        else:  # Ax does this for its deprecated class only, and cuts the others to one metric.
            row = self.scalarized_outcome_constraint_to_sqa(outcome_constraint, experiment_metrics)
        return _with_goal(row, outcome_constraint)


class _WholeDecoder(Decoder):
    def parameter_from_sqa(self, parameter_sqa: Any) -> Parameter:
        values = parameter_sqa.choice_values or []
        if len(values) <= MAX_VALUES_CHOICE_PARAM:
            return super().parameter_from_sqa(parameter_sqa)
        set_committed_value(parameter_sqa, "choice_values", values[:MAX_VALUES_CHOICE_PARAM])
        few = super().parameter_from_sqa(parameter_sqa)
        set_committed_value(parameter_sqa, "choice_values", values)
        return with_values(few, values)  # type: ignore[arg-type]

    def metric_from_sqa(self, metric_sqa: Any) -> Any:
        goal = (metric_sqa.properties or {}).get(_GOAL)
        return super().metric_from_sqa(metric_sqa) if goal is None else goal_from_json(**goal)


def _with_goal(row: Any, goal: Objective | OutcomeConstraint) -> Any:
    row.properties = {**(row.properties or {}), _GOAL: goal_to_json(goal)}
    return row


@cache
def _mended(ours: type, theirs: type) -> type:
    return ours if issubclass(ours, theirs) else type(theirs.__name__, (ours, theirs), {})


def encoder_for(config: StorageConfig) -> Encoder:
    theirs: Any = config.registry_bundle.encoder if config.registry_bundle else Encoder(SQAConfig())
    return _mended(_WholeEncoder, theirs.__class__)(theirs.config)


def decoder_for(config: StorageConfig) -> Decoder:
    theirs: Any = config.registry_bundle.decoder if config.registry_bundle else Decoder(SQAConfig())
    return _mended(_WholeDecoder, theirs.__class__)(theirs.config)


def owned_rows(row: Any) -> Iterator[Any]:
    """A row and all loaded rows that are deleted with it."""
    yield row
    state = sa.inspect(row)
    for relation in state.mapper.relationships:
        if relation.cascade.delete_orphan and (owned := state.dict.get(relation.key)):
            for child in owned if relation.uselist else [owned]:
                yield from owned_rows(child)


def unkeyed(row: Any) -> Any:
    """The `db_id` on Ax objects may come from another database, or from a transaction undone."""
    for part in owned_rows(row):
        part.id = None
    return row


def without(row: Any, *names: str) -> Any:
    """Drop attributes from a new row, so that merging it leaves their stored values alone."""
    for name in names:
        del sa.inspect(row).dict[name]
    return row


def as_text(row: Any) -> str:
    """A row and those that it owns, to compare."""
    columns = [
        [getattr(part, column.key) for column in sa.inspect(part).mapper.column_attrs]
        for part in owned_rows(row)
    ]
    return json.dumps(columns, default=str)
