"""One view of an experiment: its settings, arms, encoding and batches."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from ax.core.batch_trial import BatchTrial
from ax.core.data import Data
from ax.core.experiment import Experiment

from ax_rho.allocators.base import Rho, TopTwo, Uniform
from ax_rho.cache import cache_of
from ax_rho.core.model import Structure
from ax_rho.errors import InputError
from ax_rho.experiment import arms as arm_lists
from ax_rho.experiment.arms import Arms, key_of
from ax_rho.experiment.batches import KEY, SEED, Batch, counts
from ax_rho.experiment.goals import Goals
from ax_rho.experiment.search_space import Parameters, parameters_in
from ax_rho.experiment.settings import Settings
from ax_rho.models.structure import formula_structure, kernel_structure
from ax_rho.tables import codec, formula
from ax_rho.tables.encoding import Encoding
from ax_rho.tables.frames import respelled, select
from ax_rho.tables.ids import UNIT_ID

for _allocator in (Rho, TopTwo, Uniform):
    codec.registered(_allocator.__name__)(_allocator)

OUTPUT_COLUMNS = (UNIT_ID, "trial_index", "arm_name", "propensity", "mean", "sem")


def own_properties(experiment: Experiment) -> dict[str, Any]:
    """What ax-rho keeps on the experiment: the seed, the strategy's settings, arms."""
    return experiment._properties.setdefault(KEY, {})


