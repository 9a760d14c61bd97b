"""The Ax generation node behind every strategy."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from ax.adapter.base import Adapter
from ax.core.base_trial import BaseTrial
from ax.core.batch_trial import BatchTrial
from ax.core.data import Data
from ax.core.experiment import Experiment
from ax.core.generator_run import GeneratorRun
from ax.core.observation import ObservationFeatures
from ax.exceptions.core import DataRequiredError, UnsupportedError
from ax.exceptions.generation_strategy import GenerationStrategyCompleted
from ax.generation_strategy.generation_node import GenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.transition_criterion import TransitionCriterion
from ax.storage.json_store.decoder import object_from_json
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY
from ax.utils.common.random import with_rng_seed
from torch import Tensor

from ax_rho.ax_bridge.adapter import adapter_for, best_reported
from ax_rho.ax_bridge.carried import SETTINGS, generator_key, settings_entry
from ax_rho.ax_bridge.private import (
    experiment_of,
    note_best_arm,
    own_properties,
    runs_of,
    snapshot_of,
    stored_properties,
)
from ax_rho.ax_bridge.runner import HandOver, UnitRunner, hand_over
from ax_rho.batch.assign import (
    NO_SHARE,
    Assignment,
    UnitTable,
    adopt,
    assign_batch,
    assign_from_weights,
)
from ax_rho.batch.plan import Planned
from ax_rho.batch.proposals import arm_count, propose
from ax_rho.batch.without_units import (
    draw_one_arm,
    plan_weights,
    require_no_units,
    without_exact_arms,
)
from ax_rho.cache import Cache
from ax_rho.data.arms import Arms, key_of
from ax_rho.data.batches import ASSIGNED, BATCH_LABEL, SEED, Batch, counts
from ax_rho.data.search_space import Parameters
from ax_rho.data.settings import Settings
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables import codec
from ax_rho.errors import InputError
from ax_rho.linalg import pad_to
from ax_rho.models.fitting import is_gaussian, model_of

ALL_ARMS = -1  # What Ax's bandits pass as `n`.


class BatchNode(GenerationNode):
    """Plans a batch with an allocator. All of its state is read from the experiment.

    With units (from `BatchClient` or a `UnitRunner`) it assigns each one. Without, it returns
    arm weights, or one arm drawn from them when Ax asks for `n=1`.

    Args:
        strategy: The settings and the allocator, as the text that `stored_text` makes.
    """

    def __init__(
        self,
        name: str,
        strategy: str,
        transition_criteria: Sequence[TransitionCriterion] | None = None,
    ) -> None:
        # A bandit repeats arms by design, and a fallback generator would ignore the limits.
        super().__init__(name, [], transition_criteria, should_deduplicate=False, fallback_specs={})
        self.strategy, self._cache = strategy, Cache()

    @staticmethod
    def stored_text(settings: Settings, allocator: object) -> str:
        return codec.dumps((settings, allocator))

    @property
    def _decoded(self) -> tuple[Settings, Any]:
        return self._cache.get("strategy", self.strategy, lambda: codec.loads(self.strategy))

    @property
    def settings(self) -> Settings:
        return self._decoded[0]

    @property
    def allocator(self) -> Any:
        return self._decoded[1]

    @property
    def generator_spec_to_gen_from(self) -> Any:
        return None

    @property
    def _fitted_adapter(self) -> Adapter | None:
        """Always on the latest data, and built only when something asks for it."""
        strategy = self._generation_strategy
        if strategy is None or (experiment := experiment_of(strategy)) is None:
            return None
        snapshot = snapshot_of(experiment, self.strategy)
        statuses = [(trial.status, len(trial.abandoned_arms)) for trial in snapshot.trials]
        versions = [batch.version for batch in snapshot.batches]
        objects = _Same(snapshot.experiment), _Same(snapshot.data)
        key = objects, statuses, versions, snapshot.arms, snapshot.goals
        return self._cache.get("adapter", key, lambda: adapter_for(snapshot))

    def _fit(self, experiment: Experiment, data: Data | None = None, **kwargs: Any) -> None:
        own_properties(experiment)["strategy"] = self.strategy
        # Ax skips this for the later trials of one call, which is how they are told apart.
        call = hand_over(experiment)
        call.drawn, call.plan = [], None

    def _batches_left(self, snapshot: Snapshot) -> int | None:
        batches = snapshot.settings.batches
        return None if batches is None else batches - snapshot.batches_run(self.name)

    def _single_labels(self, snapshot: Snapshot) -> list[int]:
        """The batch of each of this node's one-arm trials."""
        own = (plan for plan in snapshot.plans if plan.node == self.name and counts(plan.trial))
        return [plan.report[BATCH_LABEL] for plan in own if BATCH_LABEL in plan.report]

    def new_trial_limit(self, raise_generation_errors: bool = False) -> int:
        if self.experiment.runner is not None:
            return 1  # Each batch must be on the experiment before the next is planned.
        settings = self.settings
        if settings.batches is None or settings.batch_size is None:
            return -1
        drawn = self._single_labels(snapshot_of(self.experiment, self.strategy))
        return max(1, settings.batches * settings.batch_size - len(drawn))

    def _gen(  # type: ignore[override]
        self,
        experiment: Experiment,
        data: Data | None = None,
        n: int | None = None,
        fixed_features: ObservationFeatures | None = None,
        **unused: Any,
    ) -> GeneratorRun:
        started, call = time.monotonic(), hand_over(experiment)
        snapshot, runner = snapshot_of(experiment, self.strategy, data=data), experiment.runner
        _require_seed(snapshot, self.name)
        metadata: dict[str, Any] = {}
        n = None if n == ALL_ARMS else n
        if n == 1:
            metadata[BATCH_LABEL], batches_left = self._place_single(snapshot, len(call.drawn))
        elif (batches_left := self._batches_left(snapshot)) is not None:
            batches_left -= len(call.drawn)
        _require_batches_left(snapshot, batches_left)
        if n != 1 and not snapshot.settings.overlap:
            _wait_for_outcomes(snapshot)
        fixed, pending = _fixed_values(snapshot, fixed_features), [*chain(*call.drawn)]
        if n == 1:
            view, shares, report = _one_arm(snapshot, call, batches_left, fixed, pending)
        elif isinstance(runner, UnitRunner):
            units = runner.next_units(snapshot)
            view, call.assignment = _assigned(snapshot, units, batches_left, n, fixed)
            shares, report = call.assignment.planned.shares, call.assignment.planned.report
            metadata[ASSIGNED] = call.assignment.token
        else:
            view, planned = _weighted(snapshot, batches_left, n, fixed, pending)
            shares, report = planned.shares, planned.report
        if ASSIGNED not in metadata:  # A batch of units carries them in its run_metadata.
            metadata[SETTINGS] = settings_entry(experiment, copy=not call.drawn)
        report = report | metadata | {"batches_left": batches_left}
        run = self._run(view, shares, report, started, whole_batch=n != 1)
        # A slow model is not refitted for every batch of units just to note the best arm.
        if not call.drawn and (ASSIGNED not in metadata or is_gaussian(model_of(snapshot))):
            in_use = pad_to(snapshot.arms.live, len(view.arms))
            note_best_arm(run, best_reported(view.offering(in_use)))
        call.drawn.append([arm.parameters for arm in run.arms])
        return run

    def assign(self, snapshot: Snapshot, units: UnitTable) -> tuple[GeneratorRun, Assignment]:
        """Plan and draw a batch for units that are at hand, which Ax's `gen` has no place for."""
        started = time.monotonic()
        if snapshot.strategy != self.strategy:
            own_properties(snapshot.experiment)["strategy"] = self.strategy
            snapshot = snapshot_of(snapshot.experiment)
        _require_batches_left(snapshot, batches_left := self._batches_left(snapshot))
        view, assignment = _assigned(snapshot, units, batches_left, None, {})
        planned = assignment.planned
        report = planned.report | {ASSIGNED: assignment.token, "batches_left": batches_left}
        return self._run(view, planned.shares, report, started), assignment

    def _run(
        self,
        snapshot: Snapshot,
        shares: Tensor,
        report: dict[str, Any],
        started: float,
        *,
        whole_batch: bool = True,
    ) -> GeneratorRun:
        if whole_batch and (control := snapshot.arms.status_quo) is not None:
            # Ax adds a status quo that is left out, with half the traffic, and its JSON loader
            # takes no weight for it but 1. Weights are relative, so the others are scaled.
            shares = shares / shares[control].clamp_min(NO_SHARE)
            shares[control] = 1.0
        positions = shares.nonzero()[:, 0].tolist()
        arms = [snapshot.arms.ax_arm(position, snapshot.experiment) for position in positions]
        report = report | {SEED: snapshot.seed}
        return GeneratorRun(
            arms=arms,
            weights=shares[positions].tolist(),
            gen_time=time.monotonic() - started,
            generator_key=generator_key(self.name, report),
            gen_metadata=report,
            generation_node_name=self.name,
        )

    def _place_single(self, snapshot: Snapshot, n_in_call: int) -> tuple[int, int | None]:
        """The batch of a one-arm trial, and the batches left counting that one."""
        settings, earlier = snapshot.settings, self._single_labels(snapshot)
        labels = set(earlier)
        number, label = len(labels), max(labels, default=-1) + 1
        if settings.batch_size is not None:
            number = label = (len(earlier) + n_in_call) // settings.batch_size
        left = self._batches_left(snapshot)
        if settings.batch_size is None and snapshot.experiment.runner is not None:
            # Ax's `Orchestrator` asks for one trial at a time, and is itself told when to stop.
            joins = bool(labels) and not snapshot.trials[-1].status.is_terminal
            return label - joins, None if left is None else max(1, left + joins)
        return label, None if left is None else left + len(labels) - number

    @classmethod
    def deserialize_init_args(
        cls, args: dict[str, Any], decoder_registry: Any = None, class_decoder_registry: Any = None
    ) -> dict[str, Any]:
        given = decoder_registry, class_decoder_registry
        registries = given if all(given) else ()
        criteria = object_from_json(args["transition_criteria"], *registries)
        return {"name": args["name"], "strategy": args["strategy"], "transition_criteria": criteria}


