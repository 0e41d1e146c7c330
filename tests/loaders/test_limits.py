"""Small uploads that stand for far more data are refused from their metadata."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import flight

from einquery_server.api.uploads import Meter
from einquery_server.errors import RequestError
from support.servers import refusal, settings, start
from support.uploads import ipc, npy, parquet_file

WORD = pa.array(["x" * 1000])


def one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


@pytest.fixture(scope="module")
def server():
    with start(max_dense_bytes="1MB", max_upload_bytes="10MB") as running:
        yield running


@pytest.mark.parametrize(
    ("array", "options", "flag"),
    [
        (one_list(np.zeros(10**6, "i1")), {}, "--max-dense-bytes"),
        (one_list(WORD.take([0] * 2000)), {}, "--max-dense-bytes"),
        (pa.array(["x" * 2_000_000]), {"compression": "zstd", "write_statistics": False}, "--max-dense-bytes"),
        (pa.array(np.zeros(2 * 10**6)), {}, "--max-upload-bytes"),
    ],
    ids=["one long list", "a list of one word", "one page", "runs"],
)
def test_a_file_past_a_limit_is_refused_before_any_batch_is_decoded(http, monkeypatch, array, options, flag):
    body = parquet_file(pa.table({"c": array}), **options).getvalue()
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    assert flag in refusal(http.put("/v1/tables/big", content=body), 413)


def test_encoded_arrow_values_count_for_what_they_decode_to(http):
    codes = pa.DictionaryArray.from_arrays(np.zeros(20_000, "i1"), WORD)
    runs = pa.RunEndEncodedArray.from_arrays([20_000], WORD)
    for array, flag in ((codes, "upload"), (runs, "upload"), (one_list(codes[:2000]), "dense")):
        response = http.put("/v1/tables/big", content=ipc(pa.table({"c": array})))
        assert f"--max-{flag}-bytes" in refusal(response, 413)


def test_an_arriving_stream_is_measured_before_it_is_decompressed():
    def read(table):
        source = io.BytesIO(ipc(table, compression="zstd"))
        return Meter(settings(max_dense_bytes="1MB")).stream(source.read).read_all()

    small = pa.table({"c": pa.chunked_array([WORD.dictionary_encode(), pa.array(["y"]).dictionary_encode()])})
    nulls = pa.table({"c": pa.nulls(3)})
    assert (read(small), read(nulls)) == (small, nulls)
    with pytest.raises(RequestError, match="--max-dense-bytes"):
        read(pa.table({"c": np.zeros(200_000)}))


def test_a_batch_of_plain_flight_is_held_to_the_limit(server):
    table = pa.table({"c": np.zeros(200_000)})
    with flight.connect(server.flight_url) as client, pytest.raises(flight.FlightError, match="--max-dense-bytes"):
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("big"), table.schema)
        writer.write_table(table)
        writer.close()


def test_an_array_that_is_not_of_numbers_is_refused_unread(http, monkeypatch):
    body = npy(np.array(["text"]))
    monkeypatch.delattr(np.lib.format, "read_array")
    assert "integers, floats or complex numbers" in refusal(http.put("/v1/tables/big", content=body), 400)
