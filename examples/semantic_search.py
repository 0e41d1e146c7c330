"""Semantic search over Python's language reference, which comes with Python.

    pip install huggingface-hub onnxruntime "tokenizers>=1"
    einquery serve &
    python examples/semantic_search.py "How do I clean up after an error?"

It fetches all-MiniLM-L6-v2 by name (Apache 2.0), embeds each paragraph, and stores the vectors as an ARRAY column.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa

import einquery

MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers' model, in ONNX
QUESTIONS = ["How do I clean up after an error?", "Can an object act like a function?", "What is a closure?"]

ANSWERS = """
SELECT question, topic, text, score
FROM unnest($1::FLOAT[384][]) WITH ORDINALITY q(emb, question), LATERAL (
    SELECT topic, text, array_cosine_similarity(p.emb, q.emb) AS score FROM paragraphs p ORDER BY score DESC LIMIT 3)
ORDER BY question, score DESC"""

REPEATS = """
SELECT a.text, b.text AS other, array_cosine_similarity(a.emb, b.emb) AS score
FROM paragraphs a JOIN paragraphs b ON a.id < b.id AND array_cosine_similarity(a.emb, b.emb) > $1
ORDER BY score DESC"""

Embed = Callable[[Sequence[str]], np.ndarray]


def paragraphs() -> dict[str, str]:
    """The topic of each paragraph of prose."""
    parts = ((topic, part) for topic, page in topics.items() for part in page.split("\n\n"))
    return {" ".join(part.split()): topic for topic, part in parts if len(part) > 150 and part[0].isalpha()}


def load_model() -> Embed:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    encoder = tokenizer.compile()

    def embed_one(text: str) -> np.ndarray:
        """The mean of its tokens' vectors. The tokenizer cuts a long text short."""
        ids = np.array([encoder.encode(text).ids], np.int64)
        (tokens,) = model.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
        return tokens[0].mean(0)

    return lambda texts: np.array([embed_one(text) for text in texts])


def store(db: einquery.Client, embed: Embed) -> int:
    found = paragraphs()
    vectors = pa.FixedSizeListArray.from_arrays(embed(list(found)).reshape(-1), 384)
    table = {"id": np.arange(len(found)), "topic": list(found.values()), "text": list(found), "emb": vectors}
    return db.upload("paragraphs", table, mode="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--url", default="grpc://127.0.0.1:8815")
    args, embed = parser.parse_args(), load_model()
    with einquery.connect(args.url) as db:
        print(f"Stored {store(db, embed):,} paragraphs.")
        answers = db.sql(ANSWERS, [embed(args.questions)]).to_arrow().to_pylist()
        for number, question in enumerate(args.questions, 1):
            print(f"\n{question}")
            for row in (row for row in answers if row["question"] == number):
                print(f"  {row['score']:.2f}  [{row['topic']}] {row['text'][:160]}")
        print("\nParagraphs that say nearly the same:", db.sql(REPEATS, [0.85]), sep="\n")


if __name__ == "__main__":
    main()
