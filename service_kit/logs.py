"""Logs on stderr: a stable event name plus fields, readable or as JSON, never with a secret.

structlog takes a tenth of a second to import, so that waits for the first line that is written.
"""

from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

from service_kit.environment import redact, variable
from service_kit.errors import InvalidArgument
from service_kit.masking import mask
from service_kit.stderr import unblocking_stderr

LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40}

_as_json = False
_threshold = LEVELS["warning"]


def configure_logging(*, as_json: bool, level: str = "warning") -> None:
    """Choose the format and the lowest level shown. RUNTALLY_LOG_LEVEL overrides `level`."""
    global _as_json, _threshold
    level = variable("RUNTALLY_LOG_LEVEL").lower() or level
    if level not in LEVELS:
        raise InvalidArgument(f"RUNTALLY_LOG_LEVEL is {level!r}; use one of {', '.join(LEVELS)}")
    _as_json, _threshold = as_json, LEVELS[level]


class Logger:
    def __init__(self, name: str) -> None:
        self._name = name

    def debug(self, event: str, /, **fields: object) -> None:
        self._log("debug", event, fields)

    def info(self, event: str, /, **fields: object) -> None:
        self._log("info", event, fields)

    def warning(self, event: str, /, **fields: object) -> None:
        self._log("warning", event, fields)

    def error(self, event: str, /, **fields: object) -> None:
        self._log("error", event, fields)

    def exception(self, event: str, /, **fields: object) -> None:
        """An error, with the traceback of the exception being handled."""
        self._log("error", event, {"exc_info": True, **fields})

    def _log(self, level: str, event: str, fields: Mapping[str, object]) -> None:
        if LEVELS[level] < _threshold:
            return
        line: Any = {"event": event, "logger": self._name, **fields, "level": level}
        stream = unblocking_stderr()
        colors = not _as_json and stream.isatty() and not variable("NO_COLOR")
        for process in _processors(_as_json, colors):
            line = process(None, level, line)
        stream.write(f"{line}\n")
        stream.flush()


def get_logger(name: str) -> Logger:
    return Logger(name)


def capture_library_logs() -> None:
    """Give the warnings of asyncio, gRPC and other libraries our format and redaction."""
    import logging

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            log = get_logger(record.name)
            write = log.error if record.levelno >= logging.ERROR else log.warning
            write("library_log", message=record.getMessage(), exc_info=record.exc_info)

    logging.basicConfig(handlers=[Forward(logging.WARNING)], force=True)
    logging.captureWarnings(True)


@cache
def _processors(as_json: bool, colors: bool) -> list[Callable[[Any, str, Any], Any]]:
    # Our own chain, so that a program that embeds us keeps its structlog configuration.
    from structlog import dev, processors

    common: list[Any] = [processors.format_exc_info, _redact_fields]
    if as_json:
        return [processors.TimeStamper("iso"), *common, processors.JSONRenderer()]
    # Values are quoted, so that a node's text cannot send control codes to the terminal.
    console = dev.ConsoleRenderer(
        colors=colors, repr_native_str=True, exception_formatter=dev.plain_traceback
    )
    return [processors.TimeStamper("%H:%M:%S", utc=False), *common, console]


def _redact_fields(_logger: object, _level: str, line: MutableMapping[str, Any]) -> object:
    return _redacted(line)


def _redacted(value: object) -> object:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and abs(value) < float("inf"):  # JSON has no NaN or infinity
        return value
    if isinstance(value, Mapping):
        return {str(key): _redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    return redact(mask(str(value)))
