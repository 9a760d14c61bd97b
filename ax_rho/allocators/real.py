"""REAL-Bandit as an allocator: the rows so far in, a policy for the next batch out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ax_rho.allocators.interface import NextBatch, Plan
from ax_rho.allocators.real_forced import GapFilterPolicy, forced_rows_due, gap_from_errors
from ax_rho.allocators.real_sampling import (
    FactorSamplingPolicy,
    arms_to_open,
    sampling_policy,
    tempered_spread,
)
from ax_rho.allocators.top_two import MOST_PRECISE_SCORES, sampled_for
from ax_rho.data.tables import codec
from ax_rho.errors import InputError
from ax_rho.models.low_rank.enhancement import Estimate, real_estimate
from ax_rho.models.low_rank.levels import timeline_of
from ax_rho.models.low_rank.model import (
    CHAIN,
    LowRankModel,
    all_rows,
    rows_by_batch,
    section,
)
from ax_rho.models.low_rank.sampler import LARGEST_RANK
from ax_rho.models.observed_rows import Rows, joined
from ax_rho.models.posterior import Posterior

Exploration = Literal["posterior", "forced"]
Memory = dict[str, Tensor]
FORCED = "forced"  # in a plan's diagnostics: 1 if the batch is a forced one

# A refit waits until the units have grown by a share that rises with its cost, up to a cap.
# All of a run's refits then cost a few times the last one.
MOST_GROWTH, NUMBERS_PER_GROWTH = 0.4, 4e6
MORE_DOUBT = 4.0  # Tempering would hide the doubt that an unwatched arm has gathered.
RECENT_BATCHES = 4  # On either side of the last fit, which waits only while nothing has moved.


def _fingerprint(batch: NextBatch, by_batch: Mapping[int, Rows]) -> Memory:
    """What a fit was made from, to be kept with it."""
    sizes = [sum(rows.n_units for rows in by_batch.values()), batch.known.shape[1]]
    return {
        "fitted": torch.tensor([*sizes, *batch.live.tolist()], dtype=torch.float64),
        "labels": torch.tensor(list(by_batch)),
        "digests": torch.stack([rows.digest for rows in by_batch.values()]),
    }


def _growth(batch: NextBatch, by_batch: Mapping[int, Rows]) -> float:
    """Units now over those of the last fit; infinite if anything that it rests on has changed."""
    then, now = batch.memory, _fingerprint(batch, by_batch)
    if "digests" not in then or not torch.equal(then["fitted"][1:], now["fitted"][1:]):
        return math.inf
    digests = now["digests"][torch.isin(now["labels"], then["labels"])]
    if len(digests) != len(then["digests"]) or not digests.allclose(then["digests"], 1e-10, 0):
        return math.inf
    return float(now["fitted"][0] / then["fitted"][0])


def _refit_due(batch: NextBatch, by_batch: Mapping[int, Rows]) -> bool:
    numbers = sum(rows.design.numel() for rows in by_batch.values())
    wait = min(MOST_GROWTH, numbers / NUMBERS_PER_GROWTH)
    if wait < MOST_GROWTH / 10 or _growth(batch, by_batch) >= 1 + wait:
        return True
    fitted = batch.memory["labels"].tolist()
    if not (new := sorted(by_batch.keys() - fitted)):
        return False
    if batch.memory["changing"]:
        return True
    rows = joined([by_batch[i] for labels in (fitted, new) for i in labels[-RECENT_BATCHES:]])
    rows = replace(rows, batch=torch.isin(rows.batch, rows.batch.new_tensor(new)).long())
    found = timeline_of(rows, batch.memory["policy.mean"].to(batch.known) - batch.known)
    # The level counts too: the arm that has nearly every unit has no other to differ from.
    return found is None or bool(found.drift.anything_moved)


def _policy_fields(memory: Mapping[str, Tensor], like: Tensor) -> dict[str, Any]:
    return {name: tensor.to(like.device) for name, tensor in section(memory, "policy").items()}


def _named(name: str, part: Memory) -> Memory:
    return {f"{name}.{key}": tensor for key, tensor in part.items()}


def _to_sample(batch: NextBatch) -> Posterior:
    """In the last batch, nothing is left to gain from trying a dropped arm."""
    return batch.belief.for_exploring(MORE_DOUBT * (batch.batches_left != 1), batch.n_units)


def _sampling_state(batch: NextBatch, by_batch: Mapping[int, Rows]) -> Memory:
    """The policy for the model's belief, and the state from which its next fit starts."""
    belief, rows = batch.belief, all_rows(by_batch)
    assert belief.sampler is not None
    rows_per_arm = float(belief.sampler["rows_per_arm"])
    count = arms_to_open(rows, rows_per_arm, batch.n_units, batch.batches_left)
    live = batch.live.to(rows.arm.device)
    policy = vars(
        sampling_policy(_to_sample(batch), belief.sampler["directions"], rows, count, live)
    )
    return {
        **_fingerprint(batch, by_batch),
        "changing": torch.tensor(belief.has_changed),
        **_named(CHAIN, belief.sampler),
        **_named("policy", {name: t for name, t in policy.items() if isinstance(t, Tensor)}),
    }


