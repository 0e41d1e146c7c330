"""`einquery backup` replaces its file by a whole, checked copy, or leaves it alone."""

import contextlib
import re
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import duckdb
import pytest

import einquery
from einquery_server.cli import main
from einquery_server.cli.launch import local_server
from support.servers import http_client, start

LAST_GOOD = b"the last good backup"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    database = str(tmp_path_factory.mktemp("live") / "live.duckdb")
    with start(database=database, token="sesame", read_token="reader") as server:
        with einquery.connect(server.flight_url, "sesame") as db:
            db.sql("CREATE TABLE t AS SELECT hash(range) AS h, [h::VARCHAR] AS l FROM range(100000)")
        yield server


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("EINQUERY_TOKEN", raising=False)
    (tmp_path / "backup.duckdb").write_bytes(LAST_GOOD)
    return tmp_path / "backup.duckdb"


def rows(file):
    with duckdb.connect(file, read_only=True) as plain:
        return plain.sql("SELECT count(*) FROM t").fetchall()[0][0]


def refusal(capsys, file, *flags):
    assert main(["backup", str(file), *flags]) == 1
    assert {path.name: path.read_bytes() for path in file.parent.iterdir()} == {file.name: LAST_GOOD}
    return capsys.readouterr().err


@contextlib.contextmanager
def answering(response):
    """The address of a stand-in server that sends these bytes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as peer:
                peer.recv(1 << 16)
                peer.sendall(response)

        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.join()


@pytest.mark.parametrize("address", ["http_url", "flight_url"])
def test_it_saves_a_copy_through_either_address(guarded, file, address, monkeypatch, capsys):
    monkeypatch.setenv("EINQUERY_URL", getattr(guarded, address))
    monkeypatch.setenv("EINQUERY_TOKEN", "sesame")
    file.chmod(0o640)
    (link := file.with_name("latest")).symlink_to(file)
    assert main(["backup", str(link)]) == 0
    assert "Saved 100,000 rows of 1 table" in capsys.readouterr().out
    assert (rows(file), file.stat().st_mode & 0o777, link.is_symlink()) == (100_000, 0o640, True)
    assert set(file.parent.iterdir()) == {file, link}


@pytest.mark.parametrize("address", ["http_url", "flight_url"])
def test_it_works_over_tls(authority, tmp_path, address):
    with start(tls_cert=authority / "cert.pem", tls_key=authority / "key.pem") as server:
        command = ["backup", str(tmp_path / "new.duckdb"), "--url", getattr(server, address)]
        assert main(command) == 1
        assert main([*command, "--tls-ca", str(authority / "ca.pem")]) == 0
    assert (tmp_path / "new.duckdb").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "token"), (["--token", "reader"], "read"), (["--token", "sesame\n"], "printable")]
)
def test_a_refused_request_leaves_the_last_backup(guarded, file, flags, cause, capsys):
    error = refusal(capsys, file, "--url", guarded.http_url, *flags)
    assert cause in error.partition("unchanged:")[2]
    assert "sesame" not in error


def test_a_bad_copy_leaves_the_last_backup(guarded, file, capsys):
    with http_client(guarded, "sesame") as http:
        whole = http.get("/v1/backup").content

    def served(body, length=None, status="200 OK"):
        head = f"HTTP/1.1 {status}\r\n" + ("" if length is None else f"Content-Length: {length}\r\n")
        with answering(f"{head}\r\n".encode() + body) as url:
            return refusal(capsys, file, "--url", url)

    assert "1,000 bytes before the end" in served(whole[:-1000], len(whole))
    assert "502 Bad Gateway" in served(b"<html>", status="502 Bad Gateway")
    for body in (b"", b"<html>Sign in</html>", whole[:-1000]):
        assert "failed its check" in served(body)
    for at in range(100_000, len(whole), 1 << 18):  # once in each block
        assert "failed its check" in served(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], len(whole))


def test_it_does_not_replace_a_database_in_use_or_a_folder(tmp_path, capsys):
    live = tmp_path / "live.duckdb"
    with local_server("--device", "cpu", database=str(live)) as server, einquery.connect(server.flight_url) as db:

        def refused(file):
            assert main(["backup", str(file), "--url", server.http_url]) == 1
            return capsys.readouterr().err

        db.sql("CHECKPOINT")
        assert "another program has open" in refused(live)
        db.sql("CREATE TABLE t AS SELECT 1")
        assert "in use" in refused(live)
        assert "not a plain file" in refused(tmp_path)
        assert "there is no folder" in refused(tmp_path / "absent" / "backup.duckdb")
    assert rows(live) == 1


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("token", ["sesame", "wrong"])
def test_the_documented_curl_command_sends_the_token_and_spares_the_last_backup(guarded, file, token, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "backup.md").read_text()
    command = re.search(r"```sh\n(curl .*?)```", page, re.DOTALL)[1].replace("http://127.0.0.1:8000", guarded.http_url)
    monkeypatch.setenv("EINQUERY_TOKEN", token)
    monkeypatch.setenv("no_proxy", "*")
    failed = subprocess.run(command, shell=True, cwd=file.parent, capture_output=True).returncode
    if token == "sesame":
        assert (failed, rows(file)) == (0, 100_000)
    else:
        assert failed
        assert file.read_bytes() == LAST_GOOD