class Snapshot:
    """Make a new one after the experiment changes: it is cheap, as the work is kept in a cache.

    Args:
        strategy: A node's stored text; by default that of the node last used.
        data: Per-arm data to use in place of the experiment's, for trials without unit rows.
        extra_arms: Points to model besides the experiment's arms.
    """

    def __init__(
        self,
        experiment: Experiment,
        strategy: str | None = None,
        *,
        data: Data | None = None,
        extra_arms: Sequence[Parameters] = (),
    ) -> None:
        self.experiment, self.cache, self.extra_arms = experiment, cache_of(experiment), extra_arms
        self.data = experiment.lookup_data() if data is None else data
        self.properties = experiment._properties.get(KEY, {})
        self.strategy = text = strategy or self.properties.get("strategy")
        self.settings: Settings
        self.allocator: Any
        self.settings, self.allocator = self.cache.get(
            "strategy", text, lambda: codec.loads(text) if text else (Settings(), Uniform())
        )
        if self.settings.arms is not None or self.settings.history is not None:
            key = text, self._column_names
            self.settings = self.cache.get("settings", key, self._respelled_settings)
        self.trials = [experiment.trials[index] for index in sorted(experiment.trials)]
        found = (Batch.of(trial, self.cache) for trial in self.trials)
        self.all_batches = [batch for batch in found if batch is not None]
        self.batches = [batch for batch in self.all_batches if counts(batch.trial)]

    @property
    def _column_names(self) -> list[str]:
        experiment, settings = self.experiment, self.settings
        named = [*experiment.search_space.parameters, *experiment.metrics, *settings.total_budget]
        return [*named, *settings.features, *sorted(Goals.metrics_in(settings.constraints))]

    def _respelled_settings(self) -> Settings:
        tables = {name: getattr(self.settings, name) for name in ("arms", "history")}
        given = {n: respelled(t, self._column_names) for n, t in tables.items() if t is not None}
        return replace(self.settings, **given)

    def covering(self, frame: pd.DataFrame) -> "Snapshot":
        """A view whose encoding also has columns for the categories in `frame`."""
        view = Snapshot(self.experiment, self.strategy, data=self.data, extra_arms=self.extra_arms)
        encoding = self.encoding.extended(frame, self.unit_terms)
        for what in ("forecast", "target"):
            table = getattr(self.settings, what)
            if table is not None and (described := self.described(table, what)) is not None:
                encoding = encoding.extended(described, self.unit_terms)
        view.encoding = encoding
        return view

    def described(self, table: pd.DataFrame, what: str) -> pd.DataFrame | None:
        """The columns that describe a table's people; None if it has none of the features."""
        found = select(table, [], what, self.features)
        if len(found.columns) == 0 and (self.features or not self.rule_columns):
            return None
        return select(table, self.features, f"The {what} table", self.rule_columns)

    @cached_property
    def goals(self) -> Goals:
        return Goals.of(self.experiment, self.settings, self.known_metrics)

    @cached_property
    def _tables(self) -> list[pd.DataFrame]:
        text = self.properties.get("catalogue")
        names = self._column_names
        catalogue = self.cache.get(
            "catalogue",
            (text, names),
            lambda: respelled(codec.loads(text), names) if text else None,
        )
        return [table for table in (catalogue, self.settings.arms) if table is not None]

    @cached_property
    def known_metrics(self) -> list[str]:
        """Metrics whose values are given in advance rather than observed."""
        named = {*self.experiment.metrics, *self.settings.total_budget}
        named |= Goals.metrics_in(self.settings.constraints)
        parameters = self.experiment.search_space.parameters
        columns = [c for table in self._tables for c in table if c in named and c not in parameters]
        return list(dict.fromkeys([*columns, *self.settings.unit_costs]))

    @cached_property
    def _arms_key(self) -> tuple:
        space = self.experiment.search_space
        choices = [tuple(getattr(p, "values", ())) for p in space.parameters.values()]
        return (
            repr(space),
            choices,
            self.strategy,
            self.properties.get("catalogue"),
            self._column_names,
        )

    @cached_property
    def arms(self) -> Arms:
        experiment, space = self.experiment, self.experiment.search_space
        earlier = self.all_batches[-1].stored["arms"] if self.all_batches else "[]"
        batches = (trial for trial in self.trials if isinstance(trial, BatchTrial))
        abandoned = {key_of(arm.parameters) for trial in batches for arm in trial.abandoned_arms}
        retired = self.properties.get("retired", "[]")

        def build() -> Arms:
            if clash := set(space.parameters) & set(OUTPUT_COLUMNS):
                raise InputError(f"Rename the parameter {min(clash)!r}: ax-rho uses that column.")
            listed, attributes = self.cache.get(
                "listed",
                self._arms_key,
                lambda: arm_lists.listed_arms(space, self._tables, self.settings.continuous_arms),
            )
            others = [arm.parameters for trial in self.trials for arm in trial.arms]
            if (history := self.settings.history) is not None:
                columns = [name for name in space.parameters if name in history]
                others += parameters_in(space, history[columns].drop_duplicates(), "history")
            out_of_use = abandoned | {key_of(arm) for arm in json.loads(retired)}
            others += self.extra_arms
            return arm_lists.assemble(
                experiment, listed, attributes, json.loads(earlier), others, out_of_use
            )

        key = self._arms_key, earlier, abandoned, retired, list(experiment.arms_by_name)
        control = experiment.status_quo and experiment.status_quo.parameters
        return self.cache.get("arms", (key, control, list(self.extra_arms)), build)

    @cached_property
    def unit_terms(self) -> list[formula.Term]:
        """The products of unit columns that the model uses."""
        if self.settings.formula is None:
            terms: list[formula.Term] = [(name,) for name in self.settings.features]
        else:
            of_arm = {formula.ARM, *self.experiment.search_space.parameters, *self.arms.attributes}
            parsed = formula.parse(self.settings.formula)
            terms = [tuple(name for name in term if name not in of_arm) for term in parsed]
        taken = {UNIT_ID, *self.experiment.search_space.parameters, *self.experiment.metrics}
        if clash := taken & {name for term in terms for name in term}:
            raise InputError(f"{min(clash)!r} is an id, a parameter or a metric, not a feature.")
        return [term for term in dict.fromkeys(terms) if term]

    @cached_property
    def features(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.unit_terms for name in term))

    @property
    def rule_columns(self) -> list[str]:
        """Columns that say which arms a unit may get, and at what cost."""
        return [*self.settings.eligible.values(), *self.settings.cost_columns]

    @cached_property
    def encoding(self) -> Encoding:
        raw = self.settings.prior is not None
        text = self.all_batches[-1].stored["encoding"] if self.all_batches else None

        def build() -> Encoding:
            encoding = codec.loads(text) if text else Encoding(raw)
            if dropped := {feature.name for feature in encoding.features} - set(self.features):
                raise InputError(f"Earlier batches used the feature {min(dropped)!r}; keep it.")
            if encoding.features and encoding.raw != raw:
                raise InputError("`prior` cannot be added or removed after a batch with features.")
            encoding = Encoding(raw, encoding.features, encoding.columns)
            history = self.settings.history
            if history is not None and (past := self.described(history, "history")) is not None:
                encoding = encoding.extended(past, self.unit_terms)
            return encoding

        return self.cache.get("encoding", (text, self.strategy), build)

    @cached_property
    def structure(self) -> Structure:
        def build() -> Structure:
            if self.settings.formula is None:
                return kernel_structure(self.arms, self.known_metrics)
            terms = formula.parse(self.settings.formula)
            return formula_structure(terms, self.arms, self.encoding)

        columns = self.settings.formula and self.encoding.columns
        return self.cache.get("structure", (self._arms_key, self.arms.parameters, columns), build)

    @cached_property
    def seed(self) -> int:
        """The strategy's seed, else the experiment's, else the one that Ax's loop gave torch."""
        runs = (run.gen_metadata or {} for trial in self.trials for run in trial.generator_runs)
        used = (metadata[SEED] for metadata in runs if SEED in metadata)
        seeds = self.settings.seed, self.properties.get("seed"), next(used, None)
        return next((seed for seed in seeds if seed is not None), torch.initial_seed() % 2**32)

    def salt(self, *purpose: object) -> int:
        """A 63-bit number fixed by the seed and `purpose`."""
        digest = hashlib.sha256(json.dumps([self.seed, *purpose]).encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1

    def generator(self, *purpose: object) -> torch.Generator:
        return torch.Generator().manual_seed(self.salt(*purpose))

    @property
    def next_index(self) -> int:
        return self.trials[-1].index + 1 if self.trials else 0

    def batch(self, trial_index: int | None = None) -> Batch:
        """A batch with unit rows; by default the latest."""
        for batch in reversed(self.all_batches):
            if trial_index in (None, batch.index):
                return batch
        which = "" if trial_index is None else f" with trial_index {trial_index}"
        raise InputError(f"There is no batch of units{which}.")

    def memory(self) -> Mapping[str, torch.Tensor]:
        """What the allocator last asked to keep."""
        text = next((r.stored["memory"] for r in self.batches[::-1] if r.stored["memory"]), None)
        return self.cache.get("memory", text, lambda: codec.loads(text) if text else {})
