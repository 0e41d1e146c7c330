"""A Zarr store's variables. TensorStore reads arrays of numbers, and the zarr library those that it cannot."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from einquery.errors import Error
from einquery.loaders import zarr as loader
from einquery.names import Note
from einquery.variables import Block, Dataset
from einquery_server.archives.attachment import Source
from einquery_server.archives.chunking import Chunking, even_edges
from einquery_server.archives.files import Files, Watch
from einquery_server.archives.objects import RemoteFiles, wait

Json = dict[str, Any]
Paths = Callable[[Block], list[str]]

_NUMBERS = re.compile(r"[<>|][biuf]\d|bool|u?int\d+|float(16|32|64)")


def read(watch: Watch, source: Source, note: Note) -> Dataset | dict[str, Dataset] | None:
    """None if there is no store at the location."""
    root = source.location
    newer, group, array = _documents(watch, [f"{root}/{name}" for name in ("zarr.json", ".zgroup", ".zarray")])
    if newer is None and group is None and array is None:
        return None
    if array is not None or (newer or {}).get("node_type") == "array":
        (only,) = _arrays(watch, [root], newer is not None)
        assert only is not None
        return loader.alone(posixpath.basename(root), only, source.options, note)
    names = _members(watch, root, newer)
    arrays = _arrays(watch, [f"{root}/{name}" for name in names], newer is not None)

    def attrs_of(name: str) -> Json:
        (found,) = _documents(watch, [posixpath.join(root, name, ".zattrs" if newer is None else "zarr.json")])
        return dict(found or {}) if newer is None else dict((found or {}).get("attributes", {}))

    found = {name: each for name, each in zip(names, arrays, strict=True) if each is not None}
    return loader.dataset(found, attrs_of, (), source.group, source.options, note)


def _documents(watch: Watch, paths: Sequence[str]) -> list[Json | None]:
    watch.note(paths)
    documents = []
    for path, text in zip(paths, watch.files.whole(paths), strict=True):
        try:
            documents.append(None if text is None else dict(json.loads(text)))
        except (ValueError, TypeError, RecursionError):
            raise Error(f"{path} is damaged: it is not a JSON object") from None
    return documents


def _members(watch: Watch, root: str, newer: Json | None) -> list[str]:
    """The paths that may be arrays. Listing a bucket would list every chunk, so consolidated names come first there."""
    files, marker = watch.files, ".zarray" if newer is None else "zarr.json"
    if not isinstance(files, RemoteFiles):
        return list(_walk(watch, root, "", newer is not None))
    if newer is not None and (consolidated := newer.get("consolidated_metadata")):
        return list(consolidated["metadata"])
    if newer is None and (consolidated := _documents(watch, [f"{root}/.zmetadata"])[0]):
        keys = list(consolidated["metadata"])
    elif files.can_list:
        keys = [path.removeprefix(f"{root}/") for path in files.under(f"{root}/")]
    else:
        raise Error("HTTPS cannot list its arrays, so it needs consolidated metadata; see zarr.consolidate_metadata")
    return [posixpath.dirname(key) for key in keys if key.endswith(f"/{marker}")]


def _walk(watch: Watch, root: str, group: str, is_newer: bool) -> Iterator[str]:
    for name in sorted(entry.name for entry in os.scandir(f"{root}/{group}") if entry.is_dir()):
        yield group + name
        (found,) = _documents(watch, [f"{root}/{group}{name}/{'zarr.json' if is_newer else '.zgroup'}"])
        is_loop = os.path.realpath(f"{root}/{group}").startswith(os.path.realpath(f"{root}/{group}{name}"))
        if found is not None and found.get("node_type", "group") == "group" and not is_loop:
            yield from _walk(watch, root, f"{group}{name}/", is_newer)


def _arrays(watch: Watch, folders: Sequence[str], is_newer: bool) -> list[loader.Array | None]:
    """None for a folder that is no array."""
    found = _documents(watch, [f"{folder}/{'zarr.json' if is_newer else '.zarray'}" for folder in folders])
    if is_newer:
        attrs = [metadata and metadata.pop("attributes", None) for metadata in found]
    else:
        attrs = _documents(watch, [f"{folder}/.zattrs" for folder in folders])
    return [
        _array(watch, folder, metadata, own or {}) if metadata and metadata.get("node_type") != "group" else None
        for folder, metadata, own in zip(folders, found, attrs, strict=True)
    ]


def _array(watch: Watch, folder: str, metadata: Json, attrs: Json) -> loader.Array:
    paths = _chunk_paths(folder, metadata)
    array = _in_tensorstore(watch.files, folder, metadata) or _in_zarr(watch.files, folder, metadata, paths)

    def read_block(block: Block) -> np.ndarray:
        needed = paths(block)
        for path in needed:
            watch.files.check(path)
        if watch.is_opening:
            watch.note(needed)
        return array.read(block)

    return array._replace(attrs=attrs, read=read_block, source=Chunking(even_edges(array.shape, array.chunks), paths))


def _chunk_paths(folder: str, metadata: Json) -> Paths:
    """A sharded array's files are its shards."""
    if metadata["zarr_format"] == 2:
        sizes, start, separator = metadata["chunks"], [], metadata.get("dimension_separator") or "."
    else:
        sizes, encoding = metadata["chunk_grid"]["configuration"]["chunk_shape"], metadata["chunk_key_encoding"]
        encoding = {"name": encoding} if isinstance(encoding, str) else encoding
        start = [] if encoding["name"] == "v2" else ["c"]
        separator = encoding.get("configuration", {}).get("separator", "/" if start else ".")

    def paths(block: Block) -> list[str]:
        spans = [*block, *(slice(0, extent) for extent in metadata["shape"][len(block) :])]
        numbers = [range(span.start // n, -(-span.stop // n)) for span, n in zip(spans, sizes, strict=True)]
        return [f"{folder}/{separator.join([*start, *map(str, at)]) or 0}" for at in itertools.product(*numbers)]

    return paths


def _in_tensorstore(files: Files, folder: str, metadata: Json) -> loader.Array | None:
    import tensorstore

    version = metadata["zarr_format"]
    opened: Any = None
    if _NUMBERS.fullmatch(str(metadata.get("dtype") or metadata.get("data_type"))):
        with contextlib.suppress(ValueError):  # a codec or a filter that it lacks
            spec = {"driver": "zarr" if version == 2 else "zarr3", "metadata": metadata}
            options = {"kvstore": files.kvstore(folder), "read": True, "open": True, "assume_metadata": True}
            opened = tensorstore.open(spec, **options).result()
    if opened is None:
        return None
    fill_value = None if opened.fill_value is None else opened.fill_value[()]
    timeout_s = files.timeout_s if isinstance(files, RemoteFiles) else None
    return loader.Array(
        *(version, opened.shape, opened.chunk_layout.read_chunk.shape or (), opened.dtype.numpy_dtype, fill_value, {}),
        dimension_names=metadata.get("dimension_names"),
        read=lambda block: wait(opened[block].read(), timeout_s),
    )


def _in_zarr(files: Files, folder: str, metadata: Json, paths: Paths) -> loader.Array:
    """The library is handed the bytes of the files that a block needs, and so reaches no file by itself."""
    import zarr
    from zarr.buffer import cpu

    version = metadata["zarr_format"]
    own = {".zarray" if version == 2 else "zarr.json": json.dumps(metadata).encode()}

    def opened(needed: Sequence[str]) -> loader.Array:
        held = own | dict(zip((path[len(folder) + 1 :] for path in needed), files.whole(needed), strict=True))
        store = zarr.storage.MemoryStore({k: cpu.Buffer.from_bytes(v) for k, v in held.items() if v is not None})
        return loader.Array.of(zarr.open_array(store, mode="r", zarr_format=version))

    return opened([])._replace(read=lambda block: opened(paths(block)).read(block))
