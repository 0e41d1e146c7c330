"""Worlds whose tables are written between most queries, in the small ways that resident tensors follow.

PYTHONPATH=tests python -m generate.growth --cases 20000 --jobs 2 --device cpu [--large]
"""

import contextlib
import sys

from generate import tables
from generate.compare import assert_same
from generate.run import World, main
from support.statements import scans

LENGTH = 16  # of a vector
_NUMBERS = ["-v", "v // 2", "1", "NULL", "100", "-100", "v"]
_WORDS = "['ash', 'birch', 'cedar', NULL, 'elm' || id % 7]"


class GrowingWorld(World):
    """It has a table of vectors too, and at times a second session whose transaction reads an older snapshot."""

    on_disk = True  # so that checkpoints move rows

    def __init__(self, db, seed, maker=tables):
        super().__init__(db, seed, maker)
        rng = self.rng
        self.vector_type = rng.choice([f"FLOAT[{LENGTH}]", f"DOUBLE[{LENGTH}]", "FLOAT[]"])
        self.next_id, self.has_nulls, key = 0, rng.random() < 0.3, rng.choice(["", "", " PRIMARY KEY"])
        columns = f"id INTEGER{key}, title VARCHAR, tag VARCHAR, price DOUBLE, emb {self.vector_type}"
        self.both(f"CREATE OR REPLACE TABLE docs ({columns})")
        self.both(f"INSERT INTO docs {self.documents(rng.choice([3, 40, 300] if maker is tables else [5000]))}")
        self.family = "list" if self.vector_type.endswith("[]") else "array"

    def run(self, cases):
        rng = self.rng
        with self.db.session() as session, contextlib.closing(self.oracle.cursor()) as cursor:
            cursor.execute("SET TimeZone = 'UTC'")
            for _ in range(cases // 5):
                table, in_older = rng.choice([*self.tables, None]), rng.random() < 0.2
                queries = [self.query(table) for _ in range(2)]
                for side in (session.sql, cursor.execute) if in_older else ():
                    side("BEGIN; SELECT count(*) FROM docs")
                for _ in range(5):
                    self.ask(*rng.choice(queries))
                    for _ in range(rng.choice([1, 1, 1, 2, 4])):
                        self.write_to(table, may_checkpoint=not in_older)
                if in_older:
                    sql = self.whole(table)
                    self.log.append(f"{sql} -- in the older snapshot")
                    assert_same(session.sql(sql, route="always").to_arrow(), cursor.execute(sql).to_arrow_table())
                    session.sql("ROLLBACK")
                    cursor.execute("ROLLBACK")
        return self.counts

    def answers(self, sql, params, route):
        got, want = super().answers(sql, params, route)
        if got is not None:
            self.counts["loaded a table whole"] += bool(scans(got.stats))
            self.counts["read only changes"] += any("appended" in step for step in got.stats["steps"])
        return got, want

    def query(self, table):
        query = self.rng.choice(self.queries)(self.rng, [table or self.tables[0]] * 3 + self.tables)
        if table and self.rng.random() < 0.5:
            return query.finished(), query.ordered, query.slots
        if table or self.rng.random() < 0.3:
            return self.whole(table), False, query.slots
        probe = f"{[self.rng.randint(-9, 9) for _ in range(LENGTH)]}::{self.vector_type}"
        where = self.rng.choice(["true", "tag = 'ash'", "price > 0", "id % 3 = 1", "id > 2", "title LIKE '%1%'"])
        score = f"{self.family}_{self.rng.choice(['inner_product', 'distance'])}(emb, {probe})"
        return f"SELECT id, title, tag FROM docs WHERE {where} ORDER BY {score}, id LIMIT 5", True, query.slots

    def whole(self, table):
        """A query whose answer depends on every row."""
        if table is None:
            score = f"{self.family}_inner_product(emb, {list(range(LENGTH))}::{self.vector_type})"
            return f"SELECT id, title, tag, price, {score} AS score FROM docs"
        keys = self.rng.sample(list(table.keys), self.rng.randint(0, len(table.keys)))
        sums = [f"{call}({value.sql})" for value in table.values for call in ("sum", "count", "max")]
        return f"SELECT {', '.join([*keys, *sums])}, count(*) FROM {table.sql} GROUP BY ALL"

    def write_to(self, table, may_checkpoint):
        rng = self.rng
        first, second = (self.small_change(table) if table else self.change_documents() for _ in range(2))
        scripts = [first] * 10 + [f"BEGIN; {first}; {second}; {end}" for end in ("COMMIT", "COMMIT", "ROLLBACK")]
        scripts += [f"BEGIN; {first}; SELECT error('no'); COMMIT"] + [f"{first}; CHECKPOINT"] * may_checkpoint
        self.both(rng.choice(scripts))

    def small_change(self, table):
        """None depends on the order of the rows, which the two sides need not share."""
        rng, name = self.rng, table.sql
        key, index = next(iter(table.keys.items())) if rng.random() < 0.6 else rng.choice(list(table.keys.items()))
        old, new = rng.randrange(index.extent), rng.choice([rng.randrange(10), index.extent + rng.randrange(2)])
        some = f"hash({', '.join(table.keys)}, {rng.randrange(99)}) % {rng.choice([2, 5, 5, 50])} = 0"
        slab = f"{key} = {index.label(old)}"
        where = rng.choice([slab, slab, f"{slab} AND {some}", some, f"{key} IN (SELECT min({key}) FROM {name})"])
        label = rng.choice([index.label(new)] * 8 + [key, "NULL"])
        rows = f"SELECT * REPLACE ({label} AS {key}, {rng.choice(_NUMBERS)} AS v) FROM {name}"
        rows += f" WHERE {rng.choice([slab, slab, slab, where])} ORDER BY ALL {rng.choice(['', '', 'DESC'])}"
        return rng.choice(
            [f"INSERT INTO {name} {rows}"] * 8
            + [f"DELETE FROM {name} WHERE {where}"] * 3
            + [f"UPDATE {name} SET {rng.choice(table.values).sql} = {rng.choice(_NUMBERS[2:6])} WHERE {where}"] * 3
            + [f"UPDATE {name} SET {key} = {label} WHERE {where}"]
        )

    def change_documents(self):
        rng = self.rng
        where = rng.choice([f"id = {rng.randrange(self.next_id)}", f"id % 11 = {rng.randrange(11)}"])
        assigned = [f"emb = {self.vector()}", "title = title || '+'", "tag = 'oak'", "price = -price", "id = -1 - id"]
        assigned += ["price = NULL, tag = NULL", "title = NULL"]
        return rng.choice(
            [f"INSERT INTO docs {self.documents(rng.choice([1, 2, 9]))}"] * 3
            + [f"DELETE FROM docs WHERE {where}", *[f"UPDATE docs SET {rng.choice(assigned)} WHERE {where}"] * 2]
        )

    def documents(self, count):
        first, self.next_id = self.next_id, self.next_id + count
        tag, price = f"{_WORDS}[1 + (hash(id) % {4 + bool(first)})::INTEGER]", "(hash(id, 1) % 9)::INTEGER - 3"
        return f"SELECT id, 'title ' || id, {tag}, {price}, {self.vector()} FROM range({first}, {self.next_id}) t(id)"

    def vector(self):
        cells = f"[(hash(hash(id, n), {self.rng.randrange(99)}) % 19)::INTEGER - 9 FOR n IN range({LENGTH})]"
        return f"CASE WHEN id % 13 <> 12 THEN {cells} END" if self.has_nulls else cells


if __name__ == "__main__":
    sys.exit(main(GrowingWorld))
