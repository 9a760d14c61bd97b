"""What the decision would roll out, and what the logged probabilities say that is worth."""

from collections.abc import Iterator

import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.effects import DIFFERENCE, MEAN, measure_of, named_targets
from ax_rho.analysis.held_out import Cell, estimate_rules
from ax_rho.analysis.policy_value import values_and_ends
from ax_rho.data.blocks import Logged, LoggedUnits, read_blocks
from ax_rho.data.headcount import SAMPLE_PEOPLE, sample_people
from ax_rho.data.log import once
from ax_rho.data.people import PeopleReader
from ax_rho.data.population import stated_target
from ax_rho.data.snapshot import Snapshot
from ax_rho.decision.decision import NoChoice, Rollout, decide
from ax_rho.inference.measures import Score, targets_of
from ax_rho.inference.scores import Scores, score_arms


@once
def rollout_of(snapshot: Snapshot) -> Rollout | NoChoice:
    """For the stated target population, or else for a sample of the people enrolled."""
    people, units = stated_target(snapshot), sample_people(snapshot)
    # Batches from before an option was set lack its columns.
    if people is None and set(snapshot.rule_columns) <= set(units):
        units = units.dropna(subset=snapshot.rule_columns)
        people = PeopleReader.of(snapshot).read(units) if len(units) else None
    elif people is not None:
        people = people.resampled(2 * SAMPLE_PEOPLE)
    return decide(snapshot).rollout(people)


def mix_effects(snapshot: Snapshot, shares: Tensor, reference: int) -> pd.DataFrame:
    """By metric, the mean had the arms been given at random in `shares`, and its difference."""
    rules = torch.stack([shares, torch.eye(len(shares), dtype=shares.dtype)[reference]])
    measures = {name: measure_of(snapshot, t) for name, t in named_targets(snapshot).items()}

    def score(logged: Logged) -> Scores:
        arms = score_arms(logged)
        squares = [arms.expected_square[:, rule > 0] @ rule[rule > 0] ** 2 for rule in rules]
        weight = arms.spread(arms.weight) @ rules.T
        return Scores(logged, weight, torch.stack(squares, 1), arms.prediction @ rules.T)

    def read() -> Iterator[tuple[Cell, LoggedUnits, Score]]:
        for block in read_blocks(snapshot, targets_of(measures)):
            yield (block.trial_index, 0, False), block, score

    found = estimate_rules(measures, read, rules.new_tensor([[1, -1]]))
    rows = {name: values_and_ends(each, 0.95).T[[0, 2]].flatten() for name, each in found.items()}
    return pd.DataFrame({name: row.numpy() for name, row in rows.items()}, MEAN + DIFFERENCE).T
