"""Wording names in error messages."""

import difflib
from collections.abc import Iterable, Sequence


def listing(names: Sequence[str], most: int = 4) -> str:
    shown = ", ".join([repr(name) for name in names[:most]])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def difference(missing: Sequence[str], extra: Sequence[str], what: str) -> str:
    lacks = [f"lacks {listing(missing)}"] if missing else []
    adds = [f"has the unknown {listing(extra)}"] if extra else []
    return f"{what} {' and '.join(lacks + adds)}"


def suggestion(word: str, candidates: Iterable[str]) -> str:
    """A question that offers the candidate which `word` may misspell or abbreviate, if any."""
    for candidate in nearest(word, candidates):
        typed = word.lower()
        meant = candidate.lower()
        if typed in meant or meant in typed or difflib.get_close_matches(typed, [meant]):
            return f" Did you mean {candidate!r}?"
    return ""


def nearest(word: str, candidates: Iterable[str], most: int = 1) -> list[str]:
    """The candidates most like `word`, whatever their letter case."""
    folded = {candidate.lower(): candidate for candidate in candidates}
    ranked = difflib.get_close_matches(word.lower(), folded, max(len(folded), 1), cutoff=0)
    ranked.sort(key=lambda candidate: word.lower() not in candidate)  # an abbreviation comes first
    return [folded[hit] for hit in ranked[:most]]
