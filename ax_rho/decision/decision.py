"""The one decision: what to roll out, what it is worth, and how sure we are.

Every verb that names an arm, for everyone or for a person, reads it from here.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch
from ax.exceptions.core import DataRequiredError
from torch import Tensor

from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target, target_of
from ax_rho.data.log import once
from ax_rho.data.people import People
from ax_rho.data.population import target_population
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.waiting import waiting_note
from ax_rho.decision.arm_means import ArmMeans, arm_means, linear_means
from ax_rho.decision.best_within import Within, best_within, greedy
from ax_rho.decision.bounds import budgets_of, guardrails_of, limits_on
from ax_rho.decision.person_means import modelled_means, person_means
from ax_rho.decision.ratios import ValueOf, steepest_values, terms_of
from ax_rho.decision.regret import chance_best
from ax_rho.decision.rule import FinalPolicy, for_everyone, without_draws
from ax_rho.decision.within import Standing, affordable_arms, standings
from ax_rho.limits.draw import draw
from ax_rho.limits.guardrails import Guardrail
from ax_rho.limits.projection import InfeasibleLimits
from ax_rho.linalg import block_rows
from ax_rho.models.belief import Belief
from ax_rho.models.fitting import linear_belief, target_context

Predictions = dict[str, tuple[Tensor, Tensor]]  # by metric: means and variances, (n_arms,)
Answer = TypeVar("Answer")


def require_evidence(snapshot: Snapshot) -> None:
    """Refuse to decide before any outcome of the objective counts."""
    if not evidence_of(snapshot, snapshot.goals.objective).exists:
        why = waiting_note(snapshot, [name for name, _ in snapshot.goals.objective])
        raise DataRequiredError(
            f"There is no evidence yet. {why or 'No outcome of the objective is attached.'}"
        )


@once
def decide(snapshot: Snapshot) -> "Decision":
    """The experiment's decision, which all the parts of one verb share."""
    snapshot.goals.require_one()
    require_evidence(snapshot)
    return Decision(snapshot)


@dataclass(frozen=True)
class NoChoice:
    """The answer where nothing is known to meet the constraints. Working out why can be dear."""

    error: Callable[[], InfeasibleLimits]


def required(answer: Answer | NoChoice) -> Answer:
    """For a verb that must give arms.

    Raises:
        InfeasibleLimits: If there is no choice.
    """
    if isinstance(answer, NoChoice):
        raise answer.error()
    return answer


@dataclass(frozen=True)
class Rollout:
    """What some people would get.

    Attributes:
        people: Those people.
        probabilities: (n_rows, n_arms); 0 or 1, but where a limit splits people of equal gain.
        unshown: The guardrails that it is not shown to keep, since nothing is.
    """

    people: People
    probabilities: Tensor
    unshown: tuple[str, ...] = ()

    @property
    def shares(self) -> Tensor:
        """(n_arms,) the share of the people on each arm."""
        return self.people.mean(self.probabilities).cpu()


