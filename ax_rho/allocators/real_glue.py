"""REAL-Bandit as an Ax strategy. docs/real.md is its guide."""

import zlib
from dataclasses import replace
from typing import Any, Unpack

import torch
from ax.core.batch_trial import BatchTrial
from ax.generation_strategy.generation_strategy import GenerationStrategy

from ax_rho.allocators.policy import Plan
from ax_rho.allocators.real import FORCED, Exploration, Memory, Real, Round
from ax_rho.allocators.real_forced import GapFilterPolicy
from ax_rho.allocators.real_sampling import FactorSamplingPolicy
from ax_rho.ax_bridge.node import BatchNode
from ax_rho.core.low_rank.belief import DrawnBelief, linear_posterior
from ax_rho.core.low_rank.estimator import is_small
from ax_rho.core.posterior import Posterior
from ax_rho.errors import InputError
from ax_rho.experiment.goals import Target
from ax_rho.experiment.observations import ONE_ARM_TRIALS, learned_part
from ax_rho.experiment.settings import Options
from ax_rho.experiment.snapshot import Snapshot
from ax_rho.models import linear
from ax_rho.models.fitting import Method, Request, register_method
from ax_rho.models.low_rank import Observed
from ax_rho.strategies import node_for
from ax_rho.tables import codec

codec.registered("FactorSamplingPolicy")(FactorSamplingPolicy)
codec.registered("GapFilterPolicy")(GapFilterPolicy)

# Options of the other strategies, and the one value of each that REAL can honour.
FIXED_OPTIONS = {"prior": None, "formula": None, "goal": "policy", "best_k": 1, "device": "cpu"}


def _signature(snapshot: Snapshot) -> int:
    """Changes with the settings and the objective, under which alone a memory holds."""
    parts = snapshot.strategy, snapshot.properties.get("catalogue"), repr(snapshot.goals.objective)
    return zlib.crc32("".join(part or "" for part in parts).encode())


def _memory(snapshot: Snapshot, before: int | None = None) -> Memory:
    """The latest warm start, or the latest that saw only trials `before` an index."""
    memory = snapshot.memory()
    if before is not None:
        texts = (r.stored["memory"] for r in reversed(snapshot.batches) if r.index <= before)
        memory = codec.loads(text) if (text := next(filter(None, texts), None)) else {}
    return dict(memory) if memory and memory.get("signature") == _signature(snapshot) else {}


def _forced_labels(snapshot: Snapshot) -> set[int]:
    return {
        trial.index if isinstance(trial, BatchTrial) else ONE_ARM_TRIALS
        for trial in snapshot.trials
        if any((run.gen_metadata or {}).get(FORCED) for run in trial.generator_runs)
    }


def _scaled(belief: Any, factor: float) -> Any:
    spreads = ("own", "shared") if isinstance(belief, Posterior) else ("deviations",)
    return replace(belief, **{name: factor * getattr(belief, name) for name in ("mean", *spreads)})


