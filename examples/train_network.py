"""Train a 784-196-32-10 network on 700 handwritten digits, in plain SQL with one table for each stage.

    pip install ".[demo]"
    einquery serve &
    python examples/train_network.py

The images are the UCI optical digits (E. Alpaydin and C. Kaynak) that scikit-learn ships, enlarged to 28 by 28.
It trains twice from the same weights, on kernels and then on DuckDB alone, and prints both losses.
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import pyarrow as pa

import einquery

WIDTHS = (784, 196, 32, 10)
SAMPLES = 700
RATE = 0.1

FORWARD = """
CREATE OR REPLACE TABLE h{layer} AS
SELECT n, dst AS unit, {activation}(SUM(x.v * w.v) + b.v) AS v
FROM {source} x JOIN w{layer} w ON w.src = x.unit JOIN b{layer} b USING (dst)
GROUP BY n, dst, b.v
"""
PIXELS = "(SELECT n, y * 28 + x AS unit, v FROM image)"

SOFTMAX = """
CREATE OR REPLACE TABLE p AS
SELECT n, unit, e / SUM(e) OVER (PARTITION BY n) AS v
FROM (SELECT n, unit, exp(v - MAX(v) OVER (PARTITION BY n)) AS e FROM h3)
"""
OUTPUT_ERROR = f"""
CREATE OR REPLACE TABLE d3 AS
SELECT n, unit, (p.v - (unit = digit)::INTEGER) / {SAMPLES} AS v FROM p JOIN label USING (n)
"""
BACKWARD = """
CREATE OR REPLACE TABLE d{layer} AS
SELECT n, unit, back.v * (1 - h.v * h.v) AS v
FROM (
    SELECT n, src AS unit, SUM(d.v * w.v) AS v FROM d{above} d JOIN w{above} w ON w.dst = d.unit GROUP BY n, src
) back JOIN h{layer} h USING (n, unit)
"""
UPDATE_WEIGHTS = f"""
CREATE OR REPLACE TABLE w{{layer}} AS
SELECT src, dst, w.v - {RATE} * slope.v AS v
FROM w{{layer}} w JOIN (
    SELECT x.unit AS src, d.unit AS dst, SUM(x.v * d.v) AS v FROM {{source}} x JOIN d{{layer}} d USING (n) GROUP BY ALL
) slope USING (src, dst)
"""
UPDATE_BIASES = f"""
CREATE OR REPLACE TABLE b{{layer}} AS
SELECT dst, b.v - {RATE} * SUM(d.v) AS v FROM b{{layer}} b JOIN d{{layer}} d ON d.unit = b.dst GROUP BY dst, b.v
"""
LOSS = "SELECT -AVG(ln(v)) AS loss FROM p JOIN label USING (n) WHERE unit = digit"

SOURCES = {1: PIXELS, 2: "h1", 3: "h2"}
STAGES = [
    *(FORWARD.format(layer=n, source=source, activation="tanh" * (n < 3)) for n, source in SOURCES.items()),
    SOFTMAX,
    OUTPUT_ERROR,
    *(BACKWARD.format(layer=n, above=n + 1) for n in (2, 1)),
    *(
        update.format(layer=n, source=source)
        for n, source in SOURCES.items()
        for update in (UPDATE_WEIGHTS, UPDATE_BIASES)
    ),
]
STEP = ";".join([*STAGES, LOSS])


def initial_tables() -> dict[str, pa.Table]:
    from sklearn.datasets import load_digits

    digits, rng = load_digits(), np.random.default_rng(0)
    images = np.pad(np.kron(digits.images[:SAMPLES] / 16, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2)))
    tables = {
        "image": _rows(images, "n", "y", "x"),
        "label": pa.table({"n": np.arange(SAMPLES), "digit": digits.target[:SAMPLES]}),
    }
    for layer in SOURCES:
        inputs, outputs = WIDTHS[layer - 1 : layer + 1]
        tables[f"w{layer}"] = _rows(rng.normal(0, inputs**-0.5, (inputs, outputs)), "src", "dst")
        tables[f"b{layer}"] = _rows(np.zeros(outputs), "dst")
    return tables


def train(db: einquery.Client, steps: int, route: str) -> list[tuple[float, float]]:
    """The loss before each step, and the seconds that the step took."""
    for name, table in initial_tables().items():
        db.upload(name, table, mode="replace")
    history = []
    for _ in range(steps):
        start = time.perf_counter()
        loss = db.sql(STEP, route=route).to_arrow()["loss"][0].as_py()
        history.append((loss, time.perf_counter() - start))
    return history


def _rows(array: np.ndarray, *keys: str) -> pa.Table:
    return pa.table(
        {**dict(zip(keys, np.indices(array.shape).reshape(len(keys), -1), strict=True)), "v": array.ravel()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    with einquery.connect(args.url) as db:
        routed, plain = train(db, args.steps, "auto"), train(db, args.steps, "never")
    print(f"{'step':>4} {'loss':>14} {'ms':>7}   {'on DuckDB':>14} {'ms':>7}")
    for step, ((loss, seconds), (plain_loss, plain_seconds)) in enumerate(zip(routed, plain, strict=True)):
        print(f"{step:4} {loss:14.10f} {seconds * 1e3:7.0f}   {plain_loss:14.10f} {plain_seconds * 1e3:7.0f}")
    np.testing.assert_allclose([loss for loss, _ in routed], [loss for loss, _ in plain], rtol=1e-9)


if __name__ == "__main__":
    main()
