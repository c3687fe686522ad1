"""Log lines of gateways and ranks, as text or JSON, on standard error.

A line carries the id of the request being handled, and whatever was passed in `extra`. Callers
never pass prompts, outputs or keys.
"""

import json
import logging
import re
import sys
from contextvars import ContextVar
from datetime import datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from time import monotonic

from kvmesh.cluster.config.group import GroupSettings

current_request: ContextVar[str | None] = ContextVar("current_request", default=None)

# How a line begins in either format.
LOG_LINE = r'^(\{"time"|\d{4}-\d\d-\d\d\S* ?\S* +[A-Z]+ +kvmesh)'

_FILE_BYTES = 2**27
_OLDER_FILES = 4
_SELDOM_SECONDS = 600.0
_STANDARD_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def configure_logging(config: GroupSettings, file: Path | None = None) -> None:
    """Call once in each process that kvmesh owns. Other libraries' loggers are left alone.

    The lines go to `file` too, of which a few older parts are kept.
    """
    # A Serve replica's `sys.stderr` may be a wrapper that files each line in Serve's own log.
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.__stderr__)]
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(_LogFile(file, "a", _FILE_BYTES, _OLDER_FILES, "utf-8"))
    for handler in handlers:
        handler.setFormatter(JsonFormatter() if config.log_format == "json" else TextFormatter())
    logger = logging.getLogger("kvmesh")
    logger.handlers = handlers
    logger.propagate = False
    logger.setLevel(config.log_level.upper())


class Seldom:
    """For a fault that lasts, and would be met again with each block or request."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._said_at: dict[tuple[str, str], float] = {}

    def warning(self, message: str, *args: object, kind: str = "") -> None:
        """Unless it gave this `message` and `kind` in the last ten minutes, with any `args`."""
        now = monotonic()
        self._said_at = {k: at for k, at in self._said_at.items() if now - at <= _SELDOM_SECONDS}
        if (message, kind) not in self._said_at:
            self._said_at = self._said_at | {(message, kind): now}  # other threads may be reading
            self._log.warning(message, *args)


class _LogFile(RotatingFileHandler):
    _failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        """Or a full disk would add a traceback to every line on standard error."""
        if not self._failed:
            self._failed = True
            logging.getLogger("kvmesh").warning(
                "%s cannot be written, and will lack lines: %s", self.baseFilename, sys.exception()
            )


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        words = [time, record.levelname, record.name, one_line(record.getMessage())]
        words += [f"{name}={_one_word(str(value))}" for name, value in _fields(record).items()]
        line = " ".join(words)
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone()
        entry = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields = {"request_id": current_request.get(), **vars(record)}
    return {
        name: value
        for name, value in fields.items()
        if name not in _STANDARD_FIELDS and not name.startswith("_") and value is not None
    }


def _one_word(text: str) -> str:
    """So that a value from outside cannot forge a field."""
    return json.dumps(text) if re.search(r'[ ="]', text) else one_line(text)


def one_line(text: str) -> str:
    """So that a path or an error from outside can neither forge a line nor drive the terminal."""
    return text if text.isprintable() else text.encode("unicode_escape").decode("ascii")
