"""The step of examples/train_network.py with its gradients derived by hand, in SQL that plain DuckDB can run."""

from __future__ import annotations

from examples.train_network import RATE, SAMPLES

# From the example's one table of weights, a table for each layer's weights and one for its biases.
SPLIT = ";".join(
    f"CREATE TABLE w{n} AS SELECT src, dst, v FROM weight WHERE layer = {n} AND src >= 0;"
    f"CREATE TABLE b{n} AS SELECT dst, v FROM weight WHERE layer = {n} AND src < 0"
    for n in (1, 2, 3)
)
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
