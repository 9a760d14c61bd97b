"""Rules that were learned before each step of the hold-out, scored on that step's people."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ax_rho.data.batches import Batch
from ax_rho.data.blocks import LoggedUnits, read_blocks
from ax_rho.data.evidence import evidence_of
from ax_rho.data.goals import Target
from ax_rho.data.holdout import REFIT_GROWTH, known_before, split, steps_of
from ax_rho.data.log import once
from ax_rho.data.population import average_unit, enrolled, enrolled_context
from ax_rho.data.snapshot import Snapshot
from ax_rho.inference.estimator import Estimates, estimate
from ax_rho.inference.measures import Key, Measure, Score, estimate_measures
from ax_rho.inference.scores import Scores
from ax_rho.models.belief import Belief
from ax_rho.models.fitting import belief, linear_belief

Cell = tuple[int, int, bool]  # the label of some rows that share a level


@dataclass(frozen=True, eq=False)
class Fit:
    """What was known of the objective before a step."""

    view: Snapshot
    fitted: Belief
    arm_means: Tensor  # (n_arms,), over all units enrolled


@once
def fits_before(snapshot: Snapshot) -> list[Fit | None]:
    """For each of `steps_of`, the latest fit; None while there was nothing to learn from."""
    objective = snapshot.goals.objective
    fits: list[Fit | None] = []
    latest, seen, fitted_on = None, 0.0, 0.0
    for step in steps_of(snapshot):
        if seen >= REFIT_GROWTH * fitted_on:
            view = known_before(snapshot, step)
            if (evidence := evidence_of(view, objective)).exists:
                fitted, linear = belief(evidence), linear_belief(evidence)
                people = enrolled(snapshot) or average_unit(snapshot, 1.0)
                context = linear.context(enrolled_context(snapshot), people.design, people.size)
                latest, fitted_on = Fit(view, fitted, linear.arm_means(context)[0]), seen
        fits.append(latest)
        seen += step.n_rows
    return fits


def held_out(
    snapshot: Snapshot,
    targets: Sequence[Target],
    batches: Sequence[Batch] | None = None,
    *,
    width: int = 1,
) -> Iterator[tuple[Cell, Fit | None, LoggedUnits]]:
    """The rows as `read_blocks` gives them, with a fit that has seen none of their people."""
    steps, fits = steps_of(snapshot), fits_before(snapshot)
    for whole in read_blocks(snapshot.log, targets, batches, width=width):
        for position, block in split(whole, steps):
            # Those who return may be few from each step, so they share a cell.
            is_new = steps[position].trial_index == block.trial_index
            fit = fits[position]
            yield (block.trial_index, position if is_new else -1, fit is None), fit, block


def estimate_rules(
    measures: Mapping[str, Measure],
    read: Callable[[], Iterable[tuple[Cell, LoggedUnits, Score]]],
    contrasts: Tensor,
    paced_by: int | None = None,
) -> dict[str, Estimates]:
    """What some rules are worth on each measure. `read` is called several times.

    It yields blocks, each with its way to score the rules. See `estimate` for the rest.
    """

    def run(measures: Mapping[str, Measure]) -> dict[Key, Estimates]:
        def pieces() -> Iterator[tuple[Key, Cell, Scores]]:
            for cell, block, score in read():
                for name, measure in measures.items():
                    if (scores := measure.scored(block, (), score)) is not None:
                        yield (name, ()), cell, scores

        return estimate(pieces, contrasts, paced_by=paced_by)

    n_rules = contrasts.shape[-1]
    found = estimate_measures(measures, run, torch.eye(n_rules, dtype=torch.bool), slice(n_rules))
    return {name: found[name, ()] for name in measures if (name, ()) in found}
