"""Hypothesis draws the sequences."""

import random
import traceback
from dataclasses import dataclass

import dask
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from integration_tests.stateful.choices import CONSTRAINTS, OPTIONS, STRATEGIES
from integration_tests.stateful.verbs import STEPS, Sequence, one_of, some_of
from integration_tests.stateful.world import ID_TYPES

SETUP = st.fixed_dictionaries(
    {
        "strategy": one_of(*STRATEGIES),
        "options": some_of(OPTIONS, 7),
        "constraints": some_of(CONSTRAINTS, 2),
        "ids": one_of("int", "int", "int", *ID_TYPES),
        "space": one_of("choice", "choice", "catalogue"),
        "db": one_of(False, False, False, True),
    }
)


@dataclass(frozen=True)
class Failure:
    cause: str
    lines: list[str]
    trace: str

    def __str__(self):
        start = "from integration_tests.stateful.verbs import Sequence"
        return "\n".join([self.trace, "To repeat it:", start, *self.lines])


def run_sequences(count, first_seed, n_steps=8):
    """Every failure in `count` sequences: one fault does not hide the next."""
    ends, setups = [], set()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.run, self.lines, self.failure = None, [], None

        def attempt(self, name, action, arguments):
            if self.failure is not None or action is None:
                return None
            self.lines.append(f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})")
            try:
                return action(**arguments)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                self.failure = Failure(cause, self.lines, traceback.format_exc(limit=-6))

        @initialize(setup=SETUP, started=one_of(True, True, False))
        def start(self, setup, started):
            # Hypothesis likes to vary one example, and a new mix of options finds more.
            self.history = str(sorted(setup.items()))
            if len(ends) == count or self.history in setups:
                return
            setups.add(self.history)
            self.run = self.attempt("run = Sequence", Sequence, setup)
            if started and self.run:
                self.attempt("run.whole_batch", self.run.whole_batch, {})

        @rule(data=st.data())
        def take_step(self, data):
            # Hypothesis favours a list's first entry, so which that is varies with the history.
            steps = random.Random(self.history).sample(STEPS, len(STEPS))
            name, arguments = data.draw(st.sampled_from(steps))
            drawn = data.draw(st.fixed_dictionaries(arguments))
            self.history += name
            self.attempt(f"run.{name}", getattr(self.run, name, None), drawn)

        def teardown(self):
            if self.run is not None:
                self.attempt("run.finish", self.run.finish, {})
                self.run.folder.cleanup()
            if self.lines:
                ends.append(self.failure)

    options = settings(
        max_examples=count + 10,
        stateful_step_count=n_steps + 1,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with dask.config.set(scheduler="synchronous"):
        while len(ends) < count:
            seeded = seed(f"{first_seed} {len(ends)}")(Machine)
            run_state_machine_as_test(seeded, settings=options)
    return [failure for failure in ends if failure]
