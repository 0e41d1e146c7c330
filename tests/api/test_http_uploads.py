import gzip
import io
import socket
import urllib.parse

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from support.servers import ARROW, eventually, is_idle, query, refusal, rows
from support.uploads import ipc, npy

TABLE = pa.table({"i": [0, 1, 2], "s": ["a", None, "c"], "v": [0.5, 1.5, None]})
ROWS = [[0, "a", 0.5], [1, None, 1.5], [2, "c", None]]


def put(http, name, body, content_type, headers=(), **parameters):
    headers = {"Content-Type": content_type, **dict(headers)}
    return http.put(f"/v1/tables/{name}", content=body, headers=headers, params={"mode": "replace"} | parameters)


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


PARQUET = written(lambda file: pyarrow.parquet.write_table(TABLE, file))
FILES = {
    "stream": (ipc(TABLE), ARROW),
    "compressed stream": (ipc(TABLE, compression="zstd"), ARROW),
    "file": (ipc(TABLE, pa.ipc.new_file), "application/vnd.apache.arrow.file"),
    "Parquet": (PARQUET, "application/vnd.apache.parquet"),
    "Parquet, unannounced": (PARQUET, "application/octet-stream"),
    "CSV": (b"i,s,v\n0,a,0.5\n1,,1.5\n2,c,\n", "text/csv; charset=utf-8"),
    "TSV": (b"i\ts\tv\n0\ta\t0.5\n1\t\t1.5\n2\tc\t\n", "text/tab-separated-values"),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_format_gives_the_same_table(http, kind):
    assert put(http, "t", *FILES[kind], dims="i").json() == {"name": "t", "rows": 3, "notes": []}
    assert rows(http, "FROM t") == ROWS
    assert http.get("/v1/tables/t").json()["dims"] == ["i"]


def test_arrow_as_polars_writes_it(http):
    frame = pytest.importorskip("polars").DataFrame(TABLE)
    for write in (frame.write_ipc, frame.write_ipc_stream):
        assert put(http, "t", written(write), "application/octet-stream").status_code == 200
        assert rows(http, "FROM t") == ROWS


def test_csv_as_people_save_it_with_options_for_what_is_unclear(http):
    body = "Prices\r\n\r\nday;café\r\n01/02/2020;1,5\r\n03/04/2020;-\r\n".encode("cp1252")
    assert "date_order=" in refusal(put(http, "t", body, "text/csv; charset=windows-1252", null="-"), 400)
    reply = put(http, "t", body, "text/csv; charset=windows-1252", date_order="dmy", null=["-", "?"]).json()
    assert "Prices" in " ".join(reply["notes"])
    assert rows(http, "SELECT day, café FROM t") == [["2020-02-01", 1.5], ["2020-04-03", None]]


def test_gzip_is_undone(http):
    packed = gzip.compress(ipc(TABLE))
    assert put(http, "t", packed, ARROW, {"Content-Encoding": "gzip"}).status_code == 200
    assert rows(http, "FROM t") == ROWS
    assert "gzip" in refusal(put(http, "t", packed[:-9], ARROW, {"Content-Encoding": "gzip"}), 400)


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "<f2", ">i2", "?"])
@pytest.mark.parametrize("order", "CF")
def test_an_npy_file_is_read_in_any_order_and_byte_order(http, dtype, order):
    array = np.arange(6).reshape(2, 3).astype(dtype, order=order)
    assert put(http, "t", npy(array), "application/x-npy", dims="r, c").status_code == 200
    assert rows(http, "SELECT r, c, v FROM t ORDER BY ALL") == [[*at, cell] for at, cell in np.ndenumerate(array)]


def test_modes(http):
    def send(mode):
        return http.put("/v1/tables/m" + mode, content=ipc(TABLE), headers={"Content-Type": ARROW})

    refusal(send("?mode=append"), 404)
    assert send("").status_code == 200
    assert "exists" in refusal(send(""), 409)
    assert send("?mode=append").json()["rows"] == 3
    assert rows(http, "FROM m") == ROWS * 2
    send("?mode=replace")
    assert rows(http, "FROM m") == ROWS


@pytest.mark.parametrize(
    ("body", "content_type", "parameters", "status", "named"),
    [
        (ipc(TABLE)[:-8], ARROW, {}, 400, "cut off"),
        (ipc(TABLE)[:-30], ARROW, {}, 400, "Arrow"),
        (ipc(TABLE), ARROW, {"dims": "nope"}, 400, "nope"),
        (ipc(TABLE), ARROW, {"dim": "i"}, 400, "dim"),
        (ipc(TABLE), ARROW, {"skip_rows": 1}, 400, "only to CSV"),
        (ipc(TABLE).replace(b"\1\0\0\0s\0", b"\1\0\0\0\xff\0"), ARROW, {}, 400, "UTF-8"),
        (b"a,b", "text/csv", {"delimiter": "ab"}, 400, "delimiter"),
        (b"", ARROW, {}, 400, "empty"),
        (PARQUET[:-1], "application/vnd.apache.parquet", {}, 400, "Parquet"),
        (npy(np.ones(4))[:-1], "application/x-npy", {}, 400, "cut off"),
        (npy(np.ones(1)).replace(b"1,), }" + b" " * 9, b"1000000000,), }"), "application/x-npy", {}, 400, "cut off"),
        (npy(np.ones(4)) * 2, "application/x-npy", {}, 400, "follow"),
        (npy(np.ones(4)), "application/x-npy", {"dims": "i,j"}, 400, "2 axes"),
        (npy(np.array(["a"])), "application/x-npy", {}, 400, "numbers"),
        (npy(np.array([{}])), "application/x-npy", {}, 400, "pickle"),
        (b"a,b", "application/octet-stream", {}, 415, "Content-Type"),
        (b"{}", "application/json", {}, 415, "Content-Type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_names_its_cause_and_leaves_the_old_table(http, body, content_type, parameters, status, named):
    query(http, "CREATE OR REPLACE TABLE old AS SELECT 7")
    assert named in refusal(put(http, "old", body, content_type, **parameters), status)
    assert rows(http, "FROM old") == [[7]]


def test_a_client_that_leaves_part_way_stores_nothing(http, server):
    address = urllib.parse.urlsplit(server.http_url)
    with socket.create_connection((address.hostname, address.port)) as link:
        head = "PUT /v1/tables/left HTTP/1.1\r\nHost: localhost\r\nContent-Type: text/csv\r\nContent-Length: 99\r\n\r\n"
        link.sendall(head.encode() + b"a,b\n1,2\n")
        eventually(lambda: not is_idle(server))
    eventually(lambda: is_idle(server))
    refusal(http.get("/v1/tables/left"), 404)
