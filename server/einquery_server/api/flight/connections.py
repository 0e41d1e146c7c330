"""Which of the engine's sessions a Flight SQL call runs in.

A call is known by its cookie, which JDBC always keeps, or else by the id of its transaction. A connection has a session
only while it has something to keep in one, since drivers leave many connections idle and do not always close them.
"""

from __future__ import annotations

import secrets
import threading
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from einquery_server.api.admission import Job
from einquery_server.api.flight.calls import Call
from einquery_server.api.flight.sockets import Sockets
from einquery_server.api.service import Service
from einquery_server.context import Context
from einquery_server.database import Session
from einquery_server.database.analysis.signature import outlasts_request
from einquery_server.database.analysis.writes import BEGIN_VERBS
from einquery_server.errors import RequestError
from einquery_server.requests import Options, QueryRequest

COOKIE = "arrow_flight_session_id"

_MOST_KEPT = 1 << 16


@dataclass(eq=False)
class _Connection:
    key: str  # its cookie, and the id of each of its transactions
    read_only: bool
    session: str | None = None
    manual_commit: bool = False  # between BeginTransaction and EndTransaction
    options: dict[str, Any] = field(default_factory=dict)
    calls: int = 0  # those that may be using the session
    lock: threading.Lock = field(default_factory=threading.Lock)


