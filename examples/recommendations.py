"""Recommend items from ratings, by the similarity of items, in SQL.

    einquery serve &
    python examples/recommendations.py

The ratings are made up: each user rates some items of one genre highly, and a few others at random. Any table
`ratings(person, item, stars)` with a row for each rating would do in their place.
"""

from __future__ import annotations

import argparse
import os

import numpy as np
import pyarrow as pa

import einquery

GENRES = 100

# The cosine of every two items' columns is a sparse matrix times itself. Only each item's best 20 are ever stored.
NEIGHBOURS = """
CREATE OR REPLACE TABLE neighbours AS
WITH lengths AS (SELECT item, sqrt(SUM(stars * stars)) AS length FROM ratings GROUP BY item),
dots AS (
    SELECT a.item, b.item AS other, SUM(a.stars * b.stars) AS dot
    FROM ratings a JOIN ratings b ON a.person = b.person AND a.item <> b.item
    GROUP BY ALL
)
SELECT dots.item, other, dot / (x.length * y.length) AS similarity
FROM dots JOIN lengths x ON x.item = dots.item JOIN lengths y ON y.item = other
QUALIFY row_number() OVER (PARTITION BY dots.item ORDER BY similarity DESC, other) <= 20
"""

# Each item that the person has rated votes for its neighbours.
RECOMMEND = """
SELECT other AS item, SUM(stars * similarity) AS score
FROM ratings JOIN neighbours USING (item)
WHERE person = $1 AND other NOT IN (SELECT item FROM ratings WHERE person = $1)
GROUP BY other
ORDER BY score DESC, other LIMIT 5
"""


def made_up_ratings(people: int, items: int) -> pa.Table:
    """Genre `g` has the items and the people whose numbers are `g` modulo GENRES. Low numbers are popular."""
    random = np.random.default_rng(0)
    person = np.repeat(np.arange(people), 20)
    is_liked = random.random(len(person)) < 0.7
    genre = np.where(is_liked, person % GENRES, random.integers(GENRES, size=len(person)))
    item = (items // GENRES * random.random(len(person)) ** 2).astype(int) * GENRES + genre
    stars = np.where(is_liked, 4, 1) + random.random(len(person))
    once = np.unique(person * items + item, return_index=True)[1]
    return pa.table({"person": person[once], "item": item[once], "stars": stars[once]})


def find_neighbours(db: einquery.Client, ratings: pa.Table) -> einquery.Result:
    db.upload("ratings", ratings, mode="replace")
    return db.sql(NEIGHBOURS, route="always")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--people", type=int, default=50_000)
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    args = parser.parse_args()
    with einquery.connect(args.url, token=os.environ.get("EINQUERY_TOKEN")) as db:
        find_neighbours(db, made_up_ratings(args.people, args.items))
        for person in (7, 42, 99):
            print(f"Person {person}, who likes genre {person % GENRES}:")
            for row in db.sql(RECOMMEND, [person]).to_arrow().to_pylist():
                print(f"  item {row['item']:>6}, of genre {row['item'] % GENRES:>2}, scores {row['score']:.2f}")


if __name__ == "__main__":
    main()
