"""The first block of a pretrained transformer, all-MiniLM-L6-v2, as one SQL query.

    pip install huggingface-hub safetensors "tokenizers>=1"
    einquery serve &
    python examples/transformer_block.py "Tables are tensors."

It fetches the weights by name (sentence-transformers, Apache 2.0), uploads them, and checks the answer against NumPy.
"""

from __future__ import annotations

import argparse
import math

import numpy as np

import einquery

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
HEAD = 32  # features in each of the twelve heads
LAYERS = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mix": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
    "norm1": "attention.output.LayerNorm",
    "norm2": "output.LayerNorm",
}


def linear(source: str, layer: str) -> str:
    return f"""(
        SELECT t, o AS d, SUM(x.v::DOUBLE * w.v) + b.v AS v
        FROM {source} x JOIN {layer}_w w USING (d) JOIN {layer}_b b ON b.d = w.o GROUP BY t, o, b.v)"""


def norm(source: str, layer: str) -> str:
    return f"""(
        SELECT t, d, centred / sqrt(AVG(centred * centred) OVER (PARTITION BY t) + 1e-12) * g.v + b.v AS v
        FROM (SELECT t, d, v - AVG(v) OVER (PARTITION BY t) AS centred FROM {source})
        JOIN {layer}_w g USING (d) JOIN {layer}_b b USING (d))"""


def added(first: str, second: str) -> str:
    return f"(SELECT t, d, a.v::DOUBLE + b.v AS v FROM {first} a JOIN {second} b USING (t, d))"


def heads(source: str) -> str:
    return f"(SELECT t, d // {HEAD} AS h, d % {HEAD} AS f, v FROM {source})"


# DuckDB has no erf, so GELU uses formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of it.
BLOCK = f"""
WITH words AS (SELECT t, d, word.v FROM token JOIN word ON word.id = token.v),
embedded AS {norm(added("words", "place"), "norm0")},
q AS {heads(linear("embedded", "query"))},
k AS {heads(linear("embedded", "key"))},
val AS {heads(linear("embedded", "value"))},
score AS (SELECT h, q.t, k.t AS u, SUM(q.v * k.v) / sqrt({HEAD}) AS s FROM q JOIN k USING (h, f) GROUP BY ALL),
lifted AS (SELECT h, t, u, exp(s - MAX(s) OVER (PARTITION BY h, t)) AS w FROM score),
share AS (SELECT h, t, u, w / SUM(w) OVER (PARTITION BY h, t) AS p FROM lifted),
context AS (
    SELECT share.t, val.h * {HEAD} + f AS d, SUM(p * val.v) AS v
    FROM share JOIN val ON val.h = share.h AND val.t = u GROUP BY ALL),
attended AS {norm(added(linear("context", "mix"), "embedded"), "norm1")},
wide AS (SELECT t, d, v, 1 / (1 + 0.3275911 * abs(v) / sqrt(2)) AS r FROM {linear("attended", "up")}),
active AS (
    SELECT t, d, greatest(v, 0) - abs(v) / 2 * exp(-v * v / 2)
        * r * (0.254829592 + r * (-0.284496736 + r * (1.421413741 + r * (-1.453152027 + r * 1.061405429)))) AS v
    FROM wide)
SELECT t, d, v FROM {norm(added(linear("active", "down"), "attended"), "norm2")} ORDER BY t, d
"""


def fetch(text: str) -> dict[str, np.ndarray]:
    """The block's weights and the text's tokens, by table name."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    saved = load_file(hf_hub_download(MODEL, "model.safetensors"))
    arrays = {
        "token": np.array(tokenizer.compile().encode(text).ids),
        "word": saved["embeddings.word_embeddings.weight"],
        "place": saved["embeddings.position_embeddings.weight"] + saved["embeddings.token_type_embeddings.weight"][0],
    }
    paths = {"norm0": "embeddings.LayerNorm"} | {name: f"encoder.layer.0.{path}" for name, path in LAYERS.items()}
    for name, path in paths.items():
        arrays[f"{name}_w"], arrays[f"{name}_b"] = saved[f"{path}.weight"], saved[f"{path}.bias"]
    return arrays


def run(db: einquery.Client, arrays: dict[str, np.ndarray]) -> einquery.Result:
    special = {"token": ("t",), "word": ("id", "d"), "place": ("t", "d")}
    for name, array in arrays.items():
        db.upload(name, array, dims=special.get(name, ("o", "d")[-array.ndim :]), mode="replace")
    return db.sql(BLOCK, route="always")


def reference(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The same block in NumPy, in float64 and with the true erf."""

    def dense(x: np.ndarray, layer: str) -> np.ndarray:
        return x @ arrays[f"{layer}_w"].T + arrays[f"{layer}_b"]

    def normed(x: np.ndarray, layer: str) -> np.ndarray:
        x = x - x.mean(1, keepdims=True)
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-12) * arrays[f"{layer}_w"] + arrays[f"{layer}_b"]

    tokens = arrays["token"]
    x = normed(arrays["word"][tokens].astype(np.float64) + arrays["place"][: len(tokens)], "norm0")
    q, k, v = (dense(x, layer).reshape(len(tokens), -1, HEAD) for layer in ("query", "key", "value"))
    scores = np.einsum("thf,uhf->htu", q, k) / math.sqrt(HEAD)
    weights = np.exp(scores - scores.max(2, keepdims=True))
    context = np.einsum("htu,uhf->thf", weights / weights.sum(2, keepdims=True), v).reshape(len(tokens), -1)
    x = normed(dense(context, "mix") + x, "norm1")
    wide = dense(x, "up")
    return normed(dense(wide * (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2, "down") + x, "norm2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="A table whose key columns are dimensions is a tensor.")
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    args = parser.parse_args()
    arrays = fetch(args.text)
    with einquery.connect(args.url) as db:
        result = run(db, arrays)
    answer, expected = result.to_numpy(), reference(arrays)
    steps = [step for step in result.stats["steps"] if step["op"] not in ("load", "view", "emit")]
    print(f"{answer.shape[0]} tokens by {answer.shape[1]} features, in {result.stats['elapsed_ms']:.0f} ms")
    print(f"steps: {' '.join(step['op'] for step in steps)}")
    print(f"computed on: {', '.join(sorted({step['device'] for step in steps}))}")
    print(f"largest difference from NumPy: {np.abs(answer - expected).max():.1e}")
    np.testing.assert_allclose(answer, expected, atol=1e-4)


if __name__ == "__main__":
    main()