@dataclass(frozen=True, eq=False)
class Decision:
    """What to roll out, given all that is known. Each part is worked out when it is first read.

    Arms are positions in the snapshot's, and larger values of the objective are better.

    Attributes:
        snapshot: The experiment.
        checked: For Dask's workers, who cannot read the log: the guardrails as it showed them for
            the choice among a sample of the people. Empty if it confirmed no choice.
    """

    snapshot: Snapshot
    checked: Sequence[Guardrail] | None = None

    # One arm for everyone

    @cached_property
    def means(self) -> ArmMeans:
        """The objective's, if the whole target population got each arm from now on."""
        return arm_means(self.snapshot, self.snapshot.goals.objective)

    def predictions(self, metrics: Iterable[str] | None = None) -> Predictions:
        """The same for each metric that is known or has data."""
        return predictions(self.snapshot, metrics)

    @cached_property
    def guardrails(self) -> Sequence[Guardrail]:
        return self.checked or guardrails_of(self.snapshot)

    @cached_property
    def standings(self) -> list[Standing]:
        """How each arm stands with each guardrail."""
        return standings(self.snapshot, self.guardrails)

    @cached_property
    def candidates(self) -> Tensor:
        """(n_arms,) the arms that are shown to keep every constraint if everyone gets them.

        Failing any, the status quo stays if it is affordable; `unshown` tells the two cases apart.
        """
        return self._candidates(target_population(self.snapshot, None)[0], self.standings)

    def _candidates(self, people: People, known: list[Standing]) -> Tensor:
        safe = stays = affordable_arms(self.snapshot, people).cpu()
        for standing in known:
            safe = safe & standing.keeps
        control = self.snapshot.arms.status_quo
        return (
            safe if safe.any() or control is None else stays & (torch.arange(len(safe)) == control)
        )

    @cached_property
    def ranking(self) -> Tensor:
        """The `candidates`, best first. There may be none."""
        return self._ranked(self.candidates)

    def _ranked(self, candidates: Tensor) -> Tensor:
        arms = candidates.nonzero()[:, 0]
        if len(arms) < 2:
            return arms
        return arms[self.means.mean[arms].argsort(descending=True, stable=True)]

    @property
    def best_arm(self) -> int:
        """The first of the `ranking`.

        Raises:
            InfeasibleLimits: If there is none.
        """
        if not len(self.ranking):
            raise self._nothing_keeps("No single arm")
        return int(self.ranking[0])

    @property
    def contenders(self) -> Tensor:
        """(n_arms,) those among which a leader is named: the `candidates`, or else all in use."""
        return self.candidates if self.candidates.any() else self.snapshot.arms.live

    @property
    def leader(self) -> int:
        """The `best_arm`; if there is none, the arm that would be best without the constraints."""
        return int(self.means.mean.where(self.contenders, -math.inf).argmax())

    @property
    def has_changed(self) -> bool:
        """Whether the data show that the arms' differences have moved during the run."""
        return linear_belief(evidence_of(self.snapshot, self.snapshot.goals.objective)).has_changed

    @property
    def run_leader(self) -> int:
        """The arm that led on average over the run; the `leader`, unless effects have changed."""
        if not self.has_changed:
            return self.leader
        fitted = linear_belief(evidence_of(self.snapshot, self.snapshot.goals.objective))
        now, overall = fitted.posterior.mean, fitted.over_run().posterior.mean
        earlier = ((overall - now) @ target_context(self.snapshot, fitted)).cpu()
        return int((self.means.mean + earlier).where(self.contenders, -math.inf).argmax())

    @cached_property
    def chances(self) -> np.ndarray:
        """(n_arms,) each arm's probability of being the best of the `contenders`."""
        return self.chances_from(self.means)

    def chances_from(self, means: ArmMeans) -> np.ndarray:
        """The `chances` that other means would give, such as those of an earlier day."""
        return chance_best(means.mean.where(self.contenders, -math.inf), means.covariance).numpy()

    def unshown(self, arm: int, people: People | None = None) -> tuple[str, ...]:
        """The guardrails that an arm is not shown to keep for all, or for all of `people`."""
        known = standings(self.snapshot, self.guardrails, people)
        return tuple(each.constraint.name for each in known if not each.keeps[arm])

    def warn_if_unshown(self, arm: int, people: People | None = None) -> None:
        """Say so if an arm is given only because nothing is shown to keep a guardrail."""
        if arm == self.snapshot.arms.status_quo and (names := "; ".join(self.unshown(arm, people))):
            message = f"Nothing is shown to keep {names}, not even the status quo."
            warnings.warn(f"{message} This gives everyone the status quo.", stacklevel=5)

    def _nothing_keeps(self, what: str) -> InfeasibleLimits:
        names = "; ".join(constraint.name for constraint in self.snapshot.goals.constraints)
        return InfeasibleLimits(f"{what} is known to meet {names}.")

    # An arm for each person

    @cached_property
    def belief(self) -> Belief:
        """The objective for any person under every arm."""
        return person_means(self.snapshot, self.snapshot.goals.objective)

    @property
    def is_personal(self) -> bool:
        """Whether a person's features bear on their arm."""
        return self.snapshot.encoding.width > 1 and self.snapshot.settings.goal == "policy"

    @cached_property
    def value_of(self) -> ValueOf:
        """What is maximised: from a design to (n_people, n_arms)."""
        snapshot, objective = self.snapshot, self.snapshot.goals.objective
        can_mix = snapshot.settings.goal == "policy" and snapshot.goals.constraints
        if not (self.is_personal or can_mix):
            return for_everyone(self.means.mean)

        def modelled(target: Target) -> ValueOf:
            if self.is_personal:
                return modelled_means(snapshot, target).predict
            return for_everyone(linear_means(snapshot, target).mean)

        if not (terms := terms_of(snapshot, objective)):
            return modelled(objective)
        people, _ = target_population(snapshot, None)

        def best_for(value_of: ValueOf) -> Tensor:
            if isinstance(best := self._rollout(people, value_of), Rollout):
                return best.probabilities
            return _given(greedy(value_of(people.design), people), people)

        return steepest_values(terms, modelled(objective), modelled, people, best_for)

    def choose(
        self, people: People, order: Tensor | None = None, values: Tensor | None = None
    ) -> Tensor | NoChoice:
        """The recommended arm (n_rows,) for each of `people`.

        Args:
            people: Those to choose for.
            order: A limit that binds is filled from rows of equal gain at random, in this order.
            values: (n_rows, n_arms) in place of `value_of`'s, for rows that are clusters.
        """
        if self.snapshot.settings.goal == "best_arm":
            return self._arms(self._by_rank(people, self.ranking), people, order)
        if values is None and not self.snapshot.goals.constraints:
            # The values of all people need not be held at once.
            blocks = people.blocks(block_rows(people.size.device, len(self.snapshot.arms)))
            return torch.cat([greedy(self.value_of(some.design), some) for some in blocks])
        values = self.value_of(people.design) if values is None else values
        return self.choose_by(values, people, order, self.value_of)

    def choose_by(
        self,
        values: Tensor,
        people: People,
        order: Tensor | None = None,
        value_of: ValueOf | None = None,
    ) -> Tensor | NoChoice:
        """As `choose`, for any `values`. By `value_of`, guardrails are checked on logged units."""
        if not self.snapshot.goals.constraints:
            return greedy(values, people)
        best = self._search(people, value_of, values) or self._last_resort(people)
        return self._arms(best, people, order)

    def _arms(
        self, best: FinalPolicy | Within | NoChoice, people: People, order: Tensor | None
    ) -> Tensor | NoChoice:
        if not isinstance(best, Within):
            return best if isinstance(best, NoChoice) else best.choose(people)
        if best.balanced is None:
            return best.probabilities.argmax(-1)
        order = torch.arange(len(people), device=people.size.device) if order is None else order
        return draw(best.probabilities, order, self.snapshot.generator("recommend"), best.balanced)

    def rule(self, people: People) -> FinalPolicy:
        """`choose` as a function of one person, with the limits priced on `people`."""
        best: FinalPolicy | Within = required(self._best_for(people, self.value_of))
        if isinstance(best, Within):
            return without_draws(self.value_of, best, people)
        if self.standings:
            self.warn_if_unshown(int(best.choose(people)[0]), people)
        return best

    def rollout(self, people: People | None = None) -> Rollout | NoChoice:
        """What `choose` does for `people`; by default, for the target population."""
        people = target_population(self.snapshot, None)[0] if people is None else people
        return self._rollout(people, self.value_of)

    def _rollout(self, people: People, value_of: ValueOf) -> Rollout | NoChoice:
        if isinstance(best := self._best_for(people, value_of), NoChoice):
            return best
        if isinstance(best, Within):
            return Rollout(people, best.probabilities)
        given = _given(arm := best.choose(people), people)
        stays = int(arm[0]) == self.snapshot.arms.status_quo
        return Rollout(people, given, self.unshown(int(arm[0]), people) if stays else ())

    def _best_for(self, people: People, value_of: ValueOf) -> FinalPolicy | Within | NoChoice:
        if self.snapshot.settings.goal == "best_arm":
            return self._by_rank(people, self.ranking)
        if not self.snapshot.goals.constraints:
            return FinalPolicy(value_of)
        return self._search(people, value_of) or self._last_resort(people)

    def _search(
        self, people: People, value_of: ValueOf | None, values: Tensor | None = None
    ) -> Within | None:
        if self.checked is not None and not self.checked:
            return None
        return best_within(self.snapshot, people, value_of, values, self.guardrails)

    def _last_resort(self, people: People) -> FinalPolicy | NoChoice:
        """Where no mix is shown to keep the guardrails, the best single arm that may be given."""
        if not self.guardrails:  # Then nothing meets the budgets.
            budgets = budgets_of(self.snapshot, people)
            return NoChoice(limits_on(self.snapshot, people, budgets).conflict)
        # These people may be unlike the target population, so it must be safe for both.
        known = [*self.standings, *standings(self.snapshot, self.guardrails, people)]
        return self._by_rank(people, self._ranked(self._candidates(people, known)))

    def _by_rank(self, people: People, ranking: Tensor) -> FinalPolicy | NoChoice:
        """Each person gets the first arm of `ranking` that is open to them."""
        if not len(ranking):
            return NoChoice(partial(self._nothing_keeps, "No choice"))
        if not people.allowed[..., ranking].any(-1).all():
            message = "Some people may get none of the arms that meet the bounds."
            return NoChoice(partial(InfeasibleLimits, message))
        rank = torch.full((len(self.snapshot.arms),), -math.inf, dtype=torch.float64)
        rank[ranking] = -torch.arange(len(ranking)).to(rank)
        return FinalPolicy(for_everyone(rank))

    def for_workers(self, sample: Callable[[], People]) -> "Decision":
        """A copy that chooses without reading the log, for people like a `sample` of them."""
        checked = None
        if self.snapshot.settings.goal == "best_arm":
            self.warn_if_unshown(self.best_arm)
        elif self.guardrails:
            found = self._search(people := sample(), self.value_of)
            if found is None:
                arms = required(self._last_resort(people)).choose(people)
                self.warn_if_unshown(int(arms[0]), people)
            checked = found.guardrails if found else ()
        parts = ["belief", "value_of", *["guardrails"] * (not checked)]
        if checked is not None or not self.is_personal:
            parts += ["means", "standings", "ranking"]
        ready = replace(self, checked=checked)
        vars(ready).update({part: getattr(self, part) for part in parts})  # as if it had read them
        return ready


def _given(arm: Tensor, people: People) -> Tensor:
    """The probabilities (n_rows, n_arms) that give each row its `arm` for certain."""
    return torch.nn.functional.one_hot(arm, people.allowed.shape[-1]).to(people.design)


def predictions(snapshot: Snapshot, metrics: Iterable[str] | None = None) -> Predictions:
    """Each arm's mean over the target population, for the metrics that are known or have data."""
    found = {}
    for metric in snapshot.experiment.metrics if metrics is None else metrics:
        if metric in snapshot.known_metrics:
            people, _ = target_population(snapshot, None)
            mean = people.mean(people.known[metric]).cpu()
            found[metric] = mean, torch.zeros_like(mean)
        elif evidence_of(snapshot, target_of(metric)).exists:
            means = arm_means(snapshot, target_of(metric))
            found[metric] = means.reported, means.variance
    return found
