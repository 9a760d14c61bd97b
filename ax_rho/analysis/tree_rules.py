"""A policy tree on the columns as the user has them, and its leaves in words."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ax_rho.analysis.wording import arm_labels
from ax_rho.data.bands import MINUTES_IN_A_DAY, written
from ax_rho.data.people import PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.features import Feature
from ax_rho.data.tables.frames import holds_numbers, is_time_of_day, levels, numbers
from ax_rho.data.tables.samples import FEWEST_PEOPLE
from ax_rho.inference.tree import Tree, fit_tree

ValueOf = Callable[[Tensor], Tensor]  # from a design to each person's value under each arm


@dataclass(frozen=True)
class HasLabel:
    """A category's question: 1 for those who have one of the labels, and 0 for the others."""

    feature: Feature
    labels: tuple[str, ...]


@dataclass(frozen=True)
class HowMuch:
    """A number's question.

    Attributes:
        stand_ins: The answers for a missing value, one far below the rest, and one far above.
        steps: A time is answered in whole steps since 1970 or midnight; a day has this many.
        is_flag: Whether the only values are 0 and 1.
    """

    feature: Feature
    stand_ins: tuple[float, ...]
    steps: int = 0
    is_flag: bool = False

    def answers(self, values: np.ndarray) -> np.ndarray:
        given = np.select(_odd_kinds(self.feature, values), self.stand_ins, values)
        return np.floor(given * self.steps + 1e-6) if self.steps else given

    def odd_below(self, cut: float) -> list[bool]:
        """For each of the `stand_ins`, whether it goes below a cut."""
        given = np.array(self.stand_ins)
        return ((np.floor(given * self.steps + 1e-6) if self.steps else given) <= cut).tolist()

    def written(self, value: float) -> str:
        """A value of the feature in words. A time of day is written as one on the first day."""
        if self.steps and not self.feature.is_date:
            return written(value, is_date=True).partition(" ")[2]
        return written(value, is_date=self.feature.is_date)


Question = HasLabel | HowMuch


def _odd_kinds(feature: Feature, values: np.ndarray) -> list[np.ndarray]:
    return [np.isnan(values), values < feature.bulk.wild_below, values > feature.bulk.wild_above]


def _column(units: pd.DataFrame, name: str) -> pd.Series:
    """Batches from before an option was set lack its columns."""
    return units[name] if name in units else pd.Series(np.nan, units.index, name=name)


def _label_questions(feature: Feature, column: pd.Series, best: np.ndarray) -> Iterator[Question]:
    """Each common label alone, and together those whose people mostly have the same `best` arm."""
    codes, labels = levels(column, fold=True)
    by_arm = defaultdict(list)
    for code in np.flatnonzero(np.bincount(codes) >= FEWEST_PEOPLE):
        by_arm[np.bincount(best[codes == code]).argmax()].append(labels[code])
        yield HasLabel(feature, (labels[code],))
    yield from (HasLabel(feature, tuple(alike)) for alike in by_arm.values() if len(alike) > 1)


def _number_questions(feature: Feature, column: pd.Series) -> Iterator[Question]:
    """Odd values may go to either side of a cut. Kinds that nobody has go as the model's do."""
    values = feature.read(column)
    known, steps = values[~np.isnan(values)], 0
    if feature.is_date:
        # A midnight that has a zone may be written as the day before.
        is_day = (known % 1 == 0).all() and column.dropna().astype(str).str.len().max() <= 10
        steps = 1 if is_day else MINUTES_IN_A_DAY
    elif not holds_numbers(column) and is_time_of_day(column):
        steps = MINUTES_IN_A_DAY
    usual, is_flag = [feature.value_at(0)], not steps and bool(np.isin(known, [0, 1]).all())
    sides = ([math.inf, -math.inf] if odd.any() else usual for odd in _odd_kinds(feature, values))
    yield from (HowMuch(feature, each, steps, is_flag) for each in itertools.product(*sides))


def _answers(questions: Sequence[Question], asked: Sequence[int], units: pd.DataFrame) -> Tensor:
    """(n_units, n_questions), of which only the columns `asked` are filled in."""
    answers = np.empty((len(questions), len(units)))
    for feature, positions in itertools.groupby(asked, lambda at: questions[at].feature):
        column = _column(units, feature.name)
        if feature.is_number:
            values = feature.read(column)
        else:
            codes, labels = levels(column, fold=True)
        for at in positions:
            if isinstance(question := questions[at], HowMuch):
                answers[at] = question.answers(values)
            else:
                answers[at] = pd.Index(labels).isin(question.labels)[codes]
    return torch.from_numpy(answers).T


