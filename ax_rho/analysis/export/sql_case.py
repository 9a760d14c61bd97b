"""A shallow tree of the final policy as a SQL expression, for SQLite and PostgreSQL alike."""

import math
import string
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ax_rho.analysis.tree_rules import plain_columns, sample_units, tree_for
from ax_rho.data.evidence import evidence_of
from ax_rho.data.people import PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.features import Feature
from ax_rho.data.tables.frames import holds_numbers, spellings
from ax_rho.inference.tree import Tree
from ax_rho.models.fitting import belief

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_FIRST_DAY, _LAST_DAY = -719_162, 2_932_895  # of the years 1 and 9999

Lines = list[str]


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _case(branches: list[tuple[str, Lines]], otherwise: Lines) -> Lines:
    """Lines are kept apart, since indenting the text would alter a label that holds a newline."""
    lines = []
    for start, (first, *rest) in [
        *((f"WHEN {c} THEN", r) for c, r in branches),
        ("ELSE", otherwise),
    ]:
        lines += [f"{start} {first}", *rest]
    return ["CASE", *(f"  {line}" for line in lines), "END"] if branches else otherwise


def tree_as_sql(snapshot: Snapshot, depth: int) -> str:
    """The tree of `estimate_policy_value`. It gives `arm_name`, or NULL if no arm is allowed."""
    units, fitted = sample_units(snapshot), belief(evidence_of(snapshot, snapshot.goals.objective))
    tree = tree_for(snapshot, fitted, snapshot.encoding.design(units), depth)
    return "\n".join([*_Writer(snapshot, units).expression(tree), ""])


@dataclass(frozen=True)
class _Writer:
    snapshot: Snapshot
    units: pd.DataFrame  # that the tree was fitted on

    def expression(self, node: Tree) -> Lines:
        if node.below is None or node.above is None:
            return self._best_allowed(node)
        encoding = self.snapshot.encoding
        name, level = list(plain_columns(encoding))[node.column]
        feature = next(feature for feature in encoding.features if feature.name == name)
        below, above = self.expression(node.below), self.expression(node.above)
        if not feature.is_number:
            return _case([(self._has_label(name, level or ""), above)], below)
        low, high = feature.bulk.wild_below, feature.bulk.wild_above
        if level is not None:
            return _case([(self._within(feature, low, high), below)], above)
        # A NULL fails any condition, so the side that missing values go to comes second.
        cut = self._cut(feature, node)
        if feature.labels or node.threshold < 0:
            return _case([(self._within(feature, low, cut), below)], above)
        return _case([(self._within(feature, cut, high, above_low=True), above)], below)

    def _best_allowed(self, leaf: Tree) -> Lines:
        reader = PeopleReader.of(self.snapshot)
        branches: list[tuple[str, Lines]] = []
        for arm in leaf.reward.argsort(descending=True, stable=True).tolist():
            if not reader.live[arm]:
                continue
            name = [_literal(self.snapshot.arms.names[arm])]
            needed = [f"{self._flag(c)} = 1" for c, governed in reader.eligible if governed[arm]]
            if not needed:
                return _case(branches, name)
            branches.append((" AND ".join(needed), name))
        return _case(branches, ["NULL"])

    def _cut(self, feature: Feature, node: Tree) -> float:
        """The largest value that goes below. Undoing the scaling could miss it by a rounding."""
        bulk = feature.bulk
        values = np.r_[feature.read(self.units[feature.name]), bulk.least, bulk.wild_above]
        values = values[np.isfinite(values) & ~bulk.is_wild(values)]
        encoded = (bulk.tamed(values) - feature.origin) / (feature.scale or 1)
        below = values[encoded <= node.threshold + 1e-12 * (1 + abs(node.threshold))]
        return float(below.max(initial=feature.value_at(node.threshold - 1e-9)))

    def _within(self, feature: Feature, low: float, high: float, above_low: bool = False) -> str:
        name, column = _name(feature.name), self.units[feature.name]
        values = feature.read(column)
        if feature.is_date:
            # A day or a second, to compare as text with a date that lacks a time or a fraction.
            step = 1 if (np.nan_to_num(values) % 1 == 0).all() else 86_400
            start = np.floor(low * step + 1e-4) + 1 if above_low else np.ceil(low * step)
            ends = [(">=", start), ("<", np.floor(high * step + 1e-4) + 1)]
            tests = [
                f"{name} {sign} {_moment(int(count), step)}"
                for sign, count in ends
                if _FIRST_DAY <= count / step <= _LAST_DAY
            ]
        else:
            if np.isin(np.nan_to_num(values), [0, 1]).all():
                name = self._flag(feature.name)
            elif not holds_numbers(column):
                name = f"CAST(NULLIF(TRIM(CAST({name} AS TEXT)), '') AS DOUBLE PRECISION)"
            ends = [(">" if above_low else ">=", low), ("<=", high)]
            tests = [f"{name} {sign} {end!r}" for sign, end in ends if math.isfinite(end)]
        return " AND ".join(tests) or f"{name} IS NOT NULL"

    def _flag(self, column: str) -> str:
        """A column of truth values as 0 or 1: PostgreSQL does not compare them with numbers."""
        if column not in self.units or holds_numbers(self.units[column]):
            return f"CAST({_name(column)} AS INTEGER)"
        text = f"NULLIF({_bare(column)}, '')"
        return f"CAST({text} IN ('1', '1.0', 'true', 'yes') AS INTEGER)"

    def _has_label(self, column: str, label: str) -> str:
        if not label:
            return f"COALESCE({_bare(column)}, '') = ''"
        seen = {label, *spellings(self.units[column]).get(label, ())}
        # SQLite lowers only ASCII letters, and has no truth values but 0 and 1.
        texts = {text.lower() for text in seen} | {text.translate(_ASCII_LOWER) for text in seen}
        if holds_numbers(self.units[column].dropna().astype(object)):
            texts.add({"true": "1", "false": "0"}.get(label, f"{label}.0"))
        listed = ", ".join(_literal(text) for text in sorted(texts) if "\0" not in text)
        return f"{_bare(column)} IN ({listed or 'NULL'})"


def _bare(column: str) -> str:
    return f"LOWER(TRIM(CAST({_name(column)} AS TEXT)))"


def _moment(count: int, in_a_day: int) -> str:
    return _literal(str(np.datetime64(count, "D" if in_a_day == 1 else "s")).replace("T", " "))
