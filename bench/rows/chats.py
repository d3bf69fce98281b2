"""Chats under one system prompt, on two workers or on two llama-servers."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from statistics import mean

from bench.client import CHAT, Client, Reply, sum_timing
from bench.prompts import DRAFTS, random_words, varied_fields
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, ServerShape
from bench.row import Row, Sample

FIRST_TOKEN = Metric("mean first token (s)", lower_is_better=True)
COMPUTED = Metric("prompt tokens computed", lower_is_better=True)
_SHAPE = ServerShape(n_slots=4, n_ctx=4096, n_workers=2)
_REPLY_TOKENS = 12
_SHARING = f"{OURS} with --keys-share-cache"


def row(rig: Rig, keys: Sequence[str] = ()) -> Row:
    """Return the row. With `keys`, the chats take those API keys in turn."""
    n_chats, n_turns, n_system, n_user = rig.size((12, 4, 400, 48), (3, 2, 48, 8))

    async def chat(client: Client, system: str, rng: Random, key: str) -> list[Reply]:
        messages = [{"role": "system", "content": system}]
        replies = []
        for _ in range(n_turns):
            messages.append({"role": "user", "content": random_words(rng, n_user)})
            body = {"messages": messages} | varied_fields(rng, _REPLY_TOKENS)
            reply = await client.post(CHAT, body, key)
            messages.append({"role": "assistant", "content": reply.text})
            replies.append(reply)
        return replies

    async def workload(client: Client, rng: Random) -> Sample:
        system = random_words(rng, n_system)
        callers = islice(cycle(keys or [""]), n_chats)
        chats = [chat(client, system, Random(rng.random()), key) for key in callers]
        replies = [reply for turns in await asyncio.gather(*chats) for reply in turns]
        return {
            FIRST_TOKEN: mean(reply.first_token_seconds for reply in replies),
            COMPUTED: sum_timing(replies, "prompt_n"),
            DRAFTS: sum_timing(replies, "draft_n_accepted"),
        }

    title = f"{n_chats} chats of {n_turns} turns under a {n_system}-token system prompt"
    flags = ("--api-key", ",".join(keys)) if keys else ()
    contenders = [rig.slotpool(_SHAPE, workload, *flags), *rig.peers(_SHAPE, workload, *flags)]
    if not keys:
        targets = [Target(FIRST_TOKEN, 2.5, PEER), Target(COMPUTED, None, PEER)]
        return Row(title, contenders, targets)

    # llama-server's keys always share a cache. By default, slotpool's each have their own.
    sharing = rig.slotpool(_SHAPE, workload, *flags, "--keys-share-cache")
    return Row(
        f"{title}, from {len(keys)} keys",
        [*contenders, replace(sharing, family=_SHARING)],
        [
            Target(FIRST_TOKEN, None, PEER),
            Target(COMPUTED, None, PEER),
            Target(FIRST_TOKEN, 2.5, PEER, _SHARING),
            Target(COMPUTED, None, PEER, _SHARING),
        ],
    )
