"""A tree as one SQL expression that SQLite, PostgreSQL and DuckDB all read the same way.

The three share few functions, and none for times or for Unicode. So a label or a time is cast to
text, which all three write alike, and is taken apart there.
"""

import json
import math
import unicodedata
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ax_rho.analysis.export.spelling import WHITE_SPACE, decomposed, folded, stand_ins
from ax_rho.analysis.tree_rules import HasLabel, HowMuch, TreeRule
from ax_rho.data.bands import MINUTES_IN_A_DAY, written
from ax_rho.data.people import PeopleReader
from ax_rho.data.snapshot import Snapshot
from ax_rho.data.tables.frames import as_strings, first_row, holds_numbers, ordinary
from ax_rho.errors import InputError
from ax_rho.inference.tree import Tree

_FIRST_DAY, _LAST_DAY = -719_161, 2_932_895  # of the years 1 and 9999
_PLAIN_TIME = r"(\d{4}-\d\d-\d\d([Tt ]\d\d:\d\d[\d:.]* ?([Zz]|[-+]\d\d(:?\d\d)?)?)?)?"

Lines = list[str]


def tree_as_sql(snapshot: Snapshot, rule: TreeRule, seen: pd.DataFrame) -> str:
    """It gives `arm_name`, or NULL if no arm is allowed. `seen` shows how columns are written."""
    return "\n".join([*_Writer(snapshot, rule, seen).expression(rule.tree), ""])


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _literal(text: str) -> str:
    """What cannot be seen is escaped: reading a file may turn a carriage return into a newline."""
    if not text.isprintable():
        return f"(JSON({_literal(json.dumps([text]))}) ->> 0)"
    return "'" + text.replace("'", "''") + "'"


def _text(column: str) -> str:
    return f"CAST({_name(column)} AS TEXT)"


def _trimmed(text: str) -> str:
    return f"TRIM({text}, {_literal(WHITE_SPACE)})"


def _case(branches: list[tuple[str, Lines]], otherwise: Lines) -> Lines:
    lines = []
    for start, (first, *rest) in [
        *((f"WHEN {c} THEN", r) for c, r in branches),
        ("ELSE", otherwise),
    ]:
        lines += [f"{start} {first}", *rest]
    return ["CASE", *(f"  {line}" for line in lines), "END"] if branches else otherwise


