"""The routes behind the console, with no browser."""

import io

import pyarrow.parquet as pq

from support.servers import http_client, refusal, start


def call(http, route, sql, **more):
    return http.post(f"/v1/console/{route}", json={"request": {"sql": sql}, **more})


def test_they_need_the_token_and_keep_the_json_limit():
    with start(token="sesame", max_json_bytes=200_000) as server:
        with http_client(server) as stranger:
            for route in ("run", "time", "download/csv"):
                refusal(call(stranger, route, "SELECT 1"), 401)
            for method in ("GET", "DELETE"):
                refusal(stranger.request(method, "/v1/console/jobs/1"), 401)
        with http_client(server, "sesame") as http:
            answer = call(http, "run", "FROM range(100_000)")
            assert len(answer.content) < 201_000
            assert not answer.json()["complete"]
            assert answer.json()["rows"][:2] == [[0], [1]]


def test_a_result_that_is_no_longer_kept_is_computed_again_unless_that_would_write(http, db):
    db.sql("CREATE TABLE once (n INT)")
    assert call(http, "download/csv", "SELECT 7 AS n", result_id="gone").text == "n\n7\n"
    write = call(http, "download/csv", "INSERT INTO once VALUES (1) RETURNING n", result_id="gone")
    assert "twice" in refusal(write, 403)
    assert db.sql("FROM once").num_rows == 0


def test_parquet_holds_types_and_names_that_pyarrow_alone_would_spoil(http):
    sql = f"""SELECT 1 AS v, 2 AS v, 3 AS v_1, INTERVAL 3 DAY AS i, union_value(a := 1) AS u, '101'::BIT AS b,
        {2**128 - 1}::UHUGEINT AS h, 'a'::ENUM('a', 'b') AS e, [1.5, 2]::FLOAT[2] AS emb"""
    saved = call(http, "download/parquet", sql, result_id=call(http, "run", sql).json()["result_id"])
    assert pq.read_table(io.BytesIO(saved.content)).to_pylist() == [
        {
            "v": 1,
            "v_2": 2,
            "v_1": 3,
            "i": "3 days",
            "u": "1",
            "b": "101",
            "h": str(2**128 - 1),
            "e": "a",
            "emb": [1.5, 2],
        }
    ]
