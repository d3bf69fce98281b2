"""Counting JSON as it comes, and stopping at the first bad item of a list."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gateway.generation.params import ParamFields
from gateway.http import limits
from gateway.http.errors import ApiError
from gateway.http.json_limits import JsonLimits, check_json
from gateway.routes.anthropic.request import MessagesBody
from gateway.routes.llamacpp.infill import InfillBody
from gateway.routes.openai.messages import ChatBody
from gateway.routes.openai.responses.request import ResponsesBody
from gateway.routes.rerank import RerankBody

TEXTS = st.text('"\\[]{},a\n')
VALUES = st.recursive(
    st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)
)


def measures(value):
    if not isinstance(value, dict | list):
        return {"NESTING": 0, "CONTAINERS": 0, "STRINGS": isinstance(value, str)}
    inner = list(map(measures, [*value, *value.values()] if isinstance(value, dict) else value))
    return {
        "NESTING": 1 + max((each["NESTING"] for each in inner), default=0),
        "CONTAINERS": 1 + sum(each["CONTAINERS"] for each in inner),
        "STRINGS": sum(each["STRINGS"] for each in inner),
    }


@given(VALUES, st.integers(1, 9))
def test_the_counts_are_exact_wherever_the_text_is_cut(value, step):
    text = json.dumps([value]).encode()

    def count():
        json_limits = JsonLimits("it")
        for start in range(0, len(text), step):
            json_limits.add(text[start : start + step])

    for name, n in measures([value]).items():
        with patch.object(limits, name, n):
            count()
        with patch.object(limits, name, n - 1), pytest.raises(ApiError, match=f"of {n - 1}"):
            count()


def test_texts_count_together_and_one_that_is_cut_short_hides_nothing():
    half = json.dumps([[]] * (limits.CONTAINERS // 2))
    check_json(['{"cut": "sho', half], "it")
    with pytest.raises(ApiError, match="arrays and objects"):
        check_json(['{"cut": "sho', half, half], "it")


@pytest.mark.parametrize(
    "body",
    [
        {"input": [[100_000] * 300] * limits.INPUTS},
        {"prompt": [100_000] * 2**17},
        {
            "messages": [{"role": "assistant", "content": [{"type": "text", "text": "[]"}] * 6}]
            * limits.MESSAGES
        },
    ],
    ids=["embedding inputs", "a prompt of ids", "a history"],
)
def test_large_real_requests_are_within_the_limits(body):
    text = json.dumps(body)
    check_json([text], "it")
    with pytest.raises(ApiError, match="limit"):
        check_json([text] * 40, "it")


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (ParamFields, lambda bad: {"stop": bad, "samplers": bad, "dry_sequence_breakers": bad}),
        (ChatBody, lambda bad: {"messages": [{"content": bad, "tool_calls": bad}], "lora": bad}),
        (MessagesBody, lambda bad: {"system": [{"content": bad}], "stop_sequences": bad}),
        (ResponsesBody, lambda bad: {"input": [{"output": bad}], "tools": [{"tools": bad}]}),
        (InfillBody, lambda bad: {"input_extra": bad, "preserved_tokens": bad}),
        (RerankBody, lambda bad: {"documents": bad}),
    ],
)
def test_many_bad_items_make_no_more_errors_than_one(model, body):
    def n_errors(n):
        with pytest.raises(ValidationError) as caught:
            model.model_validate(body([1] * n))
        return caught.value.error_count()

    assert n_errors(500) == n_errors(1)
