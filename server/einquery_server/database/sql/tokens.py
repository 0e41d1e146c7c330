"""SQL text as tokens. DuckDB's own tokenizer cuts them, so that the policy sees what the parser will."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import duckdb

from einquery_server.database.sql.names import fold

# The parser reads these as spaces, though the tokenizer takes them for letters.
_UNICODE_SPACE = re.compile("[\u00a0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5})|([0-7]{1,3})|(.))", re.DOTALL)
_KINDS = {kind: name for name, kind in duckdb.token_type.__members__.items()}
_NEW_LINE = re.compile(rb"[\r\n]")
_OPENING, _CLOSING = frozenset("([{"), frozenset(")]}")


class Token(NamedTuple):
    kind: Literal["word", "quoted", "string", "other"]
    text: str  # a word, folded; a quoted name or a string, without its quotes; else as written
    start: int  # in bytes of UTF-8
    depth: int  # the brackets around it; a bracket is not inside itself

    @property
    def mark(self) -> str:
        """The keyword or operator that this is, if it could be one."""
        return self.text if self.kind in ("word", "other") else ""


class Tokens:
    """A text's tokens, without its comments. An index past either end gives an empty token."""

    def __init__(self, text: str) -> None:
        self.encoded = text.encode()
        self.items = list(_scan(text, self.encoded))
        self._end = Token("other", "", len(self.encoded), 0)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Token:
        return self.items[index] if 0 <= index < len(self.items) else self._end

    def match(self, index: int, *marks: str) -> bool:
        return all(self[index + offset].mark == mark for offset, mark in enumerate(marks))

    def skip(self, index: int, *marks: str) -> int:
        """The index after these marks if they all come next, else `index`."""
        return index + len(marks) if self.match(index, *marks) else index

    def find(self, index: int, *marks: str, depth: int = 0) -> int:
        """Where these marks next come at this depth; else where the brackets close, or the end."""
        while index < len(self) and self[index].depth >= depth:
            if self[index].depth == depth and self[index].mark == marks[0] and self.match(index, *marks):
                break
            index += 1
        return index

    def after_brackets(self, index: int) -> int:
        """The index after the bracket that closes the one at `index`."""
        depth, index = self[index].depth, index + 1
        while self[index].depth > depth:
            index += 1
        return index + 1

    def name(self, index: int) -> tuple[tuple[str, ...], int]:
        """The folded parts of the dotted name at `index`, if there is one, and the index after it."""
        parts = []
        while self[index].kind != "other":
            parts.append(fold(self[index].text))
            if self[index + 1].mark != ".":
                return tuple(parts), index + 1
            index += 2
        return (), index

    def is_anonymous_parameter(self, index: int) -> bool:
        return self[index].mark == "?" and not self[index + 1].mark.isdigit()

    def spelling(self, index: int) -> str:
        """A name in the case in which it was written."""
        token = self[index]
        size = len(token.text.encode())
        return self.encoded[token.start : token.start + size].decode() if token.kind == "word" else token.text

    def source(self, start: int, stop: int) -> str:
        """The text of these tokens. It may end in a comment, so put a new line after it."""
        return self.encoded[self[start].start : self[stop].start].decode()


def with_plain_spaces(text: str) -> str:
    """The same SQL, with an ASCII space for each Unicode one that is outside quotes and comments."""
    while not text.isascii() and _UNICODE_SPACE.search(text):
        encoded = text.encode()
        pieces = [(kind, encoded[start:stop].decode()) for kind, start, stop in _cut(text, encoded)]
        plain = "".join(
            piece if kind in ("comment", "string_const") or piece[0] == '"' else _UNICODE_SPACE.sub(" ", piece)
            for kind, piece in pieces
        )
        if len(_UNICODE_SPACE.findall(plain)) == len(_UNICODE_SPACE.findall(text)):
            break
        text = plain
    return text


def _cut(text: str, encoded: bytes) -> Iterator[tuple[str, int, int]]:
    found = duckdb.tokenize(text)
    stops = [start for start, _ in found[1:]] + [len(encoded)]
    return ((_KINDS[kind], start, stop) for (start, kind), stop in zip(found, stops, strict=False))


def _scan(text: str, encoded: bytes) -> Iterator[Token]:
    depth = 0
    for kind, start, piece in _pieces(text, encoded):
        if kind in ("operator", "numeric_const"):
            depth = max(depth - (piece in _CLOSING), 0)
            yield Token("other", piece, start, depth)
            depth += piece in _OPENING
        elif kind == "string_const":
            yield Token("string", _unquote(piece), start, depth)
        elif piece[0] == '"':
            yield Token("quoted", piece[1:-1].replace('""', '"'), start, depth)
        else:
            yield Token("word", fold(piece), start, depth)


def _pieces(text: str, encoded: bytes) -> list[tuple[str, int, str]]:
    pieces: list[tuple[str, int, str]] = []
    end = 0
    for kind, start, stop in _cut(text, encoded):
        raw = encoded[start:stop].rstrip()
        if kind == "comment" or not raw:
            continue
        piece = raw.decode()
        if piece[0] == "'" and pieces and pieces[-1][2][-1] == "'" and _NEW_LINE.search(encoded, end, start):
            pieces[-1] = (kind, pieces[-1][1], pieces[-1][2][:-1] + piece[1:])  # strings on successive lines are one
        else:
            pieces.append((kind, start, piece))
        end = start + len(raw)
    return pieces


def _unquote(piece: str) -> str:
    if piece[0] == "$":
        tag = piece.find("$", 1) + 1
        return piece[tag : len(piece) - tag]
    body = piece[piece.find("'") + 1 : -1].replace("''", "'")
    return _ESCAPE.sub(_unescape, body) if piece[0] in "eE" else body


def _unescape(match: re.Match[str]) -> str:
    if match[5]:
        return {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}.get(match[5], match[5])
    return chr(int(match[4], 8) if match[4] else int(match[1] or match[2] or match[3], 16))
