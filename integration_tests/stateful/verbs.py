"""The steps of a sequence. Each makes public calls, and says what must come of them."""

from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
from ax.exceptions.core import OptimizationComplete
from hypothesis import strategies as st

from ax_rho import ConflictError, InfeasibleLimits, UnitMetric, UnitRunner
from integration_tests.stateful import readers, world
from integration_tests.stateful.choices import CONSTRAINTS, OPTIONS, STRATEGIES, UPLOADS
from integration_tests.stateful.run import DOCUMENTED, REFUSED, Piece, Run

KEEP = ["site", "x", "ok", "basket", "home"]
NO_BATCH = InfeasibleLimits, OptimizationComplete  # the only reasons to refuse good units
STEPS = []  # a name and the strategies for its arguments, once for each unit of weight


def one_of(*values):
    return st.sampled_from(values)


def some_of(names, most):
    """Any number up to `most` is about as likely, where Hypothesis would favour few."""
    lists = partial(st.lists, st.sampled_from(list(names)), unique=True)
    return one_of(*range(most, -1, -1)).flatmap(lambda size: lists(min_size=size, max_size=size))


def step(weight, **arguments):
    def register(method):
        STEPS.extend([(method.__name__, arguments)] * weight)
        return method

    return register


BACK = one_of(0, 0, 1, 2)  # which batch: 0 is the latest


class Mailer(UnitRunner):
    units_to_give, delivered = None, None

    def get_units(self, batch_number):
        return Mailer.units_to_give

    def deliver(self, trial, assignment):
        Mailer.delivered.append(assignment)


class Responses(UnitMetric):
    def get_outcomes(self, trial, assignment):
        people = Mailer.units_to_give.drop(columns="unit_id")
        if len(assignment) != len(people):  # An earlier batch, which is still running.
            return assignment[["unit_id"]].assign(**{self.name: np.nan})
        return world.outcomes(assignment.join(people))