@dataclass(frozen=True)
class _Writer:
    snapshot: Snapshot
    rule: TreeRule
    seen: pd.DataFrame

    def expression(self, node: Tree) -> Lines:
        if node.below is None or node.above is None:
            return self._first_allowed(node.ranking)
        below, above = self.expression(node.below), self.expression(node.above)
        if isinstance(question := self.rule.questions[node.column], HasLabel):
            return _case([(self._has_label(question), above)], below)
        return _case([(self._goes_below(question, node.threshold), below)], above)

    def _first_allowed(self, ranking: tuple[int, ...]) -> Lines:
        eligible = PeopleReader.of(self.snapshot).eligible
        branches: list[tuple[str, Lines]] = []
        for arm in ranking:
            name = [_literal(self.snapshot.arms.names[arm])]
            if not (needed := [f"{self._flag(c)} = 1" for c, arms in eligible if arms[arm]]):
                return _case(branches, name)
            branches.append((" AND ".join(needed), name))
        return _case(branches, ["NULL"])

    def _goes_below(self, question: HowMuch, cut: float) -> str:
        """A NULL fails every comparison, and so goes above unless it is asked for."""
        bulk, value = question.feature.bulk, self._value(question)
        missing, far_below, far_above = question.odd_below(cut)
        low, high = _end(question, bulk.wild_below), _end(question, bulk.wild_above)
        if question.is_flag:
            low = high = None
        ways = []
        if cut > -math.inf:
            is_usual = f" AND {value} >= {low}" if low and not far_below else ""
            ways.append(self._at_most(question, value, cut) + is_usual)
        elif far_below and low:
            ways.append(f"{value} < {low}")
        ways += [f"{value} > {high}"] * bool(far_above and high) + [f"{value} IS NULL"] * missing
        return " OR ".join(ways)

    def _value(self, question: HowMuch) -> str:
        """A column as a number, a time of day in minutes, or a date as text; or NULL."""
        name = question.feature.name
        column = ordinary(self.seen[name]).infer_objects()
        is_text = not (holds_numbers(column) or question.steps)
        if column.dtype.kind == "m" or (is_text and as_strings(column).str.contains(":").any()):
            raise InputError(
                f"The rule needs {name!r}, a duration, which each database holds in its own way. "
                "Keep it as a number of days, and pass such a table as people=; or export ONNX."
            )
        if question.feature.is_date:
            return f"NULLIF(SUBSTR({self._time(name)}, 1, 10), '')"
        if question.is_flag:
            return self._flag(name)
        if holds_numbers(column):
            return _name(name)
        text = f"NULLIF({_trimmed(_text(name))}, '')"
        if not question.steps:
            return f"CAST({text} AS DOUBLE PRECISION)"
        hour = f"RTRIM(SUBSTR({text}, 1, 2), ':')"
        minute = f"SUBSTR(LTRIM({text}, '0123456789'), 2, 2)"
        return f"(60 * CAST({hour} AS INTEGER) + CAST({minute} AS INTEGER))"

    def _time(self, name: str) -> str:
        """A time as text, which a database writes with an offset if it has a zone."""
        if holds_numbers(column := self.seen[name]):
            return _text(name)
        text = as_strings(column).fillna("").str.strip(" ")
        if (odd := ~text.str.fullmatch(_PLAIN_TIME).to_numpy(bool)).any():
            raise InputError(
                f"{first_row(column, odd)}, which SQL cannot read. Write times like "
                "2024-03-01T14:30:00+01:00, and pass such a table as people=; or export ONNX."
            )
        return f"TRIM({_text(name)})"

    def _at_most(self, question: HowMuch, value: str, cut: float) -> str:
        if not question.feature.is_date:
            return f"{value} <= {cut!r}"
        day, minutes = divmod(cut * MINUTES_IN_A_DAY / question.steps, MINUTES_IN_A_DAY)
        if question.steps == 1:
            return f"{value} <= {_literal(question.written(cut))}"
        # Near the cut, the day that is written may not be the day in UTC.
        before, same, after = (_end(question, day + shift) for shift in (-1, 0, 1))
        days = f"CASE {value} WHEN {before} THEN -1 WHEN {same} THEN 0 ELSE 1 END"
        since = f"{MINUTES_IN_A_DAY} * {days} + {_utc_minutes(self._time(question.feature.name))}"
        return f"({value} < {before} OR {value} <= {after} AND {since} <= {minutes!r})"

    def _flag(self, column: str) -> str:
        """A column of truth values as 0 or 1: PostgreSQL does not compare them with numbers."""
        if column not in self.seen or holds_numbers(self.seen[column]):
            return f"CAST({_name(column)} AS INTEGER)"
        text = f"NULLIF(LOWER({_trimmed(_text(column))}), '')"
        return f"CAST({text} IN ('1', '1.0', 'true', 'yes') AS INTEGER)"

    def _has_label(self, question: HasLabel) -> str:
        name = question.feature.name
        values = self.seen[name].drop_duplicates().dropna().astype(object)
        seen = set("".join(map(str, values)))
        forms: dict[str, set[str]] = defaultdict(set)
        for label in question.labels:
            text = _text(name) if label else f"COALESCE({_text(name)}, '')"
            for letter in _left_by_lower(label, seen):
                text = f"REPLACE({text}, {_literal(letter)}, {_literal(folded(letter))})"
            forms[text] |= {label, decomposed(label), unicodedata.normalize("NFC", label)}
            if label and holds_numbers(values):  # SQLite has no truth values but 0 and 1.
                forms[text].add({"true": "1", "false": "0"}.get(label, f"{label}.0"))
        listed = {text: ", ".join(map(_literal, sorted(each))) for text, each in forms.items()}
        return " OR ".join(f"LOWER({_trimmed(text)}) IN ({listed[text]})" for text in listed)


def _left_by_lower(label: str, seen: set[str]) -> list[str]:
    """What must be folded by hand, as SQLite lowers only ASCII and no engine knows of "ß".

    These are the label's letters in their other cases, and any rarer forms that were `seen`.
    """
    pieces, found = decomposed(label), []
    for piece, letters in stand_ins().items():
        for letter in letters if piece in pieces else ():
            is_case = letter.istitle() and unicodedata.is_normalized("NFKC", letter)
            if is_case or letter in seen or letter in "ßς\xa0":
                found += [letter] * (not letter.isascii() and folded(letter) != letter)
    # Some engines would lower the dotted capital to a plain "i", which is another label.
    return sorted({*found, *(seen & {"İ"} if "i" in label else ())})


def _end(question: HowMuch, value: float) -> str | None:
    """A bound to compare a column's `_value` with; None if nothing can pass it."""
    if not question.feature.is_date:
        return repr(value * (question.steps or 1)) if math.isfinite(value) else None
    in_range = _FIRST_DAY <= value <= _LAST_DAY
    return _literal(written(float(np.floor(value)), is_date=True)) if in_range else None


def _utc_minutes(time: str) -> str:
    """Minutes since the written day began in UTC: the clock's, less those of the offset.

    An offset such as "-05:30" is read as -530 and as -5, and is -530 - 40 * -5 = -330 minutes.
    """
    offset = f"REPLACE(LTRIM(SUBSTR({time}, 17), '0123456789:. Zz'), ':', '') || '00000'"
    hour, minute = (f"CAST('0' || SUBSTR({time}, {at}, 2) AS INTEGER)" for at in (12, 15))
    whole, hours = (f"CAST(SUBSTR({offset}, 1, {length}) AS INTEGER)" for length in (5, 3))
    return f"60 * {hour} + {minute} - {whole} + 40 * {hours}"