class RealMethod(Method):
    fits_quickly = False

    def earn(self, allocator: Any) -> float:
        return 1.0

    def belief(
        self, snapshot: Snapshot, target: Target, before: int | None = None
    ) -> DrawnBelief | Posterior:
        allocator: Real = snapshot.allocator
        learned = learned_part(snapshot, target)
        objective = learned_part(snapshot, snapshot.goals.objective)
        factor = 1.0
        if len(learned) == len(objective) == 1 and learned[0][0] == objective[0][0]:
            # A metric and its multiples share one fit, so that their predictions agree.
            factor, learned = learned[0][1] / objective[0][1], objective
        if learned != objective:
            allocator = replace(allocator, noise_variance=None)
        small = is_small(len(snapshot.arms), snapshot.encoding.width, allocator.rank)
        if small and allocator.noise_variance is None:
            return linear.posterior(snapshot, target, before=before)
        observed = Observed(snapshot, learned, before)
        if not observed.units:
            return linear.posterior(snapshot, target, before=before)

        def compute() -> DrawnBelief | Posterior:
            if small:
                return linear_posterior(observed.rows(), allocator.noise_variance)
            memory = _memory(snapshot, before) if learned == objective else {}
            return allocator.fit(observed.rows(), snapshot.generator("belief"), memory).belief

        # The warm start is part of the key, so that a reloaded experiment gives the same answer.
        warm = [batch.index for batch in snapshot.batches if batch.stored["memory"]]
        key = (
            observed.versions,
            warm,
            before,
            snapshot.strategy,
            snapshot.encoding,
            len(snapshot.arms),
        )
        fitted = _scaled(snapshot.cache.get(("real belief", learned), key, compute), factor)
        return replace(fitted, mean=fitted.mean + linear.known_coefficients(snapshot, target))

    def plan(self, snapshot: Snapshot, request: Request) -> Plan:
        objective = snapshot.goals.objective
        observed = Observed(snapshot, learned_part(snapshot, objective))
        forced = _forced_labels(snapshot) if snapshot.allocator.exploration == "forced" else set()
        batch = Round(
            rows=observed.rows,
            n_units=sum(observed.units.values()),
            known=linear.known_coefficients(snapshot, objective),
            live=snapshot.arms.live,
            batch_size=request.n_units,
            batches_left=request.batches_left,
            forced={label: n for label, n in observed.units.items() if label in forced},
            memory=_memory(snapshot),
        )
        plan = snapshot.allocator.plan(
            batch, request.generator, lambda: self.belief(snapshot, objective)
        )
        if not plan.memory:
            return plan
        return replace(plan, memory=plan.memory | {"signature": torch.tensor(_signature(snapshot))})


register_method(Real, RealMethod())


def real_node(
    *,
    batches: int | None = None,
    exploration: Exploration = "posterior",
    rank: int | None = None,
    noise_variance: float | None = None,
    penalty: float | None = None,
    gap: float | None = None,
    name: str = "REAL",
    transition_to: str | None = None,
    **options: Unpack[Options],
) -> BatchNode:
    """The node of `real_strategy`, to combine with Ax's own."""
    for option, honoured in FIXED_OPTIONS.items():
        if (value := options.get(option)) not in (None, honoured):
            raise InputError(
                f"real_strategy cannot honour {option}={value!r}. Leave it out, or use "
                "rho_strategy or top_two_strategy."
            )
    allocator = Real(
        exploration=exploration, rank=rank, noise_variance=noise_variance, penalty=penalty, gap=gap
    )
    return node_for(name, allocator, batches, options, transition_to)


def real_strategy(
    *,
    batches: int | None = None,
    exploration: Exploration = "posterior",
    rank: int | None = None,
    noise_variance: float | None = None,
    penalty: float | None = None,
    gap: float | None = None,
    **options: Unpack[Options],
) -> GenerationStrategy:
    """REAL-Bandit: earns during the run, with many arms and features that share a few factors.

    Args:
        batches: The number of batches in the run. Knowing it lets REAL explore less.
        exploration: "posterior" samples the low-rank factors. "forced" is the algorithm of
            Hamidi, Bayati and Gupta: uniform batches, two estimates and a gap filter.
        rank: The number of factors; by default it is learned.
        noise_variance: Of one unit's objective; by default it is learned.
        penalty: For "forced": the weight on the nuclear norm, against half the sum of squared
            errors; by default it is chosen on held-out rows.
        gap: For "forced": arms further than this behind under the forced estimate are not
            played; by default it follows that estimate's error.
        options: Features, limits and the rest; see docs/reference.md.
    """
    node = real_node(
        batches=batches,
        exploration=exploration,
        rank=rank,
        noise_variance=noise_variance,
        penalty=penalty,
        gap=gap,
        **options,
    )
    return GenerationStrategy(nodes=[node])
