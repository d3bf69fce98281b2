"""Splits a batch into the texts of its requests as its bytes arrive, and keeps only the last."""

import codecs
import io
import json
import re
from typing import NamedTuple

import orjson

from gateway.http import limits
from gateway.http.errors import ApiError, invalid

_STRUCTURE = re.compile(rb'[\[\]{}"]')
_STRING_CONTENT = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_REQUESTS_OPENED = re.compile(rb'"requests"\s*:\s*\[\Z')
_REQUESTS_DEPTH = 2
_OUTLINE_BYTES = 2**22
_KEY_BYTES = 256  # in which "requests" is looked for, before a bracket


class RequestText(NamedTuple):
    """One request's JSON. If it is over the limit of a body, only a little more is kept."""

    number: int  # from 1; in a file, that of its line
    text: bytearray


class JsonLines:
    """Splits JSONL in UTF-8, UTF-16 or UTF-32, with any kind of line ending, and skips blanks."""

    def __init__(self) -> None:
        self._decoder: io.IncrementalNewlineDecoder | None = None
        self._line = bytearray()
        self._number = 1

    def feed(self, block: bytes) -> list[RequestText]:
        """Return the lines that this block completes. An empty block ends the file."""
        if self._decoder is None:
            self._decoder = _make_decoder(block)
        text = self._decoder.decode(block, final=not block)
        *ended, rest = text.encode(errors="surrogateescape").split(b"\n")
        if not block:
            ended.append(rest)
        found = []
        for piece in ended:
            _extend(self._line, piece)
            if self._line.startswith(codecs.BOM_UTF8):  # files may have been joined
                del self._line[: len(codecs.BOM_UTF8)]
            if self._line and not self._line.isspace():
                found.append(RequestText(self._number, self._line))
            self._line = bytearray()
            self._number += 1
        _extend(self._line, rest)
        return found


class RequestsArray:
    """Splits the array `requests` of a JSON object."""

    def __init__(self) -> None:
        self._outline = bytearray()  # the JSON so far, with {} in place of each request
        self._request: bytearray | None = None  # the one that is being read
        self._n_requests = 0
        self._depth = 0
        self._in_requests = False
        self._in_string = False
        self._escape = b""  # a backslash that ended the last block

    def feed(self, block: bytes) -> list[RequestText]:
        """Return the requests that this block completes. An empty block ends the JSON."""
        if not block:
            self._check_outline()
            return []
        block = self._escape + block
        self._escape = b""
        found = []
        position = 0
        while position < len(block):
            if self._in_string:
                position = self._read_string(block, position)
                continue
            mark = _STRUCTURE.search(block, position)
            self._keep(block[position : mark.start() if mark else None])
            if mark is None:
                break
            position = mark.end()
            if request := self._read_mark(mark[0]):
                found.append(request)
        return found

    def _read_string(self, block: bytes, start: int) -> int:
        """Read to the end of a string or of the block, and return that position."""
        content = _STRING_CONTENT.match(block, start)
        assert content
        end = content.end()
        if block[end : end + 1] == b'"':
            self._in_string = False
            self._keep(block[start : end + 1])
            return end + 1
        self._keep(content[0])
        self._escape = block[end:]
        return len(block)

    def _read_mark(self, mark: bytes) -> RequestText | None:
        """Read a quote or a bracket, and return the request that it ends."""
        if mark == b"{" and self._in_requests and self._depth == _REQUESTS_DEPTH:
            self._keep(b"{}")
            self._request = bytearray()
        self._keep(mark)
        if mark == b'"':
            self._in_string = True
        elif mark in b"[{":
            self._depth += 1
            if self._depth == _REQUESTS_DEPTH:
                self._in_requests = bool(_REQUESTS_OPENED.search(self._outline[-_KEY_BYTES:]))
        else:
            self._depth -= 1
            if self._request is not None and self._depth == _REQUESTS_DEPTH:
                self._n_requests += 1
                request = RequestText(self._n_requests, self._request)
                self._request = None
                return request
        return None

    def _keep(self, text: bytes) -> None:
        if self._request is not None:
            _extend(self._request, text)
            return
        self._outline += text
        if len(self._outline) > _OUTLINE_BYTES:
            raise invalid("requests", "the body must hold little else than this list of objects")

    def _check_outline(self) -> None:
        try:
            outline = orjson.loads(self._outline.removeprefix(codecs.BOM_UTF8))
        except orjson.JSONDecodeError as error:  # its position is not one of the body
            raise ApiError(400, f"the body is not JSON: {error.msg}") from None
        if not isinstance(outline, dict):
            raise ApiError(400, "the body must be a JSON object")
        if not self._n_requests or outline.get("requests") != [{}] * self._n_requests:
            raise invalid("requests", "it must be a list of one or more objects")


def _make_decoder(first_block: bytes) -> io.IncrementalNewlineDecoder:
    encoding = json.detect_encoding(first_block)
    # Bytes that are not UTF-8 are kept, so that only their own line fails.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)


def _extend(text: bytearray, piece: bytes) -> None:
    if len(text) <= limits.BODY_BYTES:
        text += piece
