"""PopART's loggers, as children of Python's logger `popart`."""

import logging

from popart._errors import popart_exception

_LEVELS = {
    "TRACE": 5,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "ERROR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}


class Logger:
    def __init__(self, name: str = "all") -> None:
        self._logger = logging.getLogger("popart" if name == "all" else f"popart.{name}")
        self.debug, self.info, self.warn = self._logger.debug, self._logger.info, self._logger.warning
        self.error, self.critical = self._logger.error, self._logger.critical

    def setLevel(self, level: str) -> None:
        if level.upper() not in _LEVELS:
            raise popart_exception(f"{level!r} is not a log level. Choose from {', '.join(_LEVELS)}.")
        self._logger.setLevel(_LEVELS[level.upper()])


def getLogger(name: str = "all") -> Logger:
    return Logger(name)
