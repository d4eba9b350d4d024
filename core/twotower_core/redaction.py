"""Taking passwords and tokens out of text that leaves the process: errors, logs and paths.

A credential is known by its place in a URL, or by its value. Libraries also quote a password on
its own, decoded or in pieces, so the values in the settings and the environment are looked for too.
"""

import logging
import os
import re
import traceback
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

_MASK = "***"
_SECRET_NAME = "(?:password|passwd|pwd|secret|token|signature|api_?key|access_key)"
_VARIABLE = re.compile("(?:AWS|MLFLOW|RAY|TWOTOWER)_")

# The first form is a password with a bare `/`, which a port and a path must not be taken for.
_USERINFO = re.compile(r"(?<=://)(?:[^\s/:@\[]*:(?!\d+/)[^\s@]{0,256}@(?:[^\s/]*@)?|[^\s/]*@)")
_USERINFO_WITHOUT_SCHEME = re.compile(r"(?<![\w.%-])[\w.%-]*:[^\s/]{1,256}@(?=[\w.-]+:\d)")
_QUERY = re.compile(r"""(://[^\s?]{0,2048})\?[\w.-]+=[^\s'"`]*""")
_PARAMETER = re.compile(rf"""(?i)({_SECRET_NAME}=|\bBearer )([^\s&;'"`]+)""")

_remembered: set[str] = set()


def without_credentials(url: str) -> str:
    """A URL without its user, password and query. Any other path is returned as it is."""
    return _QUERY.sub(r"\1", _USERINFO.sub("", url))


def redact(text: str) -> str:
    """The text without the credentials that are in its URLs, or that this process was given."""
    addresses = _addresses()
    for userinfo in map(_userinfo, addresses):
        if ":" in userinfo:  # Whole, since a password may hold anything, even a space.
            text = text.replace(f"{userinfo}@", "")
    text = _USERINFO_WITHOUT_SCHEME.sub("", without_credentials(text))
    text = _PARAMETER.sub(rf"\1{_MASK}", text)
    secrets = {secret for address in addresses for secret in _secrets_in(address)}
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _MASK, text)
    return text


def remember_address(address: str | None) -> str | None:
    """The address, whose credentials `redact` takes out from now on."""
    if address:
        _remembered.add(address)
    return address


def remember_token(token: str | None) -> str | None:
    """The token, which `redact` takes out from now on."""
    remember_address(token and _as_address(token))
    return token


def traceback_of(error: BaseException) -> str:
    """An exception's traceback with those of its causes, not yet redacted."""
    return "".join(traceback.format_exception(error)).rstrip()


@cache
def redact_logs() -> None:
    """Redact what any library logs in this process from now on, whichever handler writes it."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        try:
            text = record.getMessage()
        except TypeError, ValueError, KeyError:  # The handler reports a bad format string.
            return record
        if record.exc_info and record.exc_info[1]:
            text += f"\n{traceback_of(record.exc_info[1])}"
        if (redacted := redact(text)) != text:
            record.msg, record.args, record.exc_info = redacted, (), None
        return record

    logging.setLogRecordFactory(make_redacted)


def _addresses() -> list[str]:
    """The addresses that this process was given, and its tokens in the form of addresses."""
    variables = {name: os.environ.get(name) for name in os.environ if _VARIABLE.match(name)}
    given = (
        _as_address(value) if re.search(f"(?i){_SECRET_NAME}$", name) else value
        for name, value in variables.items()
        if value
    )
    return sorted({*_remembered, *given}, key=len, reverse=True)


def _as_address(token: str) -> str:
    return f"token://:{token}@"


def _userinfo(address: str) -> str:
    return address.split("://", 1)[-1].rpartition("@")[0]


@lru_cache(maxsize=256)
def _secrets_in(address: str) -> frozenset[str]:
    """Each spelling and piece of an address's credentials that could not be an ordinary word."""
    user, colon, password = _userinfo(address).partition(":")
    given = [value for _, value in _PARAMETER.findall(address)]
    if colon or "://" in address:  # A user with no password is a token.
        given.append(password if colon else user)
    plain = {*given, *map(unquote, given)}
    spellings = {spell(each) for each in plain for spell in (str, quote_plus, _quoted, _escaped)}
    pieces = {piece for each in given for piece in re.split(r"[/?#@:\[\]]", each)}
    return frozenset(
        each for each in spellings | pieces if not re.fullmatch(r".{0,4}|[a-z]{0,11}|Milvus", each)
    )


def _quoted(text: str) -> str:
    return quote(text, safe="")


def _escaped(text: str) -> str:
    return repr(text)[1:-1]
