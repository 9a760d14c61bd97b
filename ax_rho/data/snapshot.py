"""An experiment at one moment: its settings, arms, encoding and batches."""

import hashlib
import json
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, TypedDict

import pandas as pd
import torch
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from ax.core.data import Data
from ax.core.experiment import Experiment

from ax_rho.cache import Cache, Value, cache_of
from ax_rho.data import workers
from ax_rho.data.arms import Arms, assemble, key_of, listed_arms
from ax_rho.data.batches import BATCH_LABEL, SEED, Batch, BatchPart, counts, discarded_trials
from ax_rho.data.goals import Goals
from ax_rho.data.search_space import Parameters, parameters_in
from ax_rho.data.settings import Settings
from ax_rho.data.tables import codec, formula
from ax_rho.data.tables.derived import Derived
from ax_rho.data.tables.encoding import Encoding
from ax_rho.data.tables.features import SAMPLE_ROWS, Feature, outline
from ax_rho.data.tables.frames import respelled, select
from ax_rho.data.tables.ids import UNIT_ID
from ax_rho.errors import InputError

OUTPUT_COLUMNS = (UNIT_ID, "trial_index", "arm_name", "propensity", "mean", "sem")


class Properties(TypedDict, total=False):
    """What ax-rho keeps on the experiment itself. docs/storage.md describes each key."""

    format: int
    seed: int
    strategy: str
    catalogue: str
    retired: str
    derived: str
    rows: str
    sums: list[str]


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
class Snapshot:
    """What a verb reads. It is taken once, and a view of it is a copy made with `replace`."""

    experiment: Experiment
    properties: Properties
    strategy: str | None  # the stored text of `settings` and `allocator`
    settings: Settings
    allocator: Any  # None until the experiment has had one of our strategies
    data: Data
    trials: Sequence[BaseTrial]
    plans: Sequence[PastPlan]
    all_batches: Sequence[Batch]
    batches: Sequence[Batch]  # those that count: not failed or abandoned
    known_metrics: list[str]  # given in advance rather than observed
    arms: Arms
    unit_terms: list[formula.Term]  # the products of unit columns that the model uses
    encoding: Encoding
    seed: int
    cache: Cache
    derived: Derived = field(default_factory=dict, kw_only=True)  # ratios and capped metrics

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
        return cls(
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
            encoding=cache.get(
                "encoding", (encoded, text), lambda: _encoding(encoded, settings, terms)
            ),
            # Ax's own loops have no seed but the one that they give torch.
            seed=next((seed for seed in seeds if seed is not None), torch.initial_seed() % 2**32),
            cache=cache,
        )

    @cached_property
    def goals(self) -> Goals:
        """Read on first use, since an experiment is set up before it has an objective."""
        return Goals.of(self.experiment, self.settings, self.known_metrics, self.derived)

    @cached_property
    def answers(self) -> Cache:
        """Results for this moment alone, which the parts of one verb share. A view has its own."""
        return Cache()

    @property
    def features(self) -> list[str]:
        return _features(self.unit_terms)

    @property
    def rule_columns(self) -> list[str]:
        return self.settings.rule_columns

    @property
    def next_index(self) -> int:
        return self.trials[-1].index + 1 if self.trials else 0

    def covering(self, frame: pd.DataFrame) -> "Snapshot":
        """A view whose encoding also has columns for the categories in `frame`."""
        return self._covering_plans(self.encoding.extended(frame, self.unit_terms))

    def _covering_plans(self, encoding: Encoding) -> "Snapshot":
        for what in ("forecast", "target"):
            table = getattr(self.settings, what)
            if table is not None and (described := self.described(table, what)) is not None:
                encoding = encoding.extended(described, self.unit_terms)
        return self if encoding is self.encoding else replace(self, encoding=encoding)

    @property
    def known_features(self) -> dict[str, Feature | None]:
        """Each feature as it is encoded, or None if it has not been seen yet."""
        return dict.fromkeys(self.features) | {f.name: f for f in self.encoding.features}

    def enrolling(self, frame: pd.DataFrame, earlier: Sequence[pd.DataFrame] = ()) -> "Snapshot":
        """As `covering`, for units about to be assigned, who may also revise features' scales.

        `earlier` are the units so far of a simulated run, which has no batches of its own.
        """
        known = self.known_features
        n_earlier = sum(batch.n_units for batch in self.batches) + sum(map(len, earlier))

        def of_part(part: BatchPart) -> pd.DataFrame:
            # Twice its share of the sample, which it all but never exceeds.
            return outline(part.units, known, 64 + 2 * SAMPLE_ROWS * len(part) // n_earlier)

        def with_earlier() -> pd.DataFrame:
            parts = [part for batch in self.batches for part in batch.parts]
            history = self.settings.history
            past = None if history is None else self.described(history, "history")
            here = [outline(table, known) for table in (frame, past, *earlier) if table is not None]
            return pd.concat([*here, *workers.each(of_part, parts, workers.any_partitioned(parts))])

        encoding = self.encoding.enrolling(frame, self.unit_terms, n_earlier, with_earlier)
        return self._covering_plans(encoding)

    def offering(self, live: torch.Tensor) -> "Snapshot":
        """A view in which the arms in use are those of a mask (n_arms,)."""
        return replace(self, arms=replace(self.arms, live=live))

    def described(self, table: pd.DataFrame, what: str) -> pd.DataFrame | None:
        """The columns that describe a table's people; None if it has none of the features."""
        return _described(table, what, self.features, self.rule_columns)

    def salt(self, *purpose: object) -> int:
        """A 63-bit number fixed by the seed and `purpose`."""
        digest = hashlib.sha256(json.dumps([self.seed, *purpose]).encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1

    def generator(self, *purpose: object) -> torch.Generator:
        return torch.Generator().manual_seed(self.salt(*purpose))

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

    def memory(self, before: int | None = None) -> dict[str, torch.Tensor]:
        """What the allocator last asked to keep, having seen only trials `before` an index."""
        batches = (b for b in reversed(self.batches) if before is None or b.index <= before)
        if (text := next(filter(None, (b.stored["memory"] for b in batches)), None)) is None:
            return {}
        memory = self.cache.get("memory", text, lambda: codec.loads(text))
        return dict(memory) if memory.get("signature") == self.memory_signature else {}


def once(function: Callable[..., Value]) -> Callable[..., Value]:
    """Work out `function(snapshot, *arguments)` only once for each snapshot and arguments."""

    @wraps(function)
    def shared(snapshot: Snapshot, *arguments: Hashable) -> Value:
        slot = function.__name__, *arguments
        return snapshot.answers.get(slot, None, lambda: function(snapshot, *arguments))

    return shared


def _column_names(experiment: Experiment, settings: Settings) -> list[str]:
    named = [*experiment.search_space.parameters, *experiment.metrics, *settings.total_budget]
    return [*named, *settings.features, *sorted(Goals.metrics_in(settings.constraints))]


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
    listed_key = repr(space), choices, tables_key
    earlier, retired = latest.stored["arms"] if latest else "[]", properties.get("retired", "[]")
    batches = (trial for trial in trials.values() if isinstance(trial, BatchTrial))
    abandoned = {key_of(arm.parameters) for trial in batches for arm in trial.abandoned_arms}

    def build() -> Arms:
        if clash := set(space.parameters) & set(OUTPUT_COLUMNS):
            raise InputError(f"Rename the parameter {min(clash)!r}: ax-rho uses that column.")
        listed, attributes = cache.get(
            "listed", listed_key, lambda: listed_arms(space, tables, settings.continuous_arms)
        )
        others = [arm.parameters for index in sorted(trials) for arm in trials[index].arms]
        if (history := settings.history) is not None:
            columns = [name for name in space.parameters if name in history]
            others += parameters_in(space, history[columns].drop_duplicates(), "history")
        out_of_use = abandoned | {key_of(arm) for arm in json.loads(retired)}
        known = json.loads(earlier)
        return assemble(experiment, listed, attributes, known, [*others, *extra], out_of_use)

    key = listed_key, earlier, abandoned, retired, list(experiment.arms_by_name)
    control = experiment.status_quo and experiment.status_quo.parameters
    return cache.get("arms", (key, control, list(extra)), build)


def _unit_terms(experiment: Experiment, settings: Settings, arms: Arms) -> list[formula.Term]:
    parameters = experiment.search_space.parameters
    if settings.formula is None:
        terms: list[formula.Term] = [(name,) for name in settings.features]
    else:
        of_arm = {formula.ARM, *parameters, *arms.attributes}
        parsed = formula.parse(settings.formula)
        terms = [tuple(name for name in term if name not in of_arm) for term in parsed]
    if clash := {UNIT_ID, *parameters, *experiment.metrics} & set(_features(terms)):
        raise InputError(f"{min(clash)!r} is an id, a parameter or a metric, not a feature.")
    return [term for term in dict.fromkeys(terms) if term]


def _features(terms: Sequence[formula.Term]) -> list[str]:
    return list(dict.fromkeys(name for term in terms for name in term))


def _described(
    table: pd.DataFrame, what: str, features: list[str], rule_columns: list[str]
) -> pd.DataFrame | None:
    if len(select(table, [], what, features or rule_columns).columns) == 0:
        return None
    return select(table, features, f"The {what} table", rule_columns)


def _encoding(text: str | None, settings: Settings, terms: list[formula.Term]) -> Encoding:
    """The latest batch's encoding, extended to cover any history."""
    raw, features = settings.prior is not None, _features(terms)
    encoding = codec.loads(text) if text else Encoding(raw)
    if dropped := {feature.name for feature in encoding.features} - set(features):
        raise InputError(f"Earlier batches used the feature {min(dropped)!r}; keep it.")
    if encoding.features and encoding.raw != raw:
        raise InputError("`prior` cannot be added or removed after a batch with features.")
    encoding = replace(encoding, raw=raw).with_costs(settings.cost_columns, terms)
    if settings.history is None:
        return encoding
    past = _described(settings.history, "history", features, settings.rule_columns)
    return encoding if past is None else encoding.extended(past, terms)
