"""Train a 784-196-32-10 network on 700 handwritten digits, with a loss written in SQL and one update by `grad`.

    pip install ".[demo]"
    einquery serve &
    python examples/train_network.py

The images are the UCI optical digits (E. Alpaydin and C. Kaynak) that scikit-learn ships, enlarged to 28 by 28.
The tables are temporary, so they end with the session. Every weight is a row of one table, and a bias is the row
whose `src` is -1.
"""

from __future__ import annotations

import argparse
import time
from itertools import pairwise

import numpy as np
import pyarrow as pa

import einquery

WIDTHS = (784, 196, 32, 10)
SAMPLES = 700
RATE = 0.1

LAYER = """
    SELECT n, w.dst AS unit, {activation}(SUM(x.v * w.v) + b.v) AS v
    FROM {source} x
    JOIN weight w ON w.layer = {layer} AND w.src = x.unit
    JOIN weight b ON b.layer = {layer} AND b.src = -1 AND b.dst = w.dst
    GROUP BY n, w.dst, b.v
"""
NETWORK = f"""
WITH pixel AS (SELECT n, y * 28 + x AS unit, v FROM image),
h1 AS ({LAYER.format(layer=1, source="pixel", activation="tanh")}),
h2 AS ({LAYER.format(layer=2, source="h1", activation="tanh")}),
score AS ({LAYER.format(layer=3, source="h2", activation="")}),
shifted AS (SELECT n, unit, v - MAX(v) OVER (PARTITION BY n) AS v FROM score),
surprise AS (SELECT n, unit, ln(SUM(exp(v)) OVER (PARTITION BY n)) - v AS v FROM shifted),
loss AS (SELECT AVG(v) AS loss FROM surprise JOIN label USING (n) WHERE unit = digit)
"""
LOSS = f"{NETWORK} SELECT loss FROM loss"
UPDATE = f"""
CREATE OR REPLACE TEMP TABLE weight AS {NETWORK}
SELECT layer, src, dst, v - {RATE} * grad(loss, v) AS v FROM weight
"""


def initial_tables() -> dict[str, pa.Table]:
    from sklearn.datasets import load_digits

    digits, rng, layers = load_digits(), np.random.default_rng(0), []
    images = np.pad(np.kron(digits.images[:SAMPLES] / 16, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2)))
    for layer, (inputs, outputs) in enumerate(pairwise(WIDTHS), 1):
        values = np.vstack([np.zeros(outputs), rng.normal(0, inputs**-0.5, (inputs, outputs))])
        src, dst = np.indices(values.shape).reshape(2, -1)
        layers.append(pa.table({"layer": np.full_like(src, layer), "src": src - 1, "dst": dst, "v": values.ravel()}))
    n, y, x = np.indices(images.shape).reshape(3, -1)
    return {
        "image": pa.table({"n": n, "y": y, "x": x, "v": images.ravel()}),
        "label": pa.table({"n": np.arange(SAMPLES), "digit": digits.target[:SAMPLES]}),
        "weight": pa.concat_tables(layers),
    }


def train(db: einquery.Client, steps: int) -> list[tuple[float, float]]:
    """The loss before each step, and the seconds that measuring it and making the update took."""
    history = []
    with db.session() as session:
        for name, table in initial_tables().items():
            session.upload(name, table, temporary=True)
        for _ in range(steps):
            start = time.perf_counter()
            loss = session.sql(f"{LOSS}; {UPDATE}").to_arrow()["loss"][0].as_py()
            history.append((loss, time.perf_counter() - start))
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    with einquery.connect(args.url) as db:
        history = train(db, args.steps)
    print(f"{'step':>4} {'loss':>14} {'ms':>7}")
    for step, (loss, seconds) in enumerate(history):
        print(f"{step:4} {loss:14.10f} {seconds * 1e3:7.1f}")


if __name__ == "__main__":
    main()
