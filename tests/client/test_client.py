"""Connecting, failing, cancelling, and what a person sees."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import einquery
from einquery import progress, transport
from support.servers import ENDLESS, eventually, is_idle

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"


@pytest.fixture(scope="module", autouse=True)
def tables(db):
    db.upload("a", np.ones((30, 2)), dims=("i", "k"))
    db.upload("b", np.ones((2, 3)), dims=("k", "j"))


def test_either_address_will_do_and_a_result_outlives_its_connection(server):
    for url in (server.flight_url, server.http_url, server.flight_url.removeprefix("grpc://")):
        with einquery.connect(url) as db:
            result = db.sql(PRODUCT, route="always")
        assert result.to_numpy().sum() == 180
        with pytest.raises(einquery.Error, match="closed"):
            db.tables()


def test_no_server_and_a_bad_address_are_errors(server):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{bound.getsockname()[1]}"
        for url in (f"grpc://{closed}", f"http://{closed}", server.http_url.replace("http", "grpc")):
            with pytest.raises(einquery.Error, match="cannot reach") as raised:
                einquery.connect(url)
            assert raised.value.code == "unreachable"
    for url in ("ftp://127.0.0.1", "grpc://127.0.0.1:port", ""):
        with pytest.raises(einquery.Error):
            einquery.connect(url)


def test_every_failure_is_an_error_that_names_its_cause(db):
    for call, named in [
        (lambda: db.sql("SELEC 1"), "SELEC"),
        (lambda: db.sql("SELECT 1", route="fast"), "route"),
        (lambda: db.sql("SELECT 1", rout="never"), "rout"),
        (lambda: db.sql("SELECT ?", [object()]), "object"),
        (lambda: db.sql(None), "sql"),
        (lambda: db.sql("SELECT '\ud800'"), "JSON"),
        (lambda: db.sql("SELECT if(range = 3_000_000, error('late'), 1) FROM range(4_000_000)"), "late"),
        (lambda: db.einsum("ik,kj->ij", "a", np.ones((3, 3))), "k"),
        (lambda: db.einsum("i", object()), "operand"),
        (lambda: db.describe("nowhere"), "nowhere"),
        (lambda: db.drop("nowhere"), "nowhere"),
    ]:
        with pytest.raises(einquery.Error, match=named) as raised:
            call()
        assert "gRPC" not in str(raised.value)


def test_threads_can_share_a_client(db):
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: int(db.sql("SELECT ?", [n]).to_numpy()), range(32))
    assert list(answers) == list(range(32))


def test_explain_takes_sql_or_an_equation(db):
    for plan in (db.explain(PRODUCT, route="always"), db.explain("ik,kj->ij", "a", np.ones((2, 3)))):
        assert "contract" in [step["op"] for step in plan["steps"]]
        assert "contract" in str(plan)
    assert db.explain("SELECT ? AS n", [1])["columns"] == [{"name": "n", "type": "INTEGER"}]


def interrupt_once_running(server):
    def press():
        eventually(lambda: server.service.gate.running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press).start()


@pytest.fixture
def ctrl_c():
    """A test run in the background starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_cancels_the_work_on_the_server(db, server, ctrl_c):
    batch = pa.record_batch({"n": [1]})
    endless_rows = pa.RecordBatchReader.from_batches(batch.schema, iter(lambda: batch, None))
    for call in (lambda: db.sql(f"CREATE TABLE never AS {ENDLESS}"), lambda: db.upload("never", endless_rows)):
        with pytest.raises(KeyboardInterrupt):
            interrupt_once_running(server)
            call()
        eventually(lambda: is_idle(server))
    assert [table["name"] for table in db.tables()] == ["a", "b"]


def test_long_calls_show_progress_and_short_ones_do_not(server, monkeypatch, capsys):
    seen = []

    def batches():
        yield pa.record_batch({"n": np.arange(2000)})
        eventually(lambda: seen.append(capsys.readouterr().err) or "2.00k rows" in "".join(seen))

    with einquery.connect(server.flight_url, progress=True) as db:
        db.sql("SELECT 1")
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(progress, "DELAY_S", 0)
        monkeypatch.setattr(transport, "TICK_S", 0.02)
        db.upload("shown", pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches()))
        with pytest.raises(einquery.Error, match="timed out"):
            db.sql(ENDLESS, timeout_s=0.5)
        db.drop("shown")
    assert "query:   0%" in capsys.readouterr().err


def test_a_result_prints_as_a_table(db):
    text = str(db.sql("SELECT * FROM (VALUES (1, '日本', 1.5::DOUBLE), (100, NULL, 'nan')) t(n, word, x)"))
    assert text.splitlines()[:4] == ["  n  word    x", "---  ----  ---", "  1  日本  1.5", "100  NULL  nan"]
    assert text.splitlines()[4].startswith("2 rows (")
    long = str(db.sql(PRODUCT, route="always")).splitlines()
    assert len(long) == 23
    assert long[-1].startswith("90 rows, the first 20 shown") and long[-1].endswith("ms on cpu)")
    assert str(db.sql("CHECKPOINT")).splitlines()[-1].startswith(("done", "0 rows"))


def test_data_is_never_markup_or_a_terminal_escape(db):
    db.sql("""CREATE TABLE "<b>" AS SELECT '<script>' || chr(27) || '[2J' AS "<i>" """)
    for shown in (db.sql('FROM "<b>"'), db.describe("<b>"), db.tables(), db.explain('FROM "<b>"')):
        assert "&lt;i&gt;" in shown._repr_html_()
        assert not any(tag in shown._repr_html_() for tag in ("<script>", "<b>", "<i>"))
        assert "\x1b" not in str(shown)
    db.drop("<b>")


def test_a_description_prints_its_axes(db):
    lines = str(db.describe("a")).splitlines()
    assert lines[0] == "a: 60 rows"
    assert lines[3].split()[:2] == ["i", "BIGINT"] and "30" in lines[3]
    assert any(line.startswith("layout: ") for line in lines)
