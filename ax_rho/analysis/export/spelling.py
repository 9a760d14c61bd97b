"""The many ways of writing one label, for engines that cannot fold text as Python does."""

import itertools
import unicodedata
from collections import defaultdict
from functools import cache

_LETTERS = range(0x20000)  # Later planes hold no letter that has a case.
_LONGEST = 18  # characters that one can stand for
WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


def decomposed(text: str) -> str:
    """Text with its accents as characters of their own."""
    return unicodedata.normalize("NFD", text)


def folded(text: str) -> str:
    """As a category's label is folded, but with its white space."""
    return unicodedata.normalize("NFKC", text).casefold()


@cache
def stand_ins() -> dict[str, str]:
    """For a decomposed piece of a label, the other characters that fold to it: "ß" for "ss"."""
    found: dict[str, str] = defaultdict(str)
    for letter in map(chr, _LETTERS):
        if (piece := decomposed(folded(letter))) != letter:
            found[piece] += letter
    return dict(found)


def pattern_of(label: str) -> str:
    """A regular expression, in RE2's syntax, for every text that folds to the label."""
    text, known = decomposed(label), stand_ins()
    stretches = itertools.combinations(range(len(text) + 1), 2)
    spans = [(a, b) for a, b in stretches if 1 < b - a <= _LONGEST and text[a:b] in known]

    def between(start: int, end: int) -> str:
        """Split where fewest `spans` cross: either no character covers the split, or one does."""
        if end - start <= 1:
            return any_of(text[start] + known.get(text[start], "")) if end > start else ""

        def across(at: int) -> list[tuple[int, int]]:
            return [(first, last) for first, last in spans if start <= first < at < last <= end]

        outwards = sorted(range(start + 1, end), key=lambda at: abs(2 * at - start - end))
        middle = min(outwards, key=lambda at: len(across(at)))
        ways = [between(start, middle) + between(middle, end)]
        for first, last in across(middle):
            covered = any_of(known[text[first:last]])
            ways.append(between(start, first) + covered + between(last, end))
        return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"

    return between(0, len(text))


def any_of(letters: str) -> str:
    """A regular expression for one of some characters."""
    return "[" + "".join(rf"\x{{{ord(letter):x}}}" for letter in letters) + "]"
