"""Random array-shaped tables, with the flaws that real ones have."""

import itertools
from dataclasses import dataclass, field

# How a position becomes a label.
LABELS = {
    "int": "({p})::INTEGER",
    "bigint": "({p})::BIGINT",
    "spaced": "(3 * {p} - 4)::SMALLINT",
    "float": "(10 - 2.5 * {p})::FLOAT",
    "odd_float": "['-0.0', 'nan', 'inf', '1', '0', '2', '3', '4', '5', '6'][{p} + 1]::DOUBLE",
    "text": "'k''' || {p}",
    "time": "(TIMESTAMP '2020-01-01' + to_hours(9 * {p}))::TIMESTAMP_NS",
    "zoned": "TIMESTAMPTZ '2020-01-01 00:00:00+00' + to_hours(9 * {p})",
    "date": "DATE '2020-01-30' + {p}::INTEGER",
    "interval": "CASE WHEN {p} % 2 = 0 THEN to_hours(12 * {p}) ELSE to_days({p}::INTEGER) END",
    "enum": "chr(106 - {p}::INTEGER)::ENUM('j', 'i', 'h', 'g', 'f', 'e', 'd', 'c', 'b', 'a')",
    "decimal": "({p} / 4)::DECIMAL(6, 2)",
    "uuid": "md5({p}::VARCHAR)::UUID",
    "list": "[{p} // 2, {p} % 2]",
    "huge": "(({p} + 1)::HUGEINT << 70)",
}
INTEGER_LABELS = ("int", "bigint", "spaced")
VALUE_TYPES = ["DOUBLE"] * 6 + ["FLOAT"] * 2 + ["INTEGER", "TINYINT", "BIGINT", "DECIMAL(9, 2)"]


@dataclass(frozen=True)
class Index:
    name: str
    kind: str
    extent: int

    def label(self, position):
        return LABELS[self.kind].format(p=position)


@dataclass(frozen=True)
class Value:
    """`bits` bounds the significant bits of a value. Past 48, rounding may differ, so nothing branches on it."""

    sql: str
    bits: float = 6
    is_float: bool = True

    @property
    def exact(self):
        return self.bits <= 48


@dataclass
class Relation:
    sql: str
    keys: dict[str, Index]
    values: list[Value]
    unique: bool = False  # no two rows have the same keys
    value_types: list[str] = field(default_factory=list)


def indices(rng):
    kinds = [*INTEGER_LABELS * 5, *LABELS]
    return [Index(name, rng.choice(kinds), rng.choice([1, 2, 3, 4, 4, 5, 6, 6, 8])) for name in "ijkl"]


def table(rng, name, pool):
    keys = rng.sample(pool, rng.choice([1, 2, 2, 2, 2, 3, 3]))
    types = [rng.choice(VALUE_TYPES) for _ in range(rng.choice([1, 1, 2]))]
    values = [Value(column, is_float=t in ("DOUBLE", "FLOAT")) for column, t in zip("vw", types, strict=False)]
    return Relation(name, {index.name: index for index in keys}, values, value_types=types)


def rows(rng, relation):
    """A SELECT of fresh contents for a table."""
    keys = list(relation.keys.values())
    ranges = [range(rng.choice([0, 0, 0, 0, 1]), index.extent + rng.choice([0, 0, 0, 0, 1])) for index in keys]
    cells = list(itertools.product(*ranges)) or [(0,) * len(keys)]
    order = rng.sample(range(len(keys)), len(keys))
    signs = [rng.choice([1, 1, -1]) for _ in keys]
    chunks = [rng.choice([2, 3, 99]) for _ in keys] if rng.random() < 0.3 else [99] * len(keys)
    cells.sort(key=lambda c: ([c[n] // chunks[n] for n in order], [signs[n] * c[n] for n in order]))
    if rng.random() < 0.15:
        rng.shuffle(cells)
    if rng.random() < 0.3:
        cells = [cell for cell in cells if rng.random() < 0.7] or cells[:1]
    if rng.random() < 0.12:
        cells += rng.choices(cells, k=rng.randint(1, 6))
    null_keys, nulls, specials = (rng.random() < share for share in (0.08, 0.25, 0.12))

    def cell_text(cell):
        positions = ["NULL" if null_keys and rng.random() < 0.1 else str(p) for p in cell]
        return ", ".join(positions + [number(t) for t in relation.value_types])

    def number(sql_type):
        if nulls and rng.random() < 0.25:
            return "NULL"
        if specials and sql_type in ("DOUBLE", "FLOAT") and rng.random() < 0.1:
            return rng.choice(["'nan'", "'inf'", "'-inf'"])
        return f"'{rng.randint(-12, 12) / 4}'" if "INT" not in sql_type else f"'{rng.randint(-9, 12)}'"

    columns = [f"{index.label(f'{index.name}::BIGINT')} AS {index.name}" for index in keys]
    columns += [f"{v.sql}::VARCHAR::{t} AS {v.sql}" for v, t in zip(relation.values, relation.value_types, strict=True)]
    if rng.random() < 0.2:
        rng.shuffle(columns)
    names = ", ".join([*relation.keys, *(value.sql for value in relation.values)])
    return f"SELECT {', '.join(columns)} FROM (VALUES ({'), ('.join(map(cell_text, cells))})) t({names})"
