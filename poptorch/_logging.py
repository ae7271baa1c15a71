"""Messages to stderr, at the level that `setLogLevel` or POPTORCH_LOG_LEVEL sets."""

import logging
import os
import sys

# Each level by its name and by its number.
_LEVELS = {
    **dict.fromkeys(("TRACE", "TRACE_ALL", "0"), 1),
    **dict.fromkeys(("DEBUG", "DEBUG_IR", "1"), logging.DEBUG),
    **dict.fromkeys(("INFO", "2"), logging.INFO),
    **dict.fromkeys(("WARN", "3"), logging.WARNING),
    **dict.fromkeys(("ERR", "4"), logging.ERROR),
    **dict.fromkeys(("OFF", "6"), logging.CRITICAL + 1),
}


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, so that redirection works."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"[poptorch] [{record.levelname.lower()}] {record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("poptorch")
logger.addHandler(_StandardError())
logger.propagate = False
_already_said: set[str] = set()


def setLogLevel(level: str | int) -> None:
    """Show messages from `level` up: TRACE, DEBUG, INFO, WARN, ERR or OFF, or 0 to 4 and 6."""
    if str(level).upper() not in _LEVELS:
        raise ValueError(f"{level!r} is not a log level. Use TRACE, DEBUG, INFO, WARN, ERR or OFF, or 0 to 4 or 6.")
    logger.setLevel(_LEVELS[str(level).upper()])


def setPopartLogLevel(level: str | int) -> None:
    """Accepted for compatibility. There is no separate PopART layer to log."""


def warn_once(message: str) -> None:
    if message not in _already_said:
        _already_said.add(message)
        logger.warning(message)


setLogLevel(os.environ.get("POPTORCH_LOG_LEVEL") or "WARN")
