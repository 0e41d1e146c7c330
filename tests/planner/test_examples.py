"""The models in examples/ give the answers of DuckDB and of NumPy."""

import runpy
import zlib
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")))


def test_training_has_the_losses_of_backpropagation(device_db):
    network = example("train_network")
    tables = {name: table.columns[-1].to_numpy() for name, table in network.initial_tables().items()}
    layers = np.split(tables["weight"], np.cumsum([(m + 1) * n for m, n in pairwise(network.WIDTHS)]))
    layers = [values.reshape(-1, width) for values, width in zip(layers, network.WIDTHS[1:], strict=False)]
    weights, biases = [values[1:] for values in layers], [values[0] for values in layers]
    targets, expected = np.eye(10)[tables["label"]], []
    for _ in range(4):
        layers = [tables["image"].reshape(network.SAMPLES, -1)]
        for n in range(3):
            layers.append((np.tanh if n < 2 else np.exp)(layers[-1] @ weights[n] + biases[n]))
        shares = layers.pop() / np.exp(layers[-1] @ weights[2] + biases[2]).sum(1, keepdims=True)
        expected.append(-np.log((shares * targets).sum(1)).mean())
        error = (shares - targets) / network.SAMPLES
        for n in (2, 1, 0):
            slope, biases[n] = layers[n].T @ error, biases[n] - network.RATE * error.sum(0)
            error = error @ weights[n].T * (1 - layers[n] ** 2)
            weights[n] = weights[n] - network.RATE * slope
    np.testing.assert_allclose([loss for loss, _ in network.train(device_db, 4)], expected, rtol=1e-9)
    assert expected[-1] < expected[0]


def test_the_transformer_block_never_leaves_the_device(device_db, device):
    """With random weights of the model's kinds, so that it needs no download."""
    block, rng = example("transformer_block"), np.random.default_rng(0)
    shapes = {"word": (50, 64), "place": (16, 64)}
    for layer in ("norm0", *block.LAYERS):
        outputs, inputs = {"up": (96, 64), "down": (64, 96)}.get(layer, (64, 64))
        shapes |= {f"{layer}_w": (outputs,) if "norm" in layer else (outputs, inputs), f"{layer}_b": (outputs,)}
    arrays = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays["token"] = np.array([3, 41, 7, 3, 0, 49, 12])
    result = block.run(device_db, arrays)
    np.testing.assert_allclose(result.to_numpy(), block.reference(arrays), atol=1e-5)
    computing = [step for step in result.stats["steps"] if step["op"] not in ("load", "view", "emit")]
    assert {step["device"] for step in computing} == {device}
    assert [step["op"] for step in computing].count("attention") == 1


def test_semantic_search_finds_a_paragraph_by_its_words(device_db):
    """With counts of words in place of the model, so that it needs no download."""
    search = example("semantic_search")

    def embed(texts):
        codes = ([zlib.crc32(word.encode()) % 384 for word in text.split()] for text in texts)
        return np.array([np.bincount(own, minlength=384) for own in codes], np.float32)

    texts = list(search.paragraphs())
    assert search.store(device_db, embed) == len(texts) > 200
    result = device_db.sql(search.ANSWERS, [embed([text[:-20] for text in texts[5:8]])], route="always")
    assert result.to_arrow()["text"].to_pylist()[::3] == texts[5:8]
    assert "nearest" in [step["op"] for step in result.stats["steps"]]
    unit = embed(texts) / np.linalg.norm(embed(texts), axis=1, keepdims=True)
    repeats = device_db.sql(search.REPEATS, [0.9001], route="always")
    assert repeats.num_rows == np.triu(unit @ unit.T > 0.9001, 1).sum() > 0


def test_recommendations_follow_the_cosines_that_numpy_finds(device_db, device):
    shop = example("recommendations")
    ratings, matrix = shop.made_up_ratings(1500, 1200), np.zeros((1500, 1200))
    matrix[ratings["person"], ratings["item"]] = ratings["stars"]
    steps = shop.find_neighbours(device_db, ratings).stats["steps"]
    assert ("top_k", device) in [(step["op"], step["device"]) for step in steps]
    unit = matrix / np.linalg.norm(matrix, axis=0).clip(1e-9)
    cosines = unit.T @ unit - np.eye(1200)
    scores = matrix[7] @ np.where(cosines >= np.sort(cosines)[:, [-20]], cosines, 0) * (matrix[7] == 0)
    found = device_db.sql(shop.RECOMMEND, [7], route="always").to_arrow()
    assert found["item"].to_pylist() == np.argsort(-scores)[:5].tolist()
    np.testing.assert_allclose(found["score"], np.sort(scores)[:-6:-1], rtol=1e-9)


def test_regridding_is_scipys_bilinear_interpolation(device_db, device):
    polar = example("regridding")
    field = polar.made_up_field(5)
    result = polar.regrid(device_db, field, 40)
    wrapped = field.pad(lon=(0, 1), mode="wrap").assign_coords(lon=np.arange(361))
    lat, lon = polar.map_coordinates(40)
    np.testing.assert_allclose(result.to_xarray(), wrapped.interp(lat=lat, lon=lon), rtol=1e-12)
    assert ("segments", device) in [(step["op"], step["device"]) for step in result.stats["steps"]]
