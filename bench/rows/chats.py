"""Chats under one system prompt, on two workers or on two llama-servers."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from statistics import mean

from bench.client import CHAT, Client, Reply, total
from bench.prompts import DRAFTS, varied, words
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, Shape
from bench.row import Row, Sample

FIRST_TOKEN = Metric("mean first token (s)", lower_is_better=True)
COMPUTED = Metric("prompt tokens computed", lower_is_better=True)
_SHAPE = Shape(n_slots=4, n_ctx=4096, n_workers=2)
_REPLY_TOKENS = 12
_SHARING = f"{OURS} with --keys-share-cache"


def row(rig: Rig, keys: Sequence[str] = ()) -> Row:
    n_chats, n_turns, n_system, n_user = rig.size((12, 4, 400, 48), (3, 2, 48, 8))

    async def chat(client: Client, system: str, rng: Random, key: str) -> list[Reply]:
        messages, replies = [{"role": "system", "content": system}], []
        for _ in range(n_turns):
            messages.append({"role": "user", "content": words(rng, n_user)})
            body = {"messages": messages} | varied(rng, _REPLY_TOKENS)
            reply = await client.post(CHAT, body, key)
            messages.append({"role": "assistant", "content": reply.text})
            replies.append(reply)
        return replies

    async def workload(client: Client, rng: Random) -> Sample:
        system, callers = words(rng, n_system), islice(cycle(keys or [""]), n_chats)
        chats = [chat(client, system, Random(rng.random()), key) for key in callers]
        replies = [reply for own in await asyncio.gather(*chats) for reply in own]
        return {
            FIRST_TOKEN: mean(reply.first_token_seconds for reply in replies),
            COMPUTED: total(replies, "prompt_n"),
            DRAFTS: total(replies, "draft_n_accepted"),
        }

    title = f"{n_chats} chats of {n_turns} turns under a {n_system}-token system prompt"
    flags = ("--api-key", ",".join(keys)) if keys else ()
    contenders = [rig.slotpool(_SHAPE, workload, *flags), *rig.peers(_SHAPE, workload, *flags)]
    if not keys:
        targets = [Target(FIRST_TOKEN, 2.5, PEER), Target(COMPUTED, None, PEER)]
        return Row(title, contenders, targets)

    # The peer's keys always share. Ours by default compute the system prompt once for each key.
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