class Sequence(Run):
    def pick(self, back):
        return self.trial_indices[-1 - back % len(self.trial_indices)]

    # Assigning

    @step(6, size=one_of(80, 80, 30, 3, 1), expected=one_of(None, None, 200), again=st.booleans())
    def next_batch(self, size=80, expected=None, again=False):
        """With `again`, about half of the people were in the last batch too."""
        if again and self.n_people:
            self.n_people = max(0, self.n_people - size // 4 * 2)
        units, key = self.newcomers(size), f"key {next(self.counter)}"
        batch = self.call(
            lambda client: client.get_next_batch(
                units, key=key, keep=KEEP, expected_units=expected
            ),
            NO_BATCH,
        )
        if batch is not REFUSED:
            self.record(units, batch, key)
        return batch

    @step(6, size=one_of(80, 160))
    def whole_batch(self, size=80):
        if self.next_batch(size) is not REFUSED:
            self.attach()

    @step(3, first=one_of(1, 3, 40), later=st.lists(one_of(1, 2, 60), min_size=1, max_size=3))
    def batch_in_pieces(self, first, later):
        if self.next_batch(first, expected=200) is not REFUSED:
            for size in later:
                self.add_units(size)

    @step(4, size=one_of(1, 7, 60))
    def add_units(self, size):
        units, key = self.newcomers(size), f"key {next(self.counter)}"
        last = self.pieces[-1] if self.pieces else None
        is_open = last and last.trial_index in self.client.experiment.running_trial_indices
        # An arm that was left out of the batch, or added since, may be a person's only one.
        # And a stratum must come whole.
        sure = is_open and not (
            last.from_log or self.retired or self.in_force & {"eligible", "strata"}
        )
        piece = self.call(
            lambda client: client.add_units(units, key=key, keep=KEEP),
            NO_BATCH if sure else DOCUMENTED,
        )
        if piece is not REFUSED:
            self.record(units, piece, key)

    @step(1, back=BACK)
    def retry(self, back):
        if not (keyed := [piece for piece in self.pieces if piece.key]):
            return
        piece = keyed[-1 - back % len(keyed)]
        units = piece.rows[list(self.people([0]))]

        def again(client):
            return client.get_next_batch(units, key=piece.key, keep=KEEP)

        if piece.trial_index in self.failed:
            self.refused(again, "the key of a failed batch")
        else:
            assert self.accepted(again)["t"].equals(piece.rows["t"]), "a retry drew again"

    @step(1)
    def dask_batch(self):
        if self.ids not in ("int", "text"):  # Dask turns other objects into text.
            return
        units = self.newcomers(80)
        self.accepted(lambda client: client.store_rows_in(self.new_path("rows")))
        table = dd.from_pandas(units, npartitions=2)
        batch = self.call(
            lambda client: client.get_next_batch(table, keep=KEEP).compute(), NO_BATCH
        )
        if batch is not REFUSED:
            self.record(units, batch)

    @step(1)
    def run_trials(self):
        if self.client.experiment.running_trial_indices:
            return
        Mailer.units_to_give = units = self.newcomers(60)
        self.group_column = None

        def verb(client):
            Mailer.delivered = []
            client.run_trials(max_trials=1, initial_seconds_between_polls=0)
            assert len(Mailer.delivered) <= 1, "a batch was delivered twice"
            return [table.drop(columns="unit_id") for table in Mailer.delivered]

        self.accepted(lambda client: client.configure_runner(Mailer()))
        metrics = "y", "r", "bought"
        self.accepted(lambda client: client.configure_metrics(list(map(Responses, metrics))))
        if (delivered := self.call(verb, NO_BATCH)) is not REFUSED and delivered:
            self.record(units, delivered[0].assign(unit_id=units["unit_id"]))

    @step(2, known=one_of("propensity", "shares", "probabilities"), gaps=one_of(0, 0, 3))
    def log(self, known, gaps):
        """A batch that was run elsewhere, where no limit of ours applied."""
        units = self.newcomers(60)
        chance = np.where(units["x"] > 0, 0.25, 0.5) if known != "shares" else np.full(60, 0.5)
        on_c = np.random.default_rng(self.n_people).random(60) < chance
        index = max(self.client.experiment.trials, default=-1) + 1
        rows = units.assign(t=np.where(on_c, "C", "A"), trial_index=index)
        table = rows.join(world.outcomes(rows)[["y", "r", "bought"]][gaps:])
        keywords = {"fixed_shares": known == "shares"}
        if known == "probabilities":
            table = table.assign(p_A=1 - chance, p_C=chance)
            keywords = {"probabilities": {"A": "p_A", "C": "p_C"}}
        table["propensity"] = np.where(on_c, chance, 1 - chance)
        self.accepted(lambda client: client.attach_log(table, **keywords))
        self.pieces.append(Piece(index, rows.assign(cost=0.0), set(), from_log=True))

    # Outcomes

    @step(5, back=BACK, part=one_of("all", "half", "converters", "y"), upload=one_of(*UPLOADS))
    def attach(self, back=0, part="all", upload="plain"):
        if not self.trial_indices:
            return
        pieces = [piece for piece in self.pieces if piece.trial_index == self.pick(back)]
        table = pd.concat([world.outcomes(piece.rows) for piece in pieces], ignore_index=True)
        table = {
            "all": table,
            "half": table[::2],
            "converters": table.loc[table["bought"] > 0, ["unit_id", "trial_index", "bought"]],
            "y": table[["unit_id", "trial_index", "y"]],
        }[part]
        if len(table):
            table, keywords = UPLOADS[upload](table)
            self.accepted(lambda client: client.attach_outcomes(table, correct=True, **keywords))

    @step(2, back=BACK, missing=one_of("unknown", "zero", "wait", None))
    def close(self, back, missing):
        if self.trial_indices:
            excuses = () if missing else DOCUMENTED
            self.call(lambda client: client.close_batch(self.pick(back), missing=missing), excuses)

    @step(2, back=BACK, verb=one_of("mark_trial_failed", "mark_trial_abandoned"))
    def discard(self, back, verb):
        if self.trial_indices:
            index = self.pick(back)
            self.accepted(lambda client: getattr(client, verb)(index))
            self.failed[index] = verb

    # Changes in mid-run

    @step(3, strategy=one_of(None, None, *STRATEGIES), option=one_of(*OPTIONS))
    def toggle_option(self, strategy, option):
        options = [name for name in self.options if name != option]
        self.revise(strategy or self.strategy, options + [option] * (option not in self.options))

    @step(2, constraints=some_of(CONSTRAINTS, 2))
    def constrain(self, constraints):
        self.configure(constraints)

    @step(1)
    def add_arm(self):
        if "D" not in self.arms:
            table = world.PRICES[3:] if self.space == "catalogue" else pd.DataFrame({"t": ["D"]})
            self.accepted(lambda client: client.add_arms(table))
            self.arms.append("D")
            self.revise(self.strategy, self.options)

    @step(1, arm=one_of("B", "C", "A"))
    def retire(self, arm):
        needs_control = self.in_force & {"control_share", "guardrail", "own_floor"}
        if arm == "A" and needs_control:
            self.refused(lambda client: client.retire_arms(arm), "retiring a needed status quo")
        elif self.call(lambda client: client.retire_arms(arm)) is not REFUSED:
            self.retired.add(arm)

    @step(1, kind=one_of("ratio", "cap"))
    def derive_metric(self, kind):
        if kind == "cap":
            self.accepted(lambda client: client.configure_cap("y_capped", metric="y", quantile=0.9))
        else:
            self.accepted(lambda c: c.configure_ratio("y_per_r", numerator="y", denominator="r"))

    # Mistakes

    @step(2, kind=one_of("other arm", "stranger", "twice", "text", "same id", "no id", "repeat"))
    def mistake(self, kind):
        if not self.trial_indices:
            return
        rows = self.rows_of(self.pick(0))
        table, units = world.outcomes(rows), self.people([10**6, 10**6 + 2])
        verb, bad = {
            "other arm": ("attach_outcomes", table.assign(t=np.where(rows["t"] == "A", "B", "A"))),
            "stranger": ("attach_outcomes", pd.concat([table, units[["unit_id"]].assign(y=1.0)])),
            "twice": ("attach_outcomes", pd.concat([table, table[:1]])),
            "text": ("attach_outcomes", table.assign(y="n/a?")),
            "same id": ("get_next_batch", pd.concat([units, units])),
            "no id": ("get_next_batch", units.drop(columns="unit_id")),
            "repeat": ("add_units", self.pieces[-1].rows[list(units)]),
        }[kind]
        keywords = {"correct": True} if verb == "attach_outcomes" else {}
        self.refused(lambda client: getattr(client, verb)(bad, **keywords), f"{kind} in {verb}")

    # Storage

    @step(5, store=one_of("json", "json", "sqlite", "parquet"))
    def reloaded(self, store):
        self.reload(store)
        self.check_nothing_lost()

    @step(1)
    def two_writers(self):
        self.client.save_to_json_file(path := self.new_path("json"))
        first, second = (type(self.client).load_from_json_file(path) for _ in range(2))
        first.configure_tracking_metrics(["extra"])
        first.save_to_json_file(path)
        try:
            second.save_to_json_file(path)
        except ConflictError:
            return
        raise AssertionError("a stale client wrote over a newer file")

    # Reading

    @step(7, names=st.lists(one_of(*readers.QUICK), min_size=1, max_size=2))
    def read(self, names):
        excuses = readers.EXCUSES if self.trial_indices else DOCUMENTED
        for name in names:
            self.call(partial(readers.read, name, run=self), excuses)

    @step(1, name=one_of(*readers.SLOW))
    def read_slowly(self, name):
        self.read([name])

    def finish(self):
        self.check_nothing_lost()
        self.read(["recommend"])
