"""`einquery demo`: each image's nearest neighbour, as an ordinary SQL join."""

from __future__ import annotations

import argparse
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import duckdb
import numpy as np
import pyarrow as pa

import einquery
from einquery_server.cli import CommandError
from einquery_server.cli.launch import local_server

T = TypeVar("T")

QUERY = """\
WITH similarity AS (
    SELECT a.image, b.image AS neighbour, SUM(a.v * b.v) AS cosine
    FROM pixels a JOIN pixels b USING (y, x)
    GROUP BY a.image, b.image
)
SELECT image, neighbour, cosine
FROM similarity
WHERE image <> neighbour
QUALIFY row_number() OVER (PARTITION BY image ORDER BY cosine DESC, neighbour) = 1
ORDER BY image"""

SHOWN = 4
WARM_RUNS = 5
SHADES = " .:+*#@"


@dataclass(frozen=True)
class Images:
    source: str
    pixels: np.ndarray  # (image, y, x), each image scaled to length 1
    classes: np.ndarray


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="auto, cpu or cuda:N (default: EINQUERY_DEVICE, else auto)")
    parser.add_argument("--images", type=int, default=1797, metavar="N", help="use only the first N (default: all)")


def run(args: argparse.Namespace) -> int:
    if args.images < 2:
        raise CommandError("--images must be at least 2")
    images = _load(args.images)
    _section("Data", images.source)
    _section("Query", QUERY)
    flags = ["--device", args.device] if args.device else []
    try:
        with local_server(*flags) as server, einquery.connect(server.flight_url) as db:
            db.upload("pixels", images.pixels, dims=("image", "y", "x"))

            def ask() -> tuple[pa.Table, dict[str, Any]]:
                result = db.sql(QUERY)
                return result.to_arrow(), result.stats

            (answer, stats), cold_s = _timed(ask)
            warm_s = float(np.median([_timed(ask)[1] for _ in range(WARM_RUNS)]))
            described = db.describe("pixels")
    except einquery.Error as error:
        raise CommandError(str(error)) from None
    _section("Answer", _answer(answer, images))
    _section("Inferred layout", f"pixels ({', '.join(a['name'] for a in described['axes'])})  {described['layout']}")
    _section("Steps of the first run", _steps(stats))
    print("Time (plain DuckDB may take half a minute)", flush=True)
    print(textwrap.indent(_times(images, answer, stats, cold_s, warm_s), "  "))
    return 0


def _load(count: int) -> Images:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        random = np.random.default_rng(0)
        classes = random.integers(10, size=1797)
        pixels = (random.random((10, 8, 8)) < 0.4)[classes] + 0.6 * random.random((len(classes), 8, 8))
        source = "generated 8x8 images, as scikit-learn is not installed (the demo extra brings real ones)"
    else:
        digits = load_digits()
        pixels, classes = digits.images, digits.target
        source = "handwritten digits of 8x8 pixels (Alpaydin and Kaynak's UCI set, from scikit-learn)"
    pixels = pixels[:count] / np.linalg.norm(pixels[:count], axis=(1, 2), keepdims=True)
    table = "Each is scaled to length 1 and uploaded over Arrow Flight, as the table pixels(image, y, x, v)."
    return Images(f"{len(pixels):,} {source}.\n{table}", pixels, classes[:count])


def _answer(answer: pa.Table, images: Images) -> str:
    image, neighbour = answer["image"].to_numpy(), answer["neighbour"].to_numpy()
    alike = np.mean(images.classes[image] == images.classes[neighbour])
    cosines = "".join(f"{f'cosine {value:.3f}':<18}" for value in answer["cosine"].to_numpy()[:SHOWN])
    return "\n".join(
        [
            *_strip("image", image[:SHOWN], images),
            "",
            *_strip("nearest:", neighbour[:SHOWN], images),
            cosines.rstrip(),
            "",
            f"{answer.num_rows:,} rows. The nearest neighbour is of the same class for {alike:.1%} of the images.",
        ]
    )


def _strip(title: str, chosen: np.ndarray, images: Images) -> list[str]:
    """Some images side by side, drawn in text."""
    pixels = images.pixels[chosen]
    levels = np.rint(pixels / pixels.max(axis=(1, 2), keepdims=True) * (len(SHADES) - 1)).astype(int)
    drawing = ["  ".join("".join(SHADES[level] * 2 for level in row) for row in rows) for rows in levels.swapaxes(0, 1)]
    return [text.rstrip() for text in ["".join(f"{f'{title} {index}':<18}" for index in chosen), *drawing]]


def _steps(stats: dict[str, Any]) -> str:
    lines = []
    for step in stats["steps"]:
        elapsed = f"{step['elapsed_ms']:.1f} ms" if "elapsed_ms" in step else ""
        details = "  ".join([step.get("kernel") or "", *step.get("layouts", [])]).strip()
        lines.append(f"{step['op']:<10} {step['device']:<8} {elapsed:>10}  {details}".rstrip())
    return "\n".join(lines + [f"declined: {reason}" for reason in stats["declined"]])


def _times(images: Images, answer: pa.Table, stats: dict[str, Any], cold_s: float, warm_s: float) -> str:
    keys = dict(zip(("image", "y", "x"), np.indices(images.pixels.shape).reshape(3, -1), strict=True))
    with duckdb.connect() as plain:
        plain.execute("SET enable_progress_bar = false")
        plain.from_arrow(pa.table({**keys, "v": images.pixels.reshape(-1)})).create("pixels")
        expected, plain_s = _timed(lambda: plain.sql(QUERY).to_arrow_table())
    same = answer.select(["image", "neighbour"]).equals(expected.select(["image", "neighbour"]))
    if not same or not np.allclose(answer["cosine"].to_numpy(), expected["cosine"].to_numpy(), rtol=1e-12, atol=0):
        raise CommandError("the answer differs from plain DuckDB's")
    devices = [step["device"] for step in stats["steps"] if step["op"] not in ("load", "view", "emit", "sql")]
    name = f"einquery on {', '.join(dict.fromkeys(devices)) or 'duckdb'}"
    return "\n".join(
        [
            f"{'plain DuckDB, in process':<32}{plain_s * 1e3:>10,.1f} ms",
            f"{f'{name}, first run':<32}{cold_s * 1e3:>10,.1f} ms {plain_s / cold_s:>8,.1f}x",
            f"{f'{name}, warm':<32}{warm_s * 1e3:>10,.1f} ms {plain_s / warm_s:>8,.1f}x",
            "The answers match.",
        ]
    )


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _section(title: str, text: str) -> None:
    print(f"{title}\n{textwrap.indent(text, '  ')}\n", flush=True)
