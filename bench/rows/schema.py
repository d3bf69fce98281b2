"""JSON whose keys are long and fixed, so that the schema decides most tokens."""

from collections.abc import Mapping
from random import Random
from statistics import mean

import orjson

from bench.client import CHAT, BadReply, Client, Json, Reply, sum_timing
from bench.prompts import DRAFTS, RATE, random_words
from bench.report import PEER, Metric, Target
from bench.rig import Rig, ServerShape
from bench.row import Row, Sample

SECONDS = Metric("seconds a request", lower_is_better=True)
TOKENS = Metric("tokens a request")
_SHAPE = ServerShape(n_slots=4, n_ctx=4096)
_NO_EARLIER_REPLIES = "--spec-type", "ngram-simple"  # the second would be drafted from the first
_FLAG: Json = {"type": "boolean"}
_NUMBER: Json = {"type": "integer", "minimum": 0, "maximum": 99}
_FIELDS = {
    "customer_has_active_premium_subscription": _FLAG,
    "number_of_previous_support_tickets": _NUMBER,
    "message_mentions_a_billing_problem": _FLAG,
    "estimated_minutes_until_first_response": _NUMBER,
    "requires_escalation_to_senior_engineer": _FLAG,
    "overall_satisfaction_score_from_survey": _NUMBER,
    "shipping_address_was_recently_changed": _FLAG,
    "days_since_last_successful_payment": _NUMBER,
}


def row(rig: Rig) -> Row:
    n_requests = rig.size(2, 1)

    async def workload(client: Client, rng: Random) -> Sample:
        await _request_object(client, rng, {"ready": _FLAG})  # untimed: a first schema costs more
        replies = [await _request_object(client, rng, _FIELDS) for _ in range(n_requests)]
        seconds = mean(reply.seconds for reply in replies)
        n_tokens = sum_timing(replies, "predicted_n") / n_requests
        return {
            SECONDS: seconds,
            TOKENS: n_tokens,
            RATE: n_tokens / seconds,
            DRAFTS: sum_timing(replies, "draft_n_accepted"),
        }

    return Row(
        f"JSON with {len(_FIELDS)} long fixed keys and short values",
        [rig.slotpool(_SHAPE, workload, *_NO_EARLIER_REPLIES), *rig.peers(_SHAPE, workload)],
        [Target(SECONDS, 2.5, PEER), Target(RATE, None, PEER)],
    )


async def _request_object(client: Client, rng: Random, fields: Mapping[str, Json]) -> Reply:
    """Ask for a JSON object with these fields, and check that the reply has them."""
    schema = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    body = {
        "messages": [{"role": "user", "content": f"Describe this in JSON: {random_words(rng, 8)}"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        "stream": True,
        "max_tokens": 900,
        "seed": rng.getrandbits(31),
        "chat_template_kwargs": {"enable_thinking": False},
    }
    reply = await client.post(CHAT, body)
    # llama-server lets a model put a code fence around the object.
    inner = reply.text[reply.text.find("{") : reply.text.rfind("}") + 1]
    if not inner or list(orjson.loads(inner)) != list(fields):
        raise BadReply(f"a reply does not match its schema: {reply.text!r}")
    return reply
