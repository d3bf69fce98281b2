"""An image that is new, one that was seen after other text, and one that arrives among streams."""

from random import Random

from PIL import Image

from bench.client import CHAT, COMPLETION, BadReply, Client, Json, worst_gap
from bench.prompts import data_url, random_words, varied_fields
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, ServerShape, model_file, server_contender, with_warm_up
from bench.row import Row, Sample
from protocol.launch.model import ModelSettings
from worker.models.projectors import resolve_projector

NEW = Metric("new image (s)", lower_is_better=True)
SEEN = Metric("seen image (s)", lower_is_better=True)
GAP = Metric("worst gap (s)", lower_is_better=True)
AMONG = Metric("among streams (s)", lower_is_better=True)
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SHAPE = ServerShape(n_slots=4, n_ctx=8192)
_SIDE, _TOKENS = 512, 64  # which makes two tiles: the image, and its overview
_N_STREAMS = 2
_ENDLESS = 1900  # tokens; the client hangs up long before


def _random_image_url(rng: Random) -> str:
    patches = Image.frombytes("RGB", (16, 16), rng.randbytes(16 * 16 * 3))
    return data_url(patches.resize((_SIDE, _SIDE)))


def _image_chat(url: str, rng: Random) -> Json:
    parts = [
        {"type": "text", "text": random_words(rng, 12)},
        {"type": "image_url", "image_url": {"url": url}},
    ]
    return {"messages": [{"role": "user", "content": parts}]} | varied_fields(rng, 1)


async def _workload(client: Client, rng: Random) -> Sample:
    url = _random_image_url(rng)
    new, seen = [await client.post(CHAT, _image_chat(url, rng)) for _ in range(2)]
    if seen.timing("prompt_n") < 2 * _TOKENS:
        raise BadReply("the image's tokens were not all computed")
    streams = [
        await client.start(
            COMPLETION, {"prompt": random_words(rng, 8)} | varied_fields(rng, _ENDLESS)
        )
        for _ in range(_N_STREAMS)
    ]
    for stream in streams:
        await stream.wait_for_events(12)
    among = await client.post(CHAT, _image_chat(_random_image_url(rng), rng))
    gap = await worst_gap(streams, since=among.sent)
    return {NEW: new.seconds, SEEN: seen.seconds, GAP: gap, AMONG: among.seconds}


def row(rig: Rig) -> Row:
    model = model_file(_MODEL)
    projector = resolve_projector(ModelSettings(hf_repo=_MODEL), model)
    flags = (*_SHAPE.flags, "--mmproj", projector, "--image-max-tokens", _TOKENS)
    workload = with_warm_up(_workload)
    return Row(
        f"SmolVLM-256M and an image of two tiles: alone, again, and among {_N_STREAMS} streams",
        [
            server_contender(OURS, "", [rig.slotpool_command(model, 1, *flags)], workload),
            server_contender(PEER, "", rig.peer_commands(model, 1, *flags), workload),
        ],
        [
            Target(NEW, 1, PEER),
            Target(SEEN, 5, PEER),
            Target(GAP, None, PEER),
            Target(AMONG, None, PEER),
        ],
    )
