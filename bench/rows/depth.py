"""Long contexts on a GPU: a quantized cache, uneven streams, experts on the CPU, and a pipeline."""

import asyncio
from random import Random

from bench.cards import DESKTOP, Cards, SimulatedCards
from bench.client import COMPLETION, Client, Reply
from bench.prompts import RATE
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, Workload, server_contender, with_warm_up
from bench.row import Contender, Row, Sample
from bench.rows.gpu_loads import completion_body, random_tokens

PROMPT_RATE = Metric("prompt tokens/s")
STREAM_RATE = Metric("the stream's tokens/s")
_BESIDE = f"{OURS} beside a stream"
_HOST_CACHE = ("--cache-ram", 8192)


def quantized(rig: Rig, cards: Cards | None = None) -> Row:
    """Measure one short stream, after long chats have filled a q8_0 cache that all slots share."""
    cards = cards or SimulatedCards(rig, "llama-8b", DESKTOP)
    n_chats, n_context, n_tokens = rig.size((4, 24_000, 512), (2, 1000, 8))

    async def workload(client: Client, rng: Random) -> Sample:
        for _ in range(n_chats):
            await client.post(COMPLETION, completion_body(rng, random_tokens(rng, n_context), 16))
        reply = await client.post(COMPLETION, completion_body(rng, random_tokens(rng, 8), n_tokens))
        return {RATE: n_tokens / reply.seconds}

    flags = "-ctk", "q8_0", "-ctv", "q8_0", "-c", 131_072, *_HOST_CACHE
    return Row(
        f"{cards.title}one stream on a q8_0 cache, after {n_chats} chats of {n_context} tokens",
        [_ours(cards, workload, *flags), _peer(cards, workload, "-bs", *flags)],
        [Target(RATE, 0.97, PEER)],
    )


def uneven(rig: Rig, cards: Cards | None = None) -> Row:
    """Measure many short streams beside one with a long context."""
    cards = cards or SimulatedCards(rig, "llama-8b")
    n_short, n_long, n_tokens = rig.size((31, 64_000, 256), (7, 2000, 8))

    async def workload(client: Client, rng: Random) -> Sample:
        prompts = [random_tokens(rng, n) for n in (n_long, *[500] * n_short)]
        # Each prompt is computed first, and is still in its slot when its stream begins.
        for n_predict in (1, n_tokens):
            bodies = [
                completion_body(rng, ids, n_predict) | {"id_slot": n}
                for n, ids in enumerate(prompts)
            ]
            replies = await asyncio.gather(*(client.post(COMPLETION, body) for body in bodies))
        return {RATE: len(replies) * n_tokens / max(reply.seconds for reply in replies)}

    flags = "-np", n_short + 1, "-kvu", "-c", 98_304
    return Row(
        f"{cards.title}{n_short} short streams beside one of {n_long} tokens",
        [
            _ours(cards, workload, *flags),
            _peer(cards, workload, "-bs --no-cache-idle-slots", *flags),
        ],
        [Target(RATE, None, PEER)],
    )


def experts(rig: Rig, cards: Cards | None = None) -> Row:
    """Measure a long prompt with all experts on the CPU: alone, and beside a stream."""
    cards = cards or SimulatedCards(rig, "gpt-oss-120b", DESKTOP)
    n_prompt = rig.size(20_000, 600)

    async def alone(client: Client, rng: Random) -> Sample:
        return {PROMPT_RATE: n_prompt / (await _send_prompt(client, rng, n_prompt)).seconds}

    async def beside(client: Client, rng: Random) -> Sample:
        stream = await client.start(COMPLETION, completion_body(rng, random_tokens(rng, 8), 10_000))
        await stream.wait_for_events(4)
        n_before = stream.n_events
        reply = await _send_prompt(client, rng, n_prompt)
        n_streamed = stream.n_events - n_before
        stream.disconnect()
        return {PROMPT_RATE: n_prompt / reply.seconds, STREAM_RATE: n_streamed / reply.seconds}

    flags = "-cmoe", "-c", 32_768, *_HOST_CACHE
    sizes = rig.size((4096, 8192, 16_384), (4096,))
    return Row(
        f"{cards.title}a prompt of {n_prompt} tokens, with all experts on the CPU",
        [
            _ours(cards, alone, *flags),
            server_contender(_BESIDE, "", [cards.ours(*flags)], with_warm_up(beside)),
            *(_peer(cards, alone, f"-b {n} -ub {n}", *flags) for n in sizes),
        ],
        [Target(PROMPT_RATE, 1, PEER), Target(PROMPT_RATE, 0.7, OURS, subject=_BESIDE)],
    )


def pipeline(rig: Rig) -> Row:
    """Measure a sliding-window model's prompt, whose passes two cards can overlap."""
    cards = SimulatedCards(rig, "gemma3-27b", DESKTOP, 2)
    n_prompt = rig.size(16_000, 1500)

    async def workload(client: Client, rng: Random) -> Sample:
        return {PROMPT_RATE: n_prompt / (await _send_prompt(client, rng, n_prompt)).seconds}

    flags = "-c", 32_768, *_HOST_CACHE
    warm = with_warm_up(workload)
    return Row(
        f"{cards.title}a window model's prompt of {n_prompt} tokens, over two cards",
        [
            server_contender(
                OURS, "", [cards.ours("--gpus-per-worker", 2, *flags, n_workers=1)], warm
            ),
            server_contender(PEER, "", cards.peers(*flags, n_workers=1), warm),
        ],
        [Target(PROMPT_RATE, None, PEER)],
    )


async def _send_prompt(client: Client, rng: Random, n_tokens: int) -> Reply:
    return await client.post(COMPLETION, completion_body(rng, random_tokens(rng, n_tokens), 1))


def _ours(cards: Cards, workload: Workload, *flags: object) -> Contender:
    return server_contender(OURS, "", [cards.ours(*flags)], with_warm_up(workload))


def _peer(cards: Cards, workload: Workload, mode: str, *flags: object) -> Contender:
    return server_contender(PEER, mode, cards.peers(*flags, *mode.split()), with_warm_up(workload))