@dataclass(frozen=True)
class TreeRule:
    """A tree, and the question that each of its columns stands for."""

    tree: Tree
    questions: tuple[Question, ...]
    n_arms: int

    def scores(self, units: pd.DataFrame) -> Tensor:
        """(n_units, n_arms). A unit gets the allowed arm of highest score."""
        answers = _answers(self.questions, sorted(self.tree.columns()), units)
        return self.tree.scores(answers, self.n_arms)


def allowed_arms(snapshot: Snapshot, units: pd.DataFrame) -> Tensor:
    """(n_units, n_arms) as an exported rule has it: no answer to an eligibility column is a no."""
    allowed = snapshot.arms.live.expand(len(units), -1)
    for name, governed in PeopleReader.of(snapshot).eligible:
        is_eligible = torch.from_numpy(numbers(_column(units, name), strict=False) == 1)
        allowed = allowed & (is_eligible[:, None] | ~governed)
    return allowed


def tree_for(snapshot: Snapshot, value_of: ValueOf, people: pd.DataFrame, depth: int) -> TreeRule:
    """The tree that earns most of `value_of`. Each of its leaves holds ten or more of `people`."""
    values = value_of(snapshot.encoding.design(people).to(snapshot.settings.device)).cpu()
    in_use = snapshot.arms.live & values.isfinite().all(0)
    allowed = allowed_arms(snapshot, people) & in_use
    allowed = allowed.where(allowed.any(-1, keepdim=True), in_use)
    best = values.where(allowed, -math.inf).argmax(-1).numpy()
    questions: list[Question] = []
    for feature in snapshot.encoding.features:
        column = _column(people, feature.name)
        if feature.is_number:
            questions += _number_questions(feature, column)
        else:
            questions += _label_questions(feature, column, best)
    answers = _answers(questions, range(len(questions)), people)
    tree = fit_tree(answers, values.where(in_use, -math.inf), depth, allowed, FEWEST_PEOPLE)
    return TreeRule(tree, tuple(questions), len(snapshot.arms))


def leaves_table(snapshot: Snapshot, rule: TreeRule) -> pd.DataFrame:
    """`rule`, `arm_name`, `arm` and `share` of the people, for each leaf.

    Where not everyone is eligible for a leaf's arm, `arm` goes on to say what the others get.
    """
    labels, eligible = arm_labels(snapshot), PeopleReader.of(snapshot).eligible

    def in_turn(ranking: Sequence[int]) -> str:
        arm, *others = ranking
        if not any(governed[arm] for _, governed in eligible):
            return labels[arm]
        return f"{labels[arm]} if eligible" + (f", else {in_turn(others[:2])}" if others else "")

    def leaves(node: Tree, conditions: list[str]) -> Iterator[tuple[str, str, str, float]]:
        if node.below is None or node.above is None:
            words = " and ".join(conditions) or "everyone"
            yield words, snapshot.arms.names[node.ranking[0]], in_turn(node.ranking), node.share
        else:
            question = rule.questions[node.column]
            name = snapshot.shown(question.feature.name)
            below, above = _conditions(name, question, node.threshold)
            yield from leaves(node.below, [*conditions, below])
            yield from leaves(node.above, [*conditions, above])

    return pd.DataFrame(leaves(rule.tree, []), columns=["rule", "arm_name", "arm", "share"])


def _conditions(name: str, question: Question, cut: float) -> tuple[str, str]:
    """Words for those who go below a cut, and for those who go above it."""
    if isinstance(question, HasLabel):
        label = " or ".join(label or "missing" for label in question.labels)
        return f"{name} is not {label}", f"{name} is {label}"
    if cut == -math.inf:
        below, above = [], [f"{name} has a usual value"]
    elif question.is_flag:
        below, above = [f"{name} is false"], [f"{name} is true"]
    else:
        at = question.written(cut / (question.steps or 1))
        below, above = [f"{name} ≤ {at}"], [f"{name} > {at}"]
    odd = zip(["missing", "far too low", "far too high"], question.stand_ins, strict=True)
    for words, stand_in in odd:
        if math.isinf(stand_in):
            (below if stand_in < 0 else above).append(f"{name} is {words}")
    first, second = (s[0] if len(s) == 1 else f"({' or '.join(s)})" for s in (below, above))
    return first, second
