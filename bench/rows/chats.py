"""Chats under one system prompt, on two workers or on two llama-servers."""

import asyncio
from random import Random
from statistics import mean

from bench.client import CHAT, Client, Reply, total
from bench.prompts import DRAFTS, varied, words
from bench.report import PEER, Metric, Target
from bench.rig import Rig, Shape
from bench.row import Row, Sample

FIRST_TOKEN = Metric("mean first token (s)", lower_is_better=True)
COMPUTED = Metric("prompt tokens computed", lower_is_better=True)
_SHAPE = Shape(n_slots=4, n_ctx=4096, n_workers=2)
_REPLY_TOKENS = 12


def row(rig: Rig) -> Row:
    n_chats, n_turns, n_system, n_user = rig.size((12, 4, 400, 48), (3, 2, 48, 8))

    async def chat(client: Client, system: str, rng: Random) -> list[Reply]:
        messages, replies = [{"role": "system", "content": system}], []
        for _ in range(n_turns):
            messages.append({"role": "user", "content": words(rng, n_user)})
            reply = await client.post(CHAT, {"messages": messages} | varied(rng, _REPLY_TOKENS))
            messages.append({"role": "assistant", "content": reply.text})
            replies.append(reply)
        return replies

    async def workload(client: Client, rng: Random) -> Sample:
        system = words(rng, n_system)
        chats = [chat(client, system, Random(rng.random())) for _ in range(n_chats)]
        replies = [reply for own in await asyncio.gather(*chats) for reply in own]
        return {
            FIRST_TOKEN: mean(reply.first_token_seconds for reply in replies),
            COMPUTED: total(replies, "prompt_n"),
            DRAFTS: total(replies, "draft_n_accepted"),
        }

    return Row(
        f"{n_chats} chats of {n_turns} turns under a {n_system}-token system prompt",
        [rig.slotpool(_SHAPE, workload), *rig.peers(_SHAPE, workload)],
        [Target(FIRST_TOKEN, 2.5, PEER), Target(COMPUTED, None, PEER)],
    )
