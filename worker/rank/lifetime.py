"""How a rank ends: what it closes at once on a failure, and what only after its loop has ended."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack

from kvmesh.worker.engine.watchdog import StepHung
from kvmesh.worker.rank.control import RankLost

log = logging.getLogger("kvmesh.rank")


class Lifetime:
    def __init__(self) -> None:
        self.links = ExitStack()  # closed at once, so that everyone else knows
        self.resources = ExitStack()  # closed once the loop has ended
        self.failure: BaseException | None = None
        self.halted = False
        self.ending = False  # the group stops on purpose
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def run(self, loop: Callable[[], None]) -> None:
        """Start the rank's loop on its own thread. An error in it fails the rank."""

        def guarded() -> None:
            try:
                loop()
            except Exception as error:
                self.fail(error)

        self._thread = threading.Thread(target=guarded, name="kvmesh-steps", daemon=True)
        self._thread.start()

    def fail(self, error: BaseException) -> None:
        if not (self.halted or self.ending):
            self.failure = error
            log.error(
                "%s", error, exc_info=None if isinstance(error, RankLost | StepHung) else error
            )
            self._halt()

    def stop(self, timeout: float) -> None:
        self._halt()
        if self._thread is not None:
            self._thread.join(timeout if self.failure is None else 1.0)
        # A loop that is stuck in a collective still uses them; the process's end frees them then.
        if self._thread is None or not self._thread.is_alive():
            self.resources.close()

    def _halt(self) -> None:
        with self._lock:
            halted, self.halted = self.halted, True
        if not halted:
            self.links.close()
