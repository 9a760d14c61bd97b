"""An experiment at one moment: its settings, arms, encoding and batches."""

import json
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.trial_status import TrialStatus

from ax_rho.cache import Cache, cache_of
from ax_rho.data.arms import Arms, assemble, key_of, listed_arms
from ax_rho.data.batches import BATCH_LABEL, SEED, Batch, BatchPart, counts, discarded_trials
from ax_rho.data.goals import Goals
from ax_rho.data.log import Log, Properties, described_by, each_part, features_in
from ax_rho.data.search_space import Parameters, parameters_in
from ax_rho.data.settings import Settings
from ax_rho.data.tables import codec, formula
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.features import Feature, outline
from ax_rho.data.tables.frames import UNIT_ID, respelled
from ax_rho.data.tables.samples import SAMPLE_ROWS, as_people
from ax_rho.errors import InputError

OUTPUT_COLUMNS = (UNIT_ID, "trial_index", "arm_name", "propensity", "mean", "sem")


@dataclass(frozen=True)
class PastPlan:
    """A generator run on one of the trials."""

    trial: BaseTrial
    node: str | None
    report: Mapping[str, Any]

    @cached_property
    def batch_label(self) -> Hashable:
        """Alike for the plans of one batch; None if it takes up none of the horizon."""
        if not (self.node and counts(self.trial)):
            return None
        drawn = self.report.get(BATCH_LABEL)
        return self.trial.index if drawn is None else (self.node, drawn)


