"""Seeded bad input gives no 5xx, crash or hang. `make fuzz` runs thirty times as much."""

import copy
import gc
import io
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from pyarrow import flight

from einquery import wire
from einquery.dense import Cells, Dense, Labels
from einquery_server.api.flight import messages
from support.servers import ARROW, eventually, http_client, is_idle, rows, start
from support.uploads import exchange, ipc, npy

TABLE = pa.table({"i": np.arange(40), "s": [str(n) for n in range(40)], "v": np.arange(40.0)})
ODD = [None, True, -1, 0, 1, 2, 3, 2**31, 2**63, 10**30, 0.5, "", "float64", "bool", "object", [], [0], [[1]], {}]


@pytest.fixture(scope="module")
def server():
    with start(timeout_s=20, max_dense_bytes="16MiB", max_upload_bytes="16MiB") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with flight.connect(server.flight_url) as connected:
        yield connected


@pytest.fixture
def scale(request):
    return 30 if request.config.getoption("--full") else 1


@pytest.fixture(autouse=True)
def no_internal_errors(server, caplog):
    yield
    eventually(lambda: is_idle(server))
    assert not [
        record.exc_info or record.message for record in caplog.get_records("call") if record.levelname == "ERROR"
    ]
    with http_client(server) as http:
        assert rows(http, "SELECT 1") == [[1]]


def refused_or_done(call):
    """True if the call went through."""
    try:
        call()
    except flight.FlightServerError as error:
        assert b'"status":4' in error.extra_info, str(error)
        return False
    except (pa.ArrowInvalid, pa.ArrowKeyError, pa.ArrowNotImplementedError) as error:  # Flight SQL's refusals
        assert re.search(r"Python exception: (InvalidArgument|NotFound|Unimplemented)", str(error))
        return False
    return True


def test_schemathesis(server, http, scale, tmp_path):
    schemathesis = pytest.importorskip("schemathesis")
    import hypothesis
    from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

    hypothesis.configuration.set_hypothesis_home_dir(tmp_path)
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    checks = [schemathesis.checks.not_a_server_error, response_schema_conformance, content_type_conformance]
    modes = list(schemathesis.GenerationMode)[: 1 if scale == 1 else 2]  # making invalid requests is slow
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) >= 12
    for operation in operations:

        @hypothesis.seed(0)
        @hypothesis.settings(
            max_examples=8 * scale, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
        )
        @hypothesis.given(hypothesis.strategies.one_of(*(operation.as_strategy(mode) for mode in modes)))
        def check(case):
            case.call_and_validate(base_url=server.http_url, checks=checks, timeout=60, proxies={"no_proxy": "*"})

        check()


def test_random_equations(http, db, scale):
    db.upload("t", np.ones((2, 3)), mode="replace")
    chance, answered = random.Random(0), 0
    pieces = [*"iijjkI", "...", "..", " ", "é", "0", "-", ">", "(", "\0", "v"]

    def term():
        return "".join(chance.choices(pieces[: chance.choice([7, 7, len(pieces)])], k=chance.randint(0, 3)))

    def operand():
        shape = [chance.choice([0, 1, 2, 2, 3]) for _ in range(chance.randint(0, 3))]
        if chance.random() < 0.8:
            return {"array": np.ones(shape).tolist(), "dtype": chance.choice([None, None, "float16", "int8"])}
        named = {"table": "t", "dims": chance.choice([None, [], ["j", "i"], ["i", "i"], ["v"]]), "value": "v"}
        return chance.choice(["t", "none", "", named, {"array": chance.choice(ODD), "dtype": str(chance.choice(ODD))}])

    for _ in range(150 * scale):
        count = chance.randint(1, 3)
        equation = ",".join(term() for _ in range(count)) + chance.choice(["", "", "->" + term()])
        body = {"equation": equation, "operands": [operand() for _ in range(count + (chance.random() < 0.05))]}
        if chance.random() < 0.2:
            body |= {"alpha": chance.choice([2, 0.5, 10**30, 10**400]), "beta": chance.choice([0, 1]), "into": "out"}
        response = http.post(chance.choice(["/v1/einsum", "/v1/explain"]), json=body)
        assert response.status_code < 500, body
        answered += response.status_code == 200
    assert answered


