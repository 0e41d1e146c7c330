"""Servers for tests: real ones, on free loopback ports, in this process."""

import os
import time

import httpx

import einquery
from einquery_server.database import quote
from einquery_server.serve import Server
from einquery_server.settings import Settings

ARROW = "application/vnd.apache.arrow.stream"
ENDLESS = "SELECT sum(hash(range)) FROM range(1_000_000_000_000_000)"

_OBJECTS = """
    SELECT 'VIEW', schema_name, view_name FROM duckdb_views() WHERE NOT internal
    UNION ALL (SELECT 'TABLE', schema_name, table_name FROM duckdb_tables() ORDER BY table_oid DESC)
    UNION ALL SELECT 'SEQUENCE', schema_name, sequence_name FROM duckdb_sequences()
    UNION ALL SELECT 'TYPE', schema_name, type_name FROM duckdb_types() WHERE NOT internal
    UNION ALL SELECT DISTINCT if(function_type = 'macro', 'MACRO', 'MACRO TABLE'), schema_name, function_name
        FROM duckdb_functions() WHERE NOT internal
    UNION ALL SELECT 'SCHEMA', schema_name, NULL FROM duckdb_schemas() WHERE NOT internal AND schema_name <> 'main'
"""


class _Isolated(Settings):
    """Settings that a developer's own EINQUERY_ variables do not reach."""

    @classmethod
    def settings_customise_sources(cls, settings_cls, init_settings, **others):
        return (init_settings,)


def settings(**given):
    defaults = {"database": ":memory:", "device": "cpu", "port": 0, "flight_port": 0, "drain_s": 1}
    return _Isolated(**defaults | {"kernel_dir": os.environ.get("EINQUERY_KERNEL_DIR") or None} | given)


def start(**given):
    """A server with these settings. Use it in a `with`, or call `stop`."""
    return Server(settings(**given))


def clear(server):
    """Drop everything that tests have made."""
    with einquery.connect(server.flight_url, progress=False) as db:
        found = zip(*(column.to_pylist() for column in db.sql(_OBJECTS).to_arrow().columns), strict=True)
        for kind, schema, name in found:
            if schema != "_einquery":
                db.sql(f"DROP {kind} IF EXISTS {'.'.join(map(quote, filter(None, (schema, name))))} CASCADE")


def eventually(condition, seconds=10):
    """Wait for something that another thread does."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)


def http_client(server, token=None, **options):
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    options = {"timeout": 120, "trust_env": False, "verify": False} | options
    return httpx.Client(base_url=server.http_url, headers=headers, **options)


def query(http, sql, params=None, **options):
    return http.post("/v1/query", json={"sql": sql, "params": params, "options": options})


def rows(http, sql, params=None, **options):
    response = query(http, sql, params, **options)
    assert response.status_code == 200, response.text
    return response.json()["rows"]


def refusal(response, status):
    """The message of an error response, which must have this status and the documented shape."""
    assert response.status_code == status, response.text
    assert list(response.json()) == ["error"]
    error = response.json()["error"]
    assert sorted(error) == ["code", "message"]
    assert "Traceback" not in error["message"]
    return error["message"]


def is_idle(server):
    return server.service.gate.running == server.service.gate.queued == 0
