"""Runs a page of the manual. A `text` block that follows some code shows what that code prints."""

import contextlib
import io
import re
import textwrap
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_AND_OUTPUT = re.compile(r"^(```python\n(.*?)^```\n)(?:\n```text\n(.*?)^```\n)?", re.S | re.M)
WIDTH = 120  # of a table; a longer sentence is wrapped
NUMBER = re.compile(r"([-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?%?)")
# Another processor sums in another order, and an optimiser carries that into the fourth digit.
RELATIVE_ERROR = 1e-3


def run(page):
    """The page with each `text` block refilled, and the names that its code has defined."""
    names = {"__name__": "__main__"}

    def refilled(found):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(found[2], page.name, "exec"), names)
        lines = printed.getvalue().splitlines()
        output = "".join(f"{textwrap.fill(x, 100) if len(x) > WIDTH else x}\n" for x in lines)
        return found[1] + ("" if found[3] is None else f"\n```text\n{output}```\n")

    with pd.option_context("display.width", WIDTH, "display.max_columns", 20):
        return CODE_AND_OUTPUT.sub(refilled, page.read_text("utf-8")), names


def outputs_in(text):
    return [found[3] for found in CODE_AND_OUTPUT.finditer(text) if found[3] is not None]


def alike(shown, printed):
    """Whether two outputs have the same words, and numbers that differ only in the last digit."""
    first, second = (NUMBER.split(text) for text in (shown, printed))
    words = [["".join(piece.split()) for piece in pieces[::2]] for pieces in (first, second)]
    return words[0] == words[1] and all(map(_near, first[1::2], second[1::2]))


def _near(*texts):
    first, second = (float(text.replace(",", "").rstrip("%")) for text in texts)
    last_digit = min(filter(None, map(_last_digit, texts)), default=0)
    return abs(first - second) <= 1.01 * last_digit + RELATIVE_ERROR * abs(first)


def _last_digit(text):
    """What a number was rounded to; 0 for a count."""
    digits, _, power = text.rstrip("%").partition("e")
    is_count = "." not in digits and not power and not text.endswith("%")
    return 0 if is_count else 10.0 ** (int(power or 0) - len(digits.partition(".")[2]))
