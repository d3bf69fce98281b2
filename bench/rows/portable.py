"""The engine of the wheels, against the engine that was compiled for this CPU."""

from dataclasses import replace
from random import Random

from bench.client import COMPLETION, Client
from bench.prompts import RATE, random_words, varied_fields
from bench.report import Metric, Target
from bench.rig import Rig, ServerShape
from bench.row import Row, Sample
from gateway.engines.build import build_engine, native_recipe, portable_recipe
from gateway.engines.sources import pinned_source

PREFILL = Metric("prompt tokens/s")
_NATIVE = "native build"


def row(rig: Rig) -> Row:
    n_words, n_tokens = rig.size((600, 192), (32, 16))
    shape = ServerShape(1, 2048)

    async def workload(client: Client, rng: Random) -> Sample:
        body = {"prompt": random_words(rng, n_words)} | varied_fields(rng, n_tokens)
        reply = await client.post(COMPLETION, body)
        return {
            RATE: 1000 * reply.timing("predicted_n") / reply.timing("predicted_ms"),
            PREFILL: 1000 * reply.timing("prompt_n") / reply.timing("prompt_ms"),
        }

    portable, native = (
        rig.slotpool(shape, workload, "--engine", str(build_engine(pinned_source(), recipe)))
        for recipe in (portable_recipe(), native_recipe())
    )
    return Row(
        f"the portable engine on a prompt of {n_words} words and {n_tokens} new tokens",
        [portable, replace(native, family=_NATIVE)],
        [Target(RATE, 0.95, _NATIVE), Target(PREFILL, 0.95, _NATIVE)],
    )
