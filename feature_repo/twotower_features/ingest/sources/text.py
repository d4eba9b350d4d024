"""From bytes to text, strictly: UTF-8, or what a byte-order mark or `encoding` says."""

import codecs
import io
from collections.abc import Iterable, Iterator
from typing import Any

from twotower_core.errors import InputError
from twotower_features.ingest.sources.limits import LONGEST_LINE

_BLOCK = 1 << 22
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class EncodingError(InputError):
    """A file's bytes are not text. `likely` is the encoding to suggest, if there is one."""

    def __init__(self, message: str, likely: str | None = None) -> None:
        super().__init__(message)
        self.likely = likely


def decoded(
    stream: io.BufferedReader[Any], encoding: str | None, name: str, key: str
) -> Iterator[str]:
    """Blocks of text, in which every line ending is `\\n`. `key` is the spec's, or empty."""
    marked = next((each for mark, each in _MARKS.items() if stream.peek(4).startswith(mark)), None)
    used = marked or encoding or "utf-8"
    strict = codecs.getincrementaldecoder(used)()
    decoder, line = io.IncrementalNewlineDecoder(strict, translate=True), 1
    while True:
        block = stream.read(_BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            problem = f"{name} line {line:,} is not text in {used.removesuffix('-sig').upper()}."
            if marked or (not encoding and _is_mostly_utf8(block)):
                problem += " The rest of it is, so mend that line."
                raise EncodingError(problem) from None
            raise _other_encoding(problem, block, key) from None
        if line == 1 and text[:100].count("\0") > len(text[:100]) / 3:
            raise _other_encoding(f"{name} line 1 is not text in {used.upper()}.", block, key)
        if not block:
            yield text
            return
        line += text.count("\n")
        yield text


def whole_lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    """The same text, in blocks that each end with a line ending."""
    rest = ""
    for block in blocks:
        if end := block.rfind("\n") + 1:
            yield rest + block[:end]
            rest = ""
        rest += block[end:]
        if len(rest) > LONGEST_LINE:
            raise InputError(f"{name} has a line of over {LONGEST_LINE:,} characters, the limit.")
    if rest:
        yield rest + "\n"


def lines_of(block: str) -> list[str]:
    return block.split("\n")[:-1]


def _is_mostly_utf8(block: bytes) -> bool:
    text = block.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return beyond_ascii >= 2 * text.count("\ufffd")


def _other_encoding(problem: str, block: bytes, key: str) -> EncodingError:
    likely = {0: "utf-16-be", 1: "utf-16-le"}.get(block.find(b"\0", 0, 2), "cp1252")
    if not key:
        return EncodingError(f"{problem} Save it as UTF-8.")
    advice = f"Save it as UTF-8, or set `{key}.encoding` to its encoding, such as `{likely}`."
    return EncodingError(f"{problem} {advice}", likely)