@codec.registered("Real")
@dataclass(frozen=True, kw_only=True)
class Real:
    """Maximises outcomes earned during the run. Whatever is left as None is learned."""

    exploration: Exploration = "posterior"
    rank: int | None = None
    noise_variance: float | None = None
    penalty: float | None = None
    gap: float | None = None
    earn: ClassVar[float] = 1.0
    plans_on: ClassVar[str] = "fitted"

    def __post_init__(self) -> None:
        if self.exploration not in ("posterior", "forced"):
            raise InputError(f"exploration is {self.exploration!r}; use 'posterior' or 'forced'.")
        if self.rank is not None and (
            type(self.rank) is not int or not 1 <= self.rank <= LARGEST_RANK
        ):
            raise InputError(
                f"rank is {self.rank!r}; give a whole number from 1 to {LARGEST_RANK}, or None."
            )
        for name in ("noise_variance", "penalty", "gap"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"{name} is {value!r}; give a finite number above 0, or None.")
            if value is not None and name != "noise_variance" and self.exploration != "forced":
                raise InputError(f"{name} applies only with exploration='forced'.")

    @property
    def default_model(self) -> LowRankModel:
        return LowRankModel(self.rank, self.noise_variance)

    def plan(self, batch: NextBatch, generator: torch.Generator) -> Plan:
        if not batch.observations.batches and self.exploration == "posterior":
            return batch.even_plan(stop_reason="no evidence yet")
        model = batch.model
        is_low_rank = isinstance(model, LowRankModel) and model.restricts(batch.observations)
        if self.exploration == "forced" or is_low_rank:
            return self.plan_on_rows(batch, rows_by_batch(batch.observations))
        return self.plan_on_belief(batch, generator)

    def plan_on_belief(self, batch: NextBatch, generator: torch.Generator) -> Plan:
        """Tempered Thompson sampling from a model that is not low rank."""
        spread = tempered_spread(batch.batches_left)
        exact = _to_sample(batch)
        exact = replace(exact, own=exact.own * spread, shared=exact.shared * spread)
        return Plan(sampled_for(batch, exact, generator, coin=1.0), {"spread": spread})

    def plan_on_rows(self, batch: NextBatch, by_batch: Mapping[int, Rows]) -> Plan:
        """The policy from a low-rank fit to each earlier batch's rows, given by its label."""
        if self.exploration == "forced":
            return self._published(batch, by_batch)
        memory = _sampling_state(batch, by_batch) if _refit_due(batch, by_batch) else {}
        state = memory or batch.memory
        policy = FactorSamplingPolicy(
            **_policy_fields(state, batch.known),
            spread=tempered_spread(batch.batches_left),
            rough=batch.n_units * len(batch.live) > MOST_PRECISE_SCORES,
        )
        diagnostics: dict[str, float | int | str] = {
            "spread": policy.spread,
            "open_arms": int((policy.open_arms.cpu() & batch.live).sum()),
            "fitted_units": float(state["fitted"][0]),
        }
        return Plan(policy, diagnostics, memory)

    def _published(self, batch: NextBatch, by_batch: Mapping[int, Rows]) -> Plan:
        labels = {label for label, report in batch.reports if report.get(FORCED)}
        forced = {label: rows for label, rows in by_batch.items() if label in labels}
        n_forced, n_units = (sum(r.n_units for r in part.values()) for part in (forced, by_batch))
        if n_forced < 2:
            return batch.even_plan(**{FORCED: 1})
        is_due = _refit_due(batch, by_batch)
        memory = self._two_estimates(batch, by_batch, forced) if is_due else {}
        state = memory or batch.memory
        rank = int(state["rank"])
        due = forced_rows_due(n_units + batch.n_units, rank, *batch.known.shape)
        if due - n_forced > batch.n_units / 2:
            return replace(batch.even_plan(**{FORCED: 1}), memory=memory)
        policy = GapFilterPolicy(**_policy_fields(state, batch.known), gap=float(state["gap"]))
        return Plan(policy, {FORCED: 0, "rank": rank, "gap": policy.gap}, memory)

    def _two_estimates(
        self, batch: NextBatch, by_batch: Mapping[int, Rows], forced: Mapping[int, Rows]
    ) -> Memory:
        def estimate(subset: Rows, name: str) -> Estimate:
            return real_estimate(
                subset,
                rank=self.rank,
                penalty=self.penalty,
                noise_variance=self.noise_variance,
                memory=section(batch.memory, name),
            )

        rows = all_rows(by_batch)
        overall = estimate(rows, "all")
        screen = overall if len(forced) == len(by_batch) else estimate(all_rows(forced), "forced")
        gap = gap_from_errors(screen, overall, rows) if self.gap is None else self.gap
        means = {
            "forced": screen.belief.mean + batch.known,
            "mean": overall.belief.mean + batch.known,
        }
        if (found := timeline_of(rows, overall.belief.mean)) is not None:
            means["mean"][:, 0] += found.now.shift
            # The forced batches may be long past, so the filter takes its levels from now too.
            means["forced"][:, 0] += (means["mean"] - means["forced"]) @ rows.sample_design().mean(
                0
            )
        return {
            **_fingerprint(batch, by_batch),
            "changing": torch.tensor(found is not None and bool(found.drift.effects_changed)),
            "rank": torch.tensor(overall.basis.shape[1]),
            "gap": torch.tensor(gap, dtype=torch.float64),
            **_named("all", overall.memory),
            **_named("forced", screen.memory),
            **_named("policy", means),
        }
