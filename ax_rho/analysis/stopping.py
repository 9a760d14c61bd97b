"""Whether to go on: how settled the decision is, and what the remaining batches would add."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from ax.core.experiment import Experiment
from ax.global_stopping.strategies.base import BaseGlobalStoppingStrategy
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY
from torch import Tensor

from ax_rho.allocators import rho
from ax_rho.allocators.lookahead import FinalChoice
from ax_rho.analysis.winner import winner_of
from ax_rho.analysis.wording import arm_columns, format_number, labelled
from ax_rho.ax_bridge.private import snapshot_of
from ax_rho.data.evidence import evidence_of
from ax_rho.data.observations import learned_part
from ax_rho.data.people import stack
from ax_rho.data.population import later_units, target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.arm_means import arm_means
from ax_rho.decision.decision import decide
from ax_rho.decision.regret import DRAWS, expected_regret
from ax_rho.decision.stakes import decision_to_improve
from ax_rho.errors import InputError
from ax_rho.linalg import block_elements
from ax_rho.models.belief import LinearBelief
from ax_rho.models.fitting import linear_belief, observations_of, pending_gram
from ax_rho.models.low_rank.model import rows_by_batch

# By default, stop when this share of what choosing well gains over choosing at random is at stake.
DEFAULT_REGRET_SHARE = 0.01
NEGLIGIBLE = 1e-4
LEAST_DRAWS = 512
# Each look is a refit, so the chart of a long run shows only this many.
MAX_LOOKS = 12


@dataclass(frozen=True)
class StoppingSummary:
    """How settled the choice is, in the objective's units for each unit treated afterwards.

    Attributes:
        arms: each arm's `probability_best` for the population from now on, the winner first.
        expected_regret: what stopping now is expected to lose against the truly best choice.
        expected_gain: how much of that the remaining batches would win back if planned by RHO
            with no limit. For the low-rank model, if each unit taught as much as a past one.
            NaN without a horizon.
        gain_so_far: what today's recommendation gains over an arm picked at random.
        batches_left: None without a horizon.
        stands_out: whether the winner is at least 95% likely to be best.
        run_leader_arm_name: the arm that led over the run; the winner, unless effects changed.
        verdict: who wins, or that no arm stands out, in words.
    """

    arms: pd.DataFrame
    expected_regret: float
    expected_gain: float
    gain_so_far: float
    batches_left: int | None
    stands_out: bool
    run_leader_arm_name: str
    verdict: str

    def __str__(self) -> str:
        if self.expected_regret <= NEGLIGIBLE * self.gain_so_far:
            return "Stopping now is expected to lose next to nothing."
        words = f"Stopping now is expected to lose {format_number(self.expected_regret)} a unit."
        if self.batches_left and not math.isnan(self.expected_gain):
            gain = format_number(self.expected_gain)
            words += f" The batches left ({self.batches_left}) would win back about {gain}."
        return words


def stopping_summary(snapshot: Snapshot) -> StoppingSummary:
    """See `BatchClient.get_stopping_summary`."""
    winner = winner_of(snapshot)
    fitted = linear_belief(evidence_of(snapshot, snapshot.goals.objective))
    order = np.argsort(-winner.chances - (np.arange(len(snapshot.arms)) == winner.arm), stable=True)
    arms = arm_columns(snapshot, ["probability_best"]).assign(probability_best=winner.chances)
    arms = arms.take(order[snapshot.arms.live.numpy()[order]])

    decision = decision_to_improve(snapshot, fitted, None)
    weight, means = _weights_and_means(fitted, decision)
    regret = modelled = _worth_of_learning(fitted, decision, 1.0)
    all_alike = len(means) == 1 and snapshot.encoding.width == 1 and not snapshot.goals.constraints
    if snapshot.settings.goal == "best_arm" or all_alike:
        checked = decide(snapshot).means
        means = checked.mean.to(means).where(means.isfinite(), means)
        regret = float(expected_regret(means[0].cpu(), checked.covariance))
    at_random = means.where(means.isfinite(), torch.nan).nanmean(-1)
    batches_left = _batches_left(snapshot)
    gain = _remaining_gain(snapshot, fitted, decision, batches_left)
    gain *= regret / modelled if modelled else 1.0  # The same share of the regret is won back.
    unit = abs(snapshot.goals.reporting_sign)
    return StoppingSummary(
        arms=arms.reset_index(drop=True),
        expected_regret=unit * regret,
        expected_gain=unit * float(np.clip(gain, 0, regret)),
        gain_so_far=unit * float(weight @ (means.amax(-1) - at_random)),
        batches_left=batches_left,
        stands_out=winner.stands_out,
        run_leader_arm_name=snapshot.arms.names[winner.run_leader],
        verdict=winner.verdict,
    )


def _weights_and_means(fitted: LinearBelief, decision: FinalChoice) -> tuple[Tensor, Tensor]:
    targets = decision.targets
    weight = torch.ones_like(targets[:, 0]) if decision.weight is None else decision.weight
    return weight, fitted.posterior.predict(targets) + (
        0 if decision.offset is None else decision.offset
    )


def _worth_of_learning(fitted: LinearBelief, decision: FinalChoice, share: float) -> float:
    """What the decision gains once this share of today's uncertainty is resolved."""
    weight, means = _weights_and_means(fitted, decision)
    n_draws = max(LEAST_DRAWS, DRAWS // len(means))
    # `@` copies the loadings for each target.
    width = max(means.shape[-1] * max(n_draws, means.shape[-1]), fitted.posterior.shared.numel())

    def gains(mean: Tensor, targets: Tensor) -> Tensor:
        return expected_regret(mean, share * fitted.posterior.covariance(targets), n_draws)

    size = max(1, block_elements(means.device) // width)
    blocks = map(gains, means.split(size), decision.targets.split(size))
    return float(weight @ torch.cat(list(blocks)))


def chance_history(snapshot: Snapshot) -> pd.DataFrame:
    """`probability_best` by `trial_index` and arm, from the outcomes up to that trial."""
    objective = snapshot.goals.objective
    decision = decide(snapshot)
    trials = sorted(
        rows.label for rows in evidence_of(snapshot, objective).batches if rows.label >= 0
    )
    trials = trials or [snapshot.next_index - 1]
    looks = np.unique(np.linspace(0, len(trials) - 1, MAX_LOOKS).round().astype(int))
    tables = []
    for trial in (trials[look] for look in looks):
        then = decision.means if trial == trials[-1] else arm_means(snapshot, objective, trial + 1)
        chances = decision.chances_from(then)
        labels = labelled(snapshot, range(len(snapshot.arms)))
        columns = {"trial_index": trial, "arm_name": snapshot.arms.names, "arm": labels}
        table = pd.DataFrame(columns | {"probability_best": chances})
        tables.append(table[snapshot.arms.live.numpy()])
    return pd.concat(tables, ignore_index=True)


def _batches_left(snapshot: Snapshot) -> int | None:
    if snapshot.settings.batches is None:
        return None
    node = next((p.node for p in reversed(snapshot.plans) if "batches_left" in p.report), None)
    return max(0, snapshot.settings.batches - (snapshot.batches_run(node) if node else 0))


def _remaining_gain(
    snapshot: Snapshot, fitted: LinearBelief, decision: FinalChoice, batches_left: int | None
) -> float:
    running = [batch for batch in snapshot.batches if batch.trial.status.is_running]
    if batches_left == 0 and not running:
        return 0.0
    size = snapshot.batches[-1].n_units if snapshot.batches else snapshot.settings.batch_size
    if batches_left is None or size is None:
        return math.nan
    alike, coming = later_units(snapshot, size, batches_left + 1)
    if not fitted.posterior.own.shape[-1]:
        # RHO cannot plan on draws, so a unit to come is taken to teach as much as a past one.
        observed = observations_of(
            evidence_of(snapshot, learned_part(snapshot, snapshot.goals.objective))
        )
        seen = {label: rows.n_units for label, rows in rows_by_batch(observed).items()}
        later = alike + (float(coming.size.sum()) if coming else 0)
        later += sum(batch.n_units - seen.get(batch.index, 0) for batch in running)
        return later and _worth_of_learning(fitted, decision, later / (later + sum(seen.values())))
    pending = pending_gram(evidence_of(snapshot, snapshot.goals.objective), fitted)
    people, _ = target_population(snapshot, None)
    people = people.take(torch.arange(len(people)), max(alike, 1e-9))
    people = people if coming is None else stack([people, coming])
    generator = snapshot.generator("stopping")
    solution = rho.solve(
        fitted.posterior,
        fitted.columns(people.design),
        people.size,
        decision,
        generator,
        pending=pending,
    )
    weight, means = _weights_and_means(fitted, decision)
    return float(solution.value - weight @ means.topk(decision.best_k).values.mean(-1))


class RegretStoppingStrategy(BaseGlobalStoppingStrategy):
    """Ends an experiment when little is left to learn. Give it to `OrchestratorOptions`.

    It stops when any of the thresholds given is met. With none, it stops when the expected regret
    is at most 1% of what the recommendation gains over an arm picked at random.

    Args:
        max_regret: stop when the expected regret, in the objective's units, is at most this.
        min_gain: stop when the remaining batches are expected to add less than this.
        probability_best: stop when one arm is at least this likely to be best.
        min_trials: never stop before this many trials have completed.

    Raises:
        InputError: If a threshold is out of range.

    Example:
        >>> rule = RegretStoppingStrategy(probability_best=0.99)
        >>> bool(rule.should_stop_optimization(client.experiment)[0])
        True
    """

    def __init__(
        self,
        *,
        max_regret: float | None = None,
        min_gain: float | None = None,
        probability_best: float | None = None,
        min_trials: int = 1,
    ) -> None:
        super().__init__(min_trials=min_trials)
        for name, value in {"max_regret": max_regret, "min_gain": min_gain}.items():
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} is {value}; it must be a finite number of 0 or more.")
        if probability_best is not None and not 0 < probability_best < 1:
            raise InputError(f"probability_best is {probability_best}; give one between 0 and 1.")
        self.max_regret, self.min_gain = max_regret, min_gain
        self.probability_best = probability_best

    def _should_stop_optimization(self, experiment: Experiment) -> tuple[bool, str]:
        snapshot = snapshot_of(experiment)
        if not evidence_of(snapshot, snapshot.goals.objective).exists:
            return False, "There is no evidence yet."
        summary, max_regret = stopping_summary(snapshot), self.max_regret
        if max_regret is None and self.min_gain is None and self.probability_best is None:
            max_regret = DEFAULT_REGRET_SHARE * summary.gain_so_far
        leader = summary.arms.iloc[0]
        reasons = [
            max_regret is not None and summary.expected_regret <= max_regret,
            self.min_gain is not None and summary.expected_gain < self.min_gain,
            self.probability_best is not None and leader.probability_best >= self.probability_best,
        ]
        words = f"Arm {leader.arm_name} is best with probability {leader.probability_best:.1%}."
        return any(reasons), f"{words} {summary}"


_STORED = ("max_regret", "min_gain", "probability_best", "min_trials")
CORE_ENCODER_REGISTRY[RegretStoppingStrategy] = lambda strategy: {
    "__type": "AxRhoRegretStoppingStrategy",
    **{name: getattr(strategy, name) for name in _STORED},
}
CORE_DECODER_REGISTRY["AxRhoRegretStoppingStrategy"] = RegretStoppingStrategy
