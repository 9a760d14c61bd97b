"""One experiment, run twice over: unbroken, and with reloads. The two must never differ."""

import copy
import itertools
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from ax.api.configs import ChoiceParameterConfig, StorageConfig
from ax.exceptions.core import (
    DataRequiredError,
    OptimizationComplete,
    UnsupportedError,
    UserInputError,
)

from ax_rho import BatchClient, InfeasibleLimits
from integration_tests.stateful import promises, world
from integration_tests.stateful.choices import CONSTRAINTS, strategy_for

DOCUMENTED = (
    UserInputError,
    InfeasibleLimits,
    UnsupportedError,
    DataRequiredError,
    OptimizationComplete,
)
REFUSED = object()


@dataclass
class Piece:
    """What one call assigned: each person's columns, arm, costs and probabilities (`p_A`...)."""

    trial_index: int
    rows: pd.DataFrame
    in_force: set
    key: str | None = None
    from_log: bool = False


class Run:
    """The clients, and a ledger of what they accepted. `verbs.Sequence` adds the steps."""

    def __init__(self, strategy, options=(), constraints=(), ids="int", space="choice", db=False):
        self.folder, self.counter = tempfile.TemporaryDirectory(), itertools.count()
        self.strategy, self.options, self.constraints = strategy, [], []
        self.ids, self.space, self.arms = ids, space, ["A", "B", "C"]
        self.pieces, self.retired, self.failed, self.n_people = [], set(), {}, 0
        self.group_column = "site"  # While every batch has stored it.
        self.database = self.new_path("db") if db else None
        self.client = BatchClient(storage_config=self.storage(), random_seed=0)
        self.unbroken = None  # Until the first reload, one client is both.
        if space == "catalogue":
            self.client.configure_experiment_from_arms(world.PRICES[:3], name="e")
        else:
            arms = ChoiceParameterConfig("t", self.arms.copy(), "str", is_ordered=False)
            self.client.configure_experiment([arms], name="e")
        self.client.set_status_quo({"t": "A"})
        self.configure(constraints)
        self.client.configure_tracking_metrics(["r", "bought", "cost", "postage"])
        self.revise(strategy, [])
        self.revise(strategy, options)

    @property
    def in_force(self):
        return {*self.options, *self.constraints}

    @property
    def trial_indices(self):
        """The batches that count."""
        return sorted({piece.trial_index for piece in self.pieces} - self.failed.keys())

    def new_path(self, ending):
        return Path(self.folder.name) / f"{next(self.counter)}.{ending}"

    def storage(self):
        return self.database and StorageConfig(url=f"sqlite:///{self.database}")

    def people(self, numbers):
        return world.people(numbers, self.ids)

    def newcomers(self, size):
        """People not seen before, from homes not seen before."""
        first, self.n_people = self.n_people, self.n_people + size + size % 2
        return self.people(range(first, first + size))

    def rows_of(self, index):
        return pd.concat([p.rows for p in self.pieces if p.trial_index == index], ignore_index=True)

    def call(self, verb, excuses=DOCUMENTED):
        """`verb(client)` on both clients: what it returned, or REFUSED if it raised an excuse."""
        results = []
        for client in filter(None, (self.client, self.unbroken)):
            before = state_of(client)
            try:
                results.append(verb(client))
            except excuses as error:
                assert state_of(client) == before, f"a failed call left changes: {error}"
                results.append(error)
        if len(results) == 2:
            assert_same(*results)
        return REFUSED if isinstance(results[0], Exception) else results[0]

    def accepted(self, verb):
        return self.call(verb, excuses=())

    def refused(self, verb, what):
        """Only one client gets the bad call, so any trace of it shows as a difference later."""
        unbroken, self.unbroken = self.unbroken, None
        assert self.call(verb) is REFUSED, f"{what} was accepted"
        self.unbroken = unbroken

    def configure(self, constraints):
        texts = [CONSTRAINTS[name] for name in constraints]
        if self.call(lambda client: client.configure_optimization("y", texts)) is not REFUSED:
            self.constraints = list(constraints)

    def revise(self, strategy, options):
        priced = None if self.space == "catalogue" else self.arms

        def verb(client):
            client.set_generation_strategy(strategy_for(strategy, options, priced))

        if self.call(verb) is not REFUSED:
            self.strategy, self.options = strategy, list(options)

    def record(self, units, assignment, key=None):
        """Enter an assignment in the ledger, and check the limits."""
        assert assignment["unit_id"].tolist() == units["unit_id"].tolist(), "rows do not line up"
        index, arms = int(assignment["trial_index"].iloc[0]), self.client.experiment.arms_by_name
        logged = self.client.get_probabilities(index)
        order = logged.index.get_level_values("unit_id").astype("str")
        assert order.is_unique, "different ids were stored as one"
        logged = logged.iloc[order.get_indexer(units["unit_id"].astype("str"))]
        logged = logged.set_axis(units.index)[[name for name in logged if name in arms]]
        logged = logged.rename(columns=lambda name: "p_" + arms[name].parameters["t"])
        rows = units.join(assignment[["trial_index", "t", "propensity"]].set_axis(units.index))
        rows = rows.join([logged, promises.spent(rows, self.in_force)])
        self.pieces.append(Piece(index, rows, self.in_force, key))
        promises.check_piece(self, rows)

    def reload(self, store):
        old = self.client
        if store == "sqlite" and self.database:
            # A copy, so that the unbroken client can go on writing to its own database.
            source, self.database = self.database, self.new_path("db")
            with (
                closing(sqlite3.connect(source)) as a,
                closing(sqlite3.connect(self.database)) as b,
            ):
                a.backup(b)
        else:
            old.save_to_json_file(path := self.new_path("json"))
            self.database = self.new_path("db") if store == "sqlite" else None
            self.client = BatchClient.load_from_json_file(path, self.storage())
        if store == "parquet":
            self.client.store_rows_in(self.new_path("rows"))
            self.client.save_to_json_file(path := self.new_path("json"))
            self.client = BatchClient.load_from_json_file(path)
        elif store == "sqlite":
            self.client = BatchClient.load_from_database("e", self.storage())
        self.unbroken = self.unbroken or old

    def check_nothing_lost(self):
        if self.pieces:
            handed = pd.concat(piece.rows for piece in self.pieces)
            tables = handed, self.client.get_assignments()
            wanted, kept = (
                sorted(zip(t["trial_index"], map(str, t["unit_id"]), t["t"], strict=True))
                for t in tables
            )
            assert kept == wanted, "the stored assignments are not those handed out"