def mutated(value, chance):
    """A copy with one part, at any depth, replaced or removed."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.1:
        return copy.deepcopy(chance.choice(ODD))
    changed, key = copy.copy(value), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del changed[key]
    else:
        changed[key] = mutated(value[key], chance)
    return changed


def damaged(data, chance):
    changed = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        changed[chance.randrange(len(changed))] = chance.choice([0, 1, 127, 255, chance.randrange(256)])
    return bytes(changed)


def test_random_dense_form_metadata(client, scale):
    mask = np.array([[True, False, True], [True, True, False]])
    columns = (Labels(0, pa.array(["a", "b"])), Labels(1, pa.array([0, 1, 2]), True), Cells(np.ones((2, 3)), mask))
    schema = pa.schema({"i": pa.string(), "j": pa.int64(), "v": pa.float64()})
    manifest, segments = wire.pack(Dense(schema, (2, 3), columns, mask[::-1]))
    chance, outcomes = random.Random(0), set()
    for _ in range(120 * scale):
        sent, told = list(segments), manifest
        if chance.random() < 0.3:
            at = chance.randrange(len(sent))
            sent[at] = np.frombuffer(damaged(sent[at], chance), np.uint8)
        else:
            told = mutated(manifest, chance)
        upload = {"op": "upload", "name": "d", "mode": "replace", "tables": [{"dense": told}]}
        einsum = {"op": "einsum", "request": {"equation": "ij", "operands": [{"array": 0}]}, "arrays": [told]}
        command = chance.choice([upload, einsum])
        command = mutated(command, chance) if chance.random() < 0.2 else command
        if isinstance(command, dict):
            outcomes.add(refused_or_done(lambda: exchange(client, sent, **command)))  # noqa: B023
    assert outcomes == {True, False}


def files():
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(TABLE, parquet)
    halves = pa.Table.from_batches(TABLE.to_batches(20))
    yield ipc(halves), ARROW
    yield ipc(halves, compression="lz4"), ARROW
    yield ipc(halves, pa.ipc.new_file), "application/vnd.apache.arrow.file"
    yield parquet.getvalue(), "application/vnd.apache.parquet"
    yield npy(np.ones((3, 2))), "application/x-npy"


def test_a_truncated_upload_is_always_refused(http, client, db, scale):
    db.sql("CREATE OR REPLACE TABLE old AS SELECT 7")
    chance = random.Random(0)
    for data, content_type in files():
        for length in {len(data) - 1, len(data) - 8, *chance.sample(range(len(data)), min(len(data), 12 * scale))}:
            response = http.put(
                "/v1/tables/old?mode=replace", content=data[:length], headers={"Content-Type": content_type}
            )
            assert response.status_code == 400, (content_type, length)
            if content_type == ARROW:
                sent, command = [np.frombuffer(data[:length], np.uint8)], {"name": "old", "mode": "replace"}
                assert not refused_or_done(lambda: exchange(client, sent, op="upload", tables=[{}], **command))  # noqa: B023
    assert rows(http, "FROM old") == [[7]]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_damaged_files(http, scale):
    chance = random.Random(0)
    for data, content_type in [*files(), (b"a,b\n1,2.5\n3,x\n", "text/csv")]:
        for _ in range(15 * scale):
            body = damaged(data, chance)
            response = http.put("/v1/tables/hurt?mode=replace", content=body, headers={"Content-Type": content_type})
            assert response.status_code < 500, body
        gc.collect()  # what a failed upload leaves behind must be safe to free


def test_damaged_flight_sql_commands(client, scale):
    chance = random.Random(0)
    (reply,) = client.do_action(("CreatePreparedStatement", messages.pack("CommandStatementQuery", query="SELECT 1")))
    handle = messages.unpack(reply.body.to_pybytes())[1].prepared_statement_handle
    commands = [
        messages.pack("CommandPreparedStatementQuery", prepared_statement_handle=handle),
        messages.pack("CommandGetTables", table_name_filter_pattern="%\\_x", table_types=["VIEW"], include_schema=True),
        messages.pack("CommandGetSqlInfo", info=[0, 1, 99999]),
        messages.pack("CommandStatementQuery", query="SELECT 'some text'"),
    ]
    outcomes = set()
    for command in commands * 25 * scale:
        head = 30 + len(messages.PACKAGE)
        ticket = flight.Ticket(command[:head] + damaged(command[head:], chance))
        outcomes.add(refused_or_done(lambda: client.do_get(ticket).read_all()))  # noqa: B023
    assert outcomes == {True, False}
