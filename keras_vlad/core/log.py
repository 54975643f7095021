"""Logging to the `keras_vlad` logger, which is never configured at import.

Without a level of its own, the logger acts as if set to `INFO`. Without any handler, messages go to stderr.
"""

import logging
import sys

logger = logging.getLogger("keras_vlad")


class ConsoleHandler(logging.Handler):
    """A stderr handler that, on a terminal, first erases the progress bar's line."""

    def emit(self, record: logging.LogRecord) -> None:
        """Prints the message of `record`."""
        clear_line = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(clear_line + record.getMessage(), file=sys.stderr)


def log_info(message: str) -> None:
    """Logs progress."""
    _log_message(logging.INFO, message)


def log_warning(message: str) -> None:
    """Logs a skipped input or an unreliable result."""
    _log_message(logging.WARNING, message)


def is_level_enabled(level: int) -> bool:
    """Returns whether messages of `level` are logged."""
    return not logger.disabled and level >= (logger.level or logging.INFO) and level > logger.manager.disable


def _log_message(level: int, message: str) -> None:
    if is_level_enabled(level):
        path, line_number, function_name, _ = logger.findCaller(stacklevel=3)
        record = logger.makeRecord(logger.name, level, path, line_number, message, (), None, function_name)
        if logger.hasHandlers():
            logger.handle(record)
        elif logger.filter(record):
            ConsoleHandler().emit(record)
