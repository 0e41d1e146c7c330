"""A log that cannot be replayed to its end: damage is reported and loses no file, and a kill raises no alarm."""

import contextlib
import logging
import random
import subprocess

import duckdb
import pytest

from einquery_server.database.storage.connection import Database
from einquery_server.errors import StartupError
from support.servers import settings

COMMITS = 4


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """The bytes of a database and of its log, and where each commit ends in the log. Commit n fills the table t<n>."""
    path, ends = tmp_path_factory.mktemp("crashed") / "db.duckdb", [0]
    Database(settings(database=str(path))).close()
    log = path.with_suffix(".duckdb.wal")
    with duckdb.connect(path) as plain:
        plain.execute("PRAGMA disable_checkpoint_on_shutdown")
        for n in range(COMMITS):
            plain.execute(f"CREATE TABLE t{n} AS SELECT 'row' AS s FROM range(2)")
            ends.append(log.stat().st_size)
    return path.read_bytes(), log.read_bytes(), ends


@pytest.fixture
def start(crashed, tmp_path_factory, caplog):
    """Opens the database with this log. Returns its folder, its number of tables or the refusal, and the alarms."""

    def start(log=None, folder=None):
        if folder is None:
            folder = tmp_path_factory.mktemp("start")
            (folder / "db.duckdb").write_bytes(crashed[0])
            (folder / "db.duckdb.wal").write_bytes(log)
        caplog.clear()
        try:
            with contextlib.closing(Database(settings(database=str(folder / "db.duckdb")))) as database:
                ((found,),) = (
                    database.cursor().sql("SELECT count(*) FROM duckdb_tables() WHERE schema_name = 'main'").fetchall()
                )
        except StartupError as error:
            found = str(error)
        return folder, found, [record.getMessage() for record in caplog.records if record.levelno > logging.INFO]

    return start


def flipped(log, at, bits=0x40):
    return log[:at] + bytes([log[at] ^ bits]) + log[at + 1 :]


def test_no_damaged_byte_drops_a_commit_in_silence(crashed, start, request):
    file, log, ends = crashed
    lengths = [end + 3 for end in ends[1:-1]] + [end - 18 for end in ends[1:]]  # of a commit's first and last entries
    places = [0, 4, *lengths, *random.Random(0).sample(range(len(log)), 8)]
    outcomes = set()
    for at in range(len(log)) if request.config.getoption("--full") else places:
        damaged, intact = flipped(log, at), sum(end <= at for end in ends[1:])
        folder, found, alarms = start(damaged)
        outcomes.add(type(found))
        if isinstance(found, str):
            assert [(folder / name).read_bytes() for name in ("db.duckdb", "db.duckdb.wal")] == [file, damaged], at
            continue
        if found == COMMITS and not alarms:  # DuckDB ignores some bits of the header
            continue
        (alarm,) = alarms
        (kept,) = folder.glob("db.duckdb.wal.damaged-*")
        assert found == intact, at
        assert f"Dropped at least {COMMITS - intact} commit" in alarm, at
        assert f"with writes to {', '.join(f't{n}' for n in range(intact, COMMITS))}. " in alarm, at
        assert str(kept) in alarm
        assert [(kept / name).read_bytes() for name in ("db.duckdb", "db.duckdb.wal")] == [file, damaged], at
    assert outcomes == {str, int}


def test_a_write_that_was_cut_short_raises_no_alarm(crashed, start, request):
    _, log, ends = crashed
    sizes = [2, 20, ends[1] - 21, ends[2], ends[2] + 5, ends[2] + 17, ends[3] - 30, len(log) - 1, len(log)]
    for size in range(len(log) + 1) if request.config.getoption("--full") else sizes:
        folder, found, alarms = start(log[:size])
        assert (found, alarms) == (sum(end <= size for end in ends[1:]), []), size
        kept = {path.name: path.read_bytes() for path in folder.glob("*.wal*")}
        assert kept == ({} if size in ends else {"db.duckdb.wal.unfinished": log[:size]}), size


def test_damage_is_reported_once_even_if_it_hides_every_commit(crashed, start):
    _, log, ends = crashed
    folder, found, (alarm,) = start(log[: ends[2]].ljust(len(log), b"\0"))
    assert found == 2
    assert "an unknown number of commits" in alarm
    assert start(folder=folder)[1:] == (2, [])


def test_a_refusal_says_how_to_go_on(crashed, start):
    _, log, ends = crashed
    folder, refusal, _ = start(flipped(log, ends[1] + 30))
    assert "at least 3 commits, with writes to t1, t2, t3" in refusal
    subprocess.run(refusal[refusal.index("truncate ") :], shell=True, check=True)
    assert start(folder=folder)[1:] == (1, [])


def test_the_log_of_a_checkpoint_is_kept_and_counted_too(crashed, start, tmp_path):
    file, log, ends = crashed
    files = {"db.duckdb": file, "db.duckdb.wal": flipped(log, ends[3] + 3), "db.duckdb.wal.checkpoint": log[: ends[2]]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    _, found, (alarm,) = start(folder=tmp_path)
    assert found == 3
    assert "at least 3 commits" in alarm
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.damaged-*/*")} == files


def test_nothing_is_dropped_if_it_cannot_be_kept(crashed, start, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("shutil.copy2", full)
    damaged = flipped(crashed[1], 0)
    folder, refusal, _ = start(damaged)
    assert "cannot be kept aside" in refusal
    assert {path.name: path.read_bytes() for path in folder.glob("*.wal*")} == {"db.duckdb.wal": damaged}
