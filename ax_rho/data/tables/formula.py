"""Model formulas: names joined by +, : and *. They are parsed, never evaluated."""

import re

from ax_rho.errors import InputError

ARM = "arm"
MAX_TERMS = 500
MAX_LENGTH = 10_000
_TOKEN = re.compile(r"`[^`]+`|[^\W\d][\w.]*|\S")

Term = tuple[str, ...]


def parse(formula: str) -> list[Term]:
    """The formula's terms, each a product of names: "a*b" gives (a,), (b,) and (a, b)."""
    tokens = _TOKEN.findall(formula)[::-1]

    def refuse(found: str) -> InputError:
        return InputError(
            f"Cannot read the formula {formula[:200]!r} at {found}. A formula holds column names "
            "(in `backticks` if odd), +, :, * and brackets; compute anything else as a column."
        )

    def take(symbol: str) -> bool:
        return tokens[-1:] == [symbol] and bool(tokens.pop())

    def crossed(left: list[Term], right: list[Term]) -> list[Term]:
        if len(left) * len(right) > MAX_TERMS:
            raise InputError(f"The formula has more than {MAX_TERMS} terms.")
        return [tuple(sorted({*a, *b})) for a in left for b in right]

    def atom() -> list[Term]:
        if take("("):
            inner = total()
            if not take(")"):
                raise refuse("an open bracket")
            return inner
        token = tokens.pop() if tokens else ""
        if not (token[:1].isalpha() or token[:1] == "_" or len(token) > 2):
            raise refuse(repr(token) if token else "its end")
        return [(token.strip("`"),)]

    def interaction() -> list[Term]:
        terms = atom()
        while take(":"):
            terms = crossed(terms, atom())
        return terms

    def product() -> list[Term]:
        terms = interaction()
        while take("*"):
            other = interaction()
            terms = [*terms, *other, *crossed(terms, other)]
        return terms

    def total() -> list[Term]:
        terms = product()
        while take("+"):
            terms = terms + product()
        return list(dict.fromkeys(terms))

    if len(formula) > MAX_LENGTH or formula.count("(") > 100:
        raise refuse("its length")
    terms = total()
    if tokens:
        raise refuse(repr(tokens[-1]))
    return terms
