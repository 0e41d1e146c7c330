"""Load tables in the background, for a statement that keeps coming but would lose more than it gains by waiting."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from einquery_server.context import Context
from einquery_server.database import Session
from einquery_server.memory import Account, Budget

logger = logging.getLogger(__name__)


class Preloader:
    """Runs one job at a time, in a session of its own. A job that finds it busy is dropped: it will be asked again."""

    def __init__(self, memory: Budget) -> None:
        self._memory = memory
        self._lock = threading.Lock()
        self._running: tuple[threading.Thread, Context] | None = None
        self._closed = False

    def start(self, like: Session, job: Callable[[Session], object]) -> None:
        with self._lock:
            if not self._closed and not (self._running and self._running[0].is_alive()):
                context = Context(read_only=True)
                thread = threading.Thread(target=self._run, args=(like, context, job), name="preload")
                self._running = thread, context
                thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._running:
            thread, context = self._running
            context.cancel()
            thread.join()

    def _run(self, like: Session, context: Context, job: Callable[[Session], object]) -> None:
        try:
            with Account(self._memory, context), Session(like.database, context, like.timezone) as session:
                session.begin()
                job(session)
        except Exception:
            if not self._closed:
                logger.exception("loading in the background failed")
