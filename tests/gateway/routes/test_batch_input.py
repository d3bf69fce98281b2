"""A batch's requests are read as people save them, however their bytes are cut into blocks."""

import json
from itertools import groupby, pairwise
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.http import limits
from gateway.http.errors import ApiError
from gateway.routes.batches.ordering import make_sort_key
from gateway.routes.batches.requests import read_request
from gateway.routes.batches.splitting import JsonLines, RequestsArray, RequestText
from tests.batches import CHAT
from tests.server import user

ROWS = [{"a": "é\u2028世界 🦩"}, {"b": '\\"}]\n', "requests": [{"c": {}}]}]
CUTS = st.sets(st.integers(4, 300))


def split(splitter, data, cuts=()):
    ends = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    blocks = [data[start:end] for start, end in pairwise(ends)]
    return [text for block in [*blocks, b""] for text in splitter.feed(block)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@settings(max_examples=10)
@given(cuts=CUTS, ends_well=st.booleans())
def test_jsonl_in_any_encoding_keeps_the_numbers_of_its_lines(encoding, newline, cuts, ends_well):
    first, second = (json.dumps(row, ensure_ascii=False) for row in ROWS)
    text = newline.join([first, "", " \t", "\ufeff" + second]) + newline * ends_well
    found = split(JsonLines(), text.encode(encoding), cuts)
    assert [(n, json.loads(text)) for n, text in found] == [(1, ROWS[0]), (4, ROWS[1])]


def test_a_line_over_the_limit_is_not_kept_and_fails_alone(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    long, short = split(JsonLines(), b"x" * 5000 + b"\n{}", range(10, 5000, 10))
    assert (len(long.text), short) == (110, (2, b"{}"))
    assert read_request(long, CHAT).error.status == 413


@given(cuts=CUTS, indent=st.sampled_from([None, 2]), mark=st.sampled_from(["", "\ufeff"]))
def test_the_requests_of_a_message_batch_are_found_among_other_fields(cuts, indent, mark):
    body = {"before": [{"x": "requests"}], "requests": ROWS, "after": {"requests": [{}]}}
    found = split(RequestsArray(), (mark + json.dumps(body, indent=indent)).encode(), cuts)
    assert [json.loads(text) for _, text in found] == ROWS


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('{"requests": [{}', "not JSON"),
        ('{"requests": [{"a": "', "not JSON"),
        ('{"requests": [{} {}]}', "not JSON"),
        ("", "not JSON"),
        ("[{}]", "must be a JSON object"),
        ('{"requests": []}', "one or more objects"),
        ('{"requests": [{}, 7]}', "one or more objects"),
        ('{"requests": {"a": {}}}', "one or more objects"),
    ],
)
def test_a_message_batch_that_is_not_whole_is_refused(body, problem):
    with pytest.raises(ApiError, match=problem):
        split(RequestsArray(), body.encode())


@pytest.mark.parametrize(
    ("text", "custom_id", "problem"),
    [
        (b'{"custom_id": "a", "body": {},}', b"null", "line of JSONL is not JSON at character 3"),
        (b'{"custom_id": "\xe9", "body": {}}', b"null", "not valid UTF-8"),
        (b"[" * 200 + b"]" * 200, b"null", "nests deeper"),
        (b"[]", b"null", "must be a JSON object"),
        (b'{"body": {}}', b"null", "custom_id: it must be"),
        (b'{"custom_id": "a"}', b'"a"', "body: it must be"),
        (b'{"custom_id": 7, "method": "GET", "body": {}}', b"7", "must be POST"),
        (b'{"custom_id": "a", "url": "/v1/embeddings"}', b'"a"', f"batch's endpoint, {CHAT}"),
        (b'{"custom_id": "a", "body": {"model": [1]}}', b'"a"', "model: it must be"),
    ],
)
def test_a_bad_line_says_what_is_wrong(text, custom_id, problem):
    [request] = split(JsonLines(), text)
    bad = read_request(request, CHAT)
    assert bad.custom_id == custom_id
    assert problem in bad.error.message


def test_a_line_may_be_written_loosely_and_is_never_streamed():
    line = {"custom_id": 0, "method": "post", "url": "chat/completions/", "body": {"stream": True}}
    read = read_request(RequestText(1, bytearray(json.dumps(line).encode())), CHAT)
    assert (read.custom_id, read.body) == (b"0", b"{}")


def test_lines_that_share_a_document_run_together_even_behind_one_long_system_prompt():
    rng = Random(0)
    system = {"role": "system", "content": "Rules. " * 3000}
    documents = [rng.randbytes(2000).hex() for _ in range(10)]
    lines = [(document, question) for question in range(10) for document in documents]

    def key(line):
        return make_sort_key({"seed": line[1], "messages": [system, user(f"{line[0]} {line[1]}")]})

    assert len(list(groupby(document for document, _ in sorted(lines, key=key)))) == 10
    assert len(make_sort_key({"prompt": "x" * limits.BODY_BYTES})) < 400