@dataclass(frozen=True, eq=False)
class Snapshot(Log):
    """What a verb reads: the log, and Ax's side. A view of it is a copy made with `replace`."""

    experiment: Experiment
    data: Data
    trials: Sequence[BaseTrial]
    plans: Sequence[PastPlan]
    other_goals: Goals | None = field(default=None, kw_only=True)  # in place of the experiment's

    @classmethod
    def take(
        cls,
        experiment: Experiment,
        properties: Properties,
        plans: Sequence[PastPlan],
        all_batches: Sequence[Batch],
        *,
        strategy: str | None = None,
        data: Data | None = None,
        extra_arms: Sequence[Parameters] = (),
    ) -> "Snapshot":
        """Read the experiment, and refuse what is not handled. `snapshot_of` calls this."""
        cache, text = cache_of(experiment), strategy or properties.get("strategy")
        settings, allocator = _strategy(experiment, text, cache)
        tables, tables_key = _arm_tables(experiment, properties, settings, cache)
        discarded = discarded_trials(experiment)
        latest = all_batches[-1] if all_batches else None
        arms = _arms(
            experiment, properties, settings, tables, (text, tables_key), latest, extra_arms
        )
        terms = _unit_terms(experiment, settings, arms)
        encoded = latest.stored["encoding"] if latest else None
        used = (plan.report[SEED] for plan in plans if SEED in plan.report)
        seeds = settings.seed, properties.get("seed"), next(used, None)
        limits = (
            settings.shares or settings.capacity or settings.total_budget or settings.constraints
        )
        config = experiment.optimization_config
        snapshot = cls(
            experiment=experiment,
            properties=properties.copy(),
            strategy=text,
            settings=settings,
            allocator=allocator,
            data=experiment.lookup_data() if data is None else data,
            trials=[trial for _, trial in sorted(experiment.trials.items())],
            plans=plans,
            all_batches=all_batches,
            batches=[batch for batch in all_batches if batch.index not in discarded],
            known_metrics=_known_metrics(experiment, settings, tables),
            arms=arms,
            unit_terms=terms,
            is_limited=bool(limits or (config and config.outcome_constraints)),
            encoding=cache.get(
                "encoding", (encoded, text), lambda: _encoding(encoded, settings, terms)
            ),
            # Ax's own loops have no seed but the one that they give torch.
            seed=next((seed for seed in seeds if seed is not None), torch.initial_seed() % 2**32),
            cache=cache,
        )
        is_old = any(feature.legacy for feature in snapshot.encoding.features)
        return snapshot._upgraded() if is_old else snapshot

    def _upgraded(self) -> "Snapshot":
        """Formats 1 and 2 kept rare labels and single values, which no export may hold."""

        def refit() -> Encoding:
            rows = self._outline([], sum(map(len, self.parts)))
            return self.encoding.upgraded(self.unit_terms, rows, sum(map(len, self.parts)))

        return replace(self, encoding=self.cache.get("upgraded", self.encoding, refit))

    @cached_property
    def goals(self) -> Goals:
        """Read on first use, since an experiment is set up before it has an objective."""
        stated = self.experiment, self.settings, self.known_metrics, self.derived
        return self.other_goals or Goals.of(*stated)

    def weighted(self, weights: Mapping[str, float] | None) -> "Snapshot":
        """A view whose one objective is a weighted sum of the several, within their thresholds."""
        if weights is None:
            return self
        return replace(self, other_goals=self.goals.weighted(weights, self.known_metrics))

    @cached_property
    def log(self) -> Log:
        """The part that models, inference and limits may read."""
        return Log(**{field.name: getattr(self, field.name) for field in fields(Log)})

    @property
    def next_index(self) -> int:
        return self.trials[-1].index + 1 if self.trials else 0

    def covering(self, frame: pd.DataFrame) -> "Snapshot":
        """A view whose encoding also covers `frame`, whose people take no part in the run."""
        return self._covering_plans(self.encoding.extended(frame, self.unit_terms, adding=False))

    def _covering_plans(self, encoding: Encoding) -> "Snapshot":
        for what in ("forecast", "target"):
            table = getattr(self.settings, what)
            if table is not None and (described := self.described(table, what)) is not None:
                encoding = encoding.extended(as_people(described, table), self.unit_terms)
        return self if encoding is self.encoding else replace(self, encoding=encoding)

    @property
    def known_features(self) -> dict[str, Feature | None]:
        """Each feature as it is encoded, or None if it has not been seen yet."""
        return dict.fromkeys(self.features) | {f.name: f for f in self.encoding.features}

    def enrolling(self, frame: pd.DataFrame, earlier: Sequence[pd.DataFrame] = ()) -> "Snapshot":
        """As `covering`, for units about to be assigned, who may also revise features' scales.

        `earlier` are the units so far of a simulated run, which has no batches of its own.
        """
        n_earlier = sum(batch.n_units for batch in self.batches) + sum(map(len, earlier))
        with_earlier = partial(self._outline, [frame, *earlier], n_earlier)
        encoding = self.encoding.enrolling(frame, self.unit_terms, n_earlier, with_earlier)
        return self._covering_plans(encoding)

    def _outline(self, tables: list[pd.DataFrame], n_earlier: int) -> pd.DataFrame:
        """The outline of some tables, the history, and the units so far."""
        known, history = self.known_features, self.settings.history

        def of_part(part: BatchPart) -> pd.DataFrame:
            # Twice its share of the sample, which it all but never exceeds.
            return outline(part.units, known, 64 + 2 * SAMPLE_ROWS * len(part) // n_earlier)

        if history is not None and (past := self.described(history, "history")) is not None:
            tables = [*tables, as_people(past, history)]
        found = [*(outline(table, known) for table in tables), *each_part(of_part, self.parts)]
        return pd.concat(found) if found else pd.DataFrame()

    def offering(self, live: torch.Tensor) -> "Snapshot":
        """A view in which the arms in use are those of a mask (n_arms,)."""
        return replace(self, arms=replace(self.arms, live=live))

    def batch(self, trial_index: int | None = None) -> Batch:
        """A batch with unit rows; by default the latest."""
        for batch in reversed(self.all_batches):
            if trial_index in (None, batch.index):
                return batch
        which = "" if trial_index is None else f" with trial_index {trial_index}"
        raise InputError(f"There is no batch of units{which}.")

    def batches_run(self, node: str | None = None) -> int:
        """Batches so far, of one node or of all. One-arm trials drawn together count once."""
        plans = (plan for plan in self.plans if node is None or plan.node == node)
        return len({plan.batch_label for plan in plans} - {None})

    @property
    def memory_signature(self) -> int:
        """Changes with the settings, objective and scales, under which alone a memory holds."""
        texts = self.strategy, self.properties.get("catalogue"), repr(self.goals.objective)
        scales = repr(self.encoding.scales)
        return zlib.crc32("".join(text or "" for text in (*texts, scales)).encode())

    def memory(self) -> dict[str, torch.Tensor]:
        return self.remembered(self.memory_signature)


def _column_names(experiment: Experiment, settings: Settings) -> list[str]:
    named = [*experiment.search_space.parameters, *experiment.metrics, *settings.total_budget]
    named += [*settings.features, *settings.pair_columns]
    return [*named, *sorted(Goals.metrics_in(settings.constraints))]


def _strategy(experiment: Experiment, text: str | None, cache: Cache) -> tuple[Settings, Any]:
    """The stored settings, with their tables' headers spelled as the experiment does."""
    settings, allocator = cache.get(
        "strategy", text, lambda: codec.loads(text) if text else (Settings(), None)
    )
    tables = {name: getattr(settings, name) for name in ("arms", "history")}
    if not (given := {name: table for name, table in tables.items() if table is not None}):
        return settings, allocator
    names = [*_column_names(experiment, settings), "batch", "trial_index"]

    def respell() -> Settings:
        return replace(settings, **{name: respelled(t, names) for name, t in given.items()})

    return cache.get("settings", (text, names), respell), allocator


def _arm_tables(
    experiment: Experiment, properties: Properties, settings: Settings, cache: Cache
) -> tuple[list[pd.DataFrame], tuple]:
    """The catalogue and the strategy's `arms`, and a key that changes with the catalogue."""
    key = text, names = properties.get("catalogue"), _column_names(experiment, settings)
    catalogue = cache.get(
        "catalogue", key, lambda: respelled(codec.loads(text), names) if text else None
    )
    return [table for table in (catalogue, settings.arms) if table is not None], key


def _known_metrics(
    experiment: Experiment, settings: Settings, tables: list[pd.DataFrame]
) -> list[str]:
    named = {*experiment.metrics, *settings.total_budget, *Goals.metrics_in(settings.constraints)}
    named -= set(experiment.search_space.parameters)
    columns = [column for table in tables for column in table if column in named]
    return list(dict.fromkeys([*columns, *settings.unit_costs]))


def _arms(
    experiment: Experiment,
    properties: Properties,
    settings: Settings,
    tables: list[pd.DataFrame],
    tables_key: tuple,
    latest: Batch | None,
    extra: Sequence[Parameters],
) -> Arms:
    space, cache, trials = experiment.search_space, cache_of(experiment), experiment.trials
    choices = [tuple(getattr(p, "values", ())) for p in space.parameters.values()]
    listed_key, added = (repr(space), choices, tables_key), properties.get("added")
    earlier, retired = latest.stored["arms"] if latest else "[]", properties.get("retired", "[]")
    batches = (trial for trial in trials.values() if isinstance(trial, BatchTrial))
    abandoned = {key_of(arm.parameters) for trial in batches for arm in trial.abandoned_arms}
    ended = (
        discarded_trials(experiment) | experiment.trial_indices_by_status[TrialStatus.EARLY_STOPPED]
    )

    def build() -> Arms:
        if clash := set(space.parameters) & set(OUTPUT_COLUMNS):
            raise InputError(f"Rename the parameter {min(clash)!r}: ax-rho uses that column.")
        more = codec.loads(added) if added else None
        listed, attributes = cache.get(
            "listed", (listed_key, added), lambda: listed_arms(space, tables, more)
        )
        others = [] if listed or more is None else parameters_in(space, more, "The added arms")
        if (history := settings.history) is not None:
            columns = [name for name in space.parameters if name in history]
            others += parameters_in(space, history[columns].drop_duplicates(), "history")
        out_of_use = abandoned | {key_of(arm) for arm in json.loads(retired)}
        known = json.loads(earlier)
        return assemble(experiment, listed, attributes, known, [*others, *extra], out_of_use)

    key = listed_key, earlier, abandoned, retired, list(experiment.arms_by_name), ended
    control = experiment.status_quo and experiment.status_quo.parameters
    return cache.get("arms", (key, added, control, list(extra)), build)


def _unit_terms(experiment: Experiment, settings: Settings, arms: Arms) -> list[formula.Term]:
    parameters = experiment.search_space.parameters
    if settings.formula is None:
        terms: list[formula.Term] = [(name,) for name in settings.features]
    else:
        of_arm = {formula.ARM, *parameters, *arms.attributes}
        parsed = formula.parse(settings.formula)
        terms = [tuple(name for name in term if name not in of_arm) for term in parsed]
    terms += [(name,) for name in settings.pair_columns]
    if clash := {UNIT_ID, *parameters, *experiment.metrics} & set(features_in(terms)):
        raise InputError(f"{min(clash)!r} is an id, a parameter or a metric, not a feature.")
    return [term for term in dict.fromkeys(terms) if term]


def _encoding(text: str | None, settings: Settings, terms: list[formula.Term]) -> Encoding:
    """The latest batch's encoding, extended to cover any history."""
    raw, features = settings.prior is not None, features_in(terms)
    encoding = codec.loads(text) if text else Encoding(raw)
    if dropped := {feature.name for feature in encoding.features} - set(features):
        raise InputError(f"Earlier batches used the feature {min(dropped)!r}; keep it.")
    if encoding.features and encoding.raw != raw:
        raise InputError("`prior` cannot be added or removed after a batch with features.")
    encoding = replace(encoding, raw=raw).with_costs(settings.cost_columns, terms)
    if settings.history is None:
        return encoding
    past = described_by(settings.history, "history", features, settings.rule_columns)
    return encoding if past is None else encoding.extended(as_people(past, settings.history), terms)
