"""The server's log: a JSON object on each line of standard error, with no credentials."""

import logging
from datetime import UTC, datetime

import orjson

from twotower_core.redaction import redact

_EXTRAS = ("index", "route", "status", "url")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": _printable(record.getMessage()),
            **{key: value for key, value in vars(record).items() if key in _EXTRAS},
        }
        if record.exc_info:
            line["traceback"] = _printable(self.formatException(record.exc_info))
        return orjson.dumps(line).decode()


def _printable(text: str) -> str:
    return redact(text).encode(errors="replace").decode()


CONFIG = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"json": {"()": f"{__name__}.JsonLines"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "json"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        name: {"handlers": ["stderr"], "level": level, "propagate": False}
        for name, level in [("twotower_serving", "INFO"), ("uvicorn", "WARNING")]
    },
}