CORE_ENCODER_REGISTRY[BatchNode] = lambda node: {
    "__type": "AxRhoBatchNode",
    **BatchNode.serialize_init_args(node),
}
CORE_DECODER_REGISTRY["AxRhoBatchNode"] = BatchNode


def note_strategy(experiment: Experiment, strategy: GenerationStrategy | None) -> BatchNode | None:
    """Make a strategy's settings the experiment's, and return the node that holds them.

    That is the current node; or else the one last used; or else the first of ours.
    """
    if strategy is None:
        return None
    nodes = [strategy.current_node, *strategy.nodes_by_name.values()]
    if not (ours := [node for node in nodes if isinstance(node, BatchNode)]):
        return None
    own = own_properties(experiment)
    used = (node for node in ours if node is nodes[0] or node.strategy == own.get("strategy"))
    node = next(used, ours[0])
    own["strategy"] = node.strategy
    return node


def start_batch(strategy: GenerationStrategy, snapshot: Snapshot, units: UnitTable) -> Batch:
    """A running trial for `units`, planned by whichever node's turn it is."""
    experiment, (_, complete) = snapshot.experiment, strategy.current_generator_run_limit()
    if isinstance(node := strategy.current_node, BatchNode) and not complete:
        run, assignment = node.assign(snapshot, units)
        runs_of(strategy).append(run)  # As `gen` would, which cannot carry units.
        trial = experiment.new_batch_trial(generator_runs=[run])
    else:
        with with_rng_seed(snapshot.salt("Ax", snapshot.next_index) % 2**32):
            count = arm_count(snapshot, units.expected_units or len(units.frame))
            runs = generate_weights(strategy, experiment, count)
        trial = experiment.new_batch_trial(generator_runs=runs)
        snapshot = snapshot_of(experiment)
        assignment = assign_from_weights(snapshot, trial, units)
    batch = adopt(snapshot, trial, assignment)
    trial.mark_running(no_runner_required=True)
    return batch