class Connections:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self._run_id = secrets.token_hex(4)  # starts each cookie, to tell those from before a restart
        self._lock = threading.Lock()
        self._by_key: LRUCache[str, _Connection] = LRUCache(_MOST_KEPT)
        self._sockets = Sockets(_MOST_KEPT)

    def offer_cookie(self, call: Call) -> None:
        if call.cookie(COOKIE) is None:
            self._set_cookie(call)

    def driver_connected(self, call: Call) -> None:
        self._sockets.driver_connected(call.peer)

    def options(self, call: Call) -> Options:
        connection = self._find(call, b"")
        return call.options({} if connection is None else connection.options)

    def start(self, call: Call, transaction: bytes, sql: str | None, temporary: bool = False) -> Job:
        """Admit a call that runs `sql`, or uploads a table. A session and a transaction are begun as it needs them."""
        options = None if sql is None else self.options(call)
        connection = self._find(call, transaction, create=True)
        if connection is None and sql is None and (nearby := self._on_same_socket(call)) and nearby.manual_commit:
            connection = nearby
        if connection is None:
            if temporary:
                raise RequestError(
                    "unsupported", "a temporary table needs a transaction, or a driver that keeps cookies"
                )
            return call.start(options)
        job = self._admit(call, connection, options)
        session = self._session(connection)
        if session is not None and (session.in_user_transaction or not connection.manual_commit):
            job.context.session = connection.session
            return job
        statements = () if sql is None else self._engine.parse(sql, job.context)
        if connection.manual_commit or temporary or outlasts_request(statements):
            with connection.lock:
                connection.session = job.context.session = connection.session or self._engine.open_session(job.context)
                session = self._engine.peek_session(job.context)
                begins_itself = bool(statements) and statements[0].verb in BEGIN_VERBS
                if connection.manual_commit and not begins_itself and not (session and session.in_user_transaction):
                    self._run("BEGIN", job)
        return job

    def start_look(self, call: Call, transaction: bytes = b"") -> Job:
        """Admit a call that only reads the catalogue. It sees what its connection has made, and begins nothing."""
        connection = self._find(call, transaction) or self._on_same_socket(call)
        session = None if connection is None else self._peek(connection)
        if connection is None or session is None or session.aborted:
            return call.start(call.options())
        return self._admit(call, connection, call.options())

    def begin_transaction(self, call: Call) -> bytes:
        """The id is the same for each of a connection's transactions, since ADBC reuses prepared statements."""
        connection = self._find(call, b"", create=True)
        if connection is None and ((connection := self._on_same_socket(call)) is None or connection.manual_commit):
            connection = _Connection(secrets.token_hex(16), call.record.read_only)
            with self._lock:
                self._by_key[connection.key] = connection
            self._sockets.used_by(call.peer, connection.key, for_the_first_time=True)
        if connection.manual_commit:
            raise RequestError("transaction_error", "cannot start a transaction within a transaction")
        connection.manual_commit = True
        return connection.key.encode()

    def end_transaction(self, call: Call, transaction: bytes, commit: bool) -> None:
        """A rollback succeeds even if the transaction is gone, which lets a driver go on to its next."""
        try:
            connection = self._find(call, transaction or b"none")
            assert connection is not None
            job = self._admit(call, connection, None)
            if (session := self._session(connection)) is not None and session.in_user_transaction:
                self._run("COMMIT" if commit else "ROLLBACK", job)
        except RequestError as error:
            if commit or error.code != "unknown_session":
                raise
            if (connection := self._get(transaction.decode(errors="replace"), call)) is None:
                return
            connection.session = None
        connection.manual_commit = False

    def set_options(self, call: Call, options: dict[str, Any]) -> None:
        """None unsets an option."""
        if (connection := self._find(call, b"", create=True)) is None:
            raise RequestError("unsupported", "session options need a driver that keeps cookies; use headers instead")
        merged = {name: value for name, value in (connection.options | options).items() if value is not None}
        Options.model_validate(merged)
        connection.options = merged

    def close(self, call: Call) -> None:
        connection = self._get(call.cookie(COOKIE) or "", call) or self._on_same_socket(call)
        if connection is not None:
            with self._lock:
                self._by_key.pop(connection.key, None)
            self._sockets.closed(call.peer)
            with connection.lock:
                self._end_session(connection)

    def _find(self, call: Call, transaction: bytes, create: bool = False) -> _Connection | None:
        """With `create`, None means that the call has neither a cookie nor a transaction."""
        cookie = call.cookie(COOKIE)
        if cookie is not None and not cookie.startswith(self._run_id):
            self._set_cookie(call)
            raise _lost("the server has restarted since this connection's last call")
        if transaction:
            connection = self._get(transaction.decode(errors="replace"), call)
            if connection is None or not (connection.manual_commit or connection.key == cookie):
                raise _lost("the transaction of this call has ended; roll back, and prepare the statement again")
            if cookie is None:
                self._sockets.used_by(call.peer, connection.key)
            return connection
        if cookie is not None and create:
            with self._lock:
                self._by_key.setdefault(cookie, _Connection(cookie, call.record.read_only))
        return None if cookie is None else self._get(cookie, call)

    def _get(self, key: str, call: Call) -> _Connection | None:
        with self._lock:
            connection = self._by_key.get(key)
        return connection if connection is not None and connection.read_only == call.record.read_only else None

    def _on_same_socket(self, call: Call) -> _Connection | None:
        known = call.is_adbc and call.cookie(COOKIE) is None
        return self._get(self._sockets.owner(call.peer) or "", call) if known else None

    def _admit(self, call: Call, connection: _Connection, options: Options | None) -> Job:
        with connection.lock:
            connection.calls += 1
            call.record.session = connection.session
        call.on_completion = lambda: self._leave(connection)
        return call.start(options)

    def _leave(self, connection: _Connection) -> None:
        with connection.lock:
            connection.calls -= 1
            if not connection.calls and (session := self._peek(connection)) is not None and session.is_blank:
                self._end_session(connection)

    def _peek(self, connection: _Connection) -> Session | None:
        return self._engine.peek_session(Context(read_only=connection.read_only, session=connection.session))

    def _session(self, connection: _Connection) -> Session | None:
        """Raises if the session has timed out: once, or in a driver's transaction until that is rolled back."""
        session = self._peek(connection)
        if session is None and connection.session is not None:
            if not connection.manual_commit:
                connection.session = None
            idle_s = self._service.settings.session_timeout_s
            raise _lost(f"this connection was idle for {idle_s:g} s (--session-timeout-s), and its session has ended")
        return session

    def _end_session(self, connection: _Connection) -> None:
        if self._peek(connection) is not None:
            self._service.end_session(connection.session, connection.read_only)
        connection.session = None

    def _run(self, sql: str, job: Job) -> None:
        self._engine.query(QueryRequest(sql=sql), job.context).close()

    def _set_cookie(self, call: Call) -> None:
        call.context.add_header("set-cookie", f"{COOKIE}={self._run_id}{secrets.token_hex(16)}")


def _lost(why: str) -> RequestError:
    message = f"{why}. Nothing ran. The connection's temporary tables and uncommitted changes may be gone"
    return RequestError("unknown_session", message, 404)
