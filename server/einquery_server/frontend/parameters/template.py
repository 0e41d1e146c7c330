"""A statement's text, cut into its shape and the tokens that may differ between two calls of the same statement."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

CLOCKS = (
    *("now()", "today()", "get_current_timestamp()", "transaction_timestamp()", "current_localtimestamp()"),
    *("current_date()", "current_date", "current_timestamp", "localtimestamp"),
)
NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
_KEY = r"-?[0-9]{1,18}+"  # eight or more after IN are one token, whose count may vary
_LETTER = r"\w$\x80-\U0010ffff"
_STRING = r"'(?:[^'\0\ud800-\udfff]++|'')*+'"
_TOKEN = re.compile(
    rf"""(?P<string>{_STRING})
    | (?P<opaque>--[^\r\n]* | /\*.*?(?:\*/|\Z) | "[^"]*+" | '[^']*+')
    | (?P<list>\[\s*+-?{NUMBER}(?:\s*+,\s*+-?{NUMBER})++\s*+\])
    | (?P<set>(?:(?<=\bin)|(?<=\bin\s))\(\s*+{_KEY}(?:\s*+,\s*+{_KEY}){{7,}}+\s*+\))
    | (?P<anonymous>\?(?![0-9]))
    | (?<![{_LETTER}.\#]) (?:
        (?P<number>{NUMBER})(?![{_LETTER}.])
        | (?=[$?bcdelntgx]) (?:
            (?P<quoted>e'(?:[^'\\]++|\\.|'')*+' | [bnx]'[^']*+' | (?P<tag>\$(?:[a-z_]\w*)?\$).*?(?:(?P=tag)|\Z))
            | (?P<parameter>[$?][0-9]+ | \$[a-z_\x80-\U0010ffff][\w\x80-\U0010ffff]*)
            | (?P<typed>(?:date|timestamp|timestamptz)\s*{_STRING})
            | (?P<clock>{"|".join(map(re.escape, CLOCKS))})(?![{_LETTER}(])
        )
    )""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL | re.ASCII,
)
_BEFORE_OPERAND = "select|where|having|on|and|or|not|between|when|then|else"
_UNARY_MINUS = re.compile(rf"(?:[(,=<>+*/\[]|\b(?:{_BEFORE_OPERAND}))\s*-\Z", re.IGNORECASE)
_LEADING = re.compile(r"(?:\s++|--[^\r\n]*+)*+")
_QUERY = re.compile(r"select|with|from|\(", re.IGNORECASE)
_LONGEST = 1 << 20  # characters; a longer text is its own shape
LITERALS = frozenset({"string", "list", "set", "number", "typed"})


class Token(NamedTuple):
    kind: str  # one of LITERALS, or parameter, anonymous or clock
    text: str


class Template(NamedTuple):
    """
    >>> Template.of("SELECT v * -2.5, 'a' FROM t1 WHERE k < $k -- 7").tokens
    (Token(kind='number', text='-2.5'), Token(kind='string', text="'a'"), Token(kind='parameter', text='$k'))
    """

    pieces: tuple[str, ...]  # the text before each token, and after the last
    tokens: tuple[Token, ...]

    @classmethod
    def of(cls, sql: str) -> Template:
        """What cannot be cut with certainty is left whole."""
        sql = sql[_LEADING.match(sql).end() :].rstrip("; \t\r\n")  # type: ignore[union-attr]
        pieces, tokens, end = [], [], 0
        may_vary = _QUERY.match(sql) and (len(sql) <= _LONGEST or "?" in sql or "$" in sql)
        for found in _TOKEN.finditer(sql) if may_vary else ():
            kind, start = str(found.lastgroup), found.start()
            if kind in ("opaque", "quoted"):
                if found[0].startswith("/*") and "/*" in found[0][2:]:  # comments nest
                    return cls((sql,), ())
                continue
            if kind == "number" and sql[start - 1] == "-" and not sql.startswith("::", found.end()):
                start -= bool(_UNARY_MINUS.search(sql, max(end, start - 64), start))
            pieces.append(sql[end:start])
            tokens.append(Token(kind, sql[start : (end := found.end())]))
        return cls((*pieces, sql[end:]), tuple(tokens))

    @property
    def shape(self) -> Hashable:
        """Equal for texts that differ only in their literals."""
        return self.pieces, tuple([kind in LITERALS or text for kind, text in self.tokens])

    def text(self, names: Mapping[int, str] = {}) -> str:
        """The SQL, with a named parameter in the place of some tokens."""
        parts = []
        for number, (piece, token) in enumerate(zip(self.pieces, self.tokens, strict=False)):
            bracketed = piece.rstrip()[-8:].lower() == "interval"
            parts += [
                piece,
                (" (${}) " if bracketed else " ${} ").format(names[number]) if number in names else token.text,
            ]
        return "".join([*parts, self.pieces[-1]])