def state_of(client):
    experiment = client.experiment
    trials = [(t.status, copy.deepcopy(t.run_metadata)) for t in experiment.trials.values()]
    setup = experiment.search_space, experiment.optimization_config, experiment.status_quo
    return trials, list(map(repr, setup)), list(experiment.metrics), id(experiment.data)


def assert_same(first, second):
    differ = "the reloaded run differs from the unbroken one"
    if isinstance(first, Exception) or isinstance(second, Exception):
        assert type(first) is type(second), f"{differ}: {first!r:.150} and {second!r:.150}"
    elif isinstance(first, pd.DataFrame):
        pd.testing.assert_frame_equal(first, second, check_like=True, atol=1e-7, obj=differ)
    elif isinstance(first, pd.Series):
        assert_same(first.to_dict(), second.to_dict())
    elif isinstance(first, dict):
        assert_same(sorted(first.items()), sorted(second.items()))
    elif isinstance(first, list | tuple):
        assert len(first) == len(second), differ
        for one, other in zip(first, second, strict=True):
            assert_same(one, other)
    elif isinstance(first, float | np.ndarray):
        assert np.allclose(first, second, atol=1e-7, equal_nan=True), differ
    else:
        assert first is second or first == second, f"{differ}: {first!r} and {second!r}"
