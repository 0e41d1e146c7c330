"""The sessions that clients have opened: lent to one request at a time, and ended when they are left idle."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from einquery_server.context import Context
from einquery_server.database import Session
from einquery_server.engine.streams import SessionStream
from einquery_server.errors import RequestError
from einquery_server.settings import Settings

logger = logging.getLogger(__name__)

_POLL_S = 0.05


@dataclass(eq=False)
class _Slot:
    session: Session
    read_only: bool  # which of the two tokens opened it
    turn: threading.Lock = field(default_factory=threading.Lock)  # held by whoever is using the session
    idle_since: float = field(default_factory=time.monotonic)
    stream: SessionStream | None = None  # of the request that has the turn
    ended: bool = False


class Sessions:
    def __init__(self, settings: Settings, connect: Callable[[Context], Session]) -> None:
        self._settings, self._connect = settings, connect
        self._slots: dict[str, _Slot] = {}
        self._lent: dict[Session, _Slot] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._reaper: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._slots)

    def open(self, context: Context) -> str:
        with self._lock:
            if len(self._slots) >= (most := self._settings.max_sessions):
                message = f"{most:,} sessions are open (--max-sessions); end one, or wait until an idle one ends"
                raise RequestError("too_many_sessions", message, 429)
            session = self._connect(context)
            session.lock_timeout_s = self._settings.lock_timeout_s
            session.end_request()
            session_id = secrets.token_hex(16)
            self._slots[session_id] = _Slot(session, context.read_only)
            if self._reaper is None:
                self._reaper = threading.Thread(target=self._reap, name="einquery-sessions", daemon=True)
                self._reaper.start()
        return session_id

    def peek(self, context: Context) -> Session | None:
        """The request's session, to look at but not to use. None if it names none, or one that has ended."""
        slot = self._slots.get(context.session or "")
        return slot.session if slot is not None and slot.read_only == context.read_only else None

    def end(self, context: Context) -> None:
        """Cancels the request that the session is serving, if there is one, and waits for that to let go."""
        slot = self._find(context)
        if not slot.turn.acquire(blocking=False):
            slot.ended = True
            slot.session.context.cancel()
            self._take_turn(slot, context)
        self._close(slot)

    def lend(self, context: Context, timezone: str) -> Session:
        """Waits for the session's earlier requests. Pass what it returns to `give_back`."""
        slot = self._find(context)
        self._take_turn(slot, context)
        if slot.ended:
            slot.turn.release()
            raise self._unknown()
        self._lent[slot.session] = slot
        try:
            slot.session.start_request(context, timezone)
        except BaseException:
            self.give_back(slot.session, failed=False)
            raise
        return slot.session

    def streaming(self, session: Session, stream: SessionStream) -> None:
        """Later requests need not wait for this stream's reader, who may be waiting for them."""
        self._lent[session].stream = stream

    def give_back(self, session: Session, failed: bool) -> None:
        slot = self._lent.pop(session)
        slot.stream = None
        try:
            session.end_request(failed)
        except Exception:
            logger.exception("a session could not be made ready for its next request, and is ended")
            self._close(slot)
        else:
            slot.idle_since = time.monotonic()
            slot.turn.release()

    def close(self) -> None:
        self._stopped.set()
        if self._reaper is not None:
            self._reaper.join()
        for slot in self._all():
            if slot.turn.acquire(blocking=False):
                self._close(slot)

    def _find(self, context: Context) -> _Slot:
        slot = self._slots.get(context.session or "")
        if slot is None or slot.ended or slot.read_only != context.read_only:
            raise self._unknown()
        return slot

    def _unknown(self) -> RequestError:
        message = (
            f"there is no such session: it was ended, it was idle for {self._settings.session_timeout_s:g} s "
            "(--session-timeout-s), the server has restarted, or another token opened it. When a session ends, its "
            "temporary tables go and its open transaction is rolled back"
        )
        return RequestError("unknown_session", message, 404)

    def _take_turn(self, slot: _Slot, context: Context) -> None:
        wait_s = _POLL_S
        while not slot.turn.acquire(timeout=wait_s):
            context.check()
            if (stream := slot.stream) is not None:
                stream.spill_batch()
            wait_s = _POLL_S if stream is None else 0

    def _close(self, slot: _Slot) -> None:
        """The caller has the slot's turn, and gives it up."""
        slot.ended = True
        try:
            slot.session.close()
        finally:
            with self._lock:
                self._slots = {key: other for key, other in self._slots.items() if other is not slot}
            slot.turn.release()

    def _all(self) -> list[_Slot]:
        with self._lock:
            return list(self._slots.values())

    def _reap(self) -> None:
        while not self._stopped.wait(_POLL_S):
            for slot in self._all():
                try:
                    if slot.turn.acquire(blocking=False):
                        self._enforce_limits(slot)
                except Exception:
                    logger.exception("could not end an idle session")

    def _enforce_limits(self, slot: _Slot) -> None:
        """The caller has the slot's turn, and gives it up."""
        settings, session, idle_s = self._settings, slot.session, time.monotonic() - slot.idle_since
        if slot.ended or idle_s > settings.session_timeout_s:
            return self._close(slot)
        try:
            if idle_s > settings.lock_timeout_s and session.is_in_the_way():
                session.abort(
                    f"it was idle for {settings.lock_timeout_s:g} s (--lock-timeout-s), and kept a writer or a "
                    "checkpoint waiting"
                )
            elif session.snapshot_age_s > settings.session_timeout_s and session.is_in_the_way():
                session.abort(
                    f"it was open for {settings.session_timeout_s:g} s (--session-timeout-s), and kept a writer or a "
                    "checkpoint waiting"
                )
        finally:
            slot.turn.release()