def arms_after(snapshot: Snapshot, trial: BaseTrial) -> Arms:
    """The arms once a trial is added: Ax has named those in it, and it may hold new ones."""
    arms = snapshot.arms
    given = {key_of(arm.parameters): name for name, arm in trial.arms_by_name.items()}
    if (
        snapshot.strategy != stored_properties(trial.experiment).get("strategy")
        or not given.keys() <= arms.positions.keys()
    ):
        return snapshot_of(trial.experiment).arms
    names = tuple(given.get(key, arms.names[i]) for key, i in arms.positions.items())
    return arms if names == arms.names else replace(arms, names=names)


def generate_weights(
    strategy: GenerationStrategy, experiment: Experiment, n_arms: int
) -> list[GeneratorRun]:
    """One batch's weighted arms from Ax's generators, which left to themselves give one arm."""
    strategy.current_generator_run_limit()  # Makes any transition that is due.
    has_size = any(
        "n" in spec.generator_gen_kwargs for spec in strategy.current_node.generator_specs
    )
    return strategy.gen(experiment, n=None if has_size else n_arms)[0]


class _Same:
    """A cache key that compares by identity, for objects whose own comparison is slow."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _require_seed(snapshot: Snapshot, node: str) -> None:
    """Runs of format 1 have their seed and their batch in `gen_metadata` only."""
    if "seed" in snapshot.properties or snapshot.settings.seed is not None:
        return
    if any(plan.node == node and SEED not in plan.report for plan in snapshot.plans):
        raise InputError("Ax has dropped this run's seed. Load it with reduced_state=False.")


def _require_batches_left(snapshot: Snapshot, batches_left: int | None) -> None:
    _ = snapshot.goals  # Refuses an optimization config that is not handled.
    if batches_left is not None and batches_left < 1:
        raise GenerationStrategyCompleted(
            f"All {snapshot.settings.batches} batches of the horizon have been run. To go on, "
            "set a strategy with a larger `batches`."
        )


def _wait_for_outcomes(snapshot: Snapshot) -> None:
    streaming = snapshot.experiment.runner is not None and any(
        metric.is_available_while_running() for metric in snapshot.experiment.metrics.values()
    )
    for trial in snapshot.trials:
        running = isinstance(trial, BatchTrial) and (trial.status.is_deployed)
        if running and (streaming or trial.index not in snapshot.data.trial_indices):
            raise DataRequiredError(
                f"Trial {trial.index} is still waiting for its outcomes. Pass overlap=True to the "
                "strategy to plan the next batch meanwhile."
            )


def _fixed_values(snapshot: Snapshot, fixed: ObservationFeatures | None) -> Parameters:
    wanted, space = {} if fixed is None else fixed.parameters, snapshot.arms.space
    if strangers := wanted.keys() - space.parameters.keys():
        raise UnsupportedError(
            f"The fixed feature {min(strangers)!r} is not a parameter. People's features belong in "
            "the units table."
        )
    if snapshot.arms.is_searched and not all(space[n].validate(v) for n, v in wanted.items()):
        raise UnsupportedError(f"The fixed features {wanted} are outside the search space.")
    return wanted


def _with_fixed(snapshot: Snapshot, fixed: Parameters) -> Snapshot:
    """A view in which only the listed arms with the fixed parameter values are in use."""
    if not fixed:
        return snapshot
    if not (matching := snapshot.arms.matching(fixed)).any():
        raise UnsupportedError(f"No arm in use has the fixed features {fixed}.")
    return snapshot.offering(matching)


def _assigned(
    snapshot: Snapshot, units: UnitTable, batches_left: int | None, n: int | None, fixed: Parameters
) -> tuple[Snapshot, Assignment]:
    """A batch of units, and the view of the experiment that has its arms."""
    snapshot = snapshot.enrolling(units.to_encode)
    if not snapshot.arms.is_searched:
        view = _with_fixed(snapshot, fixed)
        return view, assign_batch(view, units, batches_left, most_arms=n)
    offer = propose(snapshot, n, n_units=units.expected_units or len(units.frame), fixed=fixed)
    assign = partial(assign_batch, units=units, batches_left=batches_left)
    return offer.planned(assign, lambda assignment: assignment.planned.shares)


def _weighted(
    snapshot: Snapshot,
    batches_left: int | None,
    n: int | None,
    fixed: Parameters,
    pending: Sequence[Parameters],
) -> tuple[Snapshot, Planned]:
    """A batch of arm weights, and the view of the experiment that has its arms."""
    if not snapshot.arms.is_searched:
        view = without_exact_arms(_with_fixed(snapshot, fixed))
        return view, plan_weights(view, batches_left, most_arms=n)
    offer = propose(snapshot, n, fixed=fixed, pending=pending)
    return offer.planned(partial(plan_weights, batches_left=batches_left), lambda p: p.shares)


def _one_arm(
    snapshot: Snapshot,
    call: HandOver,
    batches_left: int | None,
    fixed: Parameters,
    pending: Sequence[Parameters],
) -> tuple[Snapshot, Tensor, dict[str, Any]]:
    """The view that has a one-arm trial's arm, weight 1 on that arm, and what to report."""
    if snapshot.arms.is_searched:
        require_no_units(snapshot)
        view = propose(snapshot, 1, fixed=fixed, pending=pending).view
        return view, view.arms.live.double(), {"propensity": 1.0}
    view = _with_fixed(snapshot, fixed)
    call.plan = call.plan or plan_weights(view, batches_left, one_arm=True)
    return view, *draw_one_arm(view, call.plan, [*map(view.arms.index, pending)])
