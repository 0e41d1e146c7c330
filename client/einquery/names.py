"""Names for columns and tables that SQL can tell apart. It ignores the case of ASCII letters."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

Note = Callable[[str], None]  # tells the user what was assumed about their data


def distinct(names: Sequence[str], note: Note | None = None, what: str = "columns") -> list[str]:
    """The names, with a suffix on each that repeats an earlier one: t and T give t and T_1."""
    written, taken, result = set(map(folded, names)), set(), []
    suffixes: dict[bytes, itertools.count[int]] = {}
    for given in names:
        name = given
        while folded(name) in taken or (name != given and folded(name) in written):
            name = f"{given}_{next(suffixes.setdefault(folded(given), itertools.count(1)))}"
        if name != given and note is not None:
            note(f"SQL would take two {what} for {given!r}, so the later one became {name!r}")
        taken.add(folded(name))
        result.append(name)
    return result


def columns(names: Sequence[str], note: Note | None = None) -> list[str]:
    """Distinct names for a table's columns. One that has none is named for its position, as in `column0`."""
    named = distinct([*filter(None, names), *(f"column{at}" for at, name in enumerate(names) if not name)], note)
    given, made = iter(named), iter(named[sum(map(bool, names)) :])
    return [next(given if name else made) for name in names]


def folded(name: str) -> bytes:
    """Equal for names that SQL takes for the same."""
    return name.encode(errors="surrogatepass").lower()
